"""Units, named columns, and GPyTorch in both directions."""

import copy
import subprocess
import sys

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels as theirs
from gpytorch.constraints import Interval
from gpytorch.priors import LogNormalPrior, NormalPrior, UniformPrior
from sklearn.model_selection import GridSearchCV
from statsmodels.datasets import co2
from torch.testing import assert_close

from dkgp import GPRegressor, kernels
from dkgp.exceptions import AccuracyWarning
from tests.problems import base, dense_gp, small_network

X, Y, X_TEST, Y_TEST = base()
FLEXIBLE = {
    "rbf": kernels.RBF,
    "matern32": lambda: kernels.Matern(1.5),
    "rational": kernels.RationalQuadratic,
    "arccosine": kernels.ArcCosine,
    "mixture": lambda: kernels.SpectralMixture(2),
    "additive": lambda: kernels.RBF(columns=0) + kernels.RBF(columns=[-1]),
    "with a line": lambda: kernels.RBF() + kernels.Linear(),
    "product": lambda: kernels.RBF(columns=0) * kernels.Periodic(columns=1) + kernels.Matern(),
    "theirs": lambda: theirs.ScaleKernel(theirs.MaternKernel(ard_num_dims=2)),
    "theirs by column": lambda: (
        theirs.ScaleKernel(theirs.RBFKernel(active_dims=[0])) + theirs.RQKernel(active_dims=[1])
    ),
    "theirs multiplied": lambda: theirs.ScaleKernel(theirs.RBFKernel() * theirs.PolynomialKernel(2)),
    "mixed sum": lambda: kernels.Linear() + theirs.ScaleKernel(theirs.RBFKernel()),
    "mixed product": lambda: theirs.RBFKernel(active_dims=[0]) * kernels.Matern(columns=1),
    "ours scaled": lambda: theirs.ScaleKernel(kernels.RBF()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FLEXIBLE)
def test_any_kernel_fits_in_any_units_and_is_not_changed(name):
    kernel = FLEXIBLE[name]()
    before = copy.deepcopy(kernel.state_dict())
    model = GPRegressor(kernel).fit(X, Y)
    assert_close(kernel.state_dict(), before)
    assert model.score(X_TEST, Y_TEST) > 0.93
    scale, shift = np.array([1e4, 1e-5]), np.array([1e6, 0])
    rescaled = GPRegressor(kernel).fit(X * scale + shift, 1e5 * Y + 5e6)
    np.testing.assert_allclose((rescaled.predict(X_TEST * scale + shift) - 5e6) / 1e5, model.predict(X_TEST), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", FLEXIBLE)
def test_the_fitted_kernel_is_the_models_prior_in_the_callers_units(name):
    x, y, query = 100 * X, 30 * Y, 100 * X_TEST[:9]
    model = GPRegressor(FLEXIBLE[name](), mean="zero", hyperparameters="point", max_iter=3).fit(x, y)

    def covariance(a, b):
        return model.kernel_(torch.tensor(a), torch.tensor(b)).to_dense().detach().numpy()

    mean, spread, _ = dense_gp(covariance, x, y, model.noise_variance_, query)
    got = model.predict(query, return_cov=True, latent=True)
    np.testing.assert_allclose(got[0], mean, atol=1e-6)
    np.testing.assert_allclose(got[1], spread, atol=1e-5)
    again = GPRegressor(model.kernel_, mean="zero", noise_variance=model.noise_variance_, optimize=False).fit(x, y)
    np.testing.assert_allclose(again.predict(query), mean, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", FLEXIBLE)
def test_sample_paths_have_the_posteriors_spread(name):
    posterior = GPRegressor(FLEXIBLE[name](), hyperparameters="point", max_iter=8).fit(X, Y).posterior_
    paths = posterior.sample_paths(2000, torch.Generator().manual_seed(0))
    ratio = paths(X_TEST[:100]).std(0) / posterior(X_TEST[:100], latent=True).std
    assert (ratio - 1).square().mean().sqrt() < 0.08
    assert paths.error < 0.08


@pytest.mark.slow
def test_poor_sample_paths_say_how_poor():
    x = np.random.default_rng(0).normal(size=(40, 12))
    posterior = GPRegressor(theirs.RQKernel().initialize(lengthscale=0.3), optimize=False).fit(x, x[:, 0]).posterior_
    with pytest.warns(AccuracyWarning, match="far from the data"), pytest.warns(AccuracyWarning, match="off by about"):
        assert posterior.sample_paths(2).error > 0.25
    paths = GPRegressor(theirs.RQKernel()).fit(X, Y).posterior_.sample_paths(2)
    with pytest.warns(AccuracyWarning, match="far from the data"):
        paths([[50.0, 50.0]])


def test_columns_by_name_and_categories():
    frame = pd.DataFrame({"site": ["a", "b", "c"] * 20, "u": X[:, 0], "junk": X[::-1, 0], "v": X[:, 1]})
    model = GPRegressor(kernels.RBF([0.3, 0.4, 5.0], 1.0, columns=["v", "u", "site"]), optimize=False).fit(frame, Y)
    assert model.encoded_columns_ == ["site=a", "site=b", "site=c", "u", "junk", "v"]
    np.testing.assert_allclose(model.lengthscales_, [5, 5, 5, 0.4, np.inf, 0.3])
    by_position = GPRegressor(kernels.RBF([0.3, 0.4, 5.0], 1.0, columns=[3, 1, 0]), optimize=False).fit(frame, Y)
    np.testing.assert_array_equal(by_position.predict(frame.assign(junk=0)), model.predict(frame))
    with pytest.raises(ValueError, match=r"RBF asks for the column 'sight'.*Did you mean 'site'"):
        GPRegressor(kernels.RBF(columns="sight")).fit(frame, Y)
    with pytest.raises(ValueError, match="no column names"):
        GPRegressor(kernels.RBF(columns="u")).fit(X, Y)
    with pytest.raises(ValueError, match="columns 0 to 1"):
        GPRegressor(kernels.RBF(columns=2)).fit(X, Y)


@pytest.mark.parametrize("period", [None, 37.0, 36.5])
def test_a_period_is_in_the_callers_units(period):
    t = np.random.default_rng(0).uniform(1000, 1400, (120, 1))
    y = np.exp(np.sin(2 * np.pi * t[:, 0] / 37)) + 0.05 * np.random.default_rng(1).normal(size=120)
    assert GPRegressor(kernels.Periodic(period)).fit(t, y).kernel_.period.item() == pytest.approx(37, abs=0.03)


@pytest.mark.slow
def test_a_spectral_mixture_extrapolates_two_cycles():
    t = np.arange(300.0)[:, None]
    y = np.sin(t[:, 0] / 2) + 0.6 * np.cos(t[:, 0] / 7) + 0.05 * np.random.default_rng(0).normal(size=300)
    assert GPRegressor(kernels.SpectralMixture(3)).fit(t[:200], y[:200]).score(t[200:], y[200:]) > 0.95


@pytest.mark.slow
def test_twin_terms_find_different_scales():
    t = np.linspace(0, 10, 200)[:, None]
    y = 3 * np.sin(t[:, 0]) + 0.3 * np.sin(12 * t[:, 0]) + 0.03 * np.random.default_rng(0).normal(size=200)
    short, long = sorted(
        k.lengthscale.item() for k in GPRegressor(kernels.RBF() + kernels.RBF()).fit(t, y).kernel_.kernels
    )
    assert long > 5 * short


CO2_KERNELS = {
    "given": lambda: (
        kernels.RBF(50, 50**2) + kernels.RBF(100, 4) * kernels.Periodic(1) + kernels.RationalQuadratic(1, variance=0.25)
    ),
    "lengthscales": lambda: kernels.RBF(50) + kernels.RBF(100) * kernels.Periodic(1) + kernels.Matern(1.5, 1),
    "rough trend": lambda: (
        kernels.Matern(1.5, 50) + kernels.RBF(100) * kernels.Periodic(1) + kernels.RationalQuadratic(1)
    ),
    "period only": lambda: kernels.RBF() + kernels.RBF() * kernels.Periodic(1) + kernels.RationalQuadratic(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CO2_KERNELS)
def test_mauna_loa_five_year_forecast(name):
    ppm = co2.load_pandas().data.co2.resample("MS").mean().dropna()
    year = (ppm.index.year + (ppm.index.month - 0.5) / 12).to_numpy()[:, None]
    past = year[:, 0] < 1997
    forecast = GPRegressor(CO2_KERNELS[name]()).fit(year[past], ppm[past]).predict(year[~past])
    assert np.sqrt(np.mean((forecast - ppm[~past]) ** 2)) < 2


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({"lengthscale": 2.0, "fixed": "lengthscale"}, 1.999999, 2.000001),
        ({"lengthscale_prior": LogNormalPrior(np.log(2.0), 0.001)}, 1.98, 2.02),
        ({"lengthscale_prior": UniformPrior(2.0, 3.0)}, 2.0, 2.05),
        ({"lengthscale_constraint": Interval(0.01, 0.1)}, 0.095, 0.1001),
    ],
)
def test_priors_and_constraints_are_in_the_callers_units(options, low, high):
    lengthscales = GPRegressor(kernels.Matern(**options), noise_variance=0.01).fit(X, Y).lengthscales_
    assert (low <= lengthscales).all()
    assert (lengthscales <= high).all()


@pytest.mark.parametrize(("standardize", "unit"), [(True, (50 * X).std(0)), (False, 1)])
def test_a_gpytorch_kernel_and_its_prior_see_standardised_inputs(standardize, unit):
    kernel = theirs.RBFKernel(lengthscale_prior=NormalPrior(1.5, 1e-4))
    model = GPRegressor(kernel, standardize=standardize).fit(50 * X, Y)
    np.testing.assert_allclose(model.lengthscales_, 1.5 * unit, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from inside GPyTorch
def test_task_codes_reach_an_index_kernel_unscaled():
    task = np.arange(60) % 2
    x, y = np.column_stack([X[:, 0], task]), np.sin(5 * X[:, 0]) * (1 - 2 * task) + (Y - np.sin(5 * X).sum(1))
    kernel = kernels.RBF(columns=0) * theirs.IndexKernel(2, active_dims=[1]).initialize(
        covar_factor=torch.tensor([[0.5], [0.1]])
    )
    assert GPRegressor(kernel).fit(x, y).score(x, y) > 0.95


@pytest.mark.parametrize("mean", ["linear", gpytorch.means.LinearMean(2)], ids=["ours", "theirs"])
def test_a_linear_mean_extrapolates(mean):
    model = GPRegressor(kernels.RBF(300.0, 1.0), mean=mean).fit(1000 * X, 50 * X[:, 0] + Y)
    assert model.predict([[20_000, 500]])[0] == pytest.approx(1000, rel=0.1)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (theirs.RBFKernel(ard_num_dims=5), "ard_num_dims=5, but reads 2"),
        (theirs.RBFKernel(batch_shape=torch.Size([3])), "no batch shape"),
        (kernels.RBF([1, 2, 3]), "has 3 values"),
        (kernels.DeepKernel(small_network(inputs=4), kernels.RBF()), r"network fails on inputs of shape \(60, 2\)"),
    ],
)
def test_a_kernel_that_does_not_suit_the_data_is_refused(kernel, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(kernel).fit(X, Y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_deep_kernel_trains_a_copy_of_its_network(dtype):
    network = small_network(dtype=dtype).append(torch.nn.Dropout(0.5))
    before = copy.deepcopy(network.state_dict())
    model = GPRegressor(kernels.DeepKernel(network, kernels.RBF()), max_iter=15).fit(1e9 + 1e3 * X, Y)
    assert model.score(1e9 + 1e3 * X_TEST, Y_TEST) > 0.9
    assert network.training
    assert_close(network.state_dict(), before)
    assert model.kernel_.network[0].weight.dtype == dtype
    assert not torch.equal(model.kernel_.network[0].weight, network[0].weight)


def test_a_frozen_network_sees_raw_inputs():
    network = small_network().requires_grad_(False)
    kernel = GPRegressor(kernels.DeepKernel(network, kernels.RBF())).fit(X, Y).kernel_
    assert_close(kernel(torch.tensor(X)).to_dense(), kernel.base(network(torch.tensor(X))).to_dense())


@pytest.mark.slow
def test_grid_search_over_kernel_parameters():
    grid = {"kernel__nu": [0.5, 2.5], "kernel__lengthscale": [0.001, 0.5]}
    search = GridSearchCV(GPRegressor(kernels.Matern(), optimize=False), grid, cv=3).fit(X, Y)
    assert search.best_params_ == {"kernel__nu": 2.5, "kernel__lengthscale": 0.5}


class TheirModel(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_our_kernels_train_in_a_gpytorch_model(dtype):
    x, y, query = (torch.tensor(part, dtype=dtype) for part in (X, Y, X_TEST))
    model = TheirModel(
        x, y, kernels.Matern(lengthscale=[1.0, 1.0]) + kernels.Periodic(3.0, columns=0) * theirs.RBFKernel()
    )
    model = model.double() if dtype == torch.float64 else model
    evidence, optimizer = (
        gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model),
        torch.optim.Adam(model.parameters(), 0.1),
    )
    for _ in range(60):
        optimizer.zero_grad()
        (-evidence(model(x), y)).backward()
        optimizer.step()
    prediction = model.eval()(query)
    assert np.sqrt(np.mean((prediction.mean.detach().numpy() - Y_TEST) ** 2)) < 0.2
    assert (prediction.variance > 0).all()


@pytest.mark.slow
def test_botorch_takes_our_kernels_and_importing_it_changes_no_answer():
    script = """
import numpy as np, torch, dkgp
from tests.problems import base
x, y, query, _ = base()
kernel = dkgp.kernels.RBF() * dkgp.kernels.Linear() + dkgp.kernels.RBF()
answer = lambda: dkgp.GPRegressor(kernel).fit(x, y).predict(query, True)
before = answer()
import botorch
from botorch.acquisition import LogExpectedImprovement
from gpytorch.mlls import ExactMarginalLogLikelihood
assert np.array_equal(answer(), before)
model = botorch.models.SingleTaskGP(torch.tensor(x), torch.tensor(y)[:, None], covar_module=dkgp.kernels.Matern())
botorch.fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
torch.manual_seed(0)
options = {"batch_limit": 1}  # before SciPy 1.13, BoTorch would climb from all starts as one problem
best, _ = botorch.optim.optimize_acqf(LogExpectedImprovement(model, y.max()), bounds, 1, 4, 64, options=options)
assert (best - np.pi / 10).abs().max() < 0.1, best
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
