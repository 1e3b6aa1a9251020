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
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

import dkgp
from dkgp import metrics

photograph = load_sample_image("china.jpg").mean(axis=2)
X, y = np.indices(photograph.shape).reshape(2, -1).T, photograph.ravel()
test = np.random.default_rng(0).random(len(y)) < 0.02

# %% [markdown]
# The call is the usual one. `max_time` is optional: with it, the model is as large as
# the seconds allow.

# %%
models = {s: dkgp.GPRegressor(max_time=s).fit(X[~test], y[~test]) for s in (2, 12)}
for seconds, model in models.items():
    report, dist = model.diagnostics_, model.predict_dist(X[test])
    points, share = report["n_inducing"], report["unexplained"]
    rmse, inside = metrics.rmse(dist, y[test]), metrics.coverage(dist, y[test])
    print(f"{seconds} s: {report['inference']}, because {report['reason']}")
    print(f"    {points} inducing points leave {share:.1%} of the variance unexplained")
    print(f"    held-out RMSE {rmse:.1f}, 95% coverage {inside:.0%}")

# %% [markdown]
# A sparse GP sees all the rows, but only through a few hundred or thousand *inducing
# points*. Detail finer than their spacing is lost from the mean, and goes into the
# error bars instead.

# %%
_, panels = plt.subplots(1, 3, figsize=(12, 3), layout="constrained")
coarse = np.indices(photograph.shape)[:, ::3, ::3]
pictures = {
    f"mean after {s} s": model.predict(coarse.reshape(2, -1).T).reshape(coarse[0].shape)
    for s, model in models.items()
}
pictures["the data"] = photograph
for axes, (title, picture) in zip(panels, pictures.items(), strict=True):
    axes.imshow(picture, cmap="gray", vmin=0, vmax=255)
    axes.set(title=title, xticks=[], yticks=[])
plt.show()
