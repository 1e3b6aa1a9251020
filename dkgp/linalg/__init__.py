"""Factorisations, tiles and memory limits. Knows nothing of kernels or data."""

from dkgp.linalg.batches import broadcast, concatenate, in_rows, pointwise
from dkgp.linalg.cache import is_remembering, recall, remembering
from dkgp.linalg.cholesky import (
    cholesky,
    cholesky_and_inverse,
    factorize_in_place,
    invert_in_place,
    invert_triangle,
    root,
)
from dkgp.linalg.factor import Factor
from dkgp.linalg.memory import require_memory, within_memory
from dkgp.linalg.products import multiply, times
from dkgp.linalg.tiles import blocks, lower_tiles

__all__ = [
    "Factor",
    "blocks",
    "broadcast",
    "cholesky",
    "cholesky_and_inverse",
    "concatenate",
    "factorize_in_place",
    "in_rows",
    "invert_in_place",
    "invert_triangle",
    "is_remembering",
    "lower_tiles",
    "multiply",
    "pointwise",
    "recall",
    "remembering",
    "require_memory",
    "root",
    "times",
    "within_memory",
]
