"""Rows that a fitted model keeps, and to which it can add."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from dkgp.data.dataset import Dataset

# Added rows are joined into blocks of up to this many, so adding never copies more.
_BLOCK_ROWS = 1024


@dataclass(frozen=True, eq=False)
class KeptRows:
    """Rows in their order of arrival. It never changes, and shares its blocks with those that are made from it.

    Attributes:
        blocks: The rows, with targets `(k, c)`.
        fitted: How many of them, from the first, the solver was given.
    """

    blocks: tuple[Dataset, ...]
    fitted: int

    @classmethod
    def of(cls, rows: Dataset) -> Self:
        """Keep the rows of a fit, without copying them."""
        return cls((rows,), len(rows.x))

    def plus(self, rows: Dataset) -> Self:
        """Return these rows and some more."""
        if len(self.blocks[-1].x) + len(rows.x) > _BLOCK_ROWS:
            return type(self)((*self.blocks, rows), self.fitted)
        return type(self)((*self.blocks[:-1], _joined((self.blocks[-1], rows))), self.fitted)

    def whole(self) -> Dataset:
        """Return all the rows. If only some have a known noise variance, that of the others is NaN."""
        return _joined(self.blocks)

    def _to_state(self) -> dict[str, Any]:
        rows = self.whole()
        return rows._asdict() | {"weights": None if (rows.weights == 1).all() else rows.weights, "fitted": self.fitted}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        x, y, weights, noise = (state[name] for name in Dataset._fields)
        weights = x.new_ones(len(x)) if weights is None else weights
        if not (x.ndim == y.ndim == 2 and weights.shape == x.shape[:1] == y.shape[:1]):
            raise ValueError("the training rows' inputs, targets and weights differ in number")
        if noise is not None and noise.shape != y.shape:
            raise ValueError("the training rows' noise variances are not shaped like their targets")
        return cls((Dataset(x, y, weights, noise),), int(state["fitted"]))


def joined_noise(blocks: Any) -> Tensor | None:
    """Return the known `noise` of several blocks of rows, with NaN for those that have none; or `None` if none has.

    If it holds censoring codes, which are integers, the rows that have none are exact.
    """
    kinds = {rows.noise.dtype for rows in blocks if rows.noise is not None}
    if not kinds:
        return None
    if len({kind.is_floating_point for kind in kinds}) > 1:
        raise ValueError(
            "censored cannot be combined with a noise_variance for each row, which other rows had. Drop one."
        )
    blank = math.nan if (kind := kinds.pop()).is_floating_point else 0
    each = (torch.full_like(rows.y, blank, dtype=kind) if rows.noise is None else rows.noise for rows in blocks)
    return torch.cat(list(each))


def _joined(blocks: tuple[Dataset, ...]) -> Dataset:
    if len(blocks) == 1:
        return blocks[0]
    x, y, weights = (torch.cat([getattr(rows, name) for rows in blocks]) for name in ("x", "y", "weights"))
    return Dataset(x, y, weights, joined_noise(blocks))
