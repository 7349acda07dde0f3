from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_fault_benchmark_in_short(ray_session, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import faults

    assert faults.benchmark(kills=len(faults.VICTIMS), seed=0) == []
