"""Fitting one network: its scaling, its training, and the linearisation within a budget."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dkgp import kernels
from dkgp._checks import unless_auto
from dkgp._state import seeded
from dkgp._warnings import quietly
from dkgp.data import Dataset, holdout
from dkgp.data.stream import Batch, Data
from dkgp.families import schedule
from dkgp.families.laplace.options import LaplaceOptions
from dkgp.kernels.summary import DataSummary, location_and_scale
from dkgp.models import residual_cnn, residual_mlp
from dkgp.models.deep import backbone
from dkgp.models.laplace import small, weight_subset
from dkgp.models.laplace.heads import ClassHead, Head, NoiseHead
from dkgp.models.laplace.linearization import PROBES, Linearization, Runner
from dkgp.models.laplace.structures import Structure
from dkgp.models.laplace.supervised import Supervised
from dkgp.models.laplace.tuning import Tuning, separate_noises
from dkgp.models.limits import require_batch
from dkgp.solvers import FitResult
from dkgp.training import FitContext, History

# The rows times outputs up to which `n_inducing="auto"` keeps the functional structure exact.
_EXACT_VALUES = 4096
# With no more outputs than this, `structure="auto"` always finds one that fits in memory.
_FEW_OUTPUTS = 32
# The share of a budget that training may take, and that the GGN pass may take of what is left.
_TRAINING_SHARE, _PASS_SHARE = 0.75, 0.4
# For a network that was trained here on images: the most rows in the pass, and the most that tune the prior.
_PASSED_IMAGES, _VALIDATION_IMAGES = 8192, 512
_LEAST_PASSED = 256


class MissingClassesError(ValueError):
    """A prefit network has logits for classes that y lacks."""

    count = 0


@dataclass
class NetworkFit:
    """The fit of the caller's network, or of a default one for images or a large table."""

    options: LaplaceOptions
    data: Dataset
    context: FitContext
    previous: FitResult | None

    def run(self) -> FitResult:
        """Train on most rows. The others stop the training, and tune the prior and the noise."""
        own, data, context, runner = self.options, self.data, self.context, self._runner()
        added = any(column.kind in ("level", "gap") for column in context.columns)
        note = " X's categories and missing cells have each added a column." if added else ""
        head = self._head(weight_subset.try_out(runner, note).shape[1])
        if own.prefit:
            return self._linearize(runner, head, data, context.validation, History())
        split, held = self._split()
        data = data.take(split.training) if len(split.training) < len(data.x) else data
        defaults = schedule.for_network(data.x.ndim == 2, total := data.size())
        size = min(total, unless_auto(own.batch_size, defaults.batch_size))
        steps = defaults.steps(total, size * data.n_shards, context.budget, bool(self.previous))
        self._require_room(runner, head, data)
        with seeded(0, [runner.network]):
            require_batch(runner.run, data.x, size)
        model = Supervised(runner, head, rotate=defaults is schedule.LARGE_TABLES)
        training = replace(context.share(_TRAINING_SHARE), validation=held)
        rate = schedule.network_rate(runner.network, bool(self.previous))
        history = self._train("network", model, data, training, steps, size, rate)
        if data.x.ndim > 2:
            data, held = self._thinned(data, _PASSED_IMAGES), held and held.take(slice(_VALIDATION_IMAGES))
        if isinstance(head, NoiseHead) and own.known_noise is None and self._gaps:
            head = self._with_gaps(runner, head)
        return replace(self._linearize(runner, head, data, held, history), seen=split.seen)

    def _require_room(self, runner: Runner, head: Head, data: Dataset) -> None:
        """Refuse, before training, what would be refused afterwards on the fewest rows that the GGN pass may take."""
        structure, most = self._structure, _LEAST_PASSED if self.context.budget.is_limited else None
        data = data.take(slice(most or (_PASSED_IMAGES if data.x.ndim > 2 else None)))
        easy = structure.name == "auto" and structure.inducing is None and self._n_outputs <= _FEW_OUTPUTS
        if easy or data.n_shards > 1:  # each shard is checked in its own pass
            return
        network = weight_subset.own_copy(runner.network)
        with quietly(), seeded(0, [network]):
            copy = Runner(network, runner.example, runner.center, runner.scale)
            own = weight_subset.linearized(copy, self.options.weights, bool(self.options.n_classes))[0]
            Tuning(structure).require_room(own, head, Data(Batch(data.x, data.y)))

    @cached_property
    def _structure(self) -> Structure:
        own, count = self.options, self._n_outputs
        many = own.curvature == "functional" and count * self.data.size() > _EXACT_VALUES
        points = unless_auto(own.n_inducing, max(1, _EXACT_VALUES // 2 // count) if many else None)
        return Structure(own.curvature, own.rank, points and int(points))

    @cached_property
    def _sample(self) -> Dataset:
        return self.data.sample()

    @property
    def _gaps(self) -> list[int]:
        return [i for i, column in enumerate(self.context.columns) if column.kind == "gap"]

    def _runner(self) -> Runner:
        own, x = self.options, self._sample.x
        if self.previous:
            last = self.previous.posterior._linearization
            network = weight_subset.own_copy(last.network, self.context.device)
            for name, weight in network.named_parameters():
                weight.requires_grad_(own.network is None or own.network.get_parameter(name).requires_grad)
            scaling = (None if part is None else part.to(x.device) for part in (last.center, last.scale))
            return Runner(network, x[:PROBES], *scaling)
        with seeded(self.context.seed):
            given = self._default_network() if own.network is None else own.network
        network = weight_subset.own_copy(given, self.context.device, self.context.dtype)
        weight_subset.check_weights(network, own.weights)
        if own.prefit:
            return Runner(network, x[:PROBES])
        if backbone.is_frozen(network):
            raise ValueError("network's weights are all frozen, so it cannot be trained. Pass prefit=True.")
        view = kernels.DeepKernel(network, kernels.RBF(), input_shape=x.shape[1:])
        table = DataSummary.of(*self._sample.output(0)[:3], self.context.columns) if x.ndim == 2 else None
        backbone.place(view, x, table, own.standardize)
        return Runner(
            network, x[:PROBES], *(None if t is None else t.view(x.shape[1:]) for t in (view.center, view.scale))
        )

    @property
    def _n_outputs(self) -> int:
        return self.options.n_classes if self.options.n_classes > 2 else self.data.y.shape[1]

    def _default_network(self) -> nn.Module:
        shape = tuple(self.data.x.shape[1:])
        if len(shape) > 3:
            raise ValueError(
                f"X has rows of shape {shape}, but default networks take tables and 2D images. Pass a network."
            )
        return residual_cnn(shape, self._n_outputs) if len(shape) > 1 else residual_mlp(shape[0], self._n_outputs)

    def _head(self, count: int) -> Head:
        own, y = self.options, self._sample.y
        if count != self._n_outputs and not count == self.options.n_classes == 2:
            kind = f"{self.options.n_classes} classes" if self.options.n_classes else f"{y.shape[1]} output(s)"
            error = MissingClassesError if own.prefit and count > self.options.n_classes > 0 else ValueError
            found = error(f"network gives {count} output(s), but y has {kind}. Its last layer needs one for each.")
            found.count = count  # type: ignore[attr-defined]
            raise found
        if self.options.n_classes:
            return ClassHead(count, own.link)
        head = NoiseHead.plain(y.new_ones(count))
        if self.previous:
            last: Any = self.previous.posterior._head
            head = replace(head, level=last.level.to(y), scale=last.scale.to(y))
        elif own.standardize and not own.prefit:
            level, scale, _ = location_and_scale(y, self._sample.weights)
            head = replace(head, level=level, scale=scale)
        return (
            head
            if self.options.known_noise is None
            else replace(head, variance=self._floored(self.options.known_noise) / head.scale.square())
        )

    def _floored(self, noise: Tensor) -> Tensor:
        return torch.maximum(noise, small.LEAST_NOISE * location_and_scale(*self._sample[1:3])[1].square())

    def _split(self, keys: Tensor | None = None) -> tuple[holdout.Split, Dataset | None]:
        given, seen = self.context.validation, self.previous.seen if self.previous else None
        split = holdout.split(self.data.output(0), self.options.likelihood, self.context.seed, seen, not given, keys)
        return split, given or split.validation(self.data)

    def _tensors(self, head: Head, data: Dataset) -> tuple[Tensor, Tensor, Tensor]:
        weights = data.weights[:, None]
        if data.noise is not None:  # a network cannot fit one row a million times better than another
            noise = self._floored(data.noise)
            weights = weights / (noise + data.mean(noise) / 10)
        return data.x, head.targets(data.y, len(data.y)), weights / data.mean(weights)

    def _train(
        self,
        name: str,
        model: Supervised,
        data: Dataset,
        context: FitContext,
        steps: int | None,
        size: int,
        rate: float,
    ) -> History:
        held = context.validation and self._tensors(model._head, context.validation)
        adam = {"batch_size": size, "learning_rate": unless_auto(self.options.learning_rate, rate)}
        history = context.train(name, model, self._tensors(model._head, data), steps, validation_data=held, **adam)
        model.eval()
        return history

    def _with_gaps(self, runner: Runner, head: NoiseHead) -> NoiseHead:
        data, gaps = self._sample, torch.tensor(self._gaps, device=self.data.x.device)
        with torch.no_grad():
            squares = (head.targets(data.y, len(data.y)) - backbone.in_chunks(runner.run, data.x)).square().mean(1)
        flags = data.x[:, gaps].square()
        usual = squares[flags.sum(1) <= flags.sum(1).min()].mean() + small.LEAST_NOISE
        return replace(head, gaps=gaps, ratios=small.gap_ratios(flags, squares - usual, usual))

    def _thinned(self, data: Dataset, count: int) -> Dataset:
        """Return that many random rows, with the weight of all."""
        if len(data.x) <= count:
            return data
        some = data.take(torch.randperm(len(data.x), generator=self.context.generator())[:count])
        return some._replace(weights=some.weights * (data.weights.sum() / some.weights.sum()))

    def _affordable(self, own: Linearization, data: Dataset) -> Dataset:
        if not self.context.budget.is_limited:
            return data
        budget, chunk = self.context.budget.share(), next(own.chunks(data.x[:256], own.n_outputs))
        for _ in own.each_output(chunk)[1]:
            pass
        seconds = 3 * budget.elapsed / len(chunk)  # the factors take about twice the Jacobians' time
        return self._thinned(data, max(_LEAST_PASSED, int(_PASS_SHARE * budget.seconds / seconds)))

    def _linearize(
        self,
        runner: Runner,
        head: Head,
        data: Dataset,
        held: Dataset | None,
        history: History,
        precision: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> FitResult:
        """Linearise. A `precision` or `factor` that is given is not tuned, but the caller's own comes first."""
        asked, structure = self.options.prior_precision, self._structure
        own, skipped = weight_subset.linearized(runner, self.options.weights, bool(self.options.n_classes))
        data, jitter = self._affordable(own, data), 0.0
        if data.noise is not None:
            noise = self._floored(data.noise)
            jitter, factor = (noise - data.noise).max().item(), noise.new_ones(())
            data = data._replace(noise=noise)
        batches = Data(Batch(*data))
        if isinstance(head, NoiseHead) and factor is None and own.n_outputs > 1:
            with torch.no_grad():
                head = replace(head, variance=separate_noises(own, head, batches))
        if self.context.budget.is_limited:
            structure = replace(structure, exact_side=exact_side(self.context))
        validation = held and Data(Batch(held.x, held.y), "validation_data")
        usual = "guarded" if precision is None else precision
        tuning = Tuning(structure, usual if asked is None else asked, factor, validation)
        posterior = tuning.posterior(own, head, batches, skipped)
        diagnostics = {
            "held_out_rows": len(held.x) if held else 0,
            "curvature_rows": data.size(),
            "jitter": jitter,
            "structure": posterior.structure,
            "n_weights": own.n_weights,
            "skipped": posterior.skipped,
            "curvature_share": posterior.curvature_share,
        }
        attributes = {"prior_precision_": posterior.prior_precision}
        attributes |= {} if self.options.n_classes else {"noise_variance_": posterior.noise_variance}
        evidence = posterior.log_marginal_likelihood.item()
        return FitResult(posterior, evidence, diagnostics, history=history, attributes=attributes)


def exact_side(context: FitContext) -> int:
    """Return the side of a matrix whose eigenvalues and few factorisations take a small share of the budget."""
    return max(300, int(min(Structure.exact_side, (context.budget.flops(context.device) / 60) ** (1 / 3))))
