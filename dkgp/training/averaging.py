"""Early stopping on a running average of the weights (Polyak & Juditsky 1992; Izmailov et al. 2018)."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from dkgp.runtime import ranks

_STEPS_BETWEEN_UPDATES = 4
# The average reaches back over this share of the steps so far.
_MEMORY = 0.05
# Training is given up when it has lasted this many times as long as it took to reach its best, and a little more.
_PATIENCE, _LEAST_PATIENCE = 3, 100


class BestAverage:
    """Follows a model's weights, and remembers their average at the time when it did best on held-out rows.

    Args:
        model: Its `validation_loss` scores the rows, or if it has none its `loss`.
        held_out: Their tensors; this rank's, if there are several.
        batch_size: That of training, which with the number of rows sets how often a check is worth its cost.
    """

    def __init__(self, model: Any, held_out: Sequence[Tensor], batch_size: int) -> None:
        self.model, self.held_out = model, held_out
        self._interval = max(10, 16 * ranks.count(len(held_out[0])) // (batch_size * ranks.size()))
        self._learned = [parameter.detach() for parameter in model.parameters() if parameter.requires_grad]
        self._keepers = [module._buffers for module in model.modules() if module._buffers]
        self._average = [tensor.clone() for tensor in self._live()]
        # Averaging would make NaN of the infinities in an attention mask, or in a constraint's bounds.
        self._finite = [bool(tensor.isfinite().all()) for tensor in self._average]
        self._best, self._lowest, self._best_step, self._checked = self._average, math.inf, 0, 0
        self._check(0)

    def _live(self) -> list[Tensor]:
        """The trained parameters, and the buffers of real numbers, such as batch norm's, which a step may replace."""
        buffers = (buffer for keeper in self._keepers for buffer in keeper.values())
        return self._learned + [buffer for buffer in buffers if buffer is not None and buffer.is_floating_point()]

    def state(self) -> dict[str, Any]:
        """The average, the best, and when they were scored."""
        return {"tensors": self._average + self._best, "scores": [self._lowest, self._best_step, self._checked]}

    def restore(self, state: dict[str, Any]) -> None:
        """The reverse."""
        self._lowest, self._best_step, self._checked = state["scores"]
        for own, saved in zip(self._average + self._best, state["tensors"], strict=True):
            own.copy_(saved)

    def follow(self, step: int, record: dict[str, Any]) -> bool:
        """Take note of a finished step, add any new score to its record, and say whether to give up."""
        if step % _STEPS_BETWEEN_UPDATES:
            return False
        average, live = (list(compress(tensors, self._finite)) for tensors in (self._average, self._live()))
        torch._foreach_lerp_(average, live, min(1.0, _STEPS_BETWEEN_UPDATES / (_MEMORY * step)))
        if step - self._checked < max(self._interval, _MEMORY * step):
            return False
        record["validation_loss"] = self._check(step)
        return step > _PATIENCE * self._best_step + _LEAST_PATIENCE + 2 * self._interval

    def finish(self, step: int) -> None:
        """Leave the best weights in the model. Its last ones are a candidate too."""
        self._average = [tensor.clone() for tensor in self._live()]
        if step > self._checked:
            self._check(step)
        torch._foreach_copy_(self._live(), self._best)

    @torch.no_grad()
    def _check(self, step: int) -> float:
        live, training, rows = self._live(), self.model.training, len(self.held_out[0])
        kept = [tensor.clone() for tensor in live]
        torch._foreach_copy_(live, self._average)
        try:
            loss = (
                float(getattr(self.model.eval(), "validation_loss", self.model.loss)(*self.held_out)) if rows else 0.0
            )
        except torch.linalg.LinAlgError:
            loss = math.nan
        finally:
            torch._foreach_copy_(live, kept)
            self.model.train(training)
        if ranks.active():
            total, rows_of_all = ranks.summed(rows * loss, rows)
            loss = total / rows_of_all
        if loss < self._lowest or not step:
            self._best, self._best_step = [tensor.clone() for tensor in self._average], step
            self._lowest = loss if math.isfinite(loss) else math.inf
        self._checked = step
        return loss
