"""The journal, the history that it tells, and what a changed study file does to both."""

import errno
import json
import math
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from recording import recording
from workspace import Workspace

from schuss.orchestrator import InputError, SchussError, Study
from schuss.orchestrator.controller.budget import reason_to_end, to_confirm
from schuss.orchestrator.model.retention import worth_keeping
from schuss.orchestrator.review.best import best_as_text
from schuss.orchestrator.storage.journal import JournalReader, JournalWriter

CODE = "def fit(config):\n    return 0\n"
SPACE = {"x": {"type": "float", "low": 0, "high": 1}, "data": "digits"}


@pytest.fixture
def folder(tmp_path):
    return Workspace(tmp_path).write(CODE, space=SPACE)


@pytest.fixture
def stored(folder):
    with recording(folder.study) as run:
        run.trial([0.5, 0.3])
        run.trial([], state="failed")
    return folder


@given(st.data())
def test_a_journal_cut_anywhere_goes_on_from_its_whole_records(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("cut") / "journal.jsonl"
    records = [{"format": 1}, {"text": "é\n\udc80"}, {"value": [1e-300, -math.inf]}]
    whole = "".join(json.dumps(record) + "\n" for record in records).encode()
    cut = whole[: data.draw(st.integers(14, len(whole)))]
    path.write_bytes(cut + data.draw(st.sampled_from([b"", b"\0\0\0", b"\0\0\n"])))
    reader = JournalReader(path)
    kept = list(reader.read())
    assert kept == records[: cut.count(b"\n")]
    writer = JournalWriter(path, reader.offset)
    writer.append([{"next": True}])
    writer.close()
    assert list(JournalReader(path).read()) == [*kept, {"next": True}]


def test_damage_in_the_middle_and_a_later_format_are_named(stored):
    journal = stored.storage.journal
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join([*lines[:2], "{oops\n", *lines[2:]]))
    with pytest.raises(InputError, match=r"journal.jsonl:3: this record is damaged"):
        stored.history()
    journal.write_text("".join(lines).replace('"format":2', '"format":3'))
    with pytest.raises(InputError, match=r"has format 3.*upgrade"):
        stored.history()


def test_a_full_disk_leaves_whole_records(tmp_path):
    writer = JournalWriter(tmp_path / "journal.jsonl", 0)
    writer.append([{"format": 1}])
    file = writer._file

    class Filling:
        room, truncate, fileno, close = 5, file.truncate, file.fileno, file.close

        def write(self, data):
            if not self.room:
                raise OSError(errno.ENOSPC, "No space left on device")
            room, self.room = self.room, 0
            return file.write(data[:room])

    writer._file = Filling()
    with pytest.raises(SchussError, match="No space left on device"):
        writer.append([{"event": "end"}])
    writer.close()
    assert (tmp_path / "journal.jsonl").read_text() == '{"format":1}\n'


@pytest.mark.parametrize("stored_as", ["format-1", "format-2"])
def test_a_stored_study_opens_whole(tmp_path, stored_as):
    shutil.copytree(Path(__file__).with_name("stored") / stored_as, tmp_path, dirs_exist_ok=True)
    printed = Workspace(tmp_path).schuss("trials", "--json").stdout
    expected = json.loads((tmp_path / "trials.json").read_text())
    assert [
        {key: row[key] for key in old} for row, old in zip(json.loads(printed), expected, strict=True)
    ] == expected
    with recording(Workspace(tmp_path).study) as run:
        assert len(run.history.trials) == len(expected)


def test_a_second_writer_is_refused(folder):
    with recording(folder.study):
        assert "being run by another process" in folder.schuss(status=2).stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"metric": "accuracy"}, "metric was 'loss' and is now 'accuracy'"),
        ({"mode": "max"}, "mode was"),
        ({"trainable": "other.py:fit"}, "trainable was"),
        ({"space": SPACE | {"data": "mnist"}}, "the constant data was 'digits'"),
        ({"metric": ["loss", "time"], "mode": ["min", "min"]}, "the objectives were"),
    ],
)
def test_a_change_that_spoils_the_history_is_refused_with_the_way_out(stored, change, cause):
    before = stored.storage.journal.read_bytes()
    stored.write(**change)
    with pytest.raises(InputError, match=f"{cause}.*--fresh"), recording(stored.study):
        pass
    with recording(stored.study, fresh=True) as run:
        assert not run.history.trials
    (aside,) = (stored.folder / ".schuss/studies").glob("study-*/journal.jsonl")
    assert aside.read_bytes() == before
    assert aside.parent.name in run.notices[0]


def test_wider_bounds_and_another_searcher_keep_the_history(stored):
    stored.write(searcher="tpe", space=SPACE | {"x": {"type": "float", "low": -1, "high": 2}})
    with recording(stored.study) as run:
        assert [trial.state for trial in run.history.trials.values()] == ["completed", "failed"]


