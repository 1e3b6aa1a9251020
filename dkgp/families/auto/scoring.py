"""From a member's held-out predictions to its calibration and its scores."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from dkgp.data import Dataset
from dkgp.families.auto.members import Trial
from dkgp.families.auto.plan import Plan
from dkgp.families.auto.stacking import argmin
from dkgp.posteriors import Rescaled
from dkgp.posteriors.tails import Tailed, WithTails
from dkgp.predictive import GaussianPredictive
from dkgp.predictive.mapped import Mapped, stretched
from dkgp.solvers import FitResult
from dkgp.training import FitContext

# The chance that Gaussian errors of one size are taken for anything else.
_LEVEL = 0.05
# The priors on the tails: the centres and the widths for the scale's logarithm, the weight's logit, and the skew.
_CENTERS, _WIDTHS = [0.0, -0.7, 0.0], [0.5, 0.7, 0.5]
# Rescaling counts the held-out rows against this many that ask for no change.
_PSEUDO_COUNT = 4.0


@torch.no_grad()
def looks_plain(result: FitResult, rows: Dataset) -> bool:
    """Return whether a GP's leave-one-out errors look Gaussian, and unrelated in size to any column or to the mean."""
    left_out = result.posterior.left_out(*rows[:3])
    errors = ((rows.y - left_out.mean) / left_out.std).cpu().numpy()
    columns = torch.column_stack([left_out.mean, rows.x])
    ranks = stats.rankdata(columns[:, (columns != columns[0]).any(0)].cpu().numpy(), axis=0)
    if errors.std() < 1e-9 or not ranks.size:
        return True
    sizes = np.array([stats.pearsonr(one, abs(errors)).pvalue for one in ranks.T])
    return bool(min(stats.shapiro(errors).pvalue, sizes[0], sizes.min() * len(sizes)) > _LEVEL / 3)


@dataclass(frozen=True, eq=False)
class Scored:
    """A member, calibrated on the n held-out rows.

    Attributes:
        trial: The member before calibration.
        log_densities: Those of the rows, `(n,)`.
        errors: A regression's targets less its means, `(n,)`.
        levels: Its distribution function at the targets, `(n,)`.
        shape: The shape `(3,)` of its tails; or one factor `()` on its standard deviations; or `None` for no change.
    """

    trial: Trial
    log_densities: Tensor
    errors: Tensor | None = None
    levels: Tensor | None = None
    shape: Tensor | None = None

    @classmethod
    def of(cls, trial: Trial, plan: Plan, is_trusted: bool) -> Self:
        """Calibrate and score a member. One that `is_trusted` is calibrated only if the plan's errors are not plain."""
        pairs = list(zip(trial.held_out, plan.scored, strict=True))
        if plan.likelihood.is_classifier:
            return cls(trial, torch.cat([dist.log_prob(rows.y) for (dist, _), rows in pairs]).clamp_min(-30))
        standard = [((warp.inward(rows.y) if warp else rows.y) - dist.mean) / dist.std for (dist, warp), rows in pairs]
        errors, weights = torch.cat(standard), plan.scored_weights
        if not errors.isfinite().all():
            raise FloatingPointError("its held-out predictions were not finite")
        factor = ((weights @ errors.square() + _PSEUDO_COUNT) / (weights.sum() + _PSEUDO_COUNT)).sqrt()
        return cls._shaped(trial, plan, (None if is_trusted else factor) if plan.is_plain else _tails(errors, weights))

    @classmethod
    @torch.no_grad()
    def _shaped(cls, trial: Trial, plan: Plan, shape: Tensor | None) -> Self:
        each = []
        for (dist, warp), rows in zip(trial.held_out, plan.scored, strict=True):
            if shape is not None:
                dist = WithTails(dist, shape) if shape.ndim else stretched(dist, shape)
            dist = Mapped(dist, warp) if warp else dist
            each.append(torch.stack([dist.log_prob(rows.y), rows.y - dist.mean, dist.cdf(rows.y)]))
        log_densities, errors, levels = torch.cat(each, 1)
        return cls(trial, log_densities, errors, levels, shape)

    def narrowed(self, factor: float, plan: Plan) -> Self:
        """Return the member with its errors multiplied by a factor, if it has been given tails."""
        if self.shape is None or not self.shape.ndim:
            return self
        return self._shaped(self.trial, plan, self.shape * self.shape.new_tensor([factor, 1, 1]))

    def finished(self, plan: Plan, context: FitContext) -> FitResult:
        """Return the member's fit to all rows, calibrated and in the caller's units."""
        result, warp = self.trial.finish(context), self.trial.warp
        posterior, evidence = result.posterior, result.log_evidence
        if self.shape is not None:
            posterior = (Tailed if self.shape.ndim else Rescaled)(posterior, self.shape)
        if warp:
            posterior = warp.before(posterior, jacobian := warp.log_jacobian(plan.rows.y, plan.rows.weights, None))
            evidence += jacobian
        return replace(result, posterior=posterior, log_evidence=evidence)


def _tails(errors: Tensor, weights: Tensor) -> Tensor:
    """Return the most probable shape of `Tailed`, given standardised errors."""
    unit = GaussianPredictive(torch.zeros_like(errors), torch.ones_like(errors))

    def shape(raw: Tensor) -> Tensor:
        return torch.stack([raw[0].exp(), raw[1].sigmoid(), raw[2]])

    def loss(raw: Tensor) -> Tensor:
        penalty = ((raw - raw.new_tensor(_CENTERS)) / raw.new_tensor(_WIDTHS)).square().sum() / 2
        return (penalty - weights @ WithTails(unit, shape(raw)).log_prob(errors)) / weights.sum()

    return shape(argmin(loss, errors.new_tensor(_CENTERS)))
