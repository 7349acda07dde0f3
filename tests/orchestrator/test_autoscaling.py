"""Studies under Ray's real autoscalers, whose fake node provider runs each node on the head."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from hosts import ray_hosts
from workspace import Workspace, wait_for

pytestmark = pytest.mark.slow

HEAD_ID = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
EMPTY_LISTS = (
    "initialization_commands",
    "setup_commands",
    "head_setup_commands",
    "worker_setup_commands",
    "head_start_ray_commands",
    "worker_start_ray_commands",
    "cluster_synced_files",
)
CLUSTER = {
    "cluster_name": "fake_multinode",
    "max_workers": 3,
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": HEAD_ID,
    },
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "trials": {
            "resources": {"CPU": 1, "object_store_memory": 10**8},
            "node_config": {},
            "max_workers": 3,
        },
    },
    "head_node_type": "ray.head.default",
    "upscaling_speed": 1000.0,
    "idle_timeout_minutes": 0.25,
    "auth": {},
    "file_mounts": {},
    **{name: [] for name in EMPTY_LISTS},
}
WAITS_FOR_ANOTHER = """
    import os, pathlib, time

    def fit(config):
        notes = pathlib.Path(os.environ["NOTES"])
        (notes / f"{os.environ['SCHUSS_TRIAL']}.here").touch()
        while len(list(notes.glob("*.here"))) < 2:
            time.sleep(0.05)
        return config["x"]
"""
LIST_NODES = "import ray; ray.init(); print([node['Alive'] for node in ray.nodes()])"


@pytest.fixture
def study_on(tmp_path, empty_store):
    @contextmanager
    def start(version, config):
        (tmp_path / "study/.schuss").mkdir(parents=True)
        shutil.copyfile(empty_store, tmp_path / "study/.schuss/mlflow.db")
        (tmp_path / "cluster.yaml").write_text(json.dumps(config))
        env = {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": str(version - 1),
            "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
            **({} if config else {"RAY_NODE_TYPE_NAME": "headgroup"}),
        }
        options = [f"--autoscaling-config={tmp_path}/cluster.yaml"] * bool(config)
        with ray_hosts(workers=0, env=env, head_options=options) as hosts, hosts.head.entered():
            workspace = Workspace(tmp_path / "study", hosts.driver_env)
            yield workspace.write(
                WAITS_FOR_ANOTHER, parallel=2, searcher="random", env={"NOTES": str(tmp_path)}
            )
            workspace.close()

    return start


@pytest.mark.parametrize("version", [1, 2])
def test_a_cluster_grows_from_nothing_to_parallel_and_shrinks_at_the_end(study_on, version):
    def nodes():
        listed = subprocess.check_output(["python", "-c", LIST_NODES], env=workspace.env, text=True)
        return listed.count("True"), listed.count("False")

    with study_on(version, CLUSTER) as workspace:
        workspace.schuss()
        assert [trial.state for trial in workspace.trials()] == ["completed"] * 4
        wait_for(lambda: nodes() == (1, 2))
        if version == 2:
            refusal = workspace.write(trials=5, resources={"gpus": 1}).schuss(status=2).stderr
            assert "the autoscaler cannot add what is missing" in refusal


def test_a_fixed_cluster_whose_autoscaler_only_watches_refuses_what_cannot_fit(study_on):
    with study_on(2, None) as workspace:  # as KubeRay starts one
        assert "the most that a node has is 0 CPU" in workspace.schuss(status=2).stderr
