import os
import subprocess
import sys

WORKER = """
import sys
from schuss.orchestrator.worker.scratch import scratch_folder

(scratch_folder(sys.argv[1]) / "code").touch()
print(flush=True)
sys.stdin.read()
"""


def test_a_worker_removes_the_folders_of_dead_runs_alone(tmp_path):
    def start(token):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        worker = subprocess.Popen(
            [sys.executable, "-c", WORKER, token], env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes
        )
        assert worker.stdout.readline()
        return worker

    (tmp_path / "data").mkdir()
    (tmp_path / "data/code").touch()
    (tmp_path / "schuss-scratch-link").symlink_to("data")
    with start("living"), start("living") as second, start("dead") as dead:
        for worker in (second, dead):
            worker.kill()
            worker.wait()
        with start("new"):
            left = {file.parent.name.removeprefix("schuss-scratch-") for file in tmp_path.glob("*/code")}
    assert left == {"data", "link", "living", "new"}
