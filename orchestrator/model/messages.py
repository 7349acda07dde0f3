"""What the driver, a worker and its runner tell each other."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, Literal, NamedTuple

# Why a trial ended, where the driver acts on more than its state.
Cause = Literal[
    "early stopping", "time budget", "extra reports", "no metric", "import", "disk", "lost", "memory"
]


@dataclass(frozen=True)
class Task:
    """What every trial of a study does."""

    trainable: str | None
    command: list[str] | None
    command_style: str
    command_uses_mlflow: bool
    metric: str
    other_metrics: frozenset[str]  # that further objectives and the constraints need
    mode: str
    score: str
    epochs: int | None
    tracking_uri: str = field(repr=False)  # empty where a worker cannot reach it
    milestones: frozenset[int]  # the epochs at which early stopping decides


@dataclass(frozen=True)
class TimeLeft:
    """Of the study's budget, whose clock starts only with the call of its first trial."""

    seconds: float = math.inf
    deadline: float = math.inf  # a Unix time, once that clock runs

    def ends(self, called: float) -> float:
        return min(self.deadline, called + self.seconds)


@dataclass(frozen=True)
class Assignment:
    """One attempt at one trial."""

    number: int
    config: dict[str, Any]
    seed: int
    is_new: bool
    recorded_epochs: int  # a later checkpoint would leave a gap in the curve
    improvements: list[tuple[int, float]]  # each epoch that was its best so far, with the value
    time_left: TimeLeft
    batch_seconds: float  # how long a report may wait for others to travel with


@dataclass(frozen=True)
class Call:
    """An assignment as the runner gets it."""

    number: int
    config: dict[str, Any]
    seed: int
    folder: Path
    epoch: int  # of the checkpoint to go on from
    time_left: TimeLeft
    is_leader: bool = True  # the one worker of a trial whose files are kept


class Called(NamedTuple):
    """The code is loaded, and the trial's clock starts."""


class Report(NamedTuple):
    epoch: int
    time: float
    metrics: dict[str, float]


class Question(Enum):
    """The runner waits for the answer."""

    GO_ON = auto()  # a bool
    RUN_ID = auto()  # the id of the trial's MLflow run, or None if MLflow cannot be reached


@dataclass
class Outcome:
    state: str
    cause: Cause | None = None
    error: str | None = None
    checkpoint: int | None = None  # the epoch of the one that is kept
    usage: dict[str, float] = field(default_factory=dict)
    is_clean: bool = False  # whether the process is fit for another trial


@dataclass(frozen=True)
class Start:
    epoch: int
    node: str
    gpus: list[str]
    others: list[tuple[str, list[str]]] = field(default_factory=list)  # the same of its further workers


@dataclass
class Batch:
    """All that happened in a trial since the driver last heard of it."""

    start: Start | None = None
    reports: list[Report] = field(default_factory=list)
    question: Question | None = None
    outcome: Outcome | None = None
    seconds: float = 0.0  # since this attempt's call
