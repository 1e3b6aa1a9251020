"""The seam between the one driver and the families."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

import gpytorch
import torch
from torch import Tensor

from dkgp import likelihoods
from dkgp._checks import as_float64, check_auto, check_choice, check_non_negative
from dkgp.data import Dataset, holdout
from dkgp.families.added import Addition
from dkgp.kernels import Sum
from dkgp.kernels.group import groups_in
from dkgp.kernels.nodes import node_kernels
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.likelihoods.records import Wrapper
from dkgp.predictive import Posterior
from dkgp.solvers import FitResult
from dkgp.training import FitContext

# With no more rows than this, every family's automatic choice is a method that needs them all at once.
_FEW_ROWS = 2000


class Output(NamedTuple):
    """One part of a fit: the family as it applies to one output, and that output's rows and validation rows."""

    family: "Family"
    data: Dataset
    validation: Dataset | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Family(ABC):
    """A kind of model. Its fields are the estimator's options of the same names, and a subclass adds its own.

    The driver calls `check`, then `outputs`, and then `fit` for each output. By then `likelihood` is an object, and
    `inducing_points` is an encoded tensor or `None`.
    """

    kernel: Any = None
    likelihood: Any = "gaussian"
    noise_variance: Any = None
    inference: Any = "auto"
    n_inducing: Any = "auto"
    inducing_points: Any = None
    batch_size: Any = "auto"
    learning_rate: Any = "auto"
    standardize: bool = True

    # Whether `fit` tests its own intervals on held-out rows, in place of the driver's check.
    checks_intervals: ClassVar[bool] = False

    @classmethod
    def of(cls, options: dict[str, Any]) -> Self:
        """Return the family with those of an estimator's options that it has fields for."""
        return cls(**{field.name: options[field.name] for field in fields(cls) if field.name in options})

    @abstractmethod
    def fit(self, data: Dataset, context: FitContext, previous: FitResult | None) -> FitResult:
        """Fit one output. `previous` is the last fit, if it has the same `structure` and a warm start is wanted."""

    @abstractmethod
    def structure(self) -> list[Any]:
        """Return plain values that a warm start must share with the fit that it goes on from."""

    def check(self) -> None:
        """Refuse bad options, before any data is read."""
        likelihoods.resolve(self.likelihood)
        check_choice("standardize", self.standardize, [True, False])
        check_auto(self, "batch_size", "learning_rate")

    @property
    def flattens_images(self) -> bool:
        """Whether images come as flat rows, as kernels take them."""
        return True

    @property
    def reads_nodes(self) -> bool:
        """Whether the rows name a graph's nodes, so that close numbers are not alike."""
        return bool(node_kernels(self.kernel))

    @property
    def skips_unchanged_refit(self) -> bool:
        """Whether a warm start on the same rows and options keeps a converged fit as it is."""
        return False

    def kernel_on_columns(self) -> Any:
        """Return the kernel if it reads the caller's columns. One that reads features must have no `Group`."""
        if groups_in(self.kernel):
            raise ValueError(
                "kernel has a Group, but this model's kernel sees learned features, and not the labels. Use "
                "GPRegressor or GPClassifier, with a kernels.DeepKernel beside the Group if you need a network."
            )
        return None

    def needs_all_rows(self, count: int) -> bool:
        """Return whether one process of a distributed fit is to gather that many rows, and fit them by itself."""
        return self.inference == "exact" or (self.inference == "auto" and count <= _FEW_ROWS)

    def outputs(self, data: Dataset, context: FitContext) -> list[Output]:
        """Take rows with targets `(n, c)` apart. By default each output is fitted by itself."""
        found = []
        for i, likelihood in enumerate(self._likelihoods(data)):
            rows, validation = self._prepared(data.output(i)), context.validation and context.validation.output(i)
            # A new row has the mean of the known noise.
            if validation and rows.noise is not None and likelihood.is_gaussian:
                validation = validation._replace(noise=rows.mean(rows.noise).expand(len(validation.x)))
            found.append(Output(replace(self, likelihood=likelihood), rows, validation))
        return found

    @staticmethod
    def combine(values: list[Any]) -> Any:
        """Return one entry of `diagnostics_` from each output's, where the driver has no rule of its own."""
        return values

    @staticmethod
    def describe(posterior: Posterior, diagnostics: dict[str, Any]) -> dict[str, Any]:
        """Return the fitted attributes that change when the posterior takes more rows, `diagnostics_` among them."""
        return {"diagnostics_": diagnostics}

    @staticmethod
    def for_more_rows(
        posterior: Posterior, diagnostics: dict[str, Any], count: int, inference: Any
    ) -> tuple[Posterior, dict[str, Any]]:
        """Return the posterior that is to take `count` more rows, and its diagnostics. `inference` is the option."""
        return posterior, diagnostics

    @staticmethod
    def after_more_rows(
        posterior: Posterior, diagnostics: dict[str, Any], x: Tensor
    ) -> tuple[Posterior, dict[str, Any]]:
        """Return the posterior to keep, and its diagnostics, once it has taken rows at x."""
        return posterior, diagnostics

    @staticmethod
    def review(addition: Addition, diagnostics: dict[str, Any]) -> dict[str, Any]:
        """Return `diagnostics_` once the posterior has taken more rows, and warn if it has not learned them."""
        return diagnostics

    def _prepared(self, rows: Dataset) -> Dataset:
        """Return one output's rows in the form that `fit` takes."""
        return rows

    def _likelihoods(self, data: Dataset) -> list[Likelihood]:
        """Return each output's likelihood. A known noise becomes a fixed Gaussian one: that of a new observation."""
        count, given = data.y.shape[1], self.likelihood
        likelihood = given if isinstance(given, Likelihood) else likelihoods.resolve(given)
        if isinstance(likelihood, Wrapper):  # the rows' fourth field holds their records
            inner = replace(self, likelihood=likelihood.likelihood)._likelihoods(data._replace(noise=None))
            return [type(likelihood)(one) for one in inner]
        if self.noise_variance is None and data.noise is None:
            return [likelihood] * count
        if not likelihood.is_gaussian:
            raise ValueError(
                f"noise_variance applies to Gaussian noise, not to the {type(likelihood).__name__} likelihood. "
                "Leave it as None; to fix a Student-t scale, pass likelihood=dkgp.likelihoods.StudentT(scale=...)."
            )
        if self.noise_variance is not None:
            variances = as_float64("noise_variance", self.noise_variance).reshape(-1)
            check_non_negative("noise_variance", variances)
            if len(variances) not in (1, count):
                raise ValueError(
                    f"noise_variance has {len(variances)} values, but y has {count} output(s). Give one, or one for "
                    "each output. For a variance for each row, call fit(X, y, noise_variance=...)."
                )
        if data.noise is not None:
            variances = data.mean(data.weights[:, None] * data.noise) / data.mean(data.weights)
        return [Gaussian(variance) for variance in variances.expand(count).tolist()]


