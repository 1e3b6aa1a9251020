"""Fit the Mauna Loa CO2 record, score it on unseen months, and draw it: `make demo`."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from statsmodels.datasets import co2

import dkgp
from dkgp import kernels

# Keeling and Whorf's measurements, as monthly means. Hold out the last five years, and
# a fifth of the rest.
ppm = co2.load_pandas().data.co2.resample("MS").mean().dropna()
X = pd.DataFrame({"year": ppm.index.year + (ppm.index.month - 0.5) / 12})
y = ppm.to_numpy()
future = X.year.to_numpy() >= 1997
gaps = ~future & (np.random.default_rng(0).random(len(y)) < 0.2)
seen = ~(future | gaps)

trend = kernels.Matern(nu=1.5, lengthscale=50)  # rough: the rate of growth can change
season = kernels.RBF(lengthscale=100) * kernels.Periodic(period=1)
irregularities = kernels.RationalQuadratic(lengthscale=1)
model = dkgp.GPRegressor(trend + season + irregularities).fit(X[seen], y[seen])

print(f"Fitted to {seen.sum()} months. Noise: {model.noise_variance_**0.5:.2f} ppm.")
print("held-out months         RMSE (ppm)  log likelihood  95% coverage")
for label, rows in {"scattered": gaps, "last five years": future}.items():
    dist = model.predict_dist(X[rows])
    low, high = dist.interval(0.95)
    rmse = np.sqrt(np.mean((dist.mean - y[rows]) ** 2))
    coverage = np.mean((low < y[rows]) & (y[rows] < high))
    name, density = f"{label} ({rows.sum()})", dist.log_prob(y[rows]).mean()
    print(f"{name:<22}{rmse:>12.2f}{density:>16.2f}{coverage:>14.0%}")

grid = pd.DataFrame({"year": np.linspace(1958, 2005, 2500)})
curve = model.predict_dist(grid)
band = curve.interval(0.95)
figure, panels = plt.subplots(1, 2, figsize=(12, 4.5), layout="constrained")
for axes in panels:
    axes.fill_between(grid.year, *band, alpha=0.3, linewidth=0, label="95% interval")
    axes.plot(grid.year, curve.mean, linewidth=0.8, label="mean")
    axes.plot(X.year[seen], y[seen], "k.", markersize=3, label="training months")
    axes.plot(X.year[~seen], y[~seen], "C3.", markersize=4, label="held-out months")
    axes.set(xlabel="year", ylabel="CO₂ (ppm)")
panels[0].set_title("Mauna Loa")
panels[0].legend()
panels[1].set(title="The forecast", xlim=(1993, 2005), ylim=(352, 384))
figure.savefig("demo.png", dpi=120)
print("Wrote demo.png")
