"""Refusing, before any work starts, what cannot fit in memory."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from dkgp.exceptions import TooLargeError

# Smaller requests are not worth the system calls.
_ALWAYS_FITS = 2**26
_CGROUP_FILES = [
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
]


def require_memory(size: float, device: torch.device, what: str, remedy: str) -> None:
    """Raise `TooLargeError` unless `size` bytes are free on the device."""
    if size > _ALWAYS_FITS and size > (free := free_memory(device)):
        raise TooLargeError(
            f"{what} needs about {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. {remedy}"
        )


def free_memory(device: torch.device) -> float:
    """The bytes that this process can still use, within any container or address-space limit."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [math.inf]
    with suppress(OSError, ValueError, AttributeError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):
        limits.append(1024 * _figure("/proc/meminfo", "MemAvailable:"))
    with suppress(OSError, ValueError):
        used = 1024 * _figure("/proc/self/status", "VmSize:")
        limits.append(_figure("/proc/self/limits", "Max address space") - used)
    for limit, usage, label in _CGROUP_FILES:
        with suppress(OSError, ValueError):
            limits.append(int(Path(limit).read_text()) - _figure(usage, label))
    return min(limits)


def _figure(path: str, label: str) -> int:
    """The number that follows a label at the start of a line of a system file."""
    match = re.search(rf"^{label}\s+(\d+)", Path(path).read_text(), re.MULTILINE)
    if match is None:
        raise ValueError(f"{path} gives no figure for {label}")
    return int(match[1])
