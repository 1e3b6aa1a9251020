# %% [markdown]
# # Large data
#
# What happens when there are too many rows for an exact GP, and how do I know what I
# have lost?
#
# The data is every pixel of a photograph (danielbuechele on Flickr, CC BY 2.0, through
# scikit-learn): 273,280 readings of brightness at a row and a column. An exact GP on
# them would need a terabyte of memory.

# %%
import warnings

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

import dkgp
from dkgp import metrics

photograph = load_sample_image("china.jpg").mean(axis=2)
X, y = np.indices(photograph.shape).reshape(2, -1).T, photograph.ravel()
test = np.random.default_rng(0).random(len(y)) < 0.02

# %% [markdown]
# The call is the usual one. Above 5,000 rows it tries solvers on held-out rows, and
# says which it took. Beside it is a sparse GP, which sees the rows only through a few
# hundred *inducing points*.

# %%
default = dkgp.GPRegressor().fit(X[~test], y[~test])
print(default.diagnostics_["inference"], "because", default.diagnostics_["reason"])

with warnings.catch_warnings(record=True) as complaints:
    warnings.simplefilter("always", dkgp.exceptions.AccuracyWarning)
    sparse = dkgp.GPRegressor(n_inducing=300, max_iter=15).fit(X[~test], y[~test])

models = {"default": default, "300 inducing points": sparse}
for name, model in models.items():
    dist = model.predict_dist(X[test])
    rmse, inside = metrics.rmse(dist, y[test]), metrics.coverage(dist, y[test])
    print(f"{name}: held-out RMSE {rmse:.1f}, 95% coverage {inside:.0%}")

# %% [markdown]
# Detail finer than the inducing points' spacing is lost from the mean, and goes into
# the error bars instead. Every large fit tests its residuals for that, and the sparse
# one has noticed:

# %%
print(*(complaint.message for complaint in complaints), sep="\n")

_, panels = plt.subplots(1, 3, figsize=(10, 3.6), layout="constrained")
roof = np.s_[60:200, 110:250]
pixels = np.indices(photograph.shape)[:, *roof].reshape(2, -1).T
pictures = {name: m.predict(pixels).reshape(140, 140) for name, m in models.items()}
pictures["the data"] = photograph[roof]
for axes, (title, picture) in zip(panels, pictures.items(), strict=True):
    axes.imshow(picture, cmap="gray", vmin=0, vmax=255)
    axes.set(title=title, xticks=[], yticks=[])
plt.show()
