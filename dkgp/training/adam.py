"""Minibatch training with Adam, on a schedule that fits itself into the budget."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from dkgp._state import random_state, restore_random_state
from dkgp.runtime import ranks
from dkgp.runtime.checkpoint import Stage
from dkgp.training.adamw import AdamW
from dkgp.training.averaging import BestAverage
from dkgp.training.batches import Batches
from dkgp.training.replica import Replica
from dkgp.training.run import Run, Stop

DEFAULT_STEPS = 1000
_STEPS_BETWEEN_SNAPSHOTS = 25


class Descent:
    """Takes steps whose size falls linearly to zero at the end of the budget.

    If the loss stops being finite, the model goes back to a recent state at which it was. A model that allows some
    `recoveries` then goes on from there with steps of half the size.

    Args:
        held_out: Tensors for early stopping, and the batch size.
    """

    def __init__(
        self, model: Any, batches: Batches, rate: float, run: Run, held_out: tuple[list[Tensor], int] | None
    ) -> None:
        self.model, self.batches, self.rate, self.run = model, batches, rate, run
        self.replica = Replica(model, batches.rows) if ranks.active() else None
        self.best = BestAverage(model, *held_out) if held_out else None
        self.optimizer, self.good = AdamW(model), snapshot(model)

    def descend(self, stage: Stage) -> Stop:
        """Run to the end, from wherever the stage was left."""
        if stage.saved is not None:
            self._restore(stage.saved)
        model, run, history = self.model, self.run, self.run.history
        steps = run.max_iter if run.max_iter is not None else DEFAULT_STEPS if run.max_time is None else math.inf
        warm_up, stopped = min(getattr(model, "warm_up", 0), steps / 10), None
        while len(history) < steps and not stopped:
            if stage.is_due(len(history)):
                stage.keep(self._state())
            spent = 0.0 if run.max_time is None else ranks.decided(run.seconds / run.max_time)
            share = (1 - max(len(history) / steps, spent)) * min(1, (len(history) + 1) / (warm_up + 1))
            stopped = "max_time" if spent >= 1 else self._step(share)
        self.optimizer.zero_grad()
        if stopped == "diverged" or not all(parameter.isfinite().all() for parameter in model.parameters()):
            model.load_state_dict(self.good)
            stopped = "diverged"
        if self.best is not None:
            self.best.finish(len(history))
        return stopped or "max_iter"

    def _step(self, share: float) -> Stop | None:
        model, history = self.model, self.run.history
        self.optimizer.zero_grad()
        value = self._loss_and_gradient() if self.batches.rows or not self.replica else 0.0
        value = self.replica.average(value) if self.replica else value
        history.evaluations += 1
        if not math.isfinite(value):
            if history.recoveries >= getattr(model, "recoveries", 0):
                return "diverged"
            model.load_state_dict(self.good)
            self.optimizer, self.rate = AdamW(model), self.rate / 2
            history.recoveries += 1
            return None
        if len(history) % _STEPS_BETWEEN_SNAPSHOTS == 0:
            self.good = snapshot(model)
        self.optimizer.step(self.rate * share)
        self.run.record(value)
        return "early" if self.best is not None and self.best.follow(len(history), history[-1]) else None

    def _loss_and_gradient(self) -> float:
        """Return the loss. It is read last, so that a GPU has the backward pass to work on while the host waits."""
        try:
            loss = self.model.loss(*next(self.batches))
            if loss.requires_grad or loss.isfinite():
                loss.backward()
        except torch.linalg.LinAlgError:
            return math.nan
        return loss.item()

    def _state(self) -> dict[str, Any]:
        run = self.run
        return {
            "model": dict(self.model.state_dict()),
            "good": dict(self.good),
            "optimizer": self.optimizer.state(),
            "best": self.best and self.best.state(),
            "rate": self.rate,
            "history": run.history,
            "clock": [run.seconds, run.max_time],
            "ranks": ranks.gathered({"batches": self.batches.state(), "random": random_state()}),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["good"])
        self.good, self.rate, own = snapshot(self.model), state["rate"], state["ranks"][ranks.rank()]
        self.model.load_state_dict(state["model"])
        self.optimizer.restore(state["optimizer"])
        if self.best is not None:
            self.best.restore(state["best"])
        self.run.resume(state["history"], *state["clock"])
        self.batches.restore(own["batches"])
        restore_random_state(own["random"])


def snapshot(model: torch.nn.Module) -> dict[str, Any]:
    """Return a copy of the model's state."""
    state = model.state_dict()
    state.update({k: v.clone() if isinstance(v, Tensor) else copy.deepcopy(v) for k, v in state.items()})
    return state
