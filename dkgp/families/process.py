"""Deep Wishart and inverse-Wishart processes, and deep GPs: the start, the schedule, and the posterior."""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dkgp._checks import check_auto, check_choice, unless_auto
from dkgp._state import seeded
from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.families import added
from dkgp.families.base import Family, form
from dkgp.kernels.gram_form import leaves
from dkgp.kernels.summary import location_and_scale
from dkgp.models import DeepKernelProcess, deep_kernel_process
from dkgp.models.processes.build import require_room
from dkgp.models.processes.draws import ProcessKernel
from dkgp.models.processes.model import DRAWN_ROWS, MOST_DRAWS, require_elbo
from dkgp.models.processes.start import check_architecture
from dkgp.posteriors import outputs_of
from dkgp.predictive import Posterior
from dkgp.runtime import Budget
from dkgp.solvers import FitResult, selection
from dkgp.training import FitContext

_MOST_EXACT_ROWS = 1200
_WHOLE_BATCH, _MINIBATCH = 768, 512
_RATE, _WARM_RATE = 0.03, 0.01
# The shares of a budget for the plain GP, and at most for the work that follows training.
_START_SHARE, _FINAL_SHARE = 0.15, 0.3
# Under a budget, the schedule may be this many times its default length.
_LONGEST = 4
# The multiplications that take as long as the part of a step that does not grow with the draws.
_FIXED_WORK = 5e7
_FEW_DRAWS = 2.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Process(Family):
    """A GP on hidden layers whose Gram matrices are random, fitted by the ELBO."""

    prior: str
    depth: int
    width: int | None
    approximation: str
    n_samples: Any
    n_draws: Any

    def check(self) -> None:
        check_architecture(self.prior, self.depth, self.width, self.n_inducing, self.approximation, self.kernel)
        super().check()
        check_auto(self, "n_samples", "n_draws")
        check_choice("inference", self.inference, ["auto", "exact", "variational"])
        if not self.standardize:
            warn(
                "standardize=False has no effect on a deep kernel process, and is deprecated: the first layer always "
                "centres the columns and scales them by its lengthscales. Leave it out. To choose where those start, "
                "in the columns' units, pass kernel=kernels.RBF(lengthscale=...).",
                FutureWarning,
            )

    def structure(self) -> list[Any]:
        layers = self.prior, self.depth, self.width, self.n_inducing, self.approximation
        return [form(self.likelihood), *layers, form(self.kernel)]

    def _prepared(self, rows: Dataset) -> Dataset:
        return rows.oriented()

    def fit(self, data: Dataset, context: FitContext, previous: FitResult | None) -> FitResult:
        budget, seconds, count, sample = context.budget, context.budget.seconds, data.size(), data.sample()
        exact, label = self._is_exact(data), data.digest()
        self.likelihood.check(data.y)
        draws = unless_auto(self.n_draws, 16 if exact and count > 800 else 32)
        self._require_room(count, draws, exact, context.device)
        model = self._resumed(previous, data, exact, context) if previous else self._new(sample, count, exact, context)
        size = unless_auto(self.batch_size, count if exact or count <= _WHOLE_BATCH else _MINIBATCH)
        model.n_samples = unless_auto(self.n_samples, _samples(model, min(size, count)))
        model._require_room(min(size, count) // data.n_shards, draws)

        steps = _steps(count, exact)
        if not location_and_scale(sample.y, sample.weights)[2] and model.likelihood.is_centered:
            # A constant target would only shrink every interval to nothing.
            steps, context = 0, replace(context, max_iter=context.max_iter and 0)
        elif budget.is_limited:
            steps *= _LONGEST
        elif previous:
            steps = 0 if previous.finished == label else steps // 4
        reserve = min(_final_seconds(model, data, draws), _FINAL_SHARE * seconds) if budget.is_limited else 0.0
        noise = 0.0 if (variance := model.likelihood.constant_variance) is None else variance.item()
        rate = unless_auto(self.learning_rate, _WARM_RATE if previous else _RATE)
        adam = {"optimizer": "adam", "batch_size": size, "learning_rate": rate}
        history = replace(context, budget=budget.reserve(reserve)).train("layers", model, data.tensors, steps, **adam)
        if noise and not previous:
            _check_noise(noise, model, sample)

        deadline = budget.reserve(reserve / 2).deadline
        posterior = model.posterior(*data.tensors, n_draws=draws, random_state=context.seed, deadline=deadline)
        bound = model.elbo(*data.tensors, deadline=budget.reserve(reserve / 6).deadline)
        diagnostics = {
            "inference": "exact" if exact else "variational",
            "n_inducing": len(model.inputs.raw_points),
            "n_draws": posterior.draws.count,
            "jitter": posterior.jitter,
            "hidden_jitter": max((layer.jitter.item() for layer in model.hidden), default=0.0),
            "recoveries": history.recoveries,
        }
        kernel = ProcessKernel(*copy.deepcopy((posterior.draws, posterior.kernel)))
        attributes, finished = {"model_": model, "lengthscales_": _lengthscales(model)}, history.stopped == "schedule"
        result = FitResult(posterior, bound, diagnostics, kernel, model.likelihood, history, attributes)
        return replace(result, finished=label if finished else None)

    @staticmethod
    def describe(posterior: Posterior, diagnostics: dict[str, Any]) -> dict[str, Any]:
        parts = outputs_of(posterior)
        effective = min(part.effective_draws for part in parts)
        if effective < _FEW_DRAWS <= parts[0].draws.count / 4:
            warn(
                f"The added rows leave only {effective:.1f} of the {parts[0].draws.count} draws of the hidden layers "
                "in play, so intervals may be too narrow. Fit again on all rows; warm_start=True makes that quick.",
                AccuracyWarning,
            )
        return {"diagnostics_": diagnostics | {"effective_draws": effective}}

    @staticmethod
    def review(addition: added.Addition, diagnostics: dict[str, Any]) -> dict[str, Any]:
        own = outputs_of(addition.posterior)[0]
        return added.misfit(addition, own._added, own._given._likelihood.is_classifier, diagnostics)

    def _is_exact(self, data: Dataset) -> bool:
        batched = "there are minibatches" if unless_auto(self.batch_size, math.inf) < data.size() else None
        exact = selection.is_exact(self.inference, self.likelihood, data, _MOST_EXACT_ROWS, batched)[0]
        if exact and batched:
            raise ValueError("inference='exact' takes all rows at once. Drop batch_size, or use 'variational'.")
        return exact

    def _require_room(self, rows: int, draws: int, exact: bool, device: torch.device) -> None:
        """Refuse, before training, a posterior or a closing estimate of the bound that cannot fit in memory."""
        if exact:
            require_room(rows, draws, device)
        require_elbo(self.likelihood, rows, self.depth > 1, device)

    def _new(self, sample: Dataset, count: int, exact: bool, context: FitContext) -> DeepKernelProcess:
        names = "prior", "depth", "width", "approximation", "kernel", "likelihood"
        start = partial(
            deep_kernel_process,
            *sample,
            **{name: getattr(self, name) for name in names},
            n_rows=count,
            inducing=int(self.n_inducing) if self.inducing_points is None else self.inducing_points,
            exact=exact,
            dtype=context.dtype or torch.float64,
            columns=context.columns,
            max_iter=context.max_iter,
            max_time=context.budget.share(_START_SHARE).max_time,
            seed=context.seed,
        )
        with context.stage("start"):
            return sample.once(start)

    def _resumed(self, previous: FitResult, data: Dataset, exact: bool, context: FitContext) -> DeepKernelProcess:
        model = copy.deepcopy(previous.attributes["model_"]).to(context.device)
        model.n_rows, model.exact, model.precision = data.size(), exact, context.dtype or torch.float64
        if not self.likelihood.is_learned:
            model.likelihood = self.likelihood.copy().to(context.device)
        model.settle(*data.tensors, passes=1, deadline=0)
        return model


def _check_noise(plain: float, model: DeepKernelProcess, rows: Dataset) -> None:
    """Warn if the process ends up calling much more of the target noise than the plain GP did."""
    noise, total = model.likelihood.constant_variance.item(), location_and_scale(rows.y, rows.weights)[1].item() ** 2  # type: ignore[union-attr]
    if noise > max(4 * plain, plain + 0.1 * total):
        warn(
            f"The process takes {min(1, noise / total):.0%} of y's variance for noise, where a plain GP took "
            f"{plain / total:.0%}. Compare it with GPRegressor on held-out rows, or raise width or n_inducing.",
            AccuracyWarning,
        )


def _steps(count: int, exact: bool) -> int:
    """Return the default length of the schedule."""
    return (
        min(300 + 4 * count, 1500, max(300, int(8e11 / count**3)))
        if exact
        else min(300 + 4 * count, 1500 + count // 4, 6000)
    )


def _samples(model: DeepKernelProcess, rows: int) -> int:
    """Return as many draws for a step as cost about what the step's fixed work does."""
    size = len(model.inputs.raw_points)
    work = (len(model.hidden) + 1) * size**2 * (rows + 4 * size) + model.exact * rows**2 * (rows / 3 + 300)
    return max(1, min(8, int(_FIXED_WORK / work)))


@torch.no_grad()
def _final_seconds(model: DeepKernelProcess, data: Dataset, draws: int) -> float:
    """Guess generously at the time of the posterior and the bound, from that of one draw on some rows."""
    some, rows, watch = data if model.exact else data.take(slice(_MINIBATCH)), len(data.x), Budget()
    with seeded(0):
        model.eval().loss(*some.tensors)
    each = watch.elapsed / model.train().n_samples
    drawn_rows = max(rows, min(MOST_DRAWS * rows, DRAWN_ROWS))
    return 0.2 + each * (2 * draws + 32 if model.exact else 4 * drawn_rows / len(some.x))


def _lengthscales(model: DeepKernelProcess) -> Tensor:
    """Return the lengthscales of the first kernel, in the caller's units."""
    first = leaves([*model.hidden, *model.outputs][0].kernel)[0]
    return model.inputs.lengthscale * (first.lengthscale.squeeze() if "lengthscale" in first.declared else 1)
