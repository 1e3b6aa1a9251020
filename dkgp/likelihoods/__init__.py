"""How observations scatter around the latent function."""

from dkgp.likelihoods.gaussian import Gaussian

__all__ = ["Gaussian"]
