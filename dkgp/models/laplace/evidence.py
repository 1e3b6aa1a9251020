"""The Laplace approximation's evidence (MacKay 1992), and the prior and noise that maximise it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dkgp._checks import as_float64, listing
from dkgp._state import differentiating
from dkgp.models.laplace.heads import Misfit
from dkgp.models.laplace.terms import Curvature
from dkgp.training import lbfgs
from dkgp.training.objective import Objective
from dkgp.training.run import Run

# The evidence has no maximum for a tensor of zeros, for one that the outputs ignore, or for a perfect fit. A prior
# worth this share of one observation decides those cases, and moves no other.
_PSEUDO_COUNT = 1e-4
_LEAST_NOISE = 1e-9


@dataclass(frozen=True, eq=False)
class Evidence:
    """log p(y | θ) − (θᵀ D θ + log det(H + D) − log det D) / 2, where D is the prior precision.

    Attributes:
        norms: θᵀθ for each tensor.
        sizes: Their numbers of weights.
    """

    curvature: Curvature
    misfit: Misfit
    norms: Tensor
    sizes: Tensor

    def __call__(self, precisions: Tensor, factor: Tensor) -> Tensor:
        """Return the log evidence for one precision `()` or one for each tensor, and a factor on the noise."""
        penalty = (precisions * self.norms).sum() + self.curvature.log_det(precisions * factor)
        return self.misfit.log_likelihood(factor) - penalty / 2

    def maximum(self, precisions: Tensor | None, factor: Tensor | None, per_tensor: bool) -> tuple[Tensor, Tensor]:
        """Return the precisions and the factor, with any that is `None` tuned. It is concave in their logarithms."""
        if precisions is not None and factor is not None:
            return precisions, factor
        with differentiating():
            found = _Search(self, precisions, factor, None).run()
            return _Search(self, None, factor, found).run() if per_tensor else found


class _Search(Objective):
    """The search for the evidence's maximum: over one precision, or from an earlier result over one for each tensor."""

    def __init__(
        self,
        evidence: Evidence,
        precisions: Tensor | None,
        factor: Tensor | None,
        earlier: tuple[Tensor, Tensor] | None,
    ) -> None:
        self.evidence, misfit = evidence, evidence.misfit
        typical = evidence.sizes.sum() / evidence.norms.sum().clamp_min(1e-12 * evidence.sizes.sum())
        residual = typical.new_tensor(max(misfit.squares / max(misfit.count, 1e-300), _LEAST_NOISE))
        self._usual = earlier or (typical, residual)
        starts = self._usual[0].expand(len(evidence.norms)) if earlier else typical / 100, self._usual[1]
        self.logs = [
            (start if given is None else given.detach()).log().clone().requires_grad_(given is None)
            for start, given in zip(starts, (precisions, factor), strict=True)
        ]
        self._given = precisions, factor
        super().__init__(self.logs, tolerance=1e-9)

    def loss(self) -> Tensor:
        precisions, factor = (log.exp() for log in self.logs)
        ratios = (precisions / self._usual[0], self._usual[1] / factor)
        return _PSEUDO_COUNT * sum((ratio - ratio.log()).sum() for ratio in ratios) - self.evidence(precisions, factor)

    def reach(self, point: Tensor) -> Tensor:
        return torch.full_like(point, 3.0)

    def run(self) -> tuple[Tensor, Tensor]:
        lbfgs.minimize(self, Run(100, None, False, 0))
        first, second = (log.detach().exp() if g is None else g for log, g in zip(self.logs, self._given, strict=True))
        return first, second


def read_precisions(given: Any, names: list[str], device: torch.device) -> Tensor | None:
    """Return the caller's `prior_precision` as `()` or `(tensors,)`, or `None` if it is to be tuned."""
    if given is None or (isinstance(given, str) and given in ("per_tensor", "guarded")):
        return None
    expected = (
        f"None, 'per_tensor', 'guarded', a number above 0, or one for each of the {len(names)} tensors {listing(names)}"
    )
    if isinstance(given, Mapping) and set(given) == set(names):
        given = [given[name] for name in names]
    if isinstance(given, str | Mapping | bool):
        raise ValueError(f"prior_precision must be {expected}; not {given!r}.")
    if isinstance(given, list | tuple) and given and all(isinstance(one, Tensor) and one.numel() == 1 for one in given):
        given = torch.stack([one.reshape(()) for one in given])
    values = as_float64("prior_precision", given, device).clone()
    if values.shape not in ((), (1,), (len(names),)) or not ((values > 0) & (values < math.inf)).all():
        raise ValueError(f"prior_precision must be {expected}; not {values.tolist()}.")
    return values.reshape(()) if values.numel() == 1 else values
