"""The way into BoTorch, which is not imported until it is called."""

from typing import Any

from dkgp._extras import require
from dkgp.estimators.regressor import Regressor
from dkgp.predictive import Posterior


def as_botorch(model: Regressor | Posterior) -> Any:
    """A fitted regressor, or its posterior, as a `botorch.models.model.Model` in raw units.

    Its inputs are those of `model.encode`, which for a numeric table are the columns themselves. Later changes to the
    regressor do not reach it. Analytic acquisition functions see a mixture's mean and variance, and Monte Carlo ones
    draw from the mixture itself. For counts, the function is the logarithm of the rate.

    Example:
        >>> import numpy as np, torch, dkgp
        >>> X = np.linspace(0, 6, 12)[:, None]
        >>> surrogate = dkgp.bo.as_botorch(dkgp.GPRegressor().fit(X, np.sin(X[:, 0])))
        >>> surrogate.posterior(torch.tensor([[1.5], [3.0]], dtype=torch.float64)).mean.shape
        torch.Size([2, 1])
    """
    require("botorch", "bo", "as_botorch")
    from dkgp.bo.adapter import BotorchModel

    if not isinstance(model, Regressor | Posterior):
        raise TypeError(f"model must be a fitted dkgp regressor or its posterior, not a {type(model).__name__}.")
    if isinstance(model, Regressor):
        model._require_fit()
    return BotorchModel.of(model if isinstance(model, Posterior) else model.posterior_)
