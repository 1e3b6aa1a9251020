"""The negative binomial, beta, gamma and Tweedie likelihoods, against SciPy's laws and statsmodels' fits."""

import copy
from functools import cache

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import integrate, special, stats
from statsmodels.othermod.betareg import BetaModel

import dkgp
from dkgp import kernels
from dkgp.exceptions import AccuracyWarning
from dkgp.likelihoods import Beliefs, Beta, Gamma, NegativeBinomial, Tweedie
from dkgp.predictive import GaussianPredictive
from dkgp.storage import registry


class Compound:
    """A Poisson number of gamma amounts, by the plain sum over that number."""

    def __init__(self, f, power, dispersion, terms=150):
        self.mu, self.power, self.dispersion = np.exp(f), power, dispersion
        self.count = self.mu ** (2 - power) / (dispersion * (2 - power))
        self.shape, self.scale = (2 - power) / (power - 1), dispersion * (power - 1) * self.mu ** (power - 1)
        self.numbers = np.arange(1, terms)[:, None]

    def _sum(self, method, y):
        each = getattr(stats.gamma, method)(y, self.numbers * self.shape, scale=self.scale)
        return (stats.poisson.pmf(self.numbers, self.count) * each).sum(0)

    def pdf(self, y):
        return self._sum("pdf", y) if y > 0 else np.exp(-self.count)

    def cdf(self, y):
        return (y >= 0) * np.exp(-self.count) + self._sum("cdf", y)

    def mean(self):
        return self.mu

    def var(self):
        return self.dispersion * self.mu**self.power

    def rvs(self, random_state):
        return random_state.gamma(random_state.poisson(self.count) * self.shape, self.scale)


def law_of(likelihood):
    d = likelihood.dispersion.item()
    return {
        NegativeBinomial: lambda f: stats.nbinom(1 / d, 1 / (1 + d * np.exp(f))),
        Gamma: lambda f: stats.gamma(1 / d, scale=d * np.exp(f)),
        Beta: lambda f: stats.beta(special.expit(f) / d, special.expit(-f) / d),
        Tweedie: lambda f: Compound(f, likelihood.power.item(), d),
    }[type(likelihood)]


def density(law, y):
    return law.pmf(y) if hasattr(law, "pmf") else law.pdf(y)


CASES = {
    "counts": (NegativeBinomial(0.5), 1.5),
    "rare counts": (NegativeBinomial(8.0), -2.0),
    "large counts": (NegativeBinomial(0.002), 12.0),
    "nearly Poisson": (NegativeBinomial(1e-6), 3.0),
    "gamma": (Gamma(0.2), 2.0),
    "small shape": (Gamma(20.0), -9.0),
    "large shape": (Gamma(1e-3), 40.0),
    "beta": (Beta(0.05), -0.5),
    "near 0": (Beta(0.01), -5.0),
    "near 1": (Beta(0.002), 4.0),
    "U-shaped": (Beta(1.0), -1.0),
    "mostly zeros": (Tweedie(1.5, 6.0), 0.0),
    "few zeros": (Tweedie(1.3, 1.0), 1.0),
    "nearly counts": (Tweedie(1.08, 2.0), 0.0),
    "nearly gamma": (Tweedie(1.9, 0.4), 3.0),
}


def predictive(likelihood, mean, variance, covariance=None):
    mean, variance = (torch.as_tensor(part, dtype=torch.float64).reshape(-1) for part in (mean, variance))
    return likelihood.predictive(mean[:, None], [GaussianPredictive(mean, variance, covariance)])


def averaged(function, mean, variance):
    f = mean + variance**0.5 * np.linspace(-9, 9, 1201 if variance > 0.5 else 301)
    return integrate.trapezoid(function(f) * stats.norm.pdf(f, mean, variance**0.5), f)


