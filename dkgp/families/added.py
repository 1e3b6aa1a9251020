"""Whether a model has learned the rows that were added to it. Its layers are not trained on them, so it may not."""

from typing import Any, NamedTuple

import torch

from dkgp._warnings import warn
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning
from dkgp.posteriors.recorded import is_censoring
from dkgp.predictive import Posterior

# The misfit is a running mean over about this many of the latest rows. Fewer than the second are not judged.
_LATEST_ROWS, _FEWEST_ROWS = 128, 30
# A poor misfit: squared errors in noise variances, of which one row counts up to a limit; and excess log loss in nats.
_POOR_SQUARES, _LARGEST_SQUARE, _POOR_LOSS = 4.0, 25.0, 0.4


class Addition(NamedTuple):
    """What `partial_fit` has done.

    Attributes:
        posterior: The family's own posterior, which has taken the rows.
        rows: The rows, with targets `(k, c)`.
        n_rows: The number of rows that the model has seen, with these, if it is known.
        log_fit: The log evidence of the fit's own rows, or their log likelihood.
        layer: That posterior behind its exposure and censoring, if it has any. The rows are then as this takes them.
    """

    posterior: Posterior
    rows: Dataset
    n_rows: int | None
    log_fit: float
    layer: Posterior | None = None


def misfit(addition: Addition, added: float, labels: bool, diagnostics: dict[str, Any]) -> dict[str, Any]:
    """Return the diagnostics with `added_misfit`, and warn if that is above 1.

    Args:
        addition: The latest rows.
        added: How many rows have been added since the fit, with these.
        labels: Whether the targets are classes.
        diagnostics: Those from before.
    """
    count = len(addition.rows.x)
    rows = addition.rows.take(slice(None, None, 1 + count // _LATEST_ROWS))
    front = addition.posterior if addition.layer is None else addition.layer
    predicted, y = front(rows.x), rows.y.squeeze(1)
    if is_censoring(rows.noise):  # a mean on the right side of a bound has no error
        y = y.where(rows.noise.squeeze(1) * (predicted.mean - y) <= 0, predicted.mean)  # type: ignore[union-attr]
        rows = rows._replace(noise=None)
    if labels:
        usual = -addition.log_fit / max(1, (addition.n_rows or 0) - added)
        misfits = (-predicted.log_prob(y).clamp_min(-10) - usual) / _POOR_LOSS
    else:
        variance = predicted.variance
        noise = torch.maximum(variance - predicted.epistemic_variance, variance / _LARGEST_SQUARE).reshape(rows.y.shape)
        noise = (noise if rows.noise is None else noise.maximum(rows.noise)) / rows.weights.clamp_max(1)[:, None]
        squares = (y - predicted.mean).square().reshape(noise.shape) / noise
        misfits = squares.nan_to_num().clamp_max(_LARGEST_SQUARE) / _POOR_SQUARES
    share = count / max(count, min(added, _LATEST_ROWS))
    found = (1 - share) * diagnostics.get("added_misfit", 0.0) + share * misfits.mean().item()
    if found > 1 and added >= _FEWEST_ROWS:
        warn(
            "The model cannot fit the rows that were added, since partial_fit does not train its layers, and they may "
            "have spoiled its predictions elsewhere. Fit again on all rows, or use a GP estimator for such a stream.",
            AccuracyWarning,
        )
    return diagnostics | {"added_misfit": found}
