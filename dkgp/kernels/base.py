"""The base class of dkgp's kernels: positive parameters in the caller's units, and a choice of columns."""

import contextlib
import importlib
import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

import gpytorch
import torch
from gpytorch.constraints import Interval, Positive
from torch import Tensor

from dkgp import linalg
from dkgp._checks import as_float64, listing, suggestion
from dkgp.kernels.summary import DataSummary
from dkgp.kernels.sums import Sum
from dkgp.storage.modules import attach_prior

Columns = int | str | Sequence[int | str] | None
Values = float | Sequence[float] | Tensor | None

# Standard deviations of the weak priors, in natural-log units.
LENGTHSCALE_WIDTH = 1.7
VARIANCE_WIDTH = 2.5
# In a repr, more equal values than this, as a vector's entries have, are shown once with their count.
_LONGEST_RUN = 8


class Typical(NamedTuple):
    """A parameter's typical value for some data, and the width of the weak log-normal prior around it."""

    value: Tensor
    width: float | None


class Hyperparameter:
    """Declares, in the body of a `Kernel` subclass, a positive parameter that fitting learns.

    The attribute reads and sets the value, as a float64 tensor in the caller's units. Its logarithm is the torch
    parameter `raw_<name>`. The kernel's constructor then takes `<name>`, `<name>_prior` and `<name>_constraint`.

    Args:
        per_column: Whether it may have a value for each column (ARD). Its shape is then `(1, 1)` or `(1, d)`, as in
            GPyTorch. Otherwise it is one number, of shape `()`.
    """

    def __init__(self, per_column: bool = False) -> None:
        self.per_column = per_column

    def __set_name__(self, owner: type["Kernel"], name: str) -> None:
        self.name, self.raw = name, f"raw_{name}"
        owner.declared = {**owner.declared, name: self}

    def __get__(self, kernel: "Kernel | None", owner: type | None = None) -> Tensor:
        if kernel is None:
            return self  # type: ignore[return-value]
        raw = getattr(kernel, self.raw)
        raw = kernel.tied(raw) if self.name == kernel._tied_name else raw
        return kernel._constraints[f"{self.raw}_constraint"].transform(raw)

    def __set__(self, kernel: "Kernel", value: Values) -> None:
        label = f"{type(kernel).__name__}'s {self.name}"
        values = as_float64(label, value).detach()
        if values.numel() == 0 or not ((values > 0) & values.isfinite()).all():
            raise ValueError(f"{label} must be finite and above 0, not {value}. Or leave it as None.")
        raw, constraint = getattr(kernel, self.raw), kernel._constraints[f"{self.raw}_constraint"]
        values = self.shaped(values, kernel, label).to(raw)
        if not constraint.check(values):
            raise ValueError(f"{label} is {value}, outside its constraint {constraint}. Change one of them.")
        if values.numel() == 1 and raw.ndim == values.ndim:
            values = values.expand_as(raw)
        values = constraint.inverse_transform(values)
        if self.name == kernel._tied_name and kernel._is_compact and values.shape != raw.shape:
            values = kernel._compacted(values)
        raw.data = values.clone()
        kernel.unset = [name for name in kernel.unset if name != self.name]

    def shaped(self, values: Tensor, kernel: "Kernel", label: str) -> Tensor:
        """Reshape new values to the shape in which they are stored, or raise `ValueError`.

        Args:
            values: The values that are being assigned.
            kernel: The kernel that owns the parameter.
            label: The parameter's name in an error message.
        """
        if self.per_column and values.squeeze().ndim <= 1:
            return values.reshape(1, -1)
        if values.numel() == 1:
            return values.reshape(())
        expected = "one number, or one for each column" if self.per_column else "one number"
        raise ValueError(f"{label} must be {expected}, but has shape {tuple(values.shape)}.")


def inside(constraint: Interval, value: Tensor) -> Tensor:
    """A positive value, moved if need be to lie a little way inside a constraint's bounds."""
    low, high = constraint.lower_bound.to(value).clamp_min(0), constraint.upper_bound.to(value)
    margin = 0.05 * (high - low)
    return value.clamp(low + torch.minimum(margin, low), high - margin.nan_to_num(posinf=0))


