"""Bayesian optimisation by ask and tell."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import as_float64, check_choice, check_count, check_finite
from dkgp._extras import data_frame, require
from dkgp._state import locked, own_generator, redirected, seed_from, seeded
from dkgp._warnings import quietly, silenced
from dkgp.bo import pools
from dkgp.bo.evaluations import Evaluation, pareto_front, read_evaluations
from dkgp.bo.space import Point, Space
from dkgp.bo.surrogates import Surrogates, mean_and_std
from dkgp.estimators.regressor import Regressor
from dkgp.exceptions import ExhaustedError

_SIGNS = {"minimize": -1, "maximize": 1}
# Tolerances, as shares of a real range: within the first, two points are equal; within the second, too close to be
# pending together.
_SAME, _ALIKE = 1e-7, 1e-4
# A finite space of up to this many points is scored exhaustively.
_ENUMERATED = 4096


class Optimizer:
    """Bayesian optimisation by ask and tell: it suggests experiments, and learns from their results.

    `dkgp.save` keeps all of its state. Several threads may share one, and their calls take turns.

    Args:
        space: A dict of dimensions. A tuple `(low, high)` is real and a list is categorical; see also `Real` and
            `Integer`. `None` takes the range of `candidates`.
        surrogate: Any dkgp regressor. By default a GP with an ARD Matérn kernel, and a firmer prior than usual on its
            lengthscales. Each objective and constraint gets a copy, which sees the dimensions as named columns.
        directions: `"minimize"` or `"maximize"`, or a list with one for each objective.
        n_constraints: How many outcome constraints each evaluation reports. They are met at or below 0.
        candidates: A pool to choose from, as a data frame or a list of dicts; or, with a space, as an array.
        random_state: A seed. `None` takes a fresh one.
        n_initial: The size of the initial design, which comes before the surrogate is used. By default twice the
            dimensions, from 5 to 20. Results that are told count towards it.
        reference_point: For several objectives, the hypervolume's reference point: the worst value of each that is
            still of interest. By default a little beyond the Pareto front that the surrogates expect.

    Example:
        >>> from dkgp.bo import Optimizer
        >>> opt = Optimizer({"x": (-5, 10), "shape": ["bowl", "dish"]}, random_state=0)
        >>> for _ in range(12):
        ...     (point,) = opt.ask()
        ...     opt.tell(point, (point["x"] - 2) ** 2 + 9 * (point["shape"] == "dish"))
        >>> round(opt.best.point["x"]), opt.best.point["shape"]
        (2, 'bowl')
    """

    def __init__(
        self,
        space: Mapping[str, Any] | None,
        surrogate: Regressor | None = None,
        directions: str | Sequence[str] = "minimize",
        n_constraints: int = 0,
        candidates: Any = None,
        random_state: Any = None,
        *,
        n_initial: int | None = None,
        reference_point: Sequence[float] | None = None,
    ) -> None:
        require("botorch", "bo", "Optimizer")
        if surrogate is not None and not isinstance(surrogate, Regressor):
            raise TypeError(f"surrogate must be a dkgp regressor, such as dkgp.GPRegressor(), not {surrogate!r}.")
        self._space = Space.around(candidates) if space is None and candidates is not None else Space(space)  # type: ignore[arg-type]
        listed = isinstance(directions, list | tuple) and directions
        self.directions: list[Any] = list(directions) if listed else [directions]
        for direction in self.directions:
            check_choice("directions", direction, list(_SIGNS))
        self.surrogate = None if surrogate is None else surrogate.__sklearn_clone__()
        self.n_constraints = check_count("n_constraints", n_constraints, least=0)
        usual = min(20, max(5, 2 * len(self._space.kinds)))
        self.n_initial = usual if n_initial is None else check_count("n_initial", n_initial, least=0)
        self.reference_point = None if reference_point is None else self._read_reference(reference_point)
        self._candidates = None if candidates is None else self._space.read(candidates, "candidates")
        if self._candidates == []:
            raise ValueError("candidates has no rows. Give at least one, or leave it as None.")
        self._pool = self._finite_choices()
        self._seed, self._asked = seed_from("random_state", random_state) % 2**62, 0
        self._history: list[Evaluation] = []
        self._pending: list[Point] = []
        self._replaced: list[Point] = []  # suggestions that were told back a little changed
        # The next refit starts from the fits behind the last suggestion, whatever was looked at in between.
        self._start = self._latest = Surrogates()

    @locked
    @linalg.within_memory("ask", "Use fewer objectives, dimensions or candidates, or a smaller surrogate.")
    def ask(self, n: int = 1) -> list[Point]:
        """Suggest new points. They are pending until they are told or cancelled, and later ones allow for them.

        Args:
            n: How many points to suggest.

        Returns:
            A list of n dicts, each with a value for every dimension.

        Raises:
            ExhaustedError: A finite space or a pool has fewer than n untried points.
        """
        count, pending = check_count("n", n), list(self._pending)
        told = self._space.codes([one.point for one in self._history] + self._replaced)
        if self._pool is not None and (left := int(self._is_new(self._pool, told, pending).sum())) < count:
            raise ExhaustedError(
                f"The {'space' if self._candidates is None else 'pool'} is exhausted: {left} of its {len(self._pool)} "
                f"points are untried, with {len(pending)} pending, so {count} cannot be suggested. "
                f"{'Ask for fewer.' if left else 'See best for the result.'}"
            )
        size = count * (400 + 64 * len(self._space.kinds))  # each point is a dict, of which the caller gets a copy
        linalg.require_memory(size, told.device, f"Suggesting {count:,} points", "Lower n.")
        acquisition, fits = None, self._start
        with torch.inference_mode(False), torch.no_grad(), quietly(), silenced():
            for asked in range(self._asked, self._asked + count):
                if acquisition is None and len(self._history) + len(pending) >= self.n_initial and self._results_differ:
                    from dkgp.bo.acquisition import Acquisition

                    fits = self._fits()
                    acquisition = Acquisition(fits, self._space, self._history, self._signs, self.reference_point)
                    if pools.needs_shortlist(self._pool, len(self._history)):
                        acquisition.most_baseline = pools.BASELINE_RESULTS
                with seeded(self._seed + 7919 * asked, []):
                    pending.append(self._next(acquisition, told, pending, asked))
        self._start, self._pending, self._asked = fits, pending, self._asked + count
        return [dict(point) for point in pending[-count:]]

    @locked
    def tell(self, points: Any, values: Any, constraints: Any = None, noise_variance: Any = None) -> None:
        """Record results, whether or not they were asked for. If any argument is wrong, none is recorded.

        Args:
            points: A dict, a list of n dicts, or a data frame, whose other columns are ignored. A pending point that
                was rounded, or moved by up to 1% of each range, is no longer pending.
            values: The objective's values `(n,)`, or `(n, objectives)` for several. NaN, infinity or `None` marks a
                failed evaluation, which later suggestions keep away from.
            constraints: The constraints' values `(n, n_constraints)`, which are met at or below 0.
            noise_variance: The values' noise variance, if it is known: one number, or one for each value. Otherwise it
                is learned.
        """
        read = self._space.read(points, "points")
        new = read_evaluations(read, values, constraints, noise_variance, len(self.directions), self.n_constraints)
        left = self._match_pending(read)[0]
        self._replaced = self._replaced + [point for point in self._pending if point not in left + read]
        self._pending, self._history = left, self._history + new

    @locked
    def cancel(self, points: Any = None) -> None:
        """Forget pending points that will not be evaluated.

        Args:
            points: A dict, a list of dicts or a data frame. `None` is all pending points.
        """
        left, unmatched = ([], []) if points is None else self._match_pending(self._space.read(points, "points"))
        if unmatched:
            raise ValueError(f"The point {unmatched[0]} is not pending. See pending for those that are.")
        self._pending = left

    @property
    def space(self) -> dict[str, Any]:
        """The dimensions, by name."""
        dimensions = self._space.dimensions
        return {name: list(one.levels) if hasattr(one, "levels") else one for name, one in dimensions.items()}

    @property
    def history(self) -> list[Evaluation]:
        """Every result, in the order in which it was told."""
        return [replace(one, point=dict(one.point)) for one in self._history]

    @property
    def pending(self) -> list[Point]:
        """The points that were suggested, and have no result yet."""
        return [dict(point) for point in self._pending]

    @property
    def best(self) -> Any:
        """The feasible `Evaluation` with the best value, or `None`. For several objectives, the Pareto front's list."""
        return self._best_of(self.history)

    @locked
    def recommend(self) -> Any:
        """Pick the best evaluated point by the surrogates' posterior means. Prefer it to `best` for noisy values.

        Returns:
            An `Evaluation` whose values are those means, or `None` if no point is expected to be feasible. For several
                objectives, the list of those on the Pareto front.
        """
        good = [one.point for one in self.history if not one.failed]
        means, count = self.predict(good)[0].reshape(len(good), -1), len(self.directions)
        limits = means[:, count:] if self.n_constraints else None
        return self._best_of(read_evaluations(good, means[:, :count], limits, None, count, self.n_constraints))

    @locked
    def predict(self, points: Any) -> tuple[np.ndarray, np.ndarray]:
        """Predict the objectives and constraints with the surrogates, without observation noise.

        Args:
            points: A dict, a list of n dicts or a data frame.

        Returns:
            The posterior mean and standard deviation, each `(n,)`; or `(n, outcomes)` for several outcomes, with the
                objectives before the constraints.
        """
        if sum(not one.failed for one in self._history) < 2:
            raise ValueError("The surrogate needs at least two evaluations that succeeded. Tell more results first.")
        table = self._space.table(self._space.codes(self._space.read(points, "points")))
        with quietly():
            mean, std = np.stack([mean_and_std(model, table) for model in self._fits().models], -1)
        return (mean, std) if mean.shape[1] > 1 else (mean[:, 0], std[:, 0])

    def to_frame(self) -> Any:
        """Return the history as a data frame: a row for each evaluation, a column for each dimension and outcome."""
        history, names = self._history, self._outcome_names
        results: dict[str, list[Any]] = {name: [one.outcomes[i] for one in history] for i, name in enumerate(names)}
        if any(one.noise_variance for one in history):
            for i, name in enumerate(names[: len(self.directions)]):
                known = [one.noise_variance[i] if one.noise_variance else np.nan for one in history]
                results[name.replace("value", "noise_variance")] = known
        results["feasible"] = [one.feasible for one in history]
        columns = {name: [one.point[name] for one in history] for name in self._space.dimensions}
        return data_frame(columns | {name + "_" * (name in columns): one for name, one in results.items()}, "to_frame")

    def __repr__(self) -> str:
        return f"Optimizer({self.space}: {len(self._history)} evaluations, {len(self._pending)} pending)"

    @property
    def _signs(self) -> list[int]:
        return [_SIGNS[direction] for direction in self.directions]

    @property
    def _outcome_names(self) -> list[str]:
        count = len(self.directions)
        values = ["value"] if count == 1 else [f"value_{i}" for i in range(count)]
        return values + [f"constraint_{i}" for i in range(self.n_constraints)]

    @property
    def _results_differ(self) -> bool:
        """Whether the successful results differ at all. Until they do, a surrogate has nothing to learn."""
        return len({one.outcomes for one in self._history if not one.failed}) > 1

    def _read_reference(self, given: Any) -> list[float]:
        values = as_float64("reference_point", given).reshape(-1)
        check_finite("reference_point", values)
        if len(values) != len(self.directions) or len(values) < 2:
            raise ValueError(
                f"reference_point has {len(values)} value(s), and directions has {len(self.directions)}. It is for "
                "several objectives, and needs one value for each."
            )
        return values.tolist()

    def _finite_choices(self) -> Tensor | None:
        """The codes of the pool without its repeats, or of a small finite space; otherwise `None`."""
        if self._candidates is None:
            return self._space.everything() if self._space.size <= _ENUMERATED else None
        codes = self._space.codes(self._candidates)
        kept = np.sort(np.unique(codes.numpy(), axis=0, return_index=True)[1])
        self._candidates = [self._candidates[i] for i in kept]
        return codes[kept]

    def _fits(self) -> Surrogates:
        if self._latest.count != len(self._history):
            brief = self.surrogate is None and pools.needs_shortlist(self._pool, len(self._history))
            most = pools.FITTED_RESULTS if brief else None
            self._latest = self._start.updated(self.surrogate, self._space, self._history, self._seed, most)
        return self._latest

    def _best_of(self, evaluations: list[Evaluation]) -> Any:
        """The best feasible evaluation, or `None`. For several objectives, the list of those on the Pareto front."""
        count = len(self.directions)
        feasible = [one for one in evaluations if one.feasible]
        if not feasible:
            return None if count == 1 else []
        gains = np.array([one.outcomes[:count] for one in feasible]) * self._signs
        return feasible[gains.argmax()] if count == 1 else [feasible[i] for i in pareto_front(gains).nonzero()[0]]

    def _is_new(self, codes: Tensor, told: Tensor, pending: list[Point]) -> Tensor:
        space, alike = self._space, _ALIKE if self._candidates is None else _SAME
        return ~(space.has_match(codes, told, _SAME) | space.has_match(codes, space.codes(pending), alike))

    def _match_pending(self, points: list[Point]) -> tuple[list[Point], list[Point]]:
        """Match points to pending ones. Return the pending points that remain, and the points that matched none."""
        space, left, unmatched = self._space, list(self._pending), []
        for point in points:
            if not left:
                unmatched.append(point)
                continue
            code, waiting = space.codes([point]), space.codes(left)
            other_row = self._pool is not None and space.matches(code, self._pool, _SAME).any()
            close = space.matches(code, waiting, _SAME)[0]
            if not other_row:
                close |= torch.tensor([space.stands_for(point, asked) for asked in left], dtype=torch.bool)
            if close.any():
                left.pop(int((waiting - code).norm(dim=1).where(close, torch.inf).argmin()))
            else:
                unmatched.append(point)
        return left, unmatched

    def _next(self, acquisition: Any, told: Tensor, pending: list[Point], asked: int) -> Point:
        from dkgp.bo import search

        space, codes = self._space, self._pool
        if acquisition is None:
            codes, values = self._exploring(torch.cat([told, space.codes(pending)]), asked)
            allowed = self._is_new(codes, told, pending)
        else:
            with redirected():  # BoTorch draws its samplers' seeds
                function = acquisition.function(space.codes(pending))
            if codes is None:
                codes, values = search.maximize(function, space, acquisition.incumbents, acquisition.is_safe)
                allowed = self._is_new(codes, told, pending)
            else:
                allowed, score = self._is_new(codes, told, pending), partial(search.scores, function)
                values = pools.scores(score, space, codes, allowed, acquisition.incumbents, len(self._history))
        if not allowed.any():
            raise ExhaustedError("The space is all but exhausted: no untried point was found. See best for the result.")
        if acquisition is not None:
            scored = allowed & (values > -torch.inf)  # a shortlist leaves most of a pool out
            if (safe := scored.masked_scatter(scored, acquisition.is_safe(codes[scored]))).any():
                allowed = safe
        index = int(values.where(allowed, -torch.inf).argmax())
        return space.points(codes[index, None])[0] if self._candidates is None else self._candidates[index]

    def _exploring(self, taken: Tensor, asked: int) -> tuple[Tensor, Tensor]:
        """Codes and scores without a surrogate: a Sobol design or random candidates, and then maximin distance."""
        space, early = self._space, len(taken) - len(self._replaced) < self.n_initial or len(self._history) < 2
        if early and self._candidates is not None and self._pool is not None:
            return self._pool, torch.rand(len(self._pool), generator=own_generator())
        codes = self._pool
        if codes is None:
            codes = space.spread(torch.rand(1024, len(space.kinds), dtype=torch.float64, generator=own_generator()))
        room = space.distances_to_nearest(codes, taken) if len(taken) else codes[:, 0] * 0
        if not early:
            return codes, room
        engine = torch.quasirandom.SobolEngine(len(space.kinds), scramble=True, seed=self._seed)
        design = space.spread(engine.draw(asked + 1, dtype=torch.float64)[-1:])
        return torch.cat([design, codes]), torch.cat([room.new_full((1,), torch.inf), room])

    def _to_state(self) -> dict[str, Any]:
        self._space.check_can_be_saved()
        options = {name: getattr(self, name) for name in ("surrogate", "n_constraints", "n_initial", "reference_point")}
        options |= {"space": self._space.dimensions, "directions": self.directions, "random_state": self._seed}
        pool = None if self._candidates is None else [list(point.values()) for point in self._candidates]
        state = {"history": self._history, "pending": self._pending, "asked": self._asked, "fits": self._start}
        return state | {"options": options, "candidates": pool, "replaced": self._replaced}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        optimizer = cls(candidates=state["candidates"], **state["options"])
        optimizer._history, optimizer._pending, optimizer._asked = state["history"], state["pending"], state["asked"]
        optimizer._start = optimizer._latest = state["fits"]
        optimizer._replaced = state["replaced"]
        optimizer._space.codes([one.point for one in optimizer._history] + optimizer._pending + optimizer._replaced)
        check_count("asked", optimizer._asked, least=0)
        return optimizer
