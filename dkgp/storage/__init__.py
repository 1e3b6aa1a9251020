"""The saved format: a checksummed safetensors file, and a registry of the classes that it may hold."""

from dkgp.storage.codec import load, read_checkpoint, save, write_checkpoint
from dkgp.storage.digests import digest
from dkgp.storage.registry import register, register_module

__all__ = ["digest", "load", "read_checkpoint", "register", "register_module", "save", "write_checkpoint"]
