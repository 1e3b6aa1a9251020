"""Deep kernel learning (DKL), for regression and classification."""

import os
from collections.abc import Sequence
from typing import Any

import gpytorch
import torch

from dkgp.estimators.classifier import Classifier
from dkgp.estimators.regressor import Regressor
from dkgp.families import DeepKernelLearning, Verbose
from dkgp.likelihoods import Likelihood


class _NamedInputs:
    """An estimator whose X may be a dict of its network's inputs."""

    network: torch.nn.Module | None

    @property
    def _takes_named_inputs(self) -> bool:
        return self.network is not None


class DeepKernelRegressor(_NamedInputs, Regressor):
    """A network and a GP on its features, trained together, with error bars set by rows that the network never saw.

    If those rows do not show the network to beat a plain GP, the result is that plain GP. Several outputs each have
    their own copy of the network.

    Args:
        network: Any module from a batch of rows to their features. It is copied. By default a residual MLP for a table,
            and a small residual CNN for images `(n, channels, height, width)`. A Hugging Face model takes its
            tokenizer's dict as X, padded to any length, and its last hidden states are averaged over each row's tokens.
        kernel: The base kernel on the features; Matérn-5/2 by default.
        likelihood: `"gaussian"`; `"student_t"` for outliers; `"heteroscedastic"` for noise that varies with x;
            `"poisson"` or `"negative_binomial"` for counts; `"binomial"` for successes; `"beta"` for shares; `"gamma"`
            for positive amounts; `"tweedie"` for amounts with zeros; or a `dkgp.likelihoods.Likelihood`.
        inference: `"exact"` or `"variational"`. `"auto"` is exact for Gaussian noise and up to 2,000 rows.
        n_inducing: How many points variational training learns; 128 by default. The posterior has two or three times as
            many, or by default more where that is cheap.
        batch_size: The rows in a step: 128 for images, 256 for tables, and 512 for over some 4,500 rows; 32 for a
            pretrained Hugging Face model.
        learning_rate: AdamW's largest step size: 0.004, or 0.001 for a partly frozen network or a warm start;
            0.0001 for a pretrained Hugging Face model's own weights.
        warp: For skewed positive targets, model their logarithm (`"log"`), or a `"learned"` compromise between that and
            no warp. Predictions come back in the caller's units; the kernel and the noise are on the warped scale.
        standardize: Whether the network sees standardised inputs. One with frozen weights never does.
        max_iter: The most training steps. By default 80 to 100 epochs for tables, 12 for images and 4 for a pretrained
            Hugging Face model, within limits.
        max_time: A budget in seconds for the whole fit, which the schedule fills unless it stops early.
        warm_start: Go on training the last fit's network.
        device: A torch device. The CPU by default.
        dtype: The network's precision while it trains. By default its own, and float32 for the default ones.
        random_state: Seeds the starting values, the held-out rows and the minibatches. `None` is seed 0, so fits
            repeat.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.
        checkpoint: A file that keeps the state of a long fit. If it exists, the fit goes on from there.
        distributed: Under `torchrun`, each rank passes its own rows, and all end with the same model.
        exposure: The name or position of a column of X that holds each row's exposure, which multiplies the mean of a
            count or an amount; or, for `"binomial"`, its number of trials. The kernel does not see that column.

    Attributes:
        posterior_ (Posterior): The torch-level posterior, which takes `encode(X)`.
        network_ (Module): The trained copy of the network; a list of them for several outputs.
        kernel_ (Kernel): The posterior's whole kernel on flattened rows, in the caller's units.
        diagnostics_ (dict): Among others, `network_share`: 1 if the network won, 0 if the plain GP did, and 0.5 for
            both; a frozen network always has 1. `held_out_log_likelihood` is flattering, since those rows tuned the
            model. With several outputs its numbers are lists.
        log_marginal_likelihood_value_ (float): That of the final GP. The network has seen most of the rows, so do not
            compare models by it.
        noise_variance_ (float): That of a new observation; `(c,)` for several outputs. Only where it is constant.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step.
        n_iter_ (int): The number of steps; the most of any output.
        warnings_ (list): The messages of the warnings that the fit gave.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(-1, 1, 100)[:, None]
        >>> model = dkgp.DeepKernelRegressor(max_iter=100)
        >>> model.fit(X, np.sign(X[:, 0])).predict([[-0.5], [0.5]]).round(1)
        array([-1.,  1.])
    """

    _family = DeepKernelLearning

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
        exposure: str | int | None = None,
    ) -> None:
        self._store(locals())


