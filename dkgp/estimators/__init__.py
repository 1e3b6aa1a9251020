"""scikit-learn's interface to each family."""

from dkgp.estimators.deep import DeepKernelClassifier, DeepKernelRegressor
from dkgp.estimators.gp import GPRegressor
from dkgp.estimators.gp_classifier import GPClassifier
from dkgp.estimators.laplace import LaplaceClassifier, LaplaceRegressor
from dkgp.estimators.machine import DeepKernelMachineClassifier, DeepKernelMachineRegressor
from dkgp.estimators.process import DeepKernelProcessClassifier, DeepKernelProcessRegressor

__all__ = [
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
]
