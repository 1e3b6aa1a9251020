"""Minibatch training with Adam, on a schedule that fits itself into the budget."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dkgp.training.adamw import AdamW
from dkgp.training.averaging import BestAverage
from dkgp.training.run import Run, Stop

DEFAULT_STEPS = 1000
_STEPS_BETWEEN_SNAPSHOTS = 25


def shuffled(tensors: Sequence[Tensor], size: int, seed: int) -> Iterator[list[Tensor]]:
    """Minibatches without end, in a new order each epoch. A short last one is left out: batch norm needs rows."""
    generator, total = torch.Generator().manual_seed(seed), len(tensors[0])
    while True:
        for rows in torch.randperm(total, generator=generator).split(size)[: max(1, total // size)]:
            yield [tensor[rows] for tensor in tensors]


def repeated(loader: Iterable[Any]) -> Iterator[Sequence[Any]]:
    """A loader's batches, epoch after epoch."""
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch if isinstance(batch, tuple | list) else (batch,)
        if empty:
            raise ValueError("data gave no batches. Pass a DataLoader that has rows and can be read again.")


def descend(
    model: Any, batches: Iterator[Sequence[Any]], learning_rate: float, run: Run, best: BestAverage | None = None
) -> Stop:
    """Take steps whose size falls linearly to zero at the end of the budget.

    If the loss stops being finite, the model goes back to a recent state at which it was.
    """
    steps = run.max_iter if run.max_iter is not None else DEFAULT_STEPS if run.max_time is None else math.inf
    optimizer, warm_up = AdamW(model), min(getattr(model, "warm_up", 0), steps / 10)
    good, stopped, history = _snapshot(model), None, run.history
    while len(history) < steps and not (stopped := run.spent()):
        optimizer.zero_grad()
        try:
            loss = model.loss(*next(batches))
        except torch.linalg.LinAlgError:
            loss = torch.tensor(torch.nan)
        history.evaluations += 1
        if not math.isfinite(value := loss.item()):
            stopped = "diverged"
            break
        if len(history) % _STEPS_BETWEEN_SNAPSHOTS == 0:
            good = _snapshot(model)
        progress = max(len(history) / steps, run.seconds / (run.max_time or math.inf))
        share = max(0.0, 1 - progress) * min(1, (len(history) + 1) / (warm_up + 1))
        loss.backward()
        optimizer.step(learning_rate * share)
        run.record(value)
        if best is not None and best.follow(len(history), history[-1]):
            stopped = "early"
            break
    optimizer.zero_grad()
    if stopped == "diverged" or not all(parameter.isfinite().all() for parameter in model.parameters()):
        model.load_state_dict(good)
        stopped = "diverged"
    if best is not None:
        best.finish(len(history))
    return stopped or "max_iter"


def _snapshot(model: torch.nn.Module) -> dict[str, Any]:
    state = model.state_dict()
    state.update({k: v.clone() if isinstance(v, Tensor) else copy.deepcopy(v) for k, v in state.items()})
    return state
