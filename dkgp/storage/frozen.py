"""Frozen weights that a file leaves out. It keeps their digests, and `load` takes them from the caller's network."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dkgp._checks import listing
from dkgp.exceptions import ModelFileError
from dkgp.storage.digests import digest

# peft keeps a frozen copy of each head that it trains. That is random at every start, so it is no part of the base.
_SPARE_HEAD = "original_module"

Base = dict[str, Tensor]


def bases_of(model: Any) -> list[Base]:
    """Return the frozen weights of each network that the caller gave a model, by name."""
    options = model.get_params(deep=False) if hasattr(model, "get_params") else getattr(model, "_given_modules", {})
    modules = nn.ModuleDict({name: one for name, one in options.items() if isinstance(one, nn.Module)})
    networks = [one for name, one in modules.named_modules() if name.rpartition(".")[2] == "network"]
    each = (
        {name: w for name, w in one.named_parameters() if not w.requires_grad and _SPARE_HEAD not in name.split(".")}
        for one in networks
    )
    if not (bases := [base for base in each if base]):
        raise ValueError(
            "include_frozen=False needs a network of yours that had frozen weights when it was given to linearize, to "
            "an estimator or to its kernel, and model has none. Omit it. For a deep kernel, save the whole estimator. "
            "If all the weights were frozen, all became random: load peft's adapters with is_trainable=True."
        )
    return bases


def records(module: nn.Module, bases: Sequence[Base]) -> dict[str, list[Any]]:
    """Return the dtype and digest of each frozen weight, if the module is a copy of a network that has a base."""
    own = dict(module.named_parameters())
    for base in bases:
        if base.keys() <= own.keys() and all(own[name].equal(value.to(own[name])) for name, value in base.items()):
            return {name: [own[name].dtype, digest([own[name]])] for name in base}
    return {}


def checked(present: dict[str, Tensor], saved: dict[str, list[Any]], key: str) -> Base:
    """Return a supplied network's frozen weights, on the CPU and in the saved precision, if they are the saved ones."""
    if absent := [name for name in saved if name not in present or present[name].is_meta]:
        raise ModelFileError(
            f"{key}= lacks {len(absent)} of the {len(saved)} frozen tensors that the file leaves out, such as "
            f"{absent[0]!r}. Supply the whole network, with its base's weights and with adapters built as before."
        )
    found = {name: present[name].detach().to(torch.device("cpu"), dtype) for name, (dtype, _) in saved.items()}
    if changed := [name for name, (_, wanted) in saved.items() if digest([found[name]]) != wanted]:
        raise ModelFileError(
            f"{key}= has another base than the model was saved with: {len(changed)} of its {len(saved)} frozen tensors "
            f"differ ({listing(changed[:3])}). Supply the same base, in the precision that it had, with no adapter "
            "merged into it. A frozen layer that starts at random needs its old values too."
        )
    return found
