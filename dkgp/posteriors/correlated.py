"""Correlated outputs, as one GP over pairs of a point and an output."""

from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.posteriors.transformed import Observed, Transformed
from dkgp.predictive import GaussianPredictive, Posterior, Predictive


def require_pairs(x: Tensor, count: int) -> None:
    """Refuse points x if their `pairs` with `count` outputs cannot fit in memory."""
    what = f"Pairing {x.shape[:-1].numel():,} rows with {count:,} correlated outputs"
    size = 8 * count * (x.shape[:-1].numel() * (2 * x.shape[-1] + count) + x.shape[-2] * count)
    linalg.require_memory(size, x.device, what, "Pass fewer rows or outputs, or unset correlated_outputs.")


def pairs(x: Tensor, count: int) -> Tensor:
    """Join each point of x `(..., m, d)` to each output's one-hot code, which gives `(..., m * count, d + count)`."""
    require_pairs(x, count)
    which = torch.eye(count, dtype=x.dtype, device=x.device).repeat(x.shape[-2], 1)
    return torch.cat([x.repeat_interleave(count, -2), which.expand(*x.shape[:-2], -1, -1)], -1)


class CorrelatedOutputs(Transformed):
    """A posterior over c outputs that inform each other. In `condition_on`, NaN marks an unobserved value.

    Args:
        stacked: The posterior over `pairs`, on standardised outputs.
        center: The outputs' means, `(c,)`.
        scale: Their standard deviations, `(c,)`.
        noise: Their noise variances `(c,)`, if those are fixed and not the stacked posterior's own.
    """

    def __init__(self, stacked: Posterior, center: Tensor, scale: Tensor, noise: Tensor | None) -> None:
        super().__init__(stacked)
        self._center, self._scale, self._noise, self._count = center, scale, noise, len(center)
        self.input_shape = torch.Size([stacked.input_shape[0] - self._count])
        self.output_shape, self._takes_gaps = center.shape, True

    def _unstacked(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (values.shape[-1] // self._count, self._count))

    def _inputs(self, x: Tensor) -> Tensor:
        return pairs(x, self._count)

    def _values(self, values: Tensor) -> Tensor:
        return self._center + self._scale * self._unstacked(values)

    def changed(self, base: Any, latent: bool) -> GaussianPredictive:
        mean, squares = self._values(base.mean), self._scale.square()
        variance, epistemic = (squares * self._unstacked(part) for part in (base.variance, base.epistemic_variance))
        scales = self._scale.repeat(mean.shape[-2])
        covariance = base.covariance * scales.outer(scales) if base.joint else None
        return GaussianPredictive(mean, variance, covariance, 2, epistemic)

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]:
        result: Any = super()._predict(x, joint, latent or self._noise is not None)
        return result if latent or self._noise is None else result.plus_noise(self._noise)

    def _observed(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Observed:
        values = ((y - self._center) / self._scale).flatten(-2)
        gaps = values.isnan().reshape(-1, values.shape[-1])
        if (gaps != gaps[0]).any():
            raise ValueError("y's NaN values must be in the same places throughout a batch.")
        seen, noise = ~gaps[0], self._noise if noise is None else noise
        if noise is not None:
            noise = (noise / self._scale.square()).expand(*noise.shape[:-2], *y.shape[-2:]).flatten(-2)[..., seen]
        return self._inputs(x)[..., seen, :], values[..., seen], noise, weights.repeat_interleave(self._count)[seen]

    def _arguments(self) -> dict[str, Any]:
        return {"stacked": self.inner, "center": self._center, "scale": self._scale, "noise": self._noise}

    def _probe_inputs(self) -> Tensor:
        return self.inner._probe_inputs()[:, : -self._count]
