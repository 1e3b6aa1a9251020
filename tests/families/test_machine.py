import math
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes, load_digits
from torch.testing import assert_close

import dkgp
from dkgp import DeepKernelMachineClassifier, DeepKernelMachineRegressor, kernels, models
from dkgp.exceptions import AccuracyWarning
from tests.problems import base

X, Y, X_TEST, Y_TEST = base()
DIGITS = load_digits()
IMAGES, LABELS = DIGITS.images[:, None].astype(np.uint8), DIGITS.target
SMALL = {"architecture": "resnet", "depth": 2, "n_inducing": [8, 16], "max_iter": 10}


@pytest.fixture(scope="module")
def resnet():
    return DeepKernelMachineClassifier(**SMALL | {"n_inducing": 16, "max_iter": 150}).fit(IMAGES[::2], LABELS[::2])


@pytest.fixture(scope="module")
def ink():
    return DeepKernelMachineRegressor(**SMALL | {"max_iter": 40}).fit(IMAGES[:300], IMAGES[:300].sum((1, 2, 3)))


@pytest.mark.slow
def test_xor_needs_learned_features():
    x = np.random.default_rng(1).normal(size=(2000, 20))
    y = x[:, 0] * x[:, 1] > 0
    machine, limit = DeepKernelMachineClassifier(), DeepKernelMachineClassifier(regularization=math.inf, max_iter=100)
    assert machine.fit(x[:1000], y[:1000]).score(x[1000:], y[1000:]) > 0.95
    assert limit.fit(x[:1000], y[:1000]).score(x[1000:], y[1000:]) < 0.85


@pytest.mark.slow
def test_regularisation_holds_each_layer_to_its_kernel():
    def moved(weights):
        model = DeepKernelMachineRegressor(regularization=weights, n_inducing=15, max_iter=100).fit(X, np.sign(Y))
        return [layer.raw_factor.norm().item() for layer in model.model_.layers[1::2]]

    free, firm, mixed = moved(0.01), moved(100), moved([math.inf, 0.01])
    assert min(free) > 3 * max(firm) > 0
    assert mixed[0] == 0 < mixed[1]


