"""How regression on the labels is calibrated on a graph, whose labels are often few or unevenly spread."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp.likelihoods.base import Beliefs
from dkgp.likelihoods.classes import Classes
from dkgp.likelihoods.compressed import CompressedSoftmax

_POWERS = 1.0, 0.75, 0.5
# The prior on the noise's share of the prior variance: its median, and its width in natural-log units.
_TYPICAL_NOISE, _NOISE_WIDTH = 0.3, 1.5


class Calibration(NamedTuple):
    """The noise's share of the prior variance, and the size, the spread and the constant part of the logits."""

    noise: float
    size: float
    spread: float
    levels: Tensor


def calibration_on_nodes(
    likelihood: Classes, levels: Tensor, trials: dict[float, Beliefs], weights: Tensor
) -> Calibration:
    """Choose a calibration, and the power of a `CompressedSoftmax`, by predictions that each leave a node out.

    The logits are either the classes' `levels` plus a multiple of the regression's change from their rates, or a
    multiple of the regression's whole value. The first alone would count a large rate against its own class.

    Args:
        likelihood: The likelihood.
        levels: The logits `(n_latent,)` of the classes' rates.
        trials: The labels and their predicted changes from those rates, under each share of noise.
        weights: The nodes' weights.
    """
    labels = next(iter(trials.values())).y.long()
    weights = weights * (labels.bincount()[labels] > 1)  # without it, a class's only node cannot be predicted
    rates = likelihood.link(levels.squeeze())
    whole = (rates - rates.mean())[-len(levels) :] * (2 if len(levels) == 1 else 1)
    forms = [(levels, torch.zeros_like(levels)), (torch.zeros_like(levels), whole)][
        : 1 + bool(whole.abs().max() > 1e-6)
    ]

    def best(noise: float, form: int, *spreads: list[float]) -> tuple[float, float, float]:
        (constant, offset), beliefs = forms[form], trials[noise]
        if isinstance(likelihood, CompressedSoftmax):
            likelihood.levels.copy_(constant)
        return likelihood.best_size(constant, beliefs._replace(mean=beliefs.mean + offset), weights, *spreads)

    def score(pair: tuple[float, int]) -> float:
        return best(*pair, [0.0])[0] - (math.log(pair[0] / _TYPICAL_NOISE) / _NOISE_WIDTH) ** 2 / 2

    noise, form = chosen = max(((noise, form) for noise in trials for form in range(len(forms))), key=score)
    if isinstance(likelihood, CompressedSoftmax):
        scores = {}
        for power in _POWERS:
            likelihood.power.fill_(power)
            scores[power] = score(chosen)
        likelihood.power.fill_(max(scores, key=scores.__getitem__))
    _, size, spread = best(*chosen)
    return Calibration(noise, size, spread, forms[form][0] + size * forms[form][1])
