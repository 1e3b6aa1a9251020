"""The pass over all rows that gives the nearest-neighbour GP its evidence, its mean, and the test of its residuals."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from gpytorch.kernels import ProductKernel

from dkgp._warnings import warn
from dkgp.data.replicates import Replicates
from dkgp.exceptions import AccuracyWarning
from dkgp.gp.exact import ExactGP
from dkgp.gp.means import linear_form
from dkgp.gp.structure import Structure, structure
from dkgp.kernels import Geographic, Kernel
from dkgp.kernels.adaptation import is_logarithm
from dkgp.kernels.evaluation import terms
from dkgp.neighbors.ordering import ordered_blocks
from dkgp.posteriors.innovations import innovations
from dkgp.posteriors.neighbors import Neighbors
from dkgp.posteriors.process import Prior
from dkgp.solvers.held_out import Observations

# In standard deviations of the noise.
_CONFLICT = 100.0


@dataclass
class Checked:
    """Hyperparameters, with what a pass over all the rows found under them.

    Attributes:
        model: The kernel, the mean and the noise.
        process: The nearest-neighbour GP of all the rows.
        log_evidence: Their Vecchia likelihood.
        scatter: The part of it that comes from rows about the means of their replicates.
        structure: What is left in their innovations.
        jitter: The most that was added to a row's noise variance.
        squares: The sum of the squared standardised errors.
    """

    model: ExactGP
    process: Neighbors
    log_evidence: float
    scatter: float
    structure: Structure
    jitter: float
    squares: float

    def rescaled(self, data: Replicates) -> "Checked":
        """Multiply the kernel and the learned noise by the factor that suits all rows, if they are free to move.

        A sample of the blocks may have caught more of the quiet regions than of the wild ones, or fewer.
        """
        model, count = self.model, data.weight.sum().item()
        variances = [_variance_of(term) for term in terms(model.kernel)]
        if None in variances or not self.squares > 0:
            return self
        change = math.log(self.squares / count)
        for raw in (*variances, model.likelihood.raw_variances):
            raw.data += change
        process = Neighbors(Prior(model.kernel, model.mean), *observations(model, data, True), 1)
        evidence = self.log_evidence + (self.squares - count - count * change) / 2
        return replace(self, process=process, log_evidence=evidence, scatter=_scatter(model, data, True), squares=count)


def _variance_of(term: Any) -> Any:
    """Return the free log variance that scales a whole term, if it has one with no prior or bound of the caller's."""
    if type(term) is Geographic:
        return _variance_of(term.base)
    if type(term) is ProductKernel:
        return next((raw for raw in map(_variance_of, term.kernels) if raw is not None), None)
    if not (isinstance(term, Kernel) and "variance" in term.declared):
        return None
    is_free = (
        term.raw_variance.requires_grad and is_logarithm(term, "variance") and "variance_prior" not in term._priors
    )
    return term.raw_variance if is_free and type(term).__module__.startswith("dkgp.") else None


@torch.no_grad()
def _scatter(model: ExactGP, data: Replicates, learned: bool) -> float:
    return -data.scatter_loss(model.likelihood(data.x) if learned else torch.ones_like(data.y)).item()


@torch.no_grad()
def observations(model: ExactGP, data: Replicates, learned: bool) -> Observations:
    """Return the rows with their noise variances under a model."""
    return Observations(data.x, data.y, (model.likelihood(data.x) if learned else 1) / data.precision)


def _check_replicates(data: Replicates) -> None:
    """Warn if rows at one input differ by far more than their known noise allows."""
    spread, span = (data.scatter / data.precision).sqrt(), data.y.max() - data.y.min()
    if (conflicts := (data.scatter > _CONFLICT**2 * data.weight) & (spread > 1e-3 * span)).any():
        warn(
            f"At {int(conflicts.sum()):,} input(s), targets differ by far more than noise_variance allows, so the "
            "intervals are too narrow. Raise noise_variance, or leave it as None to learn it.",
            AccuracyWarning,
        )


@torch.no_grad()
def checked(model: ExactGP, data: Replicates, learned: bool, neighbors: int, seed: int, fit_mean: bool) -> Checked:
    """Go through all the rows. With `fit_mean`, one of dkgp's own means first moves to its best value on them."""
    rows = observations(model, data, learned)
    process = Neighbors(Prior(model.kernel, model.mean), *rows, 1)
    blocks = ordered_blocks(process.metrics, rows.x, neighbors, seed)
    design, move = (fit_mean and linear_form(model.mean, rows.x)) or (None, None)
    found = innovations(model.kernel, rows.x, process.residual, process.noise, blocks, design=design)
    if move is not None:
        move(found.coefficients)
        process = Neighbors(Prior(model.kernel, model.mean), *rows, 1)
    scatter = _scatter(model, data, learned)
    if not learned:
        _check_replicates(data)
    # Innovations that the kernel explains, and not the noise, can be related without any detail being lost.
    left, share = structure(rows.x, found.standardized), (process.noise / found.variance).mean().item()
    left, jitter = left._replace(correlation=left.correlation * share), (process.noise - rows.noise).max().item()
    squares = found.standardized.square().sum() + (data.scatter / (rows.noise * data.precision)).sum()
    return Checked(model, process, found.log_density + scatter, scatter, left, jitter, squares.item())
