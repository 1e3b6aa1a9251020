"""What cannot be exported, by name, and the nearest model that can."""

from collections.abc import Iterator
from typing import Any

import gpytorch
import torch

from dkgp.infinite import Dropout
from dkgp.likelihoods import Likelihood
from dkgp.models.deep.posterior import DeepPosterior
from dkgp.models.laplace.posterior import LaplacePosterior
from dkgp.models.machines.kernel import InducingFeatures
from dkgp.models.processes.posterior import ProcessPosterior
from dkgp.posteriors.effects import Effects
from dkgp.posteriors.iterative import Iterative
from dkgp.posteriors.neighbors import Neighbors
from dkgp.predictive import Posterior

_ANOTHER_SOLVER = "Fit a GP with inference='exact', or for many rows with inference='sparse' or 'variational'."
# Parts that are never served: what each is, and what to do.
_REFUSED: dict[type, tuple[str, str]] = {
    ProcessPosterior: (
        "is a deep kernel process, whose predictions draw random numbers",
        "The nearest models that can be exported are DeepKernelMachineRegressor and DeepKernelMachineClassifier.",
    ),
    Iterative: ("has inference='iterative', which solves a system for each prediction", _ANOTHER_SOLVER),
    InducingFeatures: (
        "is a machine with architecture='resnet'",
        "Refit with architecture='dense', or use a deep kernel estimator with a convolutional network.",
    ),
    Effects: ("has inference='mixed', which looks up each row's groups", _ANOTHER_SOLVER),
}
# What to do about code that cannot be translated, by the first of these classes that it runs within.
_REMEDIES: dict[type, str] = {
    Dropout: "Refit without infinite.Dropout, and let the model fit its noise.",
    gpytorch.means.Mean: "Refit with mean='constant' or mean='linear'.",
    Likelihood: "Refit with one of dkgp's own likelihoods, such as 'gaussian'.",
    gpytorch.kernels.Kernel: "Refit with another kernel, such as kernels.Matern().",
    torch.nn.Module: "Refit with a network of ordinary layers, such as Linear, Conv2d, LayerNorm and ReLU.",
    LaplacePosterior: "Refit with weights='last_layer'.",
    Posterior: "The nearest models that can be exported are GPRegressor and GPClassifier.",
}
_PARTS = "inner", "members", "outputs", "_processes", "parent"


def parts_of(thing: Any) -> Iterator[Any]:
    """Yield a posterior, and the posteriors, processes and networks behind it."""
    yield thing
    if isinstance(thing, DeepPosterior):
        yield from thing._kernel.modules()
    for name in _PARTS:
        found = vars(thing).get(name, ())
        for part in found if isinstance(found, list | tuple) else [found]:
            yield from parts_of(part)


def refusal(problem: str, remedy: str) -> ValueError:
    """Return the error for a model that cannot be exported. `problem` completes a sentence about it."""
    return ValueError(f"model cannot be exported: {problem}. {remedy}")


def check_parts(posterior: Posterior) -> None:
    """Refuse a posterior that has a part which is never served."""
    for part in parts_of(posterior):
        for kind, (problem, remedy) in _REFUSED.items():
            if isinstance(part, kind):
                raise refusal(f"it {problem}", remedy)
        if isinstance(getattr(part, "parent", None), Neighbors):
            raise refusal("it has inference='vecchia', and a few rows from partial_fit", "Fit it again on all rows.")
        if isinstance(part, LaplacePosterior) and getattr(part._head, "link", None) == "sample":
            raise refusal(
                "it has link='sample', whose draws need a different factorisation for each row",
                "Refit with link='probit'.",
            )


def untranslatable(callers: list[Any], problem: str) -> ValueError:
    """Return the error for code that has a `problem`, given the objects whose methods are running, innermost first."""
    for caller in callers:
        for kind, remedy in _REMEDIES.items():
            if isinstance(caller, kind):
                return refusal(f"its {type(caller).__name__} {problem}", remedy)
    return refusal(f"it {problem}", _REMEDIES[Posterior])
