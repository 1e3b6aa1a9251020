"""What pretraining has learned."""

from dataclasses import dataclass
from typing import Any

from dkgp.models.transfer.kernel import TaskKernel


@dataclass(frozen=True, eq=False, repr=False)
class TaskPrior:
    """A prior over the functions of tasks. It never changes.

    Attributes:
        kernel: The kernel, whose first coordinate is the mean. Its variances are in units of `scale` squared.
        noise: The noise variance, likewise.
        weight: The share of that mean which held-out tasks bore out.
        widths: The standard deviations, over tasks, of the logs of a factor on all terms, and of one on the residual.
        center: The level of a typical task's targets.
        scale: Their standard deviation.
        reach: The standard deviation of all tasks' targets together.
        report: The numbers of tasks and rows, and the errors on held-out tasks.
    """

    kernel: TaskKernel
    noise: float
    weight: float
    widths: list[float]
    center: float
    scale: float
    reach: float
    report: dict[str, Any]
