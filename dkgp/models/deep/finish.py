"""From a trained network to a posterior: try the mixes on held-out rows, then solve the best on all rows."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.kernels.evaluation import diagonal
from dkgp.kernels.summary import DataSummary
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.likelihoods.classes import Classes
from dkgp.models.deep import mixing
from dkgp.models.deep.choice import Trial, choose, try_gaussian
from dkgp.models.deep.mixing import Mix
from dkgp.models.deep.model import DeepKernelGP
from dkgp.models.gp.exact import ExactGP
from dkgp.models.gp.means import constant
from dkgp.models.gp.sparse import collapse
from dkgp.models.gp.variational import Latents, VariationalGP
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.inducing import choose_points
from dkgp.posteriors.process import LEAST_NOISE, prior_of
from dkgp.runtime import ranks

_TRIAL_PASSES, _FINAL_PASSES = 6, 4
# With more rows than this, a likelihood that needs many passes gets only the first mix.
_MOST_ROWS_COMPARED = 5000
# A strange image is no further from the data's centre than a usual one, and the logits of unlikely classes are
# uncertain everywhere. Only with these shorter lengthscales does the variance tell strange images from usual ones.
_IMAGE_REACH, _IMAGE_STRETCH = 1.0, 0.7


class Finished(NamedTuple):
    """The posterior over the sketch and the features, and how it came about."""

    posterior: GPPosterior
    mix: Mix
    likelihood: Likelihood
    log_evidence: float
    diagnostics: dict[str, float]


@dataclass
class Finish:
    """One output's last stage. Its rows' columns are the sketch, and then the features.

    Attributes:
        model: The trained network and head.
        plain: A plain GP's posterior on the sketch, if the inputs are a table.
        table: That table's summary.
        split: How many columns the sketch has.
        training: The rows that the network saw; a sample of them, if they are spread over ranks.
        held: Rows that it did not see, if there were enough for that.
        everything: The rows that the posterior is to know; this rank's, if there are several.
        count: The most inducing points, or `None` for the exact GP.
        seed: Chooses them.
        deadline: The `time.perf_counter()` by which to end.
    """

    model: DeepKernelGP
    plain: GPPosterior | None
    table: DataSummary | None
    split: int
    training: Dataset
    held: Dataset | None
    everything: Dataset
    count: int | None
    seed: int
    deadline: float

    @torch.no_grad()
    def run(self) -> Finished:
        """Choose and solve."""
        gaussian, (best, scores) = isinstance(self.model.likelihood, Gaussian), ranks.first(self._choose)
        finished = self._solve_gaussian(best) if gaussian else self._solve_variational(best)
        finished.diagnostics.update(scores, network_share=best.mix.share)
        return finished

    def _choose(self) -> tuple[Trial, dict[str, float]]:
        candidates, gaussian = self._candidates(), isinstance(self.model.likelihood, Gaussian)
        attempt = self._try_gaussian if gaussian else self._try_variational
        if self.held is None:
            return attempt(candidates[0]), {}
        best = choose(candidates, attempt, self.held.weights, gaussian, self.deadline)
        return best, {"held_out_log_likelihood": (self.held.weights @ best.scores / self.held.weights.sum()).item()}

    def _candidates(self) -> list[Mix]:
        head, likelihood, sketch = self.model.head, self.model.likelihood, self.training.x[:, : self.split]
        if self.split and self.table is None and isinstance(likelihood, Classes):
            alert = Mix(head.kernel, mixing.guard(sketch, None, head.unit**2, _IMAGE_REACH), 1.0)
            return [alert.stretched(_IMAGE_STRETCH) if alert.can_stretch else alert]
        guard = mixing.guard(sketch, self.table, head.unit**2) if self.split else None
        candidates = mixing.mixes(head.kernel, self.plain and prior_of(self.plain._processes[0]).kernel, guard)
        if self.held is None:
            return [min(candidates, key=lambda mix: mix.share)]
        return candidates if isinstance(likelihood, Gaussian) or len(sketch) <= _MOST_ROWS_COMPARED else candidates[:1]

    def _kernel(self, mix: Mix) -> torch.nn.Module:
        return mix.on_columns(self.split, self.training.x.shape[1])

    def _levels(self, mix: Mix) -> Tensor:
        if mix.share or self.plain is None:
            return self.model.levels
        return torch.cat([prior_of(p).mean(self.training.x[:1, : self.split]) for p in self.plain._processes])

    def _try_gaussian(self, mix: Mix) -> Trial:
        noise = self.model.likelihood if self.plain is None else self.plain._likelihood
        assert isinstance(noise, Gaussian)
        if self.held is None:
            return Trial(mix, self.training.y[:0], (noise, self.count))
        prior = self._kernel(mix), constant(self._levels(mix)[0])
        return try_gaussian(mix, *prior, noise, self.training, self.held, self.count, self.seed)

    def _solve_gaussian(self, best: Trial) -> Finished:
        noise, points = best.state
        gp = ExactGP(self._kernel(best.mix), constant(self._levels(best.mix)[0]), noise)
        if self.count is None:
            x, y, weights, known = self.everything
            given = noise(x) if known is None else known
            raised = given.clamp_min(LEAST_NOISE * diagonal(gp.kernel, x).mean())
            exact = gp.posterior(x, y, weights, raised)
            jitter = exact.jitter + (raised - given).max().item()
            return Finished(exact, best.mix, noise, exact.log_marginal_likelihood.item(), {"jitter": jitter})
        found = collapse(gp, self.everything, points, torch.Generator().manual_seed(self.seed))
        accuracy = {"jitter": found.jitter, "n_inducing": found.n_inducing}
        accuracy["unexplained"] = found.unexplained / self.model.head.unit**2
        return Finished(found.posterior, best.mix, noise, found.bound, accuracy)

    def _try_variational(self, mix: Mix) -> Trial:
        model, plain, rows = self.model, None if mix.share else self.plain, self.training
        likelihood = (model.likelihood if plain is None else plain._likelihood).copy()
        means, shown = [constant(level) for level in self._levels(mix)], likelihood.n_shown
        groups = [self._latents(mix, means[:shown])]
        if len(means) > shown and plain is None:  # the logarithm of the noise
            groups.append(self._latents(Mix(model.head.kernel, None, 1).times(model.head.unit**-2), means[shown:]))
        elif len(means) > shown and plain is not None:
            groups.append(self._latents(Mix(None, prior_of(plain._processes[-1]).kernel, 0), means[shown:]))
        gp = VariationalGP(groups, likelihood, [], len(rows.x))

        def guess(z: Tensor) -> tuple[Tensor, Tensor]:
            if plain is None:
                return model.moments(z[:, self.split :].to(model.head.origin.dtype))
            return plain.latent_moments(z[:, : self.split])

        halfway = (time.perf_counter() + self.deadline) / 2
        posterior = gp.settle(rows.tensors, _TRIAL_PASSES, halfway, guess=guess, calibrate=not mix.share).posterior
        if self.held is None:
            return Trial(mix, rows.y[:0], gp)
        return Trial(mix, self._scores(gp, posterior, mix), gp)

    def _latents(self, mix: Mix, means: Sequence[torch.nn.Module]) -> Latents:
        kernel, generator = self._kernel(mix), torch.Generator().manual_seed(self.seed)
        return Latents(kernel, means, choose_points(kernel, self.training, self.count or 1, generator)[0])

    def _scores(self, gp: VariationalGP, posterior: GPPosterior, mix: Mix) -> Tensor:
        """The held-out log densities. A network's confidence is first tuned on them."""
        assert self.held is not None
        beliefs = Beliefs(self.held.y, *posterior.latent_moments(self.held.x))
        if mix.share:
            gp.likelihood.recalibrate(beliefs, self.held.weights)
        return gp.likelihood.log_densities(beliefs)

    def _solve_variational(self, best: Trial) -> Finished:
        gp, rows = best.state, self.everything
        gp.n_rows, tuned = ranks.count(len(rows.x)), gp.likelihood
        passes = _FINAL_PASSES if gp.n_rows > _MOST_ROWS_COMPARED else 5 * _FINAL_PASSES
        posterior, bound, _ = gp.settle(rows.tensors, passes, self.deadline, calibrate=not best.mix.share)
        missed, variance, _ = gp.shortfall(rows.x, None)
        accuracy = {"jitter": 0.0, "n_inducing": len(gp.latents[0].points), "unexplained": missed / variance}
        return Finished(posterior, best.mix, tuned, bound, accuracy)


def flops(rows: int, count: int | None, columns: int, likelihood: Likelihood) -> float:
    """Roughly the arithmetic of `Finish.run`, with the kernel's entries counted at their equivalent."""
    if count is None:
        return 6 * rows**2 * (8 * rows + 3000)
    count, entry = min(count, rows), 1500 + 2 * columns
    if isinstance(likelihood, Gaussian):
        return 6 * count * (rows * (2.4 * count + entry) + min(rows, 4096) * (count + entry) + 12 * count**2)
    passes = 1 + _TRIAL_PASSES + _FINAL_PASSES if rows > _MOST_ROWS_COMPARED else 3 * _TRIAL_PASSES + 5 * _FINAL_PASSES
    return passes * rows * count * ((1 + 5 * likelihood.n_latent) * count + entry)


def default_points(rows: int, learned: int, likelihood: Likelihood) -> int:
    """How many inducing points the posterior gets: more than training learned, and as many as stay cheap."""
    if isinstance(likelihood, Gaussian):
        return max(3 * learned, int(math.sqrt(4e9 / rows)))
    return 2 * learned
