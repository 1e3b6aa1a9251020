"""What inference needs of a likelihood, worked out from its `distribution` alone."""

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to

from dkgp.predictive.integrated import Conditional, integer_range, support_of
from dkgp.predictive.quadrature import bisect, normal_rule

_NODES = 32


def check_distribution(given: Distribution, name: str) -> None:
    """Refuse a likelihood whose `distribution`, at three rising values of f, lacks something that is needed."""
    if not isinstance(given, Distribution) or given.batch_shape != (3,) or given.event_shape:
        raise TypeError(f"{name}.distribution(f) must return a torch Distribution of f's shape, not {given!r}.")
    try:
        support, mean, variance = support_of(given), given.mean, given.variance
        integer_range(support) if support.is_discrete else biject_to(support)(mean.new_zeros(())).item()
    except (NotImplementedError, AttributeError, RuntimeError, ValueError) as error:
        raise TypeError(
            f"{name}.distribution(f) needs a mean, a variance, and a support that is an interval or a range of "
            f"integers with fixed ends. Return a subclass of {type(given).__name__} that defines them."
        ) from error
    if not (mean.isfinite().all() and variance.isfinite().all() and (mean.diff() > 0).all()):
        raise ValueError(
            f"{name}.distribution(f) must have a finite variance and a mean that rises with f, but has means "
            f"{mean.tolist()} and variances {variance.tolist()} at f = -1, 0, 1. Change its link or its parameters."
        )


def expected_log_prob(conditional: Conditional, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Return E log p(y | f), `(..., n)`, for y `(..., n)` and the moments `(..., n, 1)` of f."""
    nodes, weights = normal_rule(_NODES, mean)
    return conditional(mean + variance.sqrt() * nodes).log_prob(y[..., None]) @ weights


def newton(conditional: Conditional, y: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope of `expected_log_prob` in the mean, and a positive curvature, both `(..., n, 1)`.

    Stein's lemma gives both from values of the log density, so it may have kinks, as the Laplace density does.
    """
    step = 1e-2 * (1 + mean.abs())
    near = conditional(torch.stack([mean - step, mean, mean + step]))
    (below, here, above), (nodes, weights) = near.mean, normal_rule(_NODES, mean)
    rise = (above - below).clamp_min(1e-150)
    fisher = (rise / (2 * step)).square() / near.variance[1]  # exact for an exponential family
    variance = torch.maximum(variance, torch.minimum(1e-4 / fisher, step.square()))
    logs = conditional(mean + variance.sqrt() * nodes).log_prob(y[..., None])
    slope = logs @ (weights * nodes)[:, None] / variance.sqrt()
    curvature = logs @ (weights * (1 - nodes.square()))[:, None] / variance
    # The curvature is negative at an outlier. And a step must end before the link has bent much.
    bend = 2 * (above - 2 * here + below) / (rise * step)
    return slope, torch.maximum(curvature, torch.maximum(fisher, (slope * bend).abs()) / 4)


@torch.no_grad()
def link(conditional: Conditional, y: Tensor) -> Tensor:
    """Return the f at which the mean is y. Counts and values on the lower bound move inwards, to keep f finite."""
    if (support := support_of(conditional(y.new_zeros(())))).is_discrete:
        low, high = integer_range(support)
        y = low + (y - low + 0.5) * (high - low) / (high - low + 1)
    elif (edge := y == (low := getattr(support, "lower_bound", -torch.inf))).any():
        y = y.clamp_min(y.masked_fill(edge, low + 1).min())
    ends = torch.stack([-torch.ones_like(y), torch.ones_like(y)])
    for _ in range(64):
        ends = ends * (1 + (ends * (conditional(ends).mean - y) < 0))
    return bisect(lambda f: conditional(f).mean, y, *ends)


def match_variance(conditional: Conditional, parameters: list[Tensor], variance: Tensor) -> None:
    """Move the parameters by Gauss-Newton steps until the noise has that variance, whatever the units of y."""
    for _ in range(100):
        gap = (variance.detach() / conditional(variance.new_zeros(())).variance).log()
        if not (gap.requires_grad and 1e-3 < gap.abs() < torch.inf):
            return
        slopes = torch.autograd.grad(gap, parameters, materialize_grads=True)
        length = gap.detach().clamp(-1, 1) / sum(slope.square().sum() for slope in slopes)
        for parameter, slope in zip(parameters, slopes, strict=True):
            parameter.data -= length * slope
