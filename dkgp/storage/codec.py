"""Objects to a JSON document and tensors, and back."""

import dataclasses
import hashlib
import math
import os
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor, nn

from dkgp._checks import listing
from dkgp._state import seeded
from dkgp._warnings import warn
from dkgp.exceptions import ModelFileError
from dkgp.storage import file, modules
from dkgp.storage.registry import BY_CLASS, BY_NAME, Entry
from dkgp.storage.third_party import FUNCTIONS

_DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float64)}
_BIT_GENERATORS = {
    cls.__name__: cls
    for cls in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
}


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write an estimator, a posterior or an optimiser to one file. If that fails, any earlier file stays whole.

    The file holds the training rows, since a GP predicts from them. dkgp's classes, and the usual ones
    of GPyTorch and `torch.nn`, are saved completely. Of any other module only the weights are saved,
    and a warning says how to supply it to `load`.
    """
    if type(model) not in BY_CLASS or not hasattr(model, "_to_state"):
        swapped = isinstance(model, str | os.PathLike)
        hint = " The model comes first, and then the path." if swapped else " Save a pipeline with joblib."
        hint = " Save its attribute `optimizer`." if isinstance(model, dict) and "optimizer" in model else hint
        raise TypeError(f"model must be a dkgp estimator, posterior or optimiser, not a {type(model).__name__}.{hint}")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file name, not a {type(path).__name__}.")
    writer = _Writer()
    with torch.no_grad():
        document = writer.encode(model, [])
    if writer.foreign:
        # One keyword also serves every path that ends with it.
        own = {k: v for k, v in writer.foreign.items() if not any(k.endswith(f"__{end}") for end in writer.foreign)}
        wanted = ", ".join(f"{key}={name}(...)" for key, name in own.items())
        message = f"The file holds only the weights of your own modules. Open it with dkgp.load(path, {wanted})."
        warn(message, UserWarning)
    file.write(path, document, writer.tensors)


def load(path: str | os.PathLike[str], **supplied: nn.Module) -> Any:
    """Read a file that `save` wrote, onto the CPU. No code in the file is run.

    Args:
        path: The file.
        **supplied: Your own modules, by their parameter's path: `kernel=MyKernel()`, or
            `kernel__network=MyNet()`, which `network=` abbreviates. They are copied, and the copies get
            their weights from the file.

    Raises:
        ModelFileError: The file is truncated, altered, not dkgp's or from a newer format, or a supplied
            module does not reproduce the predictions that were saved with it.
    """
    # Constructors draw their first weights from the global generator.
    with torch.inference_mode(False), torch.no_grad(), seeded(0):
        try:
            document, tensors = file.read(path)
            if document["type"] == "checkpoint":
                raise ModelFileError(
                    f"{path} is a checkpoint, not a model. To go on from it, fit again with the option checkpoint=path."
                )
            reader = _Reader(tensors, supplied)
            model = reader.decode(document)
        except ModelFileError:
            raise
        except (KeyError, IndexError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            cause = "Check the modules that you supplied" if supplied else "It is not as dkgp.save wrote it"
            raise ModelFileError(f"The model in {path} cannot be rebuilt ({error!r}). {cause}.") from error
    if unused := sorted(supplied.keys() - reader.used):
        raise TypeError(f"The model in {path} has no use for {listing(unused)}. Call load without it.")
    return model


def write_checkpoint(path: str | os.PathLike[str], state: dict[str, Any]) -> None:
    """Write plain values and tensors, as safely as a model."""
    writer = _Writer()
    with torch.no_grad():
        file.write(path, {"type": "checkpoint", "state": writer.encode(state, [])}, writer.tensors)


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The reverse, onto the CPU."""
    document, tensors = file.read(path)
    if document["type"] != "checkpoint":
        raise ModelFileError(f"{path} is a saved model, not a checkpoint.")
    return _Reader(tensors, {}).decode(document["state"])


