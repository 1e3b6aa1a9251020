"""The exact GP's posterior, averaged over draws of its hyperparameters."""

import math
from functools import cache, partial
from typing import Any, Self, cast

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._warnings import quietly
from dkgp.likelihoods import Gaussian
from dkgp.posteriors.exact import ExactPosterior
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.mixture import Reweighted
from dkgp.posteriors.paths import announced
from dkgp.posteriors.process import LEAST_NOISE, Conditioned, Prior, with_diagonal
from dkgp.posteriors.sampled import SampledPriors
from dkgp.predictive import GaussianPredictive, Predictive, SamplePaths
from dkgp.predictive.ensemble import Ensemble, pick, take
from dkgp.predictive.gaussian import DeferredGaussian, gaussian_log_density, weighting_constant
from dkgp.predictive.limits import for_each, require_path_values, require_paths, require_prediction

# Once added rows bring it to this many, and to twice those of the fit, the most probable hyperparameters serve alone.
MOST_ROWS = 300
# Draws that are evaluated all at once do best in the cache. One by one, the calls cost more than that saves.
_CHUNK_ENTRIES, _LOOPED_CHUNK_ENTRIES = 2**17, 2**21
# Beyond this many values, a prediction keeps its moments, and finds its components again if they are needed.
_MOST_KEPT = 2**21


