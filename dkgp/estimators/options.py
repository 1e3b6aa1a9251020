"""The options that every estimator takes, checked and turned into the context of a fit."""

import os
from typing import Any

import numpy as np
import torch

from dkgp._checks import check_choice
from dkgp._state import seed_from
from dkgp.families import check_budget
from dkgp.runtime import Budget, ranks, transport
from dkgp.solvers import FitContext

_PRECISIONS = {"float32": torch.float32, "float64": torch.float64}


def context_of(options: dict[str, Any]) -> FitContext:
    """Return the context that an estimator's options ask for. The time budget starts now."""
    check_budget(options["max_iter"], options["max_time"], options["verbose"])
    check_choice("warm_start", options["warm_start"], [True, False])
    budget, dtype = Budget.of(options["max_time"]), None if options["dtype"] is None else _dtype(options["dtype"])
    seed = 0 if options["random_state"] is None else seed_from("random_state", options["random_state"])
    return FitContext(budget, options["max_iter"], seed, _device(options["device"]), dtype, options["verbose"])


def _device(given: Any) -> torch.device:
    try:
        device = torch.device("cpu" if given is None else given)
        if ranks.active() and torch.cuda.is_available():
            own = device == torch.device("cuda") and "LOCAL_RANK" in os.environ
            transport.work_on(torch.device("cuda", int(os.environ["LOCAL_RANK"])) if own else device)
        torch.zeros(1, dtype=torch.float64, device=device).item()
    except (RuntimeError, AssertionError, AttributeError, TypeError, ImportError) as error:
        raise ValueError(
            f"device={given!r} cannot be used here: {str(error).splitlines()[0].rstrip('.')}. "
            "Leave it as None for the CPU."
        ) from None
    return device


def _dtype(given: Any) -> torch.dtype:
    try:
        name = str(given).removeprefix("torch.") if isinstance(given, torch.dtype) else np.dtype(given).name
        return _PRECISIONS[name]
    except (TypeError, KeyError):
        raise ValueError(f"dtype={given!r} is not an option. Choose float64, float32 or None.") from None
