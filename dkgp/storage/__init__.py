"""Internal: the saved format: a checksummed safetensors file, and a registry of the classes that it may hold."""

from dkgp.storage.api import load, read_checkpoint, save, write_checkpoint
from dkgp.storage.custom import register
from dkgp.storage.digests import digest
from dkgp.storage.tolerance import Tolerance

__all__ = ["Tolerance", "digest", "load", "read_checkpoint", "register", "save", "write_checkpoint"]
