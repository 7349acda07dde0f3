"""Study files as people type and save them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from workspace import SCHUSS

from schuss.orchestrator import InputError
from schuss.orchestrator.study.study_file import StudyFile

HEAD = "trainable: train.py:fit\nmetric: loss\nmode: min\ntrials: 8\n"
SPACE = "space:\n  lr: {type: float, low: 1e-4, high: 1, log: true}\n"


@pytest.fixture
def load(tmp_path):
    (tmp_path / "train.py").write_text("def fit(config):\n    return 0\n")

    def load(text, *overrides):
        (tmp_path / "study.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        study = StudyFile.load(tmp_path / "study.yaml", overrides)
        study.check_code()
        return study

    return load


def samples(study, count=200):
    rng = np.random.default_rng(0)
    return [study.space.sample(rng) for _ in range(count)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_however_it_is_saved_it_is_the_same_study(load, encoding, line_end):
    text = (
        f"name: école 学校\n{HEAD}env: {{KEY: hunter2}}\n{SPACE}  größe: {{type: choice, values: [é, 大]}}\n"
    )
    clean = load(text).settings.to_record()
    study = load(text.replace("\n", line_end).encode(encoding))
    assert study.settings.to_record() == clean
    assert study.masked_text.lstrip("\ufeff").replace("\r", "") == text.replace("hunter2", '"***"')


@pytest.mark.parametrize("typed", ["1e-4", "1E-4", ".0001", "0.000_1", "1.e-4", "'1e-4'", "1e\u22124"])
def test_a_number_is_a_number_however_it_is_typed(load, typed):
    assert load(HEAD + SPACE.replace("1e-4", typed)).space.parameters["lr"].low == 0.0001


def test_stepped_values_are_on_the_grid_and_reach_both_ends(load):
    study = load(
        HEAD + "space:\n  p: {type: float, low: 0.1, high: 0.7, step: 0.2}\n"
        "  n: {type: int, low: 32, high: 1_024, step: 496}\n"
    )
    assert {config["p"] for config in samples(study)} == {0.1, 0.3, 0.5, 0.7}
    assert {config["n"] for config in samples(study)} == {32, 528, 1024}


def test_choices_and_constants_keep_their_value_and_type(load):
    study = load(
        HEAD + "space:\n  c: {type: choice, values: [1, true, null, no, '1', [2, 3], {a: 1}]}\n"
        "  day: 2026-01-01\n  weights: {0: 1.0, 1: 2.5}\n"
    )
    configs = samples(study)
    assert {repr(config["c"]) for config in configs} == {
        "1",
        "True",
        "None",
        "'no'",
        "'1'",
        "[2, 3]",
        "{'a': 1}",
    }
    assert configs[0]["day"] == "2026-01-01"
    assert study.restore(json.loads(json.dumps(configs[0]))) == configs[0]


def test_a_parameter_that_is_switched_off_is_none(load):
    study = load(
        HEAD + "space:\n  opt: {type: choice, values: [nag, adamw]}\n"
        "  adam:\n    beta: {type: float, low: 0.9, high: 0.99, guess: 0.95, when: {opt: adamw}}\n"
    )
    assert {(config["opt"], config["adam"]["beta"] is None) for config in samples(study)} == {
        ("nag", True),
        ("adamw", False),
    }
    assert study.space.guesses == {"adam.beta": 0.95}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "trails: 3\n" + SPACE, r"study.yaml:5: trails: unknown key; did you mean trials\?"),
        (HEAD.replace("metric", "metrik") + SPACE, r":2: metrik: unknown key; did you mean metric\?"),
        (HEAD.replace("mode: min\n", "") + SPACE, "mode is missing: min or max"),
        (HEAD.replace("min", "minimize") + SPACE, ":3: mode: must be 'min' or 'max', not 'minimize'"),
        (HEAD.replace("loss", "[loss, time]") + SPACE, "a mode for each"),
        (HEAD.replace("trials: 8", "trials: true") + SPACE, "trials: must be a number, not true"),
        (HEAD.replace("trials: 8", "time: soon") + SPACE, "time: 'soon' is no duration"),
        (HEAD.replace("trials: 8\n", "") + SPACE, "give a budget"),
        (HEAD + "trials: 9\n" + SPACE, ":5: the key trials appears twice"),
        (HEAD + "resources: {gpu: 1}\n" + SPACE, r"resources.gpu: unknown key; did you mean gpus\?"),
        (HEAD + "confirm: {seed: 3}\n" + SPACE, r"confirm.seed: unknown key; did you mean seeds\?"),
        (HEAD + "warm_start: [{experiment: a, metrc: b}]\n" + SPACE, r"did you mean metric\?"),
        (HEAD + "name: ../up\n" + SPACE, "name: must be usable as a folder's name"),
        (HEAD + "start: [{lr: 5}]\n" + SPACE, r":5: start.0.lr: 5"),
        (HEAD + "start: [{lr: 0.5}]\nconstraints: lr < 0.1\n" + SPACE, "breaks the constraint lr < 0.1"),
        (HEAD + "constraints: [lr > 2]\n" + SPACE, ":5: constraints: no config"),
        (HEAD + "constraints: ['open(\"x\") > 2']\n" + SPACE, "may only calculate"),
        (HEAD + SPACE.replace("1e-4", "0"), r":6: space.lr: .*log"),
        (HEAD + SPACE.replace("1e-4", "2"), r":6: space.lr: .*low"),
        (HEAD + SPACE.replace("log: true", "guess: 7"), r":6: space.lr: .*7"),
        (HEAD + SPACE.replace("type: float, ", ""), "space.lr: looks like a parameter, but has no type"),
        (HEAD + SPACE.replace("float", "flaot"), r"did you mean float\?"),
        (HEAD + SPACE + "  c: {type: choice, values: []}\n", ":7: space.c"),
        (
            HEAD + "space:\n  a: {type: choice, values: [1, 2], when: {b: [1]}}\n"
            "  b: {type: choice, values: [1, 2], when: {a: [1]}}\n",
            r"space.[ab]: ",
        ),
        (HEAD + SPACE.replace("  ", "\t"), "indent with spaces"),
        (HEAD + SPACE.replace("  ", "\xa0\xa0"), "no-break spaces"),
        (HEAD.replace(": loss", ":\xa0loss") + SPACE, "no-break spaces"),
        (HEAD.replace("trainable: train.py:fit", "command: python\xa0a.py") + SPACE, ":1: .*no-break spaces"),
        (
            HEAD.replace(":fit", ":fitt") + SPACE,
            r":1: trainable: train.py defines no fitt; did you mean fit\?",
        ),
        (HEAD.replace("train.py", "gone.py") + SPACE, "gone.py cannot be read"),
        (HEAD + SPACE + "  x: !!python/object/apply:os.getpid []\n", "the tag .* is not supported"),
        ((HEAD + SPACE + "name: é\n").encode("latin-1"), "save the file as UTF-8"),
        ("", "a study file is a mapping"),
    ],
)
def test_a_fault_is_refused_with_its_place(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("text", "message"),
    [("#" * 1_000_001, "at most 1 MB"), ("a: " + "[" * 100_000, "32 levels"), (BOMB, "aliases expand")],
    ids=["size", "depth", "aliases"],
)
def test_limits(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_overrides_reach_any_key(load):
    study = load(HEAD + SPACE, "trials=1_000", "space.lr.high=3e-1", "resources.memory=8Gi", "time=1h 30m")
    assert (study.settings.trials, study.settings.time) == (1000, 5400)
    assert (study.space.parameters["lr"].high, study.settings.resources.memory) == (0.3, 8 * 2**30)


def test_what_is_stored_holds_no_secret(load):
    study = load(
        HEAD
        + SPACE
        + "env:\n  A: hunter1\n  B: |\n    hunter2\nmlflow: {uri: 'https://me:hunter3@host/?key=hunter4'}\n"
        "requirements: ['lib @ git+https://hunter5@host/lib']\n"
        "warm_start: {experiment: old, uri: 'postgresql://me:hunter6@host/db'}\n"
    )
    assert "hunter" not in json.dumps(study.settings.to_record()) + study.masked_text
    assert load(study.masked_text).settings.to_record() == study.settings.to_record()


def test_check_shows_the_command_line(load, tmp_path):
    load(HEAD.replace("trainable: train.py:fit", "command: python train.py") + SPACE + "  fast: true\n")
    shown = subprocess.run([*SCHUSS, "check", "study.yaml"], cwd=tmp_path, capture_output=True, text=True)
    assert shown.stdout.count("python train.py --lr=") == shown.stdout.count(" --fast\n") == 3
    assert not (tmp_path / ".schuss").exists()


def test_the_command_gives_a_short_message_and_status_2(load, tmp_path):
    (tmp_path / "study.yaml").write_text(HEAD + "trails: 3\n" + SPACE)
    shown = subprocess.run([*SCHUSS, "run", "study.yaml"], cwd=tmp_path, capture_output=True, text=True)
    assert (shown.returncode, shown.stdout) == (2, "")
    assert shown.stderr == "schuss: study.yaml:5: trails: unknown key; did you mean trials?\n"


@pytest.mark.parametrize("arguments", [["--help"], ["check", "study.yaml"], ["trials", "study.yaml"]])
def test_small_commands_load_no_large_library(load, tmp_path, arguments):
    load(HEAD + SPACE)
    command = [sys.executable, "-X", "importtime", *SCHUSS[1:], *arguments]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in loaded
    assert not loaded & {"ray", "mlflow", "torch", "scipy", "matplotlib", "pandas"}
