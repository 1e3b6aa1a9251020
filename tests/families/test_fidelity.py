"""`GPRegressor(fidelity=...)`, against a dense solve, known functions and the contract of a posterior."""

import contextlib
import pickle
from functools import cache

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn.base import clone
from torch.testing import assert_close

import dkgp
from dkgp import kernels
from dkgp.exceptions import AccuracyWarning
from dkgp.families import averaging
from tests.contract import test_posterior as contract

pytestmark = pytest.mark.filterwarnings("error")


def forrester(x):
    return (6 * x - 2) ** 2 * np.sin(12 * x - 4)


def table(sizes=(24, 8), seed=0, noise=0.02):
    """Levels 0.5, 1, ... that differ in offset and scale, at unrelated points."""
    rng = np.random.default_rng(seed)
    level = np.repeat(np.arange(len(sizes)), sizes)
    a, b = rng.random((2, len(level)))
    y = np.sin(5 * a) + b + 0.5 * level * a**2 + noise * rng.normal(size=len(a))
    return pd.DataFrame({"a": a, "mesh": (1 + level) / 2, "b": b}), 100 * (len(sizes) - 1 - level) + (-3.0) ** level * y


X, Y = table()
X_TEST, Y_TEST = table((4, 30), seed=1)


def quick(**options):
    return dkgp.GPRegressor(**{"fidelity": "mesh", "hyperparameters": "point", "kernel": kernels.RBF()} | options)


@cache
def fitted(hyperparameters="point"):
    return quick(hyperparameters=hyperparameters).fit(X, Y)


both = pytest.mark.parametrize("how", ["point", pytest.param("auto", marks=pytest.mark.slow)])


def rmse(model, x=X_TEST, y=Y_TEST):
    return np.sqrt(np.mean((model.predict(x) - y) ** 2))


@pytest.mark.parametrize("sizes", [(12, 7, 4), pytest.param((90, 20, 5), marks=pytest.mark.slow)])
def test_three_levels_match_a_dense_solve_in_the_callers_units(sizes):
    (x, y), query, noise = table(sizes), table((2, 2, 3), seed=1)[0], 0.04
    kernel = kernels.RBF(0.4, 2.0, columns=["a", "b"], fixed=["lengthscale", "variance"])
    model = quick(kernel=kernel, noise_variance=noise).fit(x, y)
    first, second = model.diagnostics_["fidelity_factors"]
    level = (2 * pd.concat([x, query]).mesh.to_numpy() - 1).astype(int)
    points, n = pd.concat([x, query])[["a", "b"]].to_numpy(), len(x)
    center, spread = (np.array([of(y[level[:n] == i]) for i in range(3)]) for of in (np.mean, np.std))
    units = spread / spread[-1]
    # Each level in terms of the three independent functions, which have the kernel in their own level's units.
    multiples = (np.array([[1, 0, 0], [first, 1, 0], [first * second, second, 1]]) * units)[level]
    prior = multiples @ multiples.T * 2 * np.exp(-((points[:, None] - points) ** 2).sum(2) / 0.32)
    prior += (2 * spread[level]) ** 2 * (level[:, None] == level)
    mean = center[level] + units[level] * model.posterior_.inner._processes[0].parent.mean(torch.zeros(1, 6)).item()
    seen = prior[:n, :n] + noise * np.eye(n)
    evidence = multivariate_normal(mean[:n], seen).logpdf(y)
    assert model.log_marginal_likelihood_value_ == pytest.approx(evidence, abs=1e-6)
    expected = mean[n:] + prior[n:, :n] @ np.linalg.solve(seen, y - mean[:n])
    prior += 4 * np.outer(spread[level], spread[level])  # the error of the common mean
    covariance = prior[n:, n:] - prior[n:, :n] @ np.linalg.solve(prior[:n, :n] + noise * np.eye(n), prior[:n, n:])
    found = model.predict(query, return_cov=True)
    np.testing.assert_allclose(found[0], expected, atol=1e-7)
    np.testing.assert_allclose(found[1], covariance + noise * np.eye(len(query)), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, kernels.RBF()])
