"""Fitting one output of a deep kernel model: the split, the network's training, the finish, and their budgets."""

import copy
import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp._state import seeded
from dkgp.data import Dataset, holdout
from dkgp.estimators import limits
from dkgp.estimators.options import Options
from dkgp.kernels import DeepKernel
from dkgp.kernels.summary import DataSummary
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.models.deep import DeepKernelGP, backbone, finish
from dkgp.models.deep.posterior import embed
from dkgp.models.limits import require_batch, require_inducing_head
from dkgp.networks.inputs import require_finite
from dkgp.posteriors.gp import GPPosterior
from dkgp.runtime import clock, ranks
from dkgp.training import History, train

MOST_EXACT_ROWS = 2000
_LEARNED_POINTS = 128
# The finish may take this share of a budget, and takes these seconds however small it is.
_FINISH_SHARE, _FINISH_OVERHEAD = 0.15, 0.5
# Early steps move the features further than a kernel with a short or wavy reach can follow. So the default kernel
# shapes them for this share of the training, before the caller's takes over.
_SHAPING_SHARE = 0.6


class Schedule(NamedTuple):
    """The defaults for one kind of input: the batch size, and the epochs within the least and the most steps."""

    batch_size: int
    epochs: int
    least: int
    most: int

    def steps(self, rows: int, batch_size: int) -> int:
        """The default number of steps. Very few rows are learned, or overfitted, sooner."""
        return min(max(min(self.least, 250 + 2 * rows), self.epochs * rows // batch_size), self.most)


TABLES, IMAGES = Schedule(256, 100, 1000, 20_000), Schedule(128, 12, 400, 20_000)
# The GP and a rotated Adam cost the same for any batch, so many rows do best with both and a larger batch.
LARGE_TABLES, MANY_ROWS = Schedule(512, 80, 1000, 12_000), 4096


class Trained(NamedTuple):
    """A copy of one output's network as it predicts, and what became of it. `seen` marks the rows that trained it."""

    kernel: DeepKernel
    finished: finish.Finished
    history: History
    seen: Tensor


@dataclass
class DeepJob:
    """One output's fit.

    Attributes:
        estimator: Where the remaining options come from.
        kernel: Holds the network, which is trained in place, and the scaling of its inputs.
        base: The kernel on the features, or `None` for the default.
        sketch: What the second term sees of the inputs.
        table: Their summary, if they are a table.
        rows: The data. x is shaped as the caller's is.
        validation: The caller's held-out rows.
        seen: The fingerprints of the rows that an earlier fit trained this network on.
        deadline: The `time.perf_counter()` by which to end.
    """

    estimator: Any
    options: Options
    kernel: DeepKernel
    base: gpytorch.kernels.Kernel | None
    likelihood: Likelihood
    sketch: DeepKernel | None
    table: DataSummary | None
    rows: Dataset
    validation: Dataset | None
    seen: Tensor | None
    deadline: float

    def require_room(self, exact: bool) -> None:
        """Refuse a fit whose steps or closing passes cannot fit in memory. Up to a fifth of the rows are held out."""
        own, x, kernel = self.estimator, self.rows.x, self.kernel
        rows = len(x) * 4 // 5
        learned = min(rows, _LEARNED_POINTS if own.n_inducing == "auto" else int(own.n_inducing))
        size = min(rows, IMAGES.batch_size if own.batch_size == "auto" else own.batch_size)
        require_inducing_head(self.likelihood.n_latent, None if exact else learned, size, x.device)
        if math.isinf(self.deadline):  # a budget may lower the number of points
            limits.require_passes(self.likelihood, 2 * learned, len(x), x.device)
        with seeded(0, [kernel]):
            require_batch(lambda some: kernel.network.eval()(kernel.inputs(some.flatten(1))), x, size)

    def run(self, exact: bool, plain: GPPosterior | None) -> Trained:
        """Train the network on most rows, and finish with the help of the others."""
        rows, keys = self.rows, holdout.fingerprints(self.rows.x)
        own, held = holdout.split(rows, keys, self.likelihood, self.options.seed, self.seen, self.validation is None)
        learned = _LEARNED_POINTS if self.estimator.n_inducing == "auto" else int(self.estimator.n_inducing)
        count, reserve = ranks.agreed(self._plan_finish(None if exact else learned))
        model, history = self._train(own, held, None if exact else learned, reserve)
        self.kernel.network.eval()
        final = copy.deepcopy(self.kernel)
        if (
            self.estimator.network is None and rows.x.ndim == 2
        ):  # cheap, and it makes predictions smooth to the last digits
            final.network.double()
        with torch.no_grad():
            everything = rows._replace(x=embed(final, self.sketch, rows.x))
            require_finite(everything.x)
            judges = holdout.judges(everything, held)
            if self.validation is not None:
                judges = self.validation._replace(x=embed(final, self.sketch, self.validation.x))
        columns = everything.x.shape[1] - len(model.head.origin)
        parts = everything.take(own).sample(), judges, everything
        finished = finish.Finish(
            model, plain, self.table, columns, *parts, count, self.options.seed, self.deadline
        ).run()
        finished.diagnostics["held_out_rows"] = 0 if judges is None else len(judges.x)
        return Trained(final, finished, history, holdout.trained_on(keys[own], self.seen))

    def _plan_finish(self, learned: int | None) -> tuple[int | None, float]:
        """The posterior's inducing points, and the seconds to keep back for it."""
        x, rows = self.rows.x, len(self.rows.x)
        total = ranks.count(rows)
        count = learned and finish.default_points(
            total if self.estimator.n_inducing == "auto" else 10**9, learned, self.likelihood
        )
        if math.isinf(self.deadline):
            return count, 0.0
        with torch.no_grad():
            self.kernel.network.eval()
            sample, began = x[: max(16, 2**15 // x[0].numel())], time.perf_counter()
            width = embed(self.kernel, self.sketch, sample).shape[1]
        embedding, rate = (time.perf_counter() - began) * rows / len(sample), clock.flops_per_second(x.device)
        left = self.deadline - time.perf_counter()
        while count and count > 48 and finish.flops(rows, count, width, self.likelihood) > _FINISH_SHARE * left * rate:
            count = int(0.95 * count)
        return count, embedding + min(
            left / 2, _FINISH_OVERHEAD + 1.3 * finish.flops(rows, count, width, self.likelihood) / rate
        )

    def _train(self, own: Tensor, held: Tensor, learned: int | None, reserve: float) -> tuple[DeepKernelGP, History]:
        estimator, total = self.estimator, ranks.count(len(own))
        schedule = IMAGES if not self.table else LARGE_TABLES if total > MANY_ROWS else TABLES
        network, prepare = self._trainable_part()
        training, judges = self.rows.take(own), self.validation or holdout.judges(self.rows, held)
        training, judges = training._replace(x=prepare(training.x)), judges and judges._replace(x=prepare(judges.x))
        size, sample = (
            min(total, schedule.batch_size if estimator.batch_size == "auto" else estimator.batch_size),
            training.sample(),
        )
        steps, end = estimator.max_iter, self.deadline - reserve
        if steps is None and math.isinf(end):
            steps = schedule.steps(total, size * ranks.size()) // (1 if self.seen is None else 4)

        def start(base: gpytorch.kernels.Kernel | None) -> DeepKernelGP:
            with seeded(self.options.seed, [network, base]):
                options: dict[str, Any] = {"kernel": base, "likelihood": self.likelihood, "n_inducing": learned}
                model = DeepKernelGP.for_data(network, *sample, **options, n_rows=total)
            model.rotate = schedule is not IMAGES and size >= LARGE_TABLES.batch_size
            return model

        model, history, rate = start(self.base), History(), self._learning_rate()
        if judges is None:
            return model.eval(), history

        def stage(model: DeepKernelGP, share: float, rate: float) -> History:
            """Train for a share of the steps and the time that are left."""
            return train(
                model,
                training.tensors,
                max_iter=steps and round(share * (steps - len(history))),
                max_time=None if math.isinf(end) else max(1e-9, share * (end - time.perf_counter())),
                batch_size=size,
                learning_rate=rate,
                validation_data=judges.tensors,
                random_state=self.options.seed,
                verbose=estimator.verbose,
            )

        if self.base is not None:
            history.follow(stage(start(None), _SHAPING_SHARE, rate), "default kernel")
            model, rate = start(self.base), rate / 8
        if history.stopped != "diverged":
            history.follow(stage(model, 1.0, rate), "main")
        if history.stopped == "max_iter" and estimator.max_iter is None:
            history.stopped = "schedule"
        return model.eval(), history

    def _trainable_part(self) -> tuple[nn.Module, Any]:
        """The layers that training must run, and a function that takes rows as far as those, once and for all."""
        kernel, x = self.kernel, self.rows.x
        first = backbone.frozen_layers(kernel.network)
        fixed: Any = kernel.network.eval()[:first] if first else nn.Identity()  # type: ignore[index]

        @torch.no_grad()
        def prepare(rows: Tensor) -> Tensor:
            return backbone.in_chunks(lambda part: fixed(kernel.inputs(part.flatten(1))), rows)

        if ranks.count(3 * len(x) * prepare(x[:1]).nbytes > linalg.memory.free_memory(x.device)):
            return _Preparing(kernel), lambda rows: rows
        return kernel.network[first:] if first else kernel.network, prepare  # type: ignore[index]

    def _learning_rate(self) -> float:
        if self.estimator.learning_rate != "auto":
            return self.estimator.learning_rate
        pretrained = self.seen is not None or not all(p.requires_grad for p in self.kernel.network.parameters())
        return 1e-3 if pretrained else 4e-3


class _Preparing(nn.Module):
    """The whole network behind the scaling of its inputs, for data too large to prepare in advance."""

    def __init__(self, kernel: DeepKernel) -> None:
        super().__init__()
        self.network, self._inputs = kernel.network, kernel.inputs

    def forward(self, rows: Tensor) -> Tensor:
        return self.network(self._inputs(rows.flatten(1)))


def uses_exact(inference: str, likelihood: Likelihood, rows: int, inducing: bool) -> tuple[bool, str]:
    """Whether inference is exact, and why."""
    if not isinstance(likelihood, Gaussian):
        return False, f"the likelihood is {type(likelihood).__name__}"
    if inference != "auto":
        return inference == "exact", "it was asked for"
    if inducing:
        return False, "inducing points were asked for"
    if ranks.active():
        return False, "the rows are spread over ranks"
    return (
        rows <= MOST_EXACT_ROWS,
        f"there are {'at most' if rows <= MOST_EXACT_ROWS else 'over'} {MOST_EXACT_ROWS:,} rows",
    )
