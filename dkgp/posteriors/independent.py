"""A posterior over several outputs that are modelled one by one."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from dkgp.posteriors.transformed import bare, layers
from dkgp.predictive import GaussianPredictive, Posterior, Predictive, SamplePaths
from dkgp.predictive.independent import Stacked, stack_outputs
from dkgp.predictive.limits import for_each


class IndependentOutputs(Posterior):
    """A posterior over c independent outputs, each with its own posterior and so its own scale and noise.

    Args:
        outputs: The c posteriors, of one output each. They are kept as `outputs`.
    """

    def __init__(self, outputs: Sequence[Posterior]) -> None:
        self.outputs = tuple(outputs)
        first = self.outputs[0]
        self.input_shape, self.batch_shape, self.device = first.input_shape, first.batch_shape, first.device
        self.output_shape, self._link = torch.Size([len(self.outputs)]), first._link

    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]:
        parts = for_each(lambda output: output._predict(x, joint, latent), self.outputs)
        return (stack_outputs if all(isinstance(p, GaussianPredictive) for p in parts) else Stacked)(parts, joint)

    def _mean(self, x: Tensor) -> Tensor:
        return torch.stack(for_each(lambda output: output._mean(x), self.outputs), -1)

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        noises = [None] * len(self.outputs) if noise is None else noise.unbind(-1)
        each = zip(self.outputs, y.unbind(-1), noises, strict=True)
        return type(self)([output._condition_on(x, values, own, weights) for output, values, own in each])

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        each = for_each(lambda output: output._sample_paths(n, generator), self.outputs)
        error = max(paths.error for paths in each)
        return SamplePaths(lambda x: torch.stack(for_each(lambda paths: paths(x), each), -1), error)

    def _arguments(self) -> dict[str, Any]:
        return {"outputs": list(self.outputs)}

    def _probe_inputs(self) -> Tensor:
        return self.outputs[0]._probe_inputs()


def outputs_of(posterior: Posterior) -> list[Any]:
    """Return each output's own posterior, behind any warp or calibration."""
    return list(getattr(own := bare(posterior), "outputs", [own]))


def with_outputs(posterior: Posterior, outputs: Sequence[Posterior]) -> Posterior:
    """Return other posteriors of the outputs, behind the same warps and calibrations."""
    inner = outputs[0] if len(outputs) == 1 else IndependentOutputs(outputs)
    for layer in reversed(layers(posterior)):
        inner = layer.around(inner)
    return inner
