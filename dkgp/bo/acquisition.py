"""The acquisition function: log expected hypervolume improvement, which for one objective is log expected improvement.

Outcomes are independent, so over each box that the front leaves open it is a product of one-dimensional expectations.
A pending or failed point is believed to have its predicted value (Ginsbourger et al. 2010).
"""

import math
from collections.abc import Sequence

import torch
from botorch.acquisition.multi_objective.utils import get_default_partitioning_alpha
from botorch.utils.multi_objective import box_decompositions as boxes
from torch import Tensor

from dkgp import linalg
from dkgp.bo import improvement
from dkgp.bo.beliefs import Belief
from dkgp.bo.evaluations import Evaluation
from dkgp.bo.goals import Direction, Target, pareto_front
from dkgp.bo.region import Region
from dkgp.bo.surrogates import Beliefs

# A point counts as safe where the failure model's mean is below this, a margin from its boundary at 0.
_SAFE = -0.5
# The reference point lies this share of each objective's spread beyond the front's worst value.
_MARGIN = 0.2
_INCUMBENTS, _REFERENCE_POINTS = 3, 256
# Noise with a smaller variance than this is ignored.
_NO_NOISE = 1e-5


class Acquisition:
    """The acquisition function of one call of `ask`. `believe` tells it of each point that awaits its result.

    Args:
        beliefs: The surrogates. An outcome that has none yet is left out.
        region: Where suggestions may lie. Only results there are to be improved on, if there are any.
        history: The results.
        directions: Those of the objectives.
        reference: The hypervolume's reference point in the caller's units, if the caller gave one.
        generator: The source of randomness.

    Attributes:
        incumbents: The codes of the best few results by their posterior means, or of the Pareto front.
    """

    def __init__(
        self,
        beliefs: Beliefs,
        region: Region,
        history: Sequence[Evaluation],
        directions: Sequence[Direction],
        reference: Sequence[float] | None,
        generator: torch.Generator,
    ) -> None:
        count, here = len(directions), region.space.each("codes_of", region.values[None])[0]
        kept = [i for i, one in enumerate(beliefs.outcomes) if one is not None]
        self.beliefs: list[Belief] = [one for one in beliefs.outcomes if one is not None]
        aims = [directions[i] for i in kept if i < count]
        pairs = zip(self.beliefs, aims, strict=False)
        self._targets = [one.modelled(aim.value, here) if isinstance(aim, Target) else None for one, aim in pairs]
        self._limits = [one.modelled(0.0, here) for one in self.beliefs[len(aims) :]]
        self._region, self._failures = region, beliefs.failures
        self._labelled = beliefs.failed, beliefs.succeeded
        self._safe = self._failures.modelled(_SAFE, here) if self._failures else 0.0

        seen, gains, feasible = self._baseline([one for one in history if not one.failed], generator)
        ranked = gains - 1e6 * ~feasible[:, None]
        self._front = gains[feasible]
        if len(aims) <= 1:
            self.incumbents = seen[ranked[:, 0].argsort(descending=True, stable=True)[:_INCUMBENTS]]
        else:
            self.incumbents = seen[pareto_front(ranked.numpy())]
            if reference is None:
                self._reference = self._beyond_front(gains[feasible] if feasible.any() else gains, generator)
            else:
                given = [
                    one.modelled(reference[i], here) for one, i in zip(self.beliefs, kept, strict=True) if i < count
                ]
                self._reference = self._as_gains(gains.new_tensor([given]))[0]
        self._condition(beliefs.failed)
        self._set_boxes()

    def _baseline(self, good: list[Evaluation], generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """The codes of the results to improve on, their gains, and which of them meet the constraints."""
        region, points = self._region, [one.point for one in good]
        if not good:  # a pretrained surrogate's predictions across the region stand in
            seen = region.sample(_REFERENCE_POINTS, generator)
            return seen, *self._gains(seen)
        seen, is_inside = region.space.codes(points), region.nearly_contains(points)
        if not is_inside.any():  # they are of other tasks or settings, so their predictions for these stand in
            seen, kept = region.repaired(seen)
            seen = seen[kept] if kept.any() else region.sample(len(seen), generator)
            return seen, *self._gains(seen)
        gains, expected = self._gains(seen)
        limits = seen.new_tensor([one.constraints for one in good])
        feasible = (limits <= 0).all(1) | (expected & ~(limits > 0).any(1))  # some may not have been measured
        if not self._limits and not feasible[is_inside].any():  # no model says yet where the constraints are met
            feasible = is_inside
        return seen[is_inside], gains[is_inside], feasible[is_inside]

    def _beyond_front(self, gains: Tensor, generator: torch.Generator) -> Tensor:
        """A reference point a little beyond the front of these gains and of those predicted across the region."""
        others, expected = self._gains(self._region.sample(_REFERENCE_POINTS, generator))
        gains = torch.cat([gains, others[expected]])
        front = gains[pareto_front(gains.numpy())]
        return front.amin(0) - _MARGIN * (front.amax(0) - front.amin(0)).clamp_min(1)

    def believe(self, codes: Tensor) -> None:
        """Take it that these points will have their predicted values."""
        if len(codes):
            gains, feasible = self._gains(codes)
            counts = feasible & self._region.nearly_contains(self._region.space.points(codes))
            self._front = torch.cat([self._front, gains[counts]])
            self._condition(codes)
            self._set_boxes()

    def is_safe(self, codes: Tensor) -> Tensor:
        """Which points the failure model expects, by a margin, to succeed, and whose nearest result did."""
        if self._failures is None or not len(self._labelled[1]):
            return torch.ones(len(codes), dtype=torch.bool)
        to_failure, to_success = (self._region.space.distances_to_nearest(codes, one) for one in self._labelled)
        return (self._failures.mean(codes) > self._safe) & (to_success < to_failure)

    def __call__(self, codes: Tensor) -> Tensor:
        """The scores `(n,)` of codes, up to a constant, in bounded memory."""
        width = max(one.width for one in self.beliefs) + sum(
            200 * len(cuts) + 4 * len(places) for cuts, places in self._boxes
        )
        return linalg.pointwise(self._scores, codes, width=width // 4, core=1)

    def _scores(self, codes: Tensor) -> Tensor:
        total, volumes, count = codes.new_zeros(len(codes)), codes.new_zeros(()), len(self._targets)
        for belief, target, (cuts, places) in zip(self.beliefs, self._targets, self._boxes, strict=False):
            mean, variance = (part[..., None] for part in belief.moments(codes))
            if target is None:
                logs = improvement.log_excess(mean, variance, cuts)
            else:
                logs = improvement.log_excess_near(mean, variance, target, cuts)
            logs = logs.logsumexp(0)
            if count > 1:  # the excess over a box's floor, less that over its ceiling
                floors, ceilings = torch.nn.functional.pad(logs, (0, 1), value=-math.inf)[:, places].unbind(-1)
                logs = floors + (-(ceilings - floors).clamp_max(-1e-12).expm1()).log()
            volumes = volumes + logs
            if belief.noise > _NO_NOISE:  # where the function is known, it teaches little (Huang et al. 2006)
                total = total + (-(variance.mean(0)[:, 0] / belief.noise).log1p().mul(-0.5).expm1()).log() / count
        if self._boxes:
            total = total + (volumes.logsumexp(1) if count > 1 else volumes[:, 0])
        limits = list(zip(self.beliefs[count:], self._limits, strict=True))
        for belief, limit in limits + ([(self._failures, self._safe)] if self._failures else []):
            mean, variance = belief.moments(codes)
            total = total + torch.special.log_ndtr((mean - limit) * variance.rsqrt()).logsumexp(0)
        return total

    def _as_gains(self, values: Tensor) -> Tensor:
        columns = zip(values.T, self._targets, strict=False)
        return torch.stack([one if target is None else -(one - target).abs() for one, target in columns], 1)

    def _gains(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The objectives' gains `(n, k)` at their posterior means, and where the constraints' means are met."""
        means = torch.stack([one.mean(codes) for one in self.beliefs], 1)
        return self._as_gains(means), (means[:, len(self._targets) :] >= means.new_tensor(self._limits)).all(1)

    def _condition(self, codes: Tensor) -> None:
        if len(codes):
            self.beliefs = [one.believing(codes, one.mean(codes)) for one in self.beliefs]

    def _set_boxes(self) -> None:
        """For each objective, the cuts between boxes and each box's floor and ceiling among them.

        Until some point is feasible there are none, and the score is the probability of feasibility.
        """
        self._boxes: list[tuple[Tensor, Tensor]] = []
        if not len(self._front):
            return
        self._front = front = self._front[pareto_front(self._front.numpy())]
        if front.shape[1] == 1:
            self._boxes = [(front[0], torch.zeros(1, dtype=torch.long))]
            return
        if alpha := get_default_partitioning_alpha(front.shape[1]):
            cells = boxes.NondominatedPartitioning(self._reference, front, alpha).get_hypercell_bounds()
        else:
            cells = boxes.FastNondominatedPartitioning(self._reference, front).get_hypercell_bounds()
        for ends in cells.permute(2, 1, 0):
            cuts = ends[ends.isfinite()].unique()
            self._boxes.append((cuts, torch.bucketize(ends.contiguous(), cuts)))
