"""The predictive distribution of class labels."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import check_count, check_level
from dkgp._state import generator_or_fresh, standard_normal
from dkgp.predictive.gaussian import GaussianPredictive
from dkgp.predictive.limits import require_draws
from dkgp.predictive.quadrature import normal_cdf, sobol_normals
from dkgp.predictive.tensors import TensorPredictive

_DRAWS, _DRAWS_AT_ONCE = 256, 16


def entropy(probs: Tensor) -> Tensor:
    """Return the entropy `(...)`, in nats, of probabilities `(..., classes)`."""
    return torch.special.entr(probs).sum(-1)


class ClassPredictive(TensorPredictive):
    """A distribution over class indices. Its mean and variance are those of the one-hot labels.

    Args:
        latent: The distribution of the logits.
        probs: The class probabilities `(..., m, classes)`, averaged over the logits.
        link: Maps draws of the logits to class probabilities.
    """

    def __init__(self, latent: GaussianPredictive, probs: Tensor, link: Callable[[Tensor], Tensor]) -> None:
        self.latent, self.joint, self._probs, self._link = latent, latent.joint, probs, link

    @property
    def mutual_information(self) -> Tensor:
        """The mutual information, estimated from fixed Sobol draws of each point's logits, taken as independent."""
        mean, std = self.latent.mean, self.latent.std
        width = mean.shape[-1] if mean.ndim == self._probs.ndim else 1
        normals = sobol_normals(_DRAWS, width).to(mean).split(_DRAWS_AT_ONCE)

        def information(center: Tensor, spread: Tensor) -> Tensor:
            average = noise = center.new_zeros(())
            for normal in normals:
                probs = self._link(center + spread * normal.view(len(normal), *[1] * (center.ndim - 1), width))
                average, noise = average + probs.sum(0) / _DRAWS, noise + entropy(probs).sum(0) / _DRAWS
            return (entropy(average) - noise).clamp_min(0)

        core = 1 + mean.ndim - self._probs.ndim
        found = linalg.pointwise(information, mean, std, width=_DRAWS_AT_ONCE * self._probs.shape[-1], core=core)
        return torch.minimum(found, entropy(self._probs))

    @property
    def epistemic_variance(self) -> NoReturn:
        raise TypeError("Classes have no epistemic_variance. Use mutual_information, or latent=True for the logits'.")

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
        is_index = (index >= 0) & (index < count) & (index % 1 == 0)
        if index.shape[-1:] != self._probs.shape[-2:-1] or not is_index.all():
            raise ValueError(f"y must have a class index from 0 to {count - 1} for each of the points.")
        shape = linalg.broadcast(index.shape, self._probs.shape[:-1])
        return self._probs.expand(*shape, -1).gather(-1, index.long().expand(shape)[..., None])[..., 0].log()

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        generator, count = generator_or_fresh(generator), check_count("n", n)
        require_draws(count, self._probs.shape[:-1].numel(), 2, self._probs.device)
        probs = self.sample_probs(n, generator) if self.joint else self._probs
        normal = standard_normal(count, *self._probs.shape[:-1], 1, like=probs, generator=generator)

        def labels(chances: Tensor, numbers: Tensor) -> Tensor:
            return (normal_cdf(numbers) > chances.cumsum(-1)[..., :-1]).sum(-1)

        return linalg.pointwise(labels, probs, normal, width=probs.shape[-1], core=1)

    def sample_probs(self, n: int, generator: torch.Generator) -> Tensor:
        """Return the class probabilities `(n, ..., m, classes)` under `n` draws of the logits from `generator`."""
        return self._link(self.latent.sample(n, generator))

    def class_set(self, level: float = 0.95) -> Tensor:
        """Return the mask `(..., m, classes)` of the prediction sets at `level`. Each holds the likeliest class."""
        probs = self._probs
        if self.threshold is not None:
            return (1 - probs <= self.threshold(level)) | (probs == probs.amax(-1, keepdim=True))
        ranked, order = probs.sort(-1, descending=True)
        return (ranked.cumsum(-1) - ranked < check_level(level)).gather(-1, order.argsort(-1))

    def interval(self, level: float = 0.95) -> NoReturn:
        raise _unordered("quantile or interval")

    @property
    def covariance(self) -> NoReturn:
        raise _unordered("covariance")

    def cdf(self, y: Any) -> NoReturn:
        raise _unordered("cdf")

    def quantile(self, q: Any) -> NoReturn:
        raise _unordered("quantile or interval")


class AdjustedClasses(ClassPredictive):
    """A distribution over classes whose probabilities have been changed, as by a temperature or by class weights.

    Args:
        base: The distribution before.
        probs: The new probabilities, `(..., m, classes)`.
    """

    def __init__(self, base: Any, probs: Tensor) -> None:
        self._base, self._probs, self.joint = base, probs, base.joint

    @property
    def mutual_information(self) -> Tensor:
        """The entropy times the epistemic share of the entropy before the change."""
        return entropy(self._probs) * self._base.mutual_information / entropy(self._base.probs).clamp_min(1e-300)

    def sample_probs(self, n: int, generator: torch.Generator) -> Tensor:
        """Return draws of the probabilities before the change, which still say which labels go together."""
        return self._base.sample_probs(n, generator)

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        """Return the base's draws with as few labels changed as possible, which keeps their dependence."""
        generator, before = generator_or_fresh(generator), self._base.probs
        labels = self._base.sample(n, generator)
        keep, pick = normal_cdf(standard_normal(2, *labels.shape, 1, like=before, generator=generator))
        odds = (self._probs / before).expand(n, *before.shape).gather(-1, labels[..., None])
        gains = (self._probs - before).clamp_min(0).cumsum(-1)
        return labels.where((keep < odds)[..., 0], (pick * gains[..., -1:] > gains[..., :-1]).sum(-1))


def _unordered(what: str) -> TypeError:
    return TypeError(
        f"Classes have no {what}. Use probs or class_set, or pass latent=True for the logits' uncertainty."
    )
