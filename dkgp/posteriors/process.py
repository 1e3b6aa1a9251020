"""Immutable Gaussian processes: a prior, and the posteriors that conditioning gives."""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any, Self

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.kernels.evaluation import cross, diagonal, fill_lower
from dkgp.kernels.stationary import is_radial
from dkgp.posteriors.cavity import cavity, observation_places, places

# The noise's least share of the prior variance. Only an exact solver can pass exactly through every row.
LEAST_NOISE = 1e-11
# Beyond this many rows, those added to an approximate process are folded into the approximation.
_MOST_EXACT_ADDITIONS = 1024
# The largest residual, relative to the targets, with which a saved solution counts as solving its system.
_SAME_SOLUTION = 1e-5


class Process(ABC):
    """A Gaussian process with one output. Points are `(..., m, d)`."""

    @abstractmethod
    def mean(self, x: Tensor) -> Tensor:
        """Return the mean `(..., m)` at x."""

    @abstractmethod
    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance at x, which broadcast to `(..., m)`."""

    @abstractmethod
    def covariance(self, known: Tensor, query: Tensor) -> Tensor:
        """Return the covariance `(..., n, m)` between n points `known` and m points `query`."""

    @abstractmethod
    def term_moments(self, term: gpytorch.kernels.Kernel, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance at x of the zero-mean function f_t for one `term` of the prior's kernel."""

    @abstractmethod
    def term_covariance(self, term: gpytorch.kernels.Kernel, known: Tensor, query: Tensor) -> Tensor:
        """Return the covariance `(..., n, m)` between the whole function at `known` and a term's f_t at `query`."""

    @abstractmethod
    def _to_state(self) -> dict[str, Any]:
        """Return the saved fields. They are the constructor's arguments, unless the class has a `_from_state`."""


