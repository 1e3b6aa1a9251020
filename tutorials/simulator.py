# %% [markdown]
# # A surrogate for a simulator
#
# Each run of my simulator takes hours. From a few dozen, which inputs matter, and how
# likely is the design to fail?
#
# The borehole function (Morris, Mitchell & Ylvisaker 1993) stands in for it. It gives
# the flow of water between two aquifers, and more than 150 m³ a year is a failure. It
# is cheap, so we can check every answer.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from scipy.stats import qmc

import dkgp

ranges = {
    "radius": (0.05, 0.15),
    "reach": (100, 50_000),
    "upper transmissivity": (63_070, 115_600),
    "upper head": (990, 1110),
    "lower transmissivity": (63.1, 116),
    "lower head": (700, 820),
    "length": (1120, 1680),
    "conductivity": (9855, 12_045),
}


def simulate(runs):
    radius, reach, upper, high, lower, low, length, conductivity = runs.to_numpy().T
    resistance = np.log(reach / radius) * (1 + upper / lower)
    resistance += 2 * length * upper / (radius**2 * conductivity)
    return 2 * np.pi * upper * (high - low) / resistance


# %% [markdown]
# ## The design
#
# A Latin hypercube spreads the runs over every input's range.


# %%
def design(count, seed):
    unit = qmc.LatinHypercube(len(ranges), seed=seed).random(count)
    low, high = np.transpose(list(ranges.values()))
    return pd.DataFrame(qmc.scale(unit, low, high), columns=list(ranges))


runs = design(24, seed=0)
flow = simulate(runs)

# %% [markdown]
# ## The surrogate
#
# Many solvers give the gradient for the cost of one more run, by an adjoint. Here
# differences imitate that. A gradient is eight more numbers from each run.


# %%
def slope(name):
    step = 1e-6 * runs[name]
    above, below = (runs.assign(**{name: runs[name] + s}) for s in (step, -step))
    return (simulate(above) - simulate(below)) / (2 * step)


gradients = pd.DataFrame({name: slope(name) for name in ranges})
plain = dkgp.GPRegressor().fit(runs, flow)
model = dkgp.GPRegressor().fit(runs, flow, gradients=gradients)

# %% [markdown]
# There are no runs to spare for a test. `leave_one_out` predicts each from the others,
# without its value or its gradient.

# %%
_, axes = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
for ax, one, title in zip(axes, [plain, model], ["values", "gradients"], strict=True):
    left_out = one.leave_one_out()
    ax.errorbar(flow, left_out.mean - flow, 1.96 * left_out.std, fmt="o", markersize=4)
    ax.axhline(0, color="gray", linewidth=1)
    ax.set(title=f"From {title}", xlabel="flow", ylabel="error, with 95% interval")
plt.show()

# %% [markdown]
# The scales of the two plots differ: gradients have cut the errors many times over.
#
# ## Which inputs matter
#
# A Sobol index is the share of the flow's variance that is due to an input.

# %%
table = dkgp.sensitivity(model, ranges)
print(table.round(3))
dkgp.plot.sensitivity(table)
plt.show()

# %% [markdown]
# The radius decides most of it. Three inputs do nothing, and need not be measured.
#
# ## The probability of failure
#
# Count the failures among many possible boreholes. Doing that for each of 64
# functions from the posterior shows how much the answer depends on the surrogate.

# %%
possible = design(5000, seed=1)
for one, title in (plain, "values"), (model, "gradients"):
    paths = one.posterior_.sample_paths(64, torch.Generator().manual_seed(0))
    chances = (paths(one.encode(possible)) > 150).double().mean(1).numpy()
    low, middle, high = np.quantile(chances, [0.025, 0.5, 0.975])
    print(f"From {title}: {middle:.2%}, and likely from {low:.2%} to {high:.2%}")
print(f"From 5,000 runs of the simulator: {(simulate(possible) > 150).mean():.2%}")

# %% [markdown]
# These ranges leave out the error of counting among only 5,000, which is about 0.4
# points. Where a range is too wide, run the simulator where the outcome is most in
# doubt, and fit again.

# %%
chance = 1 - model.predict_dist(possible, latent=True).cdf(150)
print(possible.iloc[np.argsort(np.abs(chance - 0.5))[:3]].round(3))

# %% [markdown]
# [Simulators](../simulators.md) also covers curves as outputs, and monotone fits. To
# hand the surrogate to someone without Python, see [serving a model](serving.md).
