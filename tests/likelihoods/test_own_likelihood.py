"""Likelihoods from outside the package, against SciPy's laws, the built-in likelihoods, and Monte Carlo."""

import copy
from functools import cache

import gpytorch
import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch import distributions, nn

import dkgp
from dkgp import likelihoods
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.predictive import GaussianPredictive


class Fixed(Likelihood):
    def __init__(self, law):
        super().__init__()
        self.law = law

    def distribution(self, f):
        return self.law(f)


class OwnPoisson(Likelihood):
    def distribution(self, f):
        return distributions.Poisson(f.exp())


class OwnStudentT(Likelihood):
    def __init__(self, scale=1.0):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(scale).log())

    def distribution(self, f):
        return distributions.StudentT(4.0, f, self.log_scale.exp())


class Gamma(Likelihood):
    def __init__(self, shape=2.0):
        super().__init__()
        self.log_shape = nn.Parameter(torch.tensor(shape).log())

    def distribution(self, f):
        shape = self.log_shape.exp()
        return distributions.Gamma(shape, shape / f.exp())


def beta(f):
    return distributions.Beta(20 * f.sigmoid(), 20 * (-f).sigmoid())


LAWS = {
    "student-t": (OwnStudentT(0.5), lambda f: stats.t(4, f, 0.5), 1.0),
    "narrow student-t": (OwnStudentT(0.01), lambda f: stats.t(4, f, 0.01), -30.0),
    "laplace": (Fixed(lambda f: distributions.Laplace(f, 0.5)), lambda f: stats.laplace(f, 0.5), 1.0),
    "rare counts": (OwnPoisson(), lambda f: stats.poisson(np.exp(f)), -3.0),
    "counts": (OwnPoisson(), lambda f: stats.poisson(np.exp(f)), 1.5),
    "large counts": (OwnPoisson(), lambda f: stats.poisson(np.exp(f)), 6.0),
    "binomial": (Fixed(lambda f: distributions.Binomial(50, logits=f)), lambda f: stats.binom(50, special.expit(f)), 2),
    "gamma": (Gamma(5.0), lambda f: stats.gamma(5, scale=np.exp(f) / 5), 2.0),
    "skewed gamma": (Gamma(0.5), lambda f: stats.gamma(0.5, scale=np.exp(f) / 0.5), -9.0),
    "beta": (Fixed(beta), lambda f: stats.beta(20 * special.expit(f), 20 * special.expit(-f)), -0.5),
}


def predictive(likelihood, mean, variance, covariance=None):
    mean, variance = (torch.as_tensor(part, dtype=torch.float64).reshape(-1) for part in (mean, variance))
    frozen = likelihood.copy().double().requires_grad_(False)
    return frozen.predictive(mean[:, None], [GaussianPredictive(mean, variance, covariance)])


def averaged(function, mean, variance):
    f = mean + variance**0.5 * np.linspace(-9, 9, 8001)
    return integrate.trapezoid(function(f) * stats.norm.pdf(f, mean, variance**0.5), f)


@pytest.mark.parametrize("variance", [1e-4, 0.1, 2.0])
@pytest.mark.parametrize("name", LAWS)
def test_predictive_against_scipy(name, variance):
    likelihood, law, mean = LAWS[name]
    p, whole = predictive(likelihood, mean, variance), hasattr(law(0.0), "pmf")
    assert likelihoods.resolve(likelihood).is_discrete == whole
    center = averaged(lambda f: law(f).mean(), mean, variance)
    spread = averaged(lambda f: law(f).var() + (law(f).mean() - center) ** 2, mean, variance)
    assert [p.mean.item(), p.variance.item()] == pytest.approx([center, spread], rel=1e-4)
    for q in 0.01, 0.3, 0.9, 0.99:
        y = p.quantile(q).item()
        below, upto = (averaged(lambda f, end=end: law(f).cdf(end), mean, variance) for end in (y - whole, y))
        assert below - 2e-3 < q < upto + 2e-3
        assert p.cdf(y).item() == pytest.approx(upto, abs=2e-3)
        density = averaged(lambda f, y=y: law(f).pmf(y) if whole else law(f).pdf(y), mean, variance)
        assert p.log_prob(y).item() == pytest.approx(np.log(density), abs=5e-3)


def test_an_outlier_has_its_density():
    y = torch.tensor([[3.0], [6.0], [10.0], [500.0]], dtype=torch.float64)
    expected = [averaged(lambda f, y=one: stats.t.pdf(y, 4, f, 0.05), 0.0, 1.0) for one in y[:, 0].numpy()]
    assert predictive(OwnStudentT(0.05), 0.0, 1.0).log_prob(y)[:, 0] == pytest.approx(np.log(expected), abs=0.02)


