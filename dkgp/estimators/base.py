"""What every regressor does, whatever its family: tables in, a posterior kept, NumPy arrays out."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import NotFittedError
from torch import Tensor

from dkgp._checks import check_count
from dkgp._state import differentiating, generator_from
from dkgp.estimators.options import Options
from dkgp.predictive import ArrayPredictive, Posterior
from dkgp.predictive.arrays import to_array
from dkgp.tables import Encoder, Table, read_noise, read_table, read_targets, read_weights


class Examples(NamedTuple):
    """Encoded rows of non-zero weight: x `(n, d)`, y `(n, c)`, weights `(n,)` and known noise `(n, c)`."""

    x: Tensor
    y: Tensor
    weights: Tensor
    noise: Tensor | None


class _Given(NamedTuple):
    """The same rows before encoding, and the names of the targets."""

    table: Table
    y: Tensor
    weights: Tensor
    noise: Tensor | None
    target_names: list[str] | None

    def encoded(self, encoder: Encoder, owner: str, device: torch.device) -> Examples:
        x, noise = encoder.transform(self.table, owner), self.noise
        return Examples(
            x.to(device), self.y.to(device), self.weights.to(device), noise if noise is None else noise.to(device)
        )


def _read(X: Any, y: Any, sample_weight: Any, noise_variance: Any, order: list[str] | None = None) -> _Given:
    table = read_table(X)
    shape = (table.rows, len(table.columns))
    if table.rows == 0:
        raise ValueError(f"X has no rows: 0 sample(s) (shape={shape}) while a minimum of 1 is required.")
    if not table.columns:
        raise ValueError(f"X has no columns: 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    targets, names = read_targets(y, table.rows, order)
    weights, noise = read_weights(sample_weight, table.rows), read_noise(noise_variance, *targets.shape)
    kept = weights > 0
    return _Given(
        table.take(kept.numpy()), targets[kept], weights[kept], noise if noise is None else noise[kept], names
    )


class Regressor(RegressorMixin, BaseEstimator, ABC):
    """The base of dkgp's regressors. A family supplies `_check_options`, `_fit` and `_describe`.

    A fit works on local values and stores them together at the end, so one that fails or is
    interrupted leaves the earlier model as it was.
    """

    posterior_: Posterior
    diagnostics_: dict[str, Any]
    _encoder: Encoder
    _target_names: list[str] | None

    @abstractmethod
    def _check_options(self) -> None:
        """Refuse bad values of the family's own options."""

    @abstractmethod
    def _fit(self, data: Examples, encoder: Encoder, options: Options) -> dict[str, Any]:
        """Train, and return the fitted attributes, `posterior_` and `diagnostics_` among them."""

    @abstractmethod
    def _describe(self, posterior: Posterior, diagnostics: dict[str, Any]) -> dict[str, Any]:
        """The fitted attributes that change whenever the posterior does, `diagnostics_` among them."""

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, validation_data: Any = None, noise_variance: Any = None
    ) -> Self:
        """Fit the model.

        Args:
            X: A pandas or polars frame, an array or a tensor, `(n, d)`, in raw units.
            y: `(n,)`, or `(n, c)` for c outputs. One column counts as `(n,)`.
            sample_weight: Multiplies each row's log likelihood, and weights the scaling. A weight
                of 2 is a repeated row, and a weight of 0 a removed one.
            validation_data: A pair `(X, y)` of held-out rows. Their mean log density and RMSE go into
                `diagnostics_`. They are not trained on.
            noise_variance: Each row's known noise variance, `(n,)` or `(n, c)`, in place of learned
                noise. A new observation then has their mean.
        """
        options, owner = Options.of(self), type(self).__name__
        self._check_options()
        with differentiating():
            given = _read(X, y, sample_weight, noise_variance)
            encoder = Encoder.fit(given.table, given.weights.numpy())
            held_out = _held_out(validation_data, given, encoder, owner, options.device)
            fitted = self._fit(given.encoded(encoder, owner, options.device), encoder, options)
            fitted |= self._describe(fitted["posterior_"], fitted["diagnostics_"])
            if held_out is not None:
                fitted["diagnostics_"] |= _scores(fitted["posterior_"], held_out)
        names = given.table.names
        if names is not None and all(isinstance(name, str) for name in names):
            fitted["feature_names_in_"] = np.array(names, dtype=object)
        fitted |= {"n_features_in_": len(encoder.fields), "encoded_columns_": encoder.layout()[0]}
        fitted |= {"_encoder": encoder, "_target_names": given.target_names}
        self.__dict__ = {name: value for name, value in vars(self).items() if not name.endswith("_")} | fitted
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, noise_variance: Any = None) -> Self:
        """Condition on more rows, keeping the scaling, the levels and the hyperparameters.

        On an unfitted model this is `fit`. The arguments are `fit`'s.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight, noise_variance=noise_variance)
        posterior = self.posterior_
        with torch.inference_mode(False), torch.no_grad():
            given = _read(X, y, sample_weight, noise_variance, self._target_names)
            _check_outputs(given.y, posterior.output_shape.numel())
            x, y, weights, noise = given.encoded(self._encoder, type(self).__name__, posterior.device)
            noise = None if noise is None else noise.squeeze(1)
            posterior = posterior.condition_on(x, y.squeeze(1), noise, weights=weights)
            kept = {key: value for key, value in self.diagnostics_.items() if not key.startswith("validation_")}
            self.__dict__.update(self._describe(posterior, kept), posterior_=posterior)
        return self

    def encode(self, X: Any) -> Tensor:
        """The float64 tensor that `posterior_` takes. Numbers are unscaled; see `encoded_columns_`."""
        self._require_fit()
        return self._encoder.transform(read_table(X), type(self).__name__).to(self.posterior_.device)

    def predict_dist(self, X: Any, joint: bool = False, latent: bool = False) -> ArrayPredictive:
        """The predictive distribution at the rows of X, with `interval`, `log_prob`, `quantile` and more.

        Args:
            X: Rows with the training columns. Named columns may come in any order.
            joint: Include the covariance between the rows.
            latent: Describe the function itself, and not a new noisy observation.
        """
        x = self.encode(X)
        return ArrayPredictive(self.posterior_(x, joint=joint, latent=latent))

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False, latent: bool = False) -> Any:
        """The predictive mean, `(m,)` or `(m, c)`.

        Args:
            X: Rows with the training columns. Named columns may come in any order.
            return_std: Also return standard deviations, shaped like the mean.
            return_cov: Also return the covariance between the rows, `(m, m)` or `(m, m, c)`.
            latent: Give those of the function itself, and not of a new noisy observation.
        """
        if return_std and return_cov:
            raise ValueError("Ask for return_std or return_cov, not both. The covariance's diagonal is std squared.")
        if not (return_std or return_cov):
            x = self.encode(X)
            return to_array(self.posterior_.mean(x))
        dist = self.predict_dist(X, joint=return_cov, latent=latent)
        mean = dist.mean
        if return_std:
            return mean, dist.std
        if mean.ndim == 1:
            return mean, dist.covariance
        return mean, dist.covariance.reshape(2 * mean.shape).diagonal(axis1=1, axis2=3).copy()

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0, latent: bool = False) -> np.ndarray:
        """Joint draws at the rows of X, `(m, n_samples)` or `(m, c, n_samples)`.

        They are new noisy observations, or with `latent` the function itself. As in scikit-learn, the
        default seed is 0; `None` gives different draws at every call.
        """
        count, generator = check_count("n_samples", n_samples), generator_from("random_state", random_state)
        return np.moveaxis(self.predict_dist(X, joint=True, latent=latent).sample(count, generator), 0, -1)

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit(X, y) first.")

    def __sklearn_is_fitted__(self) -> bool:
        return "posterior_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.multi_output = True
        return tags

    def _to_state(self) -> dict[str, Any]:
        options = self.get_params(deep=False)
        scikit_learns = ("_metadata_request", "_sklearn", "_skl_")
        fitted = {k: v for k, v in vars(self).items() if k not in options and not k.startswith(scikit_learns)}
        return {"options": options, "fitted": fitted}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        estimator = cls(**state["options"])
        estimator.__dict__.update({name: value for name, value in state["fitted"].items() if not hasattr(cls, name)})
        return estimator


def _check_outputs(y: Tensor, expected: int) -> None:
    if y.shape[1] != expected:
        raise ValueError(f"y has {y.shape[1]} output(s), but the model has {expected}. Pass the same targets.")


def _held_out(pair: Any, training: _Given, encoder: Encoder, owner: str, device: torch.device) -> Examples | None:
    if pair is None:
        return None
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"validation_data must be a pair (X, y), not a {type(pair).__name__}.")
    try:
        given = _read(pair[0], pair[1], None, None, training.target_names)
        _check_outputs(given.y, training.y.shape[1])
        return given.encoded(encoder, owner, device)
    except (ValueError, TypeError) as error:
        raise type(error)(f"In validation_data: {error}") from None


def _scores(posterior: Posterior, data: Examples) -> dict[str, float]:
    predictive, y = posterior(data.x), data.y.squeeze(1)
    return {
        "validation_log_likelihood": predictive.log_prob(y).sum().item() / len(y),
        "validation_rmse": (predictive.mean - y).square().mean().sqrt().item(),
    }
