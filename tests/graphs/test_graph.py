"""`Graph` reads edges and features in their usual forms, and refuses what names no node."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import dkgp

FEATURES = np.arange(8.0).reshape(4, 2)


def test_repeats_directions_and_loops_make_no_difference():
    plain = dkgp.Graph([[0, 1], [1, 2]], FEATURES)
    messy = dkgp.Graph([[2, 1], [0, 1], [1, 0], [1, 1], [3, 3], [0, 1]], FEATURES)
    assert messy == plain != dkgp.Graph([[0, 1], [1, 3]], FEATURES)
    assert messy.edges.tolist() == [[0, 1], [1, 2]]
    a = 6**-0.5
    expected = [[1 / 2, a, 0, 0], [a, 1 / 3, a, 0], [0, a, 1 / 2, 0], [0, 0, 0, 1]]
    np.testing.assert_allclose(messy._adjacency.times(torch.eye(4).double()), expected)


def test_the_sparse_product_has_the_right_gradient():
    adjacency = dkgp.Graph([[0, 1], [1, 2], [1, 3]], FEATURES)._adjacency
    assert torch.autograd.gradcheck(adjacency.times, torch.randn(4, 3).double().requires_grad_())


@pytest.mark.parametrize(
    "form", [pd.DataFrame, torch.tensor, scipy.sparse.csr_array, np.uint8, lambda x: torch.tensor(x).to_sparse()]
)
def test_features_may_come_in_any_form(form):
    assert dkgp.Graph(pd.DataFrame([[0, 1]]), form(FEATURES)) == dkgp.Graph([(0, 1)], FEATURES)


def test_a_graph_keeps_its_own_data_and_is_not_copied():
    features = torch.rand(4, 2, dtype=torch.float64)
    graph = dkgp.Graph([], features)
    features += 1
    assert graph.features.max() < 1
    assert copy.deepcopy(graph) is graph
    assert pickle.loads(pickle.dumps(graph)) == graph


@pytest.mark.parametrize(
    ("edges", "features", "message"),
    [
        ([[0, 4]], FEATURES, "edges has 4, which names no node: the graph's are 0 to 3"),
        ([[-1, 2]], FEATURES, "edges has -1, which names no node"),
        ([[0.5, 2]], FEATURES, "edges has 0.5, which names no node"),
        ([[np.nan, 2]], FEATURES, "edges has nan"),
        ([[0, 1, 2], [1, 2, 3]], FEATURES, r"shape \(e, 2\).*edges.T"),
        ([["a", "b"]], FEATURES, "edges must be a number"),
        (scipy.sparse.eye_array(4), FEATURES, "not a matrix"),
        ([[0, 1]], FEATURES[:, 0], r"features must have shape \(n, d\)"),
        ([[0, 1]], [[1.0], [np.inf]], "features contains infinity"),
    ],
)
def test_bad_input_is_refused(edges, features, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dkgp.Graph(edges, features)


def test_standardising_ignores_units_and_keeps_rare_words_quiet():
    rng, cpu = np.random.default_rng(0), torch.device("cpu")
    x = np.column_stack(
        [rng.normal(size=100), np.arange(100) < 20, np.arange(100) < 1, np.full(100, 0.1), np.zeros(100)]
    )
    found = dkgp.Graph([], x)._inputs(True, cpu)
    other = dkgp.Graph([], x * [1e6, 7, 1e-9, 3, 1] + [5e6, 0, 0, 0, 0])._inputs(True, cpu)
    np.testing.assert_allclose(other, found, atol=1e-12)
    assert found.square().mean() == pytest.approx(1)
    idf = 1 + np.log([5, 100])
    np.testing.assert_allclose(found[0, 1:] / found[:, 0].std(correction=0), [*idf, 0, 0])
