"""What an infinite ensemble of infinitely wide networks predicts after training (Lee et al. 2019)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import as_float64, check_choice, check_finite, check_non_negative, check_positive
from dkgp.infinite.network import Sequential, as_network, read_inputs, require_alike


def predict_trained(
    net: Sequential,
    x_train: Any,
    y_train: Any,
    x_test: Any,
    kind: str = "ntk",
    t: Any = None,
    learning_rate: float = 1.0,
    diag_reg: float = 0.0,
    diag_reg_absolute: bool = False,
) -> tuple[Tensor, Tensor]:
    """Predict with an infinite ensemble of networks, trained by gradient flow on half the mean squared error.

    Nothing is standardised, and the results are float64.

    Args:
        net: The infinitely wide network.
        x_train: The training inputs, `(n, d)`, `(n, channels, length)` or `(n, channels, height, width)`.
        y_train: The training targets, `(n,)` or `(n, c)`.
        x_test: The m test inputs, in the same form.
        kind: `"ntk"` trains all weights. `"nngp"` trains only the last layer, which ends at the NNGP's posterior.
            `"ntkgp"` has the mean of `"ntk"`, and the covariance of a GP whose prior is the NTK.
        t: The training time, in steps. `None` is infinite. A list of times adds a first dimension to both results.
        learning_rate: The step size. Only its product with `t` matters.
        diag_reg: A ridge that is added to the training kernel's diagonal, in units of that diagonal's mean.
        diag_reg_absolute: Whether to add `diag_reg` unscaled.

    Returns:
        The mean, `(m,)` or `(m, c)`, and the covariance `(m, m)` that all outputs share. It includes no noise.
    """
    check_choice("kind", kind, ["ntk", "nngp", "ntkgp"])
    check_choice("diag_reg_absolute", diag_reg_absolute, [True, False])
    check_positive("learning_rate", learning_rate)
    check_non_negative("diag_reg", as_float64("diag_reg", diag_reg))
    net, x = as_network(net), read_inputs("x_train", x_train).double()
    query, y = read_inputs("x_test", x_test).to(x), as_float64("y_train", y_train, x.device)
    require_alike(net, ("x_train", x), ("x_test", query))
    if y.ndim not in (1, 2) or len(y) != len(x) or not y.numel():
        raise ValueError(f"y_train has shape {tuple(y.shape)}, but must be (n,) or (n, c) for n = {len(x)} ≥ 1 rows.")
    check_finite("y_train", y)
    times = as_float64("t", torch.inf if t is None else t, x.device)
    if times.ndim > 1 or not times.numel() or not (times >= 0).all():
        raise ValueError(f"t must be None, a time of at least 0, or a list of such times, not {t!r}.")
    linalg.require_memory(
        8 * (6 * (len(x) + len(query)) ** 2 + times.numel() * len(query) ** 2),
        x.device,
        f"Training on {len(x):,} rows and predicting {len(query):,}",
        "Use fewer rows, or GPRegressor with kernels.NTK or kernels.NNGP, which scales.",
    )

    limit = net.limit(x.shape[1:], tangent=kind != "nngp")
    x, query = x.flatten(1)[None], query.flatten(1)[None]
    known, between, new = ([one[0] for one in limit(*pair)] for pair in ((x, None), (query, x), (query, None)))
    ridge = diag_reg * (1 if diag_reg_absolute else known[-1].diagonal().mean())
    gain_at = _flow(known[-1] + ridge * torch.eye(len(y), dtype=y.dtype, device=y.device), between[-1], t is None)
    means, covariances = [], []
    for time in times.flatten() * learning_rate / y.numel():
        gain = gain_at(time)
        if kind == "ntk":  # the first outputs are a draw from the NNGP, and training subtracts a linear map of them
            covariance = new[0] + gain @ (known[0] @ gain.T - 2 * between[0].T)
        else:
            covariance = new[-1] - (gain if t is None else gain_at(2 * time)) @ between[-1].T
        covariance = (covariance + covariance.T) / 2
        means.append(gain @ y)
        covariances.append(covariance - covariance.diagonal().clamp_max(0).diag())
    return (torch.stack(means), torch.stack(covariances)) if times.ndim else (means[0], covariances[0])


def _flow(matrix: Tensor, between: Tensor, for_ever: bool) -> Callable[[Tensor], Tensor]:
    """Return the gain as a function of the training time τ.

    The gain G(S, X) G⁻¹ (I − exp(−τG)), `(m, n)`, maps the training residuals to the change at the test points.
    """
    rounding = len(matrix) * torch.finfo(matrix.dtype).eps
    if for_ever:
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if not failed and (lower.diagonal().square() > 100 * rounding * matrix.diagonal()).all():
            return lambda _: torch.cholesky_solve(between.T, lower).T
    values, vectors = torch.linalg.eigh(matrix)
    moving = values > rounding * values[-1]  # training never moves along a null direction, as of a repeated row
    values, vectors = values[moving], vectors[:, moving]
    projected = between @ vectors
    return lambda time: (projected * (-torch.expm1(-time * values) / values)) @ vectors.T
