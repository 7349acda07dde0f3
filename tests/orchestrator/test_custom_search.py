"""Studies whose `searcher` is any Ray Tune searcher. All but the last run without Ray's processes."""

import json
import textwrap

import pytest
from workspace import Workspace, X

from schuss.orchestrator import InputError
from schuss.orchestrator.controller.controller import Controller
from schuss.orchestrator.controller.resume import begin_run
from schuss.orchestrator.execution.custom_search import CustomSearch, check_searcher
from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.messages import Batch, Outcome, Report, Start

IMPORTS = """
from ray import tune
from ray.tune.search import ConcurrencyLimiter, Searcher
from ray.tune.search.optuna import OptunaSearch
"""
SEEDED = "def make(): return OptunaSearch(seed=1)"
# Suggests the items of its list in turn, and has no add_evaluated_point.
LISTED = """
    class make(Searcher):
        def __init__(self):
            super().__init__()
            self.items, self.told = iter({}), []

        def suggest(self, trial_id):
            return next(self.items, Searcher.FINISHED)

        def on_trial_complete(self, trial_id, result=None, error=False):
            self.told.append(result and result["loss"])
"""


class Run:
    """Drives the controller over a journal in memory. A trial's loss is its x."""

    def __init__(self, folder, code, **settings):
        self.workspace = Workspace(folder).write("def fit(config): pass", searcher="My.py:make", **settings)
        self.write_searcher(code)
        self.history = History()
        self.record("study", id="0")

    def write_searcher(self, code):
        (self.workspace.folder / "My.py").write_text(IMPORTS + textwrap.dedent(code))

    def record(self, event, **fields):
        return self.history.apply(json.loads(json.dumps({"event": event, "time": 1e9, **fields})))

    def notice(self, _):
        pass

    trial_ended = notice

    def start(self, **settings):
        study = self.workspace.write(**settings).study
        begin_run(study, self, self.notice, commit=None)

        def make_search():
            self.search = CustomSearch(study, self.history)
            return self.search

        self.controller = Controller(study, self, make_search, self, self.notice)
        return self

    def train(self, assignment):
        number, outcome = assignment.number, Outcome("completed")
        self.controller.receive(number, Batch(Start(0, "node", [])))
        for epoch in range(1, assignment.config.get("epochs", 1) + 1):
            metrics = {"loss": assignment.config["x"], "size": -assignment.config["x"]}
            goes_on = self.controller.receive(number, Batch(reports=[Report(epoch, epoch, 0, metrics)]))
            if not goes_on and epoch in assignment.milestones:
                outcome = Outcome("stopped", "early stopping")
                break
        self.controller.receive(number, Batch(outcome=outcome))

    def finish(self):
        while assignment := self.controller.assign(1):
            self.train(assignment)
        return list(self.history.trials.values())

    @property
    def optuna_trials(self):
        return self.search._custom._ot_study.trials


@pytest.mark.parametrize(
    "code",
    [
        "def make(): return OptunaSearch()",
        "make = OptunaSearch",
        "def make(seed): return ConcurrencyLimiter(OptunaSearch(seed=seed), 2)",
        "def make(space, metric, mode): return OptunaSearch(space, metric, mode)",
    ],
)
def test_every_kind_of_parameter_is_searched_and_learnt_after_a_resume(tmp_path, code):
    space = X | {
        "lr": {"type": "float", "low": 1e-4, "high": 1, "log": True},
        "kind": {"type": "choice", "values": ["a", "b"]},
        "beta": {"type": "momentum", "low": 0.5, "high": 0.99, "when": {"kind": ["b"]}},
        "drop": {"type": "float", "low": 0, "high": 0.35, "step": 0.1},
        "model": {
            "name": "mlp",
            "width": {"type": "int", "low": 8, "high": 64, "log": True},
            "depth": {"type": "int", "low": 1, "high": 8, "step": 3},
            "heads": {"type": "int", "low": 2, "high": 8, "step": 2},
        },
    }
    run = Run(tmp_path, code, space=space, trials=20)
    check_searcher(run.workspace.study)
    for config in (trial.config for trial in run.start().finish()):
        assert run.workspace.study.space.encode(config)[1]
        assert (config["model"]["name"], config["beta"] is None) == ("mlp", config["kind"] == "a")
    searcher = run.start(trials=21).search._custom
    learnt = getattr(searcher, "searcher", searcher)._ot_study.trials
    assert [trial.value for trial in learnt] == [trial.value for trial in run.history.trials.values()]


def test_optuna_learns_and_weak_trials_are_stopped_early(tmp_path):
    run = Run(tmp_path, SEEDED, trials=30, epochs=8).start()
    trials = run.finish()
    assert [trial.value for trial in run.optuna_trials] == [trial.value for trial in trials]
    assert sorted(trial.value for trial in trials[10:])[10] < 0.25
    assert {trial.state for trial in trials} == {"completed", "stopped"}


