"""Aleatoric and epistemic uncertainty, and the detection of rows that are unlike the training data."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from dkgp._checks import check_choice
from dkgp.metrics.inputs import tensors_of
from dkgp.predictive.arrays import to_array
from dkgp.predictive.classes import ClassPredictive, entropy


class Uncertainty(NamedTuple):
    """The uncertainty of each prediction, in two parts that add up to the total.

    For numbers the arrays are variances, `(n,)` or `(n, c)`. For classes they are entropies in nats, `(n,)`.

    Attributes:
        noise: The aleatoric part, which would remain with endless data.
        ignorance: An alias of `epistemic`.
        total: The predictive variance or entropy.
    """

    noise: np.ndarray
    ignorance: np.ndarray
    total: np.ndarray

    @property
    def epistemic(self) -> np.ndarray:
        """The part that more data would remove: the epistemic variance, or for classes the mutual information."""
        return self.ignorance


def uncertainty(dist: Any) -> Uncertainty:
    """Split each prediction's uncertainty into aleatoric and epistemic parts (Depeweg et al. 2018).

    For classes it uses 256 draws of the logits. It needs no targets.

    Args:
        dist: The predictions at n rows, from `model.predict_dist(X)`.

    Returns:
        The two parts and their total, with a value for each row and output.
    """
    tensors = tensors_of(dist, "uncertainty")
    classes = isinstance(tensors, ClassPredictive)
    total = to_array(entropy(tensors.probs) if classes else tensors.variance)
    epistemic = to_array(tensors.mutual_information if classes else tensors.epistemic_variance)
    return Uncertainty(np.maximum(total - epistemic, 0), epistemic, total)


def shift_scores(dist: Any, kind: str = "ignorance") -> np.ndarray:
    """Return an out-of-distribution score for each row, which is larger the less the model knows of it.

    Args:
        dist: The predictions at n rows. For images, pass `predict_dist(X, latent=True)`: the logits' variance is the
            better sign.
        kind: Which uncertainty to use: `"epistemic"`, of which `"ignorance"` is an alias, or `"total"`.

    Returns:
        The scores `(n,)`. Those of several outputs are joined by their geometric mean.
    """
    check_choice("kind", kind, ["epistemic", "ignorance", "total"])
    values = getattr(uncertainty(dist), kind)
    return values if values.ndim == 1 else np.exp(np.log(np.maximum(values, 1e-300)).mean(-1))


def shift_auroc(usual: Any, shifted: Any, kind: str = "ignorance") -> float:
    """Return the area under the ROC curve with which `shift_scores` tells shifted rows from usual ones.

    Args:
        usual: The predictions at held-out rows that are like the training data.
        shifted: The same model's predictions at rows that are not.
        kind: Which uncertainty to use, as in `shift_scores`.

    Returns:
        The probability that a shifted row scores above a usual one. Guessing gives 0.5.
    """
    if len({isinstance(tensors_of(one, "shift_auroc"), ClassPredictive) for one in (usual, shifted)}) > 1:
        raise TypeError("usual and shifted are of a regressor and a classifier. Pass two predictions of one model.")
    first, second = shift_scores(usual, kind), shift_scores(shifted, kind)
    return float(roc_auc_score(np.arange(len(first) + len(second)) >= len(first), np.concatenate([first, second])))
