"""What a solver is given, what it returns, and the fit of hyperparameters that most solvers share."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from dkgp._state import frozen
from dkgp.data import Dataset
from dkgp.gp.exact import ExactGP
from dkgp.gp.means import least_squares
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.predictive import Posterior
from dkgp.training import FitContext, History


@dataclass(frozen=True)
class GPPrior:
    """The kernel and the mean of a GP.

    `Solver.fit` takes them as the caller gave them, and suits copies to the data. `Solver.condition` takes modules
    in the data's units, and uses them as they are.

    Args:
        kernel: The covariance. For `fit`, `None` is Matérn-5/2 with ARD.
        mean: A GPyTorch mean; for `fit` also a name, and for `condition` also a list with one for each class.
        optimize: Whether `fit` may change the kernel and the mean.
        standardize: Whether modules that have no units see standardised data.
        start: For a warm start, the earlier fit's `FitResult.parameters`. `kernel` is then that fit's too.
        others: For `condition`, the priors of a likelihood's further latent functions, such as the log noise.
    """

    kernel: Any = None
    mean: Any = "constant"
    optimize: bool = True
    standardize: bool = True
    start: dict[str, Tensor] | None = None
    others: Sequence["GPPrior"] = ()

    def _modules(self) -> tuple[Kernel, list[Mean]]:
        means = list(self.mean) if isinstance(self.mean, list | tuple) else [self.mean]
        if not all(isinstance(part, torch.nn.Module) for part in (self.kernel, *means)):
            raise TypeError(
                f"condition needs a prior whose kernel and mean are modules, not {self.kernel!r} and {self.mean!r}. "
                "Pass those of a fitted model, or call fit."
            )
        return self.kernel, means


class Problem(NamedTuple):
    """The size and kind of a fit, by which a solver is chosen.

    Attributes:
        n_rows: The number of training rows.
        likelihood: The likelihood, which all outputs share.
        n_outputs: How many GPs are fitted to those rows.
        n_shards: How many processes hold them.
    """

    n_rows: int
    likelihood: Likelihood
    n_outputs: int = 1
    n_shards: int = 1


class Cost(NamedTuple):
    """The least that a solver needs for a problem. Leave a figure as 0 if it is not known.

    Attributes:
        flops: Floating-point operations.
        memory: Bytes. A fit that needs more than are free is refused before it starts.
    """

    flops: float = 0.0
    memory: float = 0.0


class Solution(NamedTuple):
    """A GP that has been conditioned on data.

    Attributes:
        posterior (Posterior): The posterior.
        log_evidence: The log marginal likelihood of the rows, or a bound on it, or an estimate.
        diagnostics: Numbers or text that say how accurate it is. They go into the estimator's `diagnostics_`.
    """

    posterior: Any
    log_evidence: float
    diagnostics: dict[str, Any]


@dataclass(frozen=True, eq=False)
class FitResult:
    """What a solver or a family has learned of one output.

    Args:
        posterior (Posterior): The posterior.
        log_evidence: The log marginal likelihood, or a bound on it, or an estimate.
        diagnostics: Entries for the estimator's `diagnostics_`.
        kernel: The fitted kernel, in the caller's units. A solver must give it.
        likelihood: The fitted likelihood.
        history: A record of each training step.
        attributes: Further fitted attributes of the estimator, by name.
        parameters: For a warm start, the values of any parameters beside the kernel's.
        seen: Hashes of the rows that trained a deep family's features, which a warm start must not validate on.
        finished: A hash of all the rows, if a deep kernel process ran its whole schedule on them. Solvers set neither.
    """

    posterior: Any
    log_evidence: float
    diagnostics: dict[str, Any]
    kernel: Any = None
    likelihood: Any = None
    history: History = field(default_factory=History)
    attributes: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, Tensor] = field(default_factory=dict)
    seen: Tensor | None = None
    finished: str | None = None


class Solver(ABC):
    """A way to fit a GP. A subclass needs only `condition`, and is best written as a frozen dataclass of its options.

    An attribute that is named like an option of the estimator, such as `n_inducing`, gets that option's value if the
    caller has set it. By default a solver serves Gaussian noise. To serve more, override `cost` and `fit` too.

    Attributes:
        name: What `diagnostics_["inference"]` calls it. By default the class's name.
        search_rows: The most rows whose exact evidence fits the hyperparameters. `None` is all.
        search_share: The share of a time budget that goes to the hyperparameters.
        takes_shards: Whether it can work on the shards of a distributed fit. If not, one process gets all the rows.

    Example:
        >>> import dataclasses, numpy as np, dkgp
        >>> from dkgp.solvers import SVGP, Cost, Solver
        >>> @dataclasses.dataclass(frozen=True)
        ... class Strided(Solver):  # SVGP, with every k-th row as an inducing point
        ...     k: int = 5
        ...
        ...     def cost(self, problem):
        ...         return Cost()  # any likelihood will do
        ...
        ...     def condition(self, prior, likelihood, data, context):
        ...         svgp = SVGP(inducing_points=data.x[:: self.k])
        ...         return svgp.condition(prior, likelihood, data, context)
        ...
        ...     def fit(self, prior, likelihood, data, context):
        ...         svgp = SVGP(inducing_points=data.x[:: self.k])
        ...         return svgp.fit(prior, likelihood, data, context)
        >>> X = np.arange(40.0)[:, None]
        >>> model = dkgp.GPRegressor(likelihood="poisson", inference=Strided())
        >>> model.fit(X, X[:, 0] // 4).diagnostics_["n_inducing"]
        8
    """

    name: ClassVar[str]
    search_rows: ClassVar[int | None] = 4000
    search_share: ClassVar[float] = 0.3
    takes_shards: ClassVar[bool] = False
    _can_be_supplied = True

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    @abstractmethod
    def condition(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> Solution:
        """Condition a GP on data, with its hyperparameters fixed.

        Args:
            prior: The kernel and the mean, as modules in the data's units.
            likelihood: The likelihood, with its parameters set.
            data: The rows: x `(n, d)` and y `(n,)`.
            context: The budget, the seed and the device.

        Returns:
            The posterior, its evidence, and how accurate it is.
        """

    def cost(self, problem: Problem) -> Cost | None:
        """Return what a `problem` would take, or `None` if this solver cannot serve it.

        By default a solver serves Gaussian noise alone, as the default `fit` does. To serve more, override both.
        """
        return Cost() if problem.likelihood.is_gaussian else None

    def fit(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> FitResult:
        """Fit the hyperparameters, and condition on all rows.

        By default, L-BFGS maximises the exact evidence of up to `search_rows` random rows under Gaussian noise.

        Args:
            prior: The kernel and the mean, as the caller gave them.
            likelihood: The likelihood, as the caller gave it. It is not changed.
            data: The rows: x `(n, d)` and y `(n,)`.
            context: The budget, the seed and the device.

        Returns:
            The posterior, the fitted kernel and likelihood, and the history.
        """
        sample = data.sample()
        model, history = data.once(lambda: self._search(prior, likelihood, sample, context))
        if data.size() > len(sample.x) and not prior.optimize:
            least_squares(model.mean, data)
        solution = self.condition(GPPrior(model.kernel, model.mean), model.likelihood, data, context)
        if not isinstance(solution, Solution) or not all(map(isinstance, solution, (Posterior, Real, dict))):
            raise TypeError(
                f"{type(self).__name__}.condition must return a Solution of a dkgp.Posterior, a float and a dict, "
                f"not {solution!r}."
            )
        return exact_result(model, history, solution)

    def _search(
        self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext
    ) -> tuple[ExactGP, History]:
        """Fit the hyperparameters by the exact evidence."""
        context = context.share(self.search_share)
        model = suited(self, prior, likelihood, data, context)
        with held_as_asked(model, prior):
            return model, context.train("hyperparameters", model, data.tensors)

    def with_options(self, **options: Any) -> Self:
        """Return a copy with those of the `options` that it has an attribute for. The others are ignored."""
        changes = {name: value for name, value in options.items() if name in vars(self)}
        if dataclasses.is_dataclass(self):
            return dataclasses.replace(self, **changes)
        other = copy.copy(self)
        other.__dict__.update(changes)
        return other

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def gaussian(solver: Solver, likelihood: Likelihood) -> Gaussian:
    """Return the likelihood, or refuse it if it is not Gaussian noise."""
    if not isinstance(likelihood, Gaussian):
        own = not type(solver).__module__.startswith("dkgp.")
        raise ValueError(
            f"inference={solver.name!r} needs Gaussian noise, and cannot serve the {type(likelihood).__name__} "
            "likelihood. Use inference='dense' on few rows, inference='variational' or 'auto'."
            + " To serve it, a solver overrides both cost and fit."
            * own
        )
    return likelihood


def suited(solver: Solver, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> ExactGP:
    """Return the hyperparameters from which a fit under Gaussian noise starts: the data's, or an earlier fit's."""
    model = ExactGP.for_data(
        *data[:3],
        kernel=prior.kernel,
        mean=prior.mean,
        noise_variance=None if gaussian(solver, likelihood).learned else likelihood.variance.item(),  # type: ignore[operator]
        standardize=prior.standardize,
        columns=context.columns,
        dtype=context.dtype or torch.float64,
    )
    model.most_rows = solver.search_rows
    for name, value in _beside_kernel(model).items():
        if prior.start and name in prior.start and prior.start[name].shape == value.shape:
            value.copy_(prior.start[name])
    return model


def held_as_asked(model: ExactGP, prior: GPPrior) -> AbstractContextManager[None]:
    """Return a block in which the kernel and the mean are frozen, unless they are to be optimised."""
    return frozen(*(() if prior.optimize else (model.kernel, model.mean)))


def exact_result(model: ExactGP, history: History, solution: Solution) -> FitResult:
    """Return the result of a fit whose hyperparameters are those of an `ExactGP`."""
    return FitResult(*solution, model.kernel, model.likelihood, history, parameters=_beside_kernel(model))


def _beside_kernel(model: ExactGP) -> dict[str, Tensor]:
    """Return the parameters of the mean and the noise. They share the model's memory."""
    return {name: value.detach() for name, value in model.named_parameters() if not name.startswith("kernel.")}
