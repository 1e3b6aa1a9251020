"""The summed evidence of tasks, as a loss (Patacchiola et al. 2020; Wistuba & Grabocka 2021).

Each task's covariance has a scale of its own, which is integrated out, so a task is a Student-t process (Shah, Wilson &
Ghahramani 2014). Otherwise the tasks with the largest values would decide everything.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp.kernels.evaluation import evaluate
from dkgp.models.deep import backbone
from dkgp.models.transfer.kernel import TaskKernel
from dkgp.models.transfer.tasks import Tasks

# In units of a typical task's variance.
LEAST_NOISE = 1e-6
_FIRST_NOISE = 0.05
# If the degrees of freedom were learned here, they would fall until the flattest tasks decided everything.
USUAL_FREEDOM = 10.0
# Validation tries these multiples of the residual, and allows a task at least this variance in level and amplitude.
_WIDENINGS, _LEAST_LEEWAY = (0.1, 0.3, 1, 3, 10, 30, 100), 0.3
# The networks' average gains more from training than each shows alone, so this many steps earn so many nats a row.
_BONUS, _BONUS_STEPS = 0.2, 300
# The terms that are not linear in the coordinates.
RESIDUAL = "features", "inputs", "noise"
_TASKS_A_STEP, _ROWS_A_STEP, _MOST_ROWS = 8, 384, 48
_HYPERPARAMETER_PACE = 1.5
_WEIGHT_DECAY = 0.01


class Whitened(NamedTuple):
    """Each row's standardised error given its task's earlier rows, and its standard deviation. Padding has 0 and 1."""

    errors: Tensor
    pivots: Tensor
    present: Tensor

    @classmethod
    def of(cls, covariance: Tensor, residuals: Tensor, present: Tensor) -> "Whitened":
        """Factorise the covariances `(b, m, m)` of residuals `(b, m)`, of which those that are not `present` pad."""
        identity = torch.eye(present.shape[-1], dtype=residuals.dtype, device=residuals.device)
        lower = linalg.cholesky(covariance.where(present[:, None] & present[..., None], identity))[0]
        errors = torch.linalg.solve_triangular(lower, (residuals * present)[..., None], upper=False)
        return cls(errors[..., 0], lower.diagonal(dim1=-2, dim2=-1), present)

    def log_evidence(self, freedom: Tensor) -> Tensor:
        """Return each task's log density `(b,)` under the multivariate t with these degrees of `freedom`."""
        count, squares = self.present.sum(-1), self.errors.square().sum(-1)
        constant = ((freedom + count) / 2).lgamma() - (freedom / 2).lgamma() - count / 2 * (math.pi * freedom).log()
        return constant - self.pivots.log().sum(-1) - (freedom + count) / 2 * (squares / freedom).log1p()


class TaskModel(nn.Module):
    """A `TaskKernel` of one network, with the noise. A step draws some rows from each of some tasks.

    Args:
        kernel: The kernel, which is trained in place.
        tasks: All tasks.
        training: The numbers of those to train on.
        generator: The source of the batches.
    """

    warm_up, recoveries, clip = 10, 3, 3.0

    def __init__(self, kernel: TaskKernel, tasks: Tasks, training: Tensor, generator: torch.Generator) -> None:
        super().__init__()
        self.kernel, self._tasks, self._training, self._generator = kernel, tasks, training, generator
        self.log_noise = nn.Parameter(tasks.y.new_tensor(_FIRST_NOISE).log())
        typical = min(_MOST_ROWS, int(tasks.sizes.median()))
        self._count = min(max(_TASKS_A_STEP, _ROWS_A_STEP // typical), max(_TASKS_A_STEP, len(training)))
        self._queue, self._steps = training[:0], 0

    @property
    def rows_a_step(self) -> int:
        """About how many rows a step sees."""
        return round(self._count * self._tasks.sizes.clamp_max(_MOST_ROWS).double().mean().item())

    @property
    def noise(self) -> Tensor:
        """The noise variance."""
        return LEAST_NOISE + self.log_noise.exp()

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the network's weights, which decay, and the hyperparameters, which have further to go."""
        weights = [*self.kernel.views[0].network.parameters(), self.kernel.heads]
        others = [one for one in self.parameters() if not any(one is weight for weight in weights)]
        return [
            {"params": weights, "weight_decay": _WEIGHT_DECAY, "rotate": True},
            {"params": others, "pace": _HYPERPARAMETER_PACE},
        ]

    def loss(self, *_: Tensor) -> Tensor:
        """Return the negative log evidence for each row of the next batch. Tasks take turns in a random order."""
        while len(self._queue) < self._count:
            order = torch.randperm(len(self._training), generator=self._generator)
            self._queue = torch.cat([self._queue, self._training[order]])
        which, self._queue = self._queue[: self._count], self._queue[self._count :]
        self._steps += 1
        backbone.set_mode(self.kernel.views[0].network, True)
        batch = self._tasks.draw(which, _MOST_ROWS, self._generator)
        mean, terms = self.terms(batch.x)
        covariance = sum(terms.values(), mean.new_zeros(()))
        return -_log_evidence(covariance, batch.y - mean, batch.present).sum() / batch.present.sum()

    def validation_loss(self, x: Tensor, y: Tensor, present: Tensor) -> Tensor:
        """Return the same for a `Batch` of held-out tasks, once the intervals are widened as far as suits each.

        A network grows too sure of itself long before it stops learning, and `Confidence` will mend that.
        """
        mean, terms = self.terms(x)
        residual = torch.stack([terms.pop(name) for name in RESIDUAL]).sum(0)
        linear = torch.stack(list(terms.values())).sum(0) + _LEAST_LEEWAY * (1 + mean[:, None] * mean[..., None])
        each = [_log_evidence(linear + factor * residual, y - mean, present) for factor in _WIDENINGS]
        return -torch.stack(each).logsumexp(0).sum() / present.sum() - _BONUS * min(1, self._steps / _BONUS_STEPS)

    def terms(self, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the mean `(b, m)` at x `(b, m, d)`, and the covariances `(b, m, m)` of each term and of the noise."""
        z, base = self.kernel.embed(x), self.kernel.base
        terms = {name: evaluate(base[name], z, z) for name in base.names}
        return z[..., 0], terms | {"noise": torch.diag_embed(self.noise.expand(x.shape[:-1]))}


def _log_evidence(covariance: Tensor, residuals: Tensor, present: Tensor) -> Tensor:
    return Whitened.of(covariance, residuals, present).log_evidence(residuals.new_tensor(USUAL_FREEDOM))
