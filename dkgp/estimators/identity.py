"""What makes two fits the same fit: between the ranks of one run, and between a run and its checkpoint."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import torch

from dkgp.data import Dataset
from dkgp.families import Family, Output
from dkgp.networks import copy_of
from dkgp.runtime import ranks
from dkgp.runtime.checkpoint import remembered
from dkgp.storage import digest

# These change no result.
_FREE = "verbose", "device", "checkpoint", "distributed"


def settings(estimator: Any) -> dict[str, str]:
    """Return a digest of each option, without weights that are still to be trained: a script draws those anew."""
    found, prefit = {"model": type(estimator).__name__}, getattr(estimator, "prefit", False)
    for name, value in estimator.get_params(deep=False).items():
        parts = [value if name != "random_state" or isinstance(value, Integral | None) else "a generator"]
        if isinstance(value, torch.nn.Module):
            parts += [one for one in value.parameters() if name != "network" or prefit or not one.requires_grad]
            parts += [_plain_attributes(layer) for layer in value.modules()]
            parts += [] if name == "network" and not prefit else value.buffers()
        found |= {} if name in _FREE else {name: digest(parts)}
    return found


def _plain_attributes(layer: torch.nn.Module) -> list[tuple[str, Any]]:
    """Return the settings that a module may not print, such as the order of GPyTorch's Matérn kernel."""
    public = ((name, value) for name, value in vars(layer).items() if name[0] != "_" and name != "training")
    return sorted((name, value) for name, value in public if isinstance(value, int | float | str))


def of_fit(
    estimator: Any, data: Dataset | None, held_out: Dataset | None, gradients: torch.Tensor | None
) -> dict[str, str]:
    """Return the digests that a fit must share with its checkpoint."""
    earlier = getattr(estimator, "log_marginal_likelihood_value_", None) if estimator.warm_start else None
    rows = {"data": digest(data or ()), "validation_data": digest(held_out or ())}
    rows |= {} if gradients is None else {"gradients": digest([gradients])}
    return settings(estimator) | rows | {"the fit that it starts from": digest([earlier])}


def check_ranks(estimator: Any) -> None:
    """Refuse ranks whose options would take them different ways. Of seeds and starting values, rank 0's count."""
    if not ranks.active():
        return
    own = settings(estimator) | {"random_state": "", "checkpoint": str(estimator.checkpoint is None)}
    for name in "network", "kernel":
        if isinstance(module := getattr(estimator, name, None), torch.nn.Module):
            own[name] = digest(type(layer).__name__ for layer in module.modules())
    ranks.check_same(lambda: own, "Give every rank the same estimator.")


def of_refit(estimator: Any, outputs: list[Output]) -> str:
    """Return the label by which a warm start knows that neither the rows nor the options have changed."""
    options = (value for name, value in estimator.get_params(deep=False).items() if name not in (*_FREE, "warm_start"))
    return digest([*options, *(output.data.digest() for output in outputs)])


def with_common_network(family: Any, checkpoint: Any) -> Family:
    """Return the family, with the network's weights as rank 0 had them in the first run."""
    if getattr(family, "network", None) is None or not (ranks.active() or checkpoint is not None):
        return family
    network = copy_of(family.network)
    network.load_state_dict(remembered("network", lambda: dict(family.network.state_dict())))
    return replace(family, network=network)
