"""The predictive distribution of a mixture of posteriors, such as one for each draw of a model's hidden layers."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import check_count
from dkgp._state import generator_or_fresh, standard_normal
from dkgp.predictive.base import Predictive
from dkgp.predictive.classes import ClassPredictive, entropy
from dkgp.predictive.counts import is_counts
from dkgp.predictive.limits import require_draws
from dkgp.predictive.quadrature import bisect, invert, normal_cdf
from dkgp.predictive.tensors import TensorPredictive

# How many tensors of its result's size `pick` holds at once.
_PICK_COPIES = 5


def pick(weights: Tensor, n: int, shape: tuple[int, ...], generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw n components of a mixture, for each entry of `shape`.

    Args:
        weights: The components' probabilities, which broadcast to `(*shape, k)`.
        n: The number of draws.
        shape: The shape of the independent picks in one draw.
        generator: The source of randomness.

    Returns:
        The picked components, and a place for each among its component's own draws, both `(n, *shape)`. Picks of one
            component have different places, so that they are independent.
    """
    uniform = normal_cdf(standard_normal(*shape, n, like=weights, generator=generator))
    totals = weights.detach().cumsum(-1).expand(*shape, -1).contiguous()
    picks = torch.searchsorted(totals, uniform).clamp_max(weights.shape[-1] - 1)
    counts = torch.zeros_like(totals).scatter_add_(-1, picks, torch.ones_like(uniform))
    places = picks.argsort(dim=-1, stable=True).argsort(-1) % (int(counts.max()) if counts.numel() else 1)
    return picks.movedim(-1, 0), places.movedim(-1, 0)


def take(draws: Tensor, axis: int, picks: Tensor, places: Tensor, outer: int = 0) -> Tensor:
    """Return the n draws that `pick` chose, from `draws` with a first axis of places and an `axis` of components.

    The shape that was given to `pick` follows `outer` other axes of the draws, and any later axes share its picks.
    """
    flat, index = draws.movedim(axis, 1).flatten(0, 1), places * draws.shape[axis] + picks
    index = index.reshape(len(index), *[1] * outer, *index.shape[1:], *[1] * (flat.ndim - outer - index.ndim))
    return flat.gather(0, index.expand(-1, *flat.shape[1:]))


