"""Deep kernel machines: the start, the training, and the comparison with the NNGP on held-out rows."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import check_auto, check_choice, check_count, unless_auto
from dkgp._state import redirected, seeded
from dkgp._warnings import warn
from dkgp.data import Dataset, holdout
from dkgp.exceptions import AccuracyWarning
from dkgp.families.base import Family, form, resumable
from dkgp.families.schedule import Schedule
from dkgp.graphs import check_graph
from dkgp.kernels.gram_form import layer_kernel
from dkgp.kernels.summary import location_and_scale
from dkgp.models import DeepKernelMachine
from dkgp.models.limits import require_dense_machine, require_graph_machine, require_resnet_machine
from dkgp.models.machines import architectures
from dkgp.models.machines.contest import AnyGP, calibrated
from dkgp.models.machines.final import MOST_EXACT_ROWS, FinalGP
from dkgp.models.machines.layers import DIVERGENCES, check_regularization
from dkgp.models.machines.limit import LimitGP
from dkgp.models.machines.model import AUGMENTATIONS
from dkgp.solvers import FitResult, svgp
from dkgp.solvers.nodes import check_nodes
from dkgp.training import FitContext, History

_SCHEDULES = {
    "dense": Schedule(512, 80, 1000, 8000),
    "resnet": Schedule(64, 10, 400, 20_000),
    "graph": Schedule(2**20, 300, 300, 300),  # a step visits every node, however small its batch
}
_REGULARIZATIONS = {"dense": 1.0, "resnet": 0.01, "graph": 1.0}
_RATES = {"dense": 0.03, "resnet": 0.02, "graph": 0.08}
_DENSE_POINTS, _FIRST_STAGE_POINTS, _GRAPH_POINTS = 128, 16, 16
_START_SHARE, _FINAL_SHARE, _HURRIED_FINAL_SHARE = 0.1, 0.3, 0.75
_SOAP_ROWS = 600
# A machine whose training rows' misfit stays above this share of its start's may have collapsed.
_PROGRESS = 0.9
# The batch that fits the output layer before training.
_FIRST_ROWS, _FIRST_IMAGES = 2048, 256


@dataclass(frozen=True, kw_only=True, eq=False)
class Machine(Family):
    """An infinitely wide network that learns its Gram matrices, as a GP with a learned kernel."""

    architecture: str
    depth: int
    blocks: int
    regularization: Any
    augment: Any
    stochastic: bool
    divergence: str
    graph: Any = None

    def check(self) -> None:
        super().check()
        check_choice("architecture", self.architecture, list(_SCHEDULES))
        check_choice("divergence", self.divergence, DIVERGENCES)
        check_choice("stochastic", self.stochastic, [False, True])
        check_choice("augment", self.augment, AUGMENTATIONS)
        check_count("blocks", self.blocks)
        require_dense_machine(check_count("depth", self.depth), 0, 0, torch.device("cpu"))
        if self._on_graph:
            check_graph(self.graph)
        elif self.graph is not None:
            raise ValueError(f"graph is given, but architecture is {self.architecture!r}. Pass architecture='graph'.")
        if not self._resnet and self.augment:
            raise ValueError("augment applies to images under architecture='resnet'. Leave it as False.")
        if not self._dense and self.inducing_points is not None:
            raise ValueError(
                "inducing_points applies to architecture='dense'. The others take their own from the data."
            )
        if self._auto:
            check_auto(self, "regularization")
        for weight in self._regularizations():
            check_regularization(weight)
        if not self._resnet or isinstance(self.n_inducing, str):
            check_auto(self, "n_inducing")
        else:
            for size in _per_layer("n_inducing", self.n_inducing, self.depth, "stages"):
                check_count("n_inducing", size)
        if self.kernel is not None:
            layer_kernel(self.kernel)

    @property
    def flattens_images(self) -> bool:
        return not self._resnet

    @property
    def reads_nodes(self) -> bool:
        return self._on_graph

    @property
    def skips_unchanged_refit(self) -> bool:
        return True

    def structure(self) -> list[Any]:
        layers = self.architecture, self.depth, self.blocks, self.n_inducing, self.regularization, self.divergence
        plain = [np.asarray(value).tolist() for value in (*layers, self.stochastic, self.standardize)]
        return [form(self.likelihood), plain, form(self.kernel), *[repr(self.graph)] * self._on_graph]

    def _prepared(self, rows: Dataset) -> Dataset:
        if self._dense:
            return rows.oriented()
        if self._on_graph:
            self.graph._nodes(rows.x)
            return rows
        architectures.check_images(rows.x.shape[1:], self.depth)
        return rows

    def fit(self, data: Dataset, context: FitContext, previous: FitResult | None) -> FitResult:
        """Train on most rows. The others set the confidence, and under `"auto"` decide what to keep."""
        previous = resumable(previous, data, context.validation)
        weights = [float(weight) for weight in self._regularizations()]
        at_limit, seen = self._has_limit and all(map(math.isinf, weights)), previous.seen if previous else None
        split = holdout.split(data, self.likelihood, context.seed, seen, context.validation is None and not at_limit)
        held, sample = context.validation or split.validation(data), data.sample()
        count, most = int(data.total(len(split.training))[0]), _FIRST_IMAGES if self._resnet else _FIRST_ROWS
        self._require_room(data.x, len(split.training))
        first, history = data.take(split.training[:most]).sample(most).tensors, History()

        @redirected()
        def started() -> DeepKernelMachine:
            model = self._resumed(previous, context) if previous else self._new(weights, sample, context)
            model.precision = context.dtype or (torch.float64 if self._dense else torch.float32)
            model.augment, model.rotate, model.n_rows = self.augment, len(sample.x) >= _SOAP_ROWS, count
            model.train().start(*first)
            return model

        with seeded(context.seed, []):
            with context.stage("start"):
                model = data.once(started)
            start, before = copy.deepcopy(model), model.validation_loss(*first)
            if trains := self._is_worth_training(sample, at_limit, held is not None):
                model.match_noise(*first)
                rows = data.take(split.training) if len(split.held) else data
                history = self._train(model, rows, len(data.x), replace(context, validation=held), bool(previous))

        final = FinalGP(model, data, context) if trains or previous else self._untrained(model, data, context)
        diagnostics: dict[str, Any] = {"held_out_rows": len(held.x) if held else 0}
        if held and trains:
            contest = self._auto and self._has_limit and not previous
            doubted = contest or data.collect(not model.validation_loss(*first) < _PROGRESS * before)[0]
            rival = (self._untrained if contest else FinalGP)(start, data, context) if doubted else None
            validation = context.validation or split.held
            final, scores = calibrated(final, rival, contest, split.training, validation, held)
            diagnostics["held_out_log_likelihood"] = (held.weights / held.weights.sum() @ scores).item()
        (posterior, evidence, accuracy), moved = final.solve(), bool(previous) or (trains and final.model is model)
        diagnostics |= {
            "inference": "exact" if final.exact else "variational",
            "regularization": weights if moved or not self._has_limit else [math.inf] * len(weights),
            "n_inducing": model.output.n_inducing,
            "jitter": accuracy["jitter"],
            "recoveries": history.recoveries,
        }
        if isinstance(final, LimitGP):
            diagnostics |= accuracy | check_nodes(final.kernel)
        result = FitResult(posterior, evidence, diagnostics, final.kernel, final.likelihood, history)
        return replace(result, attributes={"model_": final.model.eval()}, seen=split.seen if moved else None)

    @property
    def _dense(self) -> bool:
        return self.architecture == "dense"

    @property
    def _resnet(self) -> bool:
        return self.architecture == "resnet"

    @property
    def _on_graph(self) -> bool:
        return self.architecture == "graph"

    @property
    def _has_limit(self) -> bool:
        """Whether the NNGP is at hand without training."""
        return self._dense or (self._on_graph and self.kernel is None)

    def _untrained(self, model: DeepKernelMachine, data: Dataset, context: FitContext) -> AnyGP:
        """Return the GP of a machine that has not been trained, which is its NNGP if that is at hand."""
        if not (self._on_graph and self._has_limit):
            return FinalGP(model, data, context)
        kernel = architectures.graph_limit(self.graph, self.depth * self.blocks)
        return LimitGP(model, kernel, self.likelihood, data, context)

    @property
    def _auto(self) -> bool:
        return isinstance(self.regularization, str)

    def _regularizations(self) -> list[Any]:
        given, what = unless_auto(self.regularization, _REGULARIZATIONS[self.architecture]), "hidden layers"
        return _per_layer("regularization", given, self.depth - self._dense, what if self._dense else "stages")

    def _stage_sizes(self) -> list[int]:
        first = unless_auto(self.n_inducing, _FIRST_STAGE_POINTS)
        return list(map(int, first if hasattr(first, "__len__") else [first * 2**stage for stage in range(self.depth)]))

    def _graph_points(self) -> int:
        return int(unless_auto(self.n_inducing, max(_GRAPH_POINTS, 2 * self.likelihood.n_latent)))

    def _batch_size(self, rows: int) -> int:
        return min(rows, unless_auto(self.batch_size, _SCHEDULES[self.architecture].batch_size))

    def _require_room(self, x: Tensor, rows: int) -> None:
        if self._on_graph:
            points, layers = self._graph_points(), architectures.CONVOLUTIONS * self.depth * self.blocks
            require_graph_machine(layers, points, self.graph.n_nodes, x.device)
        elif self._resnet:
            points = self._stage_sizes()[-1]
            require_resnet_machine(self._stage_sizes(), self.blocks, x.shape, self._batch_size(rows), x.device)
        else:
            # Of many points that are asked for, a smooth kernel may take few. `_train` checks again with those.
            asked = min(int(unless_auto(self.n_inducing, _DENSE_POINTS)), len(x), _DENSE_POINTS)
            points = asked if self.inducing_points is None else len(self.inducing_points)
            require_dense_machine(self.depth, points, self._batch_size(rows), x.device)
        svgp.require_passes(self.likelihood, points, len(x), x.device)

    def _is_worth_training(self, rows: Dataset, at_limit: bool, has_validation: bool) -> bool:
        if not location_and_scale(rows.y, rows.weights)[2]:
            return False  # a constant target would only shrink every interval to nothing
        if at_limit:  # under an exact GP, the start is already the best NNGP
            return self._dense and (not self.likelihood.is_gaussian or len(rows.x) > MOST_EXACT_ROWS)
        if not has_validation and not (self._auto and self._has_limit):
            warn(f"{len(rows.x)} row(s) are too few to check a machine's error bars. Add rows.", AccuracyWarning)
            return True
        return has_validation

    def _new(self, weights: list[float], rows: Dataset, context: FitContext) -> DeepKernelMachine:
        gram, given = {"divergence": self.divergence, "stochastic": self.stochastic}, (rows, self.likelihood, weights)
        if self._on_graph:
            shape = self.graph, self._graph_points(), self.blocks
            return architectures.on_graph(*given, *shape, self.kernel, self.standardize, gram)
        if self._resnet:
            return architectures.resnet(*given, self._stage_sizes(), self.blocks, self.kernel, self.standardize, gram)
        points = unless_auto(self.n_inducing, _DENSE_POINTS)
        points = int(points) if self.inducing_points is None else self.inducing_points
        limits: dict[str, Any] = {"max_iter": context.max_iter, "max_time": context.budget.share(_START_SHARE).max_time}
        return architectures.dense(
            *given, points, self.kernel, context.columns, self.standardize, gram, **limits, seed=context.seed
        )

    def _resumed(self, previous: FitResult, context: FitContext) -> DeepKernelMachine:
        model = copy.deepcopy(previous.attributes["model_"]).to(context.device)
        if not self.likelihood.is_learned:
            model.likelihood = self.likelihood.copy().to(context.device)
        return model

    def _train(self, model: DeepKernelMachine, rows: Dataset, n_all: int, context: FitContext, warm: bool) -> History:
        """Train on some rows, and keep back time for a final GP on `n_all`."""
        size, budget, held = self._batch_size(model.n_rows), context.budget.share(), context.validation
        if self._dense:
            require_dense_machine(self.depth, model.output.n_inducing, size // rows.n_shards, rows.x.device)
        if budget.is_limited:
            left = budget.seconds
            model.moments(rows.x[:size])
            context = replace(context, budget=budget.reserve(self._reserve(budget.elapsed * n_all / size, left)))
        steps = _SCHEDULES[self.architecture].steps(model.n_rows, size * rows.n_shards, budget, warm)
        rate = unless_auto(self.learning_rate, _RATES[self.architecture] / (3 if warm else 1))
        adam = {
            "batch_size": size,
            "learning_rate": rate,
            "validation_data": held.tensors if held and self._auto else None,
        }
        return context.train("layers", model, rows.tensors, steps, **adam)

    def _reserve(self, whole: float, left: float) -> float:
        """Return the seconds to keep for the final GP, of those `left`, if a run on all rows takes `whole`."""
        # It costs about this many such runs: in a hurry, and at ease.
        least, runs = (1.3, 1.3) if self._resnet else (1.5, 12) if self.likelihood.is_gaussian else (4, 60)
        hurried = min(0.3 + least * whole, _HURRIED_FINAL_SHARE * left)
        return max(hurried, min(0.3 + runs * whole, _FINAL_SHARE * left))


def gram_matrices(models: list[DeepKernelMachine], x: Tensor) -> list[Tensor]:
    """Return each machine's Gram matrices between the rows of x, if they fit in memory."""
    size = 8 * len(x) ** 2 * (4 + len(models[0].layers) * (3 + len(models)))
    linalg.require_memory(size, x.device, f"Gram matrices of {len(x):,} rows", "Ask for fewer rows.")
    return [model.gram_matrices(x) for model in models]


def _per_layer(name: str, value: Any, count: int, what: str) -> list[Any]:
    """Return one value for each layer or stage, from one for all or from a list."""
    if isinstance(value, str) or not hasattr(value, "__len__"):
        return [value] * count
    if len(value) != count:
        given = "1 value" if len(value) == 1 else f"{len(value)} values"
        raise ValueError(f"{name} has {given}, but there are {count} {what}. Give one, or one for each.")
    return list(value)
