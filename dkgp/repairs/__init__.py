"""Posteriors that stand in front of any other: a warp of the targets, a rescaling, and conformal intervals."""

from dkgp.repairs.conformal import Conformal
from dkgp.repairs.rescaled import Rescaled, Tempered
from dkgp.repairs.warp import Warp, Warped
from dkgp.repairs.wrapper import Wrapper, bare, layers

__all__ = ["Conformal", "Rescaled", "Tempered", "Warp", "Warped", "Wrapper", "bare", "layers"]
