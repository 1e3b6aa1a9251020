import io
import json
import math
import pickle
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import Bounds

import dkgp
from dkgp.bo import Integer, Optimizer, Real, minimize
from dkgp.bo.points import read_points
from dkgp.bo.space import Space
from dkgp.exceptions import ExhaustedError

MIXED = {"x": (-5, 10), "solvent": ["a", "b", None], "rate": Real(1e-5, 1, log=True), "layers": Integer(1, 8)}
SQUARE = {"a": (0, 1), "b": (0, 1)}
GOOD = {"x": 1.0, "solvent": "a", "rate": 0.1, "layers": 2}


def mixed(p):
    return (
        (p["x"] - 2) ** 2 / 10
        + (math.log10(p["rate"]) + 3) ** 2
        + (p["layers"] - 6) ** 2 / 4
        + 3 * (p["solvent"] != "b")
    )


def branin(x):
    valley = x[1] - 5.1 * x[0] ** 2 / (4 * np.pi**2) + 5 * x[0] / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x[0]) + 10


def run(optimizer, f, rounds, batch=1, limits=None):
    for _ in range(rounds):
        points = optimizer.ask(batch)
        optimizer.tell(points, [f(p) for p in points], limits and [limits(p) for p in points])
    return optimizer


@given(st.floats(0, 1), st.floats(1e-9, 1e9), st.floats(1.001, 1e6), st.booleans())
def test_codes_and_values_go_both_ways(share, low, ratio, log):
    whole = Integer(math.ceil(low), math.ceil(low) + int(ratio), log)
    space = Space({"real": Real(low, low * ratio, log), "whole": whole, "level": [0, "0", None, False]})
    codes = space.spread(torch.full((1, 3), share, dtype=torch.float64))
    points = space.points(codes)
    assert read_points(space, points, "points") == points
    assert space.matches(space.codes(points), codes, 1e-9).all()


def test_the_design_is_even_in_every_dimension():
    frame = pd.DataFrame(Optimizer(MIXED, random_state=0).ask(64))
    assert frame.layers.value_counts().tolist() == [8] * 8
    assert (frame.rate < 10**-2.5).sum() == (frame.x < 2.5).sum() == 32
    assert frame.solvent.value_counts(dropna=False).min() >= 20


@pytest.mark.slow
def test_a_mixed_space_is_solved():
    point, value = run(Optimizer(MIXED, random_state=0), mixed, 30).best
    assert (point["solvent"], point["layers"]) == ("b", 6)
    assert [type(one) for one in point.values()] == [float, str, float, int]
    assert value < 0.1


def test_branin_in_raw_bounds():
    state, seen = torch.get_rng_state(), []
    result = minimize(branin, Bounds([-5, 0], [10, 15]), random_state=0, callback=lambda r: seen.append(r.nfev))
    assert result.success
    assert result.fun == branin(result.x) == result.func_vals.min() < 0.398 + 0.03
    assert (result.x_iters.shape, seen) == ((30, 2), list(range(1, 31)))
    assert torch.equal(state, torch.get_rng_state())


def test_suggestions_do_not_depend_on_units_or_direction():
    def suggestions(size, sign, direction):
        optimizer = Optimizer({"a": (size, 2 * size)}, directions=direction, random_state=1)
        run(optimizer, lambda p: sign * (5 + (p["a"] / size - 1.3) ** 2), 7)
        return [one.point["a"] / size for one in optimizer.history]

    np.testing.assert_allclose(suggestions(1, 1, "minimize"), suggestions(1e-8, -1e12, "maximize"), atol=2e-3)


def test_batches_and_pending_points_spread_out():
    optimizer = run(Optimizer(SQUARE, random_state=0), lambda p: np.sin(9 * p["a"]) * p["b"], 1, 8)
    points = optimizer.ask(3) + optimizer.ask(1)
    assert optimizer.pending == points
    assert torch.pdist(torch.tensor([list(p.values()) for p in points])).min() > 0.01
    optimizer.tell({name: round(value, 2) for name, value in points[1].items()}, 0.0)
    optimizer.cancel(points[0])
    assert optimizer.pending == points[2:]
    with pytest.raises(ValueError, match="not pending"):
        optimizer.cancel(points[0])


