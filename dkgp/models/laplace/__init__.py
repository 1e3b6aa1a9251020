"""Linearised Laplace: a trained network, and a Gaussian over a first-order change of its weights."""

from dkgp.models.laplace.posterior import LaplacePosterior

__all__ = ["LaplacePosterior"]
