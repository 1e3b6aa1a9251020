"""Data sets and independent reference computations that many tests share."""

import numpy as np
import pandas as pd
import torch
from scipy.stats import multivariate_normal


def base(seed=0, rows=60, noise=0.1):
    """Training and test rows of sin(5 x1) + sin(5 x2) on the unit square."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(rows + 500, 2))
    y = np.sin(5 * x).sum(1) + noise * rng.normal(size=len(x))
    return x[:rows], y[:rows], x[rows:], y[rows:]


def real_table(seed=0, rows=200):
    """A price, a concentration with gaps, a category, a date and a boolean, and a target that needs them all."""
    rng = np.random.default_rng(seed)
    price, concentration = rng.normal(5e5, 1e5, rows), rng.normal(5e-6, 1e-6, rows)
    site, days, flag = rng.integers(4, size=rows), rng.integers(700, size=rows), rng.random(rows) < 0.5
    y = np.sin(price / 1e5) + concentration / 2e-6 + np.array([0, 1.5, -1, 0.5])[site] + days / 300 + flag
    frame = pd.DataFrame(
        {
            "price": price,
            "concentration": np.where(rng.random(rows) < 0.03, np.nan, concentration),
            "site": np.array(["north", "east", "south", "west"])[site],
            "day": pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D"),
            "treated": flag,
        }
    )
    return frame, y + 0.05 * rng.normal(size=rows)


def blots():
    """30 small random images, and the ink in each one's top row."""
    images = np.random.default_rng(0).integers(256, size=(30, 1, 4, 4), dtype=np.uint8)
    return images, images[:, 0, 0].sum(1)


def dense_gp(kernel, x, y, noise, query, mean=0.0):
    """The latent mean and covariance at the query, and the log evidence, by NumPy's general solver."""
    covariance = kernel(x, x) + np.diag(np.broadcast_to(noise, len(x)))
    weights = np.linalg.solve(covariance, kernel(x, query))
    evidence = multivariate_normal(np.full(len(x), mean), covariance).logpdf(y)
    return mean + weights.T @ (y - mean), kernel(query, query) - kernel(query, x) @ weights, evidence


def points(rows, columns, seed=0):
    return torch.randn(rows, columns, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def small_network(inputs=2, outputs=3, dtype=torch.float64):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = torch.nn.Linear(inputs, 6), torch.nn.Tanh(), torch.nn.Linear(6, outputs)
    return torch.nn.Sequential(*layers).to(dtype)
