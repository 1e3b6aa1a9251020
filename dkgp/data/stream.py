"""The caller's tensors or loader, as batches that can be read again."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import check_finite, listing, off_mps
from dkgp.data.sharded import Sharded
from dkgp.networks import inputs
from dkgp.networks.inputs import Inputs
from dkgp.runtime import ranks
from dkgp.storage import digest

LABEL_KEYS = ("labels", "label")


class Batch(NamedTuple):
    """Rows in the caller's units, with any weights `(n,)` and known noise variances `(n, c)`."""

    x: Inputs
    y: Tensor
    weights: Tensor | None = None
    noise: Tensor | None = None

    def take(self, index: Any) -> "Batch":
        """Return the rows that an index chooses."""
        weights, noise = (None if part is None else part[index] for part in self[2:])
        return Batch(inputs.take(self.x, index), self.y[index], weights, noise)


class Data(Sharded):
    """Batches from a `Batch`, a pair `(x, y)`, a dict with labels, or an iterable of either.

    Args:
        name: The argument's name, for messages.
        shard: Whether these are one rank's rows of several, and so may be none. Such a rank borrows a row of weight 0.

    Attributes:
        borrowed: Whether this rank has borrowed such a row.
    """

    def __init__(self, source: Any, name: str = "data", shard: bool = False) -> None:
        self._name, self.borrowed = name, False
        if isinstance(source, Batch | Mapping) or _is_pair(source):
            source = [source]
        elif isinstance(source, torch.utils.data.Dataset) and not isinstance(source, Iterable):
            source = torch.utils.data.DataLoader(source, batch_size=256)
        elif not isinstance(source, Iterable) or hasattr(source, "__array__") or isinstance(source, str):
            raise TypeError(f"{name} must be a pair (x, y) or a DataLoader of them, not a {type(source).__name__}.")
        self._source = list(source) if isinstance(source, Iterator) else source
        if shard and ranks.active():
            own = next((batch.take([0]) for batch in map(self._read, self._source) if len(batch.y)), None)
            other = next((one for one in ranks.gathered(own) if one), None)
            if other and not own:
                self._source, self.borrowed = [other._replace(weights=other.y.new_zeros(1, dtype=torch.float64))], True
        self.first = next(iter(self))

    def __iter__(self) -> Iterator[Batch]:
        empty = True
        for item in self._source:
            if len((batch := self._read(item)).y):
                empty = False
                yield batch
        if empty:
            raise ValueError(
                f"{self._name} is empty: it gave no rows. Pass some, from a source that can be read again."
            )

    @cached_property
    def _counts(self) -> list[int]:
        return ranks.gathered(0 if self.borrowed else sum(len(batch.y) for batch in self))

    @property
    def n_rows(self) -> int:
        """The number of rows on all ranks, counted by reading them."""
        return sum(self._counts)

    def sample(self, count: int) -> list[Batch]:
        """Return the inputs and targets of that many rows of all ranks, chosen at random."""
        chosen, done, found = torch.zeros(self.n_rows, dtype=torch.bool), sum(self._counts[: ranks.rank()]), []
        chosen[torch.randperm(self.n_rows, generator=torch.Generator().manual_seed(0))[:count]] = True
        for batch in () if self.borrowed else self:
            found.append(Batch(*batch.take(chosen[done : (done := done + len(batch.y))])[:2]))
        return list(Data(itertools.chain(*ranks.gathered(found))).chunks(lambda _: 2 * count))

    def pooled(self) -> "Data":
        """Return a sample of the validation rows of all ranks. Where every rank has the same, they count once."""
        targets = digest([] if self.borrowed else [torch.cat([batch.y for batch in self])])
        same = len(set(ranks.gathered((targets, digest(inputs.tensors(self.first.x)))))) == 1
        return self if same else Data(iter(self.sample(ranks.SAMPLE_ROWS)))

    def chunks(self, size: Callable[[Inputs], int]) -> Iterator[Batch]:
        """Yield the rows in batches of up to `size(x)`, since a loader's may be too large or wastefully small."""
        waiting: list[Batch] = []
        for batch in self:
            most = size(batch.x)
            if waiting and (_form(batch) != _form(waiting[0]) or sum(len(b.y) for b in (*waiting, batch)) > most):
                yield _joined(waiting)
                waiting = []
            if len(batch.y) > most // 2:
                count = -(-len(batch.y) // most)
                yield from (
                    batch.take(slice(i * len(batch.y) // count, (i + 1) * len(batch.y) // count)) for i in range(count)
                )
            else:
                waiting.append(batch)
        if waiting:
            yield _joined(waiting)

    def _read(self, item: Any) -> Batch:
        if isinstance(item, Batch):
            return item
        if isinstance(item, Mapping):
            if (key := next((key for key in LABEL_KEYS if key in item), None)) is None:
                raise ValueError(f"{self._name} has the keys {listing(list(item))}, and no 'labels'. Pass (inputs, y).")
            item = item, item[key]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise TypeError(f"Each batch of {self._name} must be a pair (x, y), or a dict with 'labels'.")
        x, y = read_inputs(item[0]), _tensor("y", item[1])
        if any(part.shape[:1] != y.shape[:1] or not part.ndim for part in inputs.tensors(x)):
            raise ValueError(
                f"x has shape {inputs.shape(x)} and y {tuple(y.shape)}. Give them the same number of rows."
            )
        check_finite("y", y)
        return Batch(inputs.each(Tensor.detach, x), y.detach())


class Batches(Sharded):
    """Tuples of tensors in batches: a loader's own, or those that `cut` makes of a tuple of whole tensors."""

    def __init__(self, source: Any, cut: Callable[[int], Iterable[slice]]) -> None:
        self._source, self._cut = source, cut

    def __iter__(self) -> Iterator[Sequence[Tensor]]:
        if isinstance(source := self._source, tuple | list) and isinstance(source[0], Tensor):
            return ([tensor[part] for tensor in source] for part in self._cut(len(source[0])))
        return iter(source)


def read_inputs(x: Any) -> Inputs:
    """Return the inputs as a tensor, or as a dict of tensors without any labels."""
    if not isinstance(x, Mapping):
        return _tensor("x", x)
    return {key: _tensor(f"x[{key!r}]", value) for key, value in x.items() if key not in LABEL_KEYS}


def _tensor(name: str, value: Any) -> Tensor:
    try:
        return off_mps(value) if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a tensor or an array of numbers: {error}") from None


def _is_pair(source: Any) -> bool:
    """Return whether a source is `(x, y)`, and not a list of two batches."""
    return (
        isinstance(source, tuple | list)
        and len(source) == 2
        and (hasattr(source[1], "__array__") or hasattr(source[0], "__array__") or isinstance(source, tuple))
    )


def _form(batch: Batch) -> Any:
    return [(part.shape[1:], part.dtype) for part in (*inputs.tensors(batch.x), batch.y)]


def _joined(batches: list[Batch]) -> Batch:
    """Concatenate batches. Only a loader gives several, and so they have neither weights nor noise."""
    if len(batches) == 1:
        return batches[0]
    xs: list[Any] = [batch.x for batch in batches]
    x = torch.cat(xs) if isinstance(xs[0], Tensor) else {key: torch.cat([one[key] for one in xs]) for key in xs[0]}
    return Batch(x, torch.cat([batch.y for batch in batches]))
