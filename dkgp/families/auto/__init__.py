"""AutoGP: several GPs on one table, stacked by their held-out scores."""

from dkgp.families.auto.family import AutoGP

__all__ = ["AutoGP"]
