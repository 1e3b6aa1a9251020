"""From a trained machine to a GP with its kernel, whose confidence is set by rows that the machine never saw."""

import copy
import math
import time
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.kernels import DeepKernel
from dkgp.likelihoods import Gaussian
from dkgp.likelihoods.base import Beliefs
from dkgp.likelihoods.classes import Classes
from dkgp.models.deep.posterior import DeepPosterior, embed
from dkgp.models.gp.means import constant
from dkgp.models.gp.variational import Latents, VariationalGP
from dkgp.models.machines.kernel import InducingFeatures
from dkgp.models.processes.layers import jittered
from dkgp.posteriors.exact import ExactPosterior
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.process import LEAST_NOISE
from dkgp.predictive import Posterior
from dkgp.runtime import ranks

MOST_EXACT_ROWS = 2000
_PROBES = 4
# With less than these seconds left, a GP that is only calibrated learns from this many rows.
_HURRIED_SECONDS, _HURRIED_ROWS = 3.0, 5000
# Its share of the time that is left. A rival's calibration and the real solve may both follow.
_CALIBRATION_SHARE = 0.2
# The passes over the rows for a likelihood that is not Gaussian, and the most rows in all of them.
_PASSES, _PASSED_ROWS = 12, 200_000
# Held-out rows change the variances only as far as they outweigh this many rows that ask for no change.
_DOUBTERS = 4.0
_LEAST_COVERAGE, _MOST_WIDENING = 0.94, 1.3


class Solved(NamedTuple):
    """A posterior, the log evidence or its bound given the kernel, and the jitter on the noise."""

    posterior: Posterior
    log_evidence: float
    jitter: float


class Finish:
    """Solves the GP that a machine gives, on some or all of these rows.

    Attributes:
        kernel: The learned kernel.
        likelihood: A copy of the machine's, which `calibrate` changes.
        exact: Whether the solve is exact. Otherwise it has as many inducing points as the machine.
    """

    @torch.no_grad()
    def __init__(self, model: Any, rows: Dataset, deadline: float = math.inf) -> None:
        self.model, self.kernel, self.likelihood = model, model.kernel(rows.x), model.likelihood.copy()
        self._probes, self._deadline, self._calibrated = rows.x[:_PROBES], deadline, False
        self._rows, self._means = self._seen(rows), [constant(level) for level in model.output.level]
        self._base: gpytorch.kernels.Kernel = getattr(self.kernel, "base", self.kernel)
        dense = self._base is self.kernel
        self.exact = (
            dense and isinstance(self.likelihood, Gaussian) and len(rows.x) <= MOST_EXACT_ROWS and not ranks.active()
        )
        if not dense:
            network = self.kernel.network
            assert isinstance(network, InducingFeatures)
            lower = torch.linalg.cholesky(jittered(network.blocks(self._probes)))
            self._points = torch.nn.functional.pad(lower, (0, 1))
        elif not self.exact:
            self._points = self.kernel.inputs.points

    def _seen(self, rows: Dataset) -> Dataset:
        """The rows as the GP sees them."""
        return rows._replace(x=embed(self.kernel, None, rows.x)) if isinstance(self.kernel, DeepKernel) else rows

    @torch.no_grad()
    def calibrate(self, own: Tensor, judges: Dataset | Tensor) -> Tensor:
        """Suit the confidence of the GP on some rows to others, by index or as rows, and give their log densities."""
        held, likelihood = (
            self._rows.take(judges).gather() if isinstance(judges, Tensor) else self._seen(judges),
            self.likelihood,
        )
        left = self._deadline - (now := time.perf_counter())
        rows = self._rows.take(own[:_HURRIED_ROWS] if left < _HURRIED_SECONDS else own)
        mean, variance = self._solve(rows, now + _CALIBRATION_SHARE * left)[0].latent_moments(held.x)
        if not isinstance(likelihood, Gaussian):
            likelihood.recalibrate(beliefs := Beliefs(held.y, mean, variance), held.weights)
            self._calibrated = True
            return likelihood.log_densities(beliefs)
        total = variance[:, 0] + (likelihood(held.x) if held.noise is None else held.noise)
        squares, factor = (held.y - mean[:, 0]).square() / total, 1.0
        if likelihood.learned and self._rows.noise is None:
            # Scaling the kernel and the noise alike leaves the mean as it is.
            factor = ((held.weights @ squares + _DOUBTERS) / (held.weights.sum() + _DOUBTERS)).item()
            factor = min(max(factor, squares.quantile(_LEAST_COVERAGE).item() / 1.96**2), _MOST_WIDENING * factor)
            self._base.variance = self._base.variance * factor
            likelihood.raw_variances.add_(math.log(factor))
        return -(squares / factor + (2 * math.pi * factor * total).log()) / 2

    @torch.no_grad()
    def solve(self) -> Solved:
        """The posterior given all the rows."""
        posterior, evidence = self._solve(self._rows, self._deadline, calibrate=not self._calibrated)
        jitter = getattr(posterior, "jitter", 0.0)
        if isinstance(self.kernel, DeepKernel):
            return Solved(DeepPosterior(self.kernel, None, posterior, self._probes), evidence, jitter)
        return Solved(posterior, evidence, jitter)

    def _solve(self, rows: Dataset, deadline: float, calibrate: bool = False) -> tuple[GPPosterior, float]:
        likelihood = self.likelihood
        if self.exact:
            assert isinstance(likelihood, Gaussian)
            noise = (likelihood(rows.x) if rows.noise is None else rows.noise) / rows.weights
            jitter = (LEAST_NOISE * self.model.output.scale.square() - noise).clamp_min(0)
            posterior = ExactPosterior(self._base, self._means[0], likelihood, *rows, jitter)
            return posterior, posterior.log_marginal_likelihood.item()
        count = ranks.count(len(rows.x))
        gp = VariationalGP([Latents(copy.deepcopy(self._base), self._means, self._points)], likelihood, [], count)
        passes = max(2, min(_PASSES, _PASSED_ROWS // count))
        found = gp.settle(
            rows.tensors, passes, deadline, guess=self._guess, calibrate=calibrate and isinstance(likelihood, Classes)
        )
        return found.posterior, found.bound

    def _guess(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The trained output layer's moments, from rows as the GP sees them."""
        if self._base is self.kernel:
            return self.model.moments(x)
        output, lower = self.model.output, self._points[:, :-1]
        (weights, covariance), w = output.weights(lower), x[:, :-1]
        mean, variance = output.level + output.scale * w @ weights, (w @ covariance * w).sum(1) + x[:, -1].square()
        return mean, (output.scale.square() * variance)[:, None].expand_as(mean)
