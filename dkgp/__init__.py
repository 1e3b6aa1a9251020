"""Gaussian processes and deep kernels: predictions with error bars that you can trust."""

from dkgp import _saved, exceptions, kernels, models  # noqa: F401 (_saved fills the registry)
from dkgp._version import __version__
from dkgp.estimators import GPRegressor
from dkgp.predictive import Posterior, Predictive
from dkgp.storage import load, save
from dkgp.training import train

__all__ = [
    "GPRegressor",
    "Posterior",
    "Predictive",
    "__version__",
    "exceptions",
    "kernels",
    "load",
    "models",
    "save",
    "train",
]
