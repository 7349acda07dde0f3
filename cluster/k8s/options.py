"""The `kubernetes` section of a study file."""

import json
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _as_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, bool | int | float) else value


def _matching(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text!r} is not {what}")
        return text

    return AfterValidator(check)


Text = Annotated[str, BeforeValidator(_as_text)]
Name = Annotated[Text, _matching(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", "a valid Kubernetes name")]
Memory = Annotated[Text, _matching(r"[0-9]+(\.[0-9]+)?[MGT]i?", "an amount of memory such as 8Gi")]
GpuName = Annotated[Text, _matching(r"[-.\w]+/([-.\w]*gpu|mig-[.\w]+)", "a GPU resource such as amd.com/gpu")]


class KubernetesOptions(BaseModel):
    """The settings for `schuss k8s launch` and `schuss k8s render`."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    image: Text | None = None
    """The image of every pod. It needs Ray and Python 3.11 or later. --image overrides it."""
    volume: Name | None = None
    """The PersistentVolumeClaim that keeps the study, unless `storage` is a bucket."""
    secrets: list[Name] = []
    """Secrets whose keys become environment variables of the head and the workers."""
    autoscale: bool = False
    """Start with the workers of one trial, and add more as trials wait."""
    restarts: Annotated[int, Field(ge=0, le=1000, strict=True)] = 2
    """How many times a failed job resumes on a new cluster."""
    node_selector: dict[str, Text] = {}
    """The labels of the nodes that workers may use."""
    service_account: Name | None = None
    pull_secrets: list[Name] = []
    queue: Name | None = None
    """The Kueue LocalQueue that admits the job."""
    gpu_resource: GpuName = "nvidia.com/gpu"
    head_memory: Memory = "8Gi"
    patch: dict[str, Any] = {}
    """A patch that is merged into the template of every pod."""
    head_patch: dict[str, Any] = {}
    worker_patch: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check_queue(self) -> Self:
        if self.queue and self.autoscale:
            raise ValueError("Kueue admits only jobs of a fixed size, so set queue or autoscale, not both")
        return self
