"""Inputs that are a dict of tensors, such as a tokenizer's, whose rows may be padded to any length."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import check_finite, listing
from dkgp.kernels.summary import Column
from dkgp.networks.pooled import MASK, apart, right_padded
from dkgp.tables.array_rows import ArrayRows
from dkgp.tables.cells import as_array
from dkgp.tables.vectors import is_vector


@dataclass(frozen=True)
class NamedEncoder:
    """The encoder of named inputs, which checks that later ones are like those of training.

    Attributes:
        keys: The inputs' names, sorted.
        shapes: The shape of each at one position: `[]` for an input `(n, length)`.
        are_whole: Which of them are integers.
    """

    keys: list[str]
    shapes: list[list[int]]
    are_whole: list[bool]

    @property
    def n_features(self) -> int:
        """The number of inputs."""
        return len(self.keys)

    def layout(self) -> tuple[list[str], list[Column]]:
        """The name and the form of each input."""
        each = enumerate(zip(self.keys, self.shapes, self.are_whole, strict=True))
        return self.keys, [Column(i, key, "token" if whole else "number", (*shape,)) for i, (key, shape, whole) in each]

    def transform(self, inputs: Any, owner: str) -> Tensor:
        """The tensor `(n, length, width)`. `owner` is named in messages."""
        if not isinstance(inputs, Named) or (inputs.form.keys, inputs.form.shapes) != (self.keys, self.shapes):
            found = f"has {inputs.form}" if isinstance(inputs, Named) else "is no dict"
            raise ValueError(
                f"X {found}, but {owner} was fitted with a dict of {self}. Prepare it as in training, with the same "
                "tokenizer or processor."
            )
        return inputs.values

    def __str__(self) -> str:
        sizes = (", ".join(map(str, ["n", "length", *shape])) for shape in self.shapes)
        return " and ".join(f"{key!r} ({size})" for key, size in zip(self.keys, sizes, strict=True))


@dataclass(frozen=True, eq=False)
class Named(ArrayRows):
    """Named inputs side by side, `(n, length, width)`. Any padding is zeros, and comes last."""

    form: NamedEncoder

    def as_dict(self) -> dict[str, Tensor]:
        """The inputs by name, as `read_named` takes them."""
        each = zip(self.form.keys, apart(self.values, self.form.shapes), self.form.are_whole, strict=True)
        return {key: (part.long() if whole else part).contiguous() for key, part, whole in each}


def is_named(data: Any) -> bool:
    """Whether data is a dict of a network's inputs, and not one of a table's columns."""
    if not isinstance(data, Mapping):
        return False
    nested = (isinstance(one, list | tuple) and one and is_vector(one[0]) for one in data.values())
    return not isinstance(data, dict) or any(nested) or any(getattr(one, "ndim", 0) > 1 for one in data.values())


def read_named(data: Mapping[str, Any]) -> Named:
    """Put a dict of tensors, arrays or nested lists side by side. All must start with the shape `(n, length)`."""
    parts = {key: _tensor(key, data[key]) for key in sorted(data)}
    if len({part.shape[:2] for part in parts.values()}) != 1 or any(part.ndim < 2 for part in parts.values()):
        raise ValueError(
            f"X's inputs have the shapes { ({key: tuple(part.shape) for key, part in parts.items()}) }, but all must "
            "start with the same (rows, length). Tokenize a list of texts, even for one, and drop any other entries, "
            "such as labels. If X is a table, pass a data frame."
        )
    form = NamedEncoder(
        list(parts),
        [list(part.shape[2:]) for part in parts.values()],
        [not part.is_floating_point() for part in parts.values()],
    )
    dtype = torch.long if all(form.are_whole) else torch.float64
    dtype = parts[form.keys[0]].dtype if len(parts) == 1 and not form.are_whole[0] else dtype
    values = torch.cat([part[..., None].flatten(2).to(dtype) for part in parts.values()], 2)
    check_finite("X", values)
    if MASK in parts and values.numel():
        if parts[MASK].ndim != 2:
            raise ValueError(f"X[{MASK!r}] has shape {tuple(parts[MASK].shape)}. Pass one of shape (rows, length).")
        values = right_padded(values, parts[MASK] != 0)[0]
    return Named(values, form)


def _tensor(key: str, value: Any) -> Tensor:
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        if len({len(row) if is_vector(row) else None for row in value}) > 1:
            raise ValueError(f"X[{key!r}] has rows of unequal lengths. Call the tokenizer with padding=True.")
        value = list(value)
    array = as_array(value, f"X[{key!r}]")[0]
    if array.dtype.kind not in "biuf":
        raise TypeError(f"X[{key!r}] must hold numbers, not {array.dtype}. Convert or drop it.")
    return torch.tensor(array.astype(np.int64) if array.dtype.kind != "f" else array)


def joined_named(pieces: Sequence[Named]) -> Named:
    """Return the rows of several calls, padded to the longest."""
    lengths, form = sorted({piece.shape[1] for piece in pieces}), pieces[0].form
    if len(lengths) > 1 and MASK not in form.keys:
        raise ValueError(f"X's rows have had the lengths {listing(lengths)}, and no {MASK!r}. Pass that input too.")
    padded = [torch.nn.functional.pad(one.values, (0, 0, 0, lengths[-1] - one.shape[1])) for one in pieces]
    return Named(torch.cat(padded), form)
