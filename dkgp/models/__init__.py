"""The `torch.nn.Module` behind each estimator, for people who write their own training code."""

from dkgp.models.deep import DeepKernelGP, residual_cnn, residual_mlp
from dkgp.models.gp import ExactGP, ExactPosterior, VariationalGP, variational_gp

__all__ = [
    "DeepKernelGP",
    "ExactGP",
    "ExactPosterior",
    "VariationalGP",
    "residual_cnn",
    "residual_mlp",
    "variational_gp",
]
