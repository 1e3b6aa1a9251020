"""Tail probabilities, and the likelihoods that read a row's exposure and censoring, against SciPy."""

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch import distributions

from dkgp.likelihoods import Beliefs, Binomial, Gaussian, Poisson, StudentT, records
from dkgp.likelihoods.censored import Censored
from dkgp.likelihoods.exposed import Exposed
from dkgp.likelihoods.tails import log_tail


def column(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


def law(kind, *parameters):
    return kind(*map(column, parameters), validate_args=False)


@pytest.mark.parametrize(
    ("given", "reference", "bounds", "tolerance"),
    [
        (law(distributions.StudentT, 3, 1e3, 200), stats.t(3, 1e3, 200), [-1e5, 0, 1e3, 1100, 1e6], 1e-5),
        (law(distributions.Gamma, 0.2, 3), stats.gamma(0.2, scale=1 / 3), [1e-9, 0.05, 0.1, 20], 1e-5),
        (law(distributions.Gamma, 300, 300), stats.gamma(300, scale=1 / 300), [0.2, 0.95, 1, 3], 1e-5),
        (law(distributions.Beta, 0.5, 4), stats.beta(0.5, 4), [1e-6, 0.1, 0.5, 0.999], 1e-5),
        (law(distributions.Poisson, 3.5), stats.poisson(3.5), [1, 3, 4, 60], 1e-8),
        (law(distributions.Poisson, 1e4), stats.poisson(1e4), [9000, 9990, 10_000, 10_500], 2e-3),
        (law(distributions.NegativeBinomial, 0.4, 0.99), stats.nbinom(0.4, 0.01), [1, 39, 41, 2000], 2e-3),
        (law(distributions.Binomial, 20, 0.3), stats.binom(20, 0.3), [1, 6, 7, 19], 1e-8),
    ],
)
def test_tails_match_scipy(given, reference, bounds, tolerance):
    above, below = (log_tail(given, column(*bounds), column(side)) for side in (1, -1))
    np.testing.assert_allclose(above, reference.logsf(bounds), atol=tolerance)
    np.testing.assert_allclose(below, reference.logcdf(np.array(bounds) - given.support.is_discrete), atol=tolerance)


def test_tails_count_an_atom_at_zero():
    class Hurdle(distributions.Exponential):  # zero with probability 0.3
        def log_prob(self, value):
            return torch.where(value == 0, np.log(0.3), super().log_prob(value) + np.log(0.7))

    bounds = np.array([0, 0.2, 3])
    above = log_tail(law(Hurdle, 1), column(*bounds), column(1), has_atom=True)
    np.testing.assert_allclose(above, np.log(0.7) - bounds, atol=1e-5)


def test_tails_are_differentiable_in_a_shape():
    shape = column(2.5).requires_grad_()
    log_tail(distributions.Gamma(shape, 1.0, validate_args=False), column(1, 6), column(1)).sum().backward()
    lower, upper = (stats.gamma(2.5 + step).logsf([1, 6]).sum() for step in (-1e-5, 1e-5))
    assert shape.grad.item() == pytest.approx((upper - lower) / 2e-5, rel=1e-4)


def test_records_keep_both_facts():
    exposure, sides = column(1e-200, 0.3, 1, 7e12, 1e300), column(1, -1, 0, 1, -1)
    packed = records.pack(exposure, sides)
    assert records.sides_of(packed).equal(sides)
    np.testing.assert_allclose(records.log_exposure_of(packed).exp(), exposure, rtol=1e-12)


@pytest.mark.parametrize(
    ("likelihood", "reference"),
    [
        (Gaussian(1.44), lambda f: stats.norm(f, 1.2)),
        (StudentT(5, 1.5), lambda f: stats.t(5, f, 1.5)),
        (Exposed(Poisson()), lambda f: stats.poisson(6 * np.exp(f))),
        (Exposed(Binomial()), lambda f: stats.binom(6, special.expit(f))),
    ],
)
def test_rows_of_each_side_match_quadrature(likelihood, reference):
    z = np.linspace(-7, 7, 2001)
    given, censored = reference(-0.2 + 0.4 * z), Censored(likelihood)
    exact = given.logpmf(3) if censored.is_discrete else given.logpdf(3)
    logs = np.array([exact, given.logsf(3), given.logcdf(3 - censored.is_discrete)])
    mean, own = column(-0.2, -0.2, -0.2).requires_grad_(), records.pack(column(6, 6, 6), column(0, 1, -1))[:, 0]
    beliefs = Beliefs(column(3, 3, 3)[:, 0], mean, column(0.16, 0.16, 0.16), own)
    found = censored.expected_log_prob(beliefs)
    np.testing.assert_allclose(found.detach(), integrate.trapezoid(logs * stats.norm.pdf(z), z), atol=1e-5)
    densities = np.log(integrate.trapezoid(np.exp(logs) * stats.norm.pdf(z), z))
    np.testing.assert_allclose(censored.log_densities(beliefs).detach(), densities, atol=1e-4)
    slope, curvature = censored.newton(beliefs)
    np.testing.assert_allclose(slope.detach(), torch.autograd.grad(found.sum(), mean)[0], atol=1e-4)
    assert (curvature > 0).all()


def test_tobit_curvature_is_the_second_derivative():
    mean, likelihood = column(-3, 0, 2).requires_grad_(), Censored(Gaussian(1.0))
    own = records.pack(column(1, 1, 1), column(1))[:, 0]
    beliefs = Beliefs(torch.zeros_like(own), mean, column(0.3, 0.3, 0.3), own)
    (slope,) = torch.autograd.grad(likelihood.expected_log_prob(beliefs).sum(), mean, create_graph=True)
    expected = -torch.autograd.grad(slope.sum(), mean)[0]
    np.testing.assert_allclose(likelihood.newton(beliefs)[1].detach(), expected, rtol=1e-6)


@pytest.mark.parametrize("likelihood", [Gaussian(1.0), StudentT(), Poisson(), Exposed(Binomial())])
def test_steps_stay_finite_far_from_a_bound(likelihood):
    mean, own = column(-40, 40, -40, 40).requires_grad_(), records.pack(column(6), column(1, 1, -1, -1))[:, 0]
    beliefs = Beliefs(torch.full_like(own, 3), mean, torch.full_like(mean, 4), own)
    (censored := Censored(likelihood)).expected_log_prob(beliefs).sum().backward()
    slope, curvature = censored.newton(beliefs)
    assert torch.cat([mean.grad, slope, curvature.log()]).isfinite().all()
    assert slope[0] > 0 > slope[3]


@pytest.mark.parametrize("likelihood", [Censored(Gaussian()), Exposed(Poisson())])
def test_a_solver_that_drops_the_records_is_told(likelihood):
    with pytest.raises(ValueError, match="lost their exposure and censoring"):
        likelihood.expected_log_prob(Beliefs(column(1)[:, 0], column(0), column(1)))
