"""For each older format version, the function that turns its document into the next version's."""

from collections.abc import Callable, Iterator
from typing import Any


def _states(node: Any, class_name: str) -> Iterator[dict[str, Any]]:
    """The saved fields of every object of one class."""
    waiting = [node]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            if node.get("type") == "object" and node.get("class") == class_name:
                yield node["state"]["items"]
            node = list(node.values())
        waiting += [part for part in node if isinstance(part, dict | list)] if isinstance(node, list) else []


def _add_solutions(document: Any) -> Any:
    """Version 2 keeps the solution α of each exact solve. Without one, loading solves again."""
    for state in _states(document, "ExactPosterior"):
        state["arguments"]["items"]["alpha"] = None
    for state in _states(document, "Conditioned"):
        state["alpha"] = None
    return document


MIGRATIONS: dict[int, Callable[[Any], Any]] = {1: _add_solutions}
