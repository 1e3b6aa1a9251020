"""The public interface as plain data: every name in docs/api.md, with its members and their arguments."""

import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path

API = Path(__file__).parents[2] / "docs" / "api.md"
SPECIAL = {"__init__", "__call__", "__getitem__", "__len__", "__iter__"}


def documented_names():
    return re.findall(r"^::: (\S+)", API.read_text(), re.MULTILINE)


def arguments(function):
    """The name, kind and default of each argument. A required one has the default None, and others its repr."""
    return [
        [one.name, one.kind.name, None if one.default is one.empty else re.sub(r" at 0x\w+", "", repr(one.default))]
        for one in inspect.signature(function).parameters.values()
    ]


def describe(name):
    """The arguments of a function, or of each method of a class. Properties and fields map to None."""
    thing = pkgutil.resolve_name(name)
    if not inspect.isclass(thing):
        return {name: arguments(thing)}
    ours = [
        cls for cls in thing.__mro__ if cls.__module__.startswith("dkgp")
    ]  # other libraries keep their own promises
    members = {key for cls in ours for key in vars(cls) if not key.startswith("_") or key in SPECIAL}
    found = {f"{name}.{key}": None for key in fields(thing)} | {name: None}
    for key in sorted(members):
        member = getattr(thing, key)
        found[f"{name}.{key}"] = arguments(member) if is_ours(member) else None
    return found


def fields(cls):
    return [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def is_ours(member):
    return (inspect.isfunction(member) or inspect.ismethod(member)) and member.__module__.startswith("dkgp")


def breaks(released, current):
    """What a call that suits the released arguments could trip over in the current ones."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(current)}
    problems = []
    for place, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            problems += [] if any(kind == other for _, other, _ in current) else [f"{name} is gone"]
        elif name not in now:
            problems.append(f"{name} is gone")
        elif kind != "KEYWORD_ONLY" and now[name][:2] not in ((place, kind), (place, "POSITIONAL_OR_KEYWORD")):
            problems.append(f"{name} has moved")
        elif default is not None and now[name][2] != default:
            problems.append(f"{name} has another default")
    known = {name for name, _, _ in released}
    required = [name for name, kind, default in current if default is None and not kind.startswith("VAR_")]
    return problems + [f"{name} is new and required" for name in required if name not in known]
