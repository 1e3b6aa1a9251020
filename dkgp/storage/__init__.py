"""The saved format: a checksummed safetensors file, and a registry of the classes that it may hold."""

from dkgp.storage.api import load, read_checkpoint, save, write_checkpoint
from dkgp.storage.digests import digest
from dkgp.storage.registry import register, register_module
from dkgp.storage.tolerance import Tolerance

__all__ = ["Tolerance", "digest", "load", "read_checkpoint", "register", "register_module", "save", "write_checkpoint"]
