"""`schuss k8s` against a real API server, with minimal permissions. The tests act as the operator."""

import base64
import json
import subprocess

import pytest
import yaml
from kube import CRD, REAL_CRDS
from workspace import SCHUSS, free_port, wait_for

from schuss.cluster.k8s import launcher as kube_launcher
from schuss.cluster.k8s.client import KubeApiError, KubeClient
from schuss.cluster.k8s.launcher import KubeRayLauncher
from schuss.cluster.k8s.manifests import pod_from, pod_templates

BASE = {"image": "registry.test/schuss:1", "volume": "results"}
SHARED = ("--no-wait", "--set", "name=study")
EVERYTHING = {
    "secrets": ["hub"],
    "node_selector": {"pool": "gpu", "spot": True, "on": "no"},
    "service_account": "tuner",
    "pull_secrets": ["registry"],
    "queue": "research",
    "patch": {"metadata": {"annotations": {"team": "$(vision)"}}},
    "worker_patch": {
        "spec": {
            "containers": [{"name": "ray", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        }
    },
}


def container_status(**state):
    """Return a pod's `containerStatuses` with one container in this state."""
    return [{"name": "ray", "image": "registry.test/schuss:1", "imageID": "", "state": state}]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"name": "9 Études $(x) " + "long" * 20, "resources": {"cpus": 0.3, "gpus": 0.25, "memory": "1.5GB"}},
        {"resources": {"gpus": 2, "workers": 2, "accelerator": "H100"}, "kubernetes": BASE | EVERYTHING},
        {"storage": "s3://bucket/tuning", "env": {"A": "yes"}, "kubernetes": BASE | {"autoscale": True}},
    ],
)
def test_rendered_manifests_and_their_pods_pass_strict_validation(laptop, kube, settings):
    text = laptop.write(**settings).schuss("k8s render", "--with-secrets").stdout
    kube.run("create", "--validate=strict", "-f", "-", text=text)
    pods = [pod_from(template, "check") for template in pod_templates(kube.job())]
    assert len(kube.create(*pods, dry_run=True)) == 3
    (secret,) = kube.all("secrets")
    assert base64.b64decode(secret["data"]["study.yaml"]) == laptop.file.read_bytes()


def test_the_mlflow_manifests_and_their_pods_pass_strict_validation(kube):
    kube.run("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=restricted")
    text = subprocess.run(
        [*SCHUSS, "k8s", "setup", "mlflow"], capture_output=True, text=True, check=True
    ).stdout
    kube.run("apply", "--validate=strict", "-f", "-", text=text)
    pods = []
    for spec in (each["spec"] for each in yaml.safe_load_all(text) if "template" in each["spec"]):
        pods.append(pod_from(spec["template"], "check"))
        for claim in (each["metadata"]["name"] for each in spec.get("volumeClaimTemplates", ())):
            pods[-1]["spec"]["volumes"] = [{"name": claim, "persistentVolumeClaim": {"claimName": claim}}]
    assert len(kube.create(*pods, dry_run=True)) == 2


@pytest.mark.skipif(not REAL_CRDS, reason="needs KubeRay's CRDs in the folder that KUBERAY_CRDS names")
def test_the_server_checks_a_rayjob_strictly(laptop, kube):
    ray_job = next(yaml.safe_load_all(laptop.schuss("k8s render").stdout))
    ray_job["spec"]["backofLimit"] = 1
    with pytest.raises(KubeApiError, match=r"unknown field.*backofLimit"):
        KubeClient().create(ray_job, dry_run=True)


