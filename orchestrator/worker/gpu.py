"""What a runner asks of the GPU, if the trial has used one through torch."""

import sys
from types import ModuleType


def torch_on_gpu() -> ModuleType | None:
    """Return the torch module if this process has initialised CUDA."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def synchronize() -> None:
    """Wait for the GPU. A kernel's fault is raised only at a wait, and must fail its own trial."""
    if torch := torch_on_gpu():
        torch.cuda.synchronize()


def take_usage() -> dict[str, float]:
    """Return the peak of GPU memory since the last call."""
    if not (torch := torch_on_gpu()):
        return {}
    devices = range(torch.cuda.device_count())
    peak = sum(map(torch.cuda.max_memory_allocated, devices))
    for device in devices:
        torch.cuda.reset_peak_memory_stats(device)
    return {"peak_gpu_memory_mb": round(peak / 1e6)}
