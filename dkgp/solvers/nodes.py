"""What `inference="auto"` does with a graph's nodes, and the report on a kernel's inducing nodes."""

from typing import Any

from dkgp._warnings import warn
from dkgp.exceptions import AccuracyWarning
from dkgp.graphs import LowRank
from dkgp.kernels.nodes import node_kernels
from dkgp.solvers import sgpr, two_stage
from dkgp.solvers.base import Solver
from dkgp.solvers.labels import LabelRegression

# Inducing nodes are too few if they leave this share of the prior variance unexplained.
_POOR_COVERAGE = 0.25
# A solver's inducing points for each dimension of a kernel's low-rank term, and the fewest that are worth a limit.
_POINTS_EACH, _FEW_POINTS = 1.5, 512


def for_labelled_nodes(kernel: Any) -> Solver:
    """Return regression on the labels, since variational probabilities are too unsure from a graph's few labels.

    It chooses the size of the logits itself, so a kernel that has only a variance to fit takes no steps.
    """
    steps, rate = two_stage.SCHEDULE
    return LabelRegression(schedule=(0 if node_kernels(kernel) == [kernel] else steps, rate), on_nodes=True)


def within_rank(solver: Solver, kernel: Any) -> Solver:
    """Return a solver that chooses no more inducing points than a kernel on nodes, and on nothing else, can use."""
    if node_kernels(kernel) != [kernel]:
        return solver
    return sgpr.capped(solver, max(_FEW_POINTS, int(_POINTS_EACH * kernel.rank)))


def check_nodes(kernel: Any) -> dict[str, Any]:
    """Return the diagnostics of the worst of a kernel's parts that have inducing nodes, and warn if it is poor."""
    matrices = [one for part in node_kernels(kernel) if isinstance(one := part.node_matrix(), LowRank)]
    if not matrices:
        return {}
    share, count = max((one.unexplained, one.factor.shape[1]) for one in matrices)
    if share > _POOR_COVERAGE:
        warn(
            f"The kernel's {count:,} inducing nodes leave {share:.0%} of the prior variance unexplained. That part is "
            "taken as independent between nodes, so predictions miss detail. Raise the kernel's n_inducing.",
            AccuracyWarning,
        )
    return {"n_inducing_nodes": count, "unexplained_by_nodes": share}
