"""Raw rows on which a file is compared with its model: near the data, far from it, with gaps, and with every level."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from dkgp.serving.columns import LARGEST_LABEL, Inputs, spellings
from dkgp.tables import Encoder
from dkgp.tables.cells import Cells, Table
from dkgp.tables.fields import Category, Quantity, Vector
from dkgp.tables.labels import Labels

_MIXED_ROWS, _FAR_ROWS, _SPELLINGS = 80, 8, 24
# How far a row may be moved, in ranges of its columns.
_REACHES = 0.5, 3.0, 30.0
_KINDS: dict[type, str] = {Category: "category", Vector: "vector"}


class Probes:
    """Makes rows as a matrix of numbers, in which a category's cell is a position among its `labels`.

    A vector has a column for each entry.

    Args:
        inputs: The file's inputs.
        known: Encoded rows from within the data.
    """

    def __init__(self, inputs: Inputs, known: Tensor) -> None:
        self._inputs, self._random = inputs, np.random.default_rng(0)
        self._known, self._labels = known.detach().cpu().double().flatten(1).numpy(), {}
        # The matrix's column for each of the caller's, or its columns for a vector.
        self._places: list[Any] = []
        if isinstance(encoder := inputs.encoder, Encoder):
            origins = np.array([-1 if one.kind == "gap" else one.position for one in encoder.layout()[1]])
            own = [self._known[:, origins == i] for i in range(encoder.n_features)]
            end = 0
            for i, field in enumerate(encoder.fields):
                start, end = end, end + (len(field.fill) if isinstance(field, Vector) else 1)
                self._places.append(slice(start, end) if isinstance(field, Vector) else start)
                if isinstance(field, Category):
                    others = [*spellings(field)[:_SPELLINGS], f" {field.levels[0]} ", None, "a level that is new"]
                    self._labels[start] = np.array(list(dict.fromkeys([*field.levels, *others])), dtype=object)
                    own[i] = own[i].argmax(1)
                elif isinstance(field, Labels):  # a hash is not a label
                    own[i] = np.where(np.abs(own[i]) < LARGEST_LABEL, own[i], 0)
            self._known = np.column_stack(own).astype(float)

    def groups(self) -> Iterator[np.ndarray]:
        """Yield sets of rows. The first is from within the data. A model may refuse some others, as for their range."""
        known, required = self._known, [self._places[i] for i in self._inputs.required]
        yield known
        mixed = self._mixed(max([_MIXED_ROWS, *map(len, self._labels.values())]))
        for i, labels in self._labels.items():
            mixed[:, i] = self._random.permutation(len(mixed)) % len(labels)
        yield mixed
        numbers = [i for i in range(known.shape[1]) if i not in self._labels and i not in required]
        spans = np.ptp(known[:, numbers], axis=0)
        for reach in _REACHES:
            far = self._mixed(_FAR_ROWS)
            far[:, numbers] += reach * np.where(spans > 0, spans, 1) * self._random.normal(size=far[:, numbers].shape)
            yield far
        if isinstance(self._inputs.encoder, Encoder) and numbers:
            gaps = self._mixed(min(len(numbers), _MIXED_ROWS) + 1)
            gaps[np.arange(len(numbers)) % (len(gaps) - 1), numbers] = gaps[-1, numbers] = np.nan
            for place in filter(lambda place: isinstance(place, slice), self._places):
                gaps[np.isnan(gaps[:, place.start]), place] = np.nan  # a vector is missing as a whole, or not at all
                gaps[~np.isnan(gaps[:, place.start]), place] = known[0, place]
            yield gaps
        if required:
            scaled = self._mixed(_FAR_ROWS)
            scaled[:, required] *= self._random.integers(2, 30, (_FAR_ROWS, 1))
            yield scaled

    def _mixed(self, count: int) -> np.ndarray:
        """Return rows in which each cell comes from one of the known rows."""
        picks = self._random.integers(len(self._known), size=(count, self._known.shape[1]))
        return np.take_along_axis(self._known, picks, 0)

    def _column(self, rows: np.ndarray, i: int) -> np.ndarray:
        values, labels = rows[:, (place := self._places[i])], self._labels
        return labels[place][values.astype(int)] if isinstance(place, int) and place in labels else values.copy()

    def for_model(self, rows: np.ndarray) -> Any:
        """Return rows as the estimator takes them."""
        if not isinstance(encoder := self._inputs.encoder, Encoder):
            return rows.reshape(-1, *encoder.shape)
        columns = []
        for i, field in enumerate(encoder.fields):
            kind: Any = field.kind if isinstance(field, Quantity) else _KINDS.get(type(field), "number")
            columns.append(Cells(f"Column {i}", kind, self._column(rows, i), getattr(field, "zoned", False)))
        return Table(columns, len(rows), encoder.names)

    def for_file(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return rows as onnxruntime takes them."""
        if (names := self._inputs.names) is None:
            return {"X": rows.reshape(-1, *getattr(self._inputs.encoder, "shape", rows.shape[1:]))}
        columns = (self._column(rows, i) for i in range(len(names)))
        filled = (np.array([c or "" for c in one], dtype=object) if one.dtype == object else one for one in columns)
        return dict(zip(names, filled, strict=True))
