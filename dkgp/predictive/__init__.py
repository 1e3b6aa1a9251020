"""Internal: the interfaces `Posterior` and `Predictive`, and the predictive distributions that posteriors return."""

from dkgp._state.imports import lazy
from dkgp.predictive.arrays import ArrayPredictive
from dkgp.predictive.base import Predictive
from dkgp.predictive.gaussian import GaussianPredictive
from dkgp.predictive.posterior import Posterior, SamplePaths

lazy(__name__)

__all__ = ["ArrayPredictive", "GaussianPredictive", "Posterior", "Predictive", "SamplePaths"]
