"""The warp for targets of any sign, and Johnson's tails."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import dkgp
from dkgp.posteriors.asinh import Asinh
from dkgp.posteriors.tails import Tailed, WithTails
from dkgp.predictive import GaussianPredictive
from tests.problems import base

X, Y, X_TEST, Y_TEST = base()


def warp():
    y = torch.tensor(np.sinh(Y))
    return Asinh.matching(y, torch.ones_like(y), y.min(), y.std() / 3), y


def test_the_warp_inverts_keeps_the_moments_and_ends_in_lines():
    one, y = warp()
    assert_close(torch.std_mean(one.inward(y)), torch.std_mean(y))
    values = torch.linspace(-40, 40, 201).double().requires_grad_()
    assert_close(one.outward(one.inward(values)), values)
    assert_close(torch.autograd.grad(one.inward(values).sum(), values)[0].log(), one.log_slope(values))
    far = one.outward(torch.tensor([1e100, 2e100], dtype=torch.float64))
    assert far[1] / far[0] == pytest.approx(2)


@pytest.mark.parametrize("shape", [(0.8, 0.7, 0.4), (1.2, 0.1, -1.0)])
def test_tails_are_johnsons_law_about_the_same_mean(shape):
    scale, weight, skew = shape
    normal = GaussianPredictive(torch.tensor([3.0]).double(), torch.tensor([4.0]).double())
    dist, size = WithTails(normal, torch.tensor(shape, dtype=torch.float64)), 2 * scale / (weight * np.cosh(skew))
    centered = stats.johnsonsu(-skew / weight, 1 / weight, scale=size)
    law, y = stats.johnsonsu(-skew / weight, 1 / weight, 3 - centered.mean(), size), np.array([[-9.0], [2.0], [30.0]])
    np.testing.assert_allclose([dist.mean.item(), dist.variance.item()], [law.mean(), law.var()])
    np.testing.assert_allclose([dist.log_prob(y), dist.cdf(y)], [law.logpdf(y), law.cdf(y)], atol=1e-12)
    np.testing.assert_allclose(dist.quantile([[0.01], [0.9]]), law.ppf([[0.01], [0.9]]))


def test_new_rows_reach_the_inner_posterior_warped():
    (one, y), x = warp(), torch.tensor(X)
    inner = dkgp.GPRegressor(hyperparameters="point").fit(X[:40], one.inward(y[:40])).posterior_
    outer = one.before(Tailed(inner, torch.tensor([1.0, 0.5, 0.0]).double()), 0.0)
    slopes = (one.inward(y[40:] + 1e-6) - one.inward(y[40:] - 1e-6)) / 2e-6
    expected = inner.condition_on(x[40:], one.inward(y[40:]), 0.01 * slopes**2).mean(X_TEST)
    assert_close(outer.condition_on(x[40:], y[40:], 0.01)(X_TEST).quantile(0.5), one.outward(expected))


def test_the_option_serves_skewed_targets_of_either_sign(tmp_path):
    y, truth = (np.column_stack([np.exp(2 * part) - 1, 3 - np.exp(2 * part)]) for part in (Y, Y_TEST))
    model = dkgp.GPRegressor(warp="asinh").fit(X, y)
    plain = dkgp.GPRegressor().fit(X, y)
    own, usual = (one.predict_dist(X_TEST).log_prob(truth).mean(0) for one in (model, plain))
    assert own[0] > usual[0] + 1
    assert own[1] == pytest.approx(own[0])
    dkgp.save(model, tmp_path / "model.dkgp")
    np.testing.assert_allclose(dkgp.load(tmp_path / "model.dkgp").predict(X_TEST), model.predict(X_TEST))
    assert "then logarithmic" in model.summary()
