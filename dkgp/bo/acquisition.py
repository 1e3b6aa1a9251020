"""Choosing and building BoTorch's acquisition function: LogEI, qLogNEI, qLogNEHVI or the probability of feasibility.

It sees points as codes (see `space`), and outcomes standardised and signed so that larger is better.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from botorch.acquisition import LinearMCObjective, analytic, qLogNoisyExpectedImprovement
from botorch.acquisition.multi_objective import logei
from botorch.acquisition.multi_objective.objective import IdentityMCMultiOutputObjective
from botorch.sampling import SobolQMCNormalSampler
from torch import Tensor

from dkgp import linalg
from dkgp._checks import trusting
from dkgp._native.builder import may_compile
from dkgp._state import redirected
from dkgp.bo.adapter import Block, BotorchModel
from dkgp.bo.evaluations import Evaluation, pareto_front
from dkgp.bo.space import Space
from dkgp.bo.surrogates import Surrogates, encoding
from dkgp.kernels.summary import location_and_scale

_DRAWS, _HYPERVOLUME_DRAWS = 128, 64
# A point counts as safe where the failure model's mean is below this, a margin from its boundary at 0.
_SAFE = -0.5
# The reference point lies this share of each objective's spread beyond the front's worst value.
_MARGIN = 0.2
_REFERENCE_POINTS = 256
# Values count as noisy if the noise's standard deviation is above this share of theirs.
_NOISY = 0.05


class Acquisition:
    """The acquisition function for one call of `ask`. Codes are on the CPU, and BoTorch works on the models' device.

    Args:
        signs: +1 for each objective to maximise, and −1 for each to minimise.
        reference: The hypervolume's reference point in raw units, if the caller gave one.

    Attributes:
        most_baseline: If set, the baseline of qLogNEI or qLogNEHVI has only this many of the best evaluations.
    """

    most_baseline: int | None = None

    def __init__(
        self,
        fits: Surrogates,
        space: Space,
        history: Sequence[Evaluation],
        signs: Sequence[int],
        reference: Sequence[float] | None,
    ) -> None:
        good, self._count = [one for one in history if not one.failed], len(signs)
        outcomes = torch.tensor([one.outcomes for one in good], dtype=torch.float64)
        center, scale, _ = location_and_scale(outcomes, outcomes.new_ones(len(good)))
        center[self._count :] = 0
        scale[: self._count] *= scale.new_tensor(signs)
        failed, blocks = space.codes([one.point for one in history if one.failed]), []
        for model, *units in zip(fits.models, center.tolist(), scale.tolist(), strict=True):
            posterior, inputs = model.posterior_, encoding(model, space)
            if len(failed):  # remove the variance at failed points, or it would attract the search back
                posterior = posterior.condition_on(x := inputs(failed), posterior(x).quantile(0.5))
            blocks.append(Block(posterior, inputs, *units))
        if fits.failures is not None:
            blocks.append(Block(fits.failures.posterior_, encoding(fits.failures, space), _SAFE))
        self._device = blocks[0].posterior.device
        self._model, self._failures = BotorchModel(blocks), None if fits.failures is None else blocks[-1]
        self._seen, feasible = space.codes([one.point for one in good]), np.array([one.feasible for one in good])
        self._gains = self._model.posterior(self._seen[:, None]).mean[:, 0, : self._count].cpu()
        self._feasible, self._space = torch.from_numpy(feasible), space
        self._penalized = self._gains - 1e6 * ~self._feasible[:, None]  # so that infeasible evaluations rank last
        center, scale = center[: self._count], scale[: self._count]
        self._reference = None if reference is None else (scale.new_tensor(reference) - center) / scale

    def is_safe(self, codes: Tensor) -> Tensor:
        """Which points the failure model expects, by a margin, to succeed."""
        if self._failures is None:
            return torch.ones(len(codes), dtype=torch.bool)
        posterior, points = self._failures.posterior, self._failures.points
        width = posterior.input_shape.numel()
        return linalg.pointwise(lambda part: posterior.mean(points(part)).cpu(), codes, width=width, core=1) < _SAFE

    def function(self, pending: Tensor) -> Callable[[Tensor], Tensor]:
        """A function from `(n, 1, dimensions)` to scores `(n,)`, given the points that await results."""
        scores = self._chosen(pending.to(self._device)).to(self._device)
        # Where a draw has no feasible point, qLogNEI bounds the objective from below, at random points.
        draws = isinstance(scores, qLogNoisyExpectedImprovement) and self._model.num_outputs > 1

        def score(codes: Tensor) -> Tensor:
            with trusting(), redirected() if draws else nullcontext():  # an ascent passes between whole numbers
                return scores(codes.to(self._device)).cpu()

        # Each point is compared with every cell of the front's decomposition, or drawn together with the baseline.
        cells, baseline = getattr(scores, "cell_lower_bounds", pending[:0]), getattr(scores, "X_baseline", pending)
        width = max(cells.numel(), (1 + len(baseline)) * (_DRAWS + len(baseline)) * self._model.num_outputs) // 4
        return lambda codes: linalg.pointwise(score, codes, width=width, core=2)

    def _chosen(self, pending: Tensor) -> Any:
        model, limits = self._model, dict.fromkeys(range(self._count, self._model.num_outputs), (None, 0.0))
        if not len(pending) and not self._feasible.any():
            return analytic.LogProbabilityOfFeasibility(model, limits)
        if not len(pending) and self._count == 1 and not self._is_noisy:
            return self._analytic(limits)
        options: dict[str, Any] = {
            "X_baseline": self._baseline(len(pending)).to(self._device),
            "X_pending": pending if len(pending) else None,
            "constraints": [itemgetter((..., i)) for i in limits] or None,
            "eta": 1e-2,
            "prune_baseline": True,
        }
        if self._count == 1:
            first = LinearMCObjective(torch.eye(model.num_outputs, dtype=torch.float64, device=self._device)[0])
            sampler = SobolQMCNormalSampler(torch.Size([_DRAWS]))
            return qLogNoisyExpectedImprovement(model, sampler=sampler, objective=first, **options)
        objective = IdentityMCMultiOutputObjective(list(range(self._count))).to(self._device)
        sampler = SobolQMCNormalSampler(torch.Size([_HYPERVOLUME_DRAWS]))
        if not may_compile():
            logei._load_attempted = True  # BoTorch has no public switch for its C++ extension
        return logei.qLogNoisyExpectedHypervolumeImprovement(
            model, self._reference_point().to(self._device), sampler=sampler, objective=objective, **options
        )

    def _baseline(self, n_pending: int) -> Tensor:
        """The codes of `X_baseline`: all evaluations, or the best ones if a Sobol sampler has too few dimensions.

        BoTorch would otherwise turn to a sampler that seeds torch's global generator.
        """
        most = max(1, torch.quasirandom.SobolEngine.MAXDIM // self._model.num_outputs - n_pending - 1)
        if len(self._seen) <= (most := min(most, self.most_baseline or most)):
            return self._seen
        rank = self._penalized.sum(1) + 1e3 * torch.from_numpy(pareto_front(self._penalized.numpy()))
        return self._seen[rank.argsort(descending=True, stable=True)[:most]]

    @property
    def _is_noisy(self) -> bool:
        """Whether the noise is large enough that analytic EI would keep resampling near the incumbent."""
        reading, function = (self._model.posterior(self.incumbents[:1], [0], noise).variance for noise in (True, False))
        return bool(reading - function > _NOISY**2)

    def _analytic(self, limits: dict[int, Any]) -> Any:
        """Analytic LogEI over the best posterior mean, since the best observed value is biased by noise."""
        best = self._gains[self._feasible].max()
        if limits:
            return analytic.LogConstrainedExpectedImprovement(self._model, best, 0, limits)
        return analytic.LogExpectedImprovement(self._model, best)

    @property
    def incumbents(self) -> Tensor:
        """The codes of the incumbents: the three best evaluations by posterior mean, or the Pareto front."""
        if self._count > 1:
            return self._seen[pareto_front(self._penalized.numpy())]
        return self._seen[self._penalized[:, 0].argsort(descending=True, stable=True)[:3]]

    def _reference_point(self) -> Tensor:
        """The hypervolume's reference point: the caller's, or a little beyond the front of the posterior means."""
        if self._reference is not None:
            return self._reference
        design = torch.quasirandom.SobolEngine(len(self._space.kinds)).draw(_REFERENCE_POINTS, dtype=torch.float64)
        means = self._model.posterior(self._space.spread(design)[:, None]).mean[:, 0].cpu()
        expected = means[(means[:, self._count :] <= 0).all(1), : self._count]
        gains = torch.cat([self._gains[self._feasible] if self._feasible.any() else self._gains, expected])
        front = gains[pareto_front(gains.numpy())]
        return front.amin(0) - _MARGIN * (front.amax(0) - front.amin(0)).clamp_min(1)
