"""What every repair shares."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from dkgp.predictive import Posterior, Predictive, SamplePaths


class Wrapper(Posterior):
    """Another posterior with something changed. All else is passed on.

    Attributes:
        inner: That posterior.
    """

    def __init__(self, inner: Posterior) -> None:
        self._hold(inner)

    def _hold(self, inner: Posterior) -> None:
        self.inner, self.device, self._functions, self._takes_gaps = (
            inner,
            inner.device,
            inner._functions,
            inner._takes_gaps,
        )
        self.input_shape, self.output_shape, self.batch_shape = inner.input_shape, inner.output_shape, inner.batch_shape

    def around(self, inner: Posterior) -> Self:
        """The same change to another posterior."""
        other = copy.copy(self)
        other._hold(inner)
        return other

    def describe(self) -> str:
        """What it changes, for a summary."""
        raise NotImplementedError

    def changed(self, base: Any, latent: bool) -> Predictive[Tensor]:
        """The inner posterior's prediction, as this one shows it."""
        raise NotImplementedError

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]:
        return self.changed(self.inner._predict(x, joint, latent), latent)

    def _tensor(self, x: Any) -> Tensor:
        return self.inner._tensor(x)

    def _mean(self, x: Tensor) -> Tensor:
        return self.inner._mean(x)

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        return self.around(self.inner._condition_on(x, y, noise, weights))

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        return self.inner._sample_paths(n, generator)

    def _probe_inputs(self) -> Tensor:
        return self.inner._probe_inputs()


def layers(posterior: Posterior) -> list[Wrapper]:
    """The repairs in front of a family's own posterior, from the outermost."""
    return [posterior, *layers(posterior.inner)] if isinstance(posterior, Wrapper) else []


def bare(posterior: Posterior) -> Posterior:
    """The family's own posterior."""
    return bare(posterior.inner) if isinstance(posterior, Wrapper) else posterior


def numbers(values: Tensor) -> str:
    """A few, briefly."""
    return ", ".join(f"{value:.3g}" for value in values.reshape(-1).tolist())
