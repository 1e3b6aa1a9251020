"""Internal: training rows as tensors, which may be spread over the processes of a distributed fit."""

from dkgp.data.dataset import Dataset
from dkgp.data.sharded import sharded

__all__ = ["Dataset", "sharded"]
