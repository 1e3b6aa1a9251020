"""GPs and machines on node numbers, with all that works on any other model."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

import dkgp
from dkgp import kernels
from dkgp.exceptions import AccuracyWarning
from dkgp.infinite import Aggregate, Dense, ReLU, Sequential
from dkgp.likelihoods.compressed import CompressedSoftmax
from dkgp.solvers import sgpr
from tests.graphs.problems import communities

NET = Sequential(Aggregate(), Dense(), ReLU(), Aggregate(), Dense())
GRAPH, LABELS = communities()
X = np.arange(len(LABELS))[:, None]
Y = NET.finite(6, 32, generator=torch.Generator().manual_seed(0), graph=GRAPH)(GRAPH.features).detach().numpy()[:, 0]
Y = Y + 0.02 * np.random.default_rng(0).normal(size=len(Y))
KERNEL = kernels.NNGP(NET, graph=GRAPH)
MACHINE = {"architecture": "graph", "graph": GRAPH, "depth": 1, "n_inducing": 6, "max_iter": 8}
MODELS = {
    "classes": (dkgp.GPClassifier(KERNEL), LABELS),
    "numbers": (dkgp.GPRegressor(kernels.NTK(NET, graph=GRAPH, n_inducing=60)), Y),
    "machine": (dkgp.DeepKernelMachineClassifier(regularization=1, **MACHINE), LABELS),
    "machine's limit": (dkgp.DeepKernelMachineRegressor(regularization=np.inf, **MACHINE), Y),
}


@cache
def fitted(name):
    model, y = MODELS[name]
    return clone(model).fit(X[:60], y[:60])


def test_the_graph_helps_where_features_alone_are_weak():
    alone = dkgp.GPClassifier(kernels.NNGP(NET, graph=dkgp.Graph([], GRAPH.features))).fit(X[:60], LABELS[:60])
    assert fitted("classes").score(X[60:], LABELS[60:]) > 0.85 > 0.65 > alone.score(X[60:], LABELS[60:])


def test_regression_is_the_dense_solve():
    kernel = kernels.NNGP(NET, graph=GRAPH, variance=1.0)
    model = dkgp.GPRegressor(kernel, mean="zero", noise_variance=4e-4, optimize=False, standardize=False)
    mean, std = model.fit(X[:60], Y[:60]).predict(X[60:], return_std=True)
    k = kernel(torch.tensor(X).double()).to_dense().detach().numpy()
    weights = np.linalg.solve(k[:60, :60] + 4e-4 * np.eye(60), k[:60, 60:])
    np.testing.assert_allclose(mean, Y[:60] @ weights, atol=1e-8)
    np.testing.assert_allclose(std**2, (k[60:, 60:] - k[60:, :60] @ weights).diagonal() + 4e-4, atol=1e-8)


@pytest.mark.parametrize("name", ["classes", "machine's limit"])
def test_the_numbering_of_the_nodes_means_nothing(name):
    (model, y), new = MODELS[name], np.random.default_rng(0).permutation(len(X))
    graph = dkgp.Graph(new[GRAPH.edges.numpy()], GRAPH.features[new.argsort()])
    change = {"kernel": kernels.NNGP(NET, graph=graph)} if name == "classes" else {"graph": graph}
    found = clone(model).set_params(**change).fit(new[:60, None], y[:60]).predict_dist(new[60:, None])
    np.testing.assert_allclose(found.mean, fitted(name).predict_dist(X[60:]).mean, atol=1e-4)


def test_large_node_numbers_are_not_taken_for_rounded_copies():
    graph = dkgp.Graph([], np.random.default_rng(0).normal(size=(200_002, 2)))
    nodes = np.array([[0], [50_000], [200_000], [200_001]])
    model = dkgp.GPClassifier(kernels.NNGP(NET, graph=graph, n_inducing=8)).fit(nodes, [0, 0, 1, 1])
    assert model.diagnostics_["n_inducing"] == 4


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_saved_whole(name, tmp_path):
    model = fitted(name)
    dkgp.save(model, tmp_path / "model")
    for copy in dkgp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_allclose(copy.predict_dist(X).mean, model.predict_dist(X).mean, atol=1e-9)
        assert (getattr(copy, "graph", None) or copy.kernel.graph) == copy.kernel_.graph == GRAPH


@pytest.mark.parametrize("name", MODELS)
def test_rows_that_name_no_node_are_refused(name):
    model, y = MODELS[name]
    for bad in 120, -1, 2.5:
        with pytest.raises(ValueError, match=f"X has {bad}, which names no node: the graph's are 0 to 119"):
            fitted(name).predict([[bad]])
        with pytest.raises(ValueError, match="names no node"):
            clone(model).fit(np.vstack([X[:59], [[bad]]]), y[:60])
    for table in GRAPH.features.numpy(), pd.DataFrame({"node": pd.Categorical(X[:, 0] % 2)}):
        with pytest.raises(ValueError, match="node numbers"):
            clone(model).fit(table, y)
    with pytest.raises(ValueError, match="nodes, which have no gradient"):
        fitted(name).predict_gradient(X[:2])


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_paths_more_rows_and_cross_validation_work(name):
    model, y = pickle.loads(pickle.dumps(fitted(name))), MODELS[name][1]
    paths = model.posterior_.sample_paths(400)(model.encode(X[60:]))
    if y is Y:
        np.testing.assert_allclose(paths.std(0), model.predict_dist(X[60:], latent=True).std, rtol=0.25)
    before = model.predict_dist(X[60:90]).log_prob(y[60:90]).mean()
    assert model.partial_fit(X[60:90], y[60:90]).predict_dist(X[60:90]).log_prob(y[60:90]).mean() > before
    assert type(model).__name__ in str(model.summary())
    assert cross_val_score(model, X, y, cv=2).min() > 0.4


@pytest.mark.slow
@pytest.mark.parametrize("join", ["__add__", "__mul__"])
def test_it_joins_a_kernel_on_other_columns(join):
    table = pd.DataFrame({"dose": np.cos(7 * X[:, 0]), "node": X[:, 0]})
    kernel = getattr(kernels.NNGP(NET, graph=GRAPH, columns="node"), join)(kernels.RBF(columns="dose"))
    y = getattr(Y, join)(2 + table.dose.to_numpy())
    model = dkgp.GPRegressor(kernel).fit(table[:90], y[:90])
    assert model.score(table[90:], y[90:]) > 0.8
    assert model.posterior_.sample_paths(2)(model.encode(table)).isfinite().all()


def test_node_numbers_are_never_read_as_quantities(monkeypatch):
    with pytest.raises(ValueError, match="node numbers lack"):
        dkgp.GPRegressor(KERNEL, n_neighbors=5).fit(X, Y)
    for option in {"mean": "linear"}, {"monotonic": {0: 1}}, {"likelihood": "heteroscedastic"}:
        with pytest.raises(ValueError, match="A kernel on a graph"):
            dkgp.GPRegressor(KERNEL, **option).fit(X, Y)
    monkeypatch.setattr(sgpr, "MOST_POINTS", 70)
    model = dkgp.GPRegressor(KERNEL)
    assert model.fit(X[:60], Y[:60]).partial_fit(X[60:80], Y[60:80]).diagnostics_["inference"] == "exact"
    assert model.fit(X, Y).diagnostics_["inference"] == "sparse"


def test_a_warm_start_does_not_keep_an_earlier_graph():
    model, other = dkgp.GPRegressor(KERNEL, warm_start=True).fit(X, Y), dkgp.Graph(GRAPH.edges[1:], GRAPH.features)
    assert model.set_params(kernel=kernels.NNGP(NET, graph=other)).fit(X, Y).kernel_.graph == other


def test_inducing_nodes_report_what_they_miss():
    assert 0 < fitted("numbers").diagnostics_["unexplained_by_nodes"] < 0.1
    with pytest.warns(AccuracyWarning, match="1 inducing nodes leave"):
        dkgp.GPClassifier(kernels.NNGP(NET, graph=GRAPH, n_inducing=1)).fit(X, LABELS)


def test_compressed_logits_keep_their_direction_and_the_base_rates():
    likelihood, change = CompressedSoftmax(3), torch.tensor([8.0, -8.0, 0.0]).double() * 2**0.5
    likelihood.levels.copy_(levels := torch.tensor([1.0, 0.0, -1.0]).double())
    np.testing.assert_allclose(likelihood.link(levels + change), (levels + change).softmax(0))
    likelihood.power.fill_(0.5)  # a length of 16 becomes 8
    np.testing.assert_allclose(likelihood.link(levels + change + 5), (levels + change / 2).softmax(0))
    np.testing.assert_allclose(likelihood.link(levels), levels.softmax(0))


@pytest.mark.slow
def test_a_machine_learns_what_its_limit_cannot():
    """A node's class is the sign of one of its ten features, times its neighbours' sum of another."""
    rng = np.random.default_rng(0)
    graph = dkgp.Graph(edges := rng.integers(2000, size=(3000, 2)), x := rng.normal(size=(2000, 10)))
    near = np.bincount(edges.ravel(), x[edges[:, ::-1].ravel(), 1], 2000)
    nodes, y, found = np.arange(2000)[:, None], x[:, 0] * near > 0, []
    for regularization in 1, np.inf:
        model = dkgp.DeepKernelMachineClassifier(
            architecture="graph", graph=graph, depth=1, regularization=regularization
        )
        found.append(roc_auc_score(y[1500:], model.fit(nodes[:1500], y[:1500]).predict_proba(nodes[1500:])[:, 1]))
    assert found[0] > found[1] + 0.04


def test_a_machines_gram_matrices_are_those_of_the_nodes_asked_for():
    grams = fitted("machine").gram_matrices(X)
    assert grams.shape == (3, 120, 120)
    np.testing.assert_allclose(fitted("machine").gram_matrices([[7], [2]]), grams[:, [7, 2]][..., [7, 2]], 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "graph"}, "graph must be a dkgp.Graph, not NoneType"),
        ({"graph": GRAPH}, "Pass architecture='graph'"),
        (MACHINE | {"graph": [[0, 1]]}, "must be a dkgp.Graph"),
        (MACHINE | {"inducing_points": X[:3]}, "inducing_points applies"),
        (MACHINE | {"augment": True}, "augment applies to images"),
        (MACHINE | {"n_inducing": 10**6}, "Lower depth, blocks or n_inducing"),
    ],
)
def test_a_machines_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        dkgp.DeepKernelMachineClassifier(**options).fit(X, LABELS)


@pytest.mark.parametrize("name", MODELS)
def test_a_missing_node_is_not_filled_in_with_another(name):
    """The mean of these nodes, which would fill another column's gap, is itself a node."""
    model, y = MODELS[name]
    model = clone(model).fit(X[:31], y[:31])
    with pytest.raises(ValueError, match="missing cell in row 1, which names no node"):
        model.predict([[3.0], [np.nan]])


