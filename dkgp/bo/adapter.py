"""Any posterior as a BoTorch model."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from botorch.models.model import FantasizeMixin, Model
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling.pathwise import SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import to_linear_operator
from torch import Tensor

from dkgp import linalg
from dkgp.posteriors import IndependentOutputs
from dkgp.predictive import GaussianPredictive, Posterior
from dkgp.predictive.classes import ClassPredictive
from dkgp.predictive.limits import require_draws
from dkgp.predictive.tensors import TensorPredictive


class Block(NamedTuple):
    """Outputs that are independent of all others."""

    posterior: Posterior

    @property
    def width(self) -> int:
        """The number of outputs."""
        return self.posterior.output_shape.numel()

    def points(self, X: Tensor) -> Tensor:
        """Convert BoTorch's inputs, in which images are flat, to the posterior's."""
        shape = self.posterior.input_shape
        return X.unflatten(-1, shape) if len(shape) > 1 and X.shape[-1] == shape.numel() else X

    def columns(self, values: Tensor) -> Tensor:
        """Give the posterior's values an axis of outputs, if they have none."""
        return values if self.posterior.output_shape else values[..., None]

    def own(self, columns: Tensor) -> Tensor:
        """Remove the axis of outputs, if the posterior has none: the inverse of `columns`."""
        return columns if self.posterior.output_shape else columns[..., 0]

    def draws(self, predictive: TensorPredictive, normal: Tensor) -> Tensor:
        """Turn base samples into draws, each with an axis of outputs."""
        return self.columns(predictive.from_normal(self.own(normal)))


class BotorchModel(Model, FantasizeMixin):
    """The BoTorch model that `as_botorch` returns: independent blocks of outputs, each a dkgp posterior."""

    # `fantasize` only asks whether this is GPyTorch's fixed noise.
    likelihood = None

    def __init__(self, blocks: Sequence[Block]) -> None:
        super().__init__()
        self.blocks = list(blocks)

    @classmethod
    def of(cls, posterior: Posterior) -> Self:
        """Wrap a regressor's posterior, in its own units."""
        if isinstance(posterior(posterior._probe_inputs()), ClassPredictive):
            raise TypeError("model is a classifier's posterior, but BoTorch needs a regressor's.")
        return cls(list(map(Block, posterior.outputs if isinstance(posterior, IndependentOutputs) else [posterior])))

    @property
    def num_outputs(self) -> int:
        return sum(block.width for block in self.blocks)

    @property
    def batch_shape(self) -> torch.Size:
        return self.blocks[0].posterior.batch_shape

    def _split(self, columns: Tensor | None) -> Sequence[Any]:
        """Each block's part of values `(..., outputs)`."""
        if columns is None:
            return [None] * len(self.blocks)
        return columns.expand(*columns.shape[:-1], self.num_outputs).split([one.width for one in self.blocks], -1)

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> GPyTorchPosterior:
        """Predict the latent function at `(..., q, d)`; or observations, with the model's noise or given variances."""
        parts, known = [], observation_noise if isinstance(observation_noise, Tensor) else None
        for block, noise in zip(self.blocks, self._split(known), strict=True):
            joint = X.ndim > 1 and X.shape[-2] * block.width > 1
            part: Any = block.posterior(block.points(X), joint, latent=observation_noise is not True)
            if noise is not None:
                dims = 1 + len(block.posterior.output_shape)
                part = GaussianPredictive(part.mean, part.variance, part.covariance if joint else None, dims)
                part = part.plus_noise(block.own(noise))
            parts.append(part)
        result = _Prediction(self.blocks, parts, output_indices, X.dtype)
        return result if posterior_transform is None else posterior_transform(posterior=result, X=X)

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **_: Any) -> Self:
        """A new model that has also seen Y `(..., k, outputs)`, with the same hyperparameters."""
        if Y.ndim < 2 or Y.shape[-1] != self.num_outputs:
            raise ValueError(f"Y has shape {tuple(Y.shape)}, but must be (..., points, {self.num_outputs}).")
        blocks = []
        for block, y, known in zip(self.blocks, self._split(Y), self._split(noise), strict=True):
            variance = None if known is None else block.own(known)
            seen = block.posterior.condition_on(block.points(X), block.own(y), variance)
            blocks.append(Block(seen))
        return type(self)(blocks)

    def subset_output(self, idcs: list[int]) -> Self:
        """A model of some of the outputs, if they are independent."""
        if len(self.blocks) < self.num_outputs:
            raise NotImplementedError("Correlated outputs cannot be parted. Pass output_indices to posterior.")
        return type(self)([self.blocks[i] for i in idcs])


