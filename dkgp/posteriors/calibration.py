"""Calibration on held-out rows: a factor on the standard deviation, or temperature scaling (Guo et al. 2017)."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from dkgp.posteriors.recorded import is_censoring
from dkgp.posteriors.transformed import Adjusted, Observed, numbers
from dkgp.predictive import GaussianPredictive, Posterior, Predictive, SamplePaths
from dkgp.predictive.classes import AdjustedClasses
from dkgp.predictive.mapped import stretched

# A log-normal prior of this width keeps the temperature finite where no held-out row is wrong.
_TEMPERATURE_WIDTH = 1.0


def _best_factor(score: Callable[[float], Tensor], near: float) -> float:
    def loss(log: float) -> float:  # too small a factor can put a row outside a bounded support
        return min(-float(score(near * math.exp(log))), 1e100)

    found = minimize_scalar(loss, bounds=(-6, 3), method="bounded")
    return near * math.exp(found.x)


class Rescaled(Adjusted):
    """A regressor's posterior with the same means and rescaled standard deviations.

    Args:
        inner: The posterior before calibration.
        factor: The multiplier of every standard deviation: `()`, or `(c,)` for c outputs.
    """

    def __init__(self, inner: Posterior, factor: Tensor) -> None:
        super().__init__(inner)
        self.factor = factor

    @classmethod
    def fit(cls, inner: Posterior, x: Tensor, y: Tensor) -> Self:
        """Return `inner` with the factors that maximise the likelihood of held-out rows x and y, skipping NaN."""
        base, seen = inner(x), ~y.isnan().reshape(len(y), -1)
        y = y.where(~y.isnan(), base.mean)
        squares = ((y - base.mean).square() / base.variance).reshape(seen.shape)

        def best(output: int) -> float:
            def score(factor: float) -> Tensor:
                densities = stretched(base, y.new_tensor(factor)).log_prob(y).reshape(seen.shape)
                return densities[seen[:, output], output].sum()

            gaussian = squares[seen[:, output], output].mean().sqrt().item()
            if not gaussian > 0:
                return 1.0
            return gaussian if isinstance(base, GaussianPredictive) else _best_factor(score, gaussian)

        return cls(inner, y.new_tensor([best(output) for output in range(seen.shape[1])]).view(inner.output_shape))

    def describe(self) -> str:
        return f"calibrated: standard deviations × {numbers(self.factor)}"

    def changed(self, base: Any, latent: bool) -> Predictive[Tensor]:
        return stretched(base, self.factor)

    def _observed(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Observed:
        return x, y, noise if noise is None or is_censoring(noise) else noise / self.factor.square(), weights

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        paths = self.inner._sample_paths(n, generator)
        return SamplePaths(lambda x: torch.lerp(self.inner._mean(x), paths(x), self.factor), paths.error)


class Tempered(Adjusted):
    """A classifier's posterior under temperature scaling. The latent logits are left as they are.

    Args:
        inner: The posterior before calibration.
        temperature: The class probabilities are raised to the power 1 / `temperature`, and normalised.
    """

    def __init__(self, inner: Posterior, temperature: float) -> None:
        super().__init__(inner)
        self.temperature = temperature

    @classmethod
    def fit(cls, inner: Posterior, x: Tensor, y: Tensor) -> Self:
        """Return `inner` with the most probable temperature, given held-out rows x and their class indices y."""
        base = inner(x)

        def score(temperature: float) -> Tensor:
            penalty = (math.log(temperature) / _TEMPERATURE_WIDTH) ** 2 / 2
            return _tempered(base, temperature).log_prob(y).clamp_min(-700).sum() - penalty

        return cls(inner, _best_factor(score, 1.0))

    def describe(self) -> str:
        return f"calibrated: temperature {self.temperature:.3g}"

    def changed(self, base: Any, latent: bool) -> Predictive[Tensor]:
        return base if latent else _tempered(base, self.temperature)

    def _mean(self, x: Tensor) -> Tensor:
        return self._predict(x, False, False).mean


def _tempered(base: Any, temperature: float) -> AdjustedClasses:
    return AdjustedClasses(base, (base.probs.clamp_min(1e-300).log() / temperature).softmax(-1))
