"""Attributes of a package that are imported at first use (PEP 562). This module imports nothing that is slow."""

import importlib
import importlib.util
import pkgutil
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

_turn = threading.RLock()
# GPyTorch's imports use parts of torch that are deprecated. A first use may be where warnings are errors.
_FILTER = ("ignore", None, DeprecationWarning, re.compile(r"(torch|gpytorch|linear_operator)\b"), 0)


@contextmanager
def importing() -> Iterator[None]:
    """Take turns to import. Threads that enter one package by different doors can each find the other's half done."""
    if _is_within_import():  # this thread holds a module's lock, for which the one whose turn it is may be waiting
        yield
        return
    filters: Any = warnings.filters
    with _turn, _usual_modes():
        filters.insert(0, _FILTER)
        try:
            yield
        finally:
            with suppress(ValueError):
                filters.remove(_FILTER)


@contextmanager
def _usual_modes() -> Iterator[None]:
    """Keep the caller's inference mode and default device from the tensors that a module makes as constants."""
    with ExitStack() as stack:
        if "torch" in sys.modules:
            import torch

            stack.enter_context(torch.inference_mode(False))
            if torch.empty(0).device.type != "cpu":
                stack.enter_context(torch.device("cpu"))
        yield


def _is_within_import() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__", "").startswith("dkgp."):
            return True
        frame = frame.f_back
    return False


def lazy(package: str, exports: Mapping[str, str] | None = None) -> None:
    """Give a package a `__getattr__`, by which its submodules and any further exports load at first use.

    Args:
        package: Its `__name__`.
        exports: By the name of a module within it, the names that it takes from there, separated by spaces. The
            package also imports them under `TYPE_CHECKING`, for type checkers and the API page.
    """
    homes = {name: f"{package}.{module}" for module, names in (exports or {}).items() for name in names.split()}
    own = sys.modules[package]

    def attribute(name: str) -> Any:
        may_be_module = name.isidentifier() and not name.startswith("__")
        if name not in homes and not (may_be_module and importlib.util.find_spec(f"{package}.{name}")):
            raise AttributeError(f"module {package!r} has no attribute {name!r}", name=name, obj=own)
        with importing():
            module = importlib.import_module(homes.get(name, f"{package}.{name}"))
            if name not in homes:
                return module
            return vars(own).setdefault(name, getattr(module, name))

    def names() -> list[str]:
        return sorted({*vars(own), *homes, *(found.name for found in pkgutil.iter_modules(own.__path__))})

    vars(own).update({"__getattr__": attribute} | ({"__dir__": names} if homes else {}))
