"""Counts how many trials the cluster can run at a time, as its nodes come and go."""

import math
import time
from collections.abc import Iterable, Mapping

import ray

from schuss.orchestrator.controller.budget import most_parallel
from schuss.orchestrator.errors import InputError
from schuss.orchestrator.execution.tune_internals import autoscaler_node_types
from schuss.orchestrator.model.settings import Resources, Settings

_REFRESH_SECONDS = 2.0


def bundle_of(resources: Resources) -> dict[str, float]:
    """Return one worker's resources under Ray's names."""
    bundle = {"CPU": resources.cpus, "GPU": resources.gpus, "memory": int(resources.memory or 0)}
    if resources.accelerator:
        bundle[f"accelerator_type:{resources.accelerator}"] = 0.001
    return {name: amount for name, amount in bundle.items() if amount}


def workers_that_fit(bundle: Mapping[str, float], node: Mapping[str, float]) -> int:
    """Return how many workers with these resources fit on a node."""

    def count(name: str, amount: float) -> int:
        if name == "GPU" and amount < 1:  # a share cannot span two GPUs
            return int(node.get(name, 0)) * math.floor(1 / amount + 1e-9)
        return math.floor(node.get(name, 0) / amount + 1e-9)

    return min(count(name, amount) for name, amount in bundle.items())


class Capacity:
    """Tracks how many of a study's trials fit on the connected cluster, now and once it has scaled up."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._bundle = settings, bundle_of(settings.resources)
        self._refresh()

    def check(self) -> None:
        """Raise if no node can fit a trial, since Tune would wait for one forever."""
        if self.slots or self._scaled_slots:
            return
        nodes = [*self._nodes, *(node for node, _ in autoscaler_node_types())]
        largest = {name: max(node.get(name, 0) for node in nodes) for name in self._bundle}
        workers = self._settings.resources.workers
        fit = sum(workers_that_fit(self._bundle, node) for node in self._nodes)
        if fit:
            problem = f"only {fit} such workers fit"
        elif any(largest[name] < amount for name, amount in self._bundle.items()):
            problem = f"the most that a node has is {_describe_bundle(largest)}"
        else:
            problem = "no one node has all of that"
        each = f"{workers} workers, each with " if workers > 1 else ""
        raise InputError(f"resources: a trial needs {each}{_describe_bundle(self._bundle)}, but {problem}")

    def describe(self) -> str:
        """Return, in words, how many trials run at a time."""
        wanted = self._settings.parallel or 0
        count = f"{self.limit} trial{'s' * (self.limit > 1)} at a time"
        return (
            f"{count}, since the {wanted} of `parallel` do not fit"
            if wanted > max(self.slots, self._scaled_slots)
            else count
        )

    @property
    def limit(self) -> int:
        """The number of trials to keep active. Those that do not fit wait, so an autoscaler adds nodes."""
        if time.monotonic() > self._next_refresh:
            self._refresh()
        wanted = self._settings.parallel or 2 * self.slots + 1
        return int(
            max(1, min(most_parallel(self._settings), max(self.slots, min(wanted, self._scaled_slots))))
        )

    def _refresh(self) -> None:
        self._nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.slots = int(self._trials_that_fit((node, 1) for node in self._nodes))
        self._scaled_slots = self._trials_that_fit(autoscaler_node_types())
        self._next_refresh = time.monotonic() + _REFRESH_SECONDS

    def _trials_that_fit(self, nodes: Iterable[tuple[Mapping[str, float], float]]) -> float:
        fits = [(workers_that_fit(self._bundle, node), count) for node, count in nodes]
        workers = sum(fit * count for fit, count in fits if fit)
        return workers if workers == math.inf else workers // self._settings.resources.workers


def _describe_bundle(bundle: Mapping[str, float]) -> str:
    def words(name: str, amount: float) -> str:
        if name.startswith("accelerator_type:"):
            return f"{'an' if amount else 'no'} accelerator of type {name.partition(':')[2]}"
        return f"{amount / 1e9:.3g} GB of memory" if name == "memory" else f"{amount:g} {name}"

    return ", ".join(words(name, amount) for name, amount in bundle.items())
