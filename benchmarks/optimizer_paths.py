"""Draw the paths of the four forms down a narrow valley, with a rate that drops on the way.

python benchmarks/optimizer_paths.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

from schuss.trainables import NAG, Momentum
from schuss.trainables.optimizers import Form

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "optimizer-paths.png"
CURVATURES = torch.tensor([1.0, 12.0])
RATE, MOMENTUM, DROP_STEP, DROP, STEPS = 0.04, 0.85, 5, 0.1, 80


def path(kind: type[Momentum | NAG], form: Form) -> np.ndarray:
    """Return the points at which an optimizer takes its gradients."""
    point = nn.Parameter(torch.tensor([-4.0, 1.0]))
    optimizer = kind([point], RATE, MOMENTUM, form=form)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [DROP_STEP], DROP)
    points = []
    for _ in range(STEPS + 1):
        points.append(point.tolist())
        optimizer.zero_grad()
        (CURVATURES @ point**2 / 2).backward()
        optimizer.step()
        scheduler.step()
    return np.array(points)


def main() -> None:
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.6), sharey=True, layout="constrained")
    grid = np.meshgrid(np.linspace(-4.4, 1.6, 200), np.linspace(-1.5, 1.5, 200))
    heights = np.sqrt(np.tensordot(CURVATURES.numpy(), np.square(grid), 1))
    for panel, kind in zip(panels, (Momentum, NAG), strict=True):
        panel.contour(*grid, heights, 12, colors="0.88", linewidths=0.8)
        classical, pytorch = path(kind, "classical"), path(kind, "pytorch")
        panel.plot(*classical.T, ".-", color="#0072B2", markersize=4, label="classical")
        panel.plot(*pytorch[DROP_STEP:].T, ".-", color="#D55E00", markersize=4, label="PyTorch")
        panel.plot(*pytorch[: DROP_STEP + 1].T, ".-", color="0.2", label="both, at a fixed rate")
        panel.plot(*pytorch[DROP_STEP], "o", color="0.2", markerfacecolor="white", label="the rate drops 10x")
        panel.plot(0, 0, "k+", markersize=10, label="minimum")
        panel.set(title=kind.__name__, xticks=[], yticks=[])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
