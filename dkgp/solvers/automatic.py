"""What `inference="auto"` does with more rows than the exact GP takes: it tries solvers, and checks the result."""

import math
from dataclasses import dataclass, field, replace

import torch

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.gp.exact import exact_memory
from dkgp.kernels.nodes import node_kernels
from dkgp.likelihoods import Beliefs, Likelihood
from dkgp.posteriors.exact import ExactPosterior
from dkgp.posteriors.inducing import ROWS_AT_ONCE
from dkgp.posteriors.process import prior_of
from dkgp.solvers import sgpr
from dkgp.solvers.base import FitResult, GPPrior, Solution, Solver, exact_result
from dkgp.solvers.check import BEFORE_CHECK, left_in_residuals
from dkgp.solvers.cholesky import Cholesky
from dkgp.solvers.full_scale import Candidates
from dkgp.solvers.sgpr import SGPR
from dkgp.solvers.svgp import SVGP
from dkgp.solvers.vecchia import Vecchia
from dkgp.solvers.vecchia_pass import Checked
from dkgp.training import FitContext, History

# With the hyperparameters known, one factorisation of this many rows costs less than SGPR on half as many points.
_MOST_EXACT = 10_000
_TRIAL_POINTS, _FEWEST_POINTS = 1024, 32
# If the trial's points miss less than this share of the noise, the most points would take long for no gain.
_SLIGHT = 0.1
# Under other likelihoods: a share of the variance that points should not miss, and the most sites for a trial.
_MUCH, _MOST_SITES = 0.05, 300_000
# Classes with no more than this loss, in nats a row, are separated, and neighbours have nothing to add.
_SEPARATED = 0.05
# In nats a row. Inducing points predict faster and smoothly, so they keep a tie.
_MARGIN = 0.003
_SCORED_ROWS = 2 * ROWS_AT_ONCE


