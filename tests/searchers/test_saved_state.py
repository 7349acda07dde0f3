"""States that version 0.1.0 (commit 2c6e15c) saved in format 1 must keep loading."""

import json
from pathlib import Path

import pytest

from schuss import searchers
from schuss.searchers import Choice, Float, Int, guess, momentum, when

STATES = Path(__file__).with_name("states")
SPACE = {
    "lr": guess(0.02, Float(1e-4, 1, log=True)),
    "momentum": momentum(0.5, 0.99, lr="lr"),
    "optimizer": Choice(["nag", "adamw"]),
    "width": when("optimizer", ["adamw"], Int(8, 64)),
}
# What that version suggested next.
NEXT = {
    "GPSearcher": {"lr": 0.010129113992192977, "momentum": 0.5, "optimizer": "adamw", "width": 18},
    "TPESearcher": {"lr": 0.015910098387526467, "momentum": 0.560986696865576, "optimizer": "nag", "width": None},
}


@pytest.mark.parametrize("name", NEXT)
def test_a_state_in_format_1_loads_and_is_written_back_unchanged(name):
    searcher, path = getattr(searchers, name)(SPACE, constraints=["ms < 9"]), STATES / f"{name}.json"
    searcher.restore(str(path))
    assert searcher.get_state() == json.loads(path.read_text())
    assert searcher.suggest("next") == pytest.approx(NEXT[name])
