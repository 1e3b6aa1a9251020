"""The closed-form loss, gradient and curvature against autograd through a dense Gaussian."""

import gc

import gpytorch
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import dkgp
from dkgp import kernels
from dkgp.data import Dataset
from dkgp.gp.evidence import Evidence
from dkgp.gp.objective import ExactObjective
from dkgp.models import ExactGP
from tests.problems import points, small_network

KERNELS = {
    "rbf": kernels.RBF,
    "shared lengthscale": lambda: kernels.RBF(1.5),
    "matern12": lambda: kernels.Matern(0.5),
    "matern32": lambda: kernels.Matern(1.5, columns=[1]),
    "matern52": kernels.Matern,
    "composite": lambda: kernels.RationalQuadratic() + kernels.Periodic(2.0) * kernels.Linear() + kernels.ArcCosine(),
    "gpytorch": lambda: gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=2)),
    "deep, fused": lambda: kernels.DeepKernel(small_network(), kernels.Matern()),
    "deep": lambda: kernels.DeepKernel(small_network(), kernels.RationalQuadratic()),
}


def problem(rows, columns=2, seed=0):
    x = points(rows, columns, seed)
    return x, x.sum(1).sin() + 0.2 * points(rows, 1, seed + 1)[:, 0]


def dense_loss(model, x, y, noise):
    covariance = model.kernel(x).to_dense() + torch.diag(noise)
    return -MultivariateNormal(model.mean(x), covariance).log_prob(y) - model.log_prior()


def assert_same_value_and_gradient(model, got, expected):
    parameters = [p for p in model.parameters() if p.requires_grad]
    assert_close(got, expected, rtol=1e-10, atol=1e-9)
    gradients = (torch.autograd.grad(3 * loss, parameters, materialize_grads=True) for loss in (got, expected))
    assert_close(*gradients, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("rows", [5, 700], ids=["one tile", "several tiles"])
def test_loss_and_gradient(name, rows):
    x, y = problem(rows)
    model = ExactGP.for_data(x, y, kernel=KERNELS[name](), mean="linear")
    assert_same_value_and_gradient(model, model.loss(x, y), dense_loss(model, x, y, model.likelihood(x)))


def test_many_columns():
    x, y = problem(50, columns=60)
    model = ExactGP.for_data(x, y, kernel=kernels.Matern(0.5))
    assert_same_value_and_gradient(model, model.loss(x, y), dense_loss(model, x, y, model.likelihood(x)))


@given(seed=st.integers(0, 1000), known=st.booleans())
def test_merging_rows_that_share_an_input_is_exact(seed, known):
    x, y = problem(12, seed=seed)
    x = x[torch.randint(6, (12,), generator=torch.Generator().manual_seed(seed))]
    model, noise = ExactGP.for_data(x, y), 0.01 + points(12, 1, seed)[:, 0].square() if known else None
    expected = dense_loss(model, x, y, noise if known else model.likelihood(x))
    assert_same_value_and_gradient(model, model.loss(x, y, noise_variance=noise), expected)


def test_weights_multiply_the_log_likelihood():
    x, y = problem(8)
    model, counts = ExactGP.for_data(x, y, noise_variance=0.1), torch.tensor([1, 2, 0, 3, 1, 1, 2, 1])
    copies = x.repeat_interleave(counts, 0), y.repeat_interleave(counts)
    expected = dense_loss(model, *copies, model.likelihood(copies[0]))
    assert_close(model.posterior(x, y, counts).log_marginal_likelihood, -(expected + model.log_prior()).detach())
    assert_same_value_and_gradient(model, model.loss(x, y, counts), expected)


def test_a_step_makes_one_factorisation(monkeypatch):
    x, y = problem(400)
    model, calls, original = ExactGP.for_data(x, y), [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda a, **k: calls.append(a.shape) or original(a, **k))
    model.loss(x, y).backward()
    assert calls == [(400, 400)]


def test_the_gradient_holds_when_the_noise_is_tiny():
    x = torch.linspace(0, 1, 300, dtype=torch.float64)[:, None]
    y = (5 * x[:, 0]).sin()
    model = ExactGP.for_data(x, y, noise_variance=1e-9)
    raw = [model.kernel.raw_lengthscale, model.kernel.raw_variance]
    expected = torch.autograd.grad(dense_loss(model, x, y, model.likelihood(x)), raw)
    assert_close(torch.autograd.grad(model.loss(x, y), raw), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("name", ["matern52", "shared lengthscale", "composite"])
def test_curvature_is_the_average_information(name):
    x, y = Dataset.of(*problem(30)).canonical()[:2]
    model = ExactGP.for_data(x, y, kernel=KERNELS[name](), mean="zero")
    objective = ExactObjective(model, *model.replicates(Dataset.of(x, y)))
    objective.gradient(objective.loss())
    got = objective.curvature() - torch.diag(objective._prior_curvature())

    covariance = model.kernel(x).to_dense() + torch.diag(model.likelihood(x))
    products = covariance @ torch.linalg.solve(covariance, y).detach()
    v = torch.stack(
        [
            torch.cat([g.flatten() for g in torch.autograd.grad(entry, objective.parameters, retain_graph=True)])
            for entry in products
        ]
    )
    assert_close(got, v.T @ torch.linalg.solve(covariance.detach(), v) / 2, rtol=1e-3, atol=1e-3)


def test_a_steps_matrix_is_freed_without_the_garbage_collector():
    x, y = problem(20)
    model = ExactGP.for_data(x, y)
    gc.collect()
    gc.disable()
    try:
        model.loss(x, y).backward()
        dkgp.train(model, (x, y))
        assert not [thing for thing in gc.get_objects() if type(thing) is Evidence]
    finally:
        gc.enable()
