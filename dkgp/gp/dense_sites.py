"""The variational posterior on all rows, at given hyperparameters (Opper & Archambeau 2009; Khan & Lin 2017).

Each distinct input has a Gaussian site for each latent function, which acts as a reading of known noise. A sweep
factorises C = K + noise, which fixes the variances. The means then reach their optimum at n² a step, through that
factor, and the likelihood's curvature there gives the next precisions. So one or two sweeps are usually enough.
"""

import math
from collections.abc import Sequence

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.gp.evidence import AnyKernelTerm, Evidence, RadialTerm
from dkgp.kernels.deep import peel
from dkgp.kernels.stationary import is_radial
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.posteriors.process import LEAST_NOISE, floored
from dkgp.runtime import Budget

# A site's least precision, as a share of the prior's or of the mean site's, whichever is less.
_LEAST_PRECISION = 1e-8
_MEAN_STEPS, _BACKTRACKS = 30, 12
# A sweep that leaves more than this share of the last one's gain shows that the precisions swing, and halves the step.
_SLOW, _LEAST_SHARE = 0.67, 0.1


class _Covariance:
    """The lower triangle of a kernel's matrix, and the term that differentiates it."""

    def __init__(self, kernel: Kernel, x: Tensor) -> None:
        inner, features = peel(kernel, x)
        self.term = RadialTerm(inner, features) if is_radial(inner) else AnyKernelTerm(inner, features)
        self.matrix = x.new_zeros(len(x), len(x))
        with torch.no_grad():
            self.term.fill(self.matrix)


class SiteEvidence(Evidence):
    """The evidence of one function's sites, factorised at once. Their values come later, and may change.

    Attributes:
        variance: The function's posterior variance at each input.
    """

    def __init__(self, covariance: _Covariance, noise: Tensor) -> None:
        self.term, self.noise, lower = covariance.term, noise, torch.empty_like(covariance.matrix)
        jitter = linalg.factorize_in_place(lambda out: out.copy_(covariance.matrix).diagonal().add_(noise), lower)
        self.added, self._factor = noise + jitter, linalg.Factor(lower)
        self._buffer, self._inverted = lower.clone(), False
        left_out = 1 / self.inverse.diagonal()
        self.variance = floored(left_out - self.added, left_out) * self.added / left_out

    def solve(self, values: Tensor) -> Tensor:
        """Return C⁻¹ values, `(n,)`."""
        return self._factor.solve_transposed(self._factor.solve(values[:, None]))[:, 0]

    @property
    def divergence(self) -> Tensor:
        """The part of the KL divergence from the prior that does not depend on the mean."""
        return self._factor.diagonal.log().sum() - (self.added.log() + self.variance / self.added).sum() / 2


