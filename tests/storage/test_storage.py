import contextlib
import json
import pickle
from pathlib import Path

import gpytorch
import numpy as np
import pytest
import safetensors.torch
import torch
from gpytorch import constraints, priors
from gpytorch import kernels as theirs
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from torch import nn

import dkgp
from dkgp import GPRegressor, kernels
from dkgp.exceptions import ModelFileError
from dkgp.storage import file, registry
from tests.problems import base, blots, real_table, small_network

X, Y, X_TEST, _ = base(rows=25)
SAVED = Path(__file__).parents[1] / "saved"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.dkgp"


@pytest.fixture(scope="module")
def good_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("good") / "model.dkgp"
    dkgp.save(GPRegressor().fit(X, Y), path)
    return path


def many_layers():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        wide = (
            nn.Linear(2, 32),
            nn.BatchNorm1d(32, eps=0.1),
            nn.GELU("tanh"),
            nn.LayerNorm(32, bias=False),
            nn.PReLU(32),
        )
        image = nn.Unflatten(1, (2, 4, 4)), nn.Conv2d(2, 4, 3, padding="same"), nn.GroupNorm(2, 4), nn.AvgPool2d(2, 1)
        last = nn.MaxPool2d(2, 1), nn.Flatten(), nn.LeakyReLU(0.3), nn.Dropout(0.2), nn.Linear(16, 2, bias=False)
    return nn.Sequential(*wide, *image, *last)


