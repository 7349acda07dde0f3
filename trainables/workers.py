"""The group of processes that train one model together through `torch.distributed`."""

from dataclasses import dataclass
from typing import Self, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


@dataclass(frozen=True)
class WorkerGroup:
    """Holds this process's rank and the number of processes. With one process, nothing is sent."""

    rank: int
    world_size: int

    @classmethod
    def current(cls) -> Self:
        """Return the default process group, or a single process if there is none."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls(0, 1)

    @property
    def is_rank_zero(self) -> bool:
        """Return whether this is the process that reads and writes files."""
        return self.rank == 0

    def wrap_ddp(self, network: nn.Module) -> nn.Module:
        """Wrap the network so that its gradients are averaged over the workers."""
        return DistributedDataParallel(network) if self.world_size > 1 else network

    def broadcast_buffers(self, network: nn.Module) -> None:
        """Give all workers the batch statistics of rank 0, so that they score the model that is saved."""
        if self.world_size > 1:
            for buffer in network.buffers():
                dist.broadcast(buffer, 0)

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum a tensor over all workers, in place, and return it."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def broadcast(self, value: T) -> T:
        """Return the value that rank 0 passed."""
        holder = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(holder, 0)
        return holder[0]


SINGLE_PROCESS = WorkerGroup(0, 1)
