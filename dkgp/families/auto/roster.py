"""The members that an AutoGP tries on a table, in the order in which a short budget should reach them."""

from dataclasses import replace

from dkgp import kernels
from dkgp.families.auto.members import CrossFitted, Member, Refitted, Whitened
from dkgp.families.auto.plan import SMALL, Plan
from dkgp.families.deep_kernel import DeepKernelLearning
from dkgp.families.gp import GP
from dkgp.kernels import RBF, Additive, Mahalanobis, Sum, Thresholds, Warped
from dkgp.kernels.seasons import seasons_in
from dkgp.kernels.summary import DataSummary
from dkgp.solvers import FitResult

# A column has up to 12 pieces, and a wide table about this many in all. With under three each, it has none.
_PIECES, _ALL_PIECES, _FEWEST_PIECES = 12, 1500, 3
# A season drifts, and a trend bends, over this multiple of the span of the rows. Left free, a trend turns to following
# shorter swings, and its forecasts are too sure.
_SLOW = 2.0


def roster(plan: Plan, plain: FitResult | None) -> list[Member]:
    """Return the members for a plan. `plain` is the plain GP's fit to all rows, if that has been made."""
    data, likelihood = plan.summary, plan.likelihood
    usual = Refitted("plain", 2 if plan.is_large else 1, GP(likelihood=likelihood), plain)
    series: list[Member] = []
    if not likelihood.is_classifier and (kernel := _series_kernel(data)) is not None:
        series = [Refitted("seasonal", 2, GP(kernel=kernel, likelihood=likelihood))]
        if data.columns[0].is_date:  # the others might fill gaps as well, but they would not forecast
            return series
    warped, linear, metric, *thresholds = _tabular(data)
    if plan.is_large:
        deep = Refitted("deep kernel", 3, DeepKernelLearning(likelihood=likelihood))
        return [*series, warped, Whitened("neighbours", 2), deep, *thresholds, usual, linear]
    if likelihood.is_classifier:
        labels = replace(warped, name="labels", regresses_labels=True)
        first, *others = [*thresholds, warped]
        further = [*others, linear] if len(plan.rows.x) <= SMALL else []
        return [first, labels, replace(metric, effort=0.5), *further]
    if plain:
        return [usual, *series, warped, metric, linear, *thresholds]
    return [*series, warped, metric, *thresholds, linear, usual]


def _tabular(data: DataSummary) -> list[CrossFitted]:
    numbers = int(((data.x > data.x.amin(0)) & (data.x < data.x.amax(0))).any(0).sum())
    pieces = min(_PIECES, _ALL_PIECES // max(1, numbers))
    pieces *= pieces >= _FEWEST_PIECES
    raw = {"n_pieces": 0, "log_skewed": False}
    members = [
        CrossFitted(
            "warped", 1, Sum(additive=Additive(n_pieces=pieces), interactions=Warped(n_pieces=pieces)), warps=True
        ),
        CrossFitted("linear", 1, Sum(additive=Additive(**raw), interactions=Warped(**raw))),  # type: ignore[arg-type]
        CrossFitted("metric", 1, Sum(additive=Additive(n_pieces=0, log_skewed=False), interactions=Mahalanobis())),
    ]
    if not (pieces and numbers):
        return members
    broad, fine = (Thresholds(RBF(lengthscale), n_pieces=pieces) for lengthscale in (1.0, 0.4))
    kernel = Sum(additive=Additive(n_pieces=pieces), interactions=broad, detail=fine)
    return [*members, CrossFitted("thresholds", 1.3, kernel)]


def _series_kernel(data: DataSummary) -> Sum | None:
    """Return a trend, drifting seasons and short-range detail, if the table is one column of dates or numbers."""
    if len(data.columns) > 1 or len(data.x.unique()) < 12:
        return None
    span = (data.x.max() - data.x.min()).item()
    cycles = {"cycle": kernels.Periodic()}
    if data.columns[0].is_date:
        cycles = {name: kernels.Periodic(days, fixed="period") for name, days in seasons_in(data.x[:, 0]).items()}
    seasons = {name: cycle * RBF(_SLOW * span) for name, cycle in cycles.items()}
    return Sum(
        trend=kernels.Matern(2.5, _SLOW * span, fixed="lengthscale"), **seasons, detail=kernels.Matern(0.5, span / 100)
    )
