"""Fitting one network for a Laplace estimator: its scaling, its training, and the linearisation within a budget."""

import math
import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dkgp import kernels
from dkgp._state import seeded
from dkgp.data import holdout
from dkgp.data.stream import Batch, Data
from dkgp.estimators import limits
from dkgp.estimators.deep_fit import IMAGES, LARGE_TABLES, MANY_ROWS, TABLES
from dkgp.estimators.examples import Examples
from dkgp.estimators.options import Options
from dkgp.kernels.summary import Column, DataSummary, location_and_scale
from dkgp.likelihoods import Gaussian
from dkgp.likelihoods.classes import for_classes
from dkgp.models import LaplacePosterior, residual_cnn, residual_mlp
from dkgp.models.deep import backbone
from dkgp.models.laplace import choice, small
from dkgp.models.laplace.heads import ClassHead, Head, NoiseHead
from dkgp.models.laplace.linearization import PROBES, Linearization, Runner
from dkgp.models.laplace.structures import Structure
from dkgp.models.laplace.supervised import Supervised
from dkgp.models.laplace.tuning import Tuning, separate_noises
from dkgp.models.limits import require_batch
from dkgp.runtime import clock, ranks
from dkgp.training import History, train

# The share of a budget that training may take, and that the pass over the data may take of what is left.
_TRAINING_SHARE, _PASS_SHARE = 0.75, 0.4
# For a network that was trained here on images: the most rows in the pass, and the most that tune the prior.
_PASSED_IMAGES, _JUDGING_IMAGES = 8192, 512
_LEAST_PASSED = 256


class MissingClassesError(ValueError):
    """A prefit network has logits for classes that y lacks."""

    count = 0


class Output(NamedTuple):
    """One network's result. `seen` are the fingerprints of the rows that it was trained on, if it can go on."""

    posterior: LaplacePosterior
    history: History
    diagnostics: dict[str, Any]
    seen: Tensor | None = None


