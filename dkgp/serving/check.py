"""Comparing a file, in onnxruntime, with the model's own predictions."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from dkgp._extras import require
from dkgp._warnings import quietly, warn
from dkgp.exceptions import AccuracyWarning
from dkgp.serving.probes import Probes
from dkgp.serving.refusals import refusal

Predict = Callable[[Any], np.ndarray]

TOLERANCE = 1e-5
# A file may also differ by this many times the model's own rounding error, with a warning, up to a limit.
_ROUNDINGS, _WORST = 10, 1e-2
_STEP = 1e-5
_SINGLE_ROWS = 8
_ONLY_FATAL = 4
_REMEDY = (
    "A kernel or network of your own must compute each row by itself, with torch operations and no random numbers. "
    "Otherwise refit with dkgp's own."
)


def runtime() -> Any:
    """Return the module `onnxruntime`."""
    return require("onnxruntime", "onnx", "dkgp.export")


def check(content: bytes, probes: Probes, block: int, predict: Predict, searched: Predict | None) -> None:
    """Refuse a file whose outputs are not the model's.

    Args:
        content: The file.
        probes: The rows to compare.
        block: How many rows the file takes at a time.
        predict: Maps the estimator's X to the outputs, stacked along a first axis.
        searched: The same with the file's search for quantiles, if it has one. Where the two disagree, the outputs rest
            on tails too thin for float64 to resolve, and the file is not held to either.
    """

    def model(rows: np.ndarray, function: Predict = predict) -> np.ndarray:
        with quietly():
            return function(probes.for_model(rows))

    groups = probes.groups()
    pairs = [(known := next(groups), model(known))]
    for group in groups:
        with suppress(ValueError, IndexError, RuntimeError):  # as a network of tokens refuses rows beyond its own
            pairs.append((group, model(group)))
    rows, wanted = np.concatenate([x for x, _ in pairs]), np.concatenate([y for _, y in pairs], 1)
    scale, drift = _scale(wanted, len(known)), 0.0
    if searched:
        other = model(rows, searched)
        drifts = np.array([_error(other[:, i], wanted[:, i], scale[:, i]) for i in range(len(rows))])
        if (steady := drifts < TOLERANCE / 10).any():
            rows, wanted, scale, drift = rows[steady], wanted[:, steady], scale[:, steady], drifts.max()
    everything = np.arange(len(rows))
    singles = np.linspace(0, len(rows) - 1, _SINGLE_ROWS).astype(int)[:, None]
    run = _runner(content)
    error = 0.0
    for batch in everything, everything[:0], everything[::-1][: block + 1], *singles:
        error = max(error, _error(run(probes.for_file(rows[batch])), wanted[:, batch], scale[:, batch]))
    if drift > TOLERANCE:
        warn(
            f"The file matches the model on {len(rows)} of the {len(drifts)} rows that were tried. On the others, "
            "which are usually outside the data, the warp stretches the mixture's tails so far that rounding decides "
            "its std. To avoid that, refit with warp=None, or use GPRegressor with the same warp.",
            AccuracyWarning,
        )
    if error <= TOLERANCE:
        return
    # Other batches show how far the model's own rounding reaches, and so does its roughness over tiny steps.
    again = [np.concatenate([model(row[None]) for row in rows], 1)]
    with suppress(ValueError, IndexError, RuntimeError):
        step = np.where(rows % 1 == 0, 0, _STEP * np.ptp(known, axis=0))
        again.append((model(rows - step) + model(rows + step)) / 2)
    rounding = max(_error(one, wanted, scale) for one in again)
    found = f"differs from the model's predictions by {error:.1g} of the targets' spread"
    if error > _ROUNDINGS * rounding:
        raise refusal(f"its file {found}, where {TOLERANCE:g} is allowed", _REMEDY)
    steadier = "Refit with a larger noise_variance, or a network with dtype=torch.float64."
    if error > _WORST:
        raise refusal(f"its file {found}, and they themselves change by {rounding:.1g} with the batch", steadier)
    warn(f"The file {found}, since rounding alone moves those by {rounding:.1g}. {steadier}", AccuracyWarning)


def _runner(content: bytes) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
    options = runtime().SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _ONLY_FATAL, torch.get_num_threads()

    def guarded(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # onnxruntime's errors have no other base
            raise refusal(f"onnxruntime cannot run its file ({str(error)[:300]})", _REMEDY) from error

    session = guarded(runtime().InferenceSession, content, options, ["CPUExecutionProvider"])
    return lambda feed: np.stack(guarded(session.run, None, feed))


def _scale(wanted: np.ndarray, known: int) -> np.ndarray:
    """Return the unit of each error: 1 for a probability, and otherwise the targets' spread.

    The spread is estimated from the first rows, which are `known` to be within the data. A prediction that is further
    than that from the usual one is judged by its own distance.
    """
    if len(wanted) == 1:
        return np.ones_like(wanted)
    mean, std = np.nan_to_num(wanted, posinf=0, neginf=0)
    spread = np.hypot(mean[:known].std(0), np.median(std[:known], axis=0))
    distance = np.maximum(np.abs(mean - np.median(mean[:known], axis=0)), std)
    return np.maximum(np.maximum(spread, distance), 1e-9 * np.abs(mean) + 1e-300)[None]


def _error(found: np.ndarray, wanted: np.ndarray, scale: np.ndarray) -> float:
    if found.shape != wanted.shape:
        return np.inf
    with np.errstate(all="ignore"):
        errors = np.abs(found - wanted) / scale
    same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    return float(np.nan_to_num(np.where(same, 0, errors), nan=np.inf, posinf=np.inf).max(initial=0))
