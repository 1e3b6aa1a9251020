"""The solvers' names, and the one that `inference="auto"` selects."""

from collections.abc import Collection
from typing import Any

from dkgp import linalg
from dkgp._checks import check_choice
from dkgp.data import Dataset
from dkgp.gp.exact import MEMORY_REMEDY
from dkgp.kernels import DeepKernel
from dkgp.kernels.network import NetworkKernel
from dkgp.kernels.nodes import node_kernels
from dkgp.likelihoods import Bernoulli, Likelihood, Softmax
from dkgp.solvers import dense, sgpr, two_stage
from dkgp.solvers.automatic import Automatic
from dkgp.solvers.base import Cost, Problem, Solver, gaussian
from dkgp.solvers.cg import CG
from dkgp.solvers.cholesky import Cholesky
from dkgp.solvers.grouped import for_groups
from dkgp.solvers.mixed import Mixed
from dkgp.solvers.nodes import for_labelled_nodes, within_rank
from dkgp.solvers.svgp import SVGP
from dkgp.solvers.vecchia import Vecchia
from dkgp.training import FitContext

# The registry. A class here can be asked for by its `name`, and saved.
SOLVERS: list[type[Solver]] = [Cholesky, dense.VGP, CG, sgpr.SGPR, SVGP, Vecchia, Mixed]

# With no more rows than this, an exact fit is never given up for lack of time or memory.
_FEW_ROWS = 1000
# With no more rows than this, SVGP would save no time.
_FEW_SITES = 200
# Setting any of these options asks for SVGP.
_SVGP_OPTIONS = {"n_inducing", "inducing_points", "batch_size", "learning_rate"}
# Trials need all rows in one process. A distributed fit gathers no more numbers than this for them.
_MOST_GATHERED = 50_000_000
# In more columns than this, the search is slow, and no rows are near each other.
_MOST_COLUMNS = 128


def check_inference(inference: Any) -> None:
    """Refuse anything but `"auto"`, a solver's name, or a solver."""
    if isinstance(inference, type) and issubclass(inference, Solver):
        raise TypeError(f"inference is the class {inference.__name__}. Call it to make a solver.")
    if not isinstance(inference, Solver | str):
        raise ValueError(f"inference={inference!r} is not an option. Pass a name, or a dkgp.solvers.Solver.")
    if isinstance(inference, str):
        check_choice("inference", inference, ["auto", *(solver.name for solver in SOLVERS)])


def select(
    inference: str | Solver, problem: Problem, kernel: Any, asked: Collection[str], context: FitContext
) -> tuple[Solver, str]:
    """Return the solver for a GP, and the reason in words. Refuse one that cannot serve the problem.

    Args:
        inference: The caller's option.
        problem: The size and the likelihood.
        kernel: The caller's kernel.
        asked: The names of the solvers' options that the caller has set.
        context: The budget and the device.
    """
    reason, inducing = "it was asked for", "n_inducing" in asked or "inducing_points" in asked
    if inference == "auto" and "n_neighbors" in asked:
        inference, reason = "vecchia", "neighbours were asked for"
    elif inference == "auto" and node_kernels(kernel) and isinstance(problem.likelihood, Bernoulli | Softmax):
        inference, reason = for_labelled_nodes(kernel), "the rows are a graph's nodes, with classes"
    elif inference == "auto" and (found := for_groups(problem, kernel, asked)):
        inference, reason = found
    elif inference == "auto" and not inducing and _needs_trials(problem, kernel, context):
        return Automatic(may_be_exact=problem.n_outputs == 1), reason
    elif not problem.likelihood.is_gaussian and inference in ("auto", "variational"):
        reason = f"the likelihood is {type(problem.likelihood).__name__}"
        if inference == "auto" and _SVGP_OPTIONS.isdisjoint(asked) and _suits_dense(problem, kernel, context):
            inference, reason = "dense", f"{reason}, and the rows are few"
        else:
            inference = "variational"
    elif problem.likelihood.is_gaussian and inference in ("dense", dense.VGP()):
        inference, reason = "exact", "under Gaussian noise the dense solver is the exact GP"
    elif inference == "auto":
        inference, reason = context.decide("solver", lambda: _automatic(problem, kernel, inducing, context))
    solver = _named(inference) if isinstance(inference, str) else inference
    if isinstance(solver, Vecchia) and node_kernels(kernel):
        raise ValueError(
            "inference='vecchia' needs distances, which node numbers lack. Use 'auto', without n_neighbors."
        )
    if (cost := solver.cost(problem)) is None:
        gaussian(solver, problem.likelihood)
        raise ValueError(f"inference={solver!r} cannot serve {problem.n_rows:,} rows of this kind. Use 'auto'.")
    if not isinstance(cost, Cost):
        raise TypeError(f"{type(solver).__name__}.cost must return a Cost or None, not {cost!r}.")
    what = f"{'An exact GP' if isinstance(solver, Cholesky) else solver.name} on {problem.n_rows:,} rows"
    remedy = dense.MEMORY_REMEDY if isinstance(solver, dense.VGP) else MEMORY_REMEDY
    linalg.require_memory(cost.memory, context.device, what, remedy)
    return within_rank(solver, kernel), reason


