"""What every regressor does, whatever its family."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from torch import Tensor

from dkgp._state import locked
from dkgp.estimators import growth
from dkgp.estimators.attributes import likelihood_of, per_output
from dkgp.estimators.base import Estimator
from dkgp.estimators.observed import fourth_argument
from dkgp.likelihoods.records import unwrapped
from dkgp.posteriors import outputs_of
from dkgp.posteriors.quick import predict_row
from dkgp.predictive import ArrayPredictive
from dkgp.predictive.arrays import in_order, to_array
from dkgp.tables import read_targets, read_weights
from dkgp.tables.targets import check_indexes


class Regressor(RegressorMixin, Estimator):
    """The base of dkgp's regressors."""

    _targets_attribute = "_target_names"
    _target_names: list[str] | None
    # Whether it fits censored targets, though it has no `exposure`. Those that have one always do.
    _takes_censored = False

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        validation_data: Any = None,
        noise_variance: Any = None,
        censored: Any = None,
        gradients: Any = None,
    ) -> Self:
        """Fit the model.

        Args:
            X: A pandas or polars frame, an array or a tensor, `(n, d)`, in raw units.
            y: `(n,)`, or `(n, c)` for c outputs. One column counts as `(n,)`.
            sample_weight: Multiplies each row's log likelihood, and weights the scaling. A weight
                of 2 is a repeated row, and a weight of 0 a removed one.
            validation_data: A pair `(X, y)` of held-out rows. Their mean log density and RMSE go into
                `diagnostics_`. They are not trained on. If training rows are censored, it may be `(X, y, censored)`.
            noise_variance: Each row's known noise variance, `(n,)` or `(n, c)`, in place of learned
                noise. A new observation then has their mean.
            censored: For each row or each value of y, 0 where y is exact, +1 (or `True`) where the truth is above y,
                and -1 where it is below. Predictions describe the truth. Machines and Laplace do not take it.
            gradients: The slopes of y in the columns of X, `(n, d)` or `(n, d, c)`, in the caller's units, and NaN
                where they are unknown. A frame or a dict may hold only some columns. Only `GPRegressor` takes them.

        Returns:
            The estimator itself.
        """
        known = fourth_argument(self, noise_variance, censored, gradients)
        return self._fit_anew(X, y, sample_weight, known, validation_data)

    @locked
    def partial_fit(
        self, X: Any, y: Any, sample_weight: Any = None, noise_variance: Any = None, censored: Any = None
    ) -> Self:
        """Condition on more rows. After `fit`, the scaling, the levels and the hyperparameters stay as they are.

        On an unfitted model this is `fit`, and later calls fit again on all rows whenever those have grown by more than
        half, or show something new such as a level. The first such fit that growth brings to 2,000 rows is the last.

        Args:
            X: k new rows with the training columns.
            y: Their targets, `(k,)` or `(k, c)`.
            sample_weight: Multiplies each row's log likelihood, `(k,)`.
            noise_variance: Each row's known noise variance, shaped like y. By default the model's own.
            censored: Their censoring codes, as for `fit`. By default they are exact.

        Returns:
            The estimator itself.
        """
        known = fourth_argument(self, noise_variance, censored)
        if self.__sklearn_is_fitted__():
            growth.add(self, X, y, sample_weight, known)
        else:
            more = {} if censored is None else {"censored": censored}  # a subclass's `fit` may lack it
            self.fit(X, y, sample_weight, noise_variance=noise_variance, **more)
            growth.begin(self, X, y, sample_weight, known)
        return self

    def predict_dist(self, X: Any, joint: bool = False, latent: bool = False) -> ArrayPredictive:
        """Return the predictive distribution at the m rows of X. Its mean is `(m,)`, or `(m, c)`.

        Args:
            X: Rows with the training columns. Named columns may come in any order.
            joint: Include the covariance between the rows.
            latent: Describe the function itself, and not a new noisy observation.
        """
        posterior, x = self._posterior_and_inputs(X)
        return ArrayPredictive(posterior(x, joint=joint, latent=latent), self._target_names)

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False, latent: bool = False) -> Any:
        """Return the predictive mean, `(m,)` or `(m, c)`.

        Args:
            X: Rows with the training columns. Named columns may come in any order.
            return_std: Also return standard deviations, shaped like the mean.
            return_cov: Also return the covariance between the rows, `(m, m)` or `(m, m, c)`.
            latent: Give those of the function itself, and not of a new noisy observation.
        """
        if return_std and return_cov:
            raise ValueError("Ask for return_std or return_cov, not both. The covariance's diagonal is std squared.")
        # A subclass that has its own distribution also has its own standard deviations.
        if return_cov or (return_std and type(self).predict_dist is not Regressor.predict_dist):
            dist = self.predict_dist(X, joint=return_cov, latent=latent)
        else:
            posterior, x = self._posterior_and_inputs(X)
            if (quick := predict_row(posterior, x, return_std, latent)) is not None:
                return quick
            if not return_std:
                return to_array(posterior.mean(x))
            dist = ArrayPredictive(posterior(x, joint=False, latent=latent))
        mean = dist.mean
        if return_std:
            return mean, dist.std
        if mean.ndim == 1:
            return mean, dist.covariance
        return mean, dist.covariance.reshape(2 * mean.shape).diagonal(axis1=1, axis2=3).copy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² of the predictive mean, averaged over any outputs.

        Args:
            X: m rows with the training columns.
            y: Their targets, `(m,)` or `(m, c)`. Named outputs may come in any order. Unobserved values are left out.
            sample_weight: A weight for each row, `(m,)`.
        """
        self._require_fit()
        check_indexes(X, y=y, sample_weight=sample_weight)
        y = in_order(y, self._target_names)
        if not (self._targets_may_be_missing and self.posterior_.output_shape):
            return super().score(X, y, sample_weight)
        actual, weights = np.asarray(y, dtype=float), read_weights(sample_weight, len(y)).numpy()
        columns = zip(actual.T, self.predict(X).T, ~np.isnan(actual).T, strict=True)
        return float(np.mean([r2_score(a[s], p[s], sample_weight=weights[s]) for a, p, s in columns if s.any()]))

    @property
    def likelihood_(self) -> Any:
        """A frozen copy of the fitted likelihood, or a list for several outputs.

        Not for Laplace, correlated outputs or fidelities.
        """
        return per_output([unwrapped(likelihood_of(one)) for one in outputs_of(self.posterior_)])

    @property
    def _targets_may_be_missing(self) -> bool:
        return False

    def _read_targets(self, y: Any, kept: np.ndarray, known: Any) -> tuple[Tensor, Any]:
        values, names = read_targets(y, len(kept), known, self._targets_may_be_missing)
        return values[kept], names

    def _own_targets(self, y: Any, kept: np.ndarray) -> Any:
        return self._read_targets(y, kept, None)[1]

    def _common_targets(self, each: list[Any]) -> Any:
        return each[0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
