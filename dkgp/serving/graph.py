"""A small builder of ONNX graphs, whose values are named by strings."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dkgp._extras import require
from dkgp.exceptions import TooLargeError

# ONNX's codes for the types of elements.
FLOAT, INT64, STRING, BOOL, DOUBLE = 1, 7, 8, 9, 11
_OPSETS, _IR_VERSION = {"": 20, "ai.onnx.ml": 2}, 9
_MOST_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes


def onnx() -> Any:
    """Return the module `onnx`."""
    return require("onnx", "onnx", "dkgp.export")


class Port(NamedTuple):
    """An input or an output of a graph. A dimension is a size, or the name of one that varies."""

    name: str
    type: int
    shape: Sequence[int | str]


class Node(NamedTuple):
    """One operation. If `operator` is an error, the operation has no translation."""

    operator: str | Exception
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]


class Graph:
    """Nodes in the order of their evaluation. Those on which no output depends are left out of the file.

    Args:
        outer: The graph in which this one is a loop's body. They share one copy of each constant.
    """

    def __init__(self, outer: "Graph | None" = None) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self._constants: dict[str, np.ndarray] = outer._constants if outer else {}
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count()

    def __call__(self, operator: str | Exception, *inputs: Any, **attributes: Any) -> str:
        """Add a node with one output. An input is a value's name, or else a constant."""
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str | Exception, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs."""
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        self.nodes.append(Node(operator, names, outputs := [self._name() for _ in range(count)], attributes))
        return outputs

    def _name(self) -> str:
        return f"dkgp/{next(self._numbers)}"

    def constant(self, values: Any) -> str:
        """Keep a copy of an array. Python's integers and empty lists become int64, and its floats float64."""
        array = np.asarray(values, np.int64 if isinstance(values, list | tuple) and not values else None, order="C")
        array = array.astype(np.int64) if array.dtype.kind == "i" and not isinstance(values, np.ndarray) else array
        digest = hashlib.blake2b(f"{array.dtype}{array.shape}".encode(), digest_size=10)
        digest.update(array.reshape(-1).view(np.uint8).data)
        if (name := f"dkgp/c{digest.hexdigest()}") not in self._constants:
            self._constants[name] = array.copy()
        return name

    def cast(self, value: str, to: int = DOUBLE) -> str:
        """Convert a value to another type."""
        return self("Cast", value, to=to)

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        """Give a value another shape."""
        return self("Reshape", value, list(shape), allowzero=1)

    def input(self, type: int, shape: Sequence[int | str], name: str | None = None) -> str:
        """Declare the next input."""
        self.inputs.append(Port(name or self._name(), type, shape))
        return self.inputs[-1].name

    def output(self, value: str, type: int, shape: Sequence[int | str], name: str | None = None) -> None:
        """Declare the next output."""
        self.outputs.append(Port(name or self._name(), type, shape))
        self.nodes.append(Node("Identity", [value], [self.outputs[-1].name], {}))

    def loop_body(self) -> tuple["Graph", str]:
        """Return the start of a body for a loop with a set number of steps, and the index of its step."""
        body = Graph(self)
        step = body.input(INT64, [])
        body.output(body.input(BOOL, []), BOOL, [])
        return body, step

    def proto(self, needed: set[str]) -> Any:
        """Return the `GraphProto` without constants, and add the names that it reads to `needed`."""
        helper, kept = onnx().helper, []
        needed.update(port.name for port in self.outputs)
        for operator, inputs, outputs, attributes in reversed(self.nodes):
            if needed.isdisjoint(outputs):
                continue
            if isinstance(operator, Exception):
                raise operator
            needed.update(inputs)
            given = {key: one.proto(needed) if isinstance(one, Graph) else one for key, one in attributes.items()}
            kept.append(helper.make_node(operator, inputs, outputs, **given))
        ports = ([helper.make_tensor_value_info(*port) for port in side] for side in (self.inputs, self.outputs))
        return helper.make_graph(kept[::-1], "dkgp", *ports)

    def serialized(self, metadata: dict[str, str], **fields: str) -> bytes:
        """Return the bytes of a model file that has this graph."""
        helper, needed = onnx().helper, set[str]()
        opsets = [helper.make_opsetid(*pair) for pair in _OPSETS.items()]
        model = helper.make_model(self.proto(needed), opset_imports=opsets, ir_version=_IR_VERSION, **fields)
        constants = {name: array for name, array in self._constants.items() if name in needed}
        if (size := sum(array.nbytes for array in constants.values())) > _MOST_BYTES:
            raise TooLargeError(
                f"model needs {size / 1e9:.1f} GB, but an ONNX file holds 2 GB. Fit a smaller one: a GP with "
                "inference='sparse' and fewer n_inducing, or Laplace with weights='last_layer'."
            )
        model.graph.initializer.extend(onnx().numpy_helper.from_array(one, name) for name, one in constants.items())
        helper.set_model_props(model, metadata)
        return model.SerializeToString()
