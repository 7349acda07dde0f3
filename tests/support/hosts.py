"""A Ray cluster of several hosts, each a network namespace with no route beyond the cluster.

    with ray_hosts(workers=2, hidden=[folder]) as hosts:
        Workspace(folder, hosts.client_env).schuss("submit")       # as from a laptop
        with hosts.head.entered():
            Workspace(folder, hosts.driver_env).schuss("run")      # as from a shell on the head
        hosts.workers[0].kill()
        hosts.add_worker(gpus=0)

The test reaches every host by its `ip`, and they reach the test at `hosts.laptop_ip`.
"""

import ctypes
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from workspace import wait_for

from schuss.orchestrator.environment import QUIET_MLFLOW, private_ray_variables, ray_home

_INTERFACE = "lan"


@contextmanager
def ray_hosts(workers=2, cpus=2, gpus=2, hidden=(), env=None, python=sys.executable, head_options=()):
    """Workers see an empty folder of their own in place of each of `hidden`. Every host gets `env`."""
    if missing := [name for name in ("ip", "unshare", "nsenter") if not shutil.which(name)]:
        pytest.skip(f"several hosts need {', '.join(missing)}")
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("several hosts need root, with the right to make namespaces")
    with ExitStack() as stack:
        hosts = Hosts(stack, hidden, env or {}, Path(python), head_options)
        for _ in range(workers):
            hosts.add_worker(cpus, gpus, wait=False)
        for worker in hosts.workers:
            worker.wait_until_up()
        yield hosts


class Hosts:
    def __init__(self, stack, hidden, env, python, head_options):
        self._stack, self._hidden = stack, hidden
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="h")))  # sockets: short
        # From the range that is set aside for tests, and random so that two clusters can coexist.
        self._net = f"198.{18 + secrets.randbelow(2)}.{secrets.randbelow(256)}"
        self._count = 1
        self.token = secrets.token_hex(32)
        self.laptop_ip = f"{self._net}.1"
        self._env = {
            **private_ray_variables(),
            **QUIET_MLFLOW,
            "RAY_AUTH_TOKEN": self.token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "GLOO_SOCKET_IFNAME": _INTERFACE,
            "PATH": f"{python.parent}:{os.environ['PATH']}",
            "no_proxy": "*",
            **env,
        }
        self.workers = []
        self.head = self._new_host(hidden=())
        self.address = f"http://{self.head.ip}:8265"
        self.client_env = {
            "RAY_API_SERVER_ADDRESS": self.address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "no_proxy": "*",
        }
        self.driver_env = self.head.env | {"RAY_ADDRESS": f"{self.head.ip}:6379"}
        with self.head.entered():
            _ip(f"link add {_INTERFACE} address 02:00:00:00:00:01 type bridge")
            _bring_up(_INTERFACE, self.head.ip)
        self._plug_in(f"ray{self.head.pid}", self.laptop_ip)
        self.head.start_ray(
            "--head", "--num-cpus=0", "--num-gpus=0", f"--dashboard-host={self.head.ip}", *head_options
        )
        self.head.wait_until_up()

    def add_worker(self, cpus=2, gpus=2, options=(), wait=True):
        """`options` go to `ray start`, such as --resources. Its CPUs and GPUs are logical."""
        worker = self._new_host([*self._hidden, self.head.home])
        self.workers.append(worker)
        with worker.entered():
            self._plug_in(_INTERFACE, worker.ip)
        worker.start_ray(
            f"--address={self.head.ip}:6379", f"--num-cpus={cpus}", f"--num-gpus={gpus}", *options
        )
        if wait:
            worker.wait_until_up()
        return worker

    def _new_host(self, hidden):
        self._count += 1
        env = self._env | self._stack.enter_context(ray_home())
        host = Host(f"{self._net}.{self._count}", self._folder / str(self._count), env, hidden)
        self._stack.callback(host.kill)
        return host

    def _plug_in(self, interface, ip):
        """A cable from the present namespace to the bridge on the head, which ends with the head."""
        port = f"port{ip.rpartition('.')[2]}"
        _ip(f"link add {interface} type veth peer name {port} netns {self.head.pid}")
        _bring_up(interface, ip)
        with self.head.entered():
            _ip(f"link set {port} master {_INTERFACE} up")


class Host:
    def __init__(self, ip, folder, env, hidden):
        self.ip, self.folder, self.env, self.home = ip, folder, env, Path(env["HOME"])
        folder.mkdir()
        script = 'for folder; do mount -t tmpfs none "$folder"; done; ip link set lo up; echo; exec cat'
        self._anchor = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-ec", script, "sh", *hidden],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
        )
        assert self._anchor.stdout.readline(), "the host's namespaces could not be set up"
        self.pid = self._anchor.pid
        self._network = Path(f"/proc/{self.pid}/ns/net").open()  # noqa: SIM115 (closed by `kill`)
        self._log, self._ray = folder / "start.log", None

    def command(self, *words):
        """A command line that runs with this host's network and its view of the files."""
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", *map(str, words)]

    @contextmanager
    def entered(self):
        """Gives this host's network to the calling thread, and so to the processes that it starts."""
        with Path("/proc/thread-self/ns/net").open() as before:
            _set_network(self._network)
            try:
                yield
            finally:
                _set_network(before)

    def start_ray(self, *options):
        own = [f"--node-ip-address={self.ip}", f"--temp-dir={self.folder}", "--object-store-memory=100000000"]
        with self._log.open("w") as log:
            self._ray = subprocess.Popen(
                self.command("python", "-m", "ray.scripts.scripts", "start", "--block", *own, *options),
                env=os.environ | self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_up(self):
        wait_for(lambda: "Ray runtime started" in self._log.read_text() or self._ray.poll() is not None)
        assert self._ray.poll() is None, self._log.read_text()

    def processes(self):
        """All that run on this host, also those that left its process group."""
        found, network = [], os.fstat(self._network.fileno())
        for process in psutil.process_iter():
            with suppress(OSError):
                if os.path.samestat(Path(f"/proc/{process.pid}/ns/net").stat(), network):
                    found.append(process)
        return [process for process in found if process.pid != os.getpid()]

    def preempt(self):
        """As a kubelet does: SIGTERM to its first process, which makes Ray drain the node. `kill` follows."""
        self._ray.terminate()

    def kill(self):
        """As in a power cut: nothing on it gets to say goodbye."""
        if self._network.closed:
            return
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._network.close()
        self._anchor.communicate()
        if self._ray:
            self._ray.wait()


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def _bring_up(interface, ip):
    _ip(f"address add {ip}/24 dev {interface}")
    _ip(f"link set {interface} up")


def _set_network(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):  # os.setns needs Python 3.12
        raise OSError(ctypes.get_errno(), "setns failed")
