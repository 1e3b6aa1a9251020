"""Importing KeOps, if it is installed, without noise and without letting it break anything.

GPyTorch imports KeOps by itself. That prints warnings, starts a compiler, and crashes if KeOps's cache folder is
unusable. So `keops_first` runs this first, and it marks KeOps as absent if it cannot start or `DKGP_NATIVE` is 0.
"""

import contextlib
import importlib
import importlib.util
import io
import os
import sys
from collections.abc import Hashable, Iterator
from typing import Any

from filelock import FileLock

from dkgp._native.builder import may_compile


def _import() -> Any:
    if not may_compile():
        sys.modules.setdefault("pykeops", None)  # type: ignore[arg-type]
        return None
    if "pykeops" in sys.modules or importlib.util.find_spec("pykeops") is None:
        return sys.modules.get("pykeops")
    chosen = "KEOPS_VERBOSE" in os.environ
    os.environ.setdefault("KEOPS_VERBOSE", "0")
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            importlib.import_module("pykeops.torch")
    except (Exception, SystemExit):
        for name in [name for name in sys.modules if name.startswith("pykeops")]:
            del sys.modules[name]
        sys.modules["pykeops"] = None  # type: ignore[assignment]
    finally:
        if not chosen:
            del os.environ["KEOPS_VERBOSE"]
    return sys.modules["pykeops"]


pykeops = _import()
_compiled: set[Hashable] = set()


def cache_lock() -> FileLock:
    """Return the lock on the folder in which KeOps compiles, which all of a user's processes share."""
    return FileLock(os.path.join(pykeops.get_build_folder(), "dkgp.lock"))


@contextlib.contextmanager
def compiling(formula: Hashable) -> Iterator[None]:
    """Hold the lock while a formula is first used. Without it, a process can load another's half-written library."""
    with contextlib.nullcontext() if formula in _compiled else cache_lock():
        yield
    _compiled.add(formula)
