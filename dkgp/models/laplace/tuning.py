"""From a linearisation and its data to a posterior, with the prior and the noise tuned."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._warnings import warn
from dkgp.data.stream import Data
from dkgp.exceptions import AccuracyWarning
from dkgp.models.laplace.evidence import Evidence, read_precisions
from dkgp.models.laplace.ggn import GGNPass
from dkgp.models.laplace.heads import Head, Misfit, NoiseHead
from dkgp.models.laplace.linearization import Linearization
from dkgp.models.laplace.posterior import LaplacePosterior
from dkgp.models.laplace.structures import Structure

# Beyond this many outputs, the default is a few random directions for each row.
_MOST_EXACT_OUTPUTS, _RANDOM_DIRECTIONS = 100, 16
# Validation rows move the prior from the evidence's, by up to this many powers of ten. A move costs its square in nats,
# so that a few rows cannot do away with the uncertainty far from them. For classes it costs much less: a network
# that fits every label has almost no curvature, and then the evidence says little.
_MOST_DECADES, _CLASS_COST = 10, 0.02

# The rise in the training labels' log loss that "guarded" allows, and that gives a warning; and the rows that show it.
_GUARDED_LOSS, _WARNING_LOSS = 0.08, 0.4
_GUARDING_ROWS, _CHECKED_ROWS = 256, 64

# Makes the posterior, given the prior precisions and the factor on the noise.
_Make = Callable[[Tensor, Tensor], LaplacePosterior]


@dataclass
class Tuning:
    """The options of a Laplace fit.

    Attributes:
        structure: The GGN's structure.
        prior_precision: As for `linearize`.
        factor: What multiplies the head's noise variance. `None` tunes it.
        validation: Rows by which to tune whatever is not given, starting from the evidence's maximum.
        directions: The number of directions for each row of the GGN pass, if not the default.
    """

    structure: Structure
    prior_precision: Any = None
    factor: Tensor | None = None
    validation: Data | None = None
    directions: int | None = None

    @linalg.within_memory("Linearising", "Pass weights='last_layer' or structure='diag', or use fewer outputs.")
    def posterior(self, own: Linearization, head: Head, data: Data, skipped: list[str]) -> LaplacePosterior:
        """Make the GGN passes over the data, tune, and return the posterior."""
        given = read_precisions(self.prior_precision, list(own.sizes), own.device)
        ggn = self._ggn_pass(own, head, data)
        # The rest needs only a few rows, so one process does it alone.
        few = Data(iter(data.sample(_GUARDING_ROWS))) if data.n_shards > 1 else data
        with torch.no_grad():
            name, curvature = self.structure.build(ggn)
        norms = torch.stack([weight.double().square().sum() for weight in own.weights.values()])
        evidence = Evidence(curvature, ggn.misfit, norms, norms.new_tensor(list(own.sizes.values())))
        guide = self._guide(ggn, name, evidence, given)
        posterior = data.once(lambda: self._tuned(ggn, name, evidence, guide, given, few, skipped))
        if curvature.missed:
            ratio = posterior._factor * posterior.prior_precision.mean()
            _warn_if_wide(posterior, curvature.missed / ratio.item() / data.n_rows / own.n_outputs)
        return posterior

    def require_room(self, own: Linearization, head: Head, data: Data) -> None:
        """Refuse what `posterior` would refuse for lack of memory, with no pass over the data."""
        self.structure.require_room(self._ggn_pass(own, head, data))

    def _ggn_pass(self, own: Linearization, head: Head, data: Data) -> GGNPass:
        exact = math.ceil(head.rank * data.n_rows / data.n_sequences) if own.mixes_tokens else own.n_outputs
        directions = self.directions or (exact if exact <= _MOST_EXACT_OUTPUTS else _RANDOM_DIRECTIONS)
        return GGNPass(own, head, data, directions, by_sequence=own.mixes_tokens and directions < exact)

    def _guide(self, ggn: GGNPass, name: str, evidence: Evidence, given: Tensor | None) -> Evidence:
        """Return the evidence by which to tune: for few graphs, the exact one where that of blocks inflates the noise.

        Each block counts what the data determines for itself, so together they can count more weights than rows.
        """
        at_risk = ggn.linearization.is_padded and ggn.head.is_gaussian and self.factor is None
        if not at_risk or name not in ("kron", "diag"):
            return evidence
        if not ggn.data.once(lambda: _is_inflated(evidence.maximum(given, None, False)[1], ggn.misfit)):
            return evidence
        with torch.no_grad():
            exact = Structure("auto").exact(ggn)
        return evidence if exact is None else replace(evidence, curvature=exact)

    def _tuned(
        self,
        ggn: GGNPass,
        name: str,
        evidence: Evidence,
        guide: Evidence,
        given: Tensor | None,
        data: Data,
        skipped: list[str],
    ) -> LaplacePosterior:
        own, head = ggn.linearization, ggn.head
        fixed = evidence.norms.new_ones(()) if head.is_classifier else self.factor
        precisions, factor = guide.maximum(given, fixed, self._asks("per_tensor"))

        def make(precisions: Tensor, factor: Tensor) -> LaplacePosterior:
            return LaplacePosterior(own, head, evidence, precisions, factor, name, skipped)

        if self.validation is not None and (given is None or fixed is None):
            precisions, factor = self._validated(make, precisions, factor, given is None, fixed is None, head)
        posterior = make(precisions, factor)
        if head.is_classifier and given is None and self.validation is None:
            posterior = self._guarded(posterior, make, data)
        if fixed is None and self.validation is None and _is_inflated(factor, ggn.misfit):
            _warn_if_noisy(posterior, data.first.y)
        return posterior

    def _asks(self, option: str) -> bool:
        return isinstance(self.prior_precision, str) and self.prior_precision == option

    @torch.no_grad()
    def _guarded(self, posterior: LaplacePosterior, make: _Make, data: Data) -> LaplacePosterior:
        """Raise the precision or warn, if the GGN has vanished because the network is sure of its labels."""
        guards, head, own = self._asks("guarded"), posterior._head, posterior._linearization
        assert head.is_classifier
        most = _GUARDING_ROWS if guards else min(_CHECKED_ROWS, 8 + data.n_rows // 16)
        batches = data.sample(most)
        labels = [head.targets(batch.y, len(batch.y)).to(own.device) for batch in batches]
        logits, pooled = torch.cat([own.outputs(batch.x) for batch in batches]), torch.cat(labels)
        plain = head.misfit(logits, pooled, batches[0], logits.new_ones(len(logits))).constant

        def loses(one: LaplacePosterior) -> float:
            kept = sum(head.score(one(batch.x), y).constant for batch, y in zip(batches, labels, strict=True))
            return (plain - kept) / max(1, int((pooled >= 0).sum()))

        loss, first, factor = loses(posterior), posterior.prior_precision, posterior._factor
        if not guards and loss > _WARNING_LOSS:
            warn(
                f"At the evidence's prior precision, the training labels lose {loss:.2f} nats each against the network "
                "alone, so the probabilities are likely too flat. Pass validation_data, or prior_precision='guarded'.",
                AccuracyWarning,
            )
        if not guards or loss <= _GUARDED_LOSS:
            return posterior
        low, high = 0.0, float(_MOST_DECADES)
        for _ in range(6):
            middle = (low + high) / 2
            low, high = (middle, high) if loses(make(first * 10**middle, factor)) > _GUARDED_LOSS else (low, middle)
        return make(first * 10**high, factor)

    @torch.no_grad()
    def _validated(
        self, make: _Make, precisions: Tensor, factor: Tensor, free_prior: bool, free_noise: bool, head: Head
    ) -> tuple[Tensor, Tensor]:
        """Search along the prior, or else the noise. Where both are free, their common scale has a closed form."""
        assert self.validation is not None
        validation, found = self.validation, {}

        def score(decades: float) -> float:
            if decades not in found:
                pair = (precisions * 10.0**decades, factor) if free_prior else (precisions, factor * 10.0**decades)
                total, widening = _held_out(make(*pair), validation, free_prior and free_noise)
                cost = (_CLASS_COST if head.is_classifier else 1) * decades**2
                found[decades] = total - cost, (pair[0] / widening, pair[1] * widening)
            return found[decades][0]

        best = max([0.0, 3.0, 6.0] if head.is_classifier else [0.0], key=score)
        step = 1.0 if score(best + 1) > score(best) else -1.0
        while abs(best) < _MOST_DECADES and score(best + step) > score(best):
            best += step
        below, here, above = (score(best + offset) for offset in (-1.0, 0.0, 1.0))
        if (bend := 2 * here - below - above) > 0:
            score(best + max(-0.5, min(0.5, (above - below) / (2 * bend))))
        return max(found.values(), key=lambda entry: entry[0])[1]


def _is_inflated(factor: Tensor, misfit: Misfit) -> bool:
    """Return whether the noise variance is over twice the mean squared error on the data."""
    return bool(factor * misfit.count > 2 * misfit.squares)


def _held_out(posterior: LaplacePosterior, data: Data, rescale: bool) -> tuple[float, float]:
    """Return the total log density, after the best factor on all variances if `rescale`; and that factor."""
    head, own = posterior._head, posterior._linearization
    total = Misfit()
    for batch in data.chunks(lambda x: own.rows_at_once(x, own.n_outputs)):
        y = head.targets(batch.y.to(own.device), len(batch.y))
        total += head.score(posterior(batch.x), y)
    widening = (total.squares + 1) / (total.count + 1) if rescale else 1.0
    return total.constant - (total.count * math.log(widening) + total.squares / widening) / 2, widening


def _warn_if_wide(posterior: LaplacePosterior, excess: float) -> None:
    """Warn if `excess`, the variance that the missed curvature leaves at a typical row over its noise, is large."""
    if excess > 1:
        remedy = "rank" if posterior.structure == "lowrank" else "n_inducing"
        warn(
            f"structure={posterior.structure!r} keeps {posterior.curvature_share:.2%} of the curvature. At the "
            f"training rows, what it misses adds {excess:.3g} times the noise variance, so the error bars are too "
            f"wide. Raise {remedy}, or pass structure='kron'.",
            AccuracyWarning,
        )


def _warn_if_noisy(posterior: LaplacePosterior, y: Tensor) -> None:
    """Warn if the evidence's noise variance is above the targets' own variance."""
    noise = posterior.noise_variance.mean().item()
    if len(y) >= _CHECKED_ROWS // 2 and noise > (spread := y.double().var(0).mean().item()) > 0:
        warn(
            f"The evidence puts the noise variance at {noise:.3g}, above the targets' own variance of {spread:.3g}. "
            "The network has probably overfitted. Pass validation_data.",
            AccuracyWarning,
        )


def separate_noises(own: Linearization, head: NoiseHead, data: Data) -> Tensor:
    """Return a first noise variance for each output: the same for all, unless their errors differ by the BIC."""
    totals, count = torch.zeros_like(head.variance), 0
    for batch in () if data.borrowed else data.chunks(lambda x: own.rows_at_once(x, 0)):
        totals += (head.targets(batch.y.to(own.device), len(batch.y)) - own.outputs(batch.x)).square().sum(0)
        count += len(batch.y)
    data.reduce(totals)
    count = int(data.total(count)[0])
    if not totals.sum() > 0:
        return head.variance
    each = (totals / count).clamp_min(1e-30 * totals.max() / count)
    gain = count * (each.mean().log() - each.log()).sum()
    return each if gain > (len(each) - 1) * max(4, 2 * math.log(count)) else each.mean().expand_as(each).clone()
