"""From a trained deep kernel process to its posterior."""

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.gp.means import constant
from dkgp.kernels.gram_form import rescaled
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.models.processes.draws import HiddenDraws
from dkgp.models.processes.layers import JITTER, HiddenLayer, InputLayer, identity, with_jitter
from dkgp.models.processes.output import OutputLayer
from dkgp.models.processes.posterior import InducingDraws, ProcessPosterior, RowPrior
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.process import LEAST_NOISE, Conditioned, Updated

# Each component has its own draws of the logits, so it needs fewer than a single GP does.
_SOFTMAX_DRAWS = 128


@torch.inference_mode(False)
@torch.no_grad()
def build_posterior(
    inputs: InputLayer,
    hidden: list[HiddenLayer],
    outputs: list[OutputLayer],
    likelihood: Likelihood,
    rows: Dataset,
    n: int,
    seed: int,
    *,
    exact: bool,
    precision: torch.dtype,
) -> ProcessPosterior:
    """Return the mixture over n draws. An exact model needs all the rows, and a classifier some, to calibrate on."""
    (draws, points), likelihood = HiddenDraws.of(inputs, hidden, n, seed), likelihood.copy()
    if exact:
        (layer,), size = outputs, len(rows.x)
        require_room(size, draws.count, rows.x.device)
        noise = likelihood.noise(rows.x) if rows.noise is None else rows.noise
        assert noise is not None
        noise = noise / rows.weights
        jitter = (LEAST_NOISE * layer.scale.square() - noise).clamp_min(0)
        processes: list[Updated] = [Conditioned.on(_priors(layer)[0], draws(rows.x), rows.y, noise, jitter)]
    else:
        processes = [one for layer in outputs for one in _processes(layer, points, JITTER[precision])]
    likelihood.limit_draws(_SOFTMAX_DRAWS)
    if likelihood.is_classifier:
        _calibrate(likelihood, processes, draws(rows.x), rows)
    return ProcessPosterior(draws, GPPosterior(processes, likelihood))


def require_room(rows: int, draws: int, device: torch.device) -> None:
    """Refuse an exact output layer whose factors, one for each draw, cannot be made."""
    what = f"{draws} exact GPs on {rows:,} rows"
    linalg.require_memory(4 * 8 * draws * rows**2, device, what, "Use inference='variational', or lower n_draws.")


def _priors(layer: OutputLayer) -> list[RowPrior]:
    kernel = rescaled(layer.kernel, 1.0, layer.scale.item() ** 2)
    return [RowPrior(kernel, constant(level)) for level in layer.level]


def _processes(layer: OutputLayer, points: Tensor, jitter: float) -> list[Updated]:
    lower = linalg.cholesky(with_jitter(layer.kernel, points, jitter))[0]
    root = linalg.cholesky(identity(lower) + lower.mT @ layer.precision @ lower)[0]
    shifts = (lower.mT @ layer.shift).unbind(-1)
    lower = layer.scale * lower
    return [
        InducingDraws(prior, points, lower, root, shift) for prior, shift in zip(_priors(layer), shifts, strict=True)
    ]


def _calibrate(likelihood: Likelihood, processes: list[Updated], features: Tensor, rows: Dataset) -> None:
    """Choose how much of the logits' spread to average over, by their mean moments over the draws."""
    first, moments = processes[0], [process.moments(features) for process in processes]
    mean, variance = (torch.stack(parts, -1).mean(0) for parts in zip(*moments, strict=True))
    prior = first.parent.moments(features)[1]
    explained = first.reduction(first.parent.covariance(first.points, features), prior)[0][0].square().sum(-2)
    likelihood.calibrate(Beliefs(rows.y, mean, variance), rows.weights, (prior - explained).clamp_min(0).mean(0))
