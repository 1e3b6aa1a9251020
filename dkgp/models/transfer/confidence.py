"""How far to trust a learned prior: the sizes of its terms, as tasks that it was not trained on show them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dkgp.models.transfer.model import LEAST_NOISE, RESIDUAL, USUAL_FREEDOM, TaskModel, Whitened
from dkgp.models.transfer.tasks import Batch

# The widths of the normal priors on the logs of the factors and of the degrees of freedom, and on the mean's weight.
_FACTOR_WIDTH, _FREEDOM_WIDTH, _WEIGHT_WIDTH, _PIVOT_WIDTH = 2.0, 1.0, 0.5, 3.0
# Training may have left a task's level and amplitude to the basis. Their own variances start again from at least this.
LEEWAY = 0.05
# How far the log of the residual's variance is expected to differ between tasks, and how many tasks that counts for.
_USUAL_RESIDUAL_WIDTH, _PRIOR_TASKS = 0.7, 3


class Confidence(nn.Module):
    """A factor for each term and for the noise, the mean's weight and pivot, and how much tasks differ in scale.

    Its loss is the negative log evidence of every held-out task, under the network that did not see it. That is the sum
    of the log densities of each row given the earlier ones, so it scores predictions from few rows. Each task has a
    further factor on its `RESIDUAL` terms. Without it, one flat task would pass for a sign that the mean is useless.

    Args:
        models: The trained networks.
        held_out: For each, a batch of tasks that it did not see. All have one width.
        n_tasks: How many different tasks the batches hold.

    Attributes:
        rows: The terms' covariances, the mean, the targets, and which of those are present.
    """

    clip = 1.0

    def __init__(self, models: Sequence[TaskModel], held_out: Sequence[Batch], n_tasks: int) -> None:
        super().__init__()
        with torch.no_grad():
            means, terms = zip(*(model.terms(one.x) for model, one in zip(models, held_out, strict=True)), strict=True)
        matrices = torch.cat([torch.stack(list(one.values()), 1) for one in terms])
        y, present = torch.cat([one.y for one in held_out]), torch.cat([one.present for one in held_out])
        self.rows, self._n_tasks = (matrices, torch.cat(means), y, present), n_tasks
        self._is_residual = y.new_tensor([name in RESIDUAL for name in terms[0]])
        self.log_factors, self.log_residuals = (nn.Parameter(y.new_zeros(size)) for size in (len(terms[0]), len(y)))
        self.log_scale, self.weight = nn.Parameter(y.new_zeros(())), nn.Parameter(y.new_ones(()))
        self.log_freedom, self.pivot = nn.Parameter(y.new_tensor(USUAL_FREEDOM).log()), nn.Parameter(y.new_zeros(()))

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the logs, and the weight, which has less far to go."""
        logs = [self.log_factors, self.log_residuals, self.log_scale, self.log_freedom, self.pivot]
        return [{"params": logs}, {"params": [self.weight], "pace": 0.2}]

    def whitened(self, alike: bool = False) -> Whitened:
        """Return the errors of the held-out rows. With `alike`, no task has a factor of its own."""
        matrices, mean, y, present = self.rows
        about = mean - self.pivot  # the first term, the amplitude, moves with the pivot
        matrices = torch.cat([LEEWAY * (about[:, None] * about[..., None])[:, None], matrices[:, 1:]], 1)
        logs = self.log_factors + self.log_residuals[:, None] * self._is_residual * (not alike)
        covariance = torch.einsum("bj,bjmn->bmn", logs.exp(), matrices) + torch.diag_embed(LEAST_NOISE + 0 * y)
        return Whitened.of(self.log_scale.exp() * covariance, y - self.weight * mean, present)

    @property
    def residual_width(self) -> Tensor:
        """The standard deviation, over tasks, of the log of the factor on the residual."""
        total = self._n_tasks * self.log_residuals.square().mean() + _PRIOR_TASKS * _USUAL_RESIDUAL_WIDTH**2
        return (total / (self._n_tasks + _PRIOR_TASKS)).sqrt()

    def scales(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation, over tasks, of the log of a factor on all the variances.

        They come from each task's own posterior, which is inverse gamma. The fitted prior's moments would be decided
        by its long upper tail, so they only keep a few similar tasks from promising too much.
        """
        whitened, freedom = self.whitened(), self.log_freedom.exp()
        shapes, rates = (freedom + whitened.present.sum(1)) / 2, (freedom + whitened.errors.square().sum(1)) / 2
        logs = rates.log() - shapes.digamma()
        variance = (logs.var() + shapes.polygamma(1).mean()).maximum((freedom / 2).polygamma(1).clamp_max(1))
        return self.log_scale + logs.mean(), variance.sqrt()

    def loss(self, *_: Tensor) -> Tensor:
        """Return the negative log posterior for each task."""
        evidence = self.whitened().log_evidence(self.log_freedom.exp()).mean()
        freedom = (self.log_freedom - math.log(USUAL_FREEDOM)) / _FREEDOM_WIDTH
        squares = (self.log_factors / _FACTOR_WIDTH).square().sum() + ((self.weight - 1) / _WEIGHT_WIDTH).square()
        squares = squares + (self.pivot / _PIVOT_WIDTH).square()
        of_residuals = (self._n_tasks + _PRIOR_TASKS) * self.residual_width.log()  # their width is integrated out
        return ((squares + freedom.square()) / 2 + of_residuals) / self._n_tasks - evidence
