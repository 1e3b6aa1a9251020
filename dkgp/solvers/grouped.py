"""What `inference="auto"` does with `Group` terms, and the warning for groups that another solver serves badly."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels import DeepKernel
from dkgp.kernels.group import groups_in
from dkgp.kernels.network import NetworkKernel
from dkgp.likelihoods import Likelihood
from dkgp.posteriors.design import Levels, parts_of
from dkgp.solvers import sgpr
from dkgp.solvers.automatic import Automatic
from dkgp.solvers.base import FitResult, GPPrior, Problem, Solver
from dkgp.solvers.check import left_in_residuals
from dkgp.solvers.dense import VGP
from dkgp.solvers.mixed import Mixed
from dkgp.training import FitContext

# With no smooth term the solver approximates nothing that a dense one would not, and above this it is far faster.
_FEW_ROWS = 1000
# With a smooth term and other noise than Gaussian, it takes over where a dense solver becomes slow.
_FEW_SITES = 2000
_SCORED_ROWS = 4096


def for_groups(problem: Problem, kernel: Any, asked: Collection[str]) -> tuple[Solver, str] | None:
    """Return the solver that `"auto"` takes for a kernel with `Group` terms, and why; or `None` to choose as usual."""
    if not groups_in(kernel) or (parts := parts_of(kernel)) is None:
        return None
    if Mixed().cost(problem) is None or "inducing_points" in asked:
        return None
    if any(isinstance(part, DeepKernel | NetworkKernel) for part in kernel.modules()):
        return None
    few = _FEW_ROWS if not parts.smooth else sgpr.MOST_POINTS if problem.likelihood.is_gaussian else _FEW_SITES
    if problem.n_rows <= few:
        return None
    if parts.smooth and problem.n_rows > sgpr.MOST_POINTS and "n_inducing" not in asked:
        return MixedFirst(may_be_exact=problem.n_outputs == 1), _reason(sgpr.MOST_POINTS)
    return Mixed(), _reason(few)


def _reason(rows: int) -> str:
    return f"the kernel has a Group, and there are over {rows:,} rows"


@dataclass(frozen=True)
class MixedFirst(Automatic):
    """The mixed model; and the usual trials too if its inducing points have missed detail, as on a map or a series."""

    name = "auto"
    takes_shards = False

    def fit(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> FitResult:
        """Fit, and of two fits keep the one that predicts left-out rows better."""
        with context.stage("mixed"):
            first = Mixed(self.n_inducing).fit(prior, likelihood, data, context.share(0.6))
        left = left_in_residuals(first.posterior, data, context.budget)
        choice = {"inference": Mixed.name, "reason": _reason(sgpr.MOST_POINTS)}
        first.diagnostics.update(choice, residual_correlation=left.correlation)
        if not left.matters:
            return first
        second = super().fit(prior, likelihood, data, context)
        rows = data.canonical()
        rows = rows.take(torch.randperm(len(rows.x), generator=context.generator())[:_SCORED_ROWS])
        return max(
            (first, second), key=lambda fit: float(rows.weights @ fit.posterior.left_out(*rows).log_prob(rows.y))
        )


def check_groups(kernel: Any, diagnostics: dict[str, Any], x: Tensor) -> None:
    """Warn if a fit's solver cannot have learned the groups that its fitted kernel has in the rows x."""
    if not (groups := groups_in(kernel)) or (solver := diagnostics["inference"]) in (Mixed.name, VGP.name):
        return
    groupings = {tuple(one.column_index.tolist()) for one in groups}  # type: ignore[union-attr]
    levels = sum(Levels(x, columns).count for columns in groupings)
    points = diagnostics.get("n_inducing", 0 if solver == "vecchia" else levels)
    if points >= min(levels - len(groupings) + 1, len(x)):
        return
    problem = f"The {points:,} inducing points are too few for the Group terms' {levels:,} levels"
    if solver == "vecchia":
        if len(groupings) == 1 or len(x) <= _FEW_ROWS:  # the nearest rows are those of the same group
            return
        problem = "The nearest rows cannot cover all the groups of a row under several Group terms"
    warn(
        f"{problem}, so their effects and variances are poorly estimated. Use inference='mixed', which takes a sum of "
        "Group terms, products of Group with Linear, and terms with no Group, under any likelihood but "
        "'heteroscedastic'. Or fit to fewer groups.",
        AccuracyWarning,
    )