def test_forresters_function_from_four_costly_runs(kernel):
    cheap, costly, grid = np.linspace(0, 1, 11), np.array([0, 0.4, 0.6, 1]), np.linspace(0, 1, 101)
    x = np.column_stack([np.r_[cheap, costly], np.repeat([0, 1], [11, 4])])
    model = dkgp.GPRegressor(kernel, fidelity=1).fit(
        x, np.r_[forrester(cheap) / 2 + 10 * cheap - 10, forrester(costly)]
    )
    mean, std = model.predict(np.column_stack([grid, np.ones(101)]), return_std=True)
    assert np.sqrt(np.mean((mean - forrester(grid)) ** 2)) < 0.2
    assert np.mean(np.abs(mean - forrester(grid)) < 2 * std) > 0.9
    assert model.diagnostics_["fidelity_factors"] == pytest.approx([2], abs=0.05)
    assert model.diagnostics_["hyperparameters"] == "averaged"


def test_a_levels_units_and_the_columns_place_change_nothing():
    moved = quick(fidelity=0).fit(X[["mesh", "a", "b"]].assign(mesh=10 * X.mesh), Y * np.where(X.mesh < 1, -1e6, 1))
    top = X_TEST[X_TEST.mesh == 1]
    found, expected = moved.predict(top.assign(mesh=10), return_std=True), fitted().predict(top, return_std=True)
    np.testing.assert_allclose(found, expected, rtol=1e-2)
    assert rmse(fitted()) < 0.5
    assert fitted().lengthscales_[1] == np.inf


@pytest.mark.slow
def test_each_level_has_its_own_noise():
    x, y = table((80, 40), noise=0)
    model = quick().fit(x, y + np.where(x.mesh < 1, 0.3, 0.05) * np.random.default_rng(2).normal(size=len(y)))
    assert np.sqrt(model.diagnostics_["fidelity_noise_variances"]) == pytest.approx([0.3, 0.05], rel=0.35)
    assert model.noise_variance_ == model.diagnostics_["fidelity_noise_variances"][1]


@both
def test_a_new_row_has_the_mean_of_its_levels_known_noise(how):
    model = quick(hyperparameters=how).fit(X, Y, noise_variance=np.where(X.mesh < 1, 0.01, 0.04))
    noisy, latent = (model.predict(X_TEST, return_std=True, latent=one)[1] for one in (False, True))
    np.testing.assert_allclose(noisy**2 - latent**2, np.where(X_TEST.mesh < 1, 0.01, 0.04))


def test_weights_are_repeats():
    weights = np.arange(len(X)) % 3
    repeated = quick().fit(X.loc[X.index.repeat(weights)], Y.repeat(weights))
    np.testing.assert_allclose(quick().fit(X, Y, weights).predict(X_TEST), repeated.predict(X_TEST), atol=1e-5)


@pytest.mark.slow
def test_an_unrelated_cheap_level_is_left_out():
    x = np.column_stack([np.r_[np.linspace(0, 1, 20), np.linspace(0, 1, 7)], np.repeat([0, 1], [20, 7])])
    y = np.where(x[:, 1], np.sin(3 * x[:, 0]), np.random.default_rng(0).normal(size=27))
    model = dkgp.GPRegressor(fidelity=1, hyperparameters="point").fit(x, y)
    assert model.diagnostics_["fidelity_factors"] == [0]
    assert model.predict([[0.4, 1]]) == pytest.approx(np.sin(1.2), abs=0.01)


def test_one_costly_run_shifts_the_cheap_level():
    x = np.column_stack([np.r_[np.linspace(0, 1, 12), 0.3], np.repeat([0, 1], [12, 1])])
    model = quick(fidelity=1).fit(x, np.sin(5 * x[:, 0]) + 7 * x[:, 1])
    assert model.predict([[0.9, 1]]) == pytest.approx(np.sin(4.5) + 7, abs=0.4)


@pytest.mark.slow
def test_categories_gaps_two_outputs_and_a_warp():
    def extended(x):
        return x.assign(site=np.where(x.index % 2, "north", "south"), c=np.where(x.index % 5, x.a * x.b, np.nan))

    def targets(x, y):
        return np.exp(np.column_stack([y + x.index % 2, -y]) / 10)

    model = quick(kernel=None, warp="log").fit(extended(X), targets(X, Y))
    np.testing.assert_allclose(model.predict(extended(X_TEST)), targets(X_TEST, Y_TEST), rtol=0.3)
    assert model.noise_variance_.shape == (2,)
    assert model.leave_one_out().mean.shape == (len(X), 2)
    assert "fidelity_factors" in model.summary()