def _column_keys(columns: Any, owner: str) -> list[int | str] | None:
    if columns is None:
        return None
    columns = columns.tolist() if hasattr(columns, "tolist") else columns
    keys = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
    if any(isinstance(key, bool) or not isinstance(key, Integral | str) for key in keys):
        raise TypeError(f"{owner}'s columns must be names or positions, not {columns!r}.")
    if not keys or len(set(keys)) < len(keys):
        raise ValueError(f"{owner}'s columns must list each column once, and at least one, not {columns!r}.")
    return [str(key) if isinstance(key, str) else int(key) for key in keys]


class Kernel(gpytorch.kernels.Kernel):
    """The base class of dkgp's kernels, and of your own.

    `kernel(x1, x2).to_dense()` is the covariance matrix `(..., n, m)` of inputs `(..., n, d)` and `(..., m, d)`.
    Kernels combine with `+` and `*`. A parameter left as `None` is set from the data when the kernel is fitted, and is
    1 until then. A given one is where fitting starts. Parameters are float64, and a result has the dtype of its inputs.

    A subclass declares each positive parameter as a `Hyperparameter`, and defines `covariance`. Those named
    `lengthscale` and `variance` get initial values and weak priors from the data; `typical` gives others theirs. Set
    `has_lengthscale = True` if the kernel is stationary and `lengthscale` is in the columns' units: a fit can then
    restart from shorter lengthscales, and reports `lengthscales_`.

    Args:
        columns: The columns that the kernel reads, by name or by position in the caller's table. All of them by
            default, but those of a `Group`. A categorical column stands for all of its levels, and a column of vectors
            for all of its entries.
        fixed: The names of parameters that fitting must not change, such as `"period"`.
        **options: The value of each declared parameter; and `<parameter>_prior` and `<parameter>_constraint`, as in
            GPyTorch, in the caller's units. Either of those replaces dkgp's weak prior on that parameter.

    Example:
        >>> import torch
        >>> from dkgp import kernels
        >>> class Cauchy(kernels.Kernel):
        ...     has_lengthscale = True
        ...     lengthscale = kernels.Hyperparameter(per_column=True)
        ...     variance = kernels.Hyperparameter()
        ...
        ...     def covariance(self, x1, x2, diag):
        ...         if not diag:
        ...             x1, x2 = x1[..., :, None, :], x2[..., None, :, :]
        ...         squared = ((x1 - x2) / self.lengthscale).square().sum(-1)
        ...         return self.variance / (1 + squared)
        >>> Cauchy(lengthscale=2.0)(torch.tensor([[0.0], [2.0]])).to_dense().tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """

    declared: ClassVar[dict[str, Hyperparameter]] = {}
    # Fitting expands parameters to one value per column, so `dkgp.load` takes their shapes from the file.
    _takes_saved_shapes = True
    # Whether zeroing all other columns gives a kernel of one column, as GPyTorch's `last_dim_is_batch` needs.
    _has_column_terms = True
    # The parameter whose value each of `column_groups` shares.
    _tied_name = "lengthscale"
    column_index: Tensor | None
    # A group index for each column. A category's one-hot columns form a group, and so do a vector's entries.
    # Where there are vectors, the raw parameter is *compact*: it has a value for each group, and not for each column.
    # Hundreds of copies of one value would slow a fit down, and outweigh the other columns in a shared prior.
    column_groups: Tensor | None

    def __init__(self, columns: Columns = None, *, fixed: str | Sequence[str] = (), **options: Any) -> None:
        super().__init__()
        owner = type(self).__name__
        self.columns = _column_keys(columns, owner)
        by_position = self.columns is not None and all(isinstance(key, int) for key in self.columns)
        self.register_buffer("column_index", torch.tensor(self.columns) if by_position else None)
        self.register_buffer("column_groups", None)
        self.unset: list[str] = []
        for name in self.declared:
            self._register(name, *(options.pop(name + end, None) for end in ("", "_constraint", "_prior")))
        for name in options:
            known = [stem + end for stem in self.declared for end in ("", "_constraint", "_prior")]
            hint = " Use columns=." if name == "active_dims" else suggestion(name, [*known, "columns", "fixed"])
            raise TypeError(f"{owner} takes no argument {name!r}.{hint}")
        for name in [fixed] if isinstance(fixed, str) else fixed:
            if name not in self.declared:
                raise ValueError(f"fixed names {name!r}, but {owner} has {listing(list(self.declared))}.")
            if name in self.unset:
                raise ValueError(f"fixed names {name!r}, but {owner} was given no value for it. Pass {name}=... too.")
            getattr(self, f"raw_{name}").requires_grad_(False)

    def _register(self, name: str, value: Values, constraint: Interval | None, prior: Any) -> None:
        raw = f"raw_{name}"
        self.register_parameter(raw, torch.nn.Parameter(torch.zeros((), dtype=torch.float64)))
        if constraint is None and isinstance(prior, gpytorch.priors.UniformPrior):
            constraint = Interval(prior.low, prior.high)  # as a constraint, so that no step leaves the support
        elif constraint is None:
            constraint = Positive(transform=torch.exp, inv_transform=torch.log)
        elif not isinstance(constraint, Interval):
            raise TypeError(f"{name}_constraint must come from gpytorch.constraints, not be {constraint!r}.")
        self.register_constraint(raw, constraint)
        if value is None and constraint.initial_value is not None:
            value = getattr(self, name)
        setattr(self, name, self.within(name, torch.ones((), dtype=torch.float64)) if value is None else value)
        if value is None:
            self.unset.append(name)
        if prior is not None:
            if not isinstance(prior, gpytorch.priors.Prior):
                raise TypeError(f"{name}_prior must come from gpytorch.priors, not be {prior!r}.")
            attach_prior(self, f"{name}_prior", prior, name)

    def within(self, name: str, value: Tensor) -> Tensor:
        """Clamp `value` to lie a little inside the constraint of the parameter `name`."""
        return inside(self._constraints[f"raw_{name}_constraint"], value)

    def tied(self, values: Tensor) -> Tensor:
        """Turn raw `values` into one for each column, `(..., d)`, which a category or a vector has in common."""
        if (groups := self.column_groups) is not None and self._is_compact:
            return values[..., groups]
        if groups is None or values.shape[-1:] != groups.shape:
            return values
        return (torch.zeros_like(values).index_add(-1, groups, values / groups.bincount()[groups]))[..., groups]

    @property
    def _is_compact(self) -> bool:
        groups = self.column_groups
        return groups is not None and 1 < self._parameters[f"raw_{self._tied_name}"].numel() < len(groups)

    def _by_raw_value(self, slopes: Tensor) -> Tensor:
        """Turn derivatives in each column's value, `(..., d)`, into those in the raw values. It transposes `tied`."""
        return _group_sums(slopes, self.column_groups) if self._is_compact else self.tied(slopes)

    def _compacted(self, values: Tensor) -> Tensor:
        """Average a value for each column, `(..., d)`, within each group."""
        if (groups := self.column_groups) is None or values.shape[-1:] != groups.shape:
            raise ValueError(
                f"{type(self).__name__}'s {self._tied_name} was given {values.shape[-1]} values, which do not suit the "
                "columns that it was fitted to. Give one value or one for each, or use a new kernel."
            )
        return _group_sums(values, groups) / groups.bincount()

    def is_unset(self, name: str) -> bool:
        """Whether the parameter `name` was left as `None`, and has been neither assigned nor trained since."""
        value = getattr(self, name).detach()
        return name in self.unset and torch.allclose(value, self.within(name, torch.ones_like(value)))

    def set_params(self, **values: Any) -> Self:
        """Set parameters by name, so that a grid search can vary `kernel__lengthscale` and the like.

        Args:
            **values: The new value of each parameter, in the caller's units.

        Returns:
            The kernel itself.
        """
        for name, value in values.items():
            if name not in self.declared and not (name == "nu" and hasattr(self, name)):
                raise ValueError(f"{type(self).__name__} has {listing(list(self.declared))}, not {name!r}.")
            setattr(self, name, value)
        return self

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        """Give the parameters' initial values and weak priors for some training data.

        The default covers `lengthscale` and `variance`. A parameter without an entry starts at 1, and has no prior.

        Args:
            data: The training rows in the kernel's own columns, in the caller's units. It has the inputs `x` `(n, d)`,
                the targets `y` `(n,)`, and the columns' means `center` and standard deviations `scale`, both `(d,)`.
            variance: The prior variance `()` that the kernel should have: its share of the targets' variance.

        Returns:
            A pair `(value, width)` by parameter name. The value is a positive number, or `(d,)` for a parameter with
                `per_column`. The prior is log-normal about it, and `width` is the standard deviation of its logarithm;
                `None` gives no prior.
        """
        # Distances grow as the root of the number of columns, so lengthscales must too
        # (Hvarfner, Hellsten & Nardi 2024).
        usual = {
            "lengthscale": Typical(data.spread * math.sqrt(data.dimension), LENGTHSCALE_WIDTH),
            "variance": Typical(variance, VARIANCE_WIDTH),
        }
        return {name: one for name, one in usual.items() if name in self.declared}

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        """Compute the kernel's values with torch operations. Every subclass defines this.

        Args:
            x1: Inputs `(..., n, d)`, in the caller's units, with only the kernel's own columns.
            x2: Inputs `(..., m, d)`, with the same columns.
            diag: Whether to pair row i of `x1` only with row i of `x2`. Then m equals n.

        Returns:
            The covariances `(..., n, m)`, or with `diag` `(..., n)`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define covariance(self, x1, x2, diag).")

    def select(self, x: Tensor) -> Tensor:
        """Pick the kernel's own columns from the inputs `x` `(..., n, d)`, in at least the parameters' precision."""
        owner = type(self).__name__
        if self.column_index is not None:
            x = x[..., self.column_index]
        elif self.columns is not None:
            raise ValueError(
                f"{owner} names its columns ({listing(self.columns)}), but a tensor has no names. "
                "Fit it to a data frame and call the model's kernel_, or give columns by position."
            )
        for name, declaration in self.declared.items():
            is_compact = name == self._tied_name and self._is_compact
            raw: Any = self.column_groups if is_compact else self._parameters[f"raw_{name}"]
            if declaration.per_column and raw.shape[-1] not in (1, x.shape[-1]):
                raise ValueError(
                    f"{owner}'s {name} has {raw.shape[-1]} values, but the kernel reads {x.shape[-1]} "
                    "column(s). Give one value, or one for each column."
                )
        return x.to(torch.promote_types(x.dtype, self.dtype))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **_: Any) -> Tensor:
        """Compute the dense matrix `(..., n, m)`. This is GPyTorch's hook: call the kernel itself instead.

        Args:
            x1: Inputs `(..., n, d)`.
            x2: Inputs `(..., m, d)`.
            diag: Whether to pair row i of `x1` only with row i of `x2`, which gives `(..., n)`.
            last_dim_is_batch: Whether to evaluate each column alone, which gives `(..., d, n, m)`.
        """
        if not diag:
            what, remedy = "The kernel's matrix", "Pass fewer rows, or use kernels.matrix_free for products with it."
            linalg.require_memory(x1.element_size() * x1.shape[:-1].numel() * x2.shape[-2], x1.device, what, remedy)
        own = self.select(x1)
        other = own if x2 is x1 else self.select(x2)
        result = self._by_column(own, other, diag, x1) if last_dim_is_batch else self.covariance(own, other, diag)
        return result.to(x1.dtype) if x1.is_floating_point() else result

    def _by_column(self, x1: Tensor, x2: Tensor, diag: bool, given: Tensor) -> Tensor:
        """The kernel of each column alone, `(..., d, n, m)` or `(..., d, n)`. Each has the whole variance."""
        if not self._has_column_terms or x1.shape[-1] != given.shape[-1]:
            reason, remedy = "reads its columns together", "Put that kernel inside a DeepKernel, as its base."
            if self._has_column_terms:
                reason, remedy = "reads only some of the columns", "Give that kernel active_dims, and drop columns=."
            raise ValueError(
                f"{type(self).__name__} {reason}, but is inside a GPyTorch kernel that takes each column by itself "
                f"(last_dim_is_batch). {remedy}"
            )
        masks = torch.eye(x1.shape[-1], dtype=x1.dtype, device=x1.device)
        return torch.stack([self.covariance(x1 * mask, x2 * mask, diag) for mask in masks], -2 if diag else -3)

    def __call__(self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, *args: Any, **options: Any) -> Any:
        """Evaluate the kernel, as a lazy operator `(..., n, m)` whose `to_dense()` is the covariance matrix.

        Args:
            x1: Inputs `(..., n, d)`.
            x2: Inputs `(..., m, d)`. `None` means `x1`.
            diag: Whether to pair row i of `x1` only with row i of `x2`, which gives `(..., n)`.
            *args: Passed to GPyTorch's `Kernel.__call__`.
            **options: Passed to GPyTorch's `Kernel.__call__`, such as `last_dim_is_batch`.
        """
        if diag and options.get("last_dim_is_batch"):  # GPyTorch would take d diagonals of length d for one matrix
            return self.forward(x1, x1 if x2 is None else x2, diag, **options)
        return super().__call__(x1, x2, diag, *args, **options)

    def _apply(self, *args: Any, **options: Any) -> Any:
        """Register with BoTorch's path sampler. Its models' constructors end by calling `to`, which calls this."""
        _offer_to_botorch()
        return super()._apply(*args, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _offer_to_botorch()
        super().__setstate__(state)

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the parameters."""
        return next((raw.dtype for raw in self._parameters.values()), torch.float64)

    def __add__(self, other: Any) -> gpytorch.kernels.Kernel:
        return other.__radd__(self) if isinstance(other, Sum) else super().__add__(_as_kernel(other))

    def __mul__(self, other: Any) -> gpytorch.kernels.Kernel:
        return super().__mul__(_as_kernel(other))

    def __rmul__(self, other: Any) -> gpytorch.kernels.Kernel:
        return _as_kernel(other) * self

    def extra_repr(self) -> str:
        """Describe the parameters, in the caller's units, for `repr`."""
        shown = [f"{name}={_brief(self, name)}" for name in self.declared]
        return ", ".join(shown if self.columns is None else [*shown, f"columns={self.columns}"])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"


