"""Gaussian process regression and classification."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import gpytorch
import torch

from dkgp._checks import check_choice
from dkgp.estimators import effects, left_out
from dkgp.estimators.additive import Additive
from dkgp.estimators.classifier import Classifier
from dkgp.estimators.regressor import Regressor
from dkgp.families import GP, Family, Verbose
from dkgp.likelihoods import Likelihood
from dkgp.predictive import ArrayPredictive
from dkgp.predictive.arrays import LabelPredictive
from dkgp.solvers import Solver


class GPRegressor(Regressor, Additive):
    """Gaussian process regression that needs no tuning.

    By default it learns a Matérn-5/2 kernel with a lengthscale for each column (ARD), a constant mean and the noise, by
    maximising the evidence under weak priors. On few rows, predictions average over their posterior. Everything that
    goes in or comes out is in the caller's units. Unless they are correlated or share components, several outputs
    each have their own kernel and noise.

    Args:
        kernel: One of `dkgp.kernels` or of GPyTorch's, or any sum or product of them. It is copied. By default
            Matérn-5/2 with ARD; on large data, held-out rows may choose a rougher Matérn, and with no noise the
            evidence may choose `nu=inf`. With columns of vectors beside others it is a sum of such terms.
        mean: `"constant"`, `"zero"`, `"linear"` or a GPyTorch mean. Predictions allow for the error of a constant or
            linear one.
        likelihood: `"gaussian"`; `"student_t"` for outliers; `"heteroscedastic"` for noise that varies with x;
            `"poisson"` or `"negative_binomial"` for counts; `"binomial"` for successes; `"beta"` for shares; `"gamma"`
            for positive amounts; `"tweedie"` for amounts with zeros; or a `dkgp.likelihoods.Likelihood`.
        noise_variance: A fixed Gaussian noise variance, or one for each output. `None` learns it. For a variance for
            each row, pass it to `fit`.
        inference: `"exact"` (Cholesky), `"iterative"` (conjugate gradients), `"sparse"` (SGPR), `"variational"` (SVGP),
            `"vecchia"` (nearest neighbours), `"dense"` (variational, on all rows), `"mixed"` (for `kernels.Group`), or
            a `dkgp.solvers.Solver`. `"auto"` chooses by the size, the kernel, the likelihood and the budget, and above
            5,000 rows by held-out rows.
        n_inducing: The most inducing points, for sparse and variational inference, or beside the neighbours.
        optimize: `False` keeps the kernel as given, and the mean at its least-squares value. The noise is still
            learned, unless it is given.
        inducing_points: Rows like those of X, to use in place of chosen points.
        correlated_outputs: Let several outputs inform each other. y may then have NaN where one was not observed.
        backend: How iterative inference multiplies by the kernel; see `kernels.matrix_free`.
        batch_size: The rows in a step of variational inference.
        learning_rate: Adam's first step size in variational inference.
        warp: For skewed positive targets, model their logarithm (`"log"`), or a `"learned"` compromise between that and
            no warp. `"asinh"` learns one that also takes zeros and negative values.
            Predictions come back in the caller's units; the kernel and the noise are on the warped scale.
        standardize: Whether GPyTorch kernels and means, and networks, see standardised data. dkgp's own kernels always
            take raw units.
        max_iter: The most training steps for each output. By default L-BFGS runs to convergence, and Adam takes 120.
        max_time: A budget in seconds for the whole fit. One pass over all rows is always made.
        warm_start: Start from the last fit's hyperparameters, if the columns and the kind of kernel are the same.
        device: A torch device. The CPU by default.
        dtype: The precision of the factorisations while fitting: float64 by default, or float32. The posterior is
            float64 either way.
        random_state: Chooses subsets, minibatches and inducing points. `None` is seed 0, so fits repeat.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.
        checkpoint: A file that keeps the state of a long fit. If it exists, the fit goes on from there.
        distributed: Under `torchrun`, each rank passes its own rows, and all end with the same model.
        n_neighbors: The rows that each prediction of the nearest-neighbour GP draws on. `"auto"` takes 32 to 256. A
            number makes `inference="auto"` use that solver.
        exposure: The name or position of a column of X that holds each row's exposure, which multiplies the mean of a
            count or an amount; or, for `"binomial"`, its number of trials. The kernel does not see that column.
        hyperparameters: `"averaged"` averages predictions over the posterior of the kernel's parameters and the noise,
            and `"point"` uses their most probable values. `"auto"` averages where the rows are too few to fix them.
        fidelity: The name or position of a numeric column of X that holds each row's level, such as a mesh's size. A
            larger value is nearer the truth. Each level is a multiple of the one below, plus a discrepancy with its own
            copy of the kernel. A row is predicted at the level that it names.
        monotonic: For each of some numeric columns, by name or position, 1 if the function never falls as that column
            grows, or -1 if it never rises. The mean and the draws obey it.
        output_rank: For a curve or a field, model all outputs through this many principal components, with a GP for
            each. `"auto"` adds components while they help. Intervals include what the components leave out.

    Attributes:
        posterior_ (Posterior): The torch-level posterior, which takes `encode(X)`.
        kernel_ (Kernel): The fitted kernel, in the caller's units; a list of them for several outputs or components.
            Changing it changes no prediction until the next warm-started fit. Like the lengthscales and the evidence,
            it is that of the most probable hyperparameters, even where predictions average over them.
        lengthscales_ (ndarray): One for each of `encoded_columns_`, `(d,)` or `(c, d)`, and infinite for a column that
            the kernel ignores. Only the default kernel, or one that is a single function of distance, has them.
        noise_variance_ (float): That of a new observation; `(c,)` for several outputs. Only where it is constant. Where
            the fit averages over the hyperparameters, it is their mean. With a `fidelity`, it is the highest level's.
        log_marginal_likelihood_value_ (float): The log evidence or its lower bound, summed over rows and outputs.
        output_correlation_ (ndarray): With `correlated_outputs`, the outputs' prior correlation `(c, c)`.
        diagnostics_ (dict): The solver that was chosen and why, the accuracy that it reached, and whether training
            converged.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step.
        n_iter_ (int): The number of steps; the most of any output.
        warnings_ (list): The messages of the warnings that the fit gave.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(0, 6, 30)[:, None]
        >>> model = dkgp.GPRegressor().fit(X, np.sin(X[:, 0]))
        >>> model.predict([[np.pi / 2]]).round(2)
        array([1.])
    """

    _family = GP
    _keeps_rows = True
    # For pickles that are older than these options.
    fidelity: str | int | None = None
    monotonic: Mapping[Any, int] | None = None
    output_rank: int | str | None = None

    def __init__(
        self,
        kernel: gpytorch.kernels.Kernel | None = None,
        *,
        mean: str | gpytorch.means.Mean = "constant",
        likelihood: str | Likelihood = "gaussian",
        noise_variance: float | Sequence[float] | None = None,
        inference: str | Solver = "auto",
        n_inducing: int | str = "auto",
        optimize: bool = True,
        inducing_points: Any = None,
        correlated_outputs: bool = False,
        backend: str = "auto",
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
        n_neighbors: int | str = "auto",
        exposure: str | int | None = None,
        hyperparameters: str = "auto",
        fidelity: str | int | None = None,
        monotonic: Mapping[Any, int] | None = None,
        output_rank: int | str | None = None,
    ) -> None:
        self._store(locals())

    def leave_one_out(self, latent: bool = False) -> ArrayPredictive:
        """Predict each training row from all the others, at about the cost of predicting it.

        Hyperparameters and inducing points stay as they are. It is in closed form for Gaussian noise, and approximate
        for other likelihoods. Outputs must be independent. Iterative inference is limited to 20,000 rows.

        Args:
            latent: Describe the function itself, and not a noisy observation.

        Returns:
            The distribution at the n rows in their training order, without those of weight 0.
        """
        return ArrayPredictive(left_out.predictions(self, latent), self._target_names)

    @property
    def coefficients_(self) -> Any:
        """With `mean="linear"`, `{column: (slope, standard error)}` in the caller's units; a list for several outputs.

        A category's levels are compared with its first. Under a warp or a link, slopes are on that scale.
        """
        self._require_fit()
        if not (found := [named for _, named in effects.slopes(self)]):
            raise AttributeError(
                "coefficients_ needs mean='linear', and from 1 to 4,096 encoded columns that vary, and no monotonic or "
                "output_rank. A model from a file of dkgp 0.4 or earlier must be refitted."
            )
        return found[0] if len(found) == 1 else found

    @property
    def _targets_may_be_missing(self) -> bool:
        return bool(vars(self)["correlated_outputs"])


class GPClassifier(Classifier, Additive):
    """Gaussian process classification for any number of classes, with uncertainty about the logits.

    Two classes have one latent function, their log odds. More have a logit each, and share one kernel.

    Args:
        kernel: One of `dkgp.kernels` or of GPyTorch's, or any sum or product of them. It is copied. By default
            Matérn-5/2 with ARD.
        mean: `"constant"` makes predictions far from the data the classes' frequencies; `"zero"` makes them equal.
        inference: `"dense"` (variational, on all rows), `"variational"` (SVGP), `"vecchia"` (nearest neighbours),
            `"mixed"` (for `kernels.Group`), or a `dkgp.solvers.Solver`. `"auto"` is dense up to about a thousand rows.
            It is then SVGP, unless there are over 5,000 rows and neighbours predict them better.
        n_inducing: The most inducing points.
        optimize: `False` keeps the kernel as given.
        inducing_points: Rows like those of X, to use in place of chosen points.
        batch_size: The rows in a step.
        learning_rate: Adam's first step size.
        standardize: Whether GPyTorch kernels and networks see standardised data. dkgp's own kernels take raw units.
        max_iter: The most steps. By default SVGP takes 120, and the dense solver as many as it needs.
        max_time: A budget in seconds for the whole fit. One pass over all rows is always made.
        warm_start: Start from the last fit's hyperparameters, if the columns and the kind of kernel are the same.
        device: A torch device. The CPU by default.
        dtype: Taken for symmetry with `GPRegressor`. Variational inference is always in float64.
        random_state: Chooses subsets, minibatches and inducing points. `None` is seed 0, so fits repeat.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.
        checkpoint: A file that keeps the state of a long fit. If it exists, the fit goes on from there.
        distributed: Under `torchrun`, each rank passes its own rows, and all end with the same model.
        n_neighbors: The rows that each prediction of the nearest-neighbour GP draws on. `"auto"` takes 32 to 256. A
            number makes `inference="auto"` use that solver.
        class_weight: `"balanced"`, or a dict from labels to weights. They reweight the predicted probabilities, and so
            the decision, but do not count as more evidence.
        ordered: Whether the classes have an order, such as grades: that of an ordered categorical y, or of numbers. A
            list of the labels, from the lowest, states it.

    Attributes:
        posterior_ (Posterior): The torch-level posterior, which takes `encode(X)`.
        classes_ (ndarray): The labels, in the order of `predict_proba`'s columns.
        kernel_ (Kernel): The fitted kernel of the logits. Changing it changes no prediction until the next warm-started
            fit.
        lengthscales_ (ndarray): One for each of `encoded_columns_`, `(d,)`, if the kernel is a single function of
            distance.
        log_marginal_likelihood_value_ (float): The evidence lower bound (ELBO), summed over the rows.
        diagnostics_ (dict): The number of inducing points, the variance that they miss, and whether the fit converged.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step.
        n_iter_ (int): The number of steps; the most of any output.
        warnings_ (list): The messages of the warnings that the fit gave.

    Example:
        >>> import dkgp
        >>> X, y = [[0], [1], [8], [9]], ["low", "low", "high", "high"]
        >>> dkgp.GPClassifier().fit(X, y).predict([[0.5], [8.5]]).tolist()
        ['low', 'high']
    """

    _family = GP
    _keeps_rows = True

    def __init__(
        self,
        kernel: gpytorch.kernels.Kernel | None = None,
        *,
        mean: str = "constant",
        inference: str | Solver = "auto",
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
        n_neighbors: int | str = "auto",
        class_weight: str | dict[Any, float] | None = None,
        ordered: bool | Sequence[Any] = False,
    ) -> None:
        self._store(locals())

    def leave_one_out(self, latent: bool = False) -> ArrayPredictive:
        """Predict each training row's label from all the others, approximately, at about the cost of predicting it.

        Hyperparameters and inducing points stay as they are.

        Args:
            latent: Describe the logits instead.

        Returns:
            The distribution at the n rows in their training order, without those of weight 0. It has `probs`.
        """
        tensors = left_out.predictions(self, latent)
        return ArrayPredictive(tensors) if latent else LabelPredictive(tensors, self.classes_)

    def _check(self, family: Family) -> None:
        check_choice("mean", vars(self)["mean"], ["constant", "zero"])
        family.check()

    def _refits_as_it_grows(self) -> bool:
        """On a graph, the size of the logits suits only the number of labels that it was chosen for."""
        return self._family.of(self.get_params(deep=False)).reads_nodes
