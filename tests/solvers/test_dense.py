"""The dense variational solver, against direct optimisation of the ELBO, quadrature, SVGP and statsmodels."""

import copy

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from gpytorch.means import ZeroMean
from scipy import integrate, special, stats

import dkgp
from dkgp import kernels, likelihoods
from dkgp.exceptions import TooLargeError
from dkgp.gp.dense import DenseGP
from dkgp.gp.means import constant
from dkgp.likelihoods.base import Beliefs
from dkgp.likelihoods.logistic import expected_log_sigmoid, sigmoid_slopes
from dkgp.posteriors.process import prior_of
from dkgp.solvers import SVGP, VGP, Budget, Dataset, FitContext, GPPrior, Problem, selection


class Gamma(likelihoods.Likelihood):
    def __init__(self):
        super().__init__()
        self.log_shape = torch.nn.Parameter(torch.tensor(1.0, dtype=torch.float64))

    def distribution(self, f):
        shape = self.log_shape.exp()
        return torch.distributions.Gamma(shape, shape / f.exp(), validate_args=False)


def problem(kind, rows=60, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (rows, 2))
    f = np.sin(2 * x[:, 0]) + 0.3 * x[:, 1]
    targets = {
        "two": lambda: rng.random(rows) < special.expit(3 * f),
        "three": lambda: np.digitize(f + 0.4 * rng.normal(size=rows), [-0.5, 0.5]),
        "poisson": lambda: rng.poisson(np.exp(1 + f)),
        "student_t": lambda: f + 0.1 * rng.standard_t(3, rows),
        "heteroscedastic": lambda: f + 0.2 * np.exp(0.7 * x[:, 0]) * rng.normal(size=rows),
        "gamma": lambda: rng.gamma(20, np.exp(f) / 20),
    }
    return x, targets[kind]().astype(float)


def make(kind, **options):
    if kind in ("two", "three"):
        return dkgp.GPClassifier(**options)
    return dkgp.GPRegressor(likelihood=Gamma() if kind == "gamma" else kind, **options)


def latent(model, x):
    found = model.predict_dist(x, latent=True)
    return np.stack([found.mean, found.std])


KINDS = ["two", "three", "poisson", "student_t", "heteroscedastic", "gamma"]


