"""Deep kernel estimators, on problems where the network matters. The contract suite's is won by the plain GP."""

import copy
from contextlib import nullcontext
from functools import cache

import gpytorch
import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from torch import nn

import dkgp
from dkgp import DeepKernelClassifier, DeepKernelRegressor, kernels
from dkgp._state import seeded
from dkgp.exceptions import AccuracyWarning, ModelFileError
from tests.contract import test_posterior as contract
from tests.problems import base, dense_gp, small_network

X, Y, X_TEST, Y_TEST = base()
IMAGES, DIGITS = load_digits(return_X_y=True)
IMAGES = IMAGES.reshape(-1, 1, 8, 8).astype(np.uint8)


def jump(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(rows, 2))
    return x, 2.0 * (x.sum(1) > 1) + 0.1 * rng.normal(size=rows)


def mlp(activation=nn.Tanh, *middle):
    with seeded(0):
        return nn.Sequential(nn.Linear(2, 16), *middle, activation(), nn.Linear(16, 2))


@pytest.fixture
def network_only(monkeypatch):
    """Leaves no plain GP to fall back on, so that the network's own result is tested."""
    monkeypatch.setattr("dkgp.families.DeepKernelLearning._fit_plain", lambda *_: None)


@cache
def on_jump(inference):
    return DeepKernelRegressor(inference=inference, max_iter=400, batch_size=96).fit(*jump(400))


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["exact", "variational"])
@pytest.mark.filterwarnings("ignore:.*each left out")  # intervals fail at the jump
def test_the_network_wins_on_a_jump_and_stays_honest(inference):
    model, (x, y) = on_jump(inference), jump(2000, seed=1)
    assert model.diagnostics_["network_share"] > 0
    mean, std = model.predict(x, return_std=True)
    plain = dkgp.GPRegressor().fit(*jump(400))
    assert np.median(model.predict_dist(x).log_prob(y)) > np.median(plain.predict_dist(x).log_prob(y)) + 0.3
    assert np.mean(np.abs(y - mean) < 1.96 * std) > 0.9
    near, far = (model.predict_dist(points, latent=True).std for points in (x, x + 6))
    assert far.min() > 5 * np.median(near)


@pytest.mark.slow
def test_the_posterior_is_the_gp_of_its_kernel():
    model, (x, y) = on_jump("exact"), jump(400)
    level = model.predict([[1e5, -3e5]])[0]
    kernel = lambda a, b: model.kernel_(torch.tensor(a), torch.tensor(b)).to_dense().detach().numpy()  # noqa: E731
    mean, covariance, evidence = dense_gp(kernel, x, y, model.noise_variance_, X_TEST[:5], level)
    got = model.predict(X_TEST[:5], return_cov=True, latent=True)
    np.testing.assert_allclose(np.column_stack(got), np.column_stack([mean, covariance]), atol=1e-6)
    assert model.log_marginal_likelihood_value_ == pytest.approx(evidence, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["exact", "variational"])
def test_the_posteriors_contract_holds_through_the_network(inference):
    posterior = on_jump(inference).posterior_
    contract.test_batches_of_queries_match_single_ones(posterior)
    contract.test_conditioning_is_bayes_rule_and_leaves_the_original(posterior)
    contract.test_batched_conditioning_matches_each_entry_through_several_steps(posterior)
    contract.check_look_ahead(posterior, (2,), step=1e-5)  # rounding swamps a smaller one
    x = contract.X_TEST[:40]
    draws, exact = posterior.sample_paths(2000, torch.Generator().manual_seed(0))(x), posterior(x, latent=True)
    assert ((draws.mean(0) - exact.mean) / exact.std).abs().max() < 0.15
    assert (draws.std(0) / exact.std - 1).abs().median() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["exact", "variational"])
