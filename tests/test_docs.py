"""The manual's study files, snippets and links."""

import json
import re
import shutil
from pathlib import Path

import jsonschema
import pytest
import torch
from ruamel.yaml import YAML

from schuss.orchestrator import Study
from schuss.orchestrator.model.section import keys_of
from schuss.orchestrator.model.settings import Settings
from schuss.orchestrator.study.editor_schema import editor_schema
from schuss.orchestrator.study.study_file import StudyFile

ROOT = Path(__file__).parents[1]
PAGES = {page.relative_to(ROOT).as_posix(): page for page in [*ROOT.glob("*.md"), *ROOT.glob("[de]*/*.md")]}
BASE = "{trainable: 'a.py:f', metric: loss, mode: min, trials: 4, space: {x: {type: int, low: 0, high: 9}}}"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def each_block(language):
    found = [
        (page, index, text) for page in sorted(PAGES) for index, text in enumerate(blocks(page, language))
    ]
    return [pytest.param(text, id=f"{page}-{index}") for page, index, text in found]


def test_the_editors_schema_is_current_and_finds_a_mistyped_key():
    schema = json.loads((ROOT / "docs/study.schema.json").read_text())
    assert schema == editor_schema()
    with pytest.raises(jsonschema.ValidationError, match="'hi' was unexpected"):
        jsonschema.validate(YAML(typ="safe").load(BASE.replace("high: 9", "high: 9, hi: 9")), schema)


def test_every_key_is_in_the_manual():
    assert [
        key for key in keys_of(Settings) if f"`{key}`" not in PAGES["docs/study-file.md"].read_text()
    ] == []


@pytest.mark.parametrize("text", each_block("yaml"))
def test_study_files(text, tmp_path):
    data = YAML(typ="safe").load(text)
    if "space" not in data:  # a few keys to add to a study
        data = YAML(typ="safe").load(BASE) | data
        if "command" in data:
            del data["trainable"]
        text = json.dumps(data)
    (tmp_path / "study.yaml").write_text(text)
    assert StudyFile.load(tmp_path / "study.yaml").space.parameters
    jsonschema.validate(data, editor_schema())


@pytest.mark.parametrize("code", each_block("python"))
def test_snippets(code, workspace, monkeypatch):
    """Each runs among the examples, with the names that it takes for granted."""
    shutil.copytree(
        ROOT / "examples", workspace.folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True
    )
    monkeypatch.chdir(workspace.folder)
    monkeypatch.setenv("HOME", str(workspace.folder))
    monkeypatch.setenv("SCHUSS_CHECKPOINT", str(workspace.folder))
    names = {"torch": torch, "nn": torch.nn, "model": torch.nn.Linear(2, 1), "loss": torch.nn.MSELoss()}
    names["batches"] = [(torch.ones(4, 2), torch.ones(4, 1))]
    names["train"] = lambda config: {"loss": config["lr"], "epoch": 1}
    if 'Study("digits.yaml")' in code:
        Study("digits.yaml", trials=3, epochs=2).run(quiet=True)
    exec(code, names)
    if 'config["epochs"]' in code and "yield" in code:
        assert len(list(names["fit"]({"lr": 0.1, "epochs": 3}))) == 3


def test_the_readmes_study_from_run_to_report(workspace):
    (workspace.folder / "train.py").write_text(blocks("README.md", "python")[0])
    workspace.file.write_text(blocks("README.md", "yaml")[0])
    for command in re.findall(r"^schuss (\w+) study.yaml", blocks("README.md", "sh")[1], re.MULTILINE):
        workspace.schuss(command)
    assert workspace.history().best.value < 0.11
    assert len(list(workspace.folder.glob("*.html"))) == 1


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
