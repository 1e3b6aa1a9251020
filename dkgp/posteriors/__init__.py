"""Internal: the posteriors of GPs, and those built from other posteriors: transformations, calibrations, mixtures."""

from dkgp._state.imports import lazy
from dkgp.posteriors.calibration import Rescaled, Tempered
from dkgp.posteriors.conformal import Conformal
from dkgp.posteriors.independent import IndependentOutputs, outputs_of
from dkgp.posteriors.mixture import Mixture
from dkgp.posteriors.transformed import bare, layers
from dkgp.posteriors.warp import Warp, Warped

lazy(__name__)

__all__ = [
    "Conformal",
    "IndependentOutputs",
    "Mixture",
    "Rescaled",
    "Tempered",
    "Warp",
    "Warped",
    "bare",
    "layers",
    "outputs_of",
]
