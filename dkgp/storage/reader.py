"""From a JSON document and tensors back to objects."""

import dataclasses
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor, nn

from dkgp.exceptions import ModelFileError
from dkgp.storage import limits, modules, values
from dkgp.storage.registry import BY_NAME, Entry
from dkgp.storage.third_party import FUNCTIONS
from dkgp.storage.tolerance import Tolerance


class Reader:
    """Decodes the nodes of a `Writer`.

    Attributes:
        used: The keys of the supplied modules that were needed.
    """

    def __init__(self, tensors: dict[str, Tensor], supplied: dict[str, nn.Module]) -> None:
        self.tensors, self.supplied = tensors, supplied
        self.used: set[str] = set()
        self._built: dict[int, nn.Module] = {}
        self._allowance = limits.Allowance()
        self._precisions = {torch.float64}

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
            case "function":
                return FUNCTIONS[node["name"]]
            case "object":
                return self._object(_entry(node["class"]).cls, self.decode(node["state"]))
            case "same module":
                return self._built[node["number"]]
            case "module" | "supplied module":
                built = self._module(node) if node["type"] == "module" else self._supplied(node)
                self._precisions |= modules.network_precisions(built)
                return self._built.setdefault(node["number"], built)
        parts = self._parts({key: part for key, part in node.items() if key != "type"})
        if node["type"] == "array":
            width = np.dtype(parts["dtype"]).itemsize - limits.WIDEST_CELL
            self._allowance.spend(width * np.array(parts["items"], dtype=object).size)
        return values.BUILDERS[node["type"]](**parts)

    def _object(self, cls: Any, state: dict[str, Any]) -> Any:
        if dataclasses.is_dataclass(cls):
            return cls(**state)  # type: ignore[operator]
        built = cls._from_state(state)
        if hasattr(built, "_check_state"):
            built._check_state(state, Tolerance.of(self._precisions, supplied=bool(self.used)))
        return built

    def _parts(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {key: self.decode(node) for key, node in nodes.items()}

    def _supplied(self, node: dict[str, Any]) -> nn.Module:
        key, template = modules.find_supplied(node["path"], self.supplied, node["class"])
        self.used.add(key)
        return modules.refill(template, self.decode(node["tensors"]), node["training"], key)

    def _module(self, node: dict[str, Any]) -> nn.Module:
        entry, arguments = _entry(node["class"]), self._parts(node["arguments"])
        if entry.arguments is None:
            raise TypeError(f"{entry.name} is not a module")
        limits.check_arguments(entry.name, arguments)
        tensors = self._parts(node.get("tensors", {}))
        self._allowance.earn(tensors.values())
        with self._allowance:
            module = entry.cls(**arguments)
        module.training = node["training"]
        for name, value in tensors.items():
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
