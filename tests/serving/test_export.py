"""What `export` refuses, and what it leaves alone."""

import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from torch import nn

import dkgp
from dkgp import GPRegressor, infinite, kernels
from dkgp.exceptions import AccuracyWarning, TooLargeError
from dkgp.posteriors.transformed import Transformed
from dkgp.serving import export, graph, operators
from tests.serving.runtime import predicted, run

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-2, 2, (40, 2))
Y = np.sin(2 * X[:, 0]) + 0.1 * RANDOM.normal(size=40)
CODED = np.column_stack([X[:, 0], np.arange(40) % 4])
IMAGES = RANDOM.random((20, 1, 4, 4))


def fitted(model, rows=X, y=Y):
    with warnings.catch_warnings(action="ignore"):
        return model.set_params(max_iter=1, random_state=0).fit(rows, y[: len(rows)])


@pytest.fixture(scope="module")
def model():
    return fitted(GPRegressor(hyperparameters="point"))


@pytest.fixture
def old(tmp_path):
    """A file that the test must leave as it is, alone in its folder."""
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    yield path
    assert [one.read_bytes() for one in tmp_path.iterdir()] == [b"old"]


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def behind(function):
    """A GP whose rows go through a function."""
    return fitted(GPRegressor(kernels.DeepKernel(Layer(function), kernels.RBF()), hyperparameters="point"))


class Gamma(kernels.RBF):
    def covariance(self, x1, x2, diag):
        return super().covariance((x1.abs() + 1).lgamma(), (x2.abs() + 1).lgamma(), diag)


def tasks():
    return gpytorch.kernels.RBFKernel(active_dims=[0]) * gpytorch.kernels.IndexKernel(4, active_dims=[1])


def with_dropout():
    return kernels.NNGP(infinite.Sequential(infinite.Dense(), infinite.ReLU(), infinite.Dropout(0.1), infinite.Dense()))


