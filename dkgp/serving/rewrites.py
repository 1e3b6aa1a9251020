"""Operations of torch, written in terms of simpler ones, where torch's own decomposition is missing or does not suit.

A rewrite takes the operation's arguments and is recorded in its place. It may return `NotImplemented`. Only its values
matter, and not their dtype. To serve one more operation, add it to `REWRITES`.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from dkgp.serving import special, triangles

# These are told whether their factor, the argument at this position, `varies` with the rows.
FACTORS = {"linalg_solve_triangular": 0, "cholesky_solve": 1}


def _distances(a: Tensor, b: Tensor, p: float, mode: Any = None) -> Any:
    """Subtract the points, with the columns as the slowest axis, along which onnxruntime sums fastest."""
    a, b = (one.reshape([1] * (max(a.ndim, b.ndim) - one.ndim) + list(one.shape)).movedim(-1, 0) for one in (a, b))
    return torch.linalg.vector_norm(a[..., :, None] - b[..., None, :], p, 0)


def _norm(x: Tensor, p: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    if p == math.inf:
        return x.abs().amax(dim or (), keepdim)
    return ((x if p == 2 else x.abs()) ** p).sum(dim, keepdim) ** (1 / p) if p > 0 else NotImplemented


def _variance(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    total = (x - x.mean(dim, True)).square().sum(dim, keepdim)
    return total / (x.numel() // total.numel() - (1 if correction is None else correction))


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _index(x: Tensor, indices: list[Tensor | None]) -> Any:
    """Index adjacent axes, as one axis of their product."""
    given = {axis: one for axis, one in enumerate(indices) if one is not None}
    first, last = min(given), max(given)
    if len(given) == 1 and given[first].dtype == torch.bool:
        return x[(*[slice(None)] * first, *given[first].nonzero().T)]
    if len(given) <= last - first or any(one.dtype == torch.bool for one in given.values()):
        return NotImplemented
    steps = (one.where(one >= 0, one + x.shape[i]) * x.shape[i + 1 : last + 1].numel() for i, one in given.items())
    places = reduce(torch.add, steps)
    found = x.flatten(first, last).index_select(first, places.flatten())
    return found.reshape((*x.shape[:first], *places.shape, *x.shape[last + 1 :]))


def _index_put(x: Tensor, indices: list[Tensor | None], new: Tensor, accumulate: bool = False) -> Tensor:
    (mask, *others), index = indices, tuple(slice(None) if one is None else one for one in indices)
    if mask is not None and mask.dtype == torch.bool and not (others or new.ndim or accumulate):
        return new.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), x)
    places = torch.arange(x.numel(), device=x.device).view(x.shape)[index]
    scatter = torch.scatter_add if accumulate else torch.scatter
    return scatter(x.flatten(), 0, places.flatten(), new.expand_as(places).flatten()).view(x.shape)


def _flip(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1, device=x.device))
    return x


def _into(view: Callable[..., Tensor], x: Tensor, new: Tensor, *where: Any) -> Tensor:
    """Return a copy of x with new values in one of its views."""
    view(copy := x.clone(), *where).copy_(new)
    return copy


def _search(ordered: Tensor, x: Tensor, *, right: bool = False, side: Any = None, sorter: Any = None, **_: Any) -> Any:
    if sorter is not None:
        return NotImplemented
    ordered = ordered if ordered.ndim == 1 else ordered[..., None, :]
    return (ordered <= x[..., None] if right or side == "right" else ordered < x[..., None]).sum(-1)


def _attention(q: Tensor, k: Tensor, v: Tensor, *options: Any, attn_mask: Any = None, scale: Any = None) -> Tensor:
    return torch.ops.aten._scaled_dot_product_attention_math(q, k, v, attn_mask, *options, scale=scale)[0]


def _plus_product(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.add(x if beta == 1 else beta * x, a @ b, alpha=alpha) if beta else alpha * (a @ b)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    """Return the gradient in the input, which is all that a Jacobian needs."""
    stride, padding, dilation, transposed, _, groups, wanted = options
    if transposed or any(wanted[1:]):
        return NotImplemented
    stride, padding, dilation = (list(one) * ((x.ndim - 2) // len(one)) for one in (stride, padding, dilation))
    sides = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    unread = [(size + 2 * pad - gap * (window - 1) - 1) % step for size, window, step, pad, gap in sides]
    return torch.convolution(grad, weight, None, stride, padding, dilation, True, unread, groups)


def _average_pool_backward(grad: Tensor, x: Tensor, size: list[int], *options: Any) -> Any:
    stride, padding, ceil, with_padding, divisor = options
    if ceil or divisor or (any(padding) and not with_padding):
        return NotImplemented
    window = x.new_ones(x.shape[1], 1, size[0], size[-1]) / (size[0] * size[-1])
    return _convolution_backward(grad, x, window, None, stride or size, padding, [1], False, None, x.shape[1], [True])


def _max_pool_backward(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    return x.new_zeros(x.shape).flatten(2).scatter_add(2, options[-1].flatten(2), grad.flatten(2)).view(x.shape)


def _lstm_layer(x: Tensor, of_x: Tensor, of_h: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    bias, more, h, c, backwards, _, _, _, _, has_biases, *_ = others
    found, inputs = [], x @ of_x.T + (bias + more if has_biases else 0)
    for own in inputs.unbind()[:: -1 if backwards else 1]:
        enter, keep, new, leave = (own + h @ of_h.T).chunk(4, -1)
        c = keep.sigmoid() * c + enter.sigmoid() * new.tanh()
        found.append(h := leave.sigmoid() * c.tanh())
    return torch.stack(found[:: -1 if backwards else 1]), h, c


def _of_booleans(function: Callable[..., Tensor], *operands: Any) -> Any:
    return function(*operands) if torch.result_type(operands[0], operands[-1]) == torch.bool else NotImplemented


_LOGIC: dict[str, Callable[..., Tensor]] = {
    "and": lambda a, b: a.bool() * b.bool(),
    "or": lambda a, b: a.bool() + b.bool(),
    "xor": lambda a, b: a.bool() != b.bool(),
    "not": lambda a: a == 0,
}

REWRITES: dict[str, Callable[..., Any]] = {
    **{f"logical_{name}": function for name, function in _LOGIC.items()},
    **{f"bitwise_{name}": partial(_of_booleans, function) for name, function in _LOGIC.items()},
    "ne": lambda a, b: (a == b) == 0,
    "any": lambda x, dim=None, keepdim=False: x.bool().sum(dim, keepdim) > 0,
    "all": lambda x, dim=None, keepdim=False: (x == 0).sum(dim, keepdim) == 0,
    "isinf": lambda x: x.abs() == math.inf,
    "clamp": _clamp,
    "relu": lambda x: x.clamp_min(0),
    "rsub": lambda a, b, alpha=1: torch.add(-alpha * a, b),
    "trunc": lambda x: x.sign() * x.abs().floor(),
    "remainder": lambda a, b: a - b * (a / b).floor(),
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "exp2": lambda x: (x * math.log(2)).exp(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "sigmoid": lambda x: (1 + (-x).exp()).reciprocal(),
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    "log1p": special.log1p,
    "expm1": special.expm1,
    "logaddexp": special.logaddexp,
    "sinh": special.sinh,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "asinh": special.asinh,
    "erfc": special.erfc,
    "erf": lambda x: 1 - special.erfc(x),
    "special_ndtri": special.ndtri,
    "cos": lambda x: 1 - 2 * (x / 2).sin().square(),
    "tan": lambda x: x.sin() / x.cos(),
    "atan2": special.atan2,
    "atan": lambda x: special.atan2(x.clamp(-1e300, 1e300), torch.ones_like(x)),
    "asin": lambda x: special.atan2(x, special.complement(x)),
    "acos": lambda x: special.atan2(special.complement(x), x),
    "var": _variance,
    "var_mean": lambda x, dim=None, **o: (_variance(x, dim, **o), x.mean(dim, o.get("keepdim", False))),
    "linalg_vector_norm": _norm,
    "mv": lambda a, b: (a @ b[:, None])[:, 0],
    "dot": lambda a, b: (a * b).sum(),
    **dict.fromkeys(["addmm", "baddbmm", "addmv"], _plus_product),
    "_cdist_forward": _distances,
    "linalg_solve_triangular": triangles.solve,
    "cholesky_solve": triangles.cholesky_solve,
    "linalg_cholesky_ex": triangles.cholesky,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "convolution_backward": _convolution_backward,
    "avg_pool2d_backward": _average_pool_backward,
    "max_pool2d_with_indices_backward": _max_pool_backward,
    "mkldnn_rnn_layer": _lstm_layer,
    "_linear_pointwise": lambda x, weight, bias, after, *_: (
        linear(x, weight, bias) if after == "none" else NotImplemented
    ),
    "copy": lambda x, new, *_: new.to(x.dtype).expand_as(x),
    "fill": lambda x, new: x.new_ones(x.shape) * new,
    "zero": torch.zeros_like,
    "masked_fill": lambda x, mask, new: torch.where(mask, new, x),
    **dict.fromkeys(["index", "_unsafe_index"], _index),
    "index_put": _index_put,
    "embedding": lambda table, index, *_: table.index_select(0, index.flatten()).view(*index.shape, -1),
    "flip": _flip,
    "searchsorted": _search,
    "bucketize": lambda x, ordered, **options: _search(ordered, x, **options),
    "diagonal_scatter": partial(_into, torch.diagonal),
    "select_scatter": partial(_into, torch.select),
    "slice_scatter": partial(_into, torch.ops.aten.slice),
}
