"""Training a network together with a light GP on its features."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp._checks import unless_auto
from dkgp._state import seeded
from dkgp.data import Dataset
from dkgp.families import schedule
from dkgp.families.base import Family
from dkgp.kernels import DeepKernel
from dkgp.models import DeepKernelGP
from dkgp.models.deep import backbone
from dkgp.networks.pooled import is_pretrained, unwrapped
from dkgp.training import FitContext, History

# Early steps move the features further than a kernel with a short or wavy reach can follow. So the default kernel
# shapes them for this share of the training, before the caller's takes over.
_SHAPING_SHARE = 0.6
# A pretrained model needs few epochs, and the usual steps would undo what it knows.
_FINE_TUNING, _PRETRAINED_RATE = schedule.Schedule(32, 4, 60, 20_000), 1e-4


def train_network(
    options: Family, view: DeepKernel, data: Dataset, context: FitContext, points: int | None, table: bool, warm: bool
) -> tuple[DeepKernelGP, History]:
    """Train a network in place, and stop early by the context's validation rows. With none, it is only started.

    Args:
        options: The base kernel, the likelihood, the batch size and the step size.
        view: The network and the scaling of its inputs.
        data: The training rows.
        context: Its budget is for training alone.
        points: How many inducing points are learned, or `None` for an exact GP on each batch.
        table: Whether the inputs are a table of numbers.
        warm: Whether the network comes from an earlier fit.
    """
    total, held, (network, prepare) = data.size(), context.validation, _trainable_part(view, data)
    tunes, data = is_pretrained(view.network), data._replace(x=prepare(data.x))
    defaults = _FINE_TUNING if tunes else schedule.for_network(table, total)
    size, sample = min(total, unless_auto(options.batch_size, defaults.batch_size)), data.sample()
    steps = defaults.steps(total, size * data.n_shards, context.budget, warm)
    usual = schedule.network_rate(view.network, warm or tunes)
    has_adapters = hasattr(unwrapped(view.network), "peft_config")
    rate = unless_auto(options.learning_rate, _PRETRAINED_RATE if tunes and not has_adapters else usual)
    pace = max(1.0, usual / rate) if tunes else 1.0  # the GP is not pretrained, so its steps stay as large

    def start(base: Any) -> DeepKernelGP:
        with seeded(context.seed, [network, base]):
            parts: dict[str, Any] = {"kernel": base, "likelihood": options.likelihood, "n_inducing": points}
            model = DeepKernelGP.for_data(network, *sample, **parts, n_rows=total)
        model.rotate = table and size >= schedule.LARGE_TABLES.batch_size
        model.head_pace *= pace
        return model

    model, history = start(options.kernel), History()
    if held is None:
        return model.eval(), history
    adam = {"batch_size": size, "validation_data": held._replace(x=prepare(held.x)).tensors}

    def stage(name: str, model: DeepKernelGP, share: float, rate: float) -> None:
        """Train for a share of the steps and the time that are left."""
        most, default = (limit and max(0, round(share * (limit - len(history)))) for limit in (context.max_iter, steps))
        own = replace(context.share(share), max_iter=most)
        history.follow(own.train(name, model, data.tensors, default, learning_rate=rate, **adam), name)

    if options.kernel is not None:
        stage("default kernel", start(None), _SHAPING_SHARE, rate)
        model, rate = start(options.kernel), rate / 8
    if history.stopped != "diverged":
        stage("main", model, 1.0, rate)
    return model.eval(), history


def _trainable_part(view: DeepKernel, data: Dataset) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    """Return the layers that training must run, and a function that takes rows as far as those, once and for all."""
    first = backbone.frozen_layers(view.network)
    fixed: Any = view.network.eval()[:first] if first else nn.Identity()  # type: ignore[index]

    @torch.no_grad()
    def prepare(rows: Tensor) -> Tensor:
        return backbone.in_chunks(lambda part: fixed(view.inputs(part.flatten(1))), rows)

    if data.total(3 * len(data.x) * prepare(data.x[:1]).nbytes > linalg.memory.free_memory(data.x.device))[0]:
        return _Preparing(view), lambda rows: rows
    return view.network[first:] if first else view.network, prepare  # type: ignore[index]


class _Preparing(nn.Module):
    """The whole network behind the scaling of its inputs, for data too large to prepare in advance."""

    def __init__(self, kernel: DeepKernel) -> None:
        super().__init__()
        self.network, self._inputs = kernel.network, kernel.inputs

    def forward(self, rows: Tensor) -> Tensor:
        return self.network(self._inputs(rows.flatten(1)))
