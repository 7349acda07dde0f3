"""Rebuilds a damaged journal from its intact records, and says what was lost.

A trial that may have lost a record is cut off before that place. It is then unfinished, and the next run goes
on with it. Keeping its end instead could give it the value of an earlier report.
"""

import re
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.records import apply_checked, replay
from schuss.orchestrator.model.trial import Record
from schuss.orchestrator.storage.journal import FORMAT, Gap, check_format, decode, encode
from schuss.orchestrator.storage.stored_study import storage_of
from schuss.orchestrator.study.study_file import StudyFile
from schuss.orchestrator.wording import counted, listed

_MOST_PLACES = 10  # that are listed one by one


def repair(study: StudyFile) -> list[str]:
    """Repair a study's journal if it is damaged, and return what the user should be told."""
    storage = storage_of(study)
    storage.require()
    with storage.locked():
        parts = storage.journal_parts()
        salvage = _Salvage(study, storage.journal_name)
        for line, data in enumerate(_lines(parts), 1):
            salvage.add(line, data)
        if not salvage.places:
            return [f"{storage.journal_name} is not damaged."]
        copy = storage.replace_journal(b"".join(map(encode, salvage.records)))
    return [*salvage.describe(), f"The damaged journal is kept as {copy}."]


def _lines(parts: Sequence[bytes | Gap]) -> Iterator[bytes | Gap]:
    """Yield the lines, without the torn last one that a crash may leave and that readers ignore."""
    for index, part in enumerate(parts, 1):
        if isinstance(part, Gap):
            yield part
        else:
            *lines, rest = part.split(b"\n")
            yield from [*lines, rest] if rest and index < len(parts) else lines


class _Salvage:
    """Collects the records that can be trusted."""

    def __init__(self, study: StudyFile, name: str) -> None:
        self._study, self._name = study, name
        self._history = History()
        self.records: list[Record] = []
        self.places: list[str] = []  # what was wrong, and where
        self._doubted: set[int] = set()  # trials that were under way at a damaged place
        self._cut: set[int] = set()
        self._lost: set[int] = set()
        self._has_lost_run = False

    def add(self, line: int, data: bytes | Gap) -> None:
        """Keep a line's record if it is intact and fits those that were kept."""
        if isinstance(data, Gap):
            self.places.append(data.description)
            self._doubted |= set() if data.is_filled else self._history.unfinished.keys()
            return
        try:
            record = decode(data)
        except ValueError:
            record = None
        if not self.records:
            self._begin(record, data)
            if isinstance(record, dict) and record.get("id") == self._history.id and "format" in record:
                if record.get("event") != "study" or record.get("time") != self._history.created:
                    self.places.append(f"{self._name}:{line}: the study's first record is incomplete")
                return
            if not self.places:
                self.places.append(f"{self._name}:{line}: the study's first record is missing")
        if isinstance(record, dict) and not self._prepare(line, record):
            return
        if problem := "it is not JSON" if record is None else apply_checked(record, self._history):
            self.places.append(f"{self._name}:{line}: {problem}")
            if self._history.revision > len(self.records):  # a part of the record has been applied
                self._history = replay(self.records, self._name)
            self._note_damage(record)
        else:
            self.records.append(record)

    def describe(self) -> list[str]:
        """Return sentences that say what was damaged, what was lost and what is left."""
        history, lines = self._history, [f"Damaged: {place}" for place in self.places[:_MOST_PLACES]]
        if len(self.places) > _MOST_PLACES:
            lines.append(f"Damaged: {counted(len(self.places) - _MOST_PLACES, 'more place')}")
        if lost := sorted({*self._lost, *range(history.next_number)} - history.trials.keys()):
            lines.append(
                f"Lost with their configs: {_trials(lost)}. New trials take their share of the budget."
            )
        if again := sorted((self._cut | self._doubted) & history.unfinished.keys()):
            lines.append(f"Lost their later records: {_trials(again)}. The next run goes on with them.")
        if self._has_lost_run:
            lines.append("Lost: the settings of the first run. Those of the study file are used instead.")
        ended = len(history.trials) - len(history.unfinished)
        return [*lines, f"Kept: {counted(ended, 'ended trial')}, of {len(history.trials)} in the journal."]

    def _begin(self, record: Any, data: bytes) -> None:
        """Write the first record. Its `repair` tells MLflow and cached copies that the records have moved."""
        fields = record if isinstance(record, dict) else {}
        check_format(fields, self._name)
        found = re.search(rb'"id": ?"(\w{32})"', data) if fields.get("event", "study") == "study" else None
        created = fields.get("time")
        self._keep(
            event="study",
            time=created if isinstance(created, int | float) else round(time.time(), 3),
            format=FORMAT,
            id=found[1].decode() if found else uuid.uuid4().hex,
            repair=uuid.uuid4().hex,
        )

    def _keep(self, **record: Any) -> None:
        self._history.apply(record)
        self.records.append(record)

    def _prepare(self, line: int, record: Record) -> bool:
        """Make a record fit what earlier damage has left, and return whether it is to be applied."""
        history, event, number = self._history, record.get("event"), record.get("trial")
        if event == "tracked" and isinstance(runs := record.get("runs"), dict) and self.places:
            record["runs"] = {
                key: runs[key] for key in runs if key.isdecimal() and int(key) in history.trials
            }
        if not isinstance(number, int):
            return True
        if event == "trial" and not history.run:
            if not self.places:
                self.places.append(f"{self._name}:{line}: no `run` record comes before it")
            self._replace_run()
        if number in self._cut or (number in self._lost and event != "trial"):
            return False
        if number in self._doubted and event != "lost":
            self._doubted.discard(number)
            if not self._follows_on(record):
                self._cut.add(number)
                return False
        return True

    def _follows_on(self, record: Record) -> bool:
        """Return whether a trial's first record after a damaged place shows that it lost no report there."""
        standing = self._history.trials[record["trial"]].standing_reports(())
        count = standing[-1].number if standing else 0
        if record.get("event") == "reports":
            numbers = record.get("numbers", record.get("epochs"))
            return isinstance(numbers, list) and numbers[:1] == [count + 1]
        kept = record.get("reports", record.get("epoch"))
        return record.get("event") in ("start", "rewind") and isinstance(kept, int) and kept <= count

    def _note_damage(self, record: Any) -> None:
        fields = record if isinstance(record, dict) else {}
        event, number = fields.get("event"), fields.get("trial")
        if isinstance(number, int) and number in self._history.unfinished and event != "trial":
            self._cut.add(number)
        elif isinstance(number, int) and number not in self._history.trials:
            self._lost.add(number)
            if event in ("reports", "rewind", "end"):  # its number may be what is damaged
                self._doubted |= self._history.unfinished.keys()
        elif event not in ("study", "prior", "run", "stop", "tracked", "trial"):
            self._doubted |= self._history.unfinished.keys()

    def _replace_run(self) -> None:
        self._has_lost_run, study = True, self._study
        self._keep(
            event="run",
            time=self._history.created,
            settings=study.settings.to_record(),
            text=study.masked_text,
            code={},
            commit=None,
            versions="",
        )


def _trials(numbers: list[int]) -> str:
    return f"trial{'s' * (len(numbers) > 1)} {listed(numbers)}"
