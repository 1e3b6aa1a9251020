"""Vecchia's likelihood (Vecchia 1988): the product of each block's density given its earlier neighbours.

A block's covariance C has the neighbours first. With L Lᵀ = C, let R be the rows of L⁻¹ that belong to the block's own
rows, so that z = R r are their standardised innovations. The loss is ½ zᵀz − Σ log diag R, and its gradient in C is
W = ½ (RᵀR − ααᵀ + ββᵀ), where α = C⁻¹ r, and β is the same for the neighbours alone.
"""

import math
from typing import NamedTuple

import gpytorch
import torch
from torch import Tensor

from dkgp.data.replicates import Replicates
from dkgp.gp.objective import ExactModel, ExactObjective, differences
from dkgp.kernels.adaptation import is_logarithm
from dkgp.kernels.evaluation import diagonal
from dkgp.kernels.stationary import Radial, is_radial
from dkgp.neighbors.conditionals import among, batches, factorize, scaled, squared_distances
from dkgp.neighbors.ordering import Blocks
from dkgp.posteriors.process import LEAST_NOISE
from dkgp.training import Objective

# In nats, for each parameter. A sample of the blocks is itself uncertain by half a nat for each.
_TOLERANCE = 0.02
# Finite differences take about so many rows, and so many more for each parameter.
_DIFFERENCED_ROWS, _DIFFERENCED_EACH, _MOST_DIFFERENCED = 1000, 60, 200


