"""Posteriors that stand in front of any other: a warp of the targets, a rescaling, and conformal intervals."""

from dkgp.posteriors.calibration import Rescaled, Tempered
from dkgp.posteriors.conformal import Conformal
from dkgp.posteriors.independent import IndependentOutputs
from dkgp.posteriors.mixture import Mixture
from dkgp.posteriors.transformed import bare, layers
from dkgp.posteriors.warp import Warp, Warped

__all__ = ["Conformal", "IndependentOutputs", "Mixture", "Rescaled", "Tempered", "Warp", "Warped", "bare", "layers"]