def newton_at_inputs(
    likelihood: Likelihood, rows: Dataset, place: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the likelihood's slopes and curvatures `(inputs, c)`, summed over the rows at each `place`."""
    both = torch.broadcast_tensors(*likelihood.newton(Beliefs(rows.y, mean[place], variance[place], rows.noise)))
    slope, curvature = (torch.zeros_like(mean).index_add_(0, place, one * rows.weights[:, None]) for one in both)
    return slope, curvature


class DenseSites:
    """The sites of all the likelihood's functions under one prior. Tensors are `(inputs, c)`.

    Args:
        kernels: Each function's kernel. Several may share one.
        means: Each function's prior mean.
        likelihood: The likelihood.
        rows: Canonical rows.
        precision: The sites' first precisions.
        values: Their first values.

    Attributes:
        level: The prior means, with their gradient.
        mean: The posterior means, as of the last sweep.
        variance: The posterior variances.
        alpha: K⁻¹ (mean − level), which at the optimum is the likelihood's slope.
        evidences: Each function's factorised system.
        bound: The ELBO.
        shortfall: What a further sweep is expected to add to it.
    """

    mean: Tensor
    variance: Tensor
    alpha: Tensor

    def __init__(
        self,
        kernels: Sequence[Kernel],
        means: Sequence[Mean],
        likelihood: Likelihood,
        rows: Dataset,
        precision: Tensor,
        values: Tensor,
    ) -> None:
        self.likelihood, self.rows, self.precision, self.values = likelihood, rows, precision, values
        self.x, self._place = rows.distinct()
        distinct = {kernel: _Covariance(kernel, self.x) for kernel in dict.fromkeys(kernels)}
        self._covariances = [distinct[kernel] for kernel in kernels]
        self.level = torch.stack([mean(self.x) for mean in means], 1)
        sizes = torch.stack([one.matrix.diagonal().mean() for one in self._covariances])
        sizes = sizes.where(sizes > 0, 1.0)
        usual = precision.mean(0).where(precision.mean(0) > 0, math.inf)
        self._limits = _LEAST_PRECISION * torch.minimum(1 / sizes, usual), 1 / (LEAST_NOISE * sizes)
        self.evidences: list[SiteEvidence] = []
        self.bound, self.shortfall = -math.inf, math.inf

    def beliefs(self, mean: Tensor | None = None) -> Beliefs:
        """Return the rows with their present marginals, or with other means."""
        mean = self.mean if mean is None else mean
        return Beliefs(self.rows.y, mean[self._place], self.variance[self._place], self.rows.noise)

    def expected(self, mean: Tensor | None = None) -> Tensor:
        """Return the expected log likelihood of all rows, with its gradient in the likelihood's parameters."""
        return self.rows.weights @ self.likelihood.expected_log_prob(self.beliefs(mean))

    @torch.no_grad()
    def settle(self, tolerance: float, most_sweeps: int, budget: Budget) -> bool:
        """Sweep at least once, until a further sweep would gain less than so many nats. Say whether that came about."""
        share, budget = 1.0, budget.share()
        for made in range(1, most_sweeps + 1):
            last, target = self.shortfall, self._sweep(tolerance / 10)
            change = (target - 1 / self._noise) * self.variance
            self.shortfall = (change.square() / (1 + change).clamp(0.1, 1)).sum().item() / 4
            share = max(_LEAST_SHARE, share / 2) if self.shortfall > _SLOW * last else share
            self.precision = (-self._noise.log()).lerp(target.log(), share).exp()
            self.values = self.mean + self.alpha / self.precision  # so the means stay where they are
            if not self.shortfall >= tolerance or budget.seconds < 2 * budget.elapsed / made:
                break
        return self.shortfall < tolerance

    def _sweep(self, tolerance: float) -> Tensor:
        """Factorise at the present precisions, and find the best means. Return the likelihood's curvature there."""
        self.evidences = []  # frees the old matrices first
        for covariance, precision in zip(self._covariances, self.precision.clamp(*self._limits).T, strict=True):
            self.evidences.append(SiteEvidence(covariance, 1 / precision))
        self._noise = torch.stack([one.added for one in self.evidences], 1)
        self.variance = torch.stack([one.variance for one in self.evidences], 1)
        self.alpha = self._solve(self.values - self.level)
        self.mean = self.values - self._noise * self.alpha
        fit, curvature = self._ascend(tolerance)
        self.bound = fit - sum(one.divergence.item() for one in self.evidences)
        for one, alpha, shift in zip(self.evidences, self.alpha.T, (self.mean - self.level).T, strict=True):
            one.alpha, one.residual = alpha, shift + one.added * alpha
        return curvature.nan_to_num(math.inf).clamp(*self._limits)  # a sharp likelihood overflows on wide marginals

    def _solve(self, columns: Tensor) -> Tensor:
        return torch.stack([one.solve(column) for one, column in zip(self.evidences, columns.T, strict=True)], 1)

    def _fit(self, mean: Tensor, alpha: Tensor) -> float:
        """Return the part of the ELBO that depends on the means."""
        return (self.expected(mean) - (alpha * (mean - self.level)).sum() / 2).item()

    def _ascend(self, tolerance: float) -> tuple[float, Tensor]:
        """Maximise `_fit` by conjugate gradients, which the factors precondition. Return it, and the curvature."""
        fit, direction = self._fit(self.mean, self.alpha), self.mean.new_zeros(2, *self.mean.shape)
        last_gradient, last_size = direction[0], math.inf
        for made in range(_MEAN_STEPS + 1):
            slope, curvature = newton_at_inputs(self.likelihood, self.rows, self._place, self.mean, self.variance)
            gradient = slope - self.alpha
            weights = self._solve(self._noise * gradient)
            # A step is a change to the means and the matching one to α, so K is never inverted.
            step = torch.stack([self._noise * (gradient - weights), weights])
            size = (gradient * step[0]).sum().item()
            if size <= 2 * tolerance:
                # Where the prior has no variance this step gains nothing, but gradients need the α that it gives.
                self.mean, self.alpha = self.mean + step[0], self.alpha + step[1]
                return fit + size / 2, curvature
            if not math.isfinite(size) or made == _MEAN_STEPS:
                break
            direction = step + ((gradient - last_gradient) * step[0]).sum().clamp_min(0) / last_size * direction
            direction = direction if (gradient * direction[0]).sum() > 0 else step
            (to_mean, to_alpha), last_gradient, last_size = direction, gradient, size
            length = (gradient * to_mean).sum() / (to_mean * (to_alpha + curvature * to_mean)).sum()
            for _ in range(_BACKTRACKS):
                mean, alpha = self.mean + length * to_mean, self.alpha + length * to_alpha
                if (found := self._fit(mean, alpha)) > fit:
                    self.mean, self.alpha, fit = mean, alpha, found
                    break
                length = length / 3
            else:
                break
        return fit, curvature
