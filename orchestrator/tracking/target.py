"""Which MLflow a study goes to."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from schuss.orchestrator.model.secrets import HIDDEN, hide_credentials
from schuss.orchestrator.storage.stored_study import open_storage
from schuss.orchestrator.study.study_file import StudyFile
from schuss.orchestrator.tracking.address import SQLITE, store_uri

STORE_FILE = "mlflow.db"


@dataclass(frozen=True)
class Target:
    uri: str  # may hold a password
    experiment: str
    store: Path | None  # the embedded store's file, if that is the target

    @classmethod
    def of(cls, study: StudyFile) -> "Target":
        settings = study.settings
        experiment = settings.mlflow.experiment or settings.name
        uri = settings.mlflow.uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not uri:
            store = open_storage(settings.storage, settings.name, study.folder).root / STORE_FILE
            return cls(store_uri(store), experiment, store)
        return cls.at(uri, experiment, study.folder if settings.mlflow.uri else Path.cwd())

    @classmethod
    def at(cls, uri: str, experiment: str, base: Path) -> "Target":
        if uri.startswith(SQLITE):
            uri = f"{SQLITE}{base / uri.removeprefix(SQLITE)}"
        return cls(uri, experiment, None)

    def __str__(self) -> str:
        return str(self.store or hide_credentials(self.uri))

    def is_missing_file(self) -> bool:
        """MLflow would create it just to read it."""
        return self.uri.startswith(SQLITE) and not Path(unquote(self.uri.removeprefix(SQLITE))).exists()

    def explain(self, error: Exception) -> str:
        """A fault in one line, without a secret that a server or a library may have echoed."""
        text = str(error)
        secrets = [value for name, value in os.environ.items() if re.search("TOKEN|PASSWORD|SECRET", name)]
        with suppress(ValueError):
            secrets.append(unquote(urlsplit(self.uri).password or ""))
        for secret in secrets:
            text = text.replace(secret, HIDDEN) if len(secret) > 3 else text
        if found := re.search(r"\[Errno -?\d+\] ([^\"')]+)", text):
            return found[1]
        return hide_credentials(" ".join(text.split()))[:300].rstrip(".") or type(error).__name__
