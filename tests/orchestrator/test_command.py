import json
import math
import pickle
import re
import subprocess
import sys
import tomllib

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st

from schuss.orchestrator.command import Command

CONFIG = {"lr": 1e-05, "model": {"num_layers": 2}, "amp": True, "augment": False, "beta2": None}


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("argparse", ["--lr=1e-05", "--model.num_layers=2", "--amp"]),
        ("hyphens", ["--lr=1e-05", "--model.num-layers=2", "--amp"]),
        ("explicit", ["--lr=1e-05", "--model.num_layers=2", "--amp=true", "--augment=false"]),
        ("hydra", ["lr=1e-05", "model.num_layers=2", "amp=true", "augment=false"]),
    ],
)
def test_styles(style, expected):
    assert Command("python 'my train.py'", style).arguments(CONFIG) == ["python", "my train.py", *expected]


@pytest.mark.parametrize(
    ("line", "config", "expected"),
    [
        ("t -r {lr}", {"lr": 0.1, "seed": 1}, ["-r", "0.1", "--seed=1"]),
        ("t --out=runs/{a.b}-{c}", {"a": {"b": 3}, "c": "x y"}, ["--out=runs/3-x y"]),
        ("t --b {b} --c={c} -v", {"b": None, "c": None}, ["-v"]),
        ("t --amp {amp}", {"amp": False}, ["--amp", "false"]),
        ("t --sizes {sizes}", {"sizes": [64, 32]}, ["--sizes", "64", "32"]),
        ("t", {"sizes": [64, 32], "zero": 0}, ["--sizes=[64,32]", "--zero=0"]),
        ("t --opt={opt}", {"opt": {"name": "sgd"}}, ['--opt={"name":"sgd"}']),
        ("t {{lr}} ${lr} '{\"a\": 1}'", {"lr": 1}, ["{lr}", "${lr}", '{"a": 1}', "--lr=1"]),
        ("t {a} {b}", {"a": "{b}", "b": "; rm x"}, ["{b}", "; rm x"]),
        ("t '|' \\\n  -v", {}, ["|", "-v"]),
        (["t", "a b", "{größe}"], {"größe": 2}, ["a b", "2"]),
    ],
)
def test_places_in_the_line(line, config, expected):
    assert Command(line).arguments(config) == ["t", *expected]


