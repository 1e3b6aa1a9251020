"""A mixture of any posteriors, and the rule by which new rows reweight a mixture's components."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from dkgp._checks import as_float64, check_choice
from dkgp.predictive import GaussianPredictive, Posterior, Predictive, SamplePaths
from dkgp.predictive.counts import is_counts
from dkgp.predictive.ensemble import ClassEnsemble, Ensemble, pick, take
from dkgp.predictive.gaussian import weighting_constant
from dkgp.predictive.limits import for_each

# The most rows whose joint density is computed at once; and, for members that have no joint density, the most
# steps of the chain rule, which therefore takes up to that many rows one by one.
ROWS_AT_ONCE, _MOST_STEPS = 256, 32
_EVIDENT_ROWS, _WIDEST = 8, 1.5
# The log density of a value whose probability has rounded to 0. Tempering needs it to be finite.
_UNDERFLOW = -745.0


def log_evidence(posterior: Posterior, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Tensor:
    """Return the log density `(...)` of new rows, which are given as `Posterior._condition_on` takes them.

    It is exact for Gaussian predictions. For others it is the weighted sum of each value's own log density; or, if the
    noise is given, that of the Gaussian with the function's mean and covariance. NaN values of y are left out.
    """
    dims = 1 + len(posterior.output_shape)
    weights = weights.repeat_interleave(posterior.output_shape.numel())
    seen = ~y.isnan().reshape(-1, len(weights)).any(0)
    if noise is None:
        if not isinstance(each := posterior._predict(x, False, False), GaussianPredictive):
            densities = each.log_prob(y.nan_to_num(1.0)).nan_to_num(math.nan, neginf=_UNDERFLOW)
            return densities.flatten(-dims)[..., seen] @ weights[seen]
        noise = each.variance - each.epistemic_variance
    f, weights = posterior._predict(x, True, True), weights[seen]
    y, mean, variance, noise = (part.flatten(-dims)[..., seen] for part in (y, f.mean, f.variance, noise))
    joint = GaussianPredictive(mean, variance, f.covariance[..., seen, :][..., seen])
    constant = weighting_constant(noise.clamp_min(1e-300) / weights, weights)
    return joint.plus_noise(noise / weights + 1e-9 * variance).log_prob(y) + constant


class Reweighted(Posterior):
    """The base of posteriors that mix k components, whose weights follow the evidence of the rows that are added.

    Attributes:
        update: `"fixed"`, `"bayes"` or `"tempered"`. Tempering keeps the weight from collapsing onto one component:
            more than 8 added rows count as 8, and the log evidence is scaled down to a standard deviation over the
            components of at most 1.5.
    """

    update = "tempered"
    # The log evidence `(..., k)` of the added rows, their total weight, and the log weights before them.
    _evidence: Any
    _added: float
    _log_prior: Any = 0.0

    @property
    def _log_weights(self) -> Tensor:
        logs = self._evidence
        if self.update == "tempered" and self._added > _EVIDENT_ROWS:
            logs = logs * (_EVIDENT_ROWS / self._added)
            logs = logs * (logs.var(-1, correction=0, keepdim=True) / _WIDEST**2).clamp_min(1).rsqrt()
        return (self._log_prior + logs).log_softmax(-1)

    @property
    def weights(self) -> Tensor:
        """The components' probabilities: `(k,)`, or `(*batch_shape, k)` once a batch of rows has reweighted them."""
        return self._log_weights.exp()


