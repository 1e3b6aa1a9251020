"""A GP that has seen slopes as well as values (gradient-enhanced kriging)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dkgp import linalg
from dkgp.kernels.derivative import apart
from dkgp.posteriors.lowered import Lowered
from dkgp.posteriors.process import floored
from dkgp.posteriors.trend import Trend
from dkgp.predictive import GaussianPredictive, Posterior, Predictive

_COLUMNS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class DerivativeTrend(Trend):
    """A trend in the inputs of a `Derivative` kernel, whose points have `width` columns. A slope sees no constant."""

    width: int = 0

    def design(self, x: Tensor) -> Tensor:
        arrows, is_value = apart(x, self.width)
        slopes = torch.nn.functional.pad(arrows.v[..., self.columns] / self.scale, (1, 0))
        return is_value[..., None] * super().design(x) + slopes


class WithGradients(Lowered):
    """The posterior of a function's values, from an exact GP whose rows are values and slopes.

    Args:
        inner: That GP, whose kernel is a `Derivative`.
        width: The number of columns of a point.
        log_jacobian: What turns the log evidence of the GP's scaled slopes into that of the caller's.
    """

    inner: Any

    def __init__(self, inner: Posterior, width: int, log_jacobian: float) -> None:
        super().__init__(inner)
        self.width, self.log_jacobian, self.input_shape = width, log_jacobian, torch.Size([width])

    @property
    def n_rows(self) -> int:
        return int(apart(self.inner._rows.x, self.width)[1].sum())

    @property
    def log_marginal_likelihood(self) -> Tensor:
        return self.inner.log_marginal_likelihood + self.log_jacobian

    def leave_one_out(self, latent: bool = False) -> Predictive[Tensor]:
        """Predict each run's value without that value, and without any slope at its point.

        It is under the most probable hyperparameters. With P the precision of all rows and B those that are left out,
        their errors are P_BB⁻¹ (P y)_B, and their covariance is P_BB⁻¹.

        Args:
            latent: Predict the function, and not the run's noisy value.
        """
        if self.batch_shape:
            raise ValueError("leave_one_out needs a posterior with no batch. Condition on one set of rows at a time.")
        (process,), trended, blocks = self.inner._processes, self.inner._trended, self._runs()
        pull, of_mean = process.alpha[:, 0], process.alpha[:, :0]
        if trended:
            weights = trended.response.weights
            pull, of_mean = pull - (weights @ trended.shift)[:, 0], weights @ trended.root
        errors, totals = [], []
        for index in blocks.split(1 + _COLUMNS_AT_ONCE // blocks.shape[1]):
            chosen = (torch.arange(len(pull), device=self.device)[:, None] == index[:, None]).to(pull)
            white, known = process.factor.solve(chosen), chosen.mT @ of_mean
            precision = white.mT @ white - known @ known.mT + (index < 0).to(pull).diag_embed()
            first = torch.cholesky_inverse(linalg.cholesky(precision)[0])[:, 0]
            errors.append((first * (pull @ chosen)).sum(1))
            totals.append(first[:, 0])
        rows, total = blocks[:, 0], torch.cat(totals)
        unknown = floored(total - (process.noise + process.jitter)[rows], total)
        return GaussianPredictive(process.y[rows] - torch.cat(errors), unknown if latent else total, None, 1, unknown)

    def _runs(self) -> Tensor:
        """Return for each value its row, and then those of the slopes at its point. Places to spare hold −1."""
        arrows, is_value = apart(self.inner._rows.x, self.width)
        values, point = is_value.nonzero()[:, 0], arrows.x.unique(dim=0, return_inverse=True)[1]
        together = (point[values, None] == point) & (is_value == 0)
        found, slopes = together.byte().topk(int(together.sum(1).max()), 1)
        return torch.column_stack([values, slopes.where(found > 0, -1)])

    def _inputs(self, x: Tensor) -> Tensor:
        codes = x.new_zeros(self.inner.input_shape[0] - self.width)
        codes[self.width] = 1
        return torch.cat([x, codes.expand(*x.shape[:-1], -1)], -1)

    def _arguments(self) -> dict[str, Any]:
        return {"inner": self.inner, "width": self.width, "log_jacobian": self.log_jacobian}

    def _probe_inputs(self) -> Tensor:
        return self.inner._probe_inputs()[:, : self.width]
