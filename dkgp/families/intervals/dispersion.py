"""Counts that scatter more than Poisson's, at inputs that all differ.

A Poisson fit can take that scatter for a very rough function. Its leave-one-out intervals then hold, but it has lost
the trend, and near the training rows it is far too sure. Two quick Gaussian fits to the log counts show this: one
learns its noise, and the other has only what Poisson's law allows.
"""

import numpy as np
import torch

from dkgp.data import Dataset
from dkgp.families.intervals.readings import Readings
from dkgp.likelihoods import Gaussian
from dkgp.solvers import Cholesky, FitResult, GPPrior
from dkgp.training import FitContext

_FEWEST_ROWS, _MOST_ROWS, _MOST_COLUMNS, _STEPS = 40, 300, 64, 20
# The fits are made only if this share of the predictive variance is put down to the function.
_SUSPECT = 0.25
# The learned noise must be this many times Poisson's, and gain this many nats of evidence.
_RATIO, _NATS = 1.8, 5.0


def taken_for_signal(rows: Readings, context: FitContext) -> str:
    """Return what was measured if a Poisson fit has taken scatter for signal, or else nothing."""
    usable = len(rows) >= _FEWEST_ROWS and 0 < rows.x.shape[1] <= _MOST_COLUMNS and not rows.sides.any()
    if not usable or np.median(rows.unknown) < _SUSPECT or context.budget.seconds < 0:
        return ""
    if not (ratio := excess(rows.x[:_MOST_ROWS], rows.y[:_MOST_ROWS], rows.offsets[:_MOST_ROWS], context)):
        return ""
    return (
        f"Around a smooth fit, the log counts have {ratio:,.1f} times the Poisson variance. The model has taken that "
        "for detail, so its intervals near the training rows are too narrow"
    )


def excess(x: np.ndarray, counts: np.ndarray, offsets: np.ndarray, context: FitContext) -> float:
    """Return the noise variance of the log counts over Poisson's, or 0 unless it is clearly the greater."""
    logs = torch.from_numpy(np.log(counts + 0.5) - offsets)
    data = Dataset(torch.from_numpy(x), logs, torch.ones_like(logs), None)

    def fitted(name: str, noise: Gaussian) -> FitResult:
        with context.stage(name):
            own = FitContext(context.budget, _STEPS, columns=context.columns)
            return Cholesky().fit(GPPrior(), noise, data, own)

    free = fitted("log counts, free noise", Gaussian())
    rates = np.exp(free.posterior.mean(data.x).numpy() + offsets)
    poisson = float(np.mean(np.minimum(1 / rates, 0.5)))  # about the variance of log(count + ½)
    if (ratio := free.likelihood.variance.item() / poisson) < _RATIO:
        return 0.0
    bound = fitted("log counts, Poisson noise", Gaussian(poisson))
    finished = "max_time" not in (free.history.stopped, bound.history.stopped)
    return ratio if finished and free.log_evidence - bound.log_evidence > _NATS else 0.0