class AveragedPosterior(ExactPosterior, Reweighted):
    """A mixture of exact GPs, one for each draw of the hyperparameters.

    It is also the exact GP under the most probable hyperparameters, which `log_marginal_likelihood`, `jitter` and
    `residual` describe. `condition_on` updates every GP, and reweights them by a tempered Bayes' rule.
    """

    # The GPs, along a last batch dimension. Rows of the fit that share an input are merged, and `_places` says where.
    _members: Conditioned
    _places: Tensor
    # Whether predictions are the Gaussians with the mixture's moments. Behind a warp they are, since through an
    # exponential the mixture's widest member would decide its mean.
    _matched: bool

    @classmethod
    @torch.inference_mode(False)
    @torch.no_grad()
    def of(cls, point: ExactPosterior, priors: SampledPriors, learned: bool, matched: bool) -> Self:
        """Condition the priors on a posterior's rows, whose noise is each draw's if it is `learned`."""
        (x, y, weights, _), noise = point._rows, point._noise
        points, places = x.unique(dim=0, return_inverse=True)
        shares = weights if learned else weights / noise.clamp_min(1e-200)
        totals = y.new_zeros(len(points)).index_add_(0, places, shares)
        means = torch.zeros_like(totals).index_add_(0, places, shares / totals[places] * y)
        noises = (priors.noise(points) if learned else totals.new_ones(len(priors.draws), 1)) / totals
        jitter = (LEAST_NOISE * priors.kernel_variances(points[None]) - noises).clamp_min(0)
        members = Conditioned.on(priors, points[None], means[None], noises, jitter)
        return cls._around(
            point, members, torch.stack([places, shares / totals[places]], 1), 0 * noises[:, 0], 0.0, matched
        )

    @classmethod
    def _around(
        cls, point: ExactPosterior, members: Conditioned, places: Tensor, evidence: Tensor, added: float, matched: bool
    ) -> Self:
        new = cls.__new__(cls)
        vars(new).update(
            vars(point), _members=members, _places=places, _evidence=evidence, _added=added, _matched=matched
        )
        new._functions = 2  # a large joint prediction holds one draw's covariance beside their sum
        return new

    @property
    def _priors(self) -> SampledPriors:
        return self._members.parent  # type: ignore[return-value]

    @property
    def point(self) -> ExactPosterior:
        """The posterior under the most probable hyperparameters."""
        point = ExactPosterior.__new__(ExactPosterior)
        ours = "_members", "_places", "_evidence", "_added", "_matched"
        vars(point).update({name: value for name, value in vars(self).items() if name not in ours}, _functions=1)
        return point

    @property
    def mean_noise(self) -> Gaussian:
        """A likelihood with the mean of the draws' noise variances, which is what predictions add."""
        return self._priors.mean_noise()

    def member(self, index: int) -> GPPosterior:
        """Return the posterior of the function under the draw at an `index`."""
        members, priors = self._members, self._priors
        noise, jitter = (part[..., index, :] for part in (members.noise, members.jitter))
        prior = Prior(priors.kernels[index], priors.mean_function)
        process = Conditioned.on(prior, members.points[..., 0, :, :], members.y[..., 0, :], noise, jitter)
        return GPPosterior([process], self._likelihood, priors.trend)

    def trend_moments(self) -> tuple[Tensor, Tensor]:
        """Return the mixture's mean `(p,)` of the change in the mean's coefficients, and a root of its covariance."""
        members, trend, weights = self._members, self._priors.trend, self.weights
        assert trend is not None
        design = members.factor.solve(trend.prior_features(members.points).expand(len(weights), -1, -1))
        means = (design * members.whitened).sum(-2)
        mean, roots = weights @ means, weights.sqrt()[:, None]
        explained, between = (design * roots[..., None]).flatten(0, 1), (means - mean) * roots
        covariance = torch.eye(len(mean)).to(mean) - explained.T @ explained + between.T @ between
        return trend.prior_std * mean, trend.prior_std[:, None] * linalg.cholesky(covariance)[0]

    def _chunk(self, batch: torch.Size) -> int:
        entries = _CHUNK_ENTRIES if self._priors.is_batched else _LOOPED_CHUNK_ENTRIES
        return max(1, entries // (self._members.size * len(self._priors.draws) * max(1, batch.numel())))

    def _each(self, x: Tensor, joint: bool, latent: bool) -> GaussianPredictive:
        """Return the distribution under each draw, `(..., k, m)`."""
        count = len(self._priors.draws)
        batch, points = self._batch_and_count(x)
        if joint:
            what = f"The joint covariances of {points:,} points, in {batch.numel():,} set(s) and under {count} draws,"
            remedy = "Ask for fewer points or sets, or fit with hyperparameters='point'."
            linalg.require_memory(24 * count * batch.numel() * points**2, self.device, what, remedy)
            f = GaussianPredictive(*self._members.joint(x.unsqueeze(-3)))
        else:
            require_prediction(batch.numel() * points, 4 * count, self.device)

            def both(q: Tensor) -> Tensor:
                return torch.cat(torch.broadcast_tensors(*self._members.moments(q.unsqueeze(-3))), -2).mT

            f = GaussianPredictive(*self._in_chunks(both, x).mT.contiguous().split(count, -2))
        return f if latent else f.plus_noise(self._priors.noise(x))

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]:
        if joint and x.ndim == 2 and not self.batch_shape and len(x) ** 2 * len(self._priors.draws) > _MOST_KEPT:
            return self._shown(self._one_at_a_time(x.clone(), latent))
        each, moments = cache(lambda: self._each(x, joint, latent)), None
        if not joint and x.shape[-2] > 1 and x.shape[:-1].numel() * len(self._priors.draws) > _MOST_KEPT:

            def both(points: Tensor) -> Tensor:
                small = _mixed(self._each(points, joint, latent), self._log_weights)
                return torch.stack([small.mean, small.variance], -1)

            require_prediction(self._batch_and_count(x)[0].numel() * x.shape[-2], 4, self.device)
            table = self._in_chunks(both, x)
            moments = table[..., 0], table[..., 1]
        return self._shown(Ensemble(each, lambda index: each().entry(index), self._log_weights, 1, joint, moments))

    def _one_at_a_time(self, x: Tensor, latent: bool) -> Ensemble:
        """Return the joint mixture at many points, whose components make their covariances only while they are used."""
        each, with_gradient = self._each(x, False, latent), torch.is_grad_enabled()

        def covariance(index: int) -> Tensor:
            with torch.set_grad_enabled(with_gradient):
                return with_diagonal(self.member(index)._sources[0].joint(x)[2], each.variance[index])

        parts: list[Any] = [DeferredGaussian(each.entry(i), partial(covariance, i)) for i in range(len(each.mean))]
        return Ensemble(parts, parts.__getitem__, self._log_weights, 1, True)

    def _shown(self, mixture: Ensemble) -> Predictive[Tensor]:
        if not self._matched:
            return mixture
        covariance = mixture.covariance if mixture.joint else None
        return GaussianPredictive(mixture.mean, mixture.variance, covariance, 1, mixture.epistemic_variance)

    def _mean(self, x: Tensor) -> Tensor:
        def mixed(points: Tensor) -> Tensor:  # summed as `Ensemble` does, so that both give the same digits
            means = self._in_chunks(lambda q: self._members.mean(q.unsqueeze(-3)).mT, points).mT.contiguous()
            return (self.weights[..., None] * means).sum(-2)[..., None]

        is_large = x.shape[:-1].numel() * len(self._priors.draws) > _MOST_KEPT
        return (self._in_chunks(mixed, x) if is_large else mixed(x))[..., 0]

    def latent_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        f = self._predict(x, False, True)
        return f.mean[..., None], f.variance[..., None]

    def leave_one_out(self, latent: bool = False) -> Predictive[Tensor]:
        """Predict each training row from all the others, with the same draws of the hyperparameters.

        Args:
            latent: Predict the function. Otherwise each row's noise variance, divided by its weight, is included.

        Returns:
            The marginal predictions, whose values are `(*batch_shape, n_rows)`.
        """
        members, places, shares = self._members, self._places[:, 0].long(), self._places[:, 1]
        each = members.without(torch.arange(members.size, device=self.device))
        mean, variance, merged, noise = (part[..., places] for part in (*each[:2], members.y, members.noise))
        noise = noise + members.jitter[..., places]
        # The other rows at a row's input come back as one observation, with the rest of their precision.
        rest, own = 1 - shares, self._processes[0].y[..., None, :]
        total = rest * variance + noise
        mean, variance = mean + variance * (merged - shares * own - rest * mean) / total, variance * noise / total
        f = GaussianPredictive(mean, variance)
        return self._shown(_mixed(f if latent else f.plus_noise(noise / shares), self._log_weights))

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Any:
        members, priors, count = self._members, self._priors, x.shape[-2]
        point = self.point._condition_on(x, y, noise, weights)
        if members.size + count > max(MOST_ROWS, 2 * (members.size - self._added)):
            return point
        size, batch = members.size + count, self._batch_and_count(x)[0]
        what = f"{len(priors.draws)} exact GPs on {size:,} rows, for {batch.numel():,} set(s) of rows,"
        remedy = "Add fewer sets of rows, or fit with hyperparameters='point'."
        linalg.require_memory(8 * len(priors.draws) * size * (size + 4 * count * batch.numel()), x.device, what, remedy)
        noises, rows = (priors.noise(x) if noise is None else noise.unsqueeze(-2)) / weights, x.unsqueeze(-3)
        noises = torch.maximum(noises, LEAST_NOISE * priors.kernel_variances(rows))
        members = cast(Conditioned, members.condition(rows, y.unsqueeze(-2), noises))
        density = gaussian_log_density(members.whitened[..., -count:, 0], members.factor.diagonal[..., -count:])
        evidence = self._evidence + density + weighting_constant(noises, weights)
        added = torch.stack([torch.arange(size - count, size).to(weights), torch.ones_like(weights)], 1)
        places = torch.cat([self._places, added])
        return self._around(point, members, places, evidence, self._added + weights.sum().item(), self._matched)

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        require_paths(n, 16 * self.batch_shape.numel(), 24 * self.batch_shape.numel(), self.device)
        picks, places = pick(self.weights, n, self.batch_shape, generator)
        (chosen, picks), most = picks.unique(return_inverse=True), 1 + int(places.max())
        with quietly():  # only the error of all the paths together matters
            each = for_each(lambda index: self.member(index)._sample_paths(most, generator), chosen.tolist())

        def values(x: Tensor) -> Tensor:
            batch, count = self._batch_and_count(x)
            require_path_values(n, batch.numel() * count, self.device)
            draws = torch.stack(for_each(lambda paths: paths(x), each), 1)
            return take(draws, 1, picks, places, len(batch) - len(self.batch_shape))

        return SamplePaths(values, announced(math.sqrt(sum(paths.error**2 for paths in each) / len(each))))

    def _arguments(self) -> dict[str, Any]:
        own = {"members": self._members, "places": self._places, "evidence": self._evidence, "added": self._added}
        return super()._arguments() | own | {"matched": self._matched}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        own = (state["arguments"][name] for name in ("members", "places", "evidence", "added", "matched"))
        return cls._around(ExactPosterior._from_state(state), *own)


def _mixed(each: GaussianPredictive, log_weights: Tensor) -> Ensemble:
    return Ensemble(lambda: each, each.entry, log_weights, 1, False)
