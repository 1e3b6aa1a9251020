"""Gaussian process classification."""

import os
from typing import Any

import gpytorch
import torch

from dkgp._checks import check_choice
from dkgp.data import Dataset
from dkgp.estimators import gp_base
from dkgp.estimators.classifier import Classifier
from dkgp.estimators.examples import Examples
from dkgp.estimators.options import Options
from dkgp.likelihoods.classes import for_classes
from dkgp.training.run import Verbose


class GPClassifier(Classifier):
    """Gaussian process classification for any number of classes, with uncertainty about the logits.

    Two classes have one latent function, their log odds. More have a logit each, and share one kernel.
    Inference is variational. The arguments and attributes are those of `GPRegressor`, but for these:

    Args:
        mean: `"constant"` makes predictions far from the data the classes' frequencies; `"zero"` makes them equal.
        inference: `"variational"`, which is also what `"auto"` chooses.

    Attributes:
        classes_ (ndarray): The labels, in the order of `predict_proba`'s columns.

    Example:
        >>> import dkgp
        >>> model = dkgp.GPClassifier().fit([[0], [1], [8], [9]], ["low", "low", "high", "high"])
        >>> model.predict([[0.5], [8.5]]).tolist()
        ['low', 'high']
    """

    def __init__(
        self,
        kernel: gpytorch.kernels.Kernel | None = None,
        *,
        mean: str = "constant",
        inference: str = "auto",
        n_inducing: int | str = "auto",
        optimize: bool = True,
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
        self.kernel = kernel
        self.mean = mean
        self.inference = inference
        self.n_inducing = n_inducing
        self.optimize = optimize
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

    def _check_options(self) -> None:
        check_choice("mean", self.mean, ["constant", "zero"])
        gp_base.check_options(self)

    def _fit(
        self, data: Examples, held_out: Examples | None, encoder: Any, targets: Any, options: Options
    ) -> dict[str, Any]:
        output = Dataset(data.x, data.y[:, 0], data.weights, None), for_classes(len(targets))
        points = gp_base.inducing(self, encoder, options)
        return gp_base.fit_outputs(self, options, [output], self.kernel, encoder.layout(), points)[0]
