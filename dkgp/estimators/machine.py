"""Deep kernel machines, for regression and classification."""

import os
from collections.abc import Sequence
from typing import Any

import gpytorch
import torch

from dkgp.estimators import noise
from dkgp.estimators.classifier import Classifier
from dkgp.estimators.examples import Examples
from dkgp.estimators.machine_base import MachineEstimator
from dkgp.estimators.options import Options
from dkgp.estimators.regressor import Regressor
from dkgp.likelihoods.classes import for_classes
from dkgp.training.run import Verbose


class DeepKernelMachineRegressor(Regressor, MachineEstimator):
    """An infinitely wide network that still learns features, as a GP with a learned kernel.

    Its error bars are set by rows that the machine never saw. Several outputs each have their own machine. Its other
    arguments mean what they do for `GPRegressor`.

    Args:
        depth: For `"dense"`, the number of layers with the output layer. For `"resnet"`, the number of stages.
        n_inducing: For `"dense"`, the most inducing points; 128 by default. For `"resnet"`, one number for each stage,
            or the first stage's, which later stages double; 16 by default.
        regularization: How strongly each Gram matrix is held to its kernel: one number, or one for each hidden layer
            or stage. `float("inf")` gives the NNGP. `"auto"` is a small one, with early stopping on held-out rows; a
            dense machine that does not beat its NNGP on them gives way to that.
        architecture: `"dense"`, or `"resnet"` for images.
        kernel: One with a Gram form, for every layer, in the units of the Gram matrices. By default `"dense"` has RBF
            kernels and a Matérn-5/2 output, and `"resnet"` has `NormalizedGaussian`.
        blocks: The residual blocks in each stage. 3 gives the shape of ResNet-20.
        augment: Train the resnet on images that are shifted (`"crop"`), mirrored (`"flip"`), or both (`True`).
        stochastic: Stochastic kernel regularisation; see `models.GramLayer`.
        divergence: `"exact"`, or `"taylor"` for the second-order form of the regulariser.
        inducing_points: Rows like those of X, where a dense machine's inducing points start.
        batch_size: The rows in a step: 512 for `"dense"` and 64 for `"resnet"`.
        learning_rate: Adam's largest step size: 0.03 for `"dense"` and 0.02 for `"resnet"`; a third if warm.
        standardize: Whether the machine sees standardised columns or channels.
        max_iter: The most training steps. By default 80 epochs for `"dense"` and 10 for `"resnet"`, within limits.
        max_time: A budget in seconds for the whole fit, which the schedule fills unless it stops early.
        warm_start: Go on training the last fit's machine, if enough rows are new to it.
        dtype: The precision of the data blocks in training: by default float64, and float32 for the resnet.

    Attributes:
        model_ (DeepKernelMachine): The trained layers; a list of them for several outputs.
        kernel_ (Kernel): The learned kernel on flattened raw rows, for use in any other GP.
        diagnostics_ (dict): Among others, the `regularization` of what was kept, which is infinite for the NNGP.
            `held_out_log_likelihood` is flattering, since those rows tuned the model.
        log_marginal_likelihood_value_ (float): That of the finished GP. The kernel has seen most of the rows, so do not
            compare models by it.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(-1, 1, 40)[:, None]
        >>> model = dkgp.DeepKernelMachineRegressor(max_iter=30).fit(X, np.sign(X[:, 0]))
        >>> model.predict([[-0.5], [0.5]]).round(1)
        array([-1.,  1.])
    """

    def __init__(
        self,
        *,
        depth: int = 3,
        n_inducing: int | Sequence[int] | str = "auto",
        regularization: float | Sequence[float] | str = "auto",
        architecture: str = "dense",
        kernel: gpytorch.kernels.Kernel | None = None,
        blocks: int = 1,
        augment: bool | str = False,
        stochastic: bool = False,
        divergence: str = "exact",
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
        shared = {name: value for name, value in locals().items() if name not in ("self", "warp", "__class__")}
        super().__init__(**shared)
        self.warp = warp

    def _fit(
        self, data: Examples, held_out: Examples | None, encoder: Any, targets: Any, options: Options
    ) -> dict[str, Any]:
        return self._fit_outputs(data, held_out, encoder, noise.likelihoods("gaussian", None, data), options)


class DeepKernelMachineClassifier(Classifier, MachineEstimator):
    """A deep kernel machine with a logit for each class, or one for two classes, calibrated on rows that it never saw.

    The arguments and attributes are those of `DeepKernelMachineRegressor`, and `classes_`.
    """

    def _fit(
        self, data: Examples, held_out: Examples | None, encoder: Any, targets: Any, options: Options
    ) -> dict[str, Any]:
        return self._fit_outputs(data, held_out, encoder, [for_classes(len(targets))], options)
