"""scikit-learn's contract, whatever the family: tables in, a posterior kept, NumPy arrays out."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from torch import Tensor

from dkgp._checks import check_count
from dkgp._state import generator_from, locked
from dkgp._warnings import noting
from dkgp.data import Dataset
from dkgp.estimators import attributes, driver, left_out, observed, reading
from dkgp.estimators.attributes import Record
from dkgp.estimators.reading import AnyEncoder
from dkgp.estimators.slopes import Slopes
from dkgp.estimators.summary import Summary, summarize
from dkgp.families import Family
from dkgp.families.added import Addition
from dkgp.families.scheme import ready_for_censored
from dkgp.posteriors import bare
from dkgp.posteriors.recorded import as_kernel_sees, is_censoring, recorded_layer, with_censored_rows
from dkgp.predictive import ArrayPredictive, Posterior
from dkgp.predictive.limits import require_draws
from dkgp.runtime import ranks, transport
from dkgp.solvers import Solver
from dkgp.tables.images import read_inputs
from dkgp.tables.row import encode_row

# The public fitted attributes that a file may hold. An estimator has those that apply to it.
SAVED_ATTRIBUTES = (
    *("posterior_", "kernel_", "network_", "model_", "lengthscales_", "noise_variance_", "output_correlation_"),
    *("prior_precision_", "log_marginal_likelihood_value_", "history_", "n_iter_", "diagnostics_", "warnings_"),
    *("classes_", "feature_names_in_", "n_features_in_", "encoded_columns_"),
)
# The private ones, by their fields in a file.
_PRIVATE = {"encoder": "_encoder", "record": "_record", "target_names": "_target_names"}


class Estimator(Slopes, BaseEstimator, ABC):
    """The base of dkgp's estimators. A subclass lists its options in `__init__`, and names its `_family`.

    A fit stores its results together at the end, so one that fails or is interrupted leaves the earlier model as it
    was. Methods that change the model hold its lock, as `save` does.
    """

    posterior_: Posterior
    diagnostics_: dict[str, Any]
    warnings_: list[str]
    device: Any
    distributed: bool
    _encoder: AnyEncoder
    _record: Record
    _family: ClassVar[type[Family]]
    # Where the targets' names or classes are kept.
    _targets_attribute: ClassVar[str]
    # Whether it has a `leave_one_out`, which needs the training rows.
    _keeps_rows: ClassVar[bool] = False

    def _store(self, arguments: dict[str, Any]) -> None:
        """Keep the arguments of `__init__`, given as its `locals()`, unchanged and under their own names."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _check(self, family: Family) -> None:
        """Refuse bad options."""
        family.check()

    def _known_encoder(self, given: reading.Given | None) -> Any:
        """Return the encoder for this rank's rows, or `None` if it is to be learned from them."""
        return None

    @abstractmethod
    def _read_targets(self, y: Any, kept: np.ndarray, known: Any) -> tuple[Tensor, Any]:
        """Return the kept rows' targets `(n, c)`, and their names or classes, which may be known already."""

    @abstractmethod
    def _own_targets(self, y: Any, kept: np.ndarray) -> Any:
        """Return the names or classes that one rank's rows show."""

    @abstractmethod
    def _common_targets(self, each: list[Any]) -> Any:
        """Return the names or classes of all ranks, from each one's."""

    @abstractmethod
    def predict_dist(self, X: Any, joint: bool = False, latent: bool = False) -> ArrayPredictive:
        """Return the predictive distribution at the rows of X."""

    @locked
    def set_params(self, **params: Any) -> Self:
        """Set options, as in scikit-learn, and return the estimator.

        Args:
            **params: Options. `kernel__name` and `inference__name` set one of a kernel or a solver that was passed.
        """
        for key, value in dict(params).items():
            owner, nested, name = key.partition("__")
            part = params.get(owner, getattr(self, owner, ""))
            if nested and part is None:
                raise ValueError(f"{key} cannot be set while {owner} is None. Pass one, such as kernel=Matern().")
            if nested and isinstance(part, Solver) and name in vars(part):
                params[owner] = part.with_options(**{name: value})
                del params[key]
            elif nested and hasattr(self, owner) and not hasattr(part, "set_params"):
                raise ValueError(f"{key} cannot be set on {owner}={part!r}. Set {owner} to a whole new object.")
        return super().set_params(**params)

    def encode(self, X: Any) -> Tensor:
        """Turn rows into the tensor that `posterior_` takes.

        Args:
            X: m rows with the training columns, or images.

        Returns:
            `(m, d)` with a column for each of `encoded_columns_`, and numbers unscaled. Images stay `(m, ...)`,
            except for the models whose kernels take them flat.
        """
        return self._posterior_and_inputs(X)[1]

    def _kernel_inputs(self, X: Any) -> Tensor:
        """Return `encode(X)` as the kernel sees it, with 0 for any exposure."""
        return as_kernel_sees(*self._posterior_and_inputs(X))

    def _posterior_and_inputs(self, X: Any) -> tuple[Posterior, Tensor]:
        """Return the posterior and the rows as it takes them, even if another thread's `partial_fit` refits now."""
        self._require_fit()
        posterior, encoder = (own := vars(self))["posterior_"], own["_encoder"]
        scheme = observed.scheme_behind(posterior)
        if scheme.column is None and scheme.fidelity is None and (row := encode_row(encoder, X)) is not None:
            return posterior, torch.from_numpy(row).to(posterior.device)
        table, owner = read_inputs(X), type(self).__name__
        observed.check_table(scheme, table, encoder, owner)
        return posterior, encoder.transform(table, owner).to(posterior.device)

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0, latent: bool = False) -> np.ndarray:
        """Draw jointly at the rows of X.

        Args:
            X: m rows with the training columns.
            n_samples: The number of draws.
            random_state: A seed or a generator. As in scikit-learn it is 0 by default; `None` draws afresh.
            latent: Draw the function itself, and not new noisy observations.

        Returns:
            `(m, n_samples)`, or `(m, c, n_samples)` for c outputs.
        """
        count, generator = check_count("n_samples", n_samples), generator_from("random_state", random_state)
        self._require_fit()
        rows = X.shape[0] if getattr(X, "shape", None) else 0
        require_draws(count, rows, 3, self.posterior_.device)  # before the covariance is computed
        return np.moveaxis(self.predict_dist(X, joint=True, latent=latent).sample(count, generator), 0, -1)

    def summary(self) -> Summary:
        """Return what was learned, in the caller's units, and any warnings: text that a notebook shows as tables."""
        self._require_fit()
        return summarize(self)

    @property
    def _repr_html_(self) -> Any:
        return self.summary()._repr_html_ if self.__sklearn_is_fitted__() else super()._repr_html_

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        if not self.__sklearn_is_fitted__():
            return super()._repr_mimebundle_(**options)
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    @locked
    def _fit_anew(self, X: Any, y: Any, weights: Any, noise: Any, validation_data: Any, classes: Any = None) -> Self:
        fitted = driver.fit(self, X, y, weights, noise, validation_data, classes)
        self.__dict__ = {name: value for name, value in vars(self).items() if not name.endswith("_")} | fitted
        return self

    def _add_rows(self, X: Any, y: Any, sample_weight: Any, noise_variance: Any) -> Self:
        # A model that was fitted across ranks can still take rows in one process.
        with torch.inference_mode(False), torch.no_grad(), noting() as notes:
            with ranks.sharing(self.distributed and transport.is_launched()):
                rows = self._rows_like_training(X, y, sample_weight, noise_variance)
            noise = None if rows.noise is None else rows.noise.squeeze(1)
            kept = {key: value for key, value in self.diagnostics_.items() if not key.startswith("validation_")}
            posterior, kept = self._family.for_more_rows(
                self.posterior_, kept, len(rows.x), vars(self).get("inference")
            )
            before = dict(vars(self))
            if noise is not None and is_censoring(noise):
                before = left_out.before_censored(before)
                posterior = ready_for_censored(posterior)
                posterior = with_censored_rows(posterior, rows.x, rows.y.squeeze(1), noise, rows.weights)
            else:
                posterior = posterior.condition_on(rows.x, rows.y.squeeze(1), noise, weights=rows.weights)
            posterior, kept = self._family.after_more_rows(posterior, kept, as_kernel_sees(posterior, rows.x))
            shown = reading.behind_layers(posterior, rows, layer := recorded_layer(posterior))
            rows, count = reading.behind_layers(posterior, rows), self._record.n_rows
            count = count and count + len(rows.x)
            evidence = vars(self)["log_marginal_likelihood_value_"]
            kept = self._family.review(Addition(bare(posterior), shown, count, evidence, layer), kept)
            fitted = attributes.described(self._family, {"posterior_": posterior, "diagnostics_": kept})
            held = left_out.rows_after_adding(before, fitted, rows) if self._keeps_rows else None
        record = replace(self._record, n_rows=count, refit_label=None, rows=held)
        self.__dict__.update(fitted, _record=record, warnings_=list(dict.fromkeys(self.warnings_ + notes)))
        return self

    def _rows_like_training(self, X: Any, y: Any, sample_weight: Any = None, noise_variance: Any = None) -> Dataset:
        known = getattr(self, self._targets_attribute), self.posterior_.output_shape.numel(), self._encoder
        scheme = observed.scheme_behind(self.posterior_)
        return reading.further_rows(self, (X, y, sample_weight, noise_variance), *known, self.posterior_.device, scheme)

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit(X, y) first.")

    def __sklearn_is_fitted__(self) -> bool:
        return "posterior_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _to_state(self) -> dict[str, Any]:
        options, own = self.get_params(deep=False), vars(self)
        ours, scikit_learns = {*options, *SAVED_ATTRIBUTES, *_PRIVATE.values()}, ("_metadata_req", "_sklearn", "_skl_")
        return {
            "options": options,
            "attributes": {name: own[name] for name in SAVED_ATTRIBUTES if name in own},
            **{field: own.get(name) for field, name in _PRIVATE.items()},
            "notes": {
                k: v for k, v in own.items() if k not in ours and not k.startswith(scikit_learns)
            },  # the caller's
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        estimator, fitted = cls(**state["options"]), state["attributes"]
        if str(estimator.device).partition(":")[0] != "cpu":
            estimator.device = None  # a file is opened on the CPU, perhaps on a machine with nothing else
        if unknown := fitted.keys() - SAVED_ATTRIBUTES:
            raise TypeError(f"the estimator has the unknown attributes {sorted(unknown)}")
        if fitted:
            parts = (fitted["posterior_"], Posterior), (state["encoder"], AnyEncoder), (state["record"], Record)
            if not all(isinstance(*pair) for pair in parts):
                raise TypeError("the estimator lacks its posterior, its encoder or its record")
            fitted = fitted | {name: state[field] for field, name in _PRIVATE.items()}
        estimator.__dict__.update(
            {name: value for name, value in (state["notes"] | fitted).items() if not hasattr(cls, name)}
        )
        return estimator
