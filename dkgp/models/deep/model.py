"""A network and a GP on its features, as one module to train (Wilson, Hu, Salakhutdinov & Xing 2016)."""

import math
from typing import Any, Self

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import kernels
from dkgp._state import differentiating
from dkgp.gp.priors import LogPrior
from dkgp.gp.start import function_size
from dkgp.kernels.adaptation import adapt
from dkgp.kernels.summary import DataSummary, location_and_scale
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.models.deep import backbone
from dkgp.models.deep.heads import ExactHead, InducingHead, Moments
from dkgp.networks.inputs import require_finite

_WEIGHT_DECAY = 0.05
_FIRST_NOISE, _LEAST_NOISE = 0.1, 1e-6
_SAMPLE_ROWS = 512


class _GaussianMisfit(torch.autograd.Function):
    """The mean of −E log N(y; f, noise) over rows, for f as `Moments` gives it and targets in units of `unit`.

    Its scalars are Python's, since an operation on a tensor takes as long for one number as for a thousand. On a GPU
    reading them would make the host wait, so it is not used there.
    """

    @staticmethod
    def forward(ctx: Any, mean: Tensor, variance: Tensor, *others: Any) -> Tensor:
        *scalars, targets, weights, unit = others
        factor, shift, noise = (scalar.item() for scalar in scalars)
        noise, root = noise / unit**2 + _LEAST_NOISE, math.sqrt(factor)
        shares = torch.ones_like(mean) if weights is None else weights[None].to(mean, copy=True)
        shares.div_(2 * len(targets))
        errors = torch.add(targets - shift, mean, alpha=-root)
        pulls = shares * errors
        sums = torch.cat([shares, pulls, pulls * errors, pulls * mean, shares * variance]).sum(1)
        weight, pull, squares, overlap, spread = sums.tolist()
        misfit = (squares + factor * spread) / noise
        of_factor = (spread - overlap / (root or math.nan)) / noise
        of_shift, of_noise = -2 * pull / noise, (weight - misfit) / noise / unit**2
        slopes = scalars[0].new_tensor([of_factor, of_shift, of_noise])
        ctx.parts = pulls.mul_(-2 * root / noise), shares.mul_(factor / noise), slopes
        return scalars[0].new_tensor(misfit + weight * math.log(2 * math.pi * noise * unit**2))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_mean, of_variance, slopes = (part * grad for part in ctx.parts)
        return of_mean, of_variance, slopes[0], slopes[1:2], slopes[2], None, None, None


