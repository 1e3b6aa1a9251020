"""Sparse, variational and iterative inference against the exact GP."""

import numpy as np
import pytest
import torch
from gpytorch.means import ZeroMean
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import dkgp
from dkgp import GPRegressor, kernels
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.gp.variational import Latents, VariationalGP
from dkgp.likelihoods import Gaussian, Poisson, StudentT
from dkgp.models import ExactGP, variational_gp
from dkgp.posteriors import iterative
from dkgp.posteriors.process import Prior
from dkgp.solvers import CG, Budget, FitContext, Problem, selection, sgpr
from dkgp.solvers.cg import stochastic_loss
from dkgp.solvers.sgpr import collapse
from tests.problems import base

X, Y, X_TEST, Y_TEST = base()


def fixed(inference, kernel=None, noise=0.02, **options):
    kernel = kernel or kernels.Matern(1.5, [0.4, 0.6], 2.0)
    return GPRegressor(kernel, mean="zero", noise_variance=noise, optimize=False, inference=inference, **options)


@pytest.mark.parametrize("inference", ["sparse", "variational"])
@pytest.mark.parametrize(
    "points", [{"inducing_points": np.vstack([X, X[:5]])}, {"n_inducing": 500}], ids=["given", "too many"]
)
def test_with_points_at_the_data_it_is_the_exact_gp(inference, points):
    x, y, weights = np.vstack([X, X[:9]]), np.append(Y, Y[9:18]), np.linspace(0.5, 2, 69)
    model, exact = fixed(inference, **points).fit(x, y, weights), fixed("exact").fit(x, y, weights)
    assert model.diagnostics_["n_inducing"] == 60
    for got, expected in zip(
        model.predict(X_TEST[:20], return_cov=True), exact.predict(X_TEST[:20], return_cov=True), strict=True
    ):
        np.testing.assert_allclose(got, expected, atol=1e-6)
    assert model.log_marginal_likelihood_value_ == pytest.approx(exact.log_marginal_likelihood_value_, abs=1e-5)


@given(seed=st.integers(0, 100), count=st.integers(8, 50))
def test_the_bound_is_titsias_s_and_below_the_evidence(seed, count):
    x, y, *_ = base(seed)
    sparse, variational = (fixed(name, inducing_points=x[:count]).fit(x, y) for name in ("sparse", "variational"))
    k = sparse.kernel_(torch.tensor(x)).to_dense().detach()
    q = k[:, :count] @ torch.linalg.solve(k[:count, :count], k[:count])
    density = torch.distributions.MultivariateNormal(
        torch.zeros(60).double(), q + 0.02 * torch.eye(60).double(), validate_args=False
    )
    bound = (density.log_prob(torch.tensor(y)) - (k - q).trace() / 0.04).item()
    assert sparse.log_marginal_likelihood_value_ == pytest.approx(bound, abs=1e-6)
    assert variational.log_marginal_likelihood_value_ == pytest.approx(bound, abs=1e-5)
    assert bound < fixed("exact").fit(x, y).log_marginal_likelihood_value_


def test_chosen_points_beat_random_ones_and_too_few_are_announced():
    x, y, *_ = base(rows=1000)
    chosen, random = fixed("sparse", n_inducing=60).fit(x, y), fixed("sparse", inducing_points=x[:60]).fit(x, y)
    assert chosen.diagnostics_["unexplained"] < 0.8 * random.diagnostics_["unexplained"]
    with pytest.warns(AccuracyWarning, match="unexplained"):
        fixed("sparse", n_inducing=2).fit(x, y)


def test_a_pass_that_falls_behind_equals_one_on_the_points_that_it_kept():
    x, y, query, _ = map(torch.tensor, base(rows=5000))
    model, rows = ExactGP.for_data(x, y, kernel=kernels.Matern(1.5, 0.3)), Dataset.of(x, y, 0.5 + x[:, 0])
    parts = Prior(model.kernel, model.mean), model.likelihood, rows
    late = collapse(*parts, 90, torch.Generator().manual_seed(0), Budget(0.0))
    assert late.diagnostics["n_inducing"] == 30
    calm = collapse(*parts, late.posterior._processes[0].points, torch.Generator(), Budget())
    assert late.log_evidence == pytest.approx(calm.log_evidence, rel=1e-8)
    for name in "n_inducing", "unexplained", "jitter":
        assert late.diagnostics[name] == pytest.approx(calm.diagnostics[name], rel=1e-8)
    torch.testing.assert_close(late.posterior(query).std, calm.posterior(query).std)
    torch.testing.assert_close(late.posterior.mean(query), calm.posterior.mean(query))


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["sparse", "iterative"])
def test_many_added_rows_are_folded_in(inference):
    x, y, query, _ = base(rows=1500)
    model = fixed(inference, kernels.RBF(0.4, 2.0)).fit(x[:300], y[:300])
    model.partial_fit(x[300:900], y[300:900]).partial_fit(x[900:], y[900:])
    assert type(model.posterior_._processes[0]).__name__ != "Conditioned"
    expected = fixed("exact", kernels.RBF(0.4, 2.0)).fit(x, y).predict(query[:20], True, latent=True)
    np.testing.assert_allclose(model.predict(query[:20], True, latent=True), expected, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [800, 801, 2000])
