"""A regressor's `warp` option: choosing the warp, and the rows that its family then sees."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dkgp._checks import check_choice
from dkgp._warnings import quietly
from dkgp.estimators.examples import Examples
from dkgp.estimators.options import Options
from dkgp.kernels.summary import Column
from dkgp.likelihoods import Gaussian
from dkgp.models import ExactGP
from dkgp.posteriors import Warp
from dkgp.runtime import ranks
from dkgp.runtime.checkpoint import remembered
from dkgp.training import train

# The knees that are tried, as quantiles of the targets and multiples of those. The last is all but a straight line.
_KNEES = (1.0, math.inf), (0.9, 1.0), (0.5, 1.0), (0.1, 1.0), (0.0, 0.2)
_ROWS, _STEPS, _BUDGET_SHARE = 300, 25, 0.2


def check(estimator: Any) -> None:
    """Refuse a bad warp, or one with noise that it cannot serve."""
    check_choice("warp", estimator.warp, [None, "log", "learned"])
    likelihood = getattr(estimator, "likelihood", "gaussian")
    learned = likelihood == "gaussian" or (isinstance(likelihood, Gaussian) and likelihood.learned)
    if estimator.warp and not (learned and getattr(estimator, "noise_variance", None) is None):
        raise ValueError("warp needs Gaussian noise that is learned. Leave likelihood and noise_variance as they were.")
    if estimator.warp and getattr(estimator, "prefit", False):
        raise ValueError("warp cannot be combined with prefit=True, since that network gives raw targets. Drop one.")


def choose(name: str, data: Examples, columns: list[Column], options: Options) -> Warp:
    """The logarithm; or for each output the knee under which a plain GP on some rows has the best evidence."""
    log = Warp(data.y.new_full(data.y.shape[1:], math.inf))
    log.checked(data.y, data.noise)
    if name == "log":
        return log
    sample, seconds = data.sample(), options.seconds_for(data.y.shape[1] * len(_KNEES) * round(1 / _BUDGET_SHARE))

    def knees() -> list[float]:
        with quietly():
            return [_best_knee(sample, i, columns, options.seed, seconds) for i in range(sample.y.shape[1])]

    return replace(log, knee=log.knee.new_tensor(remembered(knees)))


def _best_knee(data: Examples, output: int, columns: list[Column], seed: int, seconds: float | None) -> float:
    rows = data.take(~data.y[:, output].isnan()).column(output)
    rows = rows.take(torch.randperm(len(rows.x), generator=torch.Generator().manual_seed(seed))[:_ROWS])
    x, weights = rows.x.flatten(1).double(), rows.weights

    def evidence(knee: float) -> float:
        warp = Warp(rows.y.new_tensor(knee))
        model = ExactGP.for_data(x, z := warp.inward(rows.y), weights, columns=columns or None)
        train(model, (x, z, weights), max_iter=_STEPS, max_time=seconds, verbose=False)
        return (model.posterior(x, z, weights).log_marginal_likelihood + weights @ warp.log_slope(rows.y)).item()

    return max((rows.y.quantile(q).item() * multiple for q, multiple in _KNEES), key=evidence)


def warped(warp: Warp, data: Examples) -> Examples:
    """The rows with their targets warped."""
    return data._replace(y=warp.checked(data.y, data.noise))


def log_jacobian(warp: Warp, data: Examples) -> float:
    """That of the rows of all ranks."""
    each: Tensor = warp.log_slope(data.y).nan_to_num()
    return ranks.summed((data.weights @ each).sum().item())[0]