@pytest.mark.parametrize("likelihood", [OwnPoisson(), Gamma()])
def test_the_ends_of_the_support(likelihood):
    p = predictive(likelihood, 0.0, 0.5)
    assert p.log_prob([[-1.0], [np.inf]]).isneginf().all()
    assert p.cdf([[-np.inf], [-1.0], [1e30], [np.inf]])[:, 0] == pytest.approx([0, 0, 1, 1], abs=1e-9)
    assert p.quantile([[0.0], [1.0]])[:, 0].tolist() == [0, np.inf]


def test_joint_draws_match_the_covariance_and_leave_the_global_generator_alone():
    covariance = torch.tensor([[0.5, -0.3], [-0.3, 0.4]], dtype=torch.float64)
    own, known = (
        predictive(one, [1.0, 2.0], covariance.diag(), covariance) for one in (OwnPoisson(), likelihoods.Poisson())
    )
    torch.testing.assert_close(own.covariance, known.covariance)
    state = torch.get_rng_state()
    draws, again = (own.sample(100_000, torch.Generator().manual_seed(0)) for _ in range(2))
    assert torch.equal(draws, again)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(draws.T.cov(), known.covariance, rtol=0.05, atol=0)


def test_quantiles_have_gradients():
    mean = torch.tensor([0.3, 1.0], dtype=torch.float64, requires_grad=True)
    high = predictive(Gamma(), mean, [0.01, 1.0]).quantile(0.9)
    torch.testing.assert_close(torch.autograd.grad(high.sum(), mean)[0], high)  # a log link scales y by exp(mean)


@pytest.mark.parametrize("variance", [0.0, 0.3])
def test_the_bound_and_its_steps_match_closed_forms(variance):
    mean = torch.tensor([[-1.0], [1.0], [5.0]], dtype=torch.float64)
    beliefs = Beliefs(mean.new_tensor([0.0, 4.0, 140.0]), mean, torch.full_like(mean, variance))
    for own, known in (OwnPoisson(), likelihoods.Poisson()), (OwnStudentT(2.0), likelihoods.StudentT(4, 2.0)):
        torch.testing.assert_close(own.expected_log_prob(beliefs), known.expected_log_prob(beliefs))
        torch.testing.assert_close(own.newton(beliefs)[0], known.newton(beliefs)[0], rtol=1e-3, atol=1e-6)
        assert (own.newton(beliefs)[1] > 0).all()
    torch.testing.assert_close(OwnPoisson().newton(beliefs)[1], (mean + variance / 2).exp(), rtol=1e-3, atol=0)


def test_starting_targets_invert_the_link():
    y = torch.tensor([0.0, 3.0, 50.0], dtype=torch.float64)
    torch.testing.assert_close(OwnPoisson().stand_in(y, y)[0], (y + 0.5).log())
    torch.testing.assert_close(LAWS["binomial"][0].stand_in(y, y)[0], ((y + 0.5) / (50.5 - y)).log())
    sizes = y.new_tensor([1e-30, 2.0, 1e30])
    torch.testing.assert_close(Gamma().stand_in(sizes, y)[0], sizes.log())
    torch.testing.assert_close(Gamma(1.0).stand_in(y / 10, y)[0], y.new_tensor([0.3, 0.3, 5.0]).log())


def test_capabilities_follow_from_the_distribution():
    assert [one.is_centered for one in (OwnStudentT(), OwnPoisson(), Gamma())] == [True, False, False]
    assert OwnStudentT(0.5).constant_variance.item() == pytest.approx(stats.t.var(4, scale=0.5))
    assert Gamma().constant_variance is None


def problem(kind, rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(rows, 1))
    f = 1.5 + np.sin(6 * X[:, 0])
    noisy = {"poisson": rng.poisson(np.exp(f)), "student_t": f + 0.2 * rng.standard_t(4, rows)}
    return X, (noisy | {"gamma": rng.gamma(6, np.exp(f) / 6)})[kind]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "name", "unit"),
    [(OwnPoisson(), "poisson", 1), (OwnStudentT(), "student_t", 1e-6), (OwnStudentT(), "student_t", 1e6)],
)
def test_a_fit_matches_the_built_in_likelihood(own, name, unit):
    (X, y), (new, truth) = problem(name, 150), problem(name, 100, seed=1)
    models = [dkgp.GPRegressor(likelihood=one, random_state=0).fit(X, unit * y) for one in (own, name)]
    mine, known = (model.predict_dist(new) for model in models)
    assert (np.abs(models[0].predict(new) - known.mean) < 0.05 * known.std).all()
    assert mine.std == pytest.approx(known.std, rel=0.03)
    assert mine.cdf(unit * truth) == pytest.approx(known.cdf(unit * truth), abs=0.02)
    assert mine.log_prob(unit * truth).mean() == pytest.approx(known.log_prob(unit * truth).mean(), abs=0.01)


