"""Deep kernel machines, for regression and classification."""

import os
from collections.abc import Sequence
from typing import Any

import gpytorch
import numpy as np
import torch

from dkgp.estimators.attributes import per_output
from dkgp.estimators.base import Estimator
from dkgp.estimators.classifier import Classifier
from dkgp.estimators.regressor import Regressor
from dkgp.families import Machine, Verbose, machine
from dkgp.graphs import Graph


class _MachineEstimator(Estimator):
    model_: Any

    def gram_matrices(self, X: Any) -> np.ndarray:
        """Return each hidden Gram matrix at the m rows of `X`: `(layers, m, m)`, after an axis of any several outputs.

        Except for a dense machine it is the inducing points' low-rank term; for an image, that of its locations' mean.
        """
        x = self.encode(X)
        return per_output(machine.gram_matrices(self.model_ if isinstance(self.model_, list) else [self.model_], x))


class DeepKernelMachineRegressor(Regressor, _MachineEstimator):
    """An infinitely wide network that still learns features, as a GP with a learned kernel.

    Its error bars are set by rows that the machine never saw. Several outputs each have their own machine.

    Args:
        depth: For `"dense"`, the number of layers with the output layer. Otherwise the number of stages.
        n_inducing: For `"dense"`, the most inducing points; 128 by default. For `"resnet"`, one number for each stage,
            or the first stage's, which later stages double; 16 by default. For `"graph"`, one number; by default 16,
            or twice the classes if that is more.
        regularization: How strongly each Gram matrix is held to its kernel: one number, or one for each hidden layer or
            stage. `float("inf")` gives the NNGP. `"auto"` is a small one, with early stopping on held-out rows; a dense
            or graph machine that does not beat its NNGP on them gives way to that.
        architecture: `"dense"`; `"resnet"` for images; or `"graph"`, for which X is node numbers `(m, 1)`.
        graph: The `dkgp.Graph` of `architecture="graph"`.
        kernel: One with a Gram form, for every layer, in the units of the Gram matrices. By default `"dense"` has RBF
            kernels and a Matérn-5/2 output, `"resnet"` has `NormalizedGaussian`, and `"graph"` has `ArcCosine`.
        blocks: The blocks in each stage, each of two convolutions. 3 gives the shape of ResNet-20.
        augment: Train the resnet on images that are shifted (`"crop"`), mirrored (`"flip"`), or both (`True`).
        stochastic: Stochastic kernel regularisation; see `models.GramLayer`.
        divergence: `"exact"`, or `"taylor"` for the second-order form of the regulariser.
        inducing_points: Rows like those of X, where a dense machine's inducing points start.
        batch_size: The rows in a step: 512 for `"dense"`, 64 for `"resnet"`, and all for `"graph"`.
        learning_rate: Adam's largest step size: 0.03 for `"dense"`, 0.02 for `"resnet"` and 0.08 for `"graph"`; a third
            if warm.
        warp: For skewed positive targets, model their logarithm (`"log"`), or a `"learned"` compromise between that and
            no warp. Predictions come back in the caller's units; the kernel and the noise are on the warped scale.
        standardize: Whether the machine sees standardised columns, channels or node features.
        max_iter: The most training steps. By default 80 epochs for `"dense"` and 10 for `"resnet"`, within limits;
            and 300 steps for `"graph"`.
        max_time: A budget in seconds for the whole fit, which the schedule fills unless it stops early.
        warm_start: Go on training the last fit's machine, if enough rows are new to it.
        device: A torch device. The CPU by default.
        dtype: The precision of the data blocks in training: by default float64 for `"dense"`, and otherwise float32.
        random_state: Seeds the starting values, the held-out rows and the minibatches. `None` is seed 0, so fits
            repeat.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.
        checkpoint: A file that keeps the state of a long fit. If it exists, the fit goes on from there.
        distributed: Under `torchrun`, each rank passes its own rows, and all end with the same model.

    Attributes:
        posterior_ (Posterior): The torch-level posterior, which takes `encode(X)`.
        model_ (DeepKernelMachine): The trained layers; a list of them for several outputs.
        kernel_ (Kernel): The learned kernel on flattened raw rows, for use in any other GP.
        diagnostics_ (dict): Among others, the `regularization` of what was kept, which is infinite for the NNGP.
            `held_out_log_likelihood` is flattering, since those rows tuned the model.
        log_marginal_likelihood_value_ (float): That of the final GP. The kernel has seen most of the rows, so do not
            compare models by it.
        noise_variance_ (float): That of a new observation; `(c,)` for several outputs.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step.
        n_iter_ (int): The number of steps; the most of any output.
        warnings_ (list): The messages of the warnings that the fit gave.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(-1, 1, 40)[:, None]
        >>> model = dkgp.DeepKernelMachineRegressor(max_iter=30)
        >>> model.fit(X, np.sign(X[:, 0])).predict([[-0.5], [0.5]]).round(1)
        array([-1.,  1.])
    """

    _family = Machine

    def __init__(
        self,
        *,
        depth: int = 3,
        n_inducing: int | Sequence[int] | str = "auto",
        regularization: float | Sequence[float] | str = "auto",
        architecture: str = "dense",
        graph: Graph | None = None,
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
        self._store(locals())


class DeepKernelMachineClassifier(Classifier, _MachineEstimator):
    """A deep kernel machine with a logit for each class, or one for two classes, calibrated on rows it never saw.

    Args:
        depth: For `"dense"`, the number of layers with the output layer. Otherwise the number of stages.
        n_inducing: For `"dense"`, the most inducing points; 128 by default. For `"resnet"`, one number for each stage,
            or the first stage's, which later stages double; 16 by default. For `"graph"`, one number; by default 16,
            or twice the classes if that is more.
        regularization: How strongly each Gram matrix is held to its kernel: one number, or one for each hidden layer or
            stage. `float("inf")` gives the NNGP. `"auto"` is a small one, with early stopping on held-out rows; a dense
            or graph machine that does not beat its NNGP on them gives way to that.
        architecture: `"dense"`; `"resnet"` for images; or `"graph"`, for which X is node numbers `(m, 1)`.
        graph: The `dkgp.Graph` of `architecture="graph"`.
        kernel: One with a Gram form, for every layer, in the units of the Gram matrices. By default `"dense"` has RBF
            kernels and a Matérn-5/2 output, `"resnet"` has `NormalizedGaussian`, and `"graph"` has `ArcCosine`.
        blocks: The blocks in each stage, each of two convolutions. 3 gives the shape of ResNet-20.
        augment: Train the resnet on images that are shifted (`"crop"`), mirrored (`"flip"`), or both (`True`).
        stochastic: Stochastic kernel regularisation; see `models.GramLayer`.
        divergence: `"exact"`, or `"taylor"` for the second-order form of the regulariser.
        inducing_points: Rows like those of X, where a dense machine's inducing points start.
        batch_size: The rows in a step: 512 for `"dense"`, 64 for `"resnet"`, and all for `"graph"`.
        learning_rate: Adam's largest step size: 0.03 for `"dense"`, 0.02 for `"resnet"` and 0.08 for `"graph"`; a third
            if warm.
        standardize: Whether the machine sees standardised columns, channels or node features.
        max_iter: The most training steps. By default 80 epochs for `"dense"` and 10 for `"resnet"`, within limits;
            and 300 steps for `"graph"`.
        max_time: A budget in seconds for the whole fit, which the schedule fills unless it stops early.
        warm_start: Go on training the last fit's machine, if enough rows are new to it.
        device: A torch device. The CPU by default.
        dtype: The precision of the data blocks in training: by default float64 for `"dense"`, and otherwise float32.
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
        model_ (DeepKernelMachine): The trained layers.
        kernel_ (Kernel): The learned kernel on flattened raw rows, for use in any other GP.
        diagnostics_ (dict): Among others, the `regularization` of what was kept, which is infinite for the NNGP.
            `held_out_log_likelihood` is flattering, since those rows tuned the model.
        log_marginal_likelihood_value_ (float): That of the final GP. The kernel has seen most of the rows, so do not
            compare models by it.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step.
        n_iter_ (int): The number of steps; the most of any output.
        warnings_ (list): The messages of the warnings that the fit gave.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(-1, 1, 40)[:, None]
        >>> model = dkgp.DeepKernelMachineClassifier(max_iter=10, n_inducing=10)
        >>> model.fit(X, X[:, 0] > 0).predict([[-0.6], [0.6]]).tolist()
        [False, True]
    """

    _family = Machine

    def __init__(
        self,
        *,
        depth: int = 3,
        n_inducing: int | Sequence[int] | str = "auto",
        regularization: float | Sequence[float] | str = "auto",
        architecture: str = "dense",
        graph: Graph | None = None,
        kernel: gpytorch.kernels.Kernel | None = None,
        blocks: int = 1,
        augment: bool | str = False,
        stochastic: bool = False,
        divergence: str = "exact",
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
        class_weight: str | dict[Any, float] | None = None,
    ) -> None:
        self._store(locals())
