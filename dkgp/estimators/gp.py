"""Gaussian process regression."""

import warnings
from collections.abc import Sequence
from typing import Any

import gpytorch
import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from dkgp._checks import as_float64, check_choice, check_count, check_non_negative
from dkgp._state import frozen
from dkgp.estimators.base import Examples, Regressor
from dkgp.estimators.options import Options
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels.adaptation import lengthscales
from dkgp.models import ExactGP, ExactPosterior
from dkgp.models.gp.exact import check_kernel, require_exact_memory
from dkgp.models.gp.means import check_mean
from dkgp.predictive import ArrayPredictive, IndependentOutputs, Posterior
from dkgp.predictive.arrays import to_array
from dkgp.predictive.independent import stack_outputs
from dkgp.tables import Encoder
from dkgp.training import History, train
from dkgp.training.run import Verbose

_POOR_RESIDUAL = 1e-3


class GPRegressor(Regressor):
    """Gaussian process regression that needs no tuning.

    By default it learns a Matérn-5/2 kernel with a lengthscale for each column, a constant mean and the
    noise, by maximising the evidence under weak priors. Everything that goes in or comes out is in the
    caller's units. Several outputs are fitted one by one, so each has its own kernel and noise.

    Args:
        kernel: One of `dkgp.kernels` or of GPyTorch's, or any sum or product of them. It is copied.
        mean: `"constant"`, `"zero"`, `"linear"` or a GPyTorch mean.
        likelihood: `"gaussian"`.
        noise_variance: A fixed noise variance, or one for each output. `None` learns it.
            For a variance for each row, pass it to `fit`.
        inference: `"exact"`, which is also what `"auto"` chooses.
        n_inducing: Has no effect on exact inference.
        optimize: `False` keeps the kernel as given, and the mean at its least-squares value.
            The noise is still learned, unless it is given.
        standardize: Whether GPyTorch kernels and means, and networks, see standardised data.
            dkgp's own kernels always take raw units.
        max_iter: The most L-BFGS steps for each output, over all starts. By default it runs to convergence.
        max_time: A budget in seconds for the whole fit. One factorisation of all rows is always made.
        warm_start: Start from the last fit's hyperparameters, if the columns and the kind of kernel are the same.
        device: A torch device. The CPU by default.
        dtype: The precision of the factorisations while fitting: float64 by default, or float32.
            The posterior is float64 either way.
        random_state: Chooses the rows on which a large fit warms up. `None` is seed 0, so fits repeat.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.

    Attributes:
        posterior_ (Posterior): The torch-level posterior, which takes `encode(X)`.
        kernel_ (Kernel): The fitted kernel, in the caller's units; a list of them for several outputs.
            Changing it changes no prediction until the next warm-started fit.
        lengthscales_ (ndarray): One for each of `encoded_columns_`, `(d,)` or `(c, d)`, and infinite for a
            column that the kernel ignores. Only a kernel that is a single function of distance has them.
        noise_variance_ (float): That of a new observation; `(c,)` for several outputs.
        log_marginal_likelihood_value_ (float): The log evidence, summed over rows and outputs.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each training step.
        n_iter_ (int): The number of steps; the most of any output.
        diagnostics_ (dict): `inference` and `solver`; the `jitter` added to the noise variance; the solve's
            `residual`, as a share of the targets' range; whether training `converged`, and why it `stopped`.

    Example:
        >>> import numpy as np, dkgp
        >>> X = np.linspace(0, 6, 30)[:, None]
        >>> model = dkgp.GPRegressor().fit(X, np.sin(X[:, 0]))
        >>> model.predict([[np.pi / 2]]).round(2)
        array([1.])
    """

    _recipe: list[Any]
    _other_parameters: list[dict[str, torch.Tensor]]

    def __init__(
        self,
        kernel: gpytorch.kernels.Kernel | None = None,
        *,
        mean: str | gpytorch.means.Mean = "constant",
        likelihood: str = "gaussian",
        noise_variance: float | Sequence[float] | None = None,
        inference: str = "auto",
        n_inducing: int | str = "auto",
        optimize: bool = True,
        standardize: bool = True,
        max_iter: int | None = None,
        max_time: float | None = None,
        warm_start: bool = False,
        device: str | torch.device | None = None,
        dtype: Any = None,
        random_state: Any = None,
        verbose: Verbose = "auto",
    ) -> None:
        self.kernel = kernel
        self.mean = mean
        self.likelihood = likelihood
        self.noise_variance = noise_variance
        self.inference = inference
        self.n_inducing = n_inducing
        self.optimize = optimize
        self.standardize = standardize
        self.max_iter = max_iter
        self.max_time = max_time
        self.warm_start = warm_start
        self.device = device
        self.dtype = dtype
        self.random_state = random_state
        self.verbose = verbose

    def leave_one_out(self, latent: bool = False) -> ArrayPredictive:
        """The prediction for each training row from all the others, at the cost of about one training step.

        Hyperparameters are not refitted. Rows come in their training order, without those of weight 0.
        """
        self._require_fit()
        parts = [output.leave_one_out(latent) for output in _outputs(self.posterior_)]
        return ArrayPredictive(parts[0] if len(parts) == 1 else stack_outputs(parts))

    def _check_options(self) -> None:
        check_kernel(self.kernel)
        check_mean(self.mean)
        check_choice("likelihood", self.likelihood, ["gaussian"])
        check_choice("inference", self.inference, ["auto", "exact"])
        check_choice("optimize", self.optimize, [True, False])
        if isinstance(self.n_inducing, str):
            check_choice("n_inducing", self.n_inducing, ["auto"])
        else:
            check_count("n_inducing", self.n_inducing)

    def _fit(self, data: Examples, encoder: Encoder, options: Options) -> dict[str, Any]:
        (rows, count), (labels, columns) = data.y.shape, encoder.layout()
        require_exact_memory(rows, options.device, count)
        noises = self._fixed_noises(data)
        recipe = [labels, count, _form(self.kernel), _form(self.mean), bool(self.standardize)]
        warm = self.warm_start and self.optimize and self.__sklearn_is_fitted__() and recipe == self._recipe
        models, posteriors, histories = [], [], []
        for i in range(count):
            known = [] if data.noise is None else [data.noise[:, i]]
            tensors = (data.x, data.y[:, i], data.weights, *known)
            model = ExactGP.for_data(
                *tensors[:3],
                kernel=(self.kernel_[i] if count > 1 else self.kernel_) if warm else self.kernel,
                mean=self.mean,
                noise_variance=noises[i],
                standardize=self.standardize,
                columns=columns,
                dtype=options.dtype,
            )
            if warm:
                _resume(model, self._other_parameters[i])
            with frozen(*(() if self.optimize else (model.kernel, model.mean))):
                budget: dict[str, Any] = {"max_iter": self.max_iter, "max_time": options.seconds_for(count - i)}
                histories.append(train(model, tensors, **budget, random_state=options.seed, verbose=self.verbose))
            models.append(model)
            posteriors.append(model.posterior(*tensors))

        history = _joined(histories)
        if history.stopped == "max_iter" and self.max_iter is None:
            message = "The hyperparameters had not settled at the default limit on steps. Pass a larger max_iter."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        fitted = {
            "posterior_": posteriors[0] if count == 1 else IndependentOutputs(posteriors),
            "kernel_": models[0].kernel if count == 1 else [model.kernel for model in models],
            "noise_variance_": _per_output([posterior.noise_variance for posterior in posteriors]),
            "history_": history,
            "n_iter_": max(map(len, histories)),
            "diagnostics_": {
                "inference": "exact",
                "solver": "cholesky",
                "converged": history.stopped in ("converged", "stalled"),
                "stopped": history.stopped,
            },
            "_recipe": recipe,
            "_other_parameters": [_beside_kernel(model) for model in models],
        }
        scales = [lengthscales(model.kernel, len(labels)) for model in models]
        if scales[0] is not None:
            fitted["lengthscales_"] = _per_output([to_array(scale) for scale in scales if scale is not None])
        return fitted

    def _fixed_noises(self, data: Examples) -> list[float | None]:
        """For each output, the noise variance of a new observation if that is not to be learned."""
        count = data.y.shape[1]
        if self.noise_variance is not None:
            given = as_float64("noise_variance", self.noise_variance).reshape(-1)
            check_non_negative("noise_variance", given)
            if len(given) not in (1, count):
                raise ValueError(
                    f"noise_variance has {len(given)} values, but y has {count} output(s). Give one, or one for "
                    "each output. For a variance for each row, call fit(X, y, noise_variance=...)."
                )
        if data.noise is not None:
            return (data.weights @ data.noise / data.weights.sum()).tolist()
        return [None] * count if self.noise_variance is None else given.expand(count).tolist()

    def _describe(self, posterior: Posterior, diagnostics: dict[str, Any]) -> dict[str, Any]:
        outputs = _outputs(posterior)
        jitter, residual = (max(output.jitter for output in outputs), max(output.residual for output in outputs))
        if residual > _POOR_RESIDUAL:
            warnings.warn(
                f"The fit misses its training rows by up to {residual:.1%} of the targets' range more than "
                f"noise_variance allows (jitter added: {jitter:.2g}), so its intervals are too narrow. Equal or "
                "close inputs have different targets: raise noise_variance, or leave it as None to learn it.",
                AccuracyWarning,
                stacklevel=3,
            )
        return {
            "log_marginal_likelihood_value_": sum(output.log_marginal_likelihood.item() for output in outputs),
            "diagnostics_": diagnostics | {"jitter": jitter, "residual": residual},
        }


