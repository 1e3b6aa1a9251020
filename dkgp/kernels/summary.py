"""The summary of the training data from which a kernel chooses its initial hyperparameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from dkgp._checks import listing, suggestion


@dataclass(frozen=True)
class Column:
    """Where one column of an input tensor came from.

    Attributes:
        position: The index of the caller's column. A category gives a column for each level, and a column of vectors
            one for each entry.
        name: The caller's name for it, if the table had names.
        kind: A number, the indicator of a level, the indicator of a missing cell, the code of a group's label, an
            entry of a vector, or one of a network's named inputs that holds integers.
        image: The shape of the image that it is a pixel of, if it is one. Of a named input, its shape at one position.
        is_date: Whether it is a date, as a number of days.
        is_monotone: Whether the function is known to be monotone in it.
    """

    position: int
    name: str | None = None
    kind: Literal["number", "level", "gap", "group", "entry", "token"] = "number"
    image: tuple[int, ...] | None = None
    is_date: bool = False
    is_monotone: bool = False


def column_label(column: Column) -> str:
    """Return how messages refer to the caller's column."""
    return f"column {column.position if column.name is None else repr(column.name)}"


def check_unread(kernel: torch.nn.Module | None, columns: Sequence[Column], index: int, role: str) -> None:
    """Refuse a kernel that asks for the column at an `index`, which has another `role`, such as the exposure."""
    own, count = columns[index], 1 + max(one.position for one in columns)
    for part in () if kernel is None else kernel.modules():
        if {own.name, own.position, own.position - count} & set(asked := getattr(part, "columns", None) or ()):
            raise ValueError(
                f"{type(part).__name__} asks for the columns {listing(list(asked))}, but {column_label(own)} "
                f"is the {role}, which no kernel sees. To use it as an input too, add a copy of it to X."
            )


