"""A trial's weights file, and the model that comes back from it."""

import os
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .data import Data, load_data
from .models import build_network
from .scaling import Predictor, Scaling
from .settings import read_settings, unknown
from .tasks import measure

WEIGHTS_FILE = "weights.pt"
Folder = str | PathLike[str]


def save_atomically(content: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    torch.save(content, partial)
    partial.replace(path)


def save_weights(artifacts: Path, config: dict[str, Any], data: Data, scored: dict[str, Any]) -> None:
    scalings = [scaling and list(scaling) for scaling in (data.input_scaling, data.target_scaling)]
    recipe = {
        "config": config,
        "root": os.environ.get("SCHUSS_FOLDER") or str(Path.cwd()),  # a trial's own folder is temporary
        "example": data.example,
        "outputs": data.task.outputs,
    }
    save_atomically({**recipe, "scalings": scalings, **scored}, artifacts / WEIGHTS_FILE)


def load_model(artifacts: Folder, root: Folder | None = None) -> nn.Module:
    """The model of a trial's scored epoch, in eval mode on the CPU. It takes raw inputs.

    A model of your own is built again by its function, whose file is looked for in `root`:
    by default the folder of the study file.
    """
    return _rebuild(_read(artifacts, root))


def export_model(artifacts: Folder, root: Folder | None = None) -> dict[str, Any]:
    """The keyword arguments for `mlflow.pytorch.save_model` or `log_model`.

    MLflow then stores a traced graph, which loads with nothing but torch.
    """
    saved = _read(artifacts, root)
    return {
        "pytorch_model": _rebuild(saved),
        "input_example": saved["example"].numpy(),
        "serialization_format": "pt2",
        "pip_requirements": [f"torch=={torch.__version__.partition('+')[0]}"],
    }


def evaluate(artifacts: Folder, part: str = "test", root: Folder | None = None) -> dict[str, float]:
    """The metrics of a trial's model on the train, validation or test part of its data, on the CPU."""
    saved, cpu = _read(artifacts, root), torch.device("cpu")
    settings = read_settings(saved["config"])
    data = load_data(settings, saved["config"], saved["root"], cpu, with_test=True)
    if part not in data.parts:
        raise unknown("part of the data", part, data.parts)
    batches = data.parts[part].in_order(data.batch_size(settings.batch_size))
    return measure(_rebuild(saved).network, data.task, batches, cpu)


def _read(artifacts: Folder, root: Folder | None) -> dict[str, Any]:
    saved = torch.load(Path(artifacts) / WEIGHTS_FILE, weights_only=True)
    return saved | {"root": Path(root or saved["root"]).absolute()}


def _rebuild(saved: dict[str, Any]) -> Predictor:
    config, shape = saved["config"], saved["example"].shape[1:]
    network = build_network(read_settings(config).model, config, saved["root"], shape, saved["outputs"])
    network.load_state_dict(saved["network"])
    return Predictor(network, *(scaling and Scaling(*scaling) for scaling in saved["scalings"])).cpu().eval()
