"""The binomial likelihood, against SciPy, quadrature and statsmodels."""

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

import dkgp
from dkgp.likelihoods import Beliefs, Binomial
from dkgp.likelihoods.binomial import BinomialPredictive
from dkgp.predictive import GaussianPredictive


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def averaged(function, mean, std):
    """E function(share), for Gaussian log odds."""
    z = np.linspace(-10, 10, 200_001)
    return integrate.trapezoid(function(special.expit(mean + std * z)) * stats.norm.pdf(z), z)


@pytest.mark.parametrize(
    ("trials", "mean", "std"), [(1, 0.3, 1.0), (12, -1.0, 1e-4), (12, 2.0, 0.3), (40, -3.0, 6.0), (5000, 0.5, 0.4)]
)
def test_predictions_match_quadrature(trials, mean, std):
    found = BinomialPredictive(GaussianPredictive(tensor(mean), tensor(std**2)), tensor(trials))
    for k in {0, trials // 3, trials * 2 // 3, trials} if trials < 100 else {2500, 3100}:
        mass = averaged(lambda p, k=k: stats.binom.pmf(k, trials, p), mean, std)
        below = averaged(lambda p, k=k: stats.binom.cdf(k, trials, p), mean, std)
        assert found.log_prob([k]).item() == pytest.approx(np.log(mass), abs=1e-5)
        assert found.cdf([k]).item() == pytest.approx(below, abs=1e-6)
    center = averaged(lambda p: trials * p, mean, std)
    variance = averaged(lambda p: trials * p * (1 - p) + (trials * p - center) ** 2, mean, std)
    assert [found.mean.item(), found.variance.item()] == pytest.approx([center, variance], rel=1e-6)
    assert found.log_prob([[-1], [0.5], [trials + 1]]).isneginf().all()


def test_quantiles_are_scipys_when_the_odds_are_known():
    trials, levels = np.array([1, 7, 300]), np.array([[0.025], [0.4], [0.975], [1.0]])
    found = BinomialPredictive(GaussianPredictive(tensor(-0.7, -0.7, -0.7), tensor(1e-12)), tensor(*trials))
    np.testing.assert_array_equal(found.quantile(levels), stats.binom.ppf(levels, trials, special.expit(-0.7)))
    assert found.quantile(0.0).tolist() == [0, 0, 0]


def test_covariance_is_that_of_joint_draws():
    covariance = tensor([1.0, 0.8], [0.8, 1.5])
    found = BinomialPredictive(GaussianPredictive(tensor(0.0, 1.0), covariance.diagonal(), covariance), tensor(5, 20))
    draws = found.sample(100_000, torch.Generator().manual_seed(0))
    np.testing.assert_allclose(draws.T.cov(), found.covariance, rtol=0.03)
    np.testing.assert_allclose(draws.mean(0), found.mean, rtol=0.01)


@pytest.mark.parametrize("variance", [0.01, 4.0])
def test_distribution_function_is_differentiable(variance):
    def cdf(mean, variance):
        return BinomialPredictive(GaussianPredictive(mean, variance), tensor(9)).cdf([4.0])

    assert torch.autograd.gradcheck(cdf, (tensor(0.2).requires_grad_(), tensor(variance).requires_grad_()))


def test_training_terms_match_quadrature():
    mean = tensor([0.4]).requires_grad_()
    beliefs = Beliefs(tensor(3.0), mean, tensor([0.49]), tensor(10.0))
    found = Binomial().expected_log_prob(beliefs)
    assert found.item() == pytest.approx(averaged(lambda p: stats.binom.logpmf(3, 10, p), 0.4, 0.7))
    (slope,) = torch.autograd.grad(found, mean, create_graph=True)
    expected = [slope.item(), -torch.autograd.grad(slope, mean)[0].item()]
    assert [part.item() for part in Binomial().newton(beliefs)] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("most", [1, 30])
def test_linear_kernel_is_near_the_glm(most):
    sm = pytest.importorskip("statsmodels.api")
    random = np.random.default_rng(0)
    X, trials = random.normal(size=(500, 2)), random.integers(1, most + 1, 500)
    y = random.binomial(trials, special.expit(X @ [1.0, -0.5] - 0.7))
    glm = sm.GLM(np.c_[y, trials - y], sm.add_constant(X), sm.families.Binomial()).fit()
    table, exposure = (X, None) if most == 1 else (np.c_[X, trials], 2)
    model = dkgp.GPRegressor(dkgp.kernels.Linear(), likelihood="binomial", exposure=exposure).fit(table, y)
    assert np.abs(model.predict(table) / trials - glm.predict()).max() < 0.025


@pytest.mark.slow
def test_intervals_cover():
    random = np.random.default_rng(1)
    X = np.c_[random.uniform(-2, 2, 3200), random.integers(5, 200, 3200)]
    y = random.binomial(X[:, 1].astype(int), special.expit(2 * np.sin(2 * X[:, 0])))
    model = dkgp.GPRegressor(likelihood="binomial", exposure=1, n_inducing=30).fit(X[:200], y[:200])
    found, y = model.predict_dist(X[200:]), y[200:]
    level = random.uniform(found.cdf(y - 1), found.cdf(y))  # uniform if the counts' distribution is right
    assert 0.92 < np.mean(np.abs(level - 0.5) < 0.475) < 0.98


@pytest.mark.parametrize(
    ("y", "trials", "message"),
    [
        ([0, 1, 6], [5, 5, 5], "more successes than trials: 6 where the exposure is 5"),
        ([0, 1, 0.5], [5, 5, 5], "counts of successes, but y has 0.5"),
        ([0, -1, 2], [5, 5, 5], "counts of successes, but y has -1"),
        ([0, 1, 2], [5, 5, 2.5], "number of trials and must be whole, but has 2.5"),
        ([0, 1, 2], None, "without exposure each row is one trial"),
    ],
)
def test_impossible_rows_are_refused(y, trials, message):
    X = np.c_[np.arange(3.0), trials or np.ones(3)]
    with pytest.raises(ValueError, match=message):
        dkgp.GPRegressor(likelihood="binomial", exposure=1 if trials else None).fit(X, y)
    model = dkgp.GPRegressor(likelihood="binomial", exposure=1 if trials else None, max_iter=0)
    model.fit(np.c_[np.arange(3.0), np.full(3, 5)], [0, 1, 1])
    with pytest.raises(ValueError, match=message):
        model.partial_fit(X, y)
