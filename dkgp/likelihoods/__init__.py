"""Likelihoods: the distribution of an observation, given the latent functions. Subclass `Likelihood` for your own."""

from dkgp.likelihoods.base import Beliefs, Likelihood
from dkgp.likelihoods.binomial import Binomial
from dkgp.likelihoods.classes import Bernoulli, Softmax
from dkgp.likelihoods.gaussian import Gaussian
from dkgp.likelihoods.registry import NAMED as NAMED
from dkgp.likelihoods.registry import resolve as resolve
from dkgp.likelihoods.regression import Heteroscedastic, Poisson, StudentT

__all__ = ["Beliefs", "Bernoulli", "Gaussian", "Heteroscedastic", "Likelihood", "Poisson", "Softmax", "StudentT"]
__all__ += ["Binomial"]
