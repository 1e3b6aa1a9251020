"""Linearised Laplace, for regression and classification."""

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from dkgp.data import sharded
from dkgp.estimators.attributes import per_output
from dkgp.estimators.base import Estimator
from dkgp.estimators.classifier import Classifier
from dkgp.estimators.regressor import Regressor
from dkgp.families import Verbose
from dkgp.families.laplace import Laplace, MissingClassesError, prior_kernel
from dkgp.networks import copy_of
from dkgp.posteriors import outputs_of
from dkgp.tables.targets import read_labels


class _LaplaceEstimator(Estimator):
    @property
    def network_(self) -> Any:
        """A copy of the trained network; a list of them if each output has its own."""
        return per_output([copy_of(one._linearization.network) for one in outputs_of(self.posterior_)])

    @property
    def kernel_(self) -> Any:
        """The linearised network's prior, averaged over its outputs, as a kernel on flattened rows."""
        return per_output([prior_kernel(one) for one in outputs_of(self.posterior_)])


class LaplaceRegressor(Regressor, _LaplaceEstimator):
    """A network's own predictions, with error bars from `dkgp.linearize`.

    With `validation_data`, those rows stop the training, and tune the prior and the noise.

    Args:
        network: Any module with an output for each target. It is copied. By default each target gets its own: a small
            ReLU network for up to 2,000 rows, a residual MLP for more, and a residual CNN for images.
        prefit: Leave the network's weights as they are. It then sees raw inputs, and must give raw targets.
        weights: Which are random: `"all"`, `"last_layer"`, or names of parameters or modules.
        structure: That of the GGN matrix: `"kron"` (KFAC), `"full"`, `"diag"`, `"lowrank"` or `"functional"`. `"auto"`
            takes an exact one where that is cheap, and otherwise the best that fits in memory.
        prior_precision: That of a zero-mean Gaussian on the weights: a number, or a list or dict with one for each
            tensor. `None` tunes one number, and `"per_tensor"` one for each tensor.
        noise_variance: A known variance, or one for each output, in the targets' units squared.
        rank: That of `"lowrank"`.
        n_inducing: For `structure="functional"`, how many rows serve as inducing points. `"auto"` is exact for up to
            4,096 rows times outputs.
        batch_size: The rows in a step: 128 for small tables and images, and otherwise 256 or 512.
        learning_rate: AdamW's largest step size: 0.01 for the small network, and otherwise 0.004.
        warp: For skewed positive targets, model their logarithm (`"log"`), or a `"learned"` compromise between that and
            no warp. Predictions come back in the caller's units; the kernel and the noise are on the warped scale.
        standardize: Whether a network that is trained here sees standardised inputs and targets.
        max_iter: The most training steps.
        max_time: A budget in seconds. If need be, the curvature comes from a sample of the rows.
        warm_start: Go on training the last fit's network. The small default network starts again, unless nothing has
            changed.
        device: A torch device. The CPU by default.
        dtype: The network's precision. By default its own.
        random_state: Seeds the starting values, the held-out rows and the minibatches. `None` is seed 0, so fits
            repeat.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.
        checkpoint: A file that keeps the state of a long fit. If it exists, the fit goes on from there.
        distributed: Under `torchrun`, each rank passes its own rows, and all end with the same model.

    Attributes:
        posterior_ (Posterior): The torch-level posterior, which takes `encode(X)`.
        prior_precision_ (float): The one that is used, or an array with one for each tensor.
        log_marginal_likelihood_value_ (float): The Laplace approximation to the log evidence.
        diagnostics_ (dict): Among others, the `structure` that is used, the tensors that were `skipped`, and the number
            of `curvature_rows`.
        noise_variance_ (float): That of a new observation; `(c,)` for several outputs.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step.
        n_iter_ (int): The number of steps; the most of any output.
        warnings_ (list): The messages of the warnings that the fit gave.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(-1, 1, 50)[:, None]
        >>> model = dkgp.LaplaceRegressor(max_iter=50).fit(X, np.abs(X[:, 0]))
        >>> mean, std = model.predict([[0.5], [5.0]], return_std=True)
        >>> float(mean[0].round(1)), bool(std[1] > 10 * std[0])
        (0.5, True)
    """

    _family = Laplace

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
        self._store(locals())


