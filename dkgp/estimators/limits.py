"""Refusing a fit at its start, where a later stage would not fit in memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import seeded
from dkgp._warnings import quietly
from dkgp.data.stream import Batch, Data
from dkgp.estimators.examples import Examples
from dkgp.likelihoods import Likelihood, Softmax
from dkgp.likelihoods.classes import require_logits
from dkgp.models.gp.variational import calibration_stride, require_sites
from dkgp.models.laplace import choice
from dkgp.models.laplace.heads import ClassHead, Head
from dkgp.models.laplace.linearization import Runner
from dkgp.models.laplace.structures import Structure
from dkgp.models.laplace.tuning import Tuning
from dkgp.posteriors.inducing import ROWS_AT_ONCE
from dkgp.runtime import ranks

_FEW_OUTPUTS = 32


def require_calibration(likelihood: Likelihood, rows: int, device: torch.device) -> None:
    """Refuse a variational GP classifier that could train on these rows, but not calibrate on them afterwards."""
    if isinstance(likelihood, Softmax):
        require_logits(rows // calibration_stride(rows), likelihood.n_classes, device)


def require_bound(likelihood: Likelihood, depth: int, rows: int, device: torch.device) -> None:
    """Refuse a process classifier whose closing estimate of the bound, over draws of the hidden layers, cannot fit."""
    if isinstance(likelihood, Softmax):
        at_once, draws = rows // math.ceil(rows / 1024), min(32, 60_000 // rows) if depth > 1 else 1
        require_logits(at_once, likelihood.n_classes, device, 32 * max(2, draws))


def require_passes(likelihood: Likelihood, points: int, rows: int, device: torch.device) -> None:
    """Refuse a deep classifier whose closing passes, with a variational GP on that many points, cannot fit."""
    if isinstance(likelihood, Softmax):
        at_once = rows // math.ceil(max(1, rows) / ROWS_AT_ONCE)
        require_sites(likelihood.n_classes, min(points, rows), at_once, device, copies=2)


def require_linearization(runner: Runner, head: Head, data: Examples, structure: Structure, weights: Any) -> None:
    """Refuse, before a network is trained, the Laplace approximation that would be refused afterwards."""
    outputs = head.n_outputs if isinstance(head, ClassHead) else len(head.variance)
    # Each rank's share is checked in its own pass, and "auto" chooses a structure that fits.
    if ranks.active() or (structure.name == "auto" and structure.inducing is None and outputs <= _FEW_OUTPUTS):
        return
    network = choice.own_copy(runner.network)
    with quietly(), seeded(0, [network]):
        copy = Runner(network, runner.example, runner.center, runner.scale)
        own = choice.linearized(copy, weights, isinstance(head, ClassHead))[0]
        Tuning(structure).require_room(own, head, Data(Batch(data.x, data.y)))


def require_other_outputs(done: Sequence[Any], count: int, x: Tensor) -> None:
    """Once the first of `count` outputs is fitted, refuse the others if as many such results cannot fit."""
    if len(done) == 1 < count:
        sizes = _storages(done[0], set())
        size = sum(sizes.values()) - sum(sizes.get(key, 0) for key in _storages(x, set()))
        what = f"Fitting a model to each of the other {count - 1:,} outputs"
        linalg.require_memory(
            size * (count - 1), x.device, what, "Fit fewer columns of y at a time, or lower n_inducing."
        )


def most_sparse_points(outputs: int, device: torch.device) -> int:
    """The inducing points that each of so many sparse GPs can keep: two triangular factors, and ten in the making."""
    return max(16, math.isqrt(int(min(linalg.memory.free_memory(device), 1e15) / (64 + 16 * outputs))))


def _storages(value: Any, seen: set[int]) -> dict[int, int]:
    """The bytes of the tensors that an object holds, by the identity of their storage."""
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
