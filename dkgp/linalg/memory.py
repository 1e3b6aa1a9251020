"""Refusing what cannot fit in memory: before any work starts, or else when an allocation fails."""

import math
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import psutil
import torch

from dkgp.exceptions import TooLargeError

# Smaller requests are not worth the system calls.
_ALWAYS_FITS = 2**26
_ROOT = Path("/")
# By the type of a cgroup file system: its usual mount point, the files of limits, and the file of usage.
_CGROUPS = {
    "cgroup2": ("/sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current"),
    "cgroup": ("/sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes"),
}
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")
# torch's CPU allocator fails with a plain RuntimeError.
_ALLOCATOR_ERRORS = "can't allocate memory|not enough memory|out of memory|bad_alloc|size calculation overflowed"


def require_memory(size: float, device: torch.device, what: str, remedy: str) -> None:
    """Raise `TooLargeError` unless `size` bytes are free on the device."""
    if size > _ALWAYS_FITS and size > (free := free_memory(device)):
        needed = min(size, sys.float_info.max) / 1e9
        raise TooLargeError(
            f"{what} needs about {needed:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. {remedy}"
        )


@contextmanager
def within_memory(what: str, remedy: str) -> Iterator[None]:
    """Turn a failed allocation into `TooLargeError`, for needs that no estimate foresaw. It is also a decorator."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        foreign = isinstance(error, RuntimeError) and not re.search(_ALLOCATOR_ERRORS, str(error))
        if foreign or isinstance(error, TooLargeError):
            raise
        traceback.clear_frames(error.__traceback__)  # or the exception would keep the large tensors alive
        raise TooLargeError(f"{what} ran out of memory. {remedy}") from error


def free_memory(device: torch.device) -> float:
    """Return the bytes that this process can still use, within its cgroups and resource limits. Swap does not count."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    rooms = [_room_in_cgroup(folder, kind) for folder, kind in _cgroups()]
    with suppress(OSError, psutil.Error):  # a sandbox may hide either figure
        rooms.append(psutil.virtual_memory().available)
    with suppress(OSError, psutil.Error):
        rooms.extend(_rooms_under_rlimits())
    return max(0, min(rooms, default=math.inf))


def _rooms_under_rlimits() -> Iterator[int]:
    """Yield the bytes left under the limits on the address space and on the data segment (`ulimit -v` and `-d`)."""
    try:
        import resource
    except ImportError:  # Windows
        return
    for name, counter in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
        limit = resource.getrlimit(getattr(resource, name))[0] if hasattr(resource, name) else resource.RLIM_INFINITY
        if limit != resource.RLIM_INFINITY:
            used = getattr(psutil.Process().memory_info(), counter, None)
            # macOS reserves far more addresses than any limit allows, and so cannot be enforcing it.
            if used is not None and (used <= limit or sys.platform != "darwin"):
                yield limit - used


def _cgroups() -> set[tuple[Path, str]]:
    """Return the folders of this process's memory cgroups and of all their visible ancestors, each with its type."""
    mounts = [(kind, "/", usual) for kind, (usual, *_) in _CGROUPS.items()]
    pattern = r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2|cgroup(?= \S+ \S*\bmemory\b))"
    mounts += [(kind, top, point) for top, point, kind in re.findall(pattern, _read("/proc/self/mountinfo"), re.M)]
    own = {
        "cgroup" if controllers else "cgroup2": path
        for controllers, path in re.findall(r"^\d+:(|[^:]*\bmemory\b[^:]*):(.*)$", _read("/proc/self/cgroup"), re.M)
    }
    folders = set()
    for kind, top, point in mounts:
        # A container may mount only its own part of the hierarchy, which starts at `top`.
        path = PurePosixPath(own.get(kind, top))
        if path.is_relative_to(top) and ".." not in path.relative_to(top).parts:
            inner = path.relative_to(top)
            folders |= {(Path(point) / part, kind) for part in (inner, *inner.parents)}
    return folders


def _room_in_cgroup(folder: Path, kind: str) -> float:
    """Return one cgroup's limit less its usage. Page cache counts as free, since the kernel drops it on need."""
    _, limit_files, usage_file = _CGROUPS[kind]
    limits = [int(text) for name in limit_files if (text := _read(folder / name).strip()).isdecimal()]
    if not limits:
        return math.inf
    stat = {name: int(value) for name, value in re.findall(r"^(\w+) (\d+)$", _read(folder / "memory.stat"), re.M)}
    if (usage := _read(folder / usage_file).strip()).isdecimal():
        used = int(usage) - sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in _RECLAIMABLE)
    else:
        used = stat.get("total_rss", stat.get("anon", 0))
    # Version 1 also reports the least limit of all ancestors, including those that a container hides.
    return min(*limits, stat.get("hierarchical_memory_limit", math.inf)) - max(0, used)


def _read(path: str | Path) -> str:
    """Return the text of a system file, or "" if it is missing or unreadable."""
    try:
        return (_ROOT / Path(path).relative_to("/")).read_text(errors="replace")
    except (OSError, ValueError):
        return ""
