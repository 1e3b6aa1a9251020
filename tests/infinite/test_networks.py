"""Infinite networks against finite ones and against quadrature, at corners, in tiles, and with bad input."""

import math
import shutil
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from dkgp import infinite, kernels
from dkgp._native import infinite_width
from dkgp.exceptions import AccuracyWarning, TooLargeError
from dkgp.infinite import (
    GELU,
    Abs,
    Activation,
    AvgPool,
    Conv,
    Dense,
    Erf,
    Flatten,
    GlobalAvgPool,
    LayerNorm,
    LeakyReLU,
    ReLU,
    Residual,
    Sequential,
    SiLU,
    Sin,
    Tanh,
    evaluation,
)


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def conv(*window):
    return Conv(*window, weight_std=1.3, bias_std=0.3)


DENSE = Dense(1.3, 0.3)
ACTIVATIONS = [
    ReLU(),
    LeakyReLU(0.3),
    Abs(),
    Erf(),
    GELU(),
    Sin(1.2, 0.8, 0.3),
    Tanh(),
    SiLU(),
    Activation(nn.Softplus()),
]
ARCHITECTURES = {
    "dense": Sequential(Flatten(), DENSE, LayerNorm(), Tanh(), DENSE, LeakyReLU(-0.4), DENSE),
    "strides": Sequential(conv((2, 3), (1, 2)), ReLU(), conv(2, 2, "valid"), SiLU(), DENSE, Abs(), Flatten(), DENSE),
    "pooling": Sequential(
        conv(3, 2, 1), GELU(), AvgPool((3, 2), (2, 1), "same"), conv(2), AvgPool(2, 1), ReLU(), Flatten(), DENSE
    ),
    "pooled input": Sequential(AvgPool(2, padding="same"), conv(5), LayerNorm(), Erf(), conv(1), GlobalAvgPool()),
    "nested": Sequential(
        conv(2, 2),
        Residual([ReLU(), conv(1), Residual([Sin(), conv(2)]), AvgPool(2, padding="same")], conv(1, 2)),
        Residual([conv(1), ReLU()]),
        GlobalAvgPool(),
        DENSE,
        Residual([Residual([ReLU(), DENSE]), ReLU(), DENSE]),
        DENSE,
    ),
}
IMAGES = normal(3, 2, 5, 7)


def finite_kernels(net, x, width, count):
    """The NNGP kernel and the NTK of `count` finite networks, `(count, 2, n, n)`, by plain autograd."""
    generator, draws = torch.Generator().manual_seed(0), []
    for _ in range(count):
        outputs = net.finite(x.shape[1:], width, width, generator)
        values = outputs(x)
        rows = [torch.autograd.grad(v, list(outputs.parameters()), retain_graph=True) for v in values.sum(1)]
        jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
        draws.append(torch.stack([values.detach() @ values.detach().T, jacobian @ jacobian.T]) / width)
    return torch.stack(draws)


def check_against_finite(net, x):
    """The error allowed is four standard errors, and a little for finite width."""
    draws, exact = finite_kernels(net, x, 192, 24), torch.stack(net.kernels(x))
    allowed = 4 * draws.std(0) / math.sqrt(len(draws)) + 0.01 * exact.abs()
    assert ((draws.mean(0) - exact).abs() < allowed).all()
    assert (allowed < 0.25 * exact.amax((1, 2), keepdim=True)).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_wide_finite_networks_have_these_kernels(name):
    check_against_finite(ARCHITECTURES[name], IMAGES)


