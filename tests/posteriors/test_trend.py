"""The uncertainty of a constant or linear mean, against universal kriging by a dense solve."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import dkgp
from dkgp import kernels

NOISE = 0.2


def table(rows=40, seed=0):
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.uniform(size=rows), 30 + 8 * rng.normal(size=rows)])
    return x, 0.4 * x[:, 1] + np.sin(6 * x[:, 0]) + NOISE**0.5 * rng.normal(size=rows)


X, Y = table()
QUERY = np.array([[0.5, 30], [0.2, 400], [3.0, 25], [0.9, 20]])


def rbf(a, b):
    return np.exp(-((a[:, :1] - b[:, 0]) ** 2) / 2 / 0.25**2)


def fitted(mean, x=X, y=Y, **options):
    kernel = kernels.RBF(0.25, 1.0, columns=0, fixed=["lengthscale", "variance"])
    options |= {"inference": "vecchia"} if "n_neighbors" in options else {}
    return dkgp.GPRegressor(kernel, mean=mean, noise_variance=NOISE, **options).fit(x, y)


def kriging(mean, x=X, y=Y, query=QUERY):
    """Means and covariance under the documented prior, which is centred on the fit to X and Y; and the slopes'."""
    width = Y.std() * np.array([2.0, 5.0, 5.0] if mean == "linear" else [2.0])

    def design(a):
        return np.column_stack([np.ones(len(a)), (a - X.mean(0)) / X.std(0)])[:, : len(width)]

    def kernel(a, b):
        return rbf(a, b) + design(a) * width**2 @ design(b).T

    solved = np.linalg.solve(rbf(X, X) + NOISE * np.eye(len(X)), design(X))
    best = np.linalg.solve(design(X).T @ solved, solved.T @ Y)
    weights = np.linalg.solve(kernel(x, x) + NOISE * np.eye(len(x)), kernel(x, query))
    of_slopes = np.linalg.inv(design(X).T @ solved + np.diag(width**-2))
    means = design(query) @ best + weights.T @ (y - design(x) @ best)
    return means, kernel(query, query) - kernel(query, x) @ weights, best, of_slopes


SOLVERS = {
    "exact": {},
    "iterative": {},
    "vecchia": {"n_neighbors": 40},
    "full scale": {"n_neighbors": 40, "n_inducing": 15},
    "mixed": {},
    "sparse": {"inducing_points": X},
    "variational": {"inducing_points": X, "max_iter": 5},
}


@pytest.mark.parametrize("mean", ["constant", "linear"])
@pytest.mark.parametrize("inference", SOLVERS)
@pytest.mark.filterwarnings("ignore:.*each left out")  # a constant mean misses the slope
def test_predictions_are_universal_kriging(inference, mean):
    model = fitted(mean, inference=inference, **SOLVERS[inference])
    got, (means, covariance, *_) = model.predict_dist(QUERY, joint=True, latent=True), kriging(mean)
    scale, few_points = np.sqrt(covariance.diagonal()), (inference, mean) == ("full scale", "linear")
    assert_allclose((got.mean - means) / scale, 0, atol=0.1)
    assert_allclose((got.covariance - covariance) / np.outer(scale, scale), 0, atol=0.15 if few_points else 0.02)
    assert_allclose(model.predict_dist(QUERY, latent=True).variance, got.variance, rtol=1e-6)


@pytest.mark.parametrize("inference", SOLVERS)
def test_slopes_are_generalised_least_squares(inference):
    got = fitted("linear", inference=inference, **SOLVERS[inference]).coefficients_
    *_, best, covariance = kriging("linear")
    errors = np.sqrt(covariance.diagonal()[1:]) / X.std(0)
    assert list(got) == ["x0", "x1"]
    assert_allclose([one[1] for one in got.values()], errors, rtol=0.01)
    assert_allclose(([one[0] for one in got.values()] - best[1:] / X.std(0)) / errors, 0, atol=0.1)


