# %% [markdown]
# # A first Gaussian process
#
# How do I get predictions with error bars, and how do I know that the error bars are
# right?
#
# ## A curve through a few readings
#
# The data is the yearly flow of the Nile at Aswan, from 1871 to 1970 (Cobb 1978,
# through statsmodels). We hide fifteen years, and fit the rest in their own units.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from statsmodels.datasets import nile

import dkgp

river = nile.load_pandas().data
hidden = river.year.between(1925, 1939)
model = dkgp.GPRegressor().fit(river.loc[~hidden, ["year"]], river.volume[~hidden])
print(f"lengthscale: {model.lengthscales_[0]:.1f} years")
print(f"noise: {model.noise_variance_**0.5:.0f} × 10⁸ m³")

# %% [markdown]
# The model has split the readings into a smooth function and noise. The *lengthscale*
# says how far one must move before the function changes much.
#
# That split gives two kinds of uncertainty. By default a prediction is of a **new
# observation**, noise included. With `latent=True` it is of **the function itself**.

# %%
years = pd.DataFrame({"year": np.linspace(1865, 1990, 400)})
observation = model.predict_dist(years)
function = model.predict_dist(years, latent=True)

_, axes = plt.subplots(figsize=(9, 4), layout="constrained")
bands = [(observation, 0.15, "a new reading"), (function, 0.3, "the function")]
for dist, alpha, name in bands:
    style = {"color": "C0", "alpha": alpha, "linewidth": 0}
    axes.fill_between(years.year, *dist.interval(0.95), label=f"{name} (95%)", **style)
axes.plot(years.year, function.mean, label="mean")
axes.plot(river.year[~hidden], river.volume[~hidden], "k.", label="training years")
axes.plot(river.year[hidden], river.volume[hidden], "C3x", label="hidden years")
axes.set(xlabel="year", ylabel="flow (10⁸ m³)")
axes.legend(ncols=2)
plt.show()

# %% [markdown]
# Both bands widen in the gap and beyond the ends, where the mean falls back to the
# overall level.
#
# ## A table with many columns
#
# The call is the same for a table. This one has ten measurements of 442 diabetes
# patients, in mixed units, and the progress of the disease a year later (Efron et al.
# 2004, through scikit-learn).

# %%
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
model = dkgp.GPRegressor().fit(X_train, y_train)

mean, std = model.predict(X_test, return_std=True)
print(pd.DataFrame({"predicted": mean, "std": std, "actual": y_test}).head().round())

# %% [markdown]
# `summary` says what was learned. Each column has its own lengthscale. If that is far
# longer than the column's standard deviation, the function hardly changes along it, so
# the columns that matter come first.

# %%
print(model.summary())

# %% [markdown]
# ## Do the error bars hold?
#
# An 80% interval should hold 80% of new rows, and so on for every level. Test rows show
# whether it does. So do leave-one-out predictions, which need no rows to be set aside.


# %%
tested, left_out = model.predict_dist(X_test), model.leave_one_out()
print(f"test rows: 95% intervals cover {dkgp.metrics.coverage(tested, y_test):.0%}")
print(f"leave-one-out: {dkgp.metrics.coverage(left_out, y_train):.0%}")

dkgp.plot.calibration(model, X_test, y_test)
plt.show()

# %% [markdown]
# A curve well below the diagonal would mean intervals that are too narrow. The grey
# band shows how far chance alone moves it, with this many rows.
#
# ## Add rows, and keep the model
#
# `partial_fit` takes in new rows without a new search for hyperparameters. One file
# holds the whole model.

# %%
model.partial_fit(X_test, y_test)
dkgp.save(model, "diabetes.dkgp")
print(dkgp.load("diabetes.dkgp").predict(X.head(3)).round())
