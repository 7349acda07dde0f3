"""The examples of ordinary training code, through early stopping, a kill, a resume and a download."""

import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from ruamel.yaml import YAML
from workspace import wait_for

EXAMPLES = Path(__file__).parents[1] / "examples"
# A sitecustomize.py, which counts the optimizer's steps and holds the trial once, so that no kill comes late.
HOLD = """
import pathlib, time, wrapt

def count(*_):
    steps = pathlib.Path(__file__).with_name("steps")
    with steps.open("a") as file:
        file.write(".")
    if steps.stat().st_size == {step}:
        time.sleep(600)

wrapt.when_imported("torch.optim.optimizer")(lambda module: module.register_optimizer_step_pre_hook(count))
"""


def run_with_a_kill(workspace, name, good, weak, steps_per_report, has_checkpoint=True, **constants):
    """Runs a good and a weak config, and kills the study within the first. Returns it and its download."""
    shutil.copy(EXAMPLES / f"{name}.py", workspace.folder)
    hold, held_at = workspace.folder.with_name(f"{workspace.folder.name}-hold"), 3 * steps_per_report + 2
    hold.mkdir()
    (hold / "sitecustomize.py").write_text(HOLD.format(step=held_at))
    (hold / "steps").touch()
    settings = YAML(typ="safe").load(EXAMPLES / f"{name}.yaml")
    workspace.settings = settings | {"space": settings["space"] | constants, "env": {"PYTHONPATH": str(hold)}}
    process = workspace.write(trials=2, parallel=1, start=[good, weak]).start()

    def is_held():
        assert process.poll() is None, workspace.finish(process).stderr
        has_reported = any(len(trial.curve_values) == 3 for trial in workspace.trials())
        return has_reported and (hold / "steps").stat().st_size == held_at

    wait_for(is_held)
    os.killpg(process.pid, signal.SIGKILL)
    workspace.finish(process, -signal.SIGKILL)
    (killed,) = workspace.trials()
    assert killed.state == "running"

    workspace.schuss()
    winner, stopped = workspace.trials()
    assert (winner.state, len(winner.attempts), stopped.state) == ("completed", 2, "stopped")
    assert stopped.epochs < winner.epochs
    # A trial with a checkpoint goes on from there, which is before its third report if saves were costly.
    reports = len(winner.curve_values) + len(stopped.curve_values)
    repeated = (hold / "steps").stat().st_size - reports * steps_per_report
    assert repeated < held_at if has_checkpoint else repeated >= held_at

    folder = workspace.folder.with_name(f"{workspace.folder.name}-winner")
    workspace.schuss("best", "--download", str(folder))
    return winner, folder


def test_lightning_script(workspace):
    lightning = pytest.importorskip("lightning")
    good, weak = {"lr": 0.01, "width": 64}, {"lr": 1e-4}
    winner, folder = run_with_a_kill(workspace, "lightning_script", good, weak, 45)
    assert winner.curve_epochs == list(range(1, 13))

    script = runpy.run_path(EXAMPLES / "lightning_script.py")
    model = script["Classifier"].load_from_checkpoint(folder / "checkpoint" / "last.ckpt")
    (metrics,) = lightning.Trainer(logger=False, accelerator="cpu").validate(model, script["load_data"]()[1])
    assert metrics["val_loss"] == pytest.approx(winner.value, rel=1e-4)


def test_huggingface(workspace):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    import huggingface_hub as hub

    try:
        pretrained = hub.snapshot_download(
            "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json", "*.safetensors", "vocab.txt"]
        )
    except Exception as error:
        pytest.skip(f"cannot fetch the pretrained model: {type(error).__name__}")
    good, weak = {"lr": 1e-3, "unfrozen": 1}, {"lr": 1e-5, "unfrozen": 1}
    winner, folder = run_with_a_kill(workspace, "huggingface", good, weak, 8, model=pretrained)
    assert winner.curve_epochs == list(range(8, 49, 8))

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "checkpoint")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "checkpoint")
    _, validation = runpy.run_path(EXAMPLES / "huggingface.py")["load_data"](tokenizer)
    loss = model(**transformers.DataCollatorWithPadding(tokenizer)(validation)).loss
    assert loss.item() == pytest.approx(winner.value, rel=1e-4)


def test_printing_script(workspace, tmp_path, monkeypatch):
    good, weak = {"lr": 0.05, "width": 64}, {"lr": 1e-4}
    winner, folder = run_with_a_kill(workspace, "printing_script", good, weak, 169, has_checkpoint=False)
    assert winner.curve_epochs == list(range(1, 13))
    assert winner.value == min(winner.curve_values)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["printing_script.py", "--width=64", "--epochs=0"])
    script = runpy.run_path(EXAMPLES / "printing_script.py")
    script["model"].load_state_dict(torch.load(folder / "best.pt"))
    loss = torch.nn.functional.cross_entropy(script["model"](script["val_x"]), script["val_y"])
    assert loss.item() == pytest.approx(winner.value, abs=6e-5)  # it prints four decimals
