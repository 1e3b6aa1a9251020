"""The posterior of any GP: latent processes, seen through a likelihood."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import standard_normal
from dkgp.kernels.features import nearby
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.posteriors.inducing import Inducing
from dkgp.posteriors.left_out import latents_left_out
from dkgp.posteriors.neighbors import Neighbors
from dkgp.posteriors.paths import Draws, draw
from dkgp.posteriors.process import Updated, floored, prior_of
from dkgp.posteriors.streams import with_rows
from dkgp.posteriors.trend import Trend, Trended
from dkgp.predictive import GaussianPredictive, Posterior, Predictive, SamplePaths
from dkgp.predictive.independent import stack_outputs
from dkgp.predictive.limits import for_each, require_path_values, require_prediction
from dkgp.storage import Tolerance

_CHUNK_ENTRIES = 2**21
_LEAST_CHUNK = 256
_PATH_ENTRIES, _LEAST_PATH_CHUNK = 2**23, 32
# New rows get their sites together, so many at a time. Among neighbours, a joint covariance costs far more.
_SITE_ROWS, _LOCAL_SITE_ROWS = 256, 32
_SITE_STEPS = 25
# A step that lowers the ELBO by more than this many nats has overshot.
_OVERSHOOT = 1.0


class GPPosterior(Posterior):
    """The posterior of a GP with any likelihood.

    `condition_on` is exact given the processes if the noise is Gaussian. Otherwise each new row is
    replaced by the Gaussian pseudo-observation that variational inference finds for it.

    Args:
        processes: The posterior process of each of the likelihood's latent functions.
        likelihood: The distribution of observations given those functions. It is copied.
        trend: The uncertainty of the first function's mean. Without one, the mean is taken as known.
    """

    output_shape = torch.Size()
    _trended: Trended | None = None

    @torch.inference_mode(False)
    def __init__(self, processes: Sequence[Updated], likelihood: Likelihood, trend: Trend | None = None) -> None:
        self._likelihood, self._functions = copy.deepcopy(likelihood).requires_grad_(False), likelihood.n_shown
        self._link = None if likelihood.is_centered or likelihood.is_classifier else type(likelihood)
        self._hold(processes, trend)

    def _hold(self, processes: Sequence[Updated], trend: Trend | None) -> None:
        self._processes, first = tuple(processes), processes[0]
        self._trended = Trended(first, trend, self._trended) if trend else None
        self.input_shape, self.batch_shape = first.points.shape[-1:], first.batch_shape
        self.device = first.points.device

    @property
    def _trend(self) -> Trend | None:
        return self._trended.trend if self._trended else None

    @property
    def _sources(self) -> list[Updated | Trended]:
        """What predicts each latent function."""
        return [self._trended or self._processes[0], *self._processes[1:]]

    def _with_trend(self, first: Updated, trend: Trend) -> Self:
        """Return a copy whose `first` process has an uncertain mean."""
        other = copy.copy(self)
        other._trended = None
        other._hold([first, *self._processes[1:]], trend)
        return other

    def _chunk(self, batch: torch.Size) -> int:
        return max(_LEAST_CHUNK, _CHUNK_ENTRIES // max(1, self._processes[0].size)) // max(1, batch.numel()) or 1

    def _in_chunks(self, function: Callable[[Tensor], Tensor], x: Tensor, k: int = 1) -> Tensor:
        """Apply a function from `(..., m, d)` to `(..., m, k)` a few points at a time, so memory is linear."""
        if not self.batch_shape and x.ndim > 2:
            return self._in_chunks(function, x.flatten(0, -2), k).unflatten(0, x.shape[:-1])
        batch = self._batch_and_count(x)[0]
        most = max(_LEAST_PATH_CHUNK, _PATH_ENTRIES // max(1, k * batch.numel()))
        parts = linalg.blocks(x.shape[-2], min(most, self._chunk(batch)))
        if not batch and len(parts) > 1 and not x.requires_grad:
            return linalg.in_rows((function(x[part]) for part in parts), len(x))
        return torch.cat([function(x[..., part, :]) for part in parts], -2)

    def _marginals(self, process: Updated | Trended, x: Tensor) -> GaussianPredictive:
        both = self._in_chunks(lambda q: torch.stack(torch.broadcast_tensors(*process.moments(q)), -1), x)
        return GaussianPredictive(both[..., 0], both[..., 1])

    def latent_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the marginal moments of all c of the likelihood's latent functions.

        Args:
            x: The points, `(..., m, d)`.

        Returns:
            The means and the variances, each `(..., m, c)`.
        """
        latents = stack_outputs(self._marginals(process, x) for process in self._sources)
        return latents.mean, latents.variance

    @torch.no_grad()
    @linalg.within_memory("Leaving rows out", "Use held-out rows.")
    def left_out(
        self,
        x: Tensor,
        y: Tensor,
        weights: Tensor,
        noise: Tensor | None = None,
        latent: bool = False,
        *,
        fitted: int | None = None,
    ) -> Predictive[Tensor]:
        """Predict rows that it is conditioned on, each from all the others. Hyperparameters and inducing points stay.

        Unless the noise is Gaussian, a row counts as the Gaussian observation that stands for it in variational
        inference. Under conjugate gradients up to 256 rows take a solve each, and more take one Cholesky factorisation,
        which is refused for a GP on over 20,000 rows.

        Args:
            x: The inputs `(n, d)` of any of the rows.
            y: Their targets or class indices, `(n,)`.
            weights: The weights that they had, `(n,)`. A row is left out with all its weight.
            noise: The known noise variances that they had, `(n,)`. NaN or `None` is the likelihood's.
            latent: Predict the function. Otherwise Gaussian noise is the row's own, divided by its weight.
            fitted: How many of these rows, from the first, the solver was given, if `condition_on` added the rest.

        Returns:
            The marginal predictions.
        """
        if self.batch_shape:
            raise ValueError("left_out needs a posterior with no batch. Condition on one set of rows at a time.")
        likelihood, count = self._likelihood, len(x) if fitted is None else fitted
        rows = (x, y, weights) if noise is None else (x, y, weights, noise)
        if likelihood.is_gaussian:
            own: Any = likelihood.noise(x)
            rows = x, y, (own if noise is None else own.where(noise.isnan(), noise)) / weights
        with linalg.kernel_cache():
            chunk = self._chunk(self.batch_shape)
            latents = latents_left_out(self._processes, self._trended, likelihood, rows, count, chunk)
        if likelihood.is_gaussian and not latent:
            return latents[0].plus_noise(rows[2])
        if not latent:
            return likelihood._predictive_for(x, latents, noise)
        return self._seen(x, latents[: likelihood.n_shown], latent)

    def _mean(self, x: Tensor) -> Tensor:
        if not self._likelihood.is_centered:
            return self._likelihood.point_prediction(self._predict(x, False, False))
        return self._in_chunks(lambda q: self._sources[0].mean(q)[..., None], x)[..., 0]

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]:
        batch, count = self._batch_and_count(x)
        # Several functions' moments are held singly, and again side by side.
        numbers = 4 if self._functions == 1 else 5 * self._functions
        require_prediction(batch.numel() * count, numbers, self.device)
        return self._seen(x, self._latents(x, joint, latent), latent)

    def _latents(self, x: Tensor, joint: bool, latent: bool) -> list[GaussianPredictive]:
        """Return the distribution of each latent function that is needed. Only those of `latent=True` can be joint."""
        shown = self._likelihood.n_shown
        latents = [GaussianPredictive(*p.joint(x)) if joint else self._marginals(p, x) for p in self._sources[:shown]]
        return latents if latent else latents + [self._marginals(p, x) for p in self._processes[shown:]]

    def _seen(self, x: Tensor, latents: list[GaussianPredictive], latent: bool) -> Predictive[Tensor]:
        """Return the latent functions as one distribution if `latent` is set, or else that of new observations."""
        if latent:
            return latents[0] if len(latents) == 1 else stack_outputs(latents, latents[0].joint)
        return self._likelihood.predictive(x, latents)

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        likelihood, first, updated = self._likelihood, self._processes[0], copy.copy(self)
        self._require_room(x, y)
        if likelihood.is_gaussian:
            variances: Any = likelihood.noise(x) if noise is None else noise
            updated._add(x, [(y, variances / weights)])
            return updated
        if noise is not None and not likelihood._reads_records:
            raise ValueError(f"noise_variance applies to Gaussian noise, not to {type(likelihood).__name__}. Omit it.")
        likelihood.check(y)
        local = any(isinstance(one, Neighbors) for one in (first, first.parent))
        for part in linalg.blocks(x.shape[-2], _LOCAL_SITE_ROWS if local else _SITE_ROWS):
            points, own = x[..., part, :], None if noise is None else noise[..., part]
            values, noises = _gaussian_sites(likelihood, updated._sources, points, y[..., part], weights[part], own)
            updated._add(points, list(zip(values.unbind(-2), noises.unbind(-2), strict=True)))
        return updated

    def _add(self, x: Tensor, readings: list[tuple[Tensor, Tensor]]) -> None:
        """Condition each function on its own values and noise variances at x, in place."""
        processes = [with_rows(one, x, *own) for one, own in zip(self._processes, readings, strict=True)]
        trend = self._trend
        if self._trended and isinstance(processes[0], Inducing | Neighbors):
            trend = self._trended.with_folded_rows(x, *readings[0])
        self._hold(processes, trend and replace(trend, is_centered=False))

    def _require_room(self, x: Tensor, y: Tensor) -> None:
        """Refuse rows that cannot fit. Those with a batch or a gradient are added exactly, however many they are."""
        count, process = x.shape[-2], self._processes[0]
        batch, bulk = linalg.broadcast(x.shape[:-2], process.points.shape[:-2]), process.is_bulk(x, y, y)
        rows = min(count, _SITE_ROWS) if bulk else count
        at_once = count if self._likelihood.is_gaussian and not bulk else min(count, _SITE_ROWS)
        linalg.require_memory(
            8 * batch.numel() * (len(self._processes) * (rows**2 + 2 * at_once**2) + at_once * process.size),
            self.device,
            f"Conditioning on {batch.numel():,} set(s) of {count:,} rows",
            "Add fewer rows or fewer sets of them, or fit again on all rows.",
        )

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        draws = for_each(lambda process: draw(process, n, generator), self._processes[: self._likelihood.n_shown])
        if self._trended:
            draws[0] = _with_drawn_trend(draws[0], self._trended, n, generator)

        def values(x: Tensor) -> Tensor:
            batch, count = self._batch_and_count(x)
            require_path_values(n, batch.numel() * count * len(draws), self.device)
            each = [self._in_chunks(one.values, x, n).movedim(-1, 0) for one in draws]
            return each[0] if len(each) == 1 else torch.stack(each, -1)

        return SamplePaths(values, max(one.error for one in draws))

    def _arguments(self) -> dict[str, Any]:
        return {"processes": list(self._processes), "likelihood": self._likelihood, "trend": self._trend}

    def _probe_inputs(self) -> Tensor:
        known = self._processes[0].known_inputs
        return torch.cat([known[:2], nearby(known, 6, 0.0, torch.Generator().manual_seed(0))])

    def _probe(self, x: Tensor) -> Predictive[Tensor]:
        """On a process's hidden layer, the noise still reads the table's flags of missing cells, which `x` may lack."""
        return self(x, latent=any(column >= x.shape[-1] for column in getattr(self._likelihood, "gaps", ())))

    def _probe_scale(self, saved: dict[str, Any]) -> Tensor:
        """Return the range of the targets, plus a little of the prior's spread, from which variances are subtracted."""
        process = self._processes[0]
        values = getattr(process, "y", saved["mean"]) if self._likelihood.is_centered else saved["mean"]
        prior = prior_of(process).moments(saved["x"])[1]
        return torch.maximum(_range(values), _range(saved["mean"])) + 1e-3 * prior.max().sqrt()

    def _check_state(self, state: dict[str, Any], tolerance: Tolerance) -> None:
        """Large saved weights α magnify a network's rounding. So if predictions have moved, a new solve is tried."""
        if tolerance.rounded:
            if (misfit := self._misfit(state["probe"], tolerance.strict)) <= 1:
                return  # no tolerance is stricter
            if misfit > 1:  # and not NaN, which is refused as it stands
                saved = self._processes
                self._hold([process.solved_again() for process in saved], self._trend)
                if not self._misfit(state["probe"], tolerance.strict) < misfit:
                    self._hold(saved, self._trend)
        super()._check_state(state, tolerance)


