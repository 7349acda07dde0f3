"""What a change to the code, its inputs or its place does to a stored study."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from local import LocalStudy

from schuss.orchestrator import InputError, Study

CODE = '''
    import json, random
    TOKEN = "first"
    def fit(config):
        """Trains."""
        offset = json.load(open(config["settings"]))["offset"] + float(os.environ["SHIFT"])
        for epoch in range(1, config["epochs"] + 1):
            yield FACTOR * (config["x"] + 1 / epoch) + offset + random.random() / 1000
'''


def code(factor):
    return CODE.replace("FACTOR", str(factor))


@pytest.fixture
def stored(local):
    (local.folder / "settings.json").write_text('{"offset": 0, "api_key": "first"}')
    space = local.settings["space"] | {"settings": "settings.json"}
    env = {"SHIFT": "0", "HF_TOKEN": "first"}
    local.write(code(1), space=space, env=env, trials=5, epochs=4, searcher="gp", score="best").run()
    return local


def reruns(trials):
    return [trial.rechecks for trial in trials if trial.rechecks is not None]


@pytest.mark.parametrize("change", ["code", "input", "env"])
def test_after_a_change_only_new_values_are_ranked(stored, change):
    leaders = [trial.number for trial in stored.history().ranked()[:3]]
    if change == "input":
        (stored.folder / "settings.json").write_text('{"offset": 10}')
    stored.write(
        code(10) if change == "code" else None,
        env={"SHIFT": "10"} if change == "env" else stored.settings["env"],
    )
    trials = stored.write(trials=10).run()
    assert [trial.rechecks for trial in trials[5:]] == [*leaders, None, None]
    assert [trial.is_outdated for trial in trials] == [True] * 5 + [False] * 5
    assert [trial.state for trial in trials[5:8]] == ["completed"] * 3
    assert stored.history().best is not None
    assert stored.history().best.number >= 5
    assert "not ranked against new values" in " ".join(stored.notices)
    assert stored.schuss("trials").stdout.count("earlier code") == 5
    assert reruns(stored.write(trials=11).run()) == leaders
    assert "not ranked against new values" in " ".join(stored.notices)


def test_comments_formatting_and_secrets_are_no_change(stored):
    edited = (
        code(1).replace("Trains.", "Fits.").replace('"first"', "'second'  # new").replace(" + 1 /", "+1/")
    )
    (stored.folder / "settings.json").write_text('{\n "api_key": "second",\n "offset": 0\n}')
    trials = stored.write(edited, env={"SHIFT": "0", "WANDB_API_KEY": "new"}, trials=6).run()
    assert (reruns(trials), stored.notices) == ([], ["Resuming study: 5 trials have ended."])


@pytest.mark.parametrize("path", ["results.json", "{notes}/results.json"])
def test_a_trials_own_output_is_no_change(local, path):
    path = path.format(notes=local.notes)
    Path(local.folder, path).write_text("[]")
    local.write(
        "open(sys.argv[1], 'a').write('more'); print('loss=1')",
        trainable=None,
        command=f"python train.py {path}",
    )
    for trials in (2, 3, 4):
        assert not any(
            trial.is_outdated or trial.rechecks is not None for trial in local.write(trials=trials).run()
        )


def test_a_rerun_that_gives_its_old_value_makes_the_old_values_count(stored):
    best = stored.history().best
    trials = stored.write(code(1) + "\n    print('more logging')", trials=9).run()
    assert (reruns(trials), trials[5].value) == ([best.number], best.value)
    assert not any(trial.is_outdated for trial in trials)
    assert "so the earlier values count" in stored.notices[-1]


def test_with_no_budget_left_the_old_winner_is_marked_until_the_results_are_kept(stored):
    assert len(stored.write(code(10)).run()) == 5
    assert "from earlier code" in stored.schuss("best").stdout
    assert not any(trial.is_outdated for trial in stored.run(keep_results=True))
    assert "from earlier code" not in stored.schuss("best").stdout
    assert reruns(stored.write(trials=6).run()) == []


def test_undoing_a_change_brings_its_values_back(stored):
    stored.write(code(10), trials=7).run()
    assert [trial.is_outdated for trial in stored.write(code(1)).run()] == [False] * 5 + [True] * 2


FAILS_LATE = """
    def fit(config):
        state = Path(os.environ["SCHUSS_CHECKPOINT"], "epoch")
        first = int(state.read_text()) if state.exists() else 0
        for epoch in range(first + 1, 5):
            assert epoch < {limit} or config["x"] == 0
            state.write_text(str(epoch))
            yield {{"loss": {factor} * (config["x"] + 1), "first": first}}
