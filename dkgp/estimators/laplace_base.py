"""What the Laplace regressor and classifier share: their options, a job for each network, and the attributes."""

import math
import time
from functools import partial
from typing import Any

import gpytorch
import torch
from torch import Tensor

from dkgp import kernels, networks
from dkgp._checks import check_choice
from dkgp.data import holdout
from dkgp.estimators import gp_base, laplace_small, layered, limits
from dkgp.estimators.base import Estimator
from dkgp.estimators.deep_network import check_network
from dkgp.estimators.examples import Examples
from dkgp.estimators.laplace_fit import LaplaceJob, Output, exact_side
from dkgp.estimators.options import Options
from dkgp.kernels.standardized import Standardized
from dkgp.models import LaplacePosterior
from dkgp.models.laplace.heads import NoiseHead
from dkgp.models.laplace.structures import Structure
from dkgp.posteriors import IndependentOutputs
from dkgp.predictive.arrays import to_array
from dkgp.runtime import ranks
from dkgp.runtime.checkpoint import remembered
from dkgp.training import History

# The rows times outputs up to which `n_inducing="auto"` keeps the functional structure exact.
_EXACT_VALUES = 4096


class LaplaceEstimator(Estimator):
    """The base of `LaplaceRegressor` and `LaplaceClassifier`."""

    _flattens_images = False
    history_: History
    _seen: list[Tensor | None]

    @property
    def _posteriors(self) -> list[LaplacePosterior]:
        return list(getattr(self._bare, "outputs", [self._bare]))

    @property
    def network_(self) -> Any:
        """A copy of the trained network; a list of them if each output has its own."""
        return layered.each(networks.copy_of(one._linearization.network) for one in self._posteriors)

    @property
    def kernel_(self) -> Any:
        """The linearised network's prior, averaged over its outputs, as a kernel on flattened rows."""
        return layered.each(map(_prior_kernel, self._posteriors))

    def _check_options(self) -> None:
        own: Any = self
        check_network(own.network)
        check_choice("prefit", own.prefit, [False, True])
        if own.prefit and own.network is None:
            raise ValueError("prefit=True needs a trained network. Pass one as network=..., or set prefit=False.")
        gp_base.check_training_options(own)
        Structure(own.structure, own.rank, None if own.n_inducing == "auto" else int(own.n_inducing))

    def _fit_networks(
        self,
        data: Examples,
        held_out: Examples | None,
        encoder: Any,
        noise: Tensor | None,
        classes: int,
        options: Options,
    ) -> dict[str, Any]:
        """Fit the caller's network to all outputs, or a default one to each, and give the fitted attributes."""
        own: Any = self
        (labels, columns), outputs = encoder.layout(), list[Output]()
        if own.prefit and (odd := next((column for column in columns if column.kind != "number"), None)):
            raise ValueError(
                f"Column {odd.position if odd.name is None else odd.name!r} of X has "
                f"{'missing cells' if odd.kind == 'gap' else 'categories'}, but a prefit network gets X as it is. "
                "Pass the numbers that the network was trained on."
            )
        parts = [slice(i, i + 1) for i in range(data.y.shape[1])] if own.network is None else [slice(None)]
        each = [_part(data, part, noise) for part in parts]
        each = [_in_order(one) for one in each] if own.network is None and data.x.ndim == 2 else each
        recipe = [labels, list(data.x.shape[1:]), data.y.shape[1], classes, repr(own.network), bool(own.standardize)]
        warm = own.warm_start and not own.prefit and recipe == getattr(self, "_recipe", None)
        label = (
            [layered.fingerprint(one.column(i)) for one in each for i in range(one.y.shape[1])]
            if own.warm_start
            else []
        )
        label.append(repr({name: value for name, value in self.get_params(deep=False).items() if name != "verbose"}))
        if warm and label == getattr(self, "_finished", None) and held_out is None and self.posterior_ is self._bare:
            kept = {name: value for name, value in vars(self).items() if name.endswith("_")}
            return kept | {"history_": History(stopped=self.history_.stopped), "n_iter_": 0}
        for i, (part, rows) in enumerate(zip(parts, each, strict=True)):
            limits.require_other_outputs(outputs, len(parts), rows.x)
            seconds = options.seconds_for(len(parts) - i)
            deadline, validation = time.perf_counter() + (seconds or math.inf), held_out and _part(held_out, part, None)
            most = 0 if ranks.active() else remembered(partial(_most_small_rows, seconds, options.device))
            is_small = own.network is None and own.standardize and rows.x.ndim == 2 and len(rows.x) <= most
            seen, earlier = self._seen[i] if warm and not is_small else None, None
            if seen is not None and (validation or holdout.can_judge(holdout.fingerprints(rows.x), seen)):
                earlier = self._posteriors[i], seen
            known, structure = None if noise is None else noise[part], self._structure(rows, classes)
            job = laplace_small.SmallJob if is_small else LaplaceJob
            outputs.append(
                job(self, options, rows, validation, known, classes, columns, structure, earlier, deadline).run()
            )
        attributes = _attributes(outputs)
        finished = attributes["diagnostics_"]["converged"] and held_out is None
        return attributes | {"_recipe": recipe, "_finished": label if finished else None}

    def _structure(self, rows: Examples, classes: int) -> Structure:
        own: Any = self
        count, points = (
            classes if classes > 2 else rows.y.shape[1],
            None if own.n_inducing == "auto" else int(own.n_inducing),
        )
        if points is None and own.structure == "functional" and count * ranks.count(len(rows.x)) > _EXACT_VALUES:
            points = max(1, _EXACT_VALUES // 2 // count)
        return Structure(own.structure, own.rank, points)

    def _add_rows(self, X: Any, y: Any, sample_weight: Any, noise_variance: Any) -> Any:
        super()._add_rows(X, y, sample_weight, noise_variance)
        self._finished = None
        return self


def _most_small_rows(seconds: float | None, device: torch.device) -> int:
    return min(laplace_small.MOST_ROWS, exact_side(seconds, device)) if seconds else laplace_small.MOST_ROWS


def _part(data: Examples, outputs: slice, noise: Tensor | None) -> Examples:
    """Some outputs' rows. A noise that is known for all rows becomes each row's."""
    known = noise.expand(len(data.y), -1) if data.noise is None and noise is not None else data.noise
    return Examples(data.x, data.y[:, outputs].double(), data.weights, None if known is None else known[:, outputs])


def _in_order(data: Examples) -> Examples:
    """One output's rows in one form, whatever their order, their copies, and the signs of their columns and targets."""
    rows = data.column(0)
    sign = rows._replace(x=data.y).orientation()
    x, y, weights, noise = layered.in_order(rows._replace(y=rows.y * sign))
    return Examples(x, (y * sign)[:, None], weights, None if noise is None else noise[:, None])


def _prior_kernel(posterior: LaplacePosterior) -> gpytorch.kernels.Kernel:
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


def _attributes(outputs: list[Output]) -> dict[str, Any]:
    history, posteriors = gp_base.joined([one.history for one in outputs]), [one.posterior for one in outputs]
    layered.warn_of_recoveries(history)
    diagnostics = {key: layered.each(one.diagnostics[key] for one in outputs) for key in outputs[0].diagnostics}
    diagnostics |= {
        "structure": posteriors[0].structure,
        "n_weights": posteriors[0]._linearization.n_weights,
        "skipped": posteriors[0].skipped,
        "curvature_share": min(one.curvature_share for one in posteriors),
        "jitter": max(one.diagnostics["jitter"] for one in outputs),
        "stopped": history.stopped,
        "converged": history.stopped in ("converged", "early", "schedule"),
    }
    attributes = {
        "posterior_": posteriors[0] if len(outputs) == 1 else IndependentOutputs(posteriors),
        "prior_precision_": gp_base.per_output([to_array(one.prior_precision)[()] for one in posteriors]),
        "log_marginal_likelihood_value_": sum(one.log_marginal_likelihood.item() for one in posteriors),
        "history_": history,
        "n_iter_": max(len(one.history) for one in outputs),
        "diagnostics_": diagnostics,
        "_seen": [one.seen for one in outputs],
    }
    if isinstance(posteriors[0]._head, NoiseHead):
        attributes["noise_variance_"] = gp_base.per_output([to_array(one.noise_variance)[()] for one in posteriors])
    return attributes
