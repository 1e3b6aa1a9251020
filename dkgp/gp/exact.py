"""The exact Gaussian process."""

from collections.abc import Sequence
from typing import Self

import gpytorch
import torch
from torch import Tensor

from dkgp import kernels, linalg
from dkgp._checks import as_float64, check_non_negative
from dkgp._state import frozen
from dkgp.data import Dataset
from dkgp.data.replicates import Replicates
from dkgp.gp.means import adapt_mean, check_mean, is_zero
from dkgp.gp.objective import ExactObjective
from dkgp.gp.priors import LogPrior
from dkgp.gp.search import search
from dkgp.infinite.base import Layer
from dkgp.kernels.adaptation import Hints, WeakPrior, adapt
from dkgp.kernels.group import groups_in, with_labels
from dkgp.kernels.summary import Column, DataSummary, location_and_scale
from dkgp.likelihoods import Gaussian
from dkgp.posteriors.exact import ExactPosterior
from dkgp.training import Run
from dkgp.training.run import Stop

# Noise variances, as shares of the target's variance.
_TYPICAL_NOISE = 0.1
_NOISE_WIDTH = 3.0
_NOISE_FLOOR = {torch.float64: 1e-10, torch.float32: 1e-4}
MEMORY_REMEDY = (
    "Use inference='sparse' or 'auto', or 'iterative' for the exact GP in linear memory, or fit to a subset."
)