def test_units_do_not_reach_the_network(inference):
    (x, y), scale = jump(300), np.array([1e4, 1e-5])
    plain, moved = (DeepKernelRegressor(inference=inference, max_iter=40) for _ in range(2))
    plain.fit(x, y), moved.fit(x * scale, 1e-30 * y)
    torch.testing.assert_close(moved.network_.state_dict(), plain.network_.state_dict(), atol=1e-4, rtol=0)
    got = np.array(moved.predict(X_TEST * scale, return_std=True)) * 1e30
    np.testing.assert_allclose(got, plain.predict(X_TEST, return_std=True), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_row_18_little_data(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(1100, 5))
    y = np.sin(2 * x[:, 0]) + x[:, 1] / 2 + 0.3 * rng.normal(size=1100)
    deep, plain = (family().fit(x[:100], y[:100]) for family in (DeepKernelRegressor, dkgp.GPRegressor))
    low, high = deep.predict_dist(x[100:]).interval(0.95)
    assert np.mean((low < y[100:]) & (y[100:] < high)) > 0.85
    assert np.subtract(*(m.predict_dist(x[100:]).log_prob(y[100:]).mean() for m in (deep, plain))) > -0.1
    near, far = (np.median(deep.predict_dist(points, latent=True).std) for points in (x[:100], x[:100] + 20))
    assert far > 5 * near


@pytest.mark.parametrize("frozen", [False, True])
def test_uncertainty_grows_where_the_network_saturates(frozen):
    with seeded(0):
        network = nn.Sequential(nn.Linear(2, 1), nn.Tanh())
    network[0].weight.data.fill_(20.0), network[0].bias.data.fill_(-20.0 * frozen)
    model = DeepKernelRegressor(network.requires_grad_(not frozen), max_iter=40).fit(*jump(300))
    assert model.diagnostics_["network_share"] > 0
    near, far = (model.predict_dist(points, latent=True).std for points in (X_TEST, X_TEST + 6))
    assert far.min() > 5 * np.median(near)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        kernels.SpectralMixture(2),
        kernels.RBF([1.0, 2.0, 3.0]) + kernels.Linear(),
        gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=4)),
    ],
    ids=["spectral mixture", "sum", "gpytorch"],
)
@pytest.mark.parametrize("inference", ["exact", "variational"])
@pytest.mark.filterwarnings("ignore:.*each left out")  # intervals fail at the jump
def test_any_base_kernel(kernel, inference, network_only):
    options = {"inference": inference, "n_inducing": 32, "max_iter": 400, "batch_size": 64}
    model = DeepKernelRegressor(kernel=kernel, **options).fit(*jump(400))
    assert model.history_[-1]["stage"] == "main"
    assert model.diagnostics_["network_share"] > 0
    assert any(type(part) is type(kernel) for part in model.kernel_.kernels[0].base.modules())
    assert model.score(*jump(500, seed=1)) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", ["student_t", "heteroscedastic", "poisson"])
@pytest.mark.filterwarnings("ignore:.*each left out")  # intervals fail at the jump
def test_other_likelihoods(likelihood, network_only):
    (x, y), (x_test, y_test), rng = jump(400), jump(500, seed=1), np.random.default_rng(0)
    if likelihood == "poisson":
        y, y_test = (rng.poisson(np.where(values > 1, 60, 3)) for values in (y, y_test))
    model = DeepKernelRegressor(likelihood=likelihood, n_inducing=32, max_iter=300, batch_size=64).fit(x, y)
    low, high = model.predict_dist(x_test).interval(0.9)
    assert model.diagnostics_["network_share"] > 0
    assert 0.82 < np.mean((low <= y_test) & (y_test <= high)) < 0.98
    assert model.score(x_test, y_test) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_row_20_the_callers_network_is_unchanged_and_predictions_repeat(training):
    network = nn.Sequential(mlp(nn.ReLU, nn.BatchNorm1d(16), nn.Dropout(0.2)), nn.Linear(2, 1), nn.Flatten(0))
    before = copy.deepcopy(network.train(training).state_dict())
    first, second = (DeepKernelRegressor(network, max_iter=60, batch_size=79).fit(*jump(100)) for _ in range(2))
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert network.training == training
    assert all(parameter.grad is None for parameter in network.parameters())
    assert not torch.equal(first.network_[1].weight, network[1].weight)
    np.testing.assert_array_equal(first.predict(X_TEST), second.predict(X_TEST))
    np.testing.assert_allclose(first.predict(X_TEST[:1]), first.predict(X_TEST)[:1], atol=1e-5)


class Counted(nn.Linear):
    rows = 0

    def forward(self, x):
        Counted.rows += len(x)
        return super().forward(x)


