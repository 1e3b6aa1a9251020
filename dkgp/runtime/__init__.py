"""Internal: what a fit needs of the machine. Only this package reads the clock, or calls `torch.distributed`."""

from dkgp.runtime.budget import Budget

__all__ = ["Budget"]
