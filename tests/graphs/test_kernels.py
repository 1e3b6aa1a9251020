"""The NNGP kernel and the NTK between nodes, beside a dense formula, finite networks and neural-tangents."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import dkgp
from dkgp import kernels
from dkgp.infinite import GELU, Aggregate, Conv, Dense, Erf, Flatten, LayerNorm, ReLU, Residual, Sequential
from tests.graphs.problems import communities

REFERENCE = json.loads((Path(__file__).parent / "neural_tangents.json").read_text())
SMALL = dkgp.Graph(REFERENCE["edges"], REFERENCE["features"])  # its last node is isolated
MIX = Aggregate()
NETS = {
    "gcn": Sequential(MIX, Dense(), ReLU(), MIX, Dense()),
    "biased": Sequential(Dense(1.3, 0.4), MIX, Erf(), Dense(0.9, 0.2), MIX, GELU(), MIX, Dense(1.1, 0.3)),
    "residual": Sequential(Dense(1.2, 0.1), Residual([LayerNorm(), ReLU(), MIX, Dense(1.4, 0.2)]), ReLU(), Dense()),
}
GCN = NETS["gcn"]


def matrix(kernel):
    return kernel(torch.arange(kernel.graph.n_nodes).double()[:, None]).to_dense().detach().numpy()


@pytest.mark.parametrize("name", NETS)
@pytest.mark.parametrize("kind", [kernels.NNGP, kernels.NTK])
def test_it_matches_neural_tangents(name, kind):
    found = matrix(kind(NETS[name], graph=SMALL))
    np.testing.assert_allclose(found, REFERENCE[name][kind.__name__.lower()], atol=1e-7)


def test_it_matches_the_dense_formula():
    graph = communities()[0]
    (starts, ends), x, a = graph.edges.T, graph.features.numpy(), np.eye(graph.n_nodes)
    a[starts, ends] = a[ends, starts] = 1
    a /= np.sqrt(np.outer(a.sum(1), a.sum(1)))
    first = a @ x @ x.T @ a / x.shape[1]
    lengths = np.sqrt(np.outer(first.diagonal(), first.diagonal()))
    angle = np.arccos((first / lengths).clip(-1, 1))
    nngp = a @ (lengths * (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / (2 * np.pi)) @ a
    ntk = nngp + a @ (first * (np.pi - angle) / (2 * np.pi)) @ a
    np.testing.assert_allclose(matrix(kernels.NNGP(GCN, graph=graph)), nngp, atol=1e-12)
    np.testing.assert_allclose(matrix(kernels.NTK(GCN, graph=graph)), ntk, atol=1e-8)


@pytest.mark.parametrize("name", NETS)
def test_wide_finite_networks_tend_to_it(name):
    net, generator, nngp, ntk = NETS[name], torch.Generator().manual_seed(0), 0, 0
    for _ in range(20):
        network = net.finite(3, 256, 256, generator, graph=SMALL)
        outputs = network(SMALL.features.double())
        slopes = [torch.autograd.grad(one, list(network.parameters()), retain_graph=True) for one in outputs[:, 0]]
        jacobian = torch.stack([torch.nn.utils.parameters_to_vector(one) for one in slopes])
        nngp, ntk = nngp + (outputs @ outputs.T).detach() / 256 / 20, ntk + jacobian @ jacobian.T / 20
    for kind, found in (kernels.NNGP, nngp), (kernels.NTK, ntk):
        expected = matrix(kind(net, graph=SMALL))
        assert np.linalg.norm(found.numpy() - expected) < 0.07 * np.linalg.norm(expected)


def test_without_edges_it_is_the_plain_networks_kernel():
    x, net = SMALL.features, NETS["residual"]
    plain = net.replacing(lambda layer: Sequential() if layer == MIX else layer)
    np.testing.assert_allclose(matrix(kernels.NTK(net, graph=dkgp.Graph([], x))), plain.kernels(x)[1], atol=1e-7)


@pytest.mark.parametrize("name", NETS)
@pytest.mark.parametrize("kind", [kernels.NNGP, kernels.NTK])
def test_inducing_nodes_converge_and_say_what_they_miss(name, kind):
    graph, errors = communities()[0], []
    exact = matrix(kind(NETS[name], graph=graph))
    for count in 8, 30, 110:
        found = matrix(kernel := kind(NETS[name], graph=graph, n_inducing=count))
        errors.append(np.linalg.norm(found - exact) / np.linalg.norm(exact))
        assert errors[-1] < 4 * kernel.node_matrix().unexplained
        assert np.linalg.eigvalsh(found).min() > -1e-10
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 0.02


@pytest.mark.parametrize("count", ["auto", 3])
def test_batches_diagonals_and_repeats_agree_with_the_matrix(count):
    whole = matrix(kernel := kernels.NNGP(GCN, graph=SMALL, n_inducing=count, variance=2.0))
    a, b = torch.tensor([[4, 4, 0], [1, 5, 2]]), torch.tensor([[4, 3, 0], [5, 5, 1]])
    with torch.no_grad():
        np.testing.assert_allclose(kernel(a[..., None], b[..., None]).to_dense(), whole[a[..., None], b[:, None]], 1e-6)
        np.testing.assert_allclose(kernel(a[..., None], b[..., None], diag=True), whole[a, b], 1e-6)


def test_the_kept_matrix_follows_the_scales_and_is_not_pickled():
    before = matrix(kernel := kernels.NNGP(GCN, graph=communities()[0]))
    data = pickle.dumps(kernel)
    assert len(data) < before.nbytes / 2
    np.testing.assert_allclose(matrix(pickle.loads(data)), before)
    np.testing.assert_allclose(matrix(kernel.set_params(weight_std=[2.0, 1.0])), 4 * before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.NNGP(GCN), "needs a graph"),
        (lambda: GCN.kernels(SMALL.features), "needs a graph"),
        (lambda: GCN.finite(3, 4), "needs a graph"),
        (lambda: GCN.finite(3, 4, graph=SMALL)(SMALL.features[:2]), "a row for each of the graph's 6 nodes"),
        (lambda: kernels.NTK(GCN, graph=SMALL.edges), "graph must be a dkgp.Graph"),
        (lambda: kernels.NTK(GCN, graph=SMALL, column_scales=True), "column_scales cannot"),
        (lambda: kernels.NTK(GCN, graph=SMALL, n_inducing=0), "n_inducing must be at least 1"),
        (lambda: kernels.NTK(Sequential(Dense()), n_inducing=5), "Pass graph= too"),
        (lambda: kernels.NTK(Sequential(Conv(), Flatten(), Dense()), graph=SMALL), "each node is a vector"),
        (lambda: kernels.NTK(Sequential(Conv(), MIX, Flatten(), Dense()), graph=SMALL), "vector at each node"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