def test_a_launch_is_followed_through_its_problems_and_a_retry_to_its_end(laptop, kube):
    def operate():
        kube.set_job_status("Initializing", rayClusterName="study-abc")
        no_room = {
            "type": "PodScheduled",
            "status": "False",
            "message": "0/3 nodes: Insufficient nvidia.com/gpu",
        }
        kube.add_pod("worker", conditions=[no_room])
        kube.add_pod("worker", conditions=[no_room])
        kube.add_pod("head", containerStatuses=container_status(waiting={"reason": "ImagePullBackOff"}))
        for cluster in ("study-abc", "another"):
            about = {"kind": "RayCluster", "name": cluster, "namespace": kube.namespace}
            event = {"type": "Warning", "involvedObject": about, "message": f"exceeded quota in {cluster}"}
            kube.create({"apiVersion": "v1", "kind": "Event", "metadata": {"name": cluster}, **event})
        yield
        yield
        kube.run("delete", "pods", "--all", "--force")
        kube.set_job_status("Running")
        submitter = kube.add_pod("submitter", "Trial 0 completed\nTrial 1 com", phase="Running")
        yield
        kube.logs[submitter] += "pleted\n"
        yield
        kube.run("delete", "pods", "--all", "--force")
        kube.set_job_status("Retrying")
        yield
        kube.add_pod("submitter", "Resuming\n[result] x: 0.5\n", phase="Succeeded")
        kube.set_job_status("Complete", jobStatus="SUCCEEDED")

    done = laptop.schuss("k8s launch", between_polls=operate())
    for once in (
        "A worker pod cannot be scheduled yet: 0/3 nodes: Insufficient nvidia.com/gpu",
        "A head pod cannot pull the image registry.test/schuss:1",
        "exceeded quota",
        "Trial 0 completed\n",
        "Trial 1 completed\n",
        "resumes on a new cluster",
        "Resuming\n",
    ):
        assert done.stderr.count(once) == 1, done.stderr
    assert done.stdout == "x: 0.5\n"
    assert "has finished" in laptop.schuss("status").stdout
    assert laptop.schuss("logs").stdout.startswith("Resuming\n")


@pytest.mark.parametrize(
    ("phase", "status", "exit_status", "words"),
    [
        (
            "Failed",
            {"message": "Job entrypoint command failed with exit code 2, last logs"},
            2,
            "exit status 2",
        ),
        ("Failed", {"reason": "SubmissionFailed", "message": "no head"}, 1, "SubmissionFailed: no head"),
        ("Failed", {"reason": "JobStatusCheckTimeoutExceeded"}, 1, "`schuss k8s launch` again"),
        ("ValidationFailed", {"message": "The RayJob spec is invalid"}, 2, "spec is invalid"),
        ("Complete", {"jobStatus": "STOPPED"}, 130, "was stopped"),
    ],
)
def test_a_launch_exits_with_the_status_of_the_job(laptop, kube, phase, status, exit_status, words):
    operator = (kube.set_job_status(phase, **status) for _ in range(1))
    assert words in laptop.schuss("k8s launch", status=exit_status, between_polls=operator).stderr


def test_launching_again_never_duplicates_a_job_and_replaces_a_stopped_one(laptop, kube):
    laptop.setenv(AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="hunter2")
    laptop.write(storage="s3://bucket/tuning", env={"TOKEN": "hunter3"}).schuss("k8s launch", "--no-wait")
    first, (code,), (secret,) = kube.job(), kube.all("configmaps"), kube.all("secrets")
    assert {each["metadata"]["ownerReferences"][0]["uid"] for each in (code, secret)} == {
        first["metadata"]["uid"]
    }
    assert "hunter" not in json.dumps([first, code])
    assert json.loads(base64.b64decode(secret["data"]["job.json"]))["variables"]["AWS_SECRET_ACCESS_KEY"]
    kube.set_job_status("Running")
    assert "already running" in laptop.schuss("k8s launch", "--no-wait").stderr

    def suspend():
        assert kube.job()["spec"]["suspend"]
        yield kube.set_job_status("Suspended")

    assert (
        "was stopped"
        in laptop.schuss("logs", "--follow", status=130, between_polls=_stop(laptop, suspend())).stderr
    )
    assert kube.job()["metadata"]["uid"] == first["metadata"]["uid"]
    laptop.write("def fit(config):\n    return 0\n").schuss("k8s launch", "--no-wait")
    assert kube.job()["metadata"]["uid"] != first["metadata"]["uid"]
    assert kube.all("configmaps")[0]["binaryData"] != code["binaryData"]


