"""Sobol indices of a fitted regressor: which inputs its predictions depend on, and how sure that is."""

from dkgp.sensitivities.analysis import sensitivity

__all__ = ["sensitivity"]
