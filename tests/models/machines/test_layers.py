"""The machines' layers, against dense Gaussians, explicit features and Monte Carlo."""

import math
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, kl_divergence
from torch.nn.functional import unfold
from torch.testing import assert_close

import dkgp
from dkgp import infinite, kernels, likelihoods, models
from dkgp._native import gaussian_map
from dkgp._state import seeded
from dkgp.gram import Blocks, Features
from dkgp.kernels.gram_form import on_blocks
from dkgp.models import ConvLayer, GramLayer, KernelLayer, NormLayer, PatchLayer, PoolLayer, SkipLayer
from dkgp.models.machines.convolution import augmented
from dkgp.models.machines.layers import run
from tests.problems import points

Z, X = points(4, 3), points(5, 3, 1)
CLOSE = {"atol": 1e-5, "rtol": 1e-5}  # the inducing block has jitter
FORMS = [
    kernels.RBF(1.3, 0.7),
    kernels.Matern(0.5, 1.3, 0.7),
    kernels.Matern(2.5, 1.3, 0.7),
    kernels.ArcCosine(1.3, 0.7, bias=0.2),
    kernels.NormalizedGaussian(1.3, 0.7, bias=0.2),
    kernels.RationalQuadratic(1.3) + kernels.Linear(0.3) * kernels.RBF(),
]


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(0):
        yield


def shaken(module, size=0.3):
    for parameter in module.parameters():
        parameter.data += size * torch.randn_like(parameter) * parameter.requires_grad
    return module


def divergence(g, k, mean=None):
    zero = torch.zeros(len(g)).double()
    return kl_divergence(MultivariateNormal(zero if mean is None else mean, g), MultivariateNormal(zero, k)).sum()


def rbf_blocks():
    return on_blocks(kernels.RBF(), Features(Z, X).blocks())


def image_blocks(inducing, features):
    return Blocks(inducing @ inducing.T, features @ inducing.T, features.square().sum(-1))


@pytest.mark.parametrize("kernel", FORMS, ids=lambda kernel: type(kernel).__name__)
def test_a_kernel_of_blocks_is_the_kernel_of_their_features(kernel):
    expected = kernel(Z).to_dense(), kernel(X, Z).to_dense(), kernel(X, diag=True)
    assert_close(tuple(on_blocks(kernel, Features(Z, X).blocks())), expected)


def test_the_normalised_gaussian_and_its_derivatives():
    norms = X.norm(dim=1)[:, None] * Z.norm(dim=1)
    kernel = kernels.NormalizedGaussian()
    assert_close(kernel(X, Z).to_dense(), norms * (X @ Z.T / norms - 1).exp())
    both = [part.clone().requires_grad_() for part in (Z, X)]
    for function in (lambda z, x: kernel(x, z).to_dense()), lambda z, x: on_blocks(kernel, Features(z, x).blocks()):
        assert torch.autograd.gradcheck(function, both)
        assert torch.autograd.gradgradcheck(function, both)


@pytest.mark.parametrize("decorrelate", [False, True])
def test_a_gram_layer_is_the_gaussian_conditional(decorrelate):
    layer, k = shaken(GramLayer(4, 0.7, decorrelate=decorrelate)), rbf_blocks()
    (g, penalty), h = layer(k), torch.linalg.solve(k.ii, k.ti.T)
    assert_close(penalty, 0.7 * divergence(g.ii, k.ii), **CLOSE)
    assert_close(g.ti, (g.ii @ h).T, **CLOSE)
    assert_close(g.t, k.t + (h * (g.ii @ h - k.ti.T)).sum(0), **CLOSE)
    assert_close(layer.eval()(k)[0], g)

    def blocks(x, _):
        return layer.train()(on_blocks(kernels.RBF(), Features(Z, x).blocks()))[0]

    assert torch.autograd.gradcheck(blocks, (X.clone().requires_grad_(), layer.raw_factor))


