"""Every kind of model that is served matches `predict`, in a process that cannot import torch."""

import pickle
import subprocess
import sys
import warnings

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import dkgp
from dkgp import GPClassifier, GPRegressor, infinite, kernels
from dkgp._warnings import quietly
from dkgp.exceptions import AccuracyWarning
from dkgp.posteriors import Mixture
from dkgp.posteriors.tails import Tailed
from dkgp.serving import export
from tests.serving import runtime

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.uniform(-2, 2, (60, 3)), RANDOM.uniform(-2.5, 2.5, (150, 3))
MANY = RANDOM.uniform(-2, 2, (400, 3))
IMAGES, NEW_IMAGES = RANDOM.random((40, 1, 8, 8), dtype=np.float32), RANDOM.random((150, 1, 8, 8), dtype=np.float32)
BRIGHTNESS = IMAGES[:, 0, :4].mean((1, 2))


def curve(rows, noise=0.1):
    return np.sin(2 * rows[:, 0]) + rows[:, 1] ** 2 / 2 + noise * np.random.default_rng(1).normal(size=len(rows))


def table(rows, levels):
    frame = pd.DataFrame(rows, columns=["a", "b", "c"]).assign(kind=RANDOM.choice(levels, len(rows)))
    frame.loc[::7, "b"] = np.nan
    return frame


def with_codes(rows):
    return np.column_stack([rows, RANDOM.integers(1, 4, len(rows))])


Y = curve(X)
POSITIVE, TWO, THREE = np.exp(Y / 2), Y > 0.7, np.array(["low", "mid", "top"])[np.digitize(Y, [0.2, 1.2])]
COUNTS, BOTH = RANDOM.poisson(3 * POSITIVE), np.column_stack([Y, 1000 * curve(X[:, ::-1])])
ARRAYS, PICTURES = (X, NEW), (IMAGES, NEW_IMAGES)
TABLES = table(X, ["u", "v w", "é", None]), table(NEW, ["u", "v w", "é", None, "new"])
CODED = with_codes(X), with_codes(NEW)
TOKENS = RANDOM.integers(5, size=(60, 4)), RANDOM.integers(5, size=(150, 4))
FEW = {"max_iter": 8, "random_state": 0}


def mlp(outputs):
    first = nn.Linear(3, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 8), nn.LayerNorm(8), nn.ELU(inplace=True)
    return nn.Sequential(*first, nn.Dropout(0.1), nn.Linear(8, outputs))


def cnn(outputs):
    first = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(16, outputs))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, tokens):
        return self.layer(self.embedding(tokens)).mean(1)


class Cauchy(kernels.Kernel):
    lengthscale, variance = kernels.Hyperparameter(per_column=True), kernels.Hyperparameter()

    def covariance(self, x1, x2, diag):
        if not diag:
            x1, x2 = x1[..., :, None, :], x2[..., None, :, :]
        return self.variance / (1 + ((x1 - x2) / self.lengthscale).square().sum(-1))


def own_kernels():
    season = kernels.Periodic(columns=0) * kernels.RBF(columns=[1]) + kernels.Linear() + kernels.Matern(0.5)
    network = infinite.Sequential(infinite.Dense(), infinite.ReLU(), infinite.Dense())
    others = kernels.RationalQuadratic() + kernels.SpectralMixture(2) + kernels.ArcCosine() + kernels.NTK(network)
    return season + others + kernels.Geographic(latitude=0, longitude=1) + kernels.Additive() + Cauchy()


def gpytorch_kernels():
    k = gpytorch.kernels
    smooth = k.ScaleKernel(k.RBFKernel(ard_num_dims=3)) + k.MaternKernel(1.5) + k.LinearKernel()
    return smooth + k.PeriodicKernel(active_dims=[0]) * k.RQKernel() + k.PolynomialKernel(2)


def gp(*kernel, **options):
    return lambda: GPRegressor(*kernel, **FEW | options)


