"""The interface of a quick form."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor


class Unsupported(Exception):
    """Some part of a posterior has no quick form."""


class Form(ABC):
    """A posterior's predictions at one point `(d,)`, as numbers, or as arrays `(c,)` for c outputs.

    A form must hold no reference to its posterior, or the two would never be freed.
    """

    # Whether the distribution with these moments is a normal one.
    is_gaussian: bool

    @abstractmethod
    def mean(self, x: np.ndarray) -> Any:
        """Return the mean of a new observation."""

    @abstractmethod
    def moments(self, x: np.ndarray, latent: bool) -> tuple[Any, Any]:
        """Return the mean and the variance of a new observation, or of the function if `latent` is set."""


def view(tensor: Tensor) -> np.ndarray:
    """Return a tensor as an array that shares its memory."""
    return tensor.detach().numpy()
