"""The Gaussian predictive distribution of many outputs that are made of a few shared components."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._state import generator_or_fresh, standard_normal
from dkgp.predictive.gaussian import GaussianPredictive


class LowRankGaussian(GaussianPredictive):
    """The distribution of `center + scores @ loadings + e @ left_out + noise`, where e is standard normal in each row.

    A draw of a row is one coherent curve, even where the rows are treated one by one. No draw needs the covariance.

    Args:
        scores: The independent distributions `(..., m)` of the r components' scores. Only their moments count.
        center: The outputs' centres `(c,)`.
        directions: What a unit of each score's mean adds to the outputs, `(r, c)`.
        loadings: The same for a unit of its error.
        left_out: A root `(q, c)` of the covariance of the smooth part that the components leave out.
        noise: The variances `(c,)` of independent noise.
    """

    _event_dims = 2

    def __init__(
        self,
        scores: Sequence[Any],
        center: Tensor,
        directions: Tensor,
        loadings: Tensor,
        left_out: Tensor,
        noise: Tensor,
    ) -> None:
        self._scores, self._loadings, self._left_out, self._noise = scores, loadings, left_out, noise
        self.joint, self._mean = scores[0].joint, center + self._each("mean") @ directions
        self._variance = self._each("variance") @ loadings.square() + (left_out.square().sum(0) + noise)

    def _each(self, moment: str) -> Tensor:
        return torch.stack([getattr(score, moment) for score in self._scores], -1)

    @property
    def _epistemic(self) -> Tensor:  # type: ignore[override]
        return self._each("epistemic_variance") @ self._loadings.square() + self._left_out.square().sum(0)

    @property
    def _covariance(self) -> Tensor | None:  # type: ignore[override]
        if not self.joint:
            return None
        *batch, count, outputs = self._mean.shape
        what = f"The joint covariance of {count:,} points with {outputs:,} outputs"
        remedy = "Ask for fewer points, for standard deviations alone, or for draws."
        linalg.require_memory(24 * self._mean.numel() * count * outputs, self._mean.device, what, remedy)
        total = torch.einsum("...ijk,ka,kb->...iajb", self._each("covariance"), self._loadings, self._loadings)
        own = self._left_out.T @ self._left_out + self._noise.diag()
        total = total + torch.eye(count).to(own)[:, None, :, None] * own[:, None, :]
        return total.reshape(*batch, count * outputs, count * outputs)

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        n, generator = self._draw_count(n, copies=3), generator_or_fresh(generator)

        def normal(*last: int) -> Tensor:
            return standard_normal(n, *self._mean.shape[:-1], *last, like=self._mean, generator=generator)

        each = (GaussianPredictive(0 * s.mean, s.variance, s.covariance if s.joint else None) for s in self._scores)
        errors = torch.stack([one.from_normal(normal()) for one in each], -1) @ self._loadings
        errors = errors + normal(len(self._left_out)) @ self._left_out
        return (errors + self._mean).addcmul(normal(len(self._noise)), self._noise.sqrt())
