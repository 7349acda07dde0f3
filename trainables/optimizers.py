"""Momentum and Nesterov's accelerated gradient (NAG), each in its classical and its PyTorch form.

With weights θ, velocity v, learning rate η, momentum γ and gradient g:

    classical momentum    v ← γv + η g(θ)         θ ← θ − v
    classical NAG         v ← γv + η g(θ − γv)    θ ← θ − v
    PyTorch momentum      v ← γv + g(θ)           θ ← θ − ηv
    PyTorch NAG           v ← γv + g(θ)           θ ← θ − η (g(θ) + γv)

All four are one call of torch's SGD kernel, which updates a parameter p and its buffer b:

    b ← mb + cg           p ← p − Lb,  or with `nesterov`  p ← p − L (g + mb)

Only the coefficients differ. Two numbers are kept beside each buffer: `scale`, with v = scale·b,
and `lead`, with true weights = p + lead·b, since under NAG p is the look-ahead point.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT
from torch.optim.sgd import sgd

Form = Literal["classical", "pytorch"]
_Members = tuple[list[Tensor], list[Tensor], list[dict[str, Any]]]


class _Coefficients(NamedTuple):
    """The kernel's L, m, 1 − c and `nesterov`, and the buffer's scale and lead after the step."""

    lr: float
    momentum: float
    dampening: float
    nesterov: bool
    scale: float
    lead: float


def _pytorch_step(lr: float, momentum: float, dampening: float, nesterov: bool) -> _Coefficients:
    return _Coefficients(lr, momentum, dampening, nesterov, 1.0, lr * momentum if nesterov else 0.0)


def _classical_step(rate: float, momentum: float, scale: float, nesterov: bool) -> _Coefficients:
    """The step v ← γv + rate·g for a velocity held as scale·b."""
    reach = momentum if nesterov else 0.0
    if rate == 0:
        # Coasting: the gradient gets no weight, and p moves by v (by γv, if it looks ahead).
        return _Coefficients((reach or 1.0) * scale, momentum, 1.0, False, scale, reach * scale)
    # The look-ahead point moves by rate·g + γv. The kernel uses one m for b and for p, and the only
    # new scale that suits both is the geometric mean, which spares a pass to rescale the buffer.
    new = math.sqrt(rate * scale)
    return _Coefficients(
        rate if nesterov else new, momentum * (scale / new), 1 - rate / new, nesterov, new, reach * new
    )


class _Kind(NamedTuple):
    """What parameters must have in common to share a call of the kernel."""

    scale: float | None  # differs once a parameter has sat out a step
    lead: float | None
    device: torch.device
    dtype: torch.dtype
    aligned: bool  # the gradient lies in memory exactly as the parameter does


def _sort_by_kind(
    params: list[Tensor], states: dict[Tensor, dict[str, Any]]
) -> dict[tuple[Any, ...], _Members]:
    """The parameters that have a gradient, with their gradients and states."""
    kinds: dict[tuple[Any, ...], _Members] = {}
    last = None
    for param in params:
        if (grad := param.grad) is None:
            continue
        state = states[param]
        aligned = (param.is_contiguous() and grad.is_contiguous()) or (
            param.is_contiguous(memory_format=torch.channels_last)
            and grad.is_contiguous(memory_format=torch.channels_last)
        )
        # A plain tuple, and no look-up while it repeats: this loop is most of a small network's step.
        kind = state.get("scale"), state.get("lead"), param.device, param.dtype, aligned
        if kind != last:
            last, members = kind, kinds.setdefault(kind, ([], [], []))
        members[0].append(param)
        members[1].append(grad)
        members[2].append(state)
    return kinds


def _run_kernel(
    kind: _Kind,
    params: list[Tensor],
    grads: list[Tensor],
    buffers: list[Any],
    step: _Coefficients,
    weight_decay: float,
) -> None:
    # The fused kernel walks raw memory, and on the CPU it miscalculates 16-bit floats. It checks neither.
    exact = kind.dtype in (torch.float32, torch.float64)
    supported = kind.dtype.is_floating_point and (params[0].is_cuda or (params[0].is_cpu and exact))
    fused = kind.aligned and supported
    sgd(
        params,
        grads,
        buffers or [None] * len(params),
        fused=fused or None,  # None lets torch choose between its other paths
        has_sparse_grad=not fused and any(grad.is_sparse for grad in grads),
        weight_decay=weight_decay,
        momentum=step.momentum,
        lr=step.lr,
        dampening=step.dampening,
        nesterov=step.nesterov,
        maximize=False,
    )


class _VelocityOptimizer(Optimizer):
    _nesterov: ClassVar[bool]

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.9,
        *,
        weight_decay: float = 0.0,
        dampening: float = 0.0,
        form: Form = "classical",
    ) -> None:
        options = {"momentum": momentum, "weight_decay": weight_decay, "dampening": dampening, "form": form}
        super().__init__(params, {"lr": lr, **options})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        options = self.defaults | param_group
        for name, limit in (("lr", math.inf), ("weight_decay", math.inf), ("momentum", 1), ("dampening", 1)):
            if not 0 <= options[name] < limit:
                raise ValueError(f"{name} must be at least 0 and below {limit}, not {options[name]}")
        if options["form"] not in ("classical", "pytorch"):
            raise ValueError(f"form must be 'classical' or 'pytorch', not {options['form']!r}")
        # Torch's wrapper only hides it from the compiler, which it takes seconds to import for that.
        inspect.unwrap(Optimizer.add_param_group)(self, param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step with the gradients at hand, or with those that `closure` computes."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.update()
        return loss

    def update(self) -> None:
        """A step without torch's hooks and profiler label, which cost a small network as much as the step."""
        with torch.no_grad():
            for group in self.param_groups:
                for kind, members in _sort_by_kind(group["params"], self.state).items():
                    self._advance(group, _Kind(*kind), *members)

    def _advance(
        self,
        group: dict[str, Any],
        kind: _Kind,
        params: list[Tensor],
        grads: list[Tensor],
        states: list[dict[str, Any]],
    ) -> None:
        lr, momentum, classical = float(group["lr"]), group["momentum"], group["form"] == "classical"
        is_first = kind.scale is None
        scale = kind.scale or lr or 1.0
        dampening = 0.0 if is_first or not momentum else group["dampening"]
        if is_first and momentum:
            for param, grad, state in zip(params, grads, states, strict=True):
                state["momentum_buffer"] = torch.zeros_like(grad if grad.is_sparse else param)
        if classical and self._nesterov and kind.lead and (shift := kind.lead - momentum * scale):
            # A scheduler has changed the momentum: the true weights stay, so the look-ahead point moves.
            for param, state in zip(params, states, strict=True):
                param.add_(state["momentum_buffer"], alpha=shift)

        if classical and momentum:
            step = _classical_step(lr * (1 - dampening), momentum, scale, self._nesterov)
        else:
            step = _pytorch_step(lr, momentum, dampening, self._nesterov and momentum > 0)
        buffers = [state["momentum_buffer"] for state in states] if momentum else []
        _run_kernel(kind, params, grads, buffers, step, group["weight_decay"])
        for state in states:
            if momentum:
                state["scale"], state["lead"] = step.scale, step.lead
            else:
                state.clear()

    def velocity(self, param: Tensor) -> Tensor:
        """The v of the equations for one parameter."""
        state = self.state.get(param)
        return state["scale"] * state["momentum_buffer"] if state else torch.zeros_like(param)


