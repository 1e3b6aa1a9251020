"""The choice between a trained machine and its start, on rows that neither has seen."""

import copy

from torch import Tensor

from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.models.machines.final import FinalGP
from dkgp.models.machines.limit import LimitGP

AnyGP = FinalGP | LimitGP

# A machine has collapsed if it is worse than its start on held-out rows by this many nats a row and standard errors.
_COLLAPSE_NATS, _COLLAPSE_ERRORS = 0.1, 2.0


def calibrated(
    final: AnyGP, rival: AnyGP | None, contest: bool, training: Tensor, validation: Dataset | Tensor, held: Dataset
) -> tuple[AnyGP, Tensor]:
    """Return the machine's calibrated GP, or else its start's, and the log densities of the held-out rows.

    In a `contest` the machine must beat its start, the NNGP, by a standard error. Otherwise it must not have collapsed.
    """
    scores, shares = final.calibrate(training, validation), held.weights / held.weights.sum()
    if rival is None:
        return final, scores
    # An NNGP's own evidence sets its confidence better than these few rows could, so a copy is scored.
    gains = scores - (others := (copy.deepcopy(rival) if contest else rival).calibrate(training, validation))
    gain, error = shares @ gains, (shares.square() @ (gains - shares @ gains).square()).sqrt()
    if held.collect(bool(gain > (error if contest else -_COLLAPSE_NATS - _COLLAPSE_ERRORS * error)))[0]:
        return final, scores
    if not contest:
        warn(
            f"Training left the machine {-gain:.2f} nats a row worse than its start on held-out rows, so the start "
            "is kept. Lower learning_rate, or train for longer.",
            AccuracyWarning,
        )
    return rival, others
