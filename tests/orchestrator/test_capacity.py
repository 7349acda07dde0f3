"""How many trials a cluster takes. Nodes are described here; the autoscaler's types go through Ray."""

import pytest
import ray
from ray.core.generated.autoscaler_pb2 import ClusterConfig

from schuss.orchestrator import InputError
from schuss.orchestrator.execution.capacity import Capacity
from schuss.orchestrator.model.settings import Settings

A100 = {"CPU": 8, "GPU": 2, "accelerator_type:A100": 1, "memory": 64e9}
T4 = {"CPU": 4, "GPU": 1, "accelerator_type:T4": 1, "memory": 16e9}


@pytest.fixture
def capacity(ray_session, monkeypatch):
    def announce(groups):
        config = ClusterConfig()
        for node, count in groups:
            config.node_group_configs.add(resources={name: int(node[name]) for name in node}, max_count=count)
        ray._private.worker.global_worker.gcs_client.report_cluster_config(config.SerializeToString())

    def make(nodes, growth=(), **settings):
        announce(growth)
        monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": node} for node in nodes])
        study = {"name": "s", "command": "true", "metric": "m", "mode": "min", "trials": 1000, "space": {}}
        made = Capacity(Settings.model_validate(study | settings))
        made.check()
        return made.limit

    yield make
    announce([])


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


def test_an_autoscaler_is_asked_for_more(capacity):
    one_gpu = {"resources": {"gpus": 1}}
    assert capacity([{"CPU": 0}], [(A100, 10)], **one_gpu) == 1
    assert capacity([A100], [(A100, 10)], **one_gpu) == 5
    assert capacity([A100], [(A100, 10)], parallel=50, **one_gpu) == 20
    with pytest.raises(InputError, match="the most that a node has is 8 CPU, 2 GPU"):
        capacity([T4], [(A100, 10)], resources={"gpus": 4})
