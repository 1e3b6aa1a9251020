"""Models on graphs: Cora, minesweeper, the error of inducing nodes, and the memory for 100,000 nodes.

python benchmarks/graphs.py [cora] [minesweeper] [nystrom] [large] [--write]
"""

import argparse
import time
from typing import Any

import numpy as np
import torch
from common import Report, Worker, data_file, resident_bytes
from sklearn.metrics import accuracy_score, roc_auc_score
from torch import nn

import dkgp
from dkgp import infinite, kernels, metrics

NET = infinite.Sequential(
    infinite.Aggregate(), infinite.Dense(), infinite.ReLU(), infinite.Aggregate(), infinite.Dense()
)
LARGE_NODES, LARGE_LABELS = 100_000, 10_000


def load(name: str) -> tuple[dkgp.Graph, dict[str, np.ndarray]]:
    """A graph, and its labels and split."""
    with np.load(data_file(f"graphs/{name}.npz")) as file:
        data = dict(file)
    return dkgp.Graph(data["edges"], data["features"]), data


def machine(graph: dkgp.Graph, **options: Any) -> Any:
    """The graph machine."""
    return dkgp.DeepKernelMachineClassifier(architecture="graph", graph=graph, **options)


def measured(model: Any, data: dict[str, np.ndarray]) -> dict[str, float]:
    """Fit the training nodes, and score the test nodes. No validation node is used."""
    train, test, labels, start = data["train"], data["test"], data["labels"], time.perf_counter()
    dist = model.fit(train[:, None], labels[train]).predict_dist(test[:, None])
    seconds, error = time.perf_counter() - start, metrics.calibration_error(dist, labels[test])
    return scores(dist.probs, labels[test]) | {"calibration_error": error, "seconds": seconds}