class _AnyBatch:
    """The covariances of some blocks x `(b, s, d)` under any kernel. Autograd contracts W with them."""

    def __init__(self, kernel: gpytorch.kernels.Kernel, x: Tensor, parameters: list[Tensor]) -> None:
        with torch.enable_grad():
            self._graph = among(kernel, x)
        self.covariance, self._parameters = self._graph.detach().clone(), parameters

    def contract(self, w: Tensor, vector: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Return the gradients of Σ W∘K; and (∂K/∂θ) `vector` `(b, s, p)`, if it is cheap."""
        if not self._graph.requires_grad:
            return [torch.zeros_like(one) for one in self._parameters], None
        return list(torch.autograd.grad(self._graph, self._parameters, w, materialize_grads=True)), None


class _RadialBatch:
    """The same for a radial kernel whose parameters are logarithms, in closed form from the profile's slope."""

    def __init__(self, kernel: Radial, x: Tensor, parameters: list[Tensor]) -> None:
        self._kernel, self._z, self._parameters = kernel, scaled(kernel, x), parameters
        self._value, self._slope = kernel.map.consume_with_capped_slope(squared_distances(self._z, kernel.map))
        self.covariance = self._value * kernel.variance

    def contract(self, w: Tensor, vector: Tensor) -> tuple[list[Tensor], Tensor | None]:
        kernel, z, width = self._kernel, self._z, self._z.shape[-1]
        by_variance = w.flatten() @ self._value.flatten()
        sums = w.mul_(self._slope) @ torch.cat([z, torch.ones_like(vector)], -1)
        by_column = -4 * (z * (z * sums[..., -1:] - sums[..., :-1])).sum((0, 1))
        products = self._slope @ torch.cat([vector, z * vector, z * z * vector], -1)
        plain, once, twice = products.split([1, width, width], -1)
        by_row = -2 * (z * (z * plain - 2 * once) + twice)
        slopes, responses = [], [z[..., :0]]
        for parameter in self._parameters:
            if parameter is kernel.raw_variance:
                slope, response = by_variance, self._value @ vector
            else:
                slope = kernel._by_raw_value(by_column).sum_to_size(parameter.numel())
                response = kernel._by_raw_value(by_row).sum_to_size(*z.shape[:2], parameter.numel())
            slopes.append(kernel.variance * slope.view_as(parameter))
            responses.append(response)
        return slopes, kernel.variance * torch.cat(responses, -1)


class _Kept(NamedTuple):
    """What the curvature needs of some blocks.

    Attributes:
        index: Their rows, `(b, s)`.
        rows: R `(b, own, s)`, times the roots of their weights.
        vector: v `(b, s, 1)`.
        responses: (∂K/∂θ) v `(b, s, p)`, or with p = 0 if that is left to finite differences.
    """

    index: Tensor  # type: ignore[assignment]
    rows: Tensor
    vector: Tensor
    responses: Tensor


class VecchiaObjective(ExactObjective):
    """The negative log likelihood of some blocks, less the log priors. The blocks' weights are scaled to a mean of 1.

    Its curvature is the average information Σ u uᵀ, with u = R (∂C/∂θ) v and v = β + (α − β)/√2, whose mean is the
    Fisher information of the conditionals.
    """

    def __init__(self, model: ExactModel, data: Replicates, learned_noise: bool, blocks: Blocks) -> None:
        used, index = blocks.index.clamp_min(0).unique(return_inverse=True)
        super().__init__(model, data.take(used), learned_noise)
        self.blocks = Blocks(index.where(blocks.index >= 0, -1), blocks.own, blocks.weight / blocks.weight.mean())
        own = self.blocks.index[:, -blocks.own :]
        self._counts = data.y.new_zeros(len(used) + 1).index_put_((own,), self.blocks.weight[:, None])[:-1]
        size, kernel = sum(p.numel() for p in self.parameters), model.kernel
        self.rows, self.tolerance = (self._counts @ self.data.weight).item(), _TOLERANCE * size
        self._is_radial = is_radial(kernel) and kernel.declared.keys() == {"lengthscale", "variance"}
        self._is_radial = self._is_radial and all(is_logarithm(kernel, name) for name in kernel.declared)
        differenced = (_DIFFERENCED_ROWS + _DIFFERENCED_EACH * size) / blocks.own
        self._stride, self._kept = 1 if self._is_radial else max(1, int(len(index) / differenced)), list[_Kept]()

    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's residual and noise variance, and the loss that replicates and priors add."""
        model, data = self.model, self.data
        level = model.likelihood(data.x) if self.learned_noise else torch.ones_like(data.y)
        rest = self._counts @ data.scatter_losses(level) - self._log_prior()
        # The posterior raises any noise to a share of the kernel's variance. A huge variance must pay for that.
        least = LEAST_NOISE * diagonal(model.kernel, data.x[:8]).mean()
        return data.y - model.mean(data.x), torch.maximum(level / data.precision, least), rest

    def _batches(self) -> list[tuple[slice, Blocks]]:
        return [(part, self.blocks.take(part)) for part in batches(self.blocks.index.shape, self.data.x.device)]

    @torch.no_grad()
    def value(self) -> float:
        """Return the loss, without the cost of its gradient."""
        residual, noise, total = self._moments()
        for _, blocks in self._batches():
            total = total + _losses(among(self.model.kernel, self.data.x[blocks.filled]), residual, noise, blocks)[0]
        return total.item()

    def loss(self) -> Tensor:
        """Return the loss. Each batch's gradient is found while it is in the cache, so no graph outlives it."""
        residual, noise, rest = self._moments()
        leaves, self._kept = (residual, noise, *self._of_kernel), []
        slopes = [torch.zeros_like(leaf) for leaf in leaves]
        total = sum(self._add_batch(blocks, part.start, residual, noise, slopes) for part, blocks in self._batches())
        return total + rest + sum(((one - one.detach()) * by).sum() for one, by in zip(leaves, slopes, strict=True))

    @torch.no_grad()
    def _add_batch(self, blocks: Blocks, first: int, residual: Tensor, noise: Tensor, slopes: list[Tensor]) -> float:
        """Add some blocks' gradients to `slopes`, and return their loss."""
        (index, own, weight), filled = blocks, blocks.filled
        batch = (_RadialBatch if self._is_radial else _AnyBatch)(
            self.model.kernel, self.data.x[filled], self._of_kernel
        )
        value, lower, whitened = _losses(batch.covariance, residual, noise, blocks)
        # One solve gives Rᵀ and β.
        columns = lower.new_zeros(len(index), own + 1, index.shape[1]).mT
        columns[:, -own:, :own].diagonal(dim1=1, dim2=2).fill_(1)
        columns[:, :-own, own] = whitened[:, :-own]
        solved = torch.linalg.solve_triangular(lower.mT, columns, upper=True).mul_((index >= 0)[..., None])
        rows, beta = solved[..., :own], solved[..., own:]
        change = rows @ whitened[:, -own:, None]
        left = torch.cat([solved, beta + change], -1)
        right = left * (weight[:, None, None] / 2)
        right[..., -1].neg_()
        w, vector = left @ right.mT, beta + change / math.sqrt(2)
        slopes[0].index_add_(0, filled.flatten(), (weight[:, None, None] * change).flatten())
        slopes[1].index_add_(0, filled.flatten(), w.diagonal(dim1=1, dim2=2).flatten())
        by_kernel, responses = batch.contract(w, vector)
        for total, part in zip(slopes[2:], by_kernel, strict=True):
            total += part
        some, root = slice(-first % self._stride, None, self._stride), (self._stride * weight).sqrt()[:, None, None]
        responses = vector[..., :0] if responses is None else responses
        self._kept.append(_Kept(filled[some], root[some] * rows[some].mT, vector[some], responses[some]))
        return value.item()

    def gradient(self, loss: Tensor) -> Tensor:
        self._gradient = Objective.gradient(self, loss)
        return self._gradient

    @torch.no_grad()
    def curvature(self) -> Tensor | None:
        self._steps_until_refresh -= 1
        kept, data, likelihood = _Kept(*map(torch.cat, zip(*self._kept, strict=True))), self.data, self.model.likelihood
        if self._steps_until_refresh > 0 or (responses := self._responses(kept)) is None:
            return None
        if self._fits_noise:
            slopes = likelihood.sensitivities(data.x) * self.learned_noise
            responses = torch.cat([responses, (slopes / data.precision).T[kept.index] * kept.vector], -1)
        of_covariance, of_mean = (
            (kept.rows @ one).flatten(0, 1) for one in (responses, self._mean_slopes.T[kept.index])
        )
        information = of_covariance.T @ of_covariance
        if self._fits_noise and self._scatters:
            relative = slopes / (level := likelihood(data.x))
            of_scatter = (relative * self._counts * data.scatter / level / 2) @ relative.T
            information[-len(slopes) :, -len(slopes) :] += of_scatter
        whole = torch.block_diag(information, of_mean.T @ of_mean) + torch.diag(self._prior_curvature())
        return _damped(whole, self._gradient, self.reach(self.get()))

    def _responses(self, kept: _Kept) -> Tensor | None:
        """Return (∂K/∂θ) v, or `None` if that would cost too much."""
        passes, x = sum(p.numel() for p in self._of_kernel), self.data.x
        if kept.responses.shape[-1] == passes:
            return kept.responses
        if passes > _MOST_DIFFERENCED or any(p.dtype != torch.float64 for p in self._of_kernel):
            return None
        self._steps_until_refresh = passes // (4 * self._stride)

        def product() -> Tensor:
            parts = batches(kept.index.shape, x.device)
            return torch.cat([among(self.model.kernel, x[kept.index[p]]) @ kept.vector[p] for p in parts]).flatten()

        return torch.cat(list(differences(product, self._of_kernel))).T.unflatten(0, kept.index.shape)


def _damped(curvature: Tensor, gradient: Tensor, reach: Tensor) -> Tensor:
    """Stiffen each parameter whose Newton step is beyond its reach, so that it does not shorten the others' steps."""
    for _ in range(8):
        inverse = torch.linalg.inv_ex(curvature).inverse
        excess = (inverse @ gradient).abs() / reach
        if not (excess > 1.2).any() or not (inverse.diagonal() > 0).all():
            break
        worst = excess >= excess.max() / 2
        curvature = curvature + torch.diag(worst * (excess - 1).clamp_min(0) / inverse.diagonal() / worst.sum().sqrt())
    return curvature


def _losses(covariance: Tensor, residual: Tensor, noise: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor, Tensor]:
    """Return the blocks' weighted loss, their factors L, and L⁻¹ r."""
    index, own, weight = blocks
    lower = factorize(covariance, noise[index], present := index >= 0)
    whitened = torch.linalg.solve_triangular(lower, residual[index, None], upper=False)[..., 0]
    each = whitened[:, -own:].square() / 2 + lower.diagonal(dim1=1, dim2=2)[:, -own:].log() + math.log(2 * math.pi) / 2
    return weight @ (each * present[:, -own:]).sum(1), lower, whitened
