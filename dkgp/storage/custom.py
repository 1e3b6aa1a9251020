"""`register`, by which classes from outside the package are saved completely."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import gpytorch

from dkgp.storage.registry import BY_CLASS, BY_NAME, CUSTOM, Entry

Class = TypeVar("Class", bound=type)

# Callers could register these before dkgp had classes of the same names, and so still can. Files tell the two apart.
_ONCE_FREE = "Beta", "Binomial", "Gamma", "NegativeBinomial", "Ordinal", "Tweedie"


def register(name: str, *, arguments: Sequence[str] | None = None) -> Callable[[Class], Class]:
    """Let `save` and `load` handle a class of your own, such as a kernel, a likelihood or a solver.

    A file then holds the constructor's arguments, which are read from the attributes of the same names. Those of a
    dataclass are its fields. Of a torch module it also holds the parameters, buffers and submodules. `load` calls the
    constructor again, so the class must have been imported by then.

    Args:
        name: The class's name in files, such as `"my.Cauchy"`. Keep it when the class is renamed or moved.
        arguments: The names of the constructor's arguments to save. By default, all that its signature names, apart
            from a kernel's optional hyperparameters, priors and constraints, which are saved with its tensors.

    Returns:
        A decorator, which returns the class unchanged.

    Raises:
        ValueError: The name belongs to dkgp or to another class, or dkgp saves the class already.

    Example:
        >>> import torch, dkgp
        >>> @dkgp.register("my.Sine")
        ... class Sine(torch.nn.Module):
        ...     def __init__(self, frequency=1.0):
        ...         super().__init__()
        ...         self.frequency = frequency
        ...
        ...     def forward(self, x):
        ...         return (self.frequency * x).sin()
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'name must be a non-empty string, as in @dkgp.register("my.Name"), not {name!r}.')
    if arguments is not None and not (isinstance(arguments, list | tuple) and all(type(a) is str for a in arguments)):
        raise TypeError(f"arguments must be a list of names, not {arguments!r}.")

    def decorate(cls: Class) -> Class:
        if not isinstance(cls, type):
            raise TypeError(f"register decorates a class, not {cls!r}.")
        if cls in BY_CLASS and not BY_CLASS[cls].is_custom:
            raise ValueError(f"dkgp saves {cls.__name__} already. Register only your own classes.")
        taken = BY_NAME.get(CUSTOM + name) or (None if name in _ONCE_FREE else BY_NAME.get(name))
        if taken and not (taken.is_custom and _qualified(taken.cls) == _qualified(cls)):
            raise ValueError(f"The name {name!r} belongs to {_qualified(taken.cls)}. Choose another.")
        BY_NAME[CUSTOM + name] = BY_CLASS[cls] = Entry(CUSTOM + name, cls, frozenset(), partial(_state, arguments))
        return cls

    return decorate


def _qualified(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _state(names: Sequence[str] | None, value: Any) -> dict[str, Any]:
    """Return the arguments with which an object's constructor makes it again."""
    cls, signature = type(value), inspect.signature(type(value))
    if hasattr(value, "_to_state"):  # it derives from an estimator or a posterior
        return value._to_state()
    if names is None:
        for base in cls.__mro__[1:]:
            if base in BY_CLASS and base.__init__ is cls.__init__:  # type: ignore[misc]
                return BY_CLASS[base].state(value)
        names = [one.name for one in signature.parameters.values() if _is_needed(one, value)]
    try:
        state = {name: getattr(value, name) for name in names}
        signature.bind(**state)
    except (AttributeError, TypeError) as error:
        raise TypeError(
            f"Cannot save the arguments of {cls.__name__}: {error}. Keep each in an attribute of the same name, or "
            "list those to save with dkgp.register(name, arguments=[...])."
        ) from None
    return state


def _is_needed(argument: inspect.Parameter, value: Any) -> bool:
    """Return whether an argument is saved by default. What a kernel's tensors and children restore is not."""
    if isinstance(value, gpytorch.kernels.Kernel) and argument.default is not argument.empty:
        restored = "fixed", "active_dims", *getattr(value, "declared", ())
        return argument.name not in restored and not argument.name.endswith(("_prior", "_constraint"))
    return argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
