"""The trainable that Ray Tune sees. Each step returns a batch of a trial's news."""

import tempfile
import time
from typing import Any

import ray
from ray import tune

from schuss.orchestrator.execution.group import Group
from schuss.orchestrator.execution.host import Host
from schuss.orchestrator.model.messages import Batch, Outcome
from schuss.orchestrator.worker.supervisor import Supervisor

_ANSWER_SECONDS = 0.1


class Worker(tune.Trainable):
    plan: ray.ObjectRef  # set by a subclass for each run of a study

    def _setup_logdir(self) -> None:
        """Tune would leave an empty folder for each trial."""
        self._logdir: Any = tempfile.gettempdir()

    def setup(self, config: dict[str, Any]) -> None:
        self._plan = ray.get(self.plan)
        self._host = Host(self._plan)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._assignment = new_config["assignment"]
        self._supervisor: Supervisor | Group | None = None
        self._is_asking = False
        return True

    def step(self) -> dict[str, Any]:
        if self._is_asking:  # the answer is a call of its own, which cannot arrive during this one
            time.sleep(_ANSWER_SECONDS)
            return {"batch": Batch()}
        try:
            self._supervisor = self._supervisor or self._begin()
            batch = self._supervisor.collect()
            self._is_asking = batch.question is not None
            return {"batch": batch}
        except OSError as error:
            self._host.close()
            problem = f"a worker cannot keep the files of trial {self._assignment.number}: {error}"
            return {"batch": Batch(outcome=Outcome("failed", "disk", problem))}

    def _begin(self) -> Supervisor | Group:
        if self._plan.workers > 1:
            return Group(self._plan, self._assignment)
        return self._host.begin(self._assignment)

    def answer(self, value: Any) -> None:
        assert self._supervisor
        self._is_asking = False
        self._supervisor.answer(value)

    def cleanup(self) -> None:
        self._host.close()
