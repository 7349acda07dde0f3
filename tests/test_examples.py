"""Each example's code, called directly with configs from its own study file."""

import itertools
import math
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from schuss.orchestrator.command import OutputReader
from schuss.orchestrator.study.study_file import StudyFile
from schuss.trainables import evaluate, train

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def as_in_a_trial(tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    monkeypatch.setenv("SCHUSS_SEED", "0")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in ("ARTIFACTS", "CHECKPOINT"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(f"SCHUSS_{name}", str(tmp_path / name))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def load(name):
    """The study, and an endless supply of its configs."""
    study, rng = StudyFile.load(EXAMPLES / f"{name}.yaml"), np.random.default_rng(0)
    return study, (study.trial_config(study.space.sample(rng)) for _ in itertools.count())


def own_function(study):
    file, _, name = study.settings.trainable.partition(":")
    return runpy.run_path(file)[name]


def test_every_study_file_is_in_the_list_and_has_a_test():
    elsewhere = Path(__file__).with_name("test_framework_examples.py").read_text()
    for path in EXAMPLES.glob("*.yaml"):
        assert f"`{path.name}`" in (EXAMPLES / "README.md").read_text()
        assert f"test_{path.stem}" in globals() or f"def test_{path.stem}(" in elsewhere


def test_digits():
    study, configs = load("digits")
    reports = list(train(next(configs) | {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}))
    assert len(reports) == study.settings.epochs
    assert reports[-1][study.settings.metric] >= 0.97


def test_optimizers():
    study, configs = load("optimizers")
    one_of_each = {config["optimizer"]: config for config in itertools.islice(configs, 100)}
    assert len(one_of_each) == 9
    for config in one_of_each.values():
        first, second = itertools.islice(train(config | {"lr": 0.003}), 2)
        assert second[study.settings.metric] < first[study.settings.metric]


def test_function():
    study, configs = load("function")
    branin = own_function(study)
    least = branin({"x": math.pi, "y": 2.275})[study.settings.metric]
    assert least == pytest.approx(0.397887, abs=1e-6)
    assert all(branin(config)["loss"] > least for config in itertools.islice(configs, 20))


def test_pytorch_loop(tmp_path):
    study, configs = load("pytorch_loop")
    fit, config = own_function(study), next(configs) | {"lr": 0.1, "momentum": 0.9, "epochs": 4}
    unbroken = list(fit(config))
    assert unbroken[-1][study.settings.metric] < 0.5
    (tmp_path / "CHECKPOINT" / "state.pt").unlink()
    assert [*itertools.islice(fit(config), 2), *fit(config)] == unbroken
    assert (tmp_path / "ARTIFACTS" / "model.pt").exists()


def test_script():
    study, configs = load("script")
    _, *arguments = study.command.arguments(next(configs))
    printed = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout
    reports = OutputReader(study.settings.metric).feed(1, printed)
    assert [report["epoch"] for report in reports] == list(range(1, study.settings.epochs + 1))
    assert reports[-1]["val_loss"] < reports[0]["val_loss"]


def test_fine_tune(tmp_path):
    pytest.importorskip("transformers")
    import huggingface_hub as hub

    config = next(load("fine_tune")[1]) | {"lr": 5e-4, "epochs": 2, "batch_size": 8}
    config["data"]["samples"], config["model"]["unfrozen"] = 60, 1
    try:
        folder = hub.snapshot_download(
            config["model"]["pretrained"], allow_patterns=["*.json", "*.safetensors"]
        )
    except Exception as error:
        pytest.skip(f"cannot fetch the pretrained model: {type(error).__name__}")
    config["model"]["pretrained"] = folder

    first, second = train(config)
    assert second["train_loss"] < first["train_loss"]
    loss = evaluate(tmp_path / "ARTIFACTS", "validation")["loss"]
    assert loss == pytest.approx(second["val_loss"], rel=1e-3)


def code_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (EXAMPLES.parent / "docs" / page).read_text(), re.S)[1]


def test_the_study_on_the_training_page(tmp_path):
    (tmp_path / "study.yaml").write_text(code_block("training.md", "yaml"))
    study = StudyFile.load(tmp_path / "study.yaml")
    config = study.trial_config(study.space.sample(np.random.default_rng(0)))
    assert next(train(config | {"lr": 0.05}))[study.settings.metric] > 0.5


def test_the_objective_from_ray_tune_fits_its_study_file(tmp_path):
    (tmp_path / "study.yaml").write_text(code_block("from-ray-tune.md", "yaml"))
    study = StudyFile.load(tmp_path / "study.yaml")
    program = re.sub(r"(?m)^(-.*|\+| )", "", code_block("from-ray-tune.md", "diff"))
    names, reports = {}, []
    exec(program.partition("results = ")[0], names)
    assert study.space.parameters.keys() == names["space"].keys()
    names["tune"] = SimpleNamespace(report=reports.append)
    names["objective"](study.space.sample(np.random.default_rng(0)) | {"lr": 0.1, "momentum": 0.9})
    assert len(reports) == study.settings.epochs
    assert reports[-1][study.settings.metric] > 0.9
