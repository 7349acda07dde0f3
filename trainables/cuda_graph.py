"""Replaying the forward and backward pass as one CUDA graph, which spares launching each kernel."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

Backpropagation = Callable[[Tensor, Tensor], Tensor]


@cache
def _side_stream() -> torch.cuda.Stream:
    """One for all trials, since cuBLAS keeps a workspace of tens of megabytes for each stream it has met."""
    return torch.cuda.Stream()


def capture(
    backpropagate: Backpropagation, network: nn.Module, inputs: Tensor, targets: Tensor
) -> Backpropagation:
    """Record `backpropagate` for batches of this shape. The optimizer stays outside, as its rate changes."""
    inputs, targets, stream = inputs.clone(), targets.clone(), _side_stream()
    buffers = [buffer.clone() for buffer in network.buffers()]
    random_state = torch.cuda.get_rng_state()
    # Libraries choose their algorithms and allocate in the first call, which a graph cannot record.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        backpropagate(inputs, targets)
    torch.cuda.current_stream().wait_stream(stream)
    for buffer, before in zip(network.buffers(), buffers, strict=True):
        buffer.copy_(before)
    torch.cuda.set_rng_state(random_state)
    graph = torch.cuda.CUDAGraph()
    try:
        # A DataLoader's thread may be pinning memory meanwhile, which the default mode takes for an error.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            loss = backpropagate(inputs, targets)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ValueError(
            "A CUDA graph cannot record this model, most likely since it reads a value from the GPU, as "
            "`.item()` and `if tensor:` do. Set `cuda_graph: false`."
        ) from error

    def replay(new_inputs: Tensor, new_targets: Tensor) -> Tensor:
        if new_inputs.shape != inputs.shape:  # or `copy_` might broadcast it
            raise ValueError(
                f"cuda_graph needs batches of one shape, not {(*inputs.shape,)} and {(*new_inputs.shape,)}."
            )
        inputs.copy_(new_inputs)
        targets.copy_(new_targets)
        graph.replay()
        return loss

    return replay
