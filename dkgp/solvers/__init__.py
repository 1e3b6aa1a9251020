"""Ways to fit a GP and to condition it on data. `GPRegressor(inference=...)` takes one, or its name."""

from dkgp._state.imports import lazy
from dkgp.data import Dataset
from dkgp.runtime import Budget
from dkgp.solvers.base import Cost, FitResult, GPPrior, Problem, Solution, Solver
from dkgp.solvers.cg import CG
from dkgp.solvers.cholesky import Cholesky
from dkgp.solvers.dense import VGP
from dkgp.solvers.mixed import Mixed
from dkgp.solvers.sgpr import SGPR
from dkgp.solvers.svgp import SVGP
from dkgp.solvers.vecchia import Vecchia
from dkgp.training import FitContext

lazy(__name__)

__all__ = [
    "CG",
    "SGPR",
    "SVGP",
    "VGP",
    "Budget",
    "Cholesky",
    "Cost",
    "Dataset",
    "FitContext",
    "FitResult",
    "GPPrior",
    "Mixed",
    "Problem",
    "Solution",
    "Solver",
    "Vecchia",
]
