"""Internal: factorisations, conjugate gradients, tiles, the kernel cache and memory limits, on plain tensors."""

from dkgp._state.imports import lazy
from dkgp.linalg.batches import broadcast, concatenate, in_rows, pointwise
from dkgp.linalg.cache import cached, is_caching, kernel_cache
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
from dkgp.linalg.products import times
from dkgp.linalg.tiles import blocks, lower_tiles

lazy(__name__)

__all__ = [
    "Factor",
    "blocks",
    "broadcast",
    "cached",
    "cholesky",
    "cholesky_and_inverse",
    "concatenate",
    "factorize_in_place",
    "in_rows",
    "invert_in_place",
    "invert_triangle",
    "is_caching",
    "kernel_cache",
    "lower_tiles",
    "pointwise",
    "require_memory",
    "root",
    "times",
    "within_memory",
]
