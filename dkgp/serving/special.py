"""Special functions that onnxruntime lacks in float64, made of the operations that it has."""

import math
from functools import cache

import numpy as np
import torch
from scipy import special
from torch import Tensor

_ERFC_DEGREE, _ERFC_REACH = 20, 28.0


def log1p(x: Tensor) -> Tensor:
    """Return log(1 + x), with a correction for the rounding of the sum."""
    u = 1 + x.double()
    return torch.where(x.abs() < 0.5, u.log() - ((u - 1) - x) / u, u.log())


def expm1(x: Tensor) -> Tensor:
    """Return exp(x) − 1, without cancellation near zero."""
    return torch.where(x.abs() < 0.5, (x / 2).tanh() * (x.exp() + 1), x.exp() - 1)


def sinh(x: Tensor) -> Tensor:
    """Return the hyperbolic sine."""
    return (expm1(x) - expm1(-x)) / 2


def asinh(x: Tensor) -> Tensor:
    """Return the inverse hyperbolic sine."""
    size = x.abs()
    return x.sign() * log1p(size + size * size / (1 + (1 + size * size).sqrt()))


def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """Return log(exp(a) + exp(b))."""
    return torch.maximum(a, b) + log1p(torch.where(a == b, 1.0, (-(a - b).abs()).exp()))


@cache
def _erfc_coefficients() -> list[float]:
    """Interpolate log(erfcx(z) / t), which is smooth in t = 2 / (2 + z), by a polynomial in 2t − 1."""

    def smooth(t: np.ndarray) -> np.ndarray:
        return np.log(special.erfcx(2 / t - 2) / t)

    series = np.polynomial.Chebyshev.interpolate(smooth, _ERFC_DEGREE, [2 / (2 + _ERFC_REACH), 1])
    return series.convert(domain=[0, 1], kind=np.polynomial.Polynomial).coef[::-1].tolist()


def erfc(x: Tensor) -> Tensor:
    """Return 1 − erf(x), with a small relative error in the upper tail too."""
    z = x.double().abs().clamp_max(_ERFC_REACH)
    t = 2 / (2 + z)
    first, *others = _erfc_coefficients()
    u, total = 2 * t - 1, z.new_full((), first)
    for coefficient in others:
        total = total * u + coefficient
    upper = t * (total - z * z).exp()
    return torch.where(x < 0, 2 - upper, upper)


def ndtri(p: Tensor) -> Tensor:
    """Return the standard normal's quantiles, by Newton's method on the logarithm of the nearer tail."""
    tail = torch.minimum(p, 1 - p)
    target = tail.clamp_min(1e-300).log()
    z = (-2 * target - (-2 * target * math.tau).log()).clamp_min(0).sqrt()
    for _ in range(6):
        beyond = erfc(z / math.sqrt(2)) / 2
        z = z + (beyond.log() - target) * beyond * math.sqrt(math.tau) * (z * z / 2).exp()
    return torch.where(tail == 0, math.inf, z) * (p - 0.5).sign()


def atan2(y: Tensor, x: Tensor) -> Tensor:
    """Return the angle of a point. One step of Newton's method brings float32's answer to full precision."""
    y, x = y.double(), x.double().where((x != 0) | (y != 0), 1.0)
    angle = (y.abs() / x.abs()).float().atan().double()
    angle = torch.where(x < 0, math.pi - angle, angle)
    sine, cosine = angle.sin(), angle.cos()
    angle = angle + (y.abs() * cosine - x * sine) / (x * cosine + y.abs() * sine)
    return torch.where(y < 0, -angle, angle)


def complement(x: Tensor) -> Tensor:
    """Return √(1 − x²): the cosine of the angle whose sine is x."""
    return ((1 - x) * (1 + x)).sqrt()
