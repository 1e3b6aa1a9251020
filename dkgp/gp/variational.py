"""SVGP, the sparse variational GP for any likelihood (Hensman et al. 2013; Adam, Chang, Khan & Solin 2021).

The whitened weights of each latent function have precision I + gram, and mean (I + gram)⁻¹ shift. Those two
statistics take natural-gradient steps, which for Gaussian noise reach the optimum at once. Only the
hyperparameters are left to Adam.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset, sharded
from dkgp.data.stream import Batches
from dkgp.gp.priors import LogPrior
from dkgp.kernels.adaptation import WeakPrior
from dkgp.kernels.evaluation import cross, diagonal
from dkgp.kernels.periodic import cycles_over
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.inducing import ROWS_AT_ONCE, Inducing, factor_at
from dkgp.posteriors.process import LEAST_NOISE, Prior
from dkgp.runtime import Budget

# Relative jitter while hyperparameters move, so that the loss stays smooth in them.
_TRAINING_JITTER = 1e-7
_LEAST_SHARE = 0.1
MOST_PASSES = 60
_CALIBRATION_ROWS = 4096
_TOLERANCE = 1e-3
# Adam's step in a period shifts the last cycle by the learning rate over this.
_PERIOD_CAUTION = 5.0
# A step's graph holds at least this many matrices of the inducing points by the points and the batch.
_STEP_COPIES = 6

Guess = Callable[[Tensor], tuple[Tensor, Tensor]]


class Sites(NamedTuple):
    """What the data adds to the weights' precision `(c, m, m)` and to their shift `(c, m)`."""

    gram: Tensor
    shift: Tensor

    def toward(self, target: "Sites", share: float) -> "Sites":
        """Take a natural-gradient step that share of the way to the target."""
        return Sites(*(torch.lerp(mine, theirs, share) for mine, theirs in zip(self, target, strict=True)))


class Weights(NamedTuple):
    """The whitened weights' Gaussian: its precision's root and its covariance `(c, m, m)`, and its mean `(c, m)`."""

    root: Tensor
    covariance: Tensor
    mean: Tensor

    @classmethod
    def of(cls, sites: Sites) -> "Weights":
        """Return the distribution that the sites give."""
        identity = torch.eye(sites.gram.shape[-1], dtype=sites.gram.dtype, device=sites.gram.device)
        root = linalg.cholesky(sites.gram + identity)[0].contiguous()
        covariance = root.clone()
        for matrix in covariance:
            linalg.invert_in_place(matrix)
        return cls(root, covariance, (covariance @ sites.shift[..., None])[..., 0])

    @property
    def divergence(self) -> Tensor:
        """The KL divergence from the prior."""
        trace = self.covariance.diagonal(dim1=-2, dim2=-1).sum() + self.mean.square().sum() - self.mean.numel()
        return trace / 2 + self.root.diagonal(dim1=-2, dim2=-1).log().sum()

    def divergence_from(self, sites: Sites) -> Tensor:
        """Return the KL divergence from the distribution that other sites give."""
        other = Weights.of(sites)
        gap = self.mean - other.mean
        moment = self.covariance + gap[..., None] * gap[:, None]
        trace = (sites.gram * moment).sum() + moment.diagonal(dim1=-2, dim2=-1).sum() - gap.numel()
        return trace / 2 + (self.root.diagonal(dim1=-2, dim2=-1) / other.root.diagonal(dim1=-2, dim2=-1)).log().sum()


def require_sites(
    functions: int, points: int, rows: int, device: torch.device, copies: int = 1, shared: int = 2
) -> None:
    """Refuse latent functions on inducing points, if their work on that many rows at once cannot fit.

    Each function needs `copies` matrices of `points` by `points + rows`, and all together need `shared` more.
    """
    what = f"Variational inference with {points:,} inducing points"
    what += f" for each of {functions:,} classes" * (functions > 1) + f", on {rows:,} rows at once," * (rows > 0)
    remedy = "Lower n_inducing or batch_size, or pass fewer inducing_points."
    remedy += " Or merge rare classes." * (functions > 1)
    linalg.require_memory(8 * (copies * functions + shared) * points * (points + rows), device, what, remedy)


