"""What every classifier does, whatever its family."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from torch import Tensor

from dkgp._state import locked
from dkgp.estimators import growth
from dkgp.estimators.base import Estimator
from dkgp.estimators.labels import ordinal_of
from dkgp.predictive import ArrayPredictive
from dkgp.predictive.arrays import LabelPredictive, class_indices, to_array
from dkgp.tables.targets import check_indexes, read_labels, respell


class Classifier(ClassifierMixin, Estimator):
    """The base of dkgp's classifiers."""

    _targets_attribute = "classes_"
    classes_: np.ndarray

    def fit(self, X: Any, y: Any, sample_weight: Any = None, validation_data: Any = None) -> Self:
        """Fit the model.

        Args:
            X: A pandas or polars frame, an array or a tensor, `(n, d)`, in raw units; or images
                `(n, channels, height, width)`.
            y: Labels `(n,)`: text, whole numbers or booleans.
            sample_weight: Multiplies each row's log likelihood, and weights the scaling.
            validation_data: A pair `(X, y)` of held-out rows, whose mean log probability goes into `diagnostics_`.
                A family that would hold rows out itself uses these instead.

        Returns:
            The estimator itself.
        """
        self._fit_anew(X, y, sample_weight, None, validation_data)
        if self._refits_as_it_grows():
            growth.begin(self, X, y, sample_weight, None)
        return self

    def _refits_as_it_grows(self) -> bool:
        """Whether `partial_fit` goes on after `fit` as if it had begun the model itself."""
        return False

    @locked
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Condition on more rows. After `fit`, the scaling, the levels and the hyperparameters stay as they are.

        On an unfitted model this is `fit`, and later calls fit again on all rows whenever those have grown by more than
        half, or show something new such as a class. The first such fit that growth brings to 2,000 rows is the last.

        Args:
            X: k new rows with the training columns.
            y: Their labels `(k,)`.
            classes: Every label. Pass it in the first call, if its rows lack some.
            sample_weight: Multiplies each row's log likelihood, `(k,)`.

        Returns:
            The estimator itself.
        """
        named = None if classes is None else np.unique(read_labels(classes, len(classes), "classes"))
        if not self.__sklearn_is_fitted__():
            self._fit_anew(X, y, sample_weight, None, None, named)
            growth.begin(self, X, y, sample_weight, None)
            return self
        if named is not None and not np.array_equal(np.unique(respell(named, self.classes_)), self.classes_):
            raise ValueError(
                f"classes is {named}, but the model was fitted with {self.classes_}. Refit to change them."
            )
        growth.add(self, X, y, sample_weight, None)
        return self

    def predict_dist(self, X: Any, joint: bool = False, latent: bool = False) -> ArrayPredictive:
        """Return the distribution of the labels, with `probs`, `log_prob` and `sample`.

        Args:
            X: m rows with the training columns. Named columns may come in any order.
            joint: Include the dependence between the rows.
            latent: Describe the logits instead: `(m,)` for two classes or ordered ones, and otherwise `(m, classes)`.
        """
        posterior, x = self._posterior_and_inputs(X)
        tensors = posterior(x, joint=joint, latent=latent)
        return ArrayPredictive(tensors) if latent else LabelPredictive(tensors, self.classes_)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_` at the m rows of `X`, `(m, classes)`."""
        return self.predict_dist(X).probs

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of the probability of each of `classes_` at the m rows of `X`, `(m, classes)`."""
        probs = self.predict_proba(X)
        with np.errstate(divide="ignore"):  # a class of weight 0 is impossible
            return np.log(probs)

    def predict_set(self, X: Any, level: float = 0.95) -> np.ndarray:
        """Return a set of likely labels for each row, as booleans `(m, classes)`. It always has the likeliest.

        Args:
            X: m rows with the training columns.
            level: The probability that a set holds the label. After `dkgp.conformalize` it is guaranteed.
        """
        return self.predict_dist(X).class_set(level)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable label `(m,)` of each row of `X`."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy: the share of rows whose label is predicted rightly.

        Args:
            X: m rows with the training columns.
            y: Their labels `(m,)`.
            sample_weight: A weight for each row, `(m,)`.
        """
        self._require_fit()
        check_indexes(X, y=y, sample_weight=sample_weight)
        return super().score(X, respell(np.asarray(y), self.classes_) if np.ndim(y) == 1 else y, sample_weight)

    @property
    def class_order_(self) -> np.ndarray:
        """The labels from the lowest to the highest, if they are `ordered`. `classes_` is sorted, as it always is."""
        order = ordinal_of(self, "class_order_").order
        return self.classes_[order]

    @property
    def cut_points_(self) -> np.ndarray:
        """The values of the latent function `(classes - 1,)` that part the `ordered` classes of `class_order_`."""
        return to_array(ordinal_of(self, "cut_points_").cut_points)

    def _own_targets(self, y: Any, kept: np.ndarray) -> Any:
        return np.unique(read_labels(y, len(kept), "y")[kept])

    def _common_targets(self, each: list[Any]) -> Any:
        if len({isinstance(labels[0], str) for labels in each if len(labels)}) > 1:
            raise ValueError("y has text labels on some ranks, and numbers on others. Convert them to one type.")
        return np.unique(np.concatenate(each))

    def _read_targets(self, y: Any, kept: np.ndarray, known: Any) -> tuple[Tensor, Any]:
        labels = read_labels(y, len(kept), "y", known)[kept]
        classes = np.unique(labels) if known is None else known
        if len(classes) < 2:
            raise ValueError(
                f"y has only one class ({classes.tolist()[0]!r}), but a classifier needs at least two. "
                "Add rows of another, or name them all in partial_fit(classes=...)."
            )
        return class_indices(labels, classes)[:, None], classes