def _group_sums(values: Tensor, groups: Any) -> Tensor:
    return values.new_zeros(*values.shape[:-1], int(groups.max()) + 1).index_add(-1, groups, values)


def _offer_to_botorch() -> None:
    """Tell BoTorch how to draw paths with these kernels, once the caller has imported its models."""
    if sys.modules.get("botorch.models") is not None and "dkgp.kernels.pathwise" not in sys.modules:
        with contextlib.suppress(ImportError):  # a BoTorch that lacks those parts must not stop a fit
            importlib.import_module("dkgp.kernels.pathwise")


def _as_kernel(other: Any) -> gpytorch.kernels.Kernel:
    if not isinstance(other, gpytorch.kernels.Kernel):
        raise TypeError(
            f"A kernel combines with kernels, not with {other!r}. To scale it, pass variance=; a constant level "
            "belongs to the model's mean."
        )
    return other


def _brief(kernel: Kernel, name: str) -> str:
    if kernel.is_unset(name):
        return "None"
    numbers = [f"{number:.4g}" for number in getattr(kernel, name).flatten().tolist()]
    runs = [(number, len(list(run))) for number, run in itertools.groupby(numbers)]
    shown = (f"{number} × {count}" if count > _LONGEST_RUN else ", ".join([number] * count) for number, count in runs)
    return numbers[0] if len(numbers) == 1 else f"[{', '.join(shown)}]"


def centered(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """Subtract the mean of `x1` from both inputs, so that a large offset such as a timestamp's costs no digits."""
    origin = x1.detach().mean(-2, keepdim=True).nan_to_num()
    return x1 - origin, x2 - origin
