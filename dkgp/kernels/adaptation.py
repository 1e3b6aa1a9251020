"""Adapting a kernel to training data: its columns, initial hyperparameters, weak priors and units."""

import contextlib
import copy
import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.kernels import (
    AdditiveStructureKernel,
    GridInterpolationKernel,
    GridKernel,
    HammingIMQKernel,
    IndexKernel,
    NewtonGirardAdditiveKernel,
    ProductKernel,
    ProductStructureKernel,
    ScaleKernel,
)
from gpytorch.kernels import Kernel as AnyKernel
from torch import Tensor

from dkgp import networks
from dkgp._checks import listing
from dkgp.kernels import foreign
from dkgp.kernels.base import Kernel, Typical, inside
from dkgp.kernels.deep import DeepKernel
from dkgp.kernels.dot_product import DotProduct, Linear
from dkgp.kernels.embedded import Embedded
from dkgp.kernels.evaluation import COMBINATIONS, evaluate
from dkgp.kernels.geographic import Geographic, places
from dkgp.kernels.group import Group, groups_in, with_labels
from dkgp.kernels.lifted import LiftedKernel
from dkgp.kernels.network import NetworkKernel
from dkgp.kernels.periodic import with_periods_of
from dkgp.kernels.standardized import Standardized
from dkgp.kernels.summary import DataSummary, vector_blocks
from dkgp.kernels.sums import Sum, is_sum
from dkgp.kernels.tabular import Tabular
from dkgp.kernels.tanimoto import Tanimoto, check_counts
from dkgp.storage.modules import all_tensors

# The kernels whose parts `evaluate` reaches by itself.
_OPENED = *COMBINATIONS, ScaleKernel, AdditiveStructureKernel, ProductStructureKernel, GridKernel
# The share of its usual width that the prior on a monotone column's lengthscale has.
_MONOTONE_SHARE = 0.5


class WeakPrior(NamedTuple):
    """A normal prior on a raw parameter, which for a positive hyperparameter is its logarithm.

    With `spread` it is hierarchical: the entries' offsets from `center` are tied to their mean by that standard
    deviation.
    """

    parameter: torch.nn.Parameter
    center: Tensor
    width: float | Tensor
    spread: float | None = None


class Lengthscale(NamedTuple):
    """A kernel's lengthscale parameter, which a fit may restart at multiples of its typical value.

    Attributes:
        kernel: The kernel that owns it.
        typical: Its typical value for the data.
        given: Whether the caller chose its value.
        per_input_column: Whether it has one entry for each column of the model's inputs (ARD).
    """

    kernel: AnyKernel
    typical: Tensor
    given: bool
    per_input_column: bool = False

    def restart(self, multiple: float, column: int | slice = slice(None)) -> None:
        """Set the lengthscale, or one column's, to a multiple of its typical value."""
        value = torch.atleast_1d(self.kernel.lengthscale.detach().clone())
        value[..., column] = torch.atleast_1d(self.typical)[..., column] * multiple
        self.kernel.lengthscale = inside(self.kernel.raw_lengthscale_constraint, value)


@dataclass
class Hints:
    """The weak priors and restartable lengthscales that `adapt` found for a kernel."""

    priors: list[WeakPrior] = field(default_factory=list)
    lengthscales: list[Lengthscale] = field(default_factory=list)


def adapt(kernel: AnyKernel, data: DataSummary, variance: Tensor) -> tuple[AnyKernel, Hints]:
    """A float64 copy of the kernel that takes the data's raw inputs, and hints for fitting it.

    Args:
        kernel: Ours, GPyTorch's, or any sum or product of both.
        data: The training rows.
        variance: The variance that the kernel as a whole should have. The terms of a sum share it.
            In a product one factor carries it, and the others are pure numbers.
    """
    kernel = copy.deepcopy(kernel).eval()
    networks.use_dense_gradients(kernel)
    _drop_moving_grids(kernel)
    _to_float64(kernel, data.x.device)
    hints, data = Hints(), with_labels(kernel, data)
    with torch.no_grad():
        kernel = _adapt(kernel, data, variance, hints)
        _check_evaluates(kernel, data)
    if not any(isinstance(part, DeepKernel | Embedded | Geographic) for part in kernel.modules()):
        hints.lengthscales = [
            one._replace(per_input_column=one.typical.numel() == data.x.shape[1] and _columns_read(one.kernel) is None)
            for one in hints.lengthscales
        ]
    return kernel, hints


