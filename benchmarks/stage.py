"""What the benchmarks of whole studies share: a folder with a study in it."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from schuss.orchestrator.model.history import History
from schuss.orchestrator.storage.stored_study import storage_of
from schuss.orchestrator.study.study_file import StudyFile
from schuss.orchestrator.tracking.mlflow_internals import create_store

SPACE = {f"x{index}": {"type": "float", "low": 0, "high": 1} for index in range(6)}


def history_of(file: Path) -> History:
    return storage_of(StudyFile.load(file)).read()


@contextmanager
def staged(**settings: Any) -> Iterator[Path]:
    """Yields a study file, beside `simulated.py` and an empty MLflow store."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(Path(__file__).with_name("simulated.py"), folder)
        create_store(folder / ".schuss/mlflow.db")
        defaults = {"trainable": "simulated.py:fit", "metric": "loss", "mode": "min"}
        (folder / "study.yaml").write_text(json.dumps(defaults | settings))
        yield folder / "study.yaml"
