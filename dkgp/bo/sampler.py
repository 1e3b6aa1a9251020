"""dkgp's optimiser as an Optuna sampler."""

import math
import threading
import zlib
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

from dkgp._state import seed_from
from dkgp.bo.optimizer import Optimizer
from dkgp.bo.space import Integer, Real
from dkgp.estimators.regressor import Regressor
from dkgp.exceptions import ExhaustedError


class OptunaSampler(BaseSampler):
    """Lets an Optuna study search with any dkgp regressor: `optuna.create_study(sampler=OptunaSampler())`.

    Parameters that every completed trial shares are searched together, and the others are drawn at random. Failed and
    pruned trials count as failed evaluations, and running ones as pending. It heeds `trial.set_constraint`.

    Args:
        surrogate: As for `Optimizer`.
        n_initial: As for `Optimizer`.
        random_state: A seed. `None` takes a fresh one.
    """

    def __init__(
        self, surrogate: Regressor | None = None, *, n_initial: int | None = None, random_state: Any = None
    ) -> None:
        Optimizer({"x": (0, 1)}, surrogate, n_initial=n_initial)  # bad options fail now, and not in a trial
        self._surrogate, self._n_initial = surrogate, n_initial
        self._lock = threading.Lock()
        self._seed = seed_from("random_state", random_state)
        self._problem: Any = None
        self._optimizer: Any = None
        self._told: set[int] = set()
        self._suggested: dict[int, dict[str, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        """The parameters that every completed trial has, with the range that the last one gave them."""
        done = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        latest = sorted(done[-1].distributions.items()) if done else []
        return {name: one for name, one in latest if not one.single() and all(name in other.params for other in done)}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """A random value. Its seed follows the trial, so a study that is taken up again repeats none."""
        seed = zlib.crc32(f"{self._seed} {trial.number} {param_name}".encode())
        return RandomSampler(seed).sample_independent(study, trial, param_name, param_distribution)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """The optimiser's next point, once it has been told of every finished trial."""
        if not search_space:
            return {}
        with self._lock:
            trials = [other for other in study.get_trials(deepcopy=False) if other.number != trial.number]
            names = sorted({name for other in trials for name in other.constraints})
            if (problem := (study.study_name, trials[0].datetime_start, search_space, names)) != self._problem:
                space, directions = {n: _dimension(d) for n, d in search_space.items()}, study.directions
                options: dict[str, Any] = {"random_state": self._seed, "n_initial": self._n_initial}
                self._optimizer = Optimizer(
                    space, self._surrogate, [d.name.lower() for d in directions], len(names), **options
                )
                self._problem, self._told, self._suggested = problem, set(), {}
                self._optimizer._asked = len(trials)  # a study that is taken up again must not repeat its design
            self._catch_up(trials, search_space, names)
            try:
                (point,) = self._optimizer.ask()
            except ExhaustedError:
                return {}
            self._suggested[trial.number] = point
        return {name: _external(one, point[name]) for name, one in search_space.items()}

    def _catch_up(self, trials: list[FrozenTrial], space: dict[str, BaseDistribution], names: list[str]) -> None:
        running = []
        for trial in trials:
            if trial.number in self._told:
                continue
            point, limits = self._point(trial, space), [trial.constraints.get(name, 0.0) for name in names]
            if point is None:
                continue
            if not trial.state.is_finished():
                running.append(point)
            elif trial.state != TrialState.COMPLETE:
                self._optimizer.tell(point, math.nan)
            else:
                self._optimizer.tell(point, [trial.values], [limits] if names else None)
            self._told |= {trial.number} if trial.state.is_finished() else set()
        self._optimizer._pending = running

    def _point(self, trial: FrozenTrial, space: dict[str, BaseDistribution]) -> dict[str, Any] | None:
        """A trial's point, unless it lies outside the space. One that has not yet drawn it all has its suggestion."""
        own = {n: _internal(d, trial.params[n]) for n, d in space.items() if n in trial.params}
        try:
            return self._optimizer._space.read(self._suggested.get(trial.number, {}) | own, "trial")[0]
        except ValueError:
            return None


def _step(one: Any) -> Any:
    """That of a grid, whose points are searched by their index."""
    return None if isinstance(one, IntDistribution) and one.step == 1 else one.step


def _dimension(one: Any) -> Any:
    if isinstance(one, CategoricalDistribution):
        return list(range(len(one.choices)))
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
