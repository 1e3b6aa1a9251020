"""Seeded fits of every family and solver, to show that a refactoring changes no result.

Record at one commit, and compare at another, on the same machine and with the same number of threads:

    python benchmarks/predictions.py record before.json
    python benchmarks/predictions.py compare before.json [words that choose cases]

Rounding differs between processors and grows over Adam's steps, which is why this is not a test.
"""

import json
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import dkgp
from dkgp import infinite, kernels

TOLERANCE = 1e-6
RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (6020, 3)) * [1, 10, 0.1]
Y = np.sin(2 * X[:, 0]) + np.sign(X[:, 1]) + 0.1 * RNG.normal(size=len(X))
GAPS = np.where(RNG.random(X.shape) < 0.1, np.nan, X)
IMAGES = RNG.normal(size=(140, 1, 8, 8)) + RNG.normal(size=(140, 1, 1, 1))
INK = IMAGES.mean((1, 2, 3))
WEIGHTS, NOISE = RNG.integers(1, 4, len(X)), RNG.uniform(0.005, 0.05, len(X))
PAIR, COUNTS, HIGH, THIRDS = np.c_[Y, Y**2], RNG.poisson(np.exp(Y)), Y > 0, np.digitize(Y, [-0.7, 0.7])


def seeded(network):
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        weight.data = 0.3 * torch.randn(weight.shape, generator=generator)
    return network


def mlp(outputs, trainable=True):
    return seeded(nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs))).requires_grad_(trainable)


def fit(model, y=Y, n=120, x=X, weights=False, noise=None, validation=False, again=None):
    """The fitted model and its test rows. `again` is how many more rows a warm start gets."""
    options = {"sample_weight": WEIGHTS[:n]} if weights else {}
    options |= {} if noise is None else {"noise_variance": noise * NOISE[:n]}
    options |= {"validation_data": (x[n : n + 30], y[n : n + 30])} if validation else {}
    model.fit(x[:n], y[:n], **options)
    if again is not None:
        model.set_params(warm_start=True).fit(x[: n + again], y[: n + again])
    return model, x[-20:]


def family_cases(name, regressor, classifier):
    """What every family is asked to do."""
    yield name, lambda: fit(regressor())
    yield f"{name}, weights and gaps", lambda: fit(regressor(), x=GAPS, weights=True)
    yield f"{name}, known noise", lambda: fit(regressor(), noise=1, validation=True)
    yield f"{name}, no noise", lambda: fit(regressor(), n=40, noise=0)
    yield f"{name}, two outputs, warm", lambda: fit(regressor(), PAIR, 60, again=40)
    yield f"{name}, warm on the same rows", lambda: fit(regressor(warm_start=True), n=40, again=0)
    yield f"{name}, warp", lambda: fit(regressor(warp="learned"), np.exp(Y), 60, validation=True)
    yield f"{name}, six rows", lambda: fit(regressor(), n=6)
    yield f"{name}, constant", lambda: fit(regressor(), 0 * Y + 2, 30)
    if classifier:
        yield f"{name}, two classes", lambda: fit(classifier(), HIGH, validation=True)
        yield f"{name}, three classes, warm", lambda: fit(classifier(), THIRDS, 80, again=40)


