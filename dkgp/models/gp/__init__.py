"""Gaussian processes."""

from dkgp.models.gp.exact import ExactGP
from dkgp.models.gp.start import variational_gp
from dkgp.models.gp.variational import VariationalGP
from dkgp.posteriors.exact import ExactPosterior

__all__ = ["ExactGP", "ExactPosterior", "VariationalGP", "variational_gp"]
