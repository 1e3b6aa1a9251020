# %% [markdown]
# # A function with a jump
#
# A plain GP has one lengthscale for all of its input. What if the function is flat in
# places, and steep in others?
#
# The data is made up: a switch that turns on, read with a little noise.

# %%
import matplotlib.pyplot as plt
import numpy as np

import dkgp

rng = np.random.default_rng(0)


def readings(rows):
    X = rng.uniform(-1, 1, size=(rows, 1))
    return X, np.sign(X[:, 0]) + 0.05 * rng.normal(size=rows)


(X, y), (X_test, y_test) = readings(100), readings(2000)
grid = np.linspace(-1.2, 1.2, 300)[:, None]

# %% [markdown]
# ## One layer or three
#
# To follow the jump, the plain GP must believe that the function can turn quickly
# anywhere. So it chases the noise, and its intervals swell between readings. The deep
# Wishart process turns quickly in one place only.

# %%
models = {
    "plain GP": dkgp.GPRegressor(),
    "deep Wishart process": dkgp.DeepKernelProcessRegressor(),
}
figure, axes = plt.subplots(1, 2, figsize=(10, 3.5), sharey=True, layout="constrained")
for axis, (name, model) in zip(axes, models.items(), strict=True):
    dist = model.fit(X, y).predict_dist(grid)
    density = model.predict_dist(X_test).log_prob(y_test).mean()
    axis.fill_between(grid[:, 0], *dist.interval(0.95), alpha=0.3, label="95% interval")
    axis.plot(grid, dist.mean, label="mean")
    axis.plot(X, y, "k.", markersize=3, label="readings")
    axis.set(title=f"{name}: test log density {density:.2f}", xlabel="x", ylim=(-2, 2))
axes[0].legend(loc="upper left")
plt.show()

# %% [markdown]
# Beyond the readings, the plain GP forgets the level at once. The deep process keeps
# it, while it comes to allow that the switch may flip again.
#
# ## What the layers do
#
# Each hidden layer has a Gram matrix: the inner products of the rows as that layer sees
# them. It gives their distances. Layer by layer, points on the same side of the jump
# move together, and the two sides move apart.

# %%
deep, inside = models["deep Wishart process"], np.linspace(-1, 1, 150)[:, None]
grams = [inside @ inside.T, *deep.gram_matrices(inside).mean(axis=1)]
figure, axes = plt.subplots(1, 3, figsize=(10, 3.3), sharey=True, layout="constrained")
titles = ["input", "first hidden layer", "second hidden layer"]
for axis, gram, title in zip(axes, grams, titles, strict=True):
    distance = np.sqrt(np.maximum(np.diag(gram)[:, None] + np.diag(gram) - 2 * gram, 0))
    distance /= distance.max()
    image = axis.imshow(distance, extent=(-1, 1, -1, 1), origin="lower")
    axis.set(title=title, xlabel="x")
figure.colorbar(image, label="distance, as a share of the largest")
plt.show()

# %% [markdown]
# ## Before and after the data
#
# Functions from the prior already have flat stretches and sudden turns. The data says
# only where they are.

# %%
figure, axes = plt.subplots(1, 2, figsize=(10, 3.2), sharey=True, layout="constrained")
axes[0].plot(grid, deep.sample_prior(grid, n_samples=3))
axes[1].plot(grid, deep.sample_y(grid, n_samples=3, latent=True))
for axis, title in zip(axes, ["from the prior", "from the posterior"], strict=True):
    axis.set(title=title, xlabel="x")
plt.show()

# %% [markdown]
# Pass `prior="inverse_wishart"` or `prior="gp"` for the other two models. The
# [manual](../processes.md) compares them.
