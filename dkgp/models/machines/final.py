"""The final GP of a trained machine, whose confidence is set by rows that the machine never saw."""

import copy
import math
from typing import Any

import gpytorch
import torch
from torch import Tensor

from dkgp.data import Dataset, holdout
from dkgp.gp.means import constant
from dkgp.kernels import DeepKernel
from dkgp.likelihoods.base import Beliefs
from dkgp.models.deep.posterior import DeepPosterior, embed
from dkgp.models.machines.graph import NodeFeatures
from dkgp.models.machines.kernel import InducingFeatures
from dkgp.solvers import SVGP, Cholesky, GPPrior, Solution, selection, svgp
from dkgp.training import FitContext

MOST_EXACT_ROWS = 2000
_PROBES = 4
# With less than these seconds left, a GP that is only calibrated learns from this many rows.
_HURRIED_SECONDS, _HURRIED_ROWS = 3.0, 5000
# Its share of the time that is left. A rival's calibration and the real solve may both follow.
_CALIBRATION_SHARE = 0.2
# The passes over the rows for a likelihood that is not Gaussian, and the most rows in all of them.
_PASSES, _PASSED_ROWS = 12, 200_000


class FinalGP:
    """The GP with a machine's learned kernel, on some or all of these rows.

    Attributes:
        kernel: The learned kernel.
        likelihood: A copy of the machine's, which `calibrate` changes.
        exact: Whether the solve is exact. Otherwise it has as many inducing points as the machine.
    """

    @torch.no_grad()
    def __init__(self, model: Any, rows: Dataset, context: FitContext) -> None:
        self.model, self.kernel, self.likelihood = model, model.kernel(rows.x), model.likelihood.copy()
        self._probes, self._context, self._calibrated = rows.x[:_PROBES], context, False
        self._rows, self._means = self._embedded(rows), [constant(level) for level in model.output.level]
        self._base: gpytorch.kernels.Kernel = getattr(self.kernel, "base", self.kernel)
        dense = self._base is self.kernel
        self.exact = dense and selection.is_exact("auto", self.likelihood, rows, MOST_EXACT_ROWS)[0]
        if not dense:
            network = self.kernel.network
            assert isinstance(network, InducingFeatures | NodeFeatures)
            self._points = torch.nn.functional.pad(network.lower(self._probes), (0, 1))
        elif not self.exact:
            self._points = self.kernel.inputs.points

    def _embedded(self, rows: Dataset) -> Dataset:
        """Return the rows as the GP sees them."""
        return rows._replace(x=embed(self.kernel, None, rows.x)) if isinstance(self.kernel, DeepKernel) else rows

    @torch.no_grad()
    def calibrate(self, own: Tensor, validation: Dataset | Tensor) -> Tensor:
        """Suit the confidence of the GP on some rows to others, by index or as rows, and give their log densities."""
        held = self._rows.take(validation).gather() if isinstance(validation, Tensor) else self._embedded(validation)
        likelihood = self.likelihood
        rows = self._rows.take(own[:_HURRIED_ROWS] if self._context.budget.seconds < _HURRIED_SECONDS else own)
        mean, variance = self._solve(rows, self._context.share(_CALIBRATION_SHARE)).posterior.latent_moments(held.x)
        if not likelihood.is_gaussian:
            likelihood.recalibrate(beliefs := Beliefs(held.y, mean, variance), held.weights)
            self._calibrated = True
            return likelihood.log_densities(beliefs)
        total = variance[:, 0] + (likelihood(held.x) if held.noise is None else held.noise)
        squares, factor = (held.y - mean[:, 0]).square() / total, 1.0
        if likelihood.learned and self._rows.noise is None:
            # Scaling the kernel and the noise alike leaves the mean as it is.
            factor = holdout.variance_factor(squares, held.weights)
            self._base.variance = self._base.variance * factor
            likelihood.raw_variances.add_(math.log(factor))
        return -(squares / factor + (2 * math.pi * factor * total).log()) / 2

    @torch.no_grad()
    def solve(self) -> Solution:
        """Condition on all the rows."""
        found = self._solve(self._rows, self._context, calibrate=not self._calibrated)
        if isinstance(self.kernel, DeepKernel):
            return found._replace(posterior=DeepPosterior(self.kernel, None, found.posterior, self._probes))
        return found

    def _solve(self, rows: Dataset, context: FitContext, calibrate: bool = False) -> Solution:
        prior = GPPrior(copy.deepcopy(self._base), self._means)
        if self.exact:
            return Cholesky(interpolate=False).condition(prior, self.likelihood, rows, context)
        gp = SVGP(inducing_points=self._points).model(prior, self.likelihood, rows, context)
        return svgp.solve(gp, rows, context, max(2, min(_PASSES, _PASSED_ROWS // gp.n_rows)), self._guess, calibrate)

    def _guess(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the trained output layer's moments, from rows as the GP sees them."""
        if self._base is self.kernel:
            return self.model.moments(x)
        output, lower = self.model.output, self._points[:, :-1]
        (weights, covariance), w = output.weights(lower), x[:, :-1]
        mean, variance = output.level + output.scale * w @ weights, (w @ covariance * w).sum(1) + x[:, -1].square()
        return mean, (output.scale.square() * variance)[:, None].expand_as(mean)
