"""Named objectives, targets, missing measurements, tasks and fidelities."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest

import dkgp
from dkgp.bo import Fidelity, Forbid, Optimizer, Target, Task

GOALS = {"yield": "maximize", "pH": Target(7.4)}
SQUARE = {"a": (0, 1), "b": (0, 1)}
POINTS = [{"a": a, "b": 0.5} for a in (0.1, 0.2, 0.3)]
POINT = dkgp.GPRegressor(hyperparameters="point", max_iter=20)


def bowl(p):
    return (p["a"] - 0.7) ** 2 + 2 * (p["b"] - 0.25) ** 2 + 0.1 * math.sin(5 * p["a"] - 3.5) ** 2


def run(search, f, calls):
    for _ in range(calls):
        (point,) = search.ask()
        search.tell(point, f(point))
    return search


@pytest.mark.parametrize(
    "values",
    [
        [{"pH": 7.0, "yield": 50}, {"yield": 99}, {"yield": 40, "pH": 7.5}],
        {"pH": [7.0, None, 7.5], "yield": [50, 99, 40]},
        pd.DataFrame({"note": "x", "pH": [7.0, None, 7.5], "yield": [50, 99, 40]}),
        [[50, 7.0], [99, math.nan], [40, 7.5]],
    ],
)
def test_values_by_name_or_by_position(values):
    search = Optimizer(SQUARE, directions=GOALS)
    search.tell(POINTS, values)
    np.testing.assert_array_equal([one.value for one in search.history], [[50, 7], [99, np.nan], [40, 7.5]])
    assert not any(one.failed for one in search.history)
    assert [dict(one.value) for one in pickle.loads(pickle.dumps(search.best))] == [
        {"yield": 50, "pH": 7.0},
        {"yield": 40, "pH": 7.5},
    ]


@pytest.mark.parametrize("surrogate", [None, pytest.param(POINT, marks=pytest.mark.slow)])
def test_a_target_is_approached_from_either_side(surrogate):
    search = run(
        Optimizer({"a": (0, 3)}, surrogate, {"pH": Target(7.4)}, random_state=0), lambda p: math.exp(p["a"]), 9
    )
    assert search.best.point["a"] == pytest.approx(math.log(7.4), abs=2e-3)
    assert search.recommend().value == pytest.approx(7.4, abs=0.02)


def test_a_target_beside_another_objective():
    search = Optimizer(SQUARE, directions=GOALS, random_state=0)
    run(search, lambda p: {"yield": 90 - 80 * (p["a"] - 0.3) ** 2, "pH": 4 + 3 * p["a"] + 4 * p["b"]}, 16)
    assert any(one.value["yield"] > 89 and abs(one.value["pH"] - 7.4) < 0.05 for one in search.best)


def test_an_outcome_that_was_not_measured_costs_the_others_nothing():
    x = np.linspace(0, 1, 13)
    search = Optimizer({"a": (0, 1)}, directions=GOALS, n_constraints=1, random_state=0)
    search.tell(x[:, None], {"yield": np.sin(6 * x)}, np.where(x < 0.4, x - 0.9, np.nan))
    assert not any(one.failed for one in search.history)
    assert [one.feasible for one in search.history] == (x < 0.4).tolist()
    assert search.predict({"a": 0.79})[0][0, :2] == pytest.approx([math.sin(4.74), math.nan], abs=0.02, nan_ok=True)
    assert search.best == []
    assert search.ask()[0]["a"] == pytest.approx(math.pi / 12, abs=0.02)


def test_a_success_clears_an_earlier_failure():
    x, search = np.linspace(0, 1, 9)[:, None], Optimizer({"a": (0, 1)}, random_state=0)
    search.tell(x[2:5], [None] * 3)
    search.tell(x, (x - 0.42) ** 2)
    assert search.ask()[0]["a"] == pytest.approx(0.42, abs=0.02)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_few_huge_values_do_no_harm(sign):
    search = Optimizer(SQUARE, directions="minimize" if sign > 0 else "maximize", random_state=1)
    run(search, lambda p: sign * (1e7 * (1 + p["b"]) if p["a"] < 0.25 else bowl(p)), 22)
    assert max(abs(one.value) for one in search.history) > 1e7
    assert abs(search.best.value) < 1e-3


def with_old_rows(old, seed=0, surrogate=None):
    search = Optimizer(SQUARE | {"product": Task(["old", "new"], target="new")}, surrogate, random_state=seed)
    rows = pd.DataFrame(np.random.default_rng(seed).random((30, 2)), columns=["a", "b"]).assign(product="old")
    search.tell(rows, [old(row) for row in rows.to_dict("records")])
    return search


@pytest.mark.parametrize(("offset", "scale"), [(-15, 1), (1e6, 300)])
def test_a_related_task_helps_at_any_offset_and_scale(offset, scale):
    search = with_old_rows(lambda p: offset + scale * bowl(p | {"a": p["a"] + 0.03}))
    assert search.best is None
    assert search.recommend().point["product"] == "new"
    run(search, bowl, 6)
    assert {one.point["product"] for one in search.history[30:]} == {"new"}
    assert search.best.point["product"] == search.recommend().point["product"] == "new"
    assert 0 <= search.best.value < 0.005
    assert search.predict({"a": 0.7, "b": 0.25})[0] == pytest.approx(0, abs=0.03)
    assert search.ask(fixed={"product": "old"})[0]["product"] == "old"


@pytest.mark.slow
def test_a_misleading_task_is_overcome():
    assert run(with_old_rows(lambda p: math.cos(7 * p["a"] + 4 * p["b"])), bowl, 16).best.value < 0.01


@pytest.mark.parametrize("surrogate", [None, pytest.param(POINT, marks=pytest.mark.slow)])
def test_cheap_runs_do_most_of_the_work(surrogate):
    search = Optimizer(SQUARE | {"mesh": Fidelity({"fine": 20, "coarse": 1})}, surrogate, random_state=0, n_initial=8)
    run(search, lambda p: bowl(p) if p["mesh"] == "fine" else 0.9 * bowl(p) - 3 + 0.02 * p["a"], 20)
    levels = [one.point["mesh"] for one in search.history]
    assert levels[:8] == ["coarse"] * 8
    assert 1 <= levels.count("fine") <= 8
    assert search.best.point["mesh"] == search.recommend().point["mesh"] == "fine"
    assert 0 <= search.best.value < 0.05


def test_a_fidelity_obeys_rules_and_serves_a_pool():
    space = {"a": (0, 1), "mesh": Fidelity({"coarse": 1, "fine": 5})}
    pool, rules = [{"a": a} for a in np.linspace(0, 1, 30)], [Forbid({"mesh": "coarse", "a": (0.5, 1)})]
    search = run(Optimizer(space, candidates=pool, rules=rules, random_state=0), lambda p: math.sin(9 * p["a"]), 12)
    cheap = [one.point["a"] for one in search.history if one.point["mesh"] == "coarse"]
    assert max(cheap) < 0.5
    assert search.ask(fixed={"mesh": "fine"})[0]["mesh"] == "fine"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Optimizer(SQUARE, directions={"pH": 7.4}), r"directions\['pH'\].*Target"),
        (lambda: Optimizer(SQUARE, directions={"a": "minimize"}), "both a dimension and an objective"),
        (lambda: Optimizer(SQUARE, directions=GOALS).tell(POINTS[0], {"ph": 7}), "unknown name 'ph'"),
        (lambda: Optimizer(SQUARE).tell(POINTS[0], {"yield": 7}), "values must be numbers"),
        (lambda: Target("7"), "finite number"),
        (lambda: Task(["old", "new"], target="next"), "target is 'next'"),
        (lambda: Fidelity({"fine": 1}), "two or more levels"),
        (lambda: Fidelity({"fine": 1, "coarse": 0}), r"costs\['coarse'\]"),
        (lambda: Optimizer(dict.fromkeys("st", Task(["x", "y"], "x"))), "more than one Task"),
    ],
)
def test_bad_goals_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_late_measurement_completes_its_point():
    search = Optimizer(SQUARE, directions=GOALS, random_state=0)
    search.tell(POINTS, {"yield": [50, 60, 70]})
    search.tell(POINTS[1::-1], {"pH": [7.3, 9.0]})
    assert [(one.point, tuple(one.value)) for one in search.best] == [(POINTS[1], (60, 7.3))]


@pytest.mark.usefixtures("figures")
def test_plots_speak_of_the_target():
    search = Optimizer(SQUARE | {"lot": Task(["old", "new"], "new")}, directions=GOALS, random_state=0)
    search.tell(
        [p | {"lot": lot} for lot in ("old", "new") for p in POINTS],
        {"yield": [9, 9, 9, 1, 3, 2], "pH": [7.4, 1, 1, 9, 7, 8]},
    )
    assert dkgp.plot.convergence(search, objective="pH").lines[0].get_ydata().tolist() == [9, 7, 7]
    assert dkgp.plot.front(search, ("pH", "yield")).lines[1].get_xydata().tolist() == [[7, 3]]
    assert dkgp.plot.surrogate(search, "a", outcome="pH").get_ylabel() == "pH"
