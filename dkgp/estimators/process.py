"""Deep Wishart and inverse-Wishart processes, and deep GPs, for regression and classification."""

import os
from collections.abc import Sequence
from typing import Any

import gpytorch
import numpy as np
import torch

from dkgp._checks import check_count
from dkgp._state import generator_from
from dkgp.estimators.attributes import per_output
from dkgp.estimators.base import Estimator
from dkgp.estimators.classifier import Classifier
from dkgp.estimators.regressor import Regressor
from dkgp.families import Process, Verbose
from dkgp.likelihoods import Likelihood
from dkgp.posteriors import outputs_of
from dkgp.predictive.arrays import to_array


class _ProcessEstimator(Estimator):
    model_: Any

    def gram_matrices(self, X: Any) -> np.ndarray:
        """Return each hidden layer's Gram matrix at the m rows of `X`, under each draw from the posterior.

        The shape is `(depth − 1, draws, m, m)`, after a first axis of outputs if there are several.
        """
        x = self._kernel_inputs(X)
        return per_output([part.gram_matrices(x) for part in outputs_of(self.posterior_)])

    def sample_prior(self, X: Any, n_samples: int = 1, random_state: Any = 0, return_gram: bool = False) -> Any:
        """Draw the latent function jointly from the prior, with the fitted kernels.

        Args:
            X: m rows with the training columns.
            n_samples: The number of draws.
            random_state: A seed or a generator. `None` draws afresh.
            return_gram: Also return the Gram matrices behind the draws, shaped like those of `gram_matrices`.

        Returns:
            `(m, n_samples)`, or `(m, c, n_samples)` for c outputs or logits.
        """
        x, count = self._kernel_inputs(X), check_count("n_samples", n_samples)
        generator = generator_from("random_state", random_state)
        models = self.model_ if isinstance(self.model_, list) else [self.model_]
        draws = [model.sample_prior(x, count, generator) for model in models]
        shown = [one.functions[..., : model.likelihood.n_shown] for one, model in zip(draws, models, strict=True)]
        values = to_array(torch.cat(shown, -1).squeeze(-1).movedim(0, -1))
        return (values, per_output([one.gram_matrices for one in draws])) if return_gram else values


class DeepKernelProcessRegressor(Regressor, _ProcessEstimator):
    """A GP on top of hidden layers whose Gram matrices are random, fitted by their evidence lower bound.

    It predicts with a mixture over fixed draws of the hidden layers. Several outputs each have their own process.

    Args:
        prior: That of each Gram matrix: `"wishart"`, `"inverse_wishart"`, or `"gp"` for a deep GP's features.
        depth: The number of layers, with the output layer. 1 is a plain GP.
        width: The features in a hidden layer; by default the number of encoded columns that vary, up to 32. An
            inverse-Wishart layer has full rank, and ignores it.
        n_inducing: The most inducing points. Fewer are used where more would add nothing.
        approximation: The Wishart layers' posterior: `"ab-gw"`, or the less flexible `"a-gw"` and `"gw"`.
        kernel: One with a Gram form, for every layer. Its values are where the plain GP's fit starts. By default the
            hidden layers have RBF kernels, and the output layer a Matérn-5/2.
        likelihood: `"gaussian"`; `"student_t"` for outliers; `"heteroscedastic"` for noise that varies with x;
            `"poisson"` or `"negative_binomial"` for counts; `"binomial"` for successes; `"beta"` for shares; `"gamma"`
            for positive amounts; `"tweedie"` for amounts with zeros; or a `dkgp.likelihoods.Likelihood`.
        inference: How the output layer is solved: `"exact"`, or `"variational"` through the inducing points. `"auto"`
            is exact for Gaussian noise and up to 1,200 rows, unless `batch_size` is smaller than that.
        n_samples: The draws of the hidden layers in a training step; 1 to 8 by default, by their cost.
        n_draws: The components of the predictive mixture; 32 by default, or 16 if exact on over 800 rows.
        inducing_points: Rows like those of X, where the inducing points start.
        batch_size: The rows in a variational step: by default all of up to 768, and otherwise 512.
        learning_rate: Adam's largest step size: 0.03, or 0.01 for a warm start.
        warp: For skewed positive targets, model their logarithm (`"log"`), or a `"learned"` compromise between that and
            no warp. Predictions come back in the caller's units; the kernel and the noise are on the warped scale.
        standardize: Deprecated, and `False` only warns. The first layer always centres and scales the columns.
        max_iter: The most steps of training, and of the plain GP's fit. By default 300 to 6,000, by the rows.
        max_time: A budget in seconds for the whole fit. The schedule fills it, up to four times its default length.
        warm_start: Go on from the last fit: by default for a quarter of the steps, or none if the rows are the same.
        device: A torch device. The CPU by default.
        dtype: The precision of the data rows in training. float32 is faster, and adds more jitter.
        random_state: Seeds the inducing points, the minibatches and the draws. `None` is seed 0, so fits repeat.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.
        checkpoint: A file that keeps the state of a long fit. If it exists, the fit goes on from there.
        distributed: Under `torchrun`, each rank passes its own rows, and all end with the same model.
        exposure: The name or position of a column of X that holds each row's exposure, which multiplies the mean of a
            count or an amount; or, for `"binomial"`, its number of trials. The kernel does not see that column.

    Attributes:
        posterior_ (Posterior): The torch-level posterior, which takes `encode(X)`.
        model_ (DeepKernelProcess): The trained layers; a list of them for several outputs.
        kernel_ (Kernel): The output layer's kernel averaged over the draws, on raw inputs.
        lengthscales_ (ndarray): Those of the first layer, `(d,)`, in the columns' units.
        log_marginal_likelihood_value_ (float): An estimate of the evidence lower bound (ELBO), over all rows.
        diagnostics_ (dict): Among others, `n_inducing`, `n_draws`, and the `effective_draws` that added rows leave.
        noise_variance_ (float): That of a new observation; `(c,)` for several outputs. Only where it is constant.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step.
        n_iter_ (int): The number of steps; the most of any output.
        warnings_ (list): The messages of the warnings that the fit gave.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(-1, 1, 40)[:, None]
        >>> model = dkgp.DeepKernelProcessRegressor(max_iter=30)
        >>> model.fit(X, np.sign(X[:, 0])).predict([[-0.5], [0.5]]).round(1)
        array([-1.,  1.])
    """

    _family = Process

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
        exposure: str | int | None = None,
    ) -> None:
        self._store(locals())


