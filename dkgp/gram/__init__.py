"""Internal: distances, blocks of Gram matrices, and the pointwise maps from Gram entries to kernel entries."""

from dkgp._state.imports import lazy
from dkgp.gram.blocks import Blocks, Features
from dkgp.gram.distances import distance, squared_distance
from dkgp.gram.duals import arc_cosine
from dkgp.gram.maps import MATERN, RBF, RadialMap, normalized_gaussian, safe_sqrt

lazy(__name__)

__all__ = [
    "MATERN",
    "RBF",
    "Blocks",
    "Features",
    "RadialMap",
    "arc_cosine",
    "distance",
    "normalized_gaussian",
    "safe_sqrt",
    "squared_distance",
]
