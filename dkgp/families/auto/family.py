"""The stages of an AutoGP's fit: plan the rows, try each member, stack them, and finish those that get weight."""

from dataclasses import dataclass, replace
from typing import Any

from dkgp._warnings import quietly
from dkgp.data import Dataset
from dkgp.families.auto.contest import BACKGROUND_ROWS, Contest, sampled
from dkgp.families.auto.members import fitted
from dkgp.families.auto.plan import SMALL, Plan
from dkgp.families.auto.roster import roster
from dkgp.families.auto.scoring import looks_plain
from dkgp.families.base import Family
from dkgp.families.gp import GP
from dkgp.kernels.summary import Column, location_and_scale
from dkgp.posteriors.stack import Stack
from dkgp.solvers import FitResult
from dkgp.training import FitContext

# With fewer distinct rows, held-out scores would be mostly chance.
_FEWEST_ROWS = 20
# Shares of a budget: for the first plain fit to a small table, and by whose end all members are tried.
# Finishing a classifier takes several sweeps for each class.
_PLAIN_SHARE, _TRIALS_SHARE, _TRIALS_SHARE_OF_CLASSES = 0.2, 0.85, 0.75


@dataclass(frozen=True, kw_only=True, eq=False)
class AutoGP(Family):
    """A stack of GPs on one table."""

    checks_intervals = True

    def structure(self) -> list[Any]:
        return []

    @property
    def skips_unchanged_refit(self) -> bool:
        return True

    def needs_all_rows(self, count: int) -> bool:
        return True

    def fit(self, data: Dataset, context: FitContext, previous: FitResult | None) -> FitResult:
        """Fit afresh, since hyperparameters from an earlier fit would have seen the held-out rows."""
        columns = context.columns or [Column(position) for position in range(data.x.shape[1])]
        context = replace(context, validation=None, columns=columns)
        if obstacle := self._obstacle(data):
            return self._plain_alone(data, context, obstacle)
        plan, plain = Plan.of(data, self.likelihood, context), None
        trials = context.share(_TRIALS_SHARE_OF_CLASSES if self.likelihood.is_classifier else _TRIALS_SHARE)
        if len(plan.rows.x) <= SMALL and not self.likelihood.is_classifier:
            with context.stage("plain"), quietly():
                plain = fitted(GP(likelihood=self.likelihood), plan.rows, context.share(_PLAIN_SHARE))
            plan = replace(plan, is_plain=looks_plain(plain, plan.rows))
        contest = Contest(plan)
        contest.try_members(roster(plan, plain), trials)
        if not (results := contest.finish(context)):
            return self._plain_alone(data, context, "every other member failed")
        return contest.stacked(results, context)

    def _obstacle(self, data: Dataset) -> str | None:
        """Return why only the plain GP can be fitted, if that is so."""
        if data.noise is not None:
            return "the noise is known" if self.likelihood.is_gaussian else "some targets are censored"
        if len(data.canonical().x) < _FEWEST_ROWS:
            return f"there are under {_FEWEST_ROWS} distinct rows"
        if not all(location_and_scale(part, data.weights)[2].any() for part in (data.x, data.y)):
            return "the columns or the targets are constant"
        return None

    def _plain_alone(self, data: Dataset, context: FitContext, reason: str) -> FitResult:
        with context.stage("plain alone"):
            result = GP(likelihood=self.likelihood).with_solver(data, context).fit(data, context, None)
        report = [{"name": "plain", "note": f"It is the only member, since {reason}."}]
        posterior = Stack([result.posterior], [1.0], report, sampled(data, context).x[:BACKGROUND_ROWS])
        return replace(result, posterior=posterior, diagnostics={"jitter": result.diagnostics["jitter"]}, attributes={})
