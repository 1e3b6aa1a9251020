"""Internal: training rows as tensors, which may be spread over the processes of a distributed fit."""

from dkgp._state.imports import lazy
from dkgp.data.dataset import Dataset
from dkgp.data.sharded import sharded

lazy(__name__)

__all__ = ["Dataset", "sharded"]
