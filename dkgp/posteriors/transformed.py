"""One posterior seen through maps of its inputs, its targets and its predictions."""

import copy
import inspect
from abc import abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from dkgp.predictive import Posterior, Predictive, SamplePaths

# The arguments of `Posterior._condition_on`: inputs, targets, noise variances and weights.
Observed = tuple[Tensor, Tensor, Tensor | None, Tensor]


class Transformed(Posterior):
    """An inner posterior behind four maps, each of which is the identity unless a subclass overrides it.

    `_inputs` and `_observed` lead inwards; `_values` and `changed` lead outwards. The mean is mapped as a
    function value is, so a subclass whose map is not affine overrides `_mean` too.

    Args:
        inner: The posterior that does the work. Its shapes are taken over, and a subclass may then change them.
    """

    def __init__(self, inner: Posterior) -> None:
        self.inner = inner
        self._describe_as(inner)

    def around(self, inner: Posterior) -> Self:
        """Return the same transformation of another posterior, whose shapes may differ only in the batch."""
        other = copy.copy(self)
        other.inner, other.batch_shape = inner, inner.batch_shape
        return other

    def _inputs(self, x: Tensor) -> Tensor:
        """Map points to the inner posterior's inputs."""
        return x

    def _observed(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Observed:
        """Map new observations to those on which the inner posterior is conditioned."""
        return self._inputs(x), y, noise, weights

    def _values(self, values: Tensor) -> Tensor:
        """Map values of the inner posterior's function to values of this one's."""
        return values

    def changed(self, base: Any, latent: bool) -> Predictive[Tensor]:
        """Map the inner posterior's predictive `base`, of the function if `latent` is set, to this one's."""
        return base

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]:
        return self.changed(self.inner._predict(self._inputs(x), joint, latent), latent)

    def _mean(self, x: Tensor) -> Tensor:
        return self._values(self.inner._mean(self._inputs(x)))

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        x, y, noise, weights = self._observed(x, y, noise, weights)
        return self.around(self.inner._condition_on(x, y, noise, weights) if len(weights) else self.inner)

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        paths = self.inner._sample_paths(n, generator)
        return SamplePaths(lambda x: self._values(paths(self._inputs(x))), paths.error)

    def _tensor(self, x: Any) -> Tensor:
        return self.inner._tensor(x)

    def _probe_inputs(self) -> Tensor:
        return self.inner._probe_inputs()


class Adjusted(Transformed):
    """A warp or a calibration: a transformation that may stand in front of any family's own posterior."""

    @abstractmethod
    def describe(self) -> str:
        """Return one line for a model's summary, which says what is adjusted."""

    def _arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments, which a subclass keeps in attributes of the same names."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}


def layers(posterior: Posterior) -> list[Adjusted]:
    """Return the warps and calibrations in front of a family's own posterior, outermost first."""
    return [posterior, *layers(posterior.inner)] if isinstance(posterior, Adjusted) else []


def bare(posterior: Posterior) -> Posterior:
    """Return the family's own posterior, without any warp or calibration."""
    return bare(posterior.inner) if isinstance(posterior, Adjusted) else posterior


def numbers(values: Tensor) -> str:
    """Format a few numbers to three digits, separated by commas."""
    return ", ".join(f"{value:.3g}" for value in values.reshape(-1).tolist())