def test_start_added_configs_constraints_and_confirm_work(tmp_path):
    settings = {"start": [{"x": 0.9}], "constraints": "x >= 0.5", "confirm": {"top": 1, "seeds": 2}}
    run = Run(tmp_path, SEEDED, trials=25, **settings).start()
    run.train(run.controller.assign(1))
    run.controller.add({"id": {"x": 0.8}})
    trials = run.finish()
    sources = [trial.reason["source"] for trial in trials]
    assert sources[:3] + sources[-2:] == ["start", "added", "My.py:make", "confirm", "confirm"]
    assert run.history.searched == 25
    assert min(trial.config["x"] for trial in trials) >= 0.5
    assert [trial.value for trial in run.optuna_trials[:2]] == [0.9, 0.8]


def test_two_metrics(tmp_path):
    run = Run(tmp_path, SEEDED, metric=["loss", "size"], mode=["min", "min"]).start()
    trials = run.finish()
    assert [trial.values for trial in run.optuna_trials] == [[trial.value, -trial.value] for trial in trials]
    assert len(run.start(trials=5).finish()) == 5


@pytest.mark.parametrize("code", [SEEDED, LISTED.format([{"x": n / 10} for n in range(8)])])
def test_a_seeded_searcher_does_not_replay_its_trials(tmp_path, code):
    run = Run(tmp_path, code)
    run.start().finish()
    assert len({trial.config["x"] for trial in run.start(trials=8).finish()}) == 8


def test_only_a_change_to_the_trials_code_is_rechecked(tmp_path):
    run = Run(tmp_path, SEEDED)
    run.start().finish()
    run.write_searcher("def make(): return OptunaSearch(seed=22)")
    assert not any(trial.rechecks is not None for trial in run.start(trials=5).finish())
    run.workspace.write("def fit(config): return 2")
    assert any(trial.rechecks is not None for trial in run.start(trials=9).finish())
    assert not any(trial.is_outdated for trial in run.history.trials.values())


def test_none_is_a_pause_and_finished_is_the_end(tmp_path):
    run = Run(tmp_path, LISTED.format([{"x": 0.1}, None, {"x": 0.1}, {"x": 0.2}]), confirm=1).start()
    assert (len(run.finish()), run.controller.reason_to_end) == (1, None)
    assert [trial.config["x"] for trial in run.finish()] == [0.1, 0.2, *[0.1] * 5]
    assert run.controller.reason_to_end == "the searcher has finished"
    assert run.search._custom.told == [0.1, 0.1, 0.2]


def test_a_concurrency_limiter_holds(tmp_path):
    run = Run(tmp_path, "def make(): return ConcurrencyLimiter(OptunaSearch(), 2)").start()
    first, _, third = (run.controller.assign(4) for _ in range(3))
    assert third is None
    run.train(first)
    assert run.controller.assign(4)


@pytest.mark.parametrize(
    ("code", "values", "reason"),
    [(SEEDED, [1, 2, 3], "every point"), (LISTED.format("lambda: {'x': 1}, 0"), [1, 2], "suggests only")],
)
def test_a_searcher_with_nothing_new_ends_the_study(tmp_path, code, values, reason):
    run = Run(tmp_path, code, space={"x": {"type": "choice", "values": values}}).start()
    assert len(run.finish()) < 4
    assert reason in run.controller.reason_to_end


@pytest.mark.parametrize(
    ("code", "settings", "message"),
    [
        ("def mak(): pass", {}, "My.py defines no make"),
        ("def make(): return 3", {}, "returned int, and not a ray.tune.search.Searcher"),
        ("def make(): import no_such_library", {}, "failed at My.py:5 with ModuleNotFoundError"),
        ("def make(budget): pass", {}, "budget"),
        ("def make(): return OptunaSearch(metric='acc', mode='min')", {}, "has the metric 'acc'"),
        ("def make(space): return OptunaSearch(space)", {}, "`metric`"),
        (LISTED.format([{"y": 1}]), {}, "suggested y, which is not in the study's space"),
        (LISTED.format([{"x": 7}]), {}, "lies outside the space"),
        (SEEDED, {"warm_start": "other"}, "warm_start: works only with a built-in searcher"),
        (SEEDED, {"space": {"x": X["x"] | {"guess": 0.5}}}, "a guess needs a built-in searcher"),
        (SEEDED, {"gamma": 0.2}, "is a setting of searcher: tpe"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, code, settings, message):
    def check(study):
        study.check_code()
        check_searcher(study)

    run = Run(tmp_path, code, **settings)
    with pytest.raises(InputError, match=message):
        check(run.workspace.study)


def test_a_real_study_waits_for_a_searcher_from_a_package(workspace):
    (workspace.folder / "own_searchers").mkdir()
    (workspace.folder / "own_searchers/slow.py").write_text(
        IMPORTS
        + textwrap.dedent("""
            class Slow(OptunaSearch):
                calls = 0

                def suggest(self, trial_id):
                    self.calls += 1
                    return None if self.calls in (1, 3) else super().suggest(trial_id)
        """)
    )
    workspace.write("def fit(config): return config['x']", searcher="own_searchers.slow:Slow", trials=3)
    assert "with own_searchers.slow:Slow" in workspace.schuss("check").stdout
    assert "all 3 trials have run" in workspace.schuss().stderr
    workspace.assert_mlflow_equals_journal()
    workspace.schuss("report")
