"""Optimisers, budgets and progress. Knows no model family."""

from dkgp.training.lbfgs import Minimum, minimize
from dkgp.training.loop import train
from dkgp.training.objective import Objective
from dkgp.training.run import History, Run

__all__ = ["History", "Minimum", "Objective", "Run", "minimize", "train"]
