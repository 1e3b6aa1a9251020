"""Predictive distributions that take array-likes and return NumPy arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import as_float64, check_count, listing
from dkgp._state import generator_from
from dkgp.predictive.base import Predictive
from dkgp.predictive.limits import require_draws

_within_memory = linalg.within_memory("Working on this prediction", "Predict fewer rows at a time.")


def to_array(tensor: Tensor) -> np.ndarray:
    """Return a tensor's values as a NumPy array that shares no memory with it."""
    return tensor.detach().cpu().numpy().copy()


def in_order(y: Any, names: list[str] | None) -> Any:
    """Return a data frame `y` as an array with its columns in the order of `names`, or y itself if they differ."""
    given = [str(name) for name in getattr(y, "columns", [])]
    if names is None or sorted(given) != sorted(names):
        return y
    return np.asarray(y)[:, [given.index(name) for name in names]]


def _as_array(name: str, large: bool = False) -> Any:
    """Return a property that converts the tensor of that name, and reports a lack of memory if it can be `large`."""

    def convert(self: "ArrayPredictive") -> np.ndarray:
        return to_array(getattr(self.tensors, name))

    return property(_within_memory(convert) if large else convert, doc=getattr(Predictive, name).__doc__)


class ArrayPredictive(Predictive[np.ndarray]):
    """A view of a `Predictive` of tensors that takes array-likes and returns NumPy arrays.

    Args:
        tensors: The distribution of tensors.
        names: The names of the outputs, by which the columns of a data frame of targets are matched.
    """

    mean = _as_array("mean")
    variance = _as_array("variance")
    epistemic_variance = _as_array("epistemic_variance", large=True)
    mutual_information = _as_array("mutual_information", large=True)
    covariance = _as_array("covariance", large=True)
    probs = _as_array("probs")
    weights = _as_array("weights")

    def __init__(self, tensors: Predictive[Tensor], names: list[str] | None = None) -> None:
        self.tensors, self.names = tensors, names

    @property
    def components(self) -> list[Predictive[np.ndarray]]:
        return [ArrayPredictive(part, self.names) for part in self.tensors.components]

    @_within_memory
    def log_prob(self, y: Any) -> np.ndarray:
        return to_array(self.tensors.log_prob(self._targets(y)))

    @_within_memory
    def cdf(self, y: Any) -> np.ndarray:
        return to_array(self.tensors.cdf(self._targets(y)))

    @_within_memory
    def quantile(self, q: Any) -> np.ndarray:
        return to_array(self.tensors.quantile(q))

    @_within_memory
    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.tensors.interval(level)
        return to_array(low), to_array(high)

    def class_set(self, level: float = 0.95) -> np.ndarray:
        return to_array(self.tensors.class_set(level))

    @linalg.within_memory("sample", "Lower n (in sample_y, n_samples), or ask for fewer points.")
    def sample(self, n: int = 1, generator: Any = None) -> np.ndarray:
        """Return `n` draws along a new first axis. `generator` may be a seed, or NumPy's or torch's generator."""
        keep = generator is None or isinstance(generator, torch.Generator)
        return to_array(self.tensors.sample(n, generator if keep else generator_from("generator", generator)))

    def _targets(self, y: Any) -> Tensor:
        """Return targets as a tensor. A single column is flattened, so that it does not broadcast into a square."""
        values = as_float64("y", in_order(y, self.names))
        return values[:, 0] if values.shape == (*self.tensors.mean.shape, 1) and values.ndim == 2 else values


class LabelPredictive(ArrayPredictive):
    """A classifier's predictions, which take and return the caller's labels in place of class indices.

    Args:
        tensors: The distribution over class indices.
        classes: The label of each index.
    """

    def __init__(self, tensors: Predictive[Tensor], classes: np.ndarray) -> None:
        super().__init__(tensors)
        self.classes = classes

    def sample(self, n: int = 1, generator: Any = None) -> np.ndarray:
        rows = self.tensors.probs.shape[:-1].numel()
        require_draws(check_count("n", n), rows, 1 + self.classes.itemsize / 8, torch.device("cpu"))
        return self.classes[super().sample(n, generator)]

    def _targets(self, y: Any) -> Tensor:
        return class_indices(np.ravel(y), self.classes)


def class_indices(labels: np.ndarray, classes: np.ndarray) -> Tensor:
    """Return the position `(n,)` of each of n `labels` among `classes`, as float64."""
    place = {label: i for i, label in enumerate(classes.tolist())}
    try:
        return torch.tensor([place[label] for label in labels.tolist()], dtype=torch.float64)
    except KeyError as error:
        raise ValueError(
            f"y has the label {error}, but the classes are {listing(classes.tolist())}. Correct it, refit "
            "with rows of that class, or name every class in the first call of partial_fit(classes=...)."
        ) from None