def _to_float64(kernel: AnyKernel, device: torch.device) -> None:
    """Cast the kernel to float64, but leave a deep kernel's network in its own precisions."""
    own = [part.network for part in kernel.modules() if isinstance(part, DeepKernel)]
    before = [(networks.precision(one), {name: t.dtype for name, t in all_tensors(one).items()}) for one in own]
    kernel.to(device, torch.float64)
    for network, (usual, each) in zip(own, before, strict=True):
        if not any(dtype.is_floating_point and dtype != usual for dtype in each.values()):
            network.to(usual)
        elif next(network.parameters(), None) is not None:
            for name, tensor in all_tensors(network).items():
                tensor.data = tensor.data.to(each[name])


def _drop_moving_grids(kernel: AnyKernel) -> None:
    """Switch off grid interpolation without bounds, under which a prediction would depend on the other query rows."""
    for part in kernel.modules():
        opened = type(part) in _OPENED or isinstance(part, Kernel | Standardized) or not isinstance(part, AnyKernel)
        if foreign.has_no_bounds(part):
            foreign.drop_grid(part)
        elif not opened and any(map(foreign.has_no_bounds, part.modules())):
            raise ValueError(
                f"kernel has a GridInterpolationKernel without grid_bounds inside a {type(part).__name__}, where its "
                "grid would move with the rows to predict. Give it grid_bounds, or use its base_kernel in its place."
            )


def _columns_read(kernel: AnyKernel) -> Tensor | None:
    return kernel.column_index if isinstance(kernel, Kernel) else kernel.active_dims


def _knows_units(kernel: AnyKernel) -> bool:
    """Whether a kernel is adapted part by part. A `Sum` always is, so that its terms stay within reach by name."""
    return any(isinstance(part, Kernel | Standardized | Sum) for part in kernel.modules())


def _adapt(kernel: AnyKernel, data: DataSummary, variance: Tensor, hints: Hints) -> AnyKernel:
    if isinstance(kernel, Standardized):
        return kernel
    if isinstance(kernel, Kernel):
        _adapt_own(kernel, data, variance, hints)
        return kernel
    if not _knows_units(kernel):
        if not data.standardize:
            return _blind_to_labels(kernel, data)
        for part in kernel.modules():
            if _measures_distance(part):
                raw = part.raw_lengthscale
                typical = torch.full_like(raw, math.sqrt(_without_labels(kernel, data)[1].dimension))
                hints.lengthscales.append(Lengthscale(part, typical, given=bool(raw.any())))
        return _standardized(kernel, data, variance)
    if kernel.active_dims is not None:
        data = data.select(kernel.active_dims.flatten())
    if is_sum(kernel):
        for i, part in enumerate(kernel.kernels):
            kernel.kernels[i] = _adapt(part, with_periods_of(kernel, data), variance / len(kernel.kernels), hints)
    elif type(kernel) is ProductKernel:
        _adapt_product(kernel, data, variance, hints)
    else:
        for part in _outermost_kernels(kernel):
            if _knows_units(part):
                _adapt(part, data, _variance_of_base(kernel, variance, data.x.shape[1]), hints)
    return kernel


def _adapt_part(
    kernel: AnyKernel, data: DataSummary, variance: Tensor, widths: dict[str, float], hints: Hints
) -> AnyKernel:
    """Adapt a part of a `LiftedKernel`, and give the weak priors of the named hyperparameters other widths."""
    kernel = _adapt(kernel, data, variance, hints)
    names = {raw: name.rpartition("raw_")[2] for name, raw in kernel.named_parameters()}
    hints.priors = [one._replace(width=widths.get(names.get(one.parameter, ""), one.width)) for one in hints.priors]
    return kernel


def _variance_of_base(wrapper: AnyKernel, variance: Tensor, columns: int) -> Tensor:
    """The variance that a per-column wrapper's base kernel needs, for the wrapper as a whole to have `variance`."""
    if isinstance(wrapper, AdditiveStructureKernel):
        return variance / columns
    if isinstance(wrapper, NewtonGirardAdditiveKernel):
        return variance.minimum(variance ** (1 / wrapper.max_degree)) / columns
    if isinstance(wrapper, GridInterpolationKernel):
        return variance ** (1 / wrapper.num_dims)
    return variance ** (1 / columns) if isinstance(wrapper, ProductStructureKernel) else variance


def _outermost_kernels(module: torch.nn.Module) -> list[AnyKernel]:
    return [
        kernel
        for child in module.children()
        for kernel in ([child] if isinstance(child, AnyKernel) else _outermost_kernels(child))
    ]


