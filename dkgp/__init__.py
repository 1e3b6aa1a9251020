"""Gaussian processes and deep kernels: predictions with error bars that you can trust."""

from typing import TYPE_CHECKING

from dkgp._native import keops_first as _keops_first
from dkgp._state.imports import lazy as _lazy
from dkgp._version import __version__

if TYPE_CHECKING:
    from dkgp import bo, exceptions, infinite, kernels, likelihoods, metrics, models, plot, solvers
    from dkgp.comparison import compare
    from dkgp.estimators import (
        AutoGPClassifier,
        AutoGPRegressor,
        DeepKernelClassifier,
        DeepKernelMachineClassifier,
        DeepKernelMachineRegressor,
        DeepKernelProcessClassifier,
        DeepKernelProcessRegressor,
        DeepKernelRegressor,
        GPClassifier,
        GPRegressor,
        LaplaceClassifier,
        LaplaceRegressor,
    )
    from dkgp.estimators.calibration import calibrate, conformalize
    from dkgp.estimators.pretrained import PretrainedRegressor, pretrain
    from dkgp.graphs import Graph
    from dkgp.laplace import linearize
    from dkgp.predictive import Posterior, Predictive
    from dkgp.sensitivities import sensitivity
    from dkgp.serving import export
    from dkgp.storage import load, register, save
    from dkgp.tables.files import read_csv
    from dkgp.training import train

_keops_first.arrange()
_lazy(
    __name__,
    {
        "comparison": "compare",
        "estimators": (
            "AutoGPClassifier AutoGPRegressor DeepKernelClassifier DeepKernelMachineClassifier "
            "DeepKernelMachineRegressor DeepKernelProcessClassifier DeepKernelProcessRegressor DeepKernelRegressor "
            "GPClassifier GPRegressor LaplaceClassifier LaplaceRegressor"
        ),
        "estimators.calibration": "calibrate conformalize",
        "estimators.pretrained": "PretrainedRegressor pretrain",
        "graphs": "Graph",
        "laplace": "linearize",
        "predictive": "Posterior Predictive",
        "sensitivities": "sensitivity",
        "serving": "export",
        "storage": "load register save",
        "tables.files": "read_csv",
        "training": "train",
    },
)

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
    "Graph",
    "LaplaceClassifier",
    "LaplaceRegressor",
    "Posterior",
    "Predictive",
    "PretrainedRegressor",
    "__version__",
    "bo",
    "calibrate",
    "compare",
    "conformalize",
    "exceptions",
    "export",
    "infinite",
    "kernels",
    "likelihoods",
    "linearize",
    "load",
    "metrics",
    "models",
    "plot",
    "pretrain",
    "read_csv",
    "register",
    "save",
    "sensitivity",
    "solvers",
    "train",
]
