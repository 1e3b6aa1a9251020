"""Linearised Laplace: train a network, and linearise it within a budget."""

from dkgp.families.laplace.family import Laplace, prior_kernel
from dkgp.families.laplace.network import MissingClassesError

__all__ = ["Laplace", "MissingClassesError", "prior_kernel"]