@pytest.mark.parametrize("mean", ["constant", "linear"])
@pytest.mark.parametrize("inference", ["sparse", "variational"])
def test_points_that_cannot_interpolate_the_mean_still_give_its_error(inference, mean, tmp_path):
    def fit(inference):
        line = kernels.Linear(0.1, columns=1, fixed="variance")
        return dkgp.GPRegressor(line, mean=mean, noise_variance=0.7, inference=inference, optimize=False).fit(X, Y)

    dkgp.save(fit(inference), tmp_path / "model")
    got, expected = (one.predict(QUERY, True, latent=True)[1] for one in (dkgp.load(tmp_path / "model"), fit("exact")))
    assert_allclose(got, expected, rtol=1e-3)


def test_weighted_slopes_are_weighted_least_squares():
    weights, nothing = 1 + 9 * (np.sin(6 * X[:, 0]) > 0), kernels.RBF(1.0, 1e-9, fixed=["lengthscale", "variance"])
    model = dkgp.GPRegressor(nothing, mean="linear").fit(X, Y, sample_weight=weights)
    best = np.linalg.lstsq(np.c_[np.ones(40), X] * weights[:, None] ** 0.5, Y * weights**0.5)[0]
    assert_allclose([one[0] for one in model.coefficients_.values()], best[1:], rtol=1e-3)


def test_rows_that_become_neighbours_update_the_slopes():
    (x, y), model = table(20, seed=1), fitted("linear", n_neighbors=60)
    x[:, 1], y = 10 * x[:, 1], y + 3.6 * x[:, 1]
    mean, std = model.partial_fit(x[:5], y[:5]).partial_fit(x[5:], y[5:]).predict(QUERY, return_std=True, latent=True)
    means, covariance, *_ = kriging("linear", np.vstack([X, x]), np.r_[Y, y])
    assert_allclose(mean, means, atol=0.05)
    assert_allclose(std**2, covariance.diagonal(), rtol=2e-3)


@pytest.mark.parametrize("inference", ["exact", "iterative", "mixed"])
def test_added_rows_update_the_slopes_and_survive_a_file(inference, tmp_path):
    x, y = np.array([[0.3, 300], [0.6, -200]]), np.array([110.0, -70.0])
    model = fitted("linear", inference=inference)
    before = model.coefficients_["x1"]
    dkgp.save(model.partial_fit(x, y), tmp_path / "model.dkgp")
    means, covariance, *_ = kriging("linear", np.vstack([X, x]), np.r_[Y, y])
    for one in model, dkgp.load(tmp_path / "model.dkgp"):
        assert_allclose(one.predict(QUERY), means, atol=0.05)
        assert_allclose(one.predict(QUERY, return_std=True, latent=True)[1] ** 2, covariance.diagonal(), rtol=2e-3)
        assert one.coefficients_["x1"][1] < before[1] / 3
        assert one.coefficients_["x1"][0] == pytest.approx(0.36, abs=0.01)


@pytest.mark.parametrize("inference", ["exact", "iterative", "vecchia", "mixed"])
def test_leaving_a_row_out_frees_the_slopes_from_it(inference):
    x, y = np.vstack([X[:-1], [0.5, 90]]), np.r_[Y[:-1], 40.0]  # one row of great leverage
    left_out = fitted("linear", x, y, inference=inference, **SOLVERS[inference]).leave_one_out()
    mean, std = fitted("linear", x[:-1], y[:-1]).predict(x[-1:], return_std=True)
    assert_allclose([left_out.mean[-1], left_out.std[-1]], [mean[0], std[0]], rtol=2e-3)


@pytest.mark.parametrize("inference", ["exact", "sparse", "vecchia"])
def test_components_and_paths_carry_it(inference):
    model = fitted("linear", inference=inference).partial_fit([[0.3, 300]], [110.0])
    whole, parts = model.predict_dist(QUERY, latent=True), model.predict_components(QUERY)
    assert_allclose(sum(part.mean for part in parts.values()), whole.mean, atol=1e-8)
    assert parts["mean"].std[1] > 0.5 * whole.std[1]
    draws = model.posterior_.sample_paths(2000, torch.Generator().manual_seed(0))(QUERY).numpy()
    assert_allclose(draws.std(0), whole.std, rtol=0.1)
    assert_allclose((draws.mean(0) - whole.mean) / whole.std, 0, atol=0.1)