OPTIONS = {
    "default": dict,
    "our kernels": lambda: {
        "kernel": kernels.RBF(0.4, columns=0) * kernels.Periodic(2.0, fixed="period")
        + kernels.RationalQuadratic()
        + kernels.Linear(),
        "mean": "linear",
    },
    "more of ours": lambda: {"kernel": kernels.SpectralMixture(2) + kernels.ArcCosine(), "mean": "zero"},
    "priors": lambda: {
        "kernel": kernels.Matern(
            1.5, lengthscale_prior=priors.UniformPrior(0.1, 2.0), variance_prior=priors.HalfCauchyPrior(1.0)
        )
    },
    "gpytorch": lambda: {
        "kernel": theirs.ScaleKernel(
            theirs.MaternKernel(1.5, ard_num_dims=2, lengthscale_constraint=constraints.GreaterThan(0.1)),
            outputscale_prior=priors.GammaPrior(2.0, 0.5),
        )
        + theirs.PeriodicKernel(active_dims=[1], period_length_prior=priors.LogNormalPrior(0.0, 1.0))
        * theirs.PolynomialKernel(2)
        + theirs.RQKernel(lengthscale_prior=priors.SmoothedBoxPrior(0.1, 3.0, 0.5))
        + theirs.SpectralMixtureKernel(2, ard_num_dims=2) * theirs.ConstantKernel()
        + theirs.PiecewisePolynomialKernel(1)
        + theirs.CosineKernel(active_dims=[0])
        + theirs.LinearKernel(),
        "mean": gpytorch.means.ConstantMean(priors.NormalPrior(0.0, 1.0)),
    },
    "network": lambda: {"kernel": kernels.DeepKernel(many_layers(), kernels.RBF())},
    "other options": lambda: {
        "noise_variance": np.array([0.02]),
        "dtype": np.float32,
        "device": torch.device("cpu"),
        "random_state": np.random.RandomState(0),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_a_saved_model_is_whole(name, path):
    how = "auto" if name in ("default", "priors") else "point"  # averaging is slow on the larger kernels
    model = GPRegressor(**OPTIONS[name](), hyperparameters=how, max_iter=3).fit(X, Y)
    dkgp.save(model, path)
    loaded = pickle.loads(pickle.dumps(dkgp.load(path)))
    np.testing.assert_array_equal(loaded.predict(X_TEST, True), model.predict(X_TEST, True))
    assert vars(loaded).keys() == vars(model).keys()
    assert (loaded.history_, loaded.diagnostics_) == (model.history_, model.diagnostics_)
    np.testing.assert_array_equal(clone(loaded).fit(X, -Y).predict(X_TEST), clone(model).fit(X, -Y).predict(X_TEST))
    for each in loaded, model:
        each.set_params(warm_start=True).fit(X, Y).partial_fit(X_TEST[:2], Y[:2])
    np.testing.assert_array_equal(loaded.predict(X_TEST), model.predict(X_TEST))


@pytest.mark.slow
def test_tables_outputs_and_added_rows(path):
    frame, y = real_table(rows=60)
    y = np.column_stack([y, y**2])
    model = GPRegressor(kernels.RBF(columns=["site", "price"]) + kernels.Matern(), max_iter=3).fit(frame[:50], y[:50])
    dkgp.save(model.partial_fit(frame[50:], y[50:]), str(path))
    loaded = dkgp.load(str(path))
    np.testing.assert_allclose(loaded.predict(frame, True), model.predict(frame, True), rtol=1e-9)
    np.testing.assert_array_equal(loaded.feature_names_in_, frame.columns)


def test_posteriors_and_unfitted_models(path):
    posterior = GPRegressor().fit(X, Y).posterior_.condition_on(X_TEST[:6].reshape(3, 2, 2), np.ones((4, 3, 2)))
    dkgp.save(posterior, path)
    torch.testing.assert_close(dkgp.load(path)(X, joint=True).covariance, posterior(X, joint=True).covariance)
    torch.testing.assert_close(dkgp.load(path)(X).mean, posterior(X).mean)
    dkgp.save(GPRegressor(kernels.RBF(variance=2.0), max_iter=7), path)
    assert repr(dkgp.load(path)) == "GPRegressor(kernel=RBF(lengthscale=None, variance=2), max_iter=7)"


class MyNet(nn.Module):
    def __init__(self, width=3, activation=torch.tanh):
        super().__init__()
        self.layer, self.activation = small_network(outputs=width), activation

    def forward(self, x):
        return self.activation(self.layer(x))


class MyKernel(gpytorch.kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **_):
        return 1 / (1 + self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True))


class MyRBF(kernels.RBF):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "asked", "supplied"),
    [
        (kernels.DeepKernel(MyNet(), kernels.RBF()), "kernel__network", {"network": MyNet()}),
        (kernels.DeepKernel(MyNet(), kernels.RBF()), "kernel__network", {"kernel__network": MyNet()}),
        (
            kernels.DeepKernel(nn.Sequential(MyNet()), kernels.RBF()),
            "kernel__network",
            {"network": nn.Sequential(MyNet())},
        ),
        (MyKernel(), "kernel", {"kernel": MyKernel()}),
        (MyRBF(), "kernel", {"kernel": MyRBF()}),
        (kernels.RBF() + MyKernel(), "kernel__kernels__1", {"kernel": kernels.RBF() + MyKernel()}),
    ],
)
def test_the_callers_own_modules_are_supplied_again(kernel, asked, supplied, path):
    model = GPRegressor(kernel, max_iter=3).fit(X, np.column_stack([Y, Y**2]))
    with pytest.warns(UserWarning, match=rf"dkgp.load\(path, {asked}=\w+\(...\)\)"):
        dkgp.save(model, path)
    with pytest.raises(ModelFileError, match=f"{asked}="):
        dkgp.load(path)
    np.testing.assert_array_equal(dkgp.load(path, **supplied).predict(X_TEST, True), model.predict(X_TEST, True))


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (MyNet(activation=torch.relu), "predictions differ"),
        (MyNet(width=4), "does not match"),
        ("net", "must be a torch module"),
    ],
)
def test_a_wrong_module_is_noticed(network, message, path):
    with pytest.warns(UserWarning, match="only the weights"):
        dkgp.save(GPRegressor(kernels.DeepKernel(MyNet(), kernels.RBF()), max_iter=3).fit(X, Y), path)
    with pytest.raises(ModelFileError, match=message):
        dkgp.load(path, network=network)


@given(position=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7), truncate=st.booleans())
def test_any_altered_or_missing_byte_is_noticed(good_file, position, bit, truncate):
    content = bytearray(good_file.read_bytes())
    at = int(position * len(content))
    content[at] ^= 1 << bit
    (bad := good_file.with_name("bad.dkgp")).write_bytes(content[:at] if truncate else content)
    with pytest.raises(ModelFileError, match=r"damaged|not a dkgp model|newer"):
        dkgp.load(bad)


