import os
import textwrap

import pytest
import torch


@pytest.fixture(autouse=True)
def bare_trial(request, tmp_path, monkeypatch):
    """A folder of its own, one thread, no GPU unless the test is for one, and none of a study's variables."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("SCHUSS_")]:
        monkeypatch.delenv(name)
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def artifacts(tmp_path, monkeypatch):
    monkeypatch.setenv("SCHUSS_ARTIFACTS", str(tmp_path / "artifacts"))
    return tmp_path / "artifacts"


@pytest.fixture
def own_code(tmp_path):
    """Writes the user's my.py, with the usual imports."""

    def write(source):
        imports = "import random, numpy as np, torch\nfrom torch import nn\nfrom torch.utils.data import *\n"
        (tmp_path / "my.py").write_text(imports + textwrap.dedent(source))

    return write
