"""The `torch.nn.Module` behind each estimator, for people who write their own training code."""

from typing import TYPE_CHECKING

from dkgp._state.imports import lazy
from dkgp.gp.exact import ExactGP
from dkgp.gp.start import variational_gp
from dkgp.gp.variational import VariationalGP
from dkgp.posteriors.exact import ExactPosterior

if TYPE_CHECKING:
    from dkgp.models.deep.model import DeepKernelGP
    from dkgp.models.deep.networks import residual_cnn, residual_mlp
    from dkgp.models.laplace.posterior import LaplacePosterior
    from dkgp.models.machines.convolution import ConvLayer, PatchLayer, PoolLayer
    from dkgp.models.machines.layers import GramLayer, KernelLayer, MachineLayer, NormLayer, SkipLayer
    from dkgp.models.machines.model import DeepKernelMachine
    from dkgp.models.machines.output import FreeOutputLayer
    from dkgp.models.processes.global_inducing import GPLayer
    from dkgp.models.processes.inverse_wishart import InverseWishartLayer
    from dkgp.models.processes.layers import InputLayer
    from dkgp.models.processes.model import DeepKernelProcess
    from dkgp.models.processes.output import OutputLayer
    from dkgp.models.processes.start import deep_kernel_process
    from dkgp.models.processes.wishart import WishartLayer

lazy(
    __name__,
    {
        "deep.model": "DeepKernelGP",
        "deep.networks": "residual_cnn residual_mlp",
        "laplace.posterior": "LaplacePosterior",
        "machines.convolution": "ConvLayer PatchLayer PoolLayer",
        "machines.layers": "GramLayer KernelLayer MachineLayer NormLayer SkipLayer",
        "machines.model": "DeepKernelMachine",
        "machines.output": "FreeOutputLayer",
        "processes.global_inducing": "GPLayer",
        "processes.inverse_wishart": "InverseWishartLayer",
        "processes.layers": "InputLayer",
        "processes.model": "DeepKernelProcess",
        "processes.output": "OutputLayer",
        "processes.start": "deep_kernel_process",
        "processes.wishart": "WishartLayer",
    },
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
