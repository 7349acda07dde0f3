"""How many trials a fixed cluster takes. Its nodes are described here; test_autoscaling.py has real ones."""

import pytest
import ray

from schuss.orchestrator import InputError
from schuss.orchestrator.execution.capacity import Capacity
from schuss.orchestrator.model.settings import Settings

A100 = {"CPU": 8, "GPU": 2, "accelerator_type:A100": 1, "memory": 64e9}
T4 = {"CPU": 4, "GPU": 1, "accelerator_type:T4": 1, "memory": 16e9}


@pytest.fixture
def capacity(ray_session, monkeypatch):
    def make(nodes, **settings):
        listed = [{"Alive": True, "NodeID": str(id(node)), "Resources": node} for node in nodes]
        monkeypatch.setattr(ray, "nodes", lambda: listed)
        study = {"name": "s", "command": "true", "metric": "m", "mode": "min", "trials": 1000, "space": {}}
        made = Capacity(Settings.model_validate(study | settings))
        made.check()
        return made.limit

    return make


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({}, 12),
        ({"trials": 20}, 5),
        ({"trials": 20, "searcher": "random"}, 12),
        ({"parallel": 3}, 3),
        ({"resources": {"gpus": 0.4}}, 6),
        ({"resources": {"gpus": 2}}, 1),
        ({"resources": {"gpus": 1, "accelerator": "A100"}}, 2),
        ({"resources": {"memory": "20GB"}}, 3),
        ({"resources": {"gpus": 1, "workers": 2}}, 1),
    ],
)
def test_what_fits(capacity, settings, limit):
    assert capacity([A100, T4], **settings) == limit


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"gpus": 1, "accelerator": "H100"}, "no accelerator of type H100"),
        ({"gpus": 1, "workers": 4}, "only 3"),
    ],
)
def test_what_never_fits(capacity, resources, message):
    with pytest.raises(InputError, match=message):
        capacity([A100, T4], resources=resources)
