"""How much work on neighbours a fit takes, and how much of it a time budget allows."""

import gpytorch
from torch import Tensor

from dkgp.neighbors.metric import metrics
from dkgp.training import FitContext

# A kernel entry, with its share of a factorisation, takes as long as this many operations of a matrix product.
_FLOPS_PER_ENTRY = 1200
# Finding a row's place and neighbours takes as long as this many entries.
_SEARCH_ENTRIES = 700
_FEWEST_NEIGHBORS = 16


def block_neighbors(kernel: gpytorch.kernels.Kernel, x: Tensor) -> int:
    """Return how many neighbours a block needs: few on a line, and many in many columns or under several cycles."""
    each = metrics(kernel, x)
    width = each[0](x[:1]).shape[1]
    return 192 if len(each) > 1 else 32 if width == 1 else 64 if width <= 3 else 160


def block_entries(rows: float, neighbors: int) -> float:
    """Return the kernel entries in the conditionals of so many rows. A block has half as many as it has neighbours."""
    return 4.5 * rows * neighbors


def pass_entries(rows: int, neighbors: int) -> float:
    """Return the work of a pass over all rows with its search, counted in kernel entries."""
    return block_entries(rows, neighbors) + _SEARCH_ENTRIES * rows


def entries_left(context: FitContext) -> float:
    """Return how many kernel entries fit in the time that is left. All processes and any restart get the same."""
    if not context.budget.is_limited:
        return float("inf")
    return context.decide("entries", lambda: context.budget.flops(context.device) / _FLOPS_PER_ENTRY)


def affordable_neighbors(wanted: int, rows: int, context: FitContext) -> int:
    """Return the neighbours for a pass over all rows whose factorisations take no more than a sixth of the budget."""
    return int(min(wanted, max(_FEWEST_NEIGHBORS, entries_left(context) / 6 / block_entries(rows, 1))))