def _standardized(kernel: AnyKernel, data: DataSummary, variance: Tensor) -> Standardized:
    center, scale = data.center.clone(), data.scale.clone()
    for part in kernel.modules():
        if isinstance(part, IndexKernel | HammingIMQKernel):
            codes = slice(None) if part.active_dims is None else part.active_dims
            center[codes], scale[codes] = 0.0, 1.0
    return Standardized(kernel, center, scale, variance.clone())


def _blind_to_labels(kernel: AnyKernel, data: DataSummary) -> AnyKernel:
    """A GPyTorch kernel that sees the raw columns, but zeros in place of any group's codes."""
    if not (labels := data.scale.isinf()).any() or kernel.active_dims is not None:
        return kernel
    return Standardized(kernel, torch.zeros_like(data.center), data.scale.where(labels, 1.0), data.x.new_ones(()))


def _without_labels(kernel: AnyKernel, data: DataSummary) -> tuple[Tensor | None, DataSummary]:
    """The columns of a kernel that names none, if they are not all, and their summary. Groups' codes are left out."""
    kept = [i for i, column in enumerate(data.columns) if column.kind != "group"]
    if len(kept) == len(data.columns):
        return None, data
    if not kept:
        raise ValueError(
            f"{type(kernel).__name__} has no column to read, since all those of X hold a Group's labels. Drop that "
            "kernel, or name a column in its columns= to read it as numbers too."
        )
    return (index := torch.tensor(kept, device=data.x.device)), data.select(index)


def _adapt_product(kernel: ProductKernel, data: DataSummary, variance: Tensor, hints: Hints) -> None:
    """Adapt a product's factors. One carries the variance: the first that was given one, or else the first."""
    factors = list(kernel.kernels)
    scalable = [i for i, factor in enumerate(factors) if _variance_is_open(factor)]
    given = [i for i, factor in enumerate(factors) if i not in scalable]
    # In a random slope, `Linear` has the variance, which is then that of the slopes.
    slopes = [i for i in scalable if isinstance(factors[i], Linear) and isinstance(factors[0], Group)]
    carrier = (given or slopes or scalable)[0]
    for i, factor in enumerate(factors):
        is_slope = isinstance(factor, Group) and isinstance(factors[carrier], Linear)
        carries = _has_one_variance(factors[carrier]) or (is_slope and factors[carrier].raw_variance.requires_grad)
        if i in scalable and i != carrier and _has_one_variance(factor) and carries:
            _scaled(factor).raw_variance.requires_grad_(False)  # it would only trade off against the carrier's
        share = variance if i == carrier else torch.ones_like(variance)
        kernel.kernels[i] = _adapt(factor, with_periods_of(kernel, data), share, hints)


def _variance_is_open(kernel: AnyKernel) -> bool:
    """Whether the caller has left the kernel's output scale for dkgp to choose."""
    return not any(
        isinstance(part, Standardized)
        or (isinstance(part, Kernel) and "variance" in part.declared and not part.is_unset("variance"))
        for part in kernel.modules()
    )


def _scaled(kernel: AnyKernel) -> AnyKernel:
    """The kernel whose variance is this one's."""
    return kernel.base if isinstance(kernel, Embedded | Geographic) else kernel


def _has_one_variance(kernel: AnyKernel) -> bool:
    kernel = _scaled(kernel)
    variance = kernel.declared.get("variance") if isinstance(kernel, Kernel) else None
    return variance is not None and not variance.per_column and kernel.raw_variance.requires_grad


