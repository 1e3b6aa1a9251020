"""Linearised Laplace: a trained network, and a Gaussian over a first-order change of its weights."""

from dkgp._state.imports import lazy

lazy(__name__)
