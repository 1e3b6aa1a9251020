"""Refusing further outputs, once the first shows that they will not fit in memory."""

from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.solvers import FitResult


def require_other_outputs(first: FitResult, others: int, x: Tensor) -> None:
    """Refuse so many more results like the first. The inputs, which they share, do not count."""
    sizes = _storages(first, set())
    size = sum(sizes.values()) - sum(sizes.get(key, 0) for key in _storages(x, set()))
    what = f"Fitting a model to each of the other {others:,} outputs"
    linalg.require_memory(size * others, x.device, what, "Fit fewer columns of y at a time, or lower n_inducing.")


def _storages(value: Any, seen: set[int]) -> dict[int, int]:
    """Return the bytes of the tensors that an object holds, by the identity of their storage."""
    if id(value) in seen or isinstance(value, type):
        return {}
    seen.add(id(value))
    if isinstance(value, Tensor):
        storage = (
            value.untyped_storage() if type(value) in (Tensor, torch.nn.Parameter) and not value.is_sparse else None
        )
        return {} if storage is None else {storage.data_ptr(): storage.nbytes()}
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
    else:
        ours = isinstance(value, torch.nn.Module) or type(value).__module__.startswith("dkgp.")
        parts = getattr(value, "__dict__", {}).values() if ours else ()
    return {key: size for part in parts for key, size in _storages(part, seen).items()}
