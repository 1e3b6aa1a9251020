"""The weights under which a mixture best predicts held-out rows (Yao, Vehtari, Simpson & Gelman 2018)."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from dkgp._state import differentiating

# A regression's loss is mostly half the logarithm of its mean squared error, which is on the scale of a log density.
# The log density alone would favour a member that is sharp at common values, whatever its mean.
_SQUARED_SHARE = 0.7
# Each member counts as best on this many imagined rows, which keeps a few real ones from deciding.
_PSEUDO_ROWS = 0.75
_LEAST_WEIGHT = 0.05


@differentiating()
def argmin(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """Return the minimum of a smooth function of a few numbers of order 1, to nearly all digits."""

    def with_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        value = loss(raw := start.new_tensor(point, requires_grad=True))
        return value.item(), torch.autograd.grad(value, raw)[0].cpu().numpy()

    options = {"gtol": 1e-10, "ftol": 1e-15, "maxiter": 200}
    bounds = [(-15, 15)] * len(start)
    found = minimize(with_gradient, start.cpu().numpy(), method="L-BFGS-B", jac=True, bounds=bounds, options=options)
    return start.new_tensor(found.x)


def stacking_weights(log_densities: Tensor, errors: Tensor | None, weights: Tensor) -> Tensor:
    """Return the weights `(k,)` of k members. Those that would get less than 5% get none.

    Args:
        log_densities: Each member's log density of n held-out rows, `(n, k)`.
        errors: For a regression, the errors of their means, `(n, k)`.
        weights: The rows' weights, `(n,)`.
    """
    shares, kept = weights / weights.sum(), list(range(log_densities.shape[1]))
    log_densities = log_densities - log_densities.amax(1, keepdim=True)
    errors = None if errors is None else errors / errors.abs().max().clamp_min(1e-300)
    count = weights.sum()
    if errors is not None:  # a few gross errors can make up most of the squares, and then there are in effect few rows
        kurtosis = (shares @ errors**4 / (shares @ errors**2) ** 2).nan_to_num().median()
        count = count / (kurtosis / 3).clamp_min(1)

    def loss(raw: Tensor) -> Tensor:
        logs = raw.log_softmax(0)
        value = -shares @ (log_densities[:, kept] + logs).logsumexp(1)
        if errors is not None:
            value = value.lerp((shares @ (errors[:, kept] @ logs.exp()).square() + 1e-300).log() / 2, _SQUARED_SHARE)
        return value - _PSEUDO_ROWS * logs.sum() / count

    while (found := argmin(loss, weights.new_zeros(len(kept))).softmax(0)).min() < _LEAST_WEIGHT:
        del kept[int(found.argmin())]
    return weights.new_zeros(log_densities.shape[1]).index_put((weights.new_tensor(kept).long(),), found)
