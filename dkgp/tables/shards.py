"""One encoder for a table whose rows are spread over ranks."""

from dataclasses import replace
from typing import Any

import numpy as np

from dkgp.runtime import ranks
from dkgp.tables.cells import Cells, Table, gaps_in
from dkgp.tables.encoder import Encoder
from dkgp.tables.fields import Quantity, Vector
from dkgp.tables.joining import joined_digits, joined_values
from dkgp.tables.labels import Labels, codes

# Each rank sends a sample of about this many rows, and a row for each label unless a column has more than this many.
_SAMPLE_ROWS, _MOST_LEVELS = 2000, 10_000


def common_encoder(table: Table | None, weights: np.ndarray, kernel: Any = None) -> Encoder:
    """Fit the encoder that all ranks agree on, as if to all their rows. A rank with no rows passes `None`."""
    samples = [one for one in ranks.gathered(table and _representative_rows(table)) if one]
    names, rows = samples[0].names, sum(one.rows for one in samples)
    columns = zip(*(_in_order(one, names) for one in samples), strict=True)
    encoder = Encoder.fit(Table([_joined(parts) for parts in columns], rows, names), np.ones(rows), kernel)
    sums, fields = {}, list(encoder.fields)
    for i, cells in enumerate(_in_order(table, names) if table else ()):
        if isinstance(field := fields[i], Quantity | Vector):
            present = ~gaps_in(values := field.read(cells))
            sums[i] = weights[present] @ values[present], weights[present].sum(), (~present).sum()
    each = [one for one in ranks.gathered(sums) if one]
    for i, field in enumerate(fields):
        if isinstance(field, Quantity | Vector):
            total, weight, gaps = (np.sum(parts, 0) for parts in zip(*(one[i] for one in each), strict=True))
            fields[i] = replace(field, fill=(total / weight).tolist(), has_gaps=bool(gaps))
        elif isinstance(field, Labels):
            own = np.unique(codes(_in_order(table, names)[i])) if table else np.zeros(0)
            fields[i] = Labels(len(np.unique(np.concatenate(ranks.gathered(own)))))
    return replace(encoder, fields=fields)


def _in_order(table: Table, names: list[object] | None) -> list[Cells]:
    if names is None or table.names is None:
        return table.columns
    return [table.columns[table.names.index(name)] for name in names]


def _representative_rows(table: Table) -> Table:
    """Sample a table's rows, keeping one for each label, and for each column one in which it has a value."""
    kept = np.zeros(table.rows, dtype=bool)
    kept[:: 1 + table.rows // _SAMPLE_ROWS] = True
    for cells in table.columns:
        kept[cells.missing.argmin()] = True
        last = {label: row for row, label in enumerate(cells.values)} if cells.values.dtype == object else {}
        if len(last) <= _MOST_LEVELS:
            kept[list(last.values())] = True
    return table.take(kept)


def _joined(parts: tuple[Cells, ...]) -> Cells:
    """Concatenate the ranks' parts of a column, which may be empty on one, or have only number-like labels."""
    telling = [part for part in parts if not part.missing.all()] or [parts[0]]
    kinds = {part.kind for part in telling}
    if len(kinds) > 1 and kinds & {"date", "duration", "vector"}:
        raise ValueError(f"{parts[0].label} holds {' and '.join(sorted(kinds))} values on different ranks. Convert it.")
    if kinds & {"category", "mixed"}:
        values = np.concatenate([np.where(part.missing, None, part.values.astype(object)) for part in parts])  # type: ignore[call-overload]
        return replace(telling[0], kind="category" if "category" in kinds else "mixed", values=values, digits=None)
    return replace(telling[0], values=joined_values(parts, telling), digits=joined_digits(parts))
