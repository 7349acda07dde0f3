import itertools
import math
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from schuss.trainables import evaluate, load_model, train
from schuss.trainables.settings import read_settings
from schuss.trainables.trainer import Trainer, lr_factor
from schuss.trainables.workers import SINGLE_PROCESS

SMALL = {"data": "digits", "model": {"width": 32, "depth": 1}, "epochs": 3}
AUGMENTED = """
    class Noisy(Dataset):
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return torch.randn(4) + index % 2 + random.random() + np.random.rand(), index % 2

    def load():
        return Noisy()

    def sampled():
        sampler = WeightedRandomSampler([1] * 60, 40, generator=torch.Generator())
        return DataLoader(Noisy(), 8, sampler=sampler), Noisy()
"""


def last(config):
    return list(train(config))[-1]


def load(path):
    return torch.load(path, weights_only=True)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("model", ["mlp", "cnn", {"name": "resnet", "width": 8}])
def test_the_built_in_models_learn_the_digits(model):
    reports = list(train({"data": "digits", "model": model, "epochs": 3, "lr": 0.05, "batch_size": 32}))
    assert [list(report) for report in reports] == [["train_loss", "val_loss", "val_accuracy"]] * 3
    assert {type(value) for value in reports[-1].values()} == {float}
    assert reports[-1]["val_accuracy"] > 0.93


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "batch_size": 1, "epochs": 1},
        {"optimizer": "sgd", "batch_size": "all", "lr": 1, "epochs": 30},
        {"optimizer": "momentum", "lr": 0.1, "dampening": 0.1, "schedule": "step"},
        {"optimizer": "torch_momentum", "lr": 0.1, "schedule": "exponential", "warmup_epochs": 0.5},
        {"optimizer": "torch_nag", "lr": 0.1, "precision": "bf16", "max_grad_norm": 1},
        {"optimizer": "adagrad", "lr": 0.1, "momentum": 0.9},
        {"optimizer": "adadelta", "rho": 0.95, "beta2": None},
        {"optimizer": "rmsprop", "momentum": 0.5},
        {"optimizer": "adamw", "lr": 0.02, "beta2": 0.99, "schedule": "cosine"},
    ],
    ids=lambda options: options["optimizer"],
)
def test_every_optimizer_learns(options):
    assert last(SMALL | options)["val_accuracy"] > 0.85


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer": "momentum"},
        {"optimizer": "torch_nag"},
        {"momentum": 0.5},
        {"dampening": 0.5},
        {"weight_decay": 0.1},
        {"evaluate_at": "look_ahead"},
        {"max_grad_norm": 0.01},
        {"label_smoothing": 0.2},
        {"precision": "bf16"},
        {"warmup_epochs": 0.5},
        {"decay": 0.5},
        {"decay_epochs": 3},
        {"seed": 1},
    ],
    ids=str,
)
def test_each_option_takes_effect(change):
    config = SMALL | {"epochs": 1, "schedule": "exponential"}
    assert last(config) == last(config)
    assert last(config | change) != last(config)


def test_the_loop_is_the_textbook_loop():
    config = SMALL | {"optimizer": "torch_nag", "lr": 0.1, "batch_size": "all", "schedule": "cosine"}
    start = Trainer(read_settings(config), config, 0, SINGLE_PROCESS)
    network, part = start.network, start.data.splits["train"]
    optimizer = torch.optim.SGD(network.parameters(), 0.1, 0.9, nesterov=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
    for report in train(config):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(part.inputs), part.targets)
        loss.backward()
        optimizer.step()
        scheduler.step()
        assert report["train_loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({"schedule": "constant", "warmup_epochs": 2}, [0.25, 0.75, 1, 1, 1, 1]),
        ({"schedule": "step"}, [1, 1, 0.1, 0.1, 0.01, 0.01]),
        ({"schedule": "exponential", "decay": 0.5, "decay_epochs": 1}, [2.0**-epoch for epoch in range(6)]),
        ({"schedule": "cosine", "warmup_epochs": 3}, [1 / 6, 3 / 6, 5 / 6, 1, 0.75, 0.25]),
        ({"schedule": "cosine", "warmup_epochs": 8}, [step / 16 for step in range(1, 12, 2)]),
    ],
)
def test_schedules(options, factors):
    settings = read_settings({"data": "digits", "epochs": 6, **options})
    assert [lr_factor(settings, 2 * epoch, 2) for epoch in range(6)] == pytest.approx(factors)


def test_the_trials_seed_sets_the_training(monkeypatch):
    monkeypatch.setenv("SCHUSS_SEED", "7")
    assert last(SMALL) == last(SMALL | {"seed": 7}) != last(SMALL | {"seed": 8})


def test_a_diverged_run_reports_nothing_finite_and_keeps_no_weights(artifacts):
    reports = list(train({"data": "digits", "lr": 1e6}))
    assert len(reports) < 10
    assert [math.isnan(value) for value in reports[-1].values()] == [True] * 3
    assert not artifacts.exists()


@pytest.mark.parametrize(
    ("score", "metric", "mode", "choose"),
    [
        ("last", "val_loss", "min", None),
        ("best", "val_loss", "min", min),
        ("best", "val_accuracy", "max", max),
    ],
)
def test_the_weights_are_those_of_the_scored_epoch(artifacts, monkeypatch, score, metric, mode, choose):
    for name, value in {"SCORE": score, "METRIC": metric, "MODE": mode}.items():
        monkeypatch.setenv(f"SCHUSS_{name}", value)
    trial = train(SMALL | {"lr": 0.1, "epochs": 100})
    best, values = choose or min, []
    # Until it overfits, so that neither the first epoch nor the last is the best.
    while not values or best(values) in (values[0], values[-1]):
        values.append(next(trial)[metric])
    trial.close()
    expected = choose(values) if choose else values[-1]
    assert evaluate(artifacts, "validation")[metric.removeprefix("val_")] == pytest.approx(expected, rel=1e-5)
    assert load(artifacts / "weights.pt")["epoch"] == values.index(expected) + 1


