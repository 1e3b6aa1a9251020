"""The rows of many tasks, and batches of equal shape that are drawn from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dkgp.kernels.summary import location_and_scale

# A batch's rows come from a run of at most this many of each task's, so that a draw costs no more for a large task.
_WINDOW = 1024


class Batch(NamedTuple):
    """Some rows of b tasks: inputs `(b, m, d)`, targets `(b, m)`, and which places hold a row and not padding."""

    x: Tensor
    y: Tensor
    present: Tensor


@dataclass(frozen=True, eq=False)
class Tasks:
    """All rows, task after task, and in a random order within each.

    Attributes:
        x: The inputs `(n, d)`.
        y: The targets `(n,)`, less `center` and divided by `scale`.
        sizes: Each task's number of rows `(t,)`, on the CPU.
        center: The median of the tasks' means.
        scale: The median of their standard deviations, so that no task with large units decides it.
    """

    x: Tensor
    y: Tensor
    sizes: Tensor
    center: Tensor
    scale: Tensor

    @classmethod
    def of(cls, x: Tensor, y: Tensor, sizes: Sequence[int], generator: torch.Generator) -> Self:
        """Return the tasks whose rows follow each other in x and y."""
        each = [location_and_scale(part, torch.ones_like(part)) for part in y.split(list(sizes))]
        means, spreads, varies = (torch.stack(parts) for parts in zip(*each, strict=True))
        scale = spreads[varies].quantile(0.5) if varies.any() else location_and_scale(y, torch.ones_like(y))[1]
        runs, center = torch.arange(len(y)).split(list(sizes)), means.quantile(0.5)
        order = torch.cat([run[torch.randperm(len(run), generator=generator)] for run in runs]).to(x.device)
        return cls(x[order], (y[order] - center) / scale, torch.tensor(sizes), center, scale)

    def draw(self, which: Tensor, most: int, generator: torch.Generator) -> Batch:
        """Return up to `most` different random rows of each of the tasks `which`, which may repeat. Padding is last."""
        sizes, starts = self.sizes[which, None], (self.sizes.cumsum(0) - self.sizes)[which, None]
        width = min(_WINDOW, int(sizes.max()))
        keys = torch.rand(len(which), width + 1, generator=generator, dtype=torch.float64)
        places = keys[:, 1:].where(torch.arange(width) < sizes, -1.0).topk(min(most, width)).indices
        rows = (starts + (places + (keys[:, :1] * sizes).long()) % sizes).to(self.x.device)
        return Batch(self.x[rows], self.y[rows], (places < sizes).to(self.x.device))
