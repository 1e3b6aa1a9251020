"""What the estimators of the deep kernel processes and machines have in common."""

from collections.abc import Iterable
from typing import Any

from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.likelihoods import Likelihood
from dkgp.runtime import ranks
from dkgp.storage import digest
from dkgp.training import History


def in_order(rows: Dataset) -> Dataset:
    """The rows in one form, whatever their order, their copies, and the signs of their columns."""
    sign = rows.orientation()
    turned = rows._replace(x=rows.x * sign).canonical()
    return turned._replace(x=turned.x * sign)


def fingerprint(rows: Dataset) -> str:
    """A label by which a warm start knows that nothing has changed."""
    return "".join(ranks.gathered(digest(rows.tensors)))


def kind(likelihood: Likelihood) -> list[Any]:
    """What a warm start's likelihood must share with the earlier one."""
    return [type(likelihood).__name__, likelihood.n_latent, getattr(likelihood, "learned", None)]


def each(values: Iterable[Any]) -> Any:
    """The one output's value, or a list with one for each."""
    return items[0] if len(items := list(values)) == 1 else items


def warn_of_recoveries(history: History) -> None:
    """Say if training had to go back. If it gave up, `dkgp.train` has said so already."""
    if history.recoveries and history.stopped != "diverged":
        warn(
            f"Training went back to an earlier state {history.recoveries} time(s), because a factorisation failed or "
            "the loss was not finite. It went on with smaller steps; a lower learning_rate may fit better.",
            AccuracyWarning,
        )
