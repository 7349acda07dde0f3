"""A study's state, as the records of its journal tell it."""

import math
from array import array
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any, Literal

from schuss.orchestrator.model.goal import Confirmation, Goal
from schuss.orchestrator.storage.journal import Record

State = Literal["running", "completed", "stopped", "diverged", "failed"]


@dataclass(slots=True)
class Attempt:
    """One stay of a trial on a worker."""

    start: float
    node: str
    gpus: list[str]
    others: list[tuple[str, list[str]]]  # the node and GPUs of each further worker
    seconds: float = 0.0


@dataclass(slots=True)
class Trial:
    number: int
    config: dict[str, Any]
    reason: dict[str, Any]  # why the searcher chose it
    created: float
    confirms: int | None = None  # the trial that it repeats on a fresh seed
    reruns: list["Trial"] = field(default_factory=list)
    is_feasible: bool = True  # whether it ended within the constraints
    commit: str | None = None  # of the code that it ran
    revision: int = 0  # the position in the journal of its latest record
    state: State = "running"
    value: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # as of the report that gives its value
    epochs: int = 0
    curve_epochs: array = field(default_factory=lambda: array("q"))
    curve_values: array = field(default_factory=lambda: array("d"))
    attempts: list[Attempt] = field(default_factory=list)
    losses: int = 0  # attempts that were lost with their node
    end: Record = field(default_factory=dict)
    reports: list[Record] = field(default_factory=list)
    run_id: str | None = None
    parent_run_id: str | None = None

    @property
    def seconds(self) -> float:
        return sum(attempt.seconds for attempt in self.attempts)

    @property
    def error(self) -> str | None:
        return self.end.get("error")

    @property
    def is_scored(self) -> bool:
        return self.state in ("completed", "stopped") and self.value is not None

    @property
    def is_candidate(self) -> bool:
        """Whether it could be the best."""
        return self.is_scored and self.is_feasible and self.confirms is None


@dataclass(frozen=True, slots=True)
class Standing:
    """The best value at the moment when a trial ended."""

    revision: int
    time: float
    trials: int
    seconds: float  # of all trials that have ended
    value: float