class Mixture(Reweighted):
    """A weighted mixture of k posteriors, which may be of different families and likelihoods.

    A joint prediction or a sample path takes one member at all of its points. Intervals and class sets are the
    mixture's own, so conformalize the mixture and not its members.

    `latent=True` and `sample_paths` need latent functions on one scale: the targets' units, logits of one shape, or the
    link of one likelihood. `log_prob` and Bayes' rule need members that all predict counts, or none of which does.

    Args:
        posteriors: The members. They take tensors of one shape, and predict the same outputs or classes.
        weights: Their weights `(k,)`, which are at least 0 and are normalised here.
        update: What `condition_on` does to the weights, besides conditioning each member. `"fixed"` keeps them, as
            stacking needs. `"bayes"` applies Bayes' rule; see `log_evidence`. `"tempered"` does so without letting
            them collapse, which suits members that are samples of a posterior; see `Reweighted`.
        evidence: The log density `(..., k)` under each member of the rows that `condition_on` has added so far.
        added: The total weight of those rows.
    """

    def __init__(
        self, posteriors: Sequence[Posterior], weights: Any, update: str = "fixed", evidence: Any = 0, added: float = 0
    ) -> None:
        check_choice("update", update, ["fixed", "bayes", "tempered"])
        self.members, self.update, self._evidence, self._added = list(posteriors), update, evidence, added
        if not self.members or not all(isinstance(one, Posterior) for one in self.members):
            raise TypeError("posteriors must be one or more Posteriors. Of a fitted estimator, pass its posterior_.")
        self._describe_as(self.members[0])
        empty = [one(torch.zeros(0, *one.input_shape)) for one in self.members]
        kinds = {(one.input_shape, one.output_shape, one.batch_shape, one.device) for one in self.members}
        if len(kinds) > 1 or len({part.mean.shape for part in empty}) > 1:
            raise ValueError(f"posteriors must share their shapes, device and classes, unlike {self.members}.")
        if update != "fixed" and len(set(map(is_counts, empty))) > 1:
            raise ValueError("Bayes' rule cannot weigh counts' probabilities against densities. Pass update='fixed'.")
        self._prior = prior = as_float64("weights", weights, self.device).clone()
        if prior.shape != (len(empty),) or not (prior.min() >= 0 and 0 < prior.sum() < math.inf):
            raise ValueError(f"weights must be {len(empty)} finite numbers from 0 up, not all 0: one for each member.")
        self._steps = 1 if all(isinstance(part, GaussianPredictive) for part in empty) else _MOST_STEPS
        self._log_prior, self._takes_gaps = prior.log(), all(one._takes_gaps for one in self.members)
        self._functions = math.ceil(math.hypot(*(one._functions for one in self.members)))  # each has a covariance

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]:
        parts = for_each(lambda one: one._predict(x, joint, latent), self.members)
        if latent and len({(one._link, part.mean.shape) for one, part in zip(self.members, parts, strict=True)}) > 1:
            raise ValueError("The members' latent functions differ in their links or logits. Use latent=False.")
        dims = parts[0].mean.ndim - len(self._batch_and_count(x)[0])
        mixture = Ensemble(parts, parts.__getitem__, self._log_weights, dims, joint)
        return ClassEnsemble(mixture) if hasattr(parts[0], "probs") else mixture

    def _mean(self, x: Tensor) -> Tensor:
        means = for_each(lambda one: one._mean(x), self.members)
        dims = means[0].ndim - len(self._batch_and_count(x)[0])
        # Summed along the same axis as in `Ensemble`, so that the two round alike.
        return (self.weights.unflatten(-1, (-1, *[1] * dims)) * torch.stack(means, -1 - dims)).sum(-1 - dims)

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        """Add the rows in blocks, so that the chain rule gives their joint density."""
        new, fixed, axis = copy.copy(self), self.update == "fixed", -1 - len(self.output_shape)
        step = len(weights) if fixed else min(ROWS_AT_ONCE, math.ceil(len(weights) / self._steps))
        xs, ys = x.split(step, -1 - len(self.input_shape)), y.split(step, axis)
        noises = [None] * len(ys) if noise is None else noise.split(step, axis)
        for rows in zip(xs, ys, noises, weights.split(step), strict=True):
            before, new.members = new.members, [one._condition_on(*rows) for one in new.members]
            if not fixed:
                new._evidence = new._evidence + torch.stack([log_evidence(one, *rows) for one in before], -1)
        new.batch_shape, new._added = new.members[0].batch_shape, self._added + weights.sum().item()
        return new

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        self(torch.zeros(0, *self.input_shape), latent=True)  # refuses latents that are not comparable
        picks, places = pick(self.weights, n, self.batch_shape, generator)
        each = for_each(lambda one: one._sample_paths(1 + int(places.max()), generator), self.members)

        def values(x: Tensor) -> Tensor:
            draws = torch.stack(for_each(lambda paths: paths(x), each), 1)
            return take(draws, 1, picks, places, len(self._batch_and_count(x)[0]) - len(self.batch_shape))

        return SamplePaths(values, max(paths.error for paths in each))

    def _arguments(self) -> dict[str, Any]:
        state = {"update": self.update, "evidence": self._evidence, "added": self._added}
        return {"posteriors": self.members, "weights": self._prior} | state

    def _probe_inputs(self) -> Tensor:
        return self.members[0]._probe_inputs()
