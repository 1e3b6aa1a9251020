"""A classifier on a table, by regression on the labels (Rifkin & Klautau 2004).

All classes share one factorisation. Its learned noise shrugs off rows whose labels no column explains, which bend a
logistic fit.
"""

import copy

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from dkgp.data import Dataset
from dkgp.gp.means import constant
from dkgp.kernels import Sum
from dkgp.kernels.adaptation import WeakPrior, adapt
from dkgp.kernels.summary import DataSummary
from dkgp.likelihoods.base import Beliefs
from dkgp.likelihoods.classes import Classes
from dkgp.models.tabular.folds import FoldModel
from dkgp.models.tabular.gram import Embedding, Gram
from dkgp.posteriors.process import Conditioned, Prior
from dkgp.solvers import GPPrior

# Noise variances, as shares of the labels' variance.
_TYPICAL_NOISE, _NOISE_WIDTH, _NOISE_FLOOR = 0.2, 2.0, 1e-3


class LabelRegression(FoldModel):
    """The hyperparameters of a GP whose targets are the centred and standardised indicators of the classes.

    Args:
        kernel: A sum of an `Additive` kernel and then `Embedded` ones with radial bases. It is copied.
        data: All training rows, with class indices as targets.
        likelihood: That of the classes.
        dtype: The precision of the matrices in training.

    Attributes:
        size: The factor from the regression's function to the logits, which held-out rows are to set.
        levels: Likewise, the logits where that function is zero.
    """

    def __init__(self, kernel: Sum, data: DataSummary, likelihood: Classes, dtype: torch.dtype) -> None:
        super().__init__()
        self.precision, self.likelihood = dtype, likelihood.copy().to(data.x.device)
        self.kernel, hints = adapt(kernel, data, data.x.new_ones(()))
        self.raw_noise = torch.nn.Parameter(data.x.new_tensor(_TYPICAL_NOISE).log())
        self.priors = [*hints.priors, WeakPrior(self.raw_noise, self.raw_noise.detach().clone(), _NOISE_WIDTH)]
        self.size, self.levels = data.x.new_ones(()), likelihood.base_rates(data.y, data.weights)
        self.rates = likelihood.link(self.levels.squeeze())[-likelihood.n_latent :]

    def _embedding(self, x: Tensor) -> Embedding:
        return Embedding.of(self.kernel, x, x.new_ones(len(x)), x.new_ones(()), self.precision)

    def _targets(self, rows: Dataset) -> Tensor:
        indicators = one_hot(rows.y.long(), self.likelihood.n_classes)[:, -len(self.rates) :]
        return (indicators - self.rates) / (self.rates * (1 - self.rates)).mean().sqrt()

    def _noise(self, rows: Dataset) -> Tensor:
        return (self.raw_noise.exp() + _NOISE_FLOOR) / rows.weights.clamp_max(1)

    def evidence(self, rows: Dataset, held: Dataset | None) -> tuple[Tensor, float | None]:
        embedding, noise = self._embedding(rows.x), self._noise(rows)
        gram, targets, found = Gram(self.kernel, embedding, embedding), self._targets(rows), None
        with torch.no_grad():
            inverse, half = gram.inverse(noise.to(self.precision))
            alpha, count = inverse @ targets.to(inverse), targets.shape[1]
            value = count * half + (alpha * targets).sum() / 2
            if held is not None:
                errors = Gram(self.kernel, self._embedding(held.x), embedding).matrix @ alpha - self._targets(held)
                found = -(held.weights @ errors.square().sum(1)).item()
            w = inverse.addmm_(alpha, alpha.T, beta=count / 2, alpha=-0.5)
        pull = gram.contracted(w) + w.diagonal().double() @ noise
        return value + (pull - pull.detach()), found

    @staticmethod
    def score(each: list[float]) -> float:
        """Return the negative squared error of the held-out rows, since the logits' size is set afterwards."""
        return sum(each)

    @torch.no_grad()
    def beliefs(self, rows: Dataset, held: Dataset) -> Beliefs:
        """Return the moments of the regression's function at `held` rows, given only `rows`."""
        embedding, other = self._embedding(rows.x), self._embedding(held.x)
        inverse = Gram(self.kernel, embedding, embedding).inverse(self._noise(rows).to(self.precision))[0]
        cross = Gram(self.kernel, other, embedding).matrix
        mean = (weights := cross @ inverse).double() @ self._targets(rows)
        variance = (other.variances - (weights * cross).sum(1)).double().clamp_min(1e-6)
        return Beliefs(held.y, mean, variance[:, None].expand_as(mean))

    def as_logits(self, beliefs: Beliefs) -> Beliefs:
        """Return the moments of the logits, from those of the regression's function."""
        return beliefs._replace(mean=self.levels + self.size * beliefs.mean, variance=self.size**2 * beliefs.variance)

    @property
    def prior(self) -> GPPrior:
        """The kernel, and the mean of each logit."""
        additive, *others = (kernel := copy.deepcopy(self.kernel)).kernels
        for part in additive, *(one.base for one in others):
            part.variance = part.variance * self.size**2
        return GPPrior(kernel, [constant(level) for level in self.levels])

    @torch.no_grad()
    def solved(self, rows: Dataset) -> tuple[list[Conditioned], float]:
        """Return the posterior of each logit, and the rows' leave-one-out log probability."""
        prior, noise = self.prior, self.size**2 * self._noise(rows)
        each = zip(prior.mean, (self.levels + self.size * self._targets(rows)).T, strict=True)
        processes = [Conditioned.on(Prior(prior.kernel, level), rows.x, values, noise) for level, values in each]
        every = torch.arange(len(rows.x), device=rows.x.device)
        _, variance, total = processes[0].without(every)
        mean = torch.stack([one.y - one.alpha[:, 0] * total for one in processes], 1)
        left_out = Beliefs(rows.y, mean, variance[:, None].expand_as(mean))
        return processes, (rows.weights @ self.likelihood.log_densities(left_out)).item()
