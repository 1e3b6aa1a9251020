"""A classifier on a table, by expectation propagation (EP; Minka 2001) with independent sites for each logit."""

from typing import NamedTuple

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
from dkgp.predictive.quadrature import sobol_normals
from dkgp.solvers import GPPrior

# The typical prior variance of a logit, and the variance of the beliefs from which the sites start.
_VARIANCE, _FIRST_VARIANCE = 12.0, 2.0
_DRAWS, _DAMPING, _SWEEPS = 64, 0.7, 6
# A site has at least this precision, and leaves at least this share of its cavity's variance.
_LEAST_PRECISION, _LEAST_LEFT = 1e-3, 0.2


class _Sites(NamedTuple):
    """The Gaussian pseudo-observations `(n, c)` of the logits less their means, as precisions and shifts."""

    precision: Tensor
    shift: Tensor


class TabularClassifier(FoldModel):
    """The hyperparameters of a GP classifier on a table. Each evaluation of the evidence also makes one sweep of EP.

    Args:
        kernel: A sum of an `Additive` kernel and then `Embedded` ones with radial bases. It is copied.
        data: All training rows, with class indices as targets.
        likelihood: That of the classes.
        dtype: The precision of the matrices in training.
    """

    def __init__(self, kernel: Sum, data: DataSummary, likelihood: Classes, dtype: torch.dtype) -> None:
        super().__init__()
        self.precision, self.likelihood = dtype, likelihood.copy().to(data.x.device)
        self.kernel, hints = adapt(kernel, data, data.x.new_tensor(_VARIANCE))
        self.levels = torch.nn.Parameter(likelihood.base_rates(data.y, data.weights))
        self.priors = [*hints.priors, WeakPrior(self.levels, self.levels.detach().clone(), 0.5)]
        normals = sobol_normals(_DRAWS, likelihood.n_latent).to(data.x)
        self.normals = torch.cat([normals, -normals]) / normals.square().mean(0).sqrt()
        self.sites: _Sites | None = None

    @property
    def prior(self) -> GPPrior:
        """The kernel, and the mean of each logit."""
        return GPPrior(self.kernel, [constant(level) for level in self.levels])

    def _embedding(self, x: Tensor) -> Embedding:
        return Embedding.of(self.kernel, x, x.new_ones(len(x)), x.new_ones(()), self.precision)

    def _probabilities(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the class probabilities `(n, draws, classes)` under fixed draws of the logits less their means."""
        logits = (mean + self.levels)[:, None] + variance.sqrt()[:, None] * self.normals
        return self.likelihood.link(logits.squeeze(-1)).clamp_min(1e-30)

    def _matched(self, rows: Dataset, mean: Tensor, variance: Tensor) -> _Sites:
        """Return the sites that match the moments of the rows' cavities times their likelihoods."""
        probs, labels = self._probabilities(mean, variance), one_hot(rows.y.long(), self.likelihood.n_classes)
        shares = (probs * labels[:, None]).sum(-1, keepdim=True)
        shares, probs = shares / shares.sum(1, keepdim=True), probs[..., -mean.shape[1] :]
        expected = (shares * probs).sum(1)
        curvature = (shares * (probs * (1 - probs) - (probs - expected[:, None]).square())).sum(1)
        curvature = curvature.clamp_min(_LEAST_PRECISION)
        precision = curvature / (1 - variance * curvature).clamp_min(_LEAST_LEFT)
        shift = precision * mean + (labels[:, -mean.shape[1] :] - expected) * (1 + variance * precision)
        return _Sites(rows.weights[:, None] * precision, rows.weights[:, None] * shift)

    def _first_sites(self, rows: Dataset) -> _Sites:
        zeros = rows.x.new_zeros(len(rows.x), len(self.levels))
        return self._matched(rows, zeros, zeros + _FIRST_VARIANCE)

    @torch.no_grad()
    def _sweep(
        self, gram: Gram, rows: Dataset, sites: _Sites, w: Tensor | None = None, cross: Tensor | None = None
    ) -> tuple[_Sites, Tensor, Tensor, Tensor, Tensor]:
        """Update all sites at once, and add the gradient of the negative log evidence in the kernel's matrix to `w`.

        Returns:
            The new sites. Then, under the old ones: the weights α `(n, c)`; the cavities' means and variances; and how
                far the variances `(m, c)` fall at any rows whose covariances `(m, n)` with these are `cross`.
        """
        alphas, diagonals, falls = [], [], []
        for precision, shift in zip(sites.precision.T, sites.shift.T, strict=True):
            inverse = gram.inverse((1 / precision).to(self.precision))[0]
            alphas.append(alpha := inverse @ (shift / precision).to(inverse))
            diagonals.append(inverse.diagonal().double().clone())
            falls.append(alpha[:0] if cross is None else (cross @ inverse * cross).sum(1))
            if w is not None:
                w.add_(inverse.addr_(alpha, alpha, alpha=-1), alpha=0.5)
        alpha, diagonal = torch.stack(alphas, 1).double(), torch.stack(diagonals, 1)
        variance = (1 / diagonal - 1 / sites.precision).clamp_min(1e-6)
        mean = sites.shift / sites.precision - alpha / diagonal
        # A row of weight above 1 stands for copies, of which a cavity lacks only one.
        others = (1 - 1 / rows.weights[:, None]).clamp_min(0)
        narrowing = 1 + variance * others * sites.precision
        mean, variance = (mean + variance * others * sites.shift) / narrowing, variance / narrowing
        new = (old.lerp(own, _DAMPING) for old, own in zip(sites, self._matched(rows, mean, variance), strict=True))
        return _Sites(*new), alpha, mean, variance, torch.stack(falls, 1).double()

    def _log_probabilities(self, rows: Dataset, mean: Tensor, variance: Tensor) -> Tensor:
        return rows.weights @ self._probabilities(mean, variance).mean(1).gather(1, rows.y.long()[:, None])[:, 0].log()

    def evidence(self, rows: Dataset, held: Dataset | None) -> tuple[Tensor, float | None]:
        """Return a loss with the gradient of EP's evidence, whose value is the leave-one-out log loss."""
        embedding = self._embedding(rows.x)
        gram, found = Gram(self.kernel, embedding, embedding), None
        with torch.no_grad():
            other, w = held and self._embedding(held.x), torch.zeros_like(gram.matrix)
            cross = other and Gram(self.kernel, other, embedding).matrix
            self.sites, alpha, *cavities, falls = self._sweep(
                gram, rows, self.sites or self._first_sites(rows), w, cross
            )
            if held and other and cross is not None:
                variance = (other.variances[:, None] - falls).clamp_min(0)
                found = self._log_probabilities(held, cross.double() @ alpha, variance).item()
            value = -self._log_probabilities(rows, *cavities)
        pull = gram.contracted(w) - alpha.sum(0) @ self.levels
        return value + (pull - pull.detach()), found

    @staticmethod
    def score(each: list[float]) -> float:
        return sum(each)

    def _settled(self, gram: Gram, rows: Dataset, sweeps: int) -> _Sites:
        sites = self._first_sites(rows)
        for _ in range(sweeps):
            sites = self._sweep(gram, rows, sites)[0]
        return sites

    @torch.no_grad()
    def beliefs(self, rows: Dataset, held: Dataset) -> Beliefs:
        """Return the moments of the logits at `held` rows, given only `rows`."""
        embedding, other = self._embedding(rows.x), self._embedding(held.x)
        gram, cross = Gram(self.kernel, embedding, embedding), Gram(self.kernel, other, embedding).matrix
        _, alpha, _, _, falls = self._sweep(gram, rows, self._settled(gram, rows, _SWEEPS - 2), cross=cross)
        return Beliefs(held.y, self.levels + cross.double() @ alpha, (other.variances[:, None] - falls).clamp_min(1e-6))

    @torch.no_grad()
    def solved(self, rows: Dataset) -> tuple[list[Conditioned], float]:
        """Return the posterior of each logit, and the rows' approximate leave-one-out log probability."""
        embedding, prior = self._embedding(rows.x), self.prior
        gram = Gram(self.kernel, embedding, embedding)
        (precision, shift), _, mean, variance, _ = self._sweep(gram, rows, self._settled(gram, rows, _SWEEPS - 1))
        each = zip(prior.mean, (self.levels + shift / precision).T, 1 / precision.T, strict=True)
        processes = [Conditioned.on(Prior(prior.kernel, level), rows.x, values, noise) for level, values, noise in each]
        return processes, self._log_probabilities(rows, mean, variance).item()
