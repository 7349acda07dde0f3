import os
import shutil
import site
import subprocess
import sys
import time
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest
from hosts import ray_hosts
from kube import api_server
from workspace import Workspace

from schuss.cluster import launcher
from schuss.cluster.k8s import launcher as kube_launcher
from schuss.orchestrator.cli import main


class Laptop(Workspace):
    """The user's machine. It runs commands in the test's process, so that a test can act between polls."""

    def __init__(self, folder, monkeypatch, capsys):
        super().__init__(folder)
        self._monkeypatch, self._capsys = monkeypatch, capsys

    def other_project(self, code):
        """Return a second folder on the same machine, whose study file has the same name and settings."""
        other = Laptop(self.folder.with_name("other"), self._monkeypatch, self._capsys)
        other.folder.mkdir()
        other.file = other.folder / self.file.name
        return other.write(code, **self.settings)

    def setenv(self, **variables):
        """Set environment variables until the test ends."""
        for name, value in variables.items():
            self._monkeypatch.setenv(name, str(value))

    def schuss(self, command, *options, status=0, between_polls=()):
        """Run a command. The generator `between_polls` advances one step each time the command waits."""
        steps, deadline = iter(between_polls), time.monotonic() + 400

        def sleep(_):
            assert time.monotonic() < deadline, self._capsys.readouterr().err
            next(steps, None)
            time.sleep(0.3)

        for module in (launcher, kube_launcher):
            self._monkeypatch.setattr(module, "time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic))
        self._monkeypatch.setattr(sys, "argv", ["schuss", *command.split(), str(self.file), *options])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = self._capsys.readouterr()
        assert ended.value.code == status, out + err
        return subprocess.CompletedProcess(command, status, out, err)


@pytest.fixture
def laptop(tmp_path, monkeypatch, capsys):
    """Return a user's machine with a small study, an empty home and no credentials."""
    for name in list(os.environ):
        if name.startswith(
            ("RAY_AUTH_", "AWS_ACCESS", "AWS_SECRET", "AWS_ENDPOINT", "MLFLOW_TRACKING_", "KUBE")
        ):
            monkeypatch.delenv(name)
    (tmp_path / "study").mkdir()
    made = Laptop(tmp_path / "study", monkeypatch, capsys)
    made.setenv(HOME=tmp_path, no_proxy="*")
    return made.write("def fit(config):\n    return config['x']\n")


@pytest.fixture(scope="package")
def stock_python(tmp_path_factory):
    """Return a Python that has every package except Schuss. It is made of links, so Ray copies it quickly."""
    folder = tmp_path_factory.mktemp("stock")
    (folder / "packages").mkdir()
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if "schuss" not in entry.name:
            (folder / "packages" / entry.name).symlink_to(entry)
    venv.create(folder / "venv", symlinks=True)
    (own,) = (folder / "venv").glob("lib/*/site-packages")
    (own / "stock.pth").write_text(str(folder / "packages"))
    python = folder / "venv/bin/python"
    assert subprocess.run([python, "-I", "-c", "import schuss.cluster"], capture_output=True).returncode
    return python


@pytest.fixture(scope="package")
def cluster(stock_python, empty_store):
    """Start a Ray cluster with two workers, each with one CPU and one GPU."""
    env = {"PIP_NO_INDEX": "1", "PYTHONPATH": ""}  # the tests' own path may hold Schuss
    with ray_hosts(workers=2, cpus=1, gpus=1, env=env, python=stock_python) as hosts:
        (hosts.head.home / ".schuss").mkdir()
        shutil.copyfile(empty_store, hosts.head.home / ".schuss/mlflow.db")
        yield hosts


@pytest.fixture(scope="package")
def kube_server(tmp_path_factory):
    """Start a Kubernetes API server."""
    with api_server(tmp_path_factory.mktemp("kube")) as server:
        yield server


@pytest.fixture
def kube(kube_server, laptop):
    """Create a namespace in which the laptop's user has only the Role that Schuss asks for."""
    kube_server.enter_new_namespace()
    laptop.setenv(KUBECONFIG=kube_server.config)
    laptop.write(kubernetes={"image": "registry.test/schuss:1", "volume": "results"})
    return kube_server


@pytest.fixture
def gate(tmp_path):
    """Return code that makes trials wait, a count of the trials that have arrived, and their release."""
    folder = tmp_path / "gate"
    folder.mkdir()
    code = f"""
import os, pathlib, time

def wait_at_gate():
    pathlib.Path({str(folder)!r}, str(os.getpid())).touch()
    while not pathlib.Path({str(folder)!r}, "open").exists():
        time.sleep(0.1)
"""
    return SimpleNamespace(
        code=code, waiting=lambda: len(list(folder.iterdir())), open=(folder / "open").touch
    )
