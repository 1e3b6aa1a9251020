"""Warnings that point at the caller's own line, and that a model can keep for its summary."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_notes: ContextVar[tuple[list[str], ...]] = ContextVar("notes", default=())
_muted: ContextVar[bool] = ContextVar("muted", default=False)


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
    """Collect the messages too, whatever the caller's filters do with them."""
    token = _notes.set((*_notes.get(), notes := list[str]()))
    try:
        yield notes
    finally:
        _notes.reset(token)


@contextmanager
def quietly() -> Iterator[None]:
    """Drop dkgp's warnings, in this thread alone."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)
