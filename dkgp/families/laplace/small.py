"""Fitting the default network to a small table, where no row can be spared."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from dkgp._checks import unless_auto
from dkgp._state import seeded
from dkgp.data import Dataset, holdout
from dkgp.families.laplace.network import NetworkFit
from dkgp.kernels.summary import DataSummary
from dkgp.models.laplace import small, weight_subset
from dkgp.models.laplace.heads import Head, NoiseHead
from dkgp.models.laplace.linearization import PROBES, Runner
from dkgp.models.laplace.supervised import Supervised
from dkgp.solvers import FitResult
from dkgp.training import History

MOST_ROWS = 2000
_BATCH, _RATE = 128, 0.01
_LEAST_STEPS, _MOST_STEPS = 20, 2500
# A fit of no more steps than this is too rough to be worth calibrating. Logits need as many to grow.
_ROUGH_STEPS = 60
# One of so few rows may count for no more than this squared error, in units of its variance.
_MOST_SQUARE = 25.0
_FOLDS, _FOLDED_ROWS = 4, 200
# Training sees standardised values on this grid. Rounding errors from the caller's units then change no step.
_GRID = 2.0**-16


class SmallNetworkFit(NetworkFit):
    """A trial run on most rows finds how long to train and how sure to be. The real run then has all rows."""

    def run(self) -> FitResult:
        """Make both runs, and linearise."""
        own, data, context, head = self.options, self.data, self.context, self._head(self._n_outputs)
        rows = data.output(0)
        table = DataSummary.of(*rows[:3], self.context.columns)
        center, scale = table.center, table.scale * rows.orientation()
        if isinstance(head, NoiseHead):
            head = replace(head, scale=head.scale * rows._replace(x=data.y).orientation())
        with seeded(self.context.seed):
            start = small.small_network(table.varies, self._n_outputs)
        weight_subset.check_weights(start, own.weights)

        def runner(network: nn.Module) -> Runner:
            return Runner(network.double(), data.x[:PROBES], center, scale)

        def trained(name: str, some: Dataset, held: Dataset | None, share: float) -> tuple[nn.Sequential, History]:
            network = copy.deepcopy(start)
            model = Supervised(_Rounding(network, data.x[:PROBES], center, scale), head)
            size, asked = min(len(some.x), unless_auto(own.batch_size, _BATCH)), steps == context.max_iter
            stage = replace(context.share(share), validation=held, max_iter=steps if asked else None)
            return network, self._train(name, model, some, stage, steps, size, _RATE)

        self._require_room(runner(copy.deepcopy(start)), head, data)
        steps = min(_MOST_STEPS, 600 + 4 * len(data.x)) if context.max_iter is None else context.max_iter
        keys = holdout.fingerprints(_rounded((data.x - center) / scale))
        (split, held), precision, trials = self._split(keys), None, []
        is_long, folds = steps > _ROUGH_STEPS, keys.unique(return_inverse=True)[1] % _FOLDS
        folded = is_long and not self.options.n_classes and len(keys) <= _FOLDED_ROWS and int(folds.max()) == _FOLDS - 1
        if held is not None and (steps > _LEAST_STEPS or self.options.n_classes or context.validation):
            trial, history = trained("trial", some := data.take(split.training), held, 0.35)
            if self.options.n_classes:
                precision = self._linearize(runner(trial), head, some, held, history).posterior.prior_precision
            elif context.validation or (is_long and not folded):
                trials.append((self._regression(runner(trial), start, head, some, history, 1.0), held))
            steps = min(steps, max(_ROUGH_STEPS if self.options.n_classes else _LEAST_STEPS, 2 * _best_step(history)))
        for fold in range(_FOLDS if folded and not trials else 0):  # a fifth of so few rows would say too little
            trial, history = trained(f"fold {fold}", some := data.take(folds != fold), None, 0.1)
            trials.append((self._regression(runner(trial), start, head, some, history, 1.0), data.take(folds == fold)))
        network, history = trained("network", data, None, 0.6)
        if isinstance(head, NoiseHead):
            output = self._regression(runner(network), start, head, data, history, self._widening(trials))
        else:
            output = self._linearize(runner(network), head, data, None, history, precision)
        return replace(output, diagnostics=output.diagnostics | {"held_out_rows": 0})

    @torch.no_grad()
    def _widening(self, trials: list[tuple[FitResult, Dataset]]) -> float:
        """Return the factor on all variances that the trials' held-out rows ask for."""
        if not trials or self.options.known_noise is not None or self.options.prior_precision is not None:
            return 1.0
        pairs = [(trial.posterior(held.x), held.y[:, 0]) for trial, held in trials]
        squares = torch.cat([(y - found.mean).square() / found.variance for found, y in pairs]).clamp_max(_MOST_SQUARE)
        return holdout.variance_factor(squares, torch.cat([held.weights for _, held in trials]))

    def _tensors(self, head: Head, data: Dataset) -> tuple[Tensor, Tensor, Tensor]:
        x, y, weights = super()._tensors(head, data)
        return x, y if self.options.n_classes else _rounded(y), weights

    def _regression(
        self, runner: Runner, start: nn.Module, head: Head, data: Dataset, history: History, widening: float
    ) -> FitResult:
        network = runner.network
        assert isinstance(head, NoiseHead)
        assert isinstance(network, nn.Sequential)
        rows = Dataset(runner.prepared(data.x), head.targets(data.y, len(data.y))[:, 0], data.weights, None)  # type: ignore[arg-type]
        known = data.noise is not None
        relative = (
            torch.ones_like(rows.y) if data.noise is None else (self._floored(data.noise) / head.scale.square())[:, 0]
        )
        if self.context.max_iter != 0:
            small.refit_last_layer(network, rows, relative, known)
        model = small.LinearModel(network, {name: w.detach().double() for name, w in start.named_parameters()}, rows)
        found, excess = model.tuned(relative, known)
        if self._gaps and not known:
            gaps = torch.tensor(self._gaps, device=data.x.device)
            flags, extra = data.x[:, gaps].square(), found.factor.new_zeros(len(gaps))
            for _ in range(2):
                extra = found.factor * small.gap_ratios(flags, excess + flags @ extra, found.factor)
                head = replace(head, gaps=gaps, ratios=extra / found.factor)
                found, excess = model.tuned(head.noise(data.x)[:, 0], known)
        whole = isinstance(self.options.weights, str) and self.options.weights == "all"
        precision = found.precision / widening if whole else None
        return self._linearize(runner, head, data, None, history, precision, found.factor * widening)


class _Rounding(Runner):
    def prepared(self, x: Tensor) -> Tensor:  # type: ignore[override]
        assert self.center is not None
        assert self.scale is not None
        return _rounded((x - self.center) / self.scale).float()


def _rounded(values: Tensor) -> Tensor:
    return (values / _GRID).round() * _GRID


def _best_step(history: History) -> int:
    """Return the last step at which the held-out rows were within a hundredth of their best score."""
    scores = {record["step"]: record["validation_loss"] for record in history if "validation_loss" in record}
    return max((step for step, score in scores.items() if score <= 1.01 * min(scores.values())), default=len(history))
