"""Internal: the saved format: a checksummed safetensors file, and a registry of the classes that it may hold."""

from dkgp.storage.api import load, read_checkpoint, save, write_checkpoint
from dkgp.storage.custom import register
from dkgp.storage.digests import digest
from dkgp.storage.registry import register_module, register_object
from dkgp.storage.tolerance import Tolerance

__all__ = [
    "Tolerance",
    "digest",
    "load",
    "read_checkpoint",
    "register",
    "register_module",
    "register_object",
    "save",
    "write_checkpoint",
]
