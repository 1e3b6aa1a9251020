"""Bayesian optimisation by ask and tell."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from dkgp import linalg
from dkgp._checks import as_float64, check_count, check_finite, listing
from dkgp._extras import data_frame, require
from dkgp._state import locked, seed_from
from dkgp._warnings import quietly, silenced
from dkgp.bo import pools, pretrained, sheets
from dkgp.bo.evaluations import Evaluation, Named, by_name, joined, read_evaluations
from dkgp.bo.goals import Direction, gains, pareto_front, read_directions
from dkgp.bo.pending import match_pending
from dkgp.bo.planner import Planner
from dkgp.bo.points import as_records, carried_over, read_fixed, read_points
from dkgp.bo.region import Region, require_points
from dkgp.bo.rules import Rule
from dkgp.bo.space import Point, Space
from dkgp.bo.surrogates import Beliefs, Surrogates, is_informed, learn
from dkgp.estimators.pretrained import PretrainedRegressor
from dkgp.estimators.regressor import Regressor
from dkgp.tables.files import read_csv


class Optimizer:
    """Bayesian optimisation by ask and tell: it suggests experiments, and learns from their results.

    `dkgp.save` keeps all of its state. Several threads may share one, and their calls take turns.

    Args:
        space: A dict of dimensions. A tuple `(low, high)` is real, and a list is a choice, which keeps its order if it
            holds only numbers; see also `Real`, `Integer`, `Categorical`, `Task` and `Fidelity`. `None` takes the range
            of `candidates`.
        surrogate: Any dkgp regressor. Each objective and constraint gets a copy, which sees the dimensions as named
            columns. By default a Matérn GP that is averaged over its hyperparameters, and warps its outcomes. One
            from `dkgp.pretrain` needs a dimension for each column of its tasks.
        directions: `"minimize"`, `"maximize"` or a `Target`; a list with one for each objective; or a dict of them by
            the objectives' names.
        n_constraints: How many outcome constraints each evaluation reports. They are met at or below 0.
        candidates: A pool to choose from, as a data frame or a list of dicts; or, with a space, as an array. Columns
            that are no dimensions are kept for `lookup`.
        random_state: A seed. `None` takes a fresh one.
        n_initial: The size of the initial design, which comes before the surrogate is used. By default twice the
            dimensions, from 5 to 20, without a task, a fidelity or a category that has descriptors. Results that are
            told count towards it. With a pretrained surrogate and one objective, the default is 0.
        reference_point: For several objectives, the hypervolume's reference point: the worst value of each that is
            still of interest. By default a little beyond the Pareto front that the surrogates expect.
        rules: A list of `Linear`, `Forbid`, `AtMost` and `OnlyIf` rules, which every suggestion obeys.

    Example:
        >>> from dkgp.bo import Optimizer
        >>> opt = Optimizer({"x": (-5, 10), "shape": ["bowl", "dish"]}, random_state=0)
        >>> for _ in range(12):
        ...     (point,) = opt.ask()
        ...     opt.tell(point, (point["x"] - 2) ** 2 + 9 * (point["shape"] == "dish"))
        >>> round(opt.best.point["x"]), opt.best.point["shape"]
        (2, 'bowl')
    """

    _start: Surrogates

    def __init__(
        self,
        space: Mapping[str, Any] | None,
        surrogate: Regressor | None = None,
        directions: Direction | Sequence[Direction] | Mapping[str, Direction] = "minimize",
        n_constraints: int = 0,
        candidates: Any = None,
        random_state: Any = None,
        *,
        n_initial: int | None = None,
        reference_point: Sequence[float] | Mapping[str, float] | None = None,
        rules: Sequence[Rule] | None = None,
    ) -> None:
        require("botorch", "bo", "Optimizer")
        if surrogate is not None and not isinstance(surrogate, Regressor):
            raise TypeError(f"surrogate must be a dkgp regressor, such as dkgp.GPRegressor(), not {surrogate!r}.")
        self.directions, self._names = read_directions(directions)
        self.surrogate = None if surrogate is None else surrogate.__sklearn_clone__()
        self.n_constraints = check_count("n_constraints", n_constraints, least=0)
        inferred = pools.space_around(candidates) if space is None and candidates is not None else space
        self._space, self._pool = self._checked(Space(inferred, rules), candidates, True)  # type: ignore[arg-type]
        if self._pool is not None:
            self._pool.warn_of_near_misses()
        counted = sum(not getattr(one, "descriptors", None) for one in self._space.kinds) - len(self._space.targets)
        usual = 0 if is_informed(self.surrogate, self.directions) else min(20, max(5, 2 * counted))
        self.n_initial = usual if n_initial is None else check_count("n_initial", n_initial, least=0)
        self.reference_point = None if reference_point is None else self._read_reference(reference_point)
        self._seed, self._asked = seed_from("random_state", random_state) % 2**62, 0
        self._history: list[Evaluation] = []  # their points may also have dimensions that the space has dropped
        self._pending: list[Point] = []
        self._replaced: list[Point] = []  # suggestions that were told back a little changed
        self._forget_fits()

    @locked
    @linalg.within_memory("ask", "Use fewer objectives, dimensions or candidates, or a smaller surrogate.")
    def ask(self, n: int = 1, fixed: Mapping[str, Any] | None = None) -> list[Point]:
        """Suggest new points. They are pending until they are told or cancelled, and later ones allow for them.

        Args:
            n: How many points to suggest.
            fixed: Values that they must all have, by dimension, such as the temperature of a plate. It may also name a
                task or a fidelity.

        Returns:
            A list of n dicts, each with a value for every dimension, or `None` for an inactive one.

        Raises:
            ExhaustedError: A finite space or a pool has fewer than n untried points.
        """
        count, space, held = check_count("n", n), self._space, read_fixed(self._space, fixed)
        region = Region(space, held)
        if held:
            require_points(region, self._pool.numbers if self._pool else None, f"with fixed={held}")
        free_fidelity = space.fidelity is not None and space.names[space.fidelity] not in held
        tried = self._replaced + [one.point for one in self._history]
        planner = Planner(region, self._pool, tried, self._pending, free_fidelity)
        planner.require(count)
        size = count * (400 + 64 * len(space.kinds))  # each point is a dict, of which the caller gets a copy
        linalg.require_memory(size, torch.device("cpu"), f"Suggesting {count:,} points", "Lower n.")
        start, can_learn = self._start, self._can_learn

        def acquisition(generator: torch.Generator) -> Any:
            from dkgp.bo.acquisition import Acquisition

            nonlocal start
            start = (beliefs := self._beliefs()).surrogates
            return Acquisition(beliefs, region, self._history, self.directions, self.reference_point, generator)

        with torch.inference_mode(False), torch.no_grad(), quietly(), silenced():
            for asked in range(self._asked, self._asked + count):
                generator = torch.Generator().manual_seed(self._seed + 7919 * asked)
                is_early = len(self._history) + len(planner.pending) < self.n_initial
                if can_learn and not is_early and not planner.tests_transfer(self.n_initial):
                    planner.add_best(acquisition, generator)
                elif is_early or can_learn or len(self._history) < 2:
                    planner.add_from_design(self._seed, asked, generator)
                else:
                    planner.add_remote(generator)
        self._start, self._pending, self._asked = start, planner.pending, self._asked + count
        return [dict(point) for point in planner.pending[-count:]]

    @locked
    def tell(self, points: Any, values: Any, constraints: Any = None, noise_variance: Any = None) -> None:
        """Record results, whether or not they were asked for. If any argument is wrong, none is recorded.

        Args:
            points: A dict, a list of n dicts, or a data frame, whose other columns are ignored. A pending point that
                was rounded, or moved by up to 1% of each range, is no longer pending.
            values: The objective's values `(n,)`, or `(n, objectives)` for several; for named objectives, also dicts or
                a data frame. NaN or `None` is a value that was not measured. A row with no value, or with an infinite
                one, is a failed evaluation, which later suggestions keep away from.
            constraints: The constraints' values `(n, n_constraints)`, which are met at or below 0.
            noise_variance: The values' noise variance, if it is known: one number, or one for each value. Otherwise it
                is learned.
        """
        has_others = self._pool is not None and bool(self._pool.rows[0].keys() - self._space.dimensions.keys())
        read = read_points(self._space, points, "points", self._pending, loose=has_others)
        if self._names:
            values = by_name("values", values, self._names)
            noise_variance = by_name("noise_variance", noise_variance, self._names)
        new = read_evaluations(read, values, constraints, noise_variance, len(self.directions), self.n_constraints)
        left = match_pending(self._space, self._pool, self._pending, read)[0]
        self._replaced = self._replaced + [point for point in self._pending if point not in left + read]
        self._pending, self._history = left, self._history + new

    @locked
    def cancel(self, points: Any = None) -> None:
        """Forget pending points that will not be evaluated.

        Args:
            points: A dict, a list of dicts or a data frame. `None` is all pending points.
        """
        read = self._pending if points is None else read_points(self._space, points, "points", self._pending)
        left, unmatched = match_pending(self._space, self._pool, self._pending, read)
        if unmatched:
            raise ValueError(f"The point {unmatched[0]} is not pending. See pending for those that are.")
        self._pending = left

    @locked
    def sync(self, frame: Any) -> None:
        """Make the history and the pending points equal to a sheet. If any cell is wrong, nothing changes.

        A row with no result is pending, and one that is true in a column `failed` has failed. Rows that the sheet lacks
        are forgotten. Numbers may lie outside the space, and rows may break the rules; they still inform the search.

        Args:
            frame: A data frame, a list of dicts, or the path of a CSV file. It has a column for each dimension, and one
                for each named objective or else `value`, as `to_frame` gives them. Other columns are ignored.
        """
        frame = read_csv(frame, skip_footer=0) if isinstance(frame, str | os.PathLike) else frame
        space, shown = self._space, self._shown(self._history)
        known = [one.point for one in shown] + self._pending
        history, pending, has_pending = self._sheet.read(frame, known)
        told = [one.point for one in history]
        has_news = not sheets.same_results(history, shown)
        if not has_pending:
            pending = match_pending(space, self._pool, self._pending, told * has_news + pending)[0] + pending
        if not has_news and sheets.same_points(pending, self._pending):
            return
        rows = told + pending
        sheets.warn_of_far_numbers(space, [point for point in rows if point not in known])
        absent = [point for point in self._replaced + self._pending if point not in rows]
        deleted = match_pending(space, self._pool, absent, rows)[0]
        self._pending, self._replaced = pending, [point for point in absent if point not in deleted]
        if has_news:
            self._history = history
            self._forget_fits()

    @locked
    def set_space(self, space: Mapping[str, Any], rules: Sequence[Rule] | None = None) -> None:
        """Go on in another space, and keep every result and pending point. If anything is wrong, nothing changes.

        Results that now lie outside it still inform the search. Earlier points have `None` for a new dimension, until
        `sync` fills that in. Candidates outside it are set aside.

        Args:
            space: The new dimensions.
            rules: The new rules. `None` keeps the present ones, and `[]` drops them.
        """
        bare = Space(space)
        history = [replace(one, point=carried_over(bare, one.point)) for one in self._history]
        pending, replaced = ([carried_over(bare, p) for p in points] for points in (self._pending, self._replaced))
        try:
            new = Space(
                space, self.rules if rules is None else rules, [one.point for one in history] + pending + replaced
            )
        except ValueError as error:
            raise ValueError(f"{error}{' To replace the present rules, pass rules.' * (rules is None)}") from None
        self._space, self._pool = self._checked(new, self._pool and self._pool.rows, False)
        self._history, self._pending, self._replaced = (
            history,
            list(map(self._own, pending)),
            list(map(self._own, replaced)),
        )
        self._forget_fits()

    def lookup(self, points: Any) -> Any:
        """Find suggestions' whole rows of `candidates`, with the columns that are no dimensions, such as a name.

        Args:
            points: A dict, a list of dicts or a data frame.

        Returns:
            A dict for a dict, and otherwise a list of them. Of equal candidates, it is the first.
        """
        if self._pool is None:
            raise ValueError("lookup needs a pool. Pass candidates when making the optimiser.")
        rows = [self._pool.row(point) for point in read_points(self._space, points, "points")]
        return rows[0] if isinstance(points, Mapping) else rows

    @property
    def space(self) -> dict[str, Any]:
        """The dimensions, by name."""
        return self._space.as_given

    @property
    def rules(self) -> list[Rule]:
        """The rules that suggestions obey."""
        return list(self._space.rules.rules)

    @property
    @locked
    def history(self) -> list[Evaluation]:
        """Every result, in the order in which it was told."""
        return self._shown(self._history)

    @property
    def pending(self) -> list[Point]:
        """The points that were suggested, and have no result yet."""
        return [dict(point) for point in self._pending]

    @property
    @locked
    def best(self) -> Any:
        """The feasible `Evaluation` with the best value, or `None`. For several objectives, the Pareto front's list.

        Only results of the target task at full fidelity count, and only points that have every outcome.
        """
        return self._best_of([one for one in self._history if self._space.is_target(one.point)])

    @locked
    def recommend(self) -> Any:
        """Pick the best evaluated point by the surrogates' posterior means. Prefer it to `best` for noisy values.

        It lies in the space, obeys the rules, and is of the target task at full fidelity. Until any result is, the
        points of other tasks and fidelities stand in, with their predictions for the target.

        Returns:
            An `Evaluation` whose values are those means, or `None` if no point is expected to be feasible. For several
                objectives, the list of those on the Pareto front.
        """
        space, count = self._space, len(self.directions)
        good = [one.point for one in self._history if not one.failed]
        good = [point for point in good if space.is_target(point)] or [point | space.targets for point in good]
        inside = itertools.compress(good, Region(space).nearly_contains(good).tolist())
        good = list({repr(point): point for point in inside}.values())
        means = self._predict(good)[0]
        limits = means[:, count:] if self.n_constraints else None
        return self._best_of(read_evaluations(good, means[:, :count], limits, None, count, self.n_constraints))

    @locked
    def predict(self, points: Any) -> tuple[np.ndarray, np.ndarray]:
        """Predict the objectives and constraints with the surrogates, without observation noise.

        Args:
            points: A dict, a list of n dicts or a data frame. Without a task or a fidelity, they have the target.

        Returns:
            The posterior mean and standard deviation, each `(n,)`; or `(n, outcomes)` for several outcomes, with the
                objectives before the constraints. They are NaN for an outcome with fewer than two measurements.
        """
        space, (rows, is_table) = self._space, as_records(points, "points")
        rows = [space.targets | dict(row) if isinstance(row, Mapping) else row for row in rows]
        mean, std = self._predict(
            read_points(space, rows, "points", [one.point for one in self._history] + self._pending, is_table)
        )
        return (mean, std) if mean.shape[1] > 1 else (mean[:, 0], std[:, 0])

    @locked
    def to_frame(self, pending: bool | None = None) -> Any:
        """Return the history as a data frame: a row for each evaluation, a column for each dimension and outcome.

        `sync` takes it back in either form.

        Args:
            pending: Make it a sheet to fill in, which ends with the pending points, and has the column `failed` in
                place of `feasible`. By default it is one if the objectives have names.
        """
        as_sheet = self._names is not None if pending is None else pending
        return data_frame(self._sheet.columns(self._history, self._pending if as_sheet else None), "to_frame")

    def __repr__(self) -> str:
        return f"Optimizer({self.space}: {len(self._history)} evaluations, {len(self._pending)} pending)"

    @property
    def _sheet(self) -> sheets.Sheet:
        return sheets.Sheet(self._space, self._names, len(self.directions), self.n_constraints)

    @property
    def _can_learn(self) -> bool:
        """Whether the surrogate is of use. Unless it is pretrained, that takes two measurements, which differ."""
        if is_informed(self.surrogate, self.directions):
            return True
        table = np.array([one.outcomes for one in self._history if not one.failed]).reshape(
            -1, len(self._sheet.outcomes)
        )
        measured = [column[~np.isnan(column)] for column in table.T]
        return any(len(one) > 1 for one in measured[: len(self.directions)]) and any(
            len(set(one)) > 1 for one in measured
        )

    def _checked(self, space: Space, candidates: Any, strict: bool) -> tuple[Space, pools.Pool | None]:
        """The space and its pool, unless they leave nothing to suggest."""
        if shared := [name for name in self._names or () if name in space.dimensions]:
            raise ValueError(f"{listing(shared)} names both a dimension and an objective. Rename one.")
        if isinstance(self.surrogate, PretrainedRegressor):
            pretrained.check(self.surrogate, space)
        pool = None if candidates is None else pools.Pool(space, candidates, strict)
        require_points(Region(space), pool.numbers if pool else None, "in this space")
        return space, pool

    def _read_reference(self, given: Any) -> list[float]:
        given = by_name("reference_point", given, self._names) if self._names else given
        values = as_float64("reference_point", np.array(given, dtype=float) if self._names else given).reshape(-1)
        check_finite("reference_point", values)
        if len(values) != len(self.directions) or len(values) < 2:
            raise ValueError(
                f"reference_point has {len(values)} value(s), and directions has {len(self.directions)}. It is for "
                "several objectives, and needs one value for each."
            )
        return values.tolist()

    def _forget_fits(self) -> None:
        # The next refit starts from the fits behind the last suggestion, whatever was looked at in between.
        self._start = Surrogates()
        self._latest: tuple[int, Beliefs] | None = None

    def _beliefs(self) -> Beliefs:
        if self._latest is None or self._latest[0] != len(self._history):
            state = self._start, self._space, self._history, self.directions, self._seed, self.n_constraints
            found = learn(self.surrogate, *state)
            self._latest = len(self._history), found
        return self._latest[1]

    def _predict(self, points: list[Point]) -> np.ndarray:
        """The means and the standard deviations `(2, n, outcomes)`."""
        if sum(not one.failed for one in self._history) < 2 and not is_informed(self.surrogate, self.directions):
            raise ValueError("The surrogate needs at least two evaluations that succeeded. Tell more results first.")
        codes, unknown = self._space.codes(points), np.full((2, len(points)), np.nan)
        with torch.inference_mode(False), torch.no_grad(), quietly():
            return np.stack([one.predict(codes) if one and points else unknown for one in self._beliefs().outcomes], -1)

    def _own(self, point: Point) -> Point:
        return {name: point[name] for name in self._space.names}

    def _shown(self, evaluations: list[Evaluation]) -> list[Evaluation]:
        """Copies for the caller, with the space's keys and the objectives' names."""
        names = self._names if len(self.directions) > 1 else None
        return [
            replace(one, point=self._own(one.point), value=Named.of(one.value, names) if names else one.value)
            for one in evaluations
        ]

    def _best_of(self, evaluations: list[Evaluation]) -> Any:
        """The best feasible evaluation, or `None`. For several objectives, the list of those on the Pareto front."""
        count = len(self.directions)
        whole = [one for one in joined(evaluations) if one.feasible]
        if not whole:
            return None if count == 1 else []
        found = gains([one.outcomes[:count] for one in whole], self.directions)
        if count == 1:
            return self._shown([whole[found.argmax()]])[0]
        return self._shown([whole[i] for i in pareto_front(found).nonzero()[0]])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def _to_state(self) -> dict[str, Any]:
        self._space.check_can_be_saved()
        options = {name: getattr(self, name) for name in ("surrogate", "n_constraints", "n_initial", "reference_point")}
        directions = dict(zip(self._names, self.directions, strict=True)) if self._names else self.directions
        options |= {"space": self.space, "rules": self.rules, "directions": directions, "random_state": self._seed}
        state = {"history": self._history, "pending": self._pending, "asked": self._asked, "fits": self._start}
        return state | {"options": options, "candidates": self._pool and self._pool.saved(), "replaced": self._replaced}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        optimizer, columns = cls(**state["options"]), state["candidates"]
        optimizer._history, optimizer._pending, optimizer._replaced = (
            state["history"],
            state["pending"],
            state["replaced"],
        )
        points = [one.point for one in optimizer._history] + optimizer._pending + optimizer._replaced
        space = Space(optimizer.space, optimizer.rules, points)
        rows = columns and [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        optimizer._space, optimizer._pool = optimizer._checked(space, rows, False)
        optimizer._start, optimizer._asked = state["fits"], check_count("asked", state["asked"], least=0)
        space.codes(points)
        return optimizer
