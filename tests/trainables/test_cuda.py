import itertools
import warnings

import pytest
import torch

from schuss.trainables import data, evaluate, train
from schuss.trainables.settings import read_settings
from schuss.trainables.trainer import Trainer
from schuss.trainables.workers import SINGLE_PROCESS

pytestmark = pytest.mark.cuda
every_model = pytest.mark.parametrize("model", ["mlp", "cnn", "resnet"])
CONFIG = {"data": "digits", "epochs": 4, "lr": 0.05, "batch_size": 32, "schedule": "cosine"}


@every_model
def test_a_model_from_the_gpu_gives_its_score_on_the_cpu(artifacts, model):
    report = list(train(CONFIG | {"model": model}))[-1]
    assert report["val_accuracy"] > 0.93
    # Convolutions on the GPU use TF32.
    assert evaluate(artifacts, "validation")["loss"] == pytest.approx(report["val_loss"], rel=1e-2)


@every_model
def test_a_cuda_graph_trains_alike(model):
    config = CONFIG | {"model": {"name": model, "dropout": 0.2}, "precision": "fp32", "epochs": 2}
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        plain, graphed = (list(train(config | {"cuda_graph": on}))[-1] for on in (False, True))
    assert graphed == pytest.approx(plain, rel=1e-3)


def test_an_epoch_waits_for_the_gpu_only_at_its_ends():
    trainer = Trainer(read_settings(CONFIG), CONFIG, 0, SINGLE_PROCESS)
    assert trainer.data.splits["train"].device.type == "cuda"
    trainer.train_epoch(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainer.train_epoch(1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # One wait to send the order of the samples, and one to read the loss.
    assert 1 <= sum("called a synchronizing" in str(warning.message) for warning in caught) <= 2


def test_data_that_does_not_fit_stays_on_the_host(monkeypatch):
    monkeypatch.setattr(data, "_SHARE_OF_FREE_GPU_MEMORY", 0)
    config = CONFIG | {"data": {"name": "digits", "split_seed": 99}}
    assert Trainer(read_settings(config), config, 0, SINGLE_PROCESS).data.splits["train"].device.type == "cpu"
    assert list(train(config))[-1]["val_accuracy"] > 0.93


@pytest.mark.parametrize(
    "optimizer", ["sgd", "momentum", "nag", "torch_nag", "adagrad", "adadelta", "rmsprop", "adamw"]
)
def test_a_resumed_trial_ends_like_an_unbroken_one(monkeypatch, optimizer):
    config = CONFIG | {"model": {"dropout": 0.2}, "optimizer": optimizer, "lr": 0.003, "max_grad_norm": 1}
    unbroken = list(train(config))
    assert unbroken[-1]["val_loss"] < unbroken[0]["val_loss"]
    monkeypatch.setenv("SCHUSS_CHECKPOINT", "checkpoint")
    config["checkpoint_seconds"] = 0
    assert list(itertools.islice(train(config), 2)) + list(train(config)) == unbroken


def test_trial_after_trial_holds_no_more_memory():
    held = []
    for _ in range(6):
        list(train(CONFIG | {"model": "cnn", "epochs": 1}))
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert held[-1] == held[1]


def test_the_python_in_a_users_model_runs_at_every_step(own_code, artifacts):
    own_code("""
        class Counting(nn.Linear):
            steps = 0

            def forward(self, images):
                self.steps += self.training
                self.seen.fill_(self.steps)
                return super().forward(images.flatten(1))

        def build():
            model = Counting(64, 10)
            model.register_buffer("seen", torch.zeros(()))
            return model
    """)
    list(train(CONFIG | {"model": "my.py:build"}))
    assert torch.load(artifacts / "weights.pt")["network"]["seen"] == 4 * (1257 // 32)


def test_a_graph_trains_on_a_loader_that_pins_memory(own_code):
    own_code("""
        def load():
            samples = [(torch.randn(4) + 4 * (index % 2), index % 2) for index in range(400)]
            return DataLoader(samples, 32, num_workers=1, pin_memory=True)
    """)
    assert list(train(CONFIG | {"data": "my.py:load", "cuda_graph": True}))[-1]["val_accuracy"] > 0.95


def test_a_regression_and_a_compiled_network_learn():
    config = CONFIG | {"data": "diabetes", "lr": 0.01}
    plain, compiled = (list(train(config | {"compile": on}))[-1]["val_mae"] for on in (False, True))
    assert plain < 55
    assert compiled == pytest.approx(plain, rel=0.05)
