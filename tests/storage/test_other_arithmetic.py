"""A sound file opens whatever rounding the machine has, and a wrong module is still noticed."""

import os
import subprocess
import sys
from pathlib import Path

import gpytorch
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import dkgp
from dkgp import kernels
from dkgp._state import seeded
from dkgp.exceptions import ModelFileError
from dkgp.posteriors import process
from dkgp.storage.file import FORMAT_VERSION
from tests.problems import base, small_network
from tests.runtime.pretend_gpu import pretend_gpu
from tests.storage.editing import assemble, nodes, parts

pytestmark = pytest.mark.filterwarnings(
    "ignore:The file holds only",
    "ignore::dkgp.exceptions.AccuracyWarning",
    "ignore::sklearn.exceptions.ConvergenceWarning",
)
X, Y, X_TEST, _ = base(rows=50)


def noiseless(seed, kernel=None):
    """A fit whose kernel matrix is at the very edge of what can be factorised."""
    x = np.random.default_rng(seed).uniform(size=(220, 2))
    return dkgp.GPRegressor(kernel or kernels.RBF(), noise_variance=kernel and 0.0).fit(
        x, (x[:, 0] - 0.6) ** 2 + x[:, 0] * x[:, 1]
    )


def as_format_1(path):
    header, document, data = parts(path)
    for node in nodes(document, "ExactPosterior"):
        del node["state"]["items"]["arguments"]["items"]["alpha"]
    state = document["state"]["items"]  # an estimator then had its options, and one dict of all the rest
    fitted, _, _ = state.pop("attributes"), state.pop("record"), state.pop("notes")
    fitted["items"] |= {"_encoder": state.pop("encoder"), "_target_names": state.pop("target_names")}
    fitted["items"] |= {"_recipe": [], "_other_parameters": [{"type": "dict", "items": {}}]}
    state["fitted"] = fitted
    header["__metadata__"]["format_version"] = "1"
    assemble(path, header, document, data)


class Bell(gpytorch.kernels.Kernel):
    has_lengthscale, shape = True, staticmethod(lambda squared: (-squared / 2).exp())

    def forward(self, x1, x2, diag=False, **_):
        return self.shape(self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, diag, square_dist=True))


class Cauchy(Bell):
    shape = staticmethod(lambda squared: 1 / (1 + squared / 2))


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, FORMAT_VERSION])
@pytest.mark.parametrize("supplied", [{}, {"kernel": Bell()}], ids=["whole", "supplied"])
@pytest.mark.parametrize("seed", [11, 12])
def test_a_factorisation_that_no_longer_succeeds(seed, supplied, version, tmp_path, monkeypatch):
    model, path, fill = noiseless(seed, supplied.get("kernel")), tmp_path / "model.dkgp", process.fill_lower
    dkgp.save(model, path)
    if version == 1:
        as_format_1(path)

    def rounded(kernel, x, out):
        fill(kernel, x, out)
        out.mul_(1 + 3e-16 * torch.randn(out.shape, dtype=out.dtype, generator=torch.Generator().manual_seed(0)))

    monkeypatch.setattr(process, "fill_lower", rounded)
    loaded = dkgp.load(path, **supplied)
    assert loaded.posterior_.jitter > 0  # so the edge was reached
    np.testing.assert_allclose(loaded.predict(X_TEST), model.predict(X_TEST), atol=1e-5 if version == 1 else 1e-12)
    np.testing.assert_allclose(loaded.predict(X_TEST, True)[1], model.predict(X_TEST, True)[1], atol=2e-5)


