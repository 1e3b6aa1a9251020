"""dkgp's optimiser as an Optuna sampler."""

import copy
import math
import threading
import zlib
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

from dkgp._checks import check_choice
from dkgp._state import seed_from
from dkgp.bo.evaluations import _HUGE
from dkgp.bo.levels import Categorical
from dkgp.bo.optimizer import Optimizer
from dkgp.bo.points import read_points
from dkgp.bo.ranges import Integer, Real
from dkgp.estimators.regressor import Regressor
from dkgp.exceptions import ExhaustedError


class OptunaSampler(BaseSampler):
    """An Optuna sampler that searches with any dkgp regressor: `optuna.create_study(sampler=OptunaSampler())`.

    Parameters that every completed trial shares are searched together, and the others are drawn at random. Running
    trials count as pending, and failed ones as deleted. A pruned trial counts with the value that its last report
    suggests; if its reports suggest none, the search keeps away from it. It heeds `trial.set_constraint`.

    Args:
        surrogate: Any dkgp regressor, which is copied. By default that of `Optimizer`.
        n_initial: The size of the initial design, which comes before the surrogate is used. By default twice the
            dimensions, from 5 to 20.
        random_state: A seed. `None` takes a fresh one.
        avoid_failures: Keep away from failed trials, as `Optimizer` does. Set it if some parameters always fail.
    """

    def __init__(
        self,
        surrogate: Regressor | None = None,
        *,
        n_initial: int | None = None,
        random_state: Any = None,
        avoid_failures: bool = False,
    ) -> None:
        Optimizer({"x": (0, 1)}, surrogate, n_initial=n_initial)  # bad options fail now, and not in a trial
        check_choice("avoid_failures", avoid_failures, [False, True])
        self._surrogate, self._n_initial, self._avoid_failures = surrogate, n_initial, avoid_failures
        self._lock = threading.Lock()
        self._seed = seed_from("random_state", random_state)
        self._study: Any = None
        self._problem: Any = None
        self._optimizer: Any = None
        # By trial number. Optuna stores a parameter only once the objective has asked for it.
        self._suggested: dict[int, dict[str, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state = vars(self) | {"_optimizer": copy.copy(self._optimizer), "_suggested": dict(self._suggested)}
        return {name: value for name, value in state.items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"_avoid_failures": False, "_study": None} | state, _lock=threading.Lock())

    def reseed_rng(self) -> None:
        """Take a fresh seed, as Optuna asks with `n_jobs` above 1. An initial design that has begun goes on."""
        self._seed = seed_from("random_state", None)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        """Return the parameters that every completed trial of `study` has, for Optuna to sample jointly in `trial`."""
        done = _completed(_trials(study))
        latest = sorted(done[-1].distributions.items()) if done else []
        return {name: one for name, one in latest if not one.single() and all(name in other.params for other in done)}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Draw a random value for a parameter outside the joint search space.

        Args:
            study: The Optuna study.
            trial: The current trial. Its number enters the seed, so that a resumed study repeats no draw.
            param_name: The parameter's name.
            param_distribution: The parameter's range or choices.
        """
        seed = zlib.crc32(f"{self._seed} {trial.number} {param_name}".encode())
        return RandomSampler(seed).sample_independent(study, trial, param_name, param_distribution)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """Suggest the next point, as a dict by parameter, given all other trials of the study.

        Args:
            study: The Optuna study.
            trial: The current trial.
            search_space: The distributions of the parameters to suggest, by name.
        """
        if not search_space:
            return {}
        with self._lock:
            trials = _trials(study)
            names = sorted({name for other in _completed(trials) for name in other.constraints})
            self._follow(study, trials, search_space, names)
            self._tell([other for other in trials if other.number != trial.number], search_space, names)
            # No two trials share a number, so neither copies of this sampler nor a resumed study repeat the design.
            self._optimizer._asked = trial.number
            try:
                (point,) = self._optimizer.ask()
            except ExhaustedError:  # Optuna goes on for as many trials as it was told to
                return {name: self.sample_independent(study, trial, name, one) for name, one in search_space.items()}
            self._suggested[trial.number] = {name: _external(one, point[name]) for name, one in search_space.items()}
            return dict(self._suggested[trial.number])

    def _follow(
        self, study: Study, trials: list[FrozenTrial], space: dict[str, BaseDistribution], names: list[str]
    ) -> None:
        """Start a new optimiser if the study, its space or its constraints have changed."""
        if (identity := (study.study_name, trials and trials[0].datetime_start)) != self._study:
            self._study, self._problem, self._suggested = identity, None, {}
        if (space, names) != self._problem:
            dimensions = {name: _dimension(one) for name, one in space.items()}
            directions = [direction.name.lower() for direction in study.directions]
            self._optimizer = Optimizer(
                dimensions, self._surrogate, directions, len(names), random_state=self._seed, n_initial=self._n_initial
            )
            self._problem = dict(space), names

    def _tell(self, trials: list[FrozenTrial], space: dict[str, BaseDistribution], names: list[str]) -> None:
        """Replace the optimiser's results and pending points. A pruned trial's value changes as others complete."""
        optimizer, done, running = self._optimizer, _completed(trials), []
        optimizer._history, optimizer._pending = [], []
        for trial in trials:
            deleted = trial.state == TrialState.FAIL and not self._avoid_failures
            if deleted or (point := self._point(trial, space)) is None:
                continue
            limits = [[trial.constraints.get(name, 0.0) for name in names]] if names else None
            if not trial.state.is_finished():
                running.append(point)
            elif trial.state == TrialState.COMPLETE:
                optimizer.tell(point, [trial.values], limits)
            elif trial.state == TrialState.PRUNED and trial.constraints.keys() >= set(names):
                optimizer.tell(point, _likely_value(trial, done, optimizer.directions), limits)
            else:
                optimizer.tell(point, math.nan)
        optimizer._pending = running

    def _point(self, trial: FrozenTrial, space: dict[str, BaseDistribution]) -> dict[str, Any] | None:
        """A trial's point, or `None` if it is outside the space. Parameters not yet drawn take their suggestions."""
        params = self._suggested.get(trial.number, {}) | trial.params
        try:
            point = {name: _internal(one, params[name]) for name, one in space.items() if name in params}
            return read_points(self._optimizer._space, point, "trial")[0]
        except ValueError:
            return None


def _trials(study: Study) -> list[FrozenTrial]:
    """All trials. Hyperband passes a view whose own `get_trials` shows one bracket; Optuna's samplers look past it."""
    return Study.get_trials(study, deepcopy=False)


def _completed(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    return [trial for trial in trials if trial.state == TrialState.COMPLETE]


def _likely_value(pruned: FrozenTrial, done: list[FrozenTrial], directions: list[str]) -> float:
    """Estimate the value that a pruned trial would have ended with; NaN if it cannot be estimated.

    Reports need not be in the objective's units. So the last report's z-score among the completed trials' reports at
    that step is mapped onto their values. As in Optuna's TPE, it never ranks above the best of them.
    """
    step = pruned.last_step
    if step is None or len(directions) > 1:
        return math.nan
    pairs = np.array([(one.intermediate_values.get(step, math.nan), one.value) for one in done]).reshape(-1, 2)
    reports, values = pairs[(np.abs(pairs) < _HUGE).all(1)].T
    if not len(values) or not abs(last := pruned.intermediate_values[step]) < _HUGE:
        return math.nan
    slope = values.std() / reports.std() if np.ptp(reports) and np.ptp(values) else 1.0
    value = values.mean() + slope * (last - reports.mean())
    return max(value, values.min()) if directions == ["minimize"] else min(value, values.max())


def _step(one: Any) -> Any:
    """A distribution's grid step, or `None`. A grid's points are searched by their index."""
    return None if isinstance(one, IntDistribution) and one.step == 1 else one.step


def _dimension(one: Any) -> Any:
    if isinstance(one, CategoricalDistribution):
        return Categorical(range(len(one.choices)))
    if _step(one):
        return Integer(0, round((one.high - one.low) / one.step))
    return (Integer if isinstance(one, IntDistribution) else Real)(one.low, one.high, one.log)


def _internal(one: Any, value: Any) -> Any:
    if isinstance(one, CategoricalDistribution):
        return int(one.to_internal_repr(value))
    return round((value - one.low) / one.step) if _step(one) else value


def _external(one: Any, value: Any) -> Any:
    if isinstance(one, CategoricalDistribution):
        return one.choices[value]
    return min(one.high, one.low + value * one.step) if _step(one) else value
