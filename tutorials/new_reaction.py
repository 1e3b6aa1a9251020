# %% [markdown]
# # A new reaction from ten runs
#
# We have screened fourteen aryl halides in a Buchwald–Hartwig amination. How much can
# ten runs tell us about a fifteenth, and which conditions should we try first?
#
# The yields are those of Ahneman, Estrada, Lin, Dreher & Doyle (2018), from the folder
# `experiments/data/aryl_amination` of <https://github.com/b-shields/edbo>. Save its
# table of experiments as `data/campaigns/amination.csv.gz`, with the columns
# `aryl_halide`, `additive`, `base`, `ligand` and `yield`.

# %%
import os
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import dkgp

folder = Path(os.environ.get("DKGP_DATA", "data"))
reactions = pd.read_csv(folder / "campaigns/amination.csv.gz")
conditions = ["additive", "base", "ligand"]
tasks = {
    halide: (rows[conditions], rows["yield"])
    for halide, rows in reactions.groupby("aryl_halide")
}
X, y = tasks.pop("Brc1cccnc1")  # 3-bromopyridine

# %% [markdown]
# Each halide is a task. `pretrain` learns what they have in common, and how they tend
# to differ. It sees only the reagents' names, and none of their chemistry.

# %%
prior = dkgp.pretrain(tasks, random_state=0)

# %% [markdown]
# The result is an ordinary regressor. We give it ten random runs of the new halide,
# and predict the other 254.

# %%
run = np.random.default_rng(0).permutation(len(y)) < 10
models = {"plain GP": dkgp.GPRegressor(), "pretrained": prior}
axes = plt.subplots(1, 2, figsize=(8, 4), sharey=True, layout="constrained")[1]
for ax, (name, model) in zip(axes, models.items(), strict=True):
    dist = model.fit(X[run], y[run]).predict_dist(X[~run])
    rmse = np.sqrt(np.mean((dist.mean - y[~run]) ** 2))
    coverage = dkgp.metrics.coverage(dist, y[~run], 0.95)
    ax.vlines(y[~run], *dist.interval(0.95), color="C0", alpha=0.15)
    ax.plot(y[~run], dist.mean, ".", [0, 100], [0, 100], "k:")
    ax.set_title(f"{name}: RMSE {rmse:.1f}, {coverage:.0%} covered")
    ax.set_xlabel("measured yield (%)")
axes[0].set_ylabel("predicted yield, with its 95% interval")
plt.show()

# %% [markdown]
# Ten runs cannot cover 22 additives, so the plain GP says little. The pretrained model
# knows already which additives poison the reaction, and uses the runs to tell what
# kind of halide this is.
#
# Had the new task been unlike the others, the plain GP would have taken over.
# `prior_weight` is the share that the learned prior keeps.

# %%
print(f"the real yields: {prior.diagnostics_['prior_weight']:.2f}")
unrelated = np.random.default_rng(0).normal(0.4, 0.1, 10)
print(
    f"unrelated ones: {prior.fit(X[run], unrelated).diagnostics_['prior_weight']:.2f}"
)

# %% [markdown]
# As the surrogate of a search, the prior chooses even the first experiment. A search
# from nothing begins with five at random, so we repeat both a few times.


# %%
def campaign(surrogate, seed):
    search = dkgp.bo.Optimizer(None, surrogate, "maximize", 0, X, random_state=seed)
    for _ in range(12):
        (point,) = search.ask()
        search.tell(point, y[(pd.Series(point) == X).all(axis=1)].item())
    return search.to_frame()["value"].cummax()


ax = plt.subplots(figsize=(6, 3.8), layout="constrained")[1]
for name, surrogate in {"from nothing": None, "pretrained": prior}.items():
    best = np.mean([campaign(surrogate, seed) for seed in range(5)], axis=0)
    ax.plot(range(1, 13), best, ".-", label=name)
ax.axhline(y.max(), color="k", linestyle=":", label="the best of all 264")
ax.set(xlabel="experiments on the new halide", ylabel="mean best yield (%)")
ax.legend()
plt.show()

# %% [markdown]
# This is one halide. The [benchmarks](../benchmarks.md#transfer-across-tasks) leave out
# each in turn, and [Learning from other tasks](../transfer.md) has the limits.