def test_the_whole_gram_matrix_has_the_inducing_blocks_divergence():
    machine = models.DeepKernelMachine(
        models.InputLayer(Z, center=0.0), [KernelLayer(), shaken(GramLayer(4))], models.OutputLayer(4), n_rows=5
    )
    both = torch.cat([Z, X])
    (whole,), (blocks, penalty), k = machine.gram_matrices(both), machine(X), kernels.RBF()(both).to_dense()
    assert_close((whole[:4, :4], whole[4:, :4], whole.diagonal()[4:]), tuple(blocks), **CLOSE)
    h = torch.linalg.solve(k[:4, :4], k[:4, 4:])
    assert_close(whole[4:, 4:], k[4:, 4:] - k[4:, :4] @ h + h.T @ blocks.ii @ h, **CLOSE)
    assert_close(divergence(whole, k), penalty, **CLOSE)


@pytest.mark.parametrize("weight", [0.5, math.inf])
def test_a_new_gram_layer_changes_nothing(weight):
    blocks, penalty = GramLayer(4, weight)(rbf_blocks())
    assert_close(blocks, rbf_blocks(), **CLOSE)
    assert penalty == 0


@pytest.mark.parametrize("kind", [models.OutputLayer, models.FreeOutputLayer])
def test_with_no_hidden_layer_it_is_a_sparse_variational_gp(kind):
    y, k, noise = points(5, 1, 2)[:, 0], rbf_blocks(), likelihoods.Gaussian(0.3)
    machine = models.DeepKernelMachine(models.InputLayer(Z, center=0.0), [], kind(4), noise, n_rows=5)
    machine.inputs.requires_grad_(False), machine.output.kernel.requires_grad_(False)
    machine.start(X, y)
    dkgp.train(machine.eval(), (X, y), optimizer="lbfgs", max_iter=300)
    explained = k.ti @ torch.linalg.solve(k.ii, k.ti.T)
    bound = MultivariateNormal(0 * y, explained + 0.3 * torch.eye(5).double()).log_prob(y)
    assert_close(-5 * machine.loss(X, y), bound - (k.t - explained.diagonal()).sum() / 0.6, atol=1e-4, rtol=0)


def test_the_free_output_layer_is_a_dense_gaussian():
    layer = shaken(models.FreeOutputLayer(4, 2, level=3.0, scale=2.0))
    k, got = on_blocks(layer.kernel, Features(Z, X).blocks()), layer(Features(Z, X).blocks())
    lower, h = torch.linalg.cholesky(k.ii), torch.linalg.solve(k.ii, k.ti.T)
    mean, covariance = lower @ layer.mean, lower @ layer.spread @ layer.spread.T @ lower.T
    assert_close(got.kl, divergence(covariance, k.ii, mean.T), **CLOSE)
    assert_close(got.mean, 3 + 2 * h.T @ mean, **CLOSE)
    assert_close(got.variance, 4 * (k.t + (h * (covariance @ h - k.ti.T)).sum(0)), **CLOSE)


@pytest.mark.slow
def test_stochastic_regularisation_has_wishart_moments():
    layer, k = (
        shaken(GramLayer(8, stochastic=True)).requires_grad_(False),
        Features(points(8, 9), points(1, 9)).blocks(),
    )
    ridge = 0.1 * torch.eye(8).double()
    draws, g = torch.stack([layer(k)[0].ii for _ in range(3000)]) - ridge, layer.eval()(k)[0].ii - ridge
    variance = (g.square() + g.diagonal().outer(g.diagonal())) / 2
    assert ((draws.mean(0) - g).abs() < 4.5 * (variance / 3000).sqrt()).all()
    assert_close(draws.var(0), variance, rtol=0.3, atol=0)
    assert_close(layer.train()(k)[1], divergence(g, k.ii), **CLOSE)


def test_the_taylor_form_is_the_second_order_term():
    k, direction = rbf_blocks(), points(4, 4, 3)
    lower, ratios = torch.linalg.cholesky(k.ii), []
    for size in 1e-2, 1e-4:
        inner = torch.eye(4).double() + size * (direction + direction.T)
        layer, g, factor = GramLayer(4, divergence="taylor"), lower @ inner @ lower.T, torch.linalg.cholesky(inner)
        layer.raw_factor.data = factor.diagonal_scatter(factor.diagonal().log())
        unsymmetric = (torch.linalg.solve(g, k.ii) - torch.eye(4)).square().sum() / 4
        ratios.append([(form / divergence(g, k.ii)).item() for form in (layer(k)[1], unsymmetric)])
    assert abs(ratios[1][0] - 1) < min(1e-3, abs(ratios[0][0] - 1))
    assert ratios[1][1] > 1.02


