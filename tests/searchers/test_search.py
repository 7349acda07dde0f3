"""What the two model-based searchers find, also when the results are hostile."""

import math

import numpy as np
import pytest

from schuss.searchers import Choice, Float, GPSearcher, RandomSearcher, TPESearcher, guess, when
from schuss.searchers.pareto import hypervolume

CUBE = {name: Float(0, 1) for name in "xyz"}
BEST = {"x": 0.2, "y": 0.8, "z": 0.3}


def bowl(config):
    return sum((config[name] - best) ** 2 for name, best in BEST.items())


def least(configs):
    return min(map(bowl, configs))


@pytest.mark.parametrize(
    "distort", [lambda v: v, lambda v: 1e-12 * v, lambda v: 1e9 + v, lambda v: 1e100 * v - 1e99]
)
def test_the_bottom_of_a_bowl_is_found_at_any_scale(model_searcher, run, distort):
    # Of 40 random points, one lands this near with a chance of 11%.
    assert least(run(model_searcher(CUBE), lambda config: distort(bowl(config)), 40)) < 0.008


def test_an_outlier_does_not_blind_the_search(model_searcher, run):
    searcher = model_searcher(CUBE)
    searcher.add_evaluated_point({"x": 0.9, "y": 0.1, "z": 0.9}, 1e30)
    assert least(run(searcher, bowl, 40)) < 0.008


@pytest.mark.parametrize("value", [1.0, 0.0, math.nan, None])
def test_without_a_signal_the_search_keeps_exploring(model_searcher, run, value):
    points = np.array([list(config.values()) for config in run(model_searcher(CUBE), lambda c: value, 30)])
    assert (points[10:].std(axis=0) > 0.2).all()


@pytest.mark.parametrize("failure", [math.nan, -math.inf, None])
def test_a_region_that_fails_is_left(model_searcher, run, failure):
    configs = run(model_searcher(CUBE), lambda config: failure if config["x"] > 0.45 else bowl(config), 40)
    assert sum(config["x"] > 0.45 for config in configs[15:]) <= 4
    assert least(configs) < 0.02


def test_conditional_parameters_are_learnt(model_searcher, run):
    space = {
        "kind": Choice(["flat", "tuned", "worse"]),
        **{n: when("kind", ["tuned"], CUBE[n]) for n in CUBE},
    }
    space["free"] = Float(0, 1)
    levels = {"flat": 0.5, "worse": 1.0}
    configs = run(model_searcher(space), lambda config: levels.get(config["kind"]) or bowl(config), 50)
    assert least(config for config in configs if config["kind"] == "tuned") < 0.015


def test_pending_trials_keep_new_ones_away(model_searcher, run):
    searcher = model_searcher(CUBE)
    run(searcher, bowl, 8)
    points = np.array([list(searcher.suggest(f"pending {i}").values()) for i in range(8)])
    assert np.median(np.sort(np.linalg.norm(points[:, None] - points, axis=2))[:, 1]) > 0.05


def test_the_reason_of_gp_ei_is_in_the_metrics_own_units(run):
    searcher = GPSearcher(CUBE, "loss", "max", seed=0)
    run(searcher, lambda config: 500 - 100 * bowl(config), 25)
    config, reason = searcher.suggest("next"), searcher.reason("next")
    assert reason["mean"] == pytest.approx(500 - 100 * bowl(config), abs=3)
    assert 0 < reason["ei"] < reason["spread"] < 10


def test_a_smaller_gamma_keeps_tpe_nearer_to_its_best(run):
    def typical(gamma):
        studies = (run(TPESearcher(CUBE, "loss", "min", seed, gamma=gamma), bowl, 30) for seed in range(5))
        return np.mean([bowl(config) for configs in studies for config in configs[10:]])

    assert typical(0.1) < typical(0.9)
    with pytest.raises(ValueError, match="gamma"):
        TPESearcher(CUBE, gamma=1)


def test_a_guess_is_tried_first_and_a_wrong_one_is_overcome(model_searcher, run):
    wrong = {"x": 0.9, "y": 0.1, "z": 0.9}
    configs = run(model_searcher({name: guess(wrong[name], CUBE[name]) for name in CUBE}), bowl, 50)
    assert configs[0] == wrong
    assert least(configs) < 0.01


def test_a_guess_comes_exactly_and_after_the_start_points(model_searcher, run):
    searcher = model_searcher({"lr": guess(0.02, Float(1e-4, 1, log=True))}, start=[{"lr": 0.5}])
    assert run(searcher, lambda config: config["lr"], 2) == [{"lr": 0.5}, {"lr": 0.02}]


def earlier_study(objective, count=60):
    points = np.random.default_rng(0).random((count, 3))
    return [
        (config, objective(config)) for config in (dict(zip("xyz", p, strict=True)) for p in points.tolist())
    ]


def test_a_related_study_helps_whatever_its_scale_and_other_parameters(model_searcher, run):
    trials = [({"net": {"x": c["x"]}, "net.y": c["y"], "gone": 1}, -1e6 * v) for c, v in earlier_study(bowl)]
    searcher = model_searcher({"net": {"x": Float(0, 1), "y": Float(0, 1)}, "new": Float(0, 1)})
    searcher.warm_start([*trials, ({"net.x": 50}, 1.0), ({"net.x": 0.9}, None), ({}, 3.0)], mode="max")
    assert bowl({**searcher.suggest("first")["net"], "z": 0.3}) < 0.03


