"""A function that is recorded on some rows gives torch's answer on others."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from dkgp.serving.graph import DOUBLE, Graph
from dkgp.serving.recorder import record, repeated
from tests.serving.runtime import run


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def both(function, shape=(5, 6)):
    graph, new = Graph(), normal(*shape, seed=2)
    with torch.no_grad():
        (result,) = record(graph, lambda x: [function(x)], normal(*shape, seed=1), graph.input(DOUBLE, shape, "X"))
        wanted = function(new.clone()).detach().double().numpy()
    graph.output(result, DOUBLE, wanted.shape)
    return run(graph.serialized({}), {"X": new.numpy()})[0], wanted


def through_a_view(x):
    y = x * 2
    view, before = y.T[1:4], y.clone()
    y[::2, 1:] += 1
    view.mul_(3).diagonal().fill_(7)
    return y + before


def into_a_constant(x):
    y = torch.arange(42.0, dtype=x.dtype).view(6, 7)
    torch.exp(x, out=y[1:, :6])
    y[0, [1, 3]] = x[0, :2]
    y[y > 2] = -1
    return y


def into_an_empty_tensor(x):
    y = x.new_empty(6, 5).T
    y[:, :2], y[:, 2:] = x[:, 4:], x[:, :1]
    return y.unsqueeze_(0)


def slope(network):
    def function(x):
        with torch.enable_grad():
            return torch.autograd.grad(network(x.requires_grad_()).square().sum(), x)[0]

    return function


ROOT = torch.linalg.cholesky(torch.eye(6) + normal(6, 6) @ normal(6, 6).T)
EXACT = {
    "permuted": lambda x: x.view(5, 2, 3).permute(2, 0, 1).sin().permute(1, 2, 0).reshape(5, 6),
    "strided": lambda x: x[1::2, 1:5:3, None].expand(-1, -1, 3) + x.diagonal(1)[:3],
    "windows": lambda x: x.unfold(1, 3, 2).sum(-1),
    "a view written": through_a_view,
    "a constant written": into_a_constant,
    "an empty tensor written": into_an_empty_tensor,
    "logic": lambda x: torch.where(((x > 0) | (x < -1)) & ~(x >= 1) ^ (x != x.flip(1)).all(), x, -x) + (x > 1).any(0),
    "casts": lambda x: (3 * x).long() + x.float().double() + x.bool() + (3 * x).trunc() + x % 0.7 + x // 0.3,
    "clamps": lambda x: x.clamp(-0.5, 0.7) + x.clamp(x[:1], None) + (1 - x).relu() + (x / (x > 0)).nan_to_num(0, 1, 2),
    "reductions": lambda x: x.var(0) + x.std(1, correction=0)[:, None] + x.logsumexp(0) + x.prod(0) + x.norm(1, 0),
    "extremes": lambda x: x.max(0).values + x.min(0).indices + x.argmax() + x.amin() + x.cumsum(1) + x.max(-x),
    "sorting": lambda x: x.sort(1).values + x.argsort(0, descending=True) + x.topk(2).values[:, 1:],
    "searching": lambda x: torch.searchsorted(normal(9).sort().values, x) + torch.bucketize(x, ROOT[:, 0].sort()[0]),
    "indexing": lambda x: x[[0, -1], [2, 3]] + x[:, torch.arange(6) < 2] + normal(6)[x.argmax(1)][:, None],
    "gathering": lambda x: x.gather(1, x.argsort(1)) + x.index_fill(1, torch.tensor([2]), 4) + x.roll(2, 1).tril(),
    "scattering": lambda x: x.new_zeros(5, 2).index_add(1, torch.tensor([0, 1, 1, 0, 0, 0]), x),
    "one-hot": lambda x: functional.one_hot(x.argmax(1), 6),
    "joining": lambda x: functional.pad(torch.stack([x, x.repeat(1, 2)[:, 3:9]], 1), (1, 2, 0, 1), value=3),
    "products": lambda x: torch.einsum("ij,jk,ik->i", x, ROOT, x) + x @ ROOT[0] + torch.addmm(x, x, ROOT, beta=2)[:, 0],
    "distances": lambda x: torch.cdist(normal(2, 4, 6), x) + torch.cdist(normal(4, 6), x, p=1),
    "solves": lambda x: (
        torch.cholesky_solve(x.T, ROOT).T + torch.linalg.solve_triangular(ROOT, x, upper=False, left=False)
    ),
    "a factor that varies": lambda x: torch.cholesky_solve(x, torch.linalg.cholesky(x @ x.T + torch.eye(5))),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(1),
    "activations": lambda x: functional.gelu(x) + functional.softplus(x) + functional.mish(x) + functional.selu(x),
    "a slope": slope(nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.LayerNorm(4), nn.Linear(4, 3), nn.SiLU()).double()),
    "a loop": lambda x: x + repeated(5, lambda state: (state + x).cos(), 2 * x),
}


@pytest.mark.parametrize("name", EXACT)
def test_operations(name):
    np.testing.assert_allclose(*both(EXACT[name]), rtol=1e-11, atol=1e-12)


def wide(x):
    """Spread values over many orders of magnitude, with an exact zero."""
    return x * torch.tensor([0, 1e-200, 1e-9, 1e-3, 1, 7], dtype=x.dtype)


SPECIAL = {
    **{name: lambda x, name=name: getattr(torch, name)(wide(x)) for name in ("expm1", "sinh", "cosh", "asinh", "atan")},
    "erfc": lambda x: wide(x).erfc(),
    "log1p": lambda x: wide(x).abs().log1p(),
    "logaddexp": lambda x: torch.logaddexp(100 * wide(x), x.new_zeros(())),
    "acos": lambda x: x.clamp(-1, 1).acos() + 1,
    "asin": lambda x: wide(x).clamp(-1, 1).asin(),
    "atan2": lambda x: torch.atan2(x, wide(x.flip(0))),
    "ndtri": lambda x: torch.special.ndtri((15 * x).clamp_max(3).sigmoid()),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_keep_their_relative_accuracy(name):
    np.testing.assert_allclose(*both(SPECIAL[name], (40, 6)), rtol=1e-11, atol=1e-300)


LSTM = nn.LSTM(8, 3, 2, batch_first=True, bidirectional=True).eval()
CNN = nn.Sequential(nn.Conv2d(2, 4, 2, 2, 1, 2, 2), nn.ReLU(), nn.MaxPool2d(2, 1), nn.AvgPool2d(2)).eval()
IN_FLOAT32 = {
    "convolution": CNN,
    "its slope": slope(CNN),
    "one dimension": nn.Sequential(nn.Flatten(2), nn.Conv1d(2, 3, 3, padding="same"), nn.MaxPool1d(3), nn.AvgPool1d(2)),
    "transposed": nn.Sequential(nn.ConvTranspose2d(2, 2, 3, 2, 1, 1), nn.AdaptiveAvgPool2d(3), nn.ReflectionPad2d(1)),
    "recurrent": lambda x: LSTM(x[:, 0])[0],
}


@pytest.mark.parametrize("name", IN_FLOAT32)
def test_layers(name):
    np.testing.assert_allclose(*both(lambda x: IN_FLOAT32[name](x.float()), (3, 2, 7, 8)), atol=2e-6)


@pytest.mark.parametrize("upper", [False, True])
def test_a_nearly_singular_factor_still_gives_small_variances(upper):
    def kernel(a, b):
        return (-(a[:, None] - b).square() / 2).exp()

    points = normal(600)
    lower = torch.linalg.cholesky(kernel(points, points) + 1e-11 * torch.eye(600))

    def explained(x):
        matrix, rhs = (lower.flip(0, 1), kernel(points.flip(0), x)) if upper else (lower, kernel(points, x))
        return torch.linalg.solve_triangular(matrix, rhs, upper=upper).square().sum(0)

    np.testing.assert_allclose(*both(explained, (9,)), rtol=0, atol=2e-14)


def test_a_scalar_beside_a_product_keeps_all_its_digits():
    np.testing.assert_allclose(*both(lambda x: (x * 0.1) @ ROOT / 0.3 * torch.tensor(0.7, dtype=x.dtype)), rtol=1e-13)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: x * x[0, 0].item(), "chooses what to compute"),
        (lambda x: x[x > 0].sum(), "chooses what to compute"),
        (lambda x: torch.tensor(x.tolist()), "outside torch"),
        (lambda x: torch.linalg.eigvalsh(x @ x.T), "eigh"),
        (lambda x: x + torch.normal(x), "random numbers"),
        (lambda x: functional.dropout(x), "random numbers"),
        (lambda x: x.view(torch.long), "'view'"),
    ],
)
def test_what_cannot_be_followed_is_refused(function, problem):
    with pytest.raises(ValueError, match=problem):
        both(function)


def test_an_unknown_operation_whose_result_is_unused_does_no_harm():
    np.testing.assert_array_equal(*both(lambda x: [x.lgamma(), x + 1][1]))
