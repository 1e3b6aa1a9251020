"""Sums and agreement over the shards of a data set."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from torch import Tensor

from dkgp.runtime import ranks

T = TypeVar("T")


def sharded(distributed: bool) -> AbstractContextManager[None]:
    """Return a block in which, if `distributed`, each process holds one shard of every data set."""
    return ranks.sharing(distributed)


class Sharded:
    """The base of data that may be one shard of several. All processes must call each method together.

    In one process every method is the identity, so one piece of code serves both cases.
    """

    __slots__ = ()

    @property
    def n_shards(self) -> int:
        """The number of processes that hold rows: 1 unless the fit is distributed."""
        return ranks.size()

    @property
    def shard(self) -> int:
        """The index of this process's shard."""
        return ranks.rank()

    @property
    def portion(self) -> float:
        """This shard's share of the rows in the present training step."""
        return ranks.portion()

    def reduce(self, *tensors: Tensor) -> None:
        """Replace each of the `tensors`, a statistic of this shard's rows, by its sum over all shards."""
        ranks.add_up(*tensors)

    def total(self, *numbers: float) -> list[float]:
        """Return the sum over all shards of each of a few `numbers`."""
        return ranks.summed(*numbers)

    def collect(self, value: T) -> list[T]:
        """Return each shard's `value`, in their order."""
        return ranks.gathered(value)

    def once(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process alone, as if there were no other, and return its result in all."""
        return ranks.first(work)
