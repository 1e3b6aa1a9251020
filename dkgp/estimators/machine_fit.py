"""Fitting one output of a deep kernel machine: its start, the split, its training, and the finish."""

import copy
import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dkgp._state import redirected, seeded
from dkgp._warnings import warn
from dkgp.data import Dataset, holdout
from dkgp.estimators import limits
from dkgp.estimators.options import Options
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels.summary import Column, location_and_scale
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.models import DeepKernelMachine
from dkgp.models.limits import require_dense_machine, require_resnet_machine
from dkgp.models.machines import architectures
from dkgp.models.machines.finish import MOST_EXACT_ROWS, Finish, Solved
from dkgp.runtime import ranks
from dkgp.training import History, train


class Defaults(NamedTuple):
    """For one architecture. The schedule has that many epochs, within the least and the most steps."""

    regularization: float
    batch_size: int
    learning_rate: float
    epochs: int
    least: int
    most: int


DEFAULTS = {"dense": Defaults(1.0, 512, 0.03, 80, 1000, 8000), "resnet": Defaults(0.01, 64, 0.02, 10, 400, 20_000)}
_DENSE_POINTS, _FIRST_STAGE_POINTS = 128, 16
_START_SHARE, _FINISH_SHARE, _HURRIED_FINISH_SHARE = 0.1, 0.3, 0.75
_ROTATED_ROWS = 600
# A machine whose training rows' misfit stays above this share of its start's may have collapsed. It has, if it is
# then worse than its start on held-out rows by this many nats a row and this many standard errors.
_PROGRESS, _COLLAPSE_NATS, _COLLAPSE_ERRORS = 0.9, 0.1, 2.0
# The batch that fits the output layer before training.
_FIRST_ROWS, _FIRST_IMAGES = 2048, 256


class Output(NamedTuple):
    """One output's result. `seen` are the fingerprints of the rows that its machine learned from, if any."""

    model: DeepKernelMachine
    finish: Finish
    solved: Solved
    history: History
    diagnostics: dict[str, Any]
    seen: Tensor | None


def per_layer(name: str, value: Any, count: int, what: str) -> list[Any]:
    """One value for each layer or stage, from one for all or from a list."""
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return [value] * count
    if len(value) != count:
        given = "1 value" if len(value) == 1 else f"{len(value)} values"
        raise ValueError(f"{name} has {given}, but there are {count} {what}. Give one, or one for each.")
    return list(value)


