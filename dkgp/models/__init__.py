"""The `torch.nn.Module` behind each estimator, for people who write their own training code."""

from dkgp.gp import ExactGP, ExactPosterior, VariationalGP, variational_gp
from dkgp.models.deep import DeepKernelGP, residual_cnn, residual_mlp
from dkgp.models.laplace import LaplacePosterior
from dkgp.models.machines import (
    ConvLayer,
    DeepKernelMachine,
    FreeOutputLayer,
    GramLayer,
    KernelLayer,
    MachineLayer,
    NormLayer,
    PatchLayer,
    PoolLayer,
    SkipLayer,
)
from dkgp.models.processes import (
    DeepKernelProcess,
    GPLayer,
    InputLayer,
    InverseWishartLayer,
    OutputLayer,
    WishartLayer,
    deep_kernel_process,
)

__all__ = [
    "ConvLayer",
    "DeepKernelGP",
    "DeepKernelMachine",
    "DeepKernelProcess",
    "ExactGP",
    "ExactPosterior",
    "FreeOutputLayer",
    "GPLayer",
    "GramLayer",
    "InputLayer",
    "InverseWishartLayer",
    "KernelLayer",
    "LaplacePosterior",
    "MachineLayer",
    "NormLayer",
    "OutputLayer",
    "PatchLayer",
    "PoolLayer",
    "SkipLayer",
    "VariationalGP",
    "WishartLayer",
    "deep_kernel_process",
    "residual_cnn",
    "residual_mlp",
    "variational_gp",
]
