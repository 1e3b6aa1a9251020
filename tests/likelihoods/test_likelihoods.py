"""Each likelihood's distribution against numerical integration, and its fits against the truth."""

from functools import cache

import numpy as np
import pytest
import sklearn.datasets
import torch
from scipy import integrate, special, stats

import dkgp
from dkgp import GPRegressor, kernels, likelihoods
from dkgp.exceptions import AccuracyWarning
from dkgp.likelihoods.base import Beliefs
from dkgp.predictive import GaussianPredictive
from tests.problems import base

X, Y, X_TEST, Y_TEST = base()


def normal(mean, variance):
    return GaussianPredictive(*torch.tensor([[mean], [variance]], dtype=torch.float64))


def averaged(function, mean, variance):
    f = mean + variance**0.5 * np.linspace(-12, 12, 200_001)
    return integrate.trapezoid(function(f) * stats.norm.pdf(f, mean, variance**0.5), f)


@pytest.mark.parametrize("variance", [1e-4, 0.3, 4.0])
@pytest.mark.parametrize(
    ("likelihood", "law", "mean", "y"),
    [
        (likelihoods.StudentT(4, 0.5), lambda f: stats.t(4, f, 0.5), 1.0, 3.0),
        (likelihoods.Poisson(), lambda f: stats.poisson(np.exp(f)), 0.0, 0.0),
        (likelihoods.Poisson(), lambda f: stats.poisson(np.exp(f)), 6.0, 420.0),
    ],
)
def test_predictive_against_integration(likelihood, law, mean, y, variance):
    p = likelihood.predictive(torch.zeros(1, 1).double(), [normal(mean, variance)])
    density = averaged(lambda f: law(f).pmf(y) if hasattr(law(0), "pmf") else law(f).pdf(y), mean, variance)
    assert p.log_prob(y).item() == pytest.approx(np.log(density), abs=1e-3)
    assert p.cdf(y).item() == pytest.approx(averaged(lambda f: law(f).cdf(y), mean, variance), abs=1e-3)
    draws, high = p.sample(40_000, torch.Generator().manual_seed(0)), p.quantile(0.9)
    assert (draws < high).double().mean() - 0.006 < 0.9 < (draws <= high).double().mean() + 0.006
    if variance < 1:
        assert draws.mean().item() == pytest.approx(p.mean.item(), rel=0.03)
        assert draws.var().item() == pytest.approx(p.variance.item(), rel=0.12)


@pytest.mark.parametrize("variance", [0.01, 2.0, 3.0, 400.0])
def test_class_probabilities_against_integration(variance):
    expected, x = averaged(special.expit, 1.3, variance), torch.zeros(1, 1).double()
    assert likelihoods.Bernoulli().predictive(x, [normal(1.3, variance)]).probs[0, 1].item() == pytest.approx(
        expected, abs=1e-5
    )
    two = likelihoods.Softmax(2).predictive(x, [normal(0.0, variance / 2), normal(1.3, variance / 2)])
    assert two.probs[0, 1].item() == pytest.approx(expected, abs=0.01)
    assert two.sample(40_000, torch.Generator().manual_seed(0)).double().mean().item() == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.parametrize(
    ("likelihood", "log_density"),
    [
        (likelihoods.StudentT(4, 0.5), lambda f: stats.t.logpdf(1, 4, f[:, 0], 0.5)),
        (likelihoods.Poisson(), lambda f: stats.poisson.logpmf(1, np.exp(f[:, 0]))),
        (likelihoods.Heteroscedastic(), lambda f: stats.norm.logpdf(1, f[:, 0], np.exp(f[:, 1] / 2))),
        (likelihoods.Bernoulli(), lambda f: special.log_expit(f[:, 0])),
        (likelihoods.Softmax(3), lambda f: special.log_softmax(f, 1)[:, 1]),
    ],
)
def test_expected_log_prob_and_its_slope(likelihood, log_density):
    mean = torch.tensor([[0.4, -0.3, 0.9][: likelihood.n_latent]], dtype=torch.float64, requires_grad=True)
    beliefs = Beliefs(torch.ones(1).double(), mean, torch.full_like(mean, 0.3))
    draws = mean.detach().numpy() + 0.3**0.5 * np.random.default_rng(0).normal(size=(400_000, likelihood.n_latent))
    value, (slope, curvature) = likelihood.expected_log_prob(beliefs), likelihood.newton(beliefs)
    assert value.item() == pytest.approx(log_density(draws).mean(), abs=0.02)
    torch.testing.assert_close(slope, torch.autograd.grad(value, mean)[0])
    assert (curvature > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_row_15_a_few_bad_readings(seed):
    x, y, x_test, y_test = base(seed)
    y[:3] += 30
    with pytest.warns(AccuracyWarning, match="looks poor.*student_t"):
        assert GPRegressor().fit(x, y).diagnostics_["outliers"] == 3
    assert GPRegressor(likelihood="student_t").fit(x, y).score(x_test, y_test) > 0.95


@cache
def fitted(name):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(2200, 1))
    f = np.sin(6 * x[:, 0])
    y = {
        "poisson": rng.poisson(np.exp(2 + 2 * f)),
        "heteroscedastic": f + (0.02 + 0.5 * x[:, 0] ** 2) * rng.normal(size=2200),
        "student_t": f + 0.1 * rng.standard_t(4, size=2200),
    }[name]
    return GPRegressor(likelihood=name, n_inducing=25).fit(x[:200], y[:200]), x[200:], y[200:]


