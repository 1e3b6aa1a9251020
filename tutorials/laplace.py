# %% [markdown]
# # Error bars for a trained network
#
# I have trained a network, and do not want to train another. Can it say when it is
# guessing?
#
# The data is 235 Belgian households' income and spending on food (Engel 1857, through
# statsmodels), both as logarithms. The network never sees the middle incomes.

# %%
import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import engel
from torch import nn

import dkgp

logs = torch.tensor(engel.load_pandas().data.to_numpy()).log().float() - 6.5
x, y = logs[(logs[:, 0] - 0.3).abs() > 0.25].split(1, dim=1)

torch.manual_seed(0)
network = nn.Sequential(
    nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
)
optimizer = torch.optim.Adam(network.parameters(), 0.01)
for _ in range(400):
    optimizer.zero_grad()
    nn.functional.mse_loss(network(x), y).backward()
    optimizer.step()

# %% [markdown]
# One call gives it error bars. It asks which other weights would fit the data nearly as
# well, and how far their predictions differ. The mean stays the network's own.

# %%
posterior = dkgp.linearize(network, (x, y), structure="auto")
noise = posterior.noise_variance.sqrt()
print(f"structure: {posterior.structure}; noise sd: {noise:.2f}")

grid = torch.linspace(-2, 3.5, 200)[:, None]
_, axes = plt.subplots(figsize=(8, 4), layout="constrained")
for latent, alpha, name in (False, 0.15, "a household"), (True, 0.3, "the function"):
    band, label = posterior(grid, latent=latent).interval(0.95), f"{name} (95%)"
    axes.fill_between(grid[:, 0], *band, color="C0", alpha=alpha, lw=0, label=label)
axes.plot(grid, posterior(grid).mean, label="the network")
axes.plot(x, y, "k.", markersize=4, label="training households")
axes.set(xlabel="log income − 6.5", ylabel="log spending on food − 6.5")
axes.legend()
plt.show()

# %% [markdown]
# The bands are narrow where there are households, and open beyond the poorest and the
# richest. The gap in the middle is short enough for this network to bridge with
# confidence. The [manual](../laplace.md) covers large networks and classifiers.
