"""A caller's subclass of `Kernel`, written with public names alone, does what a built-in kernel does."""

import numpy as np
import pandas as pd
import pytest
import torch

import dkgp
from dkgp import kernels


class Gaussian(kernels.Kernel):
    """The RBF kernel again, so that the built-in one is its oracle."""

    has_lengthscale = True
    lengthscale = kernels.Hyperparameter(per_column=True)
    variance = kernels.Hyperparameter()

    def covariance(self, x1, x2, diag):
        gaps = x1 - x2 if diag else x1[..., :, None, :] - x2[..., None, :, :]
        return self.variance * (-(gaps / self.lengthscale).square().sum(-1) / 2).exp()


class Isotropic(Gaussian):
    lengthscale = kernels.Hyperparameter()


@dkgp.register("tests.own_kernel.Wave")
class Wave(kernels.Kernel):
    period = kernels.Hyperparameter(per_column=True)
    variance = kernels.Hyperparameter()

    def typical(self, data, variance):
        return super().typical(data, variance) | {"period": (2500, 1.0)}

    def covariance(self, x1, x2, diag):
        gaps = x1 - x2 if diag else x1[..., :, None, :] - x2[..., None, :, :]
        return self.variance * (2 * torch.pi * gaps / self.period).cos().prod(-1)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"depth": rng.uniform(0, 3000, 60), "dose": rng.uniform(0, 0.01, 60), "site": ["a", "b"] * 30})
    return X, 500 * np.sin(X.depth / 400) + 2e4 * X.dose + 100 * (X.site == "a") + 20 * rng.normal(size=60)


@pytest.mark.parametrize(
    "options", [{}, {"inference": "sparse", "n_inducing": 30}, {"likelihood": "student_t", "max_iter": 10}], ids=str
)
def test_it_fits_as_the_built_in_kernel_does(table, options):
    X, y = table
    own, built_in = (dkgp.GPRegressor(k, random_state=0, **options).fit(X, y) for k in (Gaussian(), kernels.RBF()))
    np.testing.assert_allclose(own.predict(X, return_std=True), built_in.predict(X, return_std=True), atol=0.1)
    np.testing.assert_allclose(own.lengthscales_, built_in.lengthscales_, rtol=1e-2)


def test_one_lengthscale_serves_several_columns_and_levels(table):
    X, y = table
    start = dkgp.GPRegressor(Isotropic(), optimize=False).fit(X, y).kernel_.lengthscale.item()
    assert start == pytest.approx(3**0.5 * (X.depth.std(ddof=0) * X.dose.std(ddof=0)) ** 0.25)
    own, built_in = (dkgp.GPRegressor(kind(lengthscale=500.0)).fit(X, y) for kind in (Isotropic, kernels.RBF))
    np.testing.assert_allclose(own.predict(X), built_in.predict(X), atol=0.1)


def test_its_own_parameter_starts_at_its_typical_value_and_is_fitted(table):
    X, y = table
    kernel = Wave(columns="depth") + kernels.Linear(columns=["dose", "site"])
    start, fitted = (dkgp.GPRegressor(kernel, optimize=flag).fit(X, y).kernel_.kernels[0] for flag in (False, True))
    assert start.period.item() == pytest.approx(2500)
    assert start.variance.item() == pytest.approx(np.var(y) / 2)
    assert fitted.period.item() == pytest.approx(2 * np.pi * 400, rel=0.02)


def test_it_is_saved_and_supplied_again(table, tmp_path):
    X, y = table
    model = dkgp.GPRegressor(Gaussian(columns=["depth", "site"]) + kernels.Linear(columns="dose")).fit(X, y)
    with pytest.warns(UserWarning, match="Gaussian"):
        dkgp.save(model, tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp", kernel__kernels__0=Gaussian(columns=["depth", "site"]))
    np.testing.assert_allclose(loaded.predict(X, return_std=True), model.predict(X, return_std=True))
    np.testing.assert_allclose(loaded.fit(X[:40], y[:40]).predict(X), model.fit(X[:40], y[:40]).predict(X))


@pytest.mark.slow
def test_a_registered_one_loads_by_itself_with_its_options(table, tmp_path):
    X, y = table
    model = dkgp.GPRegressor(Wave(period=2400.0, fixed="period", columns="depth") + kernels.Linear()).fit(X, y)
    dkgp.save(model, tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp")
    np.testing.assert_allclose(loaded.predict(X, return_std=True), model.predict(X, return_std=True))
    np.testing.assert_allclose(loaded.fit(X[:40], y[:40]).predict(X), model.fit(X[:40], y[:40]).predict(X))
    assert loaded.kernel_.kernels[0].period.item() == pytest.approx(2400)


@pytest.mark.slow
def test_a_search_with_it_finds_the_minimum_and_resumes_from_a_file(tmp_path):
    search = dkgp.bo.Optimizer(
        {"x": (-500, 1000)}, dkgp.GPRegressor(Gaussian(), hyperparameters="point"), random_state=0
    )
    for _ in range(9):
        (point,) = search.ask()
        search.tell(point, (point["x"] - 200) ** 2)
    assert search.best.point["x"] == pytest.approx(200, abs=10)
    with pytest.warns(UserWarning, match="Gaussian"):
        dkgp.save(search, tmp_path / "search.dkgp")
    assert dkgp.load(tmp_path / "search.dkgp", kernel=Gaussian()).ask(2) == search.ask(2)


@pytest.mark.parametrize("entry", [{"period": 3.0}, {"periods": (3.0, 1.0)}], ids=str)
def test_a_wrong_typical_value_is_refused_by_name(table, entry):
    class Wrong(Wave):
        def typical(self, data, variance):
            return entry

    with pytest.raises(TypeError, match=r"Wrong.typical gave 'periods?'.*pair \(value, width\)"):
        dkgp.GPRegressor(Wrong()).fit(*table)


def test_a_kernel_without_a_covariance_is_told_what_to_define(table):
    class Empty(kernels.Kernel):
        pass

    with pytest.raises(ValueError, match="Empty must define covariance"):
        dkgp.GPRegressor(Empty()).fit(*table)
