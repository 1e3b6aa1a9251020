# %% [markdown]
# # Your own kernel, likelihood or solver
#
# dkgp lacks the part that I need. How do I add it, without changing the library?
#
# A GP has three parts, and each is one small class. The kernel says how the function
# varies, the likelihood how readings scatter around it, and the solver how the
# posterior is computed. We write one of each, and then save them and search with them.
#
# ## A kernel
#
# The Nile's flow at Aswan dropped abruptly around 1899 (Cobb 1978, through
# statsmodels). A smooth kernel must blur that. A *change* kernel adds a step of unknown
# size at an unknown year: k(x, x′) = variance · s(x) s(x′), where s is a sigmoid.

# %%
from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.cluster import KMeans
from statsmodels.datasets import co2, engel, nile

import dkgp
from dkgp import kernels, solvers


@dkgp.register("my.Change")  # its name in saved files
class Change(kernels.Kernel):
    variance = kernels.Hyperparameter()  # positive, and started from the data

    def __init__(self, near, width=1.0):
        super().__init__()
        self.near, self.width = near, width
        self.shift = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def covariance(self, x1, x2, diag):  # (..., n, 1) and (..., m, 1)
        s1 = ((x1 - self.near) / self.width - self.shift).sigmoid()
        s2 = ((x2 - self.near) / self.width - self.shift).sigmoid()
        return self.variance * ((s1 * s2).sum(-1) if diag else s1 @ s2.mT)


river = nile.load_pandas().data
year, flow = river[["year"]], river.volume
smooth = dkgp.GPRegressor(kernels.RBF()).fit(year, flow)
stepped = dkgp.GPRegressor(kernels.RBF() + Change(near=1900)).fit(year, flow)

_, panels = plt.subplots(1, 2, figsize=(11, 3.6), sharey=True, layout="constrained")
for axes, name, model in (panels[0], "smooth", smooth), (panels[1], "stepped", stepped):
    score = dkgp.metrics.log_density(model.leave_one_out(), flow)
    print(f"{name}: leave-one-out log density {score:.2f}")
    dkgp.plot.fit(model, year, flow, margin=0, ax=axes).set_title(name)
plt.show()

# %% [markdown]
# The kernel sees your own units, and every `Parameter` is fitted. It works in sums and
# products, and with every solver. So does
# [any GPyTorch kernel](../kernels.md#gpytorch).
#
# ## A likelihood
#
# Richer households spend more on food, and differ more in what they spend (Engel 1857,
# through statsmodels). A Weibull distribution, which dkgp lacks, has a spread that
# grows with its scale. A likelihood needs one method: the distribution of a reading,
# given the function's value f. dkgp integrates over f for you.


# %%
@dkgp.register("my.Weibull")
class Weibull(dkgp.likelihoods.Likelihood):
    def __init__(self):
        super().__init__()
        self.log_shape = torch.nn.Parameter(torch.tensor(2.0, dtype=torch.float64))

    def distribution(self, f):
        return torch.distributions.Weibull(f.exp(), self.log_shape.exp())


homes = engel.load_pandas().data
income, food = np.log(homes[["income"]]).add_prefix("log "), homes.foodexp
plain = dkgp.GPRegressor().fit(income[::2], food[::2])
skewed = dkgp.GPRegressor(likelihood=Weibull()).fit(income[::2], food[::2])

_, panels = plt.subplots(1, 2, figsize=(11, 3.6), sharey=True, layout="constrained")
for axes, name, model in (panels[0], "Gaussian", plain), (panels[1], "Weibull", skewed):
    score = dkgp.metrics.log_density(model.predict_dist(income[1::2]), food[1::2])
    print(f"{name}: held-out log density {score:.2f}")
    dkgp.plot.fit(model, income[::2], food[::2], margin=0, ax=axes).set_title(name)
print(f"the fitted shape is {skewed.likelihood_.log_shape.exp():.0f}")
plt.show()

# %% [markdown]
# ## A solver
#
# An exact GP takes time cubic in the rows. Where rows lie much closer together than the
# function varies, their average says nearly as much as they do. This solver averages
# the rows in each of some cells, and gives each average the weight of its rows.
#
# A solver needs one method, `condition`, which gets a fitted kernel, mean and noise.
# The base class has fitted those to `search_rows` random rows. Here the posterior comes
# from one of dkgp's own solvers, so it has gradients, sample paths and all the rest.


# %%
@dkgp.register("my.Binned")
@dataclass(frozen=True)
class Binned(solvers.Solver):
    n_cells: int = 400

    search_rows = 800

    def condition(self, prior, likelihood, data, context):
        if len(data.x.unique(dim=0)) > self.n_cells and data.noise is None:
            cells = KMeans(self.n_cells, n_init=1, random_state=context.seed)
            cell = torch.from_numpy(cells.fit_predict(data.x)).long()
            weights = torch.nn.functional.one_hot(cell).T * data.weights
            total = weights.sum(1)
            shares = weights / total[:, None]
            data = solvers.Dataset(shares @ data.x, shares @ data.y, total, None)
        exact = solvers.Cholesky().condition(prior, likelihood, data, context)
        # The evidence is that of the averages. Do not compare it with another solver's.
        return exact._replace(diagnostics={"n_cells": len(data.x)})


air = co2.load_pandas().data.dropna().reset_index(names="week")
week, ppm, held = air[["week"]], air.co2, air.index % 5 == 0
binned = dkgp.GPRegressor(inference=Binned()).fit(week[~held], ppm[~held])
exact = dkgp.GPRegressor(inference="exact").fit(week[~held], ppm[~held])
for model in binned, exact:
    error = dkgp.metrics.rmse(model.predict_dist(week[held]), ppm[held])
    print(f"{model.diagnostics_['inference']}: held-out error {error:.2f} ppm")
print(binned.diagnostics_)

# %% [markdown]
# On weekly carbon dioxide at Mauna Loa (Keeling and Whorf, through statsmodels), a
# matrix with a twentieth of the entries costs a little accuracy. To fit the
# hyperparameters in another way, or to serve other likelihoods, a solver also overrides
# [`fit` and `cost`](../api.md#dkgp.solvers.Solver).
#
# ## Saving
#
# A file holds no code. `@dkgp.register` gave each class a name, so any program that has
# imported the classes can open it. Without the decorator, you would
# [pass an instance to `load`](../saving.md#your-own-modules).

# %%
for model, X in (stepped, year), (skewed, income), (binned, week):
    dkgp.save(model, "own.dkgp")
    print(np.allclose(dkgp.load("own.dkgp").predict(X), model.predict(X)))

# %% [markdown]
# ## In the optimiser
#
# Any regressor can be a search's surrogate, so all three parts work there too. This
# cost is positive and has a step, and its lowest value is 1, at 0.7.


# %%
def cost(point):
    return 1 + 4 * (point["x"] - 0.7) ** 2 + (point["x"] < 0.4)


surrogates = {
    "kernel": dkgp.GPRegressor(kernels.Matern() + Change(0.5, width=0.02)),
    "likelihood": dkgp.GPRegressor(likelihood=Weibull(), max_iter=30),
    "solver": dkgp.GPRegressor(inference=Binned(n_cells=8)),
}
for name, surrogate in surrogates.items():
    search = dkgp.bo.Optimizer({"x": (0.0, 1.0)}, surrogate, random_state=0)
    for _ in range(10):
        (point,) = search.ask(1)
        search.tell([point], [cost(point)])
    dkgp.save(search, "search.dkgp")
    best = dkgp.load("search.dkgp").best
    print(f"with our {name}: {best.value:.3f} at {best.point['x']:.2f}")
