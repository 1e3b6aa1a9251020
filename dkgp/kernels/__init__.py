"""Kernels whose parameters are in the caller's units. Each is a `gpytorch.kernels.Kernel`."""

from dkgp.kernels.base import Kernel
from dkgp.kernels.deep import DeepKernel
from dkgp.kernels.dot_product import ArcCosine, Linear
from dkgp.kernels.operator import matrix_free
from dkgp.kernels.periodic import Periodic, SpectralMixture
from dkgp.kernels.stationary import RBF, Matern, RationalQuadratic

__all__ = [
    "RBF",
    "ArcCosine",
    "DeepKernel",
    "Kernel",
    "Linear",
    "Matern",
    "Periodic",
    "RationalQuadratic",
    "SpectralMixture",
    "matrix_free",
]
