"""What every estimator does, whatever its family: tables in, a posterior kept, NumPy arrays out."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from torch import Tensor

from dkgp import linalg
from dkgp._checks import check_count
from dkgp._state import differentiating, generator_from, locked, seeded
from dkgp._warnings import noting
from dkgp.estimators import identity, shards, warping
from dkgp.estimators.examples import Examples, Given
from dkgp.estimators.options import Options
from dkgp.estimators.sketch import sketch
from dkgp.estimators.summary import Summary, summarize
from dkgp.kernels.summary import location_and_scale
from dkgp.posteriors import Warped, bare
from dkgp.predictive import ArrayPredictive, Posterior
from dkgp.predictive.limits import require_draws
from dkgp.runtime import ranks, transport
from dkgp.runtime.checkpoint import checkpointing, remembered
from dkgp.tables import Encoder, read_noise, read_weights
from dkgp.tables.images import ImageEncoder, Images, read_inputs
from dkgp.tables.targets import check_indexes


class Estimator(BaseEstimator, ABC):
    """The base of dkgp's estimators. A family supplies `_check_options` and `_fit`.

    A fit works on local values and stores them together at the end, so one that fails or is
    interrupted leaves the earlier model as it was. Methods that change the model hold its lock, as `save` does.
    """

    posterior_: Posterior
    diagnostics_: dict[str, Any]
    checkpoint: Any
    device: Any
    distributed: bool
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
    def _own_targets(self, y: Any, kept: np.ndarray) -> Any:
        """The names or classes that one rank's rows show."""

    @abstractmethod
    def _common_targets(self, each: list[Any]) -> Any:
        """Those of all ranks, from each one's."""

    @abstractmethod
    def predict_dist(self, X: Any, joint: bool = False, latent: bool = False) -> ArrayPredictive:
        """The predictive distribution at the rows of X."""

    def _describe(self, posterior: Posterior, diagnostics: dict[str, Any]) -> dict[str, Any]:
        """The fitted attributes that change whenever the posterior does, `diagnostics_` among them."""
        return {"diagnostics_": diagnostics}

    @locked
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
        self._require_fit()
        rows = X.shape[0] if getattr(X, "shape", None) else 0
        require_draws(count, rows, 3, self.posterior_.device)  # before the covariance is computed
        return np.moveaxis(self.predict_dist(X, joint=True, latent=latent).sample(count, generator), 0, -1)

    def summary(self) -> Summary:
        """What was learned, in the caller's units, and any warnings: text, which a notebook shows as tables."""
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
    def _fit_anew(self, X: Any, y: Any, weights: Any, noise: Any, validation_data: Any, targets: Any = None) -> Self:
        with ranks.sharing(self.distributed), noting() as notes:
            options = Options.of(self)
            self._check_options()
            if hasattr(self, "warp"):
                warping.check(self)
            remedy = "Use fewer rows, columns or outputs, or lower batch_size, n_inducing or the model's size."
            with differentiating(), linalg.kernel_cache(), linalg.within_memory("The fit", remedy):
                given, example, encoder = self._training_rows(X, y, weights, noise, targets)
                held_out = self._held_out(validation_data, example, encoder, options.device)
                data = given and given.encoded(encoder, type(self).__name__, options.device)
                with checkpointing(self.checkpoint, lambda: identity.of_fit(self, data, held_out)) as seconds:
                    deadline = options.deadline and options.deadline - seconds
                    options = replace(options, seed=remembered(lambda: options.seed), deadline=deadline)
                    with seeded(options.seed, self._given_kernels()):
                        fitted = self._fit_everywhere(data, held_out, encoder, example.targets, options)
            label = getattr(y, "name", None)
            fitted = ranks.agreed(
                fitted | {"warnings_": notes, "_target_label": label if isinstance(label, str) else None}
            )
        names = example.table.names
        if names is not None and all(isinstance(name, str) for name in names):
            fitted["feature_names_in_"] = np.array(names, dtype=object)
        fitted |= {"n_features_in_": encoder.n_features, "encoded_columns_": encoder.layout()[0]}
        fitted |= {"_encoder": encoder, self._targets_attribute: example.targets}
        self.__dict__ = {name: value for name, value in vars(self).items() if not name.endswith("_")} | fitted
        return self

    def _given_kernels(self) -> list[torch.nn.Module]:
        """The caller's kernel and mean. Either may draw at its first call, as random Fourier features do."""
        return [one for name in ("kernel", "mean") if isinstance(one := getattr(self, name, None), torch.nn.Module)]

    def _training_rows(
        self, X: Any, y: Any, weights: Any, noise: Any, targets: Any
    ) -> tuple[Given | None, Given, Encoder | ImageEncoder]:
        """This rank's rows if it has any, some rows that show the form of all, and their encoder."""
        if ranks.active():
            identity.check_ranks(self)
            given, example = shards.read(self, X, y, weights, noise, targets)
        else:
            given = example = self._read(X, y, weights, noise, targets)
        if isinstance(table := example.table, Images):
            return given, example, ImageEncoder(table.shape[1:], self._flattens_images)
        return given, example, shards.encoder(given) if ranks.active() else Encoder.fit(table, example.weights.numpy())

    def _fit_everywhere(
        self, data: Examples | None, held_out: Examples | None, encoder: Any, targets: Any, options: Options
    ) -> dict[str, Any]:
        """The fitted attributes. Of several ranks', those of rank 0 are the ones to keep."""
        fitter, (rows, whole) = identity.with_common_network(self), shards.shared_out(self, data)
        if whole and ranks.rank():
            return {}
        with ranks.alone() if whole else nullcontext():
            fitted = fitter._fit_warped(rows, held_out, encoder, targets, options)
            sample = rows.sample()
            sample = sample.take(slice(None, None, 1 + len(sample.x) // ranks.SAMPLE_ROWS))
            fitted["_sketch"] = sketch(sample.x, sample.y)
            spreads = location_and_scale(sample.x, sample.weights) if isinstance(encoder, Encoder) else None
            fitted |= {"_n_rows": ranks.count(len(rows.x)), "_spreads": spreads and (spreads[1] * spreads[2]).tolist()}
        fitted = self._described(fitted)
        if held_out is not None and ranks.rank() == 0:
            with ranks.alone():
                fitted["diagnostics_"] |= _scores(fitted["posterior_"], held_out)
        return fitted

    def _fit_warped(
        self, data: Examples, held_out: Examples | None, encoder: Any, targets: Any, options: Options
    ) -> dict[str, Any]:
        if not (name := getattr(self, "warp", None)):
            return self._fit(data, held_out, encoder, targets, options)
        warp = warping.choose(name, data, encoder.layout()[1], options)
        fitted = self._fit(
            warping.warped(warp, data), held_out and warping.warped(warp, held_out), encoder, targets, options
        )
        inner = fitted["posterior_"]
        return fitted | {
            "posterior_": Warped(inner, warp.knee.view(inner.output_shape), warping.log_jacobian(warp, data))
        }

    def _described(self, fitted: dict[str, Any]) -> dict[str, Any]:
        """The attributes, with those that follow from their posterior. The evidence is that of the caller's targets."""
        posterior = fitted["posterior_"]
        fitted = fitted | self._describe(bare(posterior), fitted["diagnostics_"])
        if isinstance(posterior, Warped) and "log_marginal_likelihood_value_" in fitted:
            fitted["log_marginal_likelihood_value_"] += posterior.log_jacobian
        return fitted

    @property
    def _bare(self) -> Posterior:
        """The family's own posterior, behind any warp or repair."""
        return bare(self.posterior_)

    def _add_rows(self, X: Any, y: Any, sample_weight: Any, noise_variance: Any) -> Self:
        # A model that was fitted across ranks can still take rows in one process.
        with torch.inference_mode(False), torch.no_grad(), noting() as notes:
            with ranks.sharing(self.distributed and transport.is_launched()):
                rows = self._rows_like_training(X, y, sample_weight, noise_variance)
            noise = None if rows.noise is None else rows.noise.squeeze(1)
            posterior = self.posterior_.condition_on(rows.x, rows.y.squeeze(1), noise, weights=rows.weights)
            kept = {key: value for key, value in self.diagnostics_.items() if not key.startswith("validation_")}
            fitted = self._described({"posterior_": posterior, "diagnostics_": kept})
        count, earlier = getattr(self, "_n_rows", None), getattr(self, "warnings_", [])
        self.__dict__.update(
            fitted, _n_rows=count and count + len(rows.x), warnings_=list(dict.fromkeys(earlier + notes))
        )
        return self

    def _rows_like_training(self, X: Any, y: Any, sample_weight: Any = None, noise_variance: Any = None) -> Examples:
        known = getattr(self, self._targets_attribute), self.posterior_.output_shape.numel()
        return self._further_rows((X, y, sample_weight, noise_variance), *known, self._encoder, self.posterior_.device)

    def _further_rows(
        self, arguments: tuple[Any, ...], targets: Any, outputs: int, encoder: Any, device: torch.device
    ) -> Examples:
        """Rows like those of training, from all ranks."""
        if ranks.active():
            given, example = shards.read(self, *arguments, targets)  # type: ignore[call-arg]
        else:
            given = example = self._read(*arguments, targets)  # type: ignore[call-arg]
        _check_outputs(example.y, outputs)
        return shards.encoded(given, encoder, type(self).__name__, device)

    def _read(self, X: Any, y: Any, sample_weight: Any, noise_variance: Any, targets: Any) -> Given:
        table = read_inputs(X)
        shape = table.shape
        if table.rows == 0:
            raise ValueError(f"X has no rows: 0 sample(s) (shape={shape}) while a minimum of 1 is required.")
        if 0 in shape:
            raise ValueError(f"X has no columns: 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
        if y is None:
            raise ValueError("Fitting requires y to be passed, but the target y is None.")
        check_indexes(X, y=y, sample_weight=sample_weight, noise_variance=noise_variance)
        weights = read_weights(sample_weight, table.rows)
        kept = weights > 0
        values, targets = self._read_targets(y, kept.numpy(), targets)
        noise = read_noise(noise_variance, table.rows, values.shape[1])
        return Given(table.take(kept.numpy()), values, weights[kept], noise if noise is None else noise[kept], targets)

    def _held_out(
        self, pair: Any, training: Given, encoder: Encoder | ImageEncoder, device: torch.device
    ) -> Examples | None:
        if not ranks.count(pair is not None):
            return None
        if pair is not None and (not isinstance(pair, tuple | list) or len(pair) != 2):
            raise TypeError(f"validation_data must be a pair (X, y), not a {type(pair).__name__}.")
        try:
            arguments = *(pair or (None, None)), None, None
            return self._further_rows(arguments, training.targets, training.y.shape[1], encoder, device)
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
        estimator, fitted = cls(**state["options"]), state["fitted"]
        if str(estimator.device).partition(":")[0] != "cpu":
            estimator.device = None  # a file is opened on the CPU, perhaps on a machine with nothing else
        if fitted.keys() & {"posterior_", "_encoder"} and not (
            isinstance(fitted["posterior_"], Posterior) and isinstance(fitted["_encoder"], Encoder | ImageEncoder)
        ):
            raise TypeError("the estimator lacks its posterior or its encoder")
        estimator.__dict__.update({name: value for name, value in fitted.items() if not hasattr(cls, name)})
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