def test_linear_layers_interpolate_geometrically():
    first, target = (rows @ rows.T for rows in (points(3, 5), points(3, 5, 1)))
    layers, start = torch.nn.ModuleList([GramLayer(3), GramLayer(3)]), Blocks(first, first[:1], first[0, :1])

    def loss(_):
        blocks, penalty = run(layers, start)
        return penalty + divergence(target, blocks.ii)

    holder = torch.nn.Sequential(layers)
    holder.loss = loss
    dkgp.train(holder, (torch.zeros(1),), max_iter=300)
    values, vectors = torch.linalg.eig(torch.linalg.solve(first, target))
    for depth in 1, 2:
        power = (vectors * values ** (depth / 3) @ vectors.inverse()).real
        assert_close(run(layers[:depth], start)[0].ii, first @ power, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 2), (5, 1)])
def test_a_convolution_is_products_of_patches(size, stride):
    inducing, features, layer = points(4, 6), torch.randn(2, 5, 7, 6).double(), ConvLayer(4, 3, size, stride)
    patches = unfold(features.permute(0, 3, 1, 2), size, padding=size // 2, stride=stride).mT / size
    virtual = (layer.mixing.view(3, size**2, 4) @ inducing).mT.flatten(1) / size
    ii, ti, t = layer(image_blocks(inducing, features))[0]
    assert_close((ii, ti.flatten(1, 2), t.flatten(1)), tuple(image_blocks(virtual, patches)))


def test_the_input_layer_is_products_of_patches():
    images, layer = (
        torch.randint(256, (2, 3, 4, 5), dtype=torch.uint8),
        PatchLayer(99 * torch.rand(6, 3, 3, 3), 100, 50),
    )
    patches = unfold((images.double() - 100) / 50, 3, padding=1).mT / 27**0.5
    ii, ti, t = layer(images, torch.float64)
    expected = image_blocks((layer.patches.flatten(1) - 100) / 50 / 27**0.5, patches)
    assert_close((ii, ti.flatten(1, 2), t.flatten(1)), tuple(expected))


def test_pooling_is_the_mean_of_the_covariance():
    blocks = image_blocks(points(4, 6), torch.randn(2, 3, 2, 6).double())
    ti, t = blocks.ti.flatten(1, 2), blocks.t.flatten(1)
    covariance = (ti @ torch.linalg.solve(blocks.ii, ti.mT)).diagonal_scatter(t, 0, 1, 2)
    assert_close(tuple(PoolLayer()(blocks)[0]), (blocks.ii, ti.mean(1), covariance.mean((1, 2))), **CLOSE)
    assert_close(PoolLayer(independent=False)(blocks)[0].t, t.mean(1))


def test_normalisation_and_skips_act_on_features():
    norm, blocks = shaken(NormLayer()), Features(Z, X).blocks()
    scaled = (
        gain * rows / rows.square().sum(1).mean().sqrt()
        for gain, rows in zip(norm.raw_gains.exp(), (Z, X), strict=True)
    )
    z, x = scaled
    assert_close(norm(blocks)[0], Features(z, x).blocks())
    assert_close(norm.eval()(Features(Z, X[:1]).blocks())[0], Features(z, x[:1]).blocks())
    joined = Features(torch.cat([z, Z], 1) / 2**0.5, torch.cat([x, X], 1) / 2**0.5)
    assert_close(SkipLayer([norm])(blocks)[0], joined.blocks())
    fused, apart = shaken(GramLayer(4, normalize=True)), GramLayer(4)
    apart.raw_factor = fused.raw_factor
    assert_close(fused(rbf_blocks())[0], run([apart, fused.norm], rbf_blocks())[0])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=5), st.sampled_from(FORMS), st.booleans())
