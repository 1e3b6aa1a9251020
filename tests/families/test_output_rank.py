"""`GPRegressor(output_rank=...)`, against known curves, its own draws, and GPs on the scores."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn.decomposition import PCA

import dkgp
from dkgp import kernels
from dkgp._warnings import quietly
from dkgp.exceptions import AccuracyWarning, TooLargeError


def curves(rows, outputs=200, seed=0, noise=0.0):
    """Damped oscillations, whose size, decay and frequency are the inputs."""
    random, t = np.random.default_rng(seed), np.linspace(0, 1, outputs)
    x = random.random((rows, 3))
    y = (1 + x[:, :1]) * np.exp(-(1 + 2 * x[:, 1:2]) * t) * np.cos((8 + 5 * x[:, 2:]) * t)
    return x, y + noise * random.normal(size=y.shape)


X, Y = curves(60)
X_TEST, Y_TEST = curves(200, seed=1)


def quick(rank=3, **options):
    return dkgp.GPRegressor(**{"kernel": kernels.Matern(), "output_rank": rank, "hyperparameters": "point"} | options)


@cache
def fitted(rank=3):
    return quick(rank).fit(X, Y)


def coverage(model, x, y, **options):
    mean, std = model.predict(x, return_std=True, **options)
    return (np.abs(mean - y) < 1.96 * std).mean()


def test_the_mean_is_that_of_gps_on_the_principal_components():
    pca = PCA(3, svd_solver="full").fit(Y)
    scores = dkgp.GPRegressor(kernels.Matern(), hyperparameters="point").fit(X, pca.transform(Y)).predict(X_TEST)
    np.testing.assert_allclose(fitted().predict(X_TEST), pca.inverse_transform(scores), atol=2e-3)
    assert fitted().diagnostics_["left_out_variance"] == pytest.approx(1 - pca.explained_variance_ratio_.sum())
    assert (len(fitted().kernel_), fitted().lengthscales_.shape, fitted().noise_variance_.shape) == (3, (3, 3), (200,))
    assert len(fitted().summary().splitlines()) < 40


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("rank", [1, 3])
def test_intervals_include_what_the_components_leave_out(rank, latent):
    assert 0.91 < coverage(fitted(rank), X_TEST, Y_TEST, latent=latent) < 0.99


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.0, 0.05])
def test_thousands_of_outputs_are_as_accurate_as_independent_gps_and_are_covered(noise):
    (x, y), (x_test, y_test) = curves(100, 2000, 2, noise), curves(200, 2000, 3, noise)
    model, some = dkgp.GPRegressor(output_rank="auto").fit(x, y), slice(100, None, 200)
    with quietly():
        alone = dkgp.GPRegressor().fit(x, y[:, some]).predict(x_test)
    error, theirs = (np.std(one - y_test[:, some]) for one in (model.predict(x_test)[:, some], alone))
    assert error < max(theirs, 1e-3 * y.std())  # without noise both are all but exact, and either may be the better
    assert 0.92 < coverage(model, x_test, y_test) < 0.98
    assert np.median(model.noise_variance_) ** 0.5 == pytest.approx(noise, rel=0.1, abs=0.005)
    assert model.sample_y(x_test, 3).shape == (200, 2000, 3)
    assert dkgp.calibrate(model, x_test, y_test).sample_y(x_test, 3).shape == (200, 2000, 3)
    with pytest.raises(TooLargeError, match="2,000 outputs"):
        model.predict(x_test, return_cov=True)


def test_auto_stops_at_the_true_rank_beneath_noise():
    t, random = np.linspace(0, 1, 300), np.random.default_rng(0)
    y = np.sin(4 * X[:, :1]) * np.sin(6 * t) + X[:, 1:2] * t + 0.05 * random.normal(size=(60, 300))
    assert quick("auto").fit(X, y).diagnostics_["output_rank"] == 2


@pytest.mark.parametrize("joint", [False, True])
def test_a_draw_is_a_coherent_curve(joint):
    dist = fitted().predict_dist(X_TEST[:3], joint=joint)
    errors = (dist.sample(2000, 0) - dist.mean)[:, 0]
    assert np.diagonal(np.corrcoef(errors.T), 1).min() > 0.9
    np.testing.assert_allclose(errors.std(0), dist.std[0], rtol=0.08)


def test_draws_and_densities_follow_the_joint_covariance():
    dist = quick(2).fit(*curves(60, 6, noise=0.05)).predict_dist(np.array([[2, 2, 2], [2.1, 2, 2]]), joint=True)
    draws, unit = dist.sample(40_000, 0), np.outer(dist.std, dist.std)
    np.testing.assert_allclose(np.cov(draws.reshape(-1, 12).T) / unit, dist.covariance / unit, atol=0.03)
    assert dist.log_prob(draws[0]) == pytest.approx(
        multivariate_normal(dist.mean.ravel(), dist.covariance).logpdf(draws[0].ravel())
    )


def test_slopes_are_those_of_the_mean_and_of_the_components_paths():
    step, model = 1e-4 * np.eye(3)[2], fitted()
    slopes, stds = model.predict_gradient(X_TEST[:4], return_std=True)
    wanted = (model.predict(X_TEST[:4] + step) - model.predict(X_TEST[:4] - step)) / 2e-4
    np.testing.assert_allclose(slopes[:, 2], wanted, atol=1e-4)
    paths = model.posterior_.sample_paths(400, torch.Generator().manual_seed(0))
    spread = ((paths(X_TEST[:4] + step) - paths(X_TEST[:4] - step)) / 2e-4).std(0)
    assert np.median(spread.numpy() / stds[:, 2]) == pytest.approx(1, abs=0.3)


def test_two_quantities_in_different_units_are_both_learned():
    def both(x, y):
        return np.hstack([1e5 * np.sin(3 * x[:, :1]) * np.linspace(1, 2, 200), 1e-3 * y])

    found = quick(7).fit(X, both(X, Y)).predict(X_TEST)
    assert np.std(found[:, 200:] / 1e-3 - Y_TEST) < 0.1 * np.std(Y_TEST - Y_TEST.mean(0))


def test_constant_outputs_names_weights_and_more_rows():
    y = pd.DataFrame(np.column_stack([Y[:, ::10], np.full(60, 7.0)])).add_prefix("t")
    model = quick().fit(X[:40], y[:40], sample_weight=np.arange(40) % 3)
    mean, std = model.predict(X_TEST, return_std=True)
    np.testing.assert_allclose([mean[:, -1], std[:, -1]], [[7] * 200, [0] * 200], atol=1e-9)
    before = model.score(X[40:], y[40:])
    assert model.partial_fit(X[40:], y[40:].iloc[:, ::-1]).score(X[40:], y[40:]) > before
    np.testing.assert_allclose(quick().fit(X, np.ones((60, 30))).predict(X_TEST), 1)


@pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_almost_no_rows(rows):
    mean, std = dkgp.GPRegressor(output_rank="auto").fit(X[:rows], Y[:rows]).predict(X_TEST, return_std=True)
    assert np.isfinite(mean).all()
    assert np.median(std) > 0.01


@pytest.mark.parametrize("options", [{"n_inducing": 30}, {"noise_variance": 1e-6}, {"warp": "log"}, {"mean": "linear"}])
def test_other_options(options):
    model = quick(max_iter=15, **options).fit(X, Y + 3)
    assert model.score(X_TEST, Y_TEST + 3) > 0.8
    assert coverage(model, X_TEST, Y_TEST + 3) > 0.88


def test_a_known_noise_is_in_the_predictions_of_few_outputs():
    model = quick(4, noise_variance=0.01).fit(*curves(60, 4, noise=0.1))
    np.testing.assert_allclose(model.noise_variance_, 0.01, rtol=0.7)
    assert coverage(model, *curves(300, 4, seed=1, noise=0.1)) > 0.92


def test_a_spent_budget_leaves_components_out_and_says_so():
    with pytest.warns(AccuracyWarning, match="max_time allowed only 1 component"):
        model = quick(max_time=1e-9).fit(X, Y)
    assert coverage(model, X_TEST, Y_TEST) > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 201}, "only 200 outputs"),
        ({"rank": 0}, "output_rank"),
        ({"rank": "all"}, "output_rank='all'"),
        ({"correlated_outputs": True}, "output_rank cannot be combined with correlated_outputs"),
        ({"likelihood": "student_t"}, "output_rank cannot be combined with a likelihood"),
        ({"warp": "learned"}, "output_rank cannot be combined with warp='learned'"),
        ({"monotonic": {0: 1}}, "monotonic cannot be combined with output_rank"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        quick(**options).fit(X, Y)
