"""The encoder, which turns objects into a JSON document and tensors."""

import hashlib
import math
import os
from collections.abc import Sequence
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor, nn

from dkgp.storage import frozen, modules, values
from dkgp.storage.registry import BY_CLASS
from dkgp.storage.third_party import FUNCTIONS


class Writer:
    """Encodes objects as nodes. A node is a JSON scalar, a list, or a JSON object whose `type` says what it is.

    Args:
        bases: Frozen weights to leave out of every network that has them.

    Attributes:
        tensors: The tensors that the nodes refer to, by key.
        foreign: The class names of the modules and other objects that `load` must be given again, by parameter path.
    """

    def __init__(self, bases: Sequence[frozen.Base] = ()) -> None:
        self._bases = bases
        self.tensors: dict[str, Tensor] = {}
        self.foreign: dict[str, str] = {}
        self._seen: list[nn.Module] = []
        self._paths: dict[type, list[str]] = {}
        self._keys: dict[Any, str] = {}

    def encode(self, value: Any, path: list[str]) -> Any:
        """Return the node of a value. `path` is the chain of parameter names by which `load` would be given it."""
        if isinstance(value, np.generic) and value.dtype.kind not in "Mm":
            value = value.item()
        if isinstance(value, nn.Module):
            return self._module(value, path)
        if type(value) in BY_CLASS:
            return self._object(value, path)
        if modules.can_be_supplied(value):
            path = self._paths.setdefault(type(value), path)  # one keyword also serves the copies that a fit keeps
            self.foreign["__".join(path)] = name = type(value).__name__
            return {"type": "supplied object", "class": name, "path": path}
        if isinstance(value, float) and not math.isfinite(value):
            return {"type": "float", "value": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            items = [self.encode(item, path) for item in value]
            return items if isinstance(value, list) else {"type": "tuple", "items": items}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            # `kernel`, `kernel_` and the posterior's kernel are all copies of the caller's one parameter.
            return {"type": "dict", "items": {key: self.encode(item, [key.strip("_")]) for key, item in value.items()}}
        if isinstance(value, Tensor):
            key = self._store(torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value))
            return {"type": "tensor", "key": key, "trainable": isinstance(value, nn.Parameter) and value.requires_grad}
        return self._other(value, path)

    def _object(self, value: Any, path: list[str]) -> Any:
        entry = BY_CLASS[type(value)]
        if problem := entry.mismatch(state := entry.state(value)):
            raise TypeError(f"{entry.name} departs from its schema in dkgp/_saved.py: its state {problem}.")
        return {"type": "object", "class": entry.name, "state": self.encode(state, path)}

    def _store(self, tensor: Tensor) -> str:
        """Store a tensor and return its key. Equal ones share it, since a model holds several copies of a network."""
        content = hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).digest()
        key = self._keys.setdefault((tensor.shape, tensor.dtype, content), str(len(self.tensors)))
        self.tensors.setdefault(key, tensor)
        return key

    def _other(self, value: Any, path: list[str]) -> Any:
        if (plain := values.describe(value)) is not None:
            return {"type": plain[0]} | {key: self.encode(part, path) for key, part in plain[1].items()}
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        is_float_type = value is float or (isinstance(value, type) and issubclass(value, np.floating))
        if isinstance(value, np.dtype) or is_float_type:
            return np.dtype(value).name
        for name, function in FUNCTIONS.items():
            if value is function:
                return {"type": "function", "name": name}
        if hasattr(value, "__array__"):
            return self.encode(np.asarray(value), path)
        problem = f"{'__'.join(path)} is a {type(value).__name__}, which cannot be saved."
        if callable(value):
            raise TypeError(f"{problem} Use a torch.nn.Module in its place.")
        raise TypeError(f"{problem} Replace it, or decorate its class with dkgp.register.")

    def _module(self, module: nn.Module, path: list[str]) -> Any:
        for number, seen in enumerate(self._seen):
            if seen is module:
                return {"type": "same module", "number": number}
        node: dict[str, Any] = {"number": len(self._seen), "training": module.training}
        self._seen.append(module)
        left_out = frozen.records(module, self._bases) if self._bases else {}
        if left_out or not modules.can_rebuild(module):
            name = type(module).__name__
            if left_out:  # the caller knows that `load` will need it
                node["frozen"] = self.encode(left_out, path)
            else:
                self.foreign["__".join(path)] = name
            tensors = self.encode({k: v for k, v in modules.all_tensors(module).items() if k not in left_out}, path)
            return node | {"type": "supplied module", "class": name, "path": path, "tensors": tensors}
        entry, wrapped = BY_CLASS[type(module)], getattr(module, "_wraps", [])
        wrapped = [wrapped] if isinstance(wrapped, str) else wrapped

        def parts(named: dict[str, Any]) -> dict[str, Any]:
            return {key: self.encode(item, path if key in wrapped else [*path, key]) for key, item in named.items()}

        node |= {"type": "module", "class": entry.name, "arguments": parts(entry.state(module))}
        if not isinstance(module, gpytorch.priors.Prior):  # a prior's arguments are all of it
            node["tensors"], node["children"] = parts(modules.own_tensors(module)), parts(module._modules)
            node["priors"] = {name: modules.prior_target(module, name) for name in getattr(module, "_priors", {})}
            node["unset"] = getattr(module, "unset", None)
        if entry.is_custom and isinstance(module, gpytorch.kernels.Kernel):
            node |= parts({key: getattr(module, key, None) for key in modules.KERNEL_OPTIONS})
        return node
