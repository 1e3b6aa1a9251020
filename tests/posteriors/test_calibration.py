import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn.metrics import log_loss

import dkgp
from dkgp import metrics
from dkgp.exceptions import AccuracyWarning
from dkgp.posteriors import Warp
from tests.problems import base, small_network

X, Y, X_TEST, Y_TEST = base()


@pytest.fixture(scope="module")
def too_sure():
    return dkgp.GPRegressor(
        dkgp.kernels.Matern(lengthscale=0.6, variance=1.0), mean="zero", noise_variance=1e-3, optimize=False
    ).fit(X, Y)


@pytest.fixture(scope="module")
def classifier():
    return dkgp.GPClassifier(inference="variational", max_iter=3).fit(X, np.digitize(Y, [-0.3, 0.7]))


def test_calibration_is_the_gp_with_a_scaled_kernel_and_noise(too_sure):
    mean, std = too_sure.predict(X_TEST, return_std=True)
    square, mended = np.mean(((Y_TEST - mean) / std) ** 2), dkgp.calibrate(too_sure, X_TEST, Y_TEST)
    scaled = dkgp.GPRegressor(
        dkgp.kernels.Matern(lengthscale=0.6, variance=square), mean="zero", noise_variance=1e-3 * square, optimize=False
    ).fit(X, Y)
    assert square > 3
    assert mended.noise_variance_ == pytest.approx(scaled.noise_variance_, rel=1e-4)
    np.testing.assert_allclose(mended.leave_one_out().std, scaled.leave_one_out().std, rtol=1e-4)
    for model in mended, scaled:
        model.partial_fit(X_TEST[:5], Y_TEST[:5], noise_variance=0.1)
    for found, expected in zip(
        *(model.predict(X_TEST[:9], return_cov=True) for model in (mended, scaled)), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-6)
    np.testing.assert_array_equal(too_sure.predict(X_TEST, return_std=True)[1], std)
    np.testing.assert_allclose(mended.fit(X, Y).predict(X_TEST, return_std=True)[1], std)


def test_each_output_gets_its_own_factor():
    model = dkgp.GPRegressor(max_iter=5).fit(X, np.column_stack([Y, Y]))
    noisier = np.column_stack([Y_TEST, Y_TEST + np.random.default_rng(0).normal(size=500)])
    dist = dkgp.calibrate(model, X_TEST, noisier).predict_dist(X_TEST)
    np.testing.assert_allclose(np.mean(((noisier - dist.mean) / dist.std) ** 2, 0), 1, rtol=1e-3)
    conformal = dkgp.conformalize(model, X_TEST, noisier).predict_dist(X_TEST)
    np.testing.assert_allclose(metrics.coverage(conformal, noisier, 0.9, per_row=True).mean(0), 451 / 500, atol=0.0021)


