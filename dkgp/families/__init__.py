"""Internal: each family's options and its way to fit one output. A family never sees an estimator."""

from dkgp.families.auto import AutoGP
from dkgp.families.base import Family, Output
from dkgp.families.deep_kernel import DeepKernelLearning
from dkgp.families.gp import GP
from dkgp.families.laplace import Laplace
from dkgp.families.machine import Machine
from dkgp.families.process import Process
from dkgp.training import History
from dkgp.training.run import COMPLETE, Verbose, check_budget, joined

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