@pytest.mark.slow
def test_a_machine_that_learns_nothing_gives_way_to_its_nngp():
    noise = np.random.default_rng(0).normal(size=60)
    model = DeepKernelMachineRegressor(max_iter=50).fit(X, noise)
    limit = DeepKernelMachineRegressor(regularization=math.inf, max_iter=50).fit(X, noise)
    assert model.diagnostics_["regularization"] == [math.inf] * 2
    np.testing.assert_allclose(model.predict(X_TEST, True), limit.predict(X_TEST, True), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"depth": 1},
        {"depth": 5},
        {"regularization": 0},
        pytest.param(
            {"stochastic": True, "divergence": "taylor", "dtype": "float32"},
            # On so quiet a target the Wishart draws can do more harm than good, and the start is then rightly kept.
            marks=pytest.mark.filterwarnings("ignore:Training left the machine"),
        ),
        {"kernel": kernels.NormalizedGaussian(0.3)},
        {"kernel": kernels.RationalQuadratic() + kernels.Linear()},
        {"inducing_points": X[:25]},
    ],
    ids=lambda options: " ".join(options),
)
def test_each_dense_form_fits_and_saves(options, tmp_path):
    x, y, x_test, y_test = base(rows=150)
    model = DeepKernelMachineRegressor(**{"regularization": 1.0, "max_iter": 20, "n_inducing": 40} | options).fit(x, y)
    mean, std = model.predict(x_test, return_std=True)
    assert model.score(x_test, y_test) > 0.9
    assert np.mean(np.abs(mean - y_test) < 1.96 * std) > 0.88
    dkgp.save(model, tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp")
    np.testing.assert_allclose(loaded.predict(x_test, True), [mean, std], atol=1e-8)
    np.testing.assert_allclose(loaded.gram_matrices(x[:3]), model.gram_matrices(x[:3]))
    assert dkgp.GPRegressor(loaded.kernel_).fit(x_test[:100], 50 * y_test[:100]).score(x_test, 50 * y_test) > 0.9


@pytest.mark.slow
def test_a_learned_kernel_is_smooth_and_has_good_sample_paths():
    posterior = DeepKernelMachineRegressor(regularization=0.1, max_iter=40, n_inducing=20).fit(X, Y).posterior_
    x = torch.tensor(np.vstack([X[:1], X_TEST[:2], [[4, -3]]]), requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: posterior(x, joint=True).covariance, x, atol=1e-4)
    values = posterior.sample_paths(2000, torch.Generator().manual_seed(0))(x.detach())
    assert_close(values.std(0), posterior(x.detach(), latent=True).std, rtol=0.1, atol=0)


@pytest.mark.slow
def test_many_rows_use_the_trained_inducing_points():
    x, y, x_test, y_test = base(rows=2500)
    model = DeepKernelMachineRegressor(n_inducing=20, max_iter=150).fit(x, y)
    assert model.diagnostics_["inference"] == "variational"
    assert model.predict_dist(x_test).log_prob(y_test).mean() > 0.75  # the truth has 0.88


@pytest.mark.slow
def test_the_resnet_learns_digits_and_knows_how_well(resnet):
    probs, labels = resnet.predict_proba(IMAGES[1::2]), LABELS[1::2]
    assert np.mean(probs.argmax(1) == labels) > 0.95
    assert probs.max(1).mean() == pytest.approx(np.mean(probs.argmax(1) == labels), abs=0.04)


@pytest.mark.slow
def test_a_resnets_prediction_does_not_depend_on_its_batch(resnet):
    whole = resnet.predict_proba(np.concatenate([IMAGES[:40], 255 * np.ones_like(IMAGES[:200])]))
    np.testing.assert_allclose(resnet.predict_proba(IMAGES[7:8].astype(float)), whole[7:8], atol=1e-5)


@pytest.mark.slow
def test_its_gram_matrices_come_to_show_the_classes(resnet):
    grams, same = resnet.gram_matrices(IMAGES[1:200:2]), LABELS[1:200:2, None] == LABELS[1:200:2]
    likeness = [np.corrcoef(gram.ravel(), same.ravel())[0, 1] for gram in grams]
    assert len(grams) == 5
    assert likeness[-1] > max(0.6, likeness[0] + 0.2)


@pytest.mark.slow
def test_a_resnets_kernel_is_low_rank_plus_diagonal_and_serves_another_gp(ink):
    flat = torch.tensor(IMAGES[300:340]).flatten(1).double()
    matrix, features = ink.kernel_(flat).to_dense().detach(), ink.kernel_.embed(flat)
    low_rank = ink.kernel_.base.variance * features[:, :16] @ features[:, :16].T
    assert_close(matrix - torch.diag(matrix.diagonal()), low_rank - torch.diag(low_rank.diagonal()))
    assert (matrix.diagonal() > low_rank.diagonal()).all()
    totals = IMAGES.sum((1, 2, 3))
    assert (
        dkgp.GPRegressor(ink.kernel_).fit(IMAGES[300:400], totals[300:400]).score(IMAGES[400:600], totals[400:600])
        > 0.7
    )


@pytest.mark.slow
def test_a_resnets_posterior_conditions_draws_and_saves(ink, tmp_path):
    posterior, x = ink.posterior_, torch.tensor(IMAGES[500:504]).double()
    prior = posterior(x, joint=True, latent=True)
    gain = prior.covariance[0] / (prior.variance[0] + 2.0)
    assert_close(
        posterior.condition_on(x[:1], prior.mean[:1] + 10, 2.0).mean(x), prior.mean + 10 * gain, atol=1e-2, rtol=0
    )
    draws = posterior.sample_paths(4000, torch.Generator().manual_seed(0))(x)
    assert ((draws.T.cov() - prior.covariance) / prior.std.outer(prior.std)).abs().max() < 0.15
    assert torch.autograd.grad(posterior(x.requires_grad_()).std.sum(), x)[0].abs().max() > 0
    dkgp.save(ink, tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp")
    np.testing.assert_allclose(loaded.predict(IMAGES[:9], True), ink.predict(IMAGES[:9], True), rtol=1e-6)
    assert loaded.set_params(warm_start=True, max_iter=3).fit(IMAGES[:600], IMAGES[:600].sum((1, 2, 3))).n_iter_ == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 9, 14), {"augment": True, "blocks": 2}),
        ((7, 5), {"stochastic": True, "divergence": "taylor", "regularization": [0, 0.1]}),
        ((1, 2, 2), {"kernel": kernels.ArcCosine(), "regularization": math.inf, "batch_size": 1}),
        ((2, 6, 6), {"dtype": "float64", "standardize": False, "regularization": 10}),
    ],
)
def test_any_images_fit(shape, options):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=60)
    x = (rng.integers(100, size=(60, *shape)) * (1 + 1.5 * y).reshape(-1, *[1] * len(shape))).astype(np.uint8)
    x[0] = 0
    assert DeepKernelMachineClassifier(**SMALL | options).fit(x, y).score(x, y) > 0.75