def test_a_mask_is_not_read_as_nodes_0_and_1():
    with pytest.raises(TypeError, match=r"holds booleans.*flatnonzero"):
        dkgp.GPClassifier(KERNEL).fit(X < 30, LABELS)


def test_a_classifier_that_grows_from_a_few_labels_is_as_sure_as_one_fitted_to_all():
    first = np.unique(LABELS, return_index=True)[1]
    rest = np.setdiff1d(np.arange(60), first)
    grown = dkgp.GPClassifier(KERNEL).fit(X[first], LABELS[first]).partial_fit(X[rest], LABELS[rest])
    whole = dkgp.GPClassifier(KERNEL).fit(X[:60], LABELS[:60])
    np.testing.assert_allclose(grown.predict_proba(X[60:]), whole.predict_proba(X[60:]), atol=1e-6)


def test_one_label_of_each_class_is_enough_to_tell_them_apart():
    first = np.unique(LABELS, return_index=True)[1]
    model = dkgp.GPClassifier(KERNEL).fit(X[first], LABELS[first])
    assert model.score(X[first], LABELS[first]) == 1
    assert model.score(X, LABELS) > 1.5 / len(first)


@pytest.mark.parametrize("labels", [LABELS, LABELS > 0], ids=["several", "two"])
def test_a_class_with_more_weight_is_predicted_more(labels):
    fits = (dkgp.GPClassifier(KERNEL).fit(X[:40], labels[:40], np.where(labels[:40], 1, w)) for w in (0.1, 1, 10))
    assert (np.diff([model.predict_proba(X[40:])[:, 0].mean() for model in fits]) > 0).all()


@pytest.mark.slow
def test_averaging_widens_the_intervals_from_five_nodes():
    def coverage(seed, **options):
        order = np.random.default_rng(seed).permutation(len(Y))
        model = dkgp.GPRegressor(KERNEL, **options).fit(X[order[:5]], Y[order[:5]])
        return dkgp.metrics.coverage(model.predict_dist(X[order[5:]]), Y[order[5:]], 0.95)

    point = np.mean([coverage(seed, hyperparameters="point") for seed in range(20)])
    assert np.mean([coverage(seed) for seed in range(20)]) > max(0.85, point + 0.05)
