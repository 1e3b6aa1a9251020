"""Compiling a C file for this processor. It takes under a second, and leaves no file behind."""

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

_FLAGS = ["-O2", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC"]


def may_compile() -> bool:
    """Return whether the environment variable `DKGP_NATIVE` lets a compiler be started."""
    if (value := os.environ.get("DKGP_NATIVE") or "1") not in ("0", "1"):
        raise ValueError(f"DKGP_NATIVE is {value!r}. Set it to 0 to compile nothing at run time, or to 1, the default.")
    return value == "1"


def build(name: str, macros: Mapping[str, str] | None = None) -> ctypes.CDLL | None:
    """Compile and load this package's file `name.c`. Return `None` if that is turned off, or fails."""
    if not may_compile():
        return None
    flags = [*_FLAGS, *(f"-D{macro}={text}" for macro, text in (macros or {}).items())]
    flags += ["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            source, library = str(Path(__file__).with_name(f"{name}.c")), str(Path(folder, f"{name}.so"))
            command = [*shlex.split(os.environ.get("CC", "cc")), *flags, source, "-o", library]
            subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
            return ctypes.CDLL(library)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
