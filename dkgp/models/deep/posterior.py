"""The posterior of a GP on a network's features."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from dkgp._warnings import warn
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels import DeepKernel
from dkgp.models.deep import backbone
from dkgp.networks.inputs import require_finite
from dkgp.posteriors.collapsed import Collapsed
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.transformed import Transformed
from dkgp.predictive import Posterior
from dkgp.storage import Tolerance

# Below this `Collapsed.trust`, what the inducing points miss stood in for the noise when the error bars were set.
_LEAST_TRUST = 0.1


def embed(kernel: DeepKernel, sketch: DeepKernel | None, rows: Tensor) -> Tensor:
    """Return the GP's float64 inputs `(n, k)` for `rows` `(n, ...)`: any `sketch`'s features, then `kernel`'s."""
    views = [kernel] if sketch is None else [sketch, kernel]
    with torch.autocast(rows.device.type, enabled=False):
        return backbone.in_chunks(lambda x: torch.cat([v.features(x.flatten(1).double()) for v in views], 1), rows)


class DeepPosterior(Transformed):
    """A GP's posterior behind a network, which runs once for each query point however many points the GP knows.

    Args:
        kernel: The network and the scaling of its inputs. It is copied.
        sketch: A map of the raw inputs that the GP sees beside the network's features, if there is one.
        inner: The posterior over `embed`'s columns.
        probes: A few rows, by which `dkgp.load` checks a network.
    """

    @torch.inference_mode(False)
    def __init__(self, kernel: DeepKernel, sketch: DeepKernel | None, inner: Posterior, probes: Tensor) -> None:
        super().__init__(inner)
        self._kernel, self._sketch = copy.deepcopy(kernel).eval().requires_grad_(False), sketch
        self._probes, self.input_shape = probes.clone(), probes.shape[1:]
        if kernel.input_shape and kernel.input_shape[0] == -1:  # rows of any length
            self.input_shape = torch.Size(kernel.input_shape)

    def _tensor(self, x: Any) -> Tensor:
        return x.to(self.device) if isinstance(x, Tensor) else super()._tensor(x)  # images widen a chunk at a time

    def _inputs(self, x: Tensor) -> Tensor:
        points = x.shape[: -len(self.input_shape)]
        if not points.numel():
            return x.new_zeros(*points, *self.inner.input_shape, dtype=torch.float64)
        z = embed(self._kernel, self._sketch, x.flatten(0, len(points) - 1))
        require_finite(z)
        return z.unflatten(0, points)

    def _condition_on(self, x: Tensor, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        process = self.inner._processes[0] if isinstance(self.inner, GPPosterior) else None
        if isinstance(process, Collapsed) and process.trust < _LEAST_TRUST and y.ndim == 1 and len(y):
            warn(
                "This deep kernel's noise is far below its errors, so it takes added rows as nearly exact. A few "
                "hundred can make its intervals far too narrow. Call fit on all the rows instead.",
                AccuracyWarning,
            )
        return super()._condition_on(x, y, noise, weights)

    def _arguments(self) -> dict[str, Any]:
        return {"kernel": self._kernel, "sketch": self._sketch, "inner": self.inner, "probes": self._probes}

    def _probe_inputs(self) -> Tensor:
        return self._probes

    def _to_state(self) -> dict[str, Any]:
        return super()._to_state() | {"features": embed(self._kernel, None, self._probes)}

    def _check_state(self, state: dict[str, Any], tolerance: Tolerance) -> None:
        """Compare the network's features with the saved ones too, since predictions may hardly depend on them."""
        now, saved = embed(self._kernel, None, self._probes), state["features"]
        if now.shape != saved.shape or not (now - saved).abs().max() <= tolerance.of_scale * saved.abs().max():
            raise tolerance.refusal("features differ from the saved ones")
        super()._check_state(state, tolerance)
