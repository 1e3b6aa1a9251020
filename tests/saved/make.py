"""Writes the current format's example files: `python -m tests.saved.make`. Existing files are never replaced."""

import json
from pathlib import Path

import gpytorch
import numpy as np
import torch
from torch import nn

import dkgp
from dkgp import infinite, kernels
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
dense = infinite.Dense(1.2, 0.3)
activations = [infinite.LeakyReLU(0.2), infinite.Abs(), infinite.Erf(), infinite.GELU(), infinite.Sin(1.1, 0.9, 0.3)]
activations += [infinite.Tanh(), infinite.SiLU(32), infinite.Activation(nn.Softplus())]
wide = infinite.Sequential(
    dense, *(infinite.Residual([infinite.LayerNorm(), one, dense]) for one in activations), dense
)
shallow = infinite.Sequential(infinite.Dense(), infinite.ReLU(), infinite.Dense())
finite = wide.finite(network[0].in_features, 2, generator=torch.Generator().manual_seed(0))
network_kernels = kernels.NNGP(wide, column_scales=True) + kernels.NTK(shallow, columns=["price", "day"])
head = dkgp.models.residual_mlp(network[0].in_features, 1, 4, 1).double()
tiny = {"n_inducing": 5, "n_draws": 2, "max_iter": 2}
examples = {
    "network-kernels": (dkgp.GPRegressor(network_kernels + kernels.EmpiricalNTK(finite), max_iter=1), y),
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
    "wishart": (dkgp.DeepKernelProcessRegressor(n_inducing=5, width=7, n_draws=2, max_iter=2), y),
    "inverse-wishart": (dkgp.DeepKernelProcessRegressor(prior="inverse_wishart", inference="variational", **tiny), y),
    "deep-gp-classes": (dkgp.DeepKernelProcessClassifier(prior="gp", width=2, **tiny), frame.site.to_numpy()),
    "machine": (dkgp.DeepKernelMachineRegressor(n_inducing=5, regularization=[1, 0.1], max_iter=2), y),
    "machine-classes": (
        dkgp.DeepKernelMachineClassifier(n_inducing=5, regularization=1, stochastic=True, max_iter=2),
        y > np.median(y),
    ),
    "laplace": (dkgp.LaplaceRegressor(head, max_iter=2), y),
    "laplace-inducing": (dkgp.LaplaceRegressor(head, structure="functional", n_inducing=15, max_iter=2), y),
    "laplace-classes": (dkgp.LaplaceClassifier(head, structure="kron", max_iter=2), y > np.median(y)),
    "laplace-full": (dkgp.LaplaceRegressor(head, weights="last_layer", max_iter=2), y),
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

for name, model, targets in [
    ("repaired", dkgp.GPRegressor(warp="learned", max_iter=2), np.exp(y)),
    ("repaired-classes", dkgp.GPClassifier(n_inducing=12, max_iter=2), frame.site.to_numpy()),
]:
    path = Path(__file__).with_name("repairs") / f"v{FORMAT_VERSION}-{name}.dkgp"
    if not path.exists():
        mended = dkgp.calibrate(model.fit(frame[:10], targets[:10]), frame[10:], targets[10:])
        dkgp.save(mended := dkgp.conformalize(mended, frame[10:], targets[10:]), path)
        dist = mended.predict_dist(frame[:5])
        expected = [dist.mean.tolist(), dkgp.metrics.interval_width(dist, 0.8, per_row=True).tolist()]
        path.with_suffix(".json").write_text(json.dumps(expected) + "\n")

convolution = infinite.Conv((3, 2), 1, "same", 1.3, 0.2)
pooled = infinite.Sequential(convolution, infinite.ReLU(), infinite.AvgPool(2), infinite.GlobalAvgPool(), dense)
on_images = {
    "machine": dkgp.DeepKernelMachineRegressor(architecture="resnet", depth=2, n_inducing=3, max_iter=4),
    "deep": dkgp.DeepKernelRegressor(nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten()), max_iter=20),
    "infinite": dkgp.GPRegressor(
        kernels.NTK(pooled) + kernels.NNGP(infinite.Sequential(convolution, infinite.Flatten(), dense)), max_iter=4
    ),
}
for name, model in on_images.items():
    path, (images, ink) = Path(__file__).with_name("images") / f"v{FORMAT_VERSION}-{name}.dkgp", blots()
    if not path.exists():
        dkgp.save(model.fit(images[:24], ink[:24]), path)
        path.with_suffix(".json").write_text(json.dumps(np.array(model.predict(images[24:], True)).tolist()) + "\n")

path = Path(__file__).with_name("optimizers") / f"v{FORMAT_VERSION}-search.dkgp"
if not path.exists():
    rate, layers = dkgp.bo.Real(1e-5, 1, log=True), dkgp.bo.Integer(1, 8)
    space = {"x": (-5, 10), "solvent": ["a", "b", None], "rate": rate, "layers": layers}
    optimizer = dkgp.bo.Optimizer(space, dkgp.GPRegressor(max_iter=3), n_constraints=1, random_state=0)
    told = optimizer.ask(9)
    optimizer.tell(told, [None] + [p["x"] ** 2 for p in told[1:]], [p["layers"] - 5 for p in told], 0.1)
    pending = optimizer.ask(2)
    dkgp.save(optimizer, path)
    expected = {"points": told, "pending": pending, "predictions": np.array(optimizer.predict(pending)).tolist()}
    path.with_suffix(".json").write_text(json.dumps(expected) + "\n")
