"""A new task's fit: the learned prior and the plain GP, mixed by their evidence."""

import math
from dataclasses import dataclass, replace
from typing import Any

from dkgp._warnings import quietly, warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.families import averaging
from dkgp.families.base import Family, Output
from dkgp.families.gp import GP
from dkgp.families.transfer import alike
from dkgp.kernels.summary import location_and_scale
from dkgp.models.transfer.prior import TaskPrior
from dkgp.posteriors.mixture import Mixture
from dkgp.predictive import Posterior
from dkgp.solvers import FitResult
from dkgp.training import FitContext

# The plain GP needs this many distinct rows, and the learned prior takes at most that many.
_FEWEST_ROWS, MOST_ROWS = 3, 5000
# The prior probability that a task is unlike the others is 1 / (tasks + 2), but at least this.
_LEAST_DOUBT = 0.02
# Evidence counts the first rows too, at which the plain GP knew nothing, so it is slow to show that GP catching up. The
# learned prior must therefore lead by so many nats a row, up to a limit.
_HANDICAP, _MOST_HANDICAP = 0.2, 8.0
# Below this weight, the plain GP is not worth averaging over its hyperparameters.
_NEGLIGIBLE = 1e-3
# No member's weight underflows, so that later rows can bring it back.
_LEAST_LOG_WEIGHT = -690.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Pretrained(Family):
    """A GP with a learned prior, beside a plain one.

    Attributes:
        prior: The estimator's option, whose `learned` is a `TaskPrior`.
    """

    prior: Any = None

    checks_intervals = True

    def structure(self) -> list[Any]:
        return []

    def needs_all_rows(self, count: int) -> bool:
        return True

    def outputs(self, data: Dataset, context: FitContext) -> list[Output]:
        if data.y.shape[1] > 1:
            raise ValueError(f"y has {data.y.shape[1]} outputs, but a pretrained model has one. Pretrain one for each.")
        return super().outputs(data, context)

    def fit(self, data: Dataset, context: FitContext, previous: FitResult | None) -> FitResult:
        prior, context = self.prior.learned, replace(context, validation=None)
        count, report = len(data.canonical().x), {f"pretraining_{key}": value for key, value in prior.report.items()}
        if count > MOST_ROWS:
            warn(
                f"The learned prior takes at most {MOST_ROWS:,} rows, and there are {count:,}, so the plain GP is "
                "fitted alone. With so many, try DeepKernelRegressor or AutoGPRegressor.",
                AccuracyWarning,
            )
            result = GP(likelihood=self.likelihood).with_solver(data, context).fit(data, context, None)
            return replace(result, diagnostics={"prior_weight": 0.0} | report, attributes={})
        learned = alike.conditioned(prior, self.likelihood, data, context)
        result = FitResult(learned.posterior, learned.log_evidence, report, learned.kernel, learned.likelihood)
        if count < _FEWEST_ROWS or not location_and_scale(data.y, data.weights)[2]:
            return result

        family = GP(likelihood=self.likelihood, hyperparameters="point").with_solver(data, context)
        with context.stage("plain"), quietly():
            plain = family.fit(data, context, None)
        doubt = max(_LEAST_DOUBT, 1 / (prior.report["tasks"] + 2))
        evidence = plain.log_evidence - _cost_of_fitting(prior, data, count, context.columns)
        logs = data.y.new_tensor([learned.log_evidence + math.log1p(-doubt), evidence + math.log(doubt)])
        handicap = logs.new_tensor([min(_HANDICAP * count, _MOST_HANDICAP), 0])
        weights = (logs - handicap).log_softmax(0).clamp_min(_LEAST_LOG_WEIGHT).exp()
        if weights[1] > _NEGLIGIBLE:
            with context.stage("plain"):
                plain = averaging.averaged(replace(family, hyperparameters="auto"), plain, data, context)
        mixture = Mixture([learned.posterior, plain.posterior], weights, "bayes")
        heavier = result if weights[0] >= weights[1] else plain
        return FitResult(mixture, logs.logsumexp(0).item(), report, heavier.kernel, heavier.likelihood, plain.history)

    @staticmethod
    def describe(posterior: Posterior, diagnostics: dict[str, Any]) -> dict[str, Any]:
        weights = {"prior_weight": posterior.weights[0].item()} if isinstance(posterior, Mixture) else {}
        return {"diagnostics_": {"prior_weight": 1.0} | diagnostics | weights}


def _cost_of_fitting(prior: TaskPrior, data: Dataset, count: int, columns: Any) -> float:
    """Return the log Occam factor, negated, by which the plain GP's fitted evidence overstates its real one.

    The level and the log of the spread have Cauchy priors about those of all tasks' targets. The other hyperparameters
    share the rows between them, and each is charged as in the Bayesian information criterion.
    """
    level, spread, _ = (part.item() for part in location_and_scale(data.y, data.weights))
    distances = (level - prior.center) / prior.reach, math.log(spread / prior.reach)
    errors = spread / prior.reach / math.sqrt(count), 1 / math.sqrt(2 * count)
    pairs = zip(distances, errors, strict=True)
    located = sum(2 * math.log(math.hypot(1, far)) - math.log(error * math.sqrt(2 / math.pi)) for far, error in pairs)
    others = 1 + len({column.position for column in columns})
    return located + others / 2 * math.log1p(count / others)
