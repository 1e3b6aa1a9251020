"""Dropout at infinite width, which raises the variance of each unit and leaves its covariances alone."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dkgp.infinite.base import Covariance, Draw, Layer, Signal, Walk, keep_number
from dkgp.linalg.hashes import row_hashes


@dataclass(frozen=True)
class Dropout(Layer):
    """Dropout as in training: each unit is zero with probability `rate`, and otherwise is divided by `1 − rate`.

    Each distinct input has its own mask. Equal rows share one, in whichever set they are, so the kernel between two
    rows depends on nothing but their values. The finite form is `torch.nn.Dropout`, which draws a mask for every row.

    Args:
        rate: The share of units that is dropped, as in torch. neural-tangents takes the share that is kept.
    """

    rate: float = 0.5

    def __post_init__(self) -> None:
        keep_number(self, "rate", "not negative")
        if self.rate >= 1:
            raise ValueError(
                f"Dropout's rate is the share of units that is dropped, so it must be below 1, not {self.rate}."
            )

    def output(self, signal: Signal, place: str) -> Signal:
        if not signal.wide:
            raise self.refusal(
                place, "has no limit on the raw input, whose units are few. Put it after a Dense or Conv."
            )
        return signal._replace(gaussian=signal.gaussian and not self.rate)

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        left, right = walk.sides(state, lambda variance: _labels(variance, walk.inputs), cost=0.3)
        factor = 1 + (left == right)[0, 0, 0, 0, 0].to(state.nngp) * (self.rate / (1 - self.rate))

        def raised(values: Tensor) -> Tensor:
            values = values if walk.overwrite else values.clone()
            same_pixels = (
                values.diagonal(0, 0, 1).diagonal(0, 0, 1).movedim((3, 4), (0, 1)) if state.crossed else values
            )
            same_pixels.mul_(factor)
            return values

        return state.map(raised)

    def build(self, x: Tensor, width: int, draw: Draw) -> nn.Module:
        return nn.Dropout(self.rate)


def _labels(variance: Tensor, inputs: Tensor | None) -> Tensor:
    """A side of one pixel that is the same only for equal inputs. Without `inputs`, all the rows differ."""
    if inputs is None:
        return torch.arange(variance.shape[-2], device=variance.device).view(1, 1, 1, 1, 1, 1, -1, 1)
    return row_hashes(inputs.flatten(0, 4).movedim(0, -1))[None, None, None, None, None]