class DeepKernelClassifier(_NamedInputs, Classifier):
    """A network and a GP classifier on its features, trained together, and calibrated on rows that it never saw.

    Args:
        network: Any module from a batch of rows to their features. It is copied. By default a residual MLP for a table,
            and a small residual CNN for images `(n, channels, height, width)`. A Hugging Face model takes its
            tokenizer's dict as X, padded to any length, and its last hidden states are averaged over each row's tokens.
        kernel: The base kernel on the features; Matérn-5/2 by default.
        inference: `"variational"`, which is also what `"auto"` chooses.
        n_inducing: How many points training learns; 128 by default. The posterior has twice as many.
        batch_size: The rows in a step: 128 for images, 256 for tables, and 512 for over some 4,500 rows; 32 for a
            pretrained Hugging Face model.
        learning_rate: AdamW's largest step size: 0.004, or 0.001 for a partly frozen network or a warm start;
            0.0001 for a pretrained Hugging Face model's own weights.
        standardize: Whether the network sees standardised inputs. One with frozen weights never does.
        max_iter: The most training steps. By default 80 to 100 epochs for tables, 12 for images and 4 for a pretrained
            Hugging Face model, within limits.
        max_time: A budget in seconds for the whole fit, which the schedule fills unless it stops early.
        warm_start: Go on training the last fit's network.
        device: A torch device. The CPU by default.
        dtype: The network's precision while it trains. By default its own, and float32 for the default ones.
        random_state: Seeds the starting values, the held-out rows and the minibatches. `None` is seed 0, so fits
            repeat.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.
        checkpoint: A file that keeps the state of a long fit. If it exists, the fit goes on from there.
        distributed: Under `torchrun`, each rank passes its own rows, and all end with the same model.
        class_weight: `"balanced"`, or a dict from labels to weights. They reweight the predicted probabilities, and so
            the decision, but do not count as more evidence.
        ordered: Whether the classes have an order, such as grades: that of an ordered categorical y, or of numbers. A
            list of the labels, from the lowest, states it.

    Attributes:
        posterior_ (Posterior): The torch-level posterior, which takes `encode(X)`.
        classes_ (ndarray): The labels, in the order of `predict_proba`'s columns.
        network_ (Module): The trained copy of the network.
        kernel_ (Kernel): The posterior's whole kernel on flattened rows, in the caller's units.
        diagnostics_ (dict): Among others, `network_share`: 1 if the network won, 0 if the plain GP did, and 0.5 for
            both; a frozen network always has 1. `held_out_log_likelihood` is flattering, since those rows tuned the
            model.
        log_marginal_likelihood_value_ (float): That of the final GP. The network has seen most of the rows, so do not
            compare models by it.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step.
        n_iter_ (int): The number of steps; the most of any output.
        warnings_ (list): The messages of the warnings that the fit gave.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(-1, 1, 40)[:, None]
        >>> model = dkgp.DeepKernelClassifier(max_iter=20)
        >>> model.fit(X, X[:, 0] > 0).predict([[-0.6], [0.6]]).tolist()
        [False, True]
    """

    _family = DeepKernelLearning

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
        class_weight: str | dict[Any, float] | None = None,
        ordered: bool | Sequence[Any] = False,
    ) -> None:
        self._store(locals())
