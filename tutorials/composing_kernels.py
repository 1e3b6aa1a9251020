# %% [markdown]
# # Composing kernels
#
# I know something of my data's structure. How do I tell the model?
#
# The data is the monthly mean CO₂ at Mauna Loa (Keeling and Whorf, through
# statsmodels). We fit the years up to 1996, and forecast the next five.

# %%
import matplotlib.pyplot as plt
import pandas as pd
from statsmodels.datasets import co2

import dkgp
from dkgp import kernels, metrics

ppm = co2.load_pandas().data.co2.resample("MS").mean().dropna().rename("CO₂ (ppm)")
X = pd.DataFrame({"year": ppm.index.year + (ppm.index.month - 0.5) / 12})
past = X.year.to_numpy() < 1997

# %% [markdown]
# The default kernel knows only that nearby months are alike. Two rules build a better
# one. **Add** kernels for effects that add, and **multiply** them where one changes the
# other slowly. Their parameters are in your units, here years, and are only where
# fitting starts.

# %%
trend = kernels.Matern(nu=1.5, lengthscale=50)
# A yearly cycle, whose shape may drift:
season = kernels.Periodic(period=1) * kernels.RBF(lengthscale=100)
weather = kernels.RationalQuadratic(lengthscale=1)
recipes = {"default": None, "trend + season + weather": trend + season + weather}

_, panels = plt.subplots(1, 2, figsize=(11, 3.8), sharey=True, layout="constrained")
for axes, (name, kernel) in zip(panels, recipes.items(), strict=True):
    model = dkgp.GPRegressor(kernel).fit(X[past], ppm[past])
    future = model.predict_dist(X[~past])
    error = metrics.rmse(future, ppm[~past])
    inside = metrics.coverage(future, ppm[~past])
    print(f"{name}: RMSE {error:.1f} ppm, and 95% intervals hold {inside:.0%}")
    dkgp.plot.fit(model, X, ppm, margin=0, ax=axes).set_title(name)
    axes.axvline(1997, color="k", linestyle=":")
    axes.set_xlim(1985, 2002)
plt.show()

# %% [markdown]
# Both pass through the past. Only the second says something useful about the future,
# since beyond the data the kernel decides everything. The fitted parts can be read in
# the same units.

# %%
for part in model.kernel_.kernels:
    print(*getattr(part, "kernels", [part]), sep=" × ")

# %% [markdown]
# The months of one forecast err together, so its coverage is more like one trial than
# sixty. The [manual](../kernels.md) lists the kernels, and shows how to give each its
# own columns.
