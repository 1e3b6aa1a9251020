"""Sums and agreement across the ranks of a distributed fit.

Outside a `sharing` block each function here is the identity, so one piece of code serves one process and many.
Every exchange starts with a short header. A rank that fails sends one too, so the others raise and do not wait.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dkgp._checks import check_choice, listing
from dkgp._state import set_for_block
from dkgp.exceptions import DistributedError, ModelFileError, TooLargeError
from dkgp.runtime import transport

T = TypeVar("T")

# The most rows, and within reason bytes, that stand for all when a model is started.
SAMPLE_ROWS, _SAMPLE_BYTES, _LEAST_SAMPLE = 20_000, 2**26, 1024
# A message's time goes by its trips and hardly by its size, so small sums ride in the header.
_HEADER_NUMBERS = 253
# One rank's error of these kinds is of the same kind on the others, so that all take the same `except`.
_KINDS = TooLargeError, ModelFileError, ValueError, TypeError, FileNotFoundError, OSError


@dataclass
class _Session:
    # Whether the other ranks know of a failure already.
    broken: bool = False
    portion: float = 1.0


_session: ContextVar[_Session | None] = ContextVar("session", default=None)


@contextmanager
def sharing(distributed: bool) -> Iterator[None]:
    """If `distributed`, open a block that all ranks run together, and that fails on all of them or on none."""
    check_choice("distributed", distributed, [False, True])
    if distributed and not active():
        transport.join()
    if not distributed or active() or dist.get_world_size() == 1:
        yield
        return
    token = _session.set(session := _Session())
    try:
        yield
        _meet(0)
    except Exception as error:
        if not session.broken and not isinstance(error, DistributedError):
            with suppress(DistributedError):
                _meet(0, error=error)
        raise
    finally:
        _session.reset(token)


@contextmanager
def alone() -> Iterator[None]:
    """Open a block in which this process works as if there were no other ranks."""
    with set_for_block(_session, None):
        yield


def active() -> bool:
    """Return whether other ranks are running this code too."""
    return _session.get() is not None


def rank() -> int:
    """Return this process's rank: 0 unless the fit is distributed."""
    return dist.get_rank() if active() else 0


def size() -> int:
    """Return the number of ranks."""
    return dist.get_world_size() if active() else 1


def portion(value: float | None = None) -> float:
    """Return this rank's share of the rows in a training step. The trainer sets it, by passing a value."""
    if (session := _session.get()) is None:
        return 1.0
    session.portion = session.portion if value is None else value
    return session.portion


def _meet(kind: int, numbers: Sequence[float] = (), error: Exception | None = None) -> list[float]:
    """Exchange headers, and give the sums of a few numbers. `kind` must be the same on all ranks."""
    session, kind = _session.get(), kind % 65521
    assert session is not None
    header, own = np.zeros(3 + _HEADER_NUMBERS), [error is not None, kind, kind**2, *numbers]
    header[: len(own)] = own
    transport.add_up([torch.from_numpy(header)])
    failures, kinds, squares, *sums = header[: len(own)].tolist()
    if failures:
        session.broken = True
        known = next((base for base in _KINDS if isinstance(error, base)), None)
        reports = transport.gather(
            error and (known or DistributedError, f"Rank {rank()} failed: {type(error).__name__}: {error}")
        )
        if error is None:
            base, message = next(report for report in reports if report)
            raise base(message)
    elif kinds**2 != size() * squares:
        raise DistributedError("The ranks are out of step. Give each the same model and options, in the same order.")
    return sums


def summed(*numbers: float) -> list[float]:
    """Return the sum over the ranks of each of a few numbers."""
    return _meet(1, numbers) if active() else list(numbers)


def count(rows: int) -> int:
    """Return the sum of a whole number over the ranks."""
    return int(summed(rows)[0])


def decided(number: float) -> float:
    """Return rank 0's number or truth value. Whatever depends on the clock and steers the ranks must use this."""
    return summed(0.0 if rank() else number)[0]


def add_up(*tensors: Tensor) -> None:
    """Replace each tensor by its sum over the ranks."""
    if active():
        small = [one for one in tensors if one.is_cpu and one.dtype == torch.float64]
        small = small if sum(one.numel() for one in small) <= _HEADER_NUMBERS else []
        numbers = [number for one in small for number in one.flatten().tolist()]
        sums = torch.tensor(_meet(4 + sum(one.nbytes for one in tensors), numbers), dtype=torch.float64)
        for one, total in zip(small, sums.split([one.numel() for one in small]) if small else (), strict=True):
            one.detach().copy_(total.view(one.shape))
        transport.add_up([one for one in tensors if not any(one is other for other in small)])


def mean_row(values: Tensor) -> Tensor:
    """Return the mean over the rows of all ranks."""
    if not active():
        return values.mean(0)
    add_up(total := values.sum(0))
    return total / count(len(values))


def agreed(value: T) -> T:
    """Return rank 0's value, on every rank."""
    if not active():
        return value
    _meet(2)
    return transport.broadcast(value)


def on_first(work: Callable[[], T], otherwise: Any = None) -> T:
    """Return the result of work that rank 0 does by itself. The other ranks get `otherwise` at once."""
    if rank():
        return otherwise
    with alone():
        return work()


def first(work: Callable[[], T]) -> T:
    """Return, on every rank, the result of work that rank 0 does by itself."""
    return agreed(on_first(work))


def gathered(value: T) -> list[T]:
    """Return every rank's value, in their order."""
    if not active():
        return [value]
    _meet(3)
    return transport.gather(value)


def check_same(own: Callable[[], dict[str, Any]], remedy: str) -> None:
    """Refuse ranks that differ in any of these plain values, and name those."""
    if active():
        mine, *others = gathered(own())
        if different := [name for name in mine if any(other.get(name) != mine[name] for other in others)]:
            raise ValueError(f"The ranks differ in {listing(different)}. {remedy}")


def joined(tensors: Sequence[Any] | None) -> list[Any]:
    """Return each tensor's rows from all ranks, in rank order. `None` stays so; a rank with no rows passes just it."""
    if not active():
        return list(tensors or ())
    # A copy, because a view would be sent with all that it is a view of.
    own = tensors and [None if one is None else one.clone() for one in tensors]
    columns = zip(*(shard for shard in gathered(own) if shard), strict=True)
    return [None if parts[0] is None else torch.cat(parts) for parts in columns]


def sampled(tensors: Sequence[Any], most: int | None = None) -> list[Any]:
    """Return the same random rows of all ranks on each, in random order. One process keeps its rows as they are."""
    if not active():
        return list(tensors)
    rows, generator = len(tensors[0]), torch.Generator().manual_seed(0)
    row_bytes = tensors[0].element_size() * math.prod(tensors[0].shape[1:])
    most = most or min(SAMPLE_ROWS, max(_LEAST_SAMPLE, _SAMPLE_BYTES // row_bytes))
    chosen = torch.randperm(rows, generator=generator)[: math.ceil(most * rows / max(1, count(rows)))]
    pool = joined([None if one is None else one[chosen] for one in tensors])
    order = torch.randperm(len(pool[0]), generator=generator.manual_seed(0))
    return [None if one is None else one[order] for one in pool]