class _Writer:
    """Every node that is not a JSON scalar or list is an object whose `type` says what it is."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.foreign: dict[str, str] = {}
        self._seen: list[nn.Module] = []
        self._keys: dict[Any, str] = {}

    def encode(self, value: Any, path: list[str]) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, nn.Module):
            return self._module(value, path)
        if type(value) in BY_CLASS:
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else None
            state = value._to_state() if fields is None else {f.name: getattr(value, f.name) for f in fields}
            return {"type": "object", "class": BY_CLASS[type(value)].name, "state": self.encode(state, path)}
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

    def _store(self, tensor: Tensor) -> str:
        """The key of a tensor. Equal ones share it, since a model holds several copies of a network."""
        content = hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).digest()
        key = self._keys.setdefault((tensor.shape, tensor.dtype, content), str(len(self.tensors)))
        self.tensors.setdefault(key, tensor)
        return key

    def _other(self, value: Any, path: list[str]) -> Any:
        if isinstance(value, np.ndarray):
            return {"type": "array", "dtype": value.dtype.str, "items": self.encode(value.tolist(), path)}
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, torch.dtype | torch.device):
            return {"type": type(value).__name__, "value": str(value)}
        if (
            isinstance(value, np.dtype)
            or value is float
            or (isinstance(value, type) and issubclass(value, np.floating))
        ):
            return np.dtype(value).name
        if isinstance(value, np.random.RandomState):
            return {"type": "RandomState", "state": self.encode(value.get_state(legacy=False), path)}
        if isinstance(value, np.random.Generator):
            return {"type": "Generator", "state": self.encode(value.bit_generator.state, path)}
        if isinstance(value, torch.Generator):
            return {"type": "torch.Generator", "state": self.encode(value.get_state(), path)}
        for name, function in FUNCTIONS.items():
            if value is function:
                return {"type": "function", "name": name}
        if hasattr(value, "__array__"):
            return self.encode(np.asarray(value), path)
        remedy = "Use a torch.nn.Module in its place." if callable(value) else "Remove or replace it."
        raise TypeError(f"{'__'.join(path)} is a {type(value).__name__}, which cannot be saved. {remedy}")

    def _module(self, module: nn.Module, path: list[str]) -> Any:
        for number, seen in enumerate(self._seen):
            if seen is module:
                return {"type": "same module", "number": number}
        node: dict[str, Any] = {"number": len(self._seen), "training": module.training}
        self._seen.append(module)
        if not modules.can_rebuild(module):
            self.foreign["__".join(path)] = name = type(module).__name__
            tensors = self.encode(modules.all_tensors(module), path)
            return node | {"type": "supplied module", "class": name, "path": path, "tensors": tensors}
        entry, wrapped = BY_CLASS[type(module)], getattr(module, "_wraps", None)
        assert entry.arguments is not None

        def parts(values: dict[str, Any]) -> dict[str, Any]:
            return {key: self.encode(item, path if key == wrapped else [*path, key]) for key, item in values.items()}

        node |= {"type": "module", "class": entry.name, "arguments": parts(entry.arguments(module))}
        if not isinstance(module, gpytorch.priors.Prior):  # a prior's arguments are all of it
            node["tensors"], node["children"] = parts(modules.own_tensors(module)), parts(module._modules)
            node["priors"] = {name: modules.prior_target(module, name) for name in getattr(module, "_priors", {})}
            node["unset"] = getattr(module, "unset", None)
        return node


class _Reader:
    def __init__(self, tensors: dict[str, Tensor], supplied: dict[str, nn.Module]) -> None:
        self.tensors, self.supplied = tensors, supplied
        self.used: set[str] = set()
        self._built: dict[int, nn.Module] = {}

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        match node["type"]:
            case "float":
                return float(node["value"])
            case "tuple":
                return tuple(self.decode(node["items"]))
            case "dict":
                return self._parts(node["items"])
            case "tensor":
                return self.tensors[node["key"]].clone().requires_grad_(node["trainable"])
            case "array":
                return np.array(self.decode(node["items"]), dtype=node["dtype"])
            case "dtype":
                return _DTYPES[node["value"]]
            case "device":
                return torch.device(node["value"])
            case "function":
                return FUNCTIONS[node["name"]]
            case "RandomState" | "Generator":
                state = self.decode(node["state"])
                bits = _BIT_GENERATORS[state["bit_generator"]]()
                bits.state = state
                return np.random.Generator(bits) if node["type"] == "Generator" else np.random.RandomState(bits)
            case "torch.Generator":
                return torch.Generator().set_state(self.decode(node["state"]))
            case "object":
                cls: Any = _entry(node["class"]).cls
                state = self.decode(node["state"])
                return cls(**state) if dataclasses.is_dataclass(cls) else cls._from_state(state)  # type: ignore[operator]
            case "same module":
                return self._built[node["number"]]
            case "module" | "supplied module":
                built = self._module(node) if node["type"] == "module" else self._supplied(node)
                return self._built.setdefault(node["number"], built)
        raise ValueError(f"unknown node {node['type']!r}")

    def _parts(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {key: self.decode(node) for key, node in nodes.items()}

    def _supplied(self, node: dict[str, Any]) -> nn.Module:
        key, template = modules.find_supplied(node["path"], self.supplied, node["class"])
        self.used.add(key)
        return modules.refill(template, self.decode(node["tensors"]), node["training"], key)

    def _module(self, node: dict[str, Any]) -> nn.Module:
        module = _entry(node["class"]).cls(**self._parts(node["arguments"]))
        module.training = node["training"]
        for name, value in self._parts(node.get("tensors", {})).items():
            modules.set_tensor(module, name, value)
        for name, child in self._parts(node.get("children", {})).items():
            if name in node["priors"]:
                modules.attach_prior(module, name, child, node["priors"][name])
            elif isinstance(child, gpytorch.constraints.Interval):
                module.register_constraint(name.removesuffix("_constraint"), child)
            else:
                module._modules[name] = child
        if node.get("unset") is not None:
            module.unset = node["unset"]
        return module


def _entry(name: str) -> Entry:
    if name not in BY_NAME:
        raise ModelFileError(f"The file holds a {name!r}, which this release of dkgp does not know. Upgrade dkgp.")
    return BY_NAME[name]
