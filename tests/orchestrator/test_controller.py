"""The controller under seeded random orders of reports, deaths, failures and resumes. Nothing runs."""

import json
import math
import random
import subprocess
import sys
from collections import Counter

import pytest
from workspace import Workspace

from schuss.orchestrator.controller.controller import Controller
from schuss.orchestrator.controller.resume import begin_run
from schuss.orchestrator.errors import SchussError
from schuss.orchestrator.execution.search import BuiltInSearch
from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.messages import Batch, Outcome, Report, Start

EPOCHS, TRIALS, SLOTS = 8, 14, 3


def loss_of(config, epoch, factor):
    """Overfits, so that a trial looks better when it is stopped than it would at its end."""
    return factor * (1 + config["x"] + 0.05 * abs(epoch - 3))


class World:
    """A journal in memory, workers that do as they are told, and the storage's checkpoints."""

    def __init__(self, folder, seed, **settings):
        self.rng, self.workspace = random.Random(seed), Workspace(folder)
        self.workspace.write(trials=TRIALS, epochs=EPOCHS, searcher="random", keep_checkpoints=2, **settings)
        self.lines, self.history, self.checkpoints, self.now = [], History(), {}, 0.0
        self.paused = 0.0
        self.factor_of = {}  # the code that each trial's standing reports came from
        self.record("study", id="0")
        self.edit(factor=1)

    def record(self, event, **fields):
        self.now += 1
        self.lines.append(json.dumps({"event": event, "time": self.now, **fields}))
        return self.history.apply(json.loads(self.lines[-1]))

    def notice(self, text):
        pass

    trial_ended = notice

    def remove(self, key):
        _, number, _, *one = key.split("/")
        self.checkpoints[int(number)] -= {int(*one)} if one else self.checkpoints[int(number)]

    def edit(self, factor, remark=0):
        self.factor = factor
        self.workspace.write(f"def fit(config): return {factor}, {remark}")
        self.resume()

    def resume(self):
        """The driver has died with all its trials, and a new one reads the journal."""
        study, self.history, self.running = self.workspace.study, History(), {}
        for line in self.lines:
            self.history.apply(json.loads(line))
        begin_run(study, self, self.notice, commit=None)
        self.controller = Controller(
            study,
            self,
            lambda: BuiltInSearch(study, self.history),
            self,
            self.remove,
            lambda: self.now,
            lambda: self.paused,
        )

    def step(self):
        """Returns whether there was anything left to do."""
        while assignment := self.controller.assign(SLOTS):
            assert assignment.number not in self.running
            assert not self.history.trials[assignment.number].end
            self.running[assignment.number] = assignment, None
        assert len(self.running) <= SLOTS
        if not self.running:
            return False
        number = self.rng.choice(sorted(self.running))
        batch = self.work(*self.running[number])
        goes_on = self.controller.receive(number, batch)
        if (
            not batch.outcome
            and not goes_on
            and batch.reports[-1].epoch in self.running[number][0].milestones
        ):
            batch = Batch(outcome=self.ending(number, Outcome("stopped", "early stopping")))
            self.controller.receive(number, batch)
        if batch.outcome:
            del self.running[number]
            if self.rng.random() < 0.2:  # its worker dies just after its last word
                self.controller.receive(number, Batch(outcome=Outcome("failed", "lost", "gone")))
        return True

    def work(self, assignment, epoch):
        number, rng, batch = assignment.number, self.rng, Batch()
        if rng.random() < 0.06:
            return Batch(outcome=Outcome("failed", "lost", "its node died"))
        if epoch is None:
            saved = set() if assignment.is_new else self.checkpoints.get(number, set())
            self.checkpoints[number] = {each for each in saved if each <= assignment.recorded_count}
            epoch = max(self.checkpoints[number], default=0)
            batch.start = Start(epoch, "node", [])
            if epoch and rng.random() < 0.2:  # it never loads its checkpoint
                batch.rewind, epoch, self.checkpoints[number] = 0, 0, set()
            assert not epoch or self.factor_of[number] == self.factor
            self.factor_of[number] = self.factor
        last = min(
            epoch + rng.randint(1, 3), EPOCHS, *(each for each in assignment.milestones if each > epoch)
        )
        for each in range(epoch + 1, int(last) + 1):
            metrics = {"loss": loss_of(assignment.config, each, self.factor), f"only_at_{each}": 1.0}
            batch.reports.append(Report(each, each, self.now, metrics))
            self.checkpoints[number] |= {each} if rng.random() < 0.6 or each == 1 else set()
        self.running[number] = assignment, int(last)
        if last == EPOCHS:
            batch.outcome = self.ending(number, Outcome("completed"))
        elif rng.random() < 0.03:
            batch.outcome = self.ending(number, Outcome("failed", error=f"fault {chr(65 + number)}"))
        return batch

    def ending(self, number, outcome):
        *outcome.spare_checkpoints, outcome.checkpoint = sorted(self.checkpoints[number])
        return outcome

    def run(self, deaths=0.03):
        while self.step():
            if self.rng.random() < deaths:
                self.resume()

    def check(self):
        history, score = self.history, self.history.settings.score
        trials = list(history.trials.values())
        assert not history.unfinished
        assert history.searched == history.settings.trials
        events = Counter((record["event"], record.get("trial")) for record in map(json.loads, self.lines))
        for trial in trials:
            assert events["end", trial.number] == 1 + events["reopen", trial.number]
            assert trial.losses_in_place <= 2
            assert trial.curve_epochs == list(range(1, trial.epochs + 1))
            if trial.is_scored:
                curve = [
                    loss_of(trial.config, epoch, self.factor_of[trial.number]) for epoch in trial.curve_epochs
                ]
                assert list(trial.curve_values) == curve
                assert trial.value == (min(curve) if score == "best" else curve[-1])
                assert len(trial.metrics) == 1 + trial.epochs
                assert (trial.state == "completed") == (trial.epochs == EPOCHS)
                assert trial.is_outdated or self.factor_of[trial.number] == self.factor
        current = [trial for trial in trials if trial.is_candidate and not trial.is_outdated]
        rivals = [trial for trial in current if trial.state == "completed" or score == "best"] or current
        assert history.leader.value == min(trial.value for trial in rivals)
        assert history.leader in rivals
        assert self.checkpoints[history.best.number] == {history.best.end["checkpoint"]}
        kept = [trial for trial in trials if trial.is_scored and self.checkpoints[trial.number]]
        assert len(kept) <= 2 * len(history.versions.runs)
        assert all(
            self.checkpoints[trial.number] for trial in trials if trial.error and "checkpoint" in trial.end
        )


