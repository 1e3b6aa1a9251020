"""How far a loaded model may be from the predictions that were saved with it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch

from dkgp.exceptions import ModelFileError

# Shares of the predictive standard deviation and of the values' scale, by the precision of a supplied module. A GPU
# may compute float32 layers in TF32, which keeps three digits.
_SHARES = {torch.float64: (0.02, 1e-3), torch.float32: (0.05, 0.02)}
# For half precision, and where nothing was supplied, so that only an edited file could be wrong.
_LOOSEST = 1.0, 0.1


@dataclass(frozen=True)
class Tolerance:
    """The difference in a prediction that another machine's rounding can explain: the sum of two shares.

    Attributes:
        of_std: A share of the saved predictive standard deviation.
        of_scale: A share of the scale of the values.
        supplied: Whether the model has any of the caller's code: a supplied module or a registered class.
        rounded: Whether any network has weights of less than double precision.
    """

    of_std: float
    of_scale: float
    supplied: bool
    rounded: bool

    @classmethod
    def of(cls, precisions: Iterable[torch.dtype], supplied: bool) -> Self:
        """Return the tolerance for a model whose networks have weights of these dtypes."""
        shares = max(_SHARES.get(one, _LOOSEST) for one in precisions)
        return cls(*(shares if supplied else _LOOSEST), supplied, shares != _SHARES[torch.float64])

    @property
    def strict(self) -> Self:
        """The tolerance that double precision would have."""
        return replace(self, of_std=_SHARES[torch.float64][0], of_scale=_SHARES[torch.float64][1])

    def refusal(self, problem: str) -> ModelFileError:
        """Return the error for a model that is beyond the tolerance."""
        remedy = (
            "Pass load the same kind of modules that the model was fitted with, and keep registered ones as they were."
            if self.supplied
            else "The file is not as dkgp wrote it. Restore it from a copy."
        )
        return ModelFileError(f"The loaded model's {problem}. {remedy}")
