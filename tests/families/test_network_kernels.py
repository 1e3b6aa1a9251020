"""NNGP, NTK and empirical tangent kernels in models, and GPs on images."""

import gpytorch
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn
from torch.testing import assert_close

import dkgp
from dkgp import GPClassifier, GPRegressor, infinite, kernels, linalg
from dkgp._state import seeded
from dkgp.infinite import Conv, Dense, Flatten, ReLU, Sequential
from dkgp.infinite.evaluation import Limit
from dkgp.solvers import two_stage
from tests.contract import test_posterior as contract
from tests.problems import base, blots, points, small_network

X, Y, X_TEST, Y_TEST = base()
IMAGES, DIGITS = load_digits(return_X_y=True)
IMAGES = IMAGES.reshape(-1, 1, 8, 8).astype(np.uint8)
MLP = Sequential(Dense(1.4, 0.5), ReLU(), Dense(1.4), infinite.Erf(), Dense(1, 0.1))
CNN = Sequential(Conv(3, weight_std=1.4, bias_std=0.1), ReLU(), Flatten(), Dense())
KINDS = {"nngp": kernels.NNGP(MLP), "ntk": kernels.NTK(MLP), "empirical": kernels.EmpiricalNTK(small_network())}


@pytest.mark.parametrize("kind", ["nngp", "ntkgp"])
@pytest.mark.parametrize("standardize", [False, True])
def test_a_fixed_kernels_gp_is_predict_trained(kind, standardize):
    x, y, query = (X - X.mean(0), (Y - Y.mean()) / Y.std(), X_TEST[:5] - X.mean(0))
    options = {"mean": "zero", "noise_variance": 0.05, "optimize": False, "standardize": standardize}
    model = GPRegressor(KINDS[kind.removesuffix("gp") if kind == "ntkgp" else kind], **options).fit(x, y)
    scale = X.std(0) if standardize else 1
    expected = infinite.predict_trained(MLP, x / scale, y, query / scale, kind, diag_reg=0.05, diag_reg_absolute=True)
    assert_close(model.predict(query, return_cov=True, latent=True), tuple(part.numpy() for part in expected))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kernels.NNGP, kernels.NTK])
