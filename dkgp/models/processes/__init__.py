"""Deep kernel processes: priors over each layer's Gram matrix, with global inducing points."""

from dkgp.models.processes.global_inducing import GPLayer
from dkgp.models.processes.inverse_wishart import InverseWishartLayer
from dkgp.models.processes.layers import InputLayer
from dkgp.models.processes.model import DeepKernelProcess
from dkgp.models.processes.output import OutputLayer
from dkgp.models.processes.start import deep_kernel_process
from dkgp.models.processes.wishart import WishartLayer

__all__ = [
    "DeepKernelProcess",
    "GPLayer",
    "InputLayer",
    "InverseWishartLayer",
    "OutputLayer",
    "WishartLayer",
    "deep_kernel_process",
]