def _adapt_own(kernel: Kernel, data: DataSummary, variance: Tensor, hints: Hints) -> None:
    if kernel.columns is not None:
        nameless = all(column.name is None for column in data.columns)
        # A fitted kernel remembers where its named columns were, so it also serves the encoded tensor.
        if not (nameless and kernel.column_index is not None and any(isinstance(k, str) for k in kernel.columns)):
            kernel.column_index = data.locate(kernel.columns, type(kernel).__name__)
        if isinstance(kernel, Geographic):
            kernel.base = _adapt(kernel.base, places(kernel, data), variance, hints)
        data = data.select(kernel.column_index)
    elif not groups_in(kernel):
        kernel.column_index, data = _without_labels(kernel, data)
    if isinstance(kernel, Tanimoto):
        check_counts(data.x)
    if isinstance(kernel, DotProduct | NetworkKernel):
        kernel.place(data)
    if isinstance(kernel, DeepKernel):
        if kernel.input_shape is None and not networks.takes_rows(kernel.network, data.x.shape[1]):
            kernel.input_shape = data.image
        kernel.place(data.center, data.scale, data.standardize)
        features = _first_features(kernel, data.x)
        summary = DataSummary.of(features, data.y, data.weights, None, data.standardize, data.intercept)
        kernel.base = _adapt(kernel.base, summary, variance, hints)
    if isinstance(kernel, Tabular):
        kernel.place(data)
        offsets = {getattr(kernel, name): width for name, width in kernel.widths.items()}
        hints.priors += [WeakPrior(raw, torch.zeros_like(raw), width) for raw, width in offsets.items() if raw.numel()]
    if isinstance(kernel, Embedded):
        kernel.base = _adapt(kernel.base, kernel.as_base_sees(data), variance, hints)
    if isinstance(kernel, LiftedKernel):
        own = kernel.adapt_parts(partial(_adapt_part, hints=hints), data, variance)
        hints.priors += [WeakPrior(*prior) for prior in own]
    for name, pair in kernel.typical(data, variance).items():
        typical, given = _read_typical(kernel, name, pair, data), not kernel.is_unset(name)
        _start(kernel, name, typical, data)
        raw, center = getattr(kernel, f"raw_{name}"), typical.value.log()
        if kernel.declared[name].per_column and raw.shape[-1] == 1:
            center = center[..., data.varies if data.varies.any() else slice(None)].mean(-1)
        if center.numel() != getattr(kernel, name).numel():
            continue  # the kernel reports its wrong number of values when it is evaluated
        center = center.reshape(getattr(kernel, name).shape)
        if name == kernel._tied_name and not given:
            _tie(kernel, data)
        if typical.width is not None and is_logarithm(kernel, name) and f"{name}_prior" not in kernel._priors:
            hints.priors.append(_weak_prior(kernel, name, center, typical.width, data))
        if name == "lengthscale" and _measures_distance(kernel):
            # Equal terms that started alike would stay alike, so each later one starts shorter.
            twins = sum(
                not other.given and type(other.kernel) is type(kernel) and other.kernel.columns == kernel.columns
                for other in hints.lengthscales
            )
            hints.lengthscales.append(Lengthscale(kernel, center.exp() / 5**twins, given))
            if twins and not given:
                hints.lengthscales[-1].restart(1)


def _weak_prior(kernel: Kernel, name: str, center: Tensor, usual: float, data: DataSummary) -> WeakPrior:
    """The prior on a parameter, from its `center` in each column and its usual width."""
    raw = getattr(kernel, f"raw_{name}")
    groups = kernel.column_groups if name == kernel._tied_name and raw.numel() > 1 else None
    is_compact = groups is not None and kernel._is_compact
    width: float | Tensor = usual
    if groups is not None and not is_compact:  # a group's values are one parameter, so they get one prior's weight
        width = usual * groups.bincount()[groups].to(raw).sqrt()
    if name == "lengthscale" and _measures_distance(kernel):
        width = _narrowed(width, center, data)
    if is_compact:
        center, width = kernel._compacted(center), kernel._compacted(width) if isinstance(width, Tensor) else width
    return WeakPrior(raw, center, width)


def _narrowed(width: float | Tensor, center: Tensor, data: DataSummary) -> float | Tensor:
    """The width of a lengthscale's prior, which is less in a monotone column: such a function cannot wiggle."""
    shares = [_MONOTONE_SHARE if column.is_monotone else 1.0 for column in data.columns]
    return width * center.new_tensor(shares) if min(shares) < 1 and center.numel() == len(shares) else width


def _read_typical(kernel: Kernel, name: str, pair: Any, data: DataSummary) -> Typical:
    """Check one entry of `kernel.typical`, which may be a caller's, and give its value the parameter's shape."""
    if name not in kernel.declared or not (isinstance(pair, tuple) and len(pair) == 2):
        raise TypeError(
            f"{type(kernel).__name__}.typical gave {name!r}: {pair!r}. It must give a pair (value, width) for some of "
            f"the declared hyperparameters, {listing(list(kernel.declared))}."
        )
    value = torch.as_tensor(pair[0], dtype=data.scale.dtype, device=data.scale.device)
    if kernel.declared[name].per_column and value.ndim == 0:
        value = value.expand_as(data.scale)
    elif getattr(kernel, name).ndim == 0 < value.ndim:
        value = value.log().mean().exp()
    return Typical(value, pair[1])


def _first_features(kernel: DeepKernel, x: Tensor) -> Tensor:
    """The network's features. If it mixes precisions and does not cast between them, it gets one precision."""
    try:
        return kernel.features(x)
    except (RuntimeError, IndexError) as error:
        if len(networks.precisions(kernel.network)) > 1:
            kernel.network.to(torch.promote_types(networks.precision(kernel.network), torch.float32))
            kernel.takes_tokens = None
            with contextlib.suppress(RuntimeError, IndexError):
                return kernel.features(x)
        raise ValueError(
            f"DeepKernel's network fails on inputs of shape {tuple(x.shape)}: {error}. "
            f"It must take {x.shape[1]} column(s), and give a row of features for each row."
        ) from error


