"""The hyperparameters of the nearest-neighbour GP under Gaussian noise: their fit, its check, and any repair."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from dkgp._state import frozen
from dkgp.data.replicates import Replicates
from dkgp.gp.block_search import BlockSearch, finest
from dkgp.gp.exact import ExactGP
from dkgp.gp.vecchia import VecchiaObjective
from dkgp.kernels.stationary import is_radial
from dkgp.kernels.summary import location_and_scale
from dkgp.posteriors.neighbors import Neighbors
from dkgp.posteriors.process import Prior
from dkgp.solvers.base import GPPrior, held_as_asked
from dkgp.solvers.effort import affordable_neighbors, block_entries, entries_left, pass_entries
from dkgp.solvers.held_out import SCORED_ROWS, HeldOut, Score
from dkgp.solvers.vecchia_pass import Checked, checked, observations
from dkgp.training import FitContext, History


class _Effort(NamedTuple):
    """The most kernel entries in a sample of the conditionals, and the most rows for each parameter."""

    entries: float
    rows_each: float


# A fit goes through ever larger samples. The last is for a radial kernel, whose Newton steps need no trials.
_ROUGH, _FINE, _LAST = _Effort(1.5e6, 1500), _Effort(4e6, 3000), _Effort(3e7, math.inf)
_LAST_STEPS = 3
_ALL = _FINE._replace(rows_each=math.inf)
# The smoothnesses that follow 5/2, each with its share of the time that is left for them.
_ROUGHER = {1.5: 0.5, 0.5: 1.0}
# A rougher kernel may not buy better gaps with more than this loss of likelihood, in nats a row.
_TOO_COSTLY = 0.1
# The gaps are few, so a tie on both kinds goes to a kernel whose scattered rows are better by this share.
_CLEARLY = 0.02
_TRIAL_NEIGHBORS = 32, 128
_TABLE_MULTIPLE = 3
_MOST_REPAIRS = 2
_TRAINING_SHARE = 0.7


@dataclass
class Fitting:
    """One fit of hyperparameters to many rows.

    Args:
        prior: The caller's.
        data: The rows, merged by input.
        learned: Whether their noise is learned.
        neighbors: The number that a block is conditioned on.
        context: The fit's.
    """

    prior: GPPrior
    data: Replicates
    learned: bool
    neighbors: int
    context: FitContext
    history: History = field(default_factory=History)

    def run(self, model: ExactGP) -> Checked:
        """Fit a model that has been suited to the data, check the result, and try to mend what the check finds."""
        context, rows = self.context, len(self.data.x)
        passing = affordable_neighbors(self.neighbors, rows, context)
        training = context.share(
            _TRAINING_SHARE * max(0.1, 1 - pass_entries(rows, passing) / max(1, entries_left(context)))
        )
        varies = bool(location_and_scale(self.data.y, self.data.weight)[2])
        trains = self.prior.optimize and varies
        if self.prior.start is None and trains:
            model = self._start(model, training.share(0.8))
        with frozen(*(() if varies else (model.kernel, model.mean))):
            whole = block_entries(rows, self.neighbors)
            self._train("sample", self._search(model, _FINE if whole > _FINE.entries else _ALL), training)
            if (
                whole > _FINE.entries
                and is_radial(model.kernel)
                and self._affords(training, 4 * min(whole, _LAST.entries))
            ):
                self._train("larger sample", self._search(model, _LAST), training, _LAST_STEPS)
        best = checked(model, self.data, self.learned, passing, context.seed, trains)
        for _ in range(_MOST_REPAIRS if trains and finest(model) else 0):
            if not (best.structure.matters and self._affords(context, 3 * pass_entries(rows, passing))):
                break
            model = self._shortened(best)
            self._train("finer detail", self._search(model, _FINE), context.share(0.4))
            again = checked(model, self.data, self.learned, passing, context.seed, trains)
            if again.log_evidence < best.log_evidence + 10:
                break
            best = again
        return best.rescaled(self.data) if trains and self.learned and self.history else best

    def _affords(self, context: FitContext, entries: float) -> bool:
        """Return whether there are steps left, and the time for so many kernel entries."""
        return (context.max_iter is None or len(self.history) < context.max_iter) and entries < entries_left(context)

    def _search(self, model: ExactGP, effort: _Effort, scan: bool = False) -> BlockSearch:
        neighbors = max(min(32, self.neighbors), self.neighbors // 2) if effort is _ROUGH else self.neighbors
        factors = sum(hasattr(part, "raw_lengthscale") for part in model.kernel.modules())
        free = sum(p.numel() for p in model.parameters() if p.requires_grad)
        entries = min(effort.entries / max(1, factors / 2), block_entries(effort.rows_each * free, neighbors))
        return BlockSearch(model, self.learned, neighbors, entries, scan, rough=effort is _ROUGH)

    def _train(self, stage: str, search: BlockSearch, context: FitContext, most_steps: float = math.inf) -> None:
        left = math.inf if context.max_iter is None else context.max_iter - len(self.history)
        steps = min(left, most_steps)
        with held_as_asked(search.model, self.prior):
            later = replace(context, max_iter=None if steps == math.inf else int(steps)).train(stage, search, self.data)
        if later.stopped == "max_iter" and steps < left:
            later.stopped = self.history.stopped
        self.history.follow(later, stage)

    def _start(self, model: ExactGP, context: FitContext) -> ExactGP:
        """Fit roughly. The default kernel grows rougher for as long as held-out rows are better predicted."""
        context = replace(context, max_iter=context.max_iter and context.max_iter // 2)
        count = min(max(_TRIAL_NEIGHBORS[0], self.neighbors), _TRIAL_NEIGHBORS[1])
        # A trial is a fit of a few steps, and a score. Each needs a search among the rows.
        trial = 5 * _ROUGH.entries + SCORED_ROWS * count**2 + pass_entries(len(self.data.x), 0) / 4
        tries = self.prior.kernel is None and self._affords(context, 2 * trial)
        self._train("start", first := self._search(model, _ROUGH, scan=True), context.share(0.5 if tries else 1))
        if not tries:
            return model
        blocks, rows = first.blocks(self.data.x, context.seed), observations(model, self.data, self.learned)
        # In a table the smoothnesses differ by a few percent, which takes more rows to see.
        multiple = _TABLE_MULTIPLE if count == _TRIAL_NEIGHBORS[1] and self._affords(context, 12 * trial) else 1
        split = HeldOut.of(Neighbors(Prior(model.kernel, model.mean), *rows, 1), context.generator(), multiple)

        def score(one: ExactGP) -> Score:
            rows = observations(one, self.data, self.learned)
            return split.score(split.process(Prior(one.kernel, one.mean), rows, count), rows)

        def loss(one: ExactGP) -> float:
            return (objective := VecchiaObjective(one, self.data, self.learned, blocks)).value() / objective.rows

        best, best_score = model, score(model)
        for nu, share in _ROUGHER.items():
            search = self._search(model := copy.deepcopy(model), _ROUGH)
            model.kernel.nu, search.first_blocks = nu, blocks
            self._train(f"nu={nu}", search, context.share(share))
            lead, error = (own := score(model)).lead(best_score)
            # The smoother model stays unless chance is an unlikely reason for its loss.
            near = (best_score.scattered.mean() / own.scattered.mean()).log().item()
            wins = lead > error or (near > _CLEARLY and lead > -error)
            if wins and (near > 0 or loss(model) < loss(best) + _TOO_COSTLY):
                best, best_score = model, own
            elif lead < -2 * error and all(a.mean() > b.mean() for a, b in zip(own, best_score, strict=True)):
                break
        return best

    @torch.no_grad()
    def _shortened(self, best: Checked) -> ExactGP:
        """Return a copy that starts from the scale of the detail that was missed, and from less noise."""
        model, (correlation, column, distance) = copy.deepcopy(best.model), best.structure
        lengthscale = finest(model)
        assert lengthscale is not None
        multiple = min(0.2, 3 * distance / math.sqrt(self.data.x.shape[1]))
        lengthscale.restart(multiple, column if column is not None and lengthscale.per_input_column else slice(None))
        model.likelihood.raw_variances.add_(math.log(max(0.05, 1 - correlation)))
        return model
