"""The Tweedie likelihood, for amounts that are often exactly zero: a Poisson number of gamma amounts, added up."""

import math

import torch
from torch import Tensor, distributions

from dkgp._checks import check_positive
from dkgp.likelihoods.base import Beliefs
from dkgp.likelihoods.dispersed import LARGEST_EXPONENT, Dispersed, refuse, safe_step
from dkgp.predictive import GaussianPredictive
from dkgp.predictive.linked import LinkedPredictive
from dkgp.predictive.special import gamma_cdf

# The range of a learned power. Nearer to 1 the density is a comb, whose teeth can close on rounded targets.
_POWERS = 1.05, 1.95
_TERMS, _TERMS_AT_ONCE = 40, 8
# The least and the greatest logarithm of the expected number of amounts.
_LOG_COUNTS = -600.0, 27.0
# The distribution function leaves out terms below this.
_NEGLIGIBLE = 1e-12


def _log_base(y: Tensor, power: Tensor, log_dispersion: Tensor) -> Tensor:
    """Return the part of the log density that the mean has no share in: a sum over the number of amounts.

    The terms have one peak (Dunn & Smyth 2005). Where it is wide, every few of them give the same sum as all.
    """
    logs, shape = y.where(y > 0, 1.0).log()[..., None], (2 - power) / (power - 1)
    log_peak = (2 - power) * logs - log_dispersion - (2 - power).log()
    with torch.no_grad():
        peak = log_peak.clamp(0, _LOG_COUNTS[1]).exp()
        stride = ((peak / (1 + shape)).sqrt() / 3).ceil()
        first = (peak.round() - stride * (_TERMS // 2 - 1)).clamp_min(1)
        counts = first + stride * torch.arange(_TERMS, device=y.device)
    terms = counts * ((1 + shape) * log_peak + shape * shape.log()) - (counts + 1).lgamma() - (counts * shape).lgamma()
    return (terms.logsumexp(-1, keepdim=True) + stride.log() - logs)[..., 0].where(y > 0, 0.0)


def _sum_cdf(count: Tensor, shape: Tensor, reach: Tensor) -> Tensor:
    """Return the probabilities `(n,)` that a Poisson number of gamma amounts of rate 1 add up to at most `reach`."""
    with torch.no_grad():  # as in the density, every few terms serve where they change slowly
        stride = ((count / (1 + shape)).sqrt() / 1.1).floor().clamp_min(1).where(count > 16, 1.0)
        number = (count - 7 * count.sqrt()).floor().clamp_min(stride)
    total, rows = (-count).exp(), torch.arange(len(count), device=count.device)
    mass, steps = total, torch.arange(_TERMS_AT_ONCE, device=count.device)
    while len(rows):
        numbers, mean = number[:, None] + stride[:, None] * steps, count[rows, None]
        chances = stride[:, None] * (numbers * mean.log() - mean - (numbers + 1).lgamma()).exp()
        shapes, ends = numbers * shape, reach[rows, None].expand_as(numbers)
        # Chernoff's bound tells most terms from 0 or 1 at a fraction of their cost.
        needed = (chances * (shapes * (ends / shapes).log() + shapes - ends).exp() > _NEGLIGIBLE).detach()
        below = (ends > shapes).to(ends).masked_scatter(needed, gamma_cdf(shapes[needed], ends[needed]))
        total, mass = total.index_add(0, rows, (chances * below).sum(1)), mass.index_add(0, rows, chances.sum(1))
        more = (chances[:, -1] > _NEGLIGIBLE) | (numbers[:, -1] < mean[:, 0])
        rows, number, stride = rows[more], (numbers[:, -1] + stride)[more], stride[more]
    return total / mass


class _Law(distributions.Distribution):
    """The compound Poisson-gamma distribution. At zero, `log_prob` is that of the atom."""

    arg_constraints = {}  # noqa: RUF012
    support = distributions.constraints.nonnegative

    def __init__(self, log_mean: Tensor, power: Tensor, log_dispersion: Tensor) -> None:
        super().__init__(log_mean.shape, validate_args=False)
        self.log_mean, self.power, self.log_dispersion = log_mean, power, log_dispersion

    @property
    def mean(self) -> Tensor:
        return self.log_mean.exp()

    @property
    def variance(self) -> Tensor:
        return (self.log_dispersion + self.power * self.log_mean).exp()

    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the expected number of amounts, and the shape and the rate of each."""
        power = self.power
        logs = ((2 - power) * self.log_mean - self.log_dispersion - (2 - power).log()).clamp(*_LOG_COUNTS)
        shape = (2 - power) / (power - 1)
        return logs.exp(), shape, shape * (logs - self.log_mean).clamp_max(700).exp()

    def log_prob(self, value: Tensor) -> Tensor:
        count, _, rate = self._parts()
        logs = _log_base(value, self.power, self.log_dispersion) - count - rate * value
        return logs.where(value >= 0, -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        count, shape, rate = self._parts()
        count, reach = torch.broadcast_tensors(count, rate * value)
        total, rows = (-count).exp(), (reach > 0) & count.isfinite()
        return total.masked_scatter(rows, _sum_cdf(count[rows], shape, reach[rows])).where(value >= 0, 0.0)

    @torch.no_grad()
    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        count, shape, rate = self._parts()
        number = torch.poisson(count.expand((*sample_shape, *count.shape)))
        return distributions.Gamma(number.clamp_min(1) * shape, rate, validate_args=False).sample() * (number > 0)


class Tweedie(Dispersed):
    """Amounts with exact zeros, and a log link: the mean is μ = exp(f), and the variance is `dispersion` · μ^`power`.

    Args:
        power: Between 1, where the amounts are multiples of Poisson counts, and 2, where they are gamma. A given one
            stays fixed, and `None` learns it, from 1.05 to 1.95.
        dispersion: In the target's units to the power 2 − `power`. A given one stays fixed, and `None` learns it.
    """

    powers: Tensor
    log_unit: Tensor

    def __init__(self, power: float | None = None, dispersion: float | None = None) -> None:
        super().__init__(dispersion)
        if power is not None and not 1 < check_positive("power", power) < 2:
            raise ValueError(
                f"power must lie strictly between 1 and 2, not {power}. For 1 use likelihood='poisson', and for 2 "
                "likelihood='gamma'."
            )
        self.raw_power = torch.nn.Parameter(torch.zeros((), dtype=torch.float64), requires_grad=power is None)
        self.register_buffer("powers", torch.tensor(_POWERS if power is None else (power, power), dtype=torch.float64))
        # A learned dispersion is that of y in units of its mean, which a change of the power leaves nearly right.
        self.register_buffer("log_unit", torch.zeros((), dtype=torch.float64))

    @property
    def power(self) -> Tensor:
        """The power of the mean in the variance."""
        return torch.lerp(self.powers[0], self.powers[1], self.raw_power.sigmoid())

    @property
    def dispersion(self) -> Tensor:
        return super().dispersion * ((2 - self.power) * self.log_unit).exp()

    def extra_repr(self) -> str:
        return f"power={self.power.item():.4g}, {super().extra_repr()}"

    def distribution(self, f: Tensor) -> distributions.Distribution:
        return _Law(f, self.power, self.dispersion.log())

    def check(self, y: Tensor) -> None:
        refuse(~(y >= 0), y, "tweedie", "amounts of 0 or more", "For values of either sign, use 'gaussian'.")

    def _linked(self, y: Tensor, mean: Tensor) -> Tensor:
        if not len(positive := y[y > 0]):
            return (y + 0.5 / len(y)).log()
        # The more zeros there are, the larger an amount may have come out as one.
        small = positive.kthvalue(1 + int((1 - len(positive) / len(y)) * (len(positive) - 1))).values
        return (y + torch.minimum(small, mean) / 2).log()

    def _first_dispersion(self, noise_variance: float) -> float:
        mean, variance, _ = self._seen
        return self._unexplained(variance / mean**2, noise_variance) if mean > 0 else 1.0

    def start(self, noise_variance: Tensor) -> None:
        super().start(noise_variance)
        if self.raw_dispersion.requires_grad:
            self.log_unit = self.log_unit.new_tensor(self._seen[0] or 1.0).log()

    def _pulls(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        """Return the expectations of y μ^(1 − power) and of μ^(2 − power), over the dispersion: `(..., n, 1)`."""
        power, logs, y = self.power, self.dispersion.log(), beliefs.y[..., None]
        up, down = (k * beliefs.mean + k.square() * beliefs.variance / 2 - logs for k in (1 - power, 2 - power))
        return (up + y.log()).clamp_max(LARGEST_EXPONENT).exp(), down.clamp_max(LARGEST_EXPONENT).exp()

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        (up, down), power = self._pulls(beliefs), self.power
        return _log_base(beliefs.y, power, self.dispersion.log()) - (up / (power - 1) + down / (2 - power))[..., 0]

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        (up, down), power = self._pulls(beliefs), self.power
        return safe_step(up - down, (power - 1) * up + (2 - power) * down)

    def predictive(self, x: Tensor, latents: list[GaussianPredictive]) -> LinkedPredictive:
        return LinkedPredictive(latents[0], self.distribution, has_atom=True)
