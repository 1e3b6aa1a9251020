"""Warnings that point at the caller's own line, and that a model can keep for its summary."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from dkgp._state import set_for_block, shared

_notes: ContextVar[tuple[list[str], ...]] = ContextVar("notes", default=())
_muted: ContextVar[bool] = ContextVar("muted", default=False)
_silent: ContextVar[bool] = ContextVar("silent", default=False)


def warn(message: str, category: type[Warning]) -> None:
    """Warn, from the nearest frame outside dkgp and torch."""
    if _muted.get():
        return
    for notes in _notes.get():
        notes += [] if message in notes else [message]
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("dkgp", "torch", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def noting() -> Iterator[list[str]]:
    """Also collect dkgp's warning messages in a list, whatever the caller's filters do with them."""
    with set_for_block(_notes, (*_notes.get(), notes := list[str]())):
        yield notes


@contextmanager
def quietly() -> Iterator[None]:
    """Drop dkgp's warnings, in this thread alone."""
    with set_for_block(_muted, True):
        yield


@contextmanager
def silenced() -> Iterator[None]:
    """Drop other libraries' warnings too, in this thread alone. `warnings.catch_warnings` would affect all threads."""
    with set_for_block(_silent, True), _hooks():
        yield


class _MatchesWhileSilent(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _silent.get()


class _Silenced(Warning, metaclass=_MatchesWhileSilent):
    """As a filter's category, it matches every warning of a silenced thread and none of any other."""


@shared
@contextmanager
def _hooks() -> Iterator[None]:
    """Install the filter, and a `showwarning` for warnings that BoTorch forces past the filters."""
    show = warnings.showwarning

    def show_unless_silent(*args: Any, **kwargs: Any) -> None:
        if not _silent.get():
            show(*args, **kwargs)

    warnings.showwarning = show_unless_silent
    warnings.filterwarnings("ignore", category=_Silenced)
    try:
        yield
    finally:
        with suppress(ValueError):
            warnings.filters.remove(("ignore", None, _Silenced, None, 0))  # type: ignore[attr-defined]
        if warnings.showwarning is show_unless_silent:
            warnings.showwarning = show
