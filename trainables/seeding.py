"""Seeds that depend only on the trial's seed and on the position in the training.

Each epoch starts from its own seeds, so a checkpoint does not need to store any generator's state.
"""

import random

import numpy as np
import torch


def derive_seed(*path: int) -> int:
    """Return an independent seed for a sequence of numbers, such as (trial seed, epoch, rank)."""
    return int(np.random.SeedSequence([len(path), *path]).generate_state(1)[0])


def seed_everything(seed: int) -> None:
    """Seed the global generators that models and data sets draw from."""
    random.seed(seed)
    np.random.seed(seed)
    # Not torch.manual_seed, which for each absent kind of device queues a call with its whole traceback.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)
