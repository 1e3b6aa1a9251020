"""The head for several labels of 0 or 1 in each row."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from dkgp.data.stream import Batch
from dkgp.models.laplace.heads import ClassHead, Misfit
from dkgp.models.laplace.process import Points
from dkgp.models.laplace.updates import Updated
from dkgp.predictive import GaussianPredictive
from dkgp.predictive.labels import IGNORED, MultiLabelPredictive, is_missing


@dataclass(frozen=True)
class MultiLabelHead(ClassHead):
    """Each output is the log odds of its own label. Labels are `(..., c)`, and an unobserved one is `IGNORED`."""

    has_one_label: ClassVar[bool] = False

    @property
    def n_classes(self) -> int:
        """The number of values that a label can have."""
        return 2

    @property
    def rank(self) -> int:
        """The number of rows of `ggn_roots`."""
        return self.n_outputs

    @property
    def _one(self) -> ClassHead:
        """The head of a single label, to which the labels are so many more rows."""
        return ClassHead(1, self.link)

    def targets(self, y: Tensor, rows: int) -> Tensor:
        """Return the caller's labels as `(n, c)`."""
        if y.shape[:1] != (rows,) or y[0].numel() != self.n_outputs:
            raise ValueError(
                f"likelihood='bernoulli' needs one logit for each label, but network gives {self.n_outputs} for each "
                f"row, and y has shape {tuple(y.shape)}. If there is one for each class, pass "
                "likelihood='categorical'. For a label for each token, let network give (batch, length, 1)."
            )
        return self.indices(y.reshape(rows, -1))

    def indices(self, y: Tensor) -> Tensor:
        """Return labels of any shape as whole numbers."""
        missing, y = is_missing(y), y.double()
        if (wrong := ~missing & (y != 0) & (y != 1)).any():
            raise ValueError(
                f"likelihood='bernoulli' needs one logit for each label, and labels of 0 or 1, but y has "
                f"{y[wrong][0].item():g}. Mark a missing one by NaN or -100. For real values, pass "
                "likelihood='gaussian'."
            )
        return y.masked_fill(missing, IGNORED).long()

    def log_probs(self, logits: Tensor) -> Tensor:
        """Return the log probabilities `(..., c, 2)` at logits `(..., c)`."""
        return self._one.log_probs(logits[..., None])

    def ggn_roots(self, logits: Tensor, batch: Batch, weights: Tensor) -> Tensor:
        """Return a weighted diagonal S, which is zero for an unobserved label."""
        return self._expansion(self.targets(batch.y.to(logits.device), len(logits)), weights, logits)[0]

    def misfit(self, logits: Tensor, labels: Tensor, batch: Batch, weights: Tensor) -> Misfit:
        """Return the log likelihood of a batch at the network's logits."""
        seen = labels != IGNORED
        return self._one.misfit(logits[seen][:, None], labels[seen], batch, weights[:, None].expand_as(seen)[seen])

    def predictive(self, logits: GaussianPredictive, process: Updated, x: Points) -> MultiLabelPredictive:
        """Return the distribution of new labels at x, given `latent`'s there."""
        probs = self._one.probabilities(logits.mean[..., None], logits.variance[..., None], process, x)
        return MultiLabelPredictive(logits, probs, lambda f: self.log_probs(f).exp())

    def _expansion(self, labels: Tensor, weights: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return S and r as for one label, with zeros for an unobserved one."""
        roots, residuals = self._one._expansion(labels.clamp_min(0), weights[:, None], logits[..., None])
        seen = labels != IGNORED
        return torch.diag_embed(roots[..., 0, 0] * seen), residuals[..., 0] * seen
