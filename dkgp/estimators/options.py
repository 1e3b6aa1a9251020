"""The options that every estimator takes, checked and resolved."""

import os
import time
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from dkgp._checks import check_choice
from dkgp._state import seed_from
from dkgp.runtime import ranks, transport
from dkgp.training.run import check_budget

_PRECISIONS = {"float32": torch.float32, "float64": torch.float64}


@dataclass(frozen=True)
class Options:
    """An estimator's common options for one fit.

    Attributes:
        device: Where the tensors go.
        dtype: The precision of the training steps.
        seed: 0 if `random_state` is `None`, so a default fit repeats.
        deadline: The `time.perf_counter()` by which the fit should end, if any.
    """

    device: torch.device
    dtype: torch.dtype
    seed: int
    deadline: float | None

    @classmethod
    def of(cls, estimator: Any) -> Self:
        """Check an estimator's options. The time budget starts now."""
        began = time.perf_counter()
        check_budget(estimator.max_iter, estimator.max_time, estimator.verbose)
        for name in ("standardize", "warm_start"):
            check_choice(name, getattr(estimator, name), [True, False])
        seed = 0 if estimator.random_state is None else seed_from("random_state", estimator.random_state)
        deadline = None if estimator.max_time is None else began + estimator.max_time
        return cls(_device(estimator.device), _dtype(estimator.dtype), seed, deadline)

    def seconds_for(self, jobs: int) -> float | None:
        """An equal share of the time that is left, for the next of several jobs."""
        return None if self.deadline is None else max(1e-9, (self.deadline - time.perf_counter()) / jobs)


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
