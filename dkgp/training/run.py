"""One training run: its budget, its history and its progress bar."""

import math
import sys
from collections.abc import Iterable
from typing import Any, Literal, Self

from tqdm import tqdm

from dkgp._checks import check_choice, check_count, check_positive
from dkgp.runtime import clock, ranks

Verbose = bool | int | Literal["auto"]
Stop = Literal["converged", "stalled", "schedule", "early", "max_iter", "max_time", "diverged"]

_QUIET_SECONDS = 2.0
# The reasons for stopping that leave nothing undone.
COMPLETE = "converged", "stalled", "schedule", "early"


class History(list[dict[str, Any]]):
    """A record for each training step, so `pandas.DataFrame(history)` is a table.

    Each has the `step`, the `seconds` since training began, the `stage` of the search, and the `loss`.
    Under L-BFGS the loss is the lowest yet on the current rows; under Adam it is the minibatch's.
    Some also have a `validation_loss`.

    Attributes:
        stopped: Why training ended. `"converged"`; `"stalled"` if rounding error hid any further gain;
            `"schedule"` if an estimator's default schedule for Adam ran to its end; `"early"` if the held-out
            rows stopped improving; `"max_iter"` or `"max_time"`; or `"diverged"`.
        evaluations: How many times the loss was computed.
        recoveries: How often training went back to an earlier state, because the loss could not be computed.
    """

    def __init__(
        self,
        records: Iterable[dict[str, Any]] = (),
        stopped: Stop = "converged",
        evaluations: int = 0,
        recoveries: int = 0,
    ) -> None:
        super().__init__(records)
        self.stopped, self.evaluations, self.recoveries = stopped, evaluations, recoveries

    @property
    def loss(self) -> list[float]:
        """The loss at each step."""
        return [record["loss"] for record in self]

    def follow(self, later: "History", stage: str) -> None:
        """Add the records of a later run, whose steps and seconds count on from these."""
        steps, seconds = len(self), self[-1]["seconds"] if self else 0.0
        self += [r | {"step": steps + r["step"], "seconds": seconds + r["seconds"], "stage": stage} for r in later]
        self.stopped, self.evaluations = later.stopped, self.evaluations + later.evaluations
        self.recoveries += later.recoveries

    def _to_state(self) -> dict[str, Any]:
        return {
            "records": list(self),
            "stopped": self.stopped,
            "evaluations": self.evaluations,
            "recoveries": self.recoveries,
        }


def joined(histories: list[History]) -> History:
    """Return one history for several outputs. It reports the first that did not converge."""
    if len(histories) == 1:
        return histories[0]
    records = (record | {"output": i} for i, history in enumerate(histories) for record in history)
    reasons = sorted((history.stopped for history in histories), key=lambda why: why in COMPLETE)
    return History(records, reasons[0], sum(h.evaluations for h in histories), sum(h.recoveries for h in histories))


def check_budget(max_iter: Any, max_time: Any, verbose: Any) -> None:
    """Refuse bad values of the options that every trainer takes."""
    if max_iter is not None:
        check_count("max_iter", max_iter, least=0)
    if max_time is not None:
        check_positive("max_time", max_time)
    if not isinstance(verbose, int):
        check_choice("verbose", verbose, ["auto", True, False])


class Run:
    """Counts steps and seconds against a budget, and reports them. Use it in a `with` block.

    Attributes:
        reserve: Seconds to keep back for work that follows training.
        stage: A label for the steps that come next.
    """

    def __init__(self, max_iter: int | None, max_time: float | None, verbose: Verbose, seed: int) -> None:
        check_budget(max_iter, max_time, verbose)
        self.max_iter, self.max_time, self.seed = max_iter, max_time, seed
        self.history, self.reserve, self.stage = History(), 0.0, "main"
        self._began = clock.now()
        self._bar = progress_bar(ranks.rank() == 0 and verbose, "Fitting", max_iter, "steps")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def resume(self, history: History, seconds: float, max_time: float | None) -> None:
        """Go on from an earlier run, with its budget."""
        self.history, self.max_time, self._began = history, max_time, clock.now() - seconds
        if self._bar is not None:
            self._bar.update(len(history))

    @property
    def seconds(self) -> float:
        """The time since the run began."""
        return clock.now() - self._began

    @property
    def seconds_left(self) -> float:
        """The time that may still go into training."""
        return math.inf if self.max_time is None else self.max_time - self.seconds - self.reserve

    def spent(self, step_seconds: float = 0.0) -> Stop | None:
        """Return the limit that a further step of this length would break, if any."""
        if self.max_iter is not None and len(self.history) >= self.max_iter:
            return "max_iter"
        return "max_time" if step_seconds >= self.seconds_left else None

    def record(self, loss: float) -> None:
        """Count one step."""
        self.history.append({"step": len(self.history) + 1, "seconds": self.seconds, "stage": self.stage, "loss": loss})
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            self._bar.update()


def progress_bar(verbose: Verbose, label: str, total: int | None, unit: str) -> tqdm | None:
    """Return a progress bar, if one is wanted. `"auto"` shows it for long work at a terminal or in a notebook."""
    if verbose != "auto":
        return tqdm(desc=label, total=total, unit=f" {unit}") if verbose else None
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(desc=label, total=total, unit=f" {unit}", delay=_QUIET_SECONDS, leave=False) if watched else None