@pytest.mark.parametrize("inference", ["auto", "iterative", "sparse"])
def test_row_8_no_jump_at_any_size(rows, inference):
    rng = np.random.default_rng(0)
    x, query = rng.uniform(size=(rows, 3)), rng.uniform(size=(50, 3))
    y = np.sin(5 * x).sum(1) + 0.03 * rng.normal(size=rows)
    got, exact = (fixed(name, kernels.RBF(0.3, 1.0), 1e-3).fit(x, y) for name in (inference, "exact"))
    np.testing.assert_allclose(
        got.predict_dist(query, latent=True).variance, exact.predict_dist(query, latent=True).variance, rtol=0.01
    )
    assert got.log_marginal_likelihood_value_ == pytest.approx(exact.log_marginal_likelihood_value_, abs=0.5)


@pytest.fixture
def weak_preconditioner(monkeypatch):
    monkeypatch.setattr(iterative, "_PRECONDITIONER_ENTRIES", 30 * 600)


@pytest.mark.usefixtures("weak_preconditioner")
def test_iterations_reach_the_accuracy_that_they_report():
    x, y, query, _ = base(rows=600)
    model, exact = fixed("iterative").fit(x, y), fixed("exact").fit(x, y)
    got, expected, report = (
        model.predict_dist(query[:50], latent=True),
        exact.predict_dist(query[:50], latent=True),
        model.diagnostics_,
    )
    assert report["iterations"] > 5
    assert np.abs(got.mean - expected.mean).max() < report["mean_error"] * y.std() < 1e-3 * y.std()
    assert (got.variance >= expected.variance * (1 - 1e-9)).all()
    np.testing.assert_allclose(got.variance, expected.variance, rtol=2e-4)
    gap = model.log_marginal_likelihood_value_ - exact.log_marginal_likelihood_value_
    assert abs(gap) < 4 * report["log_evidence_error"] < 30


@pytest.mark.usefixtures("weak_preconditioner")
def test_unfinished_iterations_warn_and_stay_conservative(monkeypatch):
    monkeypatch.setattr(iterative, "_MOST_ITERATIONS", 2)
    x, y, query, _ = base(rows=600)
    with pytest.warns(AccuracyWarning, match="relative residual"):
        model = fixed("iterative").fit(x, y)
    with pytest.warns(AccuracyWarning, match="conservative"):
        covariance = model.predict(query[:10], return_cov=True, latent=True)[1]
    assert (
        np.linalg.eigvalsh(
            covariance - fixed("exact").fit(x, y).predict(query[:10], return_cov=True, latent=True)[1]
        ).min()
        > -1e-10
    )


@pytest.mark.usefixtures("weak_preconditioner")
def test_the_stochastic_gradient_tends_to_the_exact_one(monkeypatch):
    monkeypatch.setattr(iterative, "_PROBES", 2000)
    x, y = map(torch.tensor, base(rows=200)[:2])
    model = ExactGP.for_data(x, y)
    value, surrogate = stochastic_loss(model, *model.replicates(Dataset.of(x, y)), "tiles", Budget())
    parameters, exact = [p for p in model.parameters() if p.requires_grad], model.loss(x, y)
    assert value == pytest.approx(exact.item(), abs=0.1)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, parameters) for loss in (surrogate, exact)), atol=0.8, rtol=0.02
    )


@pytest.mark.slow
def test_iterative_training_improves_on_its_subset(monkeypatch):
    monkeypatch.setattr(CG, "search_rows", 40)
    x, y, *_ = base(rows=900)
    model, best = GPRegressor(inference="iterative").fit(x, y), GPRegressor().fit(x, y)
    assert model.history_[-1]["stage"] == "all rows"
    assert model.log_marginal_likelihood_value_ > best.log_marginal_likelihood_value_ - 4


