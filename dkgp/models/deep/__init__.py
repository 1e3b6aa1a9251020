"""Deep kernel learning: a network and a GP, trained together."""

from dkgp.models.deep.model import DeepKernelGP
from dkgp.models.deep.networks import residual_cnn, residual_mlp

__all__ = ["DeepKernelGP", "residual_cnn", "residual_mlp"]
