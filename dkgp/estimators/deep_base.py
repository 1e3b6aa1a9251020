"""What the deep kernel regressor and classifier share: their network, a job for each output, and the attributes."""

import copy
import math
import time
from dataclasses import replace
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor, nn

from dkgp._checks import check_choice
from dkgp._warnings import quietly, warn
from dkgp.data import Dataset, holdout
from dkgp.estimators import deep_fit, gp_base, limits, plan
from dkgp.estimators.base import Estimator
from dkgp.estimators.deep_network import check_network, starting_network
from dkgp.estimators.examples import Examples
from dkgp.estimators.gp import GPRegressor
from dkgp.estimators.options import Options
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels import DeepKernel
from dkgp.kernels.summary import Column, DataSummary
from dkgp.likelihoods import Gaussian, Likelihood, StudentT
from dkgp.models.deep import backbone, mixing
from dkgp.models.deep.mixing import Mix
from dkgp.models.deep.model import default_base
from dkgp.models.deep.posterior import DeepPosterior, embed
from dkgp.models.gp.exact import check_kernel, require_exact_memory
from dkgp.models.gp.start import function_size
from dkgp.networks.inputs import require_finite
from dkgp.posteriors import IndependentOutputs
from dkgp.runtime import ranks
from dkgp.training import History

# The plain GP that the network must beat: its most rows, its Adam steps, and its share of a budget.
_PLAIN_ROWS, _PLAIN_STEPS, _PLAIN_SHARE = 1200, 40, 0.2
_PROBES = 4


class Output(NamedTuple):
    """One output's result."""

    posterior: DeepPosterior
    kernel: gpytorch.kernels.Kernel
    network: nn.Module
    likelihood: Likelihood
    history: History
    log_evidence: float
    diagnostics: dict[str, Any]
    seen: Tensor