def test_scales_are_fitted_whatever_the_units(kind):
    x = np.column_stack([X, points(len(X), 2).numpy()])
    choices = [
        GPRegressor(kind(MLP), optimize=False),
        GPRegressor(kind(MLP)),
        GPRegressor(kind(MLP, column_scales=True)),
    ]
    evidence = [model.fit(x, Y).log_marginal_likelihood_value_ for model in choices]
    assert evidence[0] + 1 < evidence[1] < evidence[2] - 1
    relevance, fitted = choices[2].kernel_.column_scales[0], choices[1].kernel_
    assert relevance[:2].min() > 3 * relevance[2:].max()
    assert fitted.net != MLP == fitted.architecture
    assert fitted.net.weighted[1].bias_std == 0
    z = torch.tensor(x[:4])
    both = fitted.net.kernels((z - fitted.center) / fitted.scale)
    assert_close(fitted(z).to_dense(), fitted.variance * both[kind is kernels.NTK])
    moved = GPRegressor(kind(MLP)).fit(1e6 * x + 1e9, 1e-8 * Y)
    np.testing.assert_allclose(1e8 * moved.predict(1e6 * x + 1e9), choices[1].predict(x), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("inference", ["exact", "sparse", "iterative", "variational"])
def test_every_solver_serves_them_in_sums_and_they_save(name, inference, tmp_path):
    model = GPRegressor(KINDS[name] + kernels.RBF(columns=0), inference=inference, max_iter=8).fit(X, Y)
    exact = GPRegressor(model.kernel_, optimize=False, noise_variance=model.noise_variance_).fit(X, Y)
    got = model.predict(X_TEST[:50], return_std=True)
    np.testing.assert_allclose(got, exact.predict(X_TEST[:50], return_std=True), atol=0.03)
    dkgp.save(model, tmp_path / "model.dkgp")
    np.testing.assert_allclose(dkgp.load(tmp_path / "model.dkgp").predict(X_TEST[:50], True), got, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_the_posteriors_contract_holds(name):
    posterior = GPRegressor(KINDS[name], noise_variance=0.05, optimize=False).fit(X, Y).posterior_
    contract.test_batches_of_queries_match_single_ones(posterior)
    contract.test_conditioning_is_bayes_rule_and_leaves_the_original(posterior)
    contract.test_batched_conditioning_matches_each_entry_through_several_steps(posterior)
    contract.check_look_ahead(posterior, (2,), step=1e-6)
    x = contract.X_TEST[:20]
    paths = posterior.sample_paths(2000, torch.Generator().manual_seed(0))
    error = (paths(x).std(0) / posterior(x, latent=True).std - 1).square().mean().sqrt()
    assert error < 1.5 * paths.error + 0.03 < 0.2  # the NTK is rough, and a Nyström basis says what it misses
    at_data = torch.tensor(X[:3], requires_grad=True)  # row 19
    assert torch.autograd.grad((posterior(at_data).mean + posterior(at_data).std).sum(), at_data)[0].abs().max() < 100


@pytest.mark.slow
def test_gpytorch_trains_their_scales():
    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(x))

    x, y = torch.tensor(X), torch.tensor(Y)
    model = Model(x, y, gpytorch.likelihoods.GaussianLikelihood())
    model.kernel = kernels.NTK(MLP, column_scales=[1.0, 1.0], fixed="bias_std")
    evidence, optimizer = (
        gpytorch.ExactMarginalLogLikelihood(model.likelihood, model),
        torch.optim.Adam(model.double().parameters(), 0.1),
    )
    for _ in range(40):
        optimizer.zero_grad()
        (-evidence(model(x), y)).backward()
        optimizer.step()
    assert (model.kernel.weight_std - torch.tensor([1.4, 1.4, 1])).abs().min() > 0.01
    assert model.kernel.bias_std.tolist() == pytest.approx([0.5, 0.1])
    same = GPRegressor(
        model.kernel, mean="zero", noise_variance=model.likelihood.noise.item(), optimize=False, standardize=False
    )
    assert_close(model.eval()(torch.tensor(X_TEST[:5])).mean.detach().numpy(), same.fit(X, Y).predict(X_TEST[:5]))


@pytest.fixture
def pairs(monkeypatch):
    """The sizes of the matrices that infinite networks compute, diagonals aside."""
    sizes, compute = [], Limit.__call__

    def counted(self, x1, x2, scales=None):
        sizes.append(0 if x2 is None and x1.shape[1] == 1 else x1.shape[1] * (x1 if x2 is None else x2).shape[1])
        return compute(self, x1, x2, scales)

    monkeypatch.setattr(Limit, "__call__", counted)
    return sizes


@pytest.mark.slow
def test_a_classifier_on_images(pairs, monkeypatch, tmp_path):
    monkeypatch.setattr("dkgp.solvers.two_stage._SUBSET_WORK", 4e-6)
    model = GPClassifier(kernels.NNGP(CNN), n_inducing=120, max_iter=20).fit(IMAGES[:600:2], DIGITS[:600:2])
    assert (model.diagnostics_["rows_for_scales"], model.n_iter_) == (61, 20)
    assert (model.kernel_.input_shape, model.kernel.input_shape) == ((1, 8, 8), None)
    assert model.kernel_.scale.unique().tolist() == pytest.approx([IMAGES[:600:2].std()])
    assert model.kernel_.net != CNN
    assert model.kernel_.raw_weight_std.requires_grad
    pairs.clear()
    assert model.score(IMAGES[1:600:2], DIGITS[1:600:2]) > 0.93
    assert sum(pairs) == 120 * 300  # once, and not once for each class
    dkgp.save(model.partial_fit(IMAGES[-2:], DIGITS[-2:]), tmp_path / "model.dkgp")
    assert_close(dkgp.load(tmp_path / "model.dkgp").predict_proba(IMAGES[:3]), model.predict_proba(IMAGES[:3]))
    with pytest.raises(ValueError, match=r"shape \(3, 64\).*\(1, 8, 8\)"):
        model.predict(IMAGES[:3].reshape(3, 64))


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
def test_regression_on_labels_is_nearly_as_good_as_the_truth(classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2300, 2))
    logits = 2.5 * np.column_stack([x[:, 0], 1 - x[:, 0], x[:, 1]])[:, :classes]
    y, best = (logits + rng.gumbel(size=logits.shape)).argmax(1), torch.tensor(logits).log_softmax(1).numpy()
    x = x[:, None]  # as images of two pixels
    model = GPClassifier(KINDS["empirical"]).fit(x[:300], y[:300])
    assert model.diagnostics_["solver"] == "regression on the labels"
    got = np.log(model.predict_proba(x[300:]))[np.arange(2000), y[300:]].mean()
    assert got > best[np.arange(300, 2300), y[300:]].mean() - 0.08  # the base rates alone lose over 0.3
    usual = GPClassifier(model.kernel_, inference="variational", optimize=False).fit(x[:300], y[:300])
    assert -300 < model.log_marginal_likelihood_value_ < usual.log_marginal_likelihood_value_  # that bound is the best


