"""The default surrogate of one outcome."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.bo.beliefs import Belief, Outcome
from dkgp.bo.goals import SIGNS, Target
from dkgp.bo.model import warp
from dkgp.bo.model.evidence import Evidence
from dkgp.bo.model.kernel import Kernel, Rows
from dkgp.bo.space import Space

G = dict(draws=8, entries=40000, fantasy=1e-6)
# The hyperparameters are fitted to no more rows than this, or than keep their derivatives within so many numbers.
_MOST_FITTED, _MOST_DERIVATIVES = 300, 2**24
_LEAST_NOISE, _SAME_UNITS = 1e-9, 1.5
_NODES, _WEIGHTS = (torch.from_numpy(part) for part in np.polynomial.hermite_e.hermegauss(24))


class SearchGP(Belief):
    """Exact GPs on the same rows, one for each draw of the hyperparameters.

    Args:
        space: The dimensions.
        outcome: The results.
        seed: That of the draws.
        nu: The Matérn kernel's smoothness.
    """

    def __init__(self, space: Space, outcome: Outcome, seed: int, nu: float = 2.5) -> None:
        self._kernel = kernel = Kernel(space, outcome.codes, nu)
        self._rows = rows = kernel.rows(outcome.codes)
        self._sign = 1 if isinstance(outcome.direction, Target) else -SIGNS[outcome.direction]
        shares, is_huge = self._set_ranges(self._sign * outcome.values, outcome, space.filled(outcome.codes))
        may_bend = outcome.may_bend and outcome.noise is None and shares.std() > 0
        amounts, costs = warp.bends(len(shares)) if may_bend else (shares.new_zeros(1), shares.new_zeros(1))
        bent, slopes = warp.Bend(amounts)(shares[:, None])
        centers, scales = bent.mean(0), bent.std(0) if shares.any() else shares.new_ones(1)
        targets, costs = (centers - bent) / scales, costs - (slopes / scales).log().sum(0)
        noise = torch.full_like(shares, torch.nan)
        if outcome.noise is not None:
            noise = outcome.noise / (scales * self._widths[rows.sources]) ** 2 + _LEAST_NOISE
        noise = noise.masked_fill(is_huge, warp.W["doubt"])

        most = min(_MOST_FITTED, max(30, int((_MOST_DERIVATIVES / len(kernel.start)) ** 0.5)))
        some = shares.argsort(stable=True)[torch.linspace(0, len(shares) - 1, min(most, len(shares))).round().long()]
        evidence = Evidence(kernel, Rows(*(part[some] for part in rows)), targets[some], costs * (len(some) / len(shares)), noise[some])
        count = max(1, min(G["draws"], G["entries"] // len(shares) ** 2))
        self._theta = theta = evidence.draws(count, torch.Generator().manual_seed(seed))
        chosen = evidence.version
        self._bend, self._center, self._scale = warp.Bend(amounts[chosen]), centers[chosen], scales[chosen]

        linalg.require_memory(32 * count * len(shares) ** 2, theta.device, f"A GP on {len(shares):,} results", "Pass surrogate=dkgp.GPRegressor().")
        self._noises = kernel.noise(theta)
        if outcome.noise is not None:
            self._noises = noise[~is_huge].median().expand_as(self._noises)
        noise = self._noises[:, rows.sources].where(noise.isnan(), noise)
        self._cross = kernel.against(theta, rows)
        lower = linalg.cholesky(self._cross(rows)[0] + noise.diag_embed())[0]
        self._inverse = torch.linalg.solve_triangular(lower, torch.eye(len(shares), dtype=torch.float64), upper=False)
        self._white = self._inverse @ targets[:, chosen, None]
        self.noise = self._noises[:, 0].median().item()

    def _set_ranges(self, losses: Tensor, outcome: Outcome, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Choose each source's origin and unit. Return the losses in those, with huge ones capped, and which those are."""
        sources, is_huge, losses = self._rows.sources, torch.zeros(len(losses), dtype=torch.bool), losses.clone()
        masks = [sources == source for source in range(self._kernel.n_sources)]
        for own in masks:
            if own.sum() > 1:
                aim = outcome.direction
                badness = (losses[own] - aim.value).abs() if isinstance(aim, Target) else losses[own]
                found = warp.huge(badness, codes[own])
                low, high = losses[own][~found].aminmax()
                if outcome.limit is None or high + (high - low) / 4 > outcome.limit:
                    is_huge[own], losses[own] = found, losses[own].clamp(low - (high - low) / 4, high + (high - low) / 4)
        self._lows = torch.stack([losses[own].min() if own.any() else losses.min() for own in masks])
        spreads = torch.stack([losses[own].std() if own.sum() > 1 else losses.new_zeros(()) for own in masks])
        counts = torch.stack([own.sum() for own in masks]) * (spreads > 0)
        # A source's rows may all lie near its best point, so only a great difference is taken for one of units.
        ratios = (spreads / spreads[counts.argmax()]).log().where(counts > 0, 0)
        widths = torch.nn.functional.softshrink(ratios, _SAME_UNITS).exp()
        self._widths = widths * (((losses - self._lows[sources]) / widths[sources]).max() or losses.abs().max() or 1)
        return (losses - self._lows[sources]) / self._widths[sources], is_huge

    @property
    def width(self) -> int:
        return self._white.numel() * 4

    def moments(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        return _Moments.apply(codes, self) if codes.requires_grad else self._moments(codes, False)[:2]

    def _moments(self, codes: Tensor, differentiable: bool) -> tuple[Tensor, Tensor, Callable[[Tensor, Tensor], Tensor]]:
        """The means, the variances, and the function that carries gradients in those back to the codes."""
        rows = self._kernel.rows(codes)
        cross, back = self._cross(rows, differentiable)
        white = cross @ self._inverse.mT
        variance = self._kernel.variance(self._theta, rows) - torch.linalg.vector_norm(white, dim=2).square_()

        def gradient(of_mean: Tensor, of_variance: Tensor) -> Tensor:
            return back((of_mean[:, :, None] * self._white.mT).addcmul_(white, of_variance[:, :, None], value=-2) @ self._inverse)

        return (white @ self._white)[:, :, 0], variance.clamp_min_(1e-13), gradient

    def _remaining(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The posterior covariance, and the whitened covariance with the results."""
        white = self._cross(rows)[0] @ self._inverse.mT
        return self._kernel.against(self._theta, rows)(rows)[0] - white @ white.mT, white

    def joint(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        rows = self._kernel.rows(codes)
        return self._remaining(rows)[0], self._noises[:, rows.sources]

    def believing(self, codes: Tensor, values: Tensor) -> Self:
        rows, new, identity = self._kernel.rows(codes), copy.copy(self), torch.eye(len(codes), dtype=torch.float64)
        left, white = self._remaining(rows)
        corner = torch.linalg.solve_triangular(linalg.cholesky(left + G["fantasy"] * identity)[0], identity, upper=False)
        above = torch.nn.functional.pad(self._inverse, (0, len(codes)))
        new._inverse = torch.cat([above, torch.cat([-corner @ white @ self._inverse, corner], 2)], 1)
        new._white = torch.cat([self._white, corner @ (values[:, None] - white @ self._white)], 1)
        new._rows = Rows(*map(torch.cat, zip(self._rows, rows, strict=True)))
        new._cross = self._kernel.against(self._theta, new._rows)
        return new

    def modelled(self, value: float) -> float:
        share = (self._sign * value - self._lows[0]) / self._widths[0]
        return ((self._center - self._bend(share)[0]) / self._scale).item()

    def predict(self, codes: Tensor) -> np.ndarray:
        def part(codes: Tensor) -> Tensor:
            (mean, variance), sources = self.moments(codes), self._kernel.rows(codes).sources
            shares = self._bend.inverse(self._center - self._scale * (mean + variance.sqrt() * _NODES[:, None, None]))
            weights = _WEIGHTS[:, None, None] / _WEIGHTS.sum() / len(mean)
            center = (weights * shares).sum((0, 1))
            spread = (weights * (shares - center).square()).sum((0, 1)).sqrt()
            return torch.stack([self._sign * (self._lows[sources] + self._widths[sources] * center), self._widths[sources] * spread], 1)

        return linalg.pointwise(part, codes, width=self.width + 50 * len(self._theta), core=1).T.numpy()


class _Moments(torch.autograd.Function):
    """`SearchGP.moments` as one step of autograd, which halves the time of an ascent."""

    @staticmethod
    def forward(ctx: Any, codes: Tensor, model: SearchGP) -> tuple[Tensor, Tensor]:
        mean, variance, ctx.gradient = model._moments(codes, True)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient(*gradients), None