@pytest.mark.parametrize("partly", [False, True])
def test_frozen_layers_see_raw_inputs_and_run_no_more_for_more_steps(partly):
    frozen, counts = nn.Sequential(Counted(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.5)).requires_grad_(False), []
    network = nn.Sequential(frozen, nn.Linear(8, 2)) if partly else frozen
    for steps in 2, 30:
        Counted.rows, model = 0, DeepKernelRegressor(network, max_iter=steps)
        model.fit(X + 3, Y)
        counts.append(Counted.rows)
    assert counts[0] == counts[1] < (2.5 if partly else 1.5) * len(X)
    kept = model.network_[0] if partly else model.network_
    torch.testing.assert_close(kept.state_dict(), frozen.state_dict(), atol=0, rtol=0)
    assert model.posterior_._kernel.center is None


def test_tokens():
    ids = np.random.default_rng(0).integers(6, size=(300, 4))
    with seeded(0):
        network = nn.Sequential(nn.Embedding(6, 3), nn.Flatten(), nn.Linear(12, 2))
    model = DeepKernelClassifier(network, max_iter=150, n_inducing=16, learning_rate=0.03)
    assert model.fit(ids[:200], ids[:200, 0] % 2).score(ids[200:], ids[200:, 0] % 2) > 0.95


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(5, 2), nn.Linear(4, 1)

    def forward(self, x):
        return self.linear(torch.cat([self.embedding(x[:, 0].long()), x[:, 1:]], 1)).squeeze()


def test_codes_beside_numbers(network_only):
    (x, y), codes = jump(300), np.arange(300) % 5
    with seeded(0):
        model = DeepKernelRegressor(Mixed(), max_iter=100, learning_rate=0.05).fit(np.column_stack([codes, x]), y)
    assert model.predict([[3, 0.9, 0.8]])[0] - model.predict([[3, 0.1, 0.2]])[0] == pytest.approx(2, abs=0.3)


class Noisy(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:On .* rows, each left out")
@pytest.mark.parametrize("noise", [1e-4, 0.3])
def test_added_rows_warn_once_where_the_inducing_points_miss_far_more_than_the_noise(noise):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (700, 4))
    y = np.sin(3 * x[:, 0] * x[:, 1]) + np.abs(x[:, 2]) + noise * rng.normal(size=700)
    model = DeepKernelRegressor(n_inducing=16, max_iter=60).fit(x[:600], y[:600], noise_variance=noise**2)
    with pytest.warns(AccuracyWarning, match="added rows.*fit on all") if noise < 0.01 else nullcontext():
        model.partial_fit(x[600:650], y[600:650], noise_variance=noise**2)
    model.partial_fit(x[650:], y[650:], noise_variance=noise**2)


