"""The operations of torch that become ONNX nodes directly. `rewrites` and torch's decompositions reduce others to them.

A translation takes the `Values`, the operation's first result, and its own arguments. It returns the value of each
result, or `NotImplemented` for arguments that it does not cover.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dkgp.serving.graph import BOOL, FLOAT, INT64
from dkgp.serving.values import Values


def _elementwise(operator: str, v: Values, out: Tensor, *operands: Any) -> str:
    return v.graph(operator, *(v.read(one) for one in operands))


def _comparison(operator: str, v: Values, out: Tensor, *operands: Any) -> str:
    return v.graph.cast(_elementwise(operator, v, out, *operands))


def _sum(operator: str, v: Values, out: Tensor, a: Any, b: Any, alpha: float = 1) -> str:
    second = v.read(b) if alpha == 1 else _elementwise("Mul", v, out, b, alpha)
    return v.graph("Max" if out.dtype == torch.bool else operator, v.read(a), second)


def _divide(v: Values, out: Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> str:
    g, ratio = v.graph, _elementwise("Div", v, out, a, b)
    if rounding_mode is None:
        return ratio
    return g("Floor", ratio) if rounding_mode == "floor" else g.cast(g.cast(ratio, INT64))


def _power(v: Values, out: Tensor, a: Any, b: Any) -> str:
    if not isinstance(b, Tensor) and b in (0.5, 2):
        return _elementwise("Mul", v, out, a, a) if b == 2 else _elementwise("Sqrt", v, out, a)
    return _elementwise("Pow", v, out, a, b)


def _where(v: Values, out: Tensor, condition: Tensor, a: Any, b: Any) -> str:
    return v.graph("Where", v.graph.cast(v.read(condition), BOOL), v.read(a), v.read(b))


def _convert(v: Values, out: Tensor, x: Tensor, *_: Any, **__: Any) -> Any:
    g, value = v.graph, v.read(x)
    if out.dtype in (x.dtype, torch.float64) or x.dtype == torch.bool:
        return value
    if out.is_complex() or out.dtype in (torch.float16, torch.bfloat16):
        return NotImplemented
    return g.cast(g.cast(value, {torch.bool: BOOL, torch.float32: FLOAT}.get(out.dtype, INT64)))


def _reduce(operator: str, v: Values, out: Tensor, x: Tensor, dim: Any = None, *_: Any, **__: Any) -> str:
    axes = [dim] if isinstance(dim, int) else list(dim or ())
    return v.graph.reshape(v.graph(operator, v.read(x), axes if x.ndim else []), out.shape)


def _position(operator: str, v: Values, out: Tensor, x: Tensor, dim: int | None = None, keepdim: bool = False) -> str:
    g = v.graph
    value = g.reshape(v.read(x), [-1]) if dim is None else v.read(x)
    return g.reshape(g.cast(g(operator, value, axis=dim or 0)), out.shape)


def _extreme(which: str, v: Values, out: Tensor, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return _elementwise(which, v, out, x, dim)
    return [_reduce(f"Reduce{which}", v, out, x, dim), _position(f"Arg{which}", v, out, x, dim)]


def _product(v: Values, out: Tensor, a: Tensor, b: Tensor) -> Any:
    if a.layout != torch.strided or b.layout != torch.strided:
        return NotImplemented
    if not a.shape[-1]:
        return v.read(torch.zeros_like(out))
    # Not MatMul: onnxruntime fuses that with its neighbours, into an operator that is wholly or partly float32.
    if a.ndim == 2:
        return v.graph("Gemm", v.read(a), v.read(b))
    return v.graph("Einsum", v.read(a), v.read(b), equation="bij,bjk->bik")


def _along(operator: str, v: Values, out: Tensor, x: Tensor, dim: int, *_: Any) -> str:
    return v.graph(operator, v.read(x), axis=dim)


def _cumulative(v: Values, out: Tensor, x: Tensor, dim: int, **_: Any) -> str:
    return v.graph("CumSum", v.read(x), dim)


def _concatenate(v: Values, out: Tensor, parts: list[Tensor], dim: int = 0) -> str:
    return v.graph("Concat", *(v.read(one) for one in parts if one.numel()), axis=dim)


def _pad(v: Values, out: Tensor, x: Tensor, sizes: list[int], value: float = 0) -> str:
    sizes = [*sizes, *[0] * (2 * x.ndim - len(sizes))]
    return v.graph("Pad", v.read(x), sizes[-2::-2] + sizes[::-2], float(value))


def _gather(operator: str, v: Values, out: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> str:
    g = v.graph
    return g.reshape(g(operator, v.read(x), g.cast(v.read(index), INT64), axis=dim), out.shape)


def _scatter(how: str, v: Values, out: Tensor, x: Tensor, dim: int, index: Tensor, source: Any, **options: Any) -> Any:
    if options:
        return NotImplemented
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    new = v.read(source[tuple(slice(size) for size in index.shape)])
    return v.graph("ScatterElements", v.read(x), v.graph.cast(v.read(index), INT64), new, axis=dim, reduction=how)


def _top(v: Values, out: Tensor, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> list[str]:
    values, places = v.graph.several(2, "TopK", v.read(x), [k], axis=dim, largest=int(largest))
    return [values, v.graph.cast(places)]


def _sort(v: Values, out: Tensor, x: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> list[str]:
    return _top(v, out, x, x.shape[dim], dim, descending)


def _in_float32(operator: str, v: Values, *operands: Tensor, **attributes: Any) -> str:
    """Apply an operator that onnxruntime lacks in float64."""
    g = v.graph
    return g.cast(g(operator, *(g.cast(v.read(one), FLOAT) for one in operands), **attributes))


def _each(sizes: Any, x: Tensor) -> list[int]:
    """Return a window's option for each spatial axis of x."""
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * ((x.ndim - 2) // len(sizes))


def _convolution(v: Values, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> str:
    stride, padding, dilation, transposed, more, groups = options
    given = {"strides": _each(stride, x), "pads": 2 * _each(padding, x), "dilations": _each(dilation, x)}
    operands = (x, weight) if bias is None else (x, weight, bias)
    if transposed:
        return _in_float32("ConvTranspose", v, *operands, group=groups, output_padding=_each(more, x), **given)
    return _in_float32("Conv", v, *operands, group=groups, **given)


def _window(x: Tensor, size: Any, stride: Any, padding: Any, ceil: bool) -> dict[str, Any]:
    sides = {"kernel_shape": _each(size, x), "strides": _each(stride or size, x), "pads": 2 * _each(padding, x)}
    return sides | {"ceil_mode": int(ceil)}


def _max_pool(
    v: Values, out: Tensor, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, gaps: Any = 1, ceil: bool = False
) -> list[str]:
    g, window = v.graph, _window(x, size, stride, padding, ceil)
    values = g("MaxPool", v.read(x), dilations=_each(gaps, x), **window)
    places = g.several(2, "MaxPool", v.read(x), dilations=_each(gaps, x), **window)[1]
    return [values, g.cast(g("Mod", places, x.shape[2:].numel()))]


def _average_pool(v: Values, out: Tensor, x: Tensor, size: Any, *options: Any) -> Any:
    defaults: list[Any] = [(), 0, False, True, None]
    stride, padding, ceil, with_padding, divisor = [*options, *defaults[len(options) :]]
    window = _window(x, size, stride, padding, ceil)
    return (
        NotImplemented if divisor else _in_float32("AveragePool", v, x, count_include_pad=int(with_padding), **window)
    )


def _rough_arctangent(v: Values, out: Tensor, x: Tensor) -> Any:
    return _in_float32("Atan", v, x) if x.dtype == torch.float32 else NotImplemented


def _family(translate: Callable[..., Any], **operators: str) -> dict[str, Callable[..., Any]]:
    return {name: partial(translate, operator) for name, operator in operators.items()}


OPERATORS: dict[str, Callable[..., Any]] = {
    **_family(_elementwise, abs="Abs", neg="Neg", sign="Sign", sgn="Sign", floor="Floor", ceil="Ceil", round="Round"),
    **_family(_elementwise, exp="Exp", log="Log", sqrt="Sqrt", sin="Sin", tanh="Tanh"),
    **_family(_elementwise, mul="Mul", reciprocal="Reciprocal", maximum="Max", minimum="Min"),
    **_family(_elementwise, clamp_min="Max", clamp_max="Min"),
    **_family(_comparison, eq="Equal", lt="Less", le="LessOrEqual", gt="Greater", ge="GreaterOrEqual", isnan="IsNaN"),
    **_family(_sum, add="Add", sub="Sub"),
    **_family(_reduce, sum="ReduceSum", mean="ReduceMean", prod="ReduceProd", amax="ReduceMax", amin="ReduceMin"),
    **_family(_position, argmax="ArgMax", argmin="ArgMin"),
    **_family(_extreme, max="Max", min="Min"),
    **_family(_along, _softmax="Softmax", _log_softmax="LogSoftmax"),
    **_family(_gather, index_select="Gather", gather="GatherElements"),
    **_family(_scatter, scatter="none", scatter_add="add"),
    **dict.fromkeys(["clone", "_to_copy"], _convert),
    **dict.fromkeys(["mm", "bmm"], _product),
    **dict.fromkeys(["max_pool2d_with_indices", "max_pool3d_with_indices"], _max_pool),
    **dict.fromkeys(["avg_pool2d", "avg_pool3d"], _average_pool),
    "atan": _rough_arctangent,
    "cat": _concatenate,
    "constant_pad_nd": _pad,
    "convolution": _convolution,
    "cumsum": _cumulative,
    "div": _divide,
    "pow": _power,
    "sort": _sort,
    "topk": _top,
    "where": _where,
}
