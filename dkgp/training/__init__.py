"""Internal: optimisers, the training loop, and the context of a fit. It knows no model family."""

from dkgp._state.imports import lazy
from dkgp.training.context import FitContext
from dkgp.training.lbfgs import Minimum, minimize
from dkgp.training.loop import train
from dkgp.training.objective import Objective
from dkgp.training.run import History, Run

lazy(__name__)

__all__ = ["FitContext", "History", "Minimum", "Objective", "Run", "minimize", "train"]