def _with_drawn_trend(draws: Draws, trended: Trended, n: int, generator: torch.Generator) -> Draws:
    """Return n functions, each with its own draw of the mean's coefficients."""
    root = trended.root
    changes = trended.shift + root @ standard_normal(root.shape[-1], n, like=root, generator=generator)
    return Draws(lambda x: draws.values(x) + trended.response(x) @ changes, draws.error)


def _range(values: Tensor) -> Tensor:
    return values.max() - values.min()


def _gaussian_sites(
    likelihood: Likelihood,
    processes: list[Updated | Trended],
    x: Tensor,
    y: Tensor,
    weights: Tensor,
    records: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return values and noise variances `(..., c, k)` of Gaussian pseudo-observations, by natural-gradient steps."""
    joints = [process.joint(x) for process in processes]
    prior_mean, covariance = torch.stack([j[0] for j in joints], -2), torch.stack([j[2] for j in joints], -3)
    prior_variance = covariance.diagonal(dim1=-2, dim2=-1)
    least, identity = 1e-9 / prior_variance, torch.eye(x.shape[-2], dtype=x.dtype, device=x.device)

    def expected(mean: Tensor, variance: Tensor) -> Tensor:
        return (likelihood.expected_log_prob(Beliefs(y, mean.mT, variance.mT, records)) @ weights)[..., None, None]

    state = [least, x.new_zeros(()), prior_mean, prior_variance, expected(prior_mean, prior_variance)]
    share = x.new_ones(())
    for _ in range(_SITE_STEPS):
        precision, shift, mean, variance, before = state
        slope, curvature = (weights * part.mT for part in likelihood.newton(Beliefs(y, mean.mT, variance.mT, records)))
        curvature = torch.maximum(curvature, least)
        precision = (1 - share) * precision + share * curvature
        shift = (1 - share) * shift + share * (slope + curvature * (mean - prior_mean))
        scaled = precision.sqrt()[..., None] * covariance
        factor = linalg.Factor(linalg.cholesky(identity + scaled * precision.sqrt()[..., None, :])[0])
        reduction = factor.solve(scaled)
        change = (covariance @ shift[..., None] - reduction.mT @ (reduction @ shift[..., None]))[..., 0]
        mean, variance = prior_mean + change, floored(prior_variance - reduction.square().sum(-2), prior_variance)
        divergence = factor.diagonal.log() + (change * (shift - precision * change) - precision * variance) / 2
        bound = expected(mean, variance) - divergence.sum((-2, -1), keepdim=True)
        overshot = bound < before - _OVERSHOOT
        state = [
            old.where(overshot, new) for old, new in zip(state, (precision, shift, mean, variance, bound), strict=True)
        ]
        share = torch.where(overshot, share / 3, (1.5 * share).clamp_max(likelihood.damping))
    return torch.broadcast_tensors(prior_mean + state[1] / state[0], 1 / state[0])
