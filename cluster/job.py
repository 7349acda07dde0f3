"""A study's job on either kind of cluster, and how to follow it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from schuss.cluster.errors import ClusterError, Unreachable

POLL_SECONDS = 1.0
INTERRUPTED = 130
_LAST_TRIES = 10  # for the log of a job that has ended, whose node may be gone for good
_LOG_CHARACTERS_PER_SECOND = 200_000  # each look fetches the whole log, so a long one is asked for less often


@dataclass(frozen=True)
class JobStatus:
    phase: str  # ends the sentence "The job ..."
    exit_status: int | None = None  # None while it may yet go on
    troubles: tuple[str, ...] = ()


class Job(Protocol):
    def standing(self) -> JobStatus: ...

    def log(self) -> str: ...

    def stop(self) -> None: ...


def exit_status_of(code: int | None) -> int:
    """Of a job that failed. Statuses that a study never gives, such as that of a kill, count as 1."""
    return code if code in (2, INTERRUPTED) else 1


def follow(job: Job, say: Callable[[str], None], show_line: Callable[[str], None]) -> int:
    """Shows each line of the log and each trouble once, and returns the exit status at the job's end."""
    shown, phase, last_tries = "", "", _LAST_TRIES
    told: set[str] = set()
    while True:
        standing = _wait_for_standing(job, say)  # before the log, or its last lines could be missed
        has_ended, troubles = standing.exit_status is not None, list(standing.troubles)
        if standing.phase != phase and not has_ended:
            phase = standing.phase
            say(f"The job {phase}.")
        try:
            log = job.log()
        except ClusterError as error:
            log = ""
            troubles.append(f"The log cannot be read: {error}")
            if has_ended and isinstance(error, Unreachable) and (last_tries := last_tries - 1):
                has_ended = False
        if whole := log if has_ended else log[: log.rfind("\n") + 1]:
            for line in whole.removeprefix(shown).splitlines():  # a retry begins another log
                show_line(line)
            shown = whole
        for trouble in troubles:
            if trouble not in told:
                say(trouble)
        told.update(troubles)
        if has_ended:
            say(f"The job {standing.phase}.")
            return standing.exit_status or 0
        time.sleep(POLL_SECONDS + len(shown) / _LOG_CHARACTERS_PER_SECOND)


def wait_for_end(job: Job, say: Callable[[str], None]) -> JobStatus:
    while (standing := _wait_for_standing(job, say)).exit_status is None:
        time.sleep(POLL_SECONDS / 4)
    return standing


def _wait_for_standing(job: Job, say: Callable[[str], None]) -> JobStatus:
    is_cut_off = False
    while True:
        try:
            standing = job.standing()
        except Unreachable as error:
            if not is_cut_off:
                say(f"Lost the connection, and trying on: {error}")
            is_cut_off = True
            time.sleep(POLL_SECONDS)
        else:
            if is_cut_off:
                say("The connection is back.")
            return standing
