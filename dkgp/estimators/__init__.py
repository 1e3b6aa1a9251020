"""scikit-learn's interface to each family."""

from dkgp.estimators.gp import GPRegressor

__all__ = ["GPRegressor"]
