"""The objects that run a study on Kubernetes: a RayJob, a ConfigMap with its code and a Secret."""

import base64
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any

import yaml

from schuss.cluster.bootstrap import version_problem
from schuss.cluster.errors import ClusterError
from schuss.cluster.k8s.options import KubernetesOptions
from schuss.cluster.k8s.patching import patched
from schuss.cluster.k8s.sizing import OBJECT_STORE_BYTES, Demand
from schuss.cluster.parcel import Parcel, archive, digest, entrypoint, job_name
from schuss.cluster.project_id import ProjectId

Manifest = dict[str, Any]

LARGEST_PARCEL = 10**6  # a ConfigMap holds one MiB
MANAGER, INSTANCE, ROLE = (f"app.kubernetes.io/{key}" for key in ("managed-by", "instance", "component"))
QUEUE = "kueue.x-k8s.io/queue-name"
STORAGE, PROJECT = "schuss/storage", "schuss/project"
CONTAINER = "ray"
ERRAND_SECONDS = 600
PID_FILE = "/tmp/schuss-driver.pid"
_CODE, _PRIVATE = "/mnt/schuss-code", "/mnt/schuss-private"
_RAY_GROUP = 100  # of the user in Ray's images, who must be able to write to the volume
# KubeRay deletes a suspended cluster without a word to the job. `ray job stop` would forfeit the retries.
_END_DRIVER = f'pid=$(cat {PID_FILE}) && kill "$pid" && while kill -0 "$pid"; do sleep 1; done; true'


