"""What is particular to the exact GP. The contract suite has what it shares with every family."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

from dkgp import GPRegressor, kernels
from dkgp.exceptions import AccuracyWarning, DataWarning, TooLargeError
from tests.problems import base, dense_gp

X, Y, X_TEST, Y_TEST = base()


@given(
    seed=st.integers(0, 1000),
    rows=st.sampled_from([1, 2, 30, 400]),
    nu=st.sampled_from([0.5, 1.5, 2.5]),
    mean=st.sampled_from(["zero", "constant"]),
    standardize=st.booleans(),
    per_row=st.booleans(),
)
def test_fixed_hyperparameters_match_a_dense_solve(seed, rows, nu, mean, standardize, per_row):
    x, y, query, _ = base(seed, rows)
    x, y, query = 50 * x + 7, 3 * y + 2, np.vstack([50 * query[:5] + 7, 50 * x[:2] + 7])
    noise = np.linspace(0.01, 0.1, rows) if per_row else 0.03
    model = GPRegressor(
        kernels.Matern(nu, [12, 20], 5.0), mean=mean, noise_variance=0.03, optimize=False, standardize=standardize
    )
    model.fit(x, y, noise_variance=noise if per_row else None)
    kernel, level = 5.0 * sk.Matern([12, 20], nu=nu), 0 if mean == "zero" else y.mean()
    expected = [*dense_gp(kernel, x, y, noise, query, level)]
    if mean == "constant":  # its error adds to the covariance alone
        width = 2 * (y.std() or max(1, abs(level)))
        expected[1] = dense_gp(kernel + sk.ConstantKernel(width**2), x, y, noise, query, level)[1]
    got = *model.predict(query, return_cov=True, latent=True), model.log_marginal_likelihood_value_
    for ours, reference in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, reference, atol=1e-8, rtol=0)
    assert model.n_iter_ == model.diagnostics_["jitter"] == 0
    assert model.diagnostics_["residual"] < 1e-10


def test_partial_fit_extends_the_factor_and_equals_a_whole_fit(monkeypatch):
    def make():
        return GPRegressor(kernels.RBF(0.3, 1.0), mean="zero", noise_variance=0.01, optimize=False)

    weights, noise = np.linspace(0.5, 2, 60), np.linspace(0.01, 0.03, 60)
    whole, parts = (
        make().fit(X, Y, weights, noise_variance=noise),
        make().fit(X[:50], Y[:50], weights[:50], noise_variance=noise[:50]),
    )
    sizes, original = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda a, **k: sizes.append(len(a)) or original(a, **k))
    parts.partial_fit(X[50:], Y[50:], weights[50:], noise[50:])
    assert sizes == [10]
    np.testing.assert_allclose(
        parts.predict(X_TEST, True, latent=True), whole.predict(X_TEST, True, latent=True), atol=1e-9
    )
    assert parts.log_marginal_likelihood_value_ == pytest.approx(whole.log_marginal_likelihood_value_, abs=1e-8)


@pytest.mark.parametrize("latent", [False, True])
def test_leave_one_out_equals_refitting(latent):
    def make():
        return GPRegressor(kernels.RBF(0.3, 1.0), mean="zero", noise_variance=[0.01, 0.04], optimize=False)

    x, y = np.vstack([X[:14], X[:1]]), np.column_stack([Y, Y**2])[:15]
    got = make().fit(x[:10], y[:10]).partial_fit(x[10:], y[10:]).leave_one_out(latent)
    for row in range(15):
        expected = make().fit(np.delete(x, row, 0), np.delete(y, row, 0)).predict(x[[row]], True, latent=latent)
        np.testing.assert_allclose([got.mean[[row]], got.std[[row]]], expected, atol=1e-9)


def test_the_evidence_reached_is_scikit_learns_best():
    reference = GaussianProcessRegressor(
        1.0 * sk.Matern([1, 1], nu=2.5) + sk.WhiteKernel(), n_restarts_optimizer=3, random_state=0
    )
    best = reference.fit(X, Y).log_marginal_likelihood_value_
    assert best - 0.2 < GPRegressor(mean="zero").fit(X, Y).log_marginal_likelihood_value_ < best + 1e-6


def test_optimize_false_keeps_the_kernel_and_learns_the_noise():
    model = GPRegressor(kernels.RBF(0.35, 2.0), optimize=False).fit(X, Y)
    np.testing.assert_allclose([*model.lengthscales_, model.kernel_.variance.item()], [0.35, 0.35, 2.0], rtol=1e-15)
    assert model.noise_variance_**0.5 == pytest.approx(0.1, rel=0.25)
    assert model.kernel_.raw_lengthscale.requires_grad


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_row_1_plain_noisy_data(seed, dtype):
    x, y, x_test, y_test = base(seed)
    model = GPRegressor(dtype=dtype).fit(x, y)
    assert model.score(x_test, y_test) > 0.95
    assert 0.06 < model.noise_variance_**0.5 < 0.15


@pytest.mark.parametrize("dtype", [None, torch.float32])
@pytest.mark.parametrize(("start", "unit"), [(1.7e9, 1), (1_700_000_000 * 10**9, 10**9)])
def test_row_4_timestamps(start, unit, dtype):
    elapsed = 30 * np.arange(120)
    t, y = (start + unit * elapsed)[:, None], np.sin(elapsed / 300)
    assert np.sqrt(np.mean((GPRegressor(dtype=dtype).fit(t[::2], y[::2]).predict(t[1::2]) - y[1::2]) ** 2)) < 0.02


@pytest.mark.parametrize(
    "convert", [np.float32, lambda t: torch.tensor(t).float(), lambda t: pd.DataFrame(t).astype("float32")]
)
def test_row_4_float32_timestamps_warn(convert):
    with pytest.warns(DataWarning, match="float32.*only 29 distinct values"):
        GPRegressor().fit(convert(1.7e9 + 30 * np.arange(120)[:, None]), np.sin(np.arange(120) / 10))


def test_row_6_zero_noise_with_conflicting_repeats_warns():
    with pytest.warns(AccuracyWarning, match="raise noise_variance"):
        GPRegressor(noise_variance=0.0).fit(np.tile(X[:20], (2, 1)), Y[:40])


def test_exact_copies_of_rows_do_not_pull_the_noise_to_zero():
    x, y, x_test, y_test = base(rows=120, noise=0.3)
    model = GPRegressor().fit(np.vstack([x, x[:60]]), np.append(y, y[:60]))
    assert model.noise_variance_**0.5 == pytest.approx(0.3, rel=0.2)
    assert model.score(x_test, y_test) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float32"}, {"noise_variance": 0.0}, {"kernel": kernels.RBF()}], ids=str
)
def test_row_7_dense_nearly_noiseless_data(options):
    x, query = np.linspace(0, 1, 300, dtype=np.float32)[:, None], np.linspace(0, 1, 200, dtype=np.float32)[:, None]
    model = GPRegressor(**options).fit(x, np.sin(5 * x[:, 0]))
    for latent in False, True:
        mean, std = model.predict(query, return_std=True, latent=latent)
        assert (std > 0).all()
        np.testing.assert_allclose(
            np.diag(model.predict(query, return_cov=True, latent=latent)[1]), std**2, rtol=1e-6, atol=1e-14
        )
        np.testing.assert_allclose(model.sample_y(query, 3, latent=latent).T - mean, 0, atol=0.05)
    np.testing.assert_allclose(mean, np.sin(5 * query[:, 0]), atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_row_11_many_irrelevant_columns(seed):
    x = np.random.default_rng(seed).uniform(size=(580, 100))
    y = np.sin(4 * x[:, 0]) + x[:, 1]
    model = GPRegressor().fit(x[:80], y[:80])
    assert model.score(x[80:], y[80:]) > 0.95
    assert set(np.argsort(model.lengthscales_)[:2]) == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "columns", "function"),
    [
        (150, 1, lambda x: np.sin(120 * x[:, 0])),
        (200, 6, lambda x: np.sin(30 * x[:, 3])),
        (300, 5, lambda x: 3 * x[:, 1] + 0.4 * np.sin(35 * x[:, 0])),
        (400, 2, lambda x: 2 * x[:, 0] + 0.5 * np.sin(25 * x[:, 0]) * np.cos(25 * x[:, 1])),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_the_guard_finds_detail_that_a_smooth_optimum_calls_noise(rows, columns, function, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(rows, columns))
    assert GPRegressor().fit(x, function(x) + 0.05 * rng.normal(size=rows)).noise_variance_ ** 0.5 < 0.08


@pytest.mark.slow
def test_a_large_fit_warms_up_on_a_subset_and_ends_on_all_rows():
    model = GPRegressor().fit(*base(rows=1400)[:2])
    stages = [record["stage"] for record in model.history_]
    assert (stages[0], stages[-1]) == ("start 1, 800 rows", "start 1")
    assert model.noise_variance_**0.5 == pytest.approx(0.1, rel=0.05)


def test_real_data_has_honest_intervals():
    x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    model = GPRegressor().fit(x[:300], y[:300])
    low, high = model.predict_dist(x[300:]).interval(0.95)
    assert model.score(x[300:], y[300:]) > 0.45
    assert 0.9 <= np.mean((low < y[300:]) & (y[300:] < high)) <= 0.99


def test_the_order_of_the_rows_does_not_matter():
    np.testing.assert_array_equal(
        GPRegressor().fit(X, Y).lengthscales_, GPRegressor().fit(X[::-1], Y[::-1]).lengthscales_
    )


def test_attributes_follow_the_latest_fit():
    model = GPRegressor().fit(pd.DataFrame(X, columns=["a", "b"]), np.column_stack([Y, Y**2]))
    assert (model.lengthscales_.shape, model.noise_variance_.shape, len(model.kernel_)) == ((2, 2), (2,), 2)
    model.set_params(kernel=kernels.RBF() + kernels.Linear(), warm_start=True).fit(X, Y)
    assert not hasattr(model, "lengthscales_")
    assert not hasattr(model, "feature_names_in_")


def test_an_exact_fit_that_cannot_fit_in_memory_is_refused():
    with pytest.raises(TooLargeError, match=r"1,000,000 rows needs about 16,000.0 GB.*subset"):
        GPRegressor(inference="exact").fit(np.zeros((10**6, 1)), np.zeros(10**6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": "constnt"}, "Did you mean 'constant'"),
        ({"mean": 3.0}, "mean must be"),
        ({"inference": "magic"}, "inference='magic' is not an option"),
        ({"likelihood": "cauchy"}, "likelihood='cauchy' is not an option"),
        ({"n_inducing": 0}, "n_inducing must be at least 1"),
        ({"noise_variance": -1}, "noise_variance must not be negative"),
        ({"noise_variance": np.ones(60)}, r"call fit\(X, y, noise_variance"),
        ({"kernel": sk.RBF()}, "scikit-learn's kernels"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        GPRegressor(**options).fit(X, Y)


def test_the_history_never_rises_within_a_set_of_rows():
    assert pd.Series(GPRegressor().fit(X, np.sin(40 * X[:, 0])).history_.loss).is_monotonic_decreasing


@pytest.mark.slow
def test_an_unseen_level_is_predicted_as_another_of_its_kind():
    covered = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        effects, level = 2 * rng.normal(size=7), rng.integers(6, size=60)
        frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "site": [f"site {i}" for i in level]})
        model = GPRegressor().fit(frame, Y + effects[level])
        low, high = model.predict_dist(frame[:1].assign(site="new")).interval(0.95)
        covered.append(low < Y[0] + effects[6] < high)
    assert np.ptp(model.lengthscales_[2:]) < 1e-9
    assert np.mean(covered) >= 0.8


def test_mistakes_get_a_remedy():
    with pytest.raises(ValueError, match=r"kernel=Matern\(\)"):
        GPRegressor().set_params(kernel__nu=0.5)
    with pytest.raises(TypeError, match="Call the class"):
        GPRegressor(kernels.RBF).fit(X, Y)
    with pytest.raises(TypeError, match="pass variance="):
        2 * kernels.RBF()
    with pytest.raises(ValueError, match="no value for it"):
        kernels.Periodic(fixed="period")
