"""Inputs whose rows are arrays: images, and anything else with more than one dimension."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import check_finite, looks_channels_last
from dkgp.kernels.summary import Column
from dkgp.tables.array_rows import ArrayRows
from dkgp.tables.cells import Table, as_array, mixes_cells, require_room, split_columns
from dkgp.tables.named import Named, is_named, read_named


@dataclass(frozen=True, eq=False)
class Images(ArrayRows):
    """A batch of images `(n, ...)`. They keep their dtype, since float64 could take eight times the memory."""


Inputs = Table | Images | Named


def read_inputs(data: Any) -> Inputs:
    """Named inputs if the data is a dict of them, images if it has three dimensions or more, and otherwise a table."""
    if isinstance(data, Named) or is_named(data):
        return data if isinstance(data, Named) else read_named(data)
    first = data[0] if isinstance(data, list | tuple) and data else None
    nested = isinstance(first, list | tuple) and first and isinstance(first[0], list | tuple | np.ndarray)
    nested = nested and not mixes_cells(first)
    if not (getattr(data, "ndim", 0) > 2 or getattr(first, "ndim", 0) > 1 or nested):
        return split_columns(data)
    array = as_array(data, "X")[0]
    if array.dtype.kind not in "biuf":
        raise TypeError(f"X has shape {array.shape}, so it must hold numbers, not {array.dtype}. Convert it.")
    if looks_channels_last(array.shape[1:]):
        raise ValueError(
            f"X has shape {array.shape}, which looks channels-last, but images must be (n, channels, height, "
            "width). Pass X.transpose(0, 3, 1, 2), or for a tensor X.permute(0, 3, 1, 2)."
        )
    usable = array.dtype in (np.uint8, np.int64, np.float32, np.float64)
    copied = not (usable and array.flags.c_contiguous and array.flags.writeable)
    size = array.size * (2 + copied * (array.itemsize if usable else 8))  # checking for NaN takes two bytes a number
    require_room(size, f"Reading X, of shape {array.shape},", "Pass fewer or smaller images.")
    values = torch.from_numpy(np.require(array, None if usable else np.float64, ["C", "W"]))
    check_finite("X", values)
    return Images(values)


@dataclass(frozen=True)
class ImageEncoder:
    """The encoder of images, which checks that later ones are shaped like those of training.

    Attributes:
        shape: The shape of one image.
        flat: Whether each image becomes a float64 row with a column for each pixel and channel.
    """

    shape: tuple[int, ...]
    flat: bool = False

    @property
    def n_features(self) -> int:
        """The size of X's second dimension, as scikit-learn counts features."""
        return self.shape[0]

    def layout(self) -> tuple[list[str], list[Column]]:
        """The columns' names and origins. Only flat images have any."""
        labels = [f"pixel {list(index)}" for index in np.ndindex(self.shape)] if self.flat else []
        return labels, [Column(i, image=self.shape) for i in range(len(labels))]

    def transform(self, images: Inputs, owner: str) -> Tensor:
        """The tensor `(n, *shape)`, or its flat form. `owner` is named in messages."""
        if not isinstance(images, Images) or images.shape[1:] != self.shape:
            raise ValueError(
                f"X has shape {images.shape}, but {owner} was fitted with rows of shape {self.shape}. "
                f"Pass (n, {', '.join(map(str, self.shape))}); for one row, X[None]."
            )
        if not self.flat:
            return images.values
        what = f"Flattening X, of shape {images.shape}, to float64 for {owner}"
        require_room(16 * images.values.numel(), what, "Pass fewer or smaller images, or use a deep kernel estimator.")
        return images.values.flatten(1).to(torch.float64, copy=True)