@pytest.mark.slow
@pytest.mark.parametrize("failure", [math.nan, -math.inf])
def test_the_search_moves_away_from_failures(failure):
    def f(p):
        return failure if p["a"] > 0.6 else (p["a"] - 0.9) ** 2 + (p["b"] - 0.5) ** 2

    optimizer = run(Optimizer(SQUARE, random_state=0), f, 22)
    assert 0 < sum(one.failed for one in optimizer.history[5:]) <= 7
    assert 0.09 <= optimizer.best.value < 0.14
    assert len(optimizer.ask(2)) == 2


@pytest.mark.parametrize("value", [3.0, None])
def test_constant_or_failed_values_fill_the_space(value):
    optimizer = run(Optimizer(SQUARE, random_state=0), lambda p: value, 6, 2)
    assert torch.pdist(torch.tensor([list(one.point.values()) for one in optimizer.history[5:]])).min() > 0.2
    assert (optimizer.best is None) == (value is None)


def test_repeated_points_and_known_noise():
    optimizer, rng = Optimizer({"a": (0, 1)}, random_state=0), np.random.default_rng(0)
    x = np.repeat(np.linspace(0, 1, 11), 6)
    optimizer.tell(x[:, None], 4 * (x - 0.3) ** 2 + 0.1 * rng.normal(size=66), noise_variance=0.01)
    optimizer.tell({"a": 0.95}, -1.0, noise_variance=100.0)
    optimizer.tell({"a": 0.3}, 0.0)
    assert optimizer.best.point == {"a": 0.95}
    assert optimizer.recommend().point["a"] == pytest.approx(0.3)
    assert abs(optimizer.ask()[0]["a"] - 0.3) < 0.15


@pytest.mark.slow
def test_a_constraint_is_found_and_kept():
    optimizer = Optimizer(SQUARE, n_constraints=1, random_state=0)
    optimizer.tell([[0.1, 0.1], [0.2, 0.1]], [0.2, 0.3], [0.5, 0.4])
    assert optimizer.best is None
    run(optimizer, lambda p: p["a"] + p["b"], 12, limits=lambda p: math.hypot(p["a"] - 0.8, p["b"] - 0.8) - 0.2)
    run(optimizer, lambda p: p["a"] + p["b"], 1, 2, limits=lambda p: math.hypot(p["a"] - 0.8, p["b"] - 0.8) - 0.2)
    assert 0 <= optimizer.best.value - (1.6 - 0.2 * math.sqrt(2)) < 0.03


@pytest.mark.slow
def test_two_objectives_reach_their_front():
    optimizer = Optimizer(SQUARE, directions=["minimize", "maximize"], random_state=0)
    run(optimizer, lambda p: (p["a"], math.sqrt(p["a"]) - 4 * (p["b"] - 0.5) ** 2), 7, 2)
    front = [one.point for one in optimizer.best if abs(one.point["b"] - 0.5) < 0.1]
    assert len(front) >= 4
    assert np.ptp([p["a"] for p in front]) > 0.5
    optimizer.tell(optimizer.ask(2), [None, (0.5, 0.1)])
    assert [one.failed for one in optimizer.history[-2:]] == [True, False]
    assert list(optimizer.to_frame().columns) == ["a", "b", "value_0", "value_1", "feasible"]


def test_a_finite_space_says_when_it_is_exhausted():
    optimizer = run(Optimizer({"n": Integer(1, 4), "c": ["u", "v"]}, random_state=0), lambda p: p["n"], 2, 3)
    with pytest.raises(ExhaustedError, match="2 of its 8"):
        optimizer.ask(3)
    assert optimizer.pending == []
    assert len({tuple(one.point.values()) for one in run(optimizer, lambda p: p["n"], 1, 2).history}) == 8
    result = minimize(lambda x: x[0], [Integer(0, 2)], n_calls=9)
    assert (result.nfev, result.fun, result.success) == (3, 0, True)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_pool(frame):
    rng = np.random.default_rng(0)
    columns = {"t": rng.uniform(20, 90, 300), "salt": rng.choice(["Li", "Na", "K"], 300).tolist(), "lot": [7] * 300}
    optimizer = Optimizer(None, directions="maximize", candidates=frame(columns), random_state=0)
    run(optimizer, lambda p: 900 * (p["salt"] == "K") - (p["t"] - 61) ** 2, 7, 2)
    assert len({one.point["t"] for one in optimizer.history} & set(columns["t"])) == 14
    assert optimizer.best.value > 895


