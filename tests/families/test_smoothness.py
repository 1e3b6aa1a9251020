"""When the default kernel becomes infinitely smooth."""

import math

import numpy as np
import pytest

import dkgp
from dkgp import kernels

X, X_TEST = np.random.default_rng(0).random((2, 120, 2))


def smooth(x):
    return np.sin(7 * x[:, 0]) * np.cos(5 * x[:, 1])


def kinked(x):
    return np.abs(x[:, 0] - 0.4) + x[:, 1] ** 2


def test_a_smooth_simulator_gets_far_smaller_errors_that_its_intervals_cover(tmp_path):
    model, rough = (dkgp.GPRegressor(kernel).fit(X, smooth(X)) for kernel in (None, kernels.Matern()))
    assert (model.kernel_.nu, rough.kernel_.nu) == (math.inf, 2.5)
    assert np.std(model.predict(X_TEST) - smooth(X_TEST)) < np.std(rough.predict(X_TEST) - smooth(X_TEST)) / 5
    assert dkgp.metrics.coverage(model.predict_dist(X_TEST), smooth(X_TEST)) > 0.9
    dkgp.save(model, tmp_path / "model")
    np.testing.assert_allclose(dkgp.load(tmp_path / "model").predict(X_TEST), model.predict(X_TEST), atol=1e-9)


@pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")
def test_noise_or_a_kink_keeps_the_matern_even_after_a_warm_start():
    noisy = smooth(X) + 0.1 * np.random.default_rng(1).normal(size=len(X))
    assert dkgp.GPRegressor().fit(X, noisy).kernel_.nu == 2.5
    assert dkgp.GPRegressor(warm_start=True).fit(X, smooth(X)).fit(X, kinked(X)).kernel_.nu == 2.5
