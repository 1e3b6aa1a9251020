"""Likelihoods: the distribution of an observation, given the latent functions. Subclass `Likelihood` for your own."""

from dkgp._state.imports import lazy
from dkgp.likelihoods.base import Beliefs, Likelihood
from dkgp.likelihoods.beta import Beta
from dkgp.likelihoods.binomial import Binomial
from dkgp.likelihoods.classes import Bernoulli, Softmax
from dkgp.likelihoods.gamma import Gamma
from dkgp.likelihoods.gaussian import Gaussian
from dkgp.likelihoods.negative_binomial import NegativeBinomial
from dkgp.likelihoods.ordinal import Ordinal
from dkgp.likelihoods.registry import NAMED as NAMED
from dkgp.likelihoods.registry import resolve as resolve
from dkgp.likelihoods.regression import Heteroscedastic, Poisson, StudentT
from dkgp.likelihoods.tweedie import Tweedie

lazy(__name__)

__all__ = [
    "Beliefs",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Gamma",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "Softmax",
    "StudentT",
    "Tweedie",
]
