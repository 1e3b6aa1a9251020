"""Likelihoods for class labels, which are given as indices from 0."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid, one_hot

from dkgp import linalg
from dkgp._checks import check_count
from dkgp.exceptions import TooLargeError
from dkgp.likelihoods.base import Beliefs, Likelihood
from dkgp.likelihoods.logistic import expected_log_sigmoid, sigmoid_slopes
from dkgp.predictive import GaussianPredictive
from dkgp.predictive.classes import ClassPredictive
from dkgp.predictive.independent import stack_outputs
from dkgp.predictive.quadrature import normal_cdf, normal_rule, sobol_normals

# The typical prior variance of a logit.
LOGIT_VARIANCE = 16.0
_NODES, _GRID = 48, 61
SHARPNESSES = [2 ** (step / 4) for step in range(-6, 5)]
_TYPICAL_SIZE = 6.0
_SIZES = [2 ** (step / 3) for step in range(-3, 22)]
_SPREADS = (1.0, 0.7, 0.5, 0.3)
FITTING_DRAWS, _PREDICTING_DRAWS = 32, 1024
_LABELS_AT_ONCE = 2**24
_FEWER = "Merge rare classes; or, if y holds quantities and not labels, use a regressor."


def _log_likelihood(probs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted log likelihood of class indices y `(n,)` under `probs` `(n, classes)`."""
    return weights @ probs.gather(1, y.long()[:, None])[:, 0].log()


def logistic_normal(mean: Tensor, variance: Tensor) -> Tensor:
    """Return the probabilities `(..., 2)` of two classes, whose log odds have that mean and variance `(..., 1)`."""
    # The second class is chosen when the logit exceeds a logistic variable. The narrower is integrated.
    (nodes, weights), std = normal_rule(_NODES, mean), variance.sqrt()[..., None]
    both = torch.cat([-mean, mean], -1)[..., None]
    grid = torch.linspace(-30, 30, _GRID, dtype=mean.dtype, device=mean.device)
    wide = normal_cdf((both - grid) / std) @ (logsigmoid(grid) + logsigmoid(-grid)).softmax(0)
    return torch.where(std[..., 0] < 1.5, (both + std * nodes).sigmoid() @ weights, wide)