def _stop(laptop, operator):
    """Run `schuss stop` in a second process, and let the operator act on it."""
    stopping = laptop.start("stop")
    wait_for(lambda: "Stopping" in stopping.logs[1].read_text() or stopping.poll() is not None)
    next(operator)
    assert "was stopped" in laptop.finish(stopping).stderr
    yield


def test_two_projects_with_one_study_name_get_a_rayjob_each(laptop, kube):
    other = laptop.other_project("def fit(config):\n    return 2\n")
    other_name = other.study.project.own_name("study")
    for project in (laptop, other):
        assert "Created" in project.schuss("k8s launch", "--no-wait").stderr
    assert "RayJob study in" in laptop.schuss("status").stdout
    assert f"RayJob {other_name} in" in other.schuss("status").stdout
    assert "already running as the RayJob study in" in other.schuss("k8s launch", *SHARED).stderr

    # A launch under the explicit name leaves the plain name with the first project.
    kube.set_status("rayjob/study", jobDeploymentStatus="Complete", jobStatus="SUCCEEDED")
    assert "Created the RayJob study in" in other.schuss("k8s launch", *SHARED).stderr
    other.schuss("stop")
    assert kube.job()["metadata"]["name"] == "study"
    assert "has no job" in other.schuss("status", status=2).stderr
    assert "RayJob study in" in laptop.schuss("status").stdout


def test_a_project_that_loses_the_race_for_a_name_gets_its_own_rayjob(laptop, kube, monkeypatch):
    other, dry_run = laptop.other_project("def fit(config):\n    return 2\n"), KubeRayLauncher._dry_run

    def launch_the_other_first(*arguments):
        monkeypatch.setattr(KubeRayLauncher, "_dry_run", dry_run)
        other.schuss("k8s launch", "--no-wait")
        dry_run(*arguments)

    monkeypatch.setattr(KubeRayLauncher, "_dry_run", launch_the_other_first)
    launched = laptop.schuss("k8s launch", "--no-wait").stderr
    assert f"Created the RayJob {laptop.study.project.own_name('study')} in" in launched
    assert len(kube.all("rayjobs")) == 2


def test_a_rayjob_of_an_earlier_version_is_managed_but_must_be_launched_again_to_be_read(laptop, kube):
    labels = {"app.kubernetes.io/managed-by": "schuss", "app.kubernetes.io/instance": "study"}
    ray_job = next(yaml.safe_load_all(laptop.schuss("k8s render").stdout))
    ray_job["metadata"] = {
        "name": "study",
        "labels": labels,
        "annotations": {"schuss/storage": "/mnt/schuss"},
    }
    kube.create(ray_job)
    location = {"address": None, "context": "user", "namespace": kube.namespace}
    (laptop.folder / ".schuss/remote").mkdir(parents=True)
    (laptop.folder / ".schuss/remote/study.json").write_text(
        json.dumps(location | {"has_credentials": False, "since": 1.0})
    )
    kube.set_job_status("Running")
    kube.add_pod("submitter", "Trial 0 completed\n", phase="Running")
    assert (
        "is running.\nThe study is kept in /mnt/schuss on the head's volume" in laptop.schuss("status").stdout
    )
    assert laptop.schuss("logs").stdout == "Trial 0 completed\n"
    for command, *options in (["trials"], ["best"], ["add", "x=0.5"]):
        assert "Launch it again" in laptop.schuss(command, *options, status=2).stderr
    operator = (kube.set_job_status("Suspended") for _ in range(1))
    assert "was stopped" in laptop.schuss("stop", between_polls=operator).stderr
    assert "Created the RayJob study in" in laptop.schuss("k8s launch", "--no-wait").stderr


