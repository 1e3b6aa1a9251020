"""The posterior of an exact GP."""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.kernels.evaluation import cross, diagonal, fill_lower
from dkgp.kernels.features import nearby
from dkgp.likelihoods import Gaussian
from dkgp.models.gp.paths import draw_paths
from dkgp.predictive import GaussianPredictive, Posterior, SamplePaths
from dkgp.predictive.gaussian import gaussian_log_density

_CHUNK_ENTRIES = 2**21
_LEAST_CHUNK = 256
_RESIDUAL_ROWS = 128


class ExactPosterior(Posterior):
    """Gaussian conditioning through one Cholesky factor, in float64.

    Get one from `ExactGP.posterior` or from a fitted estimator.
    """

    output_shape = torch.Size()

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
        self._kernel, self._prior_mean, self._likelihood = (
            copy.deepcopy(part).eval().requires_grad_(False) for part in (kernel, mean, likelihood)
        )
        x, y, weights = x.clone(), y.clone(), weights.clone()
        noise = (self._likelihood(x) if noise is None else noise).clone()
        jitter = torch.zeros_like(weights) if jitter is None else jitter
        added = noise / weights + jitter

        def fill(out: Tensor) -> None:
            fill_lower(self._kernel, x, out)
            out.diagonal().add_(added)

        if x.ndim == 2 and added.ndim == 1:
            lower = x.new_empty(len(x), len(x))
            more = linalg.factorize_in_place(fill, lower)
        else:
            lower, more = linalg.cholesky(cross(self._kernel, x, x) + torch.diag_embed(added))
        self._hold(x, y, weights, noise, jitter + more, linalg.Factor(lower))

    def _hold(
        self, x: Tensor, y: Tensor, weights: Tensor, noise: Tensor, jitter: Tensor, factor: linalg.Factor
    ) -> None:
        self._x, self._y, self._weights, self._noise, self._jitter, self._factor = (
            x,
            y,
            weights,
            noise,
            jitter,
            factor,
        )
        self._whitened = factor.solve((y - self._prior_mean(x))[..., None])
        self._alpha = factor.solve_transposed(self._whitened)
        self.input_shape, self.batch_shape, self.device = x.shape[-1:], self._alpha.shape[:-2], x.device

    @property
    def n_rows(self) -> int:
        """How many rows it has seen."""
        return self._x.shape[-2]

    @property
    def jitter(self) -> float:
        """The most that was added to any row's noise variance so that the factorisation would succeed."""
        return self._jitter.max().item()

    @property
    def noise_variance(self) -> float:
        """The noise variance of a new observation."""
        return self._likelihood.variance.item()

    @property
    def log_marginal_likelihood(self) -> Tensor:
        """The log evidence of all rows, in the caller's units, with shape `batch_shape`."""
        weights = self._weights
        # N(y; f, v)^w is N(y; f, v / w) times a constant.
        powers = torch.xlogy(1 - weights, 2 * math.pi * self._added * weights) - weights.log()
        return gaussian_log_density(self._whitened[..., 0], self._factor.diagonal) + powers.sum(-1) / 2

    @property
    def residual(self) -> float:
        """How far the solve is from exact, jitter included: the largest error on a sample of the training
        rows, as a share of the targets' range."""
        rows = slice(None, None, math.ceil(self.n_rows / _RESIDUAL_ROWS))
        explained = self._mean(self._x[..., rows, :]) + (self._noise / self._weights * self._alpha[..., 0])[..., rows]
        span = (self._y.max() - self._y.min()).item() or max(1.0, self._y.abs().max().item())
        return (explained - self._y[..., rows]).abs().max().item() / span

    def leave_one_out(self, latent: bool = False) -> GaussianPredictive:
        """The prediction for each training row from all the others, with the same hyperparameters.

        It comes from the factor (Rasmussen & Williams 2006, eq. 5.12), with no refit. Unless `latent`
        is set, it includes the row's own noise variance divided by its weight.
        """
        pieces = []
        for part in linalg.blocks(self.n_rows, self._chunk(self.batch_shape)):
            columns = self._x.new_zeros(self.n_rows, part.stop - part.start)
            columns[part].diagonal().fill_(1)
            pieces.append(self._factor.solve(columns).square().sum(-2))
        variance = 1 / torch.cat(pieces, -1)
        mean = self._y - self._alpha[..., 0] * variance
        return GaussianPredictive(mean, _floored(variance - self._added, variance) if latent else variance)

    @property
    def _added(self) -> Tensor:
        """What the factorised matrix has on its diagonal beyond the kernel."""
        return self._noise / self._weights + self._jitter

    def _chunk(self, batch: torch.Size) -> int:
        return max(_LEAST_CHUNK, _CHUNK_ENTRIES // self.n_rows) // max(1, batch.numel()) or 1

    def _in_chunks(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply a function from `(..., m, d)` to `(..., m, k)` a few points at a time, so memory is linear."""
        if not self.batch_shape and x.ndim > 2:
            return self._in_chunks(function, x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        parts = linalg.blocks(x.shape[-2], self._chunk(self._batch_and_count(x)[0]))
        return torch.cat([function(x[..., part, :]) for part in parts], -2)

    def _mean_from(self, x: Tensor, covariance: Tensor) -> Tensor:
        return self._prior_mean(x) + (self._alpha.mT @ covariance)[..., 0, :]

    def _mean(self, x: Tensor) -> Tensor:
        return self._in_chunks(lambda q: self._mean_from(q, cross(self._kernel, self._x, q))[..., None], x)[..., 0]

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The latent mean and variance, and the whitened covariance with the training rows."""
        covariance, prior = cross(self._kernel, self._x, x), diagonal(self._kernel, x)
        whitened = self._factor.solve(covariance)
        return self._mean_from(x, covariance), _floored(prior - whitened.square().sum(-2), prior), whitened

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> GaussianPredictive:
        noise = 0 if latent else self._likelihood(x)
        if not joint:
            moments = self._in_chunks(lambda q: torch.stack(torch.broadcast_tensors(*self._moments(q)[:2]), -1), x)
            return GaussianPredictive(moments[..., 0], moments[..., 1] + noise)
        mean, variance, whitened = self._moments(x)
        covariance = cross(self._kernel, x, x) - whitened.mT @ whitened
        covariance = (covariance + covariance.mT).div_(2)
        covariance.diagonal(dim1=-2, dim2=-1).copy_(variance + noise)
        return GaussianPredictive(mean, variance + noise, covariance)

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        batch, count = self._batch_and_count(x)
        if count == 0:
            return self
        size = self.n_rows + count
        linalg.require_memory(
            8 * size * (size + 3 * count * batch.numel()),
            self.device,
            f"An exact GP on {size:,} rows",
            "Add fewer rows, or fit to a subset.",
        )
        noise = self._likelihood(x) if noise is None else noise
        below = self._factor.solve(cross(self._kernel, self._x, x)).mT
        prior = cross(self._kernel, x, x) + torch.diag_embed(noise / weights)
        corner, jitter = linalg.cholesky(prior - below @ below.mT, scale=prior.diagonal(dim1=-2, dim2=-1))
        old, new = (self._y, self._weights, self._noise, self._jitter), (y, weights, noise, jitter)
        y, weights, noise, jitter = (linalg.concatenate(pair, -1, core=1) for pair in zip(old, new, strict=True))
        extended = copy.copy(self)
        x = linalg.concatenate([self._x, x], -2, core=2)
        extended._hold(x, y, weights, noise, jitter, self._factor.extend(below, corner))
        return extended

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        return draw_paths(self, n, generator)

    def _arguments(self) -> dict[str, Any]:
        parts = {"kernel": self._kernel, "mean": self._prior_mean, "likelihood": self._likelihood}
        rows = {"x": self._x, "y": self._y, "weights": self._weights, "noise": self._noise, "jitter": self._jitter}
        return parts | rows

    @property
    def _known_inputs(self) -> Tensor:
        """The training inputs `(n, d)`; those of the first batch entry if there are several."""
        return self._x.detach().reshape(-1, *self._x.shape[-2:])[0]

    def _probe_inputs(self) -> Tensor:
        known = self._known_inputs
        return torch.cat([known[:2], nearby(known, 6, 0.0, torch.Generator().manual_seed(0))])


def _floored(variance: Tensor, before: Tensor) -> Tensor:
    """A variance that came from a subtraction, kept above that subtraction's rounding error."""
    limits = torch.finfo(variance.dtype)
    return torch.maximum(variance, limits.eps * before.detach() + limits.tiny)
