"""The posterior of a deep kernel process: a GP on each draw of the hidden layers, and their mixture."""

import math
from functools import cache
from typing import Any, Self

import gpytorch
import torch
from torch import Tensor
from torch.nn.functional import pad

from dkgp import linalg
from dkgp.kernels.features import nearby
from dkgp.kernels.gram_form import between
from dkgp.likelihoods import Beliefs
from dkgp.models.processes.draws import HiddenDraws
from dkgp.models.processes.extension import further_points
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.inducing import Inducing
from dkgp.posteriors.mixture import ROWS_AT_ONCE, Reweighted, log_evidence
from dkgp.posteriors.paths import draw
from dkgp.posteriors.process import Conditioned, Prior, prior_of
from dkgp.predictive import GaussianPredictive, Predictive, SamplePaths
from dkgp.predictive.ensemble import ClassEnsemble, Ensemble, pick, take
from dkgp.predictive.limits import for_each, require_path_values, require_paths, require_prediction

_CHUNK_ENTRIES, _LEAST_CHUNK = 2**20, 4096
# The components of a larger prediction are not kept, but worked out again if they are needed.
_MOST_KEPT = 2**21


class RowPrior(Prior):
    """A prior over a hidden layer's feature rows, which computes cross-covariances in the quicker Gram form."""

    def covariance(self, known: Tensor, query: Tensor) -> Tensor:
        return super().covariance(known, query) if known is query else between(self.kernel, query, known).mT


class InducingDraws(Inducing):
    """An `Inducing` process with an entry of the batch for each draw of the hidden layers."""

    def absorb(self, x: Tensor, y: Tensor, noise: Tensor) -> "InducingDraws":
        """Fold in rows, some of which become points. Earlier rows say nothing of those points' new features."""
        phi = self._lower.solve(self.parent.covariance(self.points, x))
        index, features, corner = further_points(self.parent, x, phi, noise)
        points, more = linalg.concatenate([self.points, x[:, index]], -2, core=2), len(index)
        lower = linalg.concatenate(
            [pad(self._lower.corner, (0, more)), torch.cat([phi[..., index].mT, corner], -1)], -2, 2
        )
        precision = pad(self._root.corner @ self._root.corner.mT, (0, more, 0, more))
        precision.diagonal(dim1=-2, dim2=-1)[..., phi.shape[-2] :] = 1
        phi, prior = torch.cat([phi, features], -2), self.parent.moments(x)[1]
        scaled = phi / (noise + (prior - phi.square().sum(-2)).clamp_min(0) + 1e-10 * prior)[..., None, :]
        shift = pad(self.shift, (0, more)) + (scaled @ (y - self.parent.mean(x))[..., None])[..., 0]
        return InducingDraws(self.parent, points, lower, linalg.cholesky(precision + scaled @ phi.mT)[0], shift)


def _recorded_evidence(given: Any, x: Tensor, y: Tensor, records: Any, weights: Tensor) -> Tensor:
    """Return `log_evidence` for rows with an exposure or censoring: the weighted sum of each one's own."""
    mean, variance = (part[..., 0] for part in given.latent_moments(x))
    y, mean, variance, records = torch.broadcast_tensors(y, mean, variance, records)
    flat = Beliefs(y.flatten(), mean.reshape(-1, 1), variance.reshape(-1, 1), records.flatten())
    return given._likelihood.log_densities(flat).view(y.shape).clamp_min(-700) @ weights


