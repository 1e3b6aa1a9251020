"""The candidates of one AutoGP, as they are tried, weighted, finished and reported."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dkgp._warnings import quietly, warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.families.auto.findings import findings
from dkgp.families.auto.members import Member, Refitted
from dkgp.families.auto.plan import Plan
from dkgp.families.auto.scoring import Scored
from dkgp.families.auto.stacking import stacking_weights
from dkgp.likelihoods import Gaussian
from dkgp.posteriors.stack import Stack
from dkgp.solvers import FitResult
from dkgp.training import FitContext

# A member shares what is left with up to this many, counting itself. It starts only if this much is left of the
# time that the last one took.
_SHARED_AMONG, _WORTH_STARTING = 3, 0.5
_NARROWINGS = 1.0, 0.97, 0.94, 0.91, 0.88
BACKGROUND_ROWS, _JUDGED_ROWS = 24, 128
# Held-out rows must be this many standard errors short of this coverage, for a warning.
_POOR_COVERAGE, _STANDARD_ERRORS = 0.92, 2.0


@dataclass
class Contest:
    """The members of one fit, as they are tried and weighted.

    Attributes:
        scored: Those that are still candidates, by name.
        notes: Why each of the others is not.
        is_cut_short: Whether the budget left no time for some.
    """

    plan: Plan
    scored: dict[str, Scored] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    is_cut_short: bool = False

    @contextmanager
    def _attempt(self, name: str, stage: str, context: FitContext) -> Iterator[None]:
        """Run a member's work without its warnings, and leave the member out if that fails."""
        try:
            with context.stage(f"{name} {stage}"), quietly():
                yield
        except (ArithmeticError, MemoryError, RuntimeError, ValueError) as error:
            self.scored.pop(name, None)
            self.notes[name] = f"It failed: {error}"
            warn(f"The member {name!r} failed, and is left out of the mixture. The cause: {error}", AccuracyWarning)

    def try_members(self, members: list[Member], context: FitContext) -> None:
        """Score each member in turn, for as long as the budget allows."""
        last = 0.0
        for i, member in enumerate(members):
            if context.decide(f"skip {member.name}", partial(self._is_late, context, last)):
                self.notes[member.name], self.is_cut_short = "There was no time to try it.", True
                continue
            own = context.share(member.effort / sum(one.effort for one in members[i : i + _SHARED_AMONG]))
            with self._attempt(member.name, "trial", context):
                self.scored[member.name] = Scored.of(
                    member.trial(self.plan, own), self.plan, isinstance(member, Refitted)
                )
            last = own.budget.elapsed

    def _is_late(self, context: FitContext, last: float) -> bool:
        return bool(self.scored) and context.budget.seconds <= _WORTH_STARTING * last

    def _table(self, name: str) -> Any:
        """Return one field of the candidates side by side, `(n, k)`; or `None` if they lack it."""
        columns = [getattr(one, name) for one in self.scored.values()]
        return None if columns[0] is None else torch.stack(columns, 1)

    def weights(self) -> dict[str, float]:
        """Return the stacking weight of each candidate."""
        found = stacking_weights(self._table("log_densities"), self._table("errors"), self.plan.scored_weights)
        return dict(zip(self.scored, found.tolist(), strict=True))

    def _narrow(self) -> None:
        """Narrow all members alike. Each is calibrated, so their disagreement would make the mixture too wide."""
        if len(self.scored) < 2 or self.plan.likelihood.is_classifier:
            return
        logs = self.plan.scored_weights.new_tensor(list(self.weights().values())).log()
        tried = [{name: one.narrowed(factor, self.plan) for name, one in self.scored.items()} for factor in _NARROWINGS]

        def score(members: dict[str, Scored]) -> float:
            densities = torch.stack([one.log_densities for one in members.values()], 1)
            return (self.plan.scored_weights @ (densities + logs).logsumexp(1)).item()

        self.scored = max(tried, key=score)

    def finish(self, context: FitContext) -> dict[str, tuple[float, FitResult]]:
        """Return the weight and the fit of each member that has some, from the heaviest. A failure reweights them."""
        results: dict[str, FitResult] = {}
        self._narrow()
        while self.scored:
            weights = self.weights()
            kept = sorted((name for name in weights if weights[name] > 0), key=lambda name: -weights[name])
            for name in (name for name in kept if name not in results):
                with self._attempt(name, "finish", context):
                    results[name] = self.scored[name].finished(self.plan, context.share(0.6))
            if results.keys() >= set(kept):
                return {name: (weights[name], results[name]) for name in kept}
        return {}

    def _scores(self, log_densities: Tensor, errors: Tensor | None) -> dict[str, float]:
        shares = self.plan.scored_weights / self.plan.scored_weights.sum()
        found = {"log_density": (shares @ log_densities).item()}
        return found if errors is None else found | {"rmse": (shares.sqrt() * errors).norm().item()}

    def _report(
        self, results: dict[str, tuple[float, FitResult]], some: Dataset, context: FitContext
    ) -> list[dict[str, Any]]:
        notes = {name: findings(result, some.x, some.y, context) for name, (_, result) in results.items()}
        notes |= {name: "It adds too little to the others." for name in self.scored if name not in notes}
        scores = {name: self._scores(one.log_densities, one.errors) for name, one in self.scored.items()}
        return [{"name": name, "note": note} | scores.get(name, {}) for name, note in (notes | self.notes).items()]

    def _diagnostics(self, weights: Tensor) -> dict[str, Any]:
        """Return the mixture's scores on the held-out rows, and warn if its intervals miss too many of them."""
        errors, levels, rows = self._table("errors"), self._table("levels"), self.plan.scored_weights
        densities = (self._table("log_densities") + weights.log()).logsumexp(1)
        scores = self._scores(densities, None if errors is None else errors @ weights)
        found = {"held_out_rows": len(rows)} | {f"held_out_{name}": value for name, value in scores.items()}
        if levels is None:
            return found
        coverage = (rows @ ((levels @ weights - 0.5).abs() < 0.475).to(rows) / rows.sum()).item()
        if coverage < _POOR_COVERAGE - _STANDARD_ERRORS * (_POOR_COVERAGE * (1 - _POOR_COVERAGE) / len(rows)) ** 0.5:
            warn(
                f"On {len(rows):,} held-out rows, the 95% intervals hold only {coverage:.0%} of the targets. For "
                "counts or shares, use GPRegressor with their likelihood; otherwise use dkgp.conformalize on new rows.",
                AccuracyWarning,
            )
        return found | {"left_out_coverage": coverage}

    def stacked(self, results: dict[str, tuple[float, FitResult]], context: FitContext) -> FitResult:
        """Return the mixture's result. Its kernel, evidence and history are those of the heaviest member."""
        weights, fits = (list(part) for part in zip(*results.values(), strict=True))
        some, first = sampled(self.plan.rows, context), fits[0]
        posteriors, report = [one.posterior for one in fits], self._report(results, some, context)
        posterior = Stack(posteriors, weights, report, some.x[:BACKGROUND_ROWS].clone())
        every = some.x.new_tensor([results[name][0] if name in results else 0.0 for name in self.scored])
        diagnostics = self._diagnostics(every) | {"jitter": max(one.diagnostics.get("jitter", 0.0) for one in fits)}
        if self.is_cut_short or any(one.history.stopped == "max_time" for one in fits):
            first.history.stopped = "max_time"
        noise = None
        if self.plan.is_plain:
            seen, function = (posterior(some.x, latent=latent).variance for latent in (False, True))
            noise = Gaussian((seen - function).min().clamp_min(0).item())
        return FitResult(posterior, first.log_evidence, diagnostics, first.kernel, noise, first.history)


def sampled(rows: Dataset, context: FitContext) -> Dataset:
    """Return a few of the rows, in random order."""
    return rows.take(torch.randperm(len(rows.x), generator=context.generator())[:_JUDGED_ROWS].to(rows.x.device))
