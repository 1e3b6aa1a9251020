"""Linearised Laplace, for regression and classification."""

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from dkgp._checks import check_choice
from dkgp.estimators import noise
from dkgp.estimators.classifier import Classifier
from dkgp.estimators.examples import Examples
from dkgp.estimators.laplace_base import LaplaceEstimator
from dkgp.estimators.laplace_fit import MissingClassesError
from dkgp.estimators.options import Options
from dkgp.estimators.regressor import Regressor
from dkgp.models.laplace.heads import LINKS
from dkgp.runtime import ranks
from dkgp.tables.targets import read_labels
from dkgp.training.run import Verbose


class LaplaceRegressor(Regressor, LaplaceEstimator):
    """A network's own predictions, with error bars from `dkgp.linearize`.

    `weights`, `structure`, `prior_precision` and `rank` are that function's, and the other arguments mean what they do
    for `GPRegressor`. With `validation_data`, those rows stop the training, and tune the prior and the noise.

    Args:
        network: Any module with an output for each target. It is copied. By default each target gets its own: a
            small ReLU network for up to 2,000 rows, a residual MLP for more, and a residual CNN for images.
        prefit: Leave the network's weights as they are. It then sees raw inputs, and must give raw targets.
        noise_variance: A known variance, or one for each output, in the targets' units squared.
        n_inducing: For `structure="functional"`, how many rows serve as inducing points. `"auto"` is exact for up
            to 4,096 rows times outputs.
        batch_size: The rows in a step: 128 for small tables and images, and otherwise 256 or 512.
        learning_rate: AdamW's largest step size: 0.01 for the small network, and otherwise 0.004.
        max_iter: The most training steps.
        max_time: A budget in seconds. If need be, the curvature comes from a sample of the rows.
        warm_start: Go on training the last fit's network. The small default network starts again, unless nothing has
            changed.
        dtype: The network's precision. By default its own.

    Attributes:
        prior_precision_ (float): The one that is used, or an array with one for each tensor.
        diagnostics_ (dict): Among others, the `structure` that is used, the tensors that were `skipped`, and the
            number of `curvature_rows`.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(-1, 1, 50)[:, None]
        >>> model = dkgp.LaplaceRegressor(max_iter=50).fit(X, np.abs(X[:, 0]))
        >>> mean, std = model.predict([[0.5], [5.0]], return_std=True)
        >>> float(mean[0].round(1)), bool(std[1] > 10 * std[0])
        (0.5, True)
    """

    def __init__(
        self,
        network: torch.nn.Module | None = None,
        *,
        prefit: bool = False,
        weights: str | Sequence[str] = "all",
        structure: str = "auto",
        prior_precision: Any = None,
        noise_variance: Any = None,
        rank: int = 200,
        n_inducing: int | str = "auto",
        batch_size: int | str = "auto",
        learning_rate: float | str = "auto",
        warp: str | None = None,
        standardize: bool = True,
        max_iter: int | None = None,
        max_time: float | None = None,
        warm_start: bool = False,
        device: str | torch.device | None = None,
        dtype: Any = None,
        random_state: Any = None,
        verbose: Verbose = "auto",
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> None:
        self.network = network
        self.prefit = prefit
        self.weights = weights
        self.structure = structure
        self.prior_precision = prior_precision
        self.noise_variance = noise_variance
        self.rank = rank
        self.n_inducing = n_inducing
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.warp = warp
        self.standardize = standardize
        self.max_iter = max_iter
        self.max_time = max_time
        self.warm_start = warm_start
        self.device = device
        self.dtype = dtype
        self.random_state = random_state
        self.verbose = verbose
        self.checkpoint = checkpoint
        self.distributed = distributed

    def _fit(
        self, data: Examples, held_out: Examples | None, encoder: Any, targets: Any, options: Options
    ) -> dict[str, Any]:
        each: list[Any] = noise.likelihoods("gaussian", self.noise_variance, data)
        known = None if each[0].learned else torch.stack([one.variance for one in each]).to(data.y)
        return self._fit_networks(data, held_out, encoder, known, 0, options)


class LaplaceClassifier(Classifier, LaplaceEstimator):
    """A network's own logits, with class probabilities that allow for what the data leaves open.

    The network gives a logit for each class, in the order of `classes_`, or one for two classes. The other arguments
    and the attributes are those of `LaplaceRegressor`. With no held-out rows, the default prior precision is
    `linearize`'s `"guarded"`.

    Args:
        link: How probabilities average over the logits: by the `"probit"` rule, or by `"sample"`.
    """

    def __init__(
        self,
        network: torch.nn.Module | None = None,
        *,
        prefit: bool = False,
        weights: str | Sequence[str] = "all",
        structure: str = "auto",
        prior_precision: Any = None,
        link: str = "probit",
        rank: int = 200,
        n_inducing: int | str = "auto",
        batch_size: int | str = "auto",
        learning_rate: float | str = "auto",
        standardize: bool = True,
        max_iter: int | None = None,
        max_time: float | None = None,
        warm_start: bool = False,
        device: str | torch.device | None = None,
        dtype: Any = None,
        random_state: Any = None,
        verbose: Verbose = "auto",
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> None:
        self.network = network
        self.prefit = prefit
        self.weights = weights
        self.structure = structure
        self.prior_precision = prior_precision
        self.link = link
        self.rank = rank
        self.n_inducing = n_inducing
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.standardize = standardize
        self.max_iter = max_iter
        self.max_time = max_time
        self.warm_start = warm_start
        self.device = device
        self.dtype = dtype
        self.random_state = random_state
        self.verbose = verbose
        self.checkpoint = checkpoint
        self.distributed = distributed

    def _check_options(self) -> None:
        super()._check_options()
        check_choice("link", self.link, LINKS)

    def _fit_anew(self, X: Any, y: Any, weights: Any, noise: Any, validation_data: Any, targets: Any = None) -> Self:
        """Labels that index a prefit network's logits need not cover them all."""
        with ranks.sharing(self.distributed):
            try:
                return super()._fit_anew(X, y, weights, noise, validation_data, targets)
            except MissingClassesError as error:
                labels, indices = read_labels(y, len(y), "y") if len(y) else np.zeros(0), np.arange(error.count)
                if targets is not None or labels.dtype.kind not in "iuf" or not np.isin(labels, indices).all():
                    raise ValueError(f"{error} To name all the classes, call partial_fit(X, y, classes=...).") from None
            return super()._fit_anew(X, y, weights, noise, validation_data, indices)

    def _fit(
        self, data: Examples, held_out: Examples | None, encoder: Any, targets: Any, options: Options
    ) -> dict[str, Any]:
        return self._fit_networks(data, held_out, encoder, None, len(targets), options)