@dataclass
class MachineJob:
    """One output's fit.

    Attributes:
        estimator: Where the remaining options come from.
        validation: The caller's held-out rows.
        inducing: The caller's inducing points for a dense machine, or their number.
        earlier: A machine to go on from, and the fingerprints of the rows that it has seen.
        deadline: The `time.perf_counter()` by which to end.
    """

    estimator: Any
    options: Options
    rows: Dataset
    validation: Dataset | None
    likelihood: Likelihood
    columns: list[Column]
    inducing: Tensor | int | None
    earlier: tuple[DeepKernelMachine, Tensor] | None
    deadline: float

    @property
    def _dense(self) -> bool:
        return self.estimator.architecture == "dense"

    @property
    def _auto(self) -> bool:
        return isinstance(self.estimator.regularization, str)

    def run(self) -> Output:
        """Train on most rows. The others set the confidence, and under `"auto"` decide what to keep."""
        rows, seed, weights = self.rows, self.options.seed, self._regularizations()
        at_limit = self._dense and all(map(math.isinf, weights))
        keys, seen = holdout.fingerprints(rows.x), self.earlier and self.earlier[1].to(rows.x.device)
        inside, held = holdout.split(rows, keys, self.likelihood, seed, seen, self.validation is None and not at_limit)
        judges, sample = self.validation or holdout.judges(rows, held), rows.sample()
        count, most, history = ranks.count(len(inside)), _FIRST_ROWS if self._dense else _FIRST_IMAGES, History()
        self._require_room(len(inside))
        first = rows.take(inside[:most]).sample(most).tensors

        @redirected()
        def started() -> DeepKernelMachine:
            model = self._with_options(self._resumed() if self.earlier else self._new(weights, sample), len(sample.x))
            model.n_rows = count
            model.train().start(*first)
            return model

        with seeded(seed, []):
            model = ranks.first(started)
            start, before = copy.deepcopy(model), model.validation_loss(*first)
            if trains := self._is_worth_training(sample, at_limit, judges is not None):
                model.match_noise(*first)
                history = self._train(model, rows.take(inside) if len(held) else rows, judges)

        finish = Finish(model, rows, self.deadline)
        diagnostics: dict[str, Any] = {"held_out_rows": len(judges.x) if judges else 0}
        if judges and trains:
            contest = self._auto and self._dense and not self.earlier
            rival = start if contest or ranks.decided(not model.validation_loss(*first) < _PROGRESS * before) else None
            finish, score = self._judge(finish, rival, contest, inside, held, judges.weights)
            diagnostics["held_out_log_likelihood"] = score
        solved, moved = finish.solve(), bool(self.earlier) or (trains and finish.model is model)
        diagnostics |= {
            "inference": "exact" if finish.exact else "variational",
            "regularization": weights if moved or not self._dense else [math.inf] * len(weights),
            "n_inducing": model.output.n_inducing,
            "jitter": solved.jitter,
        }
        seen = holdout.trained_on(keys[inside], seen)
        return Output(finish.model.eval(), finish, solved, history, diagnostics, seen if moved else None)

    def _require_room(self, rows: int) -> None:
        own, x = self.estimator, self.rows.x
        size = min(rows, DEFAULTS[own.architecture].batch_size if own.batch_size == "auto" else own.batch_size)
        if self._dense:
            asked = (
                len(self.inducing) if isinstance(self.inducing, Tensor) else min(self.inducing or _DENSE_POINTS, len(x))
            )
            # Of many points that are asked for, a smooth kernel may take few. `_train` checks again with those.
            points = asked if isinstance(self.inducing, Tensor) else min(asked, _DENSE_POINTS)
            require_dense_machine(own.depth, points, size, x.device)
        else:
            points = self._stage_sizes()[-1]
            require_resnet_machine(self._stage_sizes(), own.blocks, x.shape, size, x.device)
        limits.require_passes(self.likelihood, points, len(x), x.device)

    def _stage_sizes(self) -> list[int]:
        own = self.estimator
        first: Any = _FIRST_STAGE_POINTS if isinstance(own.n_inducing, str) else own.n_inducing
        return list(map(int, first if hasattr(first, "__len__") else [first * 2**stage for stage in range(own.depth)]))

    def _is_worth_training(self, rows: Dataset, at_limit: bool, can_judge: bool) -> bool:
        if not location_and_scale(rows.y, rows.weights)[2]:
            return False  # a constant target would only shrink every interval to nothing
        if at_limit:  # under an exact GP, the start is already the best NNGP
            return not isinstance(self.likelihood, Gaussian) or len(rows.x) > MOST_EXACT_ROWS
        if not can_judge and not (self._auto and self._dense):
            message = f"{len(rows.x)} row(s) are too few to check a machine's error bars. Add rows."
            warn(message, AccuracyWarning)
            return True
        return can_judge

    def _judge(
        self,
        finish: Finish,
        start: DeepKernelMachine | None,
        contest: bool,
        inside: Tensor,
        held: Tensor,
        weights: Tensor,
    ) -> tuple[Finish, float]:
        """Calibrate the machine, and give the mean score too.

        In a `contest` it must beat its start, the NNGP, by a standard error. Otherwise it must not have collapsed.
        """
        judges, shares = self.validation or held, weights / weights.sum()
        scores = finish.calibrate(inside, judges)
        if start is None:
            return finish, (shares @ scores).item()
        # An NNGP's own evidence sets its confidence better than these few rows could, so a copy is scored.
        rival = Finish(start, self.rows, self.deadline)
        gains = scores - (others := (copy.deepcopy(rival) if contest else rival).calibrate(inside, judges))
        gain, error = shares @ gains, (shares.square() @ (gains - shares @ gains).square()).sqrt()
        if ranks.decided(bool(gain > (error if contest else -_COLLAPSE_NATS - _COLLAPSE_ERRORS * error))):
            return finish, (shares @ scores).item()
        if not contest:
            warn(
                f"Training left the machine {-gain:.2f} nats a row worse than its start on held-out rows, so the start "
                "is kept. Lower learning_rate, or train for longer.",
                AccuracyWarning,
            )
        return rival, (shares @ others).item()

    def _regularizations(self) -> list[float]:
        own = self.estimator
        given = DEFAULTS[own.architecture].regularization if self._auto else own.regularization
        return [float(weight) for weight in per_layer("regularization", given, own.depth - self._dense, "")]

    def _new(self, weights: list[float], rows: Dataset) -> DeepKernelMachine:
        own = self.estimator
        gram = {"divergence": own.divergence, "stochastic": own.stochastic}
        if self._dense:
            seconds = (
                None if math.isinf(self.deadline) else max(1e-9, _START_SHARE * (self.deadline - time.perf_counter()))
            )
            inducing = _DENSE_POINTS if self.inducing is None else self.inducing
            budget = {"max_iter": own.max_iter, "max_time": seconds, "seed": self.options.seed}
            model = architectures.dense(
                rows, self.likelihood, weights, inducing, own.kernel, self.columns, own.standardize, gram, **budget
            )
        else:
            model = architectures.resnet(
                rows, self.likelihood, weights, self._stage_sizes(), own.blocks, own.kernel, own.standardize, gram
            )
        return model

    def _resumed(self) -> DeepKernelMachine:
        assert self.earlier is not None
        model = copy.deepcopy(self.earlier[0]).to(self.options.device)
        if isinstance(self.likelihood, Gaussian) and not self.likelihood.learned:
            model.likelihood = self.likelihood.copy().to(self.options.device)
        return model

    def _with_options(self, model: DeepKernelMachine, rows: int) -> DeepKernelMachine:
        own = self.estimator
        model.precision = torch.float32 if own.dtype is None and not self._dense else self.options.dtype
        model.augment, model.rotate = own.augment, rows >= _ROTATED_ROWS
        return model

    def _reserve(self, whole: float, left: float) -> float:
        """The seconds to keep for the finish, out of those `left`, if running the machine on all rows takes `whole`."""
        # The finish costs about this many such runs: in a hurry, and at ease.
        if not self._dense:
            least, runs = 1.3, 1.3
        elif isinstance(self.likelihood, Gaussian):
            least, runs = 1.5, 12
        else:
            least, runs = 4, 60
        hurried = min(0.3 + least * whole, _HURRIED_FINISH_SHARE * left)
        return max(hurried, min(0.3 + runs * whole, _FINISH_SHARE * left))

    def _train(self, model: DeepKernelMachine, rows: Dataset, judges: Dataset | None) -> History:
        own, defaults, count = self.estimator, DEFAULTS[self.estimator.architecture], model.n_rows
        size = min(count, defaults.batch_size if own.batch_size == "auto" else own.batch_size)
        if self._dense:
            require_dense_machine(own.depth, model.output.n_inducing, size // ranks.size(), rows.x.device)
        steps, seconds, rate = own.max_iter, None, defaults.learning_rate / (3 if self.earlier else 1)
        if math.isfinite(self.deadline):
            began = time.perf_counter()
            model.moments(rows.x[:size])
            whole = (time.perf_counter() - began) * len(self.rows.x) / size
            reserve = self._reserve(whole, self.deadline - began)
            seconds = max(1e-9, self.deadline - time.perf_counter() - reserve)
        elif steps is None:
            steps = min(
                max(min(defaults.least, 250 + 2 * count), defaults.epochs * count // (size * ranks.size())),
                defaults.most,
            )
            steps //= 4 if self.earlier else 1
        history = train(
            model,
            rows.tensors,
            max_iter=steps,
            max_time=seconds,
            batch_size=size,
            learning_rate=rate if own.learning_rate == "auto" else own.learning_rate,
            validation_data=judges.tensors if judges and self._auto else None,
            random_state=self.options.seed,
            verbose=own.verbose,
        )
        if history.stopped == "max_iter" and own.max_iter is None:
            history.stopped = "schedule"
        return history
