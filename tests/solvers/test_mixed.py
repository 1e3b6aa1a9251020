"""The mixed-model solver, against dense algebra."""

import numpy as np
import pandas as pd
import pytest
import torch

import dkgp
from dkgp.data import Dataset
from dkgp.exceptions import TooLargeError
from dkgp.gp.mixed import GaussianObjective, MixedModel
from dkgp.kernels import RBF, Group, Linear, Matern
from dkgp.kernels.evaluation import terms
from dkgp.models import ExactGP
from dkgp.posteriors.effects import Effects
from dkgp.posteriors.process import Conditioned, Prior
from dkgp.solvers.grouped import MixedFirst

KERNELS = {
    "one": lambda: Group(0),
    "none": lambda: Linear(columns=[2, 3]),
    "crossed": lambda: Group(0) + Group(1),
    "nested": lambda: Group(0) + Group([1, 0]),
    "slopes": lambda: Group(0) + Group(0) * Linear() + Linear(columns=2) * Group(1) + Linear(columns=3),
    "smooth": lambda: Group(0) + Group(1) * Linear(columns=3) + RBF(columns=2) + Linear(columns=3),
}
each_kernel = pytest.mark.parametrize("name", KERNELS)


def table(rows, levels=(20, 6), seed=0):
    """Two columns of labels and two of numbers, with the sum of the groups' effects."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(99)
    labels = [rng.integers(count, size=rows) for count in levels]
    f = sum(size * effects.normal(size=5000)[one] for size, one in zip((1.0, 0.6), labels, strict=True))
    return np.column_stack([*labels, rng.normal(size=(rows, 2))]), f


def problem(name, rows=80):
    x, f = table(rows)
    rng = np.random.default_rng(1)
    x, y, noise = map(torch.tensor, (x, f + np.sin(x[:, 2]) + rng.normal(0, 0.5, rows), rng.uniform(0.1, 0.5, rows)))
    points = x.new_zeros(25 if name == "smooth" else 0, 4)
    points[:, 2] = torch.linspace(-4, 4, len(points))
    return ExactGP.for_data(x, y, kernel=KERNELS[name](), mean="linear"), x, y, noise, points


def processes(name):
    model, x, y, noise, points = problem(name)
    prior = Prior(model.kernel, model.mean)
    return Effects(prior, x, y, noise, points), Conditioned.on(prior, x, y, noise)


def queries(count=24):
    """Rows of which about half have a new label."""
    return torch.tensor(table(count, (30, 9), seed=2)[0])


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)


@each_kernel
def test_predictions_are_the_exact_gps(name):
    (ours, exact), x = processes(name), queries().view(2, 12, 4)
    close(ours.joint(x), exact.joint(x))
    close(ours.mean(x), exact.mean(x))
    close(ours.covariance(x[0, :5], x), exact.covariance(x[0, :5], x))
    for term in terms(ours.parent.kernel):
        close(ours.term_moments(term, x), exact.term_moments(term, x))
        close(ours.term_covariance(term, x[0], x), exact.term_covariance(term, x[0], x))
    rows = exact.points, exact.y, exact.noise
    close(ours.left_out(*rows), exact.left_out(*rows))
    x.requires_grad_()
    close(*(torch.autograd.grad(sum(one.moments(x)).sum(), x) for one in (ours, exact)))


@each_kernel
def test_added_rows_are_exact_one_by_one_or_in_bulk(name):
    (ours, exact), x = processes(name), queries(40)
    rows = x[:20], x[:20, 2], torch.full((20,), 0.3).double()
    expected = exact.condition(*rows)
    every = expected.points, expected.y, expected.noise
    for found in ours.condition(*rows), ours.absorb(*rows):
        close(found.joint(x), expected.joint(x))
        close(found.left_out(*every), expected.left_out(*every))


@each_kernel
def test_trend_is_generalised_least_squares(name):
    (ours, exact), x = processes(name), queries().view(2, 12, 4)

    def design(x):
        return torch.nn.functional.pad(x[..., 2:], (1, 0), value=1.0)

    (response, information), weights = ours.trend(design), exact.solve(design(exact.points))
    term = terms(ours.parent.kernel)[0]
    close(information, design(exact.points).T @ weights)
    close(ours.trend_score(design), design(exact.points).T @ exact.alpha[:, 0])
    close(response(x), design(x) - exact.parent.covariance(exact.points, x).mT @ weights)
    close(response(x, term), -exact.parent.term_covariance(term, exact.points, x).mT @ weights)


@pytest.mark.parametrize("name", ["nested", "slopes", "smooth"])
def test_paths_have_the_posteriors_moments(name):
    ours, x = processes(name)[0], queries()
    mean, variance, covariance = ours.joint(x)
    values = ours.paths(1000, torch.Generator().manual_seed(0), batch=(2,))(x)
    assert torch.corrcoef(values[:, 0])[0, 1].abs() < 0.15
    values = torch.cat(list(values), 1)
    assert ((values.mean(1) - mean) / variance.sqrt()).abs().max() < 0.1
    assert ((values.cov() - covariance) / torch.outer(variance, variance).sqrt()).abs().max() < 0.15


@each_kernel
def test_loss_and_gradient_are_those_of_the_dense_density(name):
    model, x, y, _, points = problem(name)
    mixed = MixedModel(model.kernel, [model.mean], model.likelihood, model.hints.priors)
    objective = GaussianObjective(mixed, *model.replicates(Dataset.of(x, y)), points)
    covariance = model.kernel(x).to_dense() + torch.diag(model.likelihood(x))
    dense = -torch.distributions.MultivariateNormal(model.mean(x), covariance).log_prob(y) - model.log_prior()
    expected = torch.cat([one.flatten() for one in torch.autograd.grad(dense, objective.parameters)])
    torch.testing.assert_close(loss := objective.loss(), dense.detach(), atol=1e-4, rtol=0)
    torch.testing.assert_close(objective.gradient(loss), expected, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("mean", ["zero", "linear"])
@pytest.mark.parametrize("known", [False, True])
@pytest.mark.filterwarnings("ignore:.*each left out")  # the known noise is arbitrary
def test_a_weighted_fit_is_the_exact_gps(mean, known, tmp_path):
    (x, f), rng = table(300, (150, 60)), np.random.default_rng(3)
    y, extra = f + x[:, 2] + rng.normal(0, 0.5, 300), {"sample_weight": rng.uniform(0.2, 2, 300)}
    extra |= {"noise_variance": rng.uniform(0.1, 0.4, 300)} if known else {}
    ours, exact = (
        dkgp.GPRegressor(Group(0) + Group(1), mean=mean, inference=one, hyperparameters="point").fit(x, y, **extra)
        for one in ("mixed", "exact")
    )
    assert ours.log_marginal_likelihood_value_ == pytest.approx(exact.log_marginal_likelihood_value_, abs=0.05)
    new = table(30, (200, 80), seed=4)[0]
    dkgp.save(ours, tmp_path / "model")
    for model in ours, dkgp.load(tmp_path / "model"):
        np.testing.assert_allclose(model.predict(new, True), exact.predict(new, True), atol=0.01)
        if mean == "zero":  # only the exact GP also takes a row out of its mean's coefficients
            np.testing.assert_allclose(model.leave_one_out().mean, exact.leave_one_out().mean, atol=0.01)


@pytest.mark.slow
def test_auto_recovers_thousands_of_crossed_effects():
    x, f = table(9000, (2000, 300))
    X, y = (
        pd.DataFrame({"a": x[:, 0], "b": x[:, 1]}).map("g{:.0f}".format),
        f + np.random.default_rng(1).normal(size=9000),
    )
    model = dkgp.GPRegressor(Group("a") + Group("b")).fit(X[:6000], y[:6000])
    assert model.diagnostics_["inference"] == "mixed"
    found = [*(one.variance.item() for one in model.kernel_.kernels), model.noise_variance_]
    np.testing.assert_allclose(found, [1, 0.36, 1], rtol=0.2)
    low, high = model.predict_dist(X[6000:]).interval(0.95)
    assert 0.935 < np.mean((low < y[6000:]) & (y[6000:] < high)) < 0.965


@pytest.mark.slow
def test_a_smooth_term_is_fitted_as_by_the_exact_gp():
    x, f = table(900, (100, 6))
    x, y = x[:, [0, 2]], f + np.sin(3 * x[:, 2]) + np.random.default_rng(1).normal(0, 0.3, 900)
    ours, exact = (dkgp.GPRegressor(Group(0) + Matern(), inference=one).fit(x, y) for one in ("mixed", "exact"))
    assert ours.diagnostics_["unexplained"] < 1e-3
    np.testing.assert_allclose(ours.predict(x, True), exact.predict(x, True), atol=0.03)


@pytest.mark.slow
def test_auto_keeps_detail_that_the_inducing_points_miss():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.integers(7, size=6000), rng.uniform(size=6000)])
    f = x[:, 0] / 3 + np.sin(900 * x[:, 1]) + np.sin(10 * x[:, 1])
    model = dkgp.GPRegressor(Group(0) + Matern(), inference=MixedFirst(n_inducing=64))
    model.fit(x[:5500], f[:5500] + rng.normal(0, 0.2, 5500))
    assert model.diagnostics_["inference"] == "vecchia"
    assert np.std(model.predict(x[5500:]) - f[5500:]) < 0.4  # the ripple alone has 0.7


@pytest.mark.slow
def test_counts_match_variational_inference_with_a_point_for_every_level():
    x, f = table(300, (25, 1))
    x, y = x[:, :1], np.random.default_rng(1).poisson(np.exp(f + 1))
    options = {"kernel": Group(0, 0.8), "likelihood": "poisson", "optimize": False, "mean": "zero"}
    ours, theirs = (dkgp.GPRegressor(inference=one, **options).fit(x, y) for one in ("mixed", "variational"))
    new = np.arange(30.0)[:, None]
    found, expected = (one.predict_dist(new, latent=True) for one in (ours, theirs))
    np.testing.assert_allclose([found.mean, found.std], [expected.mean, expected.std], atol=0.01)
    assert ours.log_marginal_likelihood_value_ == pytest.approx(theirs.log_marginal_likelihood_value_, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", ["poisson", "student_t", "classes"])
def test_other_likelihoods_recover_the_variances(likelihood):
    (x, f), rng = table(6000, (600, 200)), np.random.default_rng(1)
    if likelihood == "classes":
        model, y = dkgp.GPClassifier(Group(0) + Group(1)), f - 1 + rng.logistic(size=6000) > 0
    else:
        model = dkgp.GPRegressor(Group(0) + Group(1), likelihood=likelihood)
        y = rng.poisson(np.exp(f)) if likelihood == "poisson" else f + rng.standard_t(4, 6000)
    model.fit(x[:, :2], y)
    assert model.diagnostics_["inference"] == "mixed"
    np.testing.assert_allclose([one.variance.item() for one in model.kernel_.kernels], [1, 0.36], rtol=0.3)
    assert np.corrcoef(model.predict_dist(x[:, :2], latent=True).mean, f)[0, 1] > 0.7  # ten labels a level allow 0.8


@pytest.mark.slow
def test_three_classes_beat_their_base_rates():
    x, f = table(2500, (150, 20))
    y = (np.column_stack([f, 0 * f, -f]) + np.random.default_rng(1).gumbel(size=(2500, 3))).argmax(1)
    model = dkgp.GPClassifier(Group(0) + Group(1)).fit(x[:2000, :2], y[:2000])
    loss = -np.log(model.predict_proba(x[2000:, :2])[np.arange(500), y[2000:]]).mean()
    best = -torch.tensor(np.column_stack([f, 0 * f, -f])).log_softmax(1)[np.arange(2000, 2500), y[2000:]].mean()
    assert model.diagnostics_["inference"] == "mixed"
    assert loss < best + 0.08 < np.log(3)


def test_equations_that_cannot_fit_are_refused():
    x = np.column_stack([np.arange(400_000), np.arange(400_000)[::-1]])
    with pytest.raises(TooLargeError, match="400,000 weights in its largest grouping and 400,000 others"):
        dkgp.GPRegressor(Group(0) + Group(1)).fit(x, np.sin(x[:, 0]))
