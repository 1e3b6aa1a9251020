"""Deep Wishart and inverse-Wishart processes, and deep GPs, for regression and classification."""

import os
from typing import Any

import gpytorch
import torch

from dkgp.estimators import noise
from dkgp.estimators.classifier import Classifier
from dkgp.estimators.examples import Examples
from dkgp.estimators.options import Options
from dkgp.estimators.process_base import ProcessEstimator
from dkgp.estimators.regressor import Regressor
from dkgp.likelihoods import Likelihood
from dkgp.likelihoods.classes import for_classes
from dkgp.training.run import Verbose


class DeepKernelProcessRegressor(Regressor, ProcessEstimator):
    """A GP on top of hidden layers whose Gram matrices are random, fitted by their evidence lower bound.

    It predicts with a mixture over fixed draws of the hidden layers. Several outputs each have their own process.
    Its other arguments mean what they do for `GPRegressor`.

    Args:
        prior: That of each Gram matrix: `"wishart"`, `"inverse_wishart"`, or `"gp"` for a deep GP's features.
        depth: The number of layers, with the output layer. 1 is a plain GP.
        width: The features in a hidden layer; by default the number of encoded columns that vary, up to 32. An
            inverse-Wishart layer has full rank, and ignores it.
        n_inducing: The most inducing points. Fewer are used where more would add nothing.
        approximation: The Wishart layers' posterior: `"ab-gw"`, or the less flexible `"a-gw"` and `"gw"`.
        kernel: One with a Gram form, for every layer. Its values are where the plain GP's fit starts. By default the
            hidden layers have RBF kernels, and the output layer a Matérn-5/2.
        likelihood: As for `GPRegressor`.
        inference: How the output layer is solved: `"exact"`, or `"variational"` through the inducing points.
            `"auto"` is exact for Gaussian noise and up to 1,200 rows, unless `batch_size` is smaller than that.
        n_samples: The draws of the hidden layers in a training step; 1 to 8 by default, by their cost.
        n_draws: The components of the predictive mixture; 32 by default, or 16 if exact on over 800 rows.
        inducing_points: Rows like those of X, where the inducing points start.
        batch_size: The rows in a variational step: by default all of up to 768, and otherwise 512.
        learning_rate: Adam's largest step size: 0.03, or 0.01 for a warm start.
        standardize: Deprecated, and `False` only warns. The first layer always centres and scales the columns.
        max_iter: The most steps of training, and of the plain GP's fit. By default 300 to 6,000, by the rows.
        max_time: A budget in seconds for the whole fit. The schedule fills it, up to four times its default length.
        warm_start: Go on from the last fit: by default for a quarter of the steps, or none if the rows are the same.
        dtype: The precision of the data rows in training. float32 is faster, and adds more jitter.

    Attributes:
        model_ (DeepKernelProcess): The trained layers; a list of them for several outputs.
        kernel_ (Kernel): The output layer's kernel averaged over the draws, on raw inputs.
        lengthscales_ (ndarray): Those of the first layer, in the columns' units.
        log_marginal_likelihood_value_ (float): An estimate of the evidence lower bound, over all rows.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(-1, 1, 40)[:, None]
        >>> model = dkgp.DeepKernelProcessRegressor(max_iter=30).fit(X, np.sign(X[:, 0]))
        >>> model.predict([[-0.5], [0.5]]).round(1)
        array([-1.,  1.])
    """

    def __init__(
        self,
        *,
        prior: str = "wishart",
        depth: int = 3,
        width: int | None = None,
        n_inducing: int = 100,
        approximation: str = "ab-gw",
        kernel: gpytorch.kernels.Kernel | None = None,
        likelihood: str | Likelihood = "gaussian",
        inference: str = "auto",
        n_samples: int | str = "auto",
        n_draws: int | str = "auto",
        inducing_points: Any = None,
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
        self.prior = prior
        self.depth = depth
        self.width = width
        self.n_inducing = n_inducing
        self.approximation = approximation
        self.kernel = kernel
        self.likelihood = likelihood
        self.inference = inference
        self.n_samples = n_samples
        self.n_draws = n_draws
        self.inducing_points = inducing_points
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
        return self._fit_outputs(data, encoder, noise.likelihoods(self.likelihood, None, data), options)


class DeepKernelProcessClassifier(Classifier, ProcessEstimator):
    """A deep kernel process with a logit for each class, or one for two classes.

    Inference is variational. The arguments and attributes are those of `DeepKernelProcessRegressor`, and `classes_`.
    """

    def __init__(
        self,
        *,
        prior: str = "wishart",
        depth: int = 3,
        width: int | None = None,
        n_inducing: int = 100,
        approximation: str = "ab-gw",
        kernel: gpytorch.kernels.Kernel | None = None,
        n_samples: int | str = "auto",
        n_draws: int | str = "auto",
        inducing_points: Any = None,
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
        self.prior = prior
        self.depth = depth
        self.width = width
        self.n_inducing = n_inducing
        self.approximation = approximation
        self.kernel = kernel
        self.n_samples = n_samples
        self.n_draws = n_draws
        self.inducing_points = inducing_points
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
        return self._fit_outputs(data, encoder, [for_classes(len(targets))], options)
