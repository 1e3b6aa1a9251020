"""Plots. Each function takes and returns matplotlib axes, and matplotlib is imported on first use."""

from dkgp.plot.checks import calibration, comparison, residuals
from dkgp.plot.indices import sensitivity
from dkgp.plot.optimization import convergence, front, surrogate
from dkgp.plot.predictions import fit, relevance, slices
from dkgp.plot.surfaces import surface
from dkgp.plot.terms import components
from dkgp.plot.training import gram_matrices, history

__all__ = [
    "calibration",
    "comparison",
    "components",
    "convergence",
    "fit",
    "front",
    "gram_matrices",
    "history",
    "relevance",
    "residuals",
    "sensitivity",
    "slices",
    "surface",
    "surrogate",
]
