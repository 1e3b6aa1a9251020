"""Active learning: which rows of a pool to label next."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import check_count
from dkgp._warnings import quietly
from dkgp.estimators.base import Estimator
from dkgp.predictive import Posterior
from dkgp.predictive.classes import ClassPredictive

_RESCORED = 256


def most_informative(model: Estimator, pool: Any, n: int = 1) -> np.ndarray:
    """Choose the rows of a pool whose labels would teach a model the most (BALD).

    Rows are picked one at a time, by the mutual information between the label and the function (MacKay 1992; Houlsby et
    al. 2011). After each pick the model is conditioned on its own prediction, so that a batch spreads out.

    Args:
        model: A fitted dkgp regressor or classifier. It is not changed.
        pool: The unlabelled inputs, in any form that the model's `predict` takes.
        n: How many rows to choose.

    Returns:
        The rows' positions in the pool, `(n,)`, in the order in which they were picked.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(0, 3, 15)[:, None]
        >>> model = dkgp.GPRegressor().fit(X, np.sin(2 * X[:, 0]))
        >>> dkgp.bo.most_informative(model, [[1.0], [8.0], [7.9], [-2.0]], n=2)
        array([1, 3])
    """
    if not isinstance(model, Estimator):
        raise TypeError(f"model must be a fitted dkgp estimator, not a {type(model).__name__}.")
    x, count = model.encode(pool), check_count("n", n)
    if count > len(x):
        raise ValueError(f"n is {count}, but pool has only {len(x)} rows. Ask for fewer.")
    posterior, picks = model.posterior_, list[int]()
    with torch.no_grad(), quietly():
        gains = _information(posterior, x)
        while True:
            picks.append(best := int(gains.argmax()))
            if len(picks) == count:
                return np.array(picks)
            guess = posterior(x[best, None])
            y = guess.probs.argmax(-1) if isinstance(guess, ClassPredictive) else guess.quantile(0.5)
            posterior, gains[best] = posterior.condition_on(x[best, None], y), -torch.inf
            # Lazy greedy selection: gains fall as rows are added, so only the highest need scoring again.
            stale = gains.isfinite()
            while stale[gains.argmax()]:
                rows = gains.where(stale, -torch.inf).topk(min(_RESCORED, int(stale.sum()))).indices
                gains[rows], stale[rows] = _information(posterior, x[rows]), False


def _information(posterior: Posterior, x: Tensor) -> Tensor:
    predictive = posterior(x)
    if isinstance(predictive, ClassPredictive):
        return predictive.mutual_information
    epistemic = predictive.epistemic_variance
    usual = posterior(posterior._probe_inputs()).variance.amax(0)  # keeps a model with no noise finite
    ratios = epistemic / (predictive.variance - epistemic).clamp_min(1e-6 * usual)
    return ratios.log1p().reshape(len(x), -1).sum(1) / 2
