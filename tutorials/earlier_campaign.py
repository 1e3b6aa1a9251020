# %% [markdown]
# # A reaction that reuses an earlier campaign
#
# Last year we optimised a similar reaction. Can those results save experiments on the
# new substrate, and what if they mislead?
#
# A made-up coupling stands in for the laboratory. Its yield depends on the heat, the
# concentration, and two properties of the ligand. The new substrate gives higher
# yields, and prefers a little more heat and a bulkier ligand.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import dkgp
from dkgp import bo

rng = np.random.default_rng(0)
ligands = pd.DataFrame(
    {"bulk": rng.uniform(120, 200, 16), "basicity": rng.uniform(2, 11, 16)},
    index=[f"L{i}" for i in range(1, 17)],
)
# The best heat, bulk and basicity of each substrate, and its highest yield.
optima = {"old": (90, 165, 8, 60), "new": (100, 172, 8, 95), "odd": (50, 130, 3, 70)}


def react(point):
    heat, bulk, basicity, peak = optima[point["substrate"]]
    ligand = ligands.loc[point["ligand"]]
    miss = ((point["heat"] - heat) / 45) ** 2 + np.log(point["molarity"] / 0.2) ** 2 / 4
    miss += ((ligand.bulk - bulk) / 35) ** 2 + ((ligand.basicity - basicity) / 5) ** 2
    return peak * np.exp(-miss) + rng.normal()


# %% [markdown]
# Descriptors let the results for one ligand speak for similar ones. A `Task` says which
# substrate each result is for, and which one we want.

# %%
space = {
    "ligand": bo.Categorical(ligands.index, descriptors=ligands),
    "heat": bo.Real(30, 130, step=10),
    "molarity": [0.025, 0.05, 0.1, 0.2, 0.4, 0.8],
    "substrate": bo.Task(["old", "odd", "new"], target="new"),
}


def campaign(substrate, calls, seed, earlier=None):
    search = bo.Optimizer(space, directions={"yield": "maximize"}, random_state=seed)
    if earlier is not None:
        search.sync(earlier)
    for _ in range(calls):
        (point,) = search.ask(fixed={"substrate": substrate})
        search.tell(point, react(point))
    return search


sheets = {name: campaign(name, 30, seed=0).to_frame() for name in ("old", "odd")}
print(sheets["old"].tail(3).round(2))

# %% [markdown]
# We start the new campaign in three ways: from nothing, from last year's sheet, and
# from the sheet of a substrate that wants the opposite conditions. One run says little,
# so each is repeated five times.

# %%
starts = {"from nothing": None, "related": sheets["old"], "misleading": sheets["odd"]}
ax, searches = plt.subplots(figsize=(6, 3.8), layout="constrained")[1], {}
for name, earlier in starts.items():
    searches[name] = [campaign("new", 14, seed, earlier) for seed in range(5)]
    yields = [one.to_frame()["yield"].tail(14).cummax() for one in searches[name]]
    ax.plot(range(1, 15), np.mean(yields, axis=0), ".-", label=name)
ax.set(xlabel="experiments on the new substrate", ylabel="mean best yield (%)")
ax.legend()
plt.show()

# %% [markdown]
# The related results put the search near the optimum at once. The misleading ones cost
# some experiments, until the surrogate learns that the two are not alike.
#
# `best`, `recommend` and the plots speak only of the new substrate.

# %%
search = searches["related"][0]
print(*search.recommend(), sep="\n")
dkgp.plot.surrogate(search)
plt.show()

# %% [markdown]
# A cheap but rough version of an experiment works in much the same way, as a
# [`Fidelity`](../campaigns.md#related-work).
