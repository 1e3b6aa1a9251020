"""What every model gives back: a `Posterior`, and the `Predictive` distributions that it makes."""

from dkgp.predictive.arrays import ArrayPredictive
from dkgp.predictive.base import Predictive
from dkgp.predictive.gaussian import GaussianPredictive
from dkgp.predictive.posterior import Posterior, SamplePaths

__all__ = ["ArrayPredictive", "GaussianPredictive", "Posterior", "Predictive", "SamplePaths"]