def test_results_survive_a_csv_file():
    optimizer = Optimizer(MIXED | {"size": [16, "all"]}, random_state=0)
    asked = optimizer.ask(6)
    sheet = pd.read_csv(io.StringIO(pd.DataFrame(asked).assign(y=[1, 2, None, 4, 5, 6]).to_csv(float_format="%.4g")))
    optimizer.tell(sheet, sheet.y)
    assert optimizer.pending == []
    assert [(one.point["solvent"], one.point["size"]) for one in optimizer.history] == [
        (p["solvent"], p["size"]) for p in asked
    ]


@pytest.mark.slow
def test_saving_and_looking_change_no_later_suggestion(tmp_path):
    optimizer = run(Optimizer(MIXED, n_initial=5), lambda p: mixed(p) if p["x"] < 7 else None, 4, 2)
    optimizer.ask()
    optimizer.tell(GOOD, 2.0)
    dkgp.save(optimizer, tmp_path / "search.dkgp")
    loaded, pickled = dkgp.load(tmp_path / "search.dkgp"), pickle.loads(pickle.dumps(optimizer))
    loaded.predict(GOOD)
    for one in optimizer, loaded, pickled:
        one.tell(GOOD | {"x": 3}, 1.5)
        run(one, mixed, 2)
    assert repr(loaded.history) == repr(optimizer.history) == repr(pickled.history)
    assert loaded.pending == optimizer.pending != []


