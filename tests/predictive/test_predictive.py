import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dkgp.predictive import ArrayPredictive, GaussianPredictive
from dkgp.predictive.independent import stack_outputs
from tests.problems import points

MEAN, ROOT = points(1, 4)[0], points(4, 4, seed=1)
COVARIANCE = ROOT @ ROOT.T
MARGINAL = ArrayPredictive(GaussianPredictive(MEAN, COVARIANCE.diagonal()))
JOINT = GaussianPredictive(MEAN, COVARIANCE.diagonal(), COVARIANCE)
NORMAL = stats.norm(MEAN, COVARIANCE.diagonal().sqrt())


@given(y=st.floats(-20, 20), q=st.floats(1e-9, 1 - 1e-9))
def test_marginals_against_scipy(y, q):
    np.testing.assert_allclose(MARGINAL.log_prob(y), NORMAL.logpdf(y), rtol=1e-12)
    np.testing.assert_allclose(MARGINAL.cdf(y), NORMAL.cdf(y), rtol=1e-10)
    np.testing.assert_allclose(MARGINAL.quantile(q), NORMAL.ppf(q), rtol=1e-9)
    np.testing.assert_allclose(MARGINAL.interval(q), NORMAL.interval(q), rtol=1e-6)


def test_shapes_of_arguments():
    y = np.arange(4.0) / 4
    np.testing.assert_array_equal(MARGINAL.log_prob(y[:, None]), MARGINAL.log_prob(y))
    np.testing.assert_allclose(MARGINAL.quantile(MARGINAL.cdf(y)), y, atol=1e-9)
    assert MARGINAL.quantile([[0.1], [0.9]]).shape == (2, 4)


def test_joint_density_of_two_outputs_against_scipy():
    both, y = stack_outputs([JOINT, GaussianPredictive(-MEAN, 4 * JOINT.variance, 4 * COVARIANCE)], True), points(4, 2)
    np.testing.assert_allclose(both.covariance, np.kron(COVARIANCE, np.diag([1, 4])))
    first, second = stats.multivariate_normal(MEAN, COVARIANCE), stats.multivariate_normal(-MEAN, 4 * COVARIANCE)
    assert both.log_prob(y).item() == pytest.approx(first.logpdf(y[:, 0]) + second.logpdf(y[:, 1]))


def test_marginal_draws_are_independent_and_seeded():
    draws = MARGINAL.sample(40_000, 0)
    np.testing.assert_allclose(np.cov((draws / NORMAL.std()).T), np.eye(4), atol=0.03)
    np.testing.assert_array_equal(MARGINAL.sample(40_000, 0), draws)


def test_draws_from_a_covariance_that_rounding_made_indefinite():
    covariance = torch.tensor([[1.0, 1.01], [1.01, 1.0]], dtype=torch.float64)
    draws = GaussianPredictive(MEAN[:2], covariance.diagonal(), covariance).sample(20_000, torch.Generator())
    np.testing.assert_allclose(draws.T.cov(), covariance, atol=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.interval(95), "pass 0.95"),
        (lambda p: p.quantile(90), "pass 0.9"),
        (lambda p: p.quantile([0.1, 0.9]), r"q\[:, None\]"),
        (lambda p: p.log_prob(np.zeros(3)), r"y has shape \(3,\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(MARGINAL)
