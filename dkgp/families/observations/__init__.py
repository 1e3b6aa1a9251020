"""Rows that see the function through a linear map. Each kind is one file, and a line in `KINDS`."""

from typing import Any

from dkgp.families.observations.base import Lifted, Observations
from dkgp.families.observations.fidelities import Fidelities
from dkgp.families.observations.gradients import Gradients
from dkgp.families.observations.shared import SharedComponents
from dkgp.families.observations.tasks import Tasks

KINDS: list[type[Observations]] = [Tasks, Fidelities, Gradients, SharedComponents]

__all__ = ["KINDS", "Lifted", "Observations", "kind_for"]


def kind_for(family: Any, n_outputs: int) -> type[Observations] | None:
    """Return the kind that a GP's options ask for, if any does."""
    asked = [kind for kind in KINDS if kind.is_asked(family, n_outputs)]
    if len(asked) > 1:
        raise ValueError(f"{asked[1].option} cannot be combined with {asked[0].option}. Unset one of them.")
    return asked[0] if asked else None