@pytest.mark.parametrize(
    "content",
    [b"x,y\n1,2\n3,4\n", pickle.dumps({"a": list(range(9))}), safetensors.torch.save({"w": torch.ones(2)})],
    ids=["csv", "pickle", "safetensors"],
)
def test_a_foreign_file(content, path):
    path.write_bytes(content)
    with pytest.raises(ModelFileError, match="not a dkgp model file"):
        dkgp.load(path)


def test_a_newer_file(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file, "FORMAT_VERSION", file.FORMAT_VERSION + 1)
        dkgp.save(GPRegressor(), path)
    with pytest.raises(ModelFileError, match=r"newer dkgp.*Upgrade"):
        dkgp.load(path)


@pytest.mark.parametrize(
    "node", [{"type": "object", "class": "builtins.print", "state": None}, {"type": "function", "name": "print"}]
)
def test_a_file_can_name_only_what_is_registered(node, path):
    file.write(path, node, {})
    with pytest.raises(ModelFileError):
        dkgp.load(path)


@pytest.mark.parametrize("step", ["os.fsync", "os.replace"])
@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(good_file, path, step, failure, monkeypatch):
    def fail(*_):
        raise failure

    path.write_bytes(good_file.read_bytes())
    monkeypatch.setattr(step, fail)
    with contextlib.suppress(failure):
        dkgp.save(GPRegressor(), path)
    assert path.read_bytes() == good_file.read_bytes()
    assert list(path.parent.iterdir()) == [path]


def test_bad_arguments(good_file, path):
    with pytest.raises(TypeError, match="The model comes first"):
        dkgp.save(path, GPRegressor())
    with pytest.raises(FileNotFoundError, match="Create it first"):
        dkgp.save(GPRegressor(), path / "deeper" / "model.dkgp")
    with pytest.raises(TypeError, match="no use for 'network'"):
        dkgp.load(good_file, network=MyNet())


def test_every_public_kernel_can_be_saved():
    assert {getattr(kernels, name) for name in kernels.__all__} - registry.BY_CLASS.keys() == {
        kernels.Hyperparameter,
        kernels.Kernel,
        kernels.matrix_free,
    }


@pytest.mark.slow
@pytest.mark.parametrize("saved", sorted(SAVED.glob("*.dkgp")), ids=lambda saved: saved.stem)
def test_files_of_every_format_version_keep_opening(saved):
    expected, model = json.loads(saved.with_suffix(".json").read_text()), dkgp.load(saved)
    frame, y = real_table(rows=30)
    dist = model.predict_dist(frame[24:])
    np.testing.assert_allclose([dist.mean, dist.std], expected["predictions"], rtol=1e-6)
    assert model.history_.loss == expected["loss"]
    before = model.log_marginal_likelihood_value_
    y = expected.get("y", np.column_stack([y, y**2]) if model.posterior_.output_shape else y)
    keeps_points = hasattr(model, "depth") or hasattr(model, "structure")
    model.set_params(warm_start=True, max_iter=20, **({} if keeps_points else {"n_inducing": 48}))
    model.fit(frame[:24], y[:24])
    if hasattr(model, "network") or hasattr(model, "architecture"):  # held-out rows choose it, and not the evidence
        assert model.n_iter_ == 20
    else:
        assert model.log_marginal_likelihood_value_ > before


@pytest.mark.parametrize("saved", sorted(SAVED.glob("images/*.dkgp")), ids=lambda saved: saved.stem)
def test_image_models_of_every_format_version_keep_opening(saved):
    expected = json.loads(saved.with_suffix(".json").read_text())
    np.testing.assert_allclose(dkgp.load(saved).predict(blots()[0][24:], True), expected, rtol=1e-4)


@pytest.mark.parametrize("saved", sorted(SAVED.glob("repairs/*.dkgp")), ids=lambda saved: saved.stem)
def test_repaired_models_of_every_format_version_keep_opening(saved):
    (mean, widths), dist = (
        json.loads(saved.with_suffix(".json").read_text()),
        dkgp.load(saved).predict_dist(real_table(rows=30)[0][:5]),
    )
    np.testing.assert_allclose(dist.mean, mean, rtol=1e-6)
    np.testing.assert_allclose(dkgp.metrics.interval_width(dist, 0.8, per_row=True), widths, rtol=1e-6)
