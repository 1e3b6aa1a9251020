"""Values from laplace-torch 0.3, whose conventions are in the file."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dkgp

CASES = {case["name"]: case for case in json.loads(Path(__file__).with_name("laplace.json").read_text())["cases"]}


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def layer(spec):
    match spec["layer"]:
        case "linear":
            module = nn.Linear(spec["in_features"], spec["out_features"])
        case "conv2d":
            module = nn.Conv2d(
                *(spec[key] for key in ("in_channels", "out_channels", "kernel_size", "stride", "padding"))
            )
        case "avg_pool2d":
            return nn.AvgPool2d(spec["size"])
        case other:
            return {"tanh": nn.Tanh, "relu": nn.ReLU, "flatten": nn.Flatten}[other]()
    module.weight.data, module.bias.data = tensor(spec["weight"]), tensor(spec["bias"])
    return module


EXACT = [(name, other) for name in CASES if name.endswith("full") for other in ("functional", "lowrank", "auto")]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(("name", "structure"), [(name, case["structure"]) for name, case in CASES.items()] + EXACT)
def test_case(name, structure, batched, monkeypatch):
    case, regression = CASES[name], CASES[name]["likelihood"] == "regression"
    data = tensor(case["x_train"]), tensor(case["y_train"]) if regression else torch.tensor(case["y_train"])
    if batched:  # a row and an output at a time
        monkeypatch.setattr("dkgp.models.laplace.linearization._MOST_NUMBERS", 1)
    post = dkgp.linearize(
        nn.Sequential(*map(layer, case["layers"])),
        DataLoader(TensorDataset(*data), batch_size=5, shuffle=True) if batched else data,
        likelihood="gaussian" if regression else "categorical",
        weights=case["weights"],
        structure=structure,
        prior_precision=case["prior_precision"],
        noise_variance=case["sigma_noise"] ** 2 if regression else None,
    )
    x, expected = tensor(case["x_test"]), {key: tensor(value) for key, value in case["expected"].items()}
    expected["variance"] = expected["cov"].diagonal(dim1=1, dim2=2)
    del expected["log_det_posterior_precision"]  # the evidence holds it
    got = {
        "mean": post(x, latent=True).mean,
        "variance": post(x, latent=True).variance,
        "cov": post(x[:, None], joint=True, latent=True).covariance,
        "joint_cov": post(x, joint=True, latent=True).covariance,
        "probit_probs": None if regression else post(x).probs,
        "log_likelihood": post.log_likelihood,
        "log_marginal_likelihood": post.log_marginal_likelihood,
    }
    for key, value in expected.items():
        assert (got[key].reshape(value.shape) - value).abs().max() <= case["tolerance"] * value.abs().max(), key
