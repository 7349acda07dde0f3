"""Keeps one trial from spoiling the next in the same process."""

import ctypes
import gc
import multiprocessing.resource_tracker
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_GPU_LEAK_BYTES = 64 * 2**20

# How to seed each library, as soon as the trial has imported it.
SEEDERS: dict[str, Callable[[Any, int], Any]] = {
    "random": lambda module, seed: module.seed(seed),
    "numpy.random": lambda module, seed: module.seed(seed),
    "torch": lambda module, seed: module.manual_seed(seed),
}


def adopt_orphans() -> None:
    """A process that a trial left in the background then still counts as our child."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


class Baseline:
    """The process as it was once the user's code had loaded."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._folder = Path.cwd()
        self._streams = sys.stdout, sys.stderr
        self._threads = set(threading.enumerate())
        self._children = _children()
        self._torch_settings: tuple[Any, ...] | None = None
        self._gpu_bytes = 0
        self._most_gpu_bytes: int | None = None

    def note_torch(self, torch: ModuleType) -> None:
        self._torch_settings = self._torch_settings or _settings_of(torch)

    def restore(self) -> bool:
        """Undoes what can be undone, and returns whether nothing else is left."""
        if os.environ != self._environment:
            os.environ.clear()
            os.environ.update(self._environment)
        os.chdir(self._folder)
        sys.stdout, sys.stderr = self._streams
        threads = [thread for thread in threading.enumerate() if thread not in self._threads]
        # tqdm keeps one idle thread for good, and a dummy stands for a thread of a C library.
        threads = [thread for thread in threads if type(thread).__name__ not in ("TMonitor", "_DummyThread")]
        return not threads and _children() <= self._children and self._torch_is_as_it_was()

    def _torch_is_as_it_was(self) -> bool:
        torch = sys.modules.get("torch")
        if torch is None:
            return True
        if torch.cuda.is_initialized() and self._leaks_gpu_memory(torch):
            return False
        if self._torch_settings:
            threads, dtype, has_gradients, precision, is_deterministic = self._torch_settings
            if _settings_of(torch) != self._torch_settings:
                torch.set_num_threads(threads)
                torch.set_default_dtype(dtype)
                torch.set_grad_enabled(has_gradients)
                torch.set_float32_matmul_precision(precision)
                torch.use_deterministic_algorithms(is_deterministic)
        return True

    def _leaks_gpu_memory(self, torch: ModuleType) -> bool:
        # A collection takes longer than a small trial, so it runs only if there may be something to find.
        if _gpu_bytes_held(torch) > self._gpu_bytes:
            gc.collect()
        torch.cuda.empty_cache()
        self._gpu_bytes = _gpu_bytes_held(torch)
        # What the first trial leaves is taken for cached data. Only growth is a leak.
        self._most_gpu_bytes = self._most_gpu_bytes or self._gpu_bytes + _GPU_LEAK_BYTES
        return self._gpu_bytes > self._most_gpu_bytes


def _gpu_bytes_held(torch: ModuleType) -> int:
    return sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))


def _settings_of(torch: ModuleType) -> tuple[Any, ...]:
    return (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(),
    )


def _children() -> set[int]:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:  # the usual case, and far cheaper than a look at every process
        return set()
    tracker = getattr(multiprocessing.resource_tracker._resource_tracker, "_pid", None)
    return {child.pid for child in psutil.Process().children()} - {tracker}


def _torch_on_gpu() -> ModuleType | None:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def wait_for_gpu() -> None:
    """A kernel's fault is raised only at the next wait, which must not be the next trial's."""
    if torch := _torch_on_gpu():
        torch.cuda.synchronize()


def take_gpu_usage() -> dict[str, float]:
    if not (torch := _torch_on_gpu()):
        return {}
    devices = range(torch.cuda.device_count())
    peak = sum(map(torch.cuda.max_memory_allocated, devices))
    for device in devices:
        torch.cuda.reset_peak_memory_stats(device)
    return {"peak_gpu_memory_mb": round(peak / 1e6)}
