"""Computing a network's NNGP kernel and NTK on any number of rows, in bounded memory, with or without gradients.

Rows go in blocks whose records fit in memory, and a block's pairs go in tiles that stay in cache. A large problem
keeps no graph: its tiles are overwritten as they go through the layers, and are computed again for a gradient.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._native import infinite_width
from dkgp.infinite.base import Covariance, Layer, Walk, across
from dkgp.linalg.assembly import assemble, tiles

_TILE_BYTES = {"cpu": 2**21}
_ACCELERATOR_TILE_BYTES = 2**27
_RECORD_NUMBERS = 2**24
# The most work that is done under autograd at once. Its graph holds about ten numbers for each unit.
_GRAPH_WORK = 2**21
# Below this much work, compiling the loops would take longer than it saves.
_COMPILED_WORK = 2**24
# The tensors of one pair's size that a layer may hold at once.
_TEMPORARIES = 10


class Needs(NamedTuple):
    """A network's cost: a pair's work in ReLU entries, a pair's pixel covariances, and a row's recorded numbers."""

    work: float
    entries: int
    recorded: int


class _Rows(NamedTuple):
    """A block of rows: their pixels and sides, each `(k, h, 1, w, 1, batch, n)`, and diagonal kernels `(batch, n)`."""

    records: list[Tensor]
    own: list[Tensor]


@dataclass(frozen=True)
class Limit:
    """Computes the infinite-width kernels of a checked network, for inputs of one shape.

    Attributes:
        net: The network.
        shape: `(channels, height, width)` of an input.
        scales: The weight and bias variances of its layers.
        tangent: Whether to give the tangent kernel after the NNGP kernel.
    """

    net: Layer
    shape: tuple[int, ...]
    scales: tuple[tuple[float, float], ...]
    tangent: bool

    @cached_property
    def needs(self) -> Needs:
        """The network's cost, measured by a pass with no rows."""
        pixels = _as_pixels(torch.zeros(*self.shape, 0, dtype=torch.float64, device="cpu"))
        walk = Walk(self.scales, self.tangent, True, None)
        self._through(pixels, pixels, walk)
        entries = math.prod(self.shape[1:]) ** (1 + self.net.needs_crossed(False))
        return Needs(max(walk.work, entries), entries, sum(one.shape[:5].numel() for one in (pixels, *walk.records)))

    def __call__(self, x1: Tensor, x2: Tensor | None, scales: Tensor | None = None) -> list[Tensor]:
        """Compute the kernels `(batch, n, m)` of rows `(batch, n, d)`. `scales` `(layers, 2)` override the net's."""
        pairs = math.prod(_size(x1, x2))
        linalg.require_memory(
            x1.element_size() * (pairs * (1 + self.tangent) + _TEMPORARIES * self.needs.entries + self.needs.recorded),
            x1.device,
            f"The kernel of {pairs:,} pair(s) of inputs, each with {self.needs.entries:,} pixel covariance(s),",
            "Use fewer rows or smaller images. Pooling compares all pairs of pixels, and so does Attention.",
        )
        scales = x1.new_tensor(self.scales) if scales is None else scales.to(x1)
        with torch.autocast(x1.device.type, enabled=False):
            if pairs * self.needs.work <= _GRAPH_WORK:
                return self.compute(x1, x2, scales)
            if x2 is not None and not (x1.requires_grad or x2.requires_grad) and torch.equal(x1, x2):
                x2 = None
            return list(_Recomputed.apply(self, x1, x2, scales))

    def compute(self, x1: Tensor, x2: Tensor | None, scales: Tensor, overwrite: bool = False) -> list[Tensor]:
        """The kernels under autograd, or with `overwrite` more quickly and with no gradient."""
        each = scales.tolist() if overwrite else [row.unbind() for row in scales.unbind()]
        tile_bytes = _TILE_BYTES.get(x1.device.type, _ACCELERATOR_TILE_BYTES)
        pairs = max(1, tile_bytes // x1.element_size() // self.needs.entries)
        size, most = _size(x1, x2), max(1, _RECORD_NUMBERS // self.needs.recorded)
        large = overwrite and x1.is_cpu and math.prod(size) * self.needs.work >= _COMPILED_WORK

        def walk(sides: Any = None) -> Walk:
            way = Walk(each, self.tangent, overwrite, sides)
            way.loops = infinite_width.loops(x1.dtype) if large and sides is not None else None
            return way

        def rows_of(x: Tensor) -> Callable[[slice, slice], _Rows]:
            return lambda batch, rows: self._alone(x[batch, rows], pairs, walk)

        def block(left: _Rows, right: _Rows) -> list[Tensor]:
            if left is right and left.own[0].shape[1] == 1:
                return [own[..., None] for own in left.own]
            return self._block(left, right, pairs, walk)

        if size[0] * max(size[1:]) <= most:
            left = self._alone(x1, pairs, walk)
            return block(left, left if x2 is None else self._alone(x2, pairs, walk))
        shape = most // max(size[1:]), most, most
        return assemble(rows_of(x1), rows_of(x1 if x2 is None else x2), block, size, shape, x2 is None)

    def _alone(self, x: Tensor, pairs: int, walk: Callable[[], Walk]) -> _Rows:
        """Pass each row through the network paired with itself, to record its variances."""
        rows = x.flatten(0, 1).T.contiguous() / math.sqrt(self.shape[0])
        pixels, pieces = _as_pixels(rows.unflatten(0, self.shape)), []
        for part in pixels.split(pairs, 5):
            own = self._through(part, part, way := walk())
            pieces.append([*way.records, *own])
        joined = [pixels, *(torch.cat(parts, -3) for parts in zip(*pieces, strict=True))]
        found = [part[..., 0, 0].unflatten(-1, x.shape[:2]) for part in joined]
        return _Rows(found[: -1 - self.tangent], found[-1 - self.tangent :])

    def _block(self, left: _Rows, right: _Rows, pairs: int, walk: Callable[[Any], Walk]) -> list[Tensor]:
        (batch, n), m, symmetric = left.own[0].shape, right.own[0].shape[1], left is right
        if m < min(n, 16):  # the columns are innermost, so they should be many
            return [matrix.mT for matrix in self._block(right, left, pairs, walk)]
        width = min(m, pairs, max(64, math.isqrt(pairs), pairs // max(1, n)))
        if symmetric and n * n > pairs:  # tiles on the diagonal are half wasted
            width = min(width, max(16, n // 10))
        width -= width % 16 if 16 < width < m else 0  # whole vector registers

        def columns(entries: slice, part: slice) -> list[Tensor]:
            return [record[..., entries, None, part].contiguous() for record in right.records]

        def rows(entries: slice, part: slice) -> list[Tensor]:
            return [record[..., entries, part, None] for record in left.records]

        def tile(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
            first = [record.mT for record in first] if first is second else first
            return self._through(first[0], second[0], walk(zip(first[1:], second[1:], strict=True)))

        most = pairs // max(1, n * m), pairs // max(1, width), width
        return assemble(rows, columns, tile, (batch, n, m), most, symmetric)

    def _through(self, left: Tensor, right: Tensor, walk: Walk) -> list[Tensor]:
        """Pass one tile through the network, from its rows' and columns' pixels to kernels `(batch, rows, columns)`."""
        crossed, walk.inputs = self.net.needs_crossed(False), left
        right = across(right) if crossed else right
        products = left[0] * right[0] if len(left) == 1 else torch.einsum("c...,c...->...", left, right)
        state = self.net.propagate(Covariance(products.contiguous(), None, crossed), walk, False)
        return [kernel.view(kernel.shape[4:]) for kernel in state[:2] if isinstance(kernel, Tensor)]


def _size(x1: Tensor, x2: Tensor | None) -> tuple[int, int, int]:
    return len(x1), x1.shape[1], (x1 if x2 is None else x2).shape[1]


def _as_pixels(images: Tensor) -> Tensor:
    """Images `(channels, h, w, n)` as a batch of n problems with one row each."""
    return images[:, :, None, :, None, :, None, None]


class _Recomputed(torch.autograd.Function):
    """Gradient checkpointing for the kernels: it keeps only the inputs, and recomputes a block at a time."""

    @staticmethod
    def forward(ctx: Any, limit: Limit, x1: Tensor, x2: Tensor | None, scales: Tensor) -> tuple[Tensor, ...]:
        ctx.limit = limit
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x1, x2, scales)
        return tuple(limit.compute(x1, x2, scales, overwrite=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (x1, x2, scales), again = ctx.saved_tensors, torch.is_grad_enabled()
        inputs = [x1, x1 if x2 is None else x2, scales]
        totals = [torch.zeros_like(tensor) if tensor.requires_grad else None for tensor in inputs]
        size, pairs = _size(x1, x2), max(1, int(_GRAPH_WORK / ctx.limit.needs.work))
        side = pairs // min(math.isqrt(pairs), *size[1:])
        for batch, columns, parts in tiles(size, (pairs // (size[1] * size[2]), side, side), x2 is None):
            for rows in parts:
                places, diagonal = [(batch, rows), (batch, columns), ...], x2 is None and rows == columns
                with torch.enable_grad():
                    pieces = [tensor[place] for tensor, place in zip(inputs, places, strict=True)]
                    values = ctx.limit.compute(pieces[0], None if diagonal else pieces[1], pieces[2])
                    mirrored = x2 is None and not diagonal
                    pulls = [
                        (value, grad[batch, rows, columns] + (grad[batch, columns, rows].mT if mirrored else 0))
                        for value, grad in zip(values, grads, strict=True)
                        if grad is not None
                    ]
                wanted = [i for i, piece in enumerate(pieces) if piece.requires_grad]
                outputs, weights = zip(*pulls, strict=True)
                options = {"create_graph": again, "materialize_grads": True}
                found = torch.autograd.grad(outputs, [pieces[i] for i in wanted], weights, **options)
                for i, part in zip(wanted, found, strict=True):
                    totals[i][places[i]] += part  # type: ignore[index]
        first, second, of_scales = totals
        if x2 is None and first is not None and second is not None:
            return None, first + second, None, of_scales
        return None, first, second, of_scales
