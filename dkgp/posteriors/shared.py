"""Many outputs through a few principal components, each with its own GP (Higdon et al. 2008)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dkgp._state import standard_normal
from dkgp.posteriors.derivatives import latent_slope_variance
from dkgp.posteriors.exact import ExactPosterior
from dkgp.posteriors.independent import IndependentOutputs
from dkgp.posteriors.lowered import Lowered
from dkgp.posteriors.transformed import Observed
from dkgp.predictive import Predictive, SamplePaths
from dkgp.predictive.limits import for_each, require_path_values, require_prediction
from dkgp.predictive.low_rank import LowRankGaussian


@dataclass(frozen=True, eq=False)
class OutputBasis:
    """How r scores make c outputs, and what they leave out.

    Attributes:
        center: The outputs' means `(c,)`.
        scale: The units `(c,)` in which the components were found.
        directions: The components `(r, c)`, which are orthonormal in those units.
        left_out: A root `(q, c)` of the covariance of the smooth part of what they leave out, in the caller's units.
        noise: The variances `(c,)` of the rest.
        factor: The multiplier `(c,)` of each output's standard deviation.
        optimism: A further multiplier of the scores' standard deviations.
    """

    center: Tensor
    scale: Tensor
    directions: Tensor
    left_out: Tensor
    noise: Tensor
    factor: Tensor
    optimism: float

    @property
    def outward(self) -> Tensor:
        """What a unit of each score adds to the outputs, `(r, c)`."""
        return self.directions * self.scale

    @property
    def loadings(self) -> Tensor:
        """The same for a unit of a score's error."""
        return self.outward * (self.factor * self.optimism)

    def scores(self, y: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the scores `(..., r)` of outputs `(..., c)`, and their noise variances if the outputs' are known."""
        inward = (self.directions / self.scale).T
        return (y - self.center) @ inward, None if noise is None else noise @ inward.square()

    def predictive(self, scores: Sequence[Predictive[Tensor]], latent: bool) -> LowRankGaussian:
        """Return the outputs' distribution, given that of each score."""
        noise = (torch.finfo(self.noise.dtype).eps * self.scale).square() + (not latent) * self.factor**2 * self.noise
        return LowRankGaussian(scores, self.center, self.outward, self.loadings, self.left_out * self.factor, noise)


class OnComponents(Lowered):
    """The posterior of c outputs, from the posteriors of r scores.

    In a prediction, what the components leave out is independent between rows. A sample path must be continuous, so it
    has the same draw of that part everywhere.

    Args:
        inner: The scores' posteriors.
        basis: The components.
    """

    inner: Any

    def __init__(self, inner: IndependentOutputs, basis: OutputBasis) -> None:
        super().__init__(inner)
        # A joint prediction forms no covariance over the outputs unless it is asked for one.
        self.basis, self.output_shape, self._functions = basis, basis.center.shape, 0

    @property
    def log_marginal_likelihood(self) -> Tensor:
        """The log evidence of the scores."""
        return torch.stack([gp.log_marginal_likelihood for gp in self.inner.outputs]).sum(0)

    def leave_one_out(self, latent: bool = False) -> Predictive[Tensor]:
        """Predict each row's scores from the other rows. The components, which all rows have shaped, stay.

        Args:
            latent: Predict the function, and not the row's noisy values.
        """
        if not all(isinstance(gp, ExactPosterior) for gp in self.inner.outputs):
            raise ValueError("With output_rank, leave_one_out needs inference='exact'. Use held-out rows.")
        return self.basis.predictive([gp.leave_one_out(latent) for gp in self.inner.outputs], latent)

    def _require_room(self, x: Tensor, numbers: int) -> None:
        batch, count = self._batch_and_count(x)
        require_prediction(batch.numel() * count, numbers * len(self.basis.center), self.device)

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]:
        self._require_room(x, 4)
        return self.basis.predictive(for_each(lambda gp: gp(x, joint, latent), self.inner.outputs), latent)

    def _mean(self, x: Tensor) -> Tensor:
        self._require_room(x, 2)
        return super()._mean(x)

    def _values(self, values: Tensor) -> Tensor:
        return self.basis.center + values @ self.basis.outward

    def _slope_variance(self, x: Tensor, columns: Tensor) -> Tensor:
        """Return the variances `(m, k, c)` of the slopes that the components give."""
        each = [latent_slope_variance(gp, x, columns) for gp in self.inner.outputs]
        return torch.stack(each, -1) @ self.basis.loadings.square()

    def _observed(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Observed:
        return x, *self.basis.scores(y, noise), weights

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        basis, paths = self.basis, self.inner._sample_paths(n, generator)
        loadings = basis.loadings
        offsets = standard_normal(n, len(basis.left_out), like=loadings, generator=generator) @ basis.left_out

        def values(x: Tensor) -> Tensor:
            mean = self.inner._mean(x)
            require_path_values(n, mean.shape[:-1].numel() * len(basis.center), self.device)
            constant = (offsets * basis.factor).view(n, *[1] * (mean.ndim - 1), -1)
            return ((paths(x) - mean) @ loadings).add_(constant).add_(self._values(mean))

        return SamplePaths(values, paths.error)

    def _arguments(self) -> dict[str, Any]:
        return {"inner": self.inner, "basis": self.basis}
