"""Gaussian process regression."""

import os
from collections.abc import Sequence
from typing import Any

import gpytorch
import torch

from dkgp._checks import check_choice
from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.estimators import gp_base, noise
from dkgp.estimators.correlated import fit_correlated
from dkgp.estimators.examples import Examples
from dkgp.estimators.options import Options
from dkgp.estimators.regressor import Regressor
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels.operator import BACKENDS
from dkgp.likelihoods import Gaussian, Likelihood, StudentT
from dkgp.likelihoods.regression import robust_spread
from dkgp.models import ExactPosterior
from dkgp.posteriors import IndependentOutputs, layers
from dkgp.predictive import ArrayPredictive, Posterior
from dkgp.predictive.independent import stack_outputs
from dkgp.training.run import Verbose

_POOR_RESIDUAL = 1e-3
# A reading looks bad if it misses its prediction by this many of the other targets' standard deviations.
_GROSS = 4.0


class GPRegressor(Regressor):
    """Gaussian process regression that needs no tuning.

    By default it learns a Matérn-5/2 kernel with a lengthscale for each column, a constant mean and the
    noise, by maximising the evidence under weak priors. Everything that goes in or comes out is in the
    caller's units. Unless they are correlated, several outputs each have their own kernel and noise.

    Args:
        kernel: One of `dkgp.kernels` or of GPyTorch's, or any sum or product of them. It is copied.
        mean: `"constant"`, `"zero"`, `"linear"` or a GPyTorch mean.
        likelihood: `"gaussian"`, `"student_t"` for outliers, `"poisson"` for counts, `"heteroscedastic"` for
            noise that varies with x, or one of `dkgp.likelihoods`.
        noise_variance: A fixed Gaussian noise variance, or one for each output. `None` learns it.
            For a variance for each row, pass it to `fit`.
        inference: `"exact"`, `"iterative"`, `"sparse"` or `"variational"`. `"auto"` chooses by the size, the
            likelihood and the budget.
        n_inducing: The most inducing points, for sparse and variational inference.
        inducing_points: Rows like those of X, to use in place of chosen points.
        correlated_outputs: Let several outputs inform each other. y may then have NaN where one was not observed.
        backend: How iterative inference multiplies by the kernel; see `kernels.matrix_free`.
        batch_size: The rows in a step of variational inference.
        learning_rate: Adam's first step size in variational inference.
        optimize: `False` keeps the kernel as given, and the mean at its least-squares value.
            The noise is still learned, unless it is given.
        standardize: Whether GPyTorch kernels and means, and networks, see standardised data.
            dkgp's own kernels always take raw units.
        max_iter: The most training steps for each output. By default L-BFGS runs to convergence, and Adam takes 120.
        max_time: A budget in seconds for the whole fit. One pass over all rows is always made.
        warm_start: Start from the last fit's hyperparameters, if the columns and the kind of kernel are the same.
        device: A torch device. The CPU by default.
        dtype: The precision of the factorisations while fitting: float64 by default, or float32.
            The posterior is float64 either way.
        random_state: Chooses subsets, minibatches and inducing points. `None` is seed 0, so fits repeat.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.
        warp: For skewed positive targets, model their logarithm (`"log"`), or a `"learned"` compromise between that and
            no warp. Predictions come back in the caller's units; the kernel and the noise are on the warped scale.
        checkpoint: A file that keeps the state of a long fit. If it exists, the fit goes on from there.
        distributed: Under `torchrun`, each rank passes its own rows, and all end with the same model.

    Attributes:
        posterior_ (Posterior): The torch-level posterior, which takes `encode(X)`.
        kernel_ (Kernel): The fitted kernel, in the caller's units; a list of them for several outputs.
            Changing it changes no prediction until the next warm-started fit.
        lengthscales_ (ndarray): One for each of `encoded_columns_`, `(d,)` or `(c, d)`, and infinite for a
            column that the kernel ignores. Only a kernel that is a single function of distance has them.
        noise_variance_ (float): That of a new observation; `(c,)` for several outputs. Only where it is constant.
        log_marginal_likelihood_value_ (float): The log evidence or its lower bound, summed over rows and outputs.
        output_correlation_ (ndarray): With `correlated_outputs`, the outputs' prior correlation `(c, c)`.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step.
        n_iter_ (int): The number of steps; the most of any output.
        diagnostics_ (dict): The solver that was chosen and why, the accuracy that it reached, and whether
            training converged.
        warnings_ (list): The messages of the warnings that the fit gave.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(0, 6, 30)[:, None]
        >>> model = dkgp.GPRegressor().fit(X, np.sin(X[:, 0]))
        >>> model.predict([[np.pi / 2]]).round(2)
        array([1.])
    """

    def __init__(
        self,
        kernel: gpytorch.kernels.Kernel | None = None,
        *,
        mean: str | gpytorch.means.Mean = "constant",
        likelihood: str | Likelihood = "gaussian",
        noise_variance: float | Sequence[float] | None = None,
        inference: str = "auto",
        n_inducing: int | str = "auto",
        optimize: bool = True,
        inducing_points: Any = None,
        correlated_outputs: bool = False,
        backend: str = "auto",
        batch_size: int | str = "auto",
        learning_rate: float | str = "auto",
        warp: str | None = None,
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
        self.kernel = kernel
        self.mean = mean
        self.likelihood = likelihood
        self.noise_variance = noise_variance
        self.correlated_outputs = correlated_outputs
        self.backend = backend
        self.inference = inference
        self.n_inducing = n_inducing
        self.optimize = optimize
        self.inducing_points = inducing_points
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.warp = warp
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

    def leave_one_out(self, latent: bool = False) -> ArrayPredictive:
        """The prediction for each training row from all the others, at the cost of about one training step.

        It needs exact inference, and independent outputs. Hyperparameters are not refitted. Rows come in
        their training order, without those of weight 0.
        """
        self._require_fit()
        if not (outputs := _exact_outputs(self._bare)):
            raise ValueError("leave_one_out needs inference='exact' and independent outputs. Use held-out rows.")
        parts = [output.leave_one_out(latent) for output in outputs]
        result: Any = parts[0] if len(parts) == 1 else stack_outputs(parts)
        for repair in reversed(layers(self.posterior_)):
            result = repair.changed(result, latent)
        return ArrayPredictive(result, self._target_names)

    @property
    def _targets_may_be_missing(self) -> bool:
        return bool(self.correlated_outputs)

    def _check_options(self) -> None:
        gp_base.check_options(self)
        check_choice("backend", self.backend, BACKENDS)
        check_choice("correlated_outputs", self.correlated_outputs, [True, False])
        noise.check_likelihood(self.likelihood)

    def _fit(
        self, data: Examples, held_out: Examples | None, encoder: Any, targets: Any, options: Options
    ) -> dict[str, Any]:
        likelihoods = noise.likelihoods(self.likelihood, self.noise_variance, data)
        points = gp_base.inducing(self, encoder, options)
        if self.correlated_outputs and len(likelihoods) > 1:
            return fit_correlated(self, options, data, likelihoods, encoder.layout(), points)
        outputs = [
            (Dataset(data.x, data.y[:, i], data.weights, None if data.noise is None else data.noise[:, i]), likelihood)
            for i, likelihood in enumerate(likelihoods)
        ]
        attributes, fits = gp_base.fit_outputs(self, options, outputs, self.kernel, encoder.layout(), points)
        constant = [fit.likelihood for fit in fits if isinstance(fit.likelihood, Gaussian | StudentT)]
        if constant:
            attributes["noise_variance_"] = gp_base.per_output([one.variance.item() for one in constant])
        if isinstance(likelihoods[0], Gaussian):
            bad = [_count_outliers(fit.posterior, rows) for fit, (rows, _) in zip(fits, outputs, strict=True)]
            attributes["diagnostics_"]["outliers"] = sum(bad)
        return attributes

    def _describe(self, posterior: Posterior, diagnostics: dict[str, Any]) -> dict[str, Any]:
        if not (outputs := _exact_outputs(posterior)):
            return super()._describe(posterior, diagnostics)
        jitter, residual = (max(output.jitter for output in outputs), max(output.residual for output in outputs))
        if residual > _POOR_RESIDUAL:
            warn(
                f"The fit misses its training rows by up to {residual:.1%} of the targets' range more than "
                f"noise_variance allows (jitter added: {jitter:.2g}), so its intervals are too narrow. Equal or "
                "close inputs have different targets: raise noise_variance, or leave it as None to learn it.",
                AccuracyWarning,
            )
        return {
            "log_marginal_likelihood_value_": sum(output.log_marginal_likelihood.item() for output in outputs),
            "diagnostics_": diagnostics | {"jitter": jitter, "residual": residual},
        }


def _exact_outputs(posterior: Posterior) -> list[ExactPosterior]:
    """Each output's posterior, or none if they are not exact."""
    outputs = posterior.outputs if isinstance(posterior, IndependentOutputs) else [posterior]
    return [output for output in outputs if isinstance(output, ExactPosterior)]


def _count_outliers(posterior: Posterior, rows: Dataset) -> int:
    """Count readings that lie far from all others and that the rest do not predict. Warn if they spoil the fit."""
    rows = rows.gather() if isinstance(posterior, ExactPosterior) else rows.sample()
    middle, spread = robust_spread(rows.y)
    far = (rows.y - middle).abs() > _GROSS * spread
    if len(rows.y) < 20 or spread == 0 or not far.any() or rows.noise is not None:
        return 0
    predicted = (
        posterior.leave_one_out().mean[far] if isinstance(posterior, ExactPosterior) else posterior.mean(rows.x[far])
    )
    misses = (rows.y[far] - predicted).abs()
    count = int(((misses > _GROSS * spread) & (misses > 0.7 * (rows.y[far] - middle).abs())).sum())
    if count and misses.square().sum() > len(rows.y) * spread.square() / 2:
        warn(
            f"The fit looks poor: {count} target(s) miss their predictions by up to {misses.max():.3g}, while the "
            f"others spread over about {spread:.3g}. If these are outliers, pass likelihood='student_t'.",
            AccuracyWarning,
        )
    return count
