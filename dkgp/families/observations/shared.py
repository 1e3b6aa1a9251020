"""Curves and fields: the scores of the outputs' principal components become the targets of a few GPs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.families.intervals import left_out
from dkgp.families.observations.base import Lifted, Observations, refuse
from dkgp.kernels.adaptation import lengthscales
from dkgp.kernels.summary import Column, location_and_scale
from dkgp.likelihoods import Gaussian
from dkgp.posteriors import IndependentOutputs
from dkgp.posteriors.shared import OnComponents, OutputBasis
from dkgp.predictive import GaussianPredictive, Predictive
from dkgp.solvers import FitResult
from dkgp.training.run import joined

MOST_AUTOMATIC = 48
# "auto" stops once the other components hold this share of the squared error of those that it has; or after so many in
# turn whose GPs predict less than that share of their scores' variance.
_NEGLIGIBLE, _PATIENCE, _UNPREDICTABLE = 0.01, 3, 0.1
# Up to this many rows, "auto" lets the scores' GPs average over their hyperparameters.
_FEW_ROWS = 50
# Left-out components up to this multiple of their median size count as noise. Those of white noise are all below it.
_NOISE_EDGE = 2.5
_JUDGED_ROWS = 1000
_FEW_OUTPUTS, _GAP = 16, 30.0
# In an output's own factor, that of all outputs counts as this many rows.
_POOLED_ROWS = 5
# Beside its lengthscales, a GP has learned a variance, a mean and a noise from the rows that judge it.
_OTHER_HYPERPARAMETERS = 3


@dataclass(frozen=True, eq=False)
class SharedComponents(Observations):
    """c outputs as the scores of their principal components, from the largest.

    Attributes:
        columns: The origins of the inputs' columns.
        data: The caller's rows.
        basis: All the components that there are. Nothing is left out of it yet.
        rank: The caller's `output_rank`.
        rows: The rows with their scores `(n, r)`, for as many components as may be fitted.
        energies: The variance of every component's scores.
        may_average: Whether the scores' GPs may average over their hyperparameters.
        judged: For each GP that has been asked, its predictions of some rows, each left out.
    """

    columns: Sequence[Column]
    data: Dataset
    basis: OutputBasis
    rank: int | str
    rows: Dataset
    energies: Tensor
    may_average: bool
    judged: list[Predictive[Tensor]] = field(default_factory=list)

    option, joins_outputs, checks_intervals = "output_rank", True, True

    @classmethod
    def is_asked(cls, family: Any, n_outputs: int) -> bool:
        return family.output_rank is not None and n_outputs > 1

    @classmethod
    def of(cls, family: Any, data: Dataset, likelihoods: list[Any], columns: Sequence[Column]) -> Self:
        rank, (count, outputs) = family.output_rank, data.y.shape
        others = {"a likelihood other than 'gaussian'": not likelihoods[0].is_gaussian}
        refuse(cls.option, others | {"a mean of your own": family.mean not in ("constant", "linear", "zero")})
        if rank != "auto" and rank > outputs:
            raise ValueError(f"output_rank is {rank}, but y has only {outputs} outputs. Lower it, or pass 'auto'.")
        what = f"Finding the components of {count:,} rows of {outputs:,} outputs"
        linalg.require_memory(48 * count * outputs, data.y.device, what, "Pass fewer rows or outputs.")
        basis, energies = _principal_components(data)
        most = min(MOST_AUTOMATIC, 2 * count // 3) if rank == "auto" else rank
        most = max(1, min(most, int((energies > 1e-24 * energies[0]).sum())))
        noise = data.noise
        if noise is None and not likelihoods[0].learned:
            noise = torch.stack([one.variance for one in likelihoods]).to(data.y).expand_as(data.y)
        scores, noise = replace(basis, directions=basis.directions[:most]).scores(data.y, noise)
        may_average = count <= _FEW_ROWS or family.hyperparameters == "averaged"
        return cls(columns, data, basis, rank, Dataset(data.x, scores, data.weights, noise), energies, may_average)

    def lift(self, data: Dataset, kernel: Any, inducing_points: Tensor | None) -> Lifted:
        noise = Gaussian() if self.rows.noise is None else Gaussian(0.0)
        n_scarce = len(data.x) if self.may_average else None
        return Lifted(self.rows, [kernel], noise, list(self.columns), inducing_points, n_scarce)

    def has_enough(self, fits: list[FitResult]) -> bool:
        if self.rank != "auto":
            return False
        is_rest_negligible = self.energies[len(fits) :].sum() <= _NEGLIGIBLE * self._errors(fits).sum()
        return bool(is_rest_negligible) or len(fits) - self._useful(fits) >= _PATIENCE

    @property
    def _some(self) -> slice:
        return slice(None, None, 1 + (len(self.data.x) - 1) // _JUDGED_ROWS)

    @torch.no_grad()
    def _errors(self, fits: list[FitResult]) -> Tensor:
        """Return each GP's mean squared error on rows that are left out."""
        for i, fit in list(enumerate(fits))[len(self.judged) :]:
            rows = self.rows.output(i)
            some = rows.take(self._some)
            if len(some.x) == len(rows.x) and (exact := left_out.exact_on(fit.posterior, rows)):
                f = exact.leave_one_out(latent=True)  # its noisy form counts any jitter, which no prediction has
                noise = fit.likelihood(rows.x) if rows.noise is None else rows.noise
                self.judged.append(GaussianPredictive(f.mean, f.variance).plus_noise(noise))
            else:
                self.judged.append(left_out.predictor(fit.posterior, fit.likelihood, some)(some, some.weights))
        some, means = self.rows.take(self._some), torch.stack([one.mean for one in self.judged[: len(fits)]], 1)
        return some.weights @ (some.y[:, : len(fits)] - means).square() / some.weights.sum()

    def _useful(self, fits: list[FitResult]) -> int:
        """Return how many components there are up to the last one that the inputs predict; at least one."""
        some = self.rows.take(self._some)
        spread = some.weights @ some.y[:, : len(fits)].square() / some.weights.sum()
        return 1 + max([0, *(self._errors(fits) < (1 - _UNPREDICTABLE) * spread).nonzero()[:, 0].tolist()])

    def lower(self, fits: list[FitResult]) -> FitResult:
        history, useful = joined([fit.history for fit in fits]), self._useful(fits)
        if len(fits) < self.rows.y.shape[1] and not self.has_enough(fits):
            history.stopped = "max_time"
            message = f"max_time allowed only {len(fits)} component(s). The intervals include the rest. Raise max_time."
            warn(message, AccuracyWarning)
        fits = fits[:useful] if self.rank == "auto" else fits
        basis, coverage = self._calibrated(len(fits))
        own = torch.stack([(one.variance - one.epistemic_variance).mean() for one in self.judged[: len(fits)]])
        noise = own @ basis.loadings.square() + basis.factor.square() * basis.noise
        attributes = {"noise_variance_": noise}
        if None not in (scales := [lengthscales(fit.kernel, len(self.columns)) for fit in fits]):
            attributes["lengthscales_"] = torch.stack(scales)  # type: ignore[arg-type]
        found = {
            "output_rank": len(fits),
            "left_out_variance": (self.energies[len(fits) :].sum() / self.energies.sum()).nan_to_num().item(),
            "left_out_coverage": coverage,
        }
        return FitResult(
            OnComponents(IndependentOutputs([fit.posterior for fit in fits]), basis),
            sum(fit.log_evidence for fit in fits),
            fits[0].diagnostics | found,
            [fit.kernel for fit in fits],
            history=history,
            attributes=attributes,
        )

    def _calibrated(self, rank: int) -> tuple[OutputBasis, float]:
        """Return the first components with what they leave out, and the coverage of the rows that set their factors.

        The components were fitted to the rows, so a new row is further from them. Dividing each row's residual by one
        less its leverage allows for that, as in a regression of the outputs on the scores.
        """
        basis = replace(self.basis, directions=self.basis.directions[:rank])
        scores, (_, y, weights, _) = self.rows.y[self._some, :rank], self.data.take(self._some)
        shares, outward = weights / weights.sum(), basis.outward
        distance = (scores.square() / self.energies[:rank]).nan_to_num().sum(1)
        leverage = (1 + distance) * weights / self.data.weights.sum()
        missed = (y - basis.center - scores @ outward) / (1 - leverage).clamp_min(0.05)[:, None]
        _, sizes, vectors = torch.linalg.svd(shares.sqrt()[:, None] * missed / basis.scale, full_matrices=False)
        live = sizes[: max(1, min(len(y) - 1, y.shape[1]) - rank)]
        root, smooth = sizes[:, None] * vectors * basis.scale, int((live > _NOISE_EDGE * live.median()).sum())
        basis = replace(basis, left_out=root[:smooth].clone(), noise=root[smooth:].square().sum(0))

        predicted = basis.predictive(self.judged[:rank], latent=False)
        squares = (basis.center + scores @ outward + missed - predicted.mean).square() / predicted.variance
        varies = location_and_scale(y, weights)[2]
        if len(y) < 3:  # they say nothing of how far off a new row is
            return replace(basis, left_out=basis.scale[None]), 1.0
        if not varies.any():
            return basis, 1.0
        own = shares @ squares
        ratio = (len(y) * own + _POOLED_ROWS * own[varies].mean()) / (len(y) + _POOLED_ROWS)
        ratio = ratio.where(varies, 1.0).clamp_min(1e-4)
        coverage = shares @ (squares <= 1.96**2 * ratio)[:, varies].double().mean(1)
        free = max(len(self.data.x) - self.data.x.shape[1] - _OTHER_HYPERPARAMETERS, len(self.data.x) / 2)
        return replace(basis, factor=ratio.sqrt(), optimism=len(self.data.x) / free), coverage.item()