NAMES = ["poisson", "heteroscedastic", "student_t"]


@pytest.mark.slow
def test_poisson_recovers_the_rate():
    model, x, _ = fitted("poisson")
    log_rate, truth = model.predict_dist(x, latent=True), 2 + 2 * np.sin(6 * x[:, 0])
    assert np.abs((log_rate.mean - truth) / log_rate.std).max() < 3
    assert np.median(np.abs(model.predict(x) / np.exp(truth) - 1)) < 0.08


def test_a_mean_count_that_only_a_remote_tail_explains_is_announced():
    model = GPRegressor(kernels.RBF(0.3, 25.0), likelihood="poisson", optimize=False).fit(X, np.round(Y**2))
    model.predict(X)
    with pytest.warns(AccuracyWarning, match=r"At 1 point.*quantile"):
        model.predict([[0.5, 0.5], [9, 9]])


@pytest.mark.slow
def test_the_spread_of_logits_is_the_one_that_real_leave_one_out_fits_prefer():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 6))
    y = (x[:, 0] + 0.2 * rng.normal(size=50) > 0).astype(int)
    options = {"optimize": False, "inducing_points": rng.normal(size=(15, 6)), "mean": "zero", "max_iter": 0}
    model = dkgp.GPClassifier(kernels.RBF(4.0, 60.0), **options)
    left_out = [model.fit(np.delete(x, i, 0), np.delete(y, i)).predict_dist(x[[i]], latent=True) for i in range(50)]
    margin, std = (2 * y - 1) * np.ravel([f.mean for f in left_out]), np.ravel([f.std for f in left_out])
    nodes = stats.norm.ppf((np.arange(500)[:, None] + 0.5) / 500)
    scores = {s: np.log(special.expit(margin + s * std * nodes).mean(0)).sum() for s in (1.0, 0.7, 0.5, 0.3)}
    assert model.fit(x, y).posterior_._likelihood.spread.item() == max(scores, key=scores.get) < 1


