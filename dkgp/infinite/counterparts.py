"""The infinitely wide counterpart of each single torch module or function."""

import copy
import math
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from dkgp.infinite import activations as act
from dkgp.infinite import layers
from dkgp.infinite.base import Finite, Layer
from dkgp.infinite.dropout import Dropout
from dkgp.infinite.network import Sequential

DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)
SUPPORTED = (
    "Linear, Conv1d and Conv2d with no groups or dilation, average pooling with no ceil_mode and with its padding "
    "counted, Flatten, LayerNorm, Dropout, pointwise activations, sums of two branches, and torch.cat along the "
    "channels"
)
_WEIGHT_STD, _BIAS_STD = math.sqrt(2), 0.1
_SMOOTH = (nn.Sigmoid, nn.ELU, nn.CELU, nn.SELU, nn.Softplus, nn.Softsign, nn.Mish, nn.Hardtanh, nn.ReLU6, nn.Hardswish)

# Functions and tensor methods by name, as the module or layer that each makes of its other arguments.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "softplus": nn.Softplus,
    "mish": nn.Mish,
    "abs": act.Abs,
    "erf": act.Erf,
    "sin": act.Sin,
    "contiguous": nn.Identity,
    "squeeze": nn.Identity,
    "avg_pool1d": nn.AvgPool1d,
    "adaptive_avg_pool1d": nn.AdaptiveAvgPool1d,
    "avg_pool2d": nn.AvgPool2d,
    "adaptive_avg_pool2d": nn.AdaptiveAvgPool2d,
    "flatten": lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim),
    "dropout": lambda p=0.5, training=True, inplace=False: nn.Dropout(p).train(training),
    "mean": lambda dim, keepdim=False: _averaging(dim),
    "view": lambda *shape: _reshaping(shape),
    "reshape": lambda *shape: _reshaping(shape),
}


def counterpart(module: Any) -> Layer | None:
    """The layer that a module tends to, or `None`. It has the default scales, unless the module knows its own."""
    scales = _WEIGHT_STD, 0.0 if getattr(module, "bias", None) is None else _BIAS_STD
    match module:
        case Layer():
            return module
        case Finite():
            return module.layer
        case nn.Linear():
            return layers.Dense(*scales)
        case nn.Conv1d(groups=1, dilation=(1,), padding_mode="zeros"):
            return layers.Conv1d(*_window(module), *scales)
        case nn.Conv2d(groups=1, dilation=(1, 1), padding_mode="zeros"):
            return layers.Conv(*_window(module), *scales)
        case nn.AvgPool1d(ceil_mode=False) | nn.AvgPool2d(ceil_mode=False, divisor_override=None):
            if module.count_include_pad or _window(module)[2] == "valid":
                return layers.AvgPool(*_window(module))
        case nn.AdaptiveAvgPool1d(output_size=1 | (1,)) | nn.AdaptiveAvgPool2d(output_size=1 | (1, 1)):
            return layers.GlobalAvgPool()
        case nn.Flatten(start_dim=1, end_dim=-1):
            return layers.Flatten()
        case nn.LayerNorm(normalized_shape=(_,)):
            return layers.LayerNorm(module.eps)
        case nn.Dropout(training=True) if module.p:
            return Dropout(module.p)
        case nn.LeakyReLU():
            return act.LeakyReLU(module.negative_slope)
        case nn.GELU(approximate="none"):
            return act.GELU()
    if type(module) in (*_SMOOTH, nn.GELU):
        function = copy.deepcopy(module)
        function.inplace = False
        return act.Activation(function)
    plain: dict[type, Any] = {nn.ReLU: act.ReLU, nn.Tanh: act.Tanh, nn.SiLU: act.SiLU}
    plain |= dict.fromkeys([nn.Identity, *DROPOUTS], Sequential)
    return plain[type(module)]() if type(module) in plain else None


def _averaging(dim: Any) -> nn.Module | None:
    """Global pooling, if a mean is over an image's pixels or along a sequence."""
    axes = [dim] if isinstance(dim, int) else list(dim)
    if axes in ([2], [-1]):
        return nn.AdaptiveAvgPool1d(1)
    return nn.AdaptiveAvgPool2d(1) if sorted(axis % 4 for axis in axes) == [2, 3] else None


def _reshaping(shape: tuple[Any, ...]) -> Layer | None:
    """`Flatten`, if the new shape is (rows, anything)."""
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    return layers.Flatten() if len(sizes) == 2 and (sizes[0] == -1 or isinstance(sizes[0], fx.Node)) else None


def _window(module: Any) -> tuple[Any, Any, Any]:
    """torch's size, stride and padding, which is by name if it has one. With a stride, its zeros are not `"same"`."""
    given = module.kernel_size, module.stride, module.padding
    size, stride, padding = (one[0] if isinstance(one, tuple | list) and len(set(one)) == 1 else one for one in given)
    if padding == 0:
        return size, stride, "valid"
    halves = isinstance(module, nn.Conv1d | nn.Conv2d) and stride == 1 and not isinstance(padding, str)
    same = halves and module.kernel_size == tuple(2 * pad + 1 for pad in module.padding)
    return size, stride, "same" if same else padding