def _principal_components(data: Dataset) -> tuple[OutputBasis, Tensor]:
    """Return all the components of the targets, and the variances of their scores."""
    center, spread, varies = location_and_scale(data.y, data.weights)
    scale = spread.masked_scatter(varies, _units(spread[varies])) if varies.any() else spread
    rows = (data.weights / data.weights.sum()).sqrt()[:, None] * (data.y - center) * varies / scale
    _, sizes, directions = torch.linalg.svd(rows, full_matrices=False)
    signs = directions.gather(1, directions.abs().argmax(1, keepdim=True)).sign()
    zeros = torch.zeros_like(center)
    return OutputBasis(center, scale, directions * signs * varies, rows[:0], zeros, zeros + 1, 1.0), sizes.square()


def _units(spread: Tensor) -> Tensor:
    """Return the outputs' units, given their standard deviations.

    A few outputs are standardised. The points of a curve share a unit, since standardising would magnify its quiet
    parts. Only a wide gap between the sizes of two large groups shows that they are different quantities.
    """
    if len(spread) <= _FEW_OUTPUTS:
        return spread
    sizes, least = spread.sort().values, max(2, len(spread) // 20)
    is_top = torch.cat([sizes[1:] > _GAP * sizes[:-1], sizes[:1] > 0])
    is_top[:least], is_top[-least - 1 : -1] = False, False
    return sizes[is_top][torch.searchsorted(sizes[is_top], spread.contiguous())]
