"""Where a Ray token is sent. The servers here only note the requests that they get."""

import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from schuss.orchestrator.launching.location import ClusterLocation

COMMANDS = ["best", "trials", "status", "logs", "stop", "submit"]


class Dashboard(BaseHTTPRequestHandler):
    """Answers like a cluster that has no jobs, and that takes no uploads."""

    def do_GET(self):
        self.server.seen.append(token := self.headers.get("Authorization", "").removeprefix("Bearer "))
        self.send_response(200 if token == self.server.token else 403 if token else 401)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"ray_version": "2.61.0"} if "version" in self.path else []).encode())

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_error(400)

    def log_message(self, *_):
        pass


@pytest.fixture
def clusters(laptop):
    """Return the clusters A and B. The laptop's study was last sent to A, with A's token."""
    with ExitStack() as stack:
        servers = [stack.enter_context(HTTPServer(("127.0.0.1", 0), Dashboard)) for _ in "AB"]
        for server, token in zip(servers, "AB", strict=True):
            server.address, server.token, server.seen = f"http://127.0.0.1:{server.server_port}", token, []
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
        laptop.setenv(RAY_AUTH_TOKEN="A")
        laptop.schuss("status", "--address", servers[0].address, status=2)
        ClusterLocation(servers[0].address, has_credentials=True).save(laptop.study)
        servers[0].seen.clear()
        yield servers


@pytest.mark.parametrize("command", COMMANDS)
def test_the_variable_wins_over_the_remembered_address(laptop, clusters, command):
    laptop.setenv(RAY_API_SERVER_ADDRESS=clusters[1].address, RAY_AUTH_TOKEN="B")
    laptop.schuss(command, status=2)
    assert [set(each.seen) for each in clusters] == [set(), {"B"}]


@pytest.mark.parametrize("command", COMMANDS)
def test_the_remembered_address_gets_only_the_token_that_was_given_for_it(laptop, clusters, command):
    laptop.schuss(command, status=2)
    assert set(clusters[0].seen) == {"A"}
    laptop.setenv(RAY_AUTH_TOKEN="B")
    assert f"--address {clusters[0].address}" in laptop.schuss(command, status=2).stderr
    assert "B" not in clusters[0].seen


@pytest.mark.parametrize("command", COMMANDS)
def test_a_copied_folder_sends_nothing_of_its_new_owner(laptop, clusters, tmp_path, command):
    laptop.setenv(HOME=tmp_path / "new-owner", RAY_AUTH_TOKEN="mine")
    assert f"--address {clusters[0].address}" in laptop.schuss(command, status=2).stderr
    assert set(clusters[0].seen) <= (set() if command == "submit" else {""})
    assert not ClusterLocation.of(laptop.study).has_credentials


def test_the_variable_may_name_the_remembered_address(laptop, clusters, tmp_path):
    laptop.setenv(
        HOME=tmp_path / "new", RAY_API_SERVER_ADDRESS=clusters[0].address.removeprefix("http://") + "/"
    )
    assert ClusterLocation.of(laptop.study).since
    laptop.schuss("status", status=2)
    assert set(clusters[0].seen) == {"A"}
