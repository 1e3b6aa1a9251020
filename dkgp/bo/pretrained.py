"""A pretrained regressor as a surrogate. It sees points as its tasks' rows were: with real labels, and in raw units."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from dkgp._checks import listing, suggestion
from dkgp.bo.levels import Levels
from dkgp.bo.space import Space
from dkgp.estimators.pretrained import PretrainedRegressor
from dkgp.tables import Encoder, Table
from dkgp.tables.cells import Cells, read_table
from dkgp.tables.fields import Category, Empty, Quantity


def dimensions_for(model: PretrainedRegressor, space: Space) -> list[str | None]:
    """Return the dimension for each of the tasks' columns, or `None` for one that the model ignores."""
    if not isinstance(encoder := model.prior.encoder, Encoder):
        raise ValueError("surrogate was pretrained on images, but a search needs columns. Pretrain it on tables.")
    if encoder.names in (None, [str(i) for i in range(encoder.n_features)]):
        if len(space.names) != encoder.n_features:
            raise ValueError(
                f"space has {len(space.names)} dimension(s), but the surrogate was pretrained on {encoder.n_features} "
                "column(s). Give a dimension for each, in the same order."
            )
        return list(space.names)
    pairs = list(zip(encoder.names or (), encoder.fields, strict=True))
    absent = [name for name, field in pairs if name not in space.dimensions and not isinstance(field, Empty)]
    extra = [name for name in space.names if name not in dict(pairs)]
    if absent:
        raise ValueError(
            f"space lacks {listing(absent)}, which the surrogate was pretrained on. Add a dimension for each; a list "
            f"of one value holds it fixed.{suggestion(absent[0], extra)}"
        )
    if extra:
        raise ValueError(
            f"space has {listing(extra)}, which the surrogate's tasks lacked. Drop that, or pretrain on it too."
        )
    return [name if name in space.dimensions else None for name, _ in pairs]


def check(model: PretrainedRegressor, space: Space) -> None:
    """Refuse a space whose dimensions are not the columns of the model's tasks."""
    for name, field in zip(dimensions_for(model, space), model.prior.encoder.fields, strict=True):  # type: ignore[union-attr]
        one = space.dimensions.get(name or "")
        if isinstance(field, Category) and one is not None and not np.isfinite(one.size):
            raise ValueError(f"space[{name!r}] is a range, but the surrogate's tasks had labels there. List them.")
        if isinstance(field, Quantity) and isinstance(one, Levels):
            field.read(_cells(f"space[{name!r}]", one.levels))


def table(model: PretrainedRegressor, space: Space, codes: Tensor) -> Table:
    """Return the rows for some codes. An inactive dimension is a missing cell."""
    columns, encoder = [], model.prior.encoder
    assert isinstance(encoder, Encoder)
    for name, field in zip(dimensions_for(model, space), encoder.fields, strict=True):
        if name is None:
            columns.append(Cells("", "number", np.zeros(len(codes))))
            continue
        one, column = space.known[name], codes[:, space.names.index(name)].detach()
        if isinstance(one, Levels):
            columns.append(_cells(name, one.values(column.round())))
        else:
            numbers = one.unclamped(column)
            columns.append(
                Cells(name, "number", (one.nearest(numbers) if isinstance(field, Category) else numbers).numpy())
            )
    return Table(columns, len(codes), encoder.names)


def encoding(model: PretrainedRegressor, space: Space) -> Callable[[Tensor], Tensor]:
    """Return `model.encode` as a function of codes that is differentiable in the numbers."""
    names, encoder = dimensions_for(model, space), model._encoder
    assert isinstance(encoder, Encoder)
    numbers = [
        (i, space.names.index(name), one)
        for i, column in enumerate(encoder.layout()[1])
        if column.kind == "number" and isinstance(encoder.fields[column.position], Quantity)
        if not isinstance(one := space.known[name := names[column.position] or ""], Levels)
    ]

    def encode(codes: Tensor) -> Tensor:
        encoded = model.encode(table(model, space, codes))
        for i, position, one in numbers:
            column = codes[:, position].to(encoded)
            encoded[:, i] = one.unclamped(column.nan_to_num(0.5)).where(~column.isnan(), encoded[:, i].detach())
        return encoded

    return encode


def _cells(label: str, values: list[object]) -> Cells:
    return replace(
        read_table(np.fromiter(values, dtype=object, count=len(values))[:, None], "X").columns[0], label=label
    )