@pytest.mark.parametrize("score", ["last", "best"])
@pytest.mark.parametrize("seed", range(25))
def test_any_order_of_events_gives_the_right_study(tmp_path, seed, score):
    world = World(
        tmp_path, seed, score=score, **({"confirm": {"top": 2, "seeds": 2}} if seed % 3 == 0 else {})
    )
    world.run()
    world.check()
    assert len({trial.config["x"] for trial in world.history.trials.values()}) == TRIALS
    if seed % 3 == 0:
        assert {len(trial.reruns) for trial in world.history.contenders()[:2]} == {2}


@pytest.mark.parametrize("factor", [1, 10])
@pytest.mark.parametrize("seed", range(25))
def test_an_edit_at_any_moment_never_mixes_the_values_of_two_codes(tmp_path, seed, factor):
    world = World(tmp_path, seed)
    for _ in range(world.rng.randint(15, 40)):
        world.step()
    world.workspace.write(trials=TRIALS + 8)
    world.edit(factor, remark=1)
    world.run()
    world.check()
    rechecks = world.history.rechecks
    assert len(rechecks) <= 3
    if factor == 1 and rechecks and all(trial.is_scored for trial in rechecks):
        assert not any(trial.is_outdated for trial in world.history.trials.values())


def test_a_rewound_attempt_leaves_no_metric_that_could_make_it_feasible(tmp_path):
    world = World(tmp_path, 0, constraints=["latency <= 20"], score="best")
    number, receive = world.controller.assign(1).number, world.controller.receive
    reports = [Report(1, 1, 0, {"loss": 0.1, "latency": 5.0})]
    receive(number, Batch(Start(0, "a", []), reports=reports, outcome=Outcome("failed", "lost", "gone")))
    assert world.controller.assign(1).number == number
    reports = [Report(1, 1, 0, {"loss": 0.1}), Report(2, 2, 0, {"loss": 0.5, "latency": 50.0})]
    receive(number, Batch(Start(0, "b", []), reports=reports, outcome=Outcome("completed")))
    assert (world.history.trials[number].metrics["latency"], world.history.best) == (50, None)


