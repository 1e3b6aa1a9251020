"""The predictive distributions of several labels for each row."""

from typing import Any

import torch
from torch import Tensor

from dkgp._checks import as_float64
from dkgp.predictive.classes import ClassPredictive

# What marks a token without a label, in torch's losses and in Hugging Face's data.
IGNORED = -100


def is_missing(labels: Tensor) -> Tensor:
    """Return where labels are -100 or NaN."""
    return (labels.double() == IGNORED) | labels.isnan()


class PartlyLabelled(ClassPredictive):
    """A distribution over the classes of each token or label, some of which may be unobserved: -100 or NaN."""

    def log_prob(self, y: Any) -> Tensor:
        """Return the log probability of each of the labels `y`, and 0 for an unobserved one."""
        labels = as_float64("y", y, self._probs.device)
        missing = is_missing(labels)
        return super().log_prob(labels.masked_fill(missing, 0)).masked_fill(missing, 0)


class MultiLabelPredictive(PartlyLabelled):
    """A distribution over c labels of 0 or 1 for each row. Its `probs` `(..., m, c)` are those of a 1.

    It is made from the probabilities `(..., m, c, 2)` of both values.
    """

    @property
    def as_classes(self) -> PartlyLabelled:
        """The same distribution with two classes for each label, which is how metrics score it."""
        return PartlyLabelled(self.latent, self._probs, self._link)

    @property
    def probs(self) -> Tensor:
        return self._probs[..., 1]

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def variance(self) -> Tensor:
        return torch.prod(self._probs, -1)