class Unregistered(gpytorch.kernels.RBFKernel):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=3)),
        kernels.Matern(columns="a") + kernels.Linear(columns="b"),
        gpytorch.kernels.ScaleKernel(Unregistered()),
    ],
)
def test_the_callers_kernel_is_copied_used_and_saved(kernel, tmp_path):
    before = [one.clone() for one in kernel.parameters()]
    model = quick(kernel=kernel).fit(X, Y)
    assert rmse(model) < 0.5
    assert all(map(torch.equal, before, kernel.parameters()))
    supplied = {"kernel__base_kernel": Unregistered()} if Unregistered in map(type, kernel.modules()) else {}
    with pytest.warns(UserWarning, match="kernel__base_kernel=") if supplied else contextlib.nullcontext():
        dkgp.save(model, tmp_path / "model")
    np.testing.assert_allclose(dkgp.load(tmp_path / "model", **supplied).predict(X_TEST), model.predict(X_TEST))


@both
def test_files_pickles_and_clones(how, tmp_path):
    model = fitted(how)
    dkgp.save(model, tmp_path / "model")
    for other in dkgp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_allclose(other.predict(X_TEST, return_std=True), model.predict(X_TEST, return_std=True))
        assert other.diagnostics_ == model.diagnostics_
    assert clone(model).fidelity == "mesh"


def test_a_pickle_from_before_the_option_still_fits():
    old = pickle.loads(pickle.dumps(dkgp.GPRegressor(hyperparameters="point", max_iter=2)))
    del vars(old)["fidelity"]
    assert old.fit(X, Y).get_params()["fidelity"] is None


def test_more_rows_a_warm_start_and_leaving_one_out():
    model = quick(warm_start=True, noise_variance=0.001).fit(X[:-1], Y[:-1])
    alone, first = model.predict(X[-1:], return_std=True), model.n_iter_
    left_out = model.partial_fit(X[-1:], Y[-1:]).leave_one_out()
    np.testing.assert_allclose([left_out.mean[-1:], left_out.std[-1:]], alone, rtol=1e-6)
    assert model.fit(X, Y).n_iter_ < first
    assert model.fit(*table((12, 7, 4))).diagnostics_["fidelity_levels"] == [0.5, 1, 1.5]


def test_a_stream_is_refitted_for_a_new_level():
    x, y = table((16, 7, 3))
    model = quick().partial_fit(x[:23], y[:23]).partial_fit(x[23:], y[23:])
    assert model.diagnostics_["fidelity_levels"] == [0.5, 1, 1.5]


@both
def test_components_add_up(how):
    parts = fitted(how).predict_components(X_TEST)
    assert list(parts) == ["mean", "lowest level", "discrepancy 1"]
    np.testing.assert_allclose(sum(part.mean for part in parts.values()), fitted(how).predict(X_TEST), atol=1e-5)


@both
def test_conditioning_is_bayes_rule_across_levels(how):
    posterior, x, y = fitted(how).posterior_, fitted().encode(X_TEST[2:8]), torch.tensor(Y_TEST[2:5])
    prior = posterior(x, joint=True, latent=True)
    each = [contract.conditioned(part, y, 0.02) for part in getattr(prior, "components", [prior])]
    evidence, means, _ = map(torch.stack, zip(*each, strict=True))
    assert_close(posterior.condition_on(x[:3], y, 0.02).mean(x[3:]), evidence.softmax(0) @ means)
    batched = posterior.condition_on(x[:4].view(2, 2, 3), torch.tensor(Y_TEST[2:6]).view(2, 2))(x, joint=True)
    single = posterior.condition_on(x[2:4], Y_TEST[4:6])(x, joint=True)
    assert_close(batched.covariance[1], single.covariance)
    assert_close(single.covariance.diagonal(), posterior.condition_on(x[2:4], Y_TEST[4:6])(x).variance)
    assert posterior(x[:0]).mean.shape == (0,)


@pytest.mark.slow
def test_a_large_joint_mixture_agrees_with_a_small_one():
    posterior, x = fitted("auto").posterior_, fitted().encode(table((150, 150), seed=2)[0])
    assert_close(posterior(x, joint=True).covariance[::50, ::50], posterior(x[::50], joint=True).covariance)


