"""The stages of deep kernel learning, and their shares of a budget."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dkgp._checks import check_auto, check_choice, unless_auto
from dkgp._state import seeded
from dkgp._warnings import quietly, warn
from dkgp.data import Dataset, holdout
from dkgp.data.replicates import PureError
from dkgp.exceptions import AccuracyWarning
from dkgp.families import schedule
from dkgp.families.base import Family, Output, form, resumable
from dkgp.families.deep_kernel import final, mixing
from dkgp.families.deep_kernel.mixing import Mix
from dkgp.families.deep_kernel.network import check_network, starting_network
from dkgp.families.deep_kernel.training import train_network
from dkgp.families.gp import GP
from dkgp.gp.exact import check_kernel, require_exact_memory
from dkgp.gp.start import function_size
from dkgp.kernels import DeepKernel
from dkgp.kernels.summary import Column, DataSummary
from dkgp.models.deep import backbone
from dkgp.models.deep.model import default_base
from dkgp.models.deep.posterior import DeepPosterior, embed
from dkgp.models.limits import require_batch, require_inducing_head
from dkgp.networks.inputs import require_finite
from dkgp.networks.pooled import Pooled, unwrapped
from dkgp.runtime import Budget
from dkgp.solvers import FitResult, selection, svgp
from dkgp.training import FitContext

_MOST_EXACT_ROWS = 2000
_LEARNED_POINTS = 128
# The plain GP that the network must beat: its most rows, its Adam steps, and its share of a budget.
_PLAIN_ROWS, _PLAIN_STEPS, _PLAIN_SHARE = 1200, 40, 0.2
# The final GP may take this share of a budget, and takes these seconds however small it is.
_FINAL_SHARE, _FINAL_OVERHEAD = 0.15, 0.5
_PROBES = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class DeepKernelLearning(Family):
    """A network and a GP on its features. `outputs` sets the attributes below, which all outputs share.

    Attributes:
        view: The starting network and the scaling of its inputs.
        sketch: What the GP's second term sees of the inputs.
        table: Their summary, if they are a table of numbers.
        features: If the network is frozen, the sketch and the features of every row.
    """

    network: Any = None
    view: Any = None
    sketch: DeepKernel | None = None
    table: DataSummary | None = None
    features: Tensor | None = None

    def check(self) -> None:
        super().check()
        check_network(self.network)
        check_kernel(self.kernel)
        check_choice("inference", self.inference, ["auto", "exact", "variational"])
        check_auto(self, "n_inducing")

    @property
    def flattens_images(self) -> bool:
        return False

    def structure(self) -> list[Any]:
        return [repr(self.view.network), form(self.kernel)]

    def outputs(self, data: Dataset, context: FitContext) -> list[Output]:
        parts = super().outputs(data, context)
        sample, features = parts[0].data.sample(), None
        table = DataSummary.of(*sample[:3], context.columns) if data.x.ndim == 2 else None
        view = starting_network(self.network, self.kernel, sample.x, table, self.standardize, context)
        sketch = (
            None if view.takes_tokens or isinstance(view.network, Pooled) else mixing.sketch_of(tuple(data.x.shape[1:]))
        )
        if backbone.is_frozen(view.network):
            features = _embedded(view, sketch, data).x
            parts = [p._replace(data=data.output(i)) for i, p in enumerate(parts)]
        shared: dict[str, Any] = {"view": view, "sketch": sketch, "table": sketch and table, "features": features}
        return [part._replace(family=replace(part.family, **shared)) for part in parts]

    def _prepared(self, rows: Dataset) -> Dataset:
        return rows.canonical() if rows.x.ndim == 2 else rows

    def fit(self, data: Dataset, context: FitContext, previous: FitResult | None) -> FitResult:
        if self.features is not None:
            view = self.view
            network = self.view.network
            result = self._fit_frozen(data._replace(x=self.features), context)
        else:
            view, network, result = self._fit_trained(data, context, previous)
        posterior = DeepPosterior(view, self.sketch, result.posterior, data.x[:_PROBES])
        kernel = result.kernel.on_inputs(view, self.sketch)
        return replace(result, posterior=posterior, kernel=kernel, attributes={"network_": unwrapped(network)})

    def _fit_trained(
        self, data: Dataset, context: FitContext, previous: FitResult | None
    ) -> tuple[DeepKernel, nn.Module, FitResult]:
        """Return the network as it predicts, the network as it trains, and the final GP with its mix."""
        view, seen = copy.deepcopy(self.view), None
        if previous := resumable(previous, data, None):
            view, seen = copy.deepcopy(previous.posterior._kernel), previous.seen
            owner = view.network if isinstance(view.network, Pooled) else view
            owner.network = copy.deepcopy(previous.attributes["network_"])
        asked = None if self.n_inducing == "auto" else "inducing points were asked for"
        exact, reason = selection.is_exact(self.inference, self.likelihood, data, _MOST_EXACT_ROWS, asked)
        learned = None if exact else int(unless_auto(self.n_inducing, _LEARNED_POINTS))
        self._require_room(view.to(context.device), data, learned, context.budget)
        plain = self._fit_plain(data, context, exact) if self.table else None

        convolutions: Any = view.network if self.network is None else nn.Identity()
        convolutions.to(memory_format=torch.channels_last)  # they train faster that way
        split = holdout.split(data, self.likelihood, context.seed, seen, context.validation is None)
        count, reserve = data.collect(self._plan_final(view, data, learned, context.budget))[0]
        training = replace(context, budget=context.budget.reserve(reserve))
        training = replace(training, validation=context.validation or split.validation(data))
        rows = data.take(split.training)
        model, history = train_network(self, view, rows, training, learned, bool(self.table), seen is not None)
        view.network.eval()
        trained: Any = copy.deepcopy(view)
        if self.network is None and data.x.ndim == 2:  # cheap, and it makes predictions smooth to the last digits
            trained.network.double()

        rows = _embedded(trained, self.sketch, data)
        held = _embedded(trained, self.sketch, context.validation) if context.validation else split.validation(rows)
        columns, sample = rows.x.shape[1] - len(model.head.origin), rows.take(split.training).sample()
        repeats = PureError.of(data.sample()) if model.likelihood.is_gaussian else PureError(0.0, 0)
        result = final.FinalGP(model, plain, self.table, columns, sample, held, repeats, count, context).fit(rows)
        for network in (convolutions, trained.network) if self.network is None else ():
            network.to(memory_format=torch.contiguous_format)
        if held is None and result.kernel.share:
            message = f"{len(data.x)} row(s) are too few to train a network or to check its error bars. Add rows."
            warn(message, AccuracyWarning)
        diagnostics = {"inference": "exact" if exact else "variational", "reason": reason} | result.diagnostics
        return trained, view.network, replace(result, history=history, diagnostics=diagnostics, seen=split.seen)

    def _require_room(self, view: DeepKernel, data: Dataset, learned: int | None, budget: Budget) -> None:
        """Refuse a fit whose steps or final GP cannot fit in memory. Up to a fifth of the rows are held out."""
        x, rows = data.x, len(data.x) * 4 // 5
        size = min(rows, unless_auto(self.batch_size, schedule.IMAGES.batch_size))
        learned = learned and min(rows, learned)
        if learned is None:
            require_exact_memory(len(x), x.device, outputs=4)
        elif not budget.is_limited:  # a budget may lower the number of points
            svgp.require_passes(self.likelihood, 2 * learned, len(x), x.device)
        require_inducing_head(self.likelihood.n_latent, learned, size, x.device)
        with seeded(0, [view]):
            require_batch(lambda some: view.network.eval()(view.inputs(some.flatten(1))), x, size)

    def _plan_final(self, view: DeepKernel, data: Dataset, learned: int | None, budget: Budget) -> tuple[Any, float]:
        """Return the final GP's number of inducing points, and the seconds to keep back for it."""
        x, total = data.x, data.size() if self.n_inducing == "auto" else 10**9
        count = learned and final.default_points(total, learned, self.likelihood)
        if not budget.is_limited:
            return count, 0.0
        with torch.no_grad():
            view.network.eval()
            sample, budget = x[: max(16, 2**15 // x[0].numel())], budget.share()
            width = embed(view, self.sketch, sample).shape[1]
        embedding, rate = budget.elapsed * len(x) / len(sample), Budget.of(1).flops(x.device)
        while (
            count
            and count > 48
            and final.flops(len(x), count, width, self.likelihood) > _FINAL_SHARE * budget.seconds * rate
        ):
            count = int(0.95 * count)
        solving = _FINAL_OVERHEAD + 1.3 * final.flops(len(x), count, width, self.likelihood) / rate
        return count, embedding + min(budget.seconds / 2, solving)

    def _fit_plain(self, data: Dataset, context: FitContext, exact: bool) -> Any:
        """Return the posterior of a GP on the table itself: on all rows under exact inference, or else on some."""
        rows, most = data.sample(), context.max_iter
        rows = rows if exact else rows.take(torch.randperm(len(rows.x), generator=context.generator())[:_PLAIN_ROWS])
        steps = most if self.likelihood.is_gaussian else min(_PLAIN_STEPS, _PLAIN_STEPS if most is None else most)
        share = _PLAIN_SHARE if exact or context.budget.seconds < 30 else _PLAIN_SHARE / 5
        own = replace(context.share(share), max_iter=steps, dtype=None, verbose=False)
        with quietly(), context.stage("plain GP"):  # it is only a candidate, which the held-out rows will test
            return data.once(lambda: GP(likelihood=self.likelihood).with_solver(rows, own).solve(rows, own).posterior)

    def _fit_frozen(self, data: Dataset, context: FitContext) -> FitResult:
        """Fit an ordinary GP to features that never saw the targets, and so cannot overfit."""
        self.likelihood.check(data.y)
        sample, width = data.sample(), data.x.shape[1]
        split = embed(self.sketch, None, data.x.new_zeros(1, *self.view.input_shape)).shape[1] if self.sketch else 0
        size = function_size(self.likelihood, sample.y, sample.weights, sample.noise)
        guard = mixing.guard(sample.x[:, :split], self.table, size**2) if split else None
        kernel = Mix(self.kernel or default_base(sample.x[:, split:]), guard, 1.0).on_columns(split, width)
        context = replace(context, columns=[Column(i) for i in range(width)], dtype=None)
        result = GP.of(vars(self) | {"kernel": kernel}).with_solver(data, context).solve(data, context)
        terms = [part.base for part in getattr(result.kernel, "kernels", [result.kernel])]
        diagnostics = result.diagnostics | {"network_share": 1.0, "held_out_rows": 0}
        return replace(
            result, kernel=Mix(terms[-1], terms[0] if split else None, 1.0), diagnostics=diagnostics, parameters={}
        )


@torch.no_grad()
def _embedded(view: DeepKernel, sketch: DeepKernel | None, data: Dataset) -> Dataset:
    """Return the rows with the sketch and the features as their inputs."""
    require_finite(z := embed(view, sketch, data.x))
    return data._replace(x=z)
