"""`fit(X, y, gradients=G)`, against a dense solve and known functions."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal
from sklearn.model_selection import cross_val_predict

import dkgp
from dkgp import infinite, kernels
from dkgp.exceptions import AccuracyWarning, TooLargeError

SCALES, VARIANCE = np.array([0.3, 500.0]), 2.0


def runs(rows, seed=0):
    """Inputs in very different units, a function of them, and its gradient."""
    x = np.random.default_rng(seed).random((rows, 2)) * [1, 1000]
    a, b = 4 * x[:, 0], x[:, 1] / 300
    return x, np.sin(a) * np.cos(b) + 3, np.column_stack([4 * np.cos(a) * np.cos(b), -np.sin(a) * np.sin(b) / 300])


X, Y, G = runs(8)
X_TEST, Y_TEST, G_TEST = runs(200, seed=1)
FRAME = pd.DataFrame(X, columns=["a", "b"])


def covariance(p, i, q, j):
    """The RBF kernel between rows that are values (index -1) or slopes in a column (Solak et al. 2002)."""
    gap = (p[:, None] - q) / SCALES**2
    k = VARIANCE * np.exp(-(gap**2 * SCALES**2).sum(-1) / 2)
    rows, columns = np.arange(len(p))[:, None], np.arange(len(q))
    left, right = (
        np.where(i[:, None] < 0, 1, -gap[rows, columns, i[:, None]]),
        np.where(j < 0, 1, gap[rows, columns, j]),
    )
    return k * (left * right + ((i[:, None] == j) & (j >= 0)) / SCALES[j] ** 2)


def dense(x, y, g, noise, query, column=-1):
    """The mean, the covariance and the log evidence."""
    run, of = np.nonzero(~np.isnan(g))
    p, i, values = np.vstack([x, x[run]]), np.r_[np.full(len(x), -1), of], np.r_[y, g[run, of]]
    j, unit = np.full(len(query), column), np.where(i < 0, 1, SCALES[i])
    whole, across = covariance(p, i, p, i) + np.diag(noise * (i < 0)), covariance(p, i, query, j)
    evidence = multivariate_normal(cov=whole * np.outer(unit, unit)).logpdf(values * unit) + np.log(unit).sum()
    solved = np.linalg.solve(whole, across)
    return solved.T @ values, covariance(query, j, query, j) - across.T @ solved, evidence


def fixed(noise=0.01, **options):
    options = {"mean": "zero", "optimize": False, "noise_variance": noise} | options
    return dkgp.GPRegressor(kernels.RBF(SCALES, VARIANCE), **options)


def quick(**options):
    return dkgp.GPRegressor(**{"kernel": kernels.RBF(), "hyperparameters": "point"} | options)


def rmse(model, x=X_TEST, y=Y_TEST):
    return np.sqrt(np.mean((model.predict(x) - y) ** 2))


PARTIAL = np.where(np.random.default_rng(2).random(G.shape) < 0.4, np.nan, G)


@pytest.mark.parametrize("noise", [0.0, 0.01])
@pytest.mark.parametrize("g", [G, PARTIAL, G * [1, np.nan]], ids=["whole", "partial", "one column"])
def test_fixed_hyperparameters_match_a_dense_solve(g, noise):
    model, query = fixed(noise).fit(X, Y, gradients=g), X_TEST[:6]
    mean, cov, evidence = dense(X, Y, g, noise, query)
    for found, wanted in zip(model.predict(query, return_cov=True, latent=True), (mean, cov), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-8, rtol=0)
    np.testing.assert_allclose(model.predict(query, return_std=True)[1] ** 2, cov.diagonal() + noise, atol=1e-8)
    assert model.log_marginal_likelihood_value_ == pytest.approx(evidence, abs=1e-6)
    slopes, stds = model.predict_gradient(query, return_std=True)
    for column, unit in enumerate(SCALES):
        mean, cov, _ = dense(X, Y, g, noise, query, column)
        np.testing.assert_allclose(slopes[:, column] * unit, mean * unit, atol=1e-8)
        np.testing.assert_allclose(stds[:, column] * unit, cov.diagonal() ** 0.5 * unit, atol=1e-7)


def test_a_run_is_left_out_with_its_slopes():
    found = fixed().fit(X, Y, gradients=PARTIAL).leave_one_out(latent=True)
    for i in range(len(X)):
        mean, cov, _ = dense(*(np.delete(one, i, 0) for one in (X, Y, PARTIAL)), 0.01, X[i : i + 1])
        np.testing.assert_allclose([found.mean[i], found.variance[i]], [mean[0], cov[0, 0]], atol=1e-8)


def test_later_values_are_added_exactly():
    model = fixed().fit(X[:5], Y[:5], gradients=G[:5]).partial_fit(X[5:], Y[5:])
    g = np.where(np.arange(8)[:, None] < 5, G, np.nan)
    np.testing.assert_allclose(model.predict(X_TEST), dense(X, Y, g, 0.01, X_TEST)[0], atol=1e-8)
    assert model.leave_one_out().mean.shape == (8,)


@pytest.mark.slow
def test_gradients_cut_the_default_models_error_and_its_intervals_hold():
    x, y, g = runs(12)
    model = dkgp.GPRegressor().fit(x, y, gradients=g)
    assert rmse(model) < rmse(dkgp.GPRegressor().fit(x, y)) / 8
    assert dkgp.metrics.coverage(model.predict_dist(X_TEST), Y_TEST) > 0.9
    assert model.lengthscales_.shape == (2,)
    assert "Derivative" in model.summary()


def test_the_values_and_each_columns_slopes_have_their_own_noise():
    (x, y, g), random = runs(50), np.random.default_rng(3)
    model = quick().fit(x, y + 0.1 * random.normal(size=50), gradients=g + [0.5, 0] * random.normal(size=(50, 2)))
    first, second = model.diagnostics_["gradient_noise_std"]
    assert (model.noise_variance_**0.5, first) == pytest.approx((0.1, 0.5), rel=0.3)
    assert second < 0.01 * g[:, 1].std()


def test_units_and_offsets_change_nothing():
    model = quick().fit(X * [1e-4, 50] + [0, 1e7], 1e3 * Y + 1e8, gradients=1e3 * G / [1e-4, 50])
    found = (model.predict(X_TEST * [1e-4, 50] + [0, 1e7]) - 1e8) / 1e3
    np.testing.assert_allclose(found, quick().fit(X, Y, gradients=G).predict(X_TEST), atol=1e-3)


def test_a_linear_mean_learns_from_slopes():
    options = {"kernel": kernels.RBF(SCALES, 1e-6), "optimize": False, "noise_variance": 1e-6, "mean": "linear"}
    model = dkgp.GPRegressor(**options).fit(X, X @ [2, -0.01], gradients=np.tile([2, -0.01], (8, 1)))
    np.testing.assert_allclose(model.predict([[5.0, 0]]), 10, atol=1e-3)
    np.testing.assert_allclose([one[0] for one in model.coefficients_.values()], [2, -0.01], rtol=1e-4)


def test_slopes_go_through_a_warp_by_the_chain_rule():
    warped = quick(warp="log").fit(X, np.exp(Y), gradients=G * np.exp(Y)[:, None])
    plain = quick().fit(X, Y, gradients=G)
    np.testing.assert_allclose(np.log(warped.predict_dist(X_TEST).quantile(0.5)), plain.predict(X_TEST), atol=1e-4)


def test_each_output_has_its_own_gradients():
    both = fixed().fit(X, np.column_stack([Y, -Y]), gradients=np.stack([G, -PARTIAL], -1)).predict(X_TEST)
    np.testing.assert_allclose(both.T, [s * dense(X, Y, g, 0.01, X_TEST)[0] for s, g in [(1, G), (-1, PARTIAL)]])


@pytest.mark.parametrize(
    "given",
    [
        pd.DataFrame(G, columns=["a", "b"])[["b"]],
        {"b": G[:, 1]},
        pd.Series(G[:, 1], name="b"),
        {-1: G[:, 1].tolist()},
        (G * [np.nan, 1]).tolist(),
    ],
)
def test_named_and_nested_gradients_are_read_as_an_array_is(given):
    wanted = dense(X, Y, G * [np.nan, 1], 0.01, X_TEST)[0]
    np.testing.assert_allclose(fixed().fit(FRAME, Y, gradients=given).posterior_.mean(X_TEST), wanted, atol=1e-8)


def test_a_table_with_a_category_a_gap_and_a_row_of_no_weight():
    (x, y, g), weights = runs(14), np.arange(14) > 0
    table = pd.DataFrame({"kind": list("pq") * 7, "a": x[:, 0], "b": np.where(np.arange(14) == 3, np.nan, x[:, 1])})
    g, y = np.column_stack([np.full(14, np.nan), g]), y + (table.kind == "p").to_numpy()
    model = quick().fit(table, y, weights, gradients=np.where(weights[:, None], g, [np.nan, 1e9, 0]))
    np.testing.assert_allclose(model.predict(table), quick().fit(table[1:], y[1:], gradients=g[1:]).predict(table))
    np.testing.assert_allclose(model.predict_gradient(table[4:])[:, 1], g[4:, 1], atol=0.1)
    with pytest.raises(ValueError, match=r"'kind'.*category.*no slope"):
        quick().fit(table, y, gradients=np.nan_to_num(g))


def test_cross_validation_splits_the_gradients_with_the_rows():
    found = cross_val_predict(fixed(), X, Y, cv=8, params={"gradients": G})
    np.testing.assert_allclose(found, fixed().fit(X, Y, gradients=G).leave_one_out().mean, atol=1e-8)


def test_unknown_gradients_give_the_plain_gp():
    np.testing.assert_array_equal(fixed().fit(X, Y, gradients=G * np.nan).predict(X), fixed().fit(X, Y).predict(X))


def test_components_add_up():
    model = quick(kernel=kernels.Sum(a=kernels.RBF(columns=0), b=kernels.RBF()), max_iter=5).fit(X, Y, gradients=G)
    parts = model.predict_components(X_TEST)
    assert list(parts) == ["mean", "a", "b"]
    np.testing.assert_allclose(sum(one.mean for one in parts.values()), model.predict(X_TEST), atol=1e-6)


def test_a_warm_start_and_a_checkpoint_see_new_gradients(tmp_path):
    model = quick(warm_start=True).fit(X, Y, gradients=G * [1, np.nan])
    assert rmse(model.fit(X, Y, gradients=G)) == pytest.approx(rmse(quick().fit(X, Y, gradients=G)), rel=0.1)
    assert rmse(model.fit(X, Y)) > 0.1
    quick(checkpoint=tmp_path / "fit").fit(X, Y, gradients=G)
    with pytest.raises(ValueError, match="gradients"):
        quick(checkpoint=tmp_path / "fit").fit(X, Y, gradients=PARTIAL)


RELU_NTK = kernels.NTK(infinite.Sequential(infinite.Dense(1.2, 0.3), infinite.ReLU(), infinite.Dense()))


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({}, G[:, 0], r"shape \(8, 1\), but must be \(8, 2\)"),
        ({}, G[:7], r"shape \(7, 2\), but must be \(8, 2\)"),
        ({}, G.T, r"shape \(2, 8\)"),
        ({}, np.stack([G, G], -1), r"must be \(8, 2, 1\)"),
        ({}, G * np.inf, "gradients.*infinity"),
        ({}, {"c": G[:, 0]}, "column 'c', but X has 'a'"),
        ({}, {"a": G[:3, 0]}, r"gradients\['a'\] has shape"),
        ({"kernel": kernels.Matern(0.5)}, G, "column 'a'.*cusp"),
        ({"kernel": kernels.RBF() + kernels.Matern(0.5, columns="b")}, G, "column 'b'.*cusp"),
        ({"kernel": RELU_NTK}, G, "cusp"),
        ({"likelihood": "student_t"}, G, "gradients cannot be combined with a likelihood"),
        ({"inference": "sparse"}, G, "gradients cannot be combined with an inference"),
        ({"monotonic": {"a": 1}}, G, "monotonic cannot be combined with gradients"),
    ],
)
def test_bad_gradients_are_refused(options, given, message):
    with pytest.raises(ValueError, match=message):
        quick(**options).fit(FRAME, Y, gradients=given)


def test_gradients_that_contradict_the_values_are_announced():
    x, y, g = runs(20)
    with pytest.warns(AccuracyWarning, match="gradients disagree with y"):
        quick(max_iter=30).fit(x, y, gradients=-g)


def test_other_families_and_too_many_slopes_are_refused():
    with pytest.raises(ValueError, match=r"DeepKernelRegressor cannot learn from gradients\. Use GPRegressor"):
        dkgp.DeepKernelRegressor().fit(X, Y, gradients=G)
    x = np.random.default_rng(0).random((3000, 200))
    with pytest.raises(TooLargeError, match="600,000 slopes"):
        quick().fit(x, x[:, 0], gradients=x)