@pytest.mark.slow
@both
def test_sample_paths_have_the_posteriors_law(how):
    posterior, x = fitted(how).posterior_, fitted().encode(X_TEST[:8])
    values, exact = posterior.sample_paths(1000, torch.Generator().manual_seed(0))(x), posterior(x, latent=True)
    assert ((values.mean(0) - exact.mean) / exact.std).abs().max() < 0.15
    assert (values.std(0) / exact.std - 1).abs().max() < 0.25


@pytest.mark.slow
@both
def test_botorch_gets_gradients_in_the_other_columns(how):
    model = dkgp.bo.as_botorch(fitted(how))

    def moments(x):
        found = model.posterior(torch.stack([x[..., 0], torch.ones_like(x[..., 0]), x[..., 1]], -1))
        return found.mean, found.variance

    x = torch.tensor([[[0.2, 0.3], [0.7, 0.1]]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(moments, x, atol=1e-4)


@pytest.mark.slow
def test_plots_keep_to_the_highest_level(figures):
    axes = dkgp.plot.slices(fitted(), X)
    assert [panel.get_xlabel() for panel in axes] == ["a", "b"]
    assert np.abs(axes[0].lines[0].get_ydata()).max() < 10  # the cheap level is near 100
    assert len(dkgp.plot.slices(fitted(), X, "mesh")[0].lines[0].get_xdata()) == 2
    assert len(dkgp.plot.surface(fitted(), X)) == len(dkgp.plot.components(fitted(), X)) == 2


def test_too_many_rows_to_average_are_announced(monkeypatch):
    monkeypatch.setattr(averaging, "MOST_INPUTS", 20)
    with pytest.warns(AccuracyWarning, match="only 8 row.*too narrow"):
        quick(hyperparameters="auto").fit(X, Y)


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({}, X.assign(mesh=2), "fidelity, column 'mesh', has only one level, 2"),
        ({}, X.assign(mesh=X.a), "fidelity, column 'mesh', has 32 levels.*at most 8"),
        ({}, X.assign(mesh=X.mesh.map({0.5: "coarse", 1: "fine"})), "fidelity, column 'mesh', must hold numbers"),
        ({}, X.assign(mesh=X.mesh.where(X.a > 0.1)), "fidelity, column 'mesh', is missing"),
        ({}, X[["mesh"]], "fidelity, column 'mesh', is the only column"),
        ({}, X.to_numpy(), "fidelity names the column 'mesh', but X has no column names"),
        ({"fidelity": "mash"}, X, "fidelity names the column 'mash'.*'mesh'"),
        ({"fidelity": 3}, X, "fidelity is column 3"),
        ({"fidelity": True}, X, "fidelity must be the name or the position"),
        ({"kernel": kernels.RBF(columns=["a", "mesh"])}, X, "column 'mesh' is the fidelity"),
        ({"likelihood": "student_t"}, X, "fidelity cannot be combined with a likelihood"),
        ({"mean": "linear"}, X, "fidelity cannot be combined with a mean"),
        ({"inference": "sparse"}, X, "fidelity cannot be combined with an inference"),
        ({"n_neighbors": 4}, X, "fidelity cannot be combined with n_neighbors"),
        ({"n_inducing": 4}, X, "fidelity cannot be combined with n_inducing"),
        ({"optimize": False}, X, "fidelity cannot be combined with optimize"),
        ({"correlated_outputs": True}, X, "fidelity cannot be combined with correlated_outputs"),
        ({"exposure": "a"}, X, "fidelity cannot be combined with exposure"),
    ],
)
def test_a_bad_fit_is_refused(options, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick(**options).fit(x, Y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict(X.assign(mesh=0.75)), "column 'mesh', has 0.75.*levels 0.5, 1"),
        (lambda m: m.predict(X.assign(mesh=np.nan)), "column 'mesh', is missing"),
        (lambda m: m.partial_fit(X.assign(mesh=2), Y), "column 'mesh', has 2.*call fit"),
        (lambda m: m.partial_fit(X, Y, censored=X.a > 0.5), "fidelity cannot be combined with censored"),
        (lambda m: clone(m).fit(X, Y, censored=X.a > 0.5), "fidelity cannot be combined with exposure or censored"),
    ],
)
def test_bad_rows_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(fitted())
