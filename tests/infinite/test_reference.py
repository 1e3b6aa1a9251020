"""Values from neural-tangents 0.6.5. The first file's `conventions` define the layers.

`benchmarks/infinite_reference.py` writes the second.
"""

import json
from pathlib import Path

import pytest
import torch

from dkgp import infinite, kernels
from dkgp.infinite import evaluation

FIRST, MORE = (
    json.loads(Path(__file__).with_name(name).read_text())["cases"]
    for name in ("infinite_width.json", "more_layers.json")
)
CASES = FIRST + MORE
LAYERS = {name.lower(): getattr(infinite, name) for name in infinite.__all__}


def build(layers):
    def one(layer, **options):
        if layer == "concat":
            return infinite.Concat(*map(build, options.pop("branches")), **options)
        if layer == "residual":
            options = {key: build(branch) for key, branch in options.items()}
        return LAYERS[layer.replace("_", "")](
            **{"kernel_size" if key in ("filter", "window") else key: value for key, value in options.items()}
        )

    return infinite.Sequential(*(one(**layer) for layer in layers))


def inputs(values):
    x = torch.tensor(values, dtype=torch.float64)
    return x.movedim(-1, 1)


def check(got, expected, tolerance):
    expected = torch.tensor(expected, dtype=torch.float64)
    assert got.shape == expected.shape
    assert (got - expected).abs().max() <= tolerance * expected.abs().max()


def cases(kind):
    return pytest.mark.parametrize("case", [c for c in CASES if c["kind"] == kind], ids=lambda case: case["name"])


@cases("kernel")
@pytest.mark.parametrize(
    "limits", [[], ["_GRAPH_WORK"], ["_GRAPH_WORK", "_COMPILED_WORK"]], ids=["small", "large", "compiled"]
)
def test_kernels(case, limits, monkeypatch):
    for name in limits:
        monkeypatch.setattr(evaluation, name, 0)
    net, x1, x2 = build(case["layers"]), inputs(case["x1"]), inputs(case["x2"])
    for ending, other in ("11", None), ("12", x2):
        for name, got in zip(("nngp", "ntk"), net.kernels(x1, other), strict=True):
            check(got, case["expected"][f"{name}_{ending}"], case["tolerance"][name])


@cases("kernel")
@pytest.mark.parametrize("name", ["nngp", "ntk"])
def test_kernel_objects(case, name):
    x1, x2, tolerance = inputs(case["x1"]), inputs(case["x2"]), case["tolerance"][name]
    kernel = getattr(kernels, name.upper())(build(case["layers"]), x1.shape[1:])
    check(kernel(x1.flatten(1), x2.flatten(1)).to_dense(), case["expected"][f"{name}_12"], tolerance)
    diagonal = [row[i] for i, row in enumerate(case["expected"][f"{name}_11"])]
    check(kernel(x1.flatten(1), diag=True), diagonal, tolerance)


@cases("predict")
@pytest.mark.parametrize("kind", ["nngp", "ntk", "ntkgp"])
def test_predictions(case, kind):
    data = build(case["layers"]), case["x_train"], case["y_train"], case["x_test"]
    options = {key: case[key] for key in ("learning_rate", "diag_reg", "diag_reg_absolute")}
    together = infinite.predict_trained(*data, kind, [case["t"], torch.inf], **options)
    for i, (when, t) in enumerate({"t_finite": case["t"], "t_inf": None}.items()):
        alone = infinite.predict_trained(*data, kind, t, **options)
        for part, got, stacked in zip(("mean", "cov"), alone, together, strict=True):
            check(got, case["expected"][when][kind][part], case["tolerance"])
            check(stacked[i], case["expected"][when][kind][part], case["tolerance"])
