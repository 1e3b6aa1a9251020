"""Internal: what a fit needs of the machine. It keeps a fit's time, and alone calls `torch.distributed`."""

from dkgp.runtime.budget import Budget

__all__ = ["Budget"]
