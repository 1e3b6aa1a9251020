"""The networks of the Laplace benchmarks, and one fit and prediction by either library."""

import math
import time
import warnings
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dkgp.networks import Residual

BATCH = 250
# Each form's weights and structure, in dkgp's words and in laplace-torch's.
FORMS = {
    "kron": (("all", "kron"), ("all", "kron")),
    "diag": (("all", "diag"), ("all", "diag")),
    "last layer": (("last_layer", "kron"), ("last_layer", "kron")),
    "last layer, full": (("last_layer", "full"), ("last_layer", "full")),
    "functional": (("all", "functional"), ("all", "gp")),
    "full": (("all", "full"), ("all", "full")),
}


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in zip(widths, widths[1:], strict=False) for layer in (nn.Linear(*pair), nn.ReLU())]  # noqa: RUF007
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Sequential:
    """For images of 28 by 28. It has 26,698 weights."""
    features = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.ReLU()
    return nn.Sequential(*features, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))


def resnet18(classes: int) -> nn.Sequential:
    """He, Zhang, Ren & Sun 2016, for ImageNet's image size."""

    def convolution(before: int, after: int, size: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)]

    layers, before = [*convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for after in 64, 64, 128, 128, 256, 256, 512, 512:
        stride = 1 if after == before else 2
        main = nn.Sequential(*convolution(before, after, 3, stride), nn.ReLU(), *convolution(after, after, 3, 1))
        layers += [Residual(main, nn.Sequential(*convolution(before, after, 1, 2)) if stride > 1 else None), nn.ReLU()]
        before = after
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))


def problem(name: str, rows: int, queries: int) -> tuple[nn.Module, DataLoader, torch.Tensor]:
    torch.manual_seed(0)
    network = {"mlp": mlp(64, 190, 190, 10), "small mlp": mlp(64, 28, 30, 10), "cnn": cnn()}[name].eval()
    x = torch.randn(rows + queries, *((1, 28, 28) if name == "cnn" else (64,)))
    return network, DataLoader(TensorDataset(x[:rows], torch.randint(10, (rows,))), batch_size=BATCH), x[rows:]


def timed(side: str, name: str, form: str, rows: int, queries: int, predict: bool = True) -> tuple[float, float, Any]:
    """The seconds of a fit and of a prediction, and the first probabilities. The prior precision is 1."""
    network, loader, x = problem(name, rows, queries)
    weights, structure = FORMS[form][side != "dkgp"]
    began = time.perf_counter()
    if side == "dkgp":
        import dkgp

        post = dkgp.linearize(network, loader, "categorical", weights, structure, prior_precision=1.0)
        parts = (post(part).probs for part in [x])
    else:
        from laplace import Laplace

        warnings.simplefilter("ignore")
        peer = Laplace(
            network, "classification", weights, structure, **({"n_subset": rows} if structure == "gp" else {})
        )
        peer.fit(loader)
        parts = (peer(part) for part in x.split(50))  # it is slower in larger batches
    fitted = time.perf_counter()
    if not predict:
        return fitted - began, math.nan, None
    probs = torch.cat(list(parts))
    return fitted - began, time.perf_counter() - fitted, probs[:5].detach().double().numpy()
