"""Internal: each family's options and its way to fit one output. A family never sees an estimator."""

from typing import TYPE_CHECKING

from dkgp._state.imports import lazy
from dkgp.families.base import Family, Output
from dkgp.families.gp import GP
from dkgp.training import History
from dkgp.training.run import COMPLETE, Verbose, check_budget, joined

if TYPE_CHECKING:
    from dkgp.families.auto import AutoGP
    from dkgp.families.deep_kernel import DeepKernelLearning
    from dkgp.families.laplace import Laplace
    from dkgp.families.machine import Machine
    from dkgp.families.process import Process

lazy(
    __name__,
    {
        "auto": "AutoGP",
        "deep_kernel": "DeepKernelLearning",
        "laplace": "Laplace",
        "machine": "Machine",
        "process": "Process",
    },
)

__all__ = [
    "COMPLETE",
    "GP",
    "AutoGP",
    "DeepKernelLearning",
    "Family",
    "History",
    "Laplace",
    "Machine",
    "Output",
    "Process",
    "Verbose",
    "check_budget",
    "joined",
]
