"""When `inference="auto"` takes the mixed-model solver, and the warning for groups that another one serves badly."""

from typing import Any

from torch import Tensor

from dkgp._warnings import warn
from dkgp.exceptions import AccuracyWarning
from dkgp.kernels import DeepKernel
from dkgp.kernels.group import groups_in
from dkgp.kernels.network import NetworkKernel
from dkgp.posteriors.design import Levels, parts_of
from dkgp.solvers import sgpr
from dkgp.solvers.base import Problem
from dkgp.solvers.mixed import Mixed

# With no smooth term the solver approximates nothing that a dense one would not, and above this it is far faster.
_FEW_ROWS = 1000
# With a smooth term and other noise than Gaussian, it takes over where a dense solver becomes slow.
_FEW_SITES = 2000


def reason_for_mixed(problem: Problem, kernel: Any) -> str | None:
    """Return why `"auto"` takes the mixed-model solver, or `None` if it does not."""
    if (parts := parts_of(kernel)) is None or Mixed().cost(problem) is None:
        return None
    if any(isinstance(part, DeepKernel | NetworkKernel) for part in kernel.modules()):
        return None
    few = _FEW_ROWS if not parts.smooth else sgpr.MOST_POINTS if problem.likelihood.is_gaussian else _FEW_SITES
    if problem.n_rows > few:
        return f"the kernel has a Group, and there are over {few:,} rows"
    return None


def check_groups(kernel: Any, diagnostics: dict[str, Any], x: Tensor) -> None:
    """Warn if a fit's solver cannot have learned the groups that its fitted kernel has in the rows x."""
    if not (groups := groups_in(kernel)) or (solver := diagnostics["inference"]) == Mixed.name:
        return
    groupings = {tuple(one.column_index.tolist()) for one in groups}  # type: ignore[union-attr]
    levels = sum(Levels(x, columns).count for columns in groupings)
    if solver == "vecchia" and len(groupings) > 1:
        problem = "The nearest rows cannot cover all the groups of a row under several Group terms"
    elif solver != "vecchia" and (points := diagnostics.get("n_inducing", levels)) < levels - len(groupings):
        problem = f"The {points:,} inducing points are too few for the Group terms' {levels:,} levels"
    else:
        return
    warn(
        f"{problem}, so their effects and variances are poorly estimated. Use inference='mixed', which takes a sum of "
        "Group terms, products of Group with Linear, and terms with no Group, under any likelihood but "
        "'heteroscedastic'. Or fit few enough rows for inference='exact'.",
        AccuracyWarning,
    )
