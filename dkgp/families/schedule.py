"""Default lengths of training, for the families that learn features by Adam."""

from typing import Any, NamedTuple

from dkgp.runtime import Budget


class Schedule(NamedTuple):
    """The defaults for one kind of input: the batch size, and the epochs within the least and the most steps."""

    batch_size: int
    epochs: int
    least: int
    most: int

    def steps(self, rows: int, batch_size: int, budget: Budget, warm: bool) -> int | None:
        """Return the default number of steps, or `None` if the schedule is to fill a budget.

        Very few rows are learned, or overfitted, sooner. A warm start gets a quarter.
        """
        steps = min(max(min(self.least, 250 + 2 * rows), self.epochs * rows // batch_size), self.most)
        return None if budget.is_limited else steps // (4 if warm else 1)


TABLES, IMAGES = Schedule(256, 100, 1000, 20_000), Schedule(128, 12, 400, 20_000)
# The GP and SOAP cost the same for any batch, so many rows do best with both and a larger batch.
LARGE_TABLES, _MANY_ROWS = Schedule(512, 80, 1000, 12_000), 4096


def for_network(is_table: bool, rows: int) -> Schedule:
    """Return the schedule of a finite network."""
    return IMAGES if not is_table else LARGE_TABLES if rows > _MANY_ROWS else TABLES


def network_rate(network: Any, warm: bool) -> float:
    """Return AdamW's default step size, which is gentler for weights that have been trained before."""
    return 1e-3 if warm or not all(weight.requires_grad for weight in network.parameters()) else 4e-3