class Classes(Likelihood):
    """The base of likelihoods whose latent functions are logits.

    Variational logits are too spread out on the side that the labels say nothing about, so averaging over all
    of their spread is underconfident. Predictions average over the share of it that `calibrate` chooses, `spread`.
    A network's logits can be too large as well, so `recalibrate` also chooses an inverse temperature, `sharpness`.
    """

    is_classifier, is_centered, is_discrete = True, False, True
    n_classes: int
    spread: Tensor
    sharpness: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("spread", "sharpness"):
            self.register_buffer(name, torch.ones((), dtype=torch.float64))

    def probabilities(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return class probabilities `(..., classes)` under logits of that `mean` and `variance`, `(..., n_latent)`."""
        raise NotImplementedError

    def link(self, logits: Tensor) -> Tensor:
        """Return the class probabilities `(..., classes)` at `logits`, shaped as `latent=True` gives them."""
        raise NotImplementedError

    def _rough(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return `probabilities`, only accurately enough to compare sums over many rows."""
        return self.probabilities(mean, variance)

    def calibrate(self, beliefs: Beliefs, weights: Tensor, unexplained: Tensor) -> None:
        """Choose the spread by the rows' leave-one-out log loss, from their cavity distributions.

        Args:
            beliefs: The training rows' labels and marginals.
            weights: The rows' weights, `(n,)`.
            unexplained: The prior variance `(n,)` that the inducing points miss, on which a site has no hold.
        """
        slope, curvature = (part * weights.clamp_max(1)[:, None] for part in self.newton(beliefs))
        reached = (beliefs.variance - unexplained[:, None]).clamp_min(0)
        cavity = reached / (1 - curvature * reached).clamp_min(0.1)
        mean, variance = beliefs.mean - cavity * slope, cavity + unexplained[:, None]
        scores = [_log_likelihood(self._rough(mean, s**2 * variance), beliefs.y, weights) for s in _SPREADS]
        self.spread.fill_(_SPREADS[int(torch.stack(scores).argmax())])

    def recalibrate(self, beliefs: Beliefs, weights: Tensor) -> None:
        """Choose the inverse temperature, under a prior that few rows cannot overrule, and then the spread.

        Args:
            beliefs: The validation rows' labels and marginals.
            weights: The rows' weights, `(n,)`.
        """

        def total(sharpness: float, spread: float) -> float:
            self.sharpness.fill_(sharpness)  # it scales any cut points too
            probs = self._rough(sharpness * beliefs.mean, (sharpness * spread) ** 2 * beliefs.variance)
            return _log_likelihood(probs, beliefs.y, weights).item() - 4 * math.log(sharpness) ** 2

        sharpness = max(SHARPNESSES, key=lambda factor: total(factor, 1.0))
        self.spread.fill_(max(_SPREADS, key=lambda share: total(sharpness, share) + share))

    def best_size(
        self, levels: Tensor, beliefs: Beliefs, weights: Tensor, spreads: Sequence[float] = _SPREADS
    ) -> tuple[float, float, float]:
        """Find the factor that best scales centred logits to validation rows.

        Args:
            levels: The constant logits `(n_latent,)`, which are added after the scaling.
            beliefs: The rows' labels, and the moments of the centred logits.
            weights: The rows' weights, `(n,)`.
            spreads: The shares of the logits' standard deviation to try.

        Returns:
            The best log likelihood less a weak penalty, and the factor and the spread that reach it.
        """

        def total(size: float, spread: float) -> float:
            mean = levels + size * beliefs.mean
            probs = self._rough(mean, spread**2 * beliefs.variance) if spread else self.link(mean.squeeze(1))
            # The prior keeps the size finite if no row is wrong.
            return _log_likelihood(probs, beliefs.y, weights).item() - math.log(size / _TYPICAL_SIZE) ** 2

        return max((total(size, spread), size, spread) for size in _SIZES for spread in spreads)

    def misfit(self, y: Tensor, mean: Tensor, shares: Tensor) -> Tensor:
        logits = torch.cat([torch.zeros_like(mean), mean], 1) if self.n_latent == 1 else mean
        losses = (cross_entropy(factor * logits, y.long(), reduction="none") for factor in SHARPNESSES)
        return torch.stack([shares @ loss for loss in losses]).min()

    def predictive(self, x: Tensor, latents: list[GaussianPredictive]) -> ClassPredictive:
        joint, share = latents[0].joint, (self.sharpness * self.spread).square()
        narrowed = [
            GaussianPredictive(self.sharpness * f.mean, share * f.variance, share * f.covariance if joint else None)
            for f in latents
        ]
        logits = stack_outputs(narrowed, joint)
        probs = self.probabilities(logits.mean, logits.variance)
        return ClassPredictive(logits if len(latents) > 1 else narrowed[0], probs, self.link)

    def check(self, y: Tensor) -> None:
        if not ((y >= 0) & (y < self.n_classes) & (y == y.round())).all():
            raise ValueError(f"y must hold class indices from 0 to {self.n_classes - 1}.")

    def base_rates(self, y: Tensor, weights: Tensor) -> Tensor:
        """Return the constant logits `(n_latent,)` that give the frequencies of labels `y` with `weights`."""
        parts = linalg.blocks(len(y), _LABELS_AT_ONCE // self.n_classes)
        counts = (weights[part] @ one_hot(y[part].long(), self.n_classes).to(weights) for part in parts)
        logs = sum(counts, weights.new_ones(())).log()
        return logs[1:] - logs[0] if self.n_latent == 1 else logs - logs.mean()


class Bernoulli(Classes):
    """Two classes, with a logistic link: the latent function is the log odds of the second."""

    n_classes = 2

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        return expected_log_sigmoid((2 * beliefs.y[..., None] - 1) * beliefs.mean, beliefs.variance)[..., 0]

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        sign = 2 * beliefs.y[..., None] - 1
        slope, curvature = sigmoid_slopes(sign * beliefs.mean, beliefs.variance)
        return sign * slope, curvature

    def probabilities(self, mean: Tensor, variance: Tensor) -> Tensor:
        return linalg.pointwise(logistic_normal, mean, variance, width=2 * _GRID, core=1)

    def link(self, logits: Tensor) -> Tensor:
        return torch.stack([-logits, logits], -1).sigmoid()


class Softmax(Classes):
    """Any number of classes, with a logit for each. Expectations use fixed quasi-Monte Carlo draws.

    Args:
        n_classes: The number of classes, at least 2.
    """

    damping = 0.5

    def __init__(self, n_classes: int) -> None:
        super().__init__()
        self.n_classes = self.n_latent = self.n_shown = check_count("n_classes", n_classes, least=2)
        if n_classes > (most := torch.quasirandom.SobolEngine.MAXDIM):
            raise TooLargeError(f"There are {n_classes:,} classes, but Softmax takes at most {most:,}. {_FEWER}")
        normal = sobol_normals(_PREDICTING_DRAWS // 2, n_classes)
        self.draws: Tensor
        self.register_buffer("draws", torch.stack([normal, -normal], 1).flatten(0, 1))

    def require_memory(self, rows: int, device: torch.device, draws: int | None = None) -> None:
        require_logits(rows, self.n_classes, device, draws or 2 * FITTING_DRAWS)

    def limit_draws(self, count: int) -> None:
        self.draws = self.draws[:count]

    def _logits(self, mean: Tensor, variance: Tensor, count: int) -> Tensor:
        draws = self.draws[:count]
        require_logits(mean.shape[:-1].numel(), self.n_classes, mean.device, len(draws))
        return mean[..., None, :] + variance.sqrt()[..., None, :] * (draws / draws.square().mean(0).sqrt())

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        own = (beliefs.mean * one_hot(beliefs.y.long(), self.n_classes)).sum(-1)
        return own - self._logits(beliefs.mean, beliefs.variance, FITTING_DRAWS).logsumexp(-1).mean(-1)

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        probs = self._logits(beliefs.mean, beliefs.variance, FITTING_DRAWS).softmax(-1)
        return one_hot(beliefs.y.long(), self.n_classes) - probs.mean(-2), (probs * (1 - probs)).mean(-2)

    def _rough(self, mean: Tensor, variance: Tensor) -> Tensor:
        return self.link(self._logits(mean, variance, 2 * FITTING_DRAWS)).mean(-2)

    def probabilities(self, mean: Tensor, variance: Tensor) -> Tensor:
        means, variances = mean.flatten(0, -2), variance.flatten(0, -2)
        parts = linalg.blocks(len(means), 2**20 // math.prod(self.draws.shape))
        probs = (self.link(self._logits(means[part], variances[part], _PREDICTING_DRAWS)).mean(-2) for part in parts)
        return linalg.in_rows(probs, len(means)).view_as(mean)

    def link(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)


def require_logits(rows: int, classes: int, device: torch.device, draws: int = 2 * FITTING_DRAWS) -> None:
    """Refuse rows whose draws of the logits and of the probabilities cannot fit. By default, those that calibrate."""
    what = f"A classifier of {classes:,} classes, on {rows:,} rows at once,"
    linalg.require_memory(16 * rows * draws * classes, device, what, _FEWER)


def for_classes(count: int) -> Classes:
    """Return the likelihood for that many classes."""
    return Bernoulli() if count == 2 else Softmax(count)
