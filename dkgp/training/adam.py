"""Minibatch training with Adam, on a schedule that fits itself into the budget."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dkgp.training.run import Run, Stop

DEFAULT_STEPS = 1000
_STEPS_BETWEEN_SNAPSHOTS = 25


def shuffled(tensors: Sequence[Tensor], size: int, seed: int) -> Iterator[list[Tensor]]:
    """Minibatches without end, in a new order each epoch."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        for rows in torch.randperm(len(tensors[0]), generator=generator).split(size):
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


def descend(model: Any, batches: Iterator[Sequence[Any]], learning_rate: float, run: Run) -> Stop:
    """Take steps whose size falls linearly to zero at the end of the budget.

    If the loss stops being finite, the model goes back to a recent state at which it was.
    """
    steps = run.max_iter if run.max_iter is not None else DEFAULT_STEPS if run.max_time is None else math.inf
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=learning_rate)
    good = copy.deepcopy(model.state_dict())
    while len(run.history) < steps and not run.spent():
        optimizer.zero_grad()
        try:
            loss = model.loss(*next(batches))
        except torch.linalg.LinAlgError:
            loss = torch.tensor(torch.nan)
        run.history.evaluations += 1
        if not loss.isfinite():
            model.load_state_dict(good)
            return "diverged"
        if len(run.history) % _STEPS_BETWEEN_SNAPSHOTS == 0:
            good = copy.deepcopy(model.state_dict())
        progress = max(len(run.history) / steps, run.seconds / (run.max_time or math.inf))
        optimizer.param_groups[0]["lr"] = learning_rate * max(0.0, 1 - progress)
        loss.backward()
        optimizer.step()
        run.record(loss.item())
    optimizer.zero_grad()
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        model.load_state_dict(good)
        return "diverged"
    return run.spent() or "max_iter"
