"""Cross-fitting: a copy of a model's hyperparameters for each fold, trained in step and stopped by the held-out rows.

With hundreds of hyperparameters, the evidence overfits, and leave-one-out scores then flatter the fit. A row that a
copy never trained on scores it fairly. The mean of the copies serves the final GP.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.gp.priors import LogPrior
from dkgp.kernels.adaptation import WeakPrior
from dkgp.training import Run
from dkgp.training.objective import flatten
from dkgp.training.run import Stop

STEPS = 40
# Adam's step, in widths of a parameter's prior up to the second number; and its decay rates, which suit so few steps.
_PACE, _WIDEST, _DECAYS = 0.25, 1.6, (0.7, 0.9)
# The held-out rows are scored every few steps, and training ends after so many scores with no gain.
_FIRST_SCORE, _SCORE_EVERY, _PATIENCE = 6, 3, 3
_MOST_SCORED = 600


class Fold(NamedTuple):
    """The indices of the rows that train one copy, and of those that score it."""

    training: Tensor
    held: Tensor


class FoldModel(torch.nn.Module, ABC):
    """A model that can be cross-fitted.

    Attributes:
        priors: A normal prior on each parameter that is trained. Its width also sets the parameter's pace.
    """

    priors: list[WeakPrior]

    @abstractmethod
    def evidence(self, rows: Dataset, held: Dataset | None) -> tuple[Tensor, Any]:
        """Return the negative log evidence of some rows; and, if there are `held` rows, what `score` needs of them."""

    @staticmethod
    @abstractmethod
    def score(each: list[Any]) -> float:
        """Return the log predictive density of the held-out rows of all folds."""


class CrossFit(torch.nn.Module):
    """A copy of a model for each fold. `dkgp.train` fits them, through `search`."""

    def __init__(self, model: FoldModel, folds: Sequence[Fold]) -> None:
        super().__init__()
        self.models: Any = torch.nn.ModuleList(copy.deepcopy(model) for _ in folds)
        self.folds = folds

    def loss(self, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """Return the copies' negative log evidences on their own rows, less their log priors."""
        return self._evaluated(Dataset(x, y, weights, None), scored=False)[0]

    def _evaluated(self, rows: Dataset, scored: bool) -> tuple[Tensor, float]:
        total, each = rows.x.new_zeros(()), []
        for model, fold in zip(self.models, self.folds, strict=True):
            held = rows.take(fold.held[:_MOST_SCORED]) if scored else None
            loss, found = model.evidence(rows.take(fold.training), held)
            total = total + loss - LogPrior(model.priors, [], rows.x)()
            each.append(found)
        return total, self.models[0].score(each) if scored else -math.inf

    def search(self, run: Run, x: Tensor, y: Tensor, weights: Tensor) -> Stop:
        """Train by Adam, whose steps shrink towards the end of the steps or the time, and keep the best scored."""
        rows, adam = Dataset(x, y, weights, None), _Adam([prior for model in self.models for prior in model.priors])
        count = sum(weights[fold.training].sum().item() for fold in self.folds)
        best, best_score, misses, pace = None, -math.inf, 0, 0.0
        for step in range(STEPS):
            began, stopped = run.seconds, run.spent(pace)
            if stopped and step <= _FIRST_SCORE:
                return stopped
            scored = bool(stopped) or (step >= _FIRST_SCORE and step % _SCORE_EVERY == 0)
            loss, score = self._evaluated(rows, scored)
            if score > best_score:
                best, best_score, misses = adam.point(), score, 0
            elif scored:
                misses += 1
            if stopped or misses == _PATIENCE:
                break
            progress = max(step / min(STEPS, run.max_iter or STEPS), run.seconds / (run.max_time or math.inf))
            adam.step(loss, min(1.0, max(0.0, 2 * (1 - progress)) + 0.05))
            run.record(loss.item() / count)
            pace = run.seconds - began
        if best is None:
            raise FloatingPointError("its held-out scores were not finite")
        adam.move_to(best)
        return stopped or ("early" if misses == _PATIENCE else "schedule")

    @torch.no_grad()
    def averaged(self) -> Any:
        """Return a model whose parameters are the mean of the copies'."""
        model = copy.deepcopy(self.models[0])
        for own, *each in zip(*(one.parameters() for one in (model, *self.models)), strict=True):
            own.copy_(torch.stack(each).mean(0))
        return model


class _Adam:
    """Adam whose ε is the slope of a prior at one width, so a parameter that the data hardly pulls hardly moves."""

    def __init__(self, priors: list[WeakPrior]) -> None:
        self.parameters = [prior.parameter for prior in priors]
        self.widths = flatten(torch.ones_like(prior.parameter) * prior.width for prior in priors).detach()
        self.mean, self.square, self.count = torch.zeros_like(self.widths), torch.zeros_like(self.widths), 0

    def point(self) -> Tensor:
        return flatten(one.detach() for one in self.parameters)

    @torch.no_grad()
    def move_to(self, point: Tensor) -> None:
        for one, part in zip(self.parameters, point.split([one.numel() for one in self.parameters]), strict=True):
            one.copy_(part.view_as(one))

    def step(self, loss: Tensor, share: float) -> None:
        gradient = flatten(torch.autograd.grad(loss, self.parameters, materialize_grads=True))
        self.count += 1
        self.mean.lerp_(gradient, 1 - _DECAYS[0])
        self.square.lerp_(gradient.square(), 1 - _DECAYS[1])
        mean, square = (
            one / (1 - decay**self.count) for one, decay in zip((self.mean, self.square), _DECAYS, strict=True)
        )
        self.move_to(
            self.point() - share * _PACE * self.widths.clamp_max(_WIDEST) * mean / (square.sqrt() + 1 / self.widths)
        )