class Ensemble(TensorPredictive):
    """A mixture of k distributions. A joint one takes the same component at all its points.

    Args:
        parts: The components: a list of k distributions of any kinds, or a function that is called on first need, and
            returns them as one distribution whose last batch dimension is k.
        part: Returns the component at an index.
        log_weights: The components' normalised log probabilities, `(..., k)`.
        event_dims: 1 for one output, and 2 if the values have an axis of outputs.
        joint: Whether the components are joint over the points.
        moments: The mean and the variance, if they were worked out in less memory than the components need.
    """

    def __init__(
        self,
        parts: list[Predictive[Tensor]] | Callable[[], Predictive[Tensor]],
        part: Callable[[int], Predictive[Tensor]],
        log_weights: Tensor,
        event_dims: int,
        joint: bool,
        moments: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self._make, self._part, self._log_weights, self.joint = parts, part, log_weights, joint
        self._event_dims, self._axis, self._batched = event_dims, -1 - event_dims, callable(parts)
        self._logs = log_weights.reshape(*log_weights.shape, *[1] * event_dims)
        if moments is None:
            self._mean = self._average(self._each(lambda part: part.mean))
            moments = self._mean, self._average(self._each(lambda part: part.variance) + self._offsets.square())
        self._mean, self._variance = moments
        self._copies = 2 * log_weights.shape[-1]

    @cached_property
    def _parts(self) -> list[Any]:
        return [self._make()] if callable(self._make) else self._make

    def _each(self, get: Callable[[Any], Tensor], axis: int | None = None) -> Tensor:
        """Return `get(component)` for all components, along `axis`, which by default precedes that of the points."""
        values = [get(part) for part in self._parts]
        return values[0] if self._batched else torch.stack(values, axis or self._axis)

    def _at(self, method: str, values: Tensor, axis: int | None = None) -> Tensor:
        """Return `_each` of a method, at values that broadcast against the mixture's mean."""
        values = self._whole(values).unsqueeze(self._axis) if self._batched else self._whole(values)
        return self._each(lambda part: getattr(part, method)(values), axis)

    def through(
        self,
        function: Callable[[Tensor, Any, Tensor], Any],
        x: Tensor,
        values: Tensor,
        moments: tuple[Tensor, Tensor] | None = None,
    ) -> "Ensemble":
        """Return the mixture of `function(x, component, values)`, for points `(..., m, d)` and values `(..., m)`.

        If its mean and variance are known as `moments`, the components are not needed to find them.
        """

        def part(index: int) -> Predictive[Tensor]:
            return function(x, self._part(index), values)

        def batch() -> Predictive[Tensor]:
            return function(x.unsqueeze(-3), self._parts[0], values.unsqueeze(-2))

        parts = batch if self._batched else [part(index) for index in range(len(self._parts))]
        return Ensemble(parts, part, self._log_weights, self._event_dims, self.joint, moments)

    @property
    def _offsets(self) -> Tensor:
        return self._each(lambda part: part.mean) - self._mean.unsqueeze(self._axis)

    @property
    def whole(self) -> bool:
        """Whether its values are counts."""
        return all(map(is_counts, self._parts))

    @property
    def has_atom(self) -> bool:
        """Whether its values are continuous, but exactly zero with some probability."""
        return all(getattr(part, "has_atom", False) for part in self._parts)

    def _average(self, values: Tensor) -> Tensor:
        return (self._logs.exp() * values).sum(self._axis)

    def _whole(self, values: Tensor) -> Tensor:
        return values.expand(linalg.broadcast(values.shape, self._mean.shape))

    @property
    def components(self) -> list[Predictive[Tensor]]:
        return [self._part(index) for index in range(self._log_weights.shape[-1])]

    @property
    def weights(self) -> Tensor:
        return self._log_weights.exp()

    @property
    def epistemic_variance(self) -> Tensor:
        return self._average(self._each(lambda part: part.epistemic_variance) + self._offsets.square())

    @property
    def covariance(self) -> Tensor:
        weights, offsets = self.weights[..., None], self._offsets.flatten(-self._event_dims)
        total = (weights * offsets).mT @ offsets
        if self._batched:
            return total + (weights[..., None] * self._parts[0].covariance).sum(-3)
        for weight, part in zip(weights.split(1, -2), self._parts, strict=True):
            total = total.addcmul(weight, part.covariance)
        return total

    def log_prob(self, y: Any) -> Tensor:
        if any(map(is_counts, self._parts)) and not self.whole:
            raise ValueError("A mixture of counts and real numbers has no density. Mix one kind, or use crps or cdf.")
        logs, axis = (self._log_weights, -1) if self.joint else (self._logs, self._axis)
        return (self._at("log_prob", self._aligned("y", y), axis) + logs).logsumexp(axis)

    def cdf(self, y: Any) -> Tensor:
        return self._average(self._at("cdf", self._aligned("y", y)))

    def quantile(self, q: Any) -> Tensor:
        q = self._whole(self._levels(q))
        inner, whole = q.clamp(1e-15, 1 - 1e-15), is_counts(self)
        ends = self._at("quantile", inner).detach()
        low, high = ends.amin(self._axis), ends.amax(self._axis)
        root = bisect(self.cdf, inner, low - 1, high, whole) if whole else invert(self.cdf, inner, low, high)
        if not whole and (miss := self.cdf(root)).requires_grad:
            # A Newton step of length zero carries the gradient. There is none where the cdf jumps past q.
            density = torch.autograd.grad(self.cdf(root.requires_grad_()).sum(), root, retain_graph=True)[0]
            root = root.detach() - (miss - miss.detach()) / density.where(miss - inner < 1e-9, math.inf)
        if self.has_atom:
            root = root.where(self.cdf(torch.zeros_like(root)) < inner, 0.0)
        if not ((q == 0) | (q == 1)).any():
            return root
        limits = self._at("quantile", q.round()).detach()  # the ends of the components' supports
        least = limits.amin(self._axis).clamp_min(0 if whole else -math.inf)
        return torch.where(q == 0, least, torch.where(q == 1, limits.amax(self._axis), root))

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        generator, (*batch, count) = generator_or_fresh(generator), self._mean.shape[: self._mean.ndim + self._axis + 2]
        shape = (*batch, 1 if self.joint else count)
        labels = isinstance(self._parts[0], ClassPredictive)
        self._require_draws(check_count("n", n), math.prod(shape), labels and not self.joint)
        picks, places = pick(self.weights[..., None, :], n, shape, generator)
        most, axis = 1 + int(places.max()) if places.numel() else 1, -2 if labels else self._axis
        if self._batched:
            return take(self._parts[0].sample(most, generator), axis, picks, places)
        chosen, picks = picks.unique(return_inverse=True)
        draws = [self._parts[index].sample(most, generator) for index in chosen.tolist() or [0]]
        return take(torch.stack(draws, axis), axis, picks, places)

    def _require_draws(self, n: int, picks: int, labels: bool) -> None:
        """Refuse draws that cannot fit. Every component makes as many as the likeliest one is picked for."""
        if not picks:
            return
        require_draws(n, picks, _PICK_COPIES, self._mean.device)
        excess = self.weights.shape[-1] * self.weights.max().item()
        each = self._mean.shape[:-1].numel() if labels else self._mean.numel()
        require_draws(n, each, 2 * excess if labels else 3 * excess, self._mean.device)

    def from_normal(self, normal: Tensor) -> Tensor:
        """Return draws that are stratified over the components, from an offset that the first normal number sets."""
        count, totals = len(normal), self.weights.detach().cumsum(-1)
        marks = (torch.arange(count).to(normal) + normal_cdf(normal[(0,) * normal.ndim])) / count
        picks = torch.searchsorted(totals, marks.expand(*totals.shape[:-1], -1).contiguous()).movedim(-1, 0)
        padding = [1] * (normal.ndim - picks.ndim - self._event_dims)
        picks = picks.clamp_max(totals.shape[-1] - 1).view(count, *padding, *picks.shape[1:], *[1] * self._event_dims)
        draws = normal.new_zeros(normal.shape)
        for index in picks.unique().tolist():
            part: Any = self._part(index)
            rows = (picks == index).flatten(1).any(1).nonzero()[:, 0]
            draws.index_add_(0, rows, (picks[rows] == index) * part.from_normal(normal[rows]))
        return draws


class ClassEnsemble(ClassPredictive):
    """A mixture of distributions over classes.

    Args:
        indicators: The mixture of the components, seen as distributions of one-hot labels.
    """

    def __init__(self, indicators: Ensemble) -> None:
        self._indicators, self._probs, self.joint = indicators, indicators.mean, indicators.joint

    @property
    def components(self) -> list[Predictive[Tensor]]:
        return self._indicators.components

    @property
    def weights(self) -> Tensor:
        return self._indicators.weights

    @property
    def mutual_information(self) -> Tensor:
        each = self._indicators._each(lambda part: entropy(part.probs) - part.mutual_information, -2)
        noise = (self.weights[..., None] * each).sum(-2)
        return (entropy(self._probs) - noise).clamp_min(0)

    def sample(self, n: int = 1, generator: torch.Generator | None = None) -> Tensor:
        return self._indicators.sample(n, generator)

    def sample_probs(self, n: int, generator: torch.Generator) -> Tensor:
        picks, places = pick(self.weights[..., None, :], n, (*self._probs.shape[:-2], 1), generator)
        draws = self._indicators._each(lambda part: part.sample_probs(1 + int(places.max()), generator))
        return take(draws, -3, picks, places)