@pytest.mark.parametrize("variance", [1e-4, 0.05, 1.0])
@pytest.mark.parametrize("name", CASES)
def test_predictive_against_scipy(name, variance):
    likelihood, mean = CASES[name]
    p, law, whole = predictive(likelihood, mean, variance), law_of(likelihood), likelihood.is_discrete
    center = averaged(lambda f: law(f).mean(), mean, variance)
    spread = averaged(lambda f: law(f).var() + (law(f).mean() - center) ** 2, mean, variance)
    assert [p.mean.item(), p.variance.item()] == pytest.approx([center, spread], rel=1e-4)
    draws = p.sample(20_000, torch.Generator().manual_seed(0))
    for q in 0.025, 0.5, 0.975:
        y = p.quantile(q).item()
        upto = averaged(lambda f, y=y: law(f).cdf(y), mean, variance)
        below = averaged(lambda f, y=y: law(f).cdf(y - 1), mean, variance) if whole else upto * (y > 0)
        assert below - 2e-5 < q < upto + 2e-5
        assert p.cdf(y).item() == pytest.approx(upto, abs=2e-5)
        assert (draws <= y).double().mean().item() == pytest.approx(upto, abs=0.012)
        expected = averaged(lambda f, y=y: density(law(f), y), mean, variance)
        assert p.log_prob(y).item() == pytest.approx(np.log(expected), abs=1e-3)


@pytest.mark.parametrize(("power", "dispersion"), [(1.5, 0.002), (1.1, 0.01), (1.9, 0.02)])
def test_a_tweedie_sum_of_hundreds_of_amounts(power, dispersion):
    own, law = Tweedie(power, dispersion).distribution(torch.zeros(1).double()), Compound(0.0, power, dispersion, 2000)
    for y in 1 + dispersion**0.5 * np.array([-3.0, 0.3, 4.0]):
        assert own.log_prob(torch.tensor(y)).item() == pytest.approx(np.log(law.pdf(y)[0]), abs=1e-7)
        assert own.cdf(torch.tensor(y)).item() == pytest.approx(law.cdf(y)[0], abs=1e-7)


@pytest.mark.parametrize("name", ["counts", "gamma", "beta", "mostly zeros"])
def test_the_ends_of_the_range(name):
    p = predictive(CASES[name][0], 0.0, 0.5)
    assert p.log_prob([[-1.0], [np.inf]]).isneginf().all()
    assert p.cdf([[-np.inf], [-1e-9], [1e30], [np.inf]])[:, 0].tolist() == pytest.approx([0, 0, 1, 1], abs=1e-12)
    assert p.quantile([[0.0], [1.0]])[:, 0].tolist() == [0, 1 if name == "beta" else np.inf]
    wild = predictive(CASES[name][0], [0.0, -30.0, 30.0], [400.0, 1.0, 1e-12])
    assert (wild.quantile([[1e-9], [0.5], [1 - 1e-9]]).diff(dim=0) >= 0).all()


@pytest.mark.parametrize("name", ["gamma", "beta", "few zeros"])
def test_predictions_have_gradients(name):
    def outputs(mean, variance):
        p = predictive(CASES[name][0], mean, variance)
        return p.mean, p.variance, p.cdf(0.4), p.quantile(0.8), p.log_prob(0.4)

    moments = [torch.tensor(part, dtype=torch.float64, requires_grad=True) for part in ([0.3, -1.0], [0.01, 1.0])]
    assert torch.autograd.gradcheck(outputs, moments, eps=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", ["counts", "gamma", "beta", "few zeros"])
def test_joint_draws_match_the_covariance(name):
    covariance = torch.tensor([[0.3, -0.2], [-0.2, 0.25]], dtype=torch.float64)
    p, state = predictive(CASES[name][0], [0.5, 1.0], covariance.diag(), covariance), torch.get_rng_state()
    torch.testing.assert_close(
        p.sample(100_000, torch.Generator().manual_seed(0)).T.cov(), p.covariance, rtol=0.06, atol=0
    )
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "y"), [("counts", 0.0), ("counts", 7.0), ("gamma", 5.0), ("beta", 0.3), ("few zeros", 0), ("few zeros", 4)]
)
def test_the_bound_and_its_steps(name, y):
    likelihood, center = CASES[name]
    mean, variance = (torch.tensor([[one]], dtype=torch.float64, requires_grad=True) for one in (center, 0.1))
    beliefs = Beliefs(mean.new_tensor([y]), mean, variance)
    value, (slope, curvature) = likelihood.expected_log_prob(beliefs), likelihood.newton(beliefs)
    assert value.item() == pytest.approx(averaged(lambda f: np.log(density(law_of(likelihood)(f), y)), center, 0.1))
    by_mean, by_variance = torch.autograd.grad(value, [mean, variance])
    torch.testing.assert_close([slope, curvature], [by_mean, -2 * by_variance])


