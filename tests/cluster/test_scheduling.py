"""Where the real kube-scheduler places a job's pods, and how the job's submitter notices a lost head."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import yaml
from services import program
from workspace import wait_for

from schuss.cluster.k8s.manifests import ROLE, pod_from, pod_templates

IN_A_BUCKET = {"storage": "s3://bucket/tuning", "kubernetes": {"image": "registry.test/schuss:1"}}


def rendered_templates(laptop):
    return pod_templates(next(yaml.safe_load_all(laptop.schuss("k8s render").stdout)))


def add_node(kube, name, gpus):
    """Add a node that is ready. One with GPUs has the taint that clouds give it."""
    room = {"cpu": "8", "memory": "64Gi", "pods": "110", "nvidia.com/gpu": str(gpus)}
    metadata = {"name": name, "labels": {"pool": name}}
    kube.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"capacity": room}})
    taints = [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}] * bool(gpus)
    kube.run("patch", "node", name, "--type=merge", "-p", json.dumps({"spec": {"taints": taints}}))


@contextmanager
def scheduler(kube, folder):
    config = json.loads(kube.config.read_text()) | {"current-context": "admin"}
    (folder / "scheduler.json").write_text(json.dumps(config))
    options = [f"--kubeconfig={folder}/scheduler.json", "--secure-port=0", "--leader-elect=false"]
    with subprocess.Popen([program("kube-scheduler"), *options], stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def test_workers_land_on_the_chosen_gpus_and_the_other_pods_leave_gpus_alone(laptop, kube, tmp_path):
    def placed():
        pods = kube.all("pods")
        return all(pod["status"].get("conditions") for pod in pods) and pods

    laptop.write(**IN_A_BUCKET, resources={"gpus": 0.5}, parallel=6)
    laptop.write(kubernetes=IN_A_BUCKET["kubernetes"] | {"node_selector": {"pool": "a100"}})
    head, worker, submitter = rendered_templates(laptop)
    for name, gpus in {"cpu": 0, "a100": 2, "t4": 4}.items():
        add_node(kube, name, gpus)
    kube.create(*(pod_from(template, "job") for template in (head, submitter, worker, worker, worker)))
    with scheduler(kube, tmp_path):
        pods = wait_for(placed)
    places = sorted((pod["metadata"]["labels"][ROLE], pod["spec"].get("nodeName", "")) for pod in pods)
    assert places == [("head", "cpu"), ("submitter", "cpu"), ("worker", ""), *[("worker", "a100")] * 2]
    (waiting,) = (pod for pod in pods if "nodeName" not in pod["spec"])
    assert "Insufficient nvidia.com/gpu" in waiting["status"]["conditions"][0]["message"]


def test_the_submitter_fails_without_its_head_before_kuberay_gives_the_job_up(laptop):
    def probe_passes(address):
        environment = os.environ | {"RAY_DASHBOARD_ADDRESS": "{}:{}".format(*address)}
        command = [sys.executable, *probe["exec"]["command"][1:]]
        return not subprocess.run(command, env=environment, capture_output=True).returncode

    submitter = rendered_templates(laptop.write(**IN_A_BUCKET))[-1]["spec"]
    probe = submitter["containers"][0]["livenessProbe"]
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as head:  # any answer shows that it is there
        threading.Thread(target=head.handle_request).start()
        assert probe_passes(head.server_address)
    with socket.socket() as gone:
        gone.bind(("127.0.0.1", 0))
        assert not probe_passes(gone.getsockname())
    # KubeRay's Job has three pods, with pauses of 10 and 20 s between them.
    one_pod = probe["periodSeconds"] * probe["failureThreshold"] + probe["timeoutSeconds"]
    assert 3 * one_pod + 30 < 300
