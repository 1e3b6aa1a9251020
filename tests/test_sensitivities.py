"""Sobol indices, against those that are known in closed form."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import dkgp
from dkgp import kernels
from dkgp.exceptions import AccuracyWarning, DataWarning
from dkgp.posteriors.response import response_paths
from dkgp.sensitivities import sensitivity
from tests.problems import base, blots

CUBE, SQUARE = dict.fromkeys(range(3), (-np.pi, np.pi)), {0: (0, 1), 1: (0, 1)}
ISHIGAMI = [[0.3139, 0.4424, 0], [0.5576, 0.4424, 0.2437]]
EFFECTS = {"north": 0.0, "east": 1.0, "west": 2.0}
INPUTS = {"heat": (20, 80), "site": list(EFFECTS), "day": ("2021-01-01", "2021-04-11"), "wet": [False, True]}
# The variances of the terms of `plant`, under INPUTS.
SHARES = np.array([9 / 12, 2 / 3, 4 / 12, 1 / 4]) / 2


class Formula:
    def __init__(self, predict):
        self.predict = predict


def ishigami(x):
    return np.sin(x[:, 0]) * (1 + 0.1 * x[:, 2] ** 4) + 7 * np.sin(x[:, 1]) ** 2


def values(table):
    return table[["first_order", "total"]].to_numpy().T


def stds(table):
    return table[["first_order_std", "total_std"]].to_numpy().T


def plant(rows, seed=0):
    random = np.random.default_rng(seed)
    days, site = random.uniform(0, 100, rows), random.choice(list(EFFECTS), rows)
    frame = pd.DataFrame({"heat": random.uniform(20, 80, rows), "site": site})
    frame = frame.assign(day=pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D"), wet=random.random(rows) < 0.5)
    return frame, (frame["heat"] / 20 + frame["site"].map(EFFECTS) + days / 50 + frame["wet"]).rename("yield")


@pytest.fixture(scope="module")
def model():
    frame, y = plant(60)
    return dkgp.GPRegressor(kernels.Linear(), noise_variance=1e-4, hyperparameters="point").fit(frame, y)


def test_a_known_function_has_its_indices_and_an_honest_monte_carlo_error():
    table = sensitivity(Formula(ishigami), CUBE)
    assert list(table) == ["first_order", "first_order_std", "total", "total_std"]
    assert list(table.index) == ["x0", "x1", "x2"]
    np.testing.assert_allclose(values(table), ISHIGAMI, atol=0.005)
    small = [sensitivity(Formula(ishigami), CUBE, n_samples=512, random_state=seed) for seed in range(30)]
    errors = np.sqrt(np.mean([(values(one) - ISHIGAMI) ** 2 for one in small]))
    assert 0.7 < errors / np.sqrt(np.mean([stds(one) ** 2 for one in small])) < 1.3


@pytest.mark.slow
def test_ishigami_from_200_runs_and_bars_that_shrink_with_more():
    x = stats.qmc.scale(stats.qmc.LatinHypercube(3, seed=0).random(200), -np.pi, np.pi)
    smooth = dkgp.GPRegressor(kernels.RBF() + kernels.RBF()).fit(x, ishigami(x))
    np.testing.assert_allclose(values(sensitivity(smooth, CUBE)), ISHIGAMI, atol=0.02)
    few, many = (sensitivity(dkgp.GPRegressor().fit(x[:n], ishigami(x[:n])), CUBE) for n in (100, 200))
    assert (stds(many) < stds(few)).all()
    assert (np.abs(values(many) - ISHIGAMI) < 3 * stds(many)).all()


def test_poor_sample_paths_warn_only_where_the_bars_are_wide(monkeypatch):
    monkeypatch.setattr("dkgp.posteriors.paths._error", lambda *_: 0.6)
    x, y, *_ = base(rows=200, noise=0)
    make = dkgp.GPRegressor(kernels.RBF(0.3, 1.0), noise_variance=1e-4, optimize=False)
    sensitivity(make.fit(x, y), SQUARE, n_samples=64, n_draws=4)
    with pytest.warns(AccuracyWarning, match="off by about 60%, and so may the error bars be"):
        sensitivity(make.fit(x[:5], y[:5]), SQUARE, n_samples=64, n_draws=4)


def test_the_bars_are_those_of_a_linear_models_weights():
    x, y, *_ = base(rows=12)
    y = x @ [1.0, 2.0] + np.random.default_rng(0).normal(0, 0.3, 12)
    fitted = dkgp.GPRegressor(kernels.Linear(variance=4.0), mean="zero", noise_variance=0.09, optimize=False).fit(x, y)
    dist = fitted.predict_dist([[0, 0], [1, 0], [0, 1]], joint=True, latent=True)
    corners = np.r_[dist.mean[None], dist.sample(20_000, torch.Generator().manual_seed(0))]
    squares = (corners[:, 1:] - corners[:, :1]) ** 2
    shares = squares / squares.sum(1, keepdims=True)
    table = sensitivity(fitted, SQUARE, n_draws=1000)
    np.testing.assert_allclose(values(table), [shares[0], shares[0]], atol=0.003)
    np.testing.assert_allclose(stds(table), np.tile(np.sqrt(np.mean((shares - shares[0]) ** 2, 0)), (2, 1)), rtol=0.1)


def test_laws_levels_and_fixed_values():
    inputs = {"x3": 7, 0: stats.norm(5, 2), 1: [1, 2, 6], 2: stats.poisson(3), -1: {0, 2}}
    fitted = LinearRegression().fit(np.eye(6, 5), 1e9 + np.eye(6, 5).sum(1))
    variances = np.array([4, 14 / 3, 3, 0, 1])
    table = sensitivity(fitted, inputs)
    np.testing.assert_allclose(values(table), np.tile(variances / variances.sum(), (2, 1)), atol=0.003)
    assert not table.loc["x3"].any()


@pytest.mark.parametrize(
    "day",
    [
        INPUTS["day"],
        (dt.date(2021, 1, 1), dt.date(2021, 4, 11)),
        (pd.Timestamp("2021-01-01"), np.datetime64("2021-04-11")),
    ],
)
def test_a_tables_columns_go_by_name_in_the_training_order(model, day):
    table = sensitivity(model, dict(reversed((INPUTS | {"day": day}).items())), n_draws=4, output="yield")
    assert list(table.index) == list(INPUTS)
    np.testing.assert_allclose(values(table), [SHARES, SHARES], atol=0.005)


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas, lambda frame: pl.from_pandas(frame).lazy()])
def test_rows_give_each_column_its_own_distribution(model, convert):
    frame = plant(400, seed=1)[0].query("site != 'west'").astype({"site": "category"}).assign(more=1).iloc[:, ::-1]
    terms = frame["heat"] / 20, frame["site"] == "east", (frame["day"] - frame["day"].min()) / pd.Timedelta(days=50)
    variances = np.array([np.var(term) for term in (*terms, frame["wet"])])
    table = sensitivity(model, convert(frame), n_draws=4, n_samples=2048)
    np.testing.assert_allclose(values(table), np.tile(variances / variances.sum(), (2, 1)), atol=0.01)


def test_rows_keep_their_types():
    frame, seen = plant(20)[0].astype({"site": "category"}), []
    frame["day"] = frame["day"].dt.tz_localize("Asia/Tokyo")
    table = sensitivity(Formula(lambda rows: seen.append(rows.dtypes) or rows["heat"] + 20 * rows["wet"]), frame)
    assert seen[0].equals(frame.dtypes)
    assert (table["first_order"] <= table["total"]).all()


def test_dependent_rows_warn_and_few_independent_ones_do_not(model):
    random, total = np.random.default_rng(0), Formula(lambda x: x.sum(1))
    with pytest.warns(DataWarning, match="taken as independent.*'x0', 'x1', 'x2'\\."):
        sensitivity(total, np.c_[random.dirichlet([1, 1, 1], 100), random.random(100)], n_samples=64)
    frame = plant(100)[0]
    with pytest.warns(DataWarning, match="of 'heat'"):
        sensitivity(model, frame.assign(heat=frame["heat"] + 80 * (frame["site"] == "east")), n_samples=64, n_draws=0)
    for rows in 4, 8, 20:
        sensitivity(total, random.random((rows, 6)), n_samples=64)


def test_a_pipeline_has_the_indices_of_its_raw_columns():
    frame, y = plant(60)
    encoder = make_column_transformer((OneHotEncoder(), ["site"]), ("passthrough", ["heat", "wet"]))
    y = y - (frame["day"] - frame["day"].min()) / pd.Timedelta(days=50)
    inputs, shares = INPUTS | {"day": pd.Timestamp("2021-02-01")}, SHARES * [1, 1, 0, 1]
    table = sensitivity(make_pipeline(encoder, LinearRegression()).fit(frame, y), inputs, n_samples=2048)
    np.testing.assert_allclose(values(table), np.tile(shares / shares.sum(), (2, 1)), atol=0.005)


def test_a_dkgp_model_keeps_its_posterior_inside_a_pipeline_and_a_search():
    x, y, *_ = base(rows=30)
    plain = dkgp.GPRegressor(kernels.RBF(0.4, 1.0), noise_variance=0.01, optimize=False)
    piped = make_pipeline(FunctionTransformer(lambda rows: rows / 10), plain)
    search = GridSearchCV(piped, {"gpregressor__mean": ["constant"]}, cv=2).fit(10 * x, y)
    found = sensitivity(search, {0: (0, 10), 1: (0, 10)}, n_draws=8, n_samples=512)
    np.testing.assert_allclose(found, sensitivity(plain.fit(x, y), SQUARE, n_draws=8, n_samples=512), atol=1e-8)


def test_several_outputs_are_weighted_by_their_variances_unless_one_is_chosen():
    weights, sizes = np.random.default_rng(0).normal(size=(2, 3000)) * [[1], [2]], []
    curve = Formula(lambda x: sizes.append(len(x)) or x @ weights)
    for output, squares in (None, np.square(weights).sum(1)), (-2, np.square(weights[:, -2])):
        table = sensitivity(curve, SQUARE, output=output, n_samples=4096)
        np.testing.assert_allclose(values(table), np.tile(squares / squares.sum(), (2, 1)), atol=0.003)
    assert max(sizes) * 3000 <= 2**22


def test_an_output_is_chosen_by_name():
    x = base(rows=20)[0]
    fitted = dkgp.GPRegressor(kernels.Linear(), noise_variance=1e-4, optimize=False)
    fitted.fit(x, pd.DataFrame({"lift": x[:, 0], "drag": 3 * x[:, 1]}))
    np.testing.assert_allclose(sensitivity(fitted, SQUARE, output="drag")["total"], [0, 1], atol=0.003)
    np.testing.assert_allclose(sensitivity(fitted, SQUARE)["total"], [0.1, 0.9], atol=0.003)
    with pytest.raises(ValueError, match=r"output='drga' is not one of model's 2 output.*Did you mean 'drag'"):
        sensitivity(fitted, SQUARE, output="drga")


@pytest.mark.parametrize(
    "options",
    [{"likelihood": "poisson", "exposure": 2}, {"likelihood": "binomial", "exposure": 2}, {"warp": "log"}],
    ids=lambda options: next(iter(options.values())),
)
def test_draws_are_on_the_scale_of_predict(options):
    (x, f, *_), random = base(rows=40), np.random.default_rng(0)
    x = np.c_[x, random.integers(50, 100, 40)]
    y = np.exp(f) if "warp" in options else random.binomial(x[:, 2].astype(int), 1 / (1 + np.exp(-f)))
    fitted = dkgp.GPRegressor(max_iter=10, hyperparameters="point", **options).fit(x, y)
    draws = response_paths(fitted.posterior_, 1000, torch.Generator().manual_seed(0))(fitted.encode(x[:9]))
    np.testing.assert_allclose(draws.mean(0)[:, 0], fitted.predict(x[:9]), rtol=0.03)
    if options.get("likelihood") == "binomial":
        with pytest.raises(ValueError, match=r"inputs\[2\] is a tuple.*number of trials"):
            sensitivity(fitted, SQUARE | {2: (50, 100)})


def test_it_repeats_and_leaves_the_global_generators_alone(model):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (sensitivity(model, INPUTS, n_samples=64, n_draws=2, random_state=seed) for seed in (0, 0, 1))
    assert first.equals(again)
    assert not first.equals(other)
    assert torch.equal(before[0], torch.get_rng_state())
    np.testing.assert_array_equal(before[1], np.random.get_state()[1])


def test_a_list_of_two_numbers_warns_that_it_is_no_range(model):
    with pytest.warns(DataWarning, match=r"inputs\['heat'\] is a list.*the tuple \(20, 80\)"):
        sensitivity(model, INPUTS | {"heat": [20, 80]}, n_samples=64, n_draws=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"haet": (0, 1)}, ValueError, "inputs has the column 'haet', but model does not.*Did you mean 'heat'"),
        ({0: (0, 1)}, ValueError, "'heat' twice"),
        ({"heat": (80, 20)}, ValueError, r"inputs\['heat'\] is the range \(80, 20\), but low must be below high"),
        ({"heat": (20, 20)}, ValueError, "give one value"),
        ({"heat": (20, np.inf)}, ValueError, "not finite"),
        ({"heat": (np.nan, 1)}, ValueError, "not finite"),
        ({"heat": (1, 2, 3)}, ValueError, "tuple of 3"),
        ({"heat": ("low", "high")}, TypeError, "ends must be numbers"),
        ({"heat": ["low", "high"]}, ValueError, r"inputs\['heat'\] must hold numbers"),
        ({"heat": []}, ValueError, "is empty"),
        ({"heat": [(20, 80)]}, ValueError, "is nested"),
        ({"heat": None}, ValueError, r"inputs\['heat'\] is missing"),
        ({"heat": {"low": 20}}, TypeError, "must be a range"),
        ({"heat": stats.beta}, ValueError, "parameters are missing, invalid"),
        ({"heat": stats.norm(0, -1)}, ValueError, "parameters are missing, invalid"),
        ({"heat": stats.multivariate_normal([0, 0])}, TypeError, "must be a range"),
        ({"site": ("north", "east")}, ValueError, "that column is a category. Give a list"),
        ({"site": stats.norm()}, ValueError, "continuous law"),
        ({"site": ["north", "eastt"]}, ValueError, "level 'eastt'.*Did you mean 'east'"),
        ({"day": (0, 100)}, TypeError, "holds dates"),
        ({"heat": 50, "site": "east", "day": "2021-02-01", "wet": True}, ValueError, "No column of inputs varies"),
    ],
)
def test_bad_entries_are_refused(model, change, error, message):
    with pytest.raises(error, match=message):
        sensitivity(model, INPUTS | change)


def test_other_bad_arguments_are_refused(model):
    x, y, *_ = base(rows=20)
    line, frame = LinearRegression().fit(x, y), plant(20)[0]
    flat = dkgp.GPRegressor(optimize=False).fit(x, np.full(20, 0.1))
    for arguments, error, message in [
        ((model, {"heat": (20, 80)}), ValueError, r"inputs lacks the column\(s\) 'site', 'day', 'wet'"),
        ((model, frame.drop(columns="wet")), ValueError, r"inputs lacks the column\(s\) 'wet'"),
        ((model, frame[:1]), ValueError, "inputs has 1 row"),
        ((line, {"a": (0, 1), "b": (0, 1)}), ValueError, "use the positions 0 to 1"),
        ((line, np.ones((9, 3))), ValueError, "inputs has 3 column"),
        ((line, [(0, 1), (2, 3)]), TypeError, "list of ranges"),
        ((line, None), ValueError, "inputs must be 2D"),
        ((LogisticRegression().fit(x, y > 0), SQUARE), TypeError, "model is a classifier"),
        ((make_pipeline(dkgp.GPClassifier()), SQUARE), TypeError, "model is a classifier"),
        ((dkgp.GPRegressor(), SQUARE), NotFittedError, r"model \(GPRegressor\) is not fitted"),
        ((LinearRegression(), SQUARE), NotFittedError, "Call model.fit"),
        ((dkgp.GPRegressor, SQUARE), TypeError, "model is the class"),
        ((ishigami, CUBE), TypeError, "has no predict"),
        ((dkgp.GPRegressor(optimize=False).fit(*blots()), SQUARE), TypeError, "fitted to images"),
        ((flat, SQUARE), ValueError, "model predicts the same value"),
        ((Formula(lambda x: np.where(x[:, 0] > 0.9, np.nan, 1)), SQUARE), ValueError, "NaN or infinity"),
    ]:
        with pytest.raises(error, match=message):
            sensitivity(*arguments)
    for name, value in ("n_samples", 8), ("n_samples", "many"), ("n_draws", -1), ("random_state", -1), ("output", 1):
        with pytest.raises(ValueError, match=name):
            sensitivity(line, SQUARE, **{name: value})
