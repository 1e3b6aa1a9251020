"""The posterior process of SGPR."""

from typing import Any, Self

from torch import Tensor

from dkgp.posteriors.inducing import Inducing


class Collapsed(Inducing):
    """An `Inducing` process whose rows were made noisier, to allow for what the points miss.

    Args:
        process: The process, whose factors it shares.
        trust: The factor, at most 1, by which the precision of each row of the fit was multiplied.
    """

    def __init__(self, process: Inducing, trust: float) -> None:
        vars(self).update(vars(process), trust=trust)

    def absorb(self, x: Tensor, y: Tensor, noise: Tensor) -> "Collapsed":
        return Collapsed(super().absorb(x, y, noise), self.trust)

    def solved_again(self) -> "Collapsed":
        return Collapsed(super().solved_again(), self.trust)

    def _to_state(self) -> dict[str, Any]:
        return super()._to_state() | {"trust": self.trust}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(Inducing._from_state(state), float(state["trust"]))