@pytest.mark.slow
def test_images(tmp_path):
    model = DeepKernelClassifier(max_iter=60, batch_size=64, n_inducing=48).fit(IMAGES[::2], DIGITS[::2])
    test = IMAGES[1::2]
    assert model.score(test, DIGITS[1::2]) > 0.94
    assert model.posterior_.input_shape == (1, 8, 8)
    noise = np.random.default_rng(0).integers(17, size=(50, 1, 8, 8))
    strange, usual = (model.predict_dist(x, latent=True).variance.mean(1) for x in (noise, test))
    assert strange.min() > np.quantile(usual, 0.95)
    dkgp.save(model.partial_fit(test[:3], DIGITS[1:6:2]), tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp")
    np.testing.assert_allclose(
        loaded.predict_proba(torch.tensor(test[:9] * 1.0)), model.predict_proba(test)[:9], atol=1e-5
    )
    with pytest.raises(ValueError, match=r"shape \(5, 1, 8, 7\).*\(1, 8, 8\)"):
        model.predict(test[:5, :, :, :7])


def test_images_without_channels_for_regression():
    ink = IMAGES[:300, 0, :4].sum((1, 2))
    model = DeepKernelRegressor(max_iter=20).fit(list(IMAGES[:200, 0]), ink[:200])
    assert model.score(IMAGES[200:300, 0], ink[200:]) > 0.8


class Own(nn.Linear):
    bend = staticmethod(torch.sin)

    def forward(self, x):
        return self.bend(super().forward(x))


def test_an_own_network_is_supplied_again_and_checked(tmp_path):
    model, path = DeepKernelRegressor(Own(2, 3), max_iter=5).fit(X, np.column_stack([Y, -Y])), tmp_path / "model.dkgp"
    with pytest.warns(UserWarning, match=r"load\(path, network=Own\(...\)\)"):
        dkgp.save(model, path)
    np.testing.assert_array_equal(dkgp.load(path, network=Own(2, 3)).predict(X_TEST), model.predict(X_TEST))
    wrong = Own(2, 3)
    wrong.bend = torch.cos
    with pytest.raises(ModelFileError, match="features differ"):
        dkgp.load(path, network=wrong)


def test_a_warm_start_is_never_judged_on_rows_that_it_has_seen():
    x, y = jump(140)
    model = DeepKernelRegressor(mlp(), max_iter=5, warm_start=True).fit(x[:100], y[:100])
    seen, weights = len(model._record.warm[0].seen), model.network_[0].weight.clone()
    assert model.set_params(max_iter=0, random_state=1).fit(x[:103], y[:103]).diagnostics_["held_out_rows"] == 20
    assert torch.equal(model.network_[0].weight, weights)
    assert (seen, len(model._record.warm[0].seen)) == (80, 83)


def test_validation_data_takes_the_place_of_held_out_rows():
    model = DeepKernelRegressor(mlp(), max_iter=5).fit(X, Y, validation_data=(X_TEST, Y_TEST))
    assert (model.diagnostics_["held_out_rows"], len(model._record.warm[0].seen)) == (500, 60)


class Fragile(nn.Linear):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x) * (torch.nan if self.training and self.steps > 30 else 1)


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["exact", "variational"])
def test_features_that_stop_being_finite_roll_back(inference):
    with pytest.warns(ConvergenceWarning, match="last good"):
        model = DeepKernelRegressor(Fragile(2, 2), inference=inference, max_iter=50).fit(X, Y)
    assert model.diagnostics_["stopped"] == "diverged"
    assert model.score(X_TEST, Y_TEST) > 0.9


def test_too_few_images_are_announced():
    with pytest.warns(AccuracyWarning, match="too few"):
        DeepKernelClassifier().fit(IMAGES[:4], DIGITS[:4])


class Pair(nn.Linear):
    def forward(self, x):
        return x, x


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"network": small_network(5)}, X, r"shape \(2,\).*Linear takes shape \(5,\)"),
        ({"network": nn.Conv2d(3, 2, 3)}, IMAGES[:60], r"shape \(1, 8, 8\).*Conv2d takes shape \(3, height, width\)"),
        ({"network": nn.Sequential(small_network(), nn.Flatten(0))}, X, r"shape \(3, 2\) into shape \(9,\)"),
        ({"network": Pair(2, 2)}, X, "must return one tensor"),
        ({"network": nn.Threshold(9, torch.inf)}, X, "NaN or infinite features"),
        ({"network": Noisy(2, 8)}, X, "training=self.training"),
        ({"network": nn.BatchNorm1d(2, track_running_stats=False)}, X, "running statistics"),
        ({"network": nn.Embedding(3, 2)}, X, "X has fractions"),
        ({"network": nn.Linear}, X, "Call the class"),
        ({"network": kernels.RBF()}, X, "as kernel="),
        ({"network": mlp(), "kernel": kernels.RBF([1.0] * 5)}, X, "5 values.*2 column"),
        ({}, IMAGES[:60].transpose(0, 2, 3, 1), r"channels-last.*transpose\(0, 3, 1, 2\)"),
        ({}, np.where(IMAGES[:60] == 16, np.nan, 0), "X contains NaN"),
        ({}, np.zeros((60, 1, 2, 5, 5)), "Pass a network"),
        ({"inference": "exact", "likelihood": "student_t"}, X, "cannot serve"),
        ({"inference": "iterative"}, X, "not an option"),
    ],
)
def test_bad_input_is_refused_before_training(options, x, message, monkeypatch):
    monkeypatch.setattr("dkgp.training.adam.Descent.descend", lambda *_: pytest.fail("training began"))
    with pytest.raises((ValueError, TypeError), match=message):
        DeepKernelRegressor(**options).fit(x, Y)
