"""Kernels whose parameters are in the caller's units. Each is a `gpytorch.kernels.Kernel`."""

from dkgp._state.imports import lazy
from dkgp.kernels.base import Hyperparameter, Kernel
from dkgp.kernels.deep import DeepKernel
from dkgp.kernels.dot_product import ArcCosine, Linear, NormalizedGaussian
from dkgp.kernels.embedded import Mahalanobis, Thresholds, Warped
from dkgp.kernels.empirical import EmpiricalNTK
from dkgp.kernels.geographic import Geographic
from dkgp.kernels.group import Group
from dkgp.kernels.infinite_width import NNGP, NTK
from dkgp.kernels.operator import matrix_free
from dkgp.kernels.periodic import Periodic, SpectralMixture
from dkgp.kernels.stationary import RBF, Matern, RationalQuadratic
from dkgp.kernels.sums import Sum
from dkgp.kernels.tabular import Additive
from dkgp.kernels.tanimoto import Tanimoto

lazy(__name__)

__all__ = [
    "NNGP",
    "NTK",
    "RBF",
    "Additive",
    "ArcCosine",
    "DeepKernel",
    "EmpiricalNTK",
    "Geographic",
    "Group",
    "Hyperparameter",
    "Kernel",
    "Linear",
    "Mahalanobis",
    "Matern",
    "NormalizedGaussian",
    "Periodic",
    "RationalQuadratic",
    "SpectralMixture",
    "Sum",
    "Tanimoto",
    "Thresholds",
    "Warped",
    "matrix_free",
]
