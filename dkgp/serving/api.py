"""`export`: record a model's prediction, check the result, and write it."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp._state import locked
from dkgp._version import __version__
from dkgp._warnings import quietly
from dkgp.estimators.base import Estimator
from dkgp.estimators.classifier import Classifier
from dkgp.serving import blocks, check, graph, refusals
from dkgp.serving.columns import Inputs
from dkgp.serving.neighbors import with_fixed_neighbors
from dkgp.serving.probes import Probes
from dkgp.serving.quantiles import has_search, with_fixed_searches
from dkgp.storage.replacing import replace_file, writable


def export(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model as an ONNX file, which predicts from raw columns with no need of torch or dkgp.

    The file's input is `X` if the model was fitted to an array of numbers. Otherwise each column is an input `(n,)`
    under its own name: text for a category, and float64 for the rest, with vectors as `(n, length)`. Its outputs are
    a regressor's `mean` and `std`, or a classifier's `probabilities`. It is run in onnxruntime and compared with the
    model before it replaces any older file. This needs the extra `onnx`.

    Args:
        model: A fitted estimator. It is left unchanged.
        path: The file to write.

    Raises:
        ValueError: If the model cannot be exported. The message names the part, and the nearest model that can be.

    Example:
        >>> import numpy as np, onnxruntime, tempfile, dkgp
        >>> X = np.linspace(0, 6, 30)[:, None]
        >>> model = dkgp.GPRegressor().fit(X, np.sin(X[:, 0]))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     dkgp.export(model, f"{folder}/model.onnx")
        ...     session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
        >>> mean, std = session.run(["mean", "std"], {"X": np.array([[1.5]])})
        >>> mean.round(2).tolist()
        [1.0]
    """
    if not isinstance(model, Estimator):
        raise TypeError(
            f"model must be one of dkgp's estimators, not a {type(model).__name__}. Of a search, pass best_estimator_. "
            "A pipeline's other steps cannot be exported, so fit the estimator to the raw columns. In place of "
            "linearize, fit a Laplace estimator with prefit=True."
        )
    model._require_fit()
    target = _target(path)
    graph.onnx(), check.runtime()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        content = _checked_file(model)
    replace_file(target, content)


@locked
def _checked_file(model: Estimator) -> bytes:
    posterior, classifies = model.posterior_, isinstance(model, Classifier)
    refusals.check_parts(posterior)
    inputs = Inputs.of(model._encoder, posterior)
    probes = Probes(inputs, posterior._probe_inputs())
    fixed = with_fixed_searches(with_fixed_neighbors(posterior))

    def outputs(distribution: Any) -> Any:
        return [distribution.probs] if classifies else [distribution.mean, distribution.std]

    def predict(x: Tensor) -> list[Tensor]:
        return outputs(fixed._predict(x, False, False))

    with quietly():
        example = model.encode(probes.for_model(next(probes.groups())))
        whole = blocks.build(inputs, predict, example, ["probabilities"] if classifies else ["mean", "std"])
    content = whole.serialized(_metadata(model, inputs), producer_name="dkgp", producer_version=__version__)
    del whole

    def own(X: Any) -> np.ndarray:
        return np.stack(outputs(model.predict_dist(X)))

    def searched(X: Any) -> np.ndarray:
        return torch.stack(predict(model.encode(X))).cpu().numpy()

    check.check(content, probes, blocks.block_size(example), own, searched if has_search(posterior) else None)
    return content


def _metadata(model: Estimator, inputs: Inputs) -> dict[str, str]:
    """Return what a program needs to know beside the graph, with each value as JSON."""
    found: dict[str, Any] = {"estimator": type(model).__name__, "version": __version__, "columns": inputs.description()}
    if isinstance(model, Classifier):
        found["classes"] = model.classes_.tolist()
    else:
        label = model._record.target_label
        found["targets"] = vars(model).get("_target_names") or (None if label is None else [label])
    return {key: json.dumps(value, default=str) for key, value in found.items()}


def _target(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be the name of a file, not a {type(path).__name__}. Pass one like 'model.onnx'.")
    target = writable(path, "export")
    if target.suffix == ".dkgp":
        raise ValueError(f"path is {path}, which is how a saved model is named. Give it the ending '.onnx'.")
    return target
