import math
import re
import subprocess
import sys
import tracemalloc

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st

from schuss.orchestrator.command import Command
from schuss.orchestrator.command.output import LineReader, read_numbers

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


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("epoch=3 val_loss=0.31", {"epoch": 3, "val_loss": 0.31}),
        ("INFO:root:epoch=3/10, val/acc = 97.5%, lr=1E-3.", {"epoch": 3, "val/acc": 97.5, "lr": 0.001}),
        ('12:00 {"val_loss": 1, "ok": true, "note": "a=2"}', {"val_loss": 1}),
        ("best_val_loss=-.5 val_loss=-inf", {"best_val_loss": -0.5, "val_loss": -math.inf}),
        ("--val_loss=1 val_loss=info took=1.5s version=1.2.3 {broken", {}),
    ],
)
def test_numbers_in_a_line(line, expected):
    assert read_numbers(line, "val_loss") == expected


@pytest.mark.parametrize("line", ["acc[0]=nan", '{"acc[0]": NaN}'])
def test_divergence_is_a_report(line):
    assert math.isnan(read_numbers(line, "acc[0]")["acc[0]"])


@pytest.mark.parametrize("chunk", [1, 3, 1000])
@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("loss=1\r\nloss=2", [1, 2]),
        ("\x1b[32mloss\x1b[0m=1\n", [1]),
        ("\rstep 1 loss=9\rstep 2 loss=8\nloss=1\n", [1]),
        ("[= ] 900ms loss=9\r[==] 1s loss=8\r\nloss=1\n", [1]),
        ("step 1 loss=9\rstep 2 loss=8\repoch 1 loss=1\n", [1]),
        ("step 1 loss=9\b\b\b\bstep 2 loss=8\n", []),
        ("\r 50%|█ | 1/2 [00:01<00:01,  1.0it/s, loss=9]\n\x1b[A", []),
        ("\r 50%|█ | 1/2 [00:01<00:01,  1.0s/it, loss=9]INFO loss=1\n", [1]),
    ],
)
def test_redraws_are_not_reports(output, expected, chunk):
    reader = LineReader()
    lines = [line for start in range(0, len(output), chunk) for line in reader.feed(output[start:][:chunk])]
    reports = [read_numbers(line, "loss") for line in [*lines, *reader.finish()]]
    assert [report["loss"] for report in reports if "loss" in report] == expected


@pytest.mark.parametrize("text", ["x" * 2**16, ("x" * 1023 + "\r") * 64], ids=["one line", "a bar"])
def test_endless_output_takes_bounded_memory(text):
    reader = LineReader()
    tracemalloc.start()
    for _ in range(100):
        assert not list(reader.feed(text))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert list(reader.feed("\nloss=1\n"))[-1] == "loss=1"


def test_the_package_loads_nothing_heavy():
    code = "import sys, schuss.orchestrator.command; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert not re.search(r"\b(ray|mlflow|torch)\b", modules)
