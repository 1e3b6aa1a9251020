"""Kernels, likelihoods and solvers from outside the package: registered, or supplied again."""

import json
from dataclasses import dataclass, field

import gpytorch
import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn

import dkgp
from dkgp import GPRegressor, kernels
from dkgp.exceptions import ModelFileError
from dkgp.storage import limits, registry
from tests.problems import base, real_table
from tests.storage.editing import parts

X, Y, X_TEST, _ = base(rows=25)


@pytest.fixture(autouse=True)
def _forget_registrations():
    before = dict(registry.BY_NAME), dict(registry.BY_CLASS)
    yield
    for table, entries in zip((registry.BY_NAME, registry.BY_CLASS), before, strict=True):
        table.clear()
        table.update(entries)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.dkgp"


class Cauchy(kernels.Kernel):
    lengthscale = kernels.Hyperparameter(per_column=True)

    def __init__(self, power=1.0, lengthscale=None, **options):
        super().__init__(lengthscale=lengthscale, **options)
        self.power = power

    def covariance(self, x1, x2, diag):
        return (
            1 + self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, diag, square_dist=True)
        ) ** -self.power


class Bell(gpytorch.kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, diag=False, **_):
        return (-self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, diag, square_dist=True)).exp()


class Bare(kernels.Kernel):
    variance = kernels.Hyperparameter()

    def covariance(self, x1, x2, diag):
        return self.variance * (-self.covar_dist(x1, x2, diag, square_dist=True)).exp()


class MyMatern(kernels.Matern):
    pass


class Net(nn.Module):
    def __init__(self, width, activation=torch.sigmoid):
        super().__init__()
        self.width, self.activation = width, activation
        self.layers = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2))
        for weight in self.parameters():
            nn.init.normal_(weight, generator=torch.Generator().manual_seed(0))

    def forward(self, x):
        return self.activation(self.layers(x))


class Robust(dkgp.likelihoods.Likelihood):
    def __init__(self, extra=1.0):
        super().__init__()
        self.extra, self.log_scale = extra, nn.Parameter(torch.tensor(-1.0))

    def distribution(self, f):
        return torch.distributions.StudentT(4 + self.extra, f, self.log_scale.exp())


class Base:
    _can_be_supplied = True


@dataclass(frozen=True)
class Frozen(Base):
    rank: int = 3
    order: tuple = ("a", 1)
    twice: int = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "twice", 2 * self.rank)


class Plain(Base):
    def __init__(self, rank, *, quiet=False):
        self.rank, self.quiet = rank, quiet


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (Cauchy, lambda: {"kernel": Cauchy(2.0, 0.7, fixed="lengthscale") + Cauchy(columns=1)}),
        (Bare, lambda: {"kernel": Bare(0, variance=2.0, fixed="variance")}),
        (MyMatern, lambda: {"kernel": MyMatern(0.5, columns=[1])}),
        (Bell, lambda: {"kernel": Bell(ard_num_dims=2, lengthscale_prior=gpytorch.priors.GammaPrior(2.0, 2.0))}),
        (Bell, lambda: {"kernel": Bell(active_dims=[1]) * kernels.RBF()}),
        (Net, lambda: {"kernel": kernels.DeepKernel(Net(3), kernels.RBF())}),
        (Robust, lambda: {"likelihood": Robust(0.5)}),
    ],
)
def test_a_registered_module_predicts_and_refits_like_the_original(cls, options, path):
    assert dkgp.register("my.Class")(cls) is cls
    model = GPRegressor(**options(), hyperparameters="point", max_iter=3, random_state=0).fit(X, Y)
    dkgp.save(model, path)
    loaded = dkgp.load(path)
    np.testing.assert_array_equal(loaded.predict(X_TEST, True), model.predict(X_TEST, True))
    np.testing.assert_array_equal(clone(loaded).fit(X, -Y).predict(X_TEST), clone(model).fit(X, -Y).predict(X_TEST))


def test_a_kernel_keeps_the_columns_that_it_passed_on(path):
    dkgp.register("my.Cauchy")(Cauchy)
    frame, y = real_table(rows=30)
    dkgp.save(model := GPRegressor(Cauchy(columns="price"), max_iter=2), path)
    np.testing.assert_array_equal(dkgp.load(path).fit(frame, y).predict(frame), model.fit(frame, y).predict(frame))


@pytest.mark.parametrize("solver", [Frozen(5, (2,)), Plain(5, quiet=True)], ids=["dataclass", "plain"])
def test_a_solver_is_supplied_or_registered(solver, path):
    name = type(solver).__name__
    with pytest.warns(UserWarning, match=rf"dkgp.load\(path, inference={name}\(...\)\)"):
        dkgp.save(GPRegressor(inference=solver), path)
    with pytest.raises(ModelFileError, match=f"inference={name}"):
        dkgp.load(path)
    with pytest.raises(ModelFileError, match=f"inference= must be an instance of {name}"):
        dkgp.load(path, inference="exact")
    supplied = dkgp.load(path, inference=solver).inference
    dkgp.register("my.Solver")(type(solver))
    dkgp.save(GPRegressor(inference=solver), path)
    for loaded in supplied, dkgp.load(path).inference:
        assert loaded is not solver
        assert (type(loaded), vars(loaded)) == (type(solver), vars(solver))