class DeepEstimator(Estimator):
    """The base of `DeepKernelRegressor` and `DeepKernelClassifier`."""

    _flattens_images = False
    network_: Any
    _seen: list[Tensor]

    def _check_options(self) -> None:
        options: Any = self
        check_network(options.network)
        check_kernel(options.kernel)
        check_choice("inference", options.inference, ["auto", "exact", "variational"])
        gp_base.check_training_options(options)

    def _fit_outputs(
        self,
        data: Examples,
        held_out: Examples | None,
        layout: tuple[list[str], list[Column]],
        likelihoods: list[Likelihood],
        options: Options,
    ) -> dict[str, Any]:
        """Fit each output with its own copy of the network, and give the fitted attributes."""
        own: Any = self
        plan.check_serves(own.inference, likelihoods[0])
        rows = [data.column(i) for i in range(len(likelihoods))]
        rows = [one.canonical() for one in rows] if data.x.ndim == 2 else rows
        sample = rows[0].sample()
        table = DataSummary.of(*sample[:3], layout[1]) if data.x.ndim == 2 else None
        kernel = starting_network(self, sample.x, table, options)
        sketch = None if kernel.takes_tokens else mixing.sketch_of(tuple(data.x.shape[1:]))
        table = sketch and table
        recipe = [layout[0], list(data.x.shape[1:]), len(rows), repr(kernel.network), gp_base.form(own.kernel)]
        if backbone.is_frozen(kernel.network):
            outputs = self._fit_frozen(kernel, sketch, table, data, likelihoods, options)
        else:
            warm, outputs = own.warm_start and recipe == getattr(self, "_recipe", None), list[Output]()
            for i, (one, likelihood) in enumerate(zip(rows, likelihoods, strict=True)):
                limits.require_other_outputs(outputs, len(rows), one.x)
                seconds = options.seconds_for(len(rows) - i)
                deadline = math.inf if seconds is None else time.perf_counter() + seconds
                validation = None if held_out is None else held_out.column(i, one.noise)
                start, seen = self._warm_start(i, one) if warm else (None, None)
                mine = copy.deepcopy(start or kernel).to(options.device)
                job = deep_fit.DeepJob(
                    self, options, mine, own.kernel, likelihood, sketch, table, one, validation, seen, deadline
                )
                outputs.append(self._fit_trained(job, layout))
        return _attributes(outputs) | {"_recipe": recipe}

    def _warm_start(self, output: int, rows: Dataset) -> tuple[DeepKernel | None, Tensor | None]:
        """The last fit's network and the rows that it has seen, unless too few others are left to judge it."""
        seen, posterior = self._seen[output], self._bare
        posterior = posterior.outputs[output] if isinstance(posterior, IndependentOutputs) else posterior
        assert isinstance(posterior, DeepPosterior)
        if not holdout.can_judge(holdout.fingerprints(rows.x), seen):
            return None, None
        kernel = copy.deepcopy(posterior._kernel)
        kernel.network = copy.deepcopy(self.network_[output] if len(self._seen) > 1 else self.network_)
        return kernel, seen.to(rows.x.device)

    def _fit_trained(self, job: deep_fit.DeepJob, layout: tuple[list[str], list[Column]]) -> Output:
        own: Any = self
        rows, network = job.rows, job.kernel.network
        exact, reason = deep_fit.uses_exact(
            own.inference, job.likelihood, ranks.count(len(rows.x)), own.n_inducing != "auto"
        )
        if exact:
            require_exact_memory(len(rows.x), rows.x.device, outputs=4)
        job.require_room(exact)
        plain = None if job.table is None else self._fit_plain(job, layout, exact)
        convolutions: Any = network if own.network is None else nn.Identity()
        convolutions.to(memory_format=torch.channels_last)  # they train faster that way
        trained = job.run(exact, plain)
        convolutions.to(memory_format=torch.contiguous_format)
        final, found = trained.kernel, trained.finished
        if own.network is None:
            final.network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        diagnostics = {"inference": "exact" if exact else "variational", "reason": reason} | found.diagnostics
        if not found.diagnostics["held_out_rows"] and found.mix.share:
            message = f"{len(rows.x)} row(s) are too few to train a network or to check its error bars. Add rows."
            warn(message, AccuracyWarning)
        posterior = DeepPosterior(final, job.sketch, found.posterior, rows.x[:_PROBES])
        whole = _whole_kernel(final, job.sketch, found.mix)
        return Output(
            posterior, whole, network, found.likelihood, trained.history, found.log_evidence, diagnostics, trained.seen
        )

    def _fit_plain(self, job: deep_fit.DeepJob, layout: tuple[list[str], list[Column]], exact: bool) -> Any:
        """The posterior of a GP on the table itself: on all rows under exact inference, and otherwise on some."""
        rows, gaussian = job.rows.sample(), isinstance(job.likelihood, Gaussian)
        some = torch.randperm(len(rows.x), generator=torch.Generator().manual_seed(job.options.seed))
        rows = rows if exact else rows.take(some[:_PLAIN_ROWS])
        now, most = time.perf_counter(), getattr(self, "max_iter", None)
        share = _PLAIN_SHARE if exact or job.deadline - now < 30 else _PLAIN_SHARE / 5
        budget = None if math.isinf(job.deadline) else now + share * (job.deadline - now)
        steps = most if gaussian else min(_PLAIN_STEPS, _PLAIN_STEPS if most is None else most)
        plain = GPRegressor(max_iter=steps, verbose=False)
        with quietly():  # it is a candidate, which the held-out rows will judge
            options = replace(job.options, deadline=budget, dtype=torch.float64)
            problem = [(rows, job.likelihood)], None, layout, None
            return ranks.first(lambda: gp_base.fit_outputs(plain, options, *problem)[1][0].posterior)

    def _fit_frozen(
        self,
        kernel: DeepKernel,
        sketch: DeepKernel | None,
        table: DataSummary | None,
        data: Examples,
        likelihoods: list[Likelihood],
        options: Options,
    ) -> list[Output]:
        """Features that never saw the targets cannot overfit, so they are the inputs of an ordinary GP."""
        own: Any = self
        with torch.no_grad():
            z = embed(kernel, sketch, data.x)
            split = 0 if sketch is None else embed(sketch, None, data.x[:1]).shape[1]
        require_finite(z)
        shared = ("max_iter", "batch_size", "learning_rate", "verbose", "standardize", "inference")
        gp = GPRegressor(**{name: getattr(own, name) for name in shared})
        columns, outputs = [Column(i) for i in range(z.shape[1])], []
        for i, likelihood in enumerate(likelihoods):
            rows = data.column(i)._replace(x=z)
            likelihood.check(rows.y)
            sample = rows.sample()
            size = function_size(likelihood, sample.y, sample.weights)
            guard = mixing.guard(sample.x[:, :split], table, size**2) if split else None
            start = Mix(own.kernel or default_base(sample.x[:, split:]), guard, 1.0).on_columns(split, z.shape[1])
            seconds, count = (
                options.seconds_for(len(likelihoods) - i),
                None if own.n_inducing == "auto" else own.n_inducing,
            )
            budget = replace(options, deadline=seconds and time.perf_counter() + seconds, dtype=torch.float64)
            layout = [str(j) for j in range(z.shape[1])], columns
            attributes, (fit,) = gp_base.fit_outputs(gp, budget, [(rows, likelihood)], start, layout, count)
            terms = [part.base for part in getattr(fit.kernel, "kernels", [fit.kernel])]
            whole = _whole_kernel(kernel, sketch, Mix(terms[-1], terms[0] if split else None, 1.0))
            diagnostics = {"jitter": getattr(fit.posterior, "jitter", 0.0)} | attributes["diagnostics_"]
            diagnostics |= {"network_share": 1.0, "held_out_rows": 0}
            posterior, seen = DeepPosterior(kernel, sketch, fit.posterior, data.x[:_PROBES]), z.new_zeros(0).long()
            outputs.append(
                Output(
                    posterior, whole, kernel.network, fit.likelihood, fit.history, fit.log_evidence, diagnostics, seen
                )
            )
        return outputs