def _needs_trials(problem: Problem, kernel: Any, context: FitContext) -> bool:
    """Return whether the rows are too many for the exact GP, under a kernel that neighbours can afford and use."""
    width = len(context.columns)
    if problem.n_rows <= sgpr.MOST_POINTS or width > _MOST_COLUMNS or any(one.image for one in context.columns):
        return False
    if problem.n_shards > 1 and problem.n_rows * width > _MOST_GATHERED:
        return False
    return not _is_costly(kernel, context) and not node_kernels(kernel)


def has_network(kernel: Any) -> bool:
    """Whether a kernel, which may be `None`, runs a network for its entries. One on a graph only looks them up."""
    parts = set(() if kernel is None else kernel.modules()).difference(node_kernels(kernel))
    return any(isinstance(part, DeepKernel | NetworkKernel) for part in parts)


def _is_costly(kernel: Any, context: FitContext) -> bool:
    return has_network(kernel) or bool(two_stage.expensive_parts(kernel, context))


def _suits_dense(problem: Problem, kernel: Any, context: FitContext) -> bool:
    """Return whether the dense solver is quicker than SVGP, and fits in the time and the memory."""
    if problem.n_rows > dense.most_rows(problem.likelihood) or _is_costly(kernel, context):
        return False
    flops, memory = dense.VGP().cost(problem)

    def is_affordable() -> bool:
        has_memory = 2 * memory < linalg.memory.free_memory(context.device)
        return has_memory and (problem.n_rows <= _FEW_SITES or flops < context.budget.flops(context.device))

    return context.decide("dense", is_affordable)


def _named(name: str) -> Solver:
    return next(solver for solver in SOLVERS if solver.name == name)()


def _automatic(problem: Problem, kernel: Any, inducing: bool, context: FitContext) -> tuple[str, str]:
    rows, exact = problem.n_rows, Cholesky().cost(problem)
    assert exact is not None
    if inducing:
        return "sparse", "inducing points were asked for"
    if rows > sgpr.MOST_POINTS:
        return "sparse", f"there are over {sgpr.MOST_POINTS:,} rows"
    if rows > two_stage.FEWEST_POINTS and 0.7 * rows**2 > two_stage.affordable_entries(kernel, context):
        return "sparse", "the kernel is too costly to compute for all pairs of rows"
    if rows > _FEW_ROWS and exact.memory > linalg.memory.free_memory(context.device):
        return "sparse", "an exact fit would not fit in memory"
    if rows > _FEW_ROWS and exact.flops > context.budget.flops(context.device):
        return "sparse", "an exact fit would not fit in max_time"
    return "exact", f"there are at most {sgpr.MOST_POINTS:,} rows"


def is_exact(
    inference: str, likelihood: Likelihood, data: Dataset, most_rows: int, obstacle: str | None = None
) -> tuple[bool, str]:
    """Return whether the GP on a deep family's features is exact, and why. Otherwise it is variational.

    Args:
        inference: The caller's option.
        likelihood: The GP's.
        data: Its rows.
        most_rows: The most for which `"auto"` is exact.
        obstacle: A reason why `"auto"` must not be exact, if the family has one.
    """
    if inference == "exact":
        gaussian(Cholesky(), likelihood)
    if not likelihood.is_gaussian:
        return False, f"the likelihood is {type(likelihood).__name__}"
    if inference != "auto":
        return inference == "exact", "it was asked for"
    if obstacle or data.n_shards > 1:
        return False, obstacle or "the rows are spread over ranks"
    few = len(data.x) <= most_rows
    return few, f"there are {'at most' if few else 'over'} {most_rows:,} rows"