class DeepKernelProcessClassifier(Classifier, _ProcessEstimator):
    """A deep kernel process with a logit for each class, or one for two classes. Inference is variational.

    Args:
        prior: That of each Gram matrix: `"wishart"`, `"inverse_wishart"`, or `"gp"` for a deep GP's features.
        depth: The number of layers, with the output layer. 1 is a plain GP.
        width: The features in a hidden layer; by default the number of encoded columns that vary, up to 32. An
            inverse-Wishart layer has full rank, and ignores it.
        n_inducing: The most inducing points. Fewer are used where more would add nothing.
        approximation: The Wishart layers' posterior: `"ab-gw"`, or the less flexible `"a-gw"` and `"gw"`.
        kernel: One with a Gram form, for every layer. Its values are where the plain GP's fit starts. By default the
            hidden layers have RBF kernels, and the output layer a Matérn-5/2.
        n_samples: The draws of the hidden layers in a training step; 1 to 8 by default, by their cost.
        n_draws: The components of the predictive mixture; 32 by default.
        inducing_points: Rows like those of X, where the inducing points start.
        batch_size: The rows in a step: by default all of up to 768, and otherwise 512.
        learning_rate: Adam's largest step size: 0.03, or 0.01 for a warm start.
        standardize: Deprecated, and `False` only warns. The first layer always centres and scales the columns.
        max_iter: The most steps of training, and of the plain GP's fit. By default 300 to 6,000, by the rows.
        max_time: A budget in seconds for the whole fit. The schedule fills it, up to four times its default length.
        warm_start: Go on from the last fit: by default for a quarter of the steps, or none if the rows are the same.
        device: A torch device. The CPU by default.
        dtype: The precision of the data rows in training. float32 is faster, and adds more jitter.
        random_state: Seeds the inducing points, the minibatches and the draws. `None` is seed 0, so fits repeat.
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
        model_ (DeepKernelProcess): The trained layers.
        kernel_ (Kernel): The output layer's kernel averaged over the draws, on raw inputs.
        lengthscales_ (ndarray): Those of the first layer, `(d,)`, in the columns' units.
        log_marginal_likelihood_value_ (float): An estimate of the evidence lower bound (ELBO), over all rows.
        diagnostics_ (dict): Among others, `n_inducing`, `n_draws`, and the `effective_draws` that added rows leave.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step.
        n_iter_ (int): The number of steps; the most of any output.
        warnings_ (list): The messages of the warnings that the fit gave.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(-1, 1, 40)[:, None]
        >>> model = dkgp.DeepKernelProcessClassifier(max_iter=10, n_inducing=10)
        >>> model.fit(X, X[:, 0] > 0).predict([[-0.6], [0.6]]).tolist()
        [False, True]
    """

    _family = Process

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
        class_weight: str | dict[Any, float] | None = None,
        ordered: bool | Sequence[Any] = False,
    ) -> None:
        self._store(locals())
