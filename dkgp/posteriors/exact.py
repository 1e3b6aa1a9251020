"""The posterior of an exact GP."""

import math
from typing import Any, Self

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.likelihoods import Gaussian
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.process import Conditioned, Prior, prior_of
from dkgp.predictive import GaussianPredictive, Predictive
from dkgp.predictive.gaussian import gaussian_log_density, weighting_constant

_RESIDUAL_ROWS = 128


class ExactPosterior(GPPosterior):
    """The posterior of an exact GP with Gaussian noise, through one Cholesky factor in float64.

    Get one from `ExactGP.posterior`, or as a fitted estimator's `posterior_`.

    Args:
        kernel: The prior's kernel. It is copied, as are the mean and the likelihood.
        mean: The prior's mean function.
        likelihood: The Gaussian noise.
        x: The training inputs, `(n, d)`.
        y: Their targets, `(n,)`.
        weights: Positive multipliers `(n,)` of the rows' log likelihoods.
        noise: The rows' noise variances `(n,)`. By default the likelihood's.
        jitter: An addition `(n,)` to the diagonal to start from. More is added if the factorisation needs it.
    """

    _processes: tuple[Conditioned]

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        kernel: gpytorch.kernels.Kernel,
        mean: gpytorch.means.Mean,
        likelihood: Gaussian,
        x: Tensor,
        y: Tensor,
        weights: Tensor,
        noise: Tensor | None = None,
        jitter: Tensor | None = None,
    ) -> None:
        self._weights, self._noise = weights.clone(), (likelihood(x) if noise is None else noise).clone()
        super().__init__([Conditioned.on(Prior(kernel, mean), x, y, self._noise / weights, jitter)], likelihood)

    @property
    def n_rows(self) -> int:
        """The number of rows that it is conditioned on."""
        return len(self._weights)

    @property
    def _rows(self) -> Dataset:
        return Dataset(self._processes[0].points, self._processes[0].y, self._weights, self._noise)

    @property
    def jitter(self) -> float:
        """The largest jitter that was added to any row's noise variance so that the factorisation would succeed."""
        return self._processes[0].jitter.max().item()

    @property
    def log_marginal_likelihood(self) -> Tensor:
        """The log evidence of all rows, in the caller's units, with shape `batch_shape`."""
        (process,) = self._processes
        density = gaussian_log_density(process.whitened[..., 0], process.factor.diagonal)
        return density + weighting_constant(process.noise + process.jitter, self._weights)

    @property
    def residual(self) -> float:
        """The solve's largest error on a sample of the training rows, jitter included, over the targets' range."""
        (process,), rows = self._processes, slice(None, None, math.ceil(self.n_rows / _RESIDUAL_ROWS))
        y, explained = process.y, process.mean(process.points[..., rows, :])
        span = (y.max() - y.min()).item() or max(1.0, y.abs().max().item())
        return (explained + (process.noise * process.alpha[..., 0] - y)[..., rows]).abs().max().item() / span

    def leave_one_out(self, latent: bool = False) -> Predictive[Tensor]:
        """Predict each training row from all the others, with the same hyperparameters.

        It comes from the Cholesky factor (Rasmussen & Williams 2006, eq. 5.12), with no refit.

        Args:
            latent: Predict the function. Otherwise each row's noise variance, divided by its weight, is included.

        Returns:
            The marginal predictions, whose values are `(*batch_shape, n_rows)`.
        """
        index = torch.arange(self.n_rows, device=self.device)
        pieces = (self._processes[0].without(part) for part in index.split(self._chunk(self.batch_shape)))
        mean, unknown, variance = (torch.cat(parts, -1) for parts in zip(*pieces, strict=True))
        if self._trended:
            mean, unknown, variance = self._trended.left_out(mean, unknown, variance)
        return GaussianPredictive(mean, unknown if latent else variance, epistemic_variance=unknown)

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        batch, count = self._batch_and_count(x)
        size = self.n_rows + count
        linalg.require_memory(
            8 * size * (size + 3 * count * batch.numel()),
            self.device,
            f"An exact GP on {size:,} rows",
            "Add fewer rows, or refit with inference='sparse'.",
        )
        noise = self._likelihood(x) if noise is None else noise
        extended = super()._condition_on(x, y, noise, weights)
        extended._weights = torch.cat([self._weights, weights])
        extended._noise = linalg.concatenate([self._noise, noise], -1, core=1)
        return extended

    def _arguments(self) -> dict[str, Any]:
        (process,) = self._processes
        rows = {"x": process.points, "y": process.y, "weights": self._weights, "noise": self._noise}
        solution = {"jitter": process.jitter, "alpha": process.alpha}
        return prior_of(process)._to_state() | rows | solution | {"likelihood": self._likelihood, "trend": self._trend}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        saved, posterior = state["arguments"], cls.__new__(cls)
        posterior._weights, posterior._noise = saved["weights"], saved["noise"]
        rows = saved["x"], saved["y"], saved["noise"] / saved["weights"]
        process = Conditioned.restored(Prior(saved["kernel"], saved["mean"]), *rows, saved["jitter"], saved["alpha"])
        GPPosterior.__init__(posterior, [process], saved["likelihood"], saved["trend"])
        return posterior
