"""GP priors that differ in their hyperparameters, as one process whose last batch dimension runs over them."""

import copy
from functools import cached_property
from typing import Any

import gpytorch
import torch
from torch import Tensor

from dkgp import gram
from dkgp.kernels.adaptation import is_logarithm
from dkgp.kernels.base import centered
from dkgp.kernels.evaluation import cross, diagonal
from dkgp.kernels.stationary import is_radial
from dkgp.likelihoods import Gaussian
from dkgp.posteriors.process import Prior
from dkgp.posteriors.trend import Trend


def is_plain_radial(kernel: Any) -> bool:
    """Return whether a kernel is radial and unconstrained, so that its draws can be evaluated all at once."""
    return (
        is_radial(kernel)
        and set(kernel.declared) == {"lengthscale", "variance"}
        and all(is_logarithm(kernel, name) for name in kernel.declared)
    )


def by_parameter(draws: Tensor, kernel: torch.nn.Module, likelihood: Gaussian) -> dict[Tensor, Tensor]:
    """Split draws `(k, p)` of all the kernel's parameters and then the noise's into each one's `(k, size)`."""
    parameters = [*kernel.parameters(), likelihood.raw_variances]
    return dict(zip(parameters, draws.split([one.numel() for one in parameters], 1), strict=True))


def noise_variances(likelihood: Gaussian, raw: Tensor, x: Tensor) -> Tensor:
    """Return the noise variances `(..., k, m)` at x `(..., m, d)` under k values `(k, size)` of the raw variances."""
    shares = torch.nn.functional.pad(x[..., likelihood.gaps].square(), (1, 0), value=1.0)
    return likelihood.floor + raw.exp() @ shares[..., : raw.shape[1]].mT


class SampledPriors(Prior):
    """k priors, each with one draw of the hyperparameters. Points are `(..., 1, m, d)`, and values `(..., k, m)`.

    Args:
        kernel: The kernel, whose parameters the draws replace.
        mean: The mean function.
        likelihood: The noise, whose parameters the draws replace too.
        trend: The prior on changes to the mean's coefficients, which is then part of the covariance; or `None`.
        draws: The values `(k, p)`, as `by_parameter` reads them.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        kernel: gpytorch.kernels.Kernel,
        mean: gpytorch.means.Mean,
        likelihood: Gaussian,
        trend: Trend | None,
        draws: Tensor,
    ) -> None:
        super().__init__(kernel, mean)
        self.likelihood, self.trend, self.draws = copy.deepcopy(likelihood).requires_grad_(False), trend, draws
        values = by_parameter(draws, self.kernel, self.likelihood)
        self._raw_noise, self._radial = values[self.likelihood.raw_variances], None
        if is_plain_radial(self.kernel):
            scales = self.kernel.tied(values[self.kernel.raw_lengthscale])
            self._radial = scales.exp()[:, None], values[self.kernel.raw_variance].exp()

    @property
    def is_batched(self) -> bool:
        """Whether all draws are evaluated at once."""
        return self._radial is not None

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def kernels(self) -> list[gpytorch.kernels.Kernel]:
        """Each draw's kernel."""
        each = [copy.deepcopy(self.kernel) for _ in self.draws]
        for kernel, draw in zip(each, self.draws, strict=True):
            values = by_parameter(draw[None], kernel, self.likelihood)
            for parameter in kernel.parameters():
                parameter.copy_(values[parameter].view_as(parameter))
        return each

    def noise(self, x: Tensor) -> Tensor:
        """Return each draw's noise variances `(..., k, m)` at x `(..., m, d)`."""
        return noise_variances(self.likelihood, self._raw_noise, x)

    def mean_noise(self) -> Gaussian:
        """Return a likelihood whose variances are the means of the draws'."""
        likelihood = copy.deepcopy(self.likelihood)
        likelihood.raw_variances.data = self._raw_noise.exp().mean(0).log()
        return likelihood

    def _features(self, x: Tensor) -> Tensor:
        """Return features whose inner products are the covariances of the mean."""
        return x[..., :0] if self.trend is None else self.trend.prior_features(x)

    def kernel_variances(self, x: Tensor) -> Tensor:
        """Return each kernel's own variance at x."""
        if self._radial is not None:
            return self._radial[1].expand(*x.shape[:-3], -1, x.shape[-2])
        return torch.cat([diagonal(kernel, x) for kernel in self.kernels], -2)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.mean(x), self.kernel_variances(x) + self._features(x).square().sum(-1)

    def covariance(self, known: Tensor, query: Tensor) -> Tensor:
        of_mean = self._features(known) @ self._features(query).mT
        if self._radial is None:
            return torch.cat([cross(kernel, known, query) for kernel in self.kernels], -3) + of_mean
        (scales, variances), kernel = self._radial, self.kernel
        a, b = (one / scales for one in centered(kernel.select(known), kernel.select(query)))
        return torch.addcmul(of_mean, variances[..., None], kernel.map.of_squared_distance(gram.squared_distance(a, b)))

    def _to_state(self) -> dict[str, Any]:
        return super()._to_state() | {"likelihood": self.likelihood, "trend": self.trend, "draws": self.draws}
