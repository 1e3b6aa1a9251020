"""A GP estimator's leave-one-out predictions, and the rows that it keeps for them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.data.kept import KeptRows
from dkgp.families.gp import exact_outputs
from dkgp.posteriors import bare, layers, outputs_of
from dkgp.posteriors.correlated import CorrelatedOutputs
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.lowered import Lowered
from dkgp.posteriors.recorded import recorded_layer
from dkgp.predictive import GaussianPredictive, Posterior, Predictive
from dkgp.predictive.independent import Stacked, stack_outputs


def rows_after_fit(fitted: dict[str, Any], data: Dataset) -> KeptRows | None:
    """Return what to keep of the rows of a fit, whose targets are behind any warp. An exact GP has them already."""
    posterior = fitted["posterior_"]
    if data.n_shards > 1 or exact_outputs(posterior, fitted["diagnostics_"]) or not _is_served(posterior):
        return None
    return KeptRows.of(data)


def rows_after_adding(before: Mapping[str, Any], after: dict[str, Any], rows: Dataset) -> KeptRows | None:
    """Return what to keep once rows behind any warp have been added, given the attributes before and after."""
    kept = before["_record"].rows
    if kept is None and not exact_outputs(after["posterior_"], after["diagnostics_"]):
        kept = _rows_of_exact(before)
    return kept and kept.plus(rows)


def before_censored(own: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's attributes, with kept rows that censored ones can join: those have no noise variances."""
    if recorded_layer(own["posterior_"]) or (kept := own["_record"].rows or _rows_of_exact(own)) is None:
        return dict(own)
    rows = kept.whole()
    if rows.noise is not None:
        usual = torch.stack([output._likelihood.noise(rows.x) for output in outputs_of(own["posterior_"])], 1)
        if not (rows.noise.isnan() | rows.noise.isclose(usual, atol=0)).all():
            raise ValueError(
                "censored cannot be combined with a noise_variance for each row, which earlier rows had. Drop one."
            )
    kept = KeptRows((rows._replace(noise=None),), kept.fitted)
    return {**own, "_record": replace(own["_record"], rows=kept)}


def _rows_of_exact(own: Mapping[str, Any]) -> KeptRows | None:
    """Return the rows that a model's posterior holds itself, if it is exact."""
    if not (each := [output._rows for output in exact_outputs(own["posterior_"], own["diagnostics_"])]):
        return None
    columns = {name: torch.stack([getattr(one, name) for one in each], 1) for name in ("y", "noise")}
    return KeptRows.of(each[0]._replace(**columns))


@torch.no_grad()
def predictions(estimator: Any, latent: bool) -> Predictive[Tensor]:
    """Return the distribution at each training row, given all the others."""
    estimator._require_fit()
    own = dict(vars(estimator))  # another thread may be adding rows
    posterior = own["posterior_"]
    lowered = [output for output in outputs_of(posterior) if isinstance(output, Lowered)]
    exact = lowered or exact_outputs(posterior, own["diagnostics_"])
    parts: list[Any] = [output.leave_one_out(latent) for output in exact]
    if not parts:
        kept = _kept_rows(own)
        rows = kept.whole()
        for i, output in enumerate(outputs_of(posterior)):
            parts.append(output.left_out(*rows.output(i), latent, fitted=kept.fitted))
    join = stack_outputs if all(isinstance(part, GaussianPredictive) for part in parts) else Stacked
    result = parts[0] if len(parts) == 1 else join(parts, False)
    for layer in reversed(layers(posterior)):
        result = layer.changed(result, latent)
    return result


def _is_served(posterior: Posterior) -> bool:
    return all(isinstance(output, GPPosterior) for output in outputs_of(posterior))


def _kept_rows(own: dict[str, Any]) -> KeptRows:
    """Return the rows, or say why there are none."""
    if isinstance(bare(own["posterior_"]), CorrelatedOutputs):
        raise ValueError("leave_one_out needs independent outputs. Unset correlated_outputs, or use held-out rows.")
    if not _is_served(own["posterior_"]):
        raise ValueError(
            f"leave_one_out cannot take rows out of the {type(outputs_of(own['posterior_'])[0]).__name__} that "
            f"inference={own['inference']!r} gave. Use held-out rows, or a solver that ends in one of dkgp's own."
        )
    if (kept := own["_record"].rows) is not None:
        return kept
    if own["distributed"]:
        raise ValueError(
            "leave_one_out needs all the training rows, but with distributed=True they stayed on their own ranks. "
            "Use held-out rows, or refit in one process."
        )
    raise ValueError(
        "leave_one_out needs the training rows, but this model comes from a file of dkgp 0.3 or earlier, which lacks "
        "them. Refit it."
    )
