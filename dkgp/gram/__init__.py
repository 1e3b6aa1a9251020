"""Distances, and the pointwise maps from Gram entries to kernel entries."""

from dkgp.gram.distances import distance, squared_distance
from dkgp.gram.duals import arc_cosine
from dkgp.gram.maps import MATERN, RBF, RadialMap, safe_sqrt

__all__ = ["MATERN", "RBF", "RadialMap", "arc_cosine", "distance", "safe_sqrt", "squared_distance"]
