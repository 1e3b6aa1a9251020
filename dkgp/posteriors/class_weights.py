"""Class weights, which change a classifier's predicted probabilities and leave its fit alone."""

from typing import Any, Self

from torch import Tensor

from dkgp.posteriors.transformed import Adjusted, numbers
from dkgp.predictive import Posterior, Predictive
from dkgp.predictive.classes import AdjustedClasses


class ClassWeighted(Adjusted):
    """A classifier's posterior with each class's probability multiplied by a weight. The logits stay as they are.

    Args:
        inner: The posterior before.
        values: The weight of each class, `(classes,)`; or if `balanced`, the total weight of its rows.
        balanced: Whether the weights are those that make all classes equally frequent. They follow any added rows.
    """

    def __init__(self, inner: Posterior, values: Tensor, balanced: bool) -> None:
        super().__init__(inner)
        self.values, self.balanced = values, balanced

    @property
    def weights(self) -> Tensor:
        """The weight of each class. Under balance, one with no rows has that of an average row."""
        if not self.balanced:
            return self.values
        seen = self.values > 0
        return (self.values.sum() / (seen.sum() * self.values)).where(seen, 1.0)

    def describe(self) -> str:
        return f"class weights: {numbers(self.weights)}"

    def changed(self, base: Any, latent: bool) -> Predictive[Tensor]:
        if latent:
            return base
        return AdjustedClasses(base, (base.probs.clamp_min(1e-300).log() + self.weights.log()).softmax(-1))

    def _mean(self, x: Tensor) -> Tensor:
        return self._predict(x, False, False).mean

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        updated = super()._condition_on(x, y, noise, weights)
        if self.balanced and y.ndim == 1:  # a batch of imagined labels shares the weights that there were
            updated.values = self.values.index_add(0, y.long(), weights.detach())
        return updated