def resumable(previous: FitResult | None, data: Dataset, validation: Dataset | None) -> FitResult | None:
    """Return an earlier fit, if its features can go on training: some rows must be left that they have never seen."""
    if previous is None or previous.seen is None:
        return None
    return previous if validation or holdout.has_new_rows(data, previous.seen) else None


def form(part: Any) -> Any:
    """Return what kind of kernel, mean or likelihood this is, whatever the values of its parameters."""
    if isinstance(part, Wrapper):
        return [type(part).__name__, *form(part.likelihood)]
    if isinstance(part, Likelihood):
        return [type(part).__name__, part.n_latent, getattr(part, "learned", None)]
    if not isinstance(part, torch.nn.Module):
        return part
    pieces = {name: piece for name, piece in part.named_modules() if isinstance(piece, gpytorch.Module)}
    forms = {
        name: [type(p).__name__, getattr(p, "nu", None), getattr(p, "columns", None)] for name, p in pieces.items()
    }
    forms |= {f"{name}.names": list(p.names) for name, p in pieces.items() if isinstance(p, Sum)}
    on_graphs = node_kernels(part)
    forms |= {f"{name}.graph": [repr(p.graph), p.rank] for name, p in pieces.items() if p in on_graphs}
    return forms | {f"{name}.net": [repr(p.architecture)] for name, p in pieces.items() if hasattr(p, "architecture")}