def test_too_few_rows_to_hold_out_are_reported():
    with pytest.warns(AccuracyWarning, match="6 row.s. are too few"):
        DeepKernelMachineRegressor(regularization=0.1, max_iter=3).fit(X[:6], Y[:6])


@pytest.mark.slow
def test_divergence_is_recovered_and_reported(monkeypatch):
    calls, real = iter(range(10**6)), models.PatchLayer.forward

    def failing(layer, x, dtype):
        return real(layer, x * torch.nan if layer.training and next(calls) == 8 else x, dtype)

    monkeypatch.setattr(models.PatchLayer, "forward", failing)
    with pytest.warns(AccuracyWarning, match="earlier state 1 time"):
        model = DeepKernelMachineClassifier(**SMALL | {"max_iter": 20}).fit(IMAGES[:200], LABELS[:200])
    assert (model.diagnostics_["recoveries"], model.n_iter_) == (1, 20)
    assert np.isfinite(model.predict_proba(IMAGES[:5])).all()


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"architecture": "resnet"}, X, "takes images.*X is a table"),
        ({"architecture": "resnet", "depth": 5}, IMAGES[:60], "8 by 8.*depth=4 or less"),
        ({"architecture": "conv"}, X, "architecture='conv'"),
        ({"regularization": -1}, X, "regularization must be 0 or more"),
        ({"regularization": [1, math.nan]}, X, "regularization must be 0 or more"),
        ({"regularization": [1, 2, 3]}, X, "3 values, but there are 2 hidden layers"),
        ({"regularization": None}, X, "regularization must be a number"),
        ({"n_inducing": [8, 16]}, X, "n_inducing must be a whole number"),
        ({"architecture": "resnet", "n_inducing": [8, 16]}, IMAGES[:60], "2 values, but there are 3 stages"),
        ({"augment": True}, X, "augment applies to images"),
        ({"kernel": kernels.Periodic()}, X, "no Gram form"),
        ({"kernel": kernels.RBF([1.0, 2.0])}, X, "a value for each column"),
    ],
)
def test_bad_input(options, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        DeepKernelMachineRegressor(**options).fit(x, Y)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Training left the machine")  # it has only a few steps
def test_the_cifar_recipe_at_toy_size(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import machines

    rng = np.random.default_rng(0)
    for name in "data_batch_1", "data_batch_2", "test_batch":
        labels = rng.integers(2, size=(20, 1))
        pixels = rng.integers(4, size=(20, 3072)) + 200 * (np.arange(3072) // 1024 == labels)
        np.hstack([labels, pixels]).astype(np.uint8).tofile(tmp_path / f"{name}.bin")
    toy = {"n_inducing": (4, 6, 8), "batch_size": 8, "max_iter": 5, "device": None}
    assert machines.cifar(machines.Report("toy", write=False), tmp_path, **toy) > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["dense", "resnet"])
def test_a_collapse_with_a_finite_loss_is_undone_and_reported(architecture):
    if architecture == "dense":
        x, y = load_diabetes(return_X_y=True, scaled=False)
        model = dkgp.DeepKernelMachineRegressor(n_inducing=15, max_iter=100, learning_rate=10, regularization=1)
    else:
        x, y = load_digits().images[:, None], load_digits().target
        options = {"depth": 2, "n_inducing": [6, 10], "max_iter": 20, "learning_rate": 1}
        model = dkgp.DeepKernelMachineClassifier(architecture="resnet", **options)
    with pytest.warns(AccuracyWarning, match="the start is kept"):
        model.fit(x[:200], y[:200])
    assert model.score(x[200:400], y[200:400]) > 0.4


def test_a_spent_budget_on_many_rows_still_solves_the_gp():
    x, y, x_test, y_test = base(rows=2500)
    assert DeepKernelMachineRegressor(n_inducing=40, max_time=1e-6).fit(x, y).score(x_test, y_test) > 0.8
