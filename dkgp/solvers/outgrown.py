"""What becomes of a dense GP once `partial_fit` has given it too many rows, since its updates take time n²."""

from dataclasses import replace
from typing import Any

import torch

from dkgp.data import Dataset
from dkgp.posteriors import outputs_of
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.independent import with_outputs
from dkgp.posteriors.inducing import Inducing, choose_points
from dkgp.posteriors.process import prior_of
from dkgp.predictive import Posterior
from dkgp.solvers.dense import most_rows
from dkgp.solvers.svgp import SVGP

_MOST_POINTS = 768


def with_room(posterior: Posterior, diagnostics: dict[str, Any], count: int) -> tuple[Posterior, dict[str, Any]]:
    """Return a dense posterior and its diagnostics, moved to inducing points if `count` more rows are too many."""
    outputs: list[Any] = outputs_of(posterior)
    limit = 2 * most_rows(outputs[0]._likelihood)
    if outputs[0]._processes[0].size + count <= limit:
        return posterior, diagnostics
    each, sizes, shares = zip(*map(_on_points, outputs), strict=True)
    choice = {"inference": SVGP.name, "reason": f"partial_fit has taken the rows over {limit:,}"}
    report = {"solver": "natural gradients", "n_inducing": max(sizes), "unexplained": max(shares)}
    return with_outputs(posterior, each), diagnostics | choice | report


def _on_points(dense: Any) -> tuple[GPPosterior, int, float]:
    """Return the GP with the same sites on inducing points, their number, and the share that they leave unexplained."""
    processes, chosen = [], None
    for i, process in enumerate(dense._processes):
        prior, x = prior_of(process), process.points
        if chosen is None or i >= dense._likelihood.n_shown:  # the classes share a kernel
            rows = Dataset(x, process.y, torch.ones_like(process.y), None)
            chosen = choose_points(prior.kernel, rows, _MOST_POINTS, torch.Generator().manual_seed(0))
        processes.append(Inducing.unobserved(prior, *chosen).absorb(x, process.y, process.noise))
    first, x = processes[0], dense._processes[0].points
    share = first.unexplained(x).mean() / first.parent.moments(x)[1].mean()
    if trend := dense._trend:  # what the dense rows told of the mean
        told, design = dense._trended.response, trend.design(x)
        pull = first.features(x) @ (design / (dense._processes[0].noise + first.unexplained(x))[:, None])
        missed = pull - first.pull_of(trend.design(first.points))
        trend = replace(
            trend, information=trend.information + told.information, score=trend.score + told.score, missed=missed
        )
    return GPPosterior(processes, dense._likelihood, trend), len(first.points), share.item()