@pytest.mark.slow
def test_a_held_kernel_is_computed_once_for_all_steps_and_outputs(pairs):
    labels = np.eye(10)[DIGITS[:100]]
    model = GPRegressor(kernels.NTK(CNN), optimize=False).fit(IMAGES[:100], labels)
    assert sum(pairs) < 1.01 * 100**2
    flat = GPRegressor(kernels.NTK(CNN, (1, 8, 8)), optimize=False).fit(IMAGES[:100].reshape(100, 64), labels[:, 3])
    assert_close(model.predict(IMAGES[100:110])[:, 3], flat.predict(IMAGES[100:110].reshape(10, 64)))


@pytest.mark.slow
def test_a_kernel_too_costly_for_all_pairs_gets_inducing_points(monkeypatch):
    monkeypatch.setattr(two_stage, "_WORK", 64 * 40 * 200)
    ink = IMAGES[:300, 0, :4].sum((1, 2))
    model = GPRegressor(kernels.NNGP(CNN), max_iter=10).fit(IMAGES[:200], ink[:200])
    assert (model.diagnostics_["inference"], model.diagnostics_["n_inducing"]) == ("sparse", 40)
    assert "too costly" in model.diagnostics_["reason"]
    assert model.score(IMAGES[200:300], ink[200:]) > 0.7


with seeded(0):
    CONVOLUTION = nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(), nn.Flatten())
    FLAT = nn.Linear(64, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        None,
        kernels.NNGP(MLP),
        kernels.EmpiricalNTK(CONVOLUTION),
        kernels.EmpiricalNTK(FLAT),
        kernels.DeepKernel(CONVOLUTION, kernels.RBF(5.0)),
    ],
    ids=["default", "dense", "empirical", "flat empirical", "deep"],
)
def test_any_kernel_takes_images(kernel):
    ink = IMAGES[:200, 0, :4].sum((1, 2))
    model = GPRegressor(kernel, max_iter=5, inducing_points=IMAGES[:80]).fit(IMAGES[:100], ink[:100])
    assert model.score(IMAGES[100:200], ink[100:]) > 0.8
    assert model.encode(IMAGES[:2]).shape == (2, *model.posterior_.input_shape) == (2, len(model.encoded_columns_))
    assert kernel is not None or model.kernel_.lengthscale.numel() == 1


def test_a_convolution_on_a_table_names_the_remedy():
    with pytest.raises(ValueError, match=r"Layer 0, Conv.*input_shape"):
        GPRegressor(kernels.NNGP(CNN)).fit(blots()[0].reshape(len(blots()[0]), -1), blots()[1])


@pytest.mark.slow
@given(st.lists(st.tuples(*[st.lists(st.integers(0, 7), min_size=1)] * 2, st.integers(1, 6)), max_size=12))
def test_cached_entries_are_never_stale(requests):
    x = points(8, 2)
    with linalg.kernel_cache():
        for rows, columns, factor in requests:
            got = linalg.cached([torch.tensor(factor)], lambda a, b, k=factor: k * a @ b.T, x[rows], x[columns])
            assert_close(got, factor * x[rows] @ x[columns].T)
            got.zero_()