class ExactGP(torch.nn.Module):
    """A GP with Gaussian noise and one output, solved by a Cholesky factorisation.

    It holds hyperparameters and no data. Build one with `for_data`, fit it with `dkgp.train`, and
    predict with `posterior`.

    Args:
        kernel: The prior covariance.
        mean: The prior mean.
        likelihood: The observation noise.
        hints: The weak priors, and the lengthscales that a restart may shorten. `for_data` makes them.
        dtype: The precision of the kernel matrix while hyperparameters are fitted.

    Attributes:
        most_rows: If set, `dkgp.train` fits the hyperparameters to a random subset of this size.
    """

    def __init__(
        self,
        kernel: gpytorch.kernels.Kernel,
        mean: gpytorch.means.Mean,
        likelihood: Gaussian,
        hints: Hints | None = None,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        super().__init__()
        self.kernel, self.mean, self.likelihood = kernel, mean, likelihood
        self.hints, self.precision = hints or Hints(), dtype
        self.most_rows: int | None = None

    @classmethod
    def for_data(
        cls,
        x: Tensor,
        y: Tensor,
        weights: Tensor | None = None,
        *,
        kernel: gpytorch.kernels.Kernel | None = None,
        mean: str | gpytorch.means.Mean = "constant",
        noise_variance: float | None = None,
        standardize: bool = True,
        columns: Sequence[Column] | None = None,
        dtype: torch.dtype = torch.float64,
    ) -> Self:
        """Build a model whose starting values and weak priors suit the data.

        Args:
            x: Inputs `(n, d)`, in the caller's units.
            y: Targets `(n,)`.
            weights: Row weights `(n,)`, which count as repeats.
            kernel: The prior covariance; ARD Matérn-5/2 by default. It is copied.
            mean: The prior mean, as for `GPRegressor`.
            noise_variance: A known noise variance. `None` learns it.
            standardize: As for `GPRegressor`.
            columns: Where each column of x came from, if a table was encoded to make it.
            dtype: The precision of the kernel matrix while hyperparameters are fitted.
        """
        check_kernel(kernel)
        check_mean(mean)
        rows = Dataset.of(x, y, weights).canonical()
        data = DataSummary.of(rows.x, rows.y, rows.weights, columns, standardize, intercept=not is_zero(mean))
        data = with_labels(kernel, data)
        center, scale, _ = location_and_scale(rows.y, rows.weights)
        variance = scale.square()
        if not 1e-290 < variance < 1e290:
            raise ValueError(f"y has a spread of {scale:.3g}, whose square does not fit in float64. Rescale it.")
        kernel, hints = adapt(
            kernels.Matern() if kernel is None else kernel, data, variance + (0 if data.intercept else center**2)
        )
        mean, mean_priors = adapt_mean(mean, data)
        hints.priors += mean_priors
        if noise_variance is None:
            gaps = [i for i, column in enumerate(data.columns) if column.kind == "gap"]
            first, floor = (share * variance.item() for share in (_TYPICAL_NOISE, _NOISE_FLOOR[dtype]))
            likelihood = Gaussian(first, learned=True, floor=floor, gaps=gaps).to(rows.x.device)
            typical, width = getattr(kernel, "typical_noise", None) or (_TYPICAL_NOISE, _NOISE_WIDTH)
            hints.priors.append(WeakPrior(likelihood.raw_variances, (typical * variance).log(), width))
        else:
            check_non_negative("noise_variance", as_float64("noise_variance", noise_variance))
            likelihood = Gaussian(float(noise_variance), learned=False).to(rows.x.device)
        return cls(kernel, mean, likelihood, hints, dtype)

    def loss(self, x: Tensor, y: Tensor, weights: Tensor | None = None, noise_variance: Tensor | None = None) -> Tensor:
        """Return the negative log marginal likelihood less `log_prior()`, differentiable once in the parameters.

        Where the noise is learned, a reading that has only exact copies at its input counts once.

        Args:
            x: Inputs `(n, d)`, in the caller's units.
            y: Targets `(n,)`.
            weights: Row weights `(n,)`, which count as repeats.
            noise_variance: The rows' known noise variances `(n,)`, which replace the likelihood's.
        """
        data, learned = self.replicates(Dataset.of(x, y, weights, noise_variance))
        require_exact_memory(len(data.x), data.x.device)
        return ExactObjective(self, data, learned).loss()

    def log_prior(self) -> Tensor:
        """Return the log density of the weak priors, up to a constant, and of any GPyTorch priors."""
        return LogPrior(self.hints.priors, [self.kernel, self.mean], self.likelihood.floor)()

    def search(
        self, run: Run, x: Tensor, y: Tensor, weights: Tensor | None = None, noise_variance: Tensor | None = None
    ) -> Stop:
        """Fit the hyperparameters by L-BFGS from a few starts, and return why it stopped. `dkgp.train` calls this.

        Args:
            run: The limits on steps and time, and the record of the losses.
            x: Inputs `(n, d)`, in the caller's units.
            y: Targets `(n,)`.
            weights: Row weights `(n,)`, which count as repeats.
            noise_variance: The rows' known noise variances `(n,)`, which replace the likelihood's.
        """
        rows = Dataset.of(x, y, weights, noise_variance)
        data, learned = self.replicates(rows)
        require_exact_memory(min(len(data.x), self.most_rows or len(data.x)), data.x.device)
        # A constant target would only shrink the kernel's variance, and so every interval, to nothing.
        constant = not location_and_scale(rows.y, rows.weights)[2]
        with frozen(*((self.kernel, self.mean) if constant else ())):
            if not any(parameter.requires_grad for parameter in self.parameters()):
                return "converged"
            return search(self, data, lambda part: ExactObjective(self, part, learned), run)

    def posterior(
        self, x: Tensor, y: Tensor, weights: Tensor | None = None, noise_variance: Tensor | None = None
    ) -> ExactPosterior:
        """Return the posterior given these rows. Later changes to the model do not reach it.

        Args:
            x: Inputs `(n, d)`, in the caller's units.
            y: Targets `(n,)`.
            weights: Row weights `(n,)`, which count as repeats.
            noise_variance: The rows' known noise variances `(n,)`, which replace the likelihood's.
        """
        rows = Dataset.of(x, y, weights, noise_variance)
        require_exact_memory(len(rows.x), rows.x.device)
        return ExactPosterior(self.kernel, self.mean, self.likelihood, rows.x, rows.y, rows.weights, rows.noise)

    def replicates(self, rows: Dataset) -> tuple[Replicates, bool]:
        """Return `rows` grouped by input, and whether their noise is learned."""
        rows = rows.canonical()
        if rows.noise is None and self.likelihood.learned:
            if groups_in(
                self.kernel
            ):  # where readings in a group often differ, as ratings do, equal ones are no copies
                each = Replicates.of(rows, torch.ones_like(rows.y))
                if 4 * (each.scatter > 0).sum() > (each.weight > 1).sum():
                    return each, True
            return Replicates.of(rows, None), True
        known = self.likelihood(rows.x).detach() if rows.noise is None else rows.noise
        floor = _NOISE_FLOOR[self.precision] * location_and_scale(rows.y, rows.weights)[1].square()
        return Replicates.of(rows, known.clamp_min(floor)), False


def check_kernel(kernel: object) -> None:
    """Refuse anything but `None` or a kernel object."""
    if kernel is not None and not isinstance(kernel, gpytorch.kernels.Kernel):
        hints = {
            type: "Call the class to make one.",
            Layer: "For a network's kernel, pass kernels.NNGP(net) or kernels.NTK(net).",
            torch.nn.Module: "For a network's kernel, see kernels.DeepKernel and kernels.EmpiricalNTK.",
        }
        hint = next(
            (text for kind, text in hints.items() if isinstance(kernel, kind)),
            "scikit-learn's kernels do not work here.",
        )
        raise TypeError(
            f"kernel must be a kernel object of dkgp's or GPyTorch's, such as dkgp.kernels.RBF(), not {kernel!r}. "
            + hint
        )


def exact_memory(rows: int, outputs: int) -> int:
    """Return the bytes of an exact fit: each output keeps one n-by-n factor, and a training step needs one more."""
    return 8 * rows**2 * (outputs + 1)


def require_exact_memory(rows: int, device: torch.device, outputs: int = 1) -> None:
    """Refuse an exact fit that would not fit in memory."""
    linalg.require_memory(exact_memory(rows, outputs), device, f"An exact GP on {rows:,} rows", MEMORY_REMEDY)
