"""The surrogate models of a search: a fitted regressor for each outcome, and one for where evaluations fail."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from dkgp import kernels
from dkgp._warnings import quietly
from dkgp.bo.evaluations import Evaluation
from dkgp.bo.space import Space
from dkgp.estimators import GPRegressor
from dkgp.kernels.base import Typical
from dkgp.kernels.summary import DataSummary
from dkgp.likelihoods import resolve
from dkgp.tables import Table

# A refit is a cold start once the rows have grown by this factor. Warm starts would otherwise keep what a few rows
# chose, such as a poor optimum or a handful of inducing points.
_GROWTH = 1.5
_LABEL_NOISE = 0.01
_LENGTHSCALE_WIDTH = 0.8


class SearchKernel(kernels.Matern):
    """The default kernel with a firmer prior on its lengthscales, since a search has few rows for each dimension.

    Under the usual prior those rows would dismiss dimensions by chance, and the search would never return to them.
    """

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        usual = super().typical(data, variance)
        return usual | {"lengthscale": Typical(usual["lengthscale"].value, _LENGTHSCALE_WIDTH)}


@dataclass(frozen=True)
class Surrogates:
    """The surrogates that were fitted to the first `count` evaluations.

    Attributes:
        models: One for each objective and constraint, fitted to the evaluations that succeeded.
        failures: A regression on +1 where an evaluation failed and −1 elsewhere, if any did.
        count: How many evaluations there were.
        afresh: How many successful evaluations there were at the last cold start.
    """

    models: list[Any] = field(default_factory=list)
    failures: Any = None
    count: int = 0
    afresh: int = 0

    def updated(
        self, template: Any, space: Space, history: Sequence[Evaluation], seed: int, most: int | None = None
    ) -> Self:
        """Refit to a longer history, warm-started from these fits, which are left unchanged.

        With `most`, hyperparameters are fitted to that many evaluations, and the others are conditioned on.
        """
        if len(history) == self.count:
            return self
        good = [one for one in history if not one.failed]
        table, warm = space.table(space.codes([one.point for one in good])), len(good) < _GROWTH * self.afresh
        models, failures, objectives = [], None, len(history[0].outcomes) - len(history[0].constraints)
        with quietly():  # a search always starts with too few rows, so warnings of that would mean nothing
            for i, values in enumerate(np.array([one.outcomes for one in good]).T):
                model = copy.copy(self.models[i]) if warm else _new(template, seed, i >= objectives)
                models.append(_fit(model, table, values, _known_noise(good, i), most))
            if len(good) < len(history):
                options = {"device": models[0].device, "verbose": False, "hyperparameters": "point"}
                failures = GPRegressor(kernels.Matern(nu=1.5), noise_variance=_LABEL_NOISE, **options)
                labels = [1.0 if one.failed else -1.0 for one in history]
                _fit(failures, space.table(space.codes([one.point for one in history])), np.array(labels), None, most)
        return type(self)(models, failures, len(history), self.afresh if warm else len(good))


def _new(template: Any, seed: int, constraint: bool) -> Any:
    model = GPRegressor(SearchKernel(), hyperparameters="point") if template is None else clone(template)
    given, options = model.get_params(), dict[str, Any](warm_start=True, checkpoint=None, distributed=False)
    options |= {"random_state": seed % 2**32} if given["random_state"] is None else {}
    if constraint:  # its values take either sign, whatever the objective's are
        likelihood = resolve(given.get("likelihood", "gaussian"))
        takes_either_sign = likelihood.is_centered and not likelihood.is_discrete
        options |= {"warp": None} | ({} if takes_either_sign else {"likelihood": "gaussian"})
    return model.set_params(**options | ({"verbose": False} if given["verbose"] == "auto" else {}))


def _fit(model: Any, table: Table, values: np.ndarray, noise: np.ndarray | None, most: int | None) -> Any:
    if most is None or len(values) <= most:
        return model.fit(table, values, noise_variance=noise)
    first = np.zeros(len(values), dtype=bool)
    first[values.argsort(kind="stable")[np.linspace(0, len(values) - 1, most).astype(int)]] = True  # both extremes too
    for rows, step in (first, model.fit), (~first, model.partial_fit):
        step(table.take(rows), values[rows], noise_variance=None if noise is None else noise[rows])
    return model


def _known_noise(evaluations: Sequence[Evaluation], outcome: int) -> np.ndarray | None:
    """An objective's noise variances, with their mean where none was given."""
    given = [one.noise_variance or () for one in evaluations]
    noise = np.array([one[outcome] if outcome < len(one) else np.nan for one in given])
    return None if np.isnan(noise).all() else np.where(np.isnan(noise), np.nanmean(noise), noise)


def mean_and_std(model: Any, table: Table) -> np.ndarray:
    """The mean and the standard deviation `(2, n)` of the function, or under a link of the target's mean."""
    if not resolve(getattr(model, "likelihood", "gaussian")).is_centered:
        seen = model.predict_dist(table)
        return np.stack([seen.mean, np.sqrt(seen.epistemic_variance)])
    latent = model.predict_dist(table, latent=True)
    return np.stack([latent.mean, latent.std])


def encoding(model: Any, space: Space) -> Callable[[Tensor], Tensor]:
    """`model.encode` as a differentiable function of codes. It is linear in their features, so a few rows reveal it."""
    origin = torch.zeros(1, len(space.kinds), dtype=torch.float64)
    rows = [origin, torch.eye(len(space.kinds), dtype=torch.float64)[~space.is_level]]
    for i in space.is_level.nonzero()[:, 0].tolist():
        levels = torch.arange(int(space.kinds[i].size), dtype=torch.float64)
        rows.append(origin.repeat(len(levels), 1).select_scatter(levels, 1, i))
    with quietly():
        encoded = model.encode(space.table(torch.cat(rows)))
    base, effects = encoded[0], encoded[1:] - encoded[0]
    return lambda codes: base + space.times(codes, effects)