def calibration_stride(rows: int) -> int:
    """Return k, where a classifier calibrates on every k-th row."""
    return 1 + rows // _CALIBRATION_ROWS


class Latents(torch.nn.Module):
    """c latent functions that share a kernel and inducing points. Their means are not trained."""

    points: Tensor
    lower: Tensor
    gram: Tensor
    shift: Tensor

    def __init__(self, kernel: gpytorch.kernels.Kernel, means: Sequence[gpytorch.means.Mean], points: Tensor) -> None:
        super().__init__()
        self.kernel, self.means = kernel, torch.nn.ModuleList(means).requires_grad_(False)
        size = len(points)
        require_sites(len(means), size, 0, points.device)
        self.register_buffer("points", points)
        self.register_buffer("lower", self.training_factor().detach())
        self.register_buffer("gram", points.new_zeros(len(means), size, size))
        self.register_buffer("shift", points.new_zeros(len(means), size))

    @property
    def sites(self) -> Sites:
        """The current sites."""
        return Sites(self.gram, self.shift)

    @property
    def least_noise(self) -> Tensor:
        """The least noise variance that a row may have."""
        return LEAST_NOISE * self.lower[0].square().sum()

    def keep(self, sites: Sites) -> None:
        """Replace the sites."""
        self.gram, self.shift = sites

    def training_factor(self) -> Tensor:
        """Return the differentiable Cholesky factor of the kernel at the inducing points."""
        matrix = cross(self.kernel, self.points, self.points)
        return linalg.cholesky(matrix + torch.diag(_TRAINING_JITTER * matrix.diagonal()))[0]

    @torch.no_grad()
    def move_to(self, lower: Tensor) -> None:
        """Whiten by a new factor, keeping what the data says about the function's values at the points."""
        change = torch.linalg.solve_triangular(self.lower, lower, upper=False)
        self.lower, self.gram, self.shift = lower.detach(), change.T @ self.gram @ change, self.shift @ change

    def features(self, x: Tensor, lower: Tensor) -> Tensor:
        """Return the whitened features φ(x) = L⁻¹ k(points, x), `(m, n)`."""
        return torch.linalg.solve_triangular(lower, cross(self.kernel, self.points, x), upper=False)

    def prior_mean(self, x: Tensor) -> Tensor:
        """Return the functions' prior means, `(n, c)`."""
        return torch.stack([mean(x) for mean in self.means], -1)

    def unexplained(self, x: Tensor, phi: Tensor) -> Tensor:
        """Return the prior variance `(n,)` that the inducing points miss."""
        prior = diagonal(self.kernel, x)
        return (prior - phi.square().sum(0)).clamp_min(0) + 1e-14 * prior

    def marginals(self, x: Tensor, phi: Tensor, held: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
        """Return the means and variances `(n, c)` of q(f). `held` equals φ, but may have another gradient."""
        require_sites(len(self.means), len(phi), len(x), x.device, copies=2)
        spread = weights.covariance @ held.detach()
        # The quadratic form and its gradient, from one product with the covariance.
        unknown = (spread * (2 * held - held.detach())).sum(-2).T
        return self.prior_mean(x) + (weights.mean @ held).T, self.unexplained(x, phi)[:, None] + unknown.clamp_min(0)

    @torch.no_grad()
    def target(self, x: Tensor, phi: Tensor, mean: Tensor, slope: Tensor, curvature: Tensor) -> Sites:
        """Return the sites of rows whose log likelihood has that slope and curvature `(n, c)` at that mean."""
        require_sites(len(self.means), len(phi), len(x), x.device)
        shift = (slope + curvature * (mean - self.prior_mean(x))).T @ phi.T
        return Sites((phi * curvature.T[:, None]) @ phi.T, shift)


class VariationalFit(NamedTuple):
    """A posterior, its ELBO, and whether further natural-gradient passes would have left that unchanged."""

    posterior: GPPosterior
    bound: float
    converged: bool


class VariationalGP(torch.nn.Module):
    """SVGP: latent functions on inducing points, seen through any likelihood.

    Build one with `dkgp.models.variational_gp`, and fit it with `dkgp.train(..., optimizer="adam")` on tensors
    or a `DataLoader`. A batch is `(x, y)`, optionally followed by weights and known noise variances.

    Args:
        latents: The groups of latent functions. Those of a group share a kernel and inducing points.
        likelihood: The likelihood.
        priors: Weak priors on the hyperparameters.
        n_rows: The number of rows in the whole data, by which a minibatch is scaled up.
    """

    def __init__(self, latents: Sequence[Latents], likelihood: Likelihood, priors: Sequence[WeakPrior], n_rows: int):
        super().__init__()
        self.groups = torch.nn.ModuleList(latents)
        self.likelihood, self.priors, self.n_rows = likelihood, priors, n_rows

    @property
    def latents(self) -> list[Latents]:
        """The groups of latent functions."""
        return list(self.groups)  # type: ignore[arg-type]

    @property
    def kernel(self) -> gpytorch.kernels.Kernel:
        """The prior covariance of the first latent functions."""
        return self.latents[0].kernel

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return Adam's groups. A period takes small steps, since a change in it adds up over all its cycles."""
        cycles = {raw: count for one in self.latents for raw, count in cycles_over(one.kernel, one.points).items()}
        periods = [{"params": [raw], "pace": 1 / max(1.0, _PERIOD_CAUTION * count)} for raw, count in cycles.items()]
        return [{"params": [one for one in self.parameters() if one not in cycles]}, *periods]

    def loss(self, x: Tensor, y: Tensor, weights: Tensor | None = None, noise_variance: Tensor | None = None) -> Tensor:
        """Return the negative ELBO per row, less the log priors. Each call also takes a natural-gradient step.

        The gradient holds the functions' values at the inducing points fixed, not their whitened weights,
        which makes it far less noisy where the data pins the function down.

        Args:
            x: Inputs `(n, d)`, in the caller's units.
            y: Targets `(n,)`; class indices for a classifier.
            weights: Row weights `(n,)`, which count as repeats.
            noise_variance: The rows' known noise variances `(n,)`, for a Gaussian likelihood.
        """
        x, y, weights, noise = batch = self._batch((x, y, weights, noise_variance))
        scale, divergence, phis, moments = self.n_rows / len(x), x.new_zeros(()), [], []
        for group in self.latents:
            require_sites(len(group.means), len(group.points), len(x), x.device, copies=2, shared=_STEP_COPIES)
            lower = group.training_factor()
            group.move_to(lower)
            q, phi = Weights.of(group.sites), group.features(x, lower)
            change = torch.linalg.solve_triangular(lower, lower.detach(), upper=False)  # I, with a gradient
            pull = q.covariance.sum(0) + q.mean.T @ q.mean
            pull.diagonal().sub_(len(q.mean))
            divergence = divergence + q.divergence + (pull * (change - change.detach())).sum()
            phis.append(phi.detach())
            moments.append(group.marginals(x, phi, change.T @ phi, q))
        beliefs = _joined(y, moments, noise)
        share = self.likelihood.damping * max(_LEAST_SHARE, 1 / (scale * batch.portion))
        for group, target in zip(self.latents, self._targets(x, phis, beliefs, scale * weights), strict=True):
            group.keep(group.sites.toward(target, min(1, share)))
        log_prior = LogPrior(self.priors, [group.kernel for group in self.latents], x).with_barrier()
        return (divergence - log_prior - scale * weights @ self.likelihood.expected_log_prob(beliefs)) / self.n_rows

    @torch.no_grad()
    def settle(
        self,
        data: Any,
        most_passes: int = MOST_PASSES,
        deadline: float = math.inf,
        *,
        guess: Guess | None = None,
        calibrate: bool = True,
    ) -> VariationalFit:
        """Make natural-gradient passes over all rows, with the hyperparameters fixed, until the ELBO stops rising.

        Args:
            data: Tensors as for `loss`, or a `DataLoader` of such batches.
            most_passes: The most passes over the data. One is always made, and Gaussian noise needs no more.
            deadline: The `time.perf_counter()` by which to end.
            guess: Gives latent means and variances `(n, c)` at rows. One more pass starts the steps from those,
                unless the noise is Gaussian.
            calibrate: Whether a classifier chooses the spread of its logits, by leaving out each row.

        Returns:
            A named tuple of the `posterior`, the ELBO as `bound`, and whether it `converged`.
        """
        data = Batches(data, lambda rows: linalg.blocks(rows, ROWS_AT_ONCE))
        for group in self.latents:
            group.move_to(factor_at(group.kernel, group.points))
        if self.likelihood.is_gaussian:
            found, bound, converged = *self._optimum(data), True
        else:
            found, bound, converged = self._ascend(data, most_passes, Budget(deadline), guess)
        processes = []
        for group, sites in zip(self.latents, found, strict=True):
            group.keep(sites)
            for mean, root, shift in zip(group.means, Weights.of(sites).root, sites.shift, strict=True):
                processes.append(Inducing(Prior(group.kernel, mean), group.points, group.lower, root, shift))
        if calibrate and self.likelihood.is_classifier:
            self._calibrate(data)
        return VariationalFit(GPPosterior(processes, self.likelihood), bound, converged)

    def _optimum(self, data: Batches) -> tuple[list[Sites], float]:
        """Return the best sites and their ELBO. For Gaussian noise one step reaches them, and gains a KL divergence."""
        start = [group.sites for group in self.latents]
        bound, best = self._pass(data, start)
        return best, bound + float(sum(Weights.of(a).divergence_from(b) for a, b in zip(start, best, strict=True)))

    def _ascend(
        self, data: Batches, most_passes: int, budget: Budget, guess: Guess | None
    ) -> tuple[list[Sites], float, bool]:
        """Return the best sites that damped steps find, their ELBO, and whether it had stopped rising."""
        trial, share = [group.sites for group in self.latents], self.likelihood.damping
        best, converged = None, False
        if guess is not None:
            trial = self._pass(data, trial, guess)[1]
        budget = budget.share()
        for made in range(1, most_passes + 1):
            bound, targets = self._pass(data, trial)
            if best is None or bound > best[0]:
                converged = best is not None and bound - best[0] < _TOLERANCE
                best = bound, trial, targets
            else:
                converged, share = best[0] - bound < _TOLERANCE or share < 0.1, share / 2
            if converged or budget.expired(within=budget.elapsed / made):
                break
            trial = [sites.toward(target, share) for sites, target in zip(best[1], best[2], strict=True)]
        assert best is not None
        return best[1], best[0], converged

    def posterior(self, *data: Any, distributed: bool = False) -> GPPosterior:
        """Return the posterior, after the natural-gradient passes of `settle`.

        Args:
            *data: Tensors `x, y, ...` as for `loss`, or one `DataLoader` of such batches.
            distributed: Whether the data is this rank's shard, and the posterior is given all the shards.
        """
        with sharded(distributed):
            return self.settle(data if isinstance(data[0], Tensor) else data[0]).posterior

    @torch.no_grad()
    def shortfall(self, x: Tensor, noise: Tensor | None) -> tuple[float, float, float]:
        """Measure, on a sample of rows, how much of the prior the inducing points miss.

        Args:
            x: Inputs `(n, d)`.
            noise: The rows' known noise variances `(n,)`, if any.

        Returns:
            The mean variance that the points miss, the mean prior variance, and the jitter that the noise gets.
        """
        group, sample = self.latents[0], x[:: 1 + len(x) // ROWS_AT_ONCE]
        missed = group.unexplained(sample, group.features(sample, group.lower)).mean()
        noise = self.likelihood.noise(sample) if noise is None else noise
        jitter = 0.0
        if noise is not None and self.likelihood.is_gaussian:
            jitter = (group.least_noise - noise.min()).clamp_min(0).item()
        return missed.item(), diagonal(group.kernel, sample).mean().item(), jitter

    def _calibrate(self, data: Batches) -> None:
        stride = calibration_stride(self.n_rows)
        sample = [torch.cat(parts) for parts in zip(*([t[::stride] for t in batch] for batch in data), strict=True)]
        (x, y, weights, _), (group,) = self._batch(sample).gather(), self.latents
        phi = group.features(x, group.lower)
        beliefs = _joined(y, [group.marginals(x, phi, phi, Weights.of(group.sites))], None)
        self.likelihood.calibrate(beliefs, weights, group.unexplained(x, phi))

    def _pass(self, data: Batches, sites: list[Sites], guess: Guess | None = None) -> tuple[float, list[Sites]]:
        """Return the ELBO at some sites, and where a whole natural-gradient step would take them."""
        qs = [Weights.of(one) for one in sites]
        bound, totals = sites[0].shift.new_zeros(()), [Sites(*map(torch.zeros_like, one)) for one in sites]
        for batch in data:
            x, y, weights, noise = self._batch(batch)
            phis = [group.features(x, group.lower) for group in self.latents]
            moments = (group.marginals(x, phi, phi, q) for group, phi, q in zip(self.latents, phis, qs, strict=True))
            beliefs = _joined(y, list(moments) if guess is None else [guess(x)], noise)
            bound = bound + weights @ self.likelihood.expected_log_prob(beliefs)
            for total, part in zip(totals, self._targets(x, phis, beliefs, weights), strict=True):
                total.gram.add_(part.gram), total.shift.add_(part.shift)
        data.reduce(bound, *(part for total in totals for part in total))
        # One shard's figure counts, since rounding must not send them different ways.
        return data.total(0.0 if data.shard else float(bound - sum(q.divergence for q in qs)))[0], totals

    @torch.no_grad()
    def _targets(self, x: Tensor, phis: list[Tensor], beliefs: Beliefs, weights: Tensor) -> Iterator[Sites]:
        slope, curvature = (weights[:, None] * part for part in self.likelihood.newton(beliefs))
        sizes = [len(group.means) for group in self.latents]
        columns = (part.split(sizes, 1) for part in (beliefs.mean, slope, curvature))
        for group, phi, *own in zip(self.latents, phis, *columns, strict=True):
            yield group.target(x, phi, *own)

    def _batch(self, batch: Sequence[Tensor | None]) -> Dataset:
        rows = read_batch(batch, self.latents[0].points[0])
        noise = self.likelihood.noise(rows.x) if rows.noise is None else rows.noise
        if noise is None or self.likelihood._reads_records:
            return rows
        return rows._replace(noise=noise.clamp_min(self.latents[0].least_noise))


def read_batch(batch: Sequence[Tensor | None], like: Tensor, images: bool = False) -> Dataset:
    """Check a batch `x, y`, with any weights and known noise variances, and give it the type and device of `like`.

    `like` has an entry for each column of x, or for each channel of `images`. Those keep their own type.
    """
    x, *others = (*batch, None, None)[:4]
    y, weights, noise = (None if part is None else part.to(like) for part in others)
    if x is None or y is None or y.shape != (len(x),) or not (images or x.shape[1:] == like.shape):
        shape = f"(n, {len(like)}{', height, width' if images else ''})"
        raise ValueError(f"A batch must start with x of shape {shape}, and y of shape (n,).")
    return Dataset(x.to(like.device if images else like), y, torch.ones_like(y) if weights is None else weights, noise)


def _joined(y: Tensor, moments: list[tuple[Tensor, Tensor]], noise: Tensor | None) -> Beliefs:
    means, variances = zip(*moments, strict=True)
    return Beliefs(y, torch.cat(means, 1), torch.cat(variances, 1), noise)