def test_auto_says_what_it_picked_and_loses_nothing_at_the_switch(monkeypatch):
    monkeypatch.setattr(sgpr, "MOST_POINTS", 300)
    x, y, x_test, y_test = base(rows=301)
    below, above = GPRegressor().fit(x[:300], y[:300]), GPRegressor().fit(x, y)
    assert [m.diagnostics_["inference"] for m in (below, above)] == ["exact", "sparse"]
    assert above.diagnostics_["reason"] == "there are over 300 rows"
    scores = [m.predict_dist(x_test).log_prob(y_test).mean() for m in (below, above)]
    assert scores[1] == pytest.approx(scores[0], abs=0.005)


def test_a_budget_shapes_the_plan(monkeypatch):
    monkeypatch.setattr("dkgp.runtime.clock.flops_per_second", lambda _: 5e10)
    cpu = torch.device("cpu")
    contexts = (FitContext(Budget.of(seconds)) for seconds in (0.5, 60))
    solvers = [selection.select("auto", Problem(4000, Gaussian()), None, (), context)[0] for context in contexts]
    assert [solver.name for solver in solvers] == ["sparse", "exact"]
    assert sgpr.default_points(10**5, 1, Budget.of(2), cpu) < sgpr.default_points(10**5, 1, Budget.of(60), cpu) / 4


@pytest.mark.parametrize("noise", [0.1, 1e-5])
@pytest.mark.parametrize("trained", [False, True])
def test_one_pass_reaches_the_collapsed_bound_of_gaussian_noise(noise, trained):
    x, y, query = map(torch.tensor, (X, Y, X_TEST))
    kernel, points = kernels.Matern(1.5, 0.5, 2.0), x[:15]
    model = VariationalGP([Latents(kernel, [ZeroMean()], points)], Gaussian(noise), [], len(x))
    if trained:
        model.loss(x[:20], y[:20])
    found = model.settle((x, y), most_passes=1)
    with torch.no_grad():
        features = torch.linalg.solve(kernel(points).to_dense(), kernel(points, x).to_dense())
        low_rank = kernel(x, points).to_dense() @ features
        covariance = low_rank + noise * torch.eye(len(x)).double()
        missed = (kernel(x).to_dense() - low_rank).trace()
        bound = torch.distributions.MultivariateNormal(0 * y, covariance).log_prob(y) - missed / (2 * noise)
        mean = kernel(query, points).to_dense() @ features @ torch.linalg.solve(covariance, y)
    assert found.converged
    assert found.bound == pytest.approx(bound.item(), rel=1e-6)
    torch.testing.assert_close(found.posterior(query).mean, mean, atol=1e-6, rtol=1e-6)


@pytest.mark.slow
def test_a_variational_gp_streams_from_a_memory_mapped_file(tmp_path):
    x, y, x_test, y_test = base(rows=20_000)
    np.save(tmp_path / "rows.npy", np.column_stack([x, y]))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")

    def collate(batch):
        batch = torch.tensor(np.array(batch))
        return batch[:, :2], batch[:, 2]

    loader = DataLoader(rows, batch_size=500, shuffle=True, collate_fn=collate)
    model = variational_gp(*collate(rows[:100]), likelihood=StudentT(30), inducing=60, n_rows=len(rows))
    dkgp.train(model, loader, max_iter=60, learning_rate=0.05)
    predictive = model.settle(loader, most_passes=4).posterior(x_test)
    assert (predictive.mean - torch.tensor(np.sin(5 * x_test).sum(1))).square().mean().sqrt() < 0.012
    assert predictive.log_prob(y_test).mean() > 0.8


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning", "ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("likelihood", ["gaussian", "student_t", "poisson", "heteroscedastic"])
def test_a_wild_learning_rate_never_gives_nan(likelihood):
    model = GPRegressor(likelihood=likelihood, inference="variational", learning_rate=300.0, max_iter=30).fit(
        X, np.round(Y**2 * 5)
    )
    assert np.isfinite(model.predict(X_TEST, return_std=True)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelihood": "student_t", "inference": "exact"}, "cannot serve the StudentT likelihood"),
        ({"likelihood": Poisson(), "inference": "sparse"}, "cannot serve the Poisson likelihood"),
        ({"likelihood": "poisson"}, "needs counts"),
        ({"likelihood": "heteroscedastic", "noise_variance": 1.0}, "applies to Gaussian noise"),
        ({"inducing_points": np.zeros((3, 5))}, "inducing_points must be rows like those of X"),
        ({"inducing_points": np.full((3, 2), np.nan)}, "inducing_points.*missing"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"backend": "gpu"}, "backend='gpu' is not an option"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**options).fit(X, Y)
