"""Sums of kernels whose terms have names."""

import textwrap
from collections.abc import Iterable
from typing import Any, Self

from gpytorch.kernels import AdditiveKernel, ProductKernel
from gpytorch.kernels import Kernel as AnyKernel

from dkgp._checks import listing, suggestion

# The name of the component that is the model's mean function.
MEAN = "mean"


class Sum(AdditiveKernel):
    """A sum of kernels whose terms have names, by which `predict_components` takes a prediction apart.

    `kernel["trend"]` is the term of that name, also in a fitted `kernel_`. Adding a further kernel keeps the names,
    and the new term is named after its class.

    Args:
        **terms: Each term, under its name: one of dkgp's or GPyTorch's kernels, or a sum or product of them. The name
            `mean` is taken by the model's mean.

    Attributes:
        names (list): The terms' names.
        kernels (ModuleList): The terms, in the same order.

    Example:
        >>> from dkgp import kernels
        >>> kernel = kernels.Sum(trend=kernels.RBF(), week=kernels.Periodic(period=7))
        >>> kernel.names, round(kernel["week"].period.item())
        (['trend', 'week'], 7)
    """

    def __init__(self, /, *_unnamed: Any, **terms: AnyKernel) -> None:
        if _unnamed or not terms:
            problem = "was given a term with no name" if _unnamed else "has no terms"
            raise (TypeError if _unnamed else ValueError)(
                f"Sum {problem}. Pass each by name, as in Sum(trend=RBF(), season=Periodic())."
            )
        if MEAN in terms:
            raise ValueError(f"Sum cannot name a term {MEAN!r}, which stands for the model's mean. Use another name.")
        super().__init__(*(_checked(name, term) for name, term in terms.items()))
        self.names = list(terms)

    def __getitem__(self, index: Any) -> AnyKernel:
        if not isinstance(index, str):
            return super().__getitem__(index)  # GPyTorch's index into a batch
        if index not in self.names:
            raise KeyError(self._unknown(index))
        return self.kernels[self.names.index(index)]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def _unknown(self, name: str) -> str:
        return f"Sum has the terms {listing(self.names)}, not {name!r}.{suggestion(name, self.names)}"

    def set_params(self, **values: Any) -> Self:
        """Replace terms or set their parameters, so that a grid search can vary `kernel__trend__lengthscale`.

        Args:
            **values: A kernel for each `<term>`, or a value for each `<term>__<parameter>`.

        Returns:
            The kernel itself.
        """
        for key in sorted(values, key=len):  # a new term comes before its parameters
            name, _, parameter = key.partition("__")
            if name not in self.names:
                raise ValueError(self._unknown(name))
            if not parameter:
                self.kernels[self.names.index(name)] = _checked(name, values[key])
            elif hasattr(self[name], "set_params"):
                self[name].set_params(**{parameter: values[key]})
            else:
                kind = type(self[name]).__name__
                raise ValueError(f"{key} cannot be set on a {kind}. Set {name} to a whole new kernel.")
        return self

    def __add__(self, other: Any) -> "Sum":
        return _joined(self, _checked("new term", other))

    def __radd__(self, other: Any) -> "Sum":
        return _joined(_checked("new term", other), self)

    def __repr__(self) -> str:
        lines = "".join(f"{name}={_text(term)},\n" for name, term in zip(self.names, self.kernels, strict=True))
        return f"Sum(\n{textwrap.indent(lines, '  ')})"

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        """Return a sum with the saved names. Loading then puts the saved terms in their places."""
        return cls(**dict.fromkeys(state["names"], AdditiveKernel()))


def is_sum(kernel: AnyKernel) -> bool:
    """Whether a kernel is a `Sum` or GPyTorch's own sum, and not a subclass that may compute something else."""
    return type(kernel) in (AdditiveKernel, Sum)


def is_plain_sum(kernel: AnyKernel) -> bool:
    """Whether a kernel is a sum whose terms take the same inputs as it does."""
    return is_sum(kernel) and kernel.active_dims is None


def named_terms(kernel: AnyKernel) -> dict[str, AnyKernel]:
    """The terms of the outermost sum by name, or the kernel as the one term. Names are made up where there are none."""
    parts = list(kernel.kernels) if is_plain_sum(kernel) else [kernel]
    own = isinstance(kernel, Sum) and is_plain_sum(kernel)
    return dict(zip(kernel.names if own else _distinct(map(_name, parts)), parts, strict=True))


def _checked(name: str, term: Any) -> AnyKernel:
    if not isinstance(term, AnyKernel):
        hint = "Call the class to make one." if isinstance(term, type) else "Pass one, such as dkgp.kernels.RBF()."
        raise TypeError(f"Sum's {name} must be a kernel object of dkgp's or GPyTorch's, not {term!r}. {hint}")
    return term


def _joined(left: AnyKernel, right: AnyKernel) -> Sum:
    pairs = [*named_terms(left).items(), *named_terms(right).items()]
    return Sum(**dict(zip(_distinct(name for name, _ in pairs), (term for _, term in pairs), strict=True)))


def _name(kernel: AnyKernel) -> str:
    """A name such as `Matern(depth)` or `RBF * Periodic`. Wrappers that only rescale are left out of it."""
    if type(kernel).__name__ in ("Standardized", "ScaleKernel"):
        return _name(kernel.base_kernel)
    if is_sum(kernel):
        return f"({' + '.join(named_terms(kernel) if is_plain_sum(kernel) else map(_name, kernel.kernels))})"
    if type(kernel) is ProductKernel:
        return " * ".join(map(_name, kernel.kernels))
    columns = getattr(kernel, "columns", None)
    return type(kernel).__name__ + (f"({', '.join(map(str, columns))})" if columns else "")


def _distinct(names: Iterable[str]) -> list[str]:
    """The names, with a number after each repeat."""
    found: list[str] = []
    for stem in names:
        name, count = stem, 1
        while name in found:
            count += 1
            name = f"{stem}_{count}"
        found.append(name)
    return found


def _text(kernel: AnyKernel, bracket: bool = False) -> str:
    """A kernel's repr, with sums and products as they are written."""
    if type(kernel) is ProductKernel and kernel.active_dims is None:
        return " * ".join(_text(part, bracket=True) for part in kernel.kernels)
    if type(kernel) is AdditiveKernel and kernel.active_dims is None:
        text = " + ".join(map(_text, kernel.kernels))
        return f"({text})" if bracket else text
    return repr(kernel)