class _Prediction(GPyTorchPosterior):
    """A BoTorch posterior that draws from dkgp's predictives, whose jitter does not depend on the units."""

    def __init__(
        self, blocks: list[Block], parts: list[TensorPredictive], indices: list[int] | None, dtype: torch.dtype
    ) -> None:
        self._pairs, self._indices, self._dtype = list(zip(blocks, parts, strict=True)), indices, dtype
        self._mean = self._joined([block.columns(part.mean) for block, part in self._pairs])
        self._count = sum(block.width for block in blocks)
        self._device, self._is_mt = self._mean.device, self._mean.shape[-1] > 1

    def _joined(self, columns: list[Tensor]) -> Tensor:
        values = columns[0] if len(columns) == 1 else torch.cat(torch.broadcast_tensors(*columns), -1)
        return (values if self._indices is None else values[..., self._indices]).to(self._dtype)

    @property
    def mean(self) -> Tensor:
        return self._mean

    @property
    def variance(self) -> Tensor:
        return self._joined([block.columns(part.variance) for block, part in self._pairs])

    @cached_property
    def distribution(self) -> MultivariateNormal:
        """The Gaussian with the same mean and covariance, for code that asks for one."""
        *batch, points, _ = self._mean.shape
        whole, done = self._mean.new_zeros(*batch, points, self._count, points, self._count), 0
        for block, part in self._pairs:
            own, span = part.covariance if part.joint else part.variance[..., None], slice(done, done + block.width)
            whole[..., span, :, span] = own.reshape(*batch, *(points, block.width) * 2)
            done = span.stop
        if self._indices is not None:
            whole = whole[..., self._indices, :, :][..., self._indices]
        covariance = to_linear_operator(whole.flatten(-4, -3).flatten(-2))
        if self._is_mt:
            return MultitaskMultivariateNormal(self._mean, covariance)
        return MultivariateNormal(self._mean[..., 0], covariance)

    @property
    def base_sample_shape(self) -> torch.Size:
        return torch.Size([*self._mean.shape[:-1], *([self._count] if self._count > 1 else [])])

    @property
    def batch_range(self) -> tuple[int, int]:
        return 0, -2 if self._count > 1 else -1

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> torch.Size:
        return torch.Size([*sample_shape, *self._mean.shape])

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        normal = base_samples.reshape(math.prod(sample_shape), *self._mean.shape[:-1], self._count).double()
        each = zip(self._pairs, normal.split([block.width for block, _ in self._pairs], -1), strict=True)
        draws = self._joined([block.draws(part, own) for (block, part), own in each])
        return draws.reshape(self._extended_shape(sample_shape))

    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        shape = torch.Size([1] if sample_shape is None else sample_shape)
        require_draws(shape.numel(), self.base_sample_shape.numel(), 3, self._device)
        normal = torch.randn(shape + self.base_sample_shape, dtype=torch.float64, device=self._device)
        draws = self.rsample_from_base_samples(shape, normal)
        # A mixture's draws come grouped by component.
        return draws.reshape(-1, *self._mean.shape)[torch.randperm(shape.numel())].view_as(draws)


class _Paths(SamplePath):
    """Pathwise posterior samples. As with BoTorch's own, the sample shape broadcasts against the inputs' batch."""

    def __init__(self, model: BotorchModel, shape: torch.Size) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        self._paths = [(block, block.posterior.sample_paths(shape.numel(), generator)) for block in model.blocks]
        self._which = torch.arange(shape.numel()).view((*shape, *[1] * len(model.batch_shape)))
        self._several = model.num_outputs > 1

    def forward(self, X: Tensor) -> Tensor:
        X = X.squeeze(-3) if self._several and X.ndim > 2 else X  # BoTorch keeps that axis for the outputs
        values = torch.cat([block.columns(paths(block.points(X))) for block, paths in self._paths], -1)
        shape = linalg.broadcast((*self._which.shape, 1, 1), values.shape[1:])
        index = self._which.to(values.device)[..., None, None, None].expand(*shape, 1)
        chosen = values.movedim(0, -1).expand(*shape, -1).gather(-1, index)[..., 0].to(X.dtype)
        return chosen.mT if self._several else chosen[..., 0]

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """Do nothing, since a mixture's paths have already picked their components."""


@DrawMatheronPaths.register(BotorchModel)
def _draw_paths(model: BotorchModel, *, sample_shape: Sequence[int], **_: Any) -> _Paths:
    return _Paths(model, torch.Size(sample_shape))
