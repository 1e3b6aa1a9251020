"""Generalised mixed models, by variational inference in which a Gaussian site stands for each observation.

Where the sites are at their best, the ELBO has the gradient of the sites' evidence in the kernel and the means (Adam,
Chang, Khan & Solin 2021). So each pass takes a natural-gradient step in the sites, and a Newton step in that evidence.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.gp.mixed import MixedModel, MixedObjective
from dkgp.kernels.evaluation import diagonal
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.training import Run, minimize
from dkgp.training.objective import Objective
from dkgp.training.run import Stop

# Even with no time left, the final sites get the second number of passes, or they might say nothing.
_PASSES, _LEAST_PASSES = 200, 3
# A site has at least this precision, relative to the prior's, also where the log likelihood is not concave.
_LEAST_PRECISION = 1e-6
_LEAST_SHARE = 1e-3
_LIKELIHOOD_STEPS = 3


class Sites(NamedTuple):
    """The Gaussian observations' precisions `(n, c)`, and those times their values."""

    precision: Tensor
    shift: Tensor

    def toward(self, target: "Sites", share: float) -> "Sites":
        """Take a natural-gradient step that share of the way to the target."""
        return Sites(*(torch.lerp(mine, theirs, share) for mine, theirs in zip(self, target, strict=True)))


class _Expected(Objective):
    """The negative expected log likelihood, in the likelihood's own parameters."""

    def __init__(self, likelihood: Likelihood, beliefs: Beliefs, weights: Tensor) -> None:
        super().__init__(likelihood.parameters(), 1e-4)
        self.likelihood, self.beliefs, self.weights = likelihood, beliefs, weights

    def loss(self) -> Tensor:
        return -self.weights @ self.likelihood.expected_log_prob(self.beliefs)


class SiteObjective(MixedObjective):
    """The evidence of the sites, and the ascent of the ELBO that it serves.

    Attributes:
        sites: The present sites. By default they start by saying nothing.
        beliefs: The rows' marginals at the best sites so far.
        bound: The ELBO there.
    """

    beliefs: Beliefs
    bound: float

    def __init__(self, model: MixedModel, data: Dataset, points: Tensor, sites: Sites | None = None) -> None:
        super().__init__(model, data.x, points, [], data.weights.sum().item())
        with torch.no_grad():
            means, self._least = self._means(), _LEAST_PRECISION / diagonal(model.kernel, data.x).mean()
        self.data, self.sites = data, sites or Sites(self._least.expand_as(means), self._least * means)

    def observed(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.sites.shift / self.sites.precision, 1 / self.sites.precision, self.x.new_zeros(())

    @torch.no_grad()
    def _evaluate(self) -> tuple[Beliefs, float]:
        """Return the marginals at the present sites and hyperparameters, and the KL divergence from the prior."""
        self.loss()
        rows, equations, weights, precision, fitted, _ = self.solved
        unknown = torch.stack([one.variances(rows) for one in equations], 1)
        twice = weights.square().sum() - (precision * unknown).sum() + sum(one.log_determinant for one in equations)
        variance = (unknown + rows.missed[:, None]).clamp_min(self.least_noise)
        return Beliefs(self.data.y, self._means() + fitted, variance, self.data.noise), twice.item() / 2

    @torch.no_grad()
    def _score(self, beliefs: Beliefs, divergence: float) -> float:
        """Return the ELBO plus the log priors."""
        expected = self.data.weights @ self.model.likelihood.expected_log_prob(beliefs)
        return (expected + self.log_prior()).item() - divergence

    @torch.no_grad()
    def _target(self, beliefs: Beliefs) -> Sites:
        slope, curvature = (self.data.weights[:, None] * part for part in self.model.likelihood.newton(beliefs))
        least = self._least.minimum(_LEAST_PRECISION * curvature.mean()).where(curvature.mean() > 0, self._least)
        precision = curvature.expand_as(slope).clamp(least, 1 / self.least_noise)
        return Sites(precision, slope + precision * beliefs.mean)

    def ascend(self, run: Run, learn: bool) -> Stop:
        """Raise the ELBO in the sites and, with `learn`, in all hyperparameters. Return why it stopped."""
        likelihood, moves, curvature = self.model.likelihood, learn and bool(self.parameters), None
        self.beliefs, divergence = self._evaluate()
        score, share = self._score(self.beliefs, divergence), likelihood.damping
        point, step, promised = self.get() if moves else self.x.new_zeros(0), None, torch.inf if moves else 0.0
        stopped: Stop = "max_iter"
        for made in range(_PASSES if run.max_iter is None else run.max_iter):
            if (learn or made >= _LEAST_PASSES) and (limit := run.spent()):
                stopped = limit
                break
            before, self.sites = self.sites, self.sites.toward(self._target(self.beliefs), share)
            if step is not None:
                self.set(point + share * step)
            run.history.evaluations += 1
            try:
                beliefs, trial = self._evaluate()
                gain = self._score(beliefs, trial) - score
            except torch.linalg.LinAlgError:
                gain = -torch.inf
            if not gain > -self.tolerance / 10:
                if step is not None:  # it rests on sites that are not yet at their best, so those go first
                    self.set(point)
                self.sites, step, share = before, None, share / 2
                if share < _LEAST_SHARE:
                    stopped = "stalled"
                    break
                continue
            self.beliefs, divergence = beliefs, trial
            if learn and (own := _Expected(likelihood, beliefs, self.data.weights)).parameters:
                minimize(own, Run(_LIKELIHOOD_STEPS, None, False, run.seed))
            gain, score = (new := self._score(beliefs, divergence)) - score, new
            run.record(self.note(-score))
            if moves:
                point, gradient, fresh = self.get(), self.gradient(self.x.new_zeros(())), self.curvature()
                curvature = curvature if fresh is None else fresh
                step = -torch.linalg.solve(curvature, gradient)
                promised = -(gradient @ step).item() / 2
                step = step / (step.abs() / self.reach(point)).max().clamp_min(1)
            if gain < self.tolerance * share and promised < 10 * self.tolerance:
                stopped = "converged"
                break
            share = min(1.5 * share, 1.0 if likelihood.n_latent == 1 else likelihood.damping)
        self.bound = score - self.log_prior().item()
        return stopped
