"""The encoder, which turns a table into a tensor in the same way at every call."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import listing, suggestion
from dkgp._warnings import warn
from dkgp.exceptions import DataWarning
from dkgp.kernels.group import label_positions, positions_read
from dkgp.kernels.nodes import node_kernels
from dkgp.kernels.summary import Column
from dkgp.kernels.tanimoto import count_positions
from dkgp.tables.cells import Cells, Table, composed, gaps_in, require_room
from dkgp.tables.fields import Category, Field, Nodes, Quantity, Vector, infer
from dkgp.tables.images import Images, Inputs
from dkgp.tables.labels import Labels, codes

# How many copies of the encoded table a fit holds at its peak, and how many a prediction does.
_COPIES_TO_FIT, _COPIES_TO_PREDICT = 6, 3


@dataclass(frozen=True)
class Encoder:
    """Turns tables into float64 tensors. Columns keep their order, and indicators of missing cells come last.

    Attributes:
        fields: What each of the caller's columns is.
        names: Their names, if the training table had any.
    """

    fields: list[Field | Labels]
    names: list[str] | None

    @classmethod
    def fit(cls, table: Table, weights: np.ndarray, kernel: Any = None) -> Self:
        """Learn each column's kind, levels and fill from the training rows. A `kernel` names groups and counts."""
        names = None if table.names is None else [str(name) for name in table.names]
        outline = {name: i for i, name in enumerate(names or ())}, len(table.columns)
        groups, counts, fields = label_positions(kernel, *outline), count_positions(kernel, *outline), []
        for position, cells in enumerate(table.columns):
            found = Labels.of(cells) if position in groups else infer(cells, position in counts)
            if isinstance(found, Quantity | Vector):
                values = found.read(cells)
                present = ~gaps_in(values)
                fill = np.average(values[present], 0, weights[present]).tolist()
                found = replace(found, fill=fill, has_gaps=not present.all())
            fields.append(found)
        encoder = cls(fields, names)
        encoder._require_room(table.columns, _COPIES_TO_FIT, "Fitting")
        return encoder

    def with_nodes(self, kernel: Any) -> Self:
        """Mark the columns in which the kernel reads a graph's nodes. If it names none, those are all the numbers."""
        outline = {name: i for i, name in enumerate(self.names or ())}, self.n_features
        named = {position for part in node_kernels(kernel) for position in positions_read(part, *outline)}
        marks = (type(field) is Quantity and (i in named or not named) for i, field in enumerate(self.fields))
        fields = [Nodes(**vars(field)) if mark else field for field, mark in zip(self.fields, marks, strict=True)]
        return replace(self, fields=fields)

    @property
    def n_features(self) -> int:
        """How many columns the caller's table has."""
        return len(self.fields)

    def layout(self) -> tuple[list[str], list[Column]]:
        """The name and the origin of each column of the tensor."""
        main, gaps = [], []
        for position, found in enumerate(self.fields):
            name = None if self.names is None else self.names[position]
            stem = f"x{position}" if name is None else name
            if isinstance(found, Category):
                levels = ("(missing)" if level is None else level for level in found.levels)
                main += [(f"{stem}={level}", Column(position, name, "level")) for level in levels]
            elif isinstance(found, Vector):
                main += [(f"{stem}[{i}]", Column(position, name, "entry")) for i in range(len(found.fill))]
            else:
                column = Column(position, name, "group" if isinstance(found, Labels) else "number")
                main.append((stem, replace(column, is_date=isinstance(found, Quantity) and found.kind == "date")))
            if isinstance(found, Quantity | Vector) and found.has_gaps:
                gaps.append((f"{stem}=(missing)", Column(position, name, "gap")))
        return [label for label, _ in main + gaps], [column for _, column in main + gaps]

    def transform(self, table: Inputs, owner: str) -> Tensor:
        """The tensor `(n, d)` of a table with the training columns. `owner` is named in messages."""
        if not isinstance(table, Table):
            problem = f"has shape {table.shape}" if isinstance(table, Images) else "is a dict"
            raise ValueError(f"X {problem}, but {owner} was fitted with a 2D table. Pass one like it.")
        columns, widths = self._match(table, owner), self._widths()
        self._require_room(columns, _COPIES_TO_PREDICT, "Encoding")
        starts = np.cumsum([0, *widths])
        encoded, gap = np.zeros((table.rows, self._width())), starts[-1]
        for found, cells, start, stop in zip(self.fields, columns, starts[:-1], starts[1:], strict=True):
            if isinstance(found, Labels):
                encoded[:, start] = codes(cells)
                continue
            cells.check_rounding()
            if isinstance(found, Category):
                found.write(cells, encoded[:, start:stop])
            elif isinstance(found, Quantity | Vector):
                values = found.read(cells)
                missing = gaps_in(values)
                encoded[:, start:stop] = values.reshape(table.rows, stop - start)
                encoded[missing, start:stop] = found.fill
                if found.has_gaps:
                    encoded[:, gap], gap = missing, gap + 1
                elif missing.any():
                    warn(
                        f"{cells.label} is missing (NaN) in {missing.sum()} row(s), but never was in training. Its "
                        "mean is used there, and those rows' intervals do not allow for the guess.",
                        DataWarning,
                    )
        return torch.from_numpy(encoded)

    def _widths(self) -> list[int]:
        return [
            len(found.levels) if isinstance(found, Category) else len(found.fill) if isinstance(found, Vector) else 1
            for found in self.fields
        ]

    def _width(self) -> int:
        return sum(self._widths()) + sum(getattr(found, "has_gaps", False) for found in self.fields)

    def _require_room(self, columns: list[Cells], copies: int, action: str) -> None:
        """Refuse a table whose tensor would not fit, and name the category that is to blame, if one is."""
        levels, widest = max(zip(self._widths(), columns, strict=True), key=lambda pair: pair[0])
        rows, remedy = len(widest.values), "Pass fewer rows or columns."
        if widest.kind == "vector":
            remedy = f"{widest.label} has vectors of {levels:,} entries. Pass fewer rows, or shorter vectors."
        elif levels > 1 and 2 * levels >= self._width() / sum(width > 1 for width in self._widths()):
            remedy = (
                f"{widest.label} has {levels:,} levels, and each is a column. Drop it, merge its rarer levels, "
                "describe them by a few numbers, or pass fewer rows."
            )
        require_room(8 * copies * rows * self._width(), f"{action} {rows:,} rows of {self._width():,} columns", remedy)

    def _match(self, table: Table, owner: str) -> list[Cells]:
        """The table's columns in the training order: by name if both have names, and otherwise by position."""
        if self.names is not None and table.names is not None:
            given = dict(zip(map(str, table.names), table.columns, strict=True))
            alike = {composed(name): cells for name, cells in given.items()}
            given |= {n: alike[composed(n)] for n in self.names if n not in given and composed(n) in alike}
            if absent := [name for name in self.names if name not in given]:
                unused = [name for name in given if name not in self.names]
                raise ValueError(
                    f"X lacks the column(s) {listing(absent)}, which {owner} was fitted with. "
                    f"Add or rename them.{suggestion(absent[0], unused)}"
                )
            return [given[name] for name in self.names]
        if len(table.columns) != len(self.fields):
            raise ValueError(
                f"X has {len(table.columns)} features, but {owner} is expecting {len(self.fields)} features as "
                "input. Pass the columns that it was fitted with."
            )
        if self.names is not None and self.names != [str(i) for i in range(len(self.names))]:
            warn(
                f"X does not have valid feature names, but {owner} was fitted with feature names. "
                f"Its columns are taken to be {listing(self.names)}, in that order.",
                DataWarning,
            )
        return table.columns
