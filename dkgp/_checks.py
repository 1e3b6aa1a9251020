"""Checks of single arguments, with errors that name the argument, the problem and the remedy."""

import difflib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp._state import set_for_block

_trusting: ContextVar[bool] = ContextVar("trusting", default=False)


@contextmanager
def trusting() -> Iterator[None]:
    """Skip the check of task codes in a block, whose points come from a saved file or a search and not the caller."""
    with set_for_block(_trusting, True):
        yield


def is_trusting() -> bool:
    """Whether the current code runs inside a `trusting` block."""
    return _trusting.get()


def suggestion(word: object, known: Iterable[object]) -> str:
    """A sentence that offers the closest of the known words, or nothing if none is close."""
    close = difflib.get_close_matches(str(word), [str(option) for option in known], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def listing(items: Sequence[object], most: int = 8) -> str:
    """The first few items, quoted, for a message."""
    shown = ", ".join(repr(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Require one of a few plain values."""
    if not isinstance(value, str | Real | np.bool_ | None) or value not in choices:
        hint = suggestion(value, [c for c in choices if isinstance(c, str)]) if isinstance(value, str) else ""
        raise ValueError(f"{name}={value!r} is not an option. Choose from {listing(choices, 12)}.{hint}")


def check_auto(options: object, *names: str) -> None:
    """Require each of these attributes to be `"auto"` or a number: positive for a rate, and otherwise a count."""
    for name in names:
        if not isinstance(value := getattr(options, name), str):
            (check_positive if name == "learning_rate" else check_count)(name, value)
        elif value != "auto":
            raise ValueError(f"{name}={value!r} is not an option. Pass 'auto' or a number.")


def unless_auto(value: Any, default: Any) -> Any:
    """Return an option's value, or the default where it is `"auto"`."""
    return default if isinstance(value, str) else value


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Require a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def check_shape(name: str, value: Any) -> tuple[int, ...]:
    """Require the shape of one input: a size, or a sequence of them."""
    sizes = [value] if isinstance(value, Integral) else value
    if not isinstance(sizes, tuple | list) or not sizes:
        raise TypeError(f"{name} must be the shape of one input, such as (channels, height, width), not {value!r}.")
    return tuple(check_count(f"Each size in {name}", size) for size in sizes)


def looks_channels_last(shape: Sequence[int]) -> bool:
    """Whether an image's shape is more likely `(height, width, channels)` than `(channels, height, width)`."""
    return len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) > 4


def check_positive(name: str, value: Any) -> float:
    """Require a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value}.")
    return float(value)


def check_level(level: Any) -> float:
    """Require a coverage level, of an interval or a set, strictly between 0 and 1."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level!r}. For 95%, pass 0.95.")
    return float(level)


def off_mps(tensor: Tensor) -> Tensor:
    """The tensor, or a copy on the CPU if it is on Apple's GPU, which has no float64."""
    return tensor.cpu() if tensor.is_mps else tensor


def as_float64(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    """Numbers as a float64 tensor. A tensor keeps its gradient, and its device unless one is given."""
    if isinstance(value, Tensor):
        return off_mps(value).to(device=device, dtype=torch.float64)
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a number or an array of numbers: {error}.") from None
    return torch.from_numpy(array).to(device=device)


def check_finite(name: str, values: Tensor, remedy: str = "Remove or correct those values.") -> None:
    """Refuse NaN and infinity, and say where the first one is."""
    bad = ~torch.isfinite(values)
    if bad.any():
        where = f", the first at position {', '.join(map(str, bad.nonzero()[0].tolist()))}" if bad.ndim else ""
        kind = "NaN" if values[bad][0].isnan() else "infinity"
        raise ValueError(f"{name} contains {kind}: {int(bad.sum())} value(s) are not finite{where}. {remedy}")


def check_non_negative(name: str, values: Tensor) -> None:
    """Require finite values of zero or more."""
    check_finite(name, values)
    if (values < 0).any():
        raise ValueError(f"{name} must not be negative, but has {values.min().item():g}. Use 0 or more.")
