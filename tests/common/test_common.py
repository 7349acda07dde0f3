"""The helpers that all packages share."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from schuss.common import did_you_mean, flatten, import_file

CONFIG = {"model": {"sizes": [4, {"n": 2}], "extra": {}}, "lr": 0.1}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"model.sizes": [4, {"n": 2}], "model.extra": {}}),
        ({"keep_empty": False}, {"model.sizes": [4, {"n": 2}]}),
        ({"whole": ["model"]}, {"model": CONFIG["model"]}),
        ({"whole": ["model.sizes.1.n"]}, {"model.sizes.0": 4, "model.sizes.1.n": 2, "model.extra": {}}),
        (
            {"groups": ["model", "model.sizes"]},
            {"model.sizes.0": 4, "model.sizes.1": {"n": 2}, "model.extra": {}},
        ),
    ],
)
def test_flatten_opens_what_it_is_asked_to(options, expected):
    assert flatten(CONFIG, **options) == expected | {"lr": 0.1}


def test_flatten_leaves_an_array_alone():
    array = np.ones(3)
    assert flatten({"a": {1: array}})["a.1"] is array


def test_did_you_mean_ignores_case_and_falls_back_on_the_choices():
    assert did_you_mean("LR", ["lr", "width"]) == "did you mean lr?"
    assert did_you_mean("adam", ["AdamW"], sentence=True) == "Did you mean 'AdamW'?"
    assert did_you_mean(3, iter(["lr", "width"])) == "the choices are lr, width"
    assert did_you_mean("lr", [], sentence=True) == "There is nothing to choose from."


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)

    def write(name, source=""):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
        return tmp_path / name

    yield write
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


def test_a_file_is_imported_once_under_its_own_name_beside_its_neighbours(write):
    write("neighbour.py", "WIDTH = 3")
    file = write("network.py", "from neighbour import WIDTH\nclass Net: ...")
    module = import_file(file)
    assert (module.__name__, module.WIDTH) == ("network", 3)
    assert pickle.loads(pickle.dumps(module.Net)) is module.Net
    assert import_file(file) is module
    assert import_file(file, fresh=True) is not module


def test_two_files_of_one_name_stay_two_modules(write):
    files = [write(f"{folder}/network.py", f"FOLDER = {folder!r}") for folder in "ab"]
    assert [import_file(file).FOLDER for file in files * 2] == list("abab")


@pytest.mark.parametrize("name", ["pickle", "tabnanny"])
def test_a_file_does_not_replace_a_library_whether_or_not_that_is_loaded(write, name):
    module = import_file(write(f"{name}.py"))
    assert __import__(name) is not module


def test_neighbours_can_take_precedence_over_libraries(write):
    write("helpers.py", "WHO = 'neighbour'")
    sys.path.insert(0, str(write("library/helpers.py", "WHO = 'library'").parent))
    assert import_file(write("fit.py", "from helpers import WHO"), first_on_path=True).WHO == "neighbour"


def test_relative_imports_work_in_a_package(write):
    write("project/__init__.py")
    write("project/sizes.py", "WIDTH = 3")
    assert import_file(write("project/fit.py", "from .sizes import WIDTH")).WIDTH == 3


def test_a_failed_import_can_be_tried_again(write, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no file .*fit\.py"):
        import_file(tmp_path / "fit.py")
    with pytest.raises(ZeroDivisionError):
        import_file(write("fit.py", "1 / 0"))
    assert import_file(write("fit.py", "MENDED = True")).MENDED


def test_the_package_needs_only_the_standard_library():
    code = (
        "import sys; before = set(sys.modules); import schuss.common; "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["schuss"]