TRUTHS = {
    "negative_binomial": NegativeBinomial(0.5),
    "gamma": Gamma(0.8),
    "beta": Beta(0.1),
    "tweedie": Tweedie(1.4, 3),
}


def problem(name, rows, seed=0, linear=False):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(rows, 2))
    f = 0.2 + (X @ [2.0, -1.0] if linear else np.sin(5 * X[:, 0]) + X[:, 1])
    return X, law_of(TRUTHS[name])(f).rvs(random_state=rng).astype(float), f


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["auto", "variational"])
@pytest.mark.parametrize("name", TRUTHS)
def test_a_linear_kernel_gives_the_generalised_linear_model(name, inference):
    X, y, _ = problem(name, 500, linear=True)
    model = dkgp.GPRegressor(kernels.Linear(), likelihood=name, inference=inference, random_state=0).fit(X, y)
    design, own, log = sm.add_constant(X), model.likelihood_, sm.families.links.Log()
    if name == "negative_binomial":
        peer = sm.NegativeBinomial(y, design).fit(disp=False)
        assert own.dispersion.item() == pytest.approx(peer.params[-1], rel=0.05)
    elif name == "beta":
        peer = BetaModel(y, design).fit(disp=False)
        assert own.dispersion.item() == pytest.approx(np.exp(-peer.params[-1]), rel=0.05)
    else:
        family = sm.families.Gamma(log) if name == "gamma" else sm.families.Tweedie(log, own.power.item())
        peer = sm.GLM(y, design, family).fit()
        assert own.dispersion.item() == pytest.approx(peer.scale, rel=0.15)
    errors = np.sqrt(np.einsum("ni,ij,nj->n", design, peer.cov_params()[:3, :3], design))
    assert np.abs((model.predict_dist(X, latent=True).mean - design @ peer.params[:3]) / errors).max() < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["auto", "variational", "vecchia"])
def test_the_level_is_that_of_the_mean_and_not_of_the_logarithms(inference):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(300, 1))
    y = rng.gamma(0.2, 5 * np.exp(2 * X[:, 0]))  # log y is 3.7 below f on average
    model = dkgp.GPRegressor(kernels.Linear(), likelihood="gamma", inference=inference, random_state=0).fit(X, y)
    assert np.mean(y / model.predict(X)) == pytest.approx(1, abs=0.1)


FAMILIES = {
    "gp": lambda: dkgp.GPRegressor(n_inducing=30),
    "vecchia": lambda: dkgp.GPRegressor(inference="vecchia", n_neighbors=32),
    "deep kernel": lambda: dkgp.DeepKernelRegressor(max_iter=60, n_inducing=16),
    "process": lambda: dkgp.DeepKernelProcessRegressor(depth=2, n_inducing=16, n_draws=4, max_iter=60),
}


