"""Families of tasks, and priors on them that the tests share."""

from functools import cache

import numpy as np
import pandas as pd
from sklearn.base import clone

import dkgp

LIGANDS = {"bulky": 1.0, "small": -1.0, "chiral": 0.3}


def waves(seed, rows=20):
    """A task on the unit square: a sin(5 x1) + b sin(5 x2), with a and b near 1."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(rows, 2))
    return x, np.sin(5 * x) @ rng.normal(1, 0.4, 2) + 0.1 * rng.normal(size=rows)


def product(frame, size):
    """A yield that is highest for the bulky ligand, at a dose of 0.01 and a heat of 80."""
    miss = ((frame["heat"] - 80) / 40) ** 2 + np.log10(frame["dose"] / 0.01) ** 2 / 4
    return np.asarray(size * (2 + pd.Series(frame["ligand"]).map(LIGANDS).fillna(-2).to_numpy()) * np.exp(-miss))


def reactions(seed, rows=40):
    """A task whose X is a frame with a category."""
    rng = np.random.default_rng(seed)
    heat, dose = rng.uniform(20, 120, rows), rng.choice([0.002, 0.005, 0.01, 0.02, 0.04], rows)
    frame = pd.DataFrame({"ligand": rng.choice(list(LIGANDS), rows), "heat": heat, "dose": dose})
    return frame, product(frame, rng.uniform(10, 30)) + rng.normal(0, 0.5, rows)


@cache
def _prior(task, count, steps):
    return dkgp.pretrain([task(seed, 15 + seed % 4 * 10) for seed in range(count)], max_iter=steps)


def prior(task, count=18, steps=60):
    """A fresh copy of a regressor that was pretrained on tasks of unequal sizes."""
    return clone(_prior(task, count, steps))
