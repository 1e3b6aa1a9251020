"""The ONNX value of each torch tensor.

Values are tracked by storage, as torch keeps them. A view is then only a way to read a storage, and a write in place
shows in every view, so no operation that makes a view needs a translation. Every value is float64, whatever the
tensor's dtype: booleans are 0 and 1.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from dkgp.serving.graph import Graph


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def axes(self) -> list[int]:
        """The axes along which the place in the storage changes, from the slowest to the fastest."""
        moving = (i for i, size in enumerate(self.shape) if size > 1 and self.strides[i])
        return sorted(moving, key=lambda i: -self.strides[i])

    @property
    def sizes(self) -> list[int]:
        return [self.shape[i] for i in self.axes]

    @property
    def is_dense(self) -> bool:
        """Whether it covers a stretch of the storage, with no gaps."""
        sizes = self.sizes
        return all(self.strides[axis] == math.prod(sizes[i + 1 :]) for i, axis in enumerate(self.axes))


def _length(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _is_whole(tensor: Tensor) -> bool:
    layout = _Layout.of(tensor)
    return layout.is_dense and math.prod(layout.sizes) == tensor.numel() == _length(tensor)


class Values:
    """The values in a `graph` of the tensors that depend on its input. Any other tensor is a constant."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # For each storage, its value by layout. That of `None` is the whole storage as a vector.
        self._views: WeakKeyDictionary[Any, dict[_Layout | None, str]] = WeakKeyDictionary()

    @contextmanager
    def within(self, body: Graph) -> Iterator[None]:
        """Put nodes into a loop's body for a while. Its values are not known outside it."""
        outside = self.graph, self._views
        self.graph, self._views = body, WeakKeyDictionary({key: dict(views) for key, views in self._views.items()})
        try:
            yield
        finally:
            self.graph, self._views = outside

    def varies(self, thing: Any) -> bool:
        """Return whether something is a tensor that depends on the input."""
        dense = isinstance(thing, Tensor) and thing.layout == torch.strided
        return dense and thing.numel() > 0 and thing.untyped_storage() in self._views

    def read(self, tensor: Tensor | float) -> str:
        """Return the value of a tensor or a number."""
        if not isinstance(tensor, Tensor):
            return self.graph.constant(float(tensor))
        if not self.varies(tensor):
            return self._constant(tensor.detach())
        views, layout = self._views[tensor.untyped_storage()], _Layout.of(tensor)
        if layout not in views:
            views[layout] = self._view(views[None], layout, _length(tensor))
        return views[layout]

    def _constant(self, tensor: Tensor) -> str:
        once = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        array = (once.float() if once.dtype == torch.bfloat16 else once).cpu().numpy()
        value = self.graph.constant(array)
        value = value if array.dtype == np.float64 else self.graph.cast(value)
        return value if once.shape == tensor.shape else self.graph("Expand", value, list(tensor.shape))

    def _view(self, flat: str, layout: _Layout, length: int) -> str:
        g, axes, sizes = self.graph, layout.axes, layout.sizes
        if not layout.is_dense:
            value = g("Gather", flat, self._places(sizes, [layout.strides[i] for i in axes], layout.offset))
        elif math.prod(sizes) < length:
            value = g("Slice", flat, [layout.offset], [layout.offset + math.prod(sizes)])
        else:
            value = flat
        if axes != sorted(axes):
            value = g("Transpose", g.reshape(value, sizes), perm=np.argsort(axes).tolist())
        shape = tuple(size if i in axes else 1 for i, size in enumerate(layout.shape))
        value = g.reshape(value, shape)
        return value if shape == layout.shape else g("Expand", value, list(layout.shape))

    def _places(self, sizes: Sequence[int], strides: Sequence[int], offset: int) -> str:
        """Return the places of a view's entries in its storage, as a sum that keeps the file small."""
        places = self.graph.constant(offset)
        for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
            steps = stride * np.arange(size, dtype=np.int64).reshape(-1, *[1] * (len(sizes) - 1 - axis))
            places = self.graph("Add", places, steps)
        return places

    def write(self, tensor: Tensor, value: str) -> None:
        """Give a tensor a value of its own shape. The rest of its storage stays as it was."""
        if not tensor.numel():
            return
        g, layout, storage = self.graph, _Layout.of(tensor), tensor.untyped_storage()
        if _is_whole(tensor):
            order = [i for i in range(tensor.ndim) if i not in layout.axes] + layout.axes
            in_order = layout.axes == sorted(layout.axes)
            flat = g.reshape(value if in_order else g("Transpose", value, perm=order), [-1])
        else:
            places = self._places(layout.shape, layout.strides, layout.offset)
            flat = g("ScatterElements", self._rest(tensor), g.reshape(places, [-1]), g.reshape(value, [-1]))
        self._views[storage] = {None: flat, layout: value}

    def _rest(self, tensor: Tensor) -> str:
        """Return the whole storage of a tensor, whose own entries may hold anything."""
        if self.varies(tensor):
            return self._views[tensor.untyped_storage()][None]
        whole = tensor.detach().as_strided([_length(tensor)], [1], 0).clone()
        whole.as_strided(*_Layout.of(tensor)).zero_()
        return self._constant(whole if whole.any() else whole[:1].expand_as(whole))
