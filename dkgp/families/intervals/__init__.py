"""The check that a regression fit makes of its own leave-one-out intervals."""

from dkgp.families.intervals.check import BEFORE_CHECK, check
from dkgp.families.intervals.remedies import Options

__all__ = ["BEFORE_CHECK", "Options", "check"]
