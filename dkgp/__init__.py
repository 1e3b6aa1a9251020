"""Gaussian processes and deep kernels: predictions with error bars that you can trust."""

from dkgp import _keops  # noqa: F401, I001 (it must come before GPyTorch)
from dkgp import _saved, exceptions, infinite, kernels, likelihoods, models  # noqa: F401 (_saved fills the registry)
from dkgp._version import __version__
from dkgp.estimators import DeepKernelClassifier, DeepKernelRegressor, GPClassifier, GPRegressor
from dkgp.predictive import Posterior, Predictive
from dkgp.storage import load, save
from dkgp.training import train

__all__ = [
    "DeepKernelClassifier",
    "DeepKernelRegressor",
    "GPClassifier",
    "GPRegressor",
    "Posterior",
    "Predictive",
    "__version__",
    "exceptions",
    "infinite",
    "kernels",
    "likelihoods",
    "load",
    "models",
    "save",
    "train",
]
