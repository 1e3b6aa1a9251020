"""`as_botorch`, which imports BoTorch only when it is called."""

from typing import Any

from dkgp._extras import require
from dkgp.estimators.regressor import Regressor
from dkgp.predictive import Posterior


def as_botorch(model: Regressor | Posterior) -> Any:
    """Wrap a fitted regressor as a BoTorch model, in raw units.

    Analytic acquisition functions see a mixture's mean and variance, and Monte Carlo ones draw from the mixture itself.
    For counts, the function is the logarithm of the rate.

    Args:
        model: A fitted dkgp regressor, or its `posterior_`. Later changes to the regressor do not reach the result.

    Returns:
        A `botorch.models.model.Model`, whose `posterior` takes `(..., q, d)` and has a mean `(..., q, outputs)`. Its d
            inputs are those of `model.encode`, which for a numeric table are the columns themselves.

    Example:
        >>> import numpy as np, torch, dkgp
        >>> X = np.linspace(0, 6, 12)[:, None]
        >>> surrogate = dkgp.bo.as_botorch(dkgp.GPRegressor().fit(X, np.sin(X[:, 0])))
        >>> surrogate.posterior(torch.tensor([[1.5], [3.0]]).double()).mean.shape
        torch.Size([2, 1])
    """
    require("botorch", "bo", "as_botorch")
    from dkgp.bo.adapter import BotorchModel

    if not isinstance(model, Regressor | Posterior):
        raise TypeError(f"model must be a fitted dkgp regressor or its posterior, not a {type(model).__name__}.")
    if isinstance(model, Regressor):
        model._require_fit()
    return BotorchModel.of(model if isinstance(model, Posterior) else model.posterior_)