REFUSED = {
    "iterative.*inference='sparse'": lambda: fitted(GPRegressor(inference="iterative", backend="tiles"), y=X),
    "vecchia.*partial_fit.*all rows": lambda: fitted(GPRegressor(inference="vecchia")).partial_fit(X[:1] + 1, Y[:1]),
    "mixed.*inference='exact'": lambda: fitted(GPRegressor(kernels.Group(1), inference="mixed"), CODED),
    "hashes of the labels in column 'site'.*whole numbers": lambda: fitted(
        GPRegressor(kernels.Group("site"), inference="exact"), pd.DataFrame({"site": list("abcd") * 10})
    ),
    "deep kernel process.*DeepKernelMachineRegressor": lambda: fitted(dkgp.DeepKernelProcessRegressor(n_inducing=5)),
    "resnet.*architecture='dense'": lambda: fitted(
        dkgp.DeepKernelMachineRegressor(architecture="resnet", n_inducing=4), IMAGES
    ),
    "link='sample'.*link='probit'": lambda: fitted(dkgp.LaplaceClassifier(link="sample"), y=CODED[:, 1]),
    "its Gamma uses torch's operation 'lgamma'.*Matern": lambda: fitted(GPRegressor(Gamma(), hyperparameters="point")),
    "its Dropout.*without infinite.Dropout": lambda: fitted(GPRegressor(with_dropout(), hyperparameters="point")),
    "its IndexKernel.*Matern": lambda: fitted(GPRegressor(tasks(), hyperparameters="point"), CODED),
    "its Layer chooses what to compute.*ordinary layers": lambda: behind(lambda x: x / 255 if x.max() > 1e9 else x),
    "its Layer computes outside torch": lambda: behind(lambda x: torch.from_numpy(np.tanh(x.detach().numpy()))),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from GPyTorch's IndexKernel
@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_part_and_the_nearest_model(old, message):
    refused = REFUSED[message]()
    with pytest.raises(ValueError, match=f"model cannot be exported: .*{message}"):
        export(refused, old)


def test_a_posterior_of_ones_own_is_served_or_refused_by_name(model, tmp_path):
    class Folded(Transformed):
        def __init__(self, inner, function):
            super().__init__(inner)
            self._inputs = function

        def _arguments(self):
            return {}

    own = fitted(GPRegressor(hyperparameters="point"))
    own.posterior_ = Folded(model.posterior_, torch.abs)
    export(own, path := tmp_path / "model.onnx")
    np.testing.assert_allclose(run(path, {"X": X}), predicted(model, np.abs(X)), atol=1e-10)
    own.posterior_ = Folded(model.posterior_, torch.special.i0)
    with pytest.raises(ValueError, match=r"its Folded uses torch's operation 'i0'.*GPRegressor"):
        export(own, path)


def test_the_check_catches_a_wrong_translation(model, old, monkeypatch):
    exact = operators.OPERATORS["exp"]
    monkeypatch.setitem(operators.OPERATORS, "exp", lambda v, *rest: v.graph("Mul", exact(v, *rest), [[1.0001]]))
    with pytest.raises(ValueError, match="differs from the model's predictions"):
        export(model, old)


def test_the_check_looks_far_from_the_data(old, monkeypatch):
    model = behind(lambda x: x.clamp(-5, 5) + 0)
    monkeypatch.setitem(operators.OPERATORS, "clamp", lambda v, out, x, *_: v.read(x))
    with pytest.raises(ValueError, match="differs from the model's predictions"):
        export(model, old)


def test_a_model_whose_own_rounding_is_coarse_is_written_with_a_warning(tmp_path):
    model = behind(lambda x: ((x.float() + 1000) - 1000).double())
    with pytest.warns(AccuracyWarning, match="rounding alone"):
        export(model, path := tmp_path / "model.onnx")
    np.testing.assert_allclose(run(path, {"X": X}), predicted(model, X), atol=1e-3)


def test_a_failure_to_write_leaves_the_old_file(model, old, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        export(model, old)


def test_a_file_too_large_for_onnx(model, old, monkeypatch):
    monkeypatch.setattr(graph, "_MOST_BYTES", 1000)
    with pytest.raises(TooLargeError, match="inference='sparse'"):
        export(model, old)


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_a_missing_package_names_the_extra(model, old, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=r"dkgp\[onnx\]"):
        export(model, old)


def test_bad_arguments(model, old):
    with pytest.raises(NotFittedError):
        export(GPRegressor(), old)
    with pytest.raises(TypeError, match="model must be one of dkgp's estimators, not a Ridge"):
        export(Ridge().fit(X, Y), old)
    with pytest.raises(TypeError, match="path must be"):
        export(model, None)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        export(model, old.parent / "absent" / "model.onnx")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        export(model, old.parent)


def test_it_is_quiet_repeatable_and_changes_nothing(model, tmp_path, capfd):
    def state():
        streams = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return streams, torch.is_grad_enabled(), list(warnings.filters), predicted(model, X).tolist(), set(vars(model))

    export(model, first := tmp_path / "first.onnx")
    before = state()
    (second := tmp_path / "second.onnx").write_bytes(b"old")
    with torch.inference_mode(), torch.autocast("cpu"):
        export(model, str(second))
    assert state() == before
    assert first.read_bytes() == second.read_bytes()
    assert capfd.readouterr() == ("", "")
    onnx.checker.check_model(first, full_check=True)


def test_threads_export_and_predict_at_once(model, tmp_path):
    other, wanted = fitted(GPRegressor(kernels.RBF(), hyperparameters="point")), predicted(model, X)
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(export, one, tmp_path / f"{i}.onnx") for i, one in enumerate([model, other])]
        while not all(job.done() for job in jobs):
            np.testing.assert_array_equal(predicted(model, X), wanted)
    for i, (job, one) in enumerate(zip(jobs, [model, other], strict=True)):
        job.result()
        np.testing.assert_allclose(run(tmp_path / f"{i}.onnx", {"X": X}), predicted(one, X), atol=1e-10)