def test_a_range_that_has_moved_does_not_discard_the_other_parameters(model_searcher):
    searcher = model_searcher({**CUBE, "z": Float(100, 101)})
    searcher.warm_start(earlier_study(bowl))
    assert bowl({**searcher.suggest("first"), "z": 0.3}) < 0.03


def test_a_misleading_study_is_overcome(model_searcher, run):
    searcher = model_searcher(CUBE)
    searcher.warm_start(earlier_study(lambda config: -bowl(config)))
    assert least(run(searcher, bowl, 50)) < 0.008


@pytest.mark.parametrize("trials", [[], [({"other": 1}, 1.0)], [({"x": 0.5}, None)]])
def test_a_study_that_tells_nothing_changes_nothing(model_searcher, run, trials):
    searcher = model_searcher(CUBE)
    searcher.warm_start(trials)
    assert run(searcher, bowl, 10) == run(model_searcher(CUBE), bowl, 10)


@pytest.mark.parametrize("text", ["speed.ms <= 20", "`speed/ms` + 0 * z <= 20"])
def test_a_constraint_on_a_result_is_learnt(model_searcher, run, text):
    def objective(config):
        return {"loss": bowl(config), "speed": {"ms": 50 * config["y"]}}

    configs = run(model_searcher(CUBE, constraints=[text]), objective, 50)
    assert least(config for config in configs if config["y"] <= 0.4) < 0.16 + 0.04
    assert np.median([config["y"] for config in configs[25:]]) < 0.45


def test_a_small_feasible_corner_is_found(model_searcher, run):
    searcher = model_searcher(CUBE, constraints=["size < 0.3"])
    configs = run(searcher, lambda config: {"loss": bowl(config), "size": sum(config.values())}, 30)
    assert min(sum(config.values()) for config in configs) < 0.3


@pytest.mark.parametrize("objectives", [2, 3])
def test_several_objectives_give_a_better_front_than_chance(model_searcher, run, objectives):
    def losses(config):
        away = (config["z"] - 0.9) ** 2 + (config["w"] - 0.1) ** 2
        shares = [config["x"], 1 - config["x"] * (config["y"] if objectives == 3 else 1), config["y"]]
        return [share + 2 * away for share in shares[:objectives]]

    def objective(config):
        return {
            name: sign * loss for name, sign, loss in zip("abc", [1, -1, 1], losses(config), strict=False)
        }

    goal = {"metric": list("abc")[:objectives], "mode": ["min", "max", "min"][:objectives], "seed": 0}
    ours, chance = (
        hypervolume(
            [losses(c) for c in run(make({**CUBE, "w": Float(0, 1)}, **goal), objective, 40)],
            [1.1] * objectives,
        )
        for make in (model_searcher, RandomSearcher)
    )
    assert ours > 1.15 * chance


def test_several_objectives_go_on_beside_failed_pending_and_infeasible_trials(model_searcher, run):
    def objective(config):
        return None if config["z"] > 0.8 else {"a": config["x"], "b": 1 - config["x"], "c": config["y"]}

    searcher = model_searcher(CUBE, metric=["a", "b"], mode=["min", "min"], constraints=["c <= 0.2"])
    configs = run(searcher, objective, 10)
    configs += [searcher.suggest(f"pending {number}") for number in range(4)]
    configs += run(searcher, objective, 30)
    assert sum(config["y"] <= 0.2 and config["z"] <= 0.8 for config in configs[-20:]) >= 12


def test_with_a_cost_the_search_prefers_cheap_trials(model_searcher, run):
    def objective(config):
        return {"loss": bowl(config), "seconds": 100 ** config["size"]}

    space = {**CUBE, "size": Float(0, 1)}
    aware, blind = (
        sum(
            100 ** c["size"]
            for seed in range(3)
            for c in run(model_searcher(space, cost=cost, seed=seed), objective, 25)
        )
        for cost in ("seconds", None)
    )
    assert aware < blind / 2


def test_a_search_has_converged_only_once_its_gains_have_ended(model_searcher, run):
    searcher, improving, flat = (model_searcher(CUBE) for _ in range(3))
    run(searcher, lambda config: max(bowl(config), 0.02), 20)
    assert not searcher.has_converged()
    run(searcher, lambda config: max(bowl(config), 0.02), 40)
    assert searcher.has_converged()
    for number, (config, _) in enumerate(earlier_study(bowl, 200)):
        improving.add_evaluated_point(config, -number)
        flat.add_evaluated_point(config, 1.0)
    assert not improving.has_converged()
    assert not flat.has_converged()


def test_a_long_history_keeps_its_best_trials_in_view(model_searcher):
    searcher = model_searcher(CUBE)
    for config, value in sorted(earlier_study(bowl, 3000), key=lambda trial: trial[1]):
        searcher.add_evaluated_point(config, value)
    assert least(searcher.suggest(str(number)) for number in range(4)) < 0.01
