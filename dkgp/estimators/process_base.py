"""What the deep kernel process regressor and classifier share: a schedule, a fit for each output, and inspection."""

import copy
import math
import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import check_choice, check_count
from dkgp._state import generator_from, seeded
from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.estimators import gp_base, layered, limits, plan
from dkgp.estimators.base import Estimator
from dkgp.estimators.examples import Examples
from dkgp.estimators.options import Options
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels.gram_form import leaves
from dkgp.kernels.summary import Column, location_and_scale
from dkgp.likelihoods import Gaussian, Likelihood, StudentT
from dkgp.models import DeepKernelProcess, deep_kernel_process
from dkgp.models.processes.build import require_room
from dkgp.models.processes.draws import ProcessKernel
from dkgp.models.processes.posterior import ProcessPosterior
from dkgp.models.processes.start import check_architecture
from dkgp.posteriors import IndependentOutputs
from dkgp.predictive import Posterior
from dkgp.predictive.arrays import to_array
from dkgp.runtime import ranks
from dkgp.training import History, train

_MOST_EXACT_ROWS = 1200
_WHOLE_BATCH, _MINIBATCH = 768, 512
_RATE, _WARM_RATE = 0.03, 0.01
# The shares of a budget for the plain GP, and at most for the work that follows training.
_START_SHARE, _FINISH_SHARE = 0.15, 0.3
# Under a budget, the schedule may be this many times its default length.
_LONGEST = 4
# The multiplications that take as long as the part of a step that does not grow with the draws.
_FIXED_WORK = 5e7
_FEW_DRAWS = 2.0


class Output(NamedTuple):
    """One output's result."""

    model: DeepKernelProcess
    posterior: ProcessPosterior
    history: History
    bound: float
    # Identifies the rows, if the whole schedule was run on them.
    finished: str | None


