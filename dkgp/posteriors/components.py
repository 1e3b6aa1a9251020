"""A GP's latent function taken apart: its mean function, and one function for each term of its kernel."""

import copy
from typing import Any

import gpytorch
import torch
from gpytorch.kernels import AdditiveKernel
from torch import Tensor

from dkgp import linalg
from dkgp.kernels.autoregressive import Autoregressive
from dkgp.kernels.coregional import Coregional
from dkgp.kernels.derivative import Derivative
from dkgp.kernels.evaluation import diagonal, evaluate
from dkgp.kernels.standardized import Standardized
from dkgp.kernels.sums import MEAN, is_plain_sum, named_terms
from dkgp.posteriors.averaged import AveragedPosterior
from dkgp.posteriors.correlated import CorrelatedOutputs
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.gradients import WithGradients
from dkgp.posteriors.independent import IndependentOutputs
from dkgp.posteriors.levels import OnLevels
from dkgp.posteriors.lowered import Lowered
from dkgp.posteriors.process import Updated, prior_of
from dkgp.posteriors.transformed import Adjusted
from dkgp.posteriors.warp import Warped
from dkgp.predictive import GaussianPredictive, Posterior
from dkgp.predictive.ensemble import Ensemble
from dkgp.predictive.independent import Stacked, stack_outputs
from dkgp.predictive.limits import for_each, require_prediction

Components = dict[str, Any]
_ROWS = 2048


@linalg.within_memory("The prediction", "Pass fewer points at a time.")
def components(posterior: Posterior, x: Tensor) -> Components:
    """Return each component's marginal distribution at x `(m, d)`, by name. A warp is not undone."""
    with linalg.kernel_cache():
        return _components(posterior, x)


def _components(posterior: Posterior, x: Tensor) -> Components:
    if isinstance(posterior, Warped):
        return _components(posterior.inner, x)
    if isinstance(posterior, Adjusted):
        parts = _components(posterior.inner, posterior._inputs(x))
        return {name: posterior.changed(part, True) for name, part in parts.items()}
    if isinstance(posterior, IndependentOutputs):
        return _side_by_side(for_each(lambda output: _components(output, x), posterior.outputs))
    if isinstance(posterior, CorrelatedOutputs):
        stacked = _components(posterior.inner, posterior._inputs(x))
        uncentered = copy.copy(posterior)
        uncentered._center = torch.zeros_like(posterior._center)
        return {name: (posterior if name == MEAN else uncentered).changed(part, True) for name, part in stacked.items()}
    if isinstance(posterior, OnLevels):
        parts = _components(posterior.inner, posterior._inputs(x))
        return {name: posterior.in_units(x, part, centered=name == MEAN) for name, part in parts.items()}
    if isinstance(posterior, WithGradients):
        return _components(posterior.inner, posterior._inputs(x))
    if isinstance(posterior, Lowered):
        raise ValueError(
            "predict_components cannot be combined with monotonic or output_rank. Fit without that option."
        )
    if isinstance(posterior, AveragedPosterior):
        each = [_components(posterior.member(i), x) for i in range(len(posterior.weights))]
        parts = {name: [one[name] for one in each] for name in each[0]}
        return {name: Ensemble(p, p.__getitem__, posterior.weights.log(), 1, False) for name, p in parts.items()}
    if not isinstance(posterior, GPPosterior):
        raise TypeError(
            f"predict_components cannot take apart the {type(posterior).__name__} that this model's solver made. "
            "Fit it with one of dkgp's solvers, such as inference='auto'."
        )
    each = for_each(lambda process: _of_process(posterior, process, x), posterior._processes[: posterior._functions])
    return each[0] if len(each) == 1 else _side_by_side(each)


def _side_by_side(each: list[Components]) -> Components:
    join = stack_outputs if all(isinstance(one[MEAN], GaussianPredictive) for one in each) else Stacked
    return {name: join([one[name] for one in each], False) for name in each[0]}


