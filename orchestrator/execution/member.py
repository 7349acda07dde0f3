"""One worker of a trial that has several. It runs in a Ray Train worker, in the trial's process group.

Such a process serves one trial only, so the user's code runs right in it, where Ray Train's own
helpers work. The first worker has the supervisor, in a thread. What the others report is dropped.
"""

import faulthandler
import os
import shutil
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import ray

from schuss.orchestrator.execution.host import Host, Plan
from schuss.orchestrator.hooks.ray_tune import stand_in_for_train
from schuss.orchestrator.model.messages import Assignment, Call, Outcome, Question, Start, TimeLeft
from schuss.orchestrator.storage.files import CHECKPOINTS, trial_key
from schuss.orchestrator.worker.family import MARK, end_marked, memory_of
from schuss.orchestrator.worker.folder import TrialFolder
from schuss.orchestrator.worker.runner import Runner
from schuss.orchestrator.worker.supervisor import Supervisor

_LINGER_SECONDS = 10.0  # for the others to finish what follows their last report


@dataclass(frozen=True)
class Briefing:
    plan: Plan
    assignment: Assignment
    mailbox: Any

    def __repr__(self) -> str:  # Ray Train logs its config
        return f"trial {self.assignment.number}"


class _OwnProcess:
    """The supervisor's handle on a runner in its own process."""

    def __init__(self, channel: Connection) -> None:
        self.send = channel.send
        self._channel = channel

    def receive(self, timeout: float) -> Any:
        return self._channel.recv() if self._channel.poll(timeout) else None

    def memory(self, exact: bool = False) -> int:
        return memory_of(os.getpid(), exact)

    def log_stack(self) -> None:
        faulthandler.dump_traceback(2)

    def end(self) -> None:
        end_marked(os.environ[MARK])


def serve_as_member(config: dict[str, Briefing]) -> None:
    import torch
    import torch.distributed as dist
    from ray.train.torch import get_device

    plan, assignment, mailbox = vars(config["briefing"]).values()
    host, rank = Host(plan), dist.get_rank()
    os.environ.update(host.environment(), **{MARK: uuid.uuid4().hex})
    os.chdir(host.code_folder)
    if plan.gpus and torch.cuda.is_available():
        torch.cuda.set_device(get_device())
    folder, start = host.open(assignment) if rank == 0 else (None, host.place(epoch=0))
    places: list[Any] = [None] * plan.workers
    dist.all_gather_object(places, (start, ray.get_runtime_context().get_node_id()))
    start = replace(places[0][0], others=[(other.node, other.gpus) for other, _ in places[1:]])
    ray.get(mailbox.note.remote("nodes", [node for _, node in places]))

    ours, theirs = Pipe()
    ours.send(host.task)
    if folder:
        supervisor = Supervisor(host.task, plan.limits, assignment, folder, _OwnProcess(ours), start)
        threading.Thread(target=_lead, args=[supervisor, mailbox], daemon=True).start()
    else:
        threading.Thread(target=_follow, args=[config["briefing"], start, rank, ours], daemon=True).start()
    runner = Runner(theirs)
    stand_in_for_train(lambda: runner.reporter)
    runner.serve_one()
    threading.Event().wait()  # the other thread ends the process


def _lead(supervisor: Supervisor, mailbox: Any) -> None:
    try:
        while True:
            batch = supervisor.collect()
            ray.get(mailbox.put.remote("news", batch))
            if batch.outcome:
                break
            reply = ray.get(mailbox.get.remote("replies"))  # by then the batch is in the journal
            if batch.question:
                supervisor.answer(reply)
        deadline = time.monotonic() + _LINGER_SECONDS * (batch.outcome.state == "completed")
        while time.monotonic() < deadline and not _have_all_finished(batch.outcome, mailbox):
            time.sleep(0.1)
    except OSError as error:
        ray.get(mailbox.note.remote("error", f"its files cannot be kept: {error}"))
    finally:
        _leave()


def _have_all_finished(outcome: Outcome, mailbox: Any) -> bool:
    notes = ray.get(mailbox.notes.remote())
    return outcome.cause is not None or all(
        f"finished {rank}" in notes for rank in range(1, len(notes["nodes"]))
    )


def _follow(briefing: Briefing, start: Start, rank: int, runner: Connection) -> None:
    assignment, folder = briefing.assignment, TrialFolder(Path(tempfile.mkdtemp(prefix="schuss-")))
    try:
        folder.open(recorded_epochs=0, is_new=True)
        if start.epoch:
            checkpoint = f"{trial_key(assignment.number)}/{CHECKPOINTS}/{start.epoch}"
            briefing.plan.storage.download_folder(checkpoint, folder.working_checkpoint)
        number, config, seed = assignment.number, assignment.config, assignment.seed
        runner.send(Call(number, config, seed, folder.path, start.epoch, TimeLeft(), is_leader=False))
        while not isinstance(message := runner.recv(), Outcome):
            if isinstance(message, Question):
                runner.send(True if message is Question.GO_ON else None)
    except OSError as error:
        message = Outcome("failed", error=f"its files cannot be kept: {error}")
    finally:
        shutil.rmtree(folder.path, ignore_errors=True)
    if message.state == "failed":
        ray.get(briefing.mailbox.note.remote("error", f"worker {rank}: {message.error}"))
        _leave()
    end_marked(os.environ[MARK])
    briefing.mailbox.note.remote(f"finished {rank}", True)


def _leave() -> NoReturn:
    """Ray Train then ends the other workers, which may be waiting for this one in a collective."""
    end_marked(os.environ[MARK])
    os._exit(0)
