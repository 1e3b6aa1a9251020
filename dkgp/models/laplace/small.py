"""The default network for small tables, and how a regression with it is tuned without validation rows.

Adam does not end at a mode of the posterior, and the weights' size mostly reflects their random start. So the
evidence at those weights is a poor guide. That of the linearised model, whose weights can be integrated out
exactly, is a good one (Antorán et al. 2022). Its prior is centred here on the weights that training began with.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dkgp.data import Dataset
from dkgp.networks import Jacobians
from dkgp.networks.pieces import merged

# For standardised targets: the least noise variance, and that of a constant target.
LEAST_NOISE, _STILL_NOISE = 1e-10, 1e-6
_WIDTHS = 64, 128
# In standard deviations. Inputs are clipped there, which keeps the error bars finite.
_FARTHEST = 50.0
_STEPS_IN_A_DECADE = 8


def small_network(live: Tensor, n_outputs: int) -> nn.Sequential:
    """Build two hidden ReLU layers, in float32, that start at zero and ignore the columns that are not `live`."""
    live = live if live.any() else ~live
    count, (narrow, wide) = int(live.sum()), _WIDTHS
    sides = (count, narrow), (narrow, wide), (len(live), narrow), (wide, n_outputs)
    start, middle, first, last = (nn.Linear(*pair, dtype=torch.float32) for pair in sides)
    with torch.no_grad():
        first.weight.zero_()[:, live.cpu()], first.bias[:] = start.weight, start.bias
        last.weight.zero_(), last.bias.zero_()
    return nn.Sequential(nn.Hardtanh(-_FARTHEST, _FARTHEST), first, nn.ReLU(), middle, nn.ReLU(), last).to(live.device)


class Tuned(NamedTuple):
    """A prior precision, and a factor on the rows' noise."""

    precision: Tensor
    factor: Tensor


def _best(spectrum: Tensor, squares: Tensor, rest: Tensor, count: int, known: bool) -> Tuned:
    """Maximise log N(t; 0, K / precision + factor · I) over a grid.

    Args:
        spectrum: K's eigenvalues.
        squares: t's squared components along their vectors.
        rest: Its squared length in the other directions.
        count: The number of rows.
        known: Whether the factor is 1.
    """
    decades = torch.arange(-12 * _STEPS_IN_A_DECADE, 3 * _STEPS_IN_A_DECADE).to(spectrum) / _STEPS_IN_A_DECADE
    ratios = spectrum.sum() / count * 10**decades
    misfits = rest + (squares / (1 + spectrum / ratios[:, None])).sum(1)
    factors = torch.ones_like(misfits) if known else (misfits / count).clamp_min(LEAST_NOISE)
    # A weak prior decides what two or three rows cannot.
    penalty = 0.0 if known else (decades + 2).square() / 9
    costs = count * factors.log() + misfits / factors + (spectrum / ratios[:, None]).log1p().sum(1) + penalty
    best = costs.argmin()
    return Tuned(ratios[best] / factors[best], factors[best])


def _roots(rows: Dataset, relative: Tensor, copies: bool) -> Tensor:
    """Return what whitens each row. Without `copies`, weights above 1 count as 1, lest repeats drive the noise to 0."""
    return ((rows.weights if copies else rows.weights.clamp_max(1)) / relative).sqrt()


@torch.no_grad()
def refit_last_layer(network: nn.Sequential, rows: Dataset, relative: Tensor, known: bool) -> None:
    """Fit the last layer to whatever the evidence finds left in the residuals, as after few steps or with no noise.

    Args:
        network: A `small_network` in float64, with one output.
        rows: Standardised.
        relative: Each row's noise variance, up to a factor.
        known: Whether that factor is 1.
    """
    features, residuals = nn.functional.pad(network[:-1](rows.x), (0, 1), value=1), rows.y - network(rows.x)[:, 0]
    roots = _roots(rows, relative, copies=False)
    vectors, singular, _ = torch.linalg.svd(features * roots[:, None], full_matrices=False)
    parts = vectors.T @ (target := residuals * roots)
    found = _best(singular.square(), parts.square(), (target - vectors @ parts).square().sum(), len(target), known)
    roots = _roots(rows, relative, copies=True)
    vectors, singular, right = torch.linalg.svd(features * roots[:, None], full_matrices=False)
    gains = singular / (singular.square() + found.precision * found.factor)
    change = right.T @ (gains * (vectors.T @ (residuals * roots)))
    last = network[-1]
    assert isinstance(last, nn.Linear)
    last.weight.add_(change[:-1]), last.bias.add_(change[-1])


class LinearModel:
    """The GP that the trained network's linearisation gives on its rows.

    Args:
        network: As for `refit_last_layer`.
        start: Its weights before training.
    """

    @torch.no_grad()
    def __init__(self, network: nn.Sequential, start: dict[str, Tensor], rows: Dataset) -> None:
        weights, self._rows = dict(network.named_parameters()), rows
        outputs, pieces = Jacobians(network, list(weights), rows.x).with_outputs(rows.x)
        moved = sum(piece.times((weights[name] - start[name]).view(1, -1))[:, 0, 0] for name, piece in pieces.items())
        sides = [piece.batched((1, -1)) for piece in merged(pieces.values())]
        self._kernel = torch.stack([side.gram(side, full=False)[0] for side in sides]).sum(0)
        self._targets, self._moved = rows.y - outputs[:, 0] + moved, moved

    def tuned(self, relative: Tensor, known: bool) -> tuple[Tuned, Tensor]:
        """Return the best hyperparameters, and how far each row's squared leave-one-out error exceeds its variance."""
        roots = _roots(self._rows, relative, copies=False)
        if not self._targets.any():
            unit = self._kernel.diagonal().mean()
            return Tuned(unit, unit.new_tensor(1.0 if known else _STILL_NOISE)), torch.zeros_like(roots)
        spectrum, vectors = torch.linalg.eigh(self._kernel * roots * roots[:, None])
        spectrum, parts = spectrum.clamp_min(0), vectors.T @ (self._targets * roots)
        found = _best(spectrum, parts.square(), parts.new_zeros(()), len(parts), known)
        inverse = 1 / (spectrum / found.precision + found.factor)
        variances = 1 / (vectors.square() @ inverse)
        excess = ((vectors @ (inverse * parts) * variances).square() - variances) / roots.square()
        # The network predicts, and not the GP. So the gap between their means is a further error.
        gap = self._moved * roots - vectors @ (inverse * spectrum / found.precision * parts)
        return found if known else found._replace(factor=found.factor + gap.square().mean()), excess


def gap_ratios(flags: Tensor, excess: Tensor, noise: Tensor) -> Tensor:
    """Return what each kind of missing cell adds to the noise, as a multiple of it, from the excess squared errors."""
    return (excess @ flags / flags.sum(0).clamp_min(1) / noise).clamp(0, 1 / math.sqrt(LEAST_NOISE))