def test_the_example_file_keeps_opening():
    path = Path(__file__).parent.parent / "saved/optimizers/v1-search.dkgp"
    optimizer, expected = dkgp.load(path), json.loads(path.with_suffix(".json").read_text())
    assert optimizer.pending == expected["pending"]
    assert [one.point for one in optimizer.history] == expected["points"]
    assert sum(one.failed for one in optimizer.history) == 1
    np.testing.assert_allclose(optimizer.predict(optimizer.pending), expected["predictions"], rtol=1e-3)
    assert optimizer.ask()[0].keys() == MIXED.keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([GOOD, GOOD | {"x": 11}], [1, 2]), r"points\[1\] is outside the space: 'x' is 11"),
        ((GOOD | {"layers": 2.5}, 1), "whole number"),
        ((GOOD | {"x": math.nan}, 1), "no value for 'x'"),
        ((GOOD | {"solvent": "c"}, 1), "one of 'a', 'b', None"),
        ((GOOD | {"layer": 1}, 1), "unknown name 'layer'.*Did you mean 'layers'"),
        (({"x": 1}, 1), "lacks 'solvent'"),
        (([GOOD] * 2, [1, 2, 3]), r"values has shape \(3,\), but there are 2"),
        (([GOOD] * 2, 1), "values has shape"),
        ((GOOD, "high"), "values must be numbers"),
        ((GOOD, 1, [0]), "n_constraints=0"),
        ((GOOD, 1, None, -1), "noise_variance"),
        ((GOOD | {"x": "1"}, 1), "the text '1' for 'x'"),
        (("x", 1), "points must be a dict"),
    ],
)
def test_a_bad_result_changes_nothing(arguments, message):
    optimizer = Optimizer(MIXED, random_state=0)
    optimizer.tell(GOOD, 0.0)
    asked = optimizer.ask()
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.tell(*arguments)
    assert (len(optimizer.history), optimizer.pending) == (1, asked)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Optimizer({"x": (3, 1)}), r"space\['x'\].*reversed"),
        (lambda: Optimizer({"x": (1, 1)}), "empty"),
        (lambda: Optimizer({"x": []}), "empty"),
        (lambda: Optimizer({"x": ("a", "b")}), "a list of choices"),
        (lambda: Optimizer({"x": (0, math.inf)}), "finite"),
        (lambda: Optimizer({}), "dict of dimensions"),
        (lambda: Real(0, 1, log=True), "above 0"),
        (lambda: Integer(0.5, 3), "whole"),
        (lambda: Optimizer(SQUARE, dkgp.GPClassifier()), "surrogate must be a dkgp regressor"),
        (lambda: Optimizer(SQUARE, directions="minimise"), "Did you mean 'minimize'"),
        (lambda: Optimizer(SQUARE, candidates=[[0, 2]]), r"candidates\[0\] is outside"),
        (lambda: Optimizer(None, candidates=[{"a": 1}, {"a": 2}, {"a": None}]), "'a' of candidates has empty"),
        (lambda: Optimizer(SQUARE, reference_point=[1, 2]), "several objectives"),
        (lambda: Optimizer(SQUARE, n_constraints=1).tell([[0, 0]], 1), "constraints is missing"),
        (lambda: Optimizer(SQUARE).ask(0), "n must be at least 1"),
        (lambda: Optimizer(SQUARE).recommend(), "at least two"),
        (lambda: minimize(sum, [(1, 0)]), r"bounds\[0\].*reversed"),
        (lambda: minimize(sum, (0, 1)), "must be a pair"),
        (lambda: minimize(sum, []), "must list a pair"),
        (lambda: minimize(lambda x: x, [(0, 1)] * 2), "one number"),
        (lambda: minimize(sum, [(0, 1)], resume=Optimizer(SQUARE)), "another problem"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("trouble", [ZeroDivisionError, KeyboardInterrupt])
def test_trouble_in_the_objective_loses_nothing(trouble):
    def fragile(x):
        calls.append(x)
        if len(calls) == 7:
            raise trouble
        return branin(x)

    calls, problem = [], ([(-5, 10), (0, 15)], 8, 5, 0)
    if trouble is KeyboardInterrupt:
        with pytest.warns(UserWarning, match="Interrupted after 6"):
            result = minimize(fragile, *problem)
    else:
        with pytest.raises(trouble) as caught:
            minimize(fragile, *problem)
        result = caught.value.result
    assert (result.nfev, result.success) == (6, False)
    np.testing.assert_array_equal(
        minimize(fragile, *problem, resume=result).x_iters, minimize(branin, *problem).x_iters
    )
    assert (len(calls), len(result.optimizer.history)) == (9, 6)


def test_named_bounds_a_start_a_callback_and_a_bar(capsys):
    result = minimize(mixed, MIXED, x0=GOOD, callback=lambda r: r.nfev == 3, verbose=True)
    assert (result.x_iters[0], result.nfev) == (GOOD, 3)
    assert "3/30" in capsys.readouterr().err


@pytest.mark.slow
def test_an_optuna_study():
    def objective(trial):
        x, rate = trial.suggest_float("x", -5, 10, step=0.25), trial.suggest_float("rate", 1e-5, 1, log=True)
        solvent, layers = trial.suggest_categorical("solvent", ["a", "b"]), trial.suggest_int("layers", 2, 8, step=2)
        if trial.number == 4:
            raise optuna.TrialPruned
        extra = trial.suggest_float("extra", 0, 0.01) if solvent == "a" else 0
        return mixed({"x": x, "rate": rate, "solvent": solvent, "layers": layers}) + extra

    study = optuna.create_study(sampler=dkgp.bo.OptunaSampler(random_state=0))
    study.optimize(objective, n_trials=14)
    study.sampler = pickle.loads(pickle.dumps(study.sampler))
    study.optimize(objective, n_trials=12)
    assert study.best_value < 0.3
    assert study.ask(study.best_trial.distributions).params != study.ask(study.best_trial.distributions).params


def test_an_optuna_study_with_a_constraint():
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        trial.set_constraint("limit", x - 0.7)
        return x

    study = optuna.create_study(direction="maximize", sampler=dkgp.bo.OptunaSampler(random_state=0))
    study.optimize(objective, n_trials=10)
    assert 0.69 < study.best_value <= 0.7


def optuna_values(sampler, center, trials, bounds=(-5, 10), study=None):
    study = study or optuna.create_study(sampler=sampler, study_name="same")
    study.optimize(lambda trial: (trial.suggest_float("x", *bounds) - center) ** 2, n_trials=trials)
    return study


def test_an_optuna_sampler_follows_a_new_study_and_a_new_range():
    sampler = dkgp.bo.OptunaSampler(random_state=0)
    optuna_values(sampler, 2, 7)
    study = optuna_values(sampler, 8, 9)
    assert study.best_value < 0.01
    optuna_values(sampler, 8, 1, (6, 9), study)
    assert sampler.infer_relative_search_space(study, None)["x"].low == 6


def test_a_rounded_candidate_counts_as_tried(tmp_path):
    pool = pd.DataFrame({"t": np.linspace(20.04, 99.97, 7), "n": range(7)})
    optimizer, asked = Optimizer(None, candidates=pool, random_state=0), []
    for _ in range(7):
        asked += optimizer.ask()
        optimizer.tell(asked[-1] | {"t": round(asked[-1]["t"])}, (asked[-1]["t"] - 70) ** 2)
    assert sorted(repr(point["n"]) for point in asked) == list("0123456")
    dkgp.save(optimizer, tmp_path / "search")
    with pytest.raises(ExhaustedError, match="0 pending"):
        dkgp.load(tmp_path / "search").ask()


def test_ordinary_rounding_ends_the_wait():
    optimizer = Optimizer({"t": (20, 50), "c": Real(0.01, 10, log=True), "n": Integer(0, 1000)}, random_state=0)
    told = [{"t": round(p["t"]), "c": round(p["c"], 2), "n": p["n"] // 5 * 5} for p in optimizer.ask(8)]
    optimizer.tell([*told[1:], told[0] | {"t": 70 - told[0]["t"]}], list(range(8)), noise_variance=0.5)
    assert len(optimizer.pending) == 1
    assert optimizer.to_frame().noise_variance.tolist() == [0.5] * 8


def test_a_huge_penalty_is_a_failure():
    result = minimize(lambda x: 1e300 if x[0] > 0.7 else x[0], [(0, 1)], 7, random_state=0)
    assert result.fun < 0.1
    assert [one.failed for one in result.optimizer.history] == (result.x_iters[:, 0] > 0.7).tolist() != [False] * 7


def test_counts_with_a_constraint_are_believed_in_their_own_units():
    optimizer, x = Optimizer({"x": (0, 5)}, dkgp.GPRegressor(likelihood="poisson"), n_constraints=1), np.arange(11) / 2
    optimizer.tell(x[:, None], 50 + 20 * x, 0.8 - x)
    assert optimizer.recommend().value == pytest.approx(70, rel=0.1)


class Positive(dkgp.likelihoods.StudentT):
    is_centered = False

    def check(self, y):
        if (y <= 0).any():
            raise ValueError("y must be positive.")


@pytest.mark.parametrize(("likelihood", "of_constraint"), [(Positive(), "gaussian"), ("student_t", "student_t")])
def test_a_constraint_keeps_the_likelihood_only_if_that_takes_either_sign(likelihood, of_constraint):
    surrogate, x = dkgp.GPRegressor(likelihood=likelihood, max_iter=5), np.arange(11) / 2
    optimizer = Optimizer({"x": (0, 5)}, surrogate, n_constraints=1)
    optimizer.tell(x[:, None], 50 + 20 * x, 0.8 - x)
    assert optimizer.predict({"x": 3.0})[0][0, 1] == pytest.approx(-2.2, abs=0.2)
    assert optimizer._beliefs().surrogates.models[1].likelihood == of_constraint


def test_a_resumed_search_keeps_its_starting_points():
    stopped = minimize(sum, [(0, 3)], 3, x0=[[0], [1], [2]], callback=lambda result: True)
    assert minimize(sum, [(0, 3)], 3, resume=stopped).func_vals.tolist() == [0, 1, 2]


def test_what_cannot_be_saved_is_named(tmp_path):
    with pytest.raises(TypeError, match="dimension 'f' has the choice"):
        dkgp.save(Optimizer({"f": [np.sin, np.cos]}), tmp_path / "search")
    with pytest.raises(TypeError, match="attribute `optimizer`"):
        dkgp.save(minimize(sum, [(0, 1)], 1), tmp_path / "search")


def test_a_level_in_another_case_is_that_level_unless_case_matters():
    optimizer = Optimizer({"x": ["water", "Co", "CO"]})
    optimizer.tell([{"x": "Water "}, {"x": "CO"}], [1, 2])
    assert optimizer.to_frame().x.tolist() == ["water", "CO"]
    with pytest.raises(ValueError, match="outside the space"):
        optimizer.tell({"x": "co"}, 3)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_the_objective_may_return_a_tensor(shape):
    result = minimize(
        lambda x: torch.tensor(x, requires_grad=True).square().reshape(shape), [(1, 2)], 2, random_state=0
    )
    np.testing.assert_allclose(result.func_vals, result.x_iters[:, 0] ** 2)
    with pytest.raises(TypeError, match="one number"):
        minimize(torch.tensor, [(1, 2)] * 2)