@cache
def fitted(name, family):
    return FAMILIES[family]().set_params(likelihood=name, random_state=0).fit(*problem(name, 300)[:2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family"),
    [*((name, "gp") for name in TRUTHS), *zip(TRUTHS, ["deep kernel", "process", "vecchia", "process"], strict=True)],
)
def test_every_family_covers_saves_and_takes_more_rows(name, family, tmp_path):
    model, (X, y, f) = fitted(name, family), problem(name, 500, seed=1)
    dist, truth = model.predict_dist(X), predictive(TRUTHS[name], f, 0 * f + 1e-12)
    assert dkgp.metrics.log_density(dist, y) > truth.log_prob(y).mean() - 0.07
    assert dkgp.metrics.calibration_error(dist, y, n_bins=2) < 0.05
    assert 0.92 < dkgp.metrics.coverage(dist, y) < (0.98 if name in ("beta", "gamma") else 0.995)
    dkgp.save(model, tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp")
    np.testing.assert_allclose(loaded.predict_dist(X[:5]).quantile(0.9), model.predict_dist(X[:5]).quantile(0.9), 1e-6)
    before, high = loaded.predict(X[:1]), loaded.predict_dist(X[:1]).quantile(0.9)
    assert before < loaded.partial_fit(X[[0] * 20], high.repeat(20)).predict(X[:1]) < high


@pytest.mark.parametrize("name", TRUTHS)
def test_crps_is_the_energy_score(name):
    _, y, f = problem(name, 10, seed=2)
    dist = predictive(TRUTHS[name], f, 0 * f + 0.1)
    first, second = dist.sample(60_000, torch.Generator().manual_seed(0)).numpy().reshape(2, -1, 10)
    assert dkgp.metrics.crps(dist, y) == pytest.approx(
        np.abs(first - y).mean() - np.abs(first - second).mean() / 2, 0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "unit"), [("gamma", 1e-12), ("tweedie", 1e12)])
def test_units_do_not_matter(name, unit):
    (X, y, _), model = problem(name, 300), fitted(name, "gp")
    found, expected = (one.predict_dist(X[:9]).quantile(0.9) for one in (copy.copy(model).fit(X, unit * y), model))
    np.testing.assert_allclose(found, unit * expected, rtol=1e-3)


def test_given_parameters_stay_and_are_saved(tmp_path):
    X, y, _ = problem("tweedie", 40)
    dkgp.save(dkgp.GPRegressor(likelihood=Tweedie(1.3, 2.5), max_iter=5).fit(X, y), tmp_path / "model.dkgp")
    model = dkgp.load(tmp_path / "model.dkgp")
    for own in model.likelihood_, model.fit(X, 10 * y).likelihood_:
        assert [own.power.item(), own.dispersion.item()] == pytest.approx([1.3, 2.5], rel=1e-12)
    with pytest.raises(TypeError, match=r"exact zeros.*conformalize"):
        dkgp.calibrate(model, X, y)


def test_a_mean_that_only_a_remote_tail_explains_is_announced():
    X, y, _ = problem("gamma", 40)
    model = dkgp.GPRegressor(kernels.RBF(1.0, 25.0), likelihood="gamma", optimize=False, max_iter=5).fit(X, y)
    with pytest.warns(AccuracyWarning, match=r"At 1 point.*quantile"):
        model.predict([[0.5, 0.5], [90, 90]])


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("negative_binomial", -1.0, "needs counts.*has -1"),
        ("negative_binomial", 0.5, "needs counts.*has 0.5.*exposure"),
        ("gamma", 0.0, "above 0.*tweedie"),
        ("beta", 1.0, "strictly between 0 and 1.*has 1 "),
        ("beta", 0.0, "strictly between 0 and 1.*has 0 "),
        ("tweedie", -0.1, "0 or more.*has -0.1"),
    ],
)
def test_targets_out_of_range_are_refused(name, value, words):
    X, y, _ = problem(name, 20)
    y[7] = value
    with pytest.raises(ValueError, match=words):
        dkgp.GPRegressor(likelihood=name).fit(X, y)


@pytest.mark.parametrize(("options", "words"), [({"power": 2}, "between 1 and 2"), ({"dispersion": 0}, "above 0")])
def test_bad_parameters_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        Tweedie(**options)


def test_a_callers_class_may_share_the_name_of_one_of_these(tmp_path):
    before = dict(registry.BY_NAME), dict(registry.BY_CLASS)
    try:

        @dkgp.register("Gamma")
        class Own(dkgp.likelihoods.Likelihood):
            def distribution(self, f):
                return torch.distributions.Gamma(2.0, 2 / f.exp())

        for likelihood in Own(), Gamma():
            model = dkgp.GPRegressor(likelihood=likelihood, max_iter=2).fit(*problem("gamma", 20)[:2])
            dkgp.save(model, tmp_path / "model.dkgp")
            assert type(dkgp.load(tmp_path / "model.dkgp").likelihood_) is type(likelihood)
    finally:
        for table, entries in zip((registry.BY_NAME, registry.BY_CLASS), before, strict=True):
            table.clear()
            table.update(entries)
