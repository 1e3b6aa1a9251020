"""What a solver is given, what it returns, and the fit of hyperparameters that most solvers share."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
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
        others: For `condition`, the priors of any latent functions that have another kernel.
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
        likelihood: That of each output.
        n_outputs: How many GPs are fitted to those rows.
    """

    n_rows: int
    likelihood: Likelihood
    n_outputs: int = 1


class Cost(NamedTuple):
    """The least that a solver needs for a problem. Zero says nothing.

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
        kernel: The fitted kernel, in the caller's units.
        likelihood: The fitted likelihood.
        history: A record of each training step.
        attributes: Further fitted attributes of the estimator, by name.
        parameters: For a warm start, the values of any parameters beside the kernel's.
        seen: For a warm start, the fingerprints of the rows that a network has been trained on.
        finished: For a warm start, a digest of the rows, if the whole schedule was run on them.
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

    A field that is named like an option of the estimator, such as `n_inducing`, gets that option's value if the caller
    has set it.

    Attributes:
        name: What `diagnostics_["inference"]` calls it. By default the class's name.
        search_rows: The most rows whose exact evidence fits the hyperparameters. `None` is all.
        search_share: The share of a time budget that goes to the hyperparameters.
        takes_shards: Whether it can work on the shards of a distributed fit. If not, one process gets all the rows.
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
        if not isinstance(solution, Solution) or not isinstance(solution.posterior, Posterior):
            raise TypeError(
                f"{type(self).__name__}.condition must return a Solution(posterior, log_evidence, diagnostics) that "
                f"holds a dkgp.Posterior, not {solution!r}."
            )
        return exact_result(model, history, solution)

    def _search(
        self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext
    ) -> tuple[ExactGP, History]:
        """Fit the hyperparameters by the exact evidence."""
        context = context.share(self.search_share)
        model = ExactGP.for_data(
            *data[:3],
            kernel=prior.kernel,
            mean=prior.mean,
            noise_variance=None if gaussian(self, likelihood).learned else likelihood.variance.item(),  # type: ignore[operator]
            standardize=prior.standardize,
            columns=context.columns,
            dtype=context.dtype or torch.float64,
        )
        model.most_rows = self.search_rows
        for name, value in _beside_kernel(model).items():
            if prior.start and name in prior.start and prior.start[name].shape == value.shape:
                value.copy_(prior.start[name])
        with held_as_asked(model, prior):
            return model, context.train("hyperparameters", model, data.tensors)

    def with_options(self, **options: Any) -> Self:
        """Return a copy with those of the `options` that it has a dataclass field for. The others are ignored."""
        own: Any = self
        names = {one.name for one in dataclasses.fields(own) if one.init} if dataclasses.is_dataclass(own) else set()
        changes = {name: value for name, value in options.items() if name in names}
        return dataclasses.replace(own, **changes) if changes else self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def gaussian(solver: Solver, likelihood: Likelihood) -> Gaussian:
    """Return the likelihood, or refuse it if it is not Gaussian noise."""
    if not isinstance(likelihood, Gaussian):
        raise ValueError(
            f"inference={solver.name!r} needs Gaussian noise, and cannot serve the {type(likelihood).__name__} "
            "likelihood. Use inference='variational' or 'auto'."
        )
    return likelihood


def held_as_asked(model: ExactGP, prior: GPPrior) -> AbstractContextManager[None]:
    """Return a block in which the kernel and the mean are frozen, unless they are to be optimised."""
    return frozen(*(() if prior.optimize else (model.kernel, model.mean)))


def exact_result(model: ExactGP, history: History, solution: Solution) -> FitResult:
    """Return the result of a fit whose hyperparameters are those of an `ExactGP`."""
    return FitResult(*solution, model.kernel, model.likelihood, history, parameters=_beside_kernel(model))


def _beside_kernel(model: ExactGP) -> dict[str, Tensor]:
    """Return the parameters of the mean and the noise. They share the model's memory."""
    return {name: value.detach() for name, value in model.named_parameters() if not name.startswith("kernel.")}