VALUES = st.recursive(
    st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("ab1e.-_ '\"\\,=[]{}:/é", max_size=8)
    | st.sampled_from(["true", "Null", "1e3", "inf"]),
    lambda inner: st.lists(inner | st.none(), max_size=3),
    max_leaves=4,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_hydra_reads_back_the_very_value(value):
    override = Command("t", "hydra").arguments({"a": {"b": value}})[1]
    parsed = OverridesParser.create().parse_override(override)
    assert (parsed.key_or_group, repr(parsed.value())) == ("a.b", repr(value))


@pytest.mark.parametrize(
    ("line", "style", "message"),
    [
        ("  ", "argparse", "empty"),
        ("python 'train.py", "argparse", "no closing quotation"),
        ("cd a && python t.py", "argparse", "without a shell"),
        ("python t.py 2>log", "argparse", "without a shell"),
        ("python t.py | tee log", "argparse", "without a shell"),
        ("SEED=1 python t.py", "argparse", "under `env`"),
        (["python", 3], "argparse", "must be text"),
        ("python t.py", "hydro", "Did you mean 'hydra'"),
    ],
)
def test_bad_commands_are_refused(line, style, message):
    with pytest.raises(ValueError, match=message):
        Command(line, style)


def test_check_names_the_nearest_parameter():
    Command("t {model.width} {{other}}").check(["model.width"])
    with pytest.raises(ValueError, match=r"\{model.widht\}.*Did you mean 'model.width'"):
        Command("t {model.widht}").check(["lr", "model.width"])


ARGPARSE = """
import argparse, ast
def str2bool(text): return text.lower() in ("yes", "true")
def add_switch(parser, name, default=False):
    parser.add_argument("--" + name, dest=name, action="store_true")
    parser.add_argument(f"--no-{name}", dest=name, action="store_false")
    parser.set_defaults(**{name: default})
ON = True
p = argparse.ArgumentParser()
"""


def command_for(folder, source, line="python train.py", style="argparse"):
    (folder / "train.py").write_text(source)
    return Command(line, style, folder)


def parse(source, arguments):
    scope = {}
    exec(source, scope)
    return scope["p"].parse_args(arguments[2:])


@pytest.mark.parametrize("style", ["argparse", "hyphens", "explicit"])
@pytest.mark.parametrize("line", ["python train.py", "python train.py --use_amp {use_amp}"])
@pytest.mark.parametrize(
    "declaration",
    [
        "p.add_argument('--use_amp', action=argparse.BooleanOptionalAction, default=True)",
        "p.add_argument('-a', '--use_amp', action=argparse.BooleanOptionalAction)",
        "p.add_argument('--use_amp', type=bool, default=True)",
        "p.add_argument('--use_amp', default=ON)",
        "p.add_argument('--use_amp', type=str2bool, default=True)",
        "p.add_argument('--use_amp', type=str2bool, nargs='?', const=True, default=True)",
        "p.add_argument('--use_amp', type=lambda text: text == 'True', default=True)",
        "p.add_argument('--use_amp', type=ast.literal_eval, default=True)",
        "p.add_argument('--use_amp', type=int, choices=[0, 1], default=1)",
        "p.add_argument('--use_amp', type=lambda text: bool(int(text)), default=1)",
        "p.add_argument('--use_amp', action='store_true')",
        "p.add_argument('--use_amp', action='store_false')",
        "p.add_argument('--use_amp', action='store_const', const=False, default=True)",
        "add_switch(p, 'use_amp', default=True)",
        "for name in ['x', 'use_amp']: p.add_argument(f'--{name}', type=bool, default=True)",
    ],
)
def test_booleans_reach_argparse(tmp_path, declaration, line, style):
    command = command_for(tmp_path, ARGPARSE + declaration, line, style)
    for value in (True, False):
        assert bool(parse(ARGPARSE + declaration, command.arguments({"use_amp": value})).use_amp) is value


@pytest.mark.parametrize(
    ("source", "name", "true", "false"),
    [
        ("p.add_argument('--no-aug', dest='aug', action='store_false')", "aug", [], ["--no-aug"]),
        ("p.add_argument('--no-aug', dest='aug', action='store_false')", "no_aug", ["--no-aug"], []),
        ("p.add_argument('--no-aug', action='store_true')", "aug", [], ["--no-aug"]),
        ("p.add_argument('--use-amp', action='store_true')", "use_amp", ["--use-amp"], []),
        ("@click.option('--aug/--plain', default=True)\ndef f(): ...", "aug", ["--aug"], ["--plain"]),
        ("flags.DEFINE_bool('aug', True, '')", "aug", ["--aug"], ["--noaug"]),
        ("import typer\ndef f(a_b: bool = True): ...", "a_b", ["--a-b"], ["--no-a-b"]),
        ("def f(aug=True): ...\nfire.Fire(f)", "aug", ["--aug=True"], ["--aug=False"]),
        ("class A:\n aug: bool = True\nHfArgumentParser(A)", "aug", ["--aug=true"], ["--aug=false"]),
        ("this is not Python", "aug", ["--aug"], []),
    ],
)
def test_other_ways_to_declare_a_boolean(tmp_path, source, name, true, false):
    command = command_for(tmp_path, source)
    assert [command.arguments({name: value})[2:] for value in (True, False)] == [true, false]


@pytest.mark.parametrize("rest", [", default=True)", "); p.set_defaults(aug=True)"])
def test_a_flag_that_cannot_be_false_is_refused(tmp_path, rest):
    command = command_for(tmp_path, f"p.add_argument('--aug', action='store_true'{rest}")
    command.check_values("aug", [True, 0.5])
    with pytest.raises(ValueError, match=r"--aug as false.*BooleanOptionalAction"):
        command.check_values("aug", [True, False])


@pytest.mark.parametrize(
    "line",
    [
        "python -u pkg/train.py",
        "python -m pkg.train",
        "python -m pkg",
        "torchrun --nproc-per-node 2 pkg/train.py",
        "python -m torch.distributed.run pkg/train.py",
        "accelerate launch --config_file none.yaml pkg/train.py",
        "bash pkg/run.sh",
        "./run",
    ],
)
def test_the_parser_is_found_behind_launchers_and_imports(tmp_path, line):
    files = {
        "pkg/__main__.py": "from . import train",
        "pkg/train.py": "import other\nfrom pkg.options import p\nraise SystemExit",
        "pkg/options.py": "p.add_argument('--aug', action=BooleanOptionalAction)",
        "other.py": "if __name__ == '__main__': p.add_argument('--aug', action='store_true')",
        "pkg/run.sh": 'python other.py\npython "$(dirname $0)/train.py" \\\n  "$@"  # it\'s last',
        "run": '#!/bin/sh\ncd pkg && exec python train.py "$@"',
    }
    (tmp_path / "pkg").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    command = pickle.loads(pickle.dumps(Command(line, folder=tmp_path)))
    assert command.arguments({"aug": False})[-1] == "--no-aug"


@pytest.mark.parametrize("value", [-1, -0.5, -1e-05, -1.5e20, -math.inf])
@pytest.mark.parametrize("line", ["python train.py", "python train.py -r {r} --sizes {sizes}"])
def test_negative_numbers_reach_argparse(tmp_path, line, value):
    source = f"{ARGPARSE}p.add_argument('-r', '--r', type=float)\n"
    source += "p.add_argument('--sizes', type=float, nargs='+')"
    config = {"r": value, "sizes": [-1e-07, 2]}
    assert vars(parse(source, command_for(tmp_path, source, line).arguments(config))) == config


@pytest.mark.parametrize(
    ("name", "text", "load"),
    [
        ("c.yaml", "keep: 1\nmodel: {depth: 2, width: 1}\nbeta: 3", yaml.safe_load),
        ("c.json", '\ufeff{"keep": 1, "model": {"depth": 2, "width": 1}, "beta": 3}', json.loads),
        ("c.toml", "keep = 1\nbeta = 3\n[model]\ndepth = 2\nwidth = 1", tomllib.loads),
    ],
)
@pytest.mark.parametrize("linked", ["file", "folder", "nothing"])
def test_a_config_file_gets_the_values_and_the_original_stays(tmp_path, name, text, load, linked):
    original, copy = tmp_path / "study/conf" / name, tmp_path / "trial/conf" / name
    original.parent.mkdir(parents=True)
    original.write_text(text)
    (tmp_path / "trial").mkdir()
    if linked == "file":
        copy.parent.mkdir()
        copy.symlink_to(original)
    elif linked == "folder":
        copy.parent.symlink_to(original.parent)
    values = {"lr": 1e-05, "model": {"width": 8}, "norm": "no", "amp": False, "sizes": [1, 2], "epochs": 3}
    command = Command("t -e {epochs}", folder=tmp_path / "study", config_file=f"conf/{name}")
    pickle.loads(pickle.dumps(command)).write_config(values | {"beta": None}, tmp_path / "trial")
    kept = {} if linked == "nothing" else {"keep": 1, "beta": 3, "model": {"depth": 2, "width": 8}}
    assert load(copy.read_text()) == values | kept
    assert original.read_text() == text
    assert command.arguments(values) == ["t", "-e", "3"]


def test_yaml_changes_as_it_would_by_hand(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text(
        "lr: &lr 1\nsame: *lr\na: &a {x: 1, in: {p: 1, q: 1}}\nb: *a\nc: {<<: *a}\n"
        "flag: yes\npair: !!python/tuple [1, 2]"
    )
    Command("t", config_file="c.yaml").write_config({"lr": 2, "b": {"x": 5}, "c": {"in": {"p": 7}}}, tmp_path)
    assert yaml.full_load(path.read_text()) == {
        "lr": 2,
        "same": 2,
        "a": {"x": 1, "in": {"p": 1, "q": 1}},
        "b": {"x": 5, "in": {"p": 1, "q": 1}},
        "c": {"x": 1, "in": {"p": 7, "q": 1}},
        "flag": True,
        "pair": (1, 2),
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../c.yaml", "relative path"),
        ("c.ini", "must end in"),
        ("list.yaml", "mapping"),
        ("bad.json", "line 1"),
    ],
)
def test_bad_config_files_are_refused(tmp_path, name, message):
    (tmp_path / "list.yaml").write_text("- 1")
    (tmp_path / "bad.json").write_text("{")
    with pytest.raises(ValueError, match=message):
        Command("t", folder=tmp_path, config_file=name)


def test_the_users_own_config_file_is_never_overwritten(tmp_path):
    with pytest.raises(ValueError, match="a folder for each trial"):
        Command("t", folder=tmp_path, config_file="c.yaml").write_config({"lr": 1}, tmp_path)


def test_the_package_loads_nothing_heavy():
    code = "import sys, schuss.orchestrator.command; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert not re.search(r"\b(ray|mlflow|torch)\b", modules)
