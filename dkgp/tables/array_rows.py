"""What images and named inputs share: their rows are the first axis of one tensor."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class ArrayRows:
    """Rows that are arrays, `(n, ...)`, with the part of a `Table`'s interface that needs no columns."""

    values: Tensor
    names = None

    @property
    def rows(self) -> int:
        """The number of rows."""
        return len(self.values)

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch's shape, `(n, ...)`."""
        return tuple(self.values.shape)

    def take(self, mask: np.ndarray) -> Self:
        """The rows where the mask is true."""
        return self if mask.all() else replace(self, values=self.values[torch.from_numpy(mask)])
