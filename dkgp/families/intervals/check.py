"""The check itself: predict some rows of each output, test the intervals, and warn once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dkgp._warnings import quietly, warn
from dkgp.data import Dataset, holdout
from dkgp.exceptions import AccuracyWarning
from dkgp.families.base import Output
from dkgp.families.intervals import left_out
from dkgp.families.intervals.dispersion import taken_for_signal
from dkgp.families.intervals.failures import FEWEST_ROWS, failures
from dkgp.families.intervals.outliers import Far
from dkgp.families.intervals.readings import Readings, measured
from dkgp.families.intervals.remedies import Options, advice, is_news
from dkgp.families.intervals.sample import Sample, sample
from dkgp.families.intervals.targets import Targets
from dkgp.kernels.group import groups_in
from dkgp.likelihoods.records import log_exposure_of, sides_of, wrappers
from dkgp.posteriors.warp import BaseWarp
from dkgp.solvers import FitResult
from dkgp.training import FitContext

# The share of a time budget that leaves enough for the check.
BEFORE_CHECK = 0.98
# Under a budget, the first rows are predicted unless the deadline is this many seconds past, and others as time allows.
_FIRST_ROWS, _OVERDUE = 64, 1.0
_MOST_FAR = 256


class _Verdict(NamedTuple):
    coverage: float
    outliers: int | None
    message: str


def check(
    outputs: Sequence[Output],
    results: Sequence[FitResult],
    warp: BaseWarp | None,
    options: Options,
    names: Sequence[str],
    context: FitContext,
) -> dict[str, Any]:
    """Return the entries of `diagnostics_`, and warn of the first output whose intervals fail.

    Args:
        outputs: The parts of a regression, whose targets are behind the warp.
        results: Their fits.
        warp: The warp of all outputs, if there is one.
        options: What the caller may be advised to change.
        names: The names of the encoded columns.
        context: The fit's, with the time that is left.
    """
    verdicts: list[_Verdict | None] = []
    for i, ((family, data, _), result) in enumerate(zip(outputs, results, strict=True)):
        columns = names if data.x.ndim == 2 else ()
        if (features := getattr(family, "features", None)) is not None:  # a frozen network need not run again
            data, result, columns = data._replace(x=features), replace(result, posterior=result.posterior.inner), ()
        rows, first = data.sample(), len(verdicts)
        own = warp and warp.of_outputs(slice(first, first + (rows.y.shape[1] if rows.y.ndim > 1 else 1)))
        fit = _Fit(rows, result, family.likelihood, own, options, columns, context.share(1 / (len(outputs) - i)))
        with context.stage(f"check {i}"):
            verdicts += data.once(fit.verdicts)
    for i, verdict in enumerate(verdicts):
        if verdict and verdict.message:
            warn(f"Output {i}: " * (len(verdicts) > 1) + verdict.message, AccuracyWarning)
            break
    made = [verdict for verdict in verdicts if verdict]
    counts = [verdict.outliers for verdict in made if verdict.outliers is not None]
    found: dict[str, Any] = {"outliers": sum(counts)} if outputs[0].family.likelihood.is_gaussian else {}
    return found | ({"left_out_coverage": min(verdict.coverage for verdict in made)} if made else {})


class _Fit(NamedTuple):
    """One part of a fit, whose targets are `(n,)`, or `(n, c)` if its outputs were fitted together."""

    rows: Dataset
    result: FitResult
    likelihood: Any
    warp: BaseWarp | None
    options: Options
    names: Sequence[str]
    context: FitContext

    @torch.no_grad()
    def verdicts(self) -> list[_Verdict | None]:
        """Return one for each output, or `None` where there was no time or no finite prediction."""
        rows, posterior = self.rows, self.result.posterior
        y = rows.y.reshape(len(rows.y), -1)
        if self.context.budget.seconds < -_OVERDUE:
            return [None] * y.shape[1]
        some = sample(rows, left_out.affordable_rows(posterior, rows))
        sides = offsets = torch.zeros_like(y)
        if wrappers(self.likelihood):
            sides, offsets = (read(rows.noise).reshape(y.shape) for read in (sides_of, log_exposure_of))
        columns = enumerate(zip(y.T.cpu().numpy(), sides.T.cpu().numpy(), strict=True))
        targets = [Targets.of(*pair, self.likelihood.is_discrete, partial(self._shown, i)) for i, pair in columns]
        far = self._far()
        try:
            with quietly():
                table, errors = self._predicted(some, self._limits(targets), far)
        except ValueError:  # a likelihood of the caller's may refuse the remote tails of a row that is left out
            return [None] * y.shape[1]
        index, weights = some.index[: table.shape[1]], some.weights[: table.shape[1]]
        x = rows.x[index] if self.names else y.new_empty(len(index), 0)
        unseen, gross = self._unseen(index).cpu().numpy(), far.judged(errors) if far else None
        found = []
        for i, described in enumerate(targets):
            parts: tuple[Tensor, ...] = x, y[index, i], weights, sides[index, i], offsets[index, i]
            parts += (*table.reshape(*table.shape[:2], -1)[..., i],)
            readings = Readings(*(part.double().cpu().numpy() for part in parts))
            known = np.isfinite(readings.y + readings.mean + readings.below + readings.upto)
            found.append(self._verdict(readings.take(known), unseen[known], described, gross) if known.any() else None)
        return found

    def _shown(self, output: int, values: np.ndarray) -> np.ndarray:
        """Return an output's values in the caller's units, less the rounding errors of a trip through the warp."""
        if self.warp is None:
            return values
        found = self.warp.of_outputs(output, "cpu").outward(torch.from_numpy(values)).numpy()
        return np.where(np.isclose(found, found.round(), rtol=1e-12, atol=0), found.round(), found)

    def _far(self) -> Far | None:
        y = self.rows.y
        plain = self.likelihood.is_gaussian and self.rows.noise is None and y.numel() == len(y) >= FEWEST_ROWS
        return Far.of(y.flatten(), _MOST_FAR) if plain else None

    def _limits(self, targets: list[Targets]) -> Tensor:
        """Return the limits `(2, 1, ...)` on the scale of the fit. They are infinite where there is none."""
        limits = self.rows.y.new_tensor([[one.low for one in targets], [one.high for one in targets]])
        limits = limits if self.warp is None else self.warp.inward(limits)
        return limits.reshape(2, 1, *self.rows.y.shape[1:])

    def _unseen(self, index: Tensor) -> Tensor:
        """Mark the rows that no network was trained on."""
        if self.result.seen is None or self.result.diagnostics.get("network_share") == 0:
            return torch.ones_like(index, dtype=torch.bool)
        return ~torch.isin(holdout.fingerprints(self.rows.x[index]), self.result.seen.to(index.device))

    def _predicted(self, some: Sample, limits: Tensor, far: Far | None) -> tuple[Tensor, Tensor]:
        """Return `measured` for as many of some rows as there is time for, and the errors of the far rows."""
        rows, posterior = self.rows, self.result.posterior
        distant = some.index[:0] if far is None else far.index
        if len(some.index) == len(rows.x) and (exact := left_out.exact_on(posterior, rows)) and not self._is_hurried:
            table = measured(exact.leave_one_out(), rows.y, limits)
            return table[:, some.index], (rows.y - table[0])[distant]
        likelihood = self.result.likelihood or self.likelihood
        predict = left_out.predictor(posterior, likelihood, rows.take(some.index)._replace(weights=some.removed))
        # A row that counts for less than the others may be that much noisier.
        rows = rows._replace(weights=(rows.weights / rows.weights.max().clamp_max(1)).clamp_max(1))
        removed = some.removed
        if not left_out.has_left_out(posterior) and self.result.seen is not None and not self._uses_held_out:
            removed = removed * ~self._unseen(some.index)
        pieces, watch, done = [], self.context.budget.share(), 0
        while done < len(removed) and not (done and self.context.budget.seconds < watch.elapsed):
            part = slice(done, done + max(_FIRST_ROWS, done) if self.context.budget.is_limited else len(removed))
            taken, done = rows.take(some.index[part]), part.stop
            pieces.append(measured(predict(taken, removed[part]), taken.y, limits))
        taken = rows.take(distant)
        errors = taken.y - predict(taken, self.rows.weights[distant]).mean if len(distant) else taken.y
        return torch.cat(pieces, 1), errors.flatten()

    @property
    def _uses_held_out(self) -> bool:
        """Whether the posterior is conditioned on the rows that its network was not trained on. Laplace's is not."""
        return "curvature_rows" not in self.result.diagnostics

    @property
    def _is_hurried(self) -> bool:
        return self.context.budget.is_limited and self.context.budget.flops(self.rows.x.device) < len(self.rows.x) ** 3

    def _verdict(self, rows: Readings, unseen: np.ndarray, targets: Targets, gross: tuple[int, str] | None) -> _Verdict:
        """Judge the unseen rows. Those that trained a network flatter it, so a failure on all rows counts too."""
        honest = rows.take(unseen) if FEWEST_ROWS <= unseen.sum() < len(rows) else rows
        found = failures(honest, targets, self.names)
        if honest is not rows and (on_all := failures(rows, targets, self.names)).first:
            found = on_all
        else:
            rows = honest
        count, spoiled = gross or (None, "")
        if not found.first and self.options.likelihood == "poisson" and not groups_in(self.result.kernel):
            with quietly():
                spoiled = taken_for_signal(rows, self.context)
        if not (spoiled or is_news(found, targets, self.options)):
            return _Verdict(honest.coverage, count, "")
        remedy = advice(rows, found, bool(spoiled), targets, self.options)
        figure = f"On {len(rows):,} rows, each left out, the 95% intervals {found.first}"
        figure = spoiled if spoiled and (not found.first or "outliers" in remedy) else figure
        return _Verdict(honest.coverage, count, f"{figure}. {remedy}")
