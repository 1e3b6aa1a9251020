"""The fit of a lifted problem, by the GP family's own stages."""

from dataclasses import replace
from typing import Any

from dkgp.data import Dataset
from dkgp.families import averaging, smoothness
from dkgp.families.mean_error import with_mean_error
from dkgp.families.observations.base import Lifted, Observations
from dkgp.likelihoods import Gaussian
from dkgp.solvers import FitContext, FitResult

# Of several GPs, each may take at least one in so many of the seconds left, since the later ones may not be needed.
_MOST_SHARES = 8


def fit(gp: Any, kind: Observations, lifted: Lifted, context: FitContext, previous: FitResult | None) -> FitResult:
    """Return the lowered fit. `gp` is the `GP` with the caller's options."""
    rows, context = lifted.rows, replace(context, columns=lifted.columns, validation=None)
    gp, count = replace(gp, likelihood=lifted.likelihood), rows.y.shape[1] if rows.y.ndim > 1 else 1
    if gp.inference == "auto" and kind.inference:
        gp = replace(replace(gp, inference=kind.inference).with_solver(rows, context), reason=f"{kind.option} needs it")
    else:
        gp = gp.with_solver(rows, context, count)
    if rows.y.ndim == 1:
        return kind.lower([_best(gp, lifted, rows, context, previous)])
    fits: list[FitResult] = []
    while len(fits) < count and not (fits and (kind.has_enough(fits) or context.budget.expired())):
        with context.stage(f"function {len(fits)}"):
            share = context.share(1 / min(count - len(fits), _MOST_SHARES))
            own = rows.output(len(fits))
            noise = gp.likelihood if own.noise is None else Gaussian(own.noise.mean().item())
            fits.append(_best(replace(gp, likelihood=noise), lifted, own, share, None))
    return kind.lower(fits)


def _best(gp: Any, lifted: Lifted, rows: Dataset, context: FitContext, previous: FitResult | None) -> FitResult:
    """Fit one function, with the best of the kernels."""
    averaging.check(gp, rows)
    if len(kernels := lifted.kernels) == 1 or previous:
        result = smoothness.solved(gp, rows, context, previous, is_careful=not gp.checks_intervals)
    else:
        each = []
        for i, kernel in enumerate(kernels):
            with context.stage(f"kernel {i}"):
                each.append(replace(gp, kernel=kernel).solve(rows, context.share(1 / (len(kernels) - i))))
        result = max(zip(each, lifted.log_priors, strict=True), key=lambda pair: pair[0].log_evidence + pair[1])[0]
    if lifted.n_scarce is not None:
        result = with_mean_error(result, rows, context, gp.optimize)
        result = averaging.averaged(gp, result, rows, context, lifted.n_scarce)
    return result
