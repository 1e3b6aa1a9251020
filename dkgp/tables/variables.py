"""A table's columns one at a time, in their own units, so that a plot can vary them."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dkgp.tables.cells import Cells, Table
from dkgp.tables.encoder import Encoder
from dkgp.tables.fields import Category, Quantity, Vector
from dkgp.tables.labels import Labels, labels

# A plot shows no more than this many of a column's groups: those with the most rows.
_MOST_GROUPS = 30


@dataclass(frozen=True, eq=False)
class Variable:
    """One of the caller's columns, for plotting.

    Attributes:
        cells: Its values: numbers, days, vectors, or for a category the levels that the model knows.
        levels: A category's levels; `None` for any other column.
        is_exposure: Whether it is a model's exposure, which must stay positive, and whole if it counts trials.
        fidelities: If it is a model's fidelity, the only values that it may have, from the lowest.
    """

    name: str
    cells: Cells
    levels: list[Any] | None = None
    is_exposure: bool = False
    fidelities: list[float] | None = None

    @property
    def is_vector(self) -> bool:
        """Whether it is a column of vectors, which can be held or shuffled, but has no axis."""
        return self.cells.kind == "vector"

    @property
    def typical(self) -> Any:
        """The median, the commonest level, the highest fidelity, or the row's vector that is nearest their mean."""
        if self.fidelities:
            return self.fidelities[-1]
        values = self.cells.values
        if self.levels is not None:
            return Counter(values).most_common(1)[0][0]
        if self.is_vector:
            present = values if self.cells.missing.all() else values[~self.cells.missing]
            return present[np.square(present - present.mean(0)).sum(1).argmin()]
        present = np.sort(values[~np.isnan(values)])
        return present[len(present) // 2] if len(present) else np.nan

    def grid(self, count: int, margin: float = 0.0) -> np.ndarray:
        """All levels, or evenly spaced numbers over its range and that share of it beyond each end."""
        self._require_axis()
        if self.levels is not None:
            return np.array(self.levels, dtype=object)
        if self.fidelities:
            return np.array(self.fidelities)
        if self.cells.missing.all():
            return np.array([np.nan])
        low, high = np.nanmin(self.cells.values), np.nanmax(self.cells.values)
        if self.is_exposure:
            grid = np.linspace(low, high, count)
            return grid.round() if (self.cells.values % 1 == 0).all() else grid
        return np.linspace(low - margin * (high - low), high + margin * (high - low), count)

    def holding(self, values: Any) -> Self:
        """Return a copy of the column with other values."""
        return replace(self, cells=replace(self.cells, values=np.array(values, dtype=self.cells.values.dtype)))

    def places(self) -> np.ndarray:
        """The values' coordinates on a plot's axis: numbers, dates, or the indices of levels."""
        self._require_axis()
        values = self.cells.values
        if self.levels is not None:
            place = {level: i for i, level in enumerate(self.levels)}
            return np.array([place.get(value, np.nan) for value in values])
        if self.cells.kind == "date":
            return (values * 86_400).round().astype("timedelta64[s]") + np.datetime64("1970-01-01")
        return values

    def _require_axis(self) -> None:
        if self.is_vector:
            raise ValueError(
                f"Column {self.name!r} holds vectors, which have no axis to draw along. Name another column, or see "
                "how much it matters with plot.relevance."
            )


def variables(encoder: Encoder, table: Table, owner: str) -> list[Variable]:
    """Split a table into variables, in the training order of columns."""
    found = []
    for i, (field, cells) in enumerate(zip(encoder.fields, encoder._match(table, owner), strict=True)):
        name = encoder.names[i] if encoder.names else f"x{i}"
        if isinstance(field, Category):
            known = np.array([*field.levels, "(unseen)"], dtype=object)
            values = known[field.positions(cells)]
            found.append(Variable(name, Cells(cells.label, "category", values), list(field.levels)))
        elif isinstance(field, Labels):
            values = np.array(labels(cells), dtype=object)
            shown = [label for label, _ in Counter(values).most_common(_MOST_GROUPS)]
            found.append(Variable(name, Cells(cells.label, "category", values), shown))
        elif isinstance(field, Vector):
            found.append(Variable(name, Cells(cells.label, "vector", field.read(cells))))
        elif isinstance(field, Quantity):
            found.append(Variable(name, Cells(cells.label, field.kind, field.read(cells), field.zoned)))
        else:
            found.append(Variable(name, Cells(cells.label, "number", np.full(table.rows, np.nan))))
    return found


def table_of(columns: list[Variable]) -> Table:
    """Join variables into a table that an estimator's methods take."""
    return Table([one.cells for one in columns], len(columns[0].cells.values), [one.name for one in columns])
