"""The slopes of a posterior's mean, and the posterior's doubt about them.

Mixtures, warps, links and calibrations are taken apart here. What is left is a latent function, whose slope's variance
comes from `derivatives.latent_slope_variance`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import differentiating
from dkgp.posteriors.calibration import Rescaled, Tempered
from dkgp.posteriors.class_weights import ClassWeighted
from dkgp.posteriors.conformal import Conformal
from dkgp.posteriors.derivatives import jacobian, latent_slope_variance
from dkgp.posteriors.independent import IndependentOutputs
from dkgp.posteriors.linked_slopes import Jet, Moments, through_each, through_logits
from dkgp.posteriors.mixture import Mixture
from dkgp.posteriors.recorded import Recorded
from dkgp.posteriors.response import Link, exposure_column, inverse_link, likelihoods_of
from dkgp.posteriors.tails import Tailed
from dkgp.posteriors.warp import Warped
from dkgp.predictive import GaussianPredictive, Posterior
from dkgp.predictive.classes import ClassPredictive
from dkgp.predictive.quadrature import normal_rule

# Autograd keeps a chunk's intermediate results, so chunks are small: so many rows, or so many inputs or outputs.
_ROWS, _ENTRIES = 256, 2**16
_NOISE_NODES = 12


@linalg.within_memory("The gradient", "Pass fewer rows at a time.")
def slopes(posterior: Posterior, x: Tensor, columns: list[int], with_std: bool) -> list[Tensor]:
    """Return the slopes of `posterior.mean`, and if asked for the standard deviations of the function's slopes.

    Args:
        posterior: A posterior with no batch.
        x: The points, `(m, *input_shape)`.
        columns: The k entries of a flattened point in which to differentiate.
        with_std: Whether to find the standard deviations.

    Returns:
        One or two tensors `(m, k, ...)`, whose last axis is that of the mean's outputs or classes, if it has one.
    """
    with torch.no_grad():
        outputs = posterior.mean(x[:0]).shape[1:]
    shape = (1 + with_std, len(x), len(columns), *outputs)
    what = f"The gradient at {len(x):,} rows"
    linalg.require_memory(16 * math.prod(shape), posterior.device, what, "Pass fewer rows at a time.")
    rows = max(1, min(_ROWS, _ENTRIES // max(posterior.input_shape.numel(), outputs.numel())))
    with differentiating():
        found = torch.empty(shape, dtype=torch.float64, device=posterior.device)
        index = torch.tensor(columns, dtype=torch.long, device=posterior.device)
        for part in linalg.blocks(len(x), rows) if found.numel() else ():
            points = x[part].detach().to(torch.float64, copy=True)
            each = [_of_mean(posterior, points, index)]
            if with_std:
                each.append(_variance(posterior, points, index).sqrt().where(~each[0].isnan(), math.nan))
            found[:, part] = torch.stack(each).detach()
    return list(found)


def _of_mean(posterior: Posterior, x: Tensor, columns: Tensor) -> Tensor:
    mean = posterior.mean(points := x.clone().requires_grad_())
    found = jacobian(mean, points, columns)
    if (column := exposure_column(posterior)) is not None:  # a number of trials is rounded, which autograd cannot see
        found[:, columns == column] = (mean.detach() / _per_row(x[:, column], mean))[:, None]
    return found


def _per_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def _variance(posterior: Posterior, x: Tensor, columns: Tensor) -> Tensor:
    """Return the variance of the slope, on the scale of the mean."""
    with torch.no_grad():
        is_classifier = isinstance(posterior(x[:0]), ClassPredictive)
    return _of_classes(posterior, x, columns, lambda p: p)[1] if is_classifier else _of_numbers(posterior, x, columns)


def _of_numbers(posterior: Posterior, x: Tensor, columns: Tensor) -> Tensor:
    if isinstance(posterior, IndependentOutputs):
        return torch.stack([_of_numbers(one, x, columns) for one in posterior.outputs], -1)
    if isinstance(posterior, Mixture):
        return _mixed(posterior, lambda one: (_of_mean(one, x, columns), _of_numbers(one, x, columns)))[1]
    if isinstance(posterior, Rescaled):
        return posterior.factor.square() * _of_numbers(posterior.inner, x, columns)
    if isinstance(posterior, Recorded) and posterior.column is not None:
        found = _of_numbers(posterior.inner, blank := posterior._inputs(x), columns)
        found = found * _per_row(x[:, posterior.column], found).square()
        found[:, columns == posterior.column] = posterior.inner(blank).epistemic_variance[:, None]
        return found
    if isinstance(posterior, Recorded | Conformal | Tailed):
        return _of_numbers(posterior.inner, x, columns)
    if isinstance(posterior, Warped):
        jet = _jet(posterior.inner, x, columns, _of_numbers(posterior.inner, x, columns))
        return through_each(jet, _unwarping(posterior, x))[1]
    variance = latent_slope_variance(posterior, x, columns)
    if posterior._link is None:
        return variance
    return through_each(_jet(posterior, x, columns, variance), inverse_link(posterior))[1]


def _unwarping(posterior: Warped, x: Tensor) -> Link:
    """Return the map from the warped function's values at x to the targets' mean, which averages over the noise."""
    warped = posterior.inner(x)
    noise = (warped.variance - warped.epistemic_variance).clamp_min(0).sqrt()
    rule = list(zip(*normal_rule(_NOISE_NODES, x), strict=True))
    return lambda f: torch.stack([weight * posterior.warp.outward(f + noise * node) for node, weight in rule]).sum(0)


def _of_classes(posterior: Posterior, x: Tensor, columns: Tensor, after: Link) -> Moments:
    """Return the moments of the slopes of the class probabilities, once the layers in front have had them."""
    if isinstance(posterior, Mixture):
        return _mixed(posterior, lambda one: _of_classes(one, x, columns, after))
    if isinstance(posterior, Conformal):
        return _of_classes(posterior.inner, x, columns, after)
    if isinstance(posterior, Tempered | ClassWeighted):

        def adjusted(probs: Tensor) -> Tensor:
            return after(posterior.changed(ClassPredictive(GaussianPredictive(probs, probs), probs, after), False).mean)

        return _of_classes(posterior.inner, x, columns, adjusted)
    jet = _jet(posterior, x, columns, latent_slope_variance(posterior, x, columns))
    classes: Any = likelihoods_of(posterior)
    if classes:
        link, jet = classes[0].link, jet.scaled(classes[0].sharpness, classes[0].spread)
    else:
        link = posterior(x[:1])._link  # type: ignore[attr-defined]
    return through_logits(jet, lambda logits: after(link(logits)))


def _mixed(mixture: Mixture, moments: Callable[[Posterior], Moments]) -> Moments:
    """Return a mixture's moments from its members', by the law of total variance."""
    means, variances = (torch.stack(parts, -1) for parts in zip(*map(moments, mixture.members), strict=True))
    mean = means @ mixture.weights
    return mean, (variances + (means - mean[..., None]).square()) @ mixture.weights


def _jet(posterior: Posterior, x: Tensor, columns: Tensor, slope_variance: Tensor) -> Jet:
    f = posterior(points := x.clone().requires_grad_(), latent=True)
    mean, std = f.mean, f.std
    slope, tilt = jacobian(mean, points, columns), jacobian(std, points, columns)
    return Jet(mean.detach(), std.detach(), slope, tilt, (slope_variance - tilt.square()).clamp_min(0))
