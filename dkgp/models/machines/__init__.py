"""Deep kernel machines: the infinite-width limit that keeps representation learning."""

from dkgp.models.machines.convolution import ConvLayer, PatchLayer, PoolLayer
from dkgp.models.machines.layers import GramLayer, KernelLayer, MachineLayer, NormLayer, SkipLayer
from dkgp.models.machines.model import DeepKernelMachine
from dkgp.models.machines.output import FreeOutputLayer

__all__ = [
    "ConvLayer",
    "DeepKernelMachine",
    "FreeOutputLayer",
    "GramLayer",
    "KernelLayer",
    "MachineLayer",
    "NormLayer",
    "PatchLayer",
    "PoolLayer",
    "SkipLayer",
]
