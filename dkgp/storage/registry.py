"""The classes that a file may name, and their schemas. Loading builds no others, so it runs no code from the file."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from dkgp._checks import listing
from dkgp._state.imports import importing

# Files put this before the names of the caller's classes, so that no later class of dkgp's can clash with one.
CUSTOM = "custom:"


@dataclasses.dataclass(frozen=True)
class Entry:
    """How one class is saved.

    Attributes:
        name: Its name in files. It never changes, even if the class moves.
        cls: The class.
        fields: The schema: the names of all that is saved. `"a.b"` is the key `b` of a dict in the field `a`.
        state: The function that returns an instance's fields by name. Unless the class has `_from_state`, they are
            its constructor's arguments.
    """

    name: str
    cls: type
    fields: frozenset[str]
    state: Callable[[Any], dict[str, Any]]

    @property
    def is_custom(self) -> bool:
        """Whether the class is the caller's. Its constructor then stands in for a schema."""
        return self.name.startswith(CUSTOM)

    def mismatch(self, state: dict[str, Any]) -> str:
        """Return how the fields of a state differ from the schema, or an empty string if they do not."""
        if self.is_custom:
            return ""
        nested = {field.partition(".")[0] for field in self.fields if "." in field} & state.keys()
        found = state.keys() - nested | {f"{outer}.{key}" for outer in nested for key in state[outer]}
        problems = {"lacks": self.fields - found, "has the unknown": found - self.fields}
        return " and ".join(f"{verb} {listing(sorted(names))}" for verb, names in problems.items() if names)


class _Entries(MutableMapping[Any, Entry]):
    """A table in which `dkgp._saved` declares dkgp's own classes once one is wanted, since it must import them."""

    def __init__(self, may_be_ours: Callable[[Any], bool]) -> None:
        self._known: dict[Any, Entry] = {}
        self._may_be_ours = may_be_ours

    def _declare(self, key: Any = None) -> None:
        """Declare classes until the `key` is among them, or else all."""
        with importing():
            for declare in importlib.import_module("dkgp._saved").DEFERRED:
                if key not in self._known:
                    declare()

    def __getitem__(self, key: Any) -> Entry:
        if key not in self._known and self._may_be_ours(key):
            self._declare(key)
        return self._known[key]

    def __setitem__(self, key: Any, entry: Entry) -> None:
        self._known[key] = entry

    def __delitem__(self, key: Any) -> None:
        del self._known[key]

    def __iter__(self) -> Iterator[Any]:
        self._declare()
        return iter(self._known)

    def __len__(self) -> int:
        self._declare()
        return len(self._known)


BY_NAME: MutableMapping[str, Entry] = _Entries(lambda name: not str(name).startswith(CUSTOM))
BY_CLASS: MutableMapping[type, Entry] = _Entries(lambda cls: str(cls.__module__).startswith("dkgp."))


def register_object(name: str, cls: Any, fields: str, **dicts: str) -> None:
    """Declare the schema of a class that has `_to_state`, or else is a dataclass.

    Its `_from_state` rebuilds it from the fields. If it has none, they are passed to its constructor by name.

    Args:
        name: Its name in files.
        cls: The class.
        fields: The names of its saved fields, separated by spaces.
        **dicts: Further fields that hold a dict, each with that dict's keys, separated by spaces.
    """

    def state(value: Any) -> dict[str, Any]:
        if hasattr(value, "_to_state"):
            return value._to_state()
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

    inner = [f"{outer}.{key}" for outer, keys in dicts.items() for key in keys.split()]
    BY_NAME[name] = BY_CLASS[cls] = Entry(name, cls, frozenset([*fields.split(), *inner]), state)


def register_module(name: str, cls: type, attributes: str = "", **computed: Callable[[Any], Any]) -> None:
    """Declare the schema of a torch module. Its constructor rebuilds it, and it then gets its tensors and children.

    A class whose constructor cannot take the fields by name defines `_from_state`.

    Args:
        name: Its name in files.
        cls: The class.
        attributes: Constructor arguments, separated by spaces, that an instance keeps under the same name.
        **computed: Other constructor arguments, as functions of an instance.
    """

    def arguments(module: Any) -> dict[str, Any]:
        plain = {key: getattr(module, key) for key in attributes.split()}
        return plain | {key: function(module) for key, function in computed.items()}

    BY_NAME[name] = BY_CLASS[cls] = Entry(name, cls, frozenset([*attributes.split(), *computed]), arguments)
