"""Classification by regression on the labels (Rifkin & Klautau 2004; Lee et al. 2018).

Each row stands for a Gaussian observation of logits that favour its class. All classes then share one factor, which
affords many more inducing points than natural steps do, and predictions that leave a row out are exact. Those choose
the noise, how large the logits are, and their spread.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.gp.means import constant
from dkgp.kernels.evaluation import diagonal
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.likelihoods.classes import Classes
from dkgp.likelihoods.compressed import CompressedSoftmax
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.inducing import ROWS_AT_ONCE, Inducing, add_outer, choose_points, factor_at, project, root_of
from dkgp.posteriors.process import Prior
from dkgp.solvers.base import FitResult, GPPrior, Solution
from dkgp.solvers.node_labels import calibration_on_nodes
from dkgp.solvers.svgp import SVGP
from dkgp.training import FitContext

_MOST_POINTS, _FEWEST_POINTS = 1536, 32
_TRAINING_SHARE = 0.3
# The noise variances that are tried, as shares of the prior variance.
_NOISES = [10 ** (step / 2) for step in range(-14, 3)]
_VALIDATION_ROWS = 4096


@dataclass(frozen=True)
class LabelRegression(SVGP):
    """SVGP's hyperparameters, with a posterior from regression on the labels.

    Args:
        on_nodes: Whether the rows are a graph's nodes, which have a calibration of their own.
    """

    on_nodes: bool = False

    name = SVGP.name

    def fit(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> FitResult:
        data = data.canonical()
        model, history = self._train(prior, likelihood, data, context, _TRAINING_SHARE)
        if (inducing := self._asked(data)) is None:  # there are several passes, and an eigendecomposition
            inducing, affordable = _MOST_POINTS, context.budget.flops(data.x.device)
            while inducing > _FEWEST_POINTS and (20 * len(data.x) + 30 * inducing) * inducing**2 > affordable:
                inducing = int(0.95 * inducing)
            inducing = min(inducing, self.max_inducing or inducing)
        means, classes = list(model.latents[0].means), cast(Classes, model.likelihood)
        if self.on_nodes and classes.n_latent > 1:
            classes = CompressedSoftmax(classes.n_classes).to(data.x.device)
        solution = regress_labels(model.kernel, means, classes, data, inducing, context.generator(), self.on_nodes)
        return FitResult(*solution, model.kernel, classes, history)


def require_labels(rows: int, classes: int, device: torch.device) -> None:
    """Refuse a regression whose targets, and whose fits under every noise on the validation rows, cannot fit."""
    size = 16 * classes * (rows + len(_NOISES) * min(rows, _VALIDATION_ROWS))
    what = f"Regression on the labels of {classes:,} classes in {rows:,} rows"
    linalg.require_memory(size, device, what, "Merge rare classes, or fit to a subset.")


@torch.no_grad()
def regress_labels(
    kernel: gpytorch.kernels.Kernel,
    means: Sequence[gpytorch.means.Mean],
    likelihood: Classes,
    rows: Dataset,
    inducing: Tensor | int,
    generator: torch.Generator,
    on_nodes: bool = False,
) -> Solution:
    """Solve on those points, or on at most that many. The means are constant, and the likelihood is calibrated."""
    if isinstance(inducing, Tensor):
        points, lower = inducing, factor_at(kernel, inducing)
    else:
        points, lower = choose_points(kernel, rows, inducing, generator)
    require_labels(len(rows.x), likelihood.n_classes, rows.x.device)
    levels = torch.cat([mean(rows.x[:1]) for mean in means])
    labels, rates = torch.nn.functional.one_hot(rows.y.long(), likelihood.n_classes), likelihood.link(levels.squeeze())
    targets = (labels - rates)[:, -len(levels) :] * (2 if len(levels) == 1 else 1)
    gram = torch.zeros_like(lower)
    shift = lower.new_zeros(len(lower), len(levels))
    parts = linalg.blocks(len(targets), ROWS_AT_ONCE)
    for part in parts:
        phi = project(kernel, points, lower, rows.x[part])[0]
        shift += phi @ (rows.weights[part, None] * targets[part])
        add_outer(gram, phi.mul_(rows.weights[part].sqrt()))
    values, vectors = torch.linalg.eigh(gram)
    values, turned = values.clamp_min(0), vectors.T @ shift

    def moments(x: Tensor, noises: list[float]) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """For each noise, the regression's means and its variances over that noise; and what the points miss."""
        phi, missed = project(kernel, points, lower, x)
        phi = phi.T @ vectors
        shrinks, squares = [1 / (values + noise) for noise in noises], phi.square()
        return [(phi @ (shrink[:, None] * turned), squares @ shrink) for shrink in shrinks], missed

    some = torch.randperm(len(targets), generator=generator)[:_VALIDATION_ROWS].to(targets.device)
    left, own = rows.take(some), targets[some]
    prior = diagonal(kernel, left.x).mean().item()
    noises, trials = [share * prior for share in _NOISES], {}
    fits, missed = moments(left.x, noises)
    # A row's weight counts its copies, of which one is left out. A node has no copies, and is left out whole.
    removed = left.weights if on_nodes else left.weights.clamp_max(1)
    for share, (fit, reach) in zip(_NOISES, fits, strict=True):
        leverage = (reach * removed).clamp_max(1 - 1e-12)[:, None]
        change, variance = (fit - leverage * own) / (1 - leverage), share * prior * reach[:, None] / (1 - leverage)
        trials[share] = Beliefs(left.y, change, (variance + missed[:, None]).expand_as(change))
    if on_nodes:
        share, size, spread, levels = calibration_on_nodes(likelihood, levels, trials, left.weights)
        means = [constant(level) for level in levels]
    else:
        share = max(trials, key=lambda one: likelihood.best_size(levels, trials[one], left.weights, [0.0])[0])
        _, size, spread = likelihood.best_size(levels, trials[share], left.weights)
    noise = share * prior
    likelihood.spread.fill_(spread)

    kept, weights = noise / (values + noise), size * turned / (values + noise)[:, None]
    bound = -(len(levels) * (kept - 1 - kept.log()).sum() + weights.square().sum()) / 2
    for part in parts:
        ((fit, reach),), unseen = moments(rows.x[part], [noise])
        beliefs = Beliefs(rows.y[part], levels + size * fit, (noise * reach + unseen)[:, None].expand_as(fit))
        bound += rows.weights[part] @ likelihood.expected_log_prob(beliefs)
    root = root_of(gram / noise, 1.0)
    processes = [
        Inducing(Prior(kernel, m), points, lower, root, size / noise * s) for m, s in zip(means, shift.T, strict=True)
    ]
    diagnostics = {"solver": "regression on the labels", "jitter": 0.0, "settled": True, "n_inducing": len(points)}
    diagnostics["unexplained"] = missed.mean().item() / prior
    return Solution(GPPosterior(processes, likelihood), bound.item(), diagnostics)