def cases():
    gp, few = dkgp.GPRegressor, {"max_iter": 12, "n_inducing": 16}
    yield from family_cases("exact", gp, None)
    yield from family_cases("sparse", partial(gp, n_inducing=30), None)
    yield from family_cases("iterative", partial(gp, inference="iterative", max_iter=12), None)
    yield from family_cases(
        "variational", partial(gp, inference="variational", **few), partial(dkgp.GPClassifier, **few)
    )
    yield "sparse, many rows", lambda: fit(gp(n_inducing=50, optimize=False, mean="linear"), n=6000)
    yield "sparse, chosen points", lambda: fit(gp(inference="sparse", max_iter=3), PAIR, 900)
    yield "sparse, given points", lambda: fit(gp(inducing_points=X[200:230]))
    yield "iterative, all rows", lambda: fit(gp(kernels.RBF(), inference="iterative", backend="tiles"), n=2500)
    yield "variational, defaults", lambda: fit(dkgp.GPClassifier(), HIGH, 100)
    yield "variational, minibatches", lambda: fit(gp(inference="variational", **few), n=1500)
    yield "exact, correlated, warm", lambda: fit(gp(correlated_outputs=True, max_iter=12), PAIR, 50, again=10)
    yield "sparse, correlated", lambda: fit(gp(correlated_outputs=True, inducing_points=X[:9], max_iter=5), PAIR, 50)

    dense = infinite.Dense(1.2, 0.3)
    wide = infinite.Sequential(infinite.Conv(3, 1, "same", 1.3, 0.2), infinite.ReLU(), infinite.GlobalAvgPool(), dense)
    yield "two-stage", lambda: fit(gp(kernels.NTK(wide), max_iter=8), INK, 60, IMAGES)
    yield "two-stage, classes", lambda: fit(dkgp.GPClassifier(kernels.NNGP(wide), max_iter=8), INK > 0, 60, IMAGES)

    deep, labels = partial(dkgp.DeepKernelRegressor, max_iter=40), partial(dkgp.DeepKernelClassifier, **few)
    yield from family_cases("deep", deep, labels)
    yield "deep, defaults", lambda: fit(dkgp.DeepKernelRegressor(), n=40, again=30)
    yield "deep, variational", lambda: fit(deep(n_inducing=12, kernel=kernels.RBF()), n=300)
    yield "deep, frozen", lambda: fit(deep(mlp(4, trainable=False)), PAIR)
    yield "deep, frozen, classes", lambda: fit(labels(mlp(4, trainable=False)), THIRDS)
    yield "deep, images", lambda: fit(labels(), INK > 0, 100, IMAGES)

    small = {"max_iter": 10, "n_inducing": 12, "n_draws": 4}
    process = partial(dkgp.DeepKernelProcessRegressor, **small)
    yield from family_cases("process", process, partial(dkgp.DeepKernelProcessClassifier, **small))
    yield "process, defaults", lambda: fit(process(max_iter=None, depth=2), n=12, again=4)
    yield "process, inverse Wishart", lambda: fit(process(prior="inverse_wishart", inference="variational"))
    yield "process, deep GP", lambda: fit(process(prior="gp", inducing_points=X[:10], batch_size=32))

    for name, make in ("variational", partial(gp, **few)), ("deep", partial(deep, **few)), ("process", process):
        for likelihood, y in ("student_t", Y), ("heteroscedastic", Y), ("poisson", COUNTS):
            yield f"{name}, {likelihood}", partial(fit, make(likelihood=likelihood), y)

    machine, labels = partial(dkgp.DeepKernelMachineRegressor, **few), partial(dkgp.DeepKernelMachineClassifier, **few)
    yield from family_cases("machine", machine, labels)
    yield "machine, defaults", lambda: fit(machine(max_iter=None, depth=2), n=40, again=0)
    yield "machine, fixed regularisation", lambda: fit(machine(regularization=0.1), again=60)
    yield "machine, NNGP", lambda: fit(machine(regularization=float("inf")))
    yield "machine, many rows", lambda: fit(machine(regularization=1), n=2100)
    yield "machine, resnet", lambda: fit(labels(architecture="resnet", depth=2, n_inducing=3), INK > 0, 60, IMAGES)

    laplace, labels = partial(dkgp.LaplaceRegressor, max_iter=70), partial(dkgp.LaplaceClassifier, max_iter=30)
    yield from family_cases("laplace", laplace, labels)
    yield "laplace, one trial", lambda: fit(laplace(), n=250)
    yield "laplace, network, warm", lambda: fit(laplace(mlp(2)), PAIR, again=60)
    yield "laplace, network, gaps", lambda: fit(laplace(standardize=False, max_iter=10), x=GAPS)
    yield "laplace, prefit", lambda: fit(labels(mlp(4), prefit=True), THIRDS)
    yield "laplace, functional", lambda: fit(laplace(mlp(1), structure="functional", n_inducing=20, noise_variance=0.1))
    yield "laplace, images", lambda: fit(labels(max_iter=5), INK > 0, 60, IMAGES)


def observe(case):
    """The predictions and the fitted numbers, and the facts that must stay as they are."""
    with warnings.catch_warnings(action="ignore"):
        model, x = case()
        dist = model.predict_dist(x)
    names = ["log_marginal_likelihood_value_", "noise_variance_", "lengthscales_", "n_iter_"]
    numbers = {"mean": dist.mean, "std": dist.std} | {name: getattr(model, name, 0) for name in names}
    attributes = sorted(key for key in dir(model) if key.endswith("_") and key[0] != "_" and hasattr(model, key))
    facts = {"attributes": attributes, "warnings": model.warnings_} | model.diagnostics_
    rounded = json.loads(json.dumps(facts, default=float), parse_float=lambda text: float(f"{float(text):.3g}"))
    return {"numbers": {name: np.ravel(value).tolist() for name, value in numbers.items()}, "facts": rounded}


def difference(now, before):
    """The largest change in any number, relative to its size where that is above 1."""
    pairs = ((np.nan_to_num(now[name]), np.nan_to_num(values)) for name, values in before.items())
    return max((np.abs(a - b) / np.maximum(1, np.abs(b))).max() for a, b in pairs)


def main(action, path, *words):
    chosen = ((name, case) for name, case in cases() if not words or any(word in name for word in words))
    if action == "record":
        Path(path).write_text(json.dumps({name: observe(case) for name, case in chosen}))
        return 0
    recorded, changes = json.loads(Path(path).read_text()), []
    for name, case in chosen:
        now, before = observe(case), recorded[name]
        now["facts"]["attributes"] = sorted({*now["facts"]["attributes"]} & {*before["facts"]["attributes"]})
        changes.append(change := difference(now["numbers"], before["numbers"]))
        facts = {
            key: (old, now["facts"].get(key)) for key, old in before["facts"].items() if old != now["facts"].get(key)
        }
        if change > TOLERANCE or facts:
            print(f"{name}: numbers differ by {change:.2g}", facts or "", flush=True)
    print(f"{len(changes)} cases; the largest difference is {max(changes):.2g}")
    return int(max(changes) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
