"""From the caller's tasks to one table, and from their encoder to a new task's."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import listing, suggestion
from dkgp._warnings import quietly, warn
from dkgp.estimators.reading import AnyEncoder
from dkgp.exceptions import DataWarning
from dkgp.runtime import ranks
from dkgp.tables import Encoder, Table, read_targets
from dkgp.tables.cells import Cells, composed
from dkgp.tables.fields import Category, Empty, Quantity, Vector, level_of
from dkgp.tables.images import ImageEncoder, Images, read_inputs
from dkgp.tables.joining import joined
from dkgp.tables.named import Named
from dkgp.tables.targets import check_indexes

_FORM = "Pass a list of pairs, as in [(X1, y1), (X2, y2)]."
OWNER = "the pretrained model"


class TaskRows(NamedTuple):
    """The encoded rows of all tasks, one task after another."""

    encoder: AnyEncoder
    x: Tensor
    y: Tensor
    sizes: list[int]


def read_tasks(tasks: Any) -> TaskRows:
    """Check the tasks, and encode them as one table. A category that only names the tasks is ignored."""
    named = _named(tasks)
    given, targets = zip(*(_read(name, task) for name, task in named.items()), strict=True)
    first = next(iter(named))
    tables = [_like(table, given[0], name, first) for name, table in zip(named, given, strict=True)]
    whole, sizes, y = joined(tables), [table.rows for table in tables], torch.cat(targets)
    if (y == y[0]).all():
        raise ValueError(f"y is {y[0].item():g} in every row of every task, so there is nothing to learn. Check y.")
    if isinstance(whole, Images):
        images = ImageEncoder(whole.shape[1:], flat=True)
        return TaskRows(images, images.transform(whole, OWNER), y, sizes)
    assert isinstance(whole, Table)
    for position, cells in enumerate(whole.columns):
        _check_kinds(cells.label, {name: one.columns[position] for name, one in zip(named, tables, strict=True)})
    labels = {i for i, cells in enumerate(whole.columns) if _names_tasks(cells, sizes)}
    blank = Cells("", "number", np.zeros(whole.rows))
    whole = replace(whole, columns=[blank if i in labels else cells for i, cells in enumerate(whole.columns)])
    encoder = Encoder.fit(whole, np.ones(whole.rows))
    encoder = replace(encoder, fields=[Empty() if i in labels else one for i, one in enumerate(encoder.fields)])
    return TaskRows(encoder, encoder.transform(whole, OWNER), y, sizes)


def _named(tasks: Any) -> dict[str, Any]:
    """Return each task under the name by which messages refer to it."""
    if not isinstance(tasks, Iterable) or isinstance(tasks, str) or hasattr(tasks, "shape"):
        raise TypeError(f"tasks cannot be a {type(tasks).__name__}. {_FORM}")
    named = {f"tasks[{key!r}]": one for key, one in (tasks.items() if isinstance(tasks, Mapping) else enumerate(tasks))}
    for name, task in named.items():
        if not isinstance(task, tuple | list) or len(task) != 2:
            found = f"has {len(task)} items" if isinstance(task, tuple | list) else f"is a {type(task).__name__}"
            raise TypeError(f"{name} {found}, and not a pair (X, y). {_FORM}")
    if len(named) < 2:
        raise ValueError(
            f"tasks has {'only one task' if named else 'no task'}, but pretraining needs at least two, to see how "
            f"tasks differ and to hold one out. {_FORM} For one task alone, use GPRegressor or DeepKernelRegressor."
        )
    return named


def _read(name: str, task: Any) -> tuple[Table | Images, Tensor]:
    X, y = task
    try:
        if isinstance(table := read_inputs(X), Named):
            raise TypeError("X is a dict of a network's inputs. Embed the rows, and pass a column of vectors.")
        if 0 in table.shape:
            raise ValueError(f"X has no {'columns' if table.rows else 'rows'}. Drop that task.")
        if y is None:
            raise ValueError("y is None. Every task needs its targets.")
        for cells in table.columns if isinstance(table, Table) else ():
            if cells.kind == "number":
                Quantity("number", []).read(cells)  # refuses infinity, while the row's number is still the task's own
        check_indexes(X, y=y)
        values = read_targets(y, table.rows, None, False)[0]
        if values.shape[1] != 1:
            raise ValueError(f"y has {values.shape[1]} outputs, but a pretrained model has one. Pretrain one for each.")
    except (ValueError, TypeError) as error:
        raise type(error)(f"In {name}: {error}") from None
    return table, values[:, 0]


def _like(table: Any, model: Any, name: str, first: str) -> Any:
    """Return a task's table with its columns in the order of the first task's, or say how they differ."""
    start, remedy = f"The columns of {name} differ from those of {first}: it", "All tasks need the same columns."
    if table.names is not None and model.names is not None:
        own = {composed(str(key)): cells for key, cells in zip(table.names, table.columns, strict=True)}
        wanted = [composed(str(key)) for key in model.names]
        if problem := _difference(list(own), wanted):
            raise ValueError(f"{start} {problem} {remedy}")
        return Table([own[key] for key in wanted], table.rows, model.names)
    if table.shape[1:] != model.shape[1:]:
        raise ValueError(f"{start} has {_form(table)}, and not {_form(model)}. {remedy}")
    if (table.names is None) != (model.names is None):
        raise ValueError(
            f"Of {first} and {name}, one has named columns and the other has not, so they cannot be matched. Pass "
            "every task as a data frame, or every task as an array."
        )
    return table


def _form(table: Table | Images) -> str:
    return f"{table.shape[1]} column(s)" if isinstance(table, Table) else f"rows of shape {table.shape[1:]}"


def _difference(names: list[str], wanted: list[str]) -> str:
    absent, extra = [one for one in wanted if one not in names], [one for one in names if one not in wanted]
    parts = [f"lacks {listing(absent)}"] * bool(absent) + [f"has the extra {listing(extra)}"] * bool(extra)
    return f"{' and '.join(parts)}.{suggestion(absent[0], extra) if absent else ''}" if parts else ""


def _check_kinds(label: str, parts: dict[str, Cells]) -> None:
    """Refuse a column that holds one kind of quantity in one task, and another kind or words in another."""
    kinds: dict[str, str] = {}
    for name, cells in parts.items():
        if not cells.missing.all():
            kinds.setdefault("label" if _holds_words(cells) else cells.kind, name)
    if len(found := [pair for pair in kinds.items() if pair[0] not in ("mixed", "category")]) > 1:
        (kind, name), (other, other_name) = found[:2]
        raise ValueError(
            f"{label} holds {kind}s in {name}, but {other}s in {other_name}. Give it one type in all tasks."
        )


def _holds_words(cells: Cells) -> bool:
    """Whether the cells are text with no digit in it, which can be neither numbers nor dates."""
    texts = cells.values[~cells.missing] if cells.values.dtype == object else [0]
    return all(isinstance(cell, str) and not any(map(str.isdigit, cell)) for cell in texts)


def _names_tasks(cells: Cells, sizes: list[int]) -> bool:
    """Whether a column of labels has one for each task. A network would learn the tasks by heart from it."""
    if cells.kind != "category" and not (cells.kind == "mixed" and all(isinstance(one, str) for one in cells.values)):
        return False
    each = [set(part) for part in np.split(cells.values, np.cumsum(sizes)[:-1])]
    return all(len(labels) == 1 for labels in each) and len(set().union(*each)) == len(each)


def extended(encoder: AnyEncoder, table: Table | Images | Named | None) -> AnyEncoder:
    """Return the tasks' encoder, with any levels and gaps that are new in a task's rows on any rank."""
    if not isinstance(encoder, Encoder):
        return encoder
    news = [one for one in ranks.gathered(_news(encoder, table) if isinstance(table, Table) else None) if one]
    fields = list(encoder.fields)
    for position, field in enumerate(fields):
        found = set().union(*(one[1][position] for one in news))
        if isinstance(field, Category):
            fields[position] = Category(field.levels + sorted(found, key=lambda level: (level is None, level)))
        elif isinstance(field, Quantity | Vector) and found:
            fields[position] = replace(field, has_gaps=True)
    return replace(encoder, fields=fields, names=encoder.names or (news[0][0] if news else None))


def _news(encoder: Encoder, table: Table) -> tuple[list[str] | None, list[set[Any]]]:
    """Return the table's names; and each column's new levels, or `None` among them if it has gaps."""
    names = None if table.names is None else [str(name) for name in table.names]
    if names and encoder.names and (problem := _difference(*([*map(composed, one)] for one in (names, encoder.names)))):
        raise ValueError(f"The columns of X differ from the tasks': it {problem} Pass the columns that they had.")
    with quietly():  # encoding the rows will say it again, if it is still so
        pairs = list(zip(encoder.fields, encoder._match(table, OWNER), strict=True))
        found = [_new_in(field, cells) for field, cells in pairs]
    for field, cells in pairs:
        if isinstance(field, Empty) and len(set(cells.values[~cells.missing])) > 1:
            warn(
                f"{cells.label} varies, but is ignored, since it varied within none of the tasks. If it names tasks, "
                "fit each by itself. Otherwise pretrain on tasks in which it varies.",
                DataWarning,
            )
    return names, found


def _new_in(field: Any, cells: Cells) -> set[Any]:
    if isinstance(field, Category):
        return {composed(level_of(cell)) for cell in cells.values[field.positions(cells) == len(field.levels)]}
    return {None} if isinstance(field, Quantity | Vector) and np.isnan(field.read(cells)).any() else set()