"""


@pytest.mark.parametrize(("factor", "first"), [(1, 2), (10, 0)])
def test_a_mended_trial_keeps_its_checkpoint_only_if_old_values_count(local, factor, first):
    local.write(FAILS_LATE.format(limit=3, factor=1)).over("x", [0, 1], start=[{"x": 0}]).run()
    mended = local.write(FAILS_LATE.format(limit=9, factor=factor)).run()[1]
    assert (list(mended.curve_values), mended.metrics["first"]) == ([2 * factor] * 4, first)


def test_a_winner_outside_the_present_bounds_is_marked(stored):
    stored.write(space=stored.settings["space"] | {"x": {"type": "float", "low": 2, "high": 3}})
    assert Study(stored.file).best()["caveats"] == [
        "Its config lies outside the present bounds of the space."
    ]
    assert "outside the present bounds" in stored.schuss("trials").stdout


def test_another_number_of_epochs_cannot_be_added(stored):
    with pytest.raises(InputError, match="trains for 4 epochs, so epochs=30 cannot be added"):
        Study(stored.file).add({"epochs": 30})


def test_a_study_of_format_1_is_extended_and_the_upgrade_is_no_change(local):
    shutil.copytree(Path(__file__).with_name("stored") / "format-1", local.folder, dirs_exist_ok=True)
    before = local.trials()
    local.file.write_text(
        local.file.read_text().replace(f"trials: {local.study.settings.trials}", "trials: 20")
    )
    trials = local.run()
    assert [trial.value for trial in trials[: len(before)]] == [trial.value for trial in before]
    assert local.history().searched == 20
    assert (reruns(trials), [trial for trial in trials if trial.is_outdated]) == ([], [])


def project(root, storage, value):
    return LocalStudy(root).write(f"def fit(config): return {value}", storage=str(storage))


def test_two_projects_never_share_a_study_in_one_storage(tmp_path):
    first, second = (project(tmp_path / str(n), tmp_path / "storage", n) for n in (1, 2))
    assert [[trial.value for trial in each.run()] for each in (first, second)] == [[1], [2]]
    assert "Another project has a study called study" in second.notices[0]
    assert first.storage.name == "study"
    assert [[trial.value for trial in each.write(trials=2).run()] for each in (second, first)] == [
        [2, 2],
        [1, 1],
    ]

    shutil.copytree(first.root, tmp_path / "copy")
    copy = LocalStudy(tmp_path / "unused")
    copy.file = tmp_path / "copy/project/study.yaml"
    assert len(copy.trials()) == 2
    copy.file.with_name("train.py").write_text("def fit(config): return 3")
    assert [trial.value for trial in copy.run()] == [3, 3]


def test_a_project_keeps_its_study_when_it_is_moved_or_cloned_and_edited(tmp_path):
    study = project(tmp_path / "first", tmp_path / "storage", 1)
    for command in ("init -q", "remote add origin git@example.com:team/model.git"):
        subprocess.run(["git", *command.split()], cwd=study.folder, check=True)
    study.run()
    clone = shutil.copytree(study.folder, tmp_path / "clone", ignore=shutil.ignore_patterns(".schuss"))
    moved = study.folder.rename(tmp_path / "moved")
    shutil.rmtree(moved / ".git")
    for folder in (clone, moved):
        (folder / "train.py").write_text(f"def fit(config): return 1  # {folder.name}")
        assert Study(folder / "study.yaml").best()["value"] == 1


def test_a_name_shares_a_study_on_purpose(tmp_path):
    first, second = (project(tmp_path / str(n), tmp_path / "storage", n).write(name="ours") for n in (1, 2))
    first.run()
    assert json.loads(second.schuss("best", "--json").stdout)["value"] == 1