class LaplaceClassifier(Classifier, _LaplaceEstimator):
    """A network's own logits, with class probabilities that allow for what the data leaves open.

    With no held-out rows, the default prior precision is `linearize`'s `"guarded"`.

    Args:
        network: Any module that gives a logit for each class, in the order of `classes_`, or one for two classes. It is
            copied. By default a small ReLU network for up to 2,000 rows, a residual MLP for more, and a residual CNN
            for images.
        prefit: Leave the network's weights as they are. It then sees raw inputs.
        weights: Which are random: `"all"`, `"last_layer"`, or names of parameters or modules.
        structure: That of the GGN matrix: `"kron"` (KFAC), `"full"`, `"diag"`, `"lowrank"` or `"functional"`. `"auto"`
            takes an exact one where that is cheap, and otherwise the best that fits in memory.
        prior_precision: That of a zero-mean Gaussian on the weights: a number, or a list or dict with one for each
            tensor. `None` tunes one number, and `"per_tensor"` one for each tensor.
        link: How probabilities average over the logits: by the `"probit"` rule, or by `"sample"`.
        rank: That of `"lowrank"`.
        n_inducing: For `structure="functional"`, how many rows serve as inducing points. `"auto"` is exact for up to
            4,096 rows times outputs.
        batch_size: The rows in a step: 128 for small tables and images, and otherwise 256 or 512.
        learning_rate: AdamW's largest step size: 0.01 for the small network, and otherwise 0.004.
        standardize: Whether a network that is trained here sees standardised inputs.
        max_iter: The most training steps.
        max_time: A budget in seconds. If need be, the curvature comes from a sample of the rows.
        warm_start: Go on training the last fit's network. The small default network starts again, unless nothing has
            changed.
        device: A torch device. The CPU by default.
        dtype: The network's precision. By default its own.
        random_state: Seeds the starting values, the held-out rows and the minibatches. `None` is seed 0, so fits
            repeat.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.
        checkpoint: A file that keeps the state of a long fit. If it exists, the fit goes on from there.
        distributed: Under `torchrun`, each rank passes its own rows, and all end with the same model.
        class_weight: `"balanced"`, or a dict from labels to weights. They reweight the predicted probabilities, and so
            the decision, but do not count as more evidence.

    Attributes:
        posterior_ (Posterior): The torch-level posterior, which takes `encode(X)`.
        classes_ (ndarray): The labels, in the order of `predict_proba`'s columns.
        prior_precision_ (float): The one that is used, or an array with one for each tensor.
        log_marginal_likelihood_value_ (float): The Laplace approximation to the log evidence.
        diagnostics_ (dict): Among others, the `structure` that is used, the tensors that were `skipped`, and the number
            of `curvature_rows`.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step.
        n_iter_ (int): The number of steps; the most of any output.
        warnings_ (list): The messages of the warnings that the fit gave.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(-1, 1, 40)[:, None]
        >>> model = dkgp.LaplaceClassifier(max_iter=60)
        >>> model.fit(X, X[:, 0] > 0).predict([[-0.6], [0.6]]).tolist()
        [False, True]
    """

    _family = Laplace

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
        class_weight: str | dict[Any, float] | None = None,
    ) -> None:
        self._store(locals())

    def _fit_anew(self, X: Any, y: Any, weights: Any, noise: Any, validation_data: Any, classes: Any = None) -> Self:
        """Fit, and again with all the classes if the labels index only some of a prefit network's logits."""
        with sharded(self.distributed):
            try:
                return super()._fit_anew(X, y, weights, noise, validation_data, classes)
            except MissingClassesError as error:
                labels, indices = read_labels(y, len(y), "y") if len(y) else np.zeros(0), np.arange(error.count)
                if classes is not None or labels.dtype.kind not in "iuf" or not np.isin(labels, indices).all():
                    raise ValueError(f"{error} To name all the classes, call partial_fit(X, y, classes=...).") from None
            return super()._fit_anew(X, y, weights, noise, validation_data, indices)