def scores(probs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The accuracy and the mean log probability; and for two classes, the AUC."""
    found = {"accuracy": accuracy_score(labels, probs.argmax(1))}
    found["ll"] = np.log(probs[np.arange(len(labels)), labels]).mean(dtype=float)
    return found | ({"auc": roc_auc_score(labels, probs[:, 1])} if probs.shape[1] == 2 else {})


def network(data: dict[str, np.ndarray], width: int) -> dict[str, float]:
    """Train a graph network of the machine's shape, and score it at its best step on the validation nodes.

    Each of its six layers sees a node's own units beside their aggregate, and ends with a batch norm and a ReLU.
    """
    torch.manual_seed(0)
    start, x, labels = time.perf_counter(), torch.tensor(data["features"]).float(), torch.tensor(data["labels"])
    edges = torch.tensor(data["edges"]).T
    rows, columns = torch.cat([edges, edges.flip(0), torch.arange(len(x)).expand(2, -1)], 1).unique(dim=1)
    weights = (rows.bincount()[rows] * rows.bincount()[columns]).rsqrt()[:, None]
    first, last = nn.Linear(x.shape[1], width), nn.Linear(width, int(labels.max()) + 1)
    layers = nn.ModuleList(nn.Sequential(nn.Linear(2 * width, width), nn.BatchNorm1d(width)) for _ in range(6))
    optimizer, best = torch.optim.Adam(nn.ModuleList([first, layers, last]).parameters(), 0.01), (torch.inf, x)
    for _ in range(300):
        h = first(x).relu()
        for layer in layers:
            near = torch.zeros_like(h).index_add_(0, rows, weights * h.index_select(0, columns))
            h = layer(torch.cat([h, near], 1)).relu()
        logits = last(h)
        losses = nn.functional.cross_entropy(logits, labels, reduction="none")
        best = min(best, (losses[data["validation"]].mean().item(), logits.detach()), key=lambda one: one[0])
        optimizer.zero_grad()
        losses[data["train"]].mean().backward()
        optimizer.step()
    probs = best[1][data["test"]].softmax(1).numpy()
    return scores(probs, data["labels"][data["test"]]) | {"seconds": time.perf_counter() - start}


def cora(report: Report) -> None:
    """The standard split, with 20 labels of each of 7 classes."""
    graph, data = load("cora")
    report.row(model="NNGP", **(found := measured(dkgp.GPClassifier(kernels.NNGP(NET, graph=graph)), data)))
    report.target("the NNGP's accuracy is at least 82%", found["accuracy"] >= 0.82)
    report.target("its calibration error is at most 0.05", found["calibration_error"] <= 0.05)
    report.target("it takes under 20 s", found["seconds"] < 20)
    report.row(model="NTK", **measured(dkgp.GPClassifier(kernels.NTK(NET, graph=graph)), data))
    report.row(model="graph machine", **measured(machine(graph), data))
    report.row(model="graph machine, regularization=1", **measured(machine(graph, regularization=1), data))


def minesweeper(report: Report) -> None:
    """A grid on which a node's label depends on its neighbours' features, and not on their labels."""
    graph, data = load("minesweeper")
    report.row(model="graph machine", **(own := measured(machine(graph), data)))
    report.row(model="its NNGP limit", **(limit := measured(machine(graph, regularization=np.inf), data)))
    peers = {width: network(data, width) for width in (16, 64)}
    for width, found in peers.items():
        report.row(model=f"graph network of width {width}", **found)
    report.row(model="two-layer NNGP", **measured(dkgp.GPClassifier(kernels.NNGP(NET, graph=graph)), data))
    report.target("the machine's AUC is at least 2 points above its limit's", own["auc"] >= limit["auc"] + 0.02)
    report.target("it is within a point of the networks'", all(own["auc"] >= p["auc"] - 0.01 for p in peers.values()))


def nystrom(report: Report) -> None:
    """Inducing nodes on Cora, where the exact kernel is at hand."""
    graph, data = load("cora")
    every, exact = torch.arange(graph.n_nodes).double()[:, None], None
    for count in graph.n_nodes, 1024, 256, 64:
        found = measured(model := dkgp.GPClassifier(kernels.NNGP(NET, graph=graph, n_inducing=count)), data)
        matrix = model.kernel_(every).to_dense().detach()
        exact = matrix if exact is None else exact
        error, share = ((matrix - exact).norm() / exact.norm()).item(), model.diagnostics_.get("unexplained_by_nodes")
        report.row(n_inducing=count, unexplained=share or 0.0, error=error, accuracy=found["accuracy"])


def on_large_graph(name: str) -> dict[str, float]:
    """Fit five communities, in which most edges stay and whose 32 features are mostly noise."""
    rng, nodes = np.random.default_rng(0), np.arange(LARGE_NODES)
    labels, starts = nodes % 5, rng.integers(LARGE_NODES, size=5 * LARGE_NODES)
    ends = rng.integers(LARGE_NODES, size=len(starts))
    ends += (labels[starts] - labels[ends]) * (rng.random(len(starts)) < 0.6)
    features = 0.2 * rng.normal(size=(5, 32))[labels] + rng.normal(size=(LARGE_NODES, 32))
    graph, order = dkgp.Graph(np.column_stack([starts, ends]), features), rng.permutation(nodes)
    # The machine's memory does not grow with its steps.
    model = (
        machine(graph, max_iter=30)
        if name == "machine"
        else dkgp.GPClassifier(getattr(kernels, name)(NET, graph=graph))
    )
    found = measured(model, {"labels": labels, "train": order[:LARGE_LABELS], "test": order[LARGE_LABELS:]})
    return found | {"gigabytes": resident_bytes("VmHWM") / 1e9}


def large(report: Report) -> None:
    """The peak memory of a whole process that fits 10,000 of 100,000 nodes and predicts the rest."""
    for name in "NNGP", "NTK", "machine":
        with Worker() as worker:
            report.row(model=name, **(found := worker(on_large_graph, name)))
        report.target("it needs at most 4 GB", found["gigabytes"] <= 4)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cora, minesweeper, nystrom, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    reports = {name: Report(f"graphs_{name}", options.write) for name in options.parts or parts}
    for name, report in reports.items():
        parts[name](report)
    max(reports.values(), key=lambda report: report.missed).finish()
