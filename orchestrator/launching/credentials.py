"""Which of the laptop's environment variables a study needs on a cluster."""

import ipaddress
import os
from collections.abc import Callable
from urllib.parse import urlsplit

from schuss.orchestrator.model.secrets import hide_credentials
from schuss.orchestrator.study.study_file import StudyFile

_TRACKER = "MLFLOW_TRACKING_URI"
_TRACKER_LOGIN = ("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
_ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_S3_LOGIN = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_BY_SCHEME = {
    "s3": (*_S3_LOGIN, "AWS_REGION", "AWS_DEFAULT_REGION", *_ENDPOINTS),
    "gs": ("GOOGLE_SERVICE_ACCOUNT_KEY",),
}


def variables_for(study: StudyFile, storage: str, say: Callable[[str], None]) -> dict[str, str]:
    """Only those of the study's own bucket and tracker."""
    uri = study.settings.mlflow.uri
    if uri and _is_local(uri):
        say(f"On the cluster, mlflow.uri {hide_credentials(uri)} will mean the head, and not this machine.")
    names = [*_BY_SCHEME.get(storage.partition("://")[0] if "://" in storage else "", ())]
    found = {name: os.environ[name] for name in (*names, *[_TRACKER] * (not uri)) if os.environ.get(name)}
    for name in (_TRACKER, *_ENDPOINTS):
        if name in found and _is_local(found[name]):
            say(f"{name} is not sent, since it names this machine.")
            del found[name]
    if uri or _TRACKER in found:
        found |= {name: os.environ[name] for name in _TRACKER_LOGIN if os.environ.get(name)}
    if found:
        say(f"Sending {', '.join(found)} from this shell; --no-credentials keeps them here.")
    return found


def _is_local(uri: str) -> bool:
    try:
        host = urlsplit(uri).hostname
        if host is None:
            return not uri.startswith("databricks")
        return host in ("localhost", "0.0.0.0") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