def location_and_scale(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted mean and standard deviation over the rows, and whether the values vary at all.

    Values that differ by rounding alone do not vary. They say nothing about their own scale, so they
    get a generous one: their size, and at least 1.
    """
    share = weights / weights.sum()
    size = values.abs().amax(0)
    unit = torch.where(size > 0, size, 1.0)  # keeps the squares of very large or small numbers in range
    offsets = (values - values[0]) / unit
    shift = share @ offsets
    spread = (share @ (offsets - shift).square()).sqrt()
    varies = offsets.abs().amax(0) > 8 * torch.finfo(values.dtype).eps
    return values[0] + shift * unit, torch.where(varies, spread * unit, size.clamp_min(1)), varies


def by_channel(x: Tensor, weights: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """For each column of flat images, the mean and standard deviation of its whole channel."""
    channels = shape[0] if len(shape) > 2 else 1
    pixels = x.shape[1] // channels
    values = x.reshape(len(x), channels, pixels).mT.flatten(0, 1)
    center, scale, _ = location_and_scale(values, weights.repeat_interleave(pixels))
    return center.repeat_interleave(pixels), scale.repeat_interleave(pixels)


def vector_blocks(columns: Sequence[Column]) -> list[list[int]]:
    """The tensor columns of each of the caller's columns of vectors."""
    found: dict[int, list[int]] = {}
    for i, column in enumerate(columns):
        if column.kind == "entry":
            found.setdefault(column.position, []).append(i)
    return list(found.values())


@dataclass(frozen=True, eq=False)
class DataSummary:
    """Training rows with their locations and scales, in the caller's units.

    Attributes:
        x: Inputs `(n, d)`.
        y: Targets `(n,)`.
        weights: Row weights `(n,)`.
        columns: The origin of each input column.
        center: Column means `(d,)`.
        scale: Column standard deviations `(d,)`; 1 for indicators. For images, both are by channel. It is infinite for
            a group's codes, so that whatever standardises the columns, such as a linear mean, sees only zeros there.
            A vector's entries all have the root of their total variance, so that together they weigh as one column.
        varies: Which columns are not constant, `(d,)`.
        standardize: Whether things without units see standardised data.
        intercept: Whether the model has a mean that can absorb a shift of the origin.
        heavy_tails: Whether `spread` allows for columns that are mostly still, with rare large values.
        isotropic: Whether the columns are the axes of one space, and so share a lengthscale.
        periods: The periods that other kernels have already, each after the position of its column.
    """

    x: Tensor
    y: Tensor
    weights: Tensor
    columns: tuple[Column, ...]
    center: Tensor
    scale: Tensor
    varies: Tensor
    standardize: bool = True
    intercept: bool = True
    heavy_tails: bool = False
    isotropic: bool = False
    periods: tuple[tuple[int, float], ...] = ()

    @classmethod
    def of(
        cls,
        x: Tensor,
        y: Tensor,
        weights: Tensor,
        columns: Sequence[Column] | None = None,
        standardize: bool = True,
        intercept: bool = True,
    ) -> Self:
        """Summarise rows. Without `columns`, each column is a nameless number."""
        columns = tuple(columns or (Column(position) for position in range(x.shape[1])))
        center, scale, varies = location_and_scale(x, weights)
        if columns and columns[0].image:
            center, scale = by_channel(x, weights, columns[0].image)
        for block in vector_blocks(columns):
            live = scale[block][varies[block]]
            scale[block] = live.max() * (live / live.max()).norm() if len(live) else scale[block].max()
        is_number = torch.tensor([column.kind in ("number", "entry") for column in columns], device=x.device)
        is_group = torch.tensor([column.kind == "group" for column in columns], device=x.device)
        scale = torch.where(is_number, scale, 1.0).masked_fill(is_group, torch.inf)
        return cls(x, y, weights, columns, center, scale, varies, standardize, intercept)

    @property
    def image(self) -> tuple[int, ...] | None:
        """The shape of one image, if the columns make up whole images; otherwise `None`."""
        shape = self.columns[0].image
        return shape if shape and math.prod(shape) == len(self.columns) else None

    @property
    def is_one_vector(self) -> bool:
        """Whether the columns are the entries of one vector."""
        return [len(block) for block in vector_blocks(self.columns)] == [len(self.columns)]

    @property
    def dimension(self) -> int:
        """How many of the caller's columns vary; at least 1."""
        live = zip(self.columns, self.varies.tolist(), strict=True)
        return max(1, len({column.position for column, varies in live if varies}))

    @property
    def spread(self) -> Tensor:
        """The columns' scales `(d,)`. With `heavy_tails`, widened to match a normal's fourth moment."""
        if not self.heavy_tails or self.image:
            return self.scale
        kurtosis = (self.weights / self.weights.sum()) @ ((self.x - self.center) / self.scale) ** 4
        for block in vector_blocks(self.columns):
            kurtosis[block] = 3.0
        return self.scale * (kurtosis / 3).clamp_min(1) ** 0.25

    def select(self, index: Tensor) -> Self:
        """The summary of some columns."""
        return replace(
            self,
            x=self.x[:, index],
            columns=tuple(self.columns[i] for i in index.tolist()),
            center=self.center[index],
            scale=self.scale[index],
            varies=self.varies[index],
        )

    @property
    def outline(self) -> tuple[dict[str, int], int]:
        """The positions of the caller's columns by name, and how many there are."""
        names = {column.name: column.position for column in self.columns if column.name is not None}
        return names, 1 + max(column.position for column in self.columns)

    def locate(self, wanted: Sequence[int | str], owner: str) -> Tensor:
        """The tensor columns that hold the caller's columns, given by name or by position."""
        outline, index = self.outline, []
        for key in wanted:
            position = position_of(key, *outline, owner)
            index += [i for i, c in enumerate(self.columns) if c.position == position and c.kind != "gap"]
        return torch.tensor(index, device=self.x.device)


def position_of(key: int | str, names: dict[str, int], count: int, owner: str) -> int:
    """The position, among `count` columns with these names, of the one that a kernel asks for."""
    if isinstance(key, str) and not names:
        raise ValueError(
            f"{owner} asks for the column {key!r}, but its inputs have no column names. "
            "Pass X as a data frame, or give columns by position."
        )
    if isinstance(key, str) and key not in names:
        raise ValueError(
            f"{owner} asks for the column {key!r}, but X has {listing(list(names))}." + suggestion(key, names)
        )
    position = names[key] if isinstance(key, str) else key
    if not -count <= position < count:
        raise ValueError(f"{owner} asks for column {key}, but X has columns 0 to {count - 1}.")
    return position % count
