"""What the deep kernel machine regressor and classifier share: their options, a job for each output, and inspection."""

import math
import os
import time
from collections.abc import Sequence
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import check_choice, check_count
from dkgp.data import holdout
from dkgp.estimators import gp_base, layered, limits
from dkgp.estimators.base import Estimator
from dkgp.estimators.examples import Examples
from dkgp.estimators.machine_fit import DEFAULTS, MachineJob, Output, per_layer
from dkgp.estimators.options import Options
from dkgp.kernels.gram_form import layer_kernel
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.models.limits import require_dense_machine
from dkgp.models.machines.architectures import check_images
from dkgp.models.machines.layers import DIVERGENCES, check_regularization
from dkgp.models.machines.model import AUGMENTATIONS
from dkgp.posteriors import IndependentOutputs
from dkgp.predictive.arrays import to_array
from dkgp.training import History
from dkgp.training.run import Verbose

# The options that a warm start must share with the fit that it goes on from.
_STRUCTURE = (
    "architecture",
    "depth",
    "blocks",
    "n_inducing",
    "regularization",
    "divergence",
    "stochastic",
    "standardize",
)


class MachineEstimator(Estimator):
    """The base of `DeepKernelMachineRegressor` and `DeepKernelMachineClassifier`."""

    model_: Any
    history_: History
    _seen: list[Tensor | None]

    def __init__(
        self,
        *,
        depth: int = 3,
        n_inducing: int | Sequence[int] | str = "auto",
        regularization: float | Sequence[float] | str = "auto",
        architecture: str = "dense",
        kernel: gpytorch.kernels.Kernel | None = None,
        blocks: int = 1,
        augment: bool | str = False,
        stochastic: bool = False,
        divergence: str = "exact",
        inducing_points: Any = None,
        batch_size: int | str = "auto",
        learning_rate: float | str = "auto",
        standardize: bool = True,
        max_iter: int | None = None,
        max_time: float | None = None,
        warm_start: bool = False,
        device: str | torch.device | None = None,
        dtype: Any = None,
        random_state: Any = None,
        verbose: Verbose = "auto",
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> None:
        self.depth = depth
        self.n_inducing = n_inducing
        self.regularization = regularization
        self.architecture = architecture
        self.kernel = kernel
        self.blocks = blocks
        self.augment = augment
        self.stochastic = stochastic
        self.divergence = divergence
        self.inducing_points = inducing_points
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.standardize = standardize
        self.max_iter = max_iter
        self.max_time = max_time
        self.warm_start = warm_start
        self.device = device
        self.dtype = dtype
        self.random_state = random_state
        self.verbose = verbose
        self.checkpoint = checkpoint
        self.distributed = distributed

    @property
    def _flattens_images(self) -> bool:  # type: ignore[override]
        return getattr(self, "architecture", None) != "resnet"

    def gram_matrices(self, X: Any) -> np.ndarray:
        """Each hidden Gram matrix between the rows of X: `(layers, m, m)`, after an axis of any several outputs.

        For the resnet it is the inducing points' low-rank term, for the mean over an image's locations.
        """
        x, models = self.encode(X), self.model_ if isinstance(self.model_, list) else [self.model_]
        size = 8 * len(x) ** 2 * (4 + len(models[0].layers) * (3 + len(models)))
        linalg.require_memory(size, x.device, f"Gram matrices of {len(x):,} rows", "Ask for fewer rows.")
        return gp_base.per_output([to_array(model.gram_matrices(x)) for model in models])

    def _check_options(self) -> None:
        own: Any = self
        check_choice("architecture", own.architecture, list(DEFAULTS))
        check_choice("divergence", own.divergence, DIVERGENCES)
        check_choice("stochastic", own.stochastic, [False, True])
        check_choice("augment", own.augment, AUGMENTATIONS)
        check_count("blocks", own.blocks)
        depth, dense = check_count("depth", own.depth), own.architecture == "dense"
        require_dense_machine(depth, 0, 0, torch.device("cpu"))
        if dense and own.augment:
            raise ValueError("augment applies to images under architecture='resnet'. Leave it as False.")
        if not dense and own.inducing_points is not None:
            raise ValueError(
                "inducing_points applies to architecture='dense'. The resnet cuts its own from the images."
            )
        if isinstance(own.regularization, str):
            check_choice("regularization", own.regularization, ["auto"])
        else:
            what = "hidden layers" if dense else "stages"
            for weight in per_layer("regularization", own.regularization, depth - dense, what):
                check_regularization(weight)
        if not dense and not isinstance(own.n_inducing, str):
            for size in per_layer("n_inducing", own.n_inducing, depth, "stages"):
                check_count("n_inducing", size)
        gp_base.check_training_options(own, n_inducing=dense or isinstance(own.n_inducing, str))
        if own.kernel is not None:
            layer_kernel(own.kernel)

    def _fit_outputs(
        self, data: Examples, held_out: Examples | None, encoder: Any, likelihoods: list[Likelihood], options: Options
    ) -> dict[str, Any]:
        """Fit a machine to each output, and give the fitted attributes."""
        own: Any = self
        (labels, columns), dense, count = encoder.layout(), own.architecture == "dense", len(likelihoods)
        if not dense:
            check_images(data.x.shape[1:], own.depth)
        structure = [np.asarray(getattr(own, name)).tolist() for name in _STRUCTURE]
        recipe = [
            labels,
            list(data.x.shape[1:]),
            list(map(layered.kind, likelihoods)),
            structure,
            gp_base.form(own.kernel),
        ]
        warm, outputs = own.warm_start and recipe == getattr(self, "_recipe", None), list[Output]()
        each = [layered.in_order(data.column(i)) if dense else data.column(i) for i in range(count)]
        label = [layered.fingerprint(rows) for rows in each]
        unchanged = warm and label == getattr(self, "_finished", None) and self.posterior_ is self._bare
        if unchanged and own.max_iter is own.max_time is held_out is None:
            kept = {name: value for name, value in vars(self).items() if name.endswith("_")}
            return kept | {"history_": History(stopped=self.history_.stopped), "n_iter_": 0}
        inducing = gp_base.inducing(self, encoder, options) if dense else None
        for i, (rows, likelihood) in enumerate(zip(each, likelihoods, strict=True)):
            limits.require_other_outputs(outputs, count, rows.x)
            deadline = time.perf_counter() + (options.seconds_for(count - i) or math.inf)
            validation, earlier = None if held_out is None else held_out.column(i, rows.noise), None
            seen = self._seen[i] if warm else None
            if seen is not None and (validation or holdout.can_judge(holdout.fingerprints(rows.x), seen)):
                earlier = (self.model_[i] if count > 1 else self.model_), seen
            job = MachineJob(self, options, rows, validation, likelihood, columns, inducing, earlier, deadline)
            outputs.append(job.run())
        attributes = _attributes(outputs)
        finished = attributes["diagnostics_"]["converged"] and held_out is None
        return attributes | {"_recipe": recipe, "_finished": label if finished else None}

    def _add_rows(self, X: Any, y: Any, sample_weight: Any, noise_variance: Any) -> Any:
        super()._add_rows(X, y, sample_weight, noise_variance)
        self._finished = None
        return self


def _attributes(outputs: list[Output]) -> dict[str, Any]:
    history, posteriors = gp_base.joined([one.history for one in outputs]), [one.solved.posterior for one in outputs]
    layered.warn_of_recoveries(history)
    diagnostics = {key: layered.each(one.diagnostics.get(key) for one in outputs) for key in outputs[0].diagnostics}
    diagnostics |= {
        "inference": outputs[0].diagnostics["inference"],
        "jitter": max(one.solved.jitter for one in outputs),
    }
    diagnostics |= {"recoveries": history.recoveries, "stopped": history.stopped}
    attributes = {
        "posterior_": posteriors[0] if len(outputs) == 1 else IndependentOutputs(posteriors),
        "model_": layered.each(one.model for one in outputs),
        "kernel_": layered.each(one.finish.kernel for one in outputs),
        "log_marginal_likelihood_value_": sum(one.solved.log_evidence for one in outputs),
        "history_": history,
        "n_iter_": max(len(one.history) for one in outputs),
        "diagnostics_": diagnostics | {"converged": history.stopped in ("converged", "early", "schedule")},
        "_seen": [one.seen for one in outputs],
    }
    if isinstance(outputs[0].finish.likelihood, Gaussian):
        attributes["noise_variance_"] = gp_base.per_output([one.finish.likelihood.variance.item() for one in outputs])  # type: ignore[operator]
    return attributes
