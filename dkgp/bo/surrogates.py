"""The surrogates of a search: one for each outcome, and one for where evaluations fail."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dkgp._warnings import quietly
from dkgp.bo import regressors
from dkgp.bo.beliefs import Belief, Outcome
from dkgp.bo.evaluations import Evaluation
from dkgp.bo.goals import Direction, Target
from dkgp.bo.model import SearchGP
from dkgp.bo.space import Space
from dkgp.estimators.pretrained import PretrainedRegressor

# A refit is a cold start once the rows have grown by this factor. Warm starts would otherwise keep what a few rows
# chose, such as a poor optimum or a handful of inducing points.
_GROWTH = 1.5
_LABEL_NOISE = 0.01


@dataclass(frozen=True)
class Surrogates:
    """The caller's regressors as they were fitted to the first `count` evaluations. The default needs no such state.

    Attributes:
        models: One for each objective and constraint, or `None` for one that has too few measurements.
        count: How many evaluations there were.
        afresh: How many of them had succeeded at the last cold start.
    """

    models: list[Any] = field(default_factory=list)
    count: int = 0
    afresh: int = 0


class Beliefs(NamedTuple):
    """All that a search has learned.

    Attributes:
        outcomes: One for each objective and constraint, or `None` for one with too few measurements.
        failures: A regression on +1 where an evaluation failed and −1 elsewhere, if any did.
        failed: The codes of the points that have only ever failed.
        succeeded: The codes of the other results.
        surrogates: What the next refit starts from.
    """

    outcomes: list[Belief | None]
    failures: Belief | None
    failed: Tensor
    succeeded: Tensor
    surrogates: Surrogates


def is_informed(template: Any, directions: Sequence[Direction]) -> bool:
    """Whether the surrogate knows the objective before any result. Of several, a pretrained one could be about any."""
    return isinstance(template, PretrainedRegressor) and len(directions) == 1


def learn(
    template: Any,
    start: Surrogates,
    space: Space,
    history: Sequence[Evaluation],
    directions: list[Direction],
    seed: int,
    n_constraints: int = 0,
) -> Beliefs:
    """Fit the default surrogate, or copies of the `template`, to a history of which `start` has seen the beginning."""
    codes, good = space.codes([one.point for one in history]), [one for one in history if not one.failed]
    succeeded, informed = torch.tensor([not one.failed for one in history]).bool(), is_informed(template, directions)
    outcomes = _outcomes(codes[succeeded], good, directions, n_constraints, informed)
    with quietly():  # a search always starts with too few rows, so warnings of that would mean nothing
        if template is not None and start.count != len(history):
            warm = len(good) < _GROWTH * start.afresh
            pairs = zip(start.models if warm else [None] * len(outcomes), outcomes, strict=True)
            models = [one and regressors.fitted(template, earlier, space, one, seed) for earlier, one in pairs]
            start = Surrogates(models, len(history), start.afresh if warm else len(good))
        found: list[Belief | None]
        if history and start.count == len(history):
            pairs = zip(start.models, outcomes, strict=True)
            found = [one and regressors.RegressorBelief(model, space, one) for model, one in pairs]
        else:
            found, start = [one and SearchGP(space, one, seed + len(history)) for one in outcomes], Surrogates()
        if informed and found[0] is None:
            found[0] = regressors.before_any_result(template, space, directions[0])
    failed, failures = codes[~succeeded], None
    if len(failed := failed[~space.has_match(failed, codes[succeeded])]):
        labels = torch.cat([torch.ones_like(failed[:, 0]), -torch.ones(len(good), dtype=torch.float64)])
        labelled = Outcome(torch.cat([failed, codes[succeeded]]), labels, torch.full_like(labels, _LABEL_NOISE))
        failures = SearchGP(space, labelled, seed, nu=1.5)
    return Beliefs(found, failures, failed, codes[succeeded], start)


def _outcomes(
    codes: Tensor, good: list[Evaluation], directions: list[Direction], n_constraints: int, informed: bool
) -> list[Outcome | None]:
    if not good:
        return [None] * (len(directions) + n_constraints)
    found: list[Outcome | None] = []
    for i, values in enumerate(torch.tensor([one.outcomes for one in good], dtype=torch.float64).T):
        measured = ~values.isnan()
        if measured.sum() < (1 if informed and not i else 2):
            found.append(None)
        elif i >= len(directions):
            found.append(Outcome(codes[measured], values[measured], limit=0.0))
        else:
            given = values.new_tensor([one.noise_variance[i] if one.noise_variance else torch.nan for one in good])
            noise = None if (given := given[measured]).isnan().all() else given.nan_to_num(given.nanmean().item())
            alone = len(directions) == 1 and not isinstance(directions[0], Target)
            found.append(Outcome(codes[measured], values[measured], noise, directions[i], alone))
    return found
