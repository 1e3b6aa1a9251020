# %% [markdown]
# # Deep kernels: the failure and the cure
#
# A deep kernel lets a network bend the inputs before a GP sees them. Can its error bars
# still be trusted?
#
# The data is made up: a wave with a jump, which no single lengthscale suits.

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch

import dkgp

rng = np.random.default_rng(0)


def readings(rows, columns, noise=0.15):
    X = rng.uniform(-2, 2, size=(rows, columns))
    return X, np.sin(2 * X[:, 0]) + 2 * (X[:, 0] > 0.3) + noise * rng.normal(size=rows)


def report(models, X, y):
    for name, model in models.items():
        dist = model.predict_dist(X)
        low, high = dist.interval(0.95)
        covered = np.mean((low < y) & (y < high))
        density = np.median(dist.log_prob(y))
        print(f"{name:20} covers {covered:4.0%}, median log density {density:6.2f}")


# %% [markdown]
# ## The failure
#
# The textbook recipe puts a network inside the kernel and maximises the evidence. Here
# it gets 100 rows, and four columns that are only noise. The network uses them to fit
# every row exactly, so the evidence finds no noise.

# %%
torch.manual_seed(0)
network = dkgp.models.residual_mlp(5, n_features=2, width=32, depth=2).double()
kernel = dkgp.kernels.DeepKernel(network, dkgp.kernels.RBF())
textbook = dkgp.GPRegressor(kernel, max_iter=300)

X, y = readings(100, 5)
models = {
    "plain GP": dkgp.GPRegressor(),
    "textbook": textbook,
    "DeepKernelRegressor": dkgp.DeepKernelRegressor(network),
}
for model in models.values():
    model.fit(X, y)
report(models, *readings(1000, 5))

# %% [markdown]
# ## The cure
#
# `DeepKernelRegressor` hides some rows from the network. They decide when training
# stops, how much noise there is, and whether the network beats a plain GP at all.
# `network_share` is 0 where it does not.

# %%
deep = models["DeepKernelRegressor"]
print("with 100 rows, the network's share is", deep.diagnostics_["network_share"])

X, y = readings(400, 1, noise=0.05)
deep = dkgp.DeepKernelRegressor().fit(X, y)
models = {"plain GP": dkgp.GPRegressor().fit(X, y), "DeepKernelRegressor": deep}
print("with 400 cleaner rows, it is", deep.diagnostics_["network_share"])
report(models, *readings(1000, 1, noise=0.05))

# %%
grid = np.linspace(-3, 3, 1200)
figure, panels = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
for axes, (name, model) in zip(panels, models.items(), strict=True):
    dist = model.predict_dist(grid[:, None])
    axes.fill_between(grid, *dist.interval(0.95), alpha=0.25, label="95% interval")
    axes.plot(X[:, 0], y, "k.", markersize=2, label="data")
    axes.plot(grid, dist.mean, label="mean")
    axes.set(title=name, xlabel="x", ylim=(-2, 4))
panels[0].legend(loc="upper left")
plt.show()

# %% [markdown]
# To follow the jump, the plain GP needs a short lengthscale everywhere, so it knows
# nothing a step beyond the data. The network stretches the inputs at the jump alone,
# and its doubt grows gradually.
