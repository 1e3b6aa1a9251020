"""The GPs that a trained process's output layers give on fixed draws of the hidden layers."""

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.gp.means import constant
from dkgp.kernels.gram_form import rescaled
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.models.processes.draws import HiddenDraws
from dkgp.models.processes.layers import identity, with_jitter
from dkgp.models.processes.output import OutputLayer
from dkgp.models.processes.posterior import InducingDraws, RowPrior
from dkgp.posteriors.process import LEAST_NOISE, Conditioned, Dense, Updated


def require_room(rows: int, draws: int, device: torch.device) -> None:
    """Refuse an exact output layer whose factors, one for each draw, cannot be made."""
    what = f"{draws} exact GPs on {rows:,} rows"
    linalg.require_memory(4 * 8 * draws * rows**2, device, what, "Use inference='variational', or lower n_draws.")


def _priors(layer: OutputLayer) -> list[RowPrior]:
    kernel = rescaled(layer.kernel, 1.0, layer.scale.item() ** 2)
    return [RowPrior(kernel, constant(level)) for level in layer.level]


def exact_process(layer: OutputLayer, draws: HiddenDraws, likelihood: Likelihood, rows: Dataset) -> Updated:
    """Return the layer's one function under each draw, conditioned exactly on all the rows."""
    require_room(len(rows.x), draws.count, rows.x.device)
    noise = likelihood.noise(rows.x) if rows.noise is None else rows.noise
    assert noise is not None
    noise = noise / rows.weights
    jitter = (LEAST_NOISE * layer.scale.square() - noise).clamp_min(0)
    return Conditioned.on(_priors(layer)[0], draws(rows.x), rows.y, noise, jitter)


def inducing_processes(layer: OutputLayer, points: Tensor, jitter: float) -> list[Updated]:
    """Return the layer's functions given its pseudo-data, at the draws `points` `(n, M, r)` of the inducing rows."""
    lower = linalg.cholesky(with_jitter(layer.kernel, points, jitter))[0]
    root = linalg.cholesky(identity(lower) + lower.mT @ layer.precision @ lower)[0]
    shifts = (lower.mT @ layer.shift).unbind(-1)
    lower = layer.scale * lower
    pairs = zip(_priors(layer), shifts, strict=True)
    return [InducingDraws(prior, points, lower, root, shift) for prior, shift in pairs]


def calibrate(likelihood: Likelihood, processes: list[Updated], features: Tensor, rows: Dataset) -> None:
    """Choose how much of the logits' spread to average over, by their mean moments over the draws."""
    first, moments = processes[0], [process.moments(features) for process in processes]
    mean, variance = (torch.stack(parts, -1).mean(0) for parts in zip(*moments, strict=True))
    assert isinstance(first, Dense)
    prior = first.parent.moments(features)[1]
    explained = first.reduction(first.parent.covariance(first.points, features), prior)[0][0].square().sum(-2)
    likelihood.calibrate(Beliefs(rows.y, mean, variance), rows.weights, (prior - explained).clamp_min(0).mean(0))
