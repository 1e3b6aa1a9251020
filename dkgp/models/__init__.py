"""The `torch.nn.Module` behind each estimator, for people who write their own training code."""

from dkgp.models.gp import ExactGP, ExactPosterior, VariationalGP, variational_gp

__all__ = ["ExactGP", "ExactPosterior", "VariationalGP", "variational_gp"]