FAMILIES = {
    "gp": lambda: dkgp.GPRegressor(),
    "deep kernel": lambda: dkgp.DeepKernelRegressor(max_iter=200),
    "process": lambda: dkgp.DeepKernelProcessRegressor(depth=2, n_inducing=16, n_draws=4, max_iter=100),
}


@cache
def fitted(family):
    return FAMILIES[family]().set_params(likelihood=Gamma(), random_state=0).fit(*problem("gamma", 300))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gamma_covers_new_rows(family):
    model, (X, y) = fitted(family), problem("gamma", 600, seed=1)
    given = model.likelihood_.distribution(torch.tensor(1.5 + np.sin(6 * X[:, 0])))
    assert (given.variance / given.mean**2).mean() == pytest.approx(np.var(y / given.mean.numpy()), rel=0.3)
    dist, truth = model.predict_dist(X), np.exp(1.5 + np.sin(6 * X[:, 0]))
    low, high = dist.interval(0.9)
    assert ((low < y) & (y < high)).mean() == pytest.approx(0.9, abs=0.04)
    assert np.abs(model.predict(X) / truth - 1).mean() < 0.08
    assert dkgp.metrics.log_density(dist, y) > stats.gamma.logpdf(y, 6, scale=truth / 6).mean() - 0.05
    few = model.predict_dist(X[:20])
    first, second = few.sample(4000, 0), few.sample(4000, 1)
    energy = np.abs(first - y[:20]).mean() - np.abs(first - second).mean() / 2
    assert dkgp.metrics.crps(few, y[:20]) == pytest.approx(energy, rel=0.03)
    assert model.sample_y(X[:5], 3, random_state=0).shape == (5, 3)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gamma_is_supplied_again_on_loading(family, tmp_path):
    model, X = fitted(family), np.array([[0.5]])
    with pytest.warns(UserWarning, match=r"load\(path, likelihood=Gamma\(...\)\)"):
        dkgp.save(model, tmp_path / "gamma.dkgp")
    loaded = dkgp.load(tmp_path / "gamma.dkgp", likelihood=Gamma())
    assert loaded.predict_dist(X).quantile(0.9) == pytest.approx(model.predict_dist(X).quantile(0.9), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gamma_takes_more_rows(family):
    model, X = copy.deepcopy(fitted(family)), np.full((60, 1), 0.5)
    before = model.predict(X[:1])
    assert 1.1 * before < model.partial_fit(X, np.full(60, 1.5 * before[0])).predict(X[:1]) < 1.5 * before


def test_a_gamma_serves_the_optimizer():
    pytest.importorskip("botorch")
    rng = np.random.default_rng(0)
    search = dkgp.bo.Optimizer({"x": (0.0, 1.0)}, surrogate=dkgp.GPRegressor(likelihood=Gamma(50.0)), random_state=0)
    for x in np.linspace(0, 1, 12):
        search.tell({"x": x}, rng.gamma(200, np.exp(12 * (x - 0.3) ** 2) / 200))
    assert search.ask()[0]["x"] == pytest.approx(0.3, abs=0.12)
    assert search.predict([{"x": 0.6}])[0] == pytest.approx(np.exp(12 * 0.3**2), rel=0.15)


def test_calibration_leaves_a_true_gamma_nearly_as_it_is():
    model, (X, y) = fitted("gp"), problem("gamma", 300, seed=2)
    assert dkgp.calibrate(model, X, y).predict_dist(X).std == pytest.approx(model.predict_dist(X).std, rel=0.15)


class OnlyLogProb(Likelihood):
    def log_prob(self, y, f):
        return -(y - f).abs()


@pytest.mark.parametrize(
    ("likelihood", "error", "words"),
    [
        (OnlyLogProb(), TypeError, r"OnlyLogProb\(\) is incomplete.*distribution\(self, f\)"),
        (Fixed(lambda f: f), TypeError, "must return a torch Distribution"),
        (Fixed(lambda f: distributions.Uniform(f - 1, f + 1)), TypeError, "fixed ends"),
        (Fixed(lambda f: distributions.Binomial(f + 5, logits=f)), TypeError, "fixed ends"),
        (Fixed(lambda f: distributions.Cauchy(f, 1.0)), ValueError, "finite variance"),
        (Fixed(lambda f: distributions.Exponential(f.exp())), ValueError, "rises with f"),
        (OwnPoisson(), ValueError, "y has 0.5"),
        (Gamma(), ValueError, "y has 0,"),
        (Gamma, ValueError, "Pass an instance"),
        (likelihoods.Bernoulli(), ValueError, "Use a classifier"),
        (gpytorch.likelihoods.GaussianLikelihood(), ValueError, "GPyTorch's"),
    ],
)
def test_what_cannot_work_is_refused(likelihood, error, words):
    with pytest.raises(error, match=words):
        dkgp.GPRegressor(likelihood=likelihood).fit(np.arange(6.0)[:, None], np.arange(6) / 2)