def test_where_nag_is_evaluated_does_not_change_its_path():
    true, ahead = (last(SMALL | {"evaluate_at": point}) for point in ("true_weights", "look_ahead"))
    assert true["train_loss"] == ahead["train_loss"]


@pytest.mark.parametrize(
    "options",
    [
        {"model": {"dropout": 0.3}, "schedule": "cosine", "warmup_epochs": 2.5, "dampening": 0.1},
        {"model": {"name": "resnet", "width": 2}, "optimizer": "adamw", "batch_size": 256},
        {"data": "my.py:load", "optimizer": "rmsprop", "batch_size": 16, "precision": "bf16"},
        {"data": "my.py:sampled", "optimizer": "momentum", "schedule": "step"},
    ],
    ids=["dropout", "batch norm", "augmentation", "own sampler"],
)
def test_a_resumed_trial_ends_bit_for_bit_like_an_unbroken_one(own_code, monkeypatch, tmp_path, options):
    own_code(AUGMENTED)
    config = SMALL | {"epochs": 4, "checkpoint_seconds": 0} | options
    monkeypatch.setenv("SCHUSS_SCORE", "best")

    def start(name):
        monkeypatch.setenv("SCHUSS_CHECKPOINT", name)
        monkeypatch.setenv("SCHUSS_ARTIFACTS", name)
        return train(config)

    unbroken = list(start("unbroken"))
    broken = start("broken")
    reports = list(itertools.islice(broken, 2))
    shutil.copytree("broken", "resumed")
    broken.close()
    assert reports + list(start("resumed")) == unbroken
    ends = [load(f"{name}/checkpoint.pt")["trainer"] for name in ("resumed", "unbroken")]
    assert_identical(*([end["network"], end["optimizer"]["state"]] for end in ends))
    assert_identical(*(load(f"{name}/weights.pt")["network"] for name in ("resumed", "unbroken")))


def test_a_trial_resumed_at_its_end_still_saves_its_weights(artifacts, monkeypatch):
    monkeypatch.setenv("SCHUSS_CHECKPOINT", "checkpoint")
    config = SMALL | {"checkpoint_seconds": 0}
    report = last(config)
    shutil.rmtree(artifacts)
    assert list(train(config)) == []
    assert evaluate(artifacts, "validation")["accuracy"] == pytest.approx(report["val_accuracy"])
    with pytest.raises(ValueError, match="another config: lr changed"):
        last(config | {"lr": 0.5})


def test_short_epochs_write_no_checkpoint(monkeypatch, tmp_path):
    monkeypatch.setenv("SCHUSS_CHECKPOINT", "checkpoint")
    last(SMALL | {"checkpoint_seconds": 3600})
    assert not list(tmp_path.iterdir())


def test_numpy_numbers_in_the_config_leave_files_that_load_safely(artifacts):
    last({"data": "digits", "epochs": np.int64(1), "lr": np.float64(0.1), "model": {"width": np.int64(8)}})
    assert load_model(artifacts)(torch.zeros(1, 8, 8)).shape == (1, 10)


def test_a_compiled_network_trains_alike():
    with torch.compiler.set_stance(force_backend="aot_eager"):
        compiled = last(SMALL | {"compile": True})
    assert compiled == pytest.approx(last(SMALL))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_decai": None}, "'weight_decai'. Did you mean 'weight_decay'"),
        ({"optimizer": "adam"}, "optimizer 'adam'. Did you mean 'adamw'"),
        ({"schedule": "cos"}, "Did you mean 'cosine'"),
        ({"model": "resnet18"}, "Did you mean 'resnet'"),
        ({"model": {"widht": 8}}, "'model.widht'. Did you mean 'model.width'"),
        ({"model": {"width": 8.5}}, "model.width is 8.5"),
        ({"model": {"dropout": 1}}, "model.dropout is 1"),
        ({"model": {"activation": "ReLu"}}, "model.activation 'ReLu'. Did you mean 'relu'"),
        ({"model": "cnn", "data": "diabetes"}, "needs images"),
        ({"data": "digit"}, "Did you mean 'digits'"),
        ({"data": {"name": "digits", "validaton": 0.1}}, "Did you mean 'data.validation'"),
        ({"data": {"name": "digits", "task": "regresion"}}, "Did you mean 'regression'"),
        ({"data": {"name": "digits", "validation": 0.9, "test": 0.1}}, "train part of the data is empty"),
        ({"data": None}, "needs `data`"),
        ({"model": torch.nn.Linear}, "Give a function by its name"),
        ({"data": 3}, "data is 3"),
        ({"momentum": 1}, "momentum is 1: it should be less than 1"),
        ({"lr": math.nan}, "lr is nan"),
        ({"batch_size": 0}, "positive integer or 'all'"),
        ({"cuda_graph": True}, "cuda_graph needs a GPU"),
    ],
)
def test_a_bad_config_names_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        last(SMALL | change)


def test_a_trial_spares_itself_the_import_of_the_compiler():
    code = (
        f"import sys, schuss.trainables as t; list(t.train({SMALL})); print('torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_importing_the_package_loads_no_torch():
    code = "import sys, schuss.trainables; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
