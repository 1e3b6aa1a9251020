"""The graph machine's layers, beside explicit features and the NNGP kernel that they stand for."""

import numpy as np
import torch

import dkgp
from dkgp.data import Dataset
from dkgp.gram import Features
from dkgp.likelihoods import Gaussian
from dkgp.models.machines import architectures
from dkgp.models.machines.graph import GraphConvLayer
from dkgp.models.machines.layers import GramLayer
from tests.graphs.problems import communities


def test_a_convolution_gives_the_blocks_of_joined_features():
    """Each node also has a private unit, which no inducing point can see."""
    graph, layer = (graph := communities(12)[0]), GraphConvLayer(graph, 6)
    inducing = torch.cat([torch.randn(6, 6), torch.zeros(6, 12)], 1).double()
    data = torch.cat([graph.features, torch.rand(12).diag()], 1)
    own, near = layer.mixing.detach().chunk(2, 1)
    joined = torch.cat([own @ inducing, near @ inducing], 1), torch.cat([data, graph._adjacency.times(data)], 1)
    for found, expected in zip(layer(Features(inducing, data).blocks())[0], Features(*joined).blocks(), strict=True):
        np.testing.assert_allclose(found.detach(), expected / 2, rtol=1e-3, atol=1e-4)


def test_at_infinite_regularisation_the_layers_give_the_limits_variances():
    """The inducing points start at the nodes, and are so many that they miss next to nothing of the first layer."""
    graph = dkgp.Graph([[0, 1], [1, 2], [2, 3], [0, 2]], torch.randn(5, 3))
    nodes = torch.arange(5).double()[:, None]
    model = architectures.on_graph(Dataset.of(nodes, nodes[:, 0]), Gaussian(), [np.inf], graph, 300, 1, None, False, {})
    model.inputs.raw_points.data[:5] = graph.features
    assert sum(isinstance(layer, GramLayer) for layer in model.layers) == 3
    ratio = model(nodes)[0].t / architectures.graph_limit(graph, 1)(nodes, diag=True)
    np.testing.assert_allclose(ratio.detach(), ratio.mean().item(), rtol=0.03)
