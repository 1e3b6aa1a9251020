"""scikit-learn's interface to each family."""

from dkgp.estimators.deep import DeepKernelClassifier, DeepKernelRegressor
from dkgp.estimators.gp import GPRegressor
from dkgp.estimators.gp_classifier import GPClassifier

__all__ = ["DeepKernelClassifier", "DeepKernelRegressor", "GPClassifier", "GPRegressor"]
