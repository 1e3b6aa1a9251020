"""Seeding code that takes no generator, such as a layer's constructor or dropout, without touching the global one.

A `TorchFunctionMode` sees the torch calls of its own thread alone, and hands each random one the stream's generator.
"""

import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dkgp._state.streams import CPU, lent, own_generator, streaming
from dkgp._state.threads import set_for_block

T = TypeVar("T")


def _named(namespace: Any, names: str) -> set[Any]:
    return {getattr(namespace, name) for name in names.split()}


_TAKE_A_GENERATOR = (
    _named(torch, "rand randn randint randperm normal bernoulli binomial multinomial poisson rrelu rrelu_")
    | _named(torch, "_standard_gamma _sample_dirichlet")
    | _named(Tensor, "uniform_ normal_ random_ bernoulli bernoulli_ multinomial")
    | _named(Tensor, "exponential_ cauchy_ log_normal_ geometric_")
    | _named(nn.init, "uniform_ normal_ kaiming_uniform_")
)
_FILLS: dict[Any, Any] = {torch.rand_like: Tensor.uniform_, torch.randn_like: Tensor.normal_}
# For each dropout, the number of leading dimensions over which its mask varies, given the input's dimensions.
_DROPOUTS: dict[Any, Callable[[int], int]] = {
    functional.dropout: lambda ndim: ndim,
    functional.dropout1d: lambda ndim: ndim - 1,
    functional.dropout2d: lambda ndim: 2,
    functional.dropout3d: lambda ndim: ndim - 3,
}
_RECURRENT = _named(torch, "lstm gru rnn_tanh rnn_relu")
_TAKE_NONE = (
    _RECURRENT
    | _named(torch, "randint_like dropout dropout_ feature_dropout alpha_dropout feature_alpha_dropout native_dropout")
    | _named(functional, "scaled_dot_product_attention multi_head_attention_forward alpha_dropout")
    | _named(functional, "feature_alpha_dropout rrelu gumbel_softmax fractional_max_pool2d fractional_max_pool3d")
    | _named(functional, "fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices")
    | _named(functional, "_fractional_max_pool2d _fractional_max_pool3d")
)
_RANDOM = _TAKE_A_GENERATOR | _FILLS.keys() | _DROPOUTS.keys() | _TAKE_NONE

_KNOWN_PACKAGES = "dkgp.", "gpytorch.", "torch.nn.modules."
_RANDOM_LAYERS = "Dropout", "RReLU", "FractionalMaxPool", "Attention", "RNN", "LSTM", "GRU", "Lazy", "RFF"

_redirecting: ContextVar[bool] = ContextVar("redirecting", default=False)
_restartable: ContextVar[bool] = ContextVar("restartable", default=False)


class _NeedsGlobalGenerator(BaseException):
    """Signals that `torch.utils.checkpoint` will repeat a draw, for which it rewinds only the global generator."""


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _RANDOM or kwargs.get("generator") is not None or not _draws(func, args, kwargs):
            return func(*args, **kwargs)
        device = _device(args, kwargs)
        if (generator := own_generator(device)) is None:
            return func(*args, **kwargs)
        if _restartable.get() and _is_recomputed():
            raise _NeedsGlobalGenerator
        if func in _TAKE_A_GENERATOR:
            return func(*args, **kwargs | {"generator": generator})
        if func in _FILLS:
            options = {key: value for key, value in kwargs.items() if key not in ("generator", "requires_grad")}
            filled = _FILLS[func](torch.empty_like(*args, **options), generator=generator)
            return filled.requires_grad_(kwargs.get("requires_grad", False))
        if func in _DROPOUTS:
            (x,), keep = args, 1 - kwargs["p"]
            varying = _DROPOUTS[func](x.ndim)
            mask = torch.empty_like(x[(..., *[slice(1)] * (x.ndim - varying))]).bernoulli_(keep, generator=generator)
            return x.mul_(mask.div_(keep)) if kwargs["inplace"] else x * mask.div_(keep)
        with lent(device):
            return func(*args, **kwargs)


def _draws(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call of a random function is random. Dropout is not in evaluation mode, or at a rate of 0."""
    if not kwargs.get("training", True):
        return False
    if func in _DROPOUTS:
        return 0 < kwargs["p"] < 1
    if func in _RECURRENT:  # the rate is followed by whether to train
        return any(isinstance(rate, float) and rate > 0 and args[i + 1] for i, rate in enumerate(args))
    if func in (functional.scaled_dot_product_attention, functional.multi_head_attention_forward):
        return any(isinstance(rate, float) and rate > 0 for rate in (*args, kwargs.get("dropout_p")))
    return True


def _device(args: Any, kwargs: dict[str, Any]) -> torch.device:
    """The device of a call's result."""
    like = next((one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)), None)
    if like is None or kwargs.get("device") is not None:
        like = torch.empty(0, device=kwargs.get("device"))
    return like.device


def _is_recomputed() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None


@contextmanager
def redirected() -> Iterator[None]:
    """Inside `seeded`, send this thread's random draws to its stream. It adds microseconds to each torch call."""
    if _redirecting.get():
        yield
    else:
        with set_for_block(_redirecting, True), _Redirect():
            yield


@contextmanager
def seeded(seed: int, running: Iterable[nn.Module | None] | None = None) -> Iterator[None]:
    """Make a block's random numbers depend on the seed alone, whatever other threads do.

    Args:
        seed: The seed of the block's stream.
        running: If given, the modules that the block runs. The rest of its code must use `own_generator`. Draws are
            then redirected only if one of the modules may make some, which keeps small training steps fast.
    """
    parts = [part for module in running or () if module is not None for part in module.modules()]
    with streaming(seed), ExitStack() as stack:
        if any(map(_is_compiled, parts)):
            stack.enter_context(_lent_to(parts))
        elif running is None or any(map(_may_draw, parts)):
            stack.enter_context(redirected())
        yield


def run_seeded(seed: int, model: nn.Module, train: Callable[[], T]) -> T:
    """Train a model under `seeded`. If it turns out to recompute its draws, start again with the global generator."""
    try:
        with seeded(seed, [model]), set_for_block(_restartable, True):
            return train()
    except _NeedsGlobalGenerator as signal:
        traceback.clear_frames(signal.__traceback__)  # older torch removes a checkpoint's hooks only with its frame
    with streaming(seed), _lent_to([model]):
        return train()


@contextmanager
def _lent_to(modules: list[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for device in {CPU} | {weight.device for module in modules for weight in module.parameters()}:
            stack.enter_context(lent(device))
        yield


def _is_compiled(module: nn.Module) -> bool:
    """Whether TorchScript or `torch.compile` runs a module, so that a `TorchFunctionMode` cannot see its calls."""
    compiled = "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None
    return compiled or isinstance(module, torch.jit.ScriptModule)


def _may_draw(module: nn.Module) -> bool:
    cls = type(module)
    if module._forward_hooks or module._forward_pre_hooks or not cls.__module__.startswith(_KNOWN_PACKAGES):
        return True
    return any(word in cls.__name__ for word in _RANDOM_LAYERS)
