"""Plots of how a model trained, and of what its layers learned."""

from typing import Any

import numpy as np
import torch

from dkgp import linalg
from dkgp.plot import canvas
from dkgp.plot.models import Output, fitted
from dkgp.training import History


def history(model: Any, *, ax: Any = None) -> Any:
    """Draw the loss at each step, for each stage of training. Validation losses get a second scale.

    A GP tries a few starting values, as `start 1` and so on, before its `main` search.

    Args:
        model: A fitted estimator, or the result of `dkgp.train`.
        ax: The matplotlib axes to draw on. By default a new figure's.

    Returns:
        The axes.
    """
    canvas.pyplot()
    records = model if isinstance(model, History) else fitted(model, None)[0].history_
    ax = canvas.single(ax)
    stages: dict[str, list[dict[str, Any]]] = {}
    for record in records:
        name = record["stage"] + (f", output {record['output']}" if "output" in record else "")
        stages.setdefault(name, []).append(record)
    for name, own in stages.items():
        steps, losses = (np.array([record[key] for record in own]) for key in ("step", "loss"))
        window = len(own) // 50
        (line,) = ax.plot(steps, losses, alpha=0.25 if window > 1 else 1, label=None if window > 1 else name)
        if window > 1:  # a minibatch's loss is noisy
            smooth = (np.convolve(one, np.ones(window) / window, "valid") for one in (steps, losses))
            ax.plot(*smooth, color=line.get_color(), label=name)
    if scored := [(record["step"], record["validation_loss"]) for record in records if "validation_loss" in record]:
        twin = canvas.label(ax.twinx(), y="held-out loss")
        twin.plot(*zip(*scored, strict=True), "k.", markersize=4)
        ax.plot([], [], "k.", markersize=4, label="held-out")
    ax.xaxis.get_major_locator().set_params(integer=True)
    return canvas.label(ax, "step", "loss", f"stopped: {records.stopped}" if records else "no steps were taken", True)


def gram_matrices(model: Any, X: Any, y: Any = None, *, output: Any = 0, ax: Any = None) -> Any:
    """Draw each hidden layer's Gram matrix, centred and scaled to correlations.

    A deep kernel process's are averaged over its draws. A model with no such layers gets one panel, for its kernel.

    Args:
        model: A fitted estimator.
        X: A few hundred rows at most.
        y: Labels or targets by which to sort the rows, so that classes show as blocks.
        output: Which output to show, by name or position, if there are several.
        ax: Matplotlib axes, one for each panel. By default a new figure's.

    Returns:
        An array of axes, one for each layer.
    """
    model, X = fitted(model, X)
    shown, x, several = Output(model, output), model.encode(X), bool(model.posterior_.output_shape)
    if y is not None and len(y) != len(x):
        raise ValueError(f"X has {len(x)} rows, but y has {len(y)}. Give one value for each row.")
    # A picture and its resampling hold several copies of each matrix.
    what = f"Drawing Gram matrices of {len(x):,} rows"
    linalg.require_memory(40 * len(x) ** 2, torch.device("cpu"), what, "Pass a few hundred rows of X.")
    grams = model.gram_matrices(X) if hasattr(model, "gram_matrices") else np.zeros((1, 0) if several else 0)
    grams = grams[min(shown.index, len(grams) - 1)] if several else grams
    grams = grams.mean(1) if grams.ndim == 4 else grams
    titles = [f"layer {i + 1}" for i in range(len(grams))] or ["kernel"]
    if not len(grams):
        kernel: Any = model.kernel_[shown.index] if isinstance(model.kernel_, list) else model.kernel_
        kernel = getattr(kernel, "base", kernel) if hasattr(model, "output_correlation_") else kernel
        grams = [kernel(x.flatten(1).double()).to_dense().detach().cpu().numpy()]
    keys = np.arange(len(x)) if y is None else np.asarray(y)
    order = np.argsort(shown.of(keys) if keys.ndim > 1 else keys, kind="stable")
    axes = canvas.panels(ax, len(grams), (2.8, 2.6))
    for panel, gram, title in zip(axes, grams, titles, strict=True):
        gram = gram - gram.mean(0) - gram.mean(1, keepdims=True) + gram.mean()
        lengths = np.sqrt(np.maximum(gram.diagonal(), 1e-300))
        image = panel.imshow((gram / lengths / lengths[:, None])[np.ix_(order, order)], cmap="RdBu_r", vmin=-1, vmax=1)
        panel.set(xticks=[], yticks=[])
        canvas.label(panel, "rows" if y is None else f"rows, sorted by {shown.name}", title=title)
    axes[0].figure.colorbar(image, ax=list(axes), label="correlation")
    return axes