def test_levels_are_compared_with_the_first_as_in_least_squares():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"dose": rng.normal(50, 5, 90), "site": rng.choice(["a", "b", "c"], 90)})
    design = np.column_stack([np.ones(90), frame.dose, frame.site == "b", frame.site == "c"])
    y = design @ [3, 0.2, 1, -2] + 0.5 * rng.normal(size=90)
    nothing = kernels.RBF(1.0, 1e-9, columns="dose", fixed=["lengthscale", "variance"])
    model = dkgp.GPRegressor(nothing, mean="linear", noise_variance=0.25).fit(frame, y)
    expected = np.linalg.lstsq(design, y)[0], np.sqrt(0.25 * np.linalg.inv(design.T @ design).diagonal())
    assert list(model.coefficients_) == ["dose", "site=b", "site=c"]
    assert_allclose(list(model.coefficients_.values()), np.transpose(expected)[1:], rtol=5e-3)
    line = next(line for line in model.summary().splitlines() if "(intercept)" in line)
    assert_allclose([float(cell) for cell in line.split()[1:]], np.transpose(expected)[0], rtol=0.01)


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_averaged_slopes_are_those_of_predictions_far_away(noise):
    x = X[:10]
    y = 0.4 * x[:, 1] - x[:, 0] + noise * np.random.default_rng(3).normal(size=10)
    model = dkgp.GPRegressor(mean="linear", hyperparameters="averaged").fit(x[:7], y[:7])
    for one in model, copy.deepcopy(model).partial_fit(x[7:], y[7:]):
        mean, std = one.predict(1e7 * np.eye(2), return_std=True)
        assert_allclose(list(one.coefficients_.values()), np.column_stack([mean, std]) / 1e7, rtol=1e-3)
    assert "Variance components (most probable values)" in model.summary()


@pytest.mark.slow
def test_errors_of_four_slopes_on_ten_rows_hold_the_truth():
    rng, inside = np.random.default_rng(4), []
    for _ in range(100):
        x = rng.normal(size=(10, 4))
        model = dkgp.GPRegressor(kernels.RBF(variance=1e-9, fixed="variance"), mean="linear")
        slopes = model.fit(x, x.sum(1) + rng.normal(size=10)).coefficients_.values()
        inside += [abs(slope - 1) < 1.96 * error for slope, error in slopes]
    assert 0.9 <= np.mean(inside) <= 0.98  # the most probable noise alone gives about 0.8


@pytest.mark.parametrize("inference", ["dense", "variational", "vecchia", "mixed"])
@pytest.mark.slow
def test_slopes_of_counts_are_those_of_a_poisson_regression(inference):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(300, 2))
    design = np.column_stack([np.ones(300), x])
    y, best = rng.poisson(np.exp(design @ [0.3, 0.6, -0.4])), np.zeros(3)
    for _ in range(30):
        information = design.T * np.exp(design @ best) @ design
        best += np.linalg.solve(information, design.T @ (y - np.exp(design @ best)))
    nothing = kernels.RBF(1.0, 1e-6, fixed=["lengthscale", "variance"])
    model = dkgp.GPRegressor(nothing, mean="linear", likelihood="poisson", inference=inference).fit(x, y)
    estimates, errors = np.transpose(list(model.coefficients_.values()))
    assert_allclose(errors, np.sqrt(np.linalg.inv(information).diagonal()[1:]), rtol=0.05)
    assert_allclose((estimates - best[1:]) / errors, 0, atol=0.3)


@pytest.mark.filterwarnings("ignore:.*each left out")  # the variances are arbitrary
def test_variance_components_and_models_without_slopes():
    kernel = kernels.Sum(wave=kernels.RBF(0.25, 3.0, columns=0), drift=kernels.RBF(9.0, 0.8, columns=1))
    model = dkgp.GPRegressor(kernel, optimize=False, noise_variance=0.2).fit(X, 0.01 * Y)
    section = model.summary().split("Variance components\n")[1].splitlines()[1:4]
    assert [(line.split()[0], line.split()[-1]) for line in section] == [
        ("wave", "75.0%"),
        ("drift", "20.0%"),
        ("noise", "5.0%"),
    ]
    with pytest.raises(AttributeError, match="mean='linear'"):
        _ = model.coefficients_
