"""A softmax whose predictions trust large logits less than in proportion."""

import torch
from torch import Tensor

from dkgp.likelihoods.classes import Softmax

# Logits of this length are left as they are.
_PIVOT = 4.0


class CompressedSoftmax(Softmax):
    """A `Softmax` that predicts from logits whose distance from `levels` is raised to a `power` of at most 1.

    On a graph, regression on the labels gives logits whose length tells how many labels are near, more than how sure
    the class is. One temperature then leaves the short ones too unsure, and the long ones too sure.

    Args:
        n_classes: The number of classes.
    """

    levels: Tensor
    power: Tensor

    def __init__(self, n_classes: int) -> None:
        super().__init__(n_classes)
        self.register_buffer("levels", self.spread.new_zeros(n_classes))
        self.register_buffer("power", self.spread.new_ones(()))

    def link(self, logits: Tensor) -> Tensor:
        change = logits - self.levels
        change = change - change.mean(-1, keepdim=True)
        squared = change.square().sum(-1, keepdim=True) / _PIVOT**2 + 1e-12
        return torch.addcmul(self.levels, change, squared ** ((self.power - 1) / 2)).softmax(-1)
