"""Fitting correlated outputs: their observed values become the rows of one GP."""

from typing import Any

import torch
from torch import Tensor

from dkgp import kernels
from dkgp.data import Dataset
from dkgp.estimators import gp_base
from dkgp.estimators.examples import Examples
from dkgp.estimators.options import Options
from dkgp.kernels.adaptation import lengthscales
from dkgp.kernels.coregional import Coregional
from dkgp.kernels.summary import Column, location_and_scale
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.posteriors.correlated import CorrelatedOutputs, pairs, require_pairs
from dkgp.predictive.arrays import to_array
from dkgp.runtime import ranks


def fit_correlated(
    estimator: Any,
    options: Options,
    data: Examples,
    likelihoods: list[Likelihood],
    layout: tuple[list[str], list[Column]],
    points: Tensor | int | None,
) -> dict[str, Any]:
    """The regressor's fitted attributes."""
    gaussians = [likelihood for likelihood in likelihoods if isinstance(likelihood, Gaussian)]
    if not gaussians or estimator.mean != "constant":
        raise ValueError(
            "correlated_outputs needs likelihood='gaussian' and mean='constant'. Change those, or unset it."
        )
    (labels, columns), count, seen = layout, len(likelihoods), ~data.y.isnan()
    require_pairs(data.x, count)
    observed = [ranks.sampled([y[kept], data.weights[kept]]) for y, kept in zip(data.y.T, seen.T, strict=True)]
    if empty := [i for i, (y, _) in enumerate(observed) if not len(y)]:
        raise ValueError(f"Column {empty[0]} of y has no observed value. Drop it.")
    each = [location_and_scale(*pair) for pair in observed]
    center, scale = (torch.stack([one[i] for one in each]) for i in (0, 1))
    fixed = None if gaussians[0].learned else torch.stack([noise.variance for noise in gaussians]).to(scale)
    known = fixed if data.noise is None else data.noise
    rows = Dataset(
        pairs(data.x, count)[seen.flatten()],
        ((data.y - center) / scale)[seen],
        data.weights[:, None].expand_as(seen)[seen],
        None if known is None else (known / scale.square()).expand_as(seen)[seen],
    )
    # Marking the indicators as gaps gives each output its own noise.
    wider = labels + [f"output {i}" for i in range(count)], columns + [Column(0, None, "gap")] * count
    kernel = Coregional(estimator.kernel or kernels.Matern(), count)
    points = pairs(points, count) if isinstance(points, Tensor) else points
    output = rows, Gaussian() if fixed is None else Gaussian(0.0)
    attributes, (fit,) = gp_base.fit_outputs(estimator, options, [output], kernel, wider, points)

    mixing = torch.nn.functional.normalize(fit.kernel.mixing.detach(), dim=1)
    learned = scale.square() * fit.likelihood(pairs(torch.zeros_like(data.x[:1]), count))
    attributes["log_marginal_likelihood_value_"] -= ranks.summed((data.weights @ (seen * scale.log()).sum(1)).item())[0]
    attributes["diagnostics_"].setdefault("jitter", getattr(fit.posterior, "jitter", 0.0))
    if (scales := lengthscales(fit.kernel.base, len(labels))) is not None:
        attributes["lengthscales_"] = to_array(scales)
    return attributes | {
        "posterior_": CorrelatedOutputs(fit.posterior, center, scale, fixed),
        "noise_variance_": to_array(learned if fixed is None else fixed),
        "output_correlation_": to_array(mixing @ mixing.T),
    }
