"""Where a study was last sent, so that later commands need only the study file."""

import json
import os
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from schuss.orchestrator.errors import InputError
from schuss.orchestrator.study.study_file import StudyFile

if TYPE_CHECKING:
    from schuss.cluster.k8s.kube_job import KubeJob
    from schuss.cluster.ray_job import RayJob


@dataclass(frozen=True)
class Place:
    """A Ray cluster if it has an address, and else a namespace of Kubernetes. It holds no secret."""

    address: str | None = None
    context: str | None = None
    namespace: str | None = None
    has_credentials: bool = False  # whether the job was given the shell's
    since: float = 0.0

    @classmethod
    def of(
        cls,
        study: StudyFile,
        address: str | None = None,
        context: str | None = None,
        namespace: str | None = None,
    ) -> "Place | None":
        """The one that is named, or else the remembered one, or else the environment's Ray cluster."""
        if address and (context or namespace):
            raise InputError("give --address for a Ray cluster, or --context and --namespace, but not both")
        if address or context or namespace:
            return cls(address, context, namespace)
        with suppress(OSError, ValueError, TypeError):
            return cls(**json.loads(_note(study).read_text("utf-8")))
        return cls(address) if (address := address_in_environment()) else None

    def remember(self, study: StudyFile) -> None:
        note = _note(study)
        with suppress(OSError):  # in a read-only folder the commands need their options
            note.parent.mkdir(parents=True, exist_ok=True)
            (note.parent.parent / ".gitignore").write_text("*\n")
            note.write_text(json.dumps(asdict(self) | {"since": time.time()}), "utf-8")

    def job(self, study: StudyFile) -> "RayJob | KubeJob":
        if self.address:
            from schuss.cluster.ray_api import RayApi
            from schuss.cluster.ray_job import RayJob

            return RayJob.latest(RayApi(self.address), study.settings.name, study.project)
        from schuss.cluster.k8s.api import KubeApi
        from schuss.cluster.k8s.kube_job import KubeJob

        return KubeJob.latest(KubeApi(self.context, self.namespace), study.settings.name, study.project)


def address_in_environment() -> str | None:
    driver_address = os.environ.get("RAY_ADDRESS", "")
    is_dashboard = driver_address.startswith(("http://", "https://"))
    return os.environ.get("RAY_API_SERVER_ADDRESS") or (driver_address if is_dashboard else None)


def _note(study: StudyFile) -> Path:
    return study.folder / ".schuss" / "remote" / f"{study.settings.name}.json"
