"""Gaussian processes and deep kernels: predictions with error bars that you can trust."""

from dkgp._native import keops as _keops  # noqa: F401, I001 (it must come before GPyTorch)
from dkgp import bo, exceptions, infinite, kernels, likelihoods, metrics, models, plot, solvers
from dkgp import _saved  # noqa: F401 (_saved fills the registry)
from dkgp._version import __version__
from dkgp.comparison import compare
from dkgp.estimators import (
    DeepKernelClassifier,
    DeepKernelMachineClassifier,
    DeepKernelMachineRegressor,
    DeepKernelProcessClassifier,
    DeepKernelProcessRegressor,
    DeepKernelRegressor,
    AutoGPClassifier,
    AutoGPRegressor,
    GPClassifier,
    GPRegressor,
    LaplaceClassifier,
    LaplaceRegressor,
)
from dkgp.estimators.calibration import calibrate, conformalize
from dkgp.laplace import linearize
from dkgp.predictive import Posterior, Predictive
from dkgp.storage import load, register, save
from dkgp.tables.files import read_csv
from dkgp.training import train

__all__ = [
    "AutoGPClassifier",
    "AutoGPRegressor",
    "DeepKernelClassifier",
    "DeepKernelMachineClassifier",
    "DeepKernelMachineRegressor",
    "DeepKernelProcessClassifier",
    "DeepKernelProcessRegressor",
    "DeepKernelRegressor",
    "GPClassifier",
    "GPRegressor",
    "LaplaceClassifier",
    "LaplaceRegressor",
    "Posterior",
    "Predictive",
    "__version__",
    "bo",
    "calibrate",
    "compare",
    "conformalize",
    "exceptions",
    "infinite",
    "kernels",
    "likelihoods",
    "linearize",
    "load",
    "metrics",
    "models",
    "plot",
    "read_csv",
    "register",
    "save",
    "solvers",
    "train",
]