class DeepKernelGP(nn.Module):
    """The module that deep kernel estimators train. Build one with `for_data`, and fit it with `dkgp.train`.

    A batch is `(x, y)`, optionally followed by weights and known noise variances. x goes to the network as it is.

    Args:
        network: Maps a batch to features.
        head: The GP on those, exact on each batch or an SVGP. Its `kernel` is the base kernel.
        likelihood: The likelihood.
        levels: Where the latent functions' constant means start, `(n_latent,)`.
        n_rows: The number of rows in the whole data.

    Attributes:
        rotate: Whether to train with SOAP, which is Adam in the eigenbases of the network's matrices. That takes
            fewer, dearer steps.
        head_pace: How many times larger the GP's steps are than the network's. Its few parameters have far to go.
    """

    warm_up = 50
    rotate = False
    head_pace = 2.5
    sizes: Tensor

    def __init__(
        self, network: nn.Module, head: ExactHead | InducingHead, likelihood: Likelihood, levels: Tensor, n_rows: int
    ) -> None:
        super().__init__()
        self.network, self.head, self.likelihood, self.n_rows = network, head, likelihood, n_rows
        self._levels, self.shifts = levels, nn.Parameter(torch.zeros_like(levels))
        sizes = levels.new_full(levels.shape, head.unit)
        sizes[likelihood.n_shown :] = 1  # the logarithm of a noise variance has no units
        self.register_buffer("sizes", sizes)
        self._anchors: tuple[Tensor, ...] = ()
        self._log_prior = LogPrior([], [head.kernel], levels) if any(head.kernel.named_priors()) else None

    @classmethod
    @differentiating()
    def for_data(
        cls,
        network: nn.Module,
        x: Tensor,
        y: Tensor,
        weights: Tensor | None = None,
        noise_variance: Tensor | None = None,
        *,
        kernel: gpytorch.kernels.Kernel | None = None,
        likelihood: Likelihood | None = None,
        n_inducing: int | None = 128,
        n_rows: int | None = None,
    ) -> Self:
        """Build a model whose starting values suit the rows, which should be in random order.

        Args:
            network: Maps a batch to features. It is trained in place.
            x: What the network takes.
            y: Targets `(n,)`; class indices for a classifier.
            weights: Row weights `(n,)`.
            noise_variance: The rows' known noise variances, for a Gaussian likelihood.
            kernel: The base kernel; Matérn-5/2 with one lengthscale by default. It is copied.
            likelihood: One of `dkgp.likelihoods`; Gaussian by default. It is copied.
            n_inducing: How many inducing points the SVGP learns. `None` trains on each batch's exact evidence.
            n_rows: The number of rows in the whole data, if these are a sample.
        """
        y = y.double()
        weights = torch.ones_like(y) if weights is None else weights
        likelihood, levels, unit = _scales((likelihood or Gaussian()).copy().to(y), y, weights, noise_variance)
        if n_inducing is None and not likelihood.is_gaussian:
            raise ValueError(
                f"The exact evidence needs Gaussian noise, not {type(likelihood).__name__}. Set n_inducing."
            )
        sample = slice(max(_SAMPLE_ROWS, n_inducing or 0))
        backbone.set_mode(network, len(x) > 1)
        with torch.no_grad():  # in batches like those of training, which batch norm tells from others
            pieces = x[sample].tensor_split(math.ceil(len(x[sample]) / 64))
            features = torch.cat([_as_rows(network(piece)) for piece in pieces])
        require_finite(features)
        described = DataSummary.of(features.double(), y[sample], weights[sample])
        base = adapt(kernel or default_base(described.x), described, y.new_tensor(unit**2))[0]
        if n_inducing is None:
            head: Any = ExactHead(base, features, unit)
        else:
            head = InducingHead(base, features, unit, likelihood.n_latent, n_inducing)
        model = cls(network, head, likelihood, levels, n_rows or len(x))
        model._start(features, *(None if part is None else part[sample] for part in (x, y, weights, noise_variance)))
        return model.train()

    @torch.no_grad()
    def _start(self, features: Tensor, *sample: Any) -> None:
        _, y, weights, known = sample
        if isinstance(self.head, ExactHead):
            self._anchors = sample
            return
        level = self.levels.expand(len(y), -1)
        slope, curvature = self.likelihood.newton(Beliefs(y, level, torch.zeros_like(level), self._noise(y, known)))
        scale = weights[:, None] * self.sizes
        self.head.start(features, scale * slope, scale * self.sizes * curvature, self.n_rows / len(y))

    @property
    def levels(self) -> Tensor:
        """The latent functions' constant means."""
        return torch.addcmul(self._levels, self.sizes, self.shifts)

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode` as for any module. The network's frozen parts stay in evaluation mode."""
        self.training = mode
        backbone.set_mode(self.network, mode)
        return self

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimiser's groups: the network's weights, which decay, and the GP's parameters, which do not."""
        own = [self.shifts, *self.head.parameters(), *self.likelihood.parameters()]
        return [
            {"params": list(self.network.parameters()), "weight_decay": _WEIGHT_DECAY, "rotate": self.rotate},
            {"params": own, "pace": self.head_pace},
        ]

    def loss(self, x: Tensor, y: Tensor, weights: Tensor | None = None, noise_variance: Tensor | None = None) -> Tensor:
        """Return the loss per row: the batch's negative log evidence, or with inducing points the negative ELBO.

        Args:
            x: A batch of n inputs, as the network takes them.
            y: Targets `(n,)`; class indices for a classifier.
            weights: Row weights `(n,)`, which count as repeats.
            noise_variance: The rows' known noise variances `(n,)`, for a Gaussian likelihood.
        """
        features, y = _as_rows(self.network(x)), y.double()
        if isinstance(self.head, ExactHead):
            loss = self.head(features, *self._in_units(y, weights, noise_variance)) / len(y) + math.log(self.head.unit)
        elif self.likelihood.is_gaussian and noise_variance is None and y.is_cpu:
            loss = self._gaussian_loss(self.head(features), y, weights)
        else:
            found = self.head(features)
            fit = self.likelihood.expected_log_prob(Beliefs(y, *self._scaled(found), self._noise(y, noise_variance)))
            loss = found.twice_divergence / (2 * self.n_rows) - (fit if weights is None else weights * fit).mean()
        return loss if self._log_prior is None else loss - self._log_prior() / self.n_rows

    @torch.no_grad()
    def validation_loss(
        self, x: Tensor, y: Tensor, weights: Tensor | None = None, noise_variance: Tensor | None = None
    ) -> Tensor:
        """Return the loss of the mean on validation rows. Confidence is left out, since it is calibrated later.

        Args:
            x: A batch of n inputs, as the network takes them.
            y: Targets `(n,)`; class indices for a classifier.
            weights: Row weights `(n,)`, which count as repeats.
            noise_variance: The rows' known noise variances `(n,)`, for a Gaussian likelihood.
        """
        features, y = self.features(x), y.double()
        weights = torch.ones_like(y) if weights is None else weights
        if isinstance(self.head, ExactHead):
            known, *rows = self._anchors
            change = self.head.predict(torch.cat([self.features(known), features]), *self._in_units(*rows))
            mean = self.levels + self.sizes * change[:, None]
        else:
            mean = self.moments(features)[0]
        if not features.isfinite().all():
            return y.new_tensor(math.nan)
        return self.likelihood._misfit_for(y, mean, weights / weights.sum(), noise_variance)

    def features(self, x: Tensor) -> Tensor:
        """Return the network's features `(n, p)` of any number of rows `x`."""
        return backbone.in_chunks(lambda rows: _as_rows(self.network(rows)), x)

    def moments(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent means and variances `(n, c)` at `features` `(n, p)`. It needs inducing points."""
        return self._scaled(self.head(features))

    def _scaled(self, found: Moments) -> tuple[Tensor, Tensor]:
        sizes = self.sizes * found.factor.sqrt()
        return torch.addcmul(self.levels, sizes, found.mean.T), sizes.square() * found.variance.T.clamp_min(1e-9)

    def _gaussian_loss(self, found: Moments, y: Tensor, weights: Tensor | None) -> Tensor:
        """Return the same negative ELBO in a third of the operations, for the usual case of one noise level."""
        unit = self.head.unit
        targets = (y - self._levels).div_(unit).to(found.mean)
        scalars = found.factor, self.shifts, self.likelihood.constant_variance
        loss = _GaussianMisfit.apply(found.mean, found.variance, *scalars, targets, weights, unit)
        return loss.add(found.twice_divergence, alpha=0.5 / self.n_rows)

    def _noise(self, y: Tensor, known: Tensor | None) -> Tensor | None:
        if self.likelihood._reads_records:
            return known
        noise = self.likelihood.noise(y[:, None]) if known is None else known
        return None if noise is None else noise + _LEAST_NOISE * self.head.unit**2

    def _in_units(self, y: Tensor, weights: Tensor | None, known: Tensor | None = None) -> tuple[Tensor, Tensor]:
        noise = self._noise(y, known)
        assert noise is not None
        return (y - self.levels) / self.sizes, (noise if weights is None else noise / weights) / self.sizes.square()


def default_base(features: Tensor) -> kernels.Matern:
    """Return a Matérn kernel whose one lengthscale is the features' spread."""
    return kernels.Matern(lengthscale=features.var(0, correction=0).sum().sqrt().item() or 1.0)


def _scales(
    likelihood: Likelihood, y: Tensor, weights: Tensor, known: Tensor | None
) -> tuple[Likelihood, Tensor, float]:
    """Return the likelihood with its open parameters started, the functions' levels, and their typical size."""
    likelihood.check(y)
    unit = function_size(likelihood, y, weights, known)
    if likelihood.is_classifier:
        return likelihood, likelihood.base_rates(y, weights), unit
    targets = likelihood._stand_in_for(None, y, weights, known)[0]
    center, noise = location_and_scale(targets, weights)[0], _FIRST_NOISE * unit**2
    if likelihood.is_gaussian and likelihood.is_learned:
        likelihood = Gaussian(noise, learned=True).to(y.device)
    likelihood.start(y.new_tensor(noise))
    further = [level for level, _ in likelihood.further_latents(y.new_tensor(noise))]
    return likelihood, torch.stack([center, *further]), unit


def _as_rows(output: Tensor) -> Tensor:
    rows = output if output.ndim == 2 else output.reshape(len(output), -1)
    return rows if rows.dtype == torch.float64 else rows.float()