@pytest.mark.slow
def test_another_processor_and_thread_count(tmp_path):
    model = noiseless(13)
    dkgp.save(model.partial_fit(X_TEST[:3], model.predict(X_TEST[:3])), tmp_path / "edge.dkgp")
    np.savez(tmp_path / "expected.npz", x=X_TEST, mean=model.predict(X_TEST))
    script = f"""
import pathlib, dkgp, numpy as np
for path in pathlib.Path({str(Path(__file__).parents[1])!r}).rglob("*.dkgp"):
    dkgp.load(path)
saved = np.load("expected.npz")
np.testing.assert_allclose(dkgp.load("edge.dkgp").predict(saved["x"]), saved["mean"], atol=1e-5)
"""
    other = {"MKL_CBWR": "COMPATIBLE", "ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "CC": "false"}
    other |= {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive", "PYTHONPATH": str(Path(dkgp.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], env=os.environ | other, cwd=tmp_path, check=True)


class TF32(TorchFunctionMode):
    """Rounds the factors of float32 layers to ten bits, as a GPU does."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (functional.conv2d, functional.linear) and args[0].dtype == torch.float32:
            cut = [((a.detach().contiguous().view(torch.int32) + 4096) & -8192).view(torch.float32) for a in args[:2]]
            args = *(a + (c - a.detach()) for a, c in zip(args, cut, strict=False)), *args[2:]
        return func(*args, **kwargs or {})


class Own(nn.Module):
    def __init__(self, outputs, activation=torch.relu):
        super().__init__()
        with seeded(0):
            self.first, self.second = nn.Conv2d(1, 8, 3), nn.Conv2d(8, 8, 3)
            self.last, self.activation = nn.Linear(32, outputs), activation

    def forward(self, x):
        return self.last(self.activation(self.second(self.activation(self.first(x)))).flatten(1))


IMAGES = np.random.default_rng(1).normal(size=(150, 1, 6, 6))
ON_IMAGES = {
    "deep": (lambda net: dkgp.DeepKernelRegressor(net, max_iter=30), 4),
    "default": (lambda net: dkgp.DeepKernelRegressor(max_iter=5), None),
    "kernel": (lambda net: dkgp.GPRegressor(kernels.DeepKernel(net, kernels.RBF()), max_iter=20), 2),
    "sparse": (lambda net: dkgp.GPRegressor(kernels.DeepKernel(net, kernels.RBF()), n_inducing=40, max_iter=20), 2),
    "laplace": (lambda net: dkgp.LaplaceRegressor(net, max_iter=30), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_IMAGES)
def test_layers_that_were_rounded_as_on_a_gpu(name, tmp_path):
    (make, outputs), path, y = ON_IMAGES[name], tmp_path / "model.dkgp", 300 + IMAGES[:, 0, 2:4, 2:4].sum((1, 2))
    supplied = {"network": Own(outputs)} if outputs else {}
    with TF32():
        model = make(supplied.get("network")).fit(IMAGES[:120], y[:120])
        dkgp.save(model, path)
        expected = model.predict(IMAGES[120:])
    found = dkgp.load(path, **supplied).predict(IMAGES[120:])
    assert 0 < np.abs(found - expected).max() < 0.03 * y.std()
    if outputs:
        with pytest.raises(ModelFileError, match="differ from the saved ones"):
            dkgp.load(path, network=Own(outputs, functional.silu))


@pytest.mark.parametrize("options", [{"n_inducing": 50}, {"inference": "iterative"}])
def test_a_noiseless_solve_is_repeated_for_a_network_that_rounds_otherwise(options, tmp_path):
    """Its saved weights would magnify the rounding to several times the range of the targets."""
    x, y = X_TEST[:200], np.cos(2 * X_TEST[:200, 0] - 3 * X_TEST[:200, 1])
    kernel = kernels.DeepKernel(small_network(outputs=2, dtype=torch.float32), kernels.RBF())
    model = dkgp.GPRegressor(kernel, max_iter=40, **options).fit(x[:-2], y[:-2]).partial_fit(x[-2:], y[-2:])
    dkgp.save(model, tmp_path / "model.dkgp")
    with TF32():
        stale, found = model.predict(X), dkgp.load(tmp_path / "model.dkgp").predict(X)
    assert np.abs(found - model.predict(X)).max() < 0.03 < np.abs(stale - model.predict(X)).max()


@pytest.mark.parametrize("options", [{}, {"n_inducing": 20}, {"warp": "learned"}])
def test_a_kernel_that_is_nearly_the_same_is_noticed(options, tmp_path):
    dkgp.save(dkgp.GPRegressor(Bell(), **options).fit(X, 5000 + Y), tmp_path / "model.dkgp")
    with pytest.raises(ModelFileError, match="Pass load the same kind"):
        dkgp.load(tmp_path / "model.dkgp", kernel=Cauchy())


class Hidden(nn.Module):
    def __init__(self, activation, seed):
        super().__init__()
        with seeded(seed):
            self.first, self.last, self.activation = nn.Linear(2, 12), nn.Linear(12, 1), activation

    def forward(self, x):
        return self.last(self.activation(self.first(x)))


@pytest.mark.parametrize("seed", range(4))
def test_wide_error_bars_hide_no_wrong_network(seed, tmp_path):
    y = Y + 3 * np.random.default_rng(seed).normal(size=len(Y))
    dkgp.save(dkgp.LaplaceRegressor(Hidden(torch.relu, seed), max_iter=20).fit(X, y), tmp_path / "model.dkgp")
    with pytest.raises(ModelFileError, match="predictions differ"):
        dkgp.load(tmp_path / "model.dkgp", network=Hidden(functional.gelu, 0))
    with pytest.raises(ModelFileError, match="Pass an instance"):
        dkgp.load(tmp_path / "model.dkgp", network=Hidden)


@pytest.mark.parametrize("family", [dkgp.GPRegressor, dkgp.DeepKernelRegressor, dkgp.LaplaceRegressor])
def test_a_fit_on_a_gpu_refits_on_a_cpu(family, tmp_path):
    with pretend_gpu():
        dkgp.save(family(device="cuda", max_iter=3).fit(X, Y), tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp")
    np.testing.assert_array_equal(loaded.fit(X, -Y).predict(X), family(max_iter=3).fit(X, -Y).predict(X))


def test_a_gpus_generator_and_surrogate_come_to_the_cpu(tmp_path):
    path, surrogate = tmp_path / "search.dkgp", dkgp.GPRegressor(device="cuda:1", random_state=torch.Generator())
    dkgp.save(dkgp.bo.Optimizer({"x": (0, 1)}, surrogate), path)
    document, tensors = dkgp.storage.file.read(path)
    tensors["0"] = torch.tensor([44, 1, *[0] * 14], dtype=torch.uint8)  # a CUDA generator's seed and offset
    dkgp.storage.file.write(path, document, tensors)
    loaded = dkgp.load(path).surrogate
    assert (loaded.device, loaded.random_state.initial_seed()) == (None, 300)
