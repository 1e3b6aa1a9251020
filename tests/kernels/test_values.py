"""Kernel values and derivatives against scikit-learn, GPyTorch, closed forms and Monte Carlo."""

import math

import gpytorch
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import kernels as sk
from torch.autograd.functional import hessian
from torch.testing import assert_close

from dkgp import gram, kernels
from tests.problems import points, small_network

SCALES = [0.7, 1.9]
KERNELS = {
    "rbf": lambda: kernels.RBF(SCALES, 2.0),
    "matern12": lambda: kernels.Matern(0.5, SCALES, 2.0),
    "matern32": lambda: kernels.Matern(1.5, SCALES, 2.0),
    "matern52": lambda: kernels.Matern(2.5, SCALES, 2.0),
    "rational": lambda: kernels.RationalQuadratic(SCALES, 1.3, 2.0),
    "periodic": lambda: kernels.Periodic(SCALES, 0.8, 2.0),
    "mixture": lambda: kernels.SpectralMixture(2, [[0.3, 0.1], [0.9, 0.5]], [0.1, 0.2], [1, 3], 2.0),
    "linear": lambda: kernels.Linear(SCALES),
    "arccosine": lambda: kernels.ArcCosine(SCALES, 2.0),
    # These tests' points have either sign, and counts cannot.
    "tanimoto": lambda: kernels.DeepKernel(torch.nn.Softplus(), kernels.Tanimoto(variance=2.0)),
    "deep": lambda: kernels.DeepKernel(small_network(), kernels.Matern(1.5)),
}
every_kernel = pytest.mark.parametrize("name", KERNELS)


def dense(kernel, *inputs):
    return kernel(*inputs).to_dense()


@pytest.mark.parametrize("columns", [1, 3, 40])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (kernels.RBF(3.0, 2.0), 2.0 * sk.RBF(3.0)),
        *[(kernels.Matern(nu, 3.0, 2.0), 2.0 * sk.Matern(3.0, nu=nu)) for nu in (0.5, 1.5, 2.5)],
        (kernels.RationalQuadratic(3.0, 0.6, 2.0), 2.0 * sk.RationalQuadratic(3.0, 0.6)),
        (kernels.Linear(2.0), 2.0 * sk.DotProduct(0)),
        (kernels.RBF(), sk.RBF(1.0)),
        (kernels.RBF(2.0) * kernels.Linear() + kernels.Matern(), sk.RBF(2.0) * sk.DotProduct(0) + sk.Matern(nu=2.5)),
    ],
    ids=str,
)
def test_against_scikit_learn(ours, theirs, columns):
    a, b = points(7, columns), points(5, columns, seed=1)
    b[0] = a[3]
    np.testing.assert_allclose(dense(ours, a, b).detach(), theirs(a.numpy(), b.numpy()), atol=1e-12)


def test_periodic_against_scikit_learn():
    t = points(9, 1)
    expected = 2 * sk.ExpSineSquared(math.sqrt(0.8), 1.7)(t.numpy())
    np.testing.assert_allclose(dense(kernels.Periodic(1.7, 0.8, 2.0), t).detach(), expected, atol=1e-12)


def test_spectral_mixture_against_gpytorch():
    theirs = gpytorch.kernels.SpectralMixtureKernel(2, ard_num_dims=2).double()
    theirs.mixture_means = torch.tensor([[[0.3, 0.1]], [[0.9, 0.5]]], dtype=torch.float64)
    theirs.mixture_scales = torch.tensor([[[0.1, 0.1]], [[0.2, 0.2]]], dtype=torch.float64)
    theirs.mixture_weights = torch.tensor([0.25, 0.75], dtype=torch.float64)
    assert_close(dense(KERNELS["mixture"](), points(6, 2)), 2 * dense(theirs, points(6, 2)))


def test_arc_cosine_is_the_covariance_of_wide_relu_features():
    x, weights = points(4, 3), points(4, 400_000, seed=1)
    features = torch.relu(x @ weights[:3] + math.sqrt(0.5) * weights[3])
    expected = 2 * features @ features.T / weights.shape[1]
    assert_close(dense(kernels.ArcCosine(bias=0.5), x), expected, rtol=0.02, atol=0.005)


@pytest.mark.parametrize("nu", gram.MATERN)
def test_gram_maps_equal_the_kernels_on_features(nu):
    f = points(6, 3)
    g, norms = f @ f.T, f.square().sum(1)
    expected = sk.Matern(nu=nu)(f.numpy())
    np.testing.assert_allclose(gram.MATERN[nu](norms[:, None], g, norms), expected, atol=1e-7)


@every_kernel
def test_calling_convention(name):
    kernel, a, b = KERNELS[name](), points(12, 2).reshape(3, 4, 2), points(4, 2, seed=1)
    assert_close(dense(kernel, a, b)[2], dense(kernel, a[2], b))
    assert_close(kernel(a, diag=True), dense(kernel, a).diagonal(dim1=-2, dim2=-1))
    assert_close(kernel(a[0], b, diag=True), dense(kernel, a[0], b).diagonal())
    assert_close(dense(kernel, b.float()), dense(kernel, b).float())