def test_changed_code_is_said_and_its_failed_trials_run_again(stored):
    stored.write(CODE.replace("0", "1"))
    with recording(stored.study) as run:
        assert run.history.run["changed"] == ["train.py"]
        assert any("code has changed" in notice and "train.py" in notice for notice in run.notices)
        assert list(run.history.unfinished) == [1]


def test_a_study_that_never_gave_a_value_does_not_stand_in_the_way(folder):
    with recording(folder.study) as run:
        run.trial([], state="failed")
    with recording(folder.write(metric="val_loss").study) as run:
        assert not run.history.trials


@pytest.mark.parametrize(("score", "value", "accuracy"), [("last", 0.4, 0.7), ("best", 0.2, 0.9)])
def test_a_trial_has_the_value_and_metrics_of_its_scored_epoch(folder, score, value, accuracy):
    with recording(folder.write(score=score).study) as run:
        trial = run.trial([0.5, 0.2, 0.4], accuracy=[0.1, 0.9, 0.7])
    assert (trial.value, trial.metrics["accuracy"]) == (value, accuracy)


def test_who_is_best(folder):
    with recording(folder.write(score="best").study) as run:
        run.trial([0.3], state="stopped")
        completed = run.trial([0.3])
        run.trial([0.0, math.nan], state="diverged")
        run.trial([0.0], state="failed")
        assert run.history.best is completed
        assert run.trial([0.2], state="stopped") is run.history.best
    rows = json.loads(folder.schuss("trials", "--json").stdout, parse_constant=pytest.fail)
    assert [row["value"] for row in rows] == [0.3, 0.3, None, None, 0.2]


def test_best_respects_constraints_also_once_they_change(folder):
    with recording(folder.write(constraints=["latency <= 20"]).study) as run:
        run.trial([0.1], latency=[30.0])
        with pytest.raises(SchussError, match="no trial met the constraints: latency <= 20"):
            Study(folder.file).best()
        run.trial([0.2])
        run.trial([0.3], latency=[20.0])
    assert Study(folder.file).best()["number"] == 2
    with recording(folder.write(constraints=["latency <= 40"]).study):
        assert Study(folder.file).best()["number"] == 0


def test_several_objectives_give_a_front_that_keeps_its_checkpoints(folder):
    folder.write(metric=["loss", "speed"], mode=["min", "max"], keep_checkpoints=1)
    with recording(folder.study) as run:
        for loss, speed in [(0.3, 9.0), (0.2, 1.0), (0.1, 2.0), (0.4, 8.0), (0.0, math.nan)]:
            run.trial([loss], speed=[speed])
    assert [row["number"] for row in Study(folder.file).best()["front"]] == [2, 0]
    assert "trial 0, loss 0.3, speed 9" in best_as_text(run.history)
    assert {trial.number for trial in worth_keeping(run.history, run.history.ranked())} >= {0, 2}


def test_reruns_on_fresh_seeds_unseat_a_lucky_trial(folder):
    with recording(folder.write(trials=3, confirm={"top": 2, "seeds": 3}).study) as run:
        for loss in (0.1, 0.2, 0.9):
            run.trial([loss])
        assert [trial.number for trial in to_confirm(run.history)] == [0, 1] * 3
        for lucky, sound in [(0.5, 0.2), (0.6, 0.3), (0.05, 0.4)]:
            assert reason_to_end(run.history, has_added=False) is None
            run.trial([lucky], confirms=0)
            run.trial([sound], confirms=1)
        assert reason_to_end(run.history, has_added=False) == "all 3 trials have run"
    best = Study(folder.file).best()
    assert best["number"] == 1
    assert best["confirmed"]["mean"] == pytest.approx(0.3)
    half = 6.205 * 0.1 / 3**0.5  # Student's t at 97.5% for each of the two
    assert best["confirmed"]["interval"] == pytest.approx([0.3 - half, 0.3 + half], abs=1e-4)


def test_a_target_ends_the_study(folder):
    with recording(folder.write(trials=100, mode="max", target=0.9).study) as run:
        run.trial([0.8])
        assert reason_to_end(run.history, has_added=False) is None
        run.trial([0.9])
        assert reason_to_end(run.history, has_added=False) == "trial 1 reached the target of 0.9"


def test_best_prints_a_config_that_loads_again(folder):
    from ruamel.yaml import YAML

    config = {"x": 1e-5, "data": "a: b\n\x1b[31m# é"}
    with recording(folder.write(space=SPACE | {"data": config["data"]}).study) as run:
        run.trial([0.1], config)
    printed = folder.schuss("best").stdout
    assert "\x1b" not in printed
    assert YAML(typ="safe").load(printed) == config
