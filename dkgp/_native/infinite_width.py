"""The infinite-width rules of convolutions and the ReLU family as C loops, for large problems on a CPU."""

import ctypes
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp._native.builder import build

Pair = tuple[Tensor, Tensor | None]

# The C type, its square root, and the degree of the polynomial that reaches its precision.
_PRECISIONS = {torch.float64: ("double", "__builtin_sqrt", 18), torch.float32: ("float", "__builtin_sqrtf", 8)}


class Loops:
    """The compiled functions for one precision. They take tiles of seven dimensions, as `Covariance` holds."""

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._library, self._dtype = library, dtype

    def rectify(self, a: Tensor, g: Tensor, b: Tensor, ntk: Tensor | None, leak: float) -> Pair:
        """Return the NNGP and tangent kernels of `Rectifier(leak).pair`. It may overwrite g and `ntk`."""
        g, ntk = g.contiguous(), None if ntk is None else ntk.contiguous()
        a, b = a.expand(2, *g.shape[:-1], 1), (b if b.stride(-1) == 1 else b.contiguous()).expand(2, *g.shape)
        layouts = map(_longs, (g.shape, a.stride(), b.stride()))
        self._library.rectify(*self._addresses(g, ntk, a, b), *layouts, ctypes.c_double(leak), torch.get_num_threads())
        return g, ntk

    def convolve(self, state: Any, axes: Sequence[tuple[int, ...]], weight: float, bias: float, tangent: bool) -> Pair:
        """Return the NNGP and tangent kernels after a convolution: the dense rule, on sums over a window.

        Each of the two `axes` is its length, number of outputs, window size, stride and padding.
        """
        (nngp, ntk, crossed), (down, across) = state.map(Tensor.contiguous), (axis[1] for axis in axes)
        shape = down, down if crossed else 1, across, across if crossed else 1, *nngp.shape[4:]
        new = nngp.new_empty(shape), nngp.new_empty(shape) if tangent else None
        numbers = ctypes.c_long(nngp.shape[4:].numel()), int(crossed), ctypes.c_double(weight), ctypes.c_double(bias)
        layout = _longs([*axes[0], *axes[1]])
        self._library.convolve(*self._addresses(nngp, ntk, *new), layout, *numbers, torch.get_num_threads())
        return new

    def _addresses(self, *tensors: Tensor | None) -> list[ctypes.c_void_p]:
        assert all(tensor is None or (tensor.dtype == self._dtype and tensor.is_cpu) for tensor in tensors)
        return [ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors]


@cache
def loops(dtype: torch.dtype) -> Loops | None:
    """Return the compiled functions for a precision, or `None` if they cannot be built."""
    if dtype not in _PRECISIONS:
        return None
    real, root, degree = _PRECISIONS[dtype]
    fitted = np.polynomial.Chebyshev.interpolate(_angle_over_root, degree, domain=[0, 1])
    angle: Any = fitted.convert(kind=np.polynomial.Polynomial).coef
    integral = angle / (np.arange(len(angle)) + 1.5)
    macros = {"real": real, "ROOT": root, "ANGLE(x)": _estrin(angle), "INTEGRAL(x)": _estrin(integral)}
    library = build("infinite_width", macros)
    return None if library is None else Loops(library, dtype)


def _longs(numbers: Sequence[int]) -> Any:
    return (ctypes.c_long * len(numbers))(*numbers)


def _angle_over_root(gap: np.ndarray) -> np.ndarray:
    return 2 * np.arcsin(np.sqrt(gap / 2)) / np.sqrt(gap)


def _estrin(coefficients: Iterable[float]) -> str:
    """Write a polynomial in x as a C expression, by Estrin's scheme, whose parts can be computed side by side."""
    terms, power = [f"(real){float(number)!r}" for number in coefficients], "x"
    while len(terms) > 1:
        terms = ["(" + f" + {power} * ".join(terms[i : i + 2]) + ")" for i in range(0, len(terms), 2)]
        power = f"({power} * {power})"
    return terms[0]
