"""Gaussian processes."""

from dkgp.models.gp.exact import ExactGP
from dkgp.models.gp.posterior import ExactPosterior

__all__ = ["ExactGP", "ExactPosterior"]