def reloaded(model, folder):
    dkgp.save(model, folder / "model.dkgp")
    return dkgp.load(folder / "model.dkgp")


def mixed(model, _):
    other = GPRegressor(kernels.Matern(0.5), hyperparameters="point", **FEW).fit(X, np.log(POSITIVE))
    model.posterior_ = model.posterior_.around(Mixture([model.posterior_.inner, other.posterior_], [0.7, 0.3]))
    return model


def calibrated(y):
    return lambda model, _: dkgp.conformalize(dkgp.calibrate(model, MANY[:50], y[:50]), MANY[50:99], y[50:99])


# For each: the estimator, its rows and new ones, the targets, and anything to do after the fit.
KINDS = {
    "default": (GPRegressor, TABLES, Y),
    "averaged": (gp(hyperparameters="averaged", mean="linear"), ARRAYS, Y, reloaded),
    "noise-free": (lambda: GPRegressor(kernels.RBF()), (MANY, NEW), curve(MANY, noise=0)),
    "large offsets": (GPRegressor, (X * 1e3 + 1e9, NEW * 1e3 + 1e9), Y / 1e3 + 1e4),
    "outputs": (gp(), ARRAYS, BOTH),
    "correlated": (gp(correlated_outputs=True), ARRAYS, BOTH),
    "sparse": (gp(inference="sparse", n_inducing=20), ARRAYS, Y, lambda m, _: m.partial_fit(MANY[:9], Y[:9])),
    "variational": (gp(inference="variational", n_inducing=20), TABLES, Y),
    "neighbours": (gp(inference="vecchia", n_neighbors=10, mean="linear"), TABLES, Y),
    "neighbours on a grid": (gp(inference="vecchia", n_neighbors=8, n_inducing=9), (X.round(), NEW.round()), Y),
    "calibrated": (gp(), ARRAYS, Y, calibrated(curve(MANY))),
    "censored": (gp(), ARRAYS, Y, lambda model, _: model.fit(X, Y.clip(max=2), censored=Y > 2)),
    **{warp: (gp(warp=warp), ARRAYS, POSITIVE) for warp in ("log", "learned", "asinh")},
    **{name: (gp(likelihood=name), ARRAYS, POSITIVE) for name in ("student_t", "heteroscedastic", "gamma", "tweedie")},
    "beta": (gp(likelihood="beta"), ARRAYS, 1 / (1 + POSITIVE)),
    "negative binomial": (gp(likelihood="negative_binomial"), ARRAYS, COUNTS),
    "exposure": (gp(likelihood="poisson", exposure=3), CODED, COUNTS),
    "binomial": (gp(likelihood="binomial", exposure=3), CODED, np.minimum(COUNTS // 3, CODED[0][:, 3])),
    "fidelity": (gp(fidelity=3, hyperparameters="point"), CODED, Y),
    "gradients": (gp(), ARRAYS, Y, lambda model, _: model.fit(X[:20], Y[:20], gradients={1: X[:20, 1]})),
    "output_rank": (gp(output_rank=2), ARRAYS, np.sin(np.outer(Y, range(1, 21)) / 9)),
    "monotonic": (gp(monotonic={2: 1}), ARRAYS, Y),
    "groups": (gp(kernels.RBF() + kernels.Group(3), inference="exact"), CODED, Y),
    "own kernels": (lambda: GPRegressor(own_kernels(), max_iter=2, hyperparameters="point"), ARRAYS, Y),
    "GPyTorch's kernels": (lambda: GPRegressor(gpytorch_kernels(), max_iter=2, hyperparameters="point"), ARRAYS, Y),
    "two classes": (GPClassifier, ARRAYS, TWO, calibrated(curve(MANY) > 0.7)),
    "three classes": (lambda: GPClassifier(class_weight="balanced", **FEW), TABLES, THREE),
    "ordered": (lambda: GPClassifier(ordered=["low", "mid", "top"], inference="variational", **FEW), ARRAYS, THREE),
    "deep": (lambda: dkgp.DeepKernelRegressor(**FEW), TABLES, Y),
    "deep mlp": (lambda: dkgp.DeepKernelClassifier(mlp(3), **FEW), ARRAYS, THREE),
    "deep cnn": (lambda: dkgp.DeepKernelRegressor(cnn(3), **FEW), PICTURES, BRIGHTNESS),
    "deep tokens": (lambda: dkgp.DeepKernelRegressor(Attending(), **FEW), TOKENS, Y),
    "machine": (lambda: dkgp.DeepKernelMachineRegressor(**FEW), TABLES, Y),
    "machine classes": (lambda: dkgp.DeepKernelMachineClassifier(**FEW), PICTURES, BRIGHTNESS > 0.5),
    "laplace": (lambda: dkgp.LaplaceRegressor(**FEW), TABLES, BOTH),
    "laplace classes": (lambda: dkgp.LaplaceClassifier(structure="kron", **FEW), ARRAYS, THREE),
    "laplace cnn": (lambda: dkgp.LaplaceClassifier(cnn(2), **FEW), PICTURES, BRIGHTNESS > 0.5),
    "last layer": (lambda: dkgp.LaplaceRegressor(mlp(1), weights="last_layer", **FEW), ARRAYS, Y),
    "auto": (lambda: dkgp.AutoGPRegressor(**FEW), TABLES, Y),
    "warped mixture": (gp(warp="log", hyperparameters="point"), ARRAYS, POSITIVE, mixed),
    "auto classes": (lambda: dkgp.AutoGPClassifier(**FEW), ARRAYS, TWO),
}
# Sizes around those of whole blocks, and of the rows that go one by one.
BATCHES = [np.arange(7, 7 + size) % 150 for size in (0, 1, 2, 9, 64, 72, 73, 2000)]


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """Each kind's largest error, as a share of the targets' spread; or what its export raised."""
    folder, wanted, found = tmp_path_factory.mktemp("served"), {}, {}
    for i, (name, (make, (rows, new), y, *steps)) in enumerate(KINDS.items()):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            model = make().fit(rows, y)
            for step in steps:
                model = step(model, folder)
        try:
            export(model, folder / f"{i}.onnx")
        except Exception as error:
            found[name] = error
            continue
        (folder / f"{i}.job").write_bytes(pickle.dumps((runtime.feed_of(new), BATCHES)))
        with quietly():
            wanted[name] = i, runtime.predicted(model, new), 1 if hasattr(model, "classes_") else y.std(0)
    subprocess.run([sys.executable, runtime.__file__, folder], check=True)
    for name, (i, outputs, spread) in wanted.items():
        pairs = list(zip(pickle.loads((folder / f"{i}.out").read_bytes()), BATCHES, strict=True))
        assert [one.shape for one, _ in pairs] == [outputs[:, batch].shape for _, batch in pairs], name
        found[name] = np.max([(np.abs(one - outputs[:, batch]) / spread).max(initial=0) for one, batch in pairs])
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_the_file_matches_predict_at_every_batch_size(errors, kind):
    if isinstance(errors[kind], Exception):
        raise errors[kind]
    assert errors[kind] <= 1e-5


def test_a_warp_in_front_of_heavy_tails_is_announced(tmp_path):
    with quietly():
        model = GPRegressor(warp="log", hyperparameters="point", **FEW).fit(X, POSITIVE)
    inner = model.posterior_.inner
    heavy = Tailed(inner, torch.tensor([1, 0.5, 0], dtype=torch.float64))
    model.posterior_ = model.posterior_.around(Mixture([inner, heavy], [0.5, 0.5]))
    with pytest.warns(AccuracyWarning, match="rounding decides its std"):
        export(model, path := tmp_path / "model.onnx")
    np.testing.assert_allclose(runtime.run(path, {"X": X})[0], model.predict(X), atol=1e-5 * POSITIVE.std())
