# %% [markdown]
# # A citation graph
#
# I know the topics of 140 papers out of 2,708. Can their citations tell me the topics
# of the rest, and which of those guesses to check?
#
# The data is Cora (McCallum et al. 2000), with the split of Yang, Cohen &
# Salakhutdinov 2016, from `github.com/kimiyoung/planetoid` (MIT). Each paper has one of
# seven topics, and is described by which of 1,433 words it uses. PyTorch Geometric
# downloads it, and these lines put it where the tutorial looks:
#
# ```python
# cora = torch_geometric.datasets.Planetoid("planetoid", "Cora")[0]
# np.savez(
#     "data/graphs/cora.npz",
#     features=cora.x,
#     labels=cora.y,
#     edges=cora.edge_index.T,
#     train=np.flatnonzero(cora.train_mask),
#     test=np.flatnonzero(cora.test_mask),
# )
# ```

# %%
import os
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import dkgp
from dkgp import kernels, metrics
from dkgp.infinite import Aggregate, Dense, ReLU, Sequential

cora = dict(np.load(Path(os.environ.get("DKGP_DATA", "data")) / "graphs/cora.npz"))
topics, train, test = cora["labels"], cora["train"], cora["test"]
graph = dkgp.Graph(cora["edges"], cora["features"])
print(graph)

# %% [markdown]
# The graph holds every paper, labelled or not, so a row of X is only a paper's number.
# The kernel is that of an infinitely wide graph convolutional network. Each
# `Aggregate` mixes a paper with those that it cites or is cited by. Without those
# layers, the same network sees the words alone.

# %%
nets = {
    "words alone": Sequential(Dense(), ReLU(), Dense()),
    "words and citations": Sequential(
        Aggregate(), Dense(), ReLU(), Aggregate(), Dense()
    ),
}
dists = {}
for name, net in nets.items():
    model = dkgp.GPClassifier(kernels.NNGP(net, graph=graph))
    model.fit(train[:, None], topics[train])
    dists[name] = model.predict_dist(test[:, None])
    accuracy = model.score(test[:, None], topics[test])
    error = metrics.calibration_error(dists[name], topics[test])
    print(f"{name}: accuracy {accuracy:.1%}, calibration error {error:.3f}")

# %% [markdown]
# No network was trained, and no validation labels were spent. Now sort the test papers
# from the surest guess to the least sure, and accept them in that order. The dashed
# lines are the accuracy that each model expects, which it knows without their labels.

# %%
_, axes = plt.subplots(figsize=(8, 4), layout="constrained")
accepted = np.arange(1, len(test) + 1)
for color, (name, dist) in zip(["C1", "C0"], dists.items(), strict=True):
    order = np.argsort(-dist.probs.max(1))
    right = (dist.probs.argmax(1) == topics[test])[order].cumsum() / accepted
    expected = dist.probs.max(1)[order].cumsum() / accepted
    axes.plot(accepted[20:], 100 * right[20:], color, label=name)
    axes.plot(accepted[20:], 100 * expected[20:], color, linestyle="--", linewidth=1)
axes.plot([], "k--", linewidth=1, label="as each model expects")
axes.set(xlabel="papers accepted, surest first", ylabel="% right")
axes.legend()
plt.show()

# %% [markdown]
# The citations help at every level of confidence, and the probabilities say which
# guesses to pass to a reader. This works because papers mostly cite their own topic.
# Where neighbours tend to differ, use the [graph machine](../graphs.md#the-machine).
