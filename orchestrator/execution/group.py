"""A trial of several workers, as Tune sees it: a Ray Train run whose first worker sends the news."""

import asyncio
import tempfile
import threading
import uuid
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from schuss.orchestrator.execution.host import Plan
from schuss.orchestrator.execution.member import GroupConfig, serve_as_member
from schuss.orchestrator.model.messages import Assignment, Batch, Outcome

_WATCH_SECONDS = 0.5
_PROBE_SECONDS = 120.0
# Ray Train needs these before it starts the process group. The rest of `env` may hold secrets.
_EARLY_VARIABLES = ("NCCL_", "GLOO_", "TORCH_")


class _Mailbox:
    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[Any]] = {name: asyncio.Queue() for name in ("news", "replies")}
        self._notes: dict[str, Any] = {}

    async def put(self, queue: str, message: Any) -> None:
        self._queues[queue].put_nowait(message)

    async def get(self, queue: str) -> Any:
        return await self._queues[queue].get()

    async def note(self, name: str, value: Any) -> None:
        self._notes.setdefault(name, value)

    async def notes(self) -> dict[str, Any]:
        return self._notes


class Group:
    """Has a supervisor's methods. Ray Train places all of its workers or none, so trials cannot deadlock."""

    def __init__(self, plan: Plan, assignment: Assignment) -> None:
        self._plan = plan
        mailbox: Any = ray.remote(_Mailbox).options(num_cpus=0, scheduling_strategy=_here()).remote()
        self._mailbox = mailbox
        self._news = self._mailbox.get.remote("news")
        self._owes_reply = False
        self._failure = "its workers ended without a word"
        config = GroupConfig(plan, assignment, self._mailbox, uuid.uuid4().hex[:12])
        self._training = threading.Thread(target=self._train, args=[config], daemon=True)
        self._training.start()

    def answer(self, value: Any) -> None:
        self._mailbox.put.remote("replies", value)

    def collect(self) -> Batch:
        if self._owes_reply:
            self.answer(None)
        batch = self._next_batch()
        self._owes_reply = batch.question is None
        if batch.outcome:
            self._training.join()  # until then its workers hold their GPUs
            if batch.outcome.state == "failed":
                self._find_cause(batch.outcome)
            ray.kill(self._mailbox)
        return batch

    def _next_batch(self) -> Batch:
        while True:
            is_over = not self._training.is_alive()
            with suppress(GetTimeoutError):
                batch = ray.get(self._news, timeout=_WATCH_SECONDS)
                self._news = self._mailbox.get.remote("news")
                return batch
            if is_over:
                return Batch(outcome=Outcome("failed", error=self._failure))

    def _find_cause(self, outcome: Outcome) -> None:
        """The first worker's own error is often only that another has gone."""
        notes = ray.get(self._mailbox.notes.remote())
        if "nodes" not in notes:
            outcome.cause = "lost"
        elif not all(map(_is_alive, set(notes["nodes"]))):
            outcome.cause, outcome.error = "lost", "the node of one of its workers died"
        elif "error" in notes:
            outcome.error = notes["error"]

    def _train(self, config: GroupConfig) -> None:
        from ray.train.torch import TorchConfig
        from ray.train.v2.api.config import RunConfig, ScalingConfig
        from ray.train.v2.torch.torch_trainer import TorchTrainer

        plan = self._plan
        early = {name: value for name, value in plan.environment.items() if name.startswith(_EARLY_VARIABLES)}
        with tempfile.TemporaryDirectory(prefix="schuss-") as scratch:
            try:
                TorchTrainer(
                    serve_as_member,
                    train_loop_config={"config": config},
                    # NCCL refuses two workers on one GPU.
                    torch_config=TorchConfig(backend="nccl" if plan.gpus >= 1 else "gloo"),
                    scaling_config=ScalingConfig(
                        num_workers=plan.workers,
                        use_gpu=plan.gpus > 0,
                        resources_per_worker=dict(plan.bundle),
                    ),
                    run_config=RunConfig(uuid.uuid4().hex, scratch, worker_runtime_env={"env_vars": early}),
                ).fit()
            except Exception as error:
                is_memory = "OutOfMemory" in str(error) or "OOM" in str(error)
                self._failure = "a worker's process crashed" + ", perhaps out of memory" * is_memory
                if not ray.get(self._mailbox.notes.remote()):
                    self._failure = f"its workers did not start: {str(error).strip().splitlines()[-1][:500]}"


def _here() -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


def _is_alive(node: str) -> bool:
    """Ray lists a dead node as alive for many seconds, but a task that is sent there tells."""
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    probe = ray.remote(lambda: True).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
    try:
        return ray.get(probe.remote(), timeout=_PROBE_SECONDS)
    except RayError:
        return False