def _outputs(posterior: Any) -> Sequence[ExactPosterior]:
    return posterior.outputs if isinstance(posterior, IndependentOutputs) else [posterior]  # type: ignore[return-value]


def _per_output(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else np.array(values)


def _form(part: Any) -> Any:
    """What kind of kernel or mean this is, whatever the values of its parameters."""
    if not isinstance(part, torch.nn.Module):
        return part
    pieces = {name: piece for name, piece in part.named_modules() if isinstance(piece, gpytorch.Module)}
    return {name: [type(p).__name__, getattr(p, "nu", None), getattr(p, "columns", None)] for name, p in pieces.items()}


def _beside_kernel(model: ExactGP) -> dict[str, torch.Tensor]:
    """The parameters of the mean and the noise. They share the model's memory."""
    return {name: value.detach() for name, value in model.named_parameters() if not name.startswith("kernel.")}


def _resume(model: ExactGP, earlier: dict[str, torch.Tensor]) -> None:
    for name, value in _beside_kernel(model).items():
        if name in earlier and earlier[name].shape == value.shape:
            value.copy_(earlier[name])


def _joined(histories: list[History]) -> History:
    """One history for all outputs. It reports the first that did not converge."""
    if len(histories) == 1:
        return histories[0]
    records = (record | {"output": i} for i, history in enumerate(histories) for record in history)
    reasons = sorted((history.stopped for history in histories), key=lambda why: (why == "converged", why == "stalled"))
    return History(records, reasons[0], sum(history.evaluations for history in histories))
