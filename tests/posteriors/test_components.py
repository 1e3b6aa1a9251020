"""`predict_components`, against dense solves."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import LinearKernel, RBFKernel

import dkgp
from dkgp.kernels import RBF, Linear, Matern, Periodic, Sum

RNG = np.random.default_rng(0)
X, NEW = RNG.uniform(0, 12, (50, 1)), np.linspace(-1, 14, 9)[:, None]
Y = 3 + 0.3 * X[:, 0] + np.sin(2 * np.pi * X[:, 0] / 3) + 0.1 * RNG.normal(size=50)
TWO = np.column_stack([Y, 100 - 10 * Y + RNG.normal(size=50)])


def kernel():
    return Sum(trend=Matern(1.5, 6.0, 2.0), season=Periodic(3.0, 1.0, 0.5) * RBF(30.0, 1.0))


def dense(term, a, b):
    return term(torch.tensor(a), torch.tensor(b)).to_dense().detach().numpy()


def assert_adds_up(model, names=("mean", "trend", "season")):
    parts, whole = model.predict_components(NEW), model.predict_dist(NEW, latent=True)
    assert tuple(parts) == names
    np.testing.assert_allclose(sum(part.mean for part in parts.values()), whole.mean, atol=1e-7)
    for part in parts.values():
        low, high = part.interval(0.9)
        assert part.std.shape == whole.mean.shape
        assert (low <= high).all()
    return parts


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("inference", ["exact", "iterative"])
def test_means_and_variances_are_those_of_a_dense_solve(inference, batches, tmp_path):
    model = dkgp.GPRegressor(kernel(), mean="zero", noise_variance=0.02, optimize=False, inference=inference)
    for rows in np.array_split(np.arange(50), batches):
        model.partial_fit(X[rows], Y[rows])
    dkgp.save(model, tmp_path / "model.dkgp")
    inverse = np.linalg.inv(dense(kernel(), X, X) + 0.02 * np.eye(50))
    for parts in model.predict_components(NEW), dkgp.load(tmp_path / "model.dkgp").predict_components(NEW):
        for name in "trend", "season":
            cross, prior = dense(kernel()[name], NEW, X), dense(kernel()[name], NEW, NEW)
            np.testing.assert_allclose(parts[name].mean, cross @ inverse @ Y, atol=1e-5)
            np.testing.assert_allclose(parts[name].variance, np.diag(prior - cross @ inverse @ cross.T), rtol=1e-3)


def test_rows_added_to_a_sparse_model_match_a_dense_solve():
    """The first rows see the function through the inducing points alone, and the later ones see all of it."""
    points = np.linspace(0, 12, 8)[:, None]
    options = {"mean": "zero", "noise_variance": 0.02, "optimize": False, "inducing_points": points}
    model = dkgp.GPRegressor(kernel(), inference="sparse", **options)
    model.fit(X[:40], Y[:40]).partial_fit(X[40:], Y[40:])
    known = np.vstack([points, X[40:]])
    seen = np.zeros((50, 18))
    seen[:40, :8] = dense(kernel(), X[:40], points) @ np.linalg.inv(dense(kernel(), points, points))
    seen[40:, 8:] = np.eye(10)
    explained = seen @ dense(kernel(), known, known) @ seen.T
    missed = (np.diag(dense(kernel(), X, X)) - np.diag(explained))[:40].mean()  # SGPR counts it as noise
    inverse = np.linalg.inv(explained + np.diag(0.02 + missed * (np.arange(50) < 40)))
    for name, part in list(model.predict_components(NEW).items())[1:]:
        cross, prior = dense(kernel()[name], NEW, known) @ seen.T, dense(kernel()[name], NEW, NEW)
        np.testing.assert_allclose(part.mean, cross @ inverse @ Y, atol=1e-7)
        np.testing.assert_allclose(part.variance, np.diag(prior - cross @ inverse @ cross.T), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "y"),
    [
        ({"mean": "linear"}, Y),
        ({"inference": "variational"}, Y),
        ({"likelihood": "poisson"}, Y.round()),
        ({"likelihood": "student_t"}, Y),
        ({"likelihood": "heteroscedastic"}, Y),
        ({}, TWO),
        ({"correlated_outputs": True}, TWO),
    ],
)
@pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")
def test_the_means_add_up(options, y):
    model = dkgp.GPRegressor(kernel(), max_iter=3, **options).fit(X[:40], y[:40])
    assert_adds_up(model)
    assert_adds_up(model.partial_fit(X[40:], y[40:]))


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifiers_logits_add_up(classes):
    labels = np.digitize(Y, np.quantile(Y, np.arange(1, classes) / classes))
    model = dkgp.GPClassifier(kernel(), max_iter=2).fit(X[:30], labels[:30])
    assert_adds_up(dkgp.calibrate(model, X[30:], labels[30:]))


def test_correlated_outputs_match_a_dense_solve():
    model = dkgp.GPRegressor(kernel(), correlated_outputs=True, max_iter=3).fit(X, TWO)
    fitted, scale = model.kernel_, TWO.std(0)
    between = (fitted.mixing @ fitted.mixing.T).detach().numpy() * np.outer(scale, scale)
    levels, noise = np.kron(np.ones((50, 50)), np.diag(scale**2)), np.diag(np.tile(model.noise_variance_, 50))
    inverse = np.linalg.inv(np.kron(dense(fitted.base, X, X), between) + levels + noise)
    cross, prior = (np.kron(dense(fitted.base["season"], NEW, other), between) for other in (X, NEW))
    wanted = np.diag(prior - cross @ inverse @ cross.T).reshape(-1, 2)
    np.testing.assert_allclose(model.predict_components(NEW)["season"].variance, wanted, rtol=1e-6)


def test_a_warp_leaves_them_on_its_own_scale():
    warped = (
        dkgp.GPRegressor(kernel(), warp="log", max_iter=3, hyperparameters="point")
        .fit(X, np.exp(Y))
        .predict_components(NEW)
    )
    for name, part in (
        dkgp.GPRegressor(kernel(), max_iter=3, hyperparameters="point").fit(X, Y).predict_components(NEW).items()
    ):
        np.testing.assert_allclose([warped[name].mean, warped[name].std], [part.mean, part.std], atol=1e-7)


@pytest.mark.slow
def test_calibration_rescales_them_as_it_does_the_whole():
    model = dkgp.GPRegressor(kernel(), max_iter=3).fit(X[:25], Y[:25])
    before, spread = model.predict_components(NEW), model.predict_dist(NEW, latent=True).std
    model = dkgp.conformalize(dkgp.calibrate(model, X[25:], Y[25:]), X[25:], Y[25:])
    factor = model.predict_dist(NEW, latent=True).std / spread
    np.testing.assert_allclose(assert_adds_up(model)["trend"].std, factor * before["trend"].std)


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (None, ["Matern"]),
        (RBF() + RBF() + Periodic(3.0) * Linear(columns=0), ["RBF", "RBF_2", "Periodic * Linear(0)"]),
        (RBFKernel() + LinearKernel(), ["RBFKernel", "LinearKernel"]),
        (Sum(bumps=RBFKernel(), line=LinearKernel()), ["bumps", "line"]),
        (Sum(slow=Sum(a=RBF(), b=Linear()), fast=Periodic(3.0)), ["slow", "fast"]),
    ],
)
def test_every_kernel_has_named_components(given, names):
    assert_adds_up(dkgp.GPRegressor(given, max_iter=2, hyperparameters="point").fit(X, Y), ("mean", *names))


def test_the_only_term_has_all_the_uncertainty():
    model = dkgp.GPRegressor(mean="zero", max_iter=2).fit(X, Y)
    parts = model.predict_components(NEW)
    np.testing.assert_allclose(parts["Matern"].std, model.predict_dist(NEW, latent=True).std)
    assert not parts["mean"].std.any()
