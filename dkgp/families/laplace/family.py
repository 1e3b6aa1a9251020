"""Which network each output of a Laplace estimator gets."""

from dataclasses import dataclass, replace
from typing import Any, Self

import gpytorch
import torch

from dkgp import kernels
from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.families import added
from dkgp.families.base import Output, resumable
from dkgp.families.laplace import small
from dkgp.families.laplace.network import NetworkFit, exact_side
from dkgp.families.laplace.options import LaplaceOptions
from dkgp.kernels.standardized import Standardized
from dkgp.models import LaplacePosterior
from dkgp.models.laplace.heads import NoiseHead
from dkgp.posteriors import outputs_of
from dkgp.solvers import FitResult
from dkgp.training import FitContext

# Beyond this many values that `partial_fit` has added, its cost is noticeable.
_MANY_ADDED = 5000


@dataclass(frozen=True, kw_only=True, eq=False)
class Laplace(LaplaceOptions):
    """The caller's network for all outputs at once, or a default one for each. Targets stay `(n, c)`."""

    @classmethod
    def of(cls, options: dict[str, Any]) -> Self:
        return super().of(options | {"curvature": options["structure"]})

    @property
    def flattens_images(self) -> bool:
        return False

    @property
    def skips_unchanged_refit(self) -> bool:
        return not self.prefit

    def needs_all_rows(self, count: int) -> bool:
        return not self.prefit and super().needs_all_rows(count)

    def structure(self) -> list[Any]:
        return [self.n_classes, repr(self.network), bool(self.standardize)]

    def outputs(self, data: Dataset, context: FitContext) -> list[Output]:
        if self.prefit and (
            odd := next((column for column in context.columns if column.kind in ("level", "gap")), None)
        ):
            raise ValueError(
                f"Column {odd.position if odd.name is None else odd.name!r} of X has "
                f"{'missing cells' if odd.kind == 'gap' else 'categories'}, but a prefit network gets X as it is. "
                "Pass the numbers that the network was trained on."
            )
        each: list[Any] = self._likelihoods(data)
        known, found = None if each[0].is_learned else torch.stack([one.variance for one in each]).to(data.y), []
        if data.noise is None and known is not None:
            data = data._replace(noise=known.expand(len(data.y), -1))
        for part in [slice(i, i + 1) for i in range(len(each))] if self.network is None else [slice(None)]:
            family = replace(self, likelihood=each[0], known_noise=None if known is None else known[part])
            rows, validation = data.output(part), context.validation and context.validation.output(part)
            rows = _oriented(rows) if self.network is None and rows.x.ndim == 2 else rows
            found.append(Output(family, rows, validation))
        return found

    @staticmethod
    def review(addition: added.Addition, diagnostics: dict[str, Any]) -> dict[str, Any]:
        own = outputs_of(addition.posterior)[0]
        count = sum(step.points.size for step in own._process.steps)
        if count * own._linearization.n_outputs > _MANY_ADDED:
            warn(
                f"Over {_MANY_ADDED:,} values have been added to the linearised network, and the time and memory of "
                "each update grow with their square. Fit again on all rows.",
                AccuracyWarning,
            )
        addition = addition._replace(log_fit=own.log_likelihood.item())
        return added.misfit(addition, count, own._head.is_classifier, diagnostics)

    def fit(self, data: Dataset, context: FitContext, previous: FitResult | None) -> FitResult:
        if self.network is None and self.standardize and data.x.ndim == 2 and data.n_shards == 1:
            most = context.decide("small network", lambda: min(small.MOST_ROWS, exact_side(context)))
            if len(data.x) <= most:
                return small.SmallNetworkFit(self, data, context, None).run()
        previous = None if self.prefit else resumable(previous, data, context.validation)
        return NetworkFit(self, data, context, previous).run()


def _oriented(data: Dataset) -> Dataset:
    """Return one output's rows in a form that does not depend on their order, their copies, or any signs."""
    rows = data.output(0)
    sign = rows._replace(x=data.y).orientation()
    x, y, weights, noise = rows._replace(y=rows.y * sign).oriented()
    return Dataset(x, (y * sign)[:, None], weights, None if noise is None else noise[:, None])


def prior_kernel(posterior: LaplacePosterior) -> gpytorch.kernels.Kernel:
    """Return the linearised network's prior, averaged over its outputs, as a kernel on flattened rows."""
    own, head = posterior._linearization, posterior._head
    precisions = dict(zip(own.sizes, posterior.prior_precision.expand(len(own.sizes)).tolist(), strict=True))
    parts = [
        kernels.EmpiricalNTK(
            own.network,
            input_shape=tuple(posterior.input_shape),
            weights=[name for name, value in precisions.items() if value == precision],
            variance=1 / precision,
        )
        for precision in dict.fromkeys(precisions.values())
    ]
    one = posterior.prior_precision.new_ones(())
    center, scale = (0 * one, one) if own.center is None or own.scale is None else (own.center, own.scale)
    size = head.scale.square().mean() if isinstance(head, NoiseHead) else one
    return Standardized(sum(parts[1:], parts[0]), center.flatten().clone(), scale.flatten().clone(), size)
