"""The hypothesis that a new task is like the others: the learned prior, averaged over the sizes of its terms."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.gp.means import Plane
from dkgp.kernels import Sum
from dkgp.kernels.evaluation import cross
from dkgp.kernels.summary import Column, location_and_scale
from dkgp.likelihoods import Gaussian
from dkgp.models.deep.backbone import in_chunks
from dkgp.models.transfer.kernel import TaskKernel
from dkgp.models.transfer.model import RESIDUAL
from dkgp.models.transfer.prior import TaskPrior
from dkgp.posteriors.averaged import MOST_ROWS, AveragedPosterior
from dkgp.posteriors.exact import ExactPosterior
from dkgp.posteriors.scaled_terms import ScaledTerms
from dkgp.posteriors.stack import OnCoordinates
from dkgp.predictive.gaussian import gaussian_log_density, weighting_constant
from dkgp.training import FitContext
from dkgp.training.tempering import temper

_PARTICLES, _DRAWS, _SAMPLED_ROWS = 128, 32, 64
# The width of the prior on the log of each term's own factor. Held-out tasks set those of the shared ones.
_TERM_WIDTH = 0.5
# Each log is a normal variable z, stretched to sinh(tail · z) / tail. A new offset is common, so it costs least.
_TAIL, _OFFSET_TAIL, _MOST_LOG = 0.6, 1.2, 30.0
# Tied targets, such as yields of 0, would drive the factors to nothing. The first bound falls with the widths.
_LEAST_LOG, _LEAST_LOG_IF_EQUAL = -5.0, -2.0
# The factors are drawn under this power of the likelihood (Grünwald & van Ommen 2017). Errors are seldom Gaussian,
# and a few rows would otherwise fix their size too firmly.
_POWER = 0.5
_PROBES = 8


class Alike(NamedTuple):
    """The posterior under the learned prior, its log evidence, and its kernel and noise at their typical sizes."""

    posterior: OnCoordinates
    log_evidence: float
    kernel: TaskKernel
    likelihood: Gaussian


def in_units(prior: TaskPrior, columns: Sequence[Column], device: torch.device) -> tuple[TaskKernel, Plane, float]:
    """Return the kernel for a new task's columns, the mean on its coordinates, and the noise, in y's units."""
    kernel = prior.kernel.for_columns(columns, device)
    for term in kernel.base.kernels:
        term.raw_variance.data += 2 * term.raw_variance.new_tensor(prior.scale).log()
    mean = Plane(kernel.heads.new_zeros(1 + sum(len(term.columns) for term in kernel.base.kernels)))
    mean.slopes.data[0] = prior.weight * prior.scale
    mean.intercept.data.fill_(prior.center)
    return kernel, mean.requires_grad_(False), prior.noise * prior.scale**2


@torch.inference_mode(False)
@torch.no_grad()
def prior_alone(prior: TaskPrior, x: Tensor, columns: Sequence[Column]) -> OnCoordinates:
    """Return the prior as a posterior: that after a reading at x `(1, d)` which is too noisy to tell anything."""
    kernel, mean, noise = in_units(prior, columns, x.device)
    z, one = kernel.embed(x), x.new_ones(1)
    inner = ExactPosterior(
        kernel.base, mean, Gaussian(noise).to(x.device), z, mean(z), one, one * (1e8 * prior.reach) ** 2
    )
    return OnCoordinates(inner, kernel, x)


@torch.no_grad()
def conditioned(prior: TaskPrior, likelihood: Gaussian, data: Dataset, context: FitContext) -> Alike:
    """Condition the prior on a task's rows. Unless the `likelihood` has a fixed variance, the noise is the prior's."""
    kernel, mean, noise = in_units(prior, context.columns, context.device)
    is_learned = likelihood.is_learned
    likelihood = (Gaussian(noise, learned=True) if is_learned else likelihood).to(context.device)
    rows, generator = data._replace(x=in_chunks(kernel.embed, data.x)), context.generator()
    some = rows.canonical()
    is_whole = len(some.x) <= _SAMPLED_ROWS
    some = some if is_whole else some.take(torch.randperm(len(some.x), generator=generator)[:_SAMPLED_ROWS])
    density = _Factors(kernel.base, mean, likelihood, some, prior.widths)
    origin = data.y.new_zeros(len(density.loadings))
    evidence = temper(density, origin, _PARTICLES, generator).log_evidence
    logs = density.logs(temper(lambda points: _POWER * density(points), origin, _PARTICLES, generator).points)
    typical, draws = logs.median(0).values, logs[:: _PARTICLES // _DRAWS]

    raw = [term.raw_variance for term in kernel.base.kernels] + [likelihood.raw_variances] * is_learned
    at_typical = density.given(typical[None]).item()
    for parameter, log in zip(raw, typical, strict=False):
        parameter.data += log
    posterior = ExactPosterior(kernel.base, mean, likelihood, *rows)
    evidence += posterior.log_marginal_likelihood.item() - at_typical
    if len(rows.x.unique(dim=0)) <= MOST_ROWS:
        changes = dict(zip(raw, (draws - typical).T[..., None], strict=False))
        parameters = [*kernel.base.parameters(), likelihood.raw_variances]
        values = [one.view(1, -1).expand(_DRAWS, -1) + changes.get(one, 0) for one in parameters]
        priors = ScaledTerms(kernel.base, mean, likelihood, None, torch.cat(values, 1))
        posterior = AveragedPosterior.of(posterior, priors, is_learned, False)
    return Alike(
        OnCoordinates(posterior, kernel, data.x[:_PROBES].clone()), evidence, copy.deepcopy(kernel), likelihood
    )


class _Factors:
    """The likelihood of standard normal variables that set a factor on each term and on the noise."""

    def __init__(self, kernel: Sum, mean: Plane, likelihood: Gaussian, rows: Dataset, widths: list[float]) -> None:
        names, self._weights = [*kernel.names, "noise"], rows.weights
        self._matrices = torch.stack([cross(term, rows.x, rows.x) for term in kernel.kernels])
        self._noise = (likelihood(rows.x) if rows.noise is None else rows.noise) / rows.weights
        self._residuals = rows.y - mean(rows.x)
        varies = location_and_scale(rows.y, rows.weights)[2] or len(rows.y) == 1
        self._least = _LEAST_LOG - 2 * sum(widths) if varies else _LEAST_LOG_IF_EQUAL
        shared = [[widths[0]] * len(names), [widths[1] * (name in RESIDUAL) for name in names]]
        self.loadings = torch.cat([rows.y.new_tensor(shared), _TERM_WIDTH * torch.eye(len(names)).to(rows.y)])
        self.loadings[:, -1] *= likelihood.is_learned
        self._tails = rows.y.new_tensor([_TAIL, _TAIL, *(_OFFSET_TAIL if one == "offset" else _TAIL for one in names)])

    def logs(self, points: Tensor) -> Tensor:
        """Return the logs of the factors `(k, terms + 1)`."""
        return ((points * self._tails).sinh() / self._tails @ self.loadings).clamp(self._least, _MOST_LOG)

    def given(self, logs: Tensor) -> Tensor:
        """Return the log evidence `(k,)` of the rows under those factors."""
        covariance, noise = torch.tensordot(logs[:, :-1].exp(), self._matrices, 1), logs[:, -1:].exp() * self._noise
        noise = noise.maximum(1e-12 * covariance.diagonal(dim1=1, dim2=2))
        lower = linalg.cholesky(covariance + torch.diag_embed(noise))[0]
        whitened = torch.linalg.solve_triangular(lower, self._residuals[:, None], upper=False)[..., 0]
        density = gaussian_log_density(whitened, lower.diagonal(dim1=1, dim2=2))
        return (density + weighting_constant(noise, self._weights)).clamp_min(-1e30)

    def __call__(self, points: Tensor) -> Tensor:
        return self.given(self.logs(points))