@dataclass(frozen=True)
class Launch:
    study: str
    image: str
    storage: str  # a bucket, or the folder at which the head mounts the volume
    demand: Demand
    options: KubernetesOptions
    parcel: Parcel
    project: ProjectId | None = None

    @property
    def name(self) -> str:
        return job_name(self.study)

    def manifests(self, namespace: str | None = None) -> list[Manifest]:
        code = {self._archive_name: base64.b64encode(self._archive).decode()}
        objects = [
            self._object("ray.io/v1", "RayJob", self.name) | self._ray_job(),
            self._object("v1", "ConfigMap", f"{self.name}-schuss") | {"binaryData": code},
            self._object("v1", "Secret", f"{self.name}-schuss") | {"stringData": dict(self.parcel.private)},
        ]
        return [patched(manifest, {"metadata": {"namespace": namespace}}) for manifest in objects]

    @cached_property
    def _archive(self) -> bytes:
        return archive(self.parcel.code, LARGEST_PARCEL)

    @property
    def _archive_name(self) -> str:
        return f"code-{digest(self._archive)}.zip"

    @property
    def _labels(self) -> dict[str, str]:
        return {MANAGER: "schuss", INSTANCE: self.name}

    def _object(self, api: str, kind: str, name: str) -> Manifest:
        return {"apiVersion": api, "kind": kind, "metadata": {"name": name, "labels": self._labels}}

    def _ray_job(self) -> Manifest:
        options = self.options
        cluster: Manifest = {
            "rayVersion": _ray_version(self.image),
            "authOptions": {"mode": "token"},
            "headGroupSpec": self._head_group(),
            "workerGroupSpecs": [self._worker_group()],
        }
        if options.autoscale:
            cluster |= {"enableInTreeAutoscaling": True, "autoscalerOptions": {"version": "v2"}}
        submitter = {"spec": {"containers": [_container(cpu="500m", memory="1Gi")]}}
        labels = self._labels | ({QUEUE: options.queue} if options.queue else {})
        annotations = {STORAGE: self.storage} | ({PROJECT: str(self.project)} if self.project else {})
        return {
            "metadata": {"name": self.name, "labels": labels, "annotations": annotations},
            "spec": {
                "entrypoint": entrypoint(_PRIVATE),
                "runtimeEnvYAML": json.dumps({"working_dir": f"file://{_CODE}/{self._archive_name}"}),
                "submissionMode": "K8sJobMode",  # its pod keeps the log when the cluster has gone
                "backoffLimit": options.restarts,
                "shutdownAfterJobFinishes": True,
                "suspend": bool(options.queue),
                "submitterPodTemplate": self._template("submitter", submitter),
                "rayClusterSpec": cluster,
            },
        }

    def _head_group(self) -> Manifest:
        container = _container(cpu="2", memory=self.options.head_memory)
        container["lifecycle"] = {"preStop": {"exec": {"command": ["sh", "-c", _END_DRIVER]}}}
        spec: Manifest = {"containers": [container], "terminationGracePeriodSeconds": 60}
        if "://" not in self.storage:
            # Workers send their files through the head, so the claim may be ReadWriteOnce.
            container["volumeMounts"] = [{"name": "storage", "mountPath": self.storage}]
            spec["volumes"] = [
                {"name": "storage", "persistentVolumeClaim": {"claimName": self.options.volume}}
            ]
            spec["securityContext"] = {"fsGroup": _RAY_GROUP, "fsGroupChangePolicy": "OnRootMismatch"}
        return {
            "rayStartParams": _start_parameters(cpus=0, gpus=0),
            "template": self._template("head", self._ray_node({"spec": spec}), self.options.head_patch),
        }

    def _worker_group(self) -> Manifest:
        demand, options = self.demand, self.options
        gpus = {options.gpu_resource: str(demand.pod_gpus)} if demand.gpus else {}
        spec: Manifest = {
            "containers": [_container(str(demand.pod_cpus), demand.pod_memory, gpus)],
            "nodeSelector": options.node_selector or None,
            "tolerations": [{"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in gpus]
            or None,
        }
        parameters = _start_parameters(demand.pod_cpus, demand.pod_gpus)
        if demand.accelerator and options.node_selector:  # else only Ray, on the node, can tell the type
            parameters["resources"] = _accelerator_resource(demand.accelerator)
        most = demand.pods_for(demand.parallel)
        fewest = demand.pods_for(1) if options.autoscale else most
        return {
            "groupName": "trials",
            "replicas": fewest,
            "minReplicas": fewest,
            "maxReplicas": most,
            "rayStartParams": parameters,
            "template": self._template("worker", self._ray_node({"spec": spec}), options.worker_patch),
        }

    def _ray_node(self, template: Manifest) -> Manifest:
        source = f"{self.name}-schuss"
        container = {
            "name": CONTAINER,
            "env": [{"name": "RAY_USAGE_STATS_ENABLED", "value": "0"}],
            "envFrom": [{"secretRef": {"name": name}} for name in self.options.secrets] or None,
            "volumeMounts": [
                {"name": "schuss-code", "mountPath": _CODE, "readOnly": True},
                {"name": "schuss-private", "mountPath": _PRIVATE, "readOnly": True},
            ],
        }
        volumes = [
            {"name": "schuss-code", "configMap": {"name": source}},
            {"name": "schuss-private", "secret": {"secretName": source}},
        ]
        return patched(template, {"spec": {"containers": [container], "volumes": volumes}})

    def _template(self, role: str, own: Manifest, user_patch: Manifest | None = None) -> Manifest:
        options = self.options
        template = {
            "metadata": {"labels": self._labels | {ROLE: role}},
            "spec": {
                "containers": [{"name": CONTAINER, "image": self.image}],
                "restartPolicy": "Never",
                "serviceAccountName": options.service_account,
                "imagePullSecrets": [{"name": name} for name in options.pull_secrets] or None,
            },
        }
        for patch in (own, options.patch, user_patch or {}):
            template = patched(template, patch)
        return template


class _Dumper(yaml.SafeDumper):
    """YAML 1.1, which is what kubectl reads, without anchors and with texts of several lines as blocks."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def as_yaml(objects: list[Manifest]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False)


def pod_templates(ray_job: Manifest) -> list[Manifest]:
    """The head's comes first."""
    cluster = ray_job["spec"]["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    return [*(group["template"] for group in groups), ray_job["spec"]["submitterPodTemplate"]]


def pod_from(template: Manifest, prefix: str) -> Manifest:
    return patched(template, {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": f"{prefix}-"}})


def errand_pod(ray_job: Manifest, module: str, words: Sequence[str], node: str | None) -> Manifest:
    """A small pod with the head's image, storage and credentials, which runs one module of the job's code."""
    head = pod_from(pod_templates(ray_job)[0], f"{ray_job['metadata']['name']}-errand")
    code = json.loads(ray_job["spec"]["runtimeEnvYAML"])["working_dir"].removeprefix("file://")
    container = head["spec"]["containers"][0] | {"resources": _container("100m", "512Mi")["resources"]}
    errand = {
        "command": ["python", "-m", module, _PRIVATE, *words],
        "env": [{"name": "PYTHONPATH", "value": code}],
        "lifecycle": None,
    }
    head["spec"] = head["spec"] | {"containers": [patched(container, errand)]}
    spec = {"nodeName": node, "activeDeadlineSeconds": ERRAND_SECONDS}
    return patched(head, {"metadata": {"labels": {ROLE: "errand"}}, "spec": spec})


def _container(cpu: str, memory: str, gpus: dict[str, str] | None = None) -> Manifest:
    amounts = {"cpu": cpu, "memory": memory, **(gpus or {})}
    # CUDA images ask for all of a node's GPUs, and get them unless the pod was given some.
    env = [] if gpus else [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    return {"name": CONTAINER, "resources": {"requests": amounts, "limits": dict(amounts)}, "env": env}


def _start_parameters(cpus: int, gpus: int) -> dict[str, str]:
    return {"num-cpus": str(cpus), "num-gpus": str(gpus), "object-store-memory": str(OBJECT_STORE_BYTES)}


def _accelerator_resource(accelerator: str) -> str:
    """Tells the autoscaler what a new pod brings. KubeRay puts the text on a bash command line."""
    if not re.fullmatch(r"[-.\w]+", accelerator, re.ASCII):
        raise ClusterError(f"resources.accelerator: {accelerator!r} is no name of a GPU type, such as A100")
    return json.dumps(json.dumps({f"accelerator_type:{accelerator}": 1}))


def _ray_version(image: str) -> str:
    """KubeRay wants it named. Ray's own images tell theirs, and their Python's."""
    if not re.fullmatch(r"[^\s$`]+", image):
        raise ClusterError(f"{image!r} is no name of an image")
    stock = re.search(r"(?:^|/)rayproject/ray:(\d+\.\d+\.\d+)(?:\S*-py3(\d+))?", image)
    if not stock:
        return version("ray")
    if problem := version_problem(f"3.{stock[2] or 10}", stock[1]):
        raise ClusterError(f"{image}: {problem}; take an image such as rayproject/ray:{version('ray')}-py311")
    return stock[1]
