"""Internal: scikit-learn's contract, the one driver of a fit, and a thin file for each family.

The estimators themselves are public, as `dkgp.GPRegressor` and so on.
"""

from typing import TYPE_CHECKING

from dkgp._state.imports import lazy

if TYPE_CHECKING:
    from dkgp.estimators.auto import AutoGPClassifier, AutoGPRegressor
    from dkgp.estimators.deep import DeepKernelClassifier, DeepKernelRegressor
    from dkgp.estimators.gp import GPClassifier, GPRegressor
    from dkgp.estimators.laplace import LaplaceClassifier, LaplaceRegressor
    from dkgp.estimators.machine import DeepKernelMachineClassifier, DeepKernelMachineRegressor
    from dkgp.estimators.process import DeepKernelProcessClassifier, DeepKernelProcessRegressor

lazy(
    __name__,
    {
        "auto": "AutoGPClassifier AutoGPRegressor",
        "deep": "DeepKernelClassifier DeepKernelRegressor",
        "gp": "GPClassifier GPRegressor",
        "laplace": "LaplaceClassifier LaplaceRegressor",
        "machine": "DeepKernelMachineClassifier DeepKernelMachineRegressor",
        "process": "DeepKernelProcessClassifier DeepKernelProcessRegressor",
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
    "LaplaceClassifier",
    "LaplaceRegressor",
]
