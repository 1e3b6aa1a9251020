"""A regression on a table: a tabular kernel, with a learned warp of the targets and noise that varies, if wanted."""

import math

import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.gp.means import adapt_mean
from dkgp.kernels import Sum
from dkgp.kernels.adaptation import WeakPrior, adapt
from dkgp.kernels.summary import DataSummary, location_and_scale
from dkgp.likelihoods import Gaussian
from dkgp.models.tabular.folds import FoldModel
from dkgp.models.tabular.gram import Embedding, Gram
from dkgp.models.tabular.spread import Modulated, Spread, VaryingNoise
from dkgp.posteriors.asinh import Asinh
from dkgp.solvers import GPPrior

# Noise variances, as shares of the targets' variance.
_TYPICAL_NOISE, _NOISE_WIDTH = 0.1, 3.0
_NOISE_FLOOR = {torch.float64: 1e-8, torch.float32: 1e-4}
# In standard deviations of the targets: where the warp's centre starts below the median, and its first and least knee.
_CENTER, _KNEE, _LEAST_KNEE, _WARP_WIDTH = 1.5, 1.6, 0.02, 1.5
_LEAST_RESOLUTION = 1e-4
# Held-out errors are scored as Student-t, at the best of these scales, since the tails are fitted afterwards.
_FREEDOM, _SCALES = 5, [math.exp(step / 20) for step in range(-20, 21)]


class TabularRegression(FoldModel):
    """The hyperparameters of an exact GP on a table.

    Args:
        kernel: A sum of an `Additive` kernel and then `Embedded` ones with radial bases. It is copied.
        data: All training rows.
        varies: Whether the noise, and the size of the interactions, vary with the columns.
        warps: Whether the targets are warped.
        dtype: The precision of the matrices in training.
    """

    def __init__(self, kernel: Sum, data: DataSummary, varies: bool, warps: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.precision, self.unit = dtype, location_and_scale(data.y, data.weights)[1]
        self.kernel, hints = adapt(kernel, data, self.unit.square())
        self.mean, of_mean = adapt_mean("constant", data)
        first, floor = (share * self.unit.item() ** 2 for share in (_TYPICAL_NOISE, _NOISE_FLOOR[dtype]))
        gaps = [i for i, column in enumerate(data.columns) if column.kind == "gap"]
        noise = (
            VaryingNoise(Spread(), first, floor, gaps)
            if varies
            else Gaussian(first, learned=True, floor=floor, gaps=gaps)
        )
        self.noise = noise.to(data.x.device)
        self.priors = [*hints.priors, of_mean[0]._replace(width=0.5)]
        self.priors.append(WeakPrior(noise.raw_variances, noise.raw_variances.detach().clone(), _NOISE_WIDTH))
        self.priors += noise.spread.place(data) if isinstance(noise, VaryingNoise) else []
        self.targets = _Targets(data.y, data.weights) if warps else None
        if self.targets:
            self.priors.append(WeakPrior(self.targets.shape, torch.zeros_like(self.targets.shape), _WARP_WIDTH))

    @property
    def warp(self) -> Asinh | None:
        """The warp of the targets, if there is one."""
        return self.targets.warp() if self.targets else None

    @property
    def prior(self) -> GPPrior:
        """The kernel and the mean of the warped targets."""
        if not isinstance(self.noise, VaryingNoise):
            return GPPrior(self.kernel, self.mean)
        (name, additive), *others = zip(self.kernel.names, self.kernel.kernels, strict=True)
        terms = {name: additive} | {name: Modulated(term, self.noise.spread) for name, term in others}
        return GPPrior(Sum(**terms), self.mean)

    def _seen(self, rows: Dataset) -> tuple[Embedding, Tensor, Tensor, Tensor]:
        """Return the embedding, and the standardised residuals, noise variances and log slopes of the warp."""
        noise, factors = Gaussian.forward(self.noise, rows.x) / self.unit.square(), torch.ones_like(rows.y)
        if isinstance(self.noise, VaryingNoise):
            logarithm = self.noise.spread(rows.x)
            noise, factors = noise * logarithm.exp(), self.noise.spread.amplitude(logarithm)
        z, slopes = self.targets.warped(rows.y) if self.targets else (rows.y, torch.zeros_like(rows.y))
        embedding = Embedding.of(self.kernel, rows.x, factors, self.unit, self.precision)
        return embedding, (z - self.mean(rows.x)) / self.unit, noise, slopes

    def evidence(self, rows: Dataset, held: Dataset | None) -> tuple[Tensor, Tensor | None]:
        embedding, residuals, noise, slopes = self._seen(rows)
        gram, found = Gram(self.kernel, embedding, embedding), None
        with torch.no_grad():
            inverse, value = gram.inverse((noise / rows.weights).to(self.precision))
            alpha = inverse @ residuals.to(inverse)
            value = value + alpha.double() @ residuals / 2
            if held is not None:
                other, targets, own_noise, own_slopes = self._seen(held)
                cross = Gram(self.kernel, other, embedding).matrix
                spreads = ((other.variances - (cross @ inverse * cross).sum(1)).clamp_min(0) + own_noise).sqrt()
                found = torch.stack([(targets - cross @ alpha) / spreads, own_slopes - spreads.log(), held.weights])
            w = inverse.addr_(alpha, alpha, beta=0.5, alpha=-0.5)
        pull = gram.contracted(w) + w.diagonal().double() @ (noise / rows.weights) + alpha.double() @ residuals
        repeats = (rows.weights - 1) @ noise.log() / 2
        return value + (pull - pull.detach()) + repeats - rows.weights @ slopes, found

    @staticmethod
    def score(each: list[Tensor]) -> float:
        errors, constants, weights = torch.cat(each, 1)
        scales = errors.new_tensor(_SCALES)[:, None]
        densities = -(_FREEDOM + 1) / 2 * ((errors / scales).square() / _FREEDOM).log1p() - scales.log()
        return ((densities + constants) @ weights).max().item()


class _Targets(torch.nn.Module):
    """The centre and the knee of an `Asinh` warp, as two numbers that start at zero."""

    def __init__(self, y: Tensor, weights: Tensor) -> None:
        super().__init__()
        center, self.unit, _ = location_and_scale(y, weights)
        self.y, self.weights, self.median = y, weights, (y.median() - (-y).median()) / 2
        self.side = torch.where(weights @ ((y - center) / self.unit) ** 3 < 0, -1.0, 1.0)
        self.values = y.unique()
        gaps = self.values.diff()
        nearest = torch.minimum(torch.cat([gaps[:1], gaps]), torch.cat([gaps, gaps[-1:]]))
        self.resolutions = (nearest / 2).clamp_min(_LEAST_RESOLUTION * self.unit)
        self.shape = torch.nn.Parameter(y.new_zeros(2))

    def warp(self) -> Asinh:
        center = self.median + self.side * self.unit * (self.shape[0] - _CENTER)
        return Asinh.matching(self.y, self.weights, center, self.unit * (_KNEE * self.shape[1].exp() + _LEAST_KNEE))

    def warped(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return some of the targets warped, and the warp's mean log slope up to halfway to the nearest other value.

        The slope at the value itself would let a warp gain without bound from ties, such as many zeros.
        """
        warp, half = self.warp(), self.resolutions[torch.searchsorted(self.values, y)]
        return warp.inward(y), ((warp.inward(y + half) - warp.inward(y - half)) / (2 * half)).log()
