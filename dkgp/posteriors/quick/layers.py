"""The quick forms of posteriors that are built from others: warps, calibrations and several outputs."""

from typing import Any

import numpy as np
import torch

from dkgp.posteriors.calibration import Rescaled
from dkgp.posteriors.quick.base import Form, Unsupported, view
from dkgp.posteriors.warp import Warped
from dkgp.predictive.mapped import NODES
from dkgp.predictive.quadrature import normal_rule


class QuickOutputs(Form):
    """The form of independent outputs, from each one's."""

    def __init__(self, outputs: list[Form]) -> None:
        self._outputs, self.is_gaussian = outputs, all(output.is_gaussian for output in outputs)

    def mean(self, x: np.ndarray) -> np.ndarray:
        return np.array([output.mean(x) for output in self._outputs])

    def moments(self, x: np.ndarray, latent: bool) -> tuple[np.ndarray, np.ndarray]:
        both = np.array([output.moments(x, latent) for output in self._outputs])
        return both[:, 0], both[:, 1]


class QuickRescaled(Form):
    """The form of a calibration, around that of its inner posterior."""

    def __init__(self, posterior: Rescaled, inner: Form) -> None:
        self._inner, self._factor, self.is_gaussian = inner, view(posterior.factor) ** 2, inner.is_gaussian

    def mean(self, x: np.ndarray) -> Any:
        return self._inner.mean(x)

    def moments(self, x: np.ndarray, latent: bool) -> tuple[Any, Any]:
        mean, variance = self._inner.moments(x, latent)
        return mean, variance * self._factor


class QuickWarped(Form):
    """The form of a warp, around that of its inner posterior. It takes `Mapped`'s quadrature through the warp's map."""

    is_gaussian = False

    def __init__(self, posterior: Warped, inner: Form) -> None:
        if not inner.is_gaussian:
            raise Unsupported
        nodes, self._weights = map(view, normal_rule(NODES, torch.zeros((), dtype=torch.float64, device="cpu")))
        self._inner, self._warp = inner, posterior.warp
        self._nodes = nodes[:, None] if posterior.output_shape else nodes

    def mean(self, x: np.ndarray) -> Any:
        return self.moments(x, False)[0]

    def moments(self, x: np.ndarray, latent: bool) -> tuple[Any, Any]:
        center, variance = self._inner.moments(x, latent)
        values = view(self._warp.outward(torch.from_numpy(center + variance**0.5 * self._nodes)))
        mean = self._weights.dot(values)
        return mean, self._weights.dot((values - mean) ** 2)
