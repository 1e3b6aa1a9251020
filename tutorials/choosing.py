# %% [markdown]
# # Which model should I trust?
#
# With so many families, which one suits my data?
#
# Cross-validate them. The data is 442 diabetes patients (Efron et al. 2004, through
# scikit-learn). Any of scikit-learn's models can join in, and a simple one always
# should. The warped GP models the logarithm of the target, and Laplace is a neural
# network with error bars.

# %%
import matplotlib.pyplot as plt
from sklearn.datasets import load_diabetes
from sklearn.linear_model import BayesianRidge

import dkgp

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
y = y.rename("progression")
models = {
    "linear": BayesianRidge(),
    "GP": dkgp.GPRegressor(),
    "GP, warped": dkgp.GPRegressor(warp="log"),
    "Laplace": dkgp.LaplaceRegressor(max_iter=60),
}
table = dkgp.compare(models, X, y, cv=4)
print(table[["rmse", "log_density", "log_density_se", "coverage", "seconds"]].round(2))

dkgp.plot.comparison(table)
plt.show()

# %% [markdown]
# Go by the log density, which rewards both a good mean and an honest error bar. It is
# often negative, and only its differences matter: 0.1 higher makes each row 10%
# likelier. Where the bars overlap, as they do here, the data cannot tell the models
# apart, so take the simpler or the faster. `dkgp.compare(None, X, y)` tries one model
# of every family, in some minutes.
#
# ## Look at the one that you chose

# %%
model = dkgp.GPRegressor().fit(X[:300], y[:300])
_, panels = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
dkgp.plot.calibration(model, X[300:], y[300:], ax=panels[0])
dkgp.plot.residuals(model, X[300:], y[300:], ax=panels[1])
dkgp.plot.relevance(model, X, ax=panels[2])
plt.show()

# %% [markdown]
# The third panel shows which columns the model uses. The calibration curve should stay
# near its grey band, and the residuals should show no trend or funnel. If they do not,
# see [calibration under shift](calibration.md) and
# [troubleshooting](../troubleshooting.md).
