"""Writes the current format's example files: `python -m tests.saved.make`. Existing files are never replaced."""

import json
from pathlib import Path

import gpytorch
import numpy as np
from torch import nn

import dkgp
from dkgp import kernels
from dkgp.storage.file import FORMAT_VERSION
from tests.problems import blots, real_table, small_network

frame, y = real_table(rows=30)
every_kernel = (
    kernels.RBF(columns="price") * kernels.Periodic(365.0, columns="day", fixed="period")
    + kernels.RationalQuadratic(columns=["site", "treated"])
    + kernels.Linear(columns="concentration")
    + kernels.SpectralMixture(2, columns="day")
    + kernels.ArcCosine(columns=[0, 1])
    + kernels.DeepKernel(small_network(), kernels.Matern(1.5), columns=["price", "day"])
    + gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(), outputscale_prior=gpytorch.priors.GammaPrior(2.0, 2.0))
)
network = dkgp.models.residual_mlp(len(dkgp.GPRegressor().fit(frame[:24], y[:24]).encoded_columns_), 2, 4, 1)
examples = {
    "sparse": (dkgp.GPRegressor(n_inducing=12, max_iter=2), y),
    "iterative": (dkgp.GPRegressor(inference="iterative", max_iter=2), y),
    "student-t": (dkgp.GPRegressor(likelihood="student_t", n_inducing=12, max_iter=2), y),
    "heteroscedastic": (dkgp.GPRegressor(likelihood="heteroscedastic", n_inducing=12, max_iter=2), y),
    "poisson": (dkgp.GPRegressor(likelihood="poisson", n_inducing=12, max_iter=2), (y**2).round()),
    "correlated": (dkgp.GPRegressor(correlated_outputs=True, max_iter=2), np.column_stack([y, y**2])),
    "two-classes": (dkgp.GPClassifier(n_inducing=12, max_iter=2), y > np.median(y)),
    "four-classes": (dkgp.GPClassifier(n_inducing=12, max_iter=2), frame.site.to_numpy()),
    "deep": (dkgp.DeepKernelRegressor(network, max_iter=2), y),
    "deep-classes": (dkgp.DeepKernelClassifier(network, max_iter=2, n_inducing=6), frame.site.to_numpy()),
    "exact-two-outputs": (dkgp.GPRegressor(max_iter=2), np.column_stack([y, y**2])),
    "exact-every-kernel": (dkgp.GPRegressor(every_kernel, mean="linear", max_iter=2), y),
}
for name, (model, targets) in examples.items():
    path = Path(__file__).with_name(f"v{FORMAT_VERSION}-{name}.dkgp")
    if not path.exists():
        dkgp.save(model.fit(frame[:24], targets[:24]), path)
        dist = model.predict_dist(frame[24:])
        expected = {"predictions": [dist.mean.tolist(), dist.std.tolist()], "loss": model.history_.loss}
        path.with_suffix(".json").write_text(json.dumps(expected | {"y": targets[:24].tolist()}) + "\n")

path = Path(__file__).with_name("images") / f"v{FORMAT_VERSION}-deep.dkgp"
if not path.exists():
    images, ink = blots()
    path.parent.mkdir(exist_ok=True)
    model = dkgp.DeepKernelRegressor(
        nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten()), max_iter=20
    ).fit(images[:24], ink[:24])
    dkgp.save(model, path)
    path.with_suffix(".json").write_text(json.dumps(np.array(model.predict(images[24:], True)).tolist()) + "\n")