class ProcessEstimator(Estimator):
    """The base of `DeepKernelProcessRegressor` and `DeepKernelProcessClassifier`."""

    model_: Any
    _finished: list[str | None]

    def gram_matrices(self, X: Any) -> np.ndarray:
        """Each hidden layer's Gram matrix at the rows of X, under each draw from the posterior.

        The shape is `(depth − 1, draws, m, m)`, after a first axis of outputs if there are several.
        """
        x = self.encode(X)
        return gp_base.per_output([to_array(part.gram_matrices(x)) for part in _parts(self._bare)])

    def sample_prior(self, X: Any, n_samples: int = 1, random_state: Any = 0, return_gram: bool = False) -> Any:
        """Joint draws of the latent function from the prior with the fitted kernels, shaped like `sample_y`'s.

        With `return_gram`, also the Gram matrices behind them, shaped like those of `gram_matrices`.
        """
        x, count = self.encode(X), check_count("n_samples", n_samples)
        generator = generator_from("random_state", random_state)
        models = self.model_ if isinstance(self.model_, list) else [self.model_]
        draws = [model.sample_prior(x, count, generator) for model in models]
        shown = [one.functions[..., : model.likelihood.n_shown] for one, model in zip(draws, models, strict=True)]
        values = to_array(torch.cat(shown, -1).squeeze(-1).movedim(0, -1))
        return (values, gp_base.per_output([to_array(one.gram_matrices) for one in draws])) if return_gram else values

    def _check_options(self) -> None:
        own: Any = self
        check_architecture(own.prior, own.depth, own.width, own.n_inducing, own.approximation, own.kernel)
        gp_base.check_training_options(own)
        for name in ("n_samples", "n_draws"):
            if isinstance(value := getattr(own, name), str):
                check_choice(name, value, ["auto"])
            else:
                check_count(name, value)
        check_choice("inference", getattr(own, "inference", "auto"), ["auto", "exact", "variational"])
        if not own.standardize:
            warn(
                f"standardize=False has no effect on {type(self).__name__}, and is deprecated: the first layer always "
                "centres the columns and scales them by its lengthscales. Leave it out. To choose where those start, "
                "in the columns' units, pass kernel=kernels.RBF(lengthscale=...).",
                FutureWarning,
            )

    def _fit_outputs(
        self, data: Examples, encoder: Any, likelihoods: list[Likelihood], options: Options
    ) -> dict[str, Any]:
        """Fit a process to each output, and give the fitted attributes."""
        own: Any = self
        (labels, columns), inducing = encoder.layout(), gp_base.inducing(self, encoder, options)
        layers = [own.prior, own.depth, own.width, own.n_inducing, own.approximation, gp_base.form(own.kernel)]
        recipe = [labels, [layered.kind(likelihood) for likelihood in likelihoods], *layers]
        warm, outputs = own.warm_start and recipe == getattr(self, "_recipe", None), list[Output]()
        for i, likelihood in enumerate(likelihoods):
            limits.require_other_outputs(outputs, len(likelihoods), data.x)
            rows = data.column(i)
            earlier = ((self.model_[i] if len(likelihoods) > 1 else self.model_), self._finished[i]) if warm else None
            seconds = options.seconds_for(len(likelihoods) - i) or math.inf
            outputs.append(
                self._fit_one(layered.in_order(rows), likelihood, columns, inducing, earlier, options, seconds)
            )
        return _attributes(outputs) | {"_recipe": recipe}

    def _fit_one(
        self,
        rows: Dataset,
        likelihood: Likelihood,
        columns: list[Column],
        inducing: Any,
        earlier: tuple[DeepKernelProcess, str | None] | None,
        options: Options,
        seconds: float,
    ) -> Output:
        own: Any = self
        deadline, count, sample = time.perf_counter() + seconds, ranks.count(len(rows.x)), rows.sample()
        exact = self._is_exact(likelihood, count)
        likelihood.check(rows.y)
        draws = own.n_draws if own.n_draws != "auto" else 16 if exact and count > 800 else 32
        if exact:
            require_room(count, draws, options.device)
        limits.require_bound(likelihood, own.depth, count, options.device)
        if earlier is None:
            names = ("prior", "depth", "width", "approximation", "kernel", "max_iter")
            start = partial(
                deep_kernel_process,
                *sample,
                n_rows=count,
                **{name: getattr(own, name) for name in names},
                inducing=inducing,
                likelihood=likelihood,
                exact=exact,
                dtype=options.dtype,
                columns=columns,
                max_time=None if math.isinf(seconds) else _START_SHARE * seconds,
                seed=options.seed,
            )
            model = ranks.first(start)
        else:
            model = _resumed(earlier[0], rows, likelihood, exact, options)
        size = own.batch_size if own.batch_size != "auto" else count if exact or count <= _WHOLE_BATCH else _MINIBATCH
        model.n_samples = own.n_samples if own.n_samples != "auto" else _samples(model, min(size, count))
        model._require_room(min(size, count) // ranks.size(), draws)
        steps, label = _steps(count, exact), layered.fingerprint(rows)
        if not location_and_scale(sample.y, sample.weights)[2] and model.likelihood.is_centered:
            most = 0  # a constant target would only shrink every interval to nothing
        elif own.max_iter is not None:
            most = own.max_iter
        elif own.max_time is not None:
            most = _LONGEST * steps
        else:
            most = steps if earlier is None else 0 if earlier[1] == label else steps // 4
        reserve = 0.0 if math.isinf(seconds) else min(_finishing_seconds(model, rows, draws), _FINISH_SHARE * seconds)
        noise = getattr(model.likelihood, "variance", torch.zeros(())).item()
        history = train(
            model,
            rows.tensors,
            optimizer="adam",
            max_iter=most,
            max_time=None if math.isinf(seconds) else max(1e-9, deadline - reserve - time.perf_counter()),
            batch_size=size,
            learning_rate=own.learning_rate if own.learning_rate != "auto" else _WARM_RATE if earlier else _RATE,
            random_state=options.seed,
            verbose=own.verbose,
        )
        if history.stopped == "max_iter" and own.max_iter is None:
            history.stopped = "schedule"
        if earlier is None and noise:
            _check_noise(noise, model, sample)
        posterior = model.posterior(
            *rows.tensors, n_draws=draws, random_state=options.seed, deadline=deadline - reserve / 2
        )
        bound = model.elbo(*rows.tensors, deadline=deadline - reserve / 6)
        return Output(model, posterior, history, bound, label if history.stopped == "schedule" else None)

    def _is_exact(self, likelihood: Likelihood, count: int) -> bool:
        own: Any = self
        inference, batched = getattr(own, "inference", "auto"), own.batch_size != "auto" and own.batch_size < count
        plan.check_serves(inference, likelihood)
        if inference == "exact" and batched:
            raise ValueError("inference='exact' takes all rows at once. Drop batch_size, or use 'variational'.")
        small = isinstance(likelihood, Gaussian) and count <= _MOST_EXACT_ROWS and not (batched or ranks.active())
        return inference == "exact" or (inference == "auto" and small)

    def _describe(self, posterior: Posterior, diagnostics: dict[str, Any]) -> dict[str, Any]:
        parts = _parts(posterior)
        effective = min(part.effective_draws for part in parts)
        if effective < _FEW_DRAWS <= parts[0].draws.count / 4:
            warn(
                f"The added rows leave only {effective:.1f} of the {parts[0].draws.count} draws of the hidden layers "
                "in play, so intervals may be too narrow. Fit again on all rows; warm_start=True makes that quick.",
                AccuracyWarning,
            )
        return {"diagnostics_": diagnostics | {"effective_draws": effective}}


def _parts(posterior: Posterior) -> list[ProcessPosterior]:
    return list(posterior.outputs) if isinstance(posterior, IndependentOutputs) else [posterior]  # type: ignore[arg-type,list-item]


def _check_noise(plain: float, model: DeepKernelProcess, rows: Dataset) -> None:
    """Warn if the process ends up calling much more of the target noise than the plain GP did."""
    noise, total = model.likelihood.variance.item(), location_and_scale(rows.y, rows.weights)[1].item() ** 2  # type: ignore[operator]
    if noise > max(4 * plain, plain + 0.1 * total):
        warn(
            f"The process takes {min(1, noise / total):.0%} of y's variance for noise, where a plain GP took "
            f"{plain / total:.0%}. Compare it with GPRegressor on held-out rows, or raise width or n_inducing.",
            AccuracyWarning,
        )


def _resumed(
    earlier: DeepKernelProcess, rows: Dataset, likelihood: Likelihood, exact: bool, options: Options
) -> DeepKernelProcess:
    model = copy.deepcopy(earlier).to(options.device)
    model.n_rows, model.exact, model.precision = ranks.count(len(rows.x)), exact, options.dtype
    if isinstance(likelihood, Gaussian) and not likelihood.learned:
        model.likelihood = likelihood.copy().to(options.device)
    model.likelihood.check(rows.y)
    model.settle(*rows.tensors, passes=1, deadline=0)
    return model


def _steps(count: int, exact: bool) -> int:
    """The default length of the schedule."""
    return (
        min(300 + 4 * count, 1500, max(300, int(8e11 / count**3)))
        if exact
        else min(300 + 4 * count, 1500 + count // 4, 6000)
    )


def _samples(model: DeepKernelProcess, rows: int) -> int:
    """As many draws for a step as cost about what the step's fixed work does."""
    size = len(model.inputs.raw_points)
    work = (len(model.hidden) + 1) * size**2 * (rows + 4 * size) + model.exact * rows**2 * (rows / 3 + 300)
    return max(1, min(8, int(_FIXED_WORK / work)))


@torch.no_grad()
def _finishing_seconds(model: DeepKernelProcess, rows: Dataset, draws: int) -> float:
    """A generous guess at the time of the posterior and the bound, from that of one draw on some rows."""
    some, began = rows if model.exact else rows.take(slice(_MINIBATCH)), time.perf_counter()
    with seeded(0):
        model.eval().loss(*some.tensors)
    each = (time.perf_counter() - began) / model.train().n_samples
    return 0.2 + each * (
        2 * draws + 32 if model.exact else 4 * max(len(rows.x), min(32 * len(rows.x), 60_000)) / len(some.x)
    )


def _attributes(outputs: list[Output]) -> dict[str, Any]:
    history, first = gp_base.joined([output.history for output in outputs]), outputs[0].model
    layered.warn_of_recoveries(history)
    diagnostics = {
        "inference": "exact" if first.exact else "variational",
        "n_inducing": layered.each(len(output.model.inputs.raw_points) for output in outputs),
        "n_draws": outputs[0].posterior.draws.count,
        "jitter": max(output.posterior.jitter for output in outputs),
        "hidden_jitter": max((layer.jitter.item() for one in outputs for layer in one.model.hidden), default=0.0),
        "recoveries": history.recoveries,
        "converged": history.stopped == "schedule",
        "stopped": history.stopped,
    }
    posteriors = [output.posterior for output in outputs]
    attributes = {
        "posterior_": posteriors[0] if len(outputs) == 1 else IndependentOutputs(posteriors),
        "model_": layered.each(output.model for output in outputs),
        "kernel_": layered.each(ProcessKernel(*copy.deepcopy((one.draws, one.kernel))) for one in posteriors),
        "lengthscales_": gp_base.per_output([to_array(_lengthscales(output.model)) for output in outputs]),
        "log_marginal_likelihood_value_": sum(output.bound for output in outputs),
        "history_": history,
        "n_iter_": max(len(output.history) for output in outputs),
        "diagnostics_": diagnostics,
        "_finished": [output.finished for output in outputs],
    }
    if isinstance(first.likelihood, Gaussian | StudentT):
        attributes["noise_variance_"] = gp_base.per_output([one.model.likelihood.variance.item() for one in outputs])  # type: ignore[operator]
    return attributes


def _lengthscales(model: DeepKernelProcess) -> Tensor:
    """Those of the first kernel, in the caller's units."""
    first = leaves([*model.hidden, *model.outputs][0].kernel)[0]
    return model.inputs.lengthscale * (first.lengthscale.squeeze() if "lengthscale" in first.declared else 1)
