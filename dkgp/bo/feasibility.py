"""Rules as a mixed-integer linear programme, which finds points that obey them, or proves that there are none.

Each dimension is cut into pieces within which no condition changes. A binary variable says which piece holds its value,
and an inactive dimension has none.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import optimize, sparse
from torch import Tensor

from dkgp._checks import listing
from dkgp.bo.levels import Levels
from dkgp.bo.ranges import Ordered
from dkgp.bo.rulebook import Condition
from dkgp.bo.rules import Rule
from dkgp.bo.space import Dimension, Space

# An open piece keeps this share of the range from its ends, which is well beyond the solver's tolerance.
_MARGIN = 1e-5
_MOST_NODES = 20_000

Terms = list[tuple[int, float]]


def nearest_points(space: Space, fixed: Tensor, targets: Tensor) -> Tensor:
    """For each of k rows of numbers, a point near it that obeys the rules; or for none, if there is no such point.

    `fixed` is NaN in the columns that may vary. The result `(k, 3, d)` has each point, and then the lower and the upper
    corner of a box around it within which no condition changes.
    """
    programme, found = _Programme(space, fixed), [targets.new_empty(0, 3, targets.shape[1])]
    for target in targets:
        if (point := programme.nearest(target)) is None:
            break
        found.append(point[None])
    return torch.cat(found)


def refuse(rules: Sequence[Rule], can_be_met: Callable[[list[Rule]], bool], where: str) -> ValueError:
    """The error for rules that cannot all be met. It names a set of them from which none can be dropped."""
    needed = list(rules)
    for rule in rules:
        if not can_be_met(others := [one for one in needed if one is not rule]):
            needed = others
    if not needed:
        return ValueError(f"There is no point {where}. Choose values that some candidate has.")
    subject = f"The rule {needed[0]} cannot" if len(needed) == 1 else f"The rules {listing(needed)} cannot all"
    return ValueError(f"{subject} be met {where}. Loosen or drop a rule, or widen the space.")


def _pieces(dimension: Dimension, conditions: list[Condition]) -> Tensor:
    """The closed intervals `(k, 2)` of a dimension's numbers, cut at zero and at the ends of the conditions."""
    if isinstance(dimension, Levels | Ordered):
        return dimension.grid()[:, None].expand(-1, 2)
    low, high, ends = (
        dimension.low,
        dimension.high,
        [end for one in conditions for end in one.intervals.flatten().tolist()],
    )
    cuts = torch.tensor(sorted({end for end in (low, high, 0, *ends) if low <= end <= high}), dtype=torch.float64)
    margin = _MARGIN * (dimension.spacing or high - low)
    pieces = torch.cat([cuts[:, None].expand(-1, 2), torch.stack([cuts[:-1] + margin, cuts[1:] - margin], 1)])
    if dimension.spacing:
        places = (pieces - low) / dimension.spacing
        places = torch.stack([(places[:, 0] - 1e-9).ceil(), (places[:, 1] + 1e-9).floor()], 1)
        return dimension.nearest(low + places[places[:, 0] <= places[:, 1]] * dimension.spacing)
    return pieces[pieces[:, 0] <= pieces[:, 1]]


