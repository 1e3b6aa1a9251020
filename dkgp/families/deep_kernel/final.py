"""The final GP: try the mixes on held-out rows, then solve the best on all rows."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.data.replicates import PureError
from dkgp.families.deep_kernel import mixing
from dkgp.families.deep_kernel.mixing import Mix
from dkgp.families.deep_kernel.selection import Trial, choose, try_gaussian
from dkgp.gp.means import constant
from dkgp.kernels.summary import DataSummary
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.models.deep.model import DeepKernelGP
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.process import prior_of
from dkgp.solvers import SGPR, SVGP, Cholesky, FitResult, GPPrior, Solver, svgp
from dkgp.training import FitContext

_TRIAL_PASSES, _FINAL_PASSES = 6, 4
# With more rows than this, a likelihood that needs many passes gets only the first mix.
_MOST_ROWS_COMPARED = 5000
# A strange image is no further from the data's centre than a usual one, and the logits of unlikely classes are
# uncertain everywhere. Only with these shorter lengthscales does the variance tell strange images from usual ones.
_IMAGE_REACH, _IMAGE_STRETCH = 1.0, 0.7


@dataclass
class FinalGP:
    """The GP on a trained network's features. Its rows' columns are the sketch, and then the features.

    Attributes:
        model: The trained network and head.
        plain: A plain GP's posterior on the sketch, if the inputs are a table.
        table: That table's summary.
        split: How many columns the sketch has.
        training: The rows that the network saw; a sample of them, if there are several shards.
        held: Rows that it did not see, if there were enough for that.
        repeats: The scatter of the targets at equal inputs. Only Gaussian noise reads it.
        count: The most inducing points, or `None` for the exact GP.
        context: The budget and the seed.
    """

    model: DeepKernelGP
    plain: GPPosterior | None
    table: DataSummary | None
    split: int
    training: Dataset
    held: Dataset | None
    repeats: PureError
    count: int | None
    context: FitContext

    @torch.no_grad()
    def fit(self, data: Dataset) -> FitResult:
        """Select a mix, and condition on all the rows. The result's kernel is the `Mix`."""
        best, scores = data.once(self._select)
        if self.model.likelihood.is_gaussian:
            (likelihood, points) = best.state
            prior = GPPrior(self._kernel(best.mix), constant(self._levels(best.mix)[0]))
            asked = {"inducing_points" if isinstance(points, Tensor) else "n_inducing": points}
            solver: Solver = Cholesky(interpolate=False) if self.count is None else SGPR().with_options(**asked)
            solution = solver.condition(prior, likelihood, data, self.context)
        else:
            passes = _FINAL_PASSES * (1 if data.size() > _MOST_ROWS_COMPARED else 5)
            likelihood = best.state.likelihood
            solution = svgp.solve(best.state, data, self.context, passes, calibrate=not best.mix.share)
        accuracy = {key: value for key, value in solution.diagnostics.items() if key not in ("solver", "settled")}
        held = {"network_share": best.mix.share, "held_out_rows": len(self.held.x) if self.held else 0}
        return FitResult(*solution[:2], accuracy | scores | held, best.mix, likelihood)

    def _select(self) -> tuple[Trial, dict[str, float]]:
        candidates, gaussian = self._candidates(), self.model.likelihood.is_gaussian
        attempt = self._try_gaussian if gaussian else self._try_variational
        if self.held is None:
            return attempt(candidates[0]), {}
        best = choose(candidates, attempt, self.held.weights, gaussian, self.context.budget)
        return best, {"held_out_log_likelihood": (self.held.weights @ best.scores / self.held.weights.sum()).item()}

    def _candidates(self) -> list[Mix]:
        head, likelihood, sketch = self.model.head, self.model.likelihood, self.training.x[:, : self.split]
        if self.split and self.table is None and likelihood.is_classifier:
            alert = Mix(head.kernel, mixing.guard(sketch, None, head.unit**2, _IMAGE_REACH), 1.0)
            return [alert.stretched(_IMAGE_STRETCH) if alert.can_stretch else alert]
        guard = mixing.guard(sketch, self.table, head.unit**2) if self.split else None
        candidates = mixing.mixes(head.kernel, self.plain and prior_of(self.plain._processes[0]).kernel, guard)
        if self.held is None:
            return [min(candidates, key=lambda mix: mix.share)]
        return candidates if likelihood.is_gaussian or len(sketch) <= _MOST_ROWS_COMPARED else candidates[:1]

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
        return try_gaussian(mix, *prior, noise, self.training, self.held, self.count, self.context.seed, self.repeats)

    def _try_variational(self, mix: Mix) -> Trial:
        model, plain, rows = self.model, None if mix.share else self.plain, self.training
        likelihood = (model.likelihood if plain is None else plain._likelihood).copy()
        means, shown = [constant(level) for level in self._levels(mix)], likelihood.n_shown
        prior = GPPrior(self._kernel(mix), means[:shown])
        if len(means) > shown:  # such as the logarithm of the noise
            own = Mix(model.head.kernel, None, 1).times(model.head.unit**-2)
            other = own if plain is None else Mix(None, prior_of(plain._processes[-1]).kernel, 0)
            prior = replace(prior, others=[GPPrior(self._kernel(other), means[shown:])])

        def guess(z: Tensor) -> tuple[Tensor, Tensor]:
            if plain is None:
                return model.moments(z[:, self.split :].to(model.head.origin.dtype))
            return plain.latent_moments(z[:, : self.split])

        gp = SVGP(self.count or 1).model(prior, likelihood, rows, self.context)
        posterior = svgp.solve(gp, rows, self.context.share(0.5), _TRIAL_PASSES, guess, not mix.share).posterior
        if self.held is None:
            return Trial(mix, rows.y[:0], gp)
        mean, variance = posterior.latent_moments(self.held.x)
        beliefs = Beliefs(self.held.y, mean, variance, self.held.noise)
        if mix.share:  # a network's confidence is first tuned on the held-out rows
            likelihood.recalibrate(beliefs, self.held.weights)
        return Trial(mix, likelihood.log_densities(beliefs), gp)


def flops(rows: int, count: int | None, columns: int, likelihood: Likelihood) -> float:
    """Estimate the arithmetic of `FinalGP.fit`, with the kernel's entries counted at their equivalent."""
    if count is None:
        return 6 * rows**2 * (8 * rows + 3000)
    count, entry = min(count, rows), 1500 + 2 * columns
    if likelihood.is_gaussian:
        return 6 * count * (rows * (2.4 * count + entry) + min(rows, 4096) * (count + entry) + 12 * count**2)
    passes = 1 + _TRIAL_PASSES + _FINAL_PASSES if rows > _MOST_ROWS_COMPARED else 3 * _TRIAL_PASSES + 5 * _FINAL_PASSES
    return passes * rows * count * ((1 + 5 * likelihood.n_latent) * count + entry)


def default_points(rows: int, learned: int, likelihood: Likelihood) -> int:
    """Return the posterior's number of inducing points: more than training learned, and as many as stay cheap."""
    if likelihood.is_gaussian:
        return max(3 * learned, int(math.sqrt(4e9 / rows)))
    return 2 * learned
