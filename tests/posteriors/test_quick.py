"""One row's prediction through a quick form, against the posterior's own and against scikit-learn's."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as theirs

import dkgp
from dkgp import GPRegressor
from dkgp.kernels import RBF, Linear, Matern, Periodic, RationalQuadratic, Sum
from dkgp.posteriors.quick import forms, triangles
from dkgp.predictive import ArrayPredictive

pytestmark = pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(size=(70, 3)) * [1, 10, 0.1] + [0, 1e3, 0]
Y = np.exp(np.sin(4 * X[:, 0]) + 0.1 * (X[:, 1] - 1e3) + 0.1 * RANDOM.normal(size=len(X)))
QUERY = np.vstack([X[:2], X[-3:], X[-1] + [3, -20, 0.2]])
POINT, AVERAGED = {"hyperparameters": "point"}, {}


def fitted(y=Y, x=X, **options):
    return GPRegressor(**{"max_iter": 5} | options).fit(x[:30], y[:30])


def assert_quick_and_right(model, query=QUERY, tolerance=1e-9):
    """Each row alone goes through a quick form, and gets what the posterior gives all the rows together."""
    rows = [query[i : i + 1] for i in range(len(query))]
    assert all(forms.predict_row(model.posterior_, model.encode(row), True, False) is not None for row in rows)
    for latent in True, False:
        dist = model.predict_dist(query, latent=latent)
        means, stds = zip(*(model.predict(row, return_std=True, latent=latent) for row in rows), strict=True)
        assert_allclose(np.concatenate(means), dist.mean, rtol=tolerance, atol=tolerance)
        assert_allclose(np.concatenate(stds), dist.std, rtol=tolerance, atol=tolerance)
        assert means[0].shape == stds[0].shape == dist.mean[:1].shape
    assert_array_equal([model.predict(row) for row in rows], means)


@pytest.fixture(scope="module", params=[POINT, AVERAGED], ids=["point", "averaged"])
def shared(request):
    model = fitted(**request.param)
    assert model.diagnostics_["hyperparameters"] == request.param.get("hyperparameters", "averaged")
    return model


def test_the_default(shared):
    assert_quick_and_right(shared)


def test_fixed_hyperparameters_give_scikit_learns_prediction():
    scales = [0.4, 6.0, 0.3]
    model = fitted(kernel=Matern(2.5, scales, 2.0), mean="zero", noise_variance=0.05, optimize=False)
    peer = GaussianProcessRegressor(2.0 * theirs.Matern(scales, nu=2.5), alpha=0.05, optimizer=None).fit(X[:30], Y[:30])
    assert forms.form_of(model.posterior_)
    for row in QUERY[:, None]:
        assert_allclose(model.predict(row, return_std=True, latent=True), peer.predict(row, return_std=True), 1e-9)


@pytest.mark.parametrize("mode", [POINT, pytest.param(AVERAGED, marks=pytest.mark.slow)], ids=["point", "averaged"])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel": RBF(lengthscale=2.0)},
        {"kernel": Matern(0.5, columns=[2, 0])},
        {"kernel": Matern(np.inf)},
        {"kernel": Matern(1.5), "mean": "linear"},
        {"kernel": RationalQuadratic(), "mean": "zero"},
        {"kernel": Periodic(columns=[0, 1]) * RBF(columns=[1]) + Linear()},
        {"kernel": Sum(trend=Linear(columns=[1], center=[990.0]), rest=Matern())},
        {"mean": gpytorch.means.ConstantMean()},
        {"noise_variance": 0.02},
        {"warp": "log"},
        {"warp": "learned"},
        {"warp": "asinh"},
    ],
    ids=lambda options: "-".join(options),
)
def test_kernels_means_and_warps(options, mode):
    assert_quick_and_right(fitted(**options, **mode))


@pytest.mark.parametrize("mean", ["constant", "linear"])
@pytest.mark.parametrize("inference", ["sparse", "variational"])
def test_inducing_points(inference, mean):
    assert_quick_and_right(fitted(inference=inference, n_inducing=12, mean=mean))


@pytest.mark.parametrize("warp", [None, "log"])
def test_several_outputs_and_their_calibrations(warp):
    y = np.column_stack([Y, 100 + 10 * X[:, 0] + Y])
    model = fitted(y, warp=warp, **POINT)
    assert_quick_and_right(model)
    assert_quick_and_right(dkgp.conformalize(dkgp.calibrate(model, X[30:50], y[30:50]), X[50:], y[50:]))


@pytest.mark.parametrize("mode", [POINT, AVERAGED], ids=["point", "averaged"])
def test_a_frame_with_levels_and_gaps(mode):
    frame = pd.DataFrame({"a": X[:, 0], "kind": list("pqrqp") * 14, "b": np.where(np.arange(70) % 4, X[:, 1], np.nan)})
    assert_quick_and_right(fitted(x=frame, **mode), frame[28:36])


@pytest.mark.parametrize(("rows", "columns"), [(40, 1), (160, 2)], ids=["averaged", "point"])
def test_a_fit_with_no_noise_loses_no_more_digits(rows, columns):
    x = np.random.default_rng(1).uniform(size=(rows + 50, columns))
    model = GPRegressor().fit(x[:rows], np.sin(3 * x[:rows, 0]) + x[:rows].sum(1) ** 2)
    assert forms.form_of(model.posterior_)
    mean, std = model.predict(x[rows:], return_std=True)
    alone = np.hstack([model.predict(row, return_std=True) for row in x[rows:, None]])
    general = np.hstack([[(dist := model.predict_dist(row)).mean, dist.std] for row in x[rows:, None]])
    assert np.abs(alone[0] - mean).max() <= 1e-9 + 10 * np.abs(general[0] - mean).max()
    assert np.abs(alone[1] / std - 1).max() <= 1e-4 + 10 * np.abs(general[1] / std - 1).max()


def test_no_form_outlives_a_change(shared, tmp_path):
    before = shared.predict(QUERY[2:3])
    model = copy.deepcopy(shared)
    for rows in slice(30, 31), slice(31, 70):
        assert_quick_and_right(model)
        assert model.partial_fit(X[rows], Y[rows]).predict(QUERY[2:3]) != before
    dkgp.save(model, tmp_path / "model.dkgp")
    for other in model, dkgp.load(tmp_path / "model.dkgp"), pickle.loads(pickle.dumps(model)):
        assert_quick_and_right(other)
    assert_quick_and_right(model.set_params(**POINT).fit(X[40:], -Y[40:]))
    assert_quick_and_right(dkgp.calibrate(model, X[:40], Y[:40]))
    assert shared.predict(QUERY[2:3]) == before


def test_a_form_is_neither_pickled_nor_keeps_its_posterior_alive(shared):
    model = copy.deepcopy(shared)
    model.predict(QUERY, return_std=True)
    size = len(pickle.dumps(model))
    model.predict(QUERY[:1], return_std=True)
    assert len(pickle.dumps(model)) == size
    alive = weakref.ref(model.posterior_), weakref.ref(forms.form_of(model.posterior_))
    del model
    gc.collect()
    assert [one() for one in alive] == [None, None]


def test_threads_share_a_form_from_its_first_use(shared):
    model = copy.deepcopy(shared)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda row: model.predict(row, return_std=True), X[:, None]))
    assert_allclose(np.hstack(found), shared.predict(X, return_std=True), rtol=1e-9)


def test_the_posterior_stays_differentiable_after_a_first_use_in_inference_mode(shared):
    model = copy.deepcopy(shared)
    with torch.inference_mode():
        model.predict(QUERY[:1], return_std=True)
    assert_quick_and_right(model)
    x = torch.tensor(QUERY[3:4], requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: model.posterior_(x).std, x, atol=1e-4)


def test_a_row_that_overflows_gets_the_posteriors_answer(shared):
    far = np.array([[1e12, -1e200, 0.0]])
    with np.errstate(all="raise"):
        assert_allclose(shared.predict(far, return_std=True), [(dist := shared.predict_dist(far)).mean, dist.std])


@pytest.mark.parametrize("unit", [1e-140, 1e140])
def test_extreme_units(unit):
    model = fitted(x=X * unit, **POINT)
    assert_allclose(model.predict(QUERY[2:3] * unit), model.predict(QUERY * unit)[2:3], rtol=1e-9)


class Doubled(RBF):
    def covariance(self, x1, x2, diag):
        return 2 * super().covariance(x1, x2, diag)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": Doubled()},
        {"kernel": RBF() + gpytorch.kernels.RBFKernel()},
        {"inference": "vecchia"},
        {"likelihood": "gamma"},
    ],
    ids=["subclass", "gpytorch", "vecchia", "gamma"],
)
def test_other_models_are_left_to_their_posteriors(options):
    model = fitted(**options, **POINT)
    assert forms.form_of(model.posterior_) is None
    assert_array_equal(model.predict(QUERY[:1], return_std=True)[1], model.predict_dist(QUERY[:1]).std)


def test_a_subclass_keeps_its_own_distribution():
    class Noisier(GPRegressor):
        def predict_dist(self, X, joint=False, latent=False):
            return ArrayPredictive(super().predict_dist(X, joint, latent).tensors.plus_noise(torch.tensor(100.0)))

    assert Noisier(max_iter=2, **POINT).fit(X, Y).predict(QUERY[:1], return_std=True)[1] > 10


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("most", [0, 10**6], ids=["in place", "copied"])
def test_solvers(order, most, monkeypatch):
    monkeypatch.setattr(triangles, "_MOST_COPIED", most)
    monkeypatch.setattr(triangles, "_MOST_INVERTED", most)
    random = np.random.default_rng(2)
    lowers, b = np.tril(random.uniform(size=(3, 71, 71))) + 9 * np.eye(71), random.normal(size=(3, 71))
    wanted = np.linalg.solve(lowers, b[..., None])[..., 0]
    assert_allclose(triangles.solver(lowers[0].copy(order))(b[0]), wanted[0])
    assert_allclose(triangles.batch_solver(lowers.copy(order))(b), wanted)
