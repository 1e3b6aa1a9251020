"""The seam for rows that see the function through a linear map: they become the rows of one ordinary GP."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from dkgp.data import Dataset
from dkgp.kernels.summary import Column
from dkgp.likelihoods import Likelihood
from dkgp.solvers import Cholesky, FitResult


class Lifted(NamedTuple):
    """An ordinary GP's problem.

    Attributes:
        rows: Its rows. With targets `(n, r)`, r GPs are fitted in turn.
        kernels: Its kernel; or several, of which the one with the most evidence is kept.
        likelihood: Its noise.
        columns: The origins of its columns.
        inducing_points: The caller's, as its inputs.
        n_scarce: The fewest distinct inputs on which some of its hyperparameters rest. With that number, the fit allows
            for the mean's error, and may average over the hyperparameters. With `None` it does neither.
        log_priors: What is added to each kernel's log evidence in that choice.
        mean: Its mean, if that is not the caller's.
    """

    rows: Dataset
    kernels: list[Any]
    likelihood: Likelihood
    columns: list[Column]
    inducing_points: Tensor | None = None
    n_scarce: int | None = None
    log_priors: Sequence[float] = (0.0,)
    mean: Any = None


class Observations(ABC):
    """How the rows of a fit see the function. A kind has no fit of its own: it lifts the rows, and lowers the result.

    `family` is the `GP` with the caller's options. An instance holds what `lower` needs to know of the rows.

    Attributes:
        option: The estimator's option that asks for this kind.
        joins_outputs: Whether all outputs become one GP. Otherwise each is lifted by itself.
        inference: The solver that `"auto"` stands for, if there is no choice.
        checks_intervals: Whether it tests its own intervals, in place of the driver's check.
    """

    option: ClassVar[str]
    joins_outputs: ClassVar[bool] = False
    inference: ClassVar[str | None] = None
    checks_intervals: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def is_asked(cls, family: Any, n_outputs: int) -> bool:
        """Return whether the options ask for this kind."""

    @classmethod
    @abstractmethod
    def of(cls, family: Any, data: Dataset, likelihoods: list[Any], columns: Sequence[Column]) -> Self:
        """Return the observations of these rows, given each output's likelihood. Refuse what they cannot serve."""

    @abstractmethod
    def lift(self, data: Dataset, kernel: Any, inducing_points: Tensor | None) -> Lifted:
        """Return the problem for the rows and for the caller's kernel, which may be `None`."""

    @abstractmethod
    def lower(self, fits: list[FitResult]) -> FitResult:
        """Return the fit of each lifted GP as one fit to the caller's rows, in the caller's units."""

    def has_enough(self, fits: list[FitResult]) -> bool:
        """Return whether these first few of several GPs will do."""
        return False


def refuse(option: str, others: dict[str, Any]) -> None:
    """Refuse the first of the `others`, by name, whose value says that it is set."""
    if found := next((name for name, is_set in others.items() if is_set), None):
        raise ValueError(f"{option} cannot be combined with {found}. Leave out one of the two.")


def exact_only(family: Any, likelihood: Likelihood) -> dict[str, Any]:
    """Return the options that only an approximate solver can serve, for `refuse`."""
    is_exact = family.inference in ("auto", "exact") or isinstance(family.inference, Cholesky)
    return {
        "a likelihood other than 'gaussian'": not likelihood.is_gaussian,
        "an inference other than 'exact'": not is_exact,
        "inducing_points": family.inducing_points is not None,
        "n_inducing": family.n_inducing != "auto",
        "n_neighbors": family.n_neighbors != "auto",
    }
