"""A trial's working folder: what it reads there, and what becomes of what it writes."""

import os

import pytest

from schuss.orchestrator import InputError, SchussError
from schuss.orchestrator.worker.project import LARGEST_COPY

LARGE = "0" * (LARGEST_COPY + 1)


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def assert_unchanged(folder, files):
    assert [name for name, text in files.items() if (folder / name).read_text() != text] == []


@pytest.mark.parametrize("is_script", [False, True], ids=["function", "script"])
def test_no_trial_sees_what_another_wrote(local, is_script):
    files = {
        "small": "0",
        "large": LARGE,
        "out/large": LARGE,
        "../beside/old": "0",
        "doomed": "0",
        "linked/old": "0",
    }
    files |= {f"data/{n}": "0" for n in range(600)}
    fill(local.folder, files)
    (local.folder / "link").symlink_to("linked")
    body = """
        import shutil
        def fit(config):
            old = ["small", "large", "out/large", "../beside/old", "data/7", "link/old"]
            new = ["new", "out/new", "data/new", "../new", "made/deep/new"]
            seen = sum(int(open(name).read(1)) for name in old) + sum(map(os.path.exists, new))
            os.remove("doomed")
            os.makedirs("made/deep")
            for index, name in enumerate(old + new):
                with open(name, "r+" if index in (1, 4) else "w") as file:
                    file.write("1")
            shutil.rmtree("data")
            return seen
    """
    local.write_script(body + "\n        print(f'loss={fit({})}')") if is_script else local.write(body)
    assert [trial.value for trial in local.write(trials=3).run()] == [0, 0, 0]
    assert_unchanged(local.folder, files)
    kept = {name: text[:1] for name, text in local.downloaded().items()}
    expected = "small large out/large _parent/beside/old link/old new out/new _parent/new made/deep/new"
    assert kept == dict.fromkeys(expected.split(), "1")


def test_torch_saves_over_a_large_file_of_the_study_in_private(local):
    fill(local.folder, {"best.pt": LARGE})
    code = """
        import torch
        def fit(config):
            torch.save(config["x"], "best.pt")
            return torch.load("best.pt")
    """
    assert all(trial.value == trial.config["x"] for trial in local.write(code, trials=2).run())
    assert_unchanged(local.folder, {"best.pt": LARGE})


def test_large_data_is_read_in_place(local):
    fill(local.folder, {f"shards/{n}": "0" * 10**6 for n in range(20)})
    fill(local.folder, {"large": LARGE, "../data/rows": "7"} | {f"images/{n}": "" for n in range(600)})
    code = """
        def fit(config):
            home = Path(os.environ["SCHUSS_FOLDER"])
            names = ["large", "../data/rows", "images/5", "shards/0"]
            return sum(os.path.samefile(name, home / name) for name in names)
    """
    assert local.write(code).run()[0].value == 4


@pytest.mark.parametrize("path", ["large", "images/new"])
def test_a_write_through_a_link_stops_the_study_with_its_cause(local, path):
    fill(local.folder, {"large": LARGE} | {f"images/{n}": "" for n in range(600)})
    local.write(trainable=None, command=f"sh -c 'echo 1 > {path}; echo loss=1'")
    with pytest.raises(
        SchussError, match=rf"{path.partition('/')[0]} was changed while trial 0 ran.*`shared`"
    ):
        local.run()
    assert local.history().best is None
    assert local.write(shared=path.partition("/")[0]).run()[0].value == 1


@pytest.mark.parametrize("shared", ["cache", "."])
def test_shared_paths_are_written_in_place(local, shared):
    code = """
        def fit(config):
            os.makedirs("cache", exist_ok=True)
            Path("cache", os.environ["SCHUSS_TRIAL"]).touch()
            return len(os.listdir("cache"))
    """
    assert [trial.value for trial in local.write(code, trials=3, shared=[shared]).run()] == [1, 2, 3]
    assert sorted(os.listdir(local.folder / "cache")) == ["0", "1", "2"]  # noqa: PTH208


def test_fetching_the_same_data_in_every_trial_is_said_once(local):
    code = """
        def fit(config):
            os.makedirs("data/raw")
            Path("data/raw/images").write_bytes(b"7" * 10**6)
            Path("model.pt").write_bytes(os.urandom(10**6))
            return 1
    """
    local.write(code, trials=4).run()
    assert [notice.partition("add ")[2] for notice in local.notices] == [
        "`shared: [data]` to the study file."
    ]


def test_an_edit_during_the_run_reaches_no_trial(local):
    fill(local.folder, {"helper.py": "FACTOR = 1", "offset.txt": "0"})
    code = """
        import helper
        def fit(config):
            value = helper.FACTOR + int(open("offset.txt").read())
            Path(os.environ["SCHUSS_FOLDER"], "helper.py").write_text("FACTOR = 100")
            Path(os.environ["SCHUSS_FOLDER"], "offset.txt").write_text("10")
            return value
    """
    assert [trial.value for trial in local.write(code, trials=3).run()] == [1, 1, 1]


def test_every_trial_keeps_small_outputs_and_only_the_best_large_ones(local):
    code = """
        def fit(config):
            Path("notes.txt").write_text("small")
            Path("model.pt").write_text(str(config["x"]) * 2 * 10**6)
            return config["x"]
    """
    trials = local.write(code).over("x", [1, 2, 3], keep_checkpoints=1).run()
    kept = {trial.value: sorted(local.downloaded(trial.number)) for trial in trials}
    assert kept == {1: ["model.pt", "notes.txt"], 2: ["notes.txt"], 3: ["notes.txt"]}
    assert "# Large outputs: /" in local.schuss("best").stdout
    assert local.schuss("download", "again", "--trial", "2").stdout == "again\n"


def test_neither_the_study_file_nor_dotenv_lands_in_the_storage(local):
    fill(local.folder, {".env": "KEY=hunter2"})
    code = """
        import shutil
        def fit(config):
            shutil.copytree(".", "backup", ignore=shutil.ignore_patterns(".schuss"))
            return len(open(".env").read())
    """
    assert local.write(code, env={"API_TOKEN": "hunter2"}).run()[0].value == 11
    stored = [path for path in (local.folder / ".schuss").rglob("*") if path.is_file()]
    assert [path for path in stored if b"hunter2" in path.read_bytes()] == []
    assert list(local.downloaded()) == ["backup/train.py"]


def test_a_config_file_cannot_be_shared(local):
    with pytest.raises(InputError, match="each trial needs its own"):
        local.write_script("", config_file="config.yaml", shared=".").study  # noqa: B018
