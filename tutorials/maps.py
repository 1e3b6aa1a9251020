# %% [markdown]
# # A map and its uncertainty
#
# How do I fill the holes in a survey, and how far can I trust what is filled in?
#
# The data is the ground's height around the Jacksboro fault in Tennessee, from
# matplotlib's sample data: 138,632 cells, some 80 m apart. We pretend that a quarter
# of them were surveyed, and none in six round patches.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.cbook import get_sample_data

import dkgp
from dkgp import kernels, metrics

with get_sample_data("jacksboro_fault_dem.npz") as terrain:
    row, column = np.indices(terrain["elevation"].shape).reshape(2, -1)
    height = pd.Series(terrain["elevation"].ravel(), name="height (m)", dtype=float)
    latitude = terrain["ymin"] - terrain["dy"] * row
    longitude = terrain["xmin"] + terrain["dx"] * column
places = pd.DataFrame({"lat": latitude, "lon": longitude})

rng = np.random.default_rng(0)
patches = zip(rng.uniform(40, 300, 6), rng.uniform(40, 360, 6), strict=True)
hole = np.any([np.hypot(row - r, column - c) < 22 for r, c in patches], axis=0)
surveyed = ~hole & (rng.random(len(height)) < 0.25)

# %% [markdown]
# `Geographic` takes degrees, and measures distance in km on the sphere. Ground is
# rough, so its base is a Matérn-3/2 kernel. With this many rows the fit takes the
# nearest-neighbour solver, which keeps every reading at full resolution.

# %%
kernel = kernels.Geographic(kernels.Matern(nu=1.5))
model = dkgp.GPRegressor(kernel).fit(places[surveyed], height[surveyed])

print(f"{surveyed.sum():,} rows, inference={model.diagnostics_['inference']!r}")
print(f"lengthscale {model.kernel_.base.lengthscale.item():.2f} km")

dkgp.plot.surface(model, places, ["lon", "lat"], resolution=150)
plt.show()

# %% [markdown]
# The holes stand out in the standard deviation. To check it, score the two kinds of
# missing cell apart: a cell between readings is easy, and says nothing about a hole.

# %%
some = rng.random(len(height)) < 0.05
kinds = {"between readings": ~surveyed & ~hole & some, "in the holes": hole}
for name, cells in kinds.items():
    dist, truth = model.predict_dist(places[cells]), height[cells]
    rmse, inside = metrics.rmse(dist, truth), metrics.coverage(dist, truth)
    print(f"{name}: RMSE {rmse:.1f} m, 95% coverage {inside:.0%}")

# %% [markdown]
# The mean in a hole is smoother than any real ground. For a question about the
# ground's shape, such as the height of a ridge, draw whole profiles instead. This is
# a line from west to east through a hole.

# %%
middle = np.bincount(row[hole]).argmax()
line = np.flatnonzero((row == middle) & (np.convolve(hole, np.ones(31), "same") > 0))
line = line[: np.argmax(np.diff(line, append=0) != 1) + 1]
east, dist = longitude[line], model.predict_dist(places.iloc[line])

_, axes = plt.subplots(figsize=(8, 3.5), layout="constrained")
axes.fill_between(east, *dist.interval(0.95), alpha=0.2, label="95% interval")
draws = axes.plot(east, model.sample_y(places.iloc[line], 5), "C0", linewidth=0.7)
draws[0].set_label("draws")
axes.plot(east, height.iloc[line], "k", label="the real ground")
axes.set(xlabel="longitude", ylabel="height (m)")
axes.legend()
plt.show()
