"""Posteriors that stand in front of any other: a warp of the targets, a rescaling, and conformal intervals."""

from dkgp.posteriors.calibration import Rescaled, Tempered
from dkgp.posteriors.conformal import Conformal
from dkgp.posteriors.independent import IndependentOutputs
from dkgp.posteriors.transformed import Transformed, bare, layers
from dkgp.posteriors.warp import Warp, Warped

__all__ = ["Conformal", "IndependentOutputs", "Rescaled", "Tempered", "Transformed", "Warp", "Warped", "bare", "layers"]
