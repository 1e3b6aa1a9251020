"""Large data under `inference="auto"`: the choice of solver, the check of the residuals, and long streams."""

import numpy as np
import pytest
import torch

import dkgp
from dkgp import GPClassifier, GPRegressor, kernels
from dkgp.exceptions import AccuracyWarning
from dkgp.gp.structure import structure
from dkgp.solvers import sgpr


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


def hours(count, seed=0):
    t = np.arange(float(count))
    f = np.sin(2 * np.pi * t / 4000) + 0.5 * np.sin(2 * np.pi * t / 24)
    return t[:, None], f, f + 0.05 * np.random.default_rng(seed).normal(size=count)


@pytest.mark.parametrize("rows", [6000, pytest.param(60_500, marks=pytest.mark.slow)])
def test_a_daily_cycle_in_years_of_hours(rows):
    t, _, y = hours(rows)
    test = np.random.default_rng(1).random(rows) < 0.05
    model = GPRegressor().fit(t[~test], y[~test])
    mean, std = model.predict(t[test], return_std=True)
    assert model.diagnostics_["inference"] == "vecchia"
    assert rmse(mean, y[test]) < 0.065
    assert 0.92 < np.mean(np.abs(mean - y[test]) < 1.96 * std) < 0.98
    assert model.lengthscales_[0] < 48


@pytest.mark.slow
@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_a_draw_gives_back_its_smoothness_scale_and_noise(nu):
    generator = torch.Generator().manual_seed(0)
    t = torch.arange(1000.0).double()[:, None]
    with torch.no_grad():
        lower = torch.linalg.cholesky(kernels.Matern(nu, 10.0, 1.0)(t).to_dense() + 0.01 * torch.eye(1000))
    y = (lower @ torch.randn(1000, 20, generator=generator).double()).T.flatten()
    model = GPRegressor().fit(torch.cat([t + 2000 * i for i in range(20)]), y)
    assert model.kernel_.nu == nu
    assert model.lengthscales_[0] == pytest.approx(10, rel=0.15)
    assert model.noise_variance_ == pytest.approx(0.01, rel=0.3)


@pytest.mark.slow
def test_detail_along_one_of_several_columns_is_found():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(12_500, 4))
    f = 2 * x[:, 1] + np.sin(3 * x[:, 2]) + 0.3 * np.sin(900 * x[:, 0])
    model = GPRegressor().fit(x[:12_000], f[:12_000] + 0.05 * rng.normal(size=12_000))
    assert rmse(model.predict(x[12_000:]), f[12_000:]) < 0.08  # the detail alone is 0.21


@pytest.mark.slow
def test_a_smooth_noisy_function_gets_inducing_points():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(12_500, 2))
    f = np.sin(5 * x).sum(1)
    model = GPRegressor().fit(x[:12_000], f[:12_000] + 0.3 * rng.normal(size=12_000))
    assert model.diagnostics_["inference"] == "sparse"
    assert rmse(model.predict(x[12_000:]), f[12_000:]) < 0.3 / 256**0.5 * 1.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"inference": "sparse", "n_inducing": 40, "max_iter": 5}, "inference='vecchia'"),
        ({"inference": "variational", "n_inducing": 40, "max_iter": 5}, "inference='vecchia'"),
        ({"kernel": kernels.RBF(900.0, fixed="lengthscale"), "inference": "vecchia"}, "short-range term"),
    ],
)
def test_detail_that_cannot_be_mended_is_announced(options, remedy):
    t, _, y = hours(8000)
    with pytest.warns(AccuracyWarning, match=remedy):
        model = GPRegressor(**options).fit(t, y)
    assert model.diagnostics_["residual_correlation"] > 0.5


@pytest.mark.parametrize("seed", range(5))
def test_the_test_of_residuals_is_quiet_on_noise_and_names_the_column(seed):
    generator = torch.Generator().manual_seed(seed)
    x, noise = torch.rand(6000, 5, generator=generator).double(), torch.randn(6000, generator=generator).double()
    assert structure(x, noise**3 * (1 + 5 * x[:, 0])).correlation == 0
    found = structure(x, noise + (300 * x[:, seed]).sin())
    assert (found.column, found.matters) == (seed, True)
    assert found.correlation == pytest.approx(1 / 3, abs=0.05)
    assert 0.002 < found.distance * x[:, seed].std() < 0.01  # a quarter of the period is 0.005


