"""How observations follow from a network's outputs: all that the Laplace approximation needs of a likelihood.

The heads have the same methods, and state what they are by the capability names of `dkgp.likelihoods`.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from dkgp import linalg
from dkgp.data.stream import Batch
from dkgp.models.laplace.process import Points
from dkgp.models.laplace.updates import Observed, Updated
from dkgp.networks import inputs
from dkgp.networks.inputs import Inputs
from dkgp.networks.tokens import Tokens
from dkgp.predictive import GaussianPredictive, Predictive
from dkgp.predictive.classes import ClassPredictive
from dkgp.predictive.labels import PartlyLabelled
from dkgp.predictive.quadrature import sobol_normals

LIKELIHOODS, LINKS = ["gaussian", "categorical", "bernoulli"], ["probit", "sample"]
_LEAST_PROBABILITY = 1e-14
_DRAWS = 2048
# Labels are conditioned on this many logits at a time.
_LOGITS_AT_ONCE = 512
_INVERSE_TEMPERATURES = 0.5, 0.7, 1.0, 1.4, 2.0


@dataclass(frozen=True)
class Misfit:
    """The log likelihood of the data, as a function of a factor on the noise. For classes only `constant` is used."""

    constant: float = 0.0
    count: float = 0.0
    squares: float = 0.0

    def log_likelihood(self, factor: Tensor) -> Tensor:
        """Return the log likelihood in the caller's units, with the noise variance times `factor`."""
        return self.constant - (self.count * factor.log() + self.squares / factor) / 2

    def __add__(self, other: "Misfit") -> "Misfit":
        return Misfit(self.constant + other.constant, self.count + other.count, self.squares + other.squares)


