"""Training rows as the caller gave them, and as a family gets them."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.runtime import ranks
from dkgp.tables import Encoder, Table
from dkgp.tables.images import ImageEncoder, Images


class Examples(NamedTuple):
    """Encoded rows of non-zero weight: x `(n, ...)`, y `(n, c)`, weights `(n,)` and known noise `(n, c)`."""

    x: Tensor
    y: Tensor
    weights: Tensor
    noise: Tensor | None

    def column(self, i: int, known: Tensor | None = None) -> Dataset:
        """One output's rows. New rows of a model whose noise is `known` have its mean."""
        noise = None if known is None else ranks.mean_row(known).expand(len(self.x))
        return Dataset(self.x, self.y[:, i].double(), self.weights, noise if self.noise is None else self.noise[:, i])

    def take(self, index: Any) -> Self:
        """Some of the rows."""
        return type(self)(*(None if part is None else part[index] for part in self))  # type: ignore[arg-type]

    def sample(self) -> Self:
        """Rows that stand for those of all ranks."""
        return type(self)(*ranks.sampled(self))

    def gather(self) -> Self:
        """The rows of all ranks."""
        return type(self)(*ranks.joined(self))


class Given(NamedTuple):
    """The same rows before encoding, and the targets' names or classes."""

    table: Table | Images
    y: Tensor
    weights: Tensor
    noise: Tensor | None
    targets: Any

    def encoded(self, encoder: Encoder | ImageEncoder, owner: str, device: torch.device) -> Examples:
        """As a family gets them."""
        x, noise = encoder.transform(self.table, owner), self.noise
        return Examples(
            x.to(device), self.y.to(device), self.weights.to(device), noise if noise is None else noise.to(device)
        )
