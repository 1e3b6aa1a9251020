"""Internal: what a fit needs of the machine. It keeps a fit's time, and alone calls `torch.distributed`."""

from dkgp._state.imports import lazy
from dkgp.runtime.budget import Budget

lazy(__name__)

__all__ = ["Budget"]
