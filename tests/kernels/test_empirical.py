"""`EmpiricalNTK` against whole Jacobians from autograd."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from dkgp import kernels
from dkgp._state import seeded
from dkgp.kernels import empirical
from dkgp.networks import Jacobians
from tests.infinite.test_networks import ARCHITECTURES, normal


class Awkward(nn.Module):
    """A layer used twice, tied weights, a weight that is also used directly, one that is not used, and a transpose."""

    def __init__(self):
        super().__init__()
        self.twice, self.tied, self.direct, self.idle, self.across = (nn.Linear(3, 3) for _ in range(5))
        self.tied.weight = self.twice.weight

    def forward(self, x):
        x = self.twice(self.tied(self.twice(x).relu_()).tanh())
        x = self.across(x.transpose(0, 1)).transpose(0, 1)
        return (self.direct(x) @ self.direct.weight).sin().sum(1)


class Pooling(nn.Conv2d):
    """Pooling straight after a ReLU, whose result is used again, and after ReLUs whose tensors have changed since."""

    def forward(self, x):
        first, second, third = super().forward(x).chunk(3, 1)
        pool, relu = nn.MaxPool2d(2, padding=1), nn.ReLU()
        total = pool(rectified := relu(first)) + rectified.mean((2, 3), keepdim=True)
        rectified = relu(second := second.clone())
        second.neg_()
        return total + pool(rectified) + pool(relu(third.clone()) - third.square())


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


with seeded(0):
    NETWORKS = {
        "mlp": (nn.Sequential(nn.Linear(6, 5), nn.ReLU(True), nn.Dropout(), nn.Linear(5, 1), nn.Flatten(0)), (6,), []),
        "convolutions": (
            nn.Sequential(
                nn.Conv2d(2, 4, (3, 2), (2, 1), (1, 2), (1, 2)),
                nn.BatchNorm2d(4),
                nn.Tanh(),
                nn.Conv2d(4, 4, 3, padding="same", dilation=2, groups=2, bias=False),
                nn.Conv2d(4, 9, 3, padding=1, padding_mode="reflect"),
                nn.MaxPool2d(2),
                nn.Conv2d(9, 8, (1, 3), padding="same"),
                nn.Flatten(2),
                nn.Conv1d(8, 2, 2, 2),
            ),
            (2, 5, 4),
            ["3.weight"],
        ),
        "norms": (
            nn.Sequential(
                nn.GroupNorm(1, 2), nn.Linear(3, 3), nn.LayerNorm((2, 3)), nn.LayerNorm(3), nn.BatchNorm1d(2)
            ),
            (2, 3),
            [],
        ),
        "pooling": (Pooling(2, 3, 2), (2, 3, 4), []),
        "awkward": (Awkward(), (2, 3), ["direct.weight", "idle.weight", "idle.bias", "across.weight", "across.bias"]),
        "attention": (nn.TransformerEncoderLayer(4, 2, 5, batch_first=True), (2, 4), None),
        "recurrent": (Recurrent(3, 2, batch_first=True), (2, 3), None),
        "finite": (ARCHITECTURES["nested"].finite((2, 5, 7), 4, 2, torch.Generator().manual_seed(0)), (2, 5, 7), []),
    }


def jacobian(network, x):
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    options = {"retain_graph": True, "materialize_grads": True}
    rows = [torch.autograd.grad(value, weights, **options) for value in network.eval()(x).flatten()]
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows]).unflatten(0, (len(x), -1))


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("outputs", ["mean", "full"])
def test_values(name, outputs):
    network, shape, general = NETWORKS[name]
    x = normal(5, *shape)
    kernel, j = kernels.EmpiricalNTK(network.double().train(), outputs, input_shape=shape), jacobian(network, x)
    rows = j.flatten(0, 1) if outputs == "full" else j.flatten(1) / j.shape[1] ** 0.5
    expected, flat = rows @ rows.T, x.flatten(1)
    assert_close(kernel(flat).to_dense(), expected)
    assert_close(kernel(flat, diag=True), expected.diagonal())
    with torch.inference_mode():
        assert_close(kernel.train()(flat[:2], flat).to_dense(), expected[: 2 * len(rows) // 5])
    assert general in (None, Jacobians(kernel.network, kernel.weights, x).general)


@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_with_respect_to_the_inputs(name):
    network, shape, _ = NETWORKS[name]
    kernel, x = kernels.EmpiricalNTK(network.double(), input_shape=shape), normal(3, *shape).flatten(1)
    assert torch.autograd.gradcheck(lambda q: kernel(q, x[:1]).to_dense(), x[1:].requires_grad_(), fast_mode=True)


@pytest.mark.slow
@given(numbers=st.integers(1, 3000), outputs=st.sampled_from(["mean", "full"]), same=st.booleans())
def test_blocks_and_batches_change_nothing(numbers, outputs, same):
    kernel = kernels.EmpiricalNTK(NETWORKS["awkward"][0].double(), outputs, input_shape=(2, 3))
    x1 = normal(2, 5, 6)
    x2 = x1 if same else normal(2, 3, 6, seed=1)
    expected = torch.stack([kernel.forward(a, b) for a, b in zip(x1, x2, strict=True)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(empirical, "_BLOCK_NUMBERS", 300 + numbers)
        assert_close(kernel.forward(x1, x2), expected)


@pytest.mark.parametrize("overwritten", ["input", "output"])
def test_a_network_may_overwrite_a_layers_tensors_on_some_batches_only(overwritten):
    class Overwriting(nn.Sequential):
        def forward(self, x):
            first, second, last = self
            before = 2 * first(x)
            after = second(before)
            before = before.mul_(3) if len(x) == 5 and overwritten == "input" else 3 * before
            after = after.mul_(5) if len(x) == 5 and overwritten == "output" else 5 * after
            return last((before + after).tanh())

    with seeded(0):
        network = Overwriting(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)).double()
    x = normal(6, 3) / 5
    j = jacobian(network, x)[:5, 0]
    assert_close(kernels.EmpiricalNTK(network)(x[:5]).to_dense(), j @ j.T)


def test_a_network_may_squeeze_its_output():
    class Squeezing(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    x = normal(4, 3)
    assert_close(kernels.EmpiricalNTK(Squeezing(3, 1).double())(x).to_dense(), x @ x.T + 1)


def test_frozen_weights_are_left_out_and_tokens_stay_tokens():
    with seeded(0):
        network = nn.Sequential(nn.Embedding(5, 3), nn.Flatten(), nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1))
    network[2].requires_grad_(False)
    ids = torch.tensor([[0, 1], [4, 1], [2, 2]])
    j = jacobian(network, ids)[:, 0]
    assert_close(kernels.EmpiricalNTK(network)(ids.float()).to_dense(), j @ j.T)
    assert network[0].weight.requires_grad


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": nn.ReLU()}, "no weights"),
        ({"network": nn.Linear}, "must be a torch.nn.Module"),
        ({"network": nn.Linear(3, 1), "outputs": "sum"}, "not an option"),
        ({"network": nn.Linear(3, 1), "weights": ["bais"]}, "Did you mean 'bias'"),
        ({"network": nn.Conv2d(1, 1, 1)}, r"fails on rows of shape \(3,\).*input_shape"),
        ({"network": nn.GRU(3, 1)}, "one tensor"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kernels.EmpiricalNTK(**options)(normal(4, 3)).to_dense()
