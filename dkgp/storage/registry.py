"""The classes that a file may name. Loading builds these and nothing else, so it runs no code from the file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Arguments = Callable[[Any], dict[str, Any]]


@dataclass(frozen=True)
class Entry:
    """How one class is saved.

    Attributes:
        name: Its name in files. It never changes, even if the class moves.
        cls: The class.
        arguments: For a torch module, gives the constructor's arguments from an instance.
    """

    name: str
    cls: type
    arguments: Arguments | None = None


BY_NAME: dict[str, Entry] = {}
BY_CLASS: dict[type, Entry] = {}


def register(name: str, cls: type) -> None:
    """Allow a dataclass, or a class with `_to_state` and `_from_state`."""
    BY_NAME[name] = BY_CLASS[cls] = Entry(name, cls)


def register_module(name: str, cls: type, attributes: str = "", **computed: Callable[[Any], Any]) -> None:
    """Allow a torch module. It is rebuilt by its constructor, and then given its saved tensors and children.

    Args:
        name: Its name in files.
        cls: The class.
        attributes: Constructor arguments, separated by spaces, that an instance keeps under the same name.
        **computed: Other constructor arguments, as functions of an instance.
    """

    def arguments(module: Any) -> dict[str, Any]:
        plain = {key: getattr(module, key) for key in attributes.split()}
        return plain | {key: function(module) for key, function in computed.items()}

    BY_NAME[name] = BY_CLASS[cls] = Entry(name, cls, arguments)
