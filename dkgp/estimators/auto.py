"""AutoGP: regression and classification on a table by a stack of GPs, in one call."""

import os
from typing import Any

import numpy as np
import torch

from dkgp.estimators.base import Estimator
from dkgp.estimators.classifier import Classifier
from dkgp.estimators.regressor import Regressor
from dkgp.families import AutoGP, Verbose
from dkgp.posteriors import outputs_of
from dkgp.posteriors.main_effects import main_effects
from dkgp.predictive import ArrayPredictive
from dkgp.predictive.arrays import to_array


class Stacked(Estimator):
    """An estimator whose posterior is a mixture of named members."""

    _family = AutoGP

    def _each_output(self, values: list[Any]) -> Any:
        return values if self.posterior_.output_shape else values[0]

    @property
    def members_(self) -> list[Any]:
        """The names of the members that have weight, from the heaviest; a list of such lists for several outputs."""
        self._require_fit()
        return self._each_output([stack.names for stack in outputs_of(self.posterior_)])

    @property
    def weights_(self) -> np.ndarray | list[np.ndarray]:
        """The weights of `members_`, which add up to 1; a list of such arrays for several outputs."""
        self._require_fit()
        return self._each_output([to_array(stack.weights) for stack in outputs_of(self.posterior_)])

    def predict_components(self, X: Any) -> dict[str, ArrayPredictive]:
        """Take the latent function apart, into a level, each column's own effect, and their interactions.

        A column's effect is its partial dependence: how far the function moves from its level when that column is set
        to the row's value, on average over 24 training rows. The moments come from 200 functions drawn from the
        posterior, and a column with over 100 different values in X is interpolated between 100 of them, unless it is a
        date. The components' means add up to that of `predict_dist(X, latent=True)`, and their variances do not.

        Args:
            X: m rows with the training columns.

        Returns:
            A Gaussian distribution with values `(m,)` or `(m, c)` for `"mean"`, for each column by name (or as `"x0"`
                and so on), and for `"interactions"`, which is the rest. They are in the target's units, or for a
                classifier in logits.
        """
        x, names = self.encode(X), getattr(self, "_target_names", None)
        parts = main_effects(self.posterior_, x, self._encoder.layout()[1])
        return {name: ArrayPredictive(part, names) for name, part in parts.items()}


class AutoGPRegressor(Regressor, Stacked):
    """The most accurate predictive distribution that dkgp can give for an ordinary table, with nothing to tune.

    It fits several GPs, scores each on rows that its hyperparameters never saw, and mixes them by stacking. Between
    them they have linear, additive and interaction terms, thresholds, warps of the columns and of the target, a learned
    metric, noise that varies, heavy tails and seasons. On large tables, neighbours and a deep kernel join them. With
    under 20 distinct rows, known noise variances or censored targets, the plain GP is the only member.

    Args:
        max_time: A budget in seconds for the whole fit. Members are tried in order of their usual worth, and one is
            always fitted. Without a budget, the result does not depend on the machine's speed.
        random_state: Chooses the folds. `None` is seed 0, so fits repeat.
        warp: As for `GPRegressor`, and applied before the members' own. `"log"` keeps every interval above 0.
        max_iter: The most training steps for each member.
        warm_start: Keep a finished fit if the rows and the options are the same. Otherwise a fit starts afresh.
        device: A torch device. The CPU by default.
        dtype: The precision of training: by default float64 up to 600 rows, and float32 for most members above that.
            The posterior is float64 either way.
        verbose: Show progress bars. `"auto"` shows them for long work at a terminal or in a notebook.
        checkpoint: A file that keeps each member's training once it ends. If it exists, the fit goes on from there.
        distributed: Under `torchrun`, the ranks' rows are gathered and fitted by one, and all end with the same model.

    Attributes:
        posterior_ (Mixture): The torch-level posterior, which takes `encode(X)`.
        kernel_ (Kernel): The kernel of the heaviest member; a list of them for several outputs.
        noise_variance_ (float): That of a new observation, only if the errors looked Gaussian and of one size.
        log_marginal_likelihood_value_ (float): The log evidence of the heaviest member, or its bound.
        diagnostics_ (dict): The mixture's log density, RMSE and 95% coverage on the held-out rows.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step of the heaviest member.
        n_iter_ (int): The number of those steps.
        warnings_ (list): The messages of the warnings that the fit gave, which name any member that failed.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.random.default_rng(0).uniform(size=(60, 2))
        >>> model = dkgp.AutoGPRegressor(max_iter=10).fit(X, X[:, 0] + 2 * X[:, 1])
        >>> model.predict([[0.5, 0.5]]).round(1), model.weights_.sum().round(6).item()
        (array([1.5]), 1.0)
    """

    _takes_censored = True

    def __init__(
        self,
        max_time: float | None = None,
        random_state: Any = None,
        *,
        warp: str | None = None,
        max_iter: int | None = None,
        warm_start: bool = False,
        device: str | torch.device | None = None,
        dtype: Any = None,
        verbose: Verbose = "auto",
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> None:
        self._store(locals())


class AutoGPClassifier(Classifier, Stacked):
    """The most accurate class probabilities that dkgp can give for an ordinary table, with nothing to tune.

    It fits several GP classifiers, scores each on rows that it never saw, and mixes them by stacking. Between them they
    have linear, additive and interaction terms, thresholds, warps of the columns and seasons. On large tables,
    neighbours and a deep kernel join them. With under 20 distinct rows, the plain GP is the only member.

    Args:
        max_time: A budget in seconds for the whole fit. Members are tried in order of their usual worth, and one is
            always fitted. Without a budget, the result does not depend on the machine's speed.
        random_state: Chooses the folds. `None` is seed 0, so fits repeat.
        class_weight: `"balanced"`, or a dict from labels to weights. They reweight the predicted probabilities, and so
            the decision, but do not count as more evidence.
        max_iter: The most training steps for each member.
        warm_start: Keep a finished fit if the rows and the options are the same. Otherwise a fit starts afresh.
        device: A torch device. The CPU by default.
        dtype: The precision of training: by default float64 up to 600 rows, and float32 for most members above that.
            The posterior is float64 either way.
        verbose: Show progress bars. `"auto"` shows them for long work at a terminal or in a notebook.
        checkpoint: A file that keeps each member's training once it ends. If it exists, the fit goes on from there.
        distributed: Under `torchrun`, the ranks' rows are gathered and fitted by one, and all end with the same model.

    Attributes:
        posterior_ (Mixture): The torch-level posterior, which takes `encode(X)`.
        classes_ (ndarray): The labels, in the order of `predict_proba`'s columns.
        kernel_ (Kernel): The kernel of the heaviest member.
        log_marginal_likelihood_value_ (float): That member's bound on the log evidence, or under expectation
            propagation its leave-one-out log probability.
        diagnostics_ (dict): The mixture's mean log probability on the held-out rows.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step of the heaviest member.
        n_iter_ (int): The number of those steps.
        warnings_ (list): The messages of the warnings that the fit gave, which name any member that failed.

    Example:
        >>> import dkgp
        >>> X, y = [[0], [1], [8], [9]], ["low", "low", "high", "high"]
        >>> dkgp.AutoGPClassifier().fit(X, y).predict([[0.5], [8.5]]).tolist()
        ['low', 'high']
    """

    def __init__(
        self,
        max_time: float | None = None,
        random_state: Any = None,
        *,
        class_weight: str | dict[Any, float] | None = None,
        max_iter: int | None = None,
        warm_start: bool = False,
        device: str | torch.device | None = None,
        dtype: Any = None,
        verbose: Verbose = "auto",
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> None:
        self._store(locals())
