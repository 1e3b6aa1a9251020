"""The default surrogate: a GP on codes, averaged over its hyperparameters, that refits in milliseconds."""

from dkgp.bo.model.gp import SearchGP

__all__ = ["SearchGP"]
