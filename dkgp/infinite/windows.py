"""The sliding windows of convolution and pooling."""

from numbers import Integral
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.nn import functional

from dkgp._checks import check_choice, check_count
from dkgp.infinite.base import Layer, Signal

Sizes = int | tuple[int, int]


class Window(NamedTuple):
    """A window along one axis. `padding` is `"same"`, or the zeros at each end."""

    size: int
    stride: int
    padding: Any

    def margins(self, length: int) -> tuple[int, int]:
        """The zeros before and after. `"same"` gives ⌈length / stride⌉ outputs, with an odd zero at the end."""
        if self.padding != "same":
            return self.padding, self.padding
        total = max((length - 1) // self.stride * self.stride + self.size - length, 0)
        return total // 2, total - total // 2

    def count(self, length: int) -> int:
        """The number of window positions along an axis of this length."""
        return (length + sum(self.margins(length)) - self.size) // self.stride + 1

    def total(self, values: Tensor, axes: tuple[int, ...]) -> Tensor:
        """Sum over each window, into a new tensor. Given two neighbouring axes, the window moves along both in step."""
        length, before = values.shape[axes[0]], (slice(None),) * axes[0]
        count, shifts = self.count(length), []
        for offset in range(-self.margins(length)[0], self.size - self.margins(length)[0]):
            first, stop = max(0, -(offset // self.stride)), min(count, (length - 1 - offset) // self.stride + 1)
            source = slice(first * self.stride + offset, (stop - 1) * self.stride + offset + 1, self.stride)
            if stop > first:
                shifts.append((stop - first, slice(first, stop), values[before + (source,) * len(axes)]))
        shifts.sort(key=lambda shift: shift[0])
        if shifts and shifts[-1][0] == count:
            total = shifts.pop()[2].clone()
        else:
            total = values.new_zeros([count if axis in axes else n for axis, n in enumerate(values.shape)])
        for _, target, part in shifts:
            total[before + (target,) * len(axes)].add_(part)
        return total


class Windowed(Layer):
    """A layer with a window. Padded zeros count in its averages."""

    kernel_size: Any
    stride: Any
    padding: Any
    _axes: ClassVar[int] = 2

    def _keep_window(self) -> None:
        """Check the window's arguments, and store them in one form."""
        for name, least in ("kernel_size", 1), ("stride", 1), ("padding", 0):
            label, value = f"{type(self).__name__}'s {name}", getattr(self, name)
            if name == "padding" and isinstance(value, str):
                check_choice(label, value := value.lower(), ["same", "valid"])
            else:
                sizes = [value] * self._axes if isinstance(value, Integral) else value
                if not isinstance(sizes, tuple | list) or len(sizes) != self._axes:
                    pair = " or a pair (height, width)" if self._axes == 2 else ""
                    raise TypeError(f"{label} must be a whole number{pair}, not {value!r}.")
                sizes = tuple(check_count(label, size, least) for size in sizes)
                value = sizes[0] if sizes[0] == sizes[-1] else sizes
            object.__setattr__(self, name, value)

    @property
    def windows(self) -> list[Window]:
        """The vertical window and the horizontal one."""
        settings = self.kernel_size, self.stride, 0 if self.padding == "valid" else self.padding
        return [Window(*(one[axis] if isinstance(one, tuple) else one for one in settings)) for axis in (0, 1)]

    @property
    def area(self) -> int:
        """The number of pixels in the window."""
        return self.windows[0].size * self.windows[1].size

    def _image_after(self, signal: Signal, place: str) -> tuple[int, ...]:
        image = require_image(self, signal, place)
        after = tuple(window.count(length) for window, length in zip(self._along(len(image)), image, strict=True))
        if after and min(after) < 1:
            raise self.refusal(
                place,
                f"has a window larger than the input that reaches it, {describe(image)}. "
                "Use a smaller kernel_size, or padding='same'.",
            )
        return after

    def _padded(self, x: Tensor) -> Tensor:
        axes = list(zip(self._along(x.ndim - 2), x.shape[2:], strict=True))
        return functional.pad(x, [zeros for window, length in axes[::-1] for zeros in window.margins(length)])

    def _along(self, axes: int) -> list[Window]:
        """The windows for an image's two axes, or for a sequence's one."""
        return self.windows[2 - axes :]


def describe(image: tuple[int, ...] | None) -> str:
    """A layer's input or output, in words."""
    if not image:
        return "a vector" if image is None else "an image or a sequence"
    return f"{image[0]} × {image[1]} pixels" if len(image) == 2 else f"a sequence of length {image[0]}"


def require_image(layer: Layer, signal: Signal, place: str) -> tuple[int, ...]:
    """The height and width of a layer's input, or its length. It must not be a vector."""
    if signal.image is None:
        raise layer.refusal(
            place,
            "needs images or sequences but gets vectors. Put it before any Flatten or GlobalAvgPool, and pass inputs "
            "of shape (n, channels, height, width), or for Conv1d and Attention (n, channels, length): with one "
            "channel, x[:, None]. A kernel object takes flat rows, x.flatten(1), and needs input_shape.",
        )
    return signal.image
