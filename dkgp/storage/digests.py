"""Hashes that tell whether data and settings are the same as before."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def digest(parts: Iterable[Any]) -> str:
    """Return the SHA-256 hash of tensors, tables and plain values. A module counts by its layers, not its weights."""
    found = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            found.update(f"{part.dtype}{tuple(part.shape)}".encode())
            flat = part.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            found.update(flat.view(torch.uint8).numpy().data)
        else:
            plain = np.asarray(part).tolist() if hasattr(part, "__array__") else part
            found.update(re.sub(r" at 0x[0-9a-f]+", "", repr(plain)).encode())
    return found.hexdigest()