def test_a_pod_that_a_policy_forbids_is_not_taken_for_a_missing_permission(laptop, kube):
    kube.run("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=restricted")
    error = laptop.schuss("k8s launch", "--no-wait", status=2).stderr
    assert "violates PodSecurity" in error
    assert "permission denied" not in error


def test_a_queued_job_waits_and_is_stopped_by_deleting_it(laptop, kube):
    laptop.schuss("k8s launch", "--no-wait", "--set", "kubernetes.queue=research")
    kube.set_job_status("Suspended")
    assert "is waiting in the queue research" in laptop.schuss("status").stdout
    assert "was deleted" in laptop.schuss("stop").stderr
    assert not kube.all("rayjobs")


def test_the_context_and_namespace_are_remembered(laptop, kube):
    first = kube.namespace
    kube.enter_new_namespace()
    laptop.schuss("k8s launch", "--no-wait", "--context", "admin", "-n", first)
    assert not kube.all("rayjobs")
    assert f"in namespace {first} is waiting for the KubeRay operator" in laptop.schuss("status").stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--context", "stranger"], 'permission denied: rayjobs.ray.io "study" is forbidden'),
        (["--context", "nowhere"], "nowhere"),
        (
            ["--context", "admin", "-n", "nowhere", "--set", "storage=s3://b"],
            'namespaces "nowhere" not found',
        ),
        (["--set", "kubernetes.volume=other"], "no PersistentVolumeClaim other"),
        (["--set", "kubernetes.patch.spec.nodeSelektor.a=b"], "nodeSelektor"),
        (
            [
                "--set",
                "kubernetes.patch.spec.containers=[{name: ray, volumeMounts: [{name: v, mountPath: /v}]}]",
            ],
            'Not found: "v"',
        ),
    ],
)
def test_a_launch_that_cannot_work_says_why_and_leaves_nothing(laptop, kube, options, words):
    assert words in laptop.schuss("k8s launch", *options, status=2).stderr
    assert not kube.all("rayjobs,configmaps,secrets,pods")


def test_a_denied_log_is_reported_and_the_job_is_still_followed(laptop, kube):
    def operate():
        kube.set_job_status("Running")
        kube.add_pod("submitter", phase="Running")
        kube.run("patch", "role/schuss-user", "--type=json", "-p", '[{"op": "remove", "path": "/rules/3"}]')
        wait_for(lambda: not kube.succeeds("auth", "can-i", "get", "pods", "--subresource=log", "--as=user"))
        yield
        yield
        kube.set_job_status("Complete", jobStatus="SUCCEEDED")

    assert (
        "log cannot be read: permission denied" in laptop.schuss("k8s launch", between_polls=operate()).stderr
    )


def test_a_missing_operator_is_reported(laptop, kube, monkeypatch):
    monkeypatch.setattr(kube_launcher, "OPERATOR_SECONDS", 0)
    assert "No KubeRay operator has picked up the job" in laptop.schuss("k8s launch", status=2).stderr
    laptop.schuss("stop")
    kube.run("delete", "crd", CRD)
    try:
        wait_for(lambda: not kube.succeeds("get", "--raw=/apis/ray.io/v1/rayjobs"))
        assert "KubeRay operator is not installed" in laptop.schuss("k8s launch", status=2).stderr
    finally:
        kube.install_crds()


def test_a_kubeconfig_that_does_not_work_is_reported(laptop, kube):
    config, path = json.loads(kube.config.read_text()), laptop.folder.with_name("kubeconfig")
    laptop.setenv(KUBECONFIG=path)
    assert "cannot be used" in laptop.schuss("k8s launch", status=2).stderr
    config["users"][1]["user"]["token"] = "expired"
    path.write_text(json.dumps(config))
    assert "does not accept the credentials" in laptop.schuss("k8s launch", status=2).stderr
    config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{free_port()}"
    path.write_text(json.dumps(config))
    assert "does not answer" in laptop.schuss("k8s launch", status=2).stderr
    path.write_text("users: [token: hunter2: }")
    assert laptop.schuss("k8s launch", status=2).stderr.endswith("is damaged\n")
