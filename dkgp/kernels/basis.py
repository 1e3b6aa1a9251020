"""The fixed features of a table that the tabular kernels weight: standardised columns, and ramps between knots."""

import math
from typing import Self

import gpytorch
import torch
from torch import Tensor
from torch.nn.functional import pad

from dkgp.kernels.seasons import seasons_in
from dkgp.kernels.summary import DataSummary, location_and_scale, vector_blocks

# In standard deviations. Further values count as this far, which keeps every feature finite.
_FARTHEST = 1e6
# The knees of log(1 + t / knee) that are tried, from all but straight to all but a logarithm. Each further one must
# remove this much more skewness.
_KNEES, _SKEWNESS_PER_KNEE = [10 ** (1.5 - step / 4) for step in range(13)], 0.03
_ROWS_PER_PIECE, _FEWEST_PIECES = 10, 3
_HARMONICS = 3
# How far a column's smooth shape lies from its ranks (0) towards its values (1).
_TOWARDS_VALUES = 0.25


class Basis(gpytorch.Module):
    """Features of encoded rows, placed once from the training data.

    The q *straight* features are the d columns, standardised and perhaps unskewed, and then the harmonics of any date's
    seasons. A column with over two values also has *ramps*, which rise from 0 to 1 between successive quantiles: the
    piecewise-linear encoding of Gorishniy, Rubachev & Babenko (2022). Each column is first turned to skew to the
    right, so its sign changes nothing.

    Attributes:
        groups: The group `(q,)` of each straight feature. A category's levels form one, as do a vector's entries and
            a season's harmonics.
        has_ramps: Which straight features `(q,)` have ramps.
        owners: The straight feature `(p,)` of each ramp.
        masses: Each ramp's share `(p,)` of its column's rows, scaled so that ramps of these variances add up to 1.
        slopes: The weights `(p,)` under which a column's ramps add up to nearly its standardised ranks.
    """

    _takes_saved_shapes = True
    groups: Tensor
    has_ramps: Tensor
    owners: Tensor
    masses: Tensor
    slopes: Tensor

    def __init__(self) -> None:
        super().__init__()
        of_columns = "origin", "unit", "knees", "dates", "rates", "center", "scale", "groups", "has_ramps", "extent"
        for name in *of_columns, "owners", "knots", "limits", "offsets", "masses", "slopes":
            self.register_buffer(name, None)

    @property
    def is_placed(self) -> bool:
        """Whether it has seen training data."""
        return self.groups is not None

    @property
    def n_groups(self) -> int:
        """The number of groups."""
        return int(self.groups.max()) + 1

    @property
    def dimension(self) -> int:
        """The number of groups that vary; at least 1."""
        return max(1, len(self.groups[self.scale.isfinite()].unique()))

    @torch.no_grad()
    def place(self, data: DataSummary, n_pieces: int, log_skewed: bool) -> Self:
        """Set the scales and knots from training rows, with at most `n_pieces` ramps for a column."""
        x, shares = data.x, data.weights / data.weights.sum()
        is_number = x.new_tensor([column.kind == "number" for column in data.columns]).bool()
        is_level = x.new_tensor([column.kind == "level" for column in data.columns]).bool()
        low, high = x.amin(0), x.amax(0)
        has_many = is_number & data.varies & ((x > low) & (x < high)).any(0)
        sign = torch.where(_skewness((x - data.center) / data.scale, shares) < -1e-6, -1.0, 1.0)
        self.origin, self.unit = low.where(sign > 0, high), sign * data.scale.where(has_many, (high - low) / 2**0.5)
        for block in vector_blocks(data.columns):
            self.origin[block], self.unit[block] = data.center[block], data.scale[block]
        self.unit = self.unit.where(~is_level, 1.0).where(data.varies, math.inf)
        self.knees = torch.full_like(low, math.inf)
        if log_skewed and has_many.any():
            self.knees[has_many] = _least_skewed_knees(((x - self.origin) / self.unit)[:, has_many], shares)

        periods = [
            (j, days) for j, one in enumerate(data.columns) if one.is_date for days in seasons_in(x[:, j]).values()
        ]
        self.dates = x.new_tensor([j for j, _ in periods]).long()
        self.rates = x.new_tensor([2 * math.pi / days for _, days in periods])
        keys: list[tuple[int, object]] = [(column.position, column.kind) for column in data.columns]
        keys += [(-1, period) for period in periods for _ in range(2 * _HARMONICS)]
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        self.groups = x.new_tensor([places[key] for key in keys]).long()

        values = self._unscaled(x)
        self.center, spread, varies = location_and_scale(values, shares)
        self.has_ramps = pad(has_many, (0, len(keys) - len(has_many)))
        self.scale = spread.where(self.has_ramps, 1.0).where(varies, math.inf)
        n_pieces = min(n_pieces, max(_FEWEST_PIECES, len(x) // _ROWS_PER_PIECE))
        self.has_ramps &= n_pieces > 0
        self._place_ramps(self.straight(x), shares, n_pieces)
        return self

    def _place_ramps(self, straight: Tensor, shares: Tensor, n_pieces: int) -> None:
        self.extent = torch.stack([straight.amin(0), straight.amax(0)])
        pieces = [straight.new_zeros(8, 0)]
        for j in self.has_ramps.nonzero()[:, 0].tolist():
            knots, ranks = _knots(straight[:, j], shares, n_pieces)
            ramps = ((straight[:, j, None] - knots[:-1]) / knots.diff()).clamp(0, 1)
            offsets, masses = shares @ ramps, ranks.diff()
            ramps, slopes = ramps - offsets, masses ** (1 - _TOWARDS_VALUES) * knots.diff() ** _TOWARDS_VALUES
            masses, slopes = (
                masses / (shares @ ramps.square() @ masses),
                slopes / (shares @ (ramps @ slopes) ** 2) ** 0.5,
            )
            lowest, highest = torch.zeros_like(masses), torch.ones_like(masses)
            lowest[0], highest[-1] = -math.inf, math.inf
            owner = torch.full_like(masses, j)
            pieces.append(torch.stack([owner, knots[:-1], knots.diff(), lowest, highest, offsets, masses, slopes]))
        table = torch.cat(pieces, 1)
        self.owners, self.knots, self.limits = table[0].long(), table[1:3].clone(), table[3:5].clone()
        self.offsets, self.masses, self.slopes = (row.clone() for row in table[5:])

    def _unscaled(self, x: Tensor) -> Tensor:
        values = ((x - self.origin) / self.unit).clamp(-_FARTHEST, _FARTHEST)
        if len(logged := self.knees.isfinite().nonzero()[:, 0]):
            values = values.index_copy(-1, logged, _soft_log(values[..., logged] / self.knees[logged]))
        if not len(self.dates):
            return values
        orders = torch.arange(1, 1 + _HARMONICS).to(x)
        phases = ((x - self.origin)[..., self.dates] * self.rates)[..., None] * orders
        return torch.cat([values, torch.cat([phases.cos() / orders, phases.sin() / orders], -1).flatten(-2)], -1)

    def straight(self, x: Tensor) -> Tensor:
        """Return the straight features `(..., q)` of rows `(..., d)`."""
        return (self._unscaled(x) - self.center) / self.scale

    def ramps(self, straight: Tensor) -> Tensor:
        """Return the centred ramps `(..., p)`. Beyond the training range, the outer ones go on ever more slowly."""
        inside = straight.clamp(*self.extent)
        rises = ((inside + (straight - inside).asinh())[..., self.owners] - self.knots[0]) / self.knots[1]
        # At a knot, `clamp` would give both of its ramps their whole slope. These give each half.
        return rises.maximum(self.limits[0]).minimum(self.limits[1]) - self.offsets

    def warped(self, straight: Tensor, ramps: Tensor, factors: Tensor | float = 1.0) -> Tensor:
        """Return a monotone function `(..., q)` of each straight feature: its ranks, with slopes times `factors`."""
        return (straight * ~self.has_ramps).index_add(-1, self.owners, ramps * (self.slopes * factors))

    def smoothed(self, values: Tensor) -> Tensor:
        """Return a value `(p,)` for each ramp that leans on its neighbours', with the variance of independent ones."""
        padded, owners = pad(values, (2, 2)).unfold(0, 5, 1), pad(self.owners, (2, 2), value=-1).unfold(0, 5, 1)
        weights = values.new_tensor([0.25, 0.5, 1.0, 0.5, 0.25]) * (owners == self.owners[:, None])
        return (padded * weights).sum(1) / weights.norm(dim=1)


def _skewness(values: Tensor, shares: Tensor) -> Tensor:
    offsets = values - shares @ values
    return (shares @ offsets**3 / (shares @ offsets**2) ** 1.5).nan_to_num()


def _soft_log(t: Tensor) -> Tensor:
    """Return log(1 + t), continued below zero by a curve that falls more slowly than any logarithm."""
    return torch.where(t >= 0, t.clamp_min(0).log1p(), -(-t).clamp_min(0).log1p().log1p())


def _least_skewed_knees(values: Tensor, shares: Tensor) -> Tensor:
    """Return the knee of each column of values that start at 0, under which its logarithm is nearest symmetric."""
    costs = [
        _skewness(_soft_log(values / knee), shares).abs() + _SKEWNESS_PER_KNEE * i for i, knee in enumerate(_KNEES)
    ]
    return values.new_tensor(_KNEES)[torch.stack(costs).argmin(0)]


def _knots(column: Tensor, shares: Tensor, n_pieces: int) -> tuple[Tensor, Tensor]:
    """Return a column's knots, from its least value to its largest, and their ranks from 0 to 1."""
    values, place = column.unique(return_inverse=True)
    masses = torch.zeros_like(values).index_add_(0, place, shares)
    ranks = masses.cumsum(0) - masses / 2
    ranks = (ranks - ranks[0]) / (ranks[-1] - ranks[0])
    if len(values) <= n_pieces + 1:
        return values, ranks
    # Half by rows and half by distinct values, so that one common value does not take most of the knots.
    progress = (ranks + torch.linspace(0, 1, len(values)).to(ranks)) / 2
    after = torch.searchsorted(progress, torch.linspace(0, 1, n_pieces + 1)[1:-1].to(ranks) - 1e-6).unique()
    knots, ranks = (torch.cat([one[:1], (one[after - 1] + one[after]) / 2, one[-1:]]) for one in (values, ranks))
    return knots, ranks
