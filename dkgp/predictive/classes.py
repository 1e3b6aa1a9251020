"""Class labels."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from dkgp._state import generator_or_fresh, standard_normal
from dkgp.predictive.gaussian import GaussianPredictive
from dkgp.predictive.quadrature import normal_cdf
from dkgp.predictive.tensors import TensorPredictive


class ClassPredictive(TensorPredictive):
    """A distribution over class indices. Its mean and variance are those of the classes' indicators.

    Args:
        latent: The logits.
        probs: The class probabilities `(..., m, classes)`, averaged over the logits.
        link: Turns draws of the logits into such probabilities.
    """

    def __init__(self, latent: GaussianPredictive, probs: Tensor, link: Callable[[Tensor], Tensor]) -> None:
        self.latent, self.joint, self._probs, self._link = latent, latent.joint, probs, link

    @property
    def probs(self) -> Tensor:
        return self._probs

    @property
    def mean(self) -> Tensor:
        return self._probs

    @property
    def variance(self) -> Tensor:
        return self._probs * (1 - self._probs)

    def log_prob(self, y: Any) -> Tensor:
        self._require_marginal()
        index, count = torch.as_tensor(y, device=self._probs.device), self._probs.shape[-1]
        if (
            index.shape[-1:] != self._probs.shape[-2:-1]
            or not ((index >= 0) & (index < count) & (index % 1 == 0)).all()
        ):
            raise ValueError(f"y must have a class index from 0 to {count - 1} for each of the points.")
        return (self._probs * torch.nn.functional.one_hot(index.long(), count)).sum(-1).log()

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        generator = generator_or_fresh(generator)
        totals = self._link(self.latent.sample(n, generator)).cumsum(-1)[..., :-1]
        uniform = normal_cdf(standard_normal(*totals.shape[:-1], 1, like=totals, generator=generator))
        return (uniform > totals).sum(-1)

    @property
    def covariance(self) -> NoReturn:
        raise _unordered("covariance")

    def cdf(self, y: Any) -> NoReturn:
        raise _unordered("cdf")

    def quantile(self, q: Any) -> NoReturn:
        raise _unordered("quantile or interval")


def _unordered(what: str) -> TypeError:
    return TypeError(f"Classes have no {what}. Use probs, or pass latent=True for the logits' uncertainty.")