class History:
    def __init__(self, keep_reports: bool = False) -> None:
        self._keep_reports = keep_reports
        self.revision = 0
        self.id = ""
        self.created = 0.0
        self.run: Record = {}  # the latest `schuss run`
        self.settings: dict[str, Any] = {}  # and its settings
        self.stop: Record = {}  # and its end, if it had one
        self.parent_run_id: str | None = None
        self.trials: dict[int, Trial] = {}
        self.unfinished: dict[int, Trial] = {}
        self.searched = 0  # trials that are no reruns
        self.added: set[str] = set()  # ids of the configs that came by hand
        self.priors: list[Record] = []
        self.goal: Goal
        self.leader: Trial | None = None  # the one with the best value
        self._confirmed: dict[int, Trial] = {}
        self.standings: list[Standing] = []
        self.trial_seconds = 0.0
        self.running_seconds = 0.0  # in all runs, each from its first trial on
        self._clock: float | None = None

    @property
    def sign(self) -> int:
        """Makes a value one to minimise."""
        return self.goal.sign

    @property
    def objectives(self) -> list[tuple[str, str]]:
        """Each metric with its mode. The first gives a trial's value."""
        return self.goal.objectives

    @property
    def best(self) -> Trial | None:
        """The leader, unless it has been run again beside the other top trials: then the best on average."""
        confirmations = self.confirmations() if self.leader and self.leader.reruns else []
        return confirmations[0].trial if confirmations else self.leader

    @property
    def has_reached_target(self) -> bool:
        target, value = self.settings["target"], self.leader.value if self.leader else None
        return target is not None and value is not None and self.sign * (value - target) <= 0

    def rank(self, trial: Trial) -> tuple[float, bool, int]:
        return self.goal.rank(trial)

    def ranked(self) -> list[Trial]:
        return sorted((trial for trial in self.trials.values() if trial.is_candidate), key=self.rank)

    def front(self) -> list[Trial]:
        return self.goal.front(self.ranked())

    def confirmations(self) -> list[Confirmation]:
        return self.goal.confirmations(trial for trial in self._confirmed.values() if trial.is_candidate)

    def prior_for(self, source: Any) -> Record:
        """What was read for an entry of `warm_start`, or nothing."""
        return next((prior for prior in self.priors if prior["source"] == source), {})

    def apply(self, record: Record) -> Trial | None:
        """Takes the next record, and returns the trial that it changed."""
        self.revision += 1
        match record["event"]:
            case "reports":  # first, since most records are
                trial = self._touch(record)
                self._add_reports(trial, record)
                return trial
            case "study":
                self.id, self.created = record["id"], record["time"]
            case "run":
                self._begin_run(record)
            case "prior":
                self.priors.append(record)
            case "stop":
                self.stop = record
            case "tracked":
                self.parent_run_id = record["parent"]
                for number, run_id in record["runs"].items():
                    trial = self.trials[int(number)]
                    trial.run_id, trial.parent_run_id = run_id, record["parent"]
            case _:
                return self._apply_to_trial(record)
        return None

    def _begin_run(self, record: Record) -> None:
        has_new_constraints = self.run and self.settings["constraints"] != record["settings"]["constraints"]
        self.run, self.stop, self._clock = record, {}, None
        self.settings, self.goal = record["settings"], Goal(record["settings"])
        if has_new_constraints:
            for trial in self.trials.values():
                trial.is_feasible = not trial.is_scored or self.goal.allows(trial)
            self.leader = next(iter(self.ranked()), None)

    def _add_trial(self, record: Record) -> None:
        trial = Trial(
            record["trial"], record["config"], record["reason"], record["time"], record.get("confirms")
        )
        self.trials[trial.number] = self.unfinished[trial.number] = trial
        if trial.confirms is None:
            self.searched += 1
        else:
            self._confirmed.setdefault(trial.confirms, self.trials[trial.confirms]).reruns.append(trial)
        if trial.reason.get("source") == "added":
            self.added.add(trial.reason.get("id", ""))

    def _touch(self, record: Record) -> Trial:
        """Moves the trial's revision and the study's clock on to this record."""
        trial = self.trials[record["trial"]]
        trial.revision = self.revision
        if self._clock is not None and trial.confirms is None:
            if (elapsed := record["time"] - self._clock) > 0:
                self.running_seconds += elapsed
            self._clock = record["time"]
        return trial

    def _apply_to_trial(self, record: Record) -> Trial:
        number, event = record["trial"], record["event"]
        if event == "trial":
            self._add_trial(record)
        elif event == "start" and self._clock is None:
            self._clock = record["time"] - record["seconds"]
        trial = self._touch(record)
        match event:
            case "start":
                trial.attempts.append(
                    Attempt(
                        record["time"] - record["seconds"],
                        record["node"],
                        record["gpus"],
                        record.get("others", []),
                    )
                )
                trial.commit = self.run["commit"]
                self._rewind(trial, record["epoch"])
            case "lost":
                trial.losses += 1
            case "reopen":
                self.trial_seconds -= trial.seconds
                trial.state, trial.end, trial.losses, trial.metrics = "running", {}, 0, {}
                self.unfinished[number] = trial
                self._rewind(trial, 0)
            case "end":
                self._end(trial, record)
        return trial

    def _add_reports(self, trial: Trial, record: Record) -> None:
        trial.epochs = record["epochs"][-1]
        trial.attempts[-1].seconds = record["seconds"]
        if self._keep_reports:
            trial.reports.append(record)
        scored: int | None = -1
        if values := record["metrics"].get(self.settings["metric"]):
            trial.curve_epochs.extend(record["epochs"])
            trial.curve_values.extend(values)
            self._score(trial, values)
            if self.settings["score"] == "best" and trial.value is not None:
                scored = values.index(trial.value) if trial.value in values else None
        for name, column in record["metrics"].items():
            if scored is not None or name not in trial.metrics:
                trial.metrics[name] = column[-1 if scored is None else scored]

    def _score(self, trial: Trial, new_values: Any) -> None:
        value = new_values[-1]
        if self.settings["score"] == "best" and math.isfinite(value):
            known = [] if trial.value is None else [trial.value]
            value = (min if self.sign > 0 else max)([*known, *new_values])
        trial.value = value if math.isfinite(value) else None

    def _rewind(self, trial: Trial, epoch: int) -> None:
        """What a trial reported past its checkpoint is trained again."""
        kept = bisect_right(trial.curve_epochs, epoch)
        del trial.curve_epochs[kept:], trial.curve_values[kept:]
        trial.epochs, trial.value = epoch, None
        if kept:
            self._score(trial, trial.curve_values)

    def _end(self, trial: Trial, record: Record) -> None:
        trial.state, trial.end = record["state"], record
        del self.unfinished[trial.number]
        if trial.attempts and "seconds" in record:
            trial.attempts[-1].seconds = record["seconds"]
        self.trial_seconds += trial.seconds
        trial.value = trial.value if trial.is_scored else None
        trial.is_feasible = not trial.is_scored or self.goal.allows(trial)
        if trial.is_candidate and (self.leader is None or self.rank(trial) < self.rank(self.leader)):
            self.leader = trial
        if self.leader and self.leader.value is not None and trial.confirms is None:
            ended = len(self.trials) - len(self.unfinished)
            self.standings.append(
                Standing(self.revision, record["time"], ended, self.trial_seconds, self.leader.value)
            )
