"""Heavy tails and skew for a Gaussian prediction, by Johnson's (1949) S_U law with the same mean."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dkgp.posteriors.transformed import Adjusted
from dkgp.predictive import Posterior, Predictive
from dkgp.predictive.mapped import Mapped


@dataclass(frozen=True, eq=False)
class _Sinh:
    """The map from a Gaussian's values to those with tails. `shape` is as for `Tailed`."""

    mean: Tensor
    std: Tensor
    shape: Tensor

    @property
    def _parts(self) -> tuple[Tensor, Tensor]:
        """The size of a unit of sinh, and the mean of sinh."""
        scale, weight, skew = self.shape
        return self.std * scale / (weight * skew.cosh()), skew.sinh() * (weight.square() / 2).exp()

    def _sinh(self, y: Tensor) -> Tensor:
        size, level = self._parts
        return (y - self.mean) / size + level

    def inward(self, y: Tensor) -> Tensor:
        return self.mean + self.std * (self._sinh(y).asinh() - self.shape[2]) / self.shape[1]

    def outward(self, z: Tensor) -> Tensor:
        size, level = self._parts
        return self.mean + size * ((self.shape[1] * (z - self.mean) / self.std + self.shape[2]).sinh() - level)

    def log_slope(self, y: Tensor) -> Tensor:
        return (self.std / self.shape[1] / self._parts[0] / torch.hypot(self._sinh(y), y.new_ones(()))).log()


class WithTails(Mapped):
    """A distribution whose errors about its mean are stretched, the more the larger they are.

    Args:
        base: The distribution before. The mean and the variance given here are exact if it is Gaussian.
        shape: As for `Tailed`.
    """

    def __init__(self, base: Any, shape: Tensor) -> None:
        super().__init__(base, _Sinh(base.mean, base.std, shape))
        self._shape = shape

    @property
    def mean(self) -> Tensor:
        return self.base.mean

    @property
    def variance(self) -> Tensor:
        scale, weight, skew = self._shape
        of_sinh = weight.square().expm1() * (weight.square().exp() * (2 * skew).cosh() + 1) / 2
        return self.base.variance * of_sinh * (scale / (weight * skew.cosh())).square()


class Tailed(Adjusted):
    """A posterior whose new observations have heavy tails or skew. Its means and its latent function stay as they are.

    A standardised error e becomes `scale · sinh(weight · e + skew) / (weight · cosh(skew))`, less its mean.

    Args:
        inner: A posterior with Gaussian predictions.
        shape: The scale, the weight of the tails and the skew, `(3,)`. Towards a weight of 0 it is Gaussian.
    """

    def __init__(self, inner: Posterior, shape: Tensor) -> None:
        super().__init__(inner)
        self.shape = shape

    def describe(self) -> str:
        return "tails: scale {:.2f}, weight {:.2f}, skew {:.2f}".format(*self.shape.tolist())

    def changed(self, base: Any, latent: bool) -> Predictive[Tensor]:
        return base if latent else WithTails(base, self.shape)
