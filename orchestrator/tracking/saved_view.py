"""A view of MLflow's table of runs: one study's trials, best first, with their parameters as columns."""

import json
import time
from contextlib import suppress

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from schuss.orchestrator.model.history import History
from schuss.orchestrator.review.tables import secondary_metrics
from schuss.orchestrator.tracking import entries

_MOST_PARAMETERS = 24


def save_view(client: MlflowClient, experiment: str, parent: str, history: History) -> None:
    """Writes the experiment's tag that the UI's own "Save view" writes."""
    settings, value = history.settings, "metrics.`trial/value`"
    columns = [value, "tags.`state`"]
    columns += [f"metrics.`{entries.key(name)}`" for name in secondary_metrics(history)]
    for name, kind in list(settings.search_space.parameters.items())[:_MOST_PARAMETERS]:
        # A param's column would cut off the exponent of 1.2345678e-05.
        column = (
            f"metrics.`{entries.key(f'config/{name}')}`" if kind.ordered else f"params.`{entries.key(name)}`"
        )
        columns.append(column)
    columns += ["tags.`feasible`"] * bool(settings.constraints)
    state = {
        "searchFilter": f"tags.`mlflow.parentRunId` = '{parent}'",
        "orderByKey": value,
        "orderByAsc": history.sign > 0,
        "selectedColumns": columns,
    }
    begun = time.strftime("%d %b %H:%M", time.localtime(history.created))
    view = {
        "name": f"{settings.name}, best first ({begun})",
        "createdAt": entries.milliseconds(history.created),
        "state": json.dumps(state),
    }
    with suppress(MlflowException):  # a shared server may let us add runs, but not change the experiment
        client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{history.id}", json.dumps(view))
