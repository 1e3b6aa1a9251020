"""Transfer across tasks: learning a prior from many, and fitting a new one with it."""

from dkgp.families.transfer.alike import prior_alone
from dkgp.families.transfer.family import Pretrained
from dkgp.families.transfer.learning import learn

__all__ = ["Pretrained", "learn", "prior_alone"]
