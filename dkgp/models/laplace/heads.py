"""How observations follow from a network's outputs: all that the Laplace approximation needs of a likelihood."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from dkgp import linalg
from dkgp.networks import inputs
from dkgp.networks.inputs import Inputs

LIKELIHOODS, LINKS = ["gaussian", "categorical", "bernoulli"], ["probit", "sample"]
_LEAST_PROBABILITY = 1e-14
_DRAWS = 2048


@dataclass(frozen=True, eq=False)
class NoiseHead:
    """y = level + scale · (output + noise).

    Attributes:
        level: `(c,)`.
        scale: `(c,)`.
        variance: The noise's `(c,)`, in the outputs' units.
        gaps: The input columns that flag missing cells, if any.
        ratios: What each of those adds to a row's noise, as a multiple of it.
    """

    level: Tensor
    scale: Tensor
    variance: Tensor
    gaps: Tensor | None = None
    ratios: Tensor | None = None

    @classmethod
    def plain(cls, variance: Tensor) -> Self:
        """One whose outputs are in the caller's units."""
        return cls(torch.zeros_like(variance), torch.ones_like(variance), variance)

    def times(self, factor: Tensor | float) -> Self:
        """The same with a multiple of the noise."""
        return replace(self, variance=self.variance * factor)

    def noise(self, x: Inputs) -> Tensor:
        """The variances `(n, c)` at rows, in the outputs' units."""
        if self.gaps is None or self.ratios is None or not isinstance(x, Tensor):
            return self.variance.expand(inputs.count(x), -1)
        return self.variance * (1 + x[:, self.gaps].double().square() @ self.ratios)[:, None]

    def targets(self, y: Tensor, rows: int) -> Tensor:
        """The caller's values as `(n, c)` in the outputs' units."""
        if y.shape[:1] != (rows,) or y[0].numel() != len(self.variance):
            hint = " For labels, pass likelihood='categorical'." if not y.is_floating_point() and y.ndim == 1 else ""
            raise ValueError(
                f"y has shape {tuple(y.shape)}, but network gives {len(self.variance)} output(s) for each of the "
                f"{rows} rows. Give a target for each.{hint}"
            )
        return (y.reshape(rows, -1) - self.level) / self.scale


@dataclass(frozen=True)
class ClassHead:
    """The outputs are logits. A single one is the log odds of the second of two classes.

    Attributes:
        link: How probabilities are averaged over the logits.
    """

    n_outputs: int
    link: str = "probit"

    @property
    def n_classes(self) -> int:
        """At least 2."""
        return max(2, self.n_outputs)

    def targets(self, y: Tensor, rows: int) -> Tensor:
        """The caller's labels as indices `(n,)`."""
        if y.shape not in ((rows,), (rows, 1)):
            raise ValueError(
                f"y has shape {tuple(y.shape)}, but must hold one class index for each of the {rows} rows. "
                "For one-hot rows, pass y.argmax(1). A label for each token or pixel is not supported."
            )
        return self.indices(y.reshape(rows))

    def indices(self, y: Tensor) -> Tensor:
        """Labels of any shape as whole numbers."""
        y = y.double()
        if (wrong := ~((y >= 0) & (y < self.n_classes) & (y == y.round()))).any():
            raise ValueError(
                f"y must hold class indices from 0 to {self.n_classes - 1}, as network gives {self.n_outputs} "
                f"logit(s), but has {y[wrong][0].item():g}. For real values, pass likelihood='gaussian'."
            )
        return y.long()

    def log_probs(self, logits: Tensor) -> Tensor:
        """`(..., classes)` from `(..., c)`."""
        return (torch.nn.functional.pad(logits, (1, 0)) if self.n_outputs == 1 else logits).log_softmax(-1)

    def roots(self, logits: Tensor) -> Tensor:
        """S `(..., c, c)`, where Sᵀ S is the Hessian of the negative log likelihood."""
        probs = self.log_probs(logits).exp()
        if self.n_outputs == 1:
            return self._stds(probs)[..., None]
        return self._stds(probs)[..., None] * (torch.eye(self.n_outputs).to(probs) - probs[..., None, :])

    def fewest_roots(self, logits: Tensor) -> Tensor:
        """The same with one row fewer than the classes: each class in turn is set against all that follow it."""
        if self.n_outputs == 1:
            return self.roots(logits)
        probs = self.log_probs(logits).exp().clamp_min(_LEAST_PROBABILITY)
        tails = probs.flip(-1).cumsum(-1).flip(-1)
        contrasts = torch.eye(self.n_outputs).to(probs)[:-1] - (probs[..., None, :] / tails[..., 1:, None]).triu(1)
        return (probs[..., :-1] * tails[..., 1:] / tails[..., :-1]).sqrt()[..., None] * contrasts

    def residuals(self, logits: Tensor, labels: Tensor) -> Tensor:
        """r `(..., c)`, where Sᵀ r is the slope of the log likelihood."""
        probs = self.log_probs(logits).exp()
        return (one_hot(labels, self.n_classes) - probs)[..., -self.n_outputs :] / self._stds(probs)

    def _stds(self, probs: Tensor) -> Tensor:
        return (probs.prod(-1, keepdim=True) if self.n_outputs == 1 else probs).clamp_min(_LEAST_PROBABILITY).sqrt()

    def probit(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Probabilities by the probit rule (MacKay 1992), which takes the logits to be independent."""
        return self.log_probs(mean * (1 + math.pi / 8 * variance).rsqrt()).exp()

    def sampled(self, mean: Tensor, covariance: Tensor) -> Tensor:
        """Probabilities averaged over fixed, evenly spread draws, from `(n, c)` and `(n, c, c)`."""
        draws, roots = _normal_draws(self.n_outputs).to(mean), linalg.root(covariance)
        parts = linalg.blocks(len(mean), 2**21 // draws.numel())
        each = (self.log_probs(mean[part, None] + draws @ roots[part].mT).exp().mean(1) for part in parts)
        return linalg.in_rows(each, len(mean))


@cache
@torch.inference_mode(False)
def _normal_draws(size: int) -> Tensor:
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(_DRAWS // 2, dtype=torch.float64)
    half = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9))
    return torch.cat([half, -half])


Head = NoiseHead | ClassHead


def check_outputs(likelihood: str, count: int) -> None:
    """Refuse a number of logits that does not suit the likelihood."""
    if likelihood == "categorical" and count == 1:
        raise ValueError(
            "likelihood='categorical' needs a logit for each class, but network gives one output. "
            "If that is the log odds of two classes, pass likelihood='bernoulli'."
        )
    if likelihood == "bernoulli" and count > 1:
        raise ValueError(
            f"likelihood='bernoulli' needs one logit for each row, but network gives {count}. "
            "If there is one for each class, pass likelihood='categorical'."
        )
