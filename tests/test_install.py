"""The package as users get it."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def installed(tmp_path):
    """An environment with Schuss from a wheel. It borrows this one's libraries, but not its Schuss."""
    source, place = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__"))
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    venv.create(place, symlinks=True)
    (wheel,) = tmp_path.glob("*.whl")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        place / "bin/python",
        "install",
        "--no-deps",
        "--no-index",
    ]
    subprocess.run([*pip, wheel], check=True, capture_output=True)
    (packages,) = place.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return place, packages


def test_the_wheel_is_whole_and_runs_beside_a_users_own_cluster_and_trainables(installed, tmp_path):
    place, packages = installed
    for package in ("cluster", "common", "orchestrator", "searchers", "trainables"):
        wanted = [path for path in (ROOT / package).rglob("*") if path.suffix in (".py", ".html", ".css")]
        assert [path for path in wanted if not (packages / "schuss" / path.relative_to(ROOT)).exists()] == []

    folder = tmp_path / "project"
    (folder / "trainables").mkdir(parents=True)
    (folder / "cluster.py").write_text("CENTRE = 0.25\n")
    (folder / "trainables/mine.py").write_text(
        "import schuss.orchestrator\nfrom cluster import CENTRE\n"
        "def fit(config):\n"
        f"    assert schuss.orchestrator.__file__.startswith({str(packages)!r})\n"
        "    return abs(config['x'] - CENTRE)\n"
    )
    (folder / "study.yaml").write_text(
        "{trainable: 'trainables.mine:fit', metric: loss, mode: min, searcher: grid,\n"
        " space: {x: {type: float, low: 0, high: 1, step: 0.25}}}"
    )
    command = [place / "bin/schuss", "run", "study.yaml"]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | {"HOME": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("x: 0.25\n")
    assert "MLflow lacks" not in result.stderr