def test_the_time_budget_counts_from_the_first_start(tmp_path):
    world = World(tmp_path, 0, time=1000)
    first = world.controller.assign(2)
    world.now += 5000  # the cluster had no room
    assert (first.time_left.seconds, first.time_left.deadline) == (1000, math.inf)
    world.controller.receive(first.number, Batch(Start(0, "a", [])))
    world.now += 1000
    assert (world.controller.assign(2), world.controller.reason_to_end) == (None, "the time budget is spent")


def lose_after(world, *epochs):
    """Runs an attempt at trial 0 that saves these epochs, and whose node then dies."""
    assignment, saved = world.controller.assign(1), world.checkpoints.setdefault(0, set())
    assert (assignment.number, assignment.is_new) == (0, not saved)
    reports = [Report(epoch, epoch, 0, {"loss": 1.0}) for epoch in epochs]
    world.controller.receive(0, Batch(Start(max(saved, default=0), "a", []), reports=reports))
    saved.update(epochs)
    world.controller.receive(0, Batch(outcome=Outcome("failed", "lost", "its node died")))


@pytest.mark.parametrize("driver_dies", [False, True])
def test_a_trial_that_gets_further_survives_any_number_of_preemptions(tmp_path, driver_dies):
    world = World(tmp_path, 0)
    for epoch in range(1, EPOCHS):
        lose_after(world, epoch)
        lose_after(world)
        if driver_dies:
            world.resume()
    assert (world.history.trials[0].state, world.history.trials[0].lost_attempts) == ("running", 14)


def test_a_trial_without_retries_left_keeps_its_checkpoints_and_the_next_run_goes_on_from_them(tmp_path):
    world = World(tmp_path, 0)
    for epochs in ([1, 2], [], []):
        lose_after(world, *epochs)
    assert world.history.trials[0].state == "failed"
    world.run(deaths=0)
    assert world.checkpoints[0] == {1, 2}
    world.resume()
    assignment = world.controller.assign(1)
    assert (assignment.number, assignment.is_new, assignment.recorded_count) == (0, False, 2)


def fail_on(world, node):
    number = world.controller.assign(1).number
    world.controller.receive(number, Batch(outcome=Outcome("failed", "disk", "no room", node=node)))
    return world.history.trials[number].state, world.controller.retries.avoided_nodes


def test_a_disk_fault_counts_against_its_node_until_it_follows_the_trial_everywhere(tmp_path):
    world = World(tmp_path, 0)
    assert [fail_on(world, node) for node in "aaab"] == [("running", set()), *[("running", {"a"})] * 3]
    assert fail_on(world, "c") == ("failed", set())


def test_a_full_storage_ends_the_study_and_no_trial(tmp_path):
    world = World(tmp_path, 0)
    number = world.controller.assign(1).number
    with pytest.raises(SchussError, match="The journal is intact"):
        world.controller.receive(number, Batch(outcome=Outcome("failed", "storage", "no room", node="a")))
    assert list(world.history.unfinished) == [0]


@pytest.mark.parametrize("is_noticed_late", [False, True])
def test_a_pause_of_the_driver_is_not_charged_to_the_time_budget(tmp_path, is_noticed_late):
    world = World(tmp_path, 0, time=1000)
    world.controller.receive(world.controller.assign(3).number, Batch(Start(0, "a", [])))
    world.now, world.paused = world.now + 5100, 5000
    if is_noticed_late:
        assert world.controller.assign(3).time_left.deadline == pytest.approx(world.now + 900, abs=5)
    world.controller.receive(0, Batch(reports=[Report(1, 1, 0, {"loss": 1.0})]))
    assert world.controller.time.seconds_left == pytest.approx(900, abs=5)
    world.resume()
    assert world.controller.time.seconds_left == pytest.approx(900, abs=5)


def test_the_controller_loads_neither_ray_nor_mlflow():
    code = "import sys, schuss.orchestrator.controller.resume\n"
    code += "sys.exit(bool({'ray', 'mlflow'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)
