"""Queues a config that the user chose by hand."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from schuss.orchestrator.errors import InputError
from schuss.orchestrator.storage import added_configs
from schuss.orchestrator.storage.stored_study import StoredStudy
from schuss.orchestrator.study.changes import breaking_changes
from schuss.orchestrator.study.study_file import StudyFile


def add_config(study: StudyFile, stored: StoredStudy, values: Mapping[str, Any]) -> dict[str, Any]:
    """Queue a config, and return it whole. Missing parameters are the best trial's, or else mid-range."""
    history = stored.history
    if changes := list(breaking_changes(history.settings, study.settings)):
        raise InputError(f"the stored study is not the one in this file: {'; '.join(changes)}")
    fill = np.full(len(study.space.parameters), 0.5)
    if history.best:
        fill = np.nan_to_num(study.space.encode(study.restore(history.best.config))[0], nan=0.5)
    if (epochs := study.settings.epochs) and values.get("epochs", epochs) != epochs:
        raise InputError(
            f"every trial of this study trains for {epochs} epochs, so epochs={values['epochs']} "
            "cannot be added. To compare lengths, make epochs a parameter in a new study."
        )
    try:
        config = study.complete(
            {key: value for key, value in values.items() if key != "epochs" or not study.settings.epochs},
            fill,
        )
    except ValueError as error:
        raise InputError(str(error)) from None
    added_configs.write(stored.files.upload, config)
    return config
