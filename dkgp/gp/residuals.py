"""Looking in a fit's residuals for detail that it has taken for noise.

A poor optimum of the evidence is usually too smooth: it calls a fast variation noise. Rows that lie
close together then have residuals of the same sign, which true noise does not give. Both tests here
count such agreements, scaled to be about standard normal under a good fit.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp import gram, linalg

_WINDOWS = 16
# Higher for single columns, because there are many of them, each with many windows.
_ALONG_COLUMN, _BETWEEN_NEIGHBOURS = 4.0, 3.0


class Detail(NamedTuple):
    """A column along which residuals agree, and over what distance, in its standard deviations."""

    column: int
    distance: float


def along_columns(z: Tensor, residuals: Tensor) -> Detail | None:
    """Return the column of standardised inputs along which the residuals agree most, if they clearly do."""
    values, order = z.sort(dim=0, stable=True)
    signs, lags = residuals.sign()[order], range(1, min(_WINDOWS, len(z) // 8) + 1)
    if not lags:
        return None
    # Rows that tie on a column say nothing about how fast the function varies along it.
    pairs = [signs[lag:] * signs[:-lag] * (values[lag:] > values[:-lag]) for lag in lags]
    agreements = torch.stack([pair.sum(0) for pair in pairs]).cumsum(0)
    counts = torch.stack([pair.abs().sum(0) for pair in pairs]).cumsum(0)
    scores = agreements / counts.clamp_min(1).sqrt()
    if scores.max() < _ALONG_COLUMN:
        return None
    window, column = divmod(int(scores.argmax()), z.shape[1])
    gaps = values[lags[window] :, column] - values[: -lags[window], column]
    return Detail(column, gaps[gaps > 0].median().item())


def between_neighbours(z: Tensor, residuals: Tensor) -> float | None:
    """Return the usual distance between nearest neighbours, if their residuals clearly agree."""
    gaps, neighbours = [], []
    for part in linalg.blocks(len(z), 2**18 // len(z)):
        distances = gram.distance(z[part], z)
        distances.diagonal(part.start).fill_(math.inf)
        gap, neighbour = distances.min(1)
        gaps.append(gap)
        neighbours.append(neighbour)
    signs = residuals.sign()
    # Most rows are their own neighbour's neighbour, and so count twice.
    score = (signs @ signs[torch.cat(neighbours)]).item() / math.sqrt(1.6 * len(z))
    return torch.cat(gaps).mean().item() if score > _BETWEEN_NEIGHBOURS else None
