"""The stages of pretraining: divide the tasks into folds, train a network without each, and set the confidence."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dkgp._state import differentiating, seeded, standard_normal
from dkgp._warnings import warn
from dkgp.exceptions import AccuracyWarning
from dkgp.families.deep_kernel.network import check_network, starting_network
from dkgp.kernels.summary import DataSummary, location_and_scale
from dkgp.linalg.memory import within_memory
from dkgp.models import residual_mlp
from dkgp.models.transfer.confidence import LEEWAY, Confidence
from dkgp.models.transfer.kernel import N_BASIS, N_FEATURES, TaskKernel
from dkgp.models.transfer.model import LEAST_NOISE, TaskModel
from dkgp.models.transfer.prior import TaskPrior
from dkgp.models.transfer.tasks import Batch, Tasks
from dkgp.training import FitContext

_FOLDS = 3
# A fold holds out at most this many tasks. It is scored on at least so many sets, of at most so many rows.
_MOST_HELD_OUT, _HELD_OUT_SETS, _HELD_OUT_ROWS = 32, 16, 32
_LEAST_STEPS, _MOST_STEPS, _PASSES = 300, 1500, 30
_RATE, _RATE_OF_GIVEN = 0.03, 0.003
_WIDTH, _DEPTH = 64, 2
_TRAINING_SHARE = 0.8
# With fewer steps than this, a budget has left the networks close to where they started.
_TOO_FEW_STEPS = 20
_SAMPLED_ROWS = 2048
# The report's error from a few rows is the mean of those from about this many.
_FEW_ROWS = slice(5, 16)


def learn(x: Tensor, y: Tensor, sizes: Sequence[int], network: Any, context: FitContext) -> TaskPrior:
    """Learn a prior from the rows of tasks, which follow each other in x `(n, d)` and y `(n,)`."""
    check_network(network)
    generator = context.generator()
    with differentiating(), within_memory("Pretraining", "Use a smaller network, or fewer columns."):
        tasks = Tasks.of(x, y, sizes, generator)
        summary = DataSummary.of(tasks.x, tasks.y, torch.ones_like(y), context.columns)
        order, count = torch.randperm(len(sizes), generator=generator), min(_FOLDS, len(sizes))
        folds = [order[i::count][:_MOST_HELD_OUT] for i in range(count)]
        batches, training = _held_out(tasks, folds, generator), context.share(_TRAINING_SHARE)
        models, steps = [], []
        for i, (fold, batch) in enumerate(zip(folds, batches, strict=True)):
            own = replace(training.share(1 / (count - i)), seed=(context.seed + i) % 2**63)
            model = TaskModel(_start(network, summary, own), tasks, order[~torch.isin(order, fold)], generator)
            steps.append(_train(model, batch, len(y), network is None, own))
            models.append(model)
        if min(steps) < _TOO_FEW_STEPS and context.budget.is_limited:
            warn(
                f"max_time left room for only {min(steps)} training step(s), so the prior has learned little from the "
                "tasks. Its intervals allow for that. Raise max_time.",
                AccuracyWarning,
            )
        confidence = Confidence(models, batches, sum(map(len, folds)))
        # Its steps are cheap, and no budget is worth wrong intervals.
        FitContext().train("confidence", confidence, confidence.rows, 100, optimizer="adam", learning_rate=0.3)
    with torch.no_grad():
        report = {"tasks": len(sizes), "rows": len(y), "steps": sum(steps)} | _errors(confidence, tasks.scale.item())
        return _prior(models, confidence, tasks, report)


def _held_out(tasks: Tasks, folds: list[Tensor], generator: torch.Generator) -> list[Batch]:
    """Return a batch for each fold. Where tasks are few and large, each gives several sets of rows."""
    repeats = min(math.ceil(_HELD_OUT_SETS / len(folds[0])), math.ceil(int(tasks.sizes.max()) / _HELD_OUT_ROWS))
    whole = tasks.draw(torch.cat([fold.repeat(repeats) for fold in folds]), _HELD_OUT_ROWS, generator)
    parts = (part.split([repeats * len(fold) for fold in folds]) for part in whole)
    return [Batch(*own) for own in zip(*parts, strict=True)]


def _start(network: nn.Module | None, data: DataSummary, context: FitContext) -> TaskKernel:
    """Return an untrained kernel, in which the network's part is small beside a plain GP's."""
    if network is None and not data.image:
        with seeded(context.seed):
            network = residual_mlp(data.x.shape[1], _WIDTH, _WIDTH, _DEPTH)
    if data.image:  # the columns describe flat rows
        view = starting_network(
            network, None, data.x.unflatten(1, data.image), None, True, replace(context, columns=())
        )
    else:
        view = starting_network(network, None, data.x, data, True, context)
    view.base.requires_grad_(False)
    with torch.no_grad():
        outputs = view.features(data.x[:: 1 + len(data.x) // 256])
    head = standard_normal(outputs.shape[1], 1 + N_BASIS + N_FEATURES, like=outputs, generator=context.generator())
    head = head / (outputs.var(0, correction=0).sum().sqrt().item() or 1.0)
    head = head * outputs.new_tensor([0.0] + [0.3 * N_BASIS**-0.5] * N_BASIS + [N_FEATURES**-0.5] * N_FEATURES)
    head = torch.cat([head, -outputs.mean(0, keepdim=True) @ head])
    kernel = TaskKernel.of(view, head, data.x, data.columns, data.spread * math.sqrt(data.dimension))
    shares = {"offset": max(0.1, data.y.var().item() - 1), "amplitude": 0.1, "features": 0.2, "inputs": 0.5}
    kernel.lay_out({name: data.y.new_tensor(share).log() for name, share in shares.items()})
    kernel.base["basis"].requires_grad_(False)  # the head has its size
    return kernel


def _train(model: TaskModel, held_out: Batch, rows: int, is_default: bool, context: FitContext) -> int:
    """Train until the held-out tasks gain no more, and return the number of steps."""
    steps = min(_MOST_STEPS, max(_LEAST_STEPS, _PASSES * rows // model.rows_a_step))
    options = {"learning_rate": _RATE if is_default else _RATE_OF_GIVEN, "validation_data": tuple(held_out)}
    # The model draws its own batches, so the loop's has nothing in it but their size.
    places = torch.zeros(len(held_out.x))
    history = context.train("network", model, (places,), steps, **options)
    if is_default:  # so that a row's prediction does not depend on the rows that come with it
        model.kernel.views[0].network.double()
    base = model.eval().kernel.base
    base["amplitude"].raw_variance.data.fill_(math.log(LEEWAY))
    base["offset"].raw_variance.data.clamp_(min=math.log(LEEWAY))
    return len(history)


def _errors(confidence: Confidence, scale: float) -> dict[str, float]:
    """Return the RMSE on held-out tasks, before any of their rows is seen and after about ten."""
    whitened = confidence.whitened(alike=True)
    _, mean, y, present = confidence.rows
    found = {"held_out_rmse_no_rows": (y - confidence.weight * mean)[present]}
    found["held_out_rmse_ten_rows"] = (whitened.errors * whitened.pivots)[:, _FEW_ROWS][present[:, _FEW_ROWS]]
    return {name: scale * errors.square().mean().sqrt().item() for name, errors in found.items() if len(errors)}


def _prior(models: list[TaskModel], confidence: Confidence, tasks: Tasks, report: dict[str, Any]) -> TaskPrior:
    """Return the networks' average, with the held-out tasks' factors."""
    kernel = TaskKernel.pooled([model.kernel for model in models], tasks.x[:: 1 + len(tasks.x) // _SAMPLED_ROWS])
    shift, width = confidence.scales()
    *logs, of_noise = confidence.log_factors + shift
    for name, log in zip(kernel.base.names, logs, strict=True):
        kernel.base[name].raw_variance.data += 0 if name == "new_levels" else log  # its size is measured already
    kernel.pivot.copy_(confidence.pivot)
    noise = LEAST_NOISE * shift.exp() + (torch.stack([model.noise.log() for model in models]).mean() + of_noise).exp()
    reach = tasks.scale * location_and_scale(tasks.y, torch.ones_like(tasks.y))[1]
    widths = [width.item(), confidence.residual_width.item()]
    units = tasks.center.item(), tasks.scale.item(), reach.item()
    return TaskPrior(kernel, noise.item(), confidence.weight.item(), widths, *units, report)
