"""Bayesian optimisation and active learning with any regressor. BoTorch and Optuna load on first use."""

from typing import TYPE_CHECKING, Any

from dkgp._extras import require
from dkgp.bo.active import most_informative
from dkgp.bo.entry import as_botorch
from dkgp.bo.evaluations import Evaluation
from dkgp.bo.goals import Target
from dkgp.bo.levels import Categorical, Fidelity, Task
from dkgp.bo.loop import minimize
from dkgp.bo.optimizer import Optimizer
from dkgp.bo.ranges import Integer, Real
from dkgp.bo.rules import AtMost, Forbid, Linear, OnlyIf

if TYPE_CHECKING:
    from dkgp.bo.sampler import OptunaSampler

__all__ = [
    "AtMost",
    "Categorical",
    "Evaluation",
    "Fidelity",
    "Forbid",
    "Integer",
    "Linear",
    "OnlyIf",
    "Optimizer",
    "OptunaSampler",
    "Real",
    "Target",
    "Task",
    "as_botorch",
    "minimize",
    "most_informative",
]


def __getattr__(name: str) -> Any:
    if name != "OptunaSampler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("optuna", "optuna", "OptunaSampler")
    from dkgp.bo.sampler import OptunaSampler

    return OptunaSampler
