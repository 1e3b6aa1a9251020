"""Split-conformal intervals and class sets (Vovk, Gammerman & Shafer 2005; Lei et al. 2018)."""

import math
from typing import Any, Self

from torch import Tensor

from dkgp._checks import check_level
from dkgp._warnings import warn
from dkgp.exceptions import AccuracyWarning
from dkgp.posteriors.transformed import Adjusted
from dkgp.predictive import Posterior, Predictive
from dkgp.predictive.classes import ClassPredictive


class Conformal(Adjusted):
    """A posterior with split-conformal `interval` and `class_set` for new observations. Nothing else changes.

    Args:
        inner: The posterior before.
        scores: The held-out rows' sorted nonconformity scores: the absolute error in standard deviations, or 1 less the
            label's probability. They are `(n,)`, or `(n, c)` for c outputs, with NaN last where one was not observed.
    """

    def __init__(self, inner: Posterior, scores: Tensor) -> None:
        super().__init__(inner)
        self.scores = scores

    @classmethod
    def fit(cls, inner: Posterior, x: Tensor, y: Tensor) -> Self:
        """Return `inner` with the nonconformity scores of held-out rows x and y."""
        base = inner(x)
        if isinstance(base, ClassPredictive):
            return cls(inner, (1 - base.probs.gather(1, y.long()[:, None])[:, 0]).sort(0).values)
        return cls(inner, ((y - base.mean).abs() / base.std).sort(0).values)

    def threshold(self, level: float) -> Tensor:
        """Return the score, `()` or `(c,)`, that a new row stays within with a probability of at least `level`."""
        counts = (~self.scores.isnan()).sum(0)
        places = ((counts + 1).double() * check_level(level) - 1e-9).ceil().long().clamp_min(1)
        if (places > counts).any():
            raise ValueError(
                f"level={level:g} needs at least {math.ceil(level / (1 - level) - 1e-9)} held-out rows, but "
                f"conformalize had {int(counts.min())}. Give it more rows, or ask for a lower level."
            )
        return self.scores.gather(0, places[None] - 1)[0]

    def describe(self) -> str:
        return f"conformal: from {len(self.scores):,} held-out rows"

    def changed(self, base: Any, latent: bool) -> Predictive[Tensor]:
        base.threshold = None if latent else self.threshold
        return base

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        message = "New rows change the model, so its conformal coverage is no longer guaranteed. Conformalize it again."
        warn(message, AccuracyWarning)
        return super()._condition_on(x, y, noise, weights)
