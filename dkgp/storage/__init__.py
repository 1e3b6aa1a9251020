"""The saved format: a checksummed safetensors file, and a registry of the classes that it may hold."""

from dkgp.storage.codec import load, save
from dkgp.storage.registry import register, register_module

__all__ = ["load", "register", "register_module", "save"]
