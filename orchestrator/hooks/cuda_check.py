"""Fails a trial whose torch cannot use the GPU that it was given, since most code would go on without it."""

import os
import subprocess
import sys
import zlib
from pathlib import Path
from types import ModuleType

from wrapt import register_post_import_hook

from schuss.orchestrator.hooks.client import Client
from schuss.orchestrator.model.protocol import SOCKET_VARIABLE, Finished

_DEVICES = Path("/dev")
# With one of these a trial may use its GPU, and torch only to load data.
_OTHER_GPU_LIBRARIES = frozenset(
    ["catboost", "cudf", "cuml", "cupy", "jax", "lightgbm", "numba", "onnxruntime", "tensorflow", "xgboost"]
)
# It runs a kernel, since a build may see a GPU for which it has no code.
_PROBE = """
import sys, torch
try:
    torch.ones(1, device="cuda").add(1).item()
except Exception as error:
    print(str(error).strip().partition("\\n")[0])
    sys.exit(1)
"""


def devices_to_check(gpus: float, imports: frozenset[str]) -> int:
    """Return how many NVIDIA devices this machine has, or 0 if such a trial's torch need not use one."""
    return len(list(_DEVICES.glob("nvidia[0-9]*"))) if gpus and not imports & _OTHER_GPU_LIBRARIES else 0


def install(trial: Client) -> None:
    """Check torch as soon as this process has imported it."""
    if trial.info.nvidia_devices:
        register_post_import_hook(lambda torch: _check(trial, torch), "torch")


def _check(trial: Client, torch: ModuleType) -> None:
    given = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
    is_logical = given.isdecimal() and int(given) >= trial.info.nvidia_devices
    passed = Path(trial.address).with_name(f"cuda-{zlib.crc32(os.fsencode(torch.__file__ or ''))}")
    if given in ("", "-1") or is_logical or torch.cuda.is_initialized() or passed.exists():
        return
    # In a process of its own, since one that has touched CUDA can neither fork nor choose its device.
    environment = {name: value for name, value in os.environ.items() if name != SOCKET_VARIABLE}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    probe = subprocess.run([sys.executable, "-c", _PROBE], env=environment, capture_output=True, text=True)
    if not probe.returncode:
        passed.touch()
        return
    cause = probe.stdout.strip() or f"its test ended with status {probe.returncode}"
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    error = f"torch {torch.__version__} ({build}) cannot use GPU {given}: {cause}"
    trial.ask(Finished(error=error, is_gpu_error=True))
    os._exit(1)
