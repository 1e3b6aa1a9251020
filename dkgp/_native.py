"""Building a C file for this processor, at first use in a process. It takes under a second and leaves no file behind.

Whatever is built has a twin in torch operations, which runs where there is no C compiler that has OpenMP.
"""

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

_FLAGS = ["-O2", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC"]


def build(source: Path, macros: Mapping[str, str] | None = None) -> ctypes.CDLL | None:
    """The library, or `None` if it cannot be built here."""
    flags = [*_FLAGS, *(f"-D{name}={text}" for name, text in (macros or {}).items())]
    flags += ["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            library = str(Path(folder, "compiled.so"))
            command = [*shlex.split(os.environ.get("CC", "cc")), *flags, str(source), "-o", library]
            subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
            return ctypes.CDLL(library)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
