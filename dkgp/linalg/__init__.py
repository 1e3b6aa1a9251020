"""Factorisations, tiles and memory limits. Knows nothing of kernels or data."""

from dkgp.linalg.batches import broadcast, concatenate
from dkgp.linalg.cholesky import cholesky, factorize_in_place, invert_in_place, root
from dkgp.linalg.factor import Factor
from dkgp.linalg.memory import require_memory
from dkgp.linalg.recall import is_remembering, recall, remembering
from dkgp.linalg.speed import flops_per_second
from dkgp.linalg.tiles import blocks, lower_tiles

__all__ = [
    "Factor",
    "blocks",
    "broadcast",
    "cholesky",
    "concatenate",
    "factorize_in_place",
    "flops_per_second",
    "invert_in_place",
    "is_remembering",
    "lower_tiles",
    "recall",
    "remembering",
    "require_memory",
    "root",
]
