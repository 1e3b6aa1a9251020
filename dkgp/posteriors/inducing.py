"""The posterior process of SGPR and SVGP, which knows the data only through m inducing points Z.

With L Lᵀ = k(Z, Z), the features φ(x) = L⁻¹ k(Z, x) have weights that are standard normal under the prior.
Rows with precisions β and targets r add Σ β φφᵀ to those weights' precision, and Σ β r φ to their shift.
"""

import copy
from typing import Any, Self

import gpytorch
import torch
from torch import Tensor

from dkgp import linalg
from dkgp.data import Dataset
from dkgp.kernels.evaluation import cross, diagonal, fill_lower
from dkgp.kernels.landmarks import choose_landmarks
from dkgp.posteriors.cavity import cavity
from dkgp.posteriors.process import LEAST_NOISE, Dense, Prior, floored

ROWS_AT_ONCE = 2048
_CANDIDATES_PER_POINT = 2.5
_PANEL = 384


def choose_points(
    kernel: gpytorch.kernels.Kernel, data: Dataset, count: int, generator: torch.Generator, enough: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Choose inducing points among a sample of the rows. Every rank gets the same ones.

    Args:
        kernel: The kernel whose variance the points should explain.
        data: The rows.
        count: The most points to choose.
        generator: The source of randomness.
        enough: Stop early once the mean variance that is left unexplained falls below this.

    Returns:
        The distinct points `(m, d)`, and the Cholesky factor `(m, m)` of their kernel matrix.
    """
    most = max(4096, int(_CANDIDATES_PER_POINT * count))
    x = data.sample(most).x
    size, candidates = min(count, len(x)), min(most, len(x))
    what = f"Choosing {size:,} inducing points"
    linalg.require_memory(8 * size * candidates, x.device, what, "Lower n_inducing.")

    def choose() -> tuple[Tensor, Tensor]:
        candidates = x[torch.randperm(len(x), generator=generator)[:most]]
        chosen = choose_landmarks(kernel, candidates, count, generator, enough)
        return candidates[chosen.index], chosen.lower.contiguous()

    return data.once(choose)


@torch.no_grad()
def factor_at(kernel: gpytorch.kernels.Kernel, points: Tensor) -> Tensor:
    """Return the Cholesky factor `(m, m)` of the kernel matrix of `points` `(m, d)`, with jitter only on need."""
    lower = points.new_empty(len(points), len(points))
    linalg.factorize_in_place(lambda out: fill_lower(kernel, points, out), lower)
    return lower


def project(kernel: gpytorch.kernels.Kernel, points: Tensor, lower: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the features φ `(m, n)` of rows x `(n, d)`, and the prior variance `(n,)` that they leave unexplained.

    `points` are the inducing points Z, and `lower` is their Cholesky factor L.
    """
    phi = torch.linalg.solve_triangular(lower, cross(kernel, points, x), upper=False)
    return phi, (diagonal(kernel, x) - phi.square().sum(0)).clamp_min(0)


def add_outer(total: Tensor, columns: Tensor) -> None:
    """Add `columns @ columns.T` to the lower triangle of `total`, at half the cost of the whole."""
    for rows in linalg.blocks(len(total), _PANEL):
        total[rows, : rows.stop].addmm_(columns[rows], columns[: rows.stop].T)


class Inducing(Dense):
    """A process whose whitened inducing values have precision R Rᵀ and mean (R Rᵀ)⁻¹ shift.

    Args:
        parent: The prior.
        points: The inducing points Z, `(m, d)`.
        lower: The Cholesky factor L of k(Z, Z), `(m, m)`.
        root: The Cholesky factor R of the precision, `(m, m)`.
        shift: The precision times the mean, `(m,)`.
    """

    parent: Prior
    # The factor by which the precision of each row of the fit was multiplied.
    trust = 1.0

    def __init__(self, parent: Prior, points: Tensor, lower: Tensor, root: Tensor, shift: Tensor) -> None:
        self.parent, self.points, self.shift = parent, points, shift
        self._lower, self._root = linalg.Factor(lower), linalg.Factor(root)
        self.whitened = self._root.solve(shift[..., None])
        self.alpha = self._lower.solve_transposed(self._root.solve_transposed(self.whitened))

    @classmethod
    def unobserved(cls, parent: Prior, points: Tensor, lower: Tensor) -> Self:
        """Return the process before any rows: the prior, as those points see it."""
        return cls(parent, points, lower, torch.eye(len(points)).to(lower), lower.new_zeros(len(points)))

    @property
    def root(self) -> Tensor:
        """The Cholesky factor R of the whitened values' precision."""
        return self._root.corner

    def with_weights(self, root: Tensor, shift: Tensor) -> "Inducing":
        """Return the process on the same points with another `root` and `shift`."""
        other = copy.copy(self)
        Inducing.__init__(other, self.parent, self.points, self._lower.corner, root, shift)
        return other

    def whiten(self, values: Tensor) -> Tensor:
        """Return L⁻¹ `values`, for values `(m, k)` at the points."""
        return self._lower.solve(values)

    def features(self, x: Tensor) -> Tensor:
        """Return φ `(m, n)` at rows x `(n, d)`."""
        return self.whiten(self.parent.covariance(self.points, x))

    def unexplained(self, x: Tensor) -> Tensor:
        """Return the prior variance `(n,)` that the points miss at rows x `(n, d)`."""
        return project(self.parent.kernel, self.points, self._lower.corner, x)[1]

    def solve(self, rhs: Tensor) -> Tensor:
        return self._lower.solve_transposed(self._lower.solve(rhs))

    def smoothed(self, values: Tensor) -> Tensor:
        """Return the whitened values' means `(m, k)`, had the rows observed functions with these `values` at Z."""
        white = self.whiten(values)
        return white - self._root.solve_transposed(self._root.solve(white))

    def smoothing_weights(self, values: Tensor) -> Tensor:
        return self._lower.solve_transposed(self.smoothed(values))

    def pulled(self, pull: Tensor) -> Tensor:
        """Return the α `(m, k)` of rows that add `pull` to the whitened values' precision times their mean."""
        return self._lower.solve_transposed(self._root.solve_transposed(self._root.solve(pull)))

    def pull_of(self, values: Tensor) -> Tensor:
        """Return the rows' pull `(m, k)`, had they observed the functions that interpolate `values` at Z."""
        white = self.whiten(values)
        return self.root @ (self.root.T @ white) - white

    def left_out(self, x: Tensor, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Take out each row, which had a hold only on the part of its value that the points explain."""
        (mean, prior), covariance = self.parent.moments(x), self.parent.covariance(self.points, x)
        explained, unknown = (a.square().sum(0) for a, _ in self.reduction(covariance, prior))
        noise = noise.clamp_min(LEAST_NOISE * prior) / self.trust
        mean, unknown = cavity(mean + self._shift(covariance), unknown, y, noise, explained)
        return mean, floored((prior - explained).clamp_min(0) + unknown, prior)

    def added_noise(self, x: Tensor, y: Tensor, noise: Tensor) -> Tensor:
        return self.trust * (noise + self.unexplained(x))

    def influence(self, known: Tensor, x: Tensor) -> Tensor:
        a, b = (self._root.solve(self.features(one)) for one in (known, x))
        return a.T @ b / b.square().sum(0).clamp_min(torch.finfo(b.dtype).tiny)

    def reduction(self, covariance: Tensor, prior_variance: Tensor) -> list[tuple[Tensor, Tensor]]:
        phi = self._lower.solve(covariance)
        unknown = self._root.solve(phi)
        return [(phi, phi), (unknown, -unknown)]

    def disturbance(self, normal: Tensor, transposed: bool = False) -> Tensor:
        lower = self._lower.corner
        return self._root.solve(lower.mT @ normal) if transposed else lower @ self._root.solve_transposed(normal)

    def absorb(self, x: Tensor, y: Tensor, noise: Tensor) -> "Inducing":
        precision, shift, lower = self._root.corner @ self._root.corner.T, self.shift.clone(), self._lower.corner
        for part in linalg.blocks(len(x), ROWS_AT_ONCE):
            phi, unexplained = project(self.parent.kernel, self.points, lower, x[part])
            # These rows had no say in the points, so what the points miss of them must count as noise.
            scale = (noise[part] + unexplained + 1e-10 * phi.square().sum(0)).rsqrt()
            add_outer(precision, phi.mul_(scale))
            shift += phi @ (scale * (y[part] - self.parent.mean(x[part])))
        return Inducing(self.parent, self.points, lower, root_of(precision), shift)

    def solved_again(self) -> "Inducing":
        if self.points.ndim > 2:  # a deep kernel process's draws, whose rows are saved
            return self
        return Inducing(
            self.parent, self.points, factor_at(self.parent.kernel, self.points), self._root.corner, self.shift
        )

    def _to_state(self) -> dict[str, Any]:
        """Return the saved fields, with the two triangular factors packed into one square."""
        lower, root = self._lower.corner, self._root.corner
        packed = {"triangles": lower + root.mT.triu(1), "root_diagonal": root.diagonal(dim1=-2, dim2=-1)}
        return {"parent": self.parent, "points": self.points, "shift": self.shift} | packed

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        lower, root = state["triangles"].tril(), state["triangles"].mT.tril().contiguous()
        root.diagonal(dim1=-2, dim2=-1).copy_(state["root_diagonal"])
        return cls(state["parent"], state["points"], lower, root, state["shift"])


def root_of(precision: Tensor, plus: float = 0.0) -> Tensor:
    """Return the Cholesky factor of `precision + plus · I`, reading only the lower triangle of `precision`."""
    root = precision.new_empty(precision.shape)
    linalg.factorize_in_place(lambda out: out.copy_(precision).diagonal().add_(plus), root)
    return root