def _tie(kernel: Kernel, data: DataSummary) -> None:
    """Have a vector's entries share the kernel's value for each column, and a category's levels a lengthscale."""
    name, raw = kernel._tied_name, getattr(kernel, f"raw_{kernel._tied_name}")
    kinds = ("entry", "level") if name == "lengthscale" else ("entry",)
    first: dict[int, int] = {}
    groups = [first.setdefault(c.position, i) if c.kind in kinds else i for i, c in enumerate(data.columns)]
    index = torch.tensor(groups, device=data.x.device)
    kernel.column_groups = index if len(set(groups)) < len(groups) else None
    if kernel.column_groups is not None and vector_blocks(data.columns) and raw.numel() == len(groups):
        kernel.column_groups = index.unique(return_inverse=True)[1]
        raw.data = kernel._compacted(raw.data)


def _measures_distance(part: torch.nn.Module) -> bool:
    """Whether a module is a kernel with a lengthscale in the units of its inputs."""
    periodic = isinstance(part, gpytorch.kernels.PeriodicKernel)
    return isinstance(part, AnyKernel) and part.has_lengthscale and not periodic


def is_logarithm(kernel: Kernel, name: str) -> bool:
    """Whether `raw_<name>` is the plain logarithm of the parameter, as it is without a caller's constraint."""
    constraint = kernel._constraints[f"raw_{name}_constraint"]
    return type(constraint) is gpytorch.constraints.Positive and constraint._transform is torch.exp


def _start(kernel: Kernel, name: str, typical: Typical, data: DataSummary) -> None:
    """Initialise a parameter left as `None`, or expand values given per table column to the encoded columns."""
    if kernel.is_unset(name):
        # Pixels are too many, and too alike, to have a lengthscale each.
        shared = name == "lengthscale" and (data.image or data.isotropic)
        shared = shared or (name == kernel._tied_name and data.is_one_vector)
        start = typical.value.log().mean().exp() if shared else typical.value
        if f"{name}_prior" in kernel._priors:
            start = _likely(kernel._priors[f"{name}_prior"][0], start)
        setattr(kernel, name, kernel.within(name, start))
        return
    given = getattr(kernel, name)
    positions = list(dict.fromkeys(column.position for column in data.columns))
    if kernel.declared[name].per_column and 1 < given.shape[-1] == len(positions) < len(data.columns):
        spread = given[..., [positions.index(column.position) for column in data.columns]]
        gaps = torch.tensor([column.kind == "gap" for column in data.columns], device=given.device)
        setattr(kernel, name, kernel.within(name, torch.where(gaps, typical.value, spread)))
        if name == kernel._tied_name and vector_blocks(data.columns):
            _tie(kernel, data)


def _likely(prior: gpytorch.priors.Prior, value: Tensor) -> Tensor:
    """The value, or the prior's mean wherever the prior rules the value out."""
    try:
        return torch.where(prior.support.check(value), value, prior.mean.to(value))
    except NotImplementedError:
        return value


def _check_evaluates(kernel: AnyKernel, data: DataSummary) -> None:
    """Evaluate a few rows, so that a kernel which does not suit the data fails here, with its name."""
    x = data.x[:3]
    try:
        shape = tuple(evaluate(kernel, x, x).shape)
    except (RuntimeError, IndexError) as error:
        raise ValueError(
            f"kernel cannot be evaluated on the {x.shape[1]} encoded column(s) of X: {error}. "
            "Check its ard_num_dims and active_dims."
        ) from error
    if shape != (len(x), len(x)):
        raise ValueError(
            f"kernel gives shape {shape} for {len(x)} rows. Pass a kernel with no batch shape and one output; "
            "several targets each get their own copy."
        )


def lengthscales(kernel: AnyKernel, width: int) -> Tensor | None:
    """The ARD lengthscales `(width,)` in raw units, infinite for a column that the kernel does not read.

    `None` unless the kernel is a single function of distance, ours or GPyTorch's.
    """
    if isinstance(kernel, Standardized):
        inner = lengthscales(kernel.base_kernel, width)
        return None if inner is None else inner * kernel.scale
    if type(kernel) is ScaleKernel:
        return lengthscales(kernel.base_kernel, width)
    if not _measures_distance(kernel):
        return None
    index = _columns_read(kernel)
    result = kernel.lengthscale.new_full((width,), torch.inf)
    result[slice(None) if index is None else index] = kernel.lengthscale.detach().flatten()
    return result
