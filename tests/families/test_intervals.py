"""The check that a fit makes of its own intervals."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import dkgp
from dkgp import GPRegressor, metrics
from dkgp.exceptions import AccuracyWarning
from tests.problems import base

slow = partial(pytest.param, marks=pytest.mark.slow)

LAWS = {
    "gaussian": lambda f, x, rng: f + 0.3 * rng.normal(size=len(f)),
    "lognormal": lambda f, x, rng: np.exp(f + 0.7 * rng.normal(size=len(f))),
    "left skew": lambda f, x, rng: f - rng.exponential(size=len(f)),
    "amounts": lambda f, x, rng: rng.gamma(rng.poisson(np.exp(f / 2 - 1.2))),
    "mostly zeros": lambda f, x, rng: rng.negative_binomial(0.15, 0.15 / (0.15 + np.exp(f / 2))),
    "dispersed": lambda f, x, rng: rng.negative_binomial(4, 4 / (4 + np.exp(3.5 + f))),
    "poisson": lambda f, x, rng: rng.poisson(np.exp(f - 0.5)),
    "varying": lambda f, x, rng: f + (0.05 + 0.7 * x**2) * rng.normal(size=len(f)),
    "shares": lambda f, x, rng: rng.beta(3 * expit(2 * f), 3 * expit(-2 * f)).clip(1e-6, 1 - 1e-6),
    "heavy": lambda f, x, rng: f + 0.2 * rng.standard_t(2, size=len(f)),
    "limit": lambda f, x, rng: np.minimum(f + 0.5 * rng.normal(size=len(f)), 0.4),
}


def draw(law, rows=300, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(size=(rows, 2)), columns=["dose", "age"])
    return X, LAWS[law](np.sin(6 * X.age.to_numpy()), X.dose.to_numpy(), rng).astype(float)


def warning(model, X, y, **arguments):
    """The one warning of a fit."""
    with pytest.warns(AccuracyWarning) as caught:
        model.fit(X, y, **arguments)
    assert [str(one.message) for one in caught] == model.warnings_
    (text,) = model.warnings_
    return text


@pytest.mark.parametrize("inference", ["exact", "sparse", "iterative", "vecchia"])
def test_the_coverage_is_that_of_leave_one_out(inference):
    X, y = draw("gaussian", 120)
    model = GPRegressor(inference=inference).fit(X, y)
    assert model.diagnostics_["left_out_coverage"] == pytest.approx(metrics.coverage(model.leave_one_out(), y))
    assert model.diagnostics_["outliers"] == 0


@pytest.mark.slow
def test_the_coverage_of_counts_is_that_of_their_whole_intervals():
    X, y = draw("poisson", 150)
    model = GPRegressor(likelihood="poisson").fit(X, y)
    low, high = model.leave_one_out().interval(0.95)
    assert model.diagnostics_["left_out_coverage"] == pytest.approx(np.mean((low <= y) & (y <= high)))


@pytest.mark.parametrize(
    ("law", "remedy"),
    [
        ("lognormal", "warp='log', or likelihood='gamma'"),
        ("amounts", "likelihood='tweedie'"),
        ("mostly zeros", "likelihood='negative_binomial', or likelihood='tweedie'"),
        ("varying", "likelihood='heteroscedastic'"),
        ("shares", "likelihood='beta'"),
        ("heavy", "likelihood='student_t'"),
        ("limit", "fit(..., censored=...)"),
        ("left skew", "dkgp.conformalize with held-out rows"),
    ],
)
def test_the_remedy_fits_the_symptom(law, remedy):
    text = warning(GPRegressor(), *draw(law))
    assert text.endswith(f"{remedy}.")
    assert ("student_t" in text) == (law == "heavy")


def test_the_failing_part_is_named_with_its_measured_coverage():
    X, y = draw("varying")
    text = warning(model := GPRegressor(), X, y)
    low, high = model.leave_one_out().interval(0.95)
    top = X.dose > X.dose.quantile(0.75)
    assert f"only {np.mean(((low <= y) & (y <= high))[top]):.0%} of the targets where dose is from 0.7" in text


def test_a_pile_of_zeros_is_no_set_of_outliers():
    warning(model := GPRegressor(), *draw("mostly zeros", seed=1))
    assert model.diagnostics_["outliers"] <= 3


@pytest.mark.slow
@pytest.mark.parametrize("replicated", [True, False])
def test_counts_that_scatter_more_than_poisson(replicated):
    X, y = draw("dispersed", 160)
    X = X[["age"]].round(1) if replicated else X
    assert warning(GPRegressor(likelihood="poisson"), X, y).endswith("likelihood='negative_binomial'.")
    assert GPRegressor(likelihood="negative_binomial").fit(X, y).diagnostics_["left_out_coverage"] > 0.91


@pytest.mark.parametrize(
    ("law", "options"),
    [
        ("lognormal", {"warp": "log"}),
        slow("amounts", {"likelihood": "tweedie"}),
        slow("shares", {"likelihood": "beta"}),
        slow("varying", {"likelihood": "heteroscedastic"}),
    ],
)
def test_following_the_advice_ends_the_warning(law, options):
    assert 0.91 < GPRegressor(**options).fit(*draw(law, 200)).diagnostics_["left_out_coverage"] < 0.995


@pytest.mark.slow
def test_censored_rows_are_no_readings_and_exposures_are_each_rows_own():
    X, y = draw("gaussian", 200)
    limit = np.random.default_rng(1).normal(-0.5, 0.5, 200)
    model = GPRegressor().fit(X, np.minimum(y, limit), censored=y > limit)
    assert 0.92 < model.diagnostics_["left_out_coverage"] < 0.98
    X["years"] = np.exp(np.random.default_rng(2).normal(2, 1, 200))
    claims = np.random.default_rng(3).poisson(X.years * np.exp(np.sin(6 * X.age)))
    assert GPRegressor(likelihood="poisson", exposure="years").fit(X, claims).diagnostics_["left_out_coverage"] > 0.92


def test_advice_suits_the_estimator_and_its_options():
    X, y = draw("lognormal", 200)
    assert warning(dkgp.LaplaceRegressor(max_iter=30), X, y).endswith("Try warp='log'.")
    assert "likelihood='gamma' with inference='auto'" in warning(GPRegressor(inference="exact"), X, y)
    assert "warp" not in warning(GPRegressor(), X, y - 1)
    assert "warp='log'" not in warning(GPRegressor(warp="log"), X, np.exp(draw("left skew", 200)[1]))
    assert "leave it as None" in warning(GPRegressor(noise_variance=0.01), *_replicated())


def _replicated():
    X, y = draw("gaussian")
    return X[["age"]].round(1), y


def test_a_model_that_is_held_fixed_records_its_coverage_and_warns_only_of_the_targets():
    fixed = GPRegressor(noise_variance=0.01, optimize=False)
    assert fixed.fit(*_replicated()).diagnostics_["left_out_coverage"] < 0.6
    assert "'tweedie'" in warning(GPRegressor(optimize=False), *draw("amounts"))


def test_one_warning_names_the_output():
    (X, plain), skewed = draw("gaussian"), draw("lognormal")[1]
    assert warning(GPRegressor(), X, np.c_[plain, skewed, skewed]).startswith("Output 1: ")


@pytest.mark.parametrize(
    "make",
    [
        partial(dkgp.DeepKernelRegressor, max_iter=12),
        partial(dkgp.DeepKernelMachineRegressor, max_iter=10, n_inducing=20),
        partial(dkgp.DeepKernelProcessRegressor, max_iter=8, n_inducing=20, n_draws=4, n_samples=2),
    ],
)
@pytest.mark.slow
def test_the_deep_families_check_themselves(make):
    text = warning(make(), *draw("amounts", 200))
    assert "of the targets are 0" in text
    assert ("'tweedie'" in text) == ("likelihood" in make().get_params())
    assert make().fit(*draw("gaussian", 200)).diagnostics_["left_out_coverage"] > 0.87


@pytest.mark.slow
def test_sound_fits_raise_no_alarm():
    coverages = [
        GPRegressor().fit(*base(seed, rows, noise)[:2]).diagnostics_["left_out_coverage"]
        for seed in range(6)
        for rows, noise in [(25, 0.1), (80, 0.5), (250, 0.1)]
    ]
    assert np.mean(coverages) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize(
    "function",
    [lambda x: np.exp(4 * x.sum(1)), lambda x: np.maximum(x.sum(1) - 1, 0), lambda x: (x.sum(1) > 1) + x[:, 0]],
)
def test_a_function_with_no_noise_raises_no_alarm(function):
    x = base(0, 80)[0]
    assert GPRegressor().fit(x, function(x)).diagnostics_["left_out_coverage"] > 0.88


def test_a_trifling_miss_on_many_rows_raises_no_alarm():
    rng = np.random.default_rng(0)
    x = rng.integers(30, size=(20_000, 1)) / 30
    y = np.sin(6 * x[:, 0]) + (0.9 + 0.2 * x[:, 0]) * rng.standard_t(12, size=len(x))
    assert GPRegressor(inference="vecchia").fit(x, y).diagnostics_["left_out_coverage"] == pytest.approx(0.95, abs=0.02)


def test_neither_order_nor_copies_nor_a_table_of_frequencies_change_the_verdict():
    X, y = draw("varying")
    order = np.random.default_rng(0).permutation(600) % 300
    assert warning(GPRegressor(), X.iloc[order], y[order]).startswith("On 300 rows")
    rng = np.random.default_rng(0)
    x = rng.integers(10, size=3000)
    rows, counts = np.unique(np.c_[x, np.round(x + 3 * rng.normal(size=3000))], axis=0, return_counts=True)
    model = GPRegressor().fit(rows[:, :1], rows[:, 1], sample_weight=counts)
    assert model.diagnostics_["left_out_coverage"] == pytest.approx(0.95, abs=0.02)


def test_a_quiet_part_shows_that_the_noise_varies():
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, 130)[:, None]
    y = np.sin(6 * x[:, 0]) + np.where(x[:, 0] < 0.25, 0.02, 0.4) * rng.normal(size=130)
    text = warning(GPRegressor(), x, y)
    assert "far too wide where x0 is from 0" in text
    assert "'heteroscedastic'" in text


def test_truths_below_a_censored_zero_raise_no_alarm():
    X, y = draw("gaussian", 150)
    assert GPRegressor().fit(X, y.clip(0), censored=-1 * (y < 0)).warnings_ == []


def test_dispersed_successes_are_sent_to_an_effect_for_each_row():
    (X, f), rng = draw("gaussian", 120), np.random.default_rng(1)
    X, y = X.assign(trials=200), rng.binomial(200, expit(f + 0.5 * rng.normal(size=120)))
    options = {"likelihood": "binomial", "exposure": "trials"}
    assert "kernels.Group" in warning(GPRegressor(dkgp.kernels.Linear(), **options), X, y)
    mended = GPRegressor(dkgp.kernels.Matern() + dkgp.kernels.Group("row"), **options).fit(X.assign(row=X.index), y)
    assert mended.diagnostics_["left_out_coverage"] > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_nested_groups_of_counts_raise_no_alarm(seed):
    rng, brood = np.random.default_rng(seed), np.repeat(np.arange(90), 2)
    y = rng.poisson(np.exp(2 + rng.normal(size=90)[brood] + rng.normal(0, 0.5, 30)[brood // 3]))
    kernel = dkgp.kernels.Group(0) + dkgp.kernels.Group(1)
    assert GPRegressor(kernel, likelihood="poisson").fit(np.c_[brood, brood // 3], y).warnings_ == []


def test_pure_noise_raises_no_alarm():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        assert GPRegressor(dkgp.kernels.Linear()).fit(np.ones((200, 1)), rng.normal(size=200)).warnings_ == []