class ProcessPosterior(Reweighted):
    """A mixture with a component for each of n fixed draws of the hidden layers.

    `condition_on` updates each component's GP, and the weights by a tempered Bayes' rule. It draws no new layers.

    Args:
        draws: The draws of the hidden layers, which are kept as `draws`.
        given: The GP on the last hidden layer, whose last batch dimension is the draws.
        evidence: The log density `(..., n)` under each draw of the rows that `condition_on` has added.
        added: The total weight of those rows.
    """

    output_shape = torch.Size()

    @torch.inference_mode(False)
    def __init__(self, draws: HiddenDraws, given: GPPosterior, evidence: Tensor | None = None, added: float = 0.0):
        self.draws, self._given, self._added, self._link = draws, given, added, given._link
        self.input_shape, self.batch_shape, self.device = draws.inputs.unit.shape, given.batch_shape[:-1], given.device
        self._evidence = draws.inputs.unit.new_zeros(draws.count) if evidence is None else evidence
        self._functions = math.ceil(given._functions * math.sqrt(draws.count))  # each draw has a covariance

    @property
    def effective_draws(self) -> float:
        """The effective sample size of the draws' weights; the least over the batch."""
        return 1 / self.weights.square().sum(-1).max().item()

    @property
    def kernel(self) -> gpytorch.kernels.Kernel:
        """The first function's kernel on the last hidden layer."""
        return prior_of(self._given._processes[0]).kernel

    @property
    def jitter(self) -> float:
        """The largest jitter that was added to any row's noise variance so that an exact factorisation succeeds."""
        process = self._given._processes[0]
        return process.jitter.max().item() if isinstance(process, Conditioned) else 0.0

    def gram_matrices(self, x: Any) -> Tensor:
        """Return each hidden layer's Gram matrix at points `x` `(m, d)` under each draw, as `(layers, n, m, m)`."""
        x = self._points(x)
        if x.ndim > 2:
            raise ValueError(f"x has shape {tuple(x.shape)}, but must be one set of points, (m, {x.shape[-1]}).")
        shape = (len(self.draws.layers), self.draws.count, len(x), len(x))
        linalg.require_memory(
            16 * math.prod(shape), self.device, f"Gram matrices of shape {shape}", "Ask for fewer rows."
        )
        return torch.stack([rows @ rows.mT for rows in self.draws.each(x)]) if shape[0] else x.new_empty(shape)

    def _in_chunks(self, function: Any, x: Tensor) -> Tensor:
        """Apply a function from `(..., m, d)` to `(..., m, k)` a few points at a time."""
        if not self.batch_shape and x.ndim > 2:
            return self._in_chunks(function, x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        each = self.draws.count * self._batch_and_count(x)[0].numel()
        most = max(_CHUNK_ENTRIES // self._given._processes[0].size, _LEAST_CHUNK) // each
        pieces = (function(x[..., part, :]).movedim(-2, 0) for part in linalg.blocks(x.shape[-2], most))
        return linalg.in_rows(pieces, x.shape[-2]).movedim(0, -2).contiguous()

    def _latents(self, x: Tensor, joint: bool, latent: bool) -> list[GaussianPredictive]:
        """Return the distribution of each latent function under each draw, `(..., n, m)`."""
        if joint:
            return self._given._latents(self.draws(x), joint, latent)

        def moments(points: Tensor) -> Tensor:
            each = self._given._latents(self.draws(points), joint, latent)
            return torch.cat([part.mT for f in each for part in (f.mean, f.variance)], -1)

        batch, count = self._batch_and_count(x)
        require_prediction(batch.numel() * count, 2 * self.draws.count * self._given._functions, self.device)
        parts = self._in_chunks(moments, x).mT.split(self.draws.count, -2)
        return [GaussianPredictive(*pair) for pair in zip(parts[::2], parts[1::2], strict=True)]

    def _mixture(self, x: Tensor, joint: bool, latent: bool) -> Ensemble:
        given, latents, moments = self._given, cache(lambda: self._latents(x, joint, latent)), None
        vector = given._likelihood.n_shown > 1 if latent else given._likelihood.is_classifier
        if not joint and x.shape[:-1].numel() * self.draws.count > _MOST_KEPT:

            def both(points: Tensor) -> Tensor:
                small = self._mixture(points, joint, latent)
                return torch.stack([small.mean, small.variance], -1).flatten(-2 if vector else -1)

            table = self._in_chunks(both, x)
            moments = (table[..., ::2], table[..., 1::2]) if vector else (table[..., 0], table[..., 1])
        return Ensemble(
            lambda: given._seen(x.unsqueeze(-3), latents(), latent),
            lambda index: given._seen(x, [f.entry(index) for f in latents()], latent),
            self._log_weights,
            1 + vector,
            joint,
            moments,
        )

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]:
        mixture = self._mixture(x, joint, latent)
        return ClassEnsemble(mixture) if self._given._likelihood.is_classifier and not latent else mixture

    def _mean(self, x: Tensor) -> Tensor:
        if not self._given._likelihood.is_centered:
            return self._given._likelihood.point_prediction(self._predict(x, False, False))
        process, weights = self._given._processes[0], self.weights[..., None]
        return self._in_chunks(lambda q: (weights * process.mean(self.draws(q))).sum(-2)[..., None], x)[..., 0]

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        given, evidence, likelihood = self._given, self._evidence, self._given._likelihood
        self._require_room(x)
        likelihood.check(y)
        noise = likelihood.noise(x) if noise is None else noise
        for part in linalg.blocks(x.shape[-2], ROWS_AT_ONCE):
            rows, values, counts = self.draws(x[..., part, :]), y[..., None, part], weights[part]
            own = None if noise is None else noise[..., None, part]
            before, given = given, given._condition_on(rows, values, own, counts)
            score = _recorded_evidence if likelihood._reads_records else log_evidence
            evidence = evidence + score(before, rows, values, own, counts)
        return type(self)(self.draws, given, evidence, self._added + weights.sum().item())

    def _require_room(self, x: Tensor) -> None:
        process, (batch, count) = self._given._processes[0], self._batch_and_count(x)
        if isinstance(process, Conditioned) and isinstance(process.parent, Prior):
            size = process.size + count
            linalg.require_memory(
                8 * self.draws.count * size * (3 * size + 3 * min(count, ROWS_AT_ONCE) * batch.numel()),
                self.device,
                f"{self.draws.count} exact GPs on {size:,} rows",
                "Add fewer rows, or refit with inference='variational'.",
            )

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        require_paths(n, 16 * self.batch_shape.numel(), 24 * self.batch_shape.numel(), self.device)
        picks, places = pick(self.weights, n, self.batch_shape, generator)
        shown = self._given._processes[: self._given._likelihood.n_shown]
        each = for_each(lambda process: draw(process, 1 + int(places.max()), generator, (self.draws.count,)), shown)

        def chosen(points: Tensor) -> Tensor:
            rows = self.draws(points)
            values = torch.stack([one.values(rows).movedim(-1, 0) for one in each], -1)
            return take(values, -3, picks, places, values.ndim - 4 - len(self.batch_shape)).movedim(0, -2).flatten(-2)

        def values(x: Tensor) -> Tensor:
            batch, count = self._batch_and_count(x)
            require_path_values(n, batch.numel() * count * len(each), self.device)
            paths = self._in_chunks(chosen, x).unflatten(-1, (n, len(each))).movedim(-2, 0)
            return paths[..., 0] if len(each) == 1 else paths

        return SamplePaths(values, max(one.error for one in each))

    def _arguments(self) -> dict[str, Any]:
        return {"draws": self.draws, "given": self._given, "evidence": self._evidence, "added": self._added}

    def _probe_inputs(self) -> Tensor:
        known = self.draws.inputs.points
        return torch.cat([known[:2], nearby(known, 6, 0.0, torch.Generator().manual_seed(0))])

    def _probe_scale(self, saved: dict[str, Any]) -> Tensor:
        return saved["mean"].max() - saved["mean"].min()
