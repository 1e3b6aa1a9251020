"""Minibatches without end, from a place that can be saved and found again."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from dkgp._state import random_state, redirected, restore_random_state
from dkgp.runtime import ranks


class Batches(ABC):
    """An endless source of minibatches from one rank's rows.

    Attributes:
        rows: The number of rows in its data, or else a number in proportion to that.
    """

    rows: int

    @abstractmethod
    def __next__(self) -> Sequence[Any]: ...

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return the position in the data, for a checkpoint."""

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None:
        """Go back to what `state` gave. That may move the random stream."""


class Shuffled(Batches):
    """Batches of tensors, in a new order each epoch. A short last batch is left out: batch norm needs rows.

    `size` is that of the average rank. Each one's is in proportion to its rows, so their epochs end together.
    """

    def __init__(self, tensors: Sequence[Tensor], size: int, seed: int) -> None:
        self._tensors, self.rows = tensors, len(tensors[0])
        self._size = max(min(2, size), round(size * ranks.size() * self.rows / ranks.count(self.rows)))
        self._generator = torch.Generator().manual_seed(seed)
        self._shuffle()

    def _shuffle(self) -> None:
        self._before, self._taken = self._generator.get_state(), 0
        self._order = torch.randperm(self.rows, generator=self._generator).to(self._tensors[0].device)

    def __next__(self) -> Sequence[Any]:
        if self._taken == max(1, self.rows // self._size):
            self._shuffle()
        rows = self._order[self._taken * self._size : (self._taken + 1) * self._size]
        self._taken += 1
        return [tensor[rows.to(tensor.device)] for tensor in self._tensors]

    def state(self) -> dict[str, Any]:
        return {"generator": self._before, "taken": self._taken}

    def restore(self, state: dict[str, Any]) -> None:
        self._generator.set_state(state["generator"].cpu())
        self._shuffle()
        self._taken = state["taken"]


class Repeated(Batches):
    """A loader's batches, epoch after epoch. A place is found by reading its epoch again with the same draws."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader, self._epoch, self._taken = loader, -1, 0
        self._batches: Iterator[Any] = iter(())
        self._before: dict[str, Any] = {}
        try:
            self.rows = len(loader) * (getattr(loader, "batch_size", None) or 1) if isinstance(loader, Sized) else 1
        except TypeError:  # a loader of a stream
            self.rows = 1
        if isinstance(sampler := getattr(loader, "sampler", None), Sized) and getattr(loader, "batch_size", None):
            self.rows = len(sampler) if self.rows else 0  # it may drop its only batch

    def known(self) -> list[Any]:
        """Return what identifies the rows without reading them: the sizes, and any indices and tensors."""
        found, dataset = [self.rows, getattr(self._loader, "batch_size", 0)], getattr(self._loader, "dataset", None)
        while isinstance(dataset, torch.utils.data.Subset):
            found, dataset = [*found, torch.as_tensor(dataset.indices)], dataset.dataset
        return [*found, *getattr(dataset, "tensors", ())]

    @property
    def _generators(self) -> list[torch.Generator]:
        owners = self._loader, getattr(self._loader, "sampler", None)
        return [found for owner in owners if isinstance(found := getattr(owner, "generator", None), torch.Generator)]

    def _begin(self, epoch: int) -> None:
        if hasattr(sampler := getattr(self._loader, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        self._before = {"global": random_state(), "own": [one.get_state() for one in self._generators]}
        self._batches, self._epoch, self._taken = iter(self._loader), epoch, 0

    @redirected()
    def __next__(self) -> Sequence[Any]:
        if (batch := next(self._batches, None)) is None:
            self._begin(self._epoch + 1)
            if (batch := next(self._batches, None)) is None:
                raise ValueError("data gave no batches. Pass a DataLoader that has rows and can be read again.")
        self._taken += 1
        return batch if isinstance(batch, tuple | list) else (batch,)

    def state(self) -> dict[str, Any]:
        return self._before | {"epoch": self._epoch, "taken": self._taken}

    @redirected()
    def restore(self, state: dict[str, Any]) -> None:
        if state["epoch"] >= 0:
            restore_random_state(state["global"])
            for generator, saved in zip(self._generators, state["own"], strict=True):
                generator.set_state(saved)
            self._begin(state["epoch"])
            for _ in range(state["taken"]):
                next(self)
