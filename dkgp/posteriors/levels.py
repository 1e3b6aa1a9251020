"""Several fidelities, as one GP over pairs of a point and a level."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dkgp.posteriors.independent import outputs_of
from dkgp.posteriors.lowered import Lowered
from dkgp.posteriors.recorded import blanked
from dkgp.posteriors.transformed import Observed
from dkgp.predictive import GaussianPredictive, Posterior, Predictive, SamplePaths
from dkgp.predictive.ensemble import Ensemble
from dkgp.predictive.gaussian import DeferredGaussian

# A value names a level if it is this near, relative to the level or to the gap between levels, as in float32.
_ROUNDING = 1e-5


@dataclass(frozen=True, eq=False)
class Levels:
    """The k levels of a fidelity, and the units of the targets at each.

    Attributes:
        column: The column of the inputs that names a row's level.
        label: How messages refer to that column.
        values: The levels `(k,)`, from the lowest.
        center: The mean of each one's targets.
        scale: Their standard deviation, over that of the highest level's.
        noise: Their noise variance, if that is fixed.
    """

    column: int
    label: str
    values: Tensor
    center: Tensor
    scale: Tensor
    noise: Tensor | None

    def nearest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the index `(..., m)` of the level nearest to each point, and whether the point is at that level."""
        distance, index = (x[..., self.column, None].detach() - self.values).abs().min(-1)
        gap = self.values.diff().min()
        return index, distance <= (_ROUNDING * self.values.abs().maximum(gap)).minimum(gap / 100)[index]

    def index(self, x: Tensor) -> Tensor:
        """Return each point's level `(..., m)`, or refuse one that is unknown."""
        index, is_known = self.nearest(x)
        if not is_known.all():
            raise ValueError(
                f"The fidelity, {self.label}, has {x[..., self.column][~is_known][0].item():.8g}, but the model was "
                f"fitted to the levels {', '.join(f'{one:.8g}' for one in self.values.tolist())}. Give one of those, "
                "or call fit on rows that include the new level."
            )
        return index

    def lifted(self, x: Tensor) -> Tensor:
        """Return points with 0 for the fidelity, so that no other column moves, and then each level's indicator."""
        which = torch.nn.functional.one_hot(self.index(x), len(self.values))
        return torch.cat([blanked(x, self.column), which.to(x)], -1)

    def lowered(self, x: Tensor) -> Tensor:
        """Return `lifted` points `(m, d + k)` as the caller's."""
        x, which = x.clone().tensor_split([-len(self.values)], -1)
        x[:, self.column] = self.values[which.argmax(1)]
        return x

    def inward(self, x: Tensor, y: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return rows as lifted points, standardised targets, and any known noise variances in those units."""
        index = self.index(x)
        noise = self.noise[index] if noise is None and self.noise is not None else noise
        scale = self.scale[index]
        return self.lifted(x), (y - self.center[index]) / scale, None if noise is None else noise / scale.square()

    def outward(self, x: Tensor, values: Tensor) -> Tensor:
        """Return standardised values at points x in the caller's units."""
        index = self.index(x)
        return self.center[index] + self.scale[index] * values


class OnLevels(Lowered):
    """A posterior that predicts each point at the level that one of its columns names.

    Args:
        inner: The posterior over `Levels.lifted` points, on standardised targets.
        levels: The levels.
    """

    def __init__(self, inner: Posterior, levels: Levels) -> None:
        super().__init__(inner)
        self.levels, self.input_shape = levels, torch.Size([inner.input_shape[0] - len(levels.values)])

    @property
    def log_marginal_likelihood(self) -> Tensor:
        """The log evidence of all rows, in the caller's units."""
        gp: Any = self.inner
        return gp.log_marginal_likelihood - self.levels.scale[self.levels.index(self._known)].log() @ gp._rows.weights

    @property
    def _known(self) -> Tensor:
        return self.levels.lowered(self.inner._rows.x)  # type: ignore[attr-defined]

    def leave_one_out(self, latent: bool = False) -> Predictive[Tensor]:
        """Predict each training row from all the others, of any level.

        Args:
            latent: Predict the function, and not the row's noisy value.
        """
        return self.in_units(self._known, self.inner.leave_one_out(latent))  # type: ignore[attr-defined]

    def in_units(self, x: Tensor, base: Any, noisy: bool = False, centered: bool = True) -> Predictive[Tensor]:
        """Return a standardised distribution at x in the caller's units.

        Args:
            x: The caller's points.
            base: A Gaussian, or a mixture of them.
            noisy: Add the levels' fixed noise.
            centered: Add the levels' means.
        """
        levels = self.levels

        def changed(_: Tensor, part: Any, index: Tensor) -> GaussianPredictive:
            scale = levels.scale[index]
            mean = levels.center[index] * centered + scale * part.mean
            variance, epistemic = (scale.square() * one for one in (part.variance, part.epistemic_variance))
            noise = levels.noise[index] if noisy and levels.noise is not None else torch.zeros_like(scale)

            def covariance() -> Tensor:
                return part.covariance * (scale[..., None] * scale[..., None, :]) + noise.diag_embed()

            if isinstance(part, DeferredGaussian):
                return DeferredGaussian(GaussianPredictive(mean, variance + noise, None, 1, epistemic), covariance)
            return GaussianPredictive(mean, variance + noise, covariance() if part.joint else None, 1, epistemic)

        if not isinstance(base, Ensemble):
            return changed(x, base, levels.index(x))
        whole = changed(x, GaussianPredictive(base.mean, base.variance), levels.index(x))
        return base.through(changed, x, levels.index(x), (whole.mean, whole.variance))

    def _inputs(self, x: Tensor) -> Tensor:
        return self.levels.lifted(x)

    def _observed(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Observed:
        return *self.levels.inward(x, y, noise), weights

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]:
        is_fixed = self.levels.noise is not None
        return self.in_units(x, self.inner._predict(self._inputs(x), joint, latent or is_fixed), not latent)

    def _mean(self, x: Tensor) -> Tensor:
        return self.levels.outward(x, self.inner._mean(self._inputs(x)))

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        paths = self.inner._sample_paths(n, generator)
        return SamplePaths(lambda x: self.levels.outward(x, paths(self._inputs(x))), paths.error)

    def _arguments(self) -> dict[str, Any]:
        return {"inner": self.inner, "levels": self.levels}

    def _probe_inputs(self) -> Tensor:
        return self.levels.lowered(self.inner._probe_inputs())


def levels_behind(posterior: Posterior) -> Levels | None:
    """Return the levels of a model's first output, if it has a fidelity."""
    return first.levels if isinstance(first := outputs_of(posterior)[0], OnLevels) else None
