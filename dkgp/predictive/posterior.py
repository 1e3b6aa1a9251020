"""The interface of a posterior, with the checks that every family shares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from dkgp import linalg
from dkgp._checks import as_float64, check_count, check_finite, check_non_negative
from dkgp._state import generator_or_fresh
from dkgp.networks import inputs
from dkgp.predictive.base import Predictive
from dkgp.storage import Tolerance


@dataclass(frozen=True)
class SamplePaths:
    """n functions drawn from a posterior, as `Posterior.sample_paths` returns them.

    They are the same functions at every call, are differentiable in x, and have no observation noise.

    Attributes:
        error: The relative error of the paths' standard deviation against the posterior's, as a root mean square over
            points spread around the data.
    """

    _function: Callable[[Any], Tensor]
    error: float

    @linalg.within_memory("Evaluating the paths", "Pass x a few points at a time.")
    def __call__(self, x: Any) -> Tensor:
        """Evaluate the paths at `x`, `(..., m, *input_shape)`. The result is `(n, ..., m)` or `(n, ..., m, c)`."""
        return self._function(x)


class Posterior(ABC):
    """The posterior over a model's function, given its data. It owns its data and factors, and never changes.

    It takes and returns float64 tensors in the caller's units, and is differentiable in its inputs. A fitted estimator
    keeps one as `posterior_`.

    Attributes:
        input_shape: The shape of one input point. A size of -1, the length of a row of tokens, is free.
        output_shape: The shape of one target: `()` for one output or a class label, and `(c,)` for c outputs.
        batch_shape: The leading dimensions that `condition_on` has added.
        device: The device of its tensors.
    """

    input_shape: torch.Size
    output_shape: torch.Size
    batch_shape: torch.Size
    device: torch.device
    # How many latent functions share the joint covariance of one output.
    _functions = 1
    # Whether NaN in y means that an output was not observed.
    _takes_gaps = False
    # The likelihood whose link the latent function is behind, unless that function is the targets' centre or logits.
    _link: type | None = None

    @linalg.within_memory("The prediction", "Pass fewer points at a time.")
    def __call__(self, x: Any, joint: bool = False, latent: bool = False) -> Predictive[Tensor]:
        """Predict at m points.

        Args:
            x: The points, `(..., m, *input_shape)`. Leading dimensions broadcast against `batch_shape`.
            joint: Also compute the covariance between the m points, which takes memory of order m².
            latent: Predict the latent function, and not a new noisy observation of it. For a classifier that is the
                logits, and for counts the log rate.

        Returns:
            The predictive distribution, whose values are `(..., m)`, or `(..., m, c)` for c outputs.
        """
        x = self._points(x)
        if joint:
            batch, count = self._batch_and_count(x)
            size = count * math.prod(self.output_shape) * self._functions
            linalg.require_memory(
                3 * 8 * math.prod(batch) * size**2,
                self.device,
                f"The joint covariance of {count:,} points",
                "Ask for fewer points, for standard deviations alone, or for draws from sample_paths.",
            )
        with linalg.kernel_cache():
            return self._predict(x, joint, latent)

    @linalg.within_memory("The prediction", "Pass fewer points at a time.")
    def mean(self, x: Any) -> Tensor:
        """Return the predictive mean, `posterior(x).mean`, without the cost of the variances where that is possible.

        Args:
            x: The points, `(..., m, *input_shape)`.

        Returns:
            The means `(..., m)` or `(..., m, c)`; for a classifier, the class probabilities `(..., m, classes)`.
        """
        with linalg.kernel_cache():
            return self._mean(self._points(x))

    @linalg.within_memory("Conditioning", "Add fewer rows, or fit again on all rows.")
    def condition_on(self, x: Any, y: Any, noise_variance: Any = None, *, weights: Any = None) -> Self:
        """Condition on k more rows, with the same hyperparameters. It is differentiable in x and y.

        Args:
            x: The rows' inputs, `(..., k, *input_shape)`.
            y: Their targets or class indices, `(..., k)` or `(..., k, c)`.
            noise_variance: Their Gaussian noise variances, which broadcast against y. By default the model's own.
            weights: Positive multipliers `(k,)` of their log likelihoods.

        Returns:
            A new posterior, whose `batch_shape` includes the leading dimensions of x and y.
        """
        x, y = self._points(x), as_float64("y", y, self.device)
        batch, count = self._batch_and_count(x)
        event = (count, *self.output_shape)
        if y.shape[-len(event) :] != event:
            expected = ", ".join(map(str, ("...", *event)))
            raise ValueError(f"y has shape {tuple(y.shape)}, but for these {count} points it must be ({expected}).")
        shape = _broadcast("y", y, (*batch, *event))
        for part in inputs.tensors(x):
            check_finite("x", part)
        check_finite("y", y.nan_to_num(0, math.inf, -math.inf) if self._takes_gaps else y)
        if noise_variance is not None:
            noise_variance = as_float64("noise_variance", noise_variance, self.device)
            _broadcast("noise_variance", noise_variance, shape)
            check_non_negative("noise_variance", noise_variance)
            noise_variance = noise_variance.expand(*noise_variance.shape[: -len(event)], *event)
        weights = y.new_ones(count) if weights is None else as_float64("weights", weights, self.device)
        if weights.shape != (count,) or not ((weights > 0) & weights.isfinite()).all():
            raise ValueError(f"weights must be {count} finite numbers above 0. Leave out rows of weight 0.")
        with linalg.kernel_cache():
            return self._condition_on(x, y, noise_variance, weights) if count else self

    @linalg.within_memory("Drawing sample paths", "Lower n.")
    def sample_paths(self, n: int, generator: torch.Generator | None = None) -> SamplePaths:
        """Draw whole latent functions, which can then be evaluated anywhere at a cost linear in the points.

        Args:
            n: The number of functions.
            generator: The source of randomness. Without one, the functions differ at every call.

        Returns:
            A differentiable callable that maps points `(..., m, *input_shape)` to values `(n, ..., m)` or
                `(n, ..., m, c)`. Its attribute `error` is the relative error of the functions' standard deviation.
        """
        paths = self._sample_paths(check_count("n", n), generator_or_fresh(generator))
        return SamplePaths(lambda x: paths(self._points(x)), paths.error)

    @abstractmethod
    def _predict(self, x: Tensor, joint: bool, latent: bool) -> Predictive[Tensor]: ...

    @abstractmethod
    def _mean(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self: ...

    @abstractmethod
    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths: ...

    @abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments, from which a saved posterior is rebuilt."""

    @abstractmethod
    def _probe_inputs(self) -> Tensor:
        """Return a few points whose predictions would reveal a wrong kernel or network after loading."""

    def _probe(self, x: Tensor) -> Predictive[Tensor]:
        """Return the predictions that a file keeps, and that `load` compares."""
        return self(x)

    def _to_state(self) -> dict[str, Any]:
        x = self._probe_inputs()
        probe = self._probe(x)
        return {"arguments": self._arguments(), "probe": {"x": x, "mean": probe.mean, "std": probe.std}}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state["arguments"])

    def _check_state(self, state: dict[str, Any], tolerance: Tolerance) -> None:
        """Refuse a rebuilt posterior whose predictions at the probe inputs differ by more than rounding explains."""
        if not self._misfit(state["probe"], tolerance) <= 1:
            raise tolerance.refusal("predictions differ from the saved ones")

    def _misfit(self, saved: dict[str, Any], tolerance: Tolerance) -> float:
        """Return the largest difference from the saved means and standard deviations, in units of the tolerance."""
        now = self._probe(saved["x"])
        found, wanted = torch.stack([now.mean, now.std]), torch.stack([saved["mean"], saved["std"]])
        if found.shape != wanted.shape:
            return math.inf
        allowed = tolerance.of_std * saved["std"].nan_to_num() + tolerance.of_scale * self._probe_scale(saved)
        same = torch.isclose(found, wanted, rtol=1e-9, atol=0, equal_nan=True)
        return torch.where(same, 0, (found - wanted).abs() / allowed).max().item()

    def _probe_scale(self, saved: dict[str, Any]) -> float | Tensor:
        """The size to which rounding errors in the predictions are proportional.

        Infinity serves a posterior whose kernels and networks are checked elsewhere, as by an inner posterior.
        """
        return math.inf

    def _describe_as(self, other: "Posterior") -> None:
        """Take over the shapes, device and traits of a posterior to which this one passes its work."""
        for name in "input_shape", "output_shape", "batch_shape", "device", "_functions", "_takes_gaps", "_link":
            setattr(self, name, getattr(other, name))

    def _tensor(self, x: Any) -> Tensor:
        return as_float64("x", x, self.device)

    def _points(self, x: Any) -> Tensor:
        x = self._tensor(x)
        rank = len(self.input_shape)
        if x.ndim <= rank or not self._takes_shape(x.shape[-rank:]):
            expected = ", ".join(map(str, ("...", "m", *self.input_shape)))
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but must be ({expected}) for m points. "
                "To turn a table into such a tensor, use the estimator's encode."
            )
        _broadcast("x", x, (*self.batch_shape, *x.shape[-rank - 1 :]))
        return x

    def _takes_shape(self, shape: torch.Size) -> bool:
        """Whether one point may have this shape."""
        return shape == self.input_shape or (self.input_shape[0] == -1 and shape[1:] == self.input_shape[1:])

    def _batch_and_count(self, x: Tensor) -> tuple[torch.Size, int]:
        *batch, count = x.shape[: -len(self.input_shape)]
        return linalg.broadcast(self.batch_shape, tuple(batch)), count

    def __repr__(self) -> str:
        shapes = (f"{name}={tuple(getattr(self, name))}" for name in ("input_shape", "output_shape", "batch_shape"))
        return f"{type(self).__name__}({', '.join(shapes)})"


def _broadcast(name: str, value: Tensor, shape: tuple[int, ...]) -> torch.Size:
    try:
        return linalg.broadcast(value.shape, shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, which does not broadcast against {tuple(shape)}. "
            "Make their leading dimensions equal, or 1."
        ) from None
