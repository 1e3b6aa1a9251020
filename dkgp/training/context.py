"""What one fit is allowed: its time, its steps, its seed and its device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.kernels.summary import Column
from dkgp.runtime import Budget, checkpoint
from dkgp.training.loop import train
from dkgp.training.run import History, Verbose

T = TypeVar("T")


@dataclass(frozen=True)
class FitContext:
    """The circumstances of a fit, which an estimator hands to its family and its solver.

    Args:
        budget: The time that the work may take.
        max_iter: The caller's limit on training steps, if any.
        seed: The seed of all random choices.
        device: Where the data is.
        dtype: The precision that the caller asked training to have, if any.
        verbose: Whether training shows a progress bar.
        validation: The caller's held-out rows, if any.
        columns: The origin of each column of the inputs. By default each is a nameless number.
    """

    budget: Budget = field(default_factory=Budget)
    max_iter: int | None = None
    seed: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype | None = None
    verbose: Verbose = False
    validation: Dataset | None = None
    columns: Sequence[Column] = ()

    def generator(self) -> torch.Generator:
        """Return a new generator on the CPU, with the fit's seed."""
        return torch.Generator().manual_seed(self.seed)

    def share(self, fraction: float) -> Self:
        """Return a context whose budget is that `fraction` of the time that is left."""
        return replace(self, budget=self.budget.share(fraction))

    def stage(self, name: str) -> AbstractContextManager[None]:
        """Return a block whose training and decisions a checkpoint keeps under that `name`."""
        return checkpoint.scope(name)

    def decide(self, name: str, choose: Callable[[], T]) -> T:
        """Make a choice that depends on the clock or the machine, so that all processes and any restart share it.

        Args:
            name: What is chosen.
            choose: Returns the choice, as plain values or tensors. The first process alone calls it.
        """
        return checkpoint.remembered(name, choose)

    def train(
        self, name: str, model: torch.nn.Module, data: Sequence[Tensor], steps: int | None = None, **options: Any
    ) -> History:
        """Run `dkgp.train` within this context, and return its history.

        Args:
            name: The stage's name in a checkpoint.
            model: The module to train, in place.
            data: Its tensors, with a row for each example.
            steps: The length of Adam's schedule, unless `max_iter` is set. Its end is reported as `"schedule"`.
            **options: Further arguments of `dkgp.train`.
        """
        options = {
            "max_iter": steps if self.max_iter is None else self.max_iter,
            "max_time": self.budget.max_time,
        } | options
        with self.stage(name):
            history = train(model, data, random_state=self.seed, verbose=self.verbose, **options)
        if history.stopped == "max_iter" and self.max_iter is None and steps is not None:
            history.stopped = "schedule"
        return history