@pytest.mark.slow
def test_heteroscedastic_intervals_hold_where_it_is_quiet_and_where_it_is_loud():
    model, x, y = fitted("heteroscedastic")
    low, high = model.predict_dist(x).interval(0.9)
    for part in x[:, 0] < 0.3, x[:, 0] > 0.7:
        assert 0.82 < np.mean(((low < y) & (y < high))[part]) < 0.97


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_rest_of_the_contract(name, tmp_path):
    model, x, y = fitted(name)
    posterior, query = model.posterior_, torch.tensor(x[:3], requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda q: (posterior(q).mean, posterior(q).variance, posterior(q).log_prob(y[:3])), query, atol=1e-3
    )
    mean, covariance = model.predict(x[:3], return_cov=True)
    np.testing.assert_allclose(np.diag(covariance), model.predict_dist(x[:3]).variance)
    np.testing.assert_allclose(model.sample_y(x[:3], 20_000).mean(1), mean, atol=0.1, rtol=0.02)
    np.testing.assert_allclose(
        posterior.sample_paths(2000, torch.Generator())(x[:3]).std(0), posterior(x[:3], latent=True).std, rtol=0.15
    )

    more = posterior.condition_on(x[:600], y[:600])
    assert (more(x[-5:], latent=True).std < 0.8 * posterior(x[-5:], latent=True).std).all()
    assert more(x[600:]).log_prob(y[600:]).mean() > posterior(x[600:]).log_prob(y[600:]).mean() - 0.01
    batched = posterior.condition_on(x[:6].reshape(3, 2, 1), y[:6].reshape(3, 2))
    torch.testing.assert_close(batched(x[-2:]).mean[1], posterior.condition_on(x[2:4], y[2:4])(x[-2:]).mean)
    for saved in posterior, batched:
        dkgp.save(saved, tmp_path / "model.dkgp")
        torch.testing.assert_close(dkgp.load(tmp_path / "model.dkgp")(x[:9]).quantile(0.9), saved(x[:9]).quantile(0.9))


@pytest.mark.slow
def test_several_outputs_with_heavy_tails():
    dist = (
        GPRegressor(likelihood="student_t", max_iter=20).fit(X, np.column_stack([Y, 100 * Y])).predict_dist(X_TEST[:5])
    )
    np.testing.assert_allclose(dist.quantile(0.9)[:, 1], 100 * dist.quantile(0.9)[:, 0], rtol=1e-4)
    np.testing.assert_allclose(dist.cdf(dist.quantile(0.9)), 0.9)


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["exact", "sparse"])
def test_a_correlated_output_is_predicted_where_only_the_other_was_seen(inference, tmp_path):
    x, y, x_test, _ = base(rows=100)
    second = 50 - 20 * (np.sin(5 * x).sum(1) + 0.05 * np.random.default_rng(1).normal(size=100))
    both, unseen = np.column_stack([y, np.where(x[:, 0] < 0.4, second, np.nan)]), x_test[:, 0] > 0.6
    model = GPRegressor(correlated_outputs=True, inference=inference).fit(x, both)
    mean, std = model.predict(x_test[unseen], return_std=True)
    errors = mean[:, 1] - (50 - 20 * np.sin(5 * x_test[unseen]).sum(1))
    assert 0.95 < model.score(x, both) < 1
    assert model.output_correlation_[0, 1] < -0.95
    assert np.sqrt(np.mean(errors**2)) < 4
    assert np.mean(np.abs(errors) < 2 * std[:, 1]) > 0.85
    np.testing.assert_allclose(model.noise_variance_**0.5, [0.1, 1.0], rtol=0.5)

    far = np.array([[1.3, 1.3]])
    joint = model.posterior_(far, joint=True)
    expected = joint.mean[0, 1] + joint.covariance[0, 1] / joint.covariance[0, 0] * (2 - joint.mean[0, 0])
    paths = model.posterior_.sample_paths(2000, torch.Generator())(far)[:, 0]
    np.testing.assert_allclose(paths.T.cov(), model.posterior_(far, joint=True, latent=True).covariance, rtol=0.2)
    dkgp.save(model.partial_fit(far, [[2, np.nan]]), tmp_path / "model.dkgp")
    assert dkgp.load(tmp_path / "model.dkgp").predict(far)[0, 1] == pytest.approx(expected.item(), rel=1e-6)
    with pytest.raises(ValueError, match="correlated_outputs=True"):
        GPRegressor().fit(x, both)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 10])
def test_a_classifier_with_a_wide_fixed_prior_still_learns(classes):
    x, y = sklearn.datasets.load_digits(n_class=classes, return_X_y=True)
    model = dkgp.GPClassifier(dkgp.kernels.RBF(60.0, 1e4), optimize=False, n_inducing=100).fit(x[:200], y[:200])
    assert model.score(x[:200], y[:200]) > 0.97
