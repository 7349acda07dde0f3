"""One network with its optimizer and data, trained and validated an epoch at a time."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .catalogue import build_optimizer
from .cuda_graph import Backpropagation, capture
from .data import load_data
from .factories import is_function_name
from .models import build_network
from .optimizers import NAG, Momentum
from .parts import LoaderPart, TensorPart
from .schedules import rate_factor
from .seeding import derive_seed, seed_everything
from .settings import Settings
from .tasks import check_outputs, measure
from .workers import Workers

# Validation keeps no activations, so batches of this many numbers fit where training does.
_VALIDATION_BATCH_NUMBERS = 2**18


class Trainer:
    def __init__(self, settings: Settings, config: dict[str, Any], seed: int, workers: Workers) -> None:
        self.settings, self.seed, self.workers = settings, seed, workers
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.data = data = load_data(settings, config, Path.cwd(), self.device)
        self.batch_size = data.batch_size(settings.batch_size)

        seed_everything(derive_seed(seed))
        network = build_network(settings.model, config, Path.cwd(), data.example.shape[1:], data.task.outputs)
        self.network = network.to(self.device).eval()
        with torch.no_grad():  # This also gives lazy layers their shapes.
            check_outputs(data.task, network(data.example.to(self.device)), len(data.example))
        self.optimizer = build_optimizer(settings, network)
        self._rate = self.optimizer.defaults["lr"]
        self._parameters = self.optimizer.param_groups[0]["params"]

        self._forward: Any = workers.synchronized(network)
        if settings.compile:
            # Or the code for earlier trials' networks would fill the compiler's cache and turn it off.
            torch.compiler.reset()
            self._forward = torch.compile(self._forward)
        native_bf16 = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self._precision: AbstractContextManager[Any] = nullcontext()
        if settings.precision == "bf16" or (settings.precision == "auto" and native_bf16):
            self._precision = torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)
        self._loss = partial(data.task.loss, label_smoothing=settings.label_smoothing)
        self._graph: Backpropagation | None = None
        self._uses_graph = self._chooses_graph()

    def _chooses_graph(self) -> bool:
        part, wanted = self.data.parts["train"], self.settings.cuda_graph
        is_possible = (
            self.device.type == "cuda" and self.workers.count == 1 and not isinstance(part, LoaderPart)
        )
        if wanted and not is_possible:
            raise ValueError("cuda_graph needs a GPU, one worker, and arrays or a Dataset as its data.")
        # A graph repeats what the first batch did, so the Python in a user's model would stop running.
        is_safe = not is_function_name(self.settings.model.name) and isinstance(part, TensorPart)
        return is_possible and is_safe and not self.settings.compile if wanted is None else wanted

    def train_epoch(self, epoch: int) -> float:
        """Train the epoch, counted from 0, and return its mean loss: the only wait for the device."""
        seed_everything(derive_seed(self.seed, epoch, self.workers.rank))
        part = self.data.parts["train"]
        steps = part.steps(self.batch_size, self.workers)
        batches = part.shuffled(self.batch_size, self.workers, derive_seed(self.seed, epoch))
        group = self.optimizer.param_groups[0]
        update = self.optimizer.update if isinstance(self.optimizer, Momentum | NAG) else self.optimizer.step
        total, samples = torch.zeros((), device=self.device), 0
        self.network.train()
        for step, (inputs, targets) in enumerate(batches, epoch * steps):
            if inputs.device.type != self.device.type:
                inputs, targets = (tensor.to(self.device, non_blocking=True) for tensor in (inputs, targets))
            if self._uses_graph and not self._graph:
                self._graph = capture(self._backpropagate, self.network, inputs, targets)
            total.add_((self._graph or self._backpropagate)(inputs, targets), alpha=inputs.shape[0])
            samples += inputs.shape[0]
            group["lr"] = self._rate * rate_factor(self.settings, step, steps)
            update()
        self.workers.share_buffers(self.network)
        return self.workers.total(total).item() / (samples * self.workers.count) * self.data.task.loss_unit

    def _backpropagate(self, inputs: Tensor, targets: Tensor) -> Tensor:
        for param in self._parameters:
            param.grad = None
        with self._precision:
            loss = self._loss(self._forward(inputs), targets)
        loss.backward()
        if self.settings.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters, self.settings.max_grad_norm)
        return loss.detach()

    def scored_weights(self) -> AbstractContextManager[None]:
        """Puts into the network the weights that are validated and saved."""
        if isinstance(self.optimizer, NAG) and self.settings.evaluate_at == "true_weights":
            return self.optimizer.true_weights()
        return nullcontext()

    def validate(self) -> dict[str, float]:
        part, size = self.data.parts["validation"], self.batch_size
        if isinstance(part, TensorPart) and part.inputs.is_floating_point():
            size = max(size, _VALIDATION_BATCH_NUMBERS // self.data.example[0].numel())
        metrics = measure(
            self.network, self.data.task, part.in_order(size, self.workers), self.device, self.workers
        )
        return {f"val_{name}": value for name, value in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])
