# %% [markdown]
# # From finite networks to the limit
#
# A wide enough network is a GP. How wide is wide enough?
#
# An `infinite.Sequential` describes an architecture with no widths. `kernels` gives its
# two limits, and `finite` draws a torch network of any width.

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch

import dkgp
from dkgp import infinite

hidden = infinite.Dense(weight_std=1.5, bias_std=0.5)
erf = infinite.Erf()
net = infinite.Sequential(hidden, erf, hidden, erf, infinite.Dense())
generator = torch.Generator().manual_seed(0)

# %% [markdown]
# ## The kernels
#
# The NNGP kernel is the covariance of a random network's outputs. The tangent kernel
# says how a step of training on one input moves the output at another. A finite network
# has its own tangent kernel, which is random.

# %%
grid = torch.linspace(-4, 4, 101, dtype=torch.float64)[:, None]
limit = net.kernels(grid)[1]


def draw_kernel(width):
    with torch.no_grad():
        network = net.finite(1, width, generator=generator)
        return dkgp.kernels.EmpiricalNTK(network)(grid).to_dense()


widths = np.array([4, 16, 64, 256, 1024])
draws = {w: torch.stack([draw_kernel(w) for _ in range(12)]) for w in widths.tolist()}

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
for width, colour in (16, "C1"), (1024, "C0"):
    lines = left.plot(grid, draws[width][:6, 60].T.numpy(), colour, lw=1, alpha=0.7)
    lines[0].set_label(f"width {width}")
left.plot(grid, limit[60], "k--", label="the limit")
left.set(xlabel="x", ylabel="tangent kernel between x and 0.8")
left.legend()

gaps = [(kernels - limit).norm(dim=(1, 2)).mean() for kernels in draws.values()]
errors = (torch.stack(gaps) / limit.norm()).tolist()
right.loglog(widths, errors, "o-", label="measured")
right.loglog(widths, errors[2] * np.sqrt(64 / widths), "k:", label="1 / √width")
right.set(xlabel="width", ylabel="relative error of the kernel")
right.legend()
plt.show()

# %% [markdown]
# ## Training
#
# In the limit, gradient descent has a closed form. `predict_trained` gives the mean and
# the spread of an infinite ensemble after any number of steps. Real networks of width
# 128 behave much like its members, but stray where they extrapolate, because their own
# kernels change as they train.

# %%
x = torch.tensor([[-2.5], [-1.5], [-0.3], [0.6], [2.0]], dtype=torch.float64)
y = torch.sin(1.5 * x)
steps, rate = [5, 200], 0.5
means, covariances = infinite.predict_trained(
    net, x, y[:, 0], grid, t=steps, learning_rate=rate
)

figure, panels = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
for member in range(8):
    network = net.finite(1, 128, generator=generator)
    optimizer = torch.optim.SGD(network.parameters(), rate)
    for step in range(1, steps[-1] + 1):
        optimizer.zero_grad()
        ((network(x) - y).square().mean() / 2).backward()
        optimizer.step()
        if step in steps:
            label = None if member else "networks of width 128"
            axes = panels[steps.index(step)]
            axes.plot(grid, network(grid).detach(), "C1", linewidth=0.8, label=label)

for axes, step, mean, covariance in zip(panels, steps, means, covariances, strict=True):
    spread = 1.96 * covariance.diagonal().sqrt()
    band = mean - spread, mean + spread
    axes.fill_between(grid[:, 0], *band, alpha=0.25, label="95% of the ensemble")
    axes.plot(grid, mean, label="its mean")
    axes.plot(x, y, "ko", label="data")
    axes.set(title=f"after {step} steps", xlabel="x")
panels[0].legend()
plt.show()

# %% [markdown]
# ## Fitting the scales
#
# That spread shows only how networks differ, and knows nothing of noise. For error
# bars, use the limit as a kernel. The evidence then chooses the weight and bias scales,
# which a network's author would have to guess.

# %%
rng = np.random.default_rng(0)
X = rng.uniform(-4, 4, size=(1080, 1))
Y = np.sin(3 * X[:, 0]) + 0.1 * rng.normal(size=1080)

for optimize in False, True:
    model = dkgp.GPRegressor(dkgp.kernels.NNGP(net), optimize=optimize)
    model.fit(X[:80], Y[:80])
    score = model.predict_dist(X[80:]).log_prob(Y[80:]).mean()
    scales = model.kernel_.weight_std.detach().numpy().round(1)
    print(f"weight_std {scales}: log density of new rows {score:.2f}")