class _Programme:
    def __init__(self, space: Space, fixed: Tensor) -> None:
        self._bounds: list[tuple[float, float, bool]] = []
        self._rows: list[tuple[Terms, float, float]] = []
        self._pieces: dict[int, tuple[Tensor, list[int]]] = {}
        self._values: dict[int, tuple[int, float]] = {}  # a numeric column's variable, and the unit that it counts in
        rules = space.rules
        conditions = [one for group in (*rules.forbidden, *rules.active_if.values()) for one in group]
        for i in range(len(space.kinds)):
            self._add_dimension(space, i, fixed[i].item(), [one for one in conditions if one.column == i])
        for weights, (low, high) in zip(rules.weights.tolist(), rules.bounds.T.tolist(), strict=True):
            terms = [(variable, weights[i] * unit) for i, (variable, unit) in self._values.items()]
            size = max(abs(weight) for _, weight in terms)
            self._rows.append(([(variable, weight / size) for variable, weight in terms], low / size, high / size))
        for group in rules.forbidden:
            self._rows.append(([term for one in group for term in self._holds(one)], 0, len(group) - 1))
        for count, columns in rules.counted:
            self._rows.append(
                ([term for i in columns for term in self._among(i, self._pieces[i][0][:, 0] > 0)], 0, count)
            )
        for i, group in rules.active_if.items():
            idle = [(variable, -1.0) for variable in self._pieces[i][1]]
            self._rows += [(self._holds(one) + idle, 0, 1) for one in group]
            self._rows.append(([term for one in group for term in self._holds(one)] + idle, -1, len(group) - 1))
        # Each number's distance from its target, in two parts. The rows that define them come last.
        self._gaps = [(self._variable(0, math.inf), self._variable(0, math.inf)) for _ in self._values]

    def _variable(self, low: float, high: float, whole: bool = False) -> int:
        self._bounds.append((low, high, whole))
        return len(self._bounds) - 1

    def _among(self, column: int, chosen: Tensor) -> Terms:
        return [(variable, 1.0) for variable in itertools.compress(self._pieces[column][1], chosen.tolist())]

    def _holds(self, condition: Condition) -> Terms:
        return self._among(condition.column, condition.holds(self._pieces[condition.column][0].mean(1)))

    def _add_dimension(self, space: Space, i: int, fixed: float, conditions: list[Condition]) -> None:
        one, is_fixed = space.kinds[i], not math.isnan(fixed)
        pieces = torch.full((1, 2), fixed, dtype=torch.float64) if is_fixed else _pieces(one, conditions)
        flags = [self._variable(0, 1, True) for _ in pieces]
        self._pieces[i] = pieces, flags
        self._rows.append(([(flag, 1.0) for flag in flags], is_fixed or i not in space.rules.active_if, 1))
        if isinstance(one, Levels):
            return
        value, unit = self._values[i] = self._variable(-math.inf, math.inf), (one.high - one.low) or 1
        for ends, low, high in (pieces[:, 0], 0, math.inf), (pieces[:, 1], -math.inf, 0):
            self._rows.append(
                ([(value, 1.0), *zip(flags, (-torch.as_tensor(ends) / unit).tolist(), strict=True)], low, high)
            )
        if one.spacing and not is_fixed:
            places = [(self._variable(0, one.size - 1, True), 1.0), *((flag, one.low / one.spacing) for flag in flags)]
            self._rows.append(([*places, (value, -unit / one.spacing)], 0, 0))

    def nearest(self, target: Tensor) -> Tensor | None:
        """A point that obeys the rules, near the target in its numbers and its levels, with its box; or `None`."""
        cost, rows = np.zeros(len(self._bounds)), list(self._rows)
        for (i, (variable, unit)), (above, below) in zip(self._values.items(), self._gaps, strict=True):
            rows.append(([(variable, 1.0), (above, -1.0), (below, 1.0)], *[target[i].item() / unit] * 2))  # type: ignore[arg-type]
            cost[[above, below]] = 1
        for i in self._pieces.keys() - self._values.keys():
            cost[self._pieces[i][1]] = (self._pieces[i][0][:, 0] != target[i]).numpy()
        places, variables, weights = zip(*((r, *term) for r, row in enumerate(rows) for term in row[0]), strict=True)
        matrix = sparse.csr_array((weights, (places, variables)), (len(rows), len(cost)))
        low, high, whole = np.array(self._bounds).T
        limits = optimize.LinearConstraint(matrix, *np.array([row[1:] for row in rows], dtype=float).T)
        options = {"mip_rel_gap": 0.5, "node_limit": _MOST_NODES}
        found = optimize.milp(cost, integrality=whole, bounds=(low, high), constraints=limits, options=options).x
        if found is None:
            return None
        point = target.repeat(3, 1)
        for i, (pieces, flags) in self._pieces.items():
            if found[flags].max() > 0.5:
                (variable, unit), piece = self._values.get(i, (0, 0)), pieces[found[flags].argmax()]
                point[0, i], point[1:, i] = np.clip(found[variable] * unit, *piece.tolist()), piece
        return point
