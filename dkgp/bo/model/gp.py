"""The default surrogate of one outcome."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.bo.beliefs import BELIEVED_NOISE, LEAST_VARIANCE, Belief, Outcome
from dkgp.bo.goals import SIGNS, Target
from dkgp.bo.model import warp
from dkgp.bo.model.evidence import Evidence
from dkgp.bo.model.kernel import LEAST_NOISE, Kernel, Rows
from dkgp.bo.space import Space

# There are this many draws of the hyperparameters, or as many as keep their kernel matrices within so many entries.
_DRAWS, _MOST_ENTRIES = 8, 40_000
# The hyperparameters are fitted to no more rows than this, or than keep their derivatives within so many numbers.
_MOST_FITTED, _MOST_DERIVATIVES = 300, 2**24
# The noise variance of a huge value once it has been capped.
_CAPPED_NOISE = 0.25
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
        losses, places = self._sign * outcome.values, space.filled(outcome.codes)
        for source in range(kernel.n_sources):
            losses = warp.capped(losses, outcome, places, rows.sources == source)
        self._lows, self._units = warp.ranges(losses, rows.sources, kernel.n_sources)
        shares = (losses - self._lows[rows.sources]) / self._units[rows.sources]

        may_bend = outcome.may_bend and outcome.noise is None
        amounts, costs = (warp.BENDS, warp.BEND_COSTS) if may_bend else shares.new_zeros(2, 1)
        bent, slopes = warp.Bend(amounts)(shares[:, None])
        centers, scales = bent.mean(0), bent.std(0) if shares.any() else torch.ones_like(amounts)
        targets, jacobians = (centers - bent) / scales, (slopes / scales).log()
        known = (
            None if outcome.noise is None else outcome.noise / (scales * self._units[rows.sources]) ** 2 + LEAST_NOISE
        )
        noise = torch.full_like(shares, torch.nan) if known is None else known
        noise = noise.masked_fill(losses != self._sign * outcome.values, _CAPPED_NOISE)

        most = min(len(shares), _MOST_FITTED, max(30, int((_MOST_DERIVATIVES / len(kernel.start)) ** 0.5)))
        some = shares.argsort(stable=True)[torch.linspace(0, len(shares) - 1, most).round().long()]  # both extremes too
        evidence = Evidence(
            kernel, Rows(*(part[some] for part in rows)), targets[some], costs - jacobians[some].sum(0), noise[some]
        )
        count = max(1, min(_DRAWS, _MOST_ENTRIES // len(shares) ** 2))
        self._theta, chosen = evidence.draws(count, torch.Generator().manual_seed(seed)), evidence.version
        self._bend, self._center, self._scale = warp.Bend(amounts[chosen]), centers[chosen], scales[chosen]
        self._noises = kernel.noise(self._theta) if known is None else known.median().expand(count, kernel.n_sources)
        self.noise = self._noises[:, 0].median().item()
        self._condition(targets[:, chosen, None], self._noises[:, rows.sources].where(noise.isnan(), noise))

    def _condition(self, targets: Tensor, noise: Tensor) -> None:
        what, remedy = f"The default surrogate on {len(targets):,} results", "Pass surrogate=dkgp.GPRegressor()."
        linalg.require_memory(32 * noise.numel() * len(targets), noise.device, what, remedy)
        self._cross = self._kernel.against(self._theta, self._rows)
        lower = linalg.cholesky(self._cross(self._rows)[0] + noise.diag_embed())[0]
        self._inverse = torch.linalg.solve_triangular(lower, torch.eye(len(targets), dtype=torch.float64), upper=False)
        self._white = self._inverse @ targets

    @property
    def width(self) -> int:
        return self._white.numel() * 4

    def moments(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        return _Moments.apply(codes, self) if codes.requires_grad else self._moments(codes, False)[:2]

    def _moments(
        self, codes: Tensor, differentiable: bool
    ) -> tuple[Tensor, Tensor, Callable[[Tensor, Tensor], Tensor]]:
        """The means, the variances, and the function that carries gradients in those back to the codes."""
        rows = self._kernel.rows(codes)
        cross, back = self._cross(rows, differentiable)
        white = cross @ self._inverse.mT
        variance = self._kernel.variance(self._theta, rows) - torch.linalg.vector_norm(white, dim=2).square_()

        def gradient(of_mean: Tensor, of_variance: Tensor) -> Tensor:
            return back(
                (of_mean[:, :, None] * self._white.mT).addcmul_(white, of_variance[:, :, None], value=-2)
                @ self._inverse
            )

        return (white @ self._white)[:, :, 0], variance.clamp_min_(LEAST_VARIANCE), gradient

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
        corner = torch.linalg.solve_triangular(
            linalg.cholesky(left + BELIEVED_NOISE * identity)[0], identity, upper=False
        )
        above = torch.nn.functional.pad(self._inverse, (0, len(codes)))
        new._inverse = torch.cat([above, torch.cat([-corner @ white @ self._inverse, corner], 2)], 1)
        new._white = torch.cat([self._white, corner @ (values[:, None] - white @ self._white)], 1)
        new._rows = Rows(*map(torch.cat, zip(self._rows, rows, strict=True)))
        new._cross = self._kernel.against(self._theta, new._rows)
        return new

    def modelled(self, value: float, code: Tensor) -> float:
        (source,) = self._kernel.rows(code[None]).sources
        share = (self._sign * value - self._lows[source]) / self._units[source]
        return ((self._center - self._bend(share)[0]) / self._scale).item()

    def predict(self, codes: Tensor) -> np.ndarray:
        def part(codes: Tensor) -> Tensor:
            (mean, variance), sources = self.moments(codes), self._kernel.rows(codes).sources
            shares = self._bend.inverse(self._center - self._scale * (mean + variance.sqrt() * _NODES[:, None, None]))
            weights = _WEIGHTS[:, None, None] / _WEIGHTS.sum() / len(mean)
            center = (weights * shares).sum((0, 1))
            spread = (weights * (shares - center).square()).sum((0, 1)).sqrt()
            return torch.stack(
                [self._sign * (self._lows[sources] + self._units[sources] * center), self._units[sources] * spread], 1
            )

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