def test_a_temperature_minimises_the_log_loss(classifier):
    labels = np.where(np.arange(500) % 4, np.digitize(Y_TEST, [-0.3, 0.7]), np.arange(500) % 3)
    probs, mended = classifier.predict_proba(X_TEST), dkgp.calibrate(classifier, X_TEST, labels)
    best = optimize.minimize_scalar(lambda t: log_loss(labels, probs**t / (probs**t).sum(1, keepdims=True)), (0.3, 1))
    assert log_loss(labels, mended.predict_proba(X_TEST)) == pytest.approx(best.fun, abs=1e-4)
    assert best.fun < log_loss(labels, probs) - 0.05
    np.testing.assert_array_equal(mended.predict(X_TEST), classifier.predict(X_TEST))
    shares = np.eye(3)[mended.sample_y(X_TEST[:5], 20_000)].mean(1)
    np.testing.assert_allclose(shares, mended.predict_proba(X_TEST[:5]), atol=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("level", [0.5, 0.9, 0.95])
def test_conformal_intervals_keep_their_promise_under_heavy_tails(too_sure, level):
    rng, shares = np.random.default_rng(0), []
    for _ in range(200):
        x = rng.uniform(size=(139, 2))
        y = np.sin(5 * x).sum(1) + 0.2 * rng.standard_cauchy(139)
        shares.append(metrics.coverage(dkgp.conformalize(too_sure, x[:39], y[:39]).predict_dist(x[39:]), y[39:], level))
    assert abs(np.mean(shares) - level) < 3 * stats.sem(shares)  # 40 · level is whole, so the promise is exact
    assert metrics.coverage(too_sure.predict_dist(x), y, level) < 0.7 * level


def test_conformal_class_sets_keep_their_promise(classifier):
    rng, shares = np.random.default_rng(0), []
    for _ in range(40):
        x = rng.uniform(size=(99, 2))
        labels = np.digitize(np.sin(5 * x).sum(1) + 0.5 * rng.standard_cauchy(99), [-0.3, 0.7])
        shares.append(
            dkgp.conformalize(classifier, x[:39], labels[:39]).predict_set(x[39:], 0.9)[range(60), labels[39:]].mean()
        )
    assert abs(np.mean(shares) - 0.9) < 3 * stats.sem(shares)


def test_what_cannot_be_calibrated_is_refused(too_sure):
    conformal, counts = dkgp.conformalize(too_sure, X_TEST[:18], Y_TEST[:18]), np.arange(60) % 5
    assert np.isfinite(conformal.predict_dist(X).interval(0.9)).all()
    for call, message in [
        (lambda: conformal.predict_dist(X).interval(0.95), "at least 19 held-out rows, but conformalize had 18"),
        (lambda: dkgp.conformalize(too_sure, X, Y, level=0.99), "at least 99"),
        (lambda: dkgp.conformalize(too_sure, X, Y, level=1), "level must lie"),
        (lambda: dkgp.calibrate(conformal, X, Y), "Calibrate first"),
        (lambda: dkgp.calibrate(too_sure, X, Y[:9]), "inconsistent numbers"),
        (lambda: dkgp.calibrate(dkgp.GPRegressor(), X, Y), "not fitted"),
        (
            lambda: dkgp.calibrate(dkgp.GPRegressor(likelihood="poisson", max_iter=0).fit(X, counts), X, counts),
            "counts",
        ),
        (lambda: dkgp.GPRegressor(warp="log").fit(X, Y), "targets above 0"),
        (lambda: dkgp.GPRegressor(warp="sqrt").fit(X, Y), "not an option"),
        (lambda: dkgp.GPRegressor(warp="log", likelihood="student_t").fit(X, Y), "Gaussian noise"),
        (lambda: dkgp.GPRegressor(warp="log").fit(X, Y**2, noise_variance=1), "cannot be combined"),
        (lambda: dkgp.LaplaceRegressor(small_network(2, 1), prefit=True, warp="log").fit(X, Y**2), "prefit"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    with pytest.warns(AccuracyWarning, match="no longer guaranteed"):
        conformal.partial_fit(X[:1], Y[:1])
    with pytest.warns(AccuracyWarning, match="too few"):
        dkgp.calibrate(too_sure, X_TEST[:5], Y_TEST[:5])


def test_a_log_warp_gives_the_lognormal():
    model, plain = dkgp.GPRegressor(warp="log").fit(X, np.exp(Y)), dkgp.GPRegressor().fit(X, Y)
    x, y = X_TEST[:6] + 0.4, np.exp(Y_TEST[:6])
    (mean, covariance), dist = plain.predict(x, return_cov=True), model.predict_dist(x)
    law = stats.lognorm(np.sqrt(covariance.diagonal()), scale=np.exp(mean))
    found = [model.predict(x), dist.std, dist.log_prob(y), dist.cdf(y), *dist.interval(0.9)]
    np.testing.assert_allclose(found, [law.mean(), law.std(), law.logpdf(y), law.cdf(y), *law.interval(0.9)], rtol=1e-5)
    np.testing.assert_allclose(
        model.predict(x, return_cov=True)[1], np.outer(law.mean(), law.mean()) * np.expm1(covariance), rtol=1e-5
    )
    joint = stats.multivariate_normal(mean, covariance).logpdf(np.log(y)) - np.log(y).sum()
    assert model.predict_dist(x, joint=True).log_prob(y) == pytest.approx(joint, rel=1e-5)
    assert (dist.log_prob(-y) == -math.inf).all()
    assert not dist.cdf(0).any()
    model.partial_fit(x, y), plain.partial_fit(x, np.log(y))
    evidence = plain.log_marginal_likelihood_value_ - Y.sum() - np.log(y).sum()
    assert model.log_marginal_likelihood_value_ == pytest.approx(evidence)


@given(st.floats(1e-6, 1e6), st.floats(1e-3, 1e3) | st.just(math.inf))
def test_a_warp_has_its_inverse_and_its_slope(y, knee):
    warp, y = Warp(torch.tensor(knee, dtype=torch.float64)), torch.tensor(y, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(warp.outward(warp.inward(y)), y, rtol=1e-9, atol=0)
    torch.testing.assert_close(torch.autograd.grad(warp.inward(y), y)[0].log(), warp.log_slope(y))
    assert torch.autograd.grad(warp.outward(y.log()), y)[0].isfinite()


@pytest.mark.filterwarnings("ignore:.*each left out")  # the wrong warps are told so
def test_a_learned_warp_finds_each_outputs_scale():
    x, y, x_test, y_test = base(rows=150, noise=0.25)
    both, held = (np.column_stack([np.exp(1.5 * one), one + 2.9]) for one in (y, y_test.clip(-2.8)))
    scores = {
        warp: metrics.log_density(
            dkgp.GPRegressor(warp=warp).fit(x, both).predict_dist(x_test), held, per_row=True
        ).mean(0)
        for warp in (None, "log", "learned")
    }
    assert scores["learned"][0] > max(scores[None][0] + 1, scores["log"][0] - 0.03)
    assert scores["learned"][1] > max(scores[None][1] - 0.03, scores["log"][1] + 0.1)


@pytest.mark.parametrize("calibrate", [dkgp.calibrate, dkgp.conformalize])
def test_training_rows_are_recognised(calibrate):
    x, y, x_test, y_test = base(rows=300)
    model = dkgp.GPRegressor().fit(x, y)
    with pytest.warns(AccuracyWarning, match="was fitted to"):
        calibrate(model, x[::3], y[::3])
    calibrate(model, x_test, y_test)
    coarse = dkgp.GPRegressor().fit(x.round(), y.round())
    calibrate(coarse, x_test.round(), y_test.round())  # such rows repeat by chance
