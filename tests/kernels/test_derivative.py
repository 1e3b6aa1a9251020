"""The kernel of values and slopes, against differences of the kernel itself."""

import gpytorch.kernels as theirs
import numpy as np
import pytest
import torch

import dkgp
from dkgp import infinite, kernels
from dkgp.kernels.derivative import Derivative
from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.jets import has_cusp
from tests.problems import points


class Cauchy(kernels.Kernel):
    lengthscale = kernels.Hyperparameter(per_column=True)

    def covariance(self, x1, x2, diag):
        x1, x2 = (x1, x2) if diag else (x1[..., :, None, :], x2[..., None, :, :])
        return 1 / (1 + ((x1 - x2) / self.lengthscale).square().sum(-1))


def network():
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh()).double()


SMOOTH = {
    "rbf": lambda: kernels.RBF([0.4, 0.7], 2.0),
    "matern": lambda: kernels.Matern(2.5, [0.4, 0.7], 2.0),
    "matern 3/2": lambda: kernels.Matern(1.5, [0.4, 0.7], 2.0),
    "rational": lambda: kernels.RationalQuadratic([0.4, 0.7], 1.5, 2.0),
    "mixed": lambda: kernels.Periodic(0.9, columns=[0]) * kernels.RBF(0.5, columns=[1]) + kernels.Linear(),
    "spectral": lambda: kernels.SpectralMixture(2),
    "deep": lambda: kernels.DeepKernel(network(), kernels.RBF()),
    "nngp": lambda: kernels.NNGP(infinite.Sequential(infinite.Dense(1.2, 0.3), infinite.Erf(), infinite.Dense())),
    "own": lambda: Cauchy(lengthscale=0.6),
    "their matern": lambda: theirs.ScaleKernel(theirs.MaternKernel(active_dims=[1])) + theirs.RQKernel(ard_num_dims=2),
    "their periodic": lambda: theirs.PeriodicKernel() * theirs.RBFKernel(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SMOOTH)
def test_slopes_have_the_covariances_of_differences_at_and_between_points(name):
    x = points(5, 2)
    model = dkgp.GPRegressor(SMOOTH[name](), optimize=False, noise_variance=0.1)
    kernel = model.fit(x, x.sum(1).sin(), gradients=x.cos()).kernel_
    v, a, step = points(5, 2, seed=1), torch.tensor([0, 0, 1, 0.5, 0]).double(), 1e-4
    rows = torch.column_stack([x, v, a])
    near, identity = torch.cat([x, x + step * v, x - step * v]), torch.eye(5).double()
    mixing = torch.cat([a.diag(), identity / (2 * step), -identity / (2 * step)], 1)
    with torch.no_grad():
        wanted, found = mixing @ evaluate(kernel.base, near, near) @ mixing.T, evaluate(kernel, rows, rows)
        np.testing.assert_allclose(found, wanted, atol=2e-3 * wanted.max() if "3/2" in name else 2e-5 * wanted.max())
        np.testing.assert_allclose(evaluate(kernel, rows, rows, diag=True), found.diagonal(), rtol=1e-6)


@pytest.mark.parametrize("name", ["matern", "matern 3/2", "rational", "mixed", "own"])
def test_the_hyperparameters_gradient_is_right_where_points_coincide(name):
    kernel, x = Derivative(SMOOTH[name](), 2), points(3, 2).repeat(2, 1)
    rows, weights = torch.column_stack([x, points(6, 2, seed=1), torch.arange(6) % 2]), points(6, 6, seed=2)

    def total():
        return (evaluate(kernel, rows, rows) * weights).sum()

    for raw, found in zip(kernel.parameters(), torch.autograd.grad(total(), list(kernel.parameters())), strict=True):
        before = raw.detach().clone()
        raw.data = before + 1e-6
        above = total().item()
        raw.data = before - 1e-6
        assert found.sum().item() == pytest.approx((above - total().item()) / 2e-6, rel=1e-5, abs=1e-6)
        raw.data = before


@pytest.mark.parametrize("lengthscale", [1e-4, 1.0, 300.0])
@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, np.inf])
def test_only_a_cusp_is_taken_for_one_at_any_lengthscale(nu, lengthscale):
    kernel, x = kernels.Matern(nu, lengthscale, columns=[0]) * kernels.RBF(columns=[1]), points(9, 2)
    assert has_cusp(kernel, x, 0, x.new_ones(())) == (nu == 0.5)
    assert not has_cusp(kernel, x, 1, x.new_ones(()))
