"""What a model does not know: noise beside ignorance, and the rows that are unlike its data."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from dkgp._checks import check_choice
from dkgp.metrics.inputs import tensors_of
from dkgp.predictive.arrays import to_array
from dkgp.predictive.classes import ClassPredictive, entropy


class Uncertainty(NamedTuple):
    """Each row's, as variances for numbers and as entropies in nats for classes. The two parts add up to the total.

    Attributes:
        noise: What would remain with endless data.
        ignorance: What more data would remove.
    """

    noise: np.ndarray
    ignorance: np.ndarray
    total: np.ndarray

    @property
    def epistemic(self) -> np.ndarray:
        """The epistemic part, under its standard name."""
        return self.ignorance


def uncertainty(dist: Any) -> Uncertainty:
    """The split of each prediction's uncertainty (Depeweg et al. 2018). For classes it uses 256 draws of the logits."""
    tensors = tensors_of(dist, "uncertainty")
    classes = isinstance(tensors, ClassPredictive)
    total = to_array(entropy(tensors.probs) if classes else tensors.variance)
    epistemic = to_array(tensors.mutual_information if classes else tensors.epistemic_variance)
    return Uncertainty(np.maximum(total - epistemic, 0), epistemic, total)


def shift_scores(dist: Any, kind: str = "ignorance") -> np.ndarray:
    """A number for each row, which is larger the less the model knows of it. It needs no targets.

    Args:
        dist: The predictions. For images, pass `predict_dist(X, latent=True)`: the logits' variance is the better sign.
        kind: `"ignorance"`, or the `"total"` uncertainty. Several outputs are averaged as logarithms.
    """
    check_choice("kind", kind, ["epistemic", "ignorance", "total"])
    values = getattr(uncertainty(dist), kind)
    return values if values.ndim == 1 else np.exp(np.log(np.maximum(values, 1e-300)).mean(-1))


def shift_auroc(usual: Any, shifted: Any, kind: str = "ignorance") -> float:
    """The chance that `shift_scores` ranks a shifted row above a usual one. Guessing gives 0.5."""
    if len({isinstance(tensors_of(one, "shift_auroc"), ClassPredictive) for one in (usual, shifted)}) > 1:
        raise TypeError("usual and shifted are of a regressor and a classifier. Pass two predictions of one model.")
    first, second = shift_scores(usual, kind), shift_scores(shifted, kind)
    return float(roc_auc_score(np.arange(len(first) + len(second)) >= len(first), np.concatenate([first, second])))