def _whole_kernel(kernel: DeepKernel, sketch: DeepKernel | None, mix: Mix) -> gpytorch.kernels.Kernel:
    """The mix as a kernel on flattened raw rows."""
    terms = []
    for view, base in (kernel, mix.deep), (sketch, mix.raw):
        if view is not None and base is not None:
            term = copy.deepcopy(view)
            term.base = copy.deepcopy(base)
            terms.append(term.base if isinstance(term.network, nn.Identity) else term)
    return terms[0] + terms[1] if len(terms) > 1 else terms[0]


def _attributes(outputs: list[Output]) -> dict[str, Any]:
    history, single = gp_base.joined([output.history for output in outputs]), len(outputs) == 1
    diagnostics: dict[str, Any] = {
        key: value if single or isinstance(value, str) else [output.diagnostics.get(key) for output in outputs]
        for key, value in outputs[0].diagnostics.items()
    }
    diagnostics["jitter"] = max(output.diagnostics["jitter"] for output in outputs)
    diagnostics.setdefault("converged", history.stopped in ("converged", "early", "schedule"))
    attributes = {
        "posterior_": outputs[0].posterior if single else IndependentOutputs([o.posterior for o in outputs]),
        "kernel_": outputs[0].kernel if single else [output.kernel for output in outputs],
        "network_": outputs[0].network if single else [output.network for output in outputs],
        "log_marginal_likelihood_value_": sum(output.log_evidence for output in outputs),
        "history_": history,
        "n_iter_": max(len(output.history) for output in outputs),
        "diagnostics_": diagnostics | {"stopped": history.stopped},
        "_seen": [output.seen for output in outputs],
    }
    if isinstance(outputs[0].likelihood, Gaussian | StudentT):
        attributes["noise_variance_"] = gp_base.per_output([output.likelihood.variance.item() for output in outputs])  # type: ignore[operator]
    return attributes