class Prior(Process):
    """A GP prior. It keeps frozen copies of its arguments.

    Args:
        kernel: The covariance function.
        mean: The mean function.
    """

    @torch.inference_mode(False)
    def __init__(self, kernel: gpytorch.kernels.Kernel, mean: gpytorch.means.Mean) -> None:
        self.kernel, self.mean_function = (copy.deepcopy(part).eval().requires_grad_(False) for part in (kernel, mean))

    def mean(self, x: Tensor) -> Tensor:
        return self.mean_function(x)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        flat = is_radial(self.kernel)  # a search makes many small predictions, whose time goes by the operations
        return self.mean(x), self.kernel.variance.expand(x.shape[:-1]) if flat else diagonal(self.kernel, x)

    def covariance(self, known: Tensor, query: Tensor) -> Tensor:
        return cross(self.kernel, known, query)

    def term_moments(self, term: gpytorch.kernels.Kernel, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.new_zeros(x.shape[:-1]), diagonal(term, x)

    def term_covariance(self, term: gpytorch.kernels.Kernel, known: Tensor, query: Tensor) -> Tensor:
        return cross(term, known, query)

    def _to_state(self) -> dict[str, Any]:
        return {"kernel": self.kernel, "mean": self.mean_function}


class Updated(Process):
    """A parent process, updated through what is known of its values at some points.

    Attributes:
        parent: The process before the update.
        points: Those points P, `(..., n, d)`: training inputs or inducing points.
    """

    parent: Process
    points: Tensor

    @property
    def batch_shape(self) -> torch.Size:
        """The leading dimensions that conditioning has added."""
        return torch.Size()

    @property
    def size(self) -> int:
        """The number of points whose covariance with x a prediction needs, over this update and earlier ones."""
        return self.points.shape[-2] + (self.parent.size if isinstance(self.parent, Updated) else 0)

    @property
    def known_inputs(self) -> Tensor:
        """Points `(n, d)` where the data is; those of the first batch entry if there are several."""
        if isinstance(self.parent, Updated):
            return self.parent.known_inputs
        return self.points.detach().reshape(-1, *self.points.shape[-2:])[0]

    @abstractmethod
    def joint(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean and variance `(..., m)`, and a symmetric covariance `(..., m, m)` with that diagonal."""

    def condition(self, x: Tensor, y: Tensor, noise: Tensor) -> "Updated":
        """Return the process after observing y `(..., k)` at x `(..., k, d)`, with Gaussian `noise` variances."""
        return self.absorb(x, y, noise) if self.is_bulk(x, y, noise) else Conditioned.on(self, x, y, noise)

    def is_bulk(self, x: Tensor, y: Tensor, noise: Tensor) -> bool:
        """Return whether rows are too many to add exactly, and have no gradient and no batch but the process's own."""
        own = x.ndim == self.points.ndim > max(y.ndim, noise.ndim)
        plain = own and not any(part.requires_grad for part in (x, y, noise))
        return plain and x.shape[-2] * x.shape[:-2].numel() ** 0.25 > _MOST_EXACT_ADDITIONS

    def absorb(self, x: Tensor, y: Tensor, noise: Tensor) -> "Updated":
        """Condition on many rows with no batch, within the process's own approximation if it has one."""
        return Conditioned.on(self, x, y, noise)

    def left_out(self, x: Tensor, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance `(n,)` at rows that it is conditioned on, each without its own observation.

        Args:
            x: The rows' inputs `(n, d)`: any of them, in any order.
            y: The values that were observed there, `(n,)`.
            noise: Their Gaussian noise variances, `(n,)`.
        """
        return cavity(*self.moments(x), y, noise, prior_of(self).moments(x)[1])

    def added_noise(self, x: Tensor, y: Tensor, noise: Tensor) -> Tensor:
        """Return the `noise` to give `left_out` for rows that `condition` has added, if they count otherwise."""
        return noise

    def influence(self, known: Tensor, x: Tensor) -> Tensor:
        """Return how far the values at k points move `(k, n)`, for each unit that a row at x moves its own."""
        return self.covariance(known, x) / self.moments(x)[1]

    @abstractmethod
    def solved_again(self) -> "Updated":
        """Return the same process, with whatever a file kept of its solve recomputed from the present kernel."""


class Dense(Updated):
    """An update in which every prediction draws on all the points.

    Its mean is `parent mean + k(x, P) α`, and its covariance is the parent's less a reduction. Subclasses differ only
    in how they apply an inverse to k(P, x).

    Attributes:
        alpha: The weights α, `(..., n, 1)`.
    """

    alpha: Tensor

    @abstractmethod
    def solve(self, rhs: Tensor) -> Tensor:
        """Apply the inverse that turns covariances with P, `rhs` `(..., n, k)`, into weights on the values at P."""

    @abstractmethod
    def reduction(self, covariance: Tensor, prior_variance: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return pairs (a, b), from `covariance` = k(P, x), such that the update lowers it by Σ a(x)ᵀ b(x′)."""

    @abstractmethod
    def disturbance(self, normal: Tensor, transposed: bool = False) -> Tensor:
        """Map standard normal columns `(..., n, k)` to errors of the values at P, or apply the transpose."""

    def smoothing_weights(self, values: Tensor) -> Tensor:
        """Return α for other residuals, which are those of functions with these `values` `(..., n, k)` at P."""
        return self.solve(values)

    @property
    def batch_shape(self) -> torch.Size:
        return self.alpha.shape[:-2]

    def mean(self, x: Tensor) -> Tensor:
        return self.parent.mean(x) + self._shift(self.parent.covariance(self.points, x))

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._moments(x)[:2]

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, variance, pairs = self._moments(x)
        covariance = self.parent.covariance(x, x)
        for a, b in pairs:
            covariance = covariance - a.mT @ b
        return mean, variance, with_diagonal(covariance, variance)

    def covariance(self, known: Tensor, query: Tensor) -> Tensor:
        covariance = self.parent.covariance(known, query)
        for (a, _), (_, b) in zip(self._moments(known)[2], self._moments(query)[2], strict=True):
            covariance = covariance - a.mT @ b
        return covariance

    def term_moments(self, term: gpytorch.kernels.Kernel, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._term_moments(term, x)[:2]

    def term_covariance(self, term: gpytorch.kernels.Kernel, known: Tensor, query: Tensor) -> Tensor:
        covariance = self.parent.term_covariance(term, known, query)
        for (a, _), (_, b) in zip(self._moments(known)[2], self._term_moments(term, query)[2], strict=True):
            covariance = covariance - a.mT @ b
        return covariance

    def _shift(self, covariance: Tensor) -> Tensor:
        return (self.alpha.mT @ covariance)[..., 0, :]

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]:
        return self.updated(*self.parent.moments(x), self.parent.covariance(self.points, x))

    def _term_moments(
        self, term: gpytorch.kernels.Kernel, x: Tensor
    ) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]:
        return self.updated(*self.parent.term_moments(term, x), self.parent.term_covariance(term, self.points, x))

    def updated(
        self, mean: Tensor, prior: Tensor, covariance: Tensor
    ) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]:
        """Update the mean and the `prior` variance of anything that has this covariance with the values at P."""
        pairs = self.reduction(covariance, prior)
        return mean + self._shift(covariance), floored(prior - sum((a * b).sum(-2) for a, b in pairs), prior), pairs


class Conditioned(Dense):
    """Exact conditioning on noisy values, through a Cholesky factor of C = covariance + diag(noise + jitter).

    Args:
        parent: The process before.
        x: The observed points, `(..., n, d)`.
        y: The observed values, `(..., n)`.
        noise: Their noise variances, `(..., n)`.
        jitter: What the factorisation added to those, `(..., n)`.
        factor: The Cholesky factor of C. `on` computes it.
    """

    def __init__(
        self, parent: Process, x: Tensor, y: Tensor, noise: Tensor, jitter: Tensor, factor: linalg.Factor
    ) -> None:
        self.parent, self.points, self.y, self.noise, self.jitter, self.factor = parent, x, y, noise, jitter, factor
        self.whitened = factor.solve((y - parent.mean(x))[..., None])
        self.alpha = factor.solve_transposed(self.whitened)

    @classmethod
    def on(
        cls, parent: Process, x: Tensor, y: Tensor, noise: Tensor, jitter: Tensor | None = None, **options: bool
    ) -> Self:
        """Factorise and condition. A jitter that is given is added from the start. Options go to `linalg.cholesky`."""
        jitter = torch.zeros_like(noise) if jitter is None else jitter
        added = noise + jitter
        if isinstance(parent, Prior) and x.ndim == 2 and added.ndim == 1 and not x.requires_grad:

            def fill(out: Tensor) -> None:
                fill_lower(parent.kernel, x, out)
                out.diagonal().add_(added)

            lower = x.new_empty(len(x), len(x))
            more = linalg.factorize_in_place(fill, lower, **options)
        else:
            matrix = parent.covariance(x, x) + torch.diag_embed(added)
            lower, more = linalg.cholesky(matrix, _scale(parent, x, added), **options)
        return cls(parent, x.clone(), y.clone(), noise.clone(), jitter + more, linalg.Factor(lower))

    def solve(self, rhs: Tensor) -> Tensor:
        return self.factor.solve_transposed(self.factor.solve(rhs))

    def reduction(self, covariance: Tensor, prior_variance: Tensor) -> list[tuple[Tensor, Tensor]]:
        whitened = self.factor.solve(covariance)
        return [(whitened, whitened)]

    def disturbance(self, normal: Tensor, transposed: bool = False) -> Tensor:
        return (self.noise + self.jitter).sqrt()[..., None] * normal

    def condition(self, x: Tensor, y: Tensor, noise: Tensor) -> Updated:
        """Return the process after observing more rows, by extending the Cholesky factor."""
        points = linalg.concatenate([self.points, x], -2, core=2)
        values, noises = (linalg.concatenate(pair, -1, core=1) for pair in ((self.y, y), (self.noise, noise)))
        if isinstance(self.parent, Updated) and self.parent.is_bulk(points, values, noises):
            return self.parent.absorb(points, values, noises)
        below = self.factor.solve(self.parent.covariance(self.points, x)).mT
        prior = self.parent.covariance(x, x) + torch.diag_embed(noise)
        corner, jitter = linalg.cholesky(prior - below @ below.mT, _scale(self.parent, x, noise))
        jitters = linalg.concatenate([self.jitter, jitter], -1, core=1)
        return Conditioned(self.parent, points, values, noises, jitters, self.factor.extend(below, corner))

    def left_out(self, x: Tensor, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Take each row out of this update if it has it, and otherwise out of the parent."""
        index, mean, variance = self._places(x, y, noise), torch.empty_like(y), torch.empty_like(y)
        if (own := index >= 0).any():
            mean[own], variance[own] = self.without(index[own])[:2]
        if not own.all():
            mean[~own], variance[~own] = self._without_others(x[~own], y[~own], noise[~own])
        return mean, variance

    def without(self, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Predict the points at an `index` from the others (Rasmussen & Williams 2006, eq. 5.12).

        Returns:
            The means, the variances of the values, and those of the observations.
        """
        columns = self.y.new_zeros(self.points.shape[-2], len(index)).scatter_(0, index[None], 1)
        total = 1 / self.factor.solve(columns).square().sum(-2)
        variance = floored(total - self.noise[..., index] - self.jitter[..., index], total)
        return self.y[..., index] - self.alpha[..., index, 0] * total, variance, total

    def _places(self, x: Tensor, y: Tensor, noise: Tensor) -> Tensor:
        floor = 0 if isinstance(self.parent, Updated) else self.noise.min()  # a solver may have raised the noise
        return observation_places((x, y, noise.clamp_min(floor)), (self.points, self.y, self.noise))

    def _without_others(self, x: Tensor, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Leave out rows that are none of this update's observations."""
        (mean, variance, ((seen, _),)), parent = self._moments(x), self.parent
        if not isinstance(parent, Updated):  # a row was merged with its copies, or else never used
            noise = noise.where(places(x, self.points) >= 0, math.inf)
            return cavity(mean, variance, y, noise, parent.moments(x)[1])
        # Without a row, the parent is shifted and less sure along one function. This update observes its multiple.
        (before, narrow), (after, wide) = parent.moments(x), parent.left_out(x, y, noise)
        reach, gained = self.factor.solve(parent.influence(self.points, x)), (wide - narrow).clamp_min(0)
        shrink, share = 1 + gained * reach.square().sum(0), 1 - (reach * seen).sum(0)
        multiple = (after - before + gained * (self.whitened[:, 0] @ reach)) / shrink
        return mean + share * multiple, variance + share.square() * gained / shrink

    def added_noise(self, x: Tensor, y: Tensor, noise: Tensor) -> Tensor:
        if not isinstance(self.parent, Updated):
            return noise
        return noise.where(self._places(x, y, noise) >= 0, self.parent.added_noise(x, y, noise))

    def solved_again(self) -> Updated:
        if not isinstance(self.parent, Updated):
            return self  # loading has done so
        return self.restored(self.parent.solved_again(), self.points, self.y, self.noise, self.jitter, None)

    def _to_state(self) -> dict[str, Any]:
        rows = {"x": self.points, "y": self.y, "noise": self.noise}
        return {"parent": self.parent, "jitter": self.jitter, "alpha": self.alpha} | rows

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        try:
            return cls.restored(**state)
        except torch.linalg.LinAlgError:  # the parent's saved factor may not suit a network that now rounds otherwise
            if not isinstance(parent := state["parent"], Updated):
                raise
            state["parent"] = parent.solved_again()
            return cls.restored(**state)

    @classmethod
    def restored(
        cls, parent: Process, x: Tensor, y: Tensor, noise: Tensor, jitter: Tensor, alpha: Tensor | None
    ) -> Self:
        """Factorise a saved system again, perhaps with other arithmetic than that which solved it.

        The saved jitter is raised only by what rounding needs. The saved α is kept if it still solves the system,
        since in an ill-conditioned one a new solution would move the means.
        """
        count = x.shape[-2]
        if {y.shape[-1], noise.shape[-1], jitter.shape[-1]} != {count}:
            raise ValueError(f"the targets and noise variances are not those of {count:,} rows")
        matrices = math.prod(linalg.broadcast(x.shape[:-2], noise.shape[:-1], jitter.shape[:-1]))
        size = 8 * count**2 * (1 if isinstance(parent, Prior) and matrices == 1 else 3 * matrices)
        linalg.require_memory(size, x.device, f"An exact GP on {count:,} rows", "Open it on a machine with more.")
        process = cls.on(parent, x, y, noise, jitter, finely=True)
        if alpha is not None:
            lower, centered = process.factor.corner, (y - parent.mean(x))[..., None]
            if (lower @ (lower.mT @ alpha) - centered).abs().max() <= _SAME_SOLUTION * centered.abs().max():
                process.alpha = alpha.view_as(process.alpha)
        return process


def prior_of(process: Process) -> Prior:
    """Return the prior beneath any updates of a process."""
    return process if isinstance(process, Prior) else prior_of(process.parent)  # type: ignore[attr-defined]


def _scale(process: Process, x: Tensor, noise: Tensor) -> Tensor:
    """Return the prior variances plus the noise, to which rounding errors are proportional."""
    return diagonal(prior_of(process).kernel, x.detach()) + noise


def with_diagonal(covariance: Tensor, variance: Tensor) -> Tensor:
    """Return a `covariance` made exactly symmetric, with that `variance` on its diagonal."""
    covariance = (covariance + covariance.mT).div_(2)
    covariance.diagonal(dim1=-2, dim2=-1).copy_(variance)
    return covariance


def floored(variance: Tensor, before: Tensor) -> Tensor:
    """Return a `variance` that was subtracted from `before`, kept above the rounding error of that subtraction."""
    limits = torch.finfo(variance.dtype)
    return torch.maximum(variance, limits.eps * before.detach() + limits.tiny)