def _of_process(posterior: GPPosterior, process: Updated, x: Tensor) -> Components:
    prior = prior_of(process)
    terms, trended = _split(prior.kernel), posterior._trended if process is posterior._processes[0] else None
    require_prediction(x.shape[:-1].numel(), 4 * (1 + len(terms)), x.device)

    def moments(term: gpytorch.kernels.Kernel) -> tuple[Tensor, Tensor]:
        def both(points: Tensor) -> Tensor:
            pair = process.term_moments(term, points)
            if trended:
                pair = trended.plus(*pair, trended.response.of_term(term, points))
            return torch.stack(torch.broadcast_tensors(*pair), -1)

        found = posterior._in_chunks(both, x)
        return found[..., 0], found[..., 1]

    level = prior.mean(x)
    shift, variance = moments(terms.pop(MEAN)) if MEAN in terms else [torch.zeros_like(level)] * 2
    if trended:
        shift, variance = trended.plus(shift, variance, trended.trend.design(x))
    found = {name: GaussianPredictive(*moments(term)) for name, term in terms.items()}
    return {MEAN: GaussianPredictive(level + shift, variance)} | found


def _split(kernel: gpytorch.kernels.Kernel) -> dict[str, gpytorch.kernels.Kernel]:
    """Kernels that add up to this one, by name. They see through the wrappers that a fit puts around a whole sum."""
    if isinstance(kernel, Standardized) and is_plain_sum(kernel.base_kernel):
        units = kernel.center, kernel.scale, kernel.variance
        return {name: Standardized(term, *units) for name, term in named_terms(kernel.base_kernel).items()}
    if isinstance(kernel, Coregional):
        shared = {name: _OfOutputs(term, kernel.mixing) for name, term in _split(kernel.base).items()}
        return {MEAN: _OfOutputs(None, torch.eye(kernel.n_outputs).to(kernel.mixing))} | shared
    if isinstance(kernel, Derivative):
        terms = {name: Derivative(term, kernel.width) for name, term in _split(kernel.base).items()}
        for term in terms.values():
            term.steps = kernel.steps
        return terms
    if isinstance(kernel, Autoregressive):
        names = ["lowest level", *(f"discrepancy {i}" for i in range(1, len(kernel.terms)))]
        each = zip(names, kernel.parts, kernel.mixing.split(1, 1), strict=True)
        offsets = _OfOutputs(None, kernel.offset * torch.eye(len(names)).to(kernel.mixing))
        return {MEAN: offsets} | {name: _OfOutputs(AdditiveKernel(*parts), mixing) for name, parts, mixing in each}
    return named_terms(kernel)


class _OfOutputs(gpytorch.kernels.Kernel):
    """One term of a lifted kernel: `base(x, x′) · B[i, j]`, where B has the root `mixing`. No base means 1."""

    def __init__(self, base: gpytorch.kernels.Kernel | None, mixing: Tensor) -> None:
        super().__init__()
        self.base, self.mixing = base, mixing

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        (x1, which1), (x2, which2) = (x.tensor_split([-len(self.mixing)], -1) for x in (x1, x2))
        a, b = which1 @ self.mixing, which2 @ self.mixing
        between = (a * b).sum(-1) if diag else a @ b.mT
        return between if self.base is None else between * evaluate(self.base, x1, x2, diag)


@torch.no_grad()
def variance_components(posterior: GPPosterior) -> dict[str, float]:
    """Return the mean prior variance of each term at some known inputs, and the noise's if it is constant."""
    process, noise = posterior._processes[0], posterior._likelihood.constant_variance
    x = process.known_inputs[:: 1 + len(process.known_inputs) // _ROWS]
    found = {name: diagonal(term, x).mean().item() for name, term in _split(prior_of(process).kernel).items()}
    return found if noise is None else found | {"noise" if "noise" not in found else "residual": noise.item()}


@torch.no_grad()
def coefficients(posterior: GPPosterior) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return the columns that have slopes; and the constant and those slopes in the caller's units, with a root.

    The coefficients are `(p,)`, and the root S `(p, p)` makes their covariance S Sᵀ. The constant is the mean where
    those columns are zero. It is `None` if the posterior takes its mean as known.
    """
    if (trended := posterior._trended) is None:
        return None
    trend, mean = trended.trend, prior_of(trended.process).mean_function
    plane: Any = mean.base_mean
    if isinstance(posterior, AveragedPosterior):
        shift, root = posterior.trend_moments()
    else:
        shift, root = trended.shift[:, 0], trended.root
    standard = torch.cat([plane.intercept[None], plane.slopes[trend.columns]]) * mean.y_scale + shift
    standard[0] += mean.y_center
    units = torch.cat([trend.scale.new_ones(1), 1 / trend.scale]).diag()
    units[0, 1:] = -trend.center / trend.scale
    return trend.columns, units @ standard, units @ root
