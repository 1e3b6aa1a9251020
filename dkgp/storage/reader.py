"""The decoder, which turns a JSON document and tensors back into objects."""

import copy
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor, nn

from dkgp.exceptions import ModelFileError
from dkgp.storage import limits, modules, values
from dkgp.storage.registry import BY_NAME, CUSTOM
from dkgp.storage.third_party import FUNCTIONS
from dkgp.storage.tolerance import Tolerance


class Reader:
    """Decodes the nodes of a `Writer`.

    Attributes:
        used: The keys of the supplied objects that were needed.
        has_own_code: Whether any module or class of the caller's has been met. It may have changed since the save.
    """

    def __init__(self, tensors: dict[str, Tensor], supplied: dict[str, Any]) -> None:
        self.tensors, self.supplied = tensors, supplied
        self.used: set[str] = set()
        self.has_own_code = False
        self._built: dict[int, nn.Module] = {}
        self._allowance = limits.Allowance()
        self._precisions = {torch.float64}

    def decode(self, node: Any) -> Any:
        """Return the value that a node stands for."""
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
                return self._object(node)
            case "supplied object":
                return copy.deepcopy(self._given(node)[1])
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

    def _fields(self, node: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return the class that a node names, and its decoded fields, which agree with that class's schema."""
        name, is_module = node["class"], node["type"] == "module"
        if name not in BY_NAME and name.startswith(CUSTOM):
            raise ModelFileError(
                f"The file holds a {name.removeprefix(CUSTOM)!r}, which is not one of dkgp's classes. Before loading, "
                "import the module that defines it with @dkgp.register."
            )
        if name not in BY_NAME:
            raise ModelFileError(f"The file holds a {name!r}, which this release of dkgp does not know. Upgrade dkgp.")
        entry = BY_NAME[name]
        self.has_own_code |= entry.is_custom
        if issubclass(entry.cls, nn.Module) != is_module:
            raise TypeError(f"{name} is no {node['type']}")
        state = self._parts(node["arguments"] if is_module else node["state"]["items"])
        if problem := entry.mismatch(state):
            raise ValueError(f"its {name} {problem}")
        return entry.cls, state

    def _object(self, node: dict[str, Any]) -> Any:
        cls, state = self._fields(node)
        built = cls._from_state(state) if hasattr(cls, "_from_state") else cls(**state)
        if hasattr(built, "_check_state"):
            built._check_state(state, Tolerance.of(self._precisions, supplied=self.has_own_code))
        return built

    def _parts(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {key: self.decode(node) for key, node in nodes.items()}

    def _given(self, node: dict[str, Any]) -> tuple[str, Any]:
        """Return the keyword of `load` that serves a node, and its object."""
        is_module = node["type"] == "supplied module"
        key, given = modules.find_supplied(node["path"], self.supplied, node["class"], is_module, "frozen" in node)
        self.used.add(key)
        self.has_own_code |= is_module
        return key, given

    def _supplied(self, node: dict[str, Any]) -> nn.Module:
        key, template = self._given(node)
        return modules.refill(
            template, self.decode(node["tensors"]), node["training"], key, self.decode(node.get("frozen"))
        )

    def _module(self, node: dict[str, Any]) -> nn.Module:
        cls, arguments = self._fields(node)
        limits.check_arguments(node["class"], arguments)
        # The children come first, since their tensors earn the allowance for a constructor that makes them too.
        tensors, children = self._parts(node.get("tensors", {})), self._parts(node.get("children", {}))
        self._allowance.earn(tensors.values())
        with self._allowance:
            module = cls._from_state(arguments) if "_from_state" in vars(cls) else cls(**arguments)
        module.training = node["training"]
        for name, value in tensors.items():
            modules.set_tensor(module, name, value)
        for name, child in children.items():
            if name in node["priors"]:
                modules.attach_prior(module, name, child, node["priors"][name])
            elif isinstance(child, gpytorch.constraints.Interval):
                module.register_constraint(name.removesuffix("_constraint"), child)
            else:
                module._modules[name] = child
        for key in "unset", *modules.KERNEL_OPTIONS:
            if node.get(key) is not None:
                setattr(module, key, self.decode(node[key]))
        return module