class Momentum(_VelocityOptimizer):
    """Gradient descent with momentum.

        form="classical" (Polyak)    v ← γv + η g(θ)    θ ← θ − v
        form="pytorch"               v ← γv + g(θ)      θ ← θ − ηv

    Weight decay adds λθ to g. Dampening d scales g by 1 − d in the velocity, from the second step on.
    """

    _nesterov = False


class NAG(_VelocityOptimizer):
    """Nesterov's accelerated gradient, with the options of `Momentum`.

        form="classical" (Sutskever)    v ← γv + η g(θ − γv)    θ ← θ − v
        form="pytorch"                  v ← γv + g(θ)           θ ← θ − η (g(θ) + γv)

    Between steps the parameters hold the look-ahead point, so an ordinary training loop takes the
    gradient in the right place. Evaluate or save under `true_weights()` to get the true weights.
    """

    _nesterov = True

    @contextmanager
    def true_weights(self) -> Iterator[None]:
        """Hold the true weights in the parameters, then put the look-ahead point back bit for bit."""
        # `.data` and not no_grad(), which would reach into the caller's block.
        moved = [(param.data, param.data.clone(), state) for param, state in self.state.items() if state]
        try:
            for param, _, state in moved:
                param.add_(state["momentum_buffer"], alpha=state["lead"])
            yield
        finally:
            for param, look_ahead, _ in moved:
                param.copy_(look_ahead)
