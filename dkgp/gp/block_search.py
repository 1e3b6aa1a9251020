"""Fitting hyperparameters to Vecchia's likelihood: where to start, and when to find the neighbours again."""

import math

import gpytorch
import torch
from torch import Tensor

from dkgp.data.replicates import Replicates
from dkgp.gp.exact import ExactGP
from dkgp.gp.vecchia import VecchiaObjective
from dkgp.kernels.adaptation import Lengthscale
from dkgp.kernels.evaluation import terms
from dkgp.neighbors.metric import metrics
from dkgp.neighbors.ordering import Blocks, ordered_blocks
from dkgp.training import Run, minimize
from dkgp.training.run import Stop

_MOST_ROUNDS = 3
# Neighbours are found again if a coordinate's part in the metric has changed by this factor.
_CHANGE = 1.6
# The scan tries lengthscales in steps of this factor, each with these multiples of the first noise variance.
_STEP, _NOISES = 4.0, (1.0, 0.02)
_FEWEST_BLOCKS = 16
_ROUGH_SLACK = 5.0


class BlockSearch(torch.nn.Module):
    """An `ExactGP` as `dkgp.train` fits it to a sample of Vecchia's conditionals, which keep the data's full density.

    Its data is the tensors of a `Replicates`.

    Args:
        model: The hyperparameters, which are changed in place.
        learned: Whether the rows' noise is the model's, and is not known.
        neighbors: The number that a block is conditioned on.
        entries: About how many kernel entries the sample has.
        scan: Whether to start from the best of a range of lengthscales. That is done even if no time is left.
        rough: Whether the fit is only a start, and may end early.

    Attributes:
        first_blocks: If set, the sample with which to begin.
    """

    def __init__(
        self, model: ExactGP, learned: bool, neighbors: int, entries: float, scan: bool = False, rough: bool = False
    ) -> None:
        super().__init__()
        self.model, self.learned, self.neighbors, self.scan = model, learned, neighbors, scan
        self.first_blocks: Blocks | None = None
        self.slack = _ROUGH_SLACK if rough else 1.0
        self.most = max(_FEWEST_BLOCKS, int(entries / (1.5 * neighbors) ** 2))

    def blocks(self, x: Tensor, seed: int) -> Blocks:
        """Return the sample of blocks, in the kernel's present metric."""
        return ordered_blocks(metrics(self.model.kernel, x), x, self.neighbors, seed, self.most)

    def loss(self, *data: Tensor) -> Tensor:
        """Return the loss at the present hyperparameters."""
        return VecchiaObjective(self.model, Replicates(*data), self.learned, self.blocks(data[0], 0)).loss()

    def search(self, run: Run, *data: Tensor) -> Stop:
        """Descend by L-BFGS, again with new neighbours while the metric moves, and say why that ended."""
        rows, setting_up = Replicates(*data), 0.0
        stopped: Stop = "converged"
        for turn in range(_MOST_ROUNDS):
            scans = self.scan and not turn and run.max_iter != 0
            if not scans and (limit := run.spent(2 * setting_up)):
                return stopped if turn else limit
            began, before = run.seconds, self._shape(rows.x)
            blocks = (not turn and self.first_blocks) or self.blocks(rows.x, run.seed)
            objective = VecchiaObjective(self.model, rows, self.learned, blocks)
            setting_up = run.seconds - began
            objective.tolerance *= self.slack
            if scans:
                _scan(objective, self.model, len(rows.x) ** (1 / min(len(before), rows.x.shape[1])))
            stopped, after = minimize(objective, run).stopped, self._shape(rows.x)
            matters = torch.maximum(before, after) > 0.15
            moved = ((after / before).log()[matters].abs() > math.log(_CHANGE)).any()
            if stopped in ("diverged", "max_iter", "max_time") or not moved:
                break
        return stopped

    @torch.no_grad()
    def _shape(self, x: Tensor) -> Tensor:
        """Return the spread of each coordinate of the first metric, as a share of the widest."""
        spread = metrics(self.model.kernel, x)[0](x[:: 1 + len(x) // 256]).std(0, correction=0)
        return spread / spread.max()


def finest(model: ExactGP) -> Lengthscale | None:
    """Return the lengthscale that should take the finest detail: that of the roughest term, or of the last."""
    free = [one for one in model.hints.lengthscales if one.kernel.raw_lengthscale.requires_grad]
    cyclic = {part for term in terms(model.kernel) if _is_periodic(term) for part in term.modules()}

    def rank(one: Lengthscale) -> tuple[bool, bool, float]:
        return one.kernel in cyclic, one.given, getattr(one.kernel, "nu", math.inf)

    return min(reversed(free), key=rank, default=None)


def _is_periodic(kernel: gpytorch.kernels.Kernel) -> bool:
    return any(hasattr(part, "period_length") for part in kernel.modules())


@torch.no_grad()
def _scan(objective: VecchiaObjective, model: ExactGP, rows_across: float) -> None:
    """Move to the best lengthscale between the data's extent and its spacing.

    A descent from a long one can end by calling the detail noise, and never see the better optimum.
    """
    if (lengthscale := finest(model)) is None or lengthscale.given:
        return
    origin, found = objective.get(), list[tuple[float, int, Tensor]]()
    for step in range(1 + max(1, math.ceil(math.log(rows_across / 3, _STEP)))):
        for noise in _NOISES if objective.learned_noise else _NOISES[:1]:
            objective.set(origin)
            lengthscale.restart(_STEP**-step)
            model.likelihood.raw_variances.add_(math.log(noise))
            found.append((objective.value(), len(found), objective.get()))
    objective.set(min(found)[2])
