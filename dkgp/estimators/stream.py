"""The rows of a model that `partial_fit` began, kept as they came, and when they call for a new fit."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.data.kept import joined_noise
from dkgp.estimators.reading import AnyEncoder, Given
from dkgp.posteriors.recorded import is_censoring
from dkgp.tables import Encoder, Table, joining
from dkgp.tables.fields import Category, Quantity, Vector
from dkgp.tables.labels import Labels

# A scheduled fit follows when the rows exceed those of the last by this factor. One on so many rows is the last.
_GROWTH, LAST_FIT_ROWS = 1.5, 2000
# The most fits between two scheduled ones.
_EXTRA_FITS = 5


@dataclass(frozen=True, eq=False)
class Stream:
    """Rows that are not encoded, since later ones may change the encoding. It never changes.

    Attributes:
        fitted: Those of the last fit.
        later: Those of each call since.
        scheduled: The number of rows in the last scheduled fit.
        extra: The number of fits since that one.
    """

    fitted: Given
    later: tuple[Given, ...]
    scheduled: int
    extra: int = 0

    @classmethod
    def of(cls, rows: Given) -> Self | None:
        """Return the stream after a scheduled fit to some rows, or `None` if that fit was the last."""
        return cls(_joined([rows]), (), len(rows.y)) if len(rows.y) < LAST_FIT_ROWS else None

    def plus(self, rows: Given, encoder: AnyEncoder) -> Self:
        """Return the stream with a copy of more rows, whose columns the model's `encoder` puts in order."""
        if isinstance(encoder, Encoder) and isinstance(rows.table, Table):
            rows = rows._replace(table=Table(encoder._match(rows.table, "the model"), rows.table.rows))
        if rows.noise is not None:  # noise variances and censoring codes cannot be joined later
            joined_noise([self.fitted, *self.later, rows])
        return replace(self, later=(*self.later, _joined([rows])))

    def whole(self) -> Given:
        """Return all the rows. If only some have a known noise variance, that of the others is NaN."""
        return _joined([self.fitted, *self.later])

    def after_fit(self, whole: Given) -> Self | None:
        """Return the stream that follows a fit to its `whole`, or `None` if that fit was the last."""
        return self.of(whole) if self._has_grown else type(self)(whole, (), self.scheduled, self.extra + 1)

    def is_due(self, encoder: AnyEncoder, labels: bool) -> bool:
        """Return whether the latest rows call for a fit. `labels` says that the targets are classes."""
        return self._has_grown or (self.extra < _EXTRA_FITS and self._shows_more(encoder, labels))

    @cached_property
    def _has_grown(self) -> bool:
        return sum(len(rows.y) for rows in (self.fitted, *self.later)) > _GROWTH * self.scheduled

    def _shows_more(self, encoder: AnyEncoder, labels: bool) -> bool:
        """Return whether the latest rows have something that the last fit could not allow for."""
        old, new = self.fitted, self.later[-1]
        if (
            not torch.isin(new.y, old.y).all()
            if labels
            else any(map(_begins_to_vary, old.y.T.numpy(), new.y.T.numpy()))
        ):
            return True
        if is_censoring(new.noise) and not is_censoring(old.noise):
            return True
        if not (isinstance(encoder, Encoder) and isinstance(old.table, Table) and isinstance(new.table, Table)):
            return False
        for field, before, cells in zip(encoder.fields, old.table.columns, new.table.columns, strict=True):
            if isinstance(field, Quantity):
                values = field.read(cells)
                found = (np.isnan(values).any() and not field.has_gaps) or _begins_to_vary(field.read(before), values)
            elif isinstance(field, Vector):
                found = bool(cells.missing.any()) and not field.has_gaps
            elif isinstance(field, Category):
                found = (field.positions(cells) == len(field.levels)).any()
            else:  # a new group needs no new fit
                found = not isinstance(field, Labels) and not cells.missing.all()
            if found:
                return True
        return False

    def _to_state(self) -> dict[str, Any]:
        rows = self.whole()
        counts = {"fitted": len(self.fitted.y), "scheduled": self.scheduled, "extra": self.extra}
        weights = None if (rows.weights == 1).all() else rows.weights
        return {"table": joining.to_state(rows.table), "y": rows.y, "weights": weights, "noise": rows.noise} | counts

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        table, y, weights = joining.from_state(state["table"]), state["y"], state["weights"]
        rows = Dataset(y, y, torch.ones(len(y), dtype=torch.float64) if weights is None else weights, state["noise"])

        def part(mask: Tensor) -> Given:
            return Given(table.take(mask.numpy()), *rows.take(mask)[1:], None)

        first = torch.arange(table.rows) < state["fitted"]
        return cls(part(first), () if first.all() else (part(~first),), int(state["scheduled"]), int(state["extra"]))


def _joined(pieces: list[Given]) -> Given:
    y, weights = torch.cat([rows.y for rows in pieces]), torch.cat([rows.weights for rows in pieces])
    return Given(joining.joined([rows.table for rows in pieces]), y, weights, joined_noise(pieces), None)


def _begins_to_vary(old: np.ndarray, new: np.ndarray) -> bool:
    """Return whether the old values were all the same, and a new one differs. NaN does not count."""
    old, new = old[~np.isnan(old)], new[~np.isnan(new)]
    return bool((old == old[:1]).all() and not np.isin(new, old[:1]).all())
