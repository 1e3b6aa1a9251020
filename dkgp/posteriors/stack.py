"""AutoGP's posterior: a mixture whose members have names and a report, and a member on fixed coordinates."""

from collections.abc import Sequence
from typing import Any

import gpytorch
from torch import Tensor

from dkgp.posteriors.mixture import Mixture
from dkgp.posteriors.transformed import Transformed
from dkgp.predictive import Posterior


class Stack(Mixture):
    """A mixture with stacking weights (Yao, Vehtari, Simpson & Gelman 2018).

    Added rows leave the weights as they are. Under Bayes' rule, one surprising row would outvote all the held-out ones.

    Args:
        posteriors: The members, from the heaviest.
        weights: Their weights, `(k,)`.
        report: For every candidate, its `name`, its held-out scores if it has any, and a `note` on what it found or why
            it was left out. The members come first.
        background: A few training inputs `(b, d)`, over which a column's own effect is averaged.
    """

    def __init__(
        self, posteriors: Sequence[Posterior], weights: Any, report: list[dict[str, Any]], background: Tensor
    ) -> None:
        super().__init__(posteriors, weights)
        self.report, self.background = report, background

    @property
    def names(self) -> list[str]:
        """The members' names."""
        return [entry["name"] for entry in self.report[: len(self.members)]]

    def _arguments(self) -> dict[str, Any]:
        return {
            "posteriors": self.members,
            "weights": self._prior,
            "report": self.report,
            "background": self.background,
        }


class OnCoordinates(Transformed):
    """A posterior that was fitted to the coordinates of a kernel's `embed`, seen from the encoded columns.

    Args:
        inner: The posterior on the coordinates.
        kernel: The kernel, which is kept as it is and must be frozen.
        probes: A few inputs, which a file uses to check the predictions.
    """

    def __init__(self, inner: Posterior, kernel: gpytorch.kernels.Kernel, probes: Tensor) -> None:
        super().__init__(inner)
        self.kernel, self.probes, self.input_shape = kernel, probes, probes.shape[1:]

    def _inputs(self, x: Tensor) -> Tensor:
        return self.kernel.embed(x)

    def _probe_inputs(self) -> Tensor:
        return self.probes

    def _arguments(self) -> dict[str, Any]:
        return {"inner": self.inner, "kernel": self.kernel, "probes": self.probes}