@dataclass
class LaplaceJob:
    """The fit of the caller's network, or of a default one for images or a large table.

    Attributes:
        estimator: Where the remaining options come from.
        noise: The known noise variance of a new observation `(c,)`, if any. The rows then hold their own.
        n_classes: 0 for regression.
        earlier: A fit to go on from.
        deadline: The `time.perf_counter()` by which to end.
    """

    estimator: Any
    options: Options
    data: Examples
    validation: Examples | None
    noise: Tensor | None
    n_classes: int
    columns: list[Column]
    structure: Structure
    earlier: tuple[LaplacePosterior, Tensor] | None
    deadline: float

    def run(self) -> Output:
        """Train on most rows. The others stop the training, and tune the prior and the noise."""
        own, data = self.estimator, self.data
        runner = self._runner()
        added = any(column.kind != "number" for column in self.columns)
        note = " X's categories and missing cells have each added a column." if added else ""
        head = self._head(choice.try_out(runner, note).shape[1])
        if own.prefit:
            return self._finish(runner, head, data, self.validation, History())
        keys, seen = holdout.fingerprints(data.x), self.earlier and self.earlier[1].to(data.x.device)
        inside, judges = self._split(keys, seen)
        data = data.take(inside) if len(inside) < len(keys) else data
        total = ranks.count(len(inside))
        schedule = IMAGES if data.x.ndim > 2 else LARGE_TABLES if total > MANY_ROWS else TABLES
        size = min(total, schedule.batch_size if own.batch_size == "auto" else own.batch_size)
        steps = own.max_iter
        if steps is None and math.isinf(self._left):
            steps = schedule.steps(total, size * ranks.size()) // (4 if self.earlier else 1)
        gentle = self.earlier or not all(weight.requires_grad for weight in runner.network.parameters())
        self._require_room(runner, head, data)
        with seeded(0, [runner.network]):
            require_batch(runner.run, data.x, size)
        model = Supervised(runner, head, rotate=schedule is LARGE_TABLES)
        history = self._train(model, data, judges, steps, size, 1e-3 if gentle else 4e-3, _TRAINING_SHARE)
        if data.x.ndim > 2:
            data, judges = self._thinned(data, _PASSED_IMAGES), judges and judges.take(slice(_JUDGING_IMAGES))
        if isinstance(head, NoiseHead) and self.noise is None and self._gaps:
            head = self._with_gaps(runner, head)
        output = self._finish(runner, head, data, judges, history)
        return output._replace(seen=holdout.trained_on(keys[inside], seen))

    def _require_room(self, runner: Runner, head: Head, data: Examples) -> None:
        """For the fewest rows that the pass may be thinned to."""
        most = _LEAST_PASSED if math.isfinite(self._left) else _PASSED_IMAGES if data.x.ndim > 2 else None
        limits.require_linearization(runner, head, data.take(slice(most)), self.structure, self.estimator.weights)

    @cached_property
    def _sample(self) -> Examples:
        return self.data.sample()

    @property
    def _left(self) -> float:
        return max(1e-9, self.deadline - time.perf_counter())

    @property
    def _gaps(self) -> list[int]:
        return [i for i, column in enumerate(self.columns) if column.kind == "gap"]

    def _runner(self) -> Runner:
        own, x = self.estimator, self._sample.x
        if self.earlier:
            last = self.earlier[0]._linearization
            network = choice.own_copy(last.network, self.options.device)
            for name, weight in network.named_parameters():
                weight.requires_grad_(own.network is None or own.network.get_parameter(name).requires_grad)
            scaling = (None if part is None else part.to(x.device) for part in (last.center, last.scale))
            return Runner(network, x[:PROBES], *scaling)
        with seeded(self.options.seed):
            given = self._default_network() if own.network is None else own.network
        network = choice.own_copy(given, self.options.device, None if own.dtype is None else self.options.dtype)
        choice.check_weights(network, own.weights)
        if own.prefit:
            return Runner(network, x[:PROBES])
        if backbone.is_frozen(network):
            raise ValueError("network's weights are all frozen, so it cannot be trained. Pass prefit=True.")
        view = kernels.DeepKernel(network, kernels.RBF(), input_shape=x.shape[1:])
        table = DataSummary.of(*self._sample.column(0)[:3], self.columns) if x.ndim == 2 else None
        backbone.place(view, x, table, own.standardize)
        return Runner(
            network, x[:PROBES], *(None if t is None else t.view(x.shape[1:]) for t in (view.center, view.scale))
        )

    @property
    def _n_outputs(self) -> int:
        return self.n_classes if self.n_classes > 2 else self.data.y.shape[1]

    def _default_network(self) -> nn.Module:
        shape = tuple(self.data.x.shape[1:])
        if len(shape) > 3:
            raise ValueError(
                f"X has rows of shape {shape}, but default networks take tables and 2D images. Pass a network."
            )
        return residual_cnn(shape, self._n_outputs) if len(shape) > 1 else residual_mlp(shape[0], self._n_outputs)

    def _head(self, count: int) -> Head:
        own, y = self.estimator, self._sample.y
        if count != self._n_outputs and not count == self.n_classes == 2:
            kind = f"{self.n_classes} classes" if self.n_classes else f"{y.shape[1]} output(s)"
            error = MissingClassesError if own.prefit and count > self.n_classes > 0 else ValueError
            found = error(f"network gives {count} output(s), but y has {kind}. Its last layer needs one for each.")
            found.count = count  # type: ignore[attr-defined]
            raise found
        if self.n_classes:
            return ClassHead(count, own.link)
        head = NoiseHead.plain(y.new_ones(count))
        if self.earlier:
            last: Any = self.earlier[0]._head
            head = replace(head, level=last.level.to(y), scale=last.scale.to(y))
        elif own.standardize and not own.prefit:
            level, scale, _ = location_and_scale(y, self._sample.weights)
            head = replace(head, level=level, scale=scale)
        return head if self.noise is None else replace(head, variance=self._floored(self.noise) / head.scale.square())

    def _floored(self, noise: Tensor) -> Tensor:
        return torch.maximum(noise, small.LEAST_NOISE * location_and_scale(*self._sample[1:3])[1].square())

    def _split(self, keys: Tensor, seen: Tensor | None) -> tuple[Tensor, Examples | None]:
        kind = for_classes(self.n_classes) if self.n_classes else Gaussian()
        inside, held = holdout.split(self.data.column(0), keys, kind, self.options.seed, seen, self.validation is None)
        return inside, self.validation or (self.data.take(held).gather() if ranks.count(len(held)) else None)

    def _tensors(self, head: Head, data: Examples) -> tuple[Tensor, Tensor, Tensor]:
        weights = data.weights[:, None]
        if data.noise is not None:  # a network cannot fit one row a million times better than another
            noise = self._floored(data.noise)
            weights = weights / (noise + ranks.mean_row(noise) / 10)
        return data.x, head.targets(data.y, len(data.y)), weights / ranks.mean_row(weights)

    def _train(
        self,
        model: Supervised,
        data: Examples,
        judges: Examples | None,
        steps: int | None,
        size: int,
        rate: float,
        share: float,
    ) -> History:
        own = self.estimator
        history = train(
            model,
            self._tensors(model._head, data),
            max_iter=steps,
            max_time=None if math.isinf(self._left) else share * self._left,
            batch_size=size,
            learning_rate=rate if own.learning_rate == "auto" else own.learning_rate,
            validation_data=judges and self._tensors(model._head, judges),
            random_state=self.options.seed,
            verbose=own.verbose,
        )
        model.eval()
        if history.stopped == "max_iter" and len(history) != own.max_iter:
            history.stopped = "schedule"
        return history

    def _with_gaps(self, runner: Runner, head: NoiseHead) -> NoiseHead:
        data, gaps = self._sample, torch.tensor(self._gaps, device=self.data.x.device)
        with torch.no_grad():
            squares = (head.targets(data.y, len(data.y)) - backbone.in_chunks(runner.run, data.x)).square().mean(1)
        flags = data.x[:, gaps].square()
        usual = squares[flags.sum(1) <= flags.sum(1).min()].mean() + small.LEAST_NOISE
        return replace(head, gaps=gaps, ratios=small.gap_ratios(flags, squares - usual, usual))

    def _thinned(self, data: Examples, count: int) -> Examples:
        """That many random rows, with the weight of all."""
        if len(data.x) <= count:
            return data
        some = data.take(
            torch.randperm(len(data.x), generator=torch.Generator().manual_seed(self.options.seed))[:count]
        )
        return some._replace(weights=some.weights * (data.weights.sum() / some.weights.sum()))

    def _affordable(self, own: Linearization, data: Examples) -> Examples:
        if math.isinf(self._left):
            return data
        began, chunk = time.perf_counter(), next(own.chunks(data.x[:256], own.n_outputs))
        for _ in own.each_output(chunk)[1]:
            pass
        seconds = 3 * (time.perf_counter() - began) / len(chunk)  # the factors take about twice the Jacobians' time
        return self._thinned(data, max(_LEAST_PASSED, int(_PASS_SHARE * self._left / seconds)))

    def _finish(
        self,
        runner: Runner,
        head: Head,
        data: Examples,
        judges: Examples | None,
        history: History,
        precision: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> Output:
        """Linearise. A `precision` or `factor` that is given is not tuned, but the caller's own comes first."""
        asked, structure = self.estimator.prior_precision, self.structure
        own, skipped = choice.linearized(runner, self.estimator.weights, bool(self.n_classes))
        data, jitter = self._affordable(own, data), 0.0
        if data.noise is not None:
            noise = self._floored(data.noise)
            jitter, factor = (noise - data.noise).max().item(), noise.new_ones(())
            data = data._replace(noise=noise)
        batches = Data(Batch(*data))
        if isinstance(head, NoiseHead) and factor is None and own.n_outputs > 1:
            with torch.no_grad():
                head = replace(head, variance=separate_noises(own, head, batches))
        if self._left < math.inf:
            structure = replace(structure, exact_side=exact_side(self._left, data.x.device))
        validation = judges and Data(Batch(judges.x, judges.y), "validation_data")
        usual = "guarded" if precision is None else precision
        tuning = Tuning(structure, usual if asked is None else asked, factor, validation)
        posterior = tuning.posterior(own, head, batches, skipped)
        diagnostics = {
            "held_out_rows": len(judges.x) if judges else 0,
            "curvature_rows": ranks.count(len(data.x)),
            "jitter": jitter,
        }
        return Output(posterior, history, diagnostics)


def exact_side(seconds: float, device: torch.device) -> int:
    """The side of a matrix whose eigenvalues and few factorisations take a small share of that time."""
    return max(300, min(Structure.exact_side, int((seconds * clock.flops_per_second(device) / 60) ** (1 / 3))))
