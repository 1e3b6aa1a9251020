"""The last stage of a GP regression: its mean's coefficients get their errors, and slopes move to their best values."""

from dataclasses import replace
from typing import Any

from dkgp.data import Dataset
from dkgp.gp.coefficients import with_uncertain_mean
from dkgp.posteriors.components import coefficients
from dkgp.posteriors.inducing import Inducing
from dkgp.posteriors.neighbors import Neighbors
from dkgp.posteriors.process import prior_of
from dkgp.solvers import SVGP, FitContext, FitResult, GPPrior, Solver, Vecchia

_MOST_ROUNDS = 4
# The slopes have settled once none moves by this share of its standard error.
_SETTLED = 0.3


def with_mean_error(result: FitResult, data: Dataset, context: FitContext, optimize: bool) -> FitResult:
    """Return a result whose posterior allows for the error of its mean.

    Unless the noise is Gaussian, an approximate solver has its slopes from stand-in targets. A move of them is then
    one Newton step, so moves and solves take turns.
    """
    for turn in range(_MOST_ROUNDS + 1):
        before, posterior = result.posterior, with_uncertain_mean(result.posterior, data, optimize)
        solver = _solver_like(posterior, data) if optimize and turn < _MOST_ROUNDS else None
        if solver is None or _has_settled(before, posterior) or context.budget.expired():
            break
        first, *others = (GPPrior(one.kernel, one.mean_function) for one in map(prior_of, posterior._processes))
        with context.stage(f"slopes {turn}"):
            solution = solver.condition(replace(first, others=others), posterior._likelihood, data, context.share(0.5))
        result = replace(result, posterior=solution.posterior, log_evidence=solution.log_evidence)
    return replace(result, posterior=posterior)


def _solver_like(posterior: Any, data: Dataset) -> Solver | None:
    """Return a solver that gives a posterior of this kind again, if its slopes may need one."""
    trend = getattr(posterior, "_trend", None)
    if trend is None or not len(trend.columns) or posterior._likelihood.is_gaussian:
        return None
    if isinstance(process := posterior._processes[0], Inducing):
        return SVGP(inducing_points=process.points)
    return Vecchia(n_neighbors=process.count) if isinstance(process, Neighbors) and data.n_shards == 1 else None


def _has_settled(before: Any, after: Any) -> bool:
    old, new = coefficients(before._with_trend(before._processes[0], after._trend)), coefficients(after)
    assert old is not None
    assert new is not None
    return bool(((new[1] - old[1]).abs() < _SETTLED * new[2].norm(dim=1)).all())
