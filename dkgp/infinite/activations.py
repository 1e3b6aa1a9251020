"""Pointwise nonlinearities. Each pairs a function with its dual activation, and applies no gain."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dkgp import linalg
from dkgp._checks import as_float64, check_count, check_non_negative
from dkgp._state import differentiating
from dkgp.gram import duals
from dkgp.gram.series import Series
from dkgp.infinite.base import Covariance, Layer, Signal, Walk, keep_number


class Pointwise(Layer):
    """An activation: a function that acts on each unit by itself."""

    @property
    def dual(self) -> duals.Dual:
        """The dual activation, which maps the inputs' covariance to the outputs' NNGP kernel and NTK."""
        raise NotImplementedError

    def output(self, signal: Signal, place: str) -> Signal:
        if not signal.gaussian:
            raise self.refusal(
                place,
                "has no Gaussian limit there, since its input is not Gaussian. Put a Dense or Conv before it, with "
                "no other activation, Dropout or Flatten in between. After a Residual, both branches must end that "
                "way. In place of one after a Concat, end each of its branches with one.",
            )
        return signal._replace(centered=False, gaussian=False)

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        dual = self.dual
        left, right = walk.sides(state, lambda variance: dual.side(variance, walk.tangent), dual.cost)
        if walk.loops and isinstance(dual, duals.Rectifier):
            return Covariance(*walk.loops.rectify(left, state.nngp, right, state.ntk, dual.leak), state.crossed)
        return Covariance(*dual.pair(left, state.nngp, right, state.ntk, walk.overwrite), state.crossed)


@dataclass(frozen=True)
class ReLU(Pointwise):
    """The rectifier, max(x, 0)."""

    dual = duals.Rectifier()

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return x.relu()


@dataclass(frozen=True)
class LeakyReLU(Pointwise):
    """The leaky rectifier: x above zero, and `negative_slope · x` below.

    Args:
        negative_slope: The slope below zero.
    """

    negative_slope: float = 0.01

    def __post_init__(self) -> None:
        keep_number(self, "negative_slope")

    @property
    def dual(self) -> duals.Dual:
        return duals.Rectifier(self.negative_slope)

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return functional.leaky_relu(x, self.negative_slope)


@dataclass(frozen=True)
class Abs(Pointwise):
    """The absolute value, |x|."""

    dual = duals.Rectifier(-1.0)

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return x.abs()


@dataclass(frozen=True)
class Erf(Pointwise):
    """The error function."""

    dual = duals.Erf()

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return x.erf()


@dataclass(frozen=True)
class GELU(Pointwise):
    """The Gaussian error linear unit, x Φ(x), in its exact form."""

    dual = duals.GELU()

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return functional.gelu(x)


@dataclass(frozen=True)
class Sin(Pointwise):
    """The sinusoid `a · sin(b x + c)`.

    Args:
        a: The amplitude.
        b: The angular frequency.
        c: The phase, in radians.
    """

    a: float = 1.0
    b: float = 1.0
    c: float = 0.0

    def __post_init__(self) -> None:
        for name in "abc":
            keep_number(self, name)

    @property
    def dual(self) -> duals.Dual:
        return duals.Sinusoid(self.a, self.b, self.c)

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return self.a * (self.b * x + self.c).sin()


class _ByQuadrature(Pointwise):
    degree: int
    function: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "degree", check_count(f"{type(self).__name__}'s degree", self.degree, least=2))
        what = f"{type(self).__name__}'s series of degree {self.degree:,}"
        linalg.require_memory(64 * self.degree**2, torch.device("cpu"), what, "Lower degree.")

    @property
    def dual(self) -> Series:
        return Series(self.function, self.degree + self.degree % 2)

    def apply(self, x: Tensor, *weights: Any) -> Tensor:
        return self.function(x)

    def error(self, variance: Any = 1.0) -> float:
        """Return the share of E[f²] or E[f′²] that the series only approximates.

        The kernels' errors are of that order at most, and are largest for points that nearly coincide.

        Args:
            variance: The variance of the activation's inputs.
        """
        check_non_negative("variance", variances := as_float64("variance", variance))
        return self.dual.error(variances)


@dataclass(frozen=True)
class Activation(_ByQuadrature):
    """Any pointwise function, through a Hermite series whose coefficients come from quadrature.

    It warns where its `error` is above 1%.

    Args:
        function: A torch function, or a module with no weights. To be saved, it should be a module.
        degree: The number of terms. Inputs of large variance, and functions with kinks, need more.
    """

    function: Callable[[Tensor], Tensor]
    degree: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        x = torch.linspace(-3, 4, 6, dtype=torch.float64, device="cpu").reshape(2, 3)
        try:
            with differentiating():
                together = self.function(x.clone().requires_grad_().clone()).detach()
            apart = [self.function(one) for one in x.clone().reshape(6, 1, 1)]
            pointwise = together.shape == x.shape and torch.allclose(together.flatten(), torch.cat(apart).flatten())
        except (TypeError, AttributeError, RuntimeError, ValueError) as error:
            raise TypeError(
                f"Activation's function must take a float64 tensor through torch, but {self.function!r} raised: {error}"
            ) from error
        if not pointwise or not together.isfinite().all():
            raise ValueError(
                f"Activation's function must be finite, and act on each number by itself. {self.function!r} does not."
            )


@dataclass(frozen=True)
class Tanh(_ByQuadrature):
    """The hyperbolic tangent, through a Hermite series.

    Args:
        degree: The number of terms. Inputs of large variance need more.
    """

    degree: int = 64
    function = staticmethod(torch.tanh)


@dataclass(frozen=True)
class SiLU(_ByQuadrature):
    """The sigmoid linear unit, x · sigmoid(x), through a Hermite series.

    Args:
        degree: The number of terms. Inputs of large variance need more.
    """

    degree: int = 64
    function = staticmethod(functional.silu)