@pytest.mark.parametrize("kind", ["two", "poisson"])
def test_it_finds_the_best_of_all_gaussians(kind):
    x, y = (torch.from_numpy(part) for part in problem(kind, 12))
    kernel = kernels.RBF(lengthscale=0.8, variance=2.0).double()
    likelihood = likelihoods.Bernoulli() if kind == "two" else likelihoods.Poisson()
    solution = VGP().condition(GPPrior(kernel, ZeroMean()), likelihood, Dataset.of(x, y), FitContext())

    root = torch.linalg.cholesky(2 * (-torch.cdist(x, x).square() / (2 * 0.8**2)).exp())
    center, factor = torch.zeros_like(y).requires_grad_(), (0.3 * torch.eye(12).double()).requires_grad_()
    nodes, weights = map(torch.from_numpy, special.roots_hermitenorm(60))
    optimizer = torch.optim.LBFGS([center, factor], max_iter=300, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        f = (root @ center)[:, None] + (root @ factor.tril()).norm(dim=1, keepdim=True) * nodes
        logs = y[:, None] * f - (f.exp().log1p() if kind == "two" else f.exp() + (y[:, None] + 1).lgamma())
        squares = center.square().sum() + factor.tril().square().sum()
        total = (squares - 12) / 2 - factor.diagonal().abs().log().sum() - (logs @ weights).sum() / weights.sum()
        total.backward()
        return total

    optimizer.step(loss)
    found = solution.posterior(x, latent=True)
    assert solution.log_evidence == pytest.approx(-loss().item(), abs=3e-3)
    np.testing.assert_allclose(found.mean, (root @ center).detach(), atol=0.02)
    np.testing.assert_allclose(found.std, (root @ factor.tril()).norm(dim=1).detach(), rtol=0.02)


@pytest.mark.parametrize("kernel", [kernels.Matern(lengthscale=0.8), kernels.RBF(lengthscale=0.8) + kernels.Linear()])
def test_the_gradient_is_that_of_the_settled_bound(kernel):
    rows = Dataset.of(*(torch.from_numpy(part) for part in problem("gamma", 25))).canonical()
    kernel = dkgp.models.ExactGP.for_data(rows.x, rows.y.log(), kernel=kernel).kernel
    sites = torch.full((25, 1), 3.0).double(), rows.y.log()[:, None]
    model = DenseGP([kernel], [constant(rows.y.new_tensor(0.5))], Gamma(), [], *sites)

    def bound():
        sites = model.sites(rows)
        assert sites.settle(1e-10, 50, Budget())
        model.precision, model.values = sites.precision, sites.values
        return sites.bound

    bound()
    free = [p for p in model.parameters() if p.requires_grad]
    for parameter, slope in zip(free, torch.autograd.grad(model.loss(*rows), free), strict=True):
        ends = []
        for step in 0.01, -0.02, 0.01:
            parameter.data += step
            ends.append(bound())
        assert slope.sum().item() == pytest.approx((ends[1] - ends[0]) / 0.02, rel=0.01, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_reaches_svgp_with_every_row_as_a_point(kind):
    (x, y), (new, truth) = problem(kind), problem(kind, 300, seed=1)
    dense, svgp = make(kind).fit(x, y), make(kind, inference="variational").fit(x, y)
    report = dense.diagnostics_
    assert (report["inference"], report["n_inducing"], report["unexplained"], report["jitter"]) == ("dense", 60, 0, 0)
    assert report["settled"]
    assert report["converged"]
    assert 0 < dense.n_iter_ == len(dense.history_) < 30
    assert dense.log_marginal_likelihood_value_ > svgp.log_marginal_likelihood_value_ - 0.5
    ours, theirs = (np.mean(one.predict_dist(new).log_prob(truth)) for one in (dense, svgp))
    assert ours > theirs - 0.03


@pytest.mark.parametrize(("kind", "level"), [("poisson", 1.0), ("poisson", -3.0), ("gamma", 0.0)])
def test_a_linear_mean_is_the_glm(kind, level):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    rate = np.exp(level + x @ [0.7, -0.4])
    y = rng.poisson(rate) if kind == "poisson" else rng.gamma(1.5, rate / 1.5)
    none = kernels.RBF(lengthscale=1.0, variance=1e-8, fixed=("lengthscale", "variance"))
    model = make(kind, kernel=none, mean="linear").fit(x, y)
    family = sm.families.Poisson() if kind == "poisson" else sm.families.Gamma(sm.families.links.Log())
    glm = sm.GLM(y, sm.add_constant(x), family).fit()
    values = prior_of(model.posterior_._processes[0]).mean(torch.eye(3).double()[:, 1:]).numpy()
    assert (np.abs([values[0], *(values[1:] - values[0])] - glm.params) < 0.1 * glm.bse).all()


def test_a_dispersion_is_learned_beside_the_kernel():
    model = make("gamma").fit(*problem("gamma", 200))
    assert model.posterior_._likelihood.log_shape.exp().item() == pytest.approx(20, rel=0.25)
    assert model.n_iter_ < 15


@pytest.mark.parametrize("kind", ["two", "poisson", "student_t"])
def test_weights_are_repeats_in_any_order(kind):
    (x, y), counts = problem(kind, 30), np.arange(30) % 3 + 1
    order = np.random.default_rng(0).permutation(np.repeat(np.arange(30), counts))
    weighted, repeated = make(kind).fit(x, y, sample_weight=counts), make(kind).fit(x[order], y[order])
    np.testing.assert_allclose(latent(weighted, x), latent(repeated, x), atol=1e-6)
    assert np.abs(latent(weighted, x) - latent(make(kind).fit(x, y), x)).max() > 0.01


def test_rows_at_one_input_share_a_site():
    x, y = problem("poisson", 60)
    x = x.round()
    kernel = kernels.RBF(lengthscale=1.0, variance=1.0).double()
    given = GPPrior(kernel, ZeroMean()), likelihoods.Poisson(), Dataset.of(*map(torch.from_numpy, (x, y))), FitContext()
    dense, svgp = VGP().condition(*given), SVGP().condition(*given)
    assert dense.diagnostics["n_inducing"] == len(np.unique(x, axis=0)) < 30
    assert dense.log_evidence == pytest.approx(svgp.log_evidence, abs=0.02)


@pytest.mark.parametrize("kind", ["poisson", "student_t", "isolated"])
def test_leaving_a_row_out_is_near_a_solve_without_it(kind):
    x, y = problem("student_t" if kind == "isolated" else kind, 40)
    if kind == "isolated":  # each row has a leverage of nearly 1
        kernel = kernels.RBF(lengthscale=0.3, variance=1.0)
        model = dkgp.GPRegressor(kernel, likelihood=likelihoods.StudentT(scale=0.01), optimize=False).fit(x, y)
    else:
        model = make(kind).fit(x, y)
    left, prior = model.leave_one_out(latent=True), prior_of(model.posterior_._processes[0])
    for row in range(0, 40, 8):
        others = Dataset.of(*(torch.from_numpy(np.delete(part, row, 0)) for part in (x, y)))
        given = GPPrior(prior.kernel, prior.mean_function), model.posterior_._likelihood, others, FitContext()
        solved = VGP().condition(*given).posterior(torch.from_numpy(x[[row]]), latent=True)
        assert left.mean[row] == pytest.approx(solved.mean.item(), abs=0.25 * solved.std.item())
        assert left.std[row] == pytest.approx(solved.std.item(), rel=0.1)


@pytest.mark.parametrize("kind", ["three", "heteroscedastic", "gamma"])
def test_a_warm_start_has_little_left_to_do(kind):
    x, y = problem(kind)
    model = make(kind, warm_start=True).fit(x, y)
    cold = make(kind).fit(x[1:], y[1:])
    model.fit(x[1:], y[1:])
    assert model.history_.loss[0] < cold.history_.loss[0]
    assert model.log_marginal_likelihood_value_ == pytest.approx(cold.log_marginal_likelihood_value_, abs=1.0)


@pytest.mark.parametrize("kind", ["two", "student_t"])
def test_limits_and_a_fixed_kernel(kind):
    x, y = problem(kind)
    for options, stopped, steps in [({"max_iter": 0}, "max_iter", 0), ({"max_iter": 1}, "max_iter", 1)]:
        model = make(kind, **options).fit(x, y)
        assert (model.diagnostics_["stopped"], model.n_iter_) == (stopped, steps)
    hurried = make(kind, max_time=1e-6).fit(x, y)
    assert (hurried.diagnostics_["stopped"], hurried.diagnostics_["inference"]) == ("max_time", "dense")
    assert np.corrcoef(latent(hurried, x)[0], y)[0, 1] > 0.5
    held = make(kind, kernel=kernels.RBF(lengthscale=0.7, variance=2.0), optimize=False).fit(x, y)
    assert (held.kernel_.lengthscale.item(), held.kernel_.variance.item()) == pytest.approx((0.7, 2.0))
    assert held.diagnostics_["converged"]


@pytest.mark.parametrize("kind", ["three", "heteroscedastic"])
def test_a_checkpoint_and_a_file_repeat_the_fit(kind, tmp_path, monkeypatch):
    x, y = problem(kind, 30)
    first = make(kind, checkpoint=tmp_path / "fit", inference=VGP()).fit(x, y)
    monkeypatch.setattr(DenseGP, "search", None)
    second = make(kind, checkpoint=tmp_path / "fit", inference=VGP()).fit(x, y)
    np.testing.assert_array_equal(latent(first, x), latent(second, x))
    dkgp.save(first, tmp_path / "model.dkgp")
    np.testing.assert_allclose(latent(first, x), latent(dkgp.load(tmp_path / "model.dkgp"), x), atol=1e-9)


@pytest.mark.parametrize(("kind", "value"), [("poisson", 0), ("poisson", 5), ("student_t", 5), ("heteroscedastic", 5)])
def test_a_constant_target(kind, value):
    x = problem(kind, 30)[0]
    model = make(kind).fit(x, np.full(30, value))
    np.testing.assert_allclose(model.predict(x), value, atol=0.15)
    assert latent(model, x + 50)[1].min() > 0.1


def test_separable_classes_settle():
    x = np.random.default_rng(0).normal(size=(250, 2))
    model = dkgp.GPClassifier().fit(x, x.sum(1) > 0)
    assert model.kernel_.variance > 1000
    assert model.diagnostics_["settled"]
    assert model.diagnostics_["converged"]
    low, middle, high = model.predict_proba([[-0.5, 0], [0, 0], [0.5, 0]])[:, 1]
    assert low < 0.01 < 0.1 < middle < 0.9 < 0.99 < high


@pytest.mark.parametrize("std", [0.1, 2.9, 3.1, 40.0])
def test_logistic_expectations_at_any_width(std):
    for mean in -std, 0.3, 2 * std:

        def expected(function, mean=mean):
            ends = mean - 10 * std, mean + 10 * std
            return integrate.quad(lambda f: function(f) * stats.norm.pdf(f, mean, std), *ends, points=[-5, 0, 5])[0]

        moments = torch.tensor([[mean], [std**2]], dtype=torch.float64)
        found = [one.item() for one in (expected_log_sigmoid(*moments), *sigmoid_slopes(*moments))]
        functions = special.log_expit, lambda f: special.expit(-f), stats.logistic.pdf
        assert found == pytest.approx([expected(one) for one in functions], rel=1e-4)
    beliefs = Beliefs(torch.zeros(1).double(), -moments[:1], moments[1:])
    assert likelihoods.Bernoulli().newton(beliefs)[1].item() == pytest.approx(found[2])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["three", "poisson"])
def test_many_added_rows_go_to_inducing_points(kind, monkeypatch):
    monkeypatch.setattr("dkgp.solvers.outgrown.most_rows", lambda likelihood: 500)
    (x, y), (more, targets), (new, truth) = problem(kind, 100), problem(kind, 1100, 1), problem(kind, 500, 2)
    model = make(kind).fit(x, y)
    before = np.mean(model.predict_dist(new).log_prob(truth))
    far = model.predict_dist(new + 100, latent=True).std.max()  # it has the error of the mean
    assert copy.deepcopy(model).partial_fit(more[:50], targets[:50]).diagnostics_["inference"] == "dense"
    report = model.partial_fit(more, targets).diagnostics_
    assert (report["inference"], report["n_inducing"]) == ("variational", 100)
    assert np.mean(model.predict_dist(new).log_prob(truth)) > before + 0.01
    assert np.isfinite(model.leave_one_out().log_prob(np.concatenate([y, targets]))).all()
    assert model.predict_dist(new + 100, latent=True).std.max() <= 1.01 * far


def chosen(rows, likelihood, kernel=None, asked=(), seconds=None, inference="auto"):
    context = FitContext(Budget.of(seconds), columns=[kernels.summary.Column(0)])
    return selection.select(inference, Problem(rows, likelihood), kernel, asked, context)[0].name


def test_when_auto_takes_it():
    two, counts = likelihoods.Bernoulli(), likelihoods.Poisson()
    assert {chosen(1000, two), chosen(2000, counts), chosen(500, likelihoods.Softmax(10))} == {"dense"}
    assert {chosen(2000, two), chosen(4000, counts), chosen(1000, likelihoods.Softmax(10))} == {"variational"}
    for option in "n_inducing", "inducing_points", "batch_size", "learning_rate":
        assert chosen(100, two, asked=[option]) == "variational"
    assert chosen(100, two, kernels.DeepKernel(torch.nn.Linear(1, 2), kernels.RBF())) == "variational"
    assert chosen(1500, two, seconds=0.01) == "variational"
    assert chosen(100, likelihoods.Gaussian(), inference="dense") == "exact"


def test_refusals():
    with pytest.raises(ValueError, match="Use inference='dense'"):
        make("poisson", inference="exact").fit(*problem("poisson"))
    with pytest.raises(ValueError, match="needs counts"):
        make("poisson", inference="dense").fit(*problem("student_t"))
    with pytest.raises(TooLargeError, match=r"dense on 1,000,000 rows.*inference='variational'"):
        chosen(10**6, likelihoods.Poisson(), inference="dense")
    rows = Dataset.of(*map(torch.from_numpy, problem("three")))
    with pytest.raises(ValueError, match="prior has 1 mean"):
        VGP().condition(GPPrior(kernels.RBF(), ZeroMean()), likelihoods.Softmax(3), rows, FitContext())