@dataclass(frozen=True)
class Automatic(Vecchia):
    """Hyperparameters from Vecchia's likelihood, and then the solver that suits them.

    Its diagnostics name the solver and the reason.

    Args:
        variational: The first choice for any likelihood but the Gaussian.
        may_be_exact: Whether it may end in a Cholesky factor, of which several outputs would need too many.
    """

    variational: SVGP = field(default_factory=SVGP)
    may_be_exact: bool = True

    name = "auto"
    takes_shards = True

    def with_options(self, **options: object) -> "Automatic":
        return replace(super().with_options(**options), variational=self.variational.with_options(**options))

    def fit(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> FitResult:
        """Fit and choose. In a distributed fit, only the inducing points' passes are shared."""
        if not likelihood.is_gaussian:
            return self._fit_latent(prior, likelihood, data, context)
        whole = data.gather()

        def plan() -> tuple[Checked, History, Candidates, Solver | None, str]:
            found, history = self._hyperparameters(prior, likelihood, whole, context)
            candidates = self._candidates(found.process, whole, context)
            solver, reason = _choose(candidates, len(whole.x) if self.may_be_exact else math.inf, context)
            return found, history, candidates, solver, reason

        found, history, candidates, solver, reason = data.once(plan)
        model, fitted, left = found.model, GPPrior(found.model.kernel, found.model.mean), found.structure
        if isinstance(solver, SGPR):
            solver = sgpr.capped(solver, self.max_inducing or sgpr.MOST_POINTS)
            solution = solver.condition(fitted, model.likelihood, data, context.share(BEFORE_CHECK))
            left = data.once(lambda: left_in_residuals(solution.posterior, whole, context.budget))
            if left.matters and not found.structure.matters:
                solver, left, reason = None, found.structure, "inducing points missed detail"
        elif solver is not None:
            solution = data.once(lambda: Cholesky().condition(fitted, model.likelihood, whole, context))
        if solver is None:
            solution = data.once(lambda: self._of_candidates(candidates, found))
        choice = {"inference": (solver or Vecchia).name, "reason": reason, "residual_correlation": left.correlation}
        solution.diagnostics.update(candidates.report() | choice)
        return exact_result(model, history, solution)

    def _fit_latent(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> FitResult:
        """Fit SVGP; and neighbours too if it has missed detail, or may have, since labels and counts hide it."""
        is_few, is_narrow = data.size() * likelihood.n_latent <= _MOST_SITES, data.x.shape[1] <= 3
        with context.stage("variational"):
            first = self.variational.fit(
                prior, likelihood, data, context.share(0.5 if is_few and is_narrow else BEFORE_CHECK)
            )
        whole, budget = data.gather(), context.budget
        left = data.once(lambda: left_in_residuals(first.posterior, whole, context.budget)).correlation
        reason = f"the likelihood is {type(likelihood).__name__}"
        first.diagnostics.update(inference="variational", reason=reason, residual_correlation=left)
        steps = context.max_iter and context.max_iter - len(first.history)

        def rival() -> FitResult:
            likely = left or (is_few and (is_narrow or first.diagnostics["unexplained"] > _MUCH))
            is_separated = likelihood.is_classifier and -first.log_evidence < _SEPARATED * whole.weights.sum()
            is_late = context.decide("rival", lambda: budget.seconds < budget.elapsed / 2)
            if not likely or is_separated or is_late or steps == 0:
                return first
            with context.stage("neighbours"):
                second = Vecchia.fit(self, prior, likelihood, whole, replace(context.share(0.7), max_iter=steps))
            losses = [_left_out_loss(one, whole.canonical(), context) for one in (first, second)]
            second.diagnostics.update(inference="vecchia", reason="neighbours predict the rows better")
            best = second if losses[1] < losses[0] - _MARGIN else first
            best.diagnostics["held_out"] = f"log loss: inducing points {losses[0]:.4g}, neighbours {losses[1]:.4g}"
            return best

        return data.once(rival)


def outgrown(exact: ExactPosterior, added: int) -> int | None:
    """Return the limit on an exact GP that so many added rows would pass, if any. Node numbers have no neighbours."""
    if node_kernels(prior_of(exact._processes[0]).kernel):
        return None
    rows = exact.n_rows
    limit = sgpr.MOST_POINTS if rows <= sgpr.MOST_POINTS else _MOST_EXACT
    return limit if rows + added > limit else None


def as_neighbors(exact: ExactPosterior) -> Solution:
    """Return the nearest-neighbour GP with an exact one's hyperparameters and rows."""
    prior = prior_of(exact._processes[0])
    context = FitContext(device=exact.device)
    return Vecchia().condition(GPPrior(prior.kernel, prior.mean_function), exact._likelihood, exact._rows, context)


def _choose(candidates: Candidates, rows: float, context: FitContext) -> tuple[Solver | None, str]:
    """Return the solver for Gaussian noise, or `None` for the neighbours, and the reason. An exact GP has `rows`."""
    if not candidates.has_rows_to_spare:
        return SGPR(), f"there are over {sgpr.MOST_POINTS:,} rows"
    if candidates.is_global:
        return SGPR(), "inducing points can carry every term of the kernel"
    if candidates.unknown == math.inf:
        return None, "it keeps all detail, and no rival was tried"
    if not candidates.falls_short:
        return None, "more than the nearest rows would add little"
    if len(candidates.rows.x) <= sgpr.MOST_POINTS:
        return SGPR(), "the distinct inputs are few enough to be the inducing points"

    def exact_is_affordable() -> bool:
        has_memory = 2 * exact_memory(int(rows), 1) < linalg.memory.free_memory(context.device)
        return has_memory and rows**3 / 2 < context.budget.flops(context.device)

    exact = rows <= _MOST_EXACT and context.decide("exact", exact_is_affordable)
    if sparse := _sparse(candidates, 0.1 if exact else 2.0):
        return sparse, "inducing points predict held-out rows as well as neighbours do"
    if exact:
        return Cholesky(), "neither neighbours nor inducing points are enough, and the rows are few"
    return None, "neighbours predict held-out rows better than inducing points do"


@torch.no_grad()
def _sparse(candidates: Candidates, allowed: float) -> SGPR | None:
    """Return SGPR, if a trial with fewer points is not clearly worse than the neighbours.

    The trial is made if its points miss no more than the `allowed` multiple of what the neighbours leave unknown.
    """
    if (count := candidates.affordable_points(_TRIAL_POINTS)) < _FEWEST_POINTS or not candidates.affords_rivals:
        return None
    basis, missed = candidates.unobserved(candidates.process.parent, count)
    if missed > allowed * candidates.unknown:
        return None
    trial = basis.absorb(*candidates.rows.take(candidates.split.kept))
    lead, error = candidates.scored("inducing points", trial).lead(candidates.plain_score)
    if lead < -2 * error:
        return None
    return SGPR(max_inducing=sgpr.FEWEST_POINTS if missed < _SLIGHT * candidates.rows.noise.mean() else None)


def _left_out_loss(fit: FitResult, rows: Dataset, context: FitContext) -> float:
    """Return the log loss of some rows, each predicted from all the others."""
    x, y, weights, noise = rows.take(torch.randperm(len(rows.x), generator=context.generator())[:_SCORED_ROWS])
    if fit.likelihood._reads_records:
        f = fit.posterior.left_out(x, y, weights, noise, latent=True)
        logs = fit.likelihood.log_densities(Beliefs(y, f.mean[:, None], f.variance[:, None], noise))
        return -(weights @ logs / weights.sum()).item()
    return -(weights @ fit.posterior.left_out(x, y, weights).log_prob(y) / weights.sum()).item()
