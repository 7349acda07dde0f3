"""The state of a function's process: its use of the GPU, and its reset under `reuse_process`."""

import gc
import os
import sys
import threading
from contextlib import suppress
from types import ModuleType
from typing import Any

import psutil
from wrapt import register_post_import_hook

from schuss.orchestrator.worker import process_tree

_GPU_LEAK_BYTES = 64 * 2**20


class Baseline:
    """The state of the process just after the user's code was loaded."""

    def __init__(self) -> None:
        process_tree.adopt_orphans()
        self._environment = dict(os.environ)
        self._streams = sys.stdout, sys.stderr
        self._threads = set(threading.enumerate())
        self._children = _children()
        self._torch_settings: tuple[Any, ...] | None = None
        self._gpu_bytes = 0
        self._most_gpu_bytes: int | None = None
        register_post_import_hook(self._note_torch, "torch")

    def _note_torch(self, torch: ModuleType) -> None:
        self._torch_settings = _settings_of(torch)

    def restore(self) -> bool:
        """Undo what can be undone, and return whether the process is fit for another trial."""
        if os.environ != self._environment:
            os.environ.clear()
            os.environ.update(self._environment)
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
    """Return the child processes, but for the helper that `multiprocessing` keeps for good."""
    found = set()
    for child in psutil.Process().children() if process_tree.has_children() else ():
        with suppress(psutil.Error):
            if "multiprocessing.resource_tracker" not in " ".join(child.cmdline()):
                found.add(child.pid)
    return found


def _torch_on_gpu() -> ModuleType | None:
    """Return the torch module if this process has initialised CUDA."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def wait_for_gpu() -> None:
    """Wait for the GPU. A kernel's fault is raised only at a wait, and must fail its own trial."""
    if torch := _torch_on_gpu():
        torch.cuda.synchronize()


def take_gpu_usage() -> dict[str, float]:
    """Return the peak of GPU memory since the last call."""
    if not (torch := _torch_on_gpu()):
        return {}
    devices = range(torch.cuda.device_count())
    peak = sum(map(torch.cuda.max_memory_allocated, devices))
    for device in devices:
        torch.cuda.reset_peak_memory_stats(device)
    return {"peak_gpu_memory_mb": round(peak / 1e6)}
