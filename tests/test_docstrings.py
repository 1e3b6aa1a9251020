"""Every name in docs/api.md, and each of its public members, documents itself and its arguments."""

import functools
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from sklearn.base import BaseEstimator

NAMES = re.findall(r"^::: (\S+)", (Path(__file__).parents[1] / "docs/api.md").read_text("utf-8"), re.MULTILINE)


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == "dkgp"


def entries(doc, sections):
    """The names that have an entry in those sections of a Google-style docstring."""
    bodies = re.findall(rf"^(?:{sections}):\n((?: +.*\n|\n)+)", doc + "\n", re.MULTILINE)
    return set(re.findall(r"^    \**(\w+)(?: \(.*?\))?:\s+\S", "".join(bodies), re.MULTILINE))


def argument_gaps(label, function, doc, sections="Args"):
    """The arguments without an entry. A function of one or two may instead name them in backticks."""
    names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls") and name[0] != "_"]
    described = entries(doc, sections)
    if len(names) <= 2:
        described |= {word for code in re.findall(r"`([^`]+)`", doc) for word in re.findall(r"\w+", code)}
    missing = [name for name in names if name not in described]
    return [f"{label} does not describe {', '.join(missing)}"] if missing else []


def function_gaps(label, function, doc):
    return argument_gaps(label, function, doc) if doc else [f"{label} has no docstring"]


def function_of(member):
    """The function behind a method or a property, or None for any other attribute."""
    if isinstance(member, property | functools.cached_property):
        return member.fget if isinstance(member, property) else member.func
    member = member.__func__ if isinstance(member, classmethod | staticmethod) else member
    return member if inspect.isfunction(inspect.unwrap(member)) else None


def member_doc(cls, key):
    """A member's docstring, or that of the nearest member which it overrides."""
    functions = (function_of(vars(base)[key]) for base in cls.__mro__ if key in vars(base))
    return next((inspect.cleandoc(one.__doc__) for one in functions if one and one.__doc__), "")


def class_gaps(label, cls, is_ours=is_ours):
    doc = inspect.cleandoc(cls.__doc__ or "")
    if not doc or doc.startswith(f"{cls.__name__}("):  # a dataclass makes one up from its signature
        return [f"{label} has no docstring"]
    gaps = []
    if is_ours(next(base for base in cls.__mro__ if "__init__" in vars(base) or "_fields" in vars(base))):
        gaps += argument_gaps(label, cls, f"{doc}\n\n{member_doc(cls, '__init__')}", "Args|Attributes")
    if issubclass(cls, BaseEstimator) and not re.search(r"^Examples?:\n\s+>>>", doc, re.MULTILINE):
        gaps.append(f"{label} has no Example")
    for key in dir(cls):
        if key == "__call__" or not key.startswith("_"):
            function = function_of(inspect.getattr_static(cls, key))
            if function and is_ours(function):
                gaps += function_gaps(f"{label}.{key}", function, member_doc(cls, key))
    return gaps


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_documents_its_arguments(name):
    thing = pkgutil.resolve_name(name)
    gaps = class_gaps(name, thing) if inspect.isclass(thing) else function_gaps(name, thing, inspect.getdoc(thing))
    assert not gaps, "\n".join(["", *gaps])


def test_each_kind_of_gap_is_found():
    class Base(BaseEstimator):
        def inherited(self, x):
            """Takes `x`."""

    class Sample(Base):
        """An estimator that mentions `c`.

        Args:
            a: Described.

        Returns:
            b: Not an argument.
        """

        def __init__(self, a, b, c): ...

        def inherited(self, x): ...

        def short(self, x, y):
            """Takes `x` and y."""

        @property
        def bare(self): ...

    assert class_gaps("Sample", Sample, lambda thing: thing.__module__ == __name__) == [
        "Sample does not describe b, c",
        "Sample has no Example",
        "Sample.bare has no docstring",
        "Sample.short does not describe y",
    ]