def test_any_other_object_is_refused_when_it_is_saved(path):
    with pytest.raises(TypeError, match=r"inference is a object.*dkgp.register"):
        dkgp.save(GPRegressor(inference=object()), path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        GPRegressor(likelihood=Robust(), max_iter=2),
        dkgp.DeepKernelRegressor(likelihood=Robust(), max_iter=2),
        dkgp.DeepKernelProcessRegressor(likelihood=Robust(), max_iter=2, n_inducing=5, n_draws=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_one_keyword_supplies_every_copy_of_a_likelihood(model, path):
    model = clone(model).fit(X, np.column_stack([Y, Y**2]))
    with pytest.warns(UserWarning, match=r"dkgp.load\(path, likelihood=Robust\(...\)\)"):
        dkgp.save(model, path)
    loaded = dkgp.load(path, likelihood=Robust())
    np.testing.assert_allclose(loaded.predict(X_TEST, True), model.predict(X_TEST, True), rtol=0, atol=1e-12)


@pytest.mark.parametrize("registered", [False, True])
def test_an_optimizer_with_a_kernel_and_a_likelihood(registered, path):
    surrogate = GPRegressor(Cauchy(), likelihood=Robust(), max_iter=2)
    search = dkgp.bo.Optimizer({"x": (0, 1)}, surrogate, n_initial=4, random_state=0)
    points = search.ask(4)
    search.tell(points, [point["x"] ** 2 for point in points])
    search.ask()
    if registered:
        for cls in Cauchy, Robust:
            dkgp.register(f"my.{cls.__name__}")(cls)
        dkgp.save(search, path)
    else:
        with pytest.warns(UserWarning, match=r"dkgp.load\(path, kernel=Cauchy\(...\), likelihood=Robust\(...\)\)"):
            dkgp.save(search, path)
    loaded = dkgp.load(path, **({} if registered else {"kernel": Cauchy(), "likelihood": Robust()}))
    np.testing.assert_array_equal(loaded.predict(points), search.predict(points))


def test_a_class_that_has_not_been_imported(path):
    dkgp.register("my.Solver")(Frozen)
    dkgp.save(GPRegressor(inference=Frozen()), path)
    del registry.BY_NAME[registry.BY_CLASS[Frozen].name]
    with pytest.raises(ModelFileError, match=r"'my.Solver'.*import the module") as caught:
        dkgp.load(path)
    assert "Upgrade" not in str(caught.value)
    assert __name__ not in json.dumps(parts(path)[1])  # so a file cannot have anything imported


def cell(**fields):
    """A notebook cell that defines a solver."""
    return dkgp.register("my.Cell")(
        dataclass(type("Cell", (), {"__annotations__": dict.fromkeys(fields, int)} | fields))
    )


def test_a_class_may_be_defined_again_and_gain_a_default(path):
    old = cell(rank=1)(rank=4)
    new = cell(rank=1, steps=7)
    dkgp.save(GPRegressor(inference=old), path)
    assert dkgp.load(path).inference == new(4, 7)
    cell(size=1)
    with pytest.raises(ModelFileError, match=r"'rank'.*your own classes"):
        dkgp.load(path)


def test_a_class_that_now_computes_something_else(path, monkeypatch):
    dkgp.register("my.Cauchy")(Cauchy)
    dkgp.save(GPRegressor(Cauchy(), max_iter=3).fit(X, Y), path)
    original = Cauchy.covariance
    monkeypatch.setattr(Cauchy, "covariance", lambda *args: original(*args) ** 1.2)
    with pytest.raises(ModelFileError, match=r"predictions differ.*keep registered ones"):
        dkgp.load(path)


def test_an_explicit_list_of_arguments(path):
    model = GPRegressor(inference=(solver := Plain(5, quiet=True)))
    del solver.quiet
    for arguments, problem in (None, "no attribute 'quiet'"), ([], "missing a required argument: 'rank'"):
        dkgp.register("my.Plain", arguments=arguments)(Plain)
        with pytest.raises(TypeError, match=rf"{problem}.*arguments=\["):
            dkgp.save(model, path)
    dkgp.register("my.Plain", arguments=["rank"])(Plain)
    dkgp.save(model, path)
    assert vars(dkgp.load(path).inference) == {"rank": 5, "quiet": False}


def test_a_constructor_may_make_the_large_layers_that_the_file_holds(path, monkeypatch):
    dkgp.register("my.Net")(Net)
    dkgp.save(GPRegressor(kernels.DeepKernel(Net(5000), kernels.RBF())), path)
    monkeypatch.setattr(limits, "_SPARE", 1000)
    assert dkgp.load(path).kernel.network.layers[0].out_features == 5000


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dkgp.register("RBF")(Cauchy), ValueError, "'RBF' belongs to dkgp.kernels"),
        (lambda: dkgp.register("torch.Linear")(Net), ValueError, "belongs to torch"),
        (lambda: [dkgp.register("my.One")(cls) for cls in (Cauchy, Bell)], ValueError, "belongs to .*Cauchy"),
        (lambda: dkgp.register("my.RBF")(kernels.RBF), ValueError, "saves RBF already"),
        (lambda: dkgp.register(Cauchy), TypeError, "name must be a non-empty string"),
        (lambda: dkgp.register("my.Plain", arguments="rank"), TypeError, "list of names"),
        (lambda: dkgp.register("my.Plain")(Plain(1)), TypeError, "decorates a class"),
    ],
)
def test_bad_registrations(call, error, message):
    with pytest.raises(error, match=message):
        call()
