"""What makes two fits the same fit: between the ranks of one run, and between a run and its checkpoint."""

import copy
from numbers import Integral
from typing import Any

import torch

from dkgp.estimators.examples import Examples
from dkgp.networks import copy_of
from dkgp.runtime import ranks
from dkgp.runtime.checkpoint import remembered
from dkgp.storage import digest

# These change no result.
_FREE = "verbose", "device", "checkpoint", "distributed"


def settings(estimator: Any) -> dict[str, str]:
    """A digest of each option. Weights that are still to be trained are left out, since a script draws them anew."""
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
    """Such as a Matérn kernel's order, which GPyTorch does not print."""
    public = ((name, value) for name, value in vars(layer).items() if name[0] != "_" and name != "training")
    return sorted((name, value) for name, value in public if isinstance(value, int | float | str))


def of_fit(estimator: Any, data: Examples | None, held_out: Examples | None) -> dict[str, str]:
    """That of a checkpoint."""
    earlier = getattr(estimator, "log_marginal_likelihood_value_", None) if estimator.warm_start else None
    rows = {"data": digest(data or ()), "validation_data": digest(held_out or ())}
    return settings(estimator) | rows | {"the fit that it starts from": digest([earlier])}


def check_ranks(estimator: Any) -> None:
    """Refuse ranks whose options would take them different ways. Of seeds and starting values, rank 0's count."""
    own = settings(estimator) | {"random_state": "", "checkpoint": str(estimator.checkpoint is None)}
    for name in "network", "kernel":
        if isinstance(module := getattr(estimator, name, None), torch.nn.Module):
            own[name] = digest(type(layer).__name__ for layer in module.modules())
    ranks.check_same(lambda: own, "Give every rank the same estimator.")


def with_common_network(estimator: Any) -> Any:
    """The estimator, or a twin whose network has the weights that rank 0 had in the first run."""
    if getattr(estimator, "network", None) is None or not (ranks.active() or estimator.checkpoint is not None):
        return estimator
    twin = copy.copy(estimator)
    twin.network = copy_of(estimator.network)
    twin.network.load_state_dict(remembered(lambda: dict(estimator.network.state_dict())))
    return twin
