"""What every estimator does, whatever its family: tables in, a posterior kept, NumPy arrays out."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from torch import Tensor

from dkgp import linalg
from dkgp._checks import check_count
from dkgp._state import differentiating, generator_from
from dkgp.estimators.options import Options
from dkgp.predictive import ArrayPredictive, Posterior
from dkgp.tables import Encoder, Table, read_noise, read_weights
from dkgp.tables.images import ImageEncoder, Images, read_inputs


class Examples(NamedTuple):
    """Encoded rows of non-zero weight: x `(n, ...)`, y `(n, c)`, weights `(n,)` and known noise `(n, c)`."""

    x: Tensor
    y: Tensor
    weights: Tensor
    noise: Tensor | None


class _Given(NamedTuple):
    """The same rows before encoding, and the targets' names or classes."""

    table: Table | Images
    y: Tensor
    weights: Tensor
    noise: Tensor | None
    targets: Any

    def encoded(self, encoder: Encoder | ImageEncoder, owner: str, device: torch.device) -> Examples:
        x, noise = encoder.transform(self.table, owner), self.noise
        return Examples(
            x.to(device), self.y.to(device), self.weights.to(device), noise if noise is None else noise.to(device)
        )


class Estimator(BaseEstimator, ABC):
    """The base of dkgp's estimators. A family supplies `_check_options` and `_fit`.

    A fit works on local values and stores them together at the end, so one that fails or is
    interrupted leaves the earlier model as it was.
    """

    posterior_: Posterior
    diagnostics_: dict[str, Any]
    _encoder: Encoder | ImageEncoder
    # Where the targets' names or classes are kept.
    _targets_attribute: ClassVar[str]
    # Whether images reach the posterior as flat rows, as kernels take them.
    _flattens_images: ClassVar[bool] = True

    @abstractmethod
    def _check_options(self) -> None:
        """Refuse bad values of the family's own options."""

    @abstractmethod
    def _fit(
        self, data: Examples, held_out: Examples | None, encoder: Any, targets: Any, options: Options
    ) -> dict[str, Any]:
        """Train, and return the fitted attributes, `posterior_` and `diagnostics_` among them."""

    @abstractmethod
    def _read_targets(self, y: Any, kept: np.ndarray, known: Any) -> tuple[Tensor, Any]:
        """The kept rows' targets `(n, c)`, and their names or classes, which may be known already."""

    @abstractmethod
    def predict_dist(self, X: Any, joint: bool = False, latent: bool = False) -> ArrayPredictive:
        """The predictive distribution at the rows of X."""

    def _describe(self, posterior: Posterior, diagnostics: dict[str, Any]) -> dict[str, Any]:
        """The fitted attributes that change whenever the posterior does, `diagnostics_` among them."""
        return {"diagnostics_": diagnostics}

    def set_params(self, **params: Any) -> Self:
        """Set options, as in scikit-learn. `kernel__name` sets a parameter of the kernel that was passed."""
        for key in params:
            owner = key.partition("__")[0]
            if owner != key and params.get(owner, getattr(self, owner, "")) is None:
                raise ValueError(f"{key} cannot be set while {owner} is None. Pass one, such as kernel=Matern().")
        return super().set_params(**params)

    def encode(self, X: Any) -> Tensor:
        """The tensor that `posterior_` takes. Numbers are unscaled; see `encoded_columns_`. A GP's images are flat."""
        self._require_fit()
        return self._encoder.transform(read_inputs(X), type(self).__name__).to(self.posterior_.device)

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0, latent: bool = False) -> np.ndarray:
        """Joint draws at the rows of X, `(m, n_samples)` or `(m, c, n_samples)`.

        They are new noisy observations, or with `latent` the function itself. As in scikit-learn, the
        default seed is 0; `None` gives different draws at every call.
        """
        count, generator = check_count("n_samples", n_samples), generator_from("random_state", random_state)
        return np.moveaxis(self.predict_dist(X, joint=True, latent=latent).sample(count, generator), 0, -1)

    def _fit_anew(self, X: Any, y: Any, weights: Any, noise: Any, validation_data: Any, targets: Any = None) -> Self:
        options = Options.of(self)
        self._check_options()
        with differentiating(), linalg.remembering():
            given = self._read(X, y, weights, noise, targets)
            table = given.table
            encoder = (
                ImageEncoder(table.shape[1:], self._flattens_images)
                if isinstance(table, Images)
                else Encoder.fit(table, given.weights.numpy())
            )
            held_out = self._held_out(validation_data, given, encoder, options.device)
            data = given.encoded(encoder, type(self).__name__, options.device)
            fitted = self._fit(data, held_out, encoder, given.targets, options)
            fitted |= self._describe(fitted["posterior_"], fitted["diagnostics_"])
            if held_out is not None:
                fitted["diagnostics_"] |= _scores(fitted["posterior_"], held_out)
        names = given.table.names
        if names is not None and all(isinstance(name, str) for name in names):
            fitted["feature_names_in_"] = np.array(names, dtype=object)
        fitted |= {"n_features_in_": encoder.n_features, "encoded_columns_": encoder.layout()[0]}
        fitted |= {"_encoder": encoder, self._targets_attribute: given.targets}
        self.__dict__ = {name: value for name, value in vars(self).items() if not name.endswith("_")} | fitted
        return self

    def _add_rows(self, X: Any, y: Any, sample_weight: Any, noise_variance: Any) -> Self:
        posterior = self.posterior_
        with torch.inference_mode(False), torch.no_grad():
            given = self._read(X, y, sample_weight, noise_variance, getattr(self, self._targets_attribute))
            _check_outputs(given.y, posterior.output_shape.numel())
            x, y, weights, noise = given.encoded(self._encoder, type(self).__name__, posterior.device)
            noise = None if noise is None else noise.squeeze(1)
            posterior = posterior.condition_on(x, y.squeeze(1), noise, weights=weights)
            kept = {key: value for key, value in self.diagnostics_.items() if not key.startswith("validation_")}
            self.__dict__.update(self._describe(posterior, kept), posterior_=posterior)
        return self

    def _read(self, X: Any, y: Any, sample_weight: Any, noise_variance: Any, targets: Any) -> _Given:
        table = read_inputs(X)
        shape = table.shape
        if table.rows == 0:
            raise ValueError(f"X has no rows: 0 sample(s) (shape={shape}) while a minimum of 1 is required.")
        if 0 in shape:
            raise ValueError(f"X has no columns: 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
        if y is None:
            raise ValueError("Fitting requires y to be passed, but the target y is None.")
        weights = read_weights(sample_weight, table.rows)
        kept = weights > 0
        values, targets = self._read_targets(y, kept.numpy(), targets)
        noise = read_noise(noise_variance, table.rows, values.shape[1])
        return _Given(table.take(kept.numpy()), values, weights[kept], noise if noise is None else noise[kept], targets)

    def _held_out(
        self, pair: Any, training: _Given, encoder: Encoder | ImageEncoder, device: torch.device
    ) -> Examples | None:
        if pair is None:
            return None
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"validation_data must be a pair (X, y), not a {type(pair).__name__}.")
        try:
            given = self._read(pair[0], pair[1], None, None, training.targets)
            _check_outputs(given.y, training.y.shape[1])
            return given.encoded(encoder, type(self).__name__, device)
        except (ValueError, TypeError) as error:
            raise type(error)(f"In validation_data: {error}") from None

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


def _scores(posterior: Posterior, data: Examples) -> dict[str, float]:
    predictive, y = posterior(data.x), data.y.squeeze(1)
    scores = {"validation_log_likelihood": predictive.log_prob(y).nansum().item() / len(y)}
    if predictive.mean.shape == y.shape:
        scores["validation_rmse"] = (predictive.mean - y).square().nanmean().sqrt().item()
    return scores
