"""Which rows train the members of an AutoGP, and which score them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.data.replicates import for_learning
from dkgp.kernels.summary import DataSummary
from dkgp.likelihoods import Likelihood
from dkgp.models.tabular.folds import Fold
from dkgp.training import FitContext

# Up to this many rows a table is small: it has five folds and not three, and trains in float64.
SMALL = 600
# Up to this many rows, with one latent function, every member is exact and every row is scored.
_MOST_EXACT = 4000
# The most rows that train one fold's hyperparameters.
_MOST_TRAINING = 1200
# On a large table: the most rows that are held out, and those that place the kernels' knots.
_MOST_HELD, _MOST_SUMMARISED = 3000, 20_000


@dataclass(frozen=True, eq=False)
class Plan:
    """The rows of one fit, and their division.

    Attributes:
        rows: All rows, sorted and with exact copies merged.
        learning: The same, with the weights under which hyperparameters are learned and members are scored.
        likelihood: Gaussian noise, or that of the classes.
        summary: That of all rows, or of a sample of many.
        folds: The rows that train each copy of a member's hyperparameters, and those that it does not see.
        conditioned: `None` if the folds hold out each row in turn. On a large table they all hold out the same rows,
            and these are the others.
        is_plain: Whether the errors of the plain GP look Gaussian and of one size, so that no member models more.
    """

    rows: Dataset
    learning: Dataset
    likelihood: Likelihood
    summary: DataSummary
    folds: list[Fold]
    conditioned: Tensor | None
    is_plain: bool = False

    @classmethod
    def of(cls, data: Dataset, likelihood: Likelihood, context: FitContext) -> Self:
        """Divide rows at random, in a way that depends neither on their order nor on their units."""
        rows, functions = data.oriented(), likelihood.n_latent
        learning, count = for_learning(rows, likelihood), len(rows.x)
        order = torch.randperm(count, generator=context.generator()).to(rows.x.device)
        summary = DataSummary.of(*learning.take(order[:_MOST_SUMMARISED].sort().values)[:3], context.columns)
        n_folds = 5 if count <= SMALL else 3
        if count <= SMALL or (
            functions * count**3 <= _MOST_EXACT**3
            and context.decide("exact", lambda: _affords(count, functions, context))
        ):
            ranks = rows.y[order].argsort(stable=True).argsort() if likelihood.is_classifier else torch.arange(count)
            fold = ranks.to(order) % n_folds
            folds = [
                Fold(order[fold != k].roll(k * count // n_folds)[:_MOST_TRAINING], order[fold == k])
                for k in range(n_folds)
            ]
            return cls(rows, learning, likelihood, summary, folds, None)
        held = min(count // 5, max(count // 15, 800), _MOST_HELD)
        pool = order[held:_MOST_SUMMARISED]
        folds = [Fold(pool.roll(k * len(pool) // n_folds)[:_MOST_TRAINING], order[:held]) for k in range(n_folds)]
        return cls(rows, learning, likelihood, summary, folds, order[held:])

    @property
    def is_large(self) -> bool:
        """Whether one set of held-out rows scores the members."""
        return self.conditioned is not None

    @cached_property
    def scored(self) -> list[Dataset]:
        """The held-out rows of each fold, or the one set of them."""
        return [self.learning.take(fold.held) for fold in self.folds[: 1 if self.is_large else None]]

    @cached_property
    def scored_weights(self) -> Tensor:
        """The weights of all those rows, in the same order."""
        return torch.cat([rows.weights for rows in self.scored])

    @property
    def known(self) -> Dataset:
        """The rows on which a member is first conditioned. On a large table, the held-out ones are added later."""
        return self.rows if self.conditioned is None else self.rows.take(self.conditioned)


def _affords(count: int, functions: int, context: FitContext) -> bool:
    """Return whether the time allows the dozen factorisations of all rows that scoring and stacking take."""
    return 12 * functions * count**3 < context.budget.flops(context.device)
