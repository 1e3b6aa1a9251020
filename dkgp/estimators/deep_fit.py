"""Fitting one output of a deep kernel model: the split, the network's training, the finish, and their budgets."""

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp._state import seeded
from dkgp.estimators.options import Options
from dkgp.kernels import DeepKernel
from dkgp.kernels.summary import DataSummary
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.likelihoods.classes import Classes
from dkgp.models.deep import DeepKernelGP, backbone, finish
from dkgp.models.deep.posterior import embed
from dkgp.models.gp.latent import GPPosterior
from dkgp.models.gp.rows import Rows
from dkgp.training import History, train

MOST_EXACT_ROWS = 2000
_LEARNED_POINTS = 128
# With fewer rows there are too few to hold out, so the network is not trained.
_FEWEST_ROWS = 10
_RARE_CLASS = 5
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


_TABLES, _IMAGES = Schedule(256, 100, 1000, 20_000), Schedule(128, 12, 400, 20_000)
# The GP and a rotated Adam cost the same for any batch, so many rows do best with both and a larger batch.
_LARGE_TABLES, _MANY_ROWS = Schedule(512, 80, 1000, 12_000), 4096


class Trained(NamedTuple):
    """One output's network, with what became of it. `seen` are the fingerprints of the rows that it was trained on."""

    network: nn.Module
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
    rows: Rows
    validation: Rows | None
    seen: Tensor | None
    deadline: float

    def run(self, exact: bool, plain: GPPosterior | None) -> Trained:
        """Train the network on most rows, and finish with the help of the others."""
        rows, keys = self.rows, fingerprints(self.rows.x)
        own, held = self._split(keys)
        learned = _LEARNED_POINTS if self.estimator.n_inducing == "auto" else int(self.estimator.n_inducing)
        count, reserve = self._plan_finish(None if exact else learned)
        model, history = self._train(own, held, None if exact else learned, reserve)
        self.kernel.network.eval()
        with torch.no_grad():
            everything = rows._replace(x=embed(self.kernel, self.sketch, rows.x))
            backbone.require_finite(everything.x)
            judges = everything.take(held) if len(held) else None
            if self.validation is not None:
                judges = self.validation._replace(x=embed(self.kernel, self.sketch, self.validation.x))
        split = everything.x.shape[1] - len(model.head.origin)
        parts = everything.take(own), judges, everything
        finished = finish.Finish(model, plain, self.table, split, *parts, count, self.options.seed, self.deadline).run()
        finished.diagnostics["held_out_rows"] = 0 if judges is None else len(judges.x)
        seen = keys[own] if self.seen is None else torch.cat([self.seen, keys[own]]).unique()
        return Trained(self.kernel.network, finished, history, seen)

    def _split(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Training and held-out rows, in random order: a fifth of few rows, falling to a twentieth of many."""
        total = len(keys)
        order = torch.randperm(total, generator=torch.Generator().manual_seed(self.options.seed)).to(keys.device)
        size = max(min(total // 5, 400 + total // 30), min(total // 20, 5000))
        if self.validation is not None or total < _FEWEST_ROWS:
            return order, order[:0]
        unseen = order if self.seen is None else order[~torch.isin(keys[order], self.seen)]
        if isinstance(self.likelihood, Classes):  # the network must see a rare class
            labels = self.rows.y.long()
            unseen = unseen[labels.bincount()[labels[unseen]] >= _RARE_CLASS]
        held = torch.isin(keys[order], keys[unseen[:size]])  # with any other readings at the same inputs
        return (order, order[:0]) if held.all() else (order[~held], order[held])

    def _plan_finish(self, learned: int | None) -> tuple[int | None, float]:
        """The posterior's inducing points, and the seconds to keep back for it."""
        x, rows = self.rows.x, len(self.rows.x)
        count = learned and finish.default_points(
            rows if self.estimator.n_inducing == "auto" else 10**9, learned, self.likelihood
        )
        if math.isinf(self.deadline):
            return count, 0.0
        with torch.no_grad():
            self.kernel.network.eval()
            sample, began = x[: max(16, 2**15 // x[0].numel())], time.perf_counter()
            width = embed(self.kernel, self.sketch, sample).shape[1]
        embedding, rate = (time.perf_counter() - began) * rows / len(sample), linalg.flops_per_second(x.device)
        left = self.deadline - time.perf_counter()
        while count and count > 48 and finish.flops(rows, count, width, self.likelihood) > _FINISH_SHARE * left * rate:
            count = int(0.95 * count)
        return count, embedding + min(
            left / 2, _FINISH_OVERHEAD + 1.3 * finish.flops(rows, count, width, self.likelihood) / rate
        )

    def _train(self, own: Tensor, held: Tensor, learned: int | None, reserve: float) -> tuple[DeepKernelGP, History]:
        estimator = self.estimator
        schedule = _IMAGES if not self.table else _LARGE_TABLES if len(own) > _MANY_ROWS else _TABLES
        network, prepare = self._trainable_part()
        training, judges = self.rows.take(own), self.validation or (self.rows.take(held) if len(held) else None)
        training, judges = training._replace(x=prepare(training.x)), judges and judges._replace(x=prepare(judges.x))
        size = min(len(own), schedule.batch_size if estimator.batch_size == "auto" else estimator.batch_size)
        steps, end = estimator.max_iter, self.deadline - reserve
        if steps is None and math.isinf(end):
            steps = schedule.steps(len(own), size) // (1 if self.seen is None else 4)

        def start(base: gpytorch.kernels.Kernel | None) -> DeepKernelGP:
            with seeded(self.options.seed):
                options: dict[str, Any] = {"kernel": base, "likelihood": self.likelihood, "n_inducing": learned}
                model = DeepKernelGP.for_data(network, *training, **options)
            model.rotate = schedule is not _IMAGES and size >= _LARGE_TABLES.batch_size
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

        if 3 * len(x) * prepare(x[:1]).nbytes > linalg.memory.free_memory(x.device):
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
    return (
        rows <= MOST_EXACT_ROWS,
        f"there are {'at most' if rows <= MOST_EXACT_ROWS else 'over'} {MOST_EXACT_ROWS:,} rows",
    )


def fingerprints(x: Tensor) -> Tensor:
    """A whole number for each row, which equal rows share and others almost never do."""
    width = x[0].numel()
    odd = 2 * torch.randint(2**61, (width,), generator=torch.Generator().manual_seed(0)).to(x.device) + 1

    def mixed(rows: Tensor) -> Tensor:
        bits = (rows.flatten(1).double() + 0.0).view(torch.int64)
        return ((bits ^ (bits >> 32)) * odd).sum(1)

    return backbone.in_chunks(mixed, x)