@pytest.mark.slow
@every_kernel
@given(seed=st.integers(0, 1000), spread=st.floats(1e-3, 30))
def test_matrices_are_symmetric_and_positive_semidefinite(name, seed, spread):
    x = spread * points(8, 2, seed)
    matrix = dense(KERNELS[name](), torch.cat([x, x[:2], -x[:2], 0 * x[:1]])).detach()
    assert_close(matrix, matrix.T)
    assert torch.linalg.eigvalsh(matrix).min() > -1e-12 * matrix.trace()


@pytest.mark.parametrize("name", ["rbf", "matern12", "rational", "periodic", "mixture"])
def test_a_timestamps_offset_costs_no_digits(name):
    x = (4 * points(6, 2)).round() / 4
    assert_close(dense(KERNELS[name](), x + 1.7e9), dense(KERNELS[name](), x), atol=1e-12, rtol=0)


@pytest.mark.slow
@every_kernel
def test_derivatives_at_distinct_points(name):
    kernel, inputs = KERNELS[name](), (points(3, 2).requires_grad_(), points(2, 2, seed=1).requires_grad_())
    assert torch.autograd.gradcheck(kernel.forward, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(kernel.forward, inputs)


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "matern12"])
@pytest.mark.parametrize("gap", [0, 1e-13])
def test_derivatives_where_points_coincide(name, gap):
    """Against central differences of the values, which never touch a derivative rule."""
    kernel, others = KERNELS[name](), 3 * points(3, 2, seed=1)

    def value(pair):
        return kernel.forward(torch.cat([pair[None, :2], others]), pair[None, 2:])[0, 0]

    pair = torch.tensor([0.3, -1.1, 0.3 + gap, -1.1], dtype=torch.float64, requires_grad=True)
    steps = 3e-5 * torch.eye(4, dtype=torch.float64)
    first = torch.stack([value(pair + h) - value(pair - h) for h in steps]) / 6e-5
    second = [
        [value(pair + h + g) - value(pair + h - g) - value(pair - h + g) + value(pair - h - g) for g in steps]
        for h in steps
    ]
    assert_close(torch.autograd.grad(value(pair), pair)[0], first, atol=1e-6, rtol=1e-6)
    expected = torch.stack([torch.stack(row) for row in second]) / 6e-5**2
    assert_close(hessian(value, pair), expected, atol=2e-3, rtol=1e-3)
    assert_close(torch.func.hessian(value)(pair), expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(("nu", "curvature"), [(0.5, 0), (1.5, -3), (2.5, -5 / 3)])
@pytest.mark.parametrize("columns", [1, 30])
def test_matern_curvature_at_zero(nu, curvature, columns):
    x = points(1, columns)
    got = hessian(lambda a: kernels.Matern(nu, 2.0).forward(a, x).sum(), x).reshape(columns, columns)
    assert_close(got, curvature / 4 * torch.eye(columns, dtype=torch.float64))


def test_arc_cosine_is_finite_at_zero_equal_and_opposite_rows():
    x = torch.tensor([[0.0, 0.0], [1.0, 2.0], [1.0, 2.0], [-1.0, -2.0]], dtype=torch.float64)
    expected = torch.tensor([[0, 0, 0, 0], [0, 5, 5, 0], [0, 5, 5, 0], [0, 0, 0, 5]], dtype=torch.float64)
    assert_close(dense(kernels.ArcCosine(), x), expected)
    assert hessian(lambda a: dense(kernels.ArcCosine(), a).sum(), x).isfinite().all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: kernels.RBF(-1.0), "RBF's lengthscale must be finite and above 0"),
        (lambda: kernels.RBF("long"), "RBF's lengthscale must be a number"),
        (lambda: kernels.RBF(variance=[1, 2]), "variance must be one number"),
        (lambda: kernels.Matern(nu=2), "nu=2 is not an option"),
        (lambda: kernels.RBF(length_scale=1), "Did you mean 'lengthscale'"),
        (lambda: kernels.RBF(columns=[0.5]), "names or positions"),
        (lambda: kernels.RBF(fixed="period"), "fixed names 'period'"),
        (
            lambda: kernels.RBF(5.0, lengthscale_constraint=gpytorch.constraints.Interval(0, 1)),
            "outside its constraint",
        ),
        (lambda: kernels.SpectralMixture(3, frequencies=[1, 2]), "n_components=3"),
        (lambda: dense(kernels.RBF([1, 2, 3]), points(2, 2)), "has 3 values, but the kernel reads 2"),
        (lambda: dense(kernels.RBF(columns="age"), points(2, 2)), "a tensor has no names"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