@given(
    size=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    stride=st.tuples(st.integers(1, 4), st.integers(1, 3)),
    padding=st.sampled_from(["same", "valid", 1, (3, 0)]),
    readout=st.sampled_from([Flatten(), GlobalAvgPool()]),
    pool=st.booleans(),
)
def test_a_linear_network_has_exactly_the_kernel_of_torchs_windows(size, stride, padding, readout, pool):
    window = AvgPool(size, stride, padding) if pool else Conv(size, stride, padding)
    x, area = IMAGES, math.prod(size)
    if padding == "same":
        totals = [max((-(-n // s) - 1) * s + k - n, 0) for n, s, k in zip((5, 7), stride, size, strict=True)]
        x = functional.pad(x, [side for total in totals[::-1] for side in (total // 2, total - total // 2)])
    patches = functional.unfold(x, size, stride=stride, padding=0 if isinstance(padding, str) else padding)
    patches = patches.unflatten(1, (2, area)).mean(2) if pool else patches
    features = (patches.mean(2) if readout == GlobalAvgPool() else patches).flatten(1)
    assert_close(Sequential(window, readout, Dense()).kernels(IMAGES)[0], features @ features.T / features.shape[1])


@pytest.mark.parametrize("layer", ACTIVATIONS, ids=repr)
def test_an_activations_map_is_the_integral_that_defines_it(layer):
    x = torch.tensor([[1.5, 0.0], [1.1, -0.9], [0.2, 0.3]], dtype=torch.float64)
    grid = torch.linspace(-7, 7, 700, dtype=torch.float64)
    weights = (-grid.square() / 2).softmax(0)
    u = (x @ torch.cartesian_prod(grid, grid).T).requires_grad_()
    values = layer.apply(u)
    slopes = torch.autograd.grad(values.sum(), u)[0]
    value, slope = ((part * weights.outer(weights).flatten()) @ part.T for part in (values.detach(), slopes))
    nngp, ntk = Sequential(Dense(math.sqrt(2)), layer, Dense()).kernels(x)
    tolerance = 1e-3 if isinstance(layer, ReLU | LeakyReLU | Abs) else 1e-6  # the grid is coarse for a kink
    assert_close((nngp, ntk), (value, value + slope * (x @ x.T)), atol=tolerance, rtol=tolerance)


def test_a_series_reports_its_error_which_bounds_the_true_one():
    x, series = 1 + normal(6, 2) / 5, Activation(torch.relu)
    exact = Sequential(DENSE, ReLU(), Dense()).kernels(x)
    with pytest.warns(AccuracyWarning, match="Raise the layer's degree"):
        rough = Sequential(DENSE, series, Dense()).kernels(x)
    assert 1e-3 < (rough[1] - exact[1]).abs().max() / exact[1].max() < series.error() < 0.05
    assert Tanh(128).error(9) < Tanh().error(9) / 5
    assert Tanh().error(1) < 1e-7


CORNERS = torch.tensor(
    [[0.0, 0.0], [0.3, -1.7], [0.3, -1.7], [-0.3, 1.7], [0.6, -3.4], [1e-150, 0]], dtype=torch.float64
)


@pytest.mark.parametrize("layer", [*ACTIVATIONS, Sequential(LayerNorm(0), ReLU())], ids=repr)
@pytest.mark.parametrize("bias", [0.0, 0.2])
@pytest.mark.parametrize("kind", [kernels.NNGP, kernels.NTK])
def test_row_19_corners_have_finite_values_and_gradients(layer, bias, kind):
    kernel, x = kind(Sequential(Dense(1, bias), layer, Dense(1, bias), layer, Dense())), CORNERS[:5].clone()
    matrix = kernel(x.requires_grad_()).to_dense()
    gradients = torch.autograd.grad((matrix * normal(5, 5)).sum(), [x, kernel.raw_weight_std])
    assert all(gradient.abs().max() < 1e3 for gradient in gradients)
    assert_close(matrix[1, 2], kernel(x, diag=True)[1], rtol=1e-13, atol=0)
    assert torch.linalg.eigvalsh(matrix).min() > -1e-12
    assert kernel(CORNERS).to_dense().isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_derivatives(name):
    net, (x1, x2) = ARCHITECTURES[name], (part.clone().requires_grad_() for part in IMAGES.split(2))
    assert torch.autograd.gradcheck(net.kernels, (x1, x2), fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(net.kernels, (x1, x2), fast_mode=True)


def test_the_nngps_curvature_where_points_coincide():
    """For one ReLU layer, the covariance of the slopes is E[w wᵀ step(w·x)] = I/2, times the first layer's 1/d."""
    net, x = Sequential(Dense(), ReLU(), Dense()), normal(1, 3)
    mixed = torch.func.jacrev(torch.func.jacrev(lambda a, b: net.kernels(a, b)[0][0, 0]), 1)(x, x)
    assert_close(mixed[0, :, 0], torch.eye(3, dtype=x.dtype) / 6)


@pytest.mark.slow
@given(
    name=st.sampled_from(["dense", "pooling", "nested"]),
    rows=st.integers(1, 20),
    columns=st.none() | st.integers(1, 20),
    batch=st.sampled_from([(), (2,)]),
    pairs=st.integers(1, 60),
    block=st.integers(3, 20),
)
def test_tiles_and_recomputation_change_nothing(name, rows, columns, batch, pairs, block):
    kernel = kernels.NTK(ARCHITECTURES[name], (1, 5, 3))
    x = [normal(*batch, count, 15, seed=seed).requires_grad_() for seed, count in enumerate((rows, columns)) if count]

    def results():
        matrix = kernel.forward(x[0], x[-1])
        return matrix, torch.autograd.grad(matrix, [*x, kernel.raw_bias_std], normal(*matrix.shape))

    whole, needs = results(), kernel._limit((1, 5, 3)).needs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluation, "_TILE_BYTES", {"cpu": 8 * (10 + pairs) * needs.entries})
        patch.setattr(evaluation, "_RECORD_NUMBERS", block * needs.recorded)
        patch.setattr(evaluation, "_GRAPH_WORK", 3 * pairs * needs.work)
        assert_close(results(), whole, atol=1e-6, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="needs a C compiler with OpenMP")
@given(
    name=st.sampled_from(list(ARCHITECTURES)),
    size=st.tuples(st.integers(1, 2), st.integers(1, 19), st.integers(0, 19)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    tangent=st.booleans(),
)
def test_compiled_loops_give_torchs_values(name, size, dtype, tangent):
    limit = Sequential(conv(1), LeakyReLU(0.2), ARCHITECTURES[name]).limit((2, 5, 4), tangent)
    x1, x2 = (normal(size[0], n, 40, seed=n).to(dtype) if n else None for n in size[1:])
    expected, tolerance = limit(x1, x2), 1e-9 if dtype == torch.float64 else 1e-3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluation, "_GRAPH_WORK", 0), patch.setattr(evaluation, "_COMPILED_WORK", 0)
        assert_close(limit(x1, x2), expected, atol=0, rtol=tolerance)
    assert infinite_width.loops(dtype) is not None


def test_only_large_problems_compile_and_they_work_without_a_compiler(monkeypatch):
    net, x, asked = Sequential(*[DENSE, ReLU()] * 5, DENSE), normal(2000, 3), []
    expected, build = net.kernels(x), infinite_width.loops.__wrapped__
    monkeypatch.setenv("CC", "no-such-compiler")
    assert build(torch.float64) is None
    monkeypatch.setattr(infinite_width, "loops", asked.append)
    net.kernels(x[:1000])
    assert not asked
    assert_close(net.kernels(x), expected)
    assert asked


def test_a_large_problem_has_second_derivatives(monkeypatch):
    monkeypatch.setattr(evaluation, "_GRAPH_WORK", 4)
    net = Sequential(DENSE, Erf(), DENSE)
    assert torch.autograd.gradgradcheck(net.kernels, (normal(5, 2).requires_grad_(),), fast_mode=True)


def test_work_is_only_what_the_layers_need():
    def work(*tail):
        return Sequential(conv(3), ReLU(), *tail, DENSE).limit((1, 8, 8), True).needs.work

    assert work(Flatten()) == 64
    assert work(GlobalAvgPool()) == 64**2
    assert work(AvgPool(2), conv(3), ReLU(), Flatten()) == 64**2 + 16


def test_a_diagonal_is_linear_in_the_rows():
    x, kernel = normal(300_000, 3), kernels.NNGP(Sequential(Dense(math.sqrt(2)), ReLU(), Dense()))
    assert_close(kernel(x, diag=True), x.square().mean(1))


def test_precisions_and_kinds_of_input():
    net, x = ARCHITECTURES["strides"], (3 * IMAGES[:, :1].abs()).round()
    exact = net.kernels(x)
    for same in x.numpy().astype(np.uint8), x.tolist(), x[:, 0]:
        assert_close(net.kernels(same), exact)
    assert_close(net.kernels(x.float()), tuple(part.float() for part in exact), rtol=1e-4, atol=0)
    assert net.kernels(x.float(), x[:0])[1].shape == (3, 0)


def test_gradient_descent_on_a_wide_network_follows_predict_trained():
    net, x, query = Sequential(DENSE, Erf(), DENSE), normal(6, 2), normal(3, 2, seed=1)
    y, network = x.sin(), net.finite(2, 4096, 2, torch.Generator().manual_seed(0))
    points, optimizer = torch.cat([x, query]), torch.optim.SGD(network.parameters(), 0.1)
    start = network(points).detach()
    for _ in range(150):
        optimizer.zero_grad()
        ((network(x) - start[:6] - y).square().mean() / 2).backward()
        optimizer.step()
    early, late = infinite.predict_trained(net, x, y, query, t=[150, 1e5], learning_rate=0.1)[0]
    assert (network(query) - start[6:] - early).abs().max() < 0.02 < (early - late).abs().max() / 3


def test_predict_trained_at_the_start_and_with_repeated_rows():
    net, x, query = ARCHITECTURES["dense"], normal(5, 2), normal(3, 2, seed=1)
    mean, covariance = infinite.predict_trained(net, x, x[:, 0], query, t=0)
    assert_close((mean, covariance), (torch.zeros_like(query[:, 0]), net.kernels(query)[0]))
    twice = infinite.predict_trained(net, x.repeat(2, 1), torch.cat([x[:, 0] + 1, x[:, 0] - 1]), query)
    assert_close(twice, infinite.predict_trained(net, x, x[:, 0], query))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([ReLU(), DENSE, Flatten()], r"Layer 0, ReLU\(\), has no Gaussian limit"),
        ([conv(3), ReLU(), AvgPool(), Tanh(), Flatten()], r"Layer 3, Tanh\(.*no Gaussian limit"),
        ([conv(3), Flatten(), ReLU()], "Layer 2, ReLU.*no Gaussian limit"),
        ([conv(3), ReLU(), LayerNorm(), Flatten()], "Layer 2, LayerNorm.*mean zero"),
        ([conv(3), ReLU(), Residual(conv(3)), ReLU(), Flatten()], "Layer 3, ReLU.*both branches"),
        ([conv(3), Residual([ReLU(), ReLU()]), Flatten()], r"Layer 1\.main\.1, ReLU"),
        ([conv(3), Residual(Residual(conv(3))), Flatten()], "Layer 1, Residual.*correlated"),
        ([Residual(conv(3)), Flatten()], "Layer 0, Residual.*raw input"),
        ([conv(3), Residual(conv(3, 2)), Flatten()], "Layer 1, Residual.*3 × 4 pixels and 5 × 7"),
        ([conv(3), conv(6, 1, "valid"), Flatten()], "Layer 1, Conv.*window larger.*5 × 7"),
        ([conv(3, 2), AvgPool(4), Flatten()], "Layer 1, AvgPool.*window larger.*3 × 4"),
        ([Flatten(), conv(3)], "Layer 1, Conv.*needs images"),
        ([conv(3), ReLU(), DENSE], "Layer 2, Dense.*Add a Flatten"),
        ([Flatten()], "no weights"),
    ],
)
def test_a_network_without_a_limit_is_refused_by_layer(layers, message):
    with pytest.raises(ValueError, match=message):
        Sequential(*layers).kernels(IMAGES)


NET = ARCHITECTURES["strides"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NET.kernels(IMAGES.flatten(1)), "Layer 0, Conv.*needs images"),
        (lambda: NET.kernels(IMAGES[None]), "Layer 0, Conv.*not inputs of shape"),
        (lambda: NET.kernels(IMAGES, IMAGES[:, :1]), r"Layer 0, Conv.*\(2, 5, 7\) from x1 and \(1, 5, 7\)"),
        (lambda: NET.kernels(IMAGES / 0), "x1 contains"),
        (lambda: NET.kernels([1.0, 2.0]), r"x1\[:, None\]"),
        (lambda: Sequential(ReLU), "Call the class"),
        (lambda: Sequential(nn.ReLU()), "from_module"),
        (lambda: NET.kernels(torch.zeros(2, 8, 8, 3)), "Layer 0, Conv.*channels-last"),
        (lambda: Dense(512), "looks like a width"),
        (lambda: Activation(np.tanh), "through torch"),
        (lambda: Dense(-1), "Dense's weight_std"),
        (lambda: Dense(1, math.nan), "Dense's bias_std"),
        (lambda: Conv(0), "Conv's kernel_size"),
        (lambda: Conv(3, 1, "smae"), "Did you mean 'same'"),
        (lambda: Activation(nn.Softmax(-1)), "each number by itself"),
        (lambda: Activation("tanh"), "must take a float64 tensor"),
        (lambda: Sequential(conv(3), Flatten()).finite((1, 4, 4), 8), "Add a Dense"),
        (lambda: NET.finite((2, 5, 7), 0), "width must be at least 1"),
        (lambda: kernels.NNGP(nn.Linear(2, 2)), "from_module"),
        (lambda: kernels.NNGP(Sequential(ReLU(), DENSE)), "Layer 0, ReLU"),
        (lambda: kernels.NTK(NET, (1, 4, 4))(IMAGES.flatten(1)).to_dense(), "holds 16 numbers, but its rows have 70"),
        (lambda: kernels.NTK(NET, weight_std=[1, 2]), "one for each of 4 layers"),
        (lambda: infinite.predict_trained(NET, IMAGES, [1, 2], IMAGES), "y_train has shape"),
        (lambda: infinite.predict_trained(NET, IMAGES, [1, 2, 3], IMAGES, t=-1), "t must be"),
        (lambda: infinite.predict_trained(NET, IMAGES, [1, 2, 3], IMAGES, kind="gp"), "kind='gp'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_what_cannot_fit_in_memory_is_refused_at_once():
    with pytest.raises(TooLargeError, match="Pooling compares all pairs"):
        Sequential(conv(3), ReLU(), GlobalAvgPool()).kernels(torch.zeros(1, 1, 1024, 1024))
    with pytest.raises(TooLargeError):
        Sequential(DENSE).kernels(torch.zeros(3_000_000, 1))
    with pytest.raises(TooLargeError):
        infinite.predict_trained(Sequential(DENSE), torch.zeros(3_000_000, 1), torch.zeros(3_000_000), [[1]])