@pytest.mark.slow
def test_trend_and_seasons_come_apart_and_forecast(tmp_path):
    rng, t = np.random.default_rng(0), np.arange(9000.0)
    parts = {"trend": np.sin(t / 1500), "day": 0.5 * np.sin(2 * np.pi * t / 24) ** 3}
    weather = np.convolve(rng.normal(size=9000), np.hanning(9), "same") / 10
    y = sum(parts.values()) + weather + 0.02 * rng.normal(size=9000)
    kernel = kernels.Sum(trend=kernels.RBF(), day=kernels.Periodic(24.0), weather=kernels.Matern())
    model = GPRegressor(kernel).fit(t[:8800, None], y[:8800])
    found = model.predict_components(t[::9, None])
    np.testing.assert_allclose(sum(one.mean for one in found.values()), model.predict(t[::9, None]), atol=1e-8)
    for name, values in parts.items():
        assert np.std(found[name].mean - values[::9]) < 0.04
    assert rmse(model.predict(t[8820:, None]), y[8820:]) < 1.3 * weather.std()
    dkgp.save(model, tmp_path / "series.dkgp")
    np.testing.assert_allclose(dkgp.load(tmp_path / "series.dkgp").predict(t[-9:, None]), model.predict(t[-9:, None]))


@pytest.mark.slow
def test_a_stream_of_labels_is_remembered():
    t = np.arange(1400)[:, None] * 0.05
    y = np.sin(t[:, 0]) + 0.1 * np.random.default_rng(0).normal(size=1400) > 0
    model = GPClassifier().fit(t[:300], y[:300]).partial_fit(t[300:1320], y[300:1320])
    assert model.partial_fit(t[1320:1330], y[1320:1330]).score(t[:1300], y[:1300]) > 0.93


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["auto", "sparse", "variational", "vecchia"])
def test_a_long_stream_is_remembered_at_a_bounded_cost(inference, monkeypatch, tmp_path):
    monkeypatch.setattr(sgpr, "MOST_POINTS", 1000)
    t, f, y = hours(12_000)
    model = GPRegressor(inference=inference, warp="log", max_iter=40).fit(t[:200], np.exp(y[:200]))
    work, evaluate = [], kernels.Matern.covariance

    def counted(self, *args):
        work[-1] += (values := evaluate(self, *args)).numel()
        return values

    for start in range(200, 12_000, 590):
        work.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(kernels.Matern, "covariance", counted)
            model.partial_fit(t[start : start + 590], np.exp(y[start : start + 590]))
    assert max(work[-5:]) <= 1.5 * max(work[3:8])
    assert rmse(np.log(model.predict(t[::11])), f[::11]) < 0.04
    assert rmse(np.log(model.leave_one_out().mean), y) < 0.07
    dkgp.save(model, tmp_path / "stream.dkgp")
    np.testing.assert_allclose(dkgp.load(tmp_path / "stream.dkgp").predict(t[::99]), model.predict(t[::99]))


def test_repeats_of_one_place_do_not_crowd_out_the_others():
    t, _, y = hours(100)
    options = {"kernel": kernels.Matern(2.5, 10.0, 1.0), "optimize": False, "noise_variance": 0.01}
    model, exact = GPRegressor(n_neighbors=20, **options).fit(t, y), GPRegressor(**options).fit(t, y)
    for _ in range(5):
        for one in model, exact:
            one.partial_fit(np.full((10, 1), 50.0), np.linspace(0, 1, 10))
    np.testing.assert_allclose(model.predict([[50.4]], True), exact.predict([[50.4]], True), atol=1e-3)


@pytest.mark.slow
def test_each_output_gets_its_own_solver(monkeypatch):
    monkeypatch.setattr(sgpr, "MOST_POINTS", 1500)
    t, f, y = hours(3000)
    slow = np.sin(t[:, 0] / 900)
    model = GPRegressor().fit(t, np.column_stack([y, slow + np.random.default_rng(1).normal(size=3000)]))
    assert {"n_neighbors", "unexplained"} <= model.diagnostics_.keys()
    assert (np.std(model.leave_one_out().mean - np.column_stack([f, slow]), axis=0) < [0.04, 0.06]).all()


@pytest.mark.slow
def test_correlated_outputs_fill_each_others_gaps():
    t, f, y = hours(3000)
    both, gap = np.column_stack([y, 5 - 2 * hours(3000, seed=1)[2]]), slice(1000, 1200)
    both[gap, 1] = np.nan
    model = GPRegressor(correlated_outputs=True).fit(t, both)
    assert model.diagnostics_["inference"] == "vecchia"
    assert rmse(model.predict(t[gap])[:, 1], 5 - 2 * f[gap]) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["auto", "vecchia"])
def test_separable_classes_raise_no_alarm(inference):
    x = np.random.default_rng(0).uniform(size=(5500, 2))
    model = GPClassifier(inference=inference).fit(x[:5200], x[:5200].sum(1) > 1)
    assert model.score(x[5200:], x[5200:].sum(1) > 1) > 0.99