def test_any_stack_keeps_each_points_matrix_positive_semi_definite(choices, kernel, training):
    makers = [
        lambda: [KernelLayer(kernel)],
        lambda: [ConvLayer(4, 4)],
        lambda: [NormLayer()],
        lambda: [KernelLayer(kernel), GramLayer(4, stochastic=True)],
        lambda: [KernelLayer(kernel), GramLayer(4, decorrelate=True, normalize=True)],
        lambda: [SkipLayer([KernelLayer(kernel), ConvLayer(4, 4, stride=2)], [ConvLayer(4, 4, 1, 2)])],
    ]
    images = torch.randn(3, 1, 5, 4) * torch.tensor([1, 30, 0.0]).view(3, 1, 1, 1)
    blocks = PatchLayer(torch.randn(4, 1, 3, 3))(images, torch.float64)
    for layer in [*(layer for choice in choices for layer in makers[choice]()), PoolLayer()]:
        ii, ti, t = blocks = shaken(layer).train(training)(blocks)[0]
        last = torch.cat([ti, t[..., None]], -1).reshape(-1, 1, 5)
        values = torch.linalg.eigvalsh(
            torch.cat([torch.cat([ii.expand(len(last), 4, 4), last[..., :4].mT], 2), last], 1)
        )
        assert (values[:, 0] >= -1e-6 * values[:, -1]).all()


def test_the_limit_of_the_arc_cosine_machine_is_the_relu_nngp():
    layers = [layer for _ in range(2) for layer in (KernelLayer(kernels.ArcCosine()), GramLayer(4, math.inf))]
    machine = models.DeepKernelMachine(
        models.InputLayer(Z, 3**0.5, 0.0), layers, models.OutputLayer(4, kernel=kernels.ArcCosine()), n_rows=5
    )
    net = infinite.Sequential(infinite.Dense(1.0, 0.0), *[infinite.ReLU(), infinite.Dense(2**0.5, 0.0)] * 3)
    assert_close(machine.kernel(X)(X).to_dense(), net.kernels(X)[0])
    assert_close(on_blocks(machine.output.kernel, machine(X)[0]).ti, net.kernels(X, Z)[0], **CLOSE)

    y = X.square().sum(1)
    options = {"kernel": kernels.ArcCosine(bias=0), "regularization": math.inf, "standardize": False}
    ratio = dkgp.DeepKernelMachineRegressor(**options).fit(X, y).kernel_(Z).to_dense() / net.kernels(Z)[0]
    assert_close(ratio, ratio[0, 0].expand(4, 4))


def test_augmentation_shifts_and_mirrors():
    images = torch.arange(128, dtype=torch.uint8).view(1, 1, 8, 16).expand(300, 2, -1, -1)
    flipped = augmented(images, crop=False, flip=True)
    mirrored = (flipped == images.flip(-1)).flatten(1).all(1)
    assert (mirrored | (flipped == images).flatten(1).all(1)).all()
    assert 0.4 < mirrored.double().mean() < 0.6
    shifts = augmented(images, crop=True, flip=False)[..., 2:6, 4:12].long() - images[..., 2:6, 4:12]
    assert (shifts == shifts[:, :1, :1, :1]).all()
    assert set(shifts.flatten().tolist()) == {16 * down + right for down in (-1, 0, 1) for right in range(-2, 3)}


@pytest.mark.skipif(sys.platform != "linux", reason="needs a C compiler with OpenMP")
@pytest.mark.parametrize("graph", [False, True])
def test_the_fast_float32_paths_give_float64s_values_and_gradients(graph):
    torch.manual_seed(0)
    data, points = torch.randn(8, 20, 20, 40).double(), torch.randn(27, 40).double()
    data[0] = 0
    layer, pull = models.GramLayer(27), torch.randn(8, 20, 20, 27).double()
    layer.raw_factor.data.normal_(0, 0.1)
    found = []
    for dtype in torch.float32, torch.float64:
        inputs = [part.clone().requires_grad_() for part in (data, points)]
        ii, ti, t = Features(*reversed(inputs)).blocks()
        blocks = models.KernelLayer(kernels.NormalizedGaussian())(Blocks(ii, ti.to(dtype), t.to(dtype)))[0]
        blocks = blocks if graph else layer(blocks)[0]
        total = (blocks.ti * pull).sum() + (blocks.t * pull[..., 0]).sum()
        found.append([blocks.ti, blocks.t, *torch.autograd.grad(total, inputs, create_graph=graph)])
    assert gaussian_map.suits(t.float()[..., None], ti.float(), ii.diagonal().float())
    for fast, exact in zip(*found, strict=True):
        assert (fast - exact).abs().max() < 2e-4 * exact.abs().max()
