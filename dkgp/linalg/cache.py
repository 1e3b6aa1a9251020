"""The kernel cache: each entry of an expensive kernel is computed once in a fit or a prediction.

Entries are keyed by hashes of their two rows and of the kernel's parameters, so none can be stale. All are dropped
when the outermost `kernel_cache` block ends.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from dkgp._state import set_for_block
from dkgp.linalg.memory import free_memory

_MOST_ENTRIES, _MOST_TABLES = 2**26, 4

Compute = Callable[[Tensor, Tensor], Tensor]


class _Table:
    """Known entries of a symmetric function, and NaN elsewhere. Row and column 0 stand for unknown points."""

    def __init__(self, like: Tensor) -> None:
        self.places: tuple[dict[bytes, int], dict[bytes, int]] = {}, {}
        self.values = like.new_full((1, 1), torch.nan)
        self.room = min(_MOST_ENTRIES, free_memory(like.device) / 64)

    def block(self, compute: Compute, x1: Tensor, x2: Tensor) -> Tensor:
        first, second = ([hashlib.sha256(row).digest() for row in _bytes(x)] for x in (x1, x2))
        found = self.values[self._index(first, second)]
        found = torch.where(found.isnan(), self.values[self._index(second, first)].T, found)
        if (missing := found.isnan()).any():
            rows, columns = missing.any(1).nonzero(), missing.any(0).nonzero()[:, 0]
            found[rows, columns] = compute(x1[rows[:, 0]], x2[columns])
            if self._make_room(first, second):
                self.values[self._index(first, second)] = found
        return found

    def _index(self, *keys: list[bytes]) -> tuple[Tensor, Tensor]:
        rows, columns = (
            torch.tensor([places.get(key, 0) for key in own], dtype=torch.long, device=self.values.device)
            for places, own in zip(self.places, keys, strict=True)
        )
        return rows[:, None], columns

    def _make_room(self, *keys: list[bytes]) -> bool:
        old = self.values
        needed = [
            1 + len(places) + len(set(own) - places.keys()) for places, own in zip(self.places, keys, strict=True)
        ]
        shape = [has if n <= has else max(n, has * 3 // 2) for n, has in zip(needed, old.shape, strict=True)]
        if shape[0] * shape[1] > self.room:
            return False
        if shape != list(old.shape):
            self.values = old.new_full(shape, torch.nan)
            self.values[: old.shape[0], : old.shape[1]] = old
        for places, own in zip(self.places, keys, strict=True):
            for key in own:
                places.setdefault(key, len(places) + 1)
        return True


_tables: ContextVar[dict[bytes, _Table] | None] = ContextVar("tables", default=None)


@contextmanager
def kernel_cache() -> Iterator[None]:
    """Keep the results of `cached` until the block ends. Nested blocks share the outermost cache."""
    outer = _tables.get()
    with set_for_block(_tables, {} if outer is None else outer):
        yield


def is_caching() -> bool:
    """Return whether a `kernel_cache` block is open."""
    return _tables.get() is not None


def cached(identity: Iterable[str | Tensor], compute: Compute, x1: Tensor, x2: Tensor) -> Tensor:
    """Return the kernel matrix `(n, m)`, without gradients, computing only the rows and columns that the cache lacks.

    Args:
        identity: The kernel's key: all that `compute` depends on, apart from its inputs.
        compute: A symmetric kernel, as a function of two sets of rows.
        x1: Rows `(n, d)`.
        x2: Rows `(m, d)`.
    """
    if (tables := _tables.get()) is None:
        return compute(x1, x2)
    digest = hashlib.sha256()
    for part in identity:
        digest.update(part.encode() if isinstance(part, str) else _bytes(part.reshape(1, -1).double())[0])
    key = digest.digest()
    table = tables[key] = tables.pop(key) if key in tables else _Table(x1)  # the latest goes last
    if len(tables) > _MOST_TABLES:
        del tables[next(iter(tables))]
    return table.block(compute, x1, x2)


def _bytes(rows: Tensor) -> list[memoryview]:
    return [row.data for row in rows.detach().cpu().contiguous().numpy()]
