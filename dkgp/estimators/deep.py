"""Deep kernel learning, for regression and classification."""

import os
from typing import Any

import gpytorch
import torch

from dkgp.estimators import noise
from dkgp.estimators.classifier import Classifier
from dkgp.estimators.deep_base import DeepEstimator
from dkgp.estimators.examples import Examples
from dkgp.estimators.options import Options
from dkgp.estimators.regressor import Regressor
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.classes import for_classes
from dkgp.training.run import Verbose


class DeepKernelRegressor(Regressor, DeepEstimator):
    """A network and a GP on its features, trained together, with error bars set by rows that the network never saw.

    If those rows do not show the network to beat a plain GP, the result is that plain GP. Several outputs each
    have their own copy of the network. Its other arguments mean what they do for `GPRegressor`.

    Args:
        network: Any module from a batch of rows to their features. It is copied. By default a residual MLP for a
            table, and a small residual CNN for images `(n, channels, height, width)`.
        kernel: The base kernel on the features; Matérn-5/2 by default.
        likelihood: As for `GPRegressor`.
        inference: `"exact"` or `"variational"`. `"auto"` is exact for Gaussian noise and up to 2,000 rows.
        n_inducing: How many points variational training learns; 128 by default. The posterior has two or three
            times as many, or by default more where that is cheap.
        batch_size: The rows in a step: 128 for images, 256 for tables, and 512 for over some 4,500 rows.
        learning_rate: AdamW's largest step size: 0.004, or 0.001 for a partly frozen network or a warm start.
        standardize: Whether the network sees standardised inputs. One with frozen weights never does.
        max_iter: The most training steps. By default 80 to 100 epochs for tables and 12 for images, within limits.
        max_time: A budget in seconds for the whole fit, which the schedule fills unless it stops early.
        warm_start: Go on training the last fit's network.
        dtype: The network's precision while it trains. By default its own, and float32 for the default ones.

    Attributes:
        network_ (Module): The trained copy of the network; a list of them for several outputs.
        kernel_ (Kernel): The posterior's whole kernel on flattened rows, in the caller's units.
        diagnostics_ (dict): Among others, `network_share`: 1 if the network won, 0 if the plain GP did, and 0.5
            for both; a frozen network always has 1. `held_out_log_likelihood` is flattering, since those rows tuned the
            model. With several outputs its numbers are lists.
        log_marginal_likelihood_value_ (float): That of the finished GP. The network has seen most of the rows, so
            do not compare models by it.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(-1, 1, 100)[:, None]
        >>> model = dkgp.DeepKernelRegressor(max_iter=100).fit(X, np.sign(X[:, 0]))
        >>> model.predict([[-0.5], [0.5]]).round(1)
        array([-1.,  1.])
    """

    def __init__(
        self,
        network: torch.nn.Module | None = None,
        *,
        kernel: gpytorch.kernels.Kernel | None = None,
        likelihood: str | Likelihood = "gaussian",
        inference: str = "auto",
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
        self.kernel = kernel
        self.likelihood = likelihood
        self.inference = inference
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

    def _check_options(self) -> None:
        super()._check_options()
        noise.check_likelihood(self.likelihood)

    def _fit(
        self, data: Examples, held_out: Examples | None, encoder: Any, targets: Any, options: Options
    ) -> dict[str, Any]:
        likelihoods = noise.likelihoods(self.likelihood, None, data)
        return self._fit_outputs(data, held_out, encoder.layout(), likelihoods, options)


class DeepKernelClassifier(Classifier, DeepEstimator):
    """A network and a GP classifier on its features, trained together, and calibrated on rows that it never saw.

    Inference is variational. The arguments and attributes are those of `DeepKernelRegressor`, and `classes_`.
    """

    def __init__(
        self,
        network: torch.nn.Module | None = None,
        *,
        kernel: gpytorch.kernels.Kernel | None = None,
        inference: str = "auto",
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
        self.kernel = kernel
        self.inference = inference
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

    def _fit(
        self, data: Examples, held_out: Examples | None, encoder: Any, targets: Any, options: Options
    ) -> dict[str, Any]:
        return self._fit_outputs(data, held_out, encoder.layout(), [for_classes(len(targets))], options)
