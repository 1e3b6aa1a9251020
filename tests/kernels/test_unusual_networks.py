"""Networks that mix precisions, and embeddings with sparse gradients."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dkgp
from dkgp import GPRegressor, kernels
from dkgp.training.adamw import AdamW
from tests.problems import base, points, small_network

X, Y, X_TEST, Y_TEST = base()
TOKENS = np.random.default_rng(0).integers(6, size=(60, 2))
SCORES = np.sin(TOKENS).sum(1) + Y / 10

pytestmark = pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning", "ignore:The file holds only")


class Mixed(nn.Module):
    """A frozen body in half precision, and a float32 head."""

    def __init__(self, half, head_first=False):
        super().__init__()
        parts = {"body": small_network(2, 8, dtype=half).requires_grad_(False)}
        parts["head"] = small_network(8, 3, dtype=torch.float32)
        for name in reversed(parts) if head_first else parts:
            self.add_module(name, parts[name])

    def forward(self, x):
        return self.head(self.body(x).float())


@pytest.mark.slow
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_first", [False, True])
def test_each_part_of_a_network_keeps_its_precision(half, head_first, tmp_path):
    network = Mixed(half, head_first)
    model = GPRegressor(kernels.DeepKernel(network, kernels.RBF()), max_iter=15).fit(X, Y)
    fitted, x = model.kernel_.network, torch.tensor(X)
    assert (fitted.body[0].weight.dtype, fitted.head[0].weight.dtype) == (half, torch.float32)
    assert not torch.equal(fitted.head[0].weight, network.head[0].weight)
    assert_close(model.kernel_(x).to_dense(), model.kernel_.base(fitted(x.to(half)).double()).to_dense())
    assert model.score(X_TEST, Y_TEST) > 0.8
    dkgp.save(model, tmp_path / "model")
    np.testing.assert_allclose(dkgp.load(tmp_path / "model", network=network).predict(X_TEST), model.predict(X_TEST))


def test_a_network_that_does_not_cast_between_its_precisions_gets_one():
    network = nn.Sequential(small_network(2, 8, dtype=torch.bfloat16), small_network(8, 3, dtype=torch.float32))
    fit = [
        GPRegressor(kernels.DeepKernel(one, kernels.RBF()), max_iter=5)
        for one in (network, copy.deepcopy(network).float())
    ]
    np.testing.assert_array_equal(*(one.fit(X, Y).predict(X_TEST) for one in fit))


@pytest.mark.parametrize("estimator", [dkgp.DeepKernelRegressor, dkgp.LaplaceRegressor])
def test_the_network_families_train_a_mixed_network_in_float32(estimator):
    network = Mixed(torch.bfloat16)
    network.head[-1] = nn.Linear(network.head[-1].in_features, 1)
    fits = (estimator(one, max_iter=3).fit(X, Y) for one in (network, copy.deepcopy(network).float()))
    np.testing.assert_array_equal(*(one.predict(X_TEST[:20]) for one in fits))


@pytest.mark.parametrize("estimator", [dkgp.DeepKernelRegressor, dkgp.LaplaceRegressor])
def test_a_cast_to_half_precision_is_named_as_the_cause(estimator):
    class Casting(Mixed):
        def forward(self, x):
            return super().forward(x.bfloat16())

    with pytest.raises(ValueError, match=r"network casts to half precision.*weights' own dtype"):
        estimator(Casting(torch.bfloat16), max_iter=3).fit(X, Y)


def embedding(sparse, bag=False):
    first = nn.EmbeddingBag(6, 8, sparse=sparse) if bag else nn.Embedding(6, 4, sparse=sparse)
    first.weight.data = points(*first.weight.shape)
    return nn.Sequential(first, nn.Flatten(), small_network(8, 1))


def deep_kernel(network, **options):
    return GPRegressor(kernels.DeepKernel(network, kernels.RBF()), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        deep_kernel,
        partial(deep_kernel, n_inducing=8),
        partial(deep_kernel, n_inducing=8, inference="variational"),
        lambda network, **options: GPRegressor(kernels.EmpiricalNTK(network), **options),
        dkgp.DeepKernelRegressor,
        dkgp.LaplaceRegressor,
    ],
    ids=["exact", "sparse", "variational", "tangent kernel", "deep", "laplace"],
)
def test_a_sparse_embedding_trains_as_a_dense_one(make):
    network = embedding(True)
    found, expected = (make(one, max_iter=3).fit(TOKENS, SCORES) for one in (network, embedding(False)))
    np.testing.assert_array_equal(found.predict(TOKENS), expected.predict(TOKENS))
    assert network[0].sparse


@pytest.mark.parametrize("bag", [False, True])
def test_our_adamw_takes_sparse_gradients(bag):
    ours, theirs = embedding(True, bag), embedding(False, bag)
    optimizer, reference = AdamW(ours), torch.optim.AdamW(theirs.parameters(), 0.05, weight_decay=0)
    for rows in torch.tensor(TOKENS[:6]).split(2):
        for network, one in (ours, optimizer), (theirs, reference):
            one.zero_grad()
            network(rows).square().sum().backward()
        optimizer.step(0.05)
        reference.step()
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("optimizer", ["adam", "lbfgs"])
def test_train_takes_a_model_with_a_sparse_embedding(optimizer):
    class Model(nn.Module):
        def __init__(self, sparse):
            super().__init__()
            self.network = embedding(sparse)

        def loss(self, x, y):
            return (self.network(x)[:, 0] - y).square().mean()

    models = Model(True), Model(False)
    for model in models:
        dkgp.train(model, (torch.tensor(TOKENS), torch.tensor(SCORES)), optimizer=optimizer, max_iter=4, random_state=0)
    assert_close(*(model.state_dict() for model in models))