@dataclass(frozen=True, eq=False)
class NoiseHead:
    """y = level + scale · (output + noise).

    Attributes:
        level: The targets' offsets, `(c,)`.
        scale: The targets' units, `(c,)`.
        variance: The noise variances `(c,)`, in the outputs' units.
        gaps: The input columns that flag missing cells, if any.
        ratios: What each of those adds to a row's noise, as a multiple of it.
    """

    level: Tensor
    scale: Tensor
    variance: Tensor
    gaps: Tensor | None = None
    ratios: Tensor | None = None

    is_gaussian: ClassVar[Literal[True]] = True
    is_classifier: ClassVar[Literal[False]] = False
    has_one_label: ClassVar[bool] = False

    @property
    def n_outputs(self) -> int:
        """The number of outputs, c."""
        return len(self.variance)

    @property
    def rank(self) -> int:
        """The number of rows of `ggn_roots`."""
        return self.n_outputs

    @property
    def constant_variance(self) -> Tensor:
        """The noise variances `(c,)` of a complete row, in the caller's units."""
        return self.variance * self.scale.square()

    @classmethod
    def plain(cls, variance: Tensor) -> Self:
        """Return a head whose outputs are already in the caller's units."""
        return cls(torch.zeros_like(variance), torch.ones_like(variance), variance)

    def times(self, factor: Tensor | float) -> Self:
        """Return the head with its noise variance multiplied by `factor`."""
        return replace(self, variance=self.variance * factor)

    def noise(self, x: Inputs) -> Tensor:
        """Return the noise variances `(n, c)` at rows, in the outputs' units."""
        if self.gaps is None or self.ratios is None or not isinstance(x, Tensor):
            return self.variance.expand(inputs.count(x), -1)
        return self.variance * (1 + x[:, self.gaps].double().square() @ self.ratios)[:, None]

    def targets(self, y: Tensor, rows: int) -> Tensor:
        """Return the caller's targets as `(n, c)` in the outputs' units."""
        if y.shape[:1] != (rows,) or y[0].numel() != len(self.variance):
            hint = " For labels, pass likelihood='categorical'." if not y.is_floating_point() and y.ndim == 1 else ""
            raise ValueError(
                f"y has shape {tuple(y.shape)}, but network gives {len(self.variance)} output(s) for each of the "
                f"{rows} rows. Give a target for each.{hint}"
            )
        return (y.reshape(rows, -1) - self.level) / self.scale

    def in_units(self, outputs: Tensor) -> Tensor:
        """Return outputs `(..., c)` in the caller's units."""
        return self.level + self.scale * outputs

    def loss(self, outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """Return the training loss: the mean squared error."""
        return (weights.to(outputs) * (outputs - y.to(outputs)).square()).mean()

    def validation_loss(self, outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """Return the mean absolute error, which a few rows cannot decide."""
        return (weights * (outputs - y).abs()).mean()

    def _batch_noise(self, batch: Batch) -> Tensor:
        return self.noise(batch.x) if batch.noise is None else batch.noise / self.scale.square()

    def ggn_roots(self, outputs: Tensor, batch: Batch, weights: Tensor) -> Tensor:
        """Return S `(n, c, c)`, where Sᵀ S is the Hessian of each weighted row's negative log likelihood."""
        return torch.diag_embed((weights[:, None] / self._batch_noise(batch)).sqrt())

    def misfit(self, outputs: Tensor, y: Tensor, batch: Batch, weights: Tensor) -> Misfit:
        """Return the log likelihood of a batch at the network's outputs."""
        noise = self._batch_noise(batch)
        constant = -weights @ ((2 * math.pi * noise).log() / 2 + self.scale.abs().log()).sum(1)
        squares = weights @ ((y - outputs).square() / noise).sum(1)
        return Misfit(constant.item(), weights.sum().item() * y.shape[1], squares.item())

    def score(self, predictive: Predictive[Tensor], y: Tensor) -> Misfit:
        """Return the log predictive density of y, up to a constant, as a function of a factor on the variance."""
        mean, variance = (part.reshape(y.shape) for part in (predictive.mean, predictive.variance))
        squares = ((self.in_units(y) - mean).square() / variance).sum().item()
        return Misfit(-variance.log().sum().item() / 2, y.numel(), squares)

    def latent(self, mean: Tensor, variance: Tensor, covariance: Tensor | None) -> GaussianPredictive:
        """Return the function's distribution in the caller's units, from the outputs' moments `(..., m, c)`."""
        if covariance is not None:
            covariance = covariance * (scales := self.scale.repeat(mean.shape[-2]))[:, None] * scales
        return _gaussian(self.in_units(mean), variance * self.scale.square(), covariance)

    def predictive(self, function: GaussianPredictive, process: Updated, x: Points) -> GaussianPredictive:
        """Return the distribution of new observations at x, given `latent`'s there."""
        return function.plus_noise(shown(x.shaped(self.noise(x.rows)) * self.scale.square()))

    def observe(self, process: Updated, x: Points, y: Tensor, noise: Tensor | None, weights: Tensor) -> Updated:
        """Return the process conditioned on the caller's targets, with their known noise variances if any."""
        if self.n_outputs == 1:
            y, noise = y[..., None], None if noise is None else noise[..., None]
        noise = x.shaped(self.noise(x.rows)) if noise is None else noise / self.scale.square()
        values = (y - self.level) / self.scale - process.start.mean(x)
        identity = torch.eye(self.n_outputs).to(values).expand(x.size, -1, -1)
        return process.observe(Observed(x, identity, values, noise / weights[:, None]))


@dataclass(frozen=True)
class ClassHead:
    """The outputs are logits. A single one is the log odds of the second of two classes.

    Attributes:
        link: How probabilities are averaged over the logits.
    """

    n_outputs: int
    link: str = "probit"

    is_gaussian: ClassVar[Literal[False]] = False
    is_classifier: ClassVar[Literal[True]] = True
    has_one_label: ClassVar[bool] = True
    constant_variance: ClassVar[None] = None

    @property
    def n_classes(self) -> int:
        """The number of classes, which is at least 2."""
        return max(2, self.n_outputs)

    @property
    def rank(self) -> int:
        """The number of rows of `ggn_roots`."""
        return self.n_classes - 1

    def times(self, factor: Tensor | float) -> Self:
        """Return the head itself, since it has no noise to multiply."""
        return self

    def in_units(self, outputs: Tensor) -> Tensor:
        """Return the logits, which have no units."""
        return outputs

    def targets(self, y: Tensor, rows: int) -> Tensor:
        """Return the caller's labels as indices `(n,)`."""
        if y.shape not in ((rows,), (rows, 1)):
            raise ValueError(
                f"y has shape {tuple(y.shape)}, but must hold one class index for each of the {rows} rows. "
                "For one-hot rows, pass y.argmax(1), and for several labels of 0 or 1, likelihood='bernoulli'. For a "
                "label for each token or pixel, let network give (batch, length, classes), and y be (batch, length)."
            )
        return self.indices(y.reshape(rows))

    def indices(self, y: Tensor) -> Tensor:
        """Return labels of any shape as whole numbers."""
        y = y.double()
        if (wrong := ~((y >= 0) & (y < self.n_classes) & (y == y.round()))).any():
            raise ValueError(
                f"y must hold class indices from 0 to {self.n_classes - 1}, as network gives {self.n_outputs} "
                f"logit(s), but has {y[wrong][0].item():g}. For real values, pass likelihood='gaussian'. "
                "A token with no label takes -100."
            )
        return y.long()

    def log_probs(self, logits: Tensor) -> Tensor:
        """Return the log probabilities `(..., classes)` at logits `(..., c)`."""
        return (torch.nn.functional.pad(logits, (1, 0)) if self.n_outputs == 1 else logits).log_softmax(-1)

    def ggn_roots(self, logits: Tensor, batch: Batch, weights: Tensor) -> Tensor:
        """Return a weighted S with one row fewer than the classes: each class is set against all that follow it."""
        probs, root = self.log_probs(logits).exp(), weights.sqrt()[:, None, None]
        if self.n_outputs == 1:
            return self._stds(probs)[..., None] * root
        probs = probs.clamp_min(_LEAST_PROBABILITY)
        tails = probs.flip(-1).cumsum(-1).flip(-1)
        contrasts = torch.eye(self.n_outputs).to(probs)[:-1] - (probs[..., None, :] / tails[..., 1:, None]).triu(1)
        return (probs[..., :-1] * tails[..., 1:] / tails[..., :-1]).sqrt()[..., None] * contrasts * root

    def _stds(self, probs: Tensor) -> Tensor:
        return (probs.prod(-1, keepdim=True) if self.n_outputs == 1 else probs).clamp_min(_LEAST_PROBABILITY).sqrt()

    def sampled(self, mean: Tensor, covariance: Tensor) -> Tensor:
        """Return probabilities averaged over fixed, evenly spread draws, from `(n, c)` and `(n, c, c)`."""
        draws, roots = _normal_draws(self.n_outputs).to(mean), linalg.root(covariance)
        parts = linalg.blocks(len(mean), 2**21 // draws.numel())
        each = (self.log_probs(mean[part, None] + draws @ roots[part].mT).exp().mean(1) for part in parts)
        return linalg.in_rows(each, len(mean))

    def loss(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Return the training loss: the mean log loss."""
        return -(weights.to(logits) * self.log_probs(logits).gather(1, labels[:, None])).mean()

    def validation_loss(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Return the log loss at the best of a few temperatures."""
        return torch.stack([self.loss(factor * logits, labels, weights) for factor in _INVERSE_TEMPERATURES]).min()

    def misfit(self, logits: Tensor, labels: Tensor, batch: Batch, weights: Tensor) -> Misfit:
        """Return the log likelihood of a batch at the network's logits."""
        return Misfit((weights @ self.log_probs(logits).gather(1, labels[:, None])).item())

    def score(self, predictive: Predictive[Tensor], labels: Tensor) -> Misfit:
        """Return the log predictive probability of the labels."""
        return Misfit(predictive.log_prob(labels).clamp_min(-700).sum().item())

    def latent(self, mean: Tensor, variance: Tensor, covariance: Tensor | None) -> GaussianPredictive:
        """Return the logits' distribution, from their moments `(..., m, c)`."""
        return _gaussian(mean, variance, covariance)

    def predictive(self, logits: GaussianPredictive, process: Updated, x: Points) -> ClassPredictive:
        """Return the distribution of new labels at x, given `latent`'s there."""
        probs = self.probabilities(self._columns(logits.mean), self._columns(logits.variance), process, x)
        kind = PartlyLabelled if isinstance(x.rows, Tokens) else ClassPredictive
        return kind(logits, probs, lambda f: self.log_probs(self._columns(f)).exp())

    def probabilities(self, mean: Tensor, variance: Tensor, process: Updated, x: Points) -> Tensor:
        """Return the class probabilities at x, averaged over logits of these moments `(..., c)`."""
        if self.link == "probit" or not mean.numel():
            # The probit rule (MacKay 1992) takes the logits to be independent.
            return self.log_probs(mean * (1 + math.pi / 8 * variance).rsqrt()).exp()
        blocks = variance[..., None] if self.n_outputs == 1 else process.own_covariances(x).expand(*mean.shape, -1)
        return self.sampled(mean.flatten(0, -2), blocks.flatten(0, -3)).view(*mean.shape[:-1], -1)

    def _columns(self, logits: Tensor) -> Tensor:
        return logits if self.n_outputs > 1 else logits[..., None]

    def observe(self, process: Updated, x: Points, y: Tensor, noise: Tensor | None, weights: Tensor) -> Updated:
        """Return the process conditioned on the caller's labels."""
        if noise is not None:
            raise ValueError("noise_variance applies to Gaussian noise, not to classes. Omit it.")
        labels = self.indices(y)
        for part in linalg.blocks(x.size, _LOGITS_AT_ONCE // self.n_outputs):
            own = labels[..., part] if self.has_one_label else labels[..., part, :]
            process = process.observe_at_mode(x.take(part), partial(self._expansion, own, weights[part]))
        return process

    def _expansion(self, labels: Tensor, weights: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return S `(..., c, c)` and r `(..., c)`: the log likelihood has the Hessian −Sᵀ S, and the slope Sᵀ r."""
        probs, root = self.log_probs(logits).exp(), weights.sqrt()[..., None]
        stds, errors = self._stds(probs), (one_hot(labels, self.n_classes) - probs)[..., -self.n_outputs :]
        contrasts = 1 if self.n_outputs == 1 else torch.eye(self.n_outputs).to(probs) - probs[..., None, :]
        return stds[..., None] * contrasts * root[..., None], errors / stds * root


def shown(values: Tensor) -> Tensor:
    """Drop the axis of outputs from values `(..., c)` if there is only one output."""
    return values[..., 0] if values.shape[-1] == 1 else values


def _gaussian(mean: Tensor, variance: Tensor, covariance: Tensor | None) -> GaussianPredictive:
    return GaussianPredictive(shown(mean), shown(variance), covariance, 1 + (mean.shape[-1] > 1))


@cache
@torch.inference_mode(False)
def _normal_draws(size: int) -> Tensor:
    half = sobol_normals(_DRAWS // 2, size)
    return torch.cat([half, -half])


Head = NoiseHead | ClassHead
