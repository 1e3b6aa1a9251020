"""The steps that turn an older file's document into one of the current format.

A step edits the JSON document in place, so its values are nodes as `Writer` encodes them. It names classes and fields
as the files of its version did, and never imports a class.
"""

from collections.abc import Callable, Iterator
from typing import Any

FORMAT_VERSION = 3


def nodes(document: Any, *class_names: str) -> Iterator[dict[str, Any]]:
    """Yield the node of every object or module of the named classes, outermost first."""
    waiting = [document]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            if node.get("type") in ("object", "module") and node.get("class") in class_names:
                yield node
            node = list(node.values())
        waiting += [part for part in node if isinstance(part, dict | list)] if isinstance(node, list) else []


def states(document: Any, *class_names: str, within: str | None = None) -> Iterator[dict[str, Any]]:
    """Yield the fields of every object of the named classes, or the constructor's arguments of every such module.

    Args:
        document: The file's document, or any node of it.
        *class_names: The classes' names in files.
        within: A field that holds a dict, such as a posterior's `"arguments"`, whose items to yield instead.
    """
    for node in nodes(document, *class_names):
        state = node["arguments"] if node["type"] == "module" else node["state"]["items"]
        yield state if within is None else state[within]["items"]


def _add(class_name: str, within: str | None = None, **defaults: Any) -> Callable[[Any], None]:
    """Return the step that gives every object of a class these fields, where it lacks them."""

    def step(document: Any) -> None:
        for state in states(document, class_name, within=within):
            state |= defaults | state

    return step


# For each older version, the steps that lead to the next, in order.
MIGRATIONS: dict[int, list[Callable[[Any], None]]] = {
    1: [
        # Version 2 keeps the solution α of each exact solve. Without one, loading solves again.
        _add("ExactPosterior", within="arguments", alpha=None),
        _add("Conditioned", alpha=None),
        # The earliest files of version 1 lack these.
        _add("bo.Optimizer", replaced=[]),
        _add("DeepKernel", input_shape=None),
        _add("History", recoveries=0),
        _add("ImageEncoder", flat=False),
    ],
    2: [],
}


def migrate(document: Any, version: int) -> None:
    """Bring a document of a format version up to the current one, in place."""
    for older in range(version, FORMAT_VERSION):
        for step in MIGRATIONS[older]:
            step(document)
