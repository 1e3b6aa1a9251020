"""`Geographic`, against scikit-learn's great-circle distances."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern as Reference
from sklearn.gaussian_process.kernels import WhiteKernel
from sklearn.metrics.pairwise import haversine_distances

import dkgp
from dkgp.exceptions import DataWarning
from dkgp.kernels import RBF, ArcCosine, Geographic, Matern, Periodic, Sum
from dkgp.models import ExactGP

RNG = np.random.default_rng(0)


def chords(degrees):
    return 2 * 6371.0088 * np.sin(haversine_distances(np.radians(degrees)) / 2)


def covariance(degrees, lengthscale):
    distances = chords(degrees)
    return Reference(lengthscale, nu=2.5)(distances.reshape(-1, 1), [[0.0]]).reshape(distances.shape)


def field(degrees, lengthscale):
    return np.linalg.cholesky(covariance(degrees, lengthscale) + 0.01 * np.eye(len(degrees))) @ RNG.normal(
        size=len(degrees)
    )


# Around the north pole, and so across the date line.
PLACES = np.column_stack([90 - 15 * np.sqrt(RNG.uniform(size=120)), RNG.uniform(-180, 180, 120)])
PLACES[:2, 0] = 90
FRAME = pd.DataFrame({"day": RNG.uniform(0, 10, 120), "lon": PLACES[:, 1], "lat": PLACES[:, 0]})
Y = field(PLACES, 700)


@pytest.fixture(scope="module")
def model():
    return dkgp.GPRegressor(Geographic()).fit(FRAME, Y)


def test_it_is_its_base_on_the_chordal_distance():
    corners = [[90, 0], [90, 77], [-90, 5], [10, 180], [10, -180], [10, 179], [0, 359], [0, -1]]
    x = np.vstack([corners, RNG.uniform([-90, -180], [90, 360], (40, 2))])
    kernel = Geographic(Matern(2.5, 9000.0), 0, 1)
    found = kernel(torch.tensor(x)).to_dense().detach()
    np.testing.assert_allclose(found, covariance(x, 9000), atol=1e-10)
    assert torch.linalg.eigvalsh(found).min() > -1e-12
    embedded = kernel.embed(torch.tensor(x).view(6, 8, 2)).view(48, 3)
    np.testing.assert_allclose(torch.cdist(embedded, embedded), chords(x), atol=1e-3)


def test_it_learns_one_lengthscale_in_km(model):
    north, east = np.radians(PLACES).T
    km = 6371.0088 * np.column_stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)])
    peer = GaussianProcessRegressor(1.0 * Reference(700, nu=2.5) + WhiteKernel(0.01), normalize_y=True).fit(km, Y)
    assert model.kernel_.base.lengthscale.item() == pytest.approx(peer.kernel_.k1.k2.length_scale, rel=0.1)
    assert f"lengthscale={model.kernel_.base.lengthscale.item():.4g} km" in model.summary()


def test_where_longitudes_start_changes_nothing(model):
    moved = FRAME.assign(lon=(FRAME.lon + 100) % 360)
    np.testing.assert_allclose(
        dkgp.GPRegressor(Geographic()).fit(moved, Y).predict(moved), model.predict(FRAME), atol=1e-4
    )


@pytest.mark.parametrize("size", [1e-4, 1.0, 40.0])
def test_it_starts_at_the_scale_of_the_map(size):
    x = RNG.uniform(-size, size, (50, 2)) + np.array([20, 180])
    start = ExactGP.for_data(torch.tensor(x), torch.tensor(Y[:50]), kernel=Geographic(Matern(0.5), 0, 1))
    assert start.kernel.base.lengthscale.item() == pytest.approx(np.sqrt((chords(x) ** 2).mean() / 2), rel=1e-3)
    assert [one.kernel for one in start.hints.lengthscales] == [start.kernel.base]


def test_one_place_is_enough():
    rows = FRAME[:10].assign(lat=90.0)
    np.testing.assert_allclose(
        dkgp.GPRegressor(Geographic()).fit(rows, Y[:10]).predict(FRAME), Y[:10].mean(), atol=1e-3
    )


def test_gradients_in_x_match_finite_differences(model):
    x = model.encode(FRAME[2:5]).requires_grad_()
    assert torch.autograd.gradcheck(lambda q: torch.stack([model.posterior_(q).mean, model.posterior_(q).std]), x)


def test_a_latitude_beyond_the_pole_is_refused(model):
    swapped = FRAME.rename(columns={"lat": "lon", "lon": "lat"})
    for attempt in clone(model).fit, pickle.loads(pickle.dumps(model)).partial_fit, model.score:
        with pytest.raises(ValueError, match=r"latitude, column 'lat'.*from -90 to 90.*swapped with column 'lon'"):
            attempt(swapped, Y)


def test_missing_coordinates_do_not_pass_in_silence(model):
    gappy = FRAME.assign(lon=FRAME.lon.where(FRAME.index != 3))
    with pytest.raises(ValueError, match=r"longitude, column 'lon', has missing values.*Drop them"):
        clone(model).fit(gappy, Y)
    with pytest.warns(DataWarning, match="'lon' of X is missing"):
        model.predict(gappy)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: Geographic("lat", "lon"), TypeError, "base must be a kernel"),
        (lambda: Geographic(latitude=0, longitude=0), ValueError, "its own column"),
        (lambda: Geographic(RBF(columns="lat")), ValueError, "base has columns="),
        (lambda: dkgp.GPRegressor(Geographic(latitude="late")).fit(FRAME, Y), ValueError, "Did you mean 'lat'"),
        (lambda: dkgp.GPRegressor(Geographic()).fit(PLACES, Y), ValueError, "by position"),
        (lambda: dkgp.GPRegressor(Geographic()).fit(FRAME.assign(lat=["N", "S"] * 60), Y), ValueError, "categorical"),
    ],
)
def test_mistakes_are_refused(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.parametrize(
    "kernel",
    [
        Geographic(),
        Geographic(ScaleKernel(RBFKernel()), 2, 1),
        Sum(place=Geographic(Matern(1.5) + RBF()), time=Periodic(3.0, columns="day")),
        RBF(columns="day") * Geographic(),
        pytest.param(Geographic() * ArcCosine(columns="day"), marks=pytest.mark.slow),
    ],
    ids=["alone", "theirs", "sum", "product", "product with no spectrum"],
)
def test_it_saves_and_draws_paths_up_to_the_pole(kernel, tmp_path):
    model = dkgp.GPRegressor(kernel, max_iter=5).fit(FRAME[:80], Y[:80])
    dkgp.save(model, tmp_path / "model.dkgp")
    again, x = dkgp.load(tmp_path / "model.dkgp"), model.encode(FRAME[80:])
    np.testing.assert_allclose(again.predict(FRAME), model.predict(FRAME), atol=1e-9)
    assert again.summary() == model.summary()
    paths = again.posterior_.sample_paths(400, torch.Generator().manual_seed(0))(x)
    assert (paths.std(0) / model.posterior_(x, latent=True).std).mean() == pytest.approx(1, abs=0.1)


def test_one_factor_of_a_product_carries_the_variance():
    fitted = dkgp.GPRegressor(RBF(columns="day") * Geographic(), max_iter=3).fit(FRAME, 50 * Y).kernel_
    assert fitted.kernels[1].base.variance.item() == 1


def test_a_search_reaches_its_base_and_a_warm_start_goes_on():
    model = dkgp.GPRegressor(Geographic(), warm_start=True).set_params(kernel__nu=1.5, kernel__base__lengthscale=50)
    cold = model.fit(FRAME, Y).n_iter_
    assert model.kernel_.base.nu == 1.5
    assert model.fit(FRAME, Y + 1e-6).n_iter_ < cold / 2


@pytest.mark.slow
def test_it_serves_classes_and_correlated_outputs():
    assert dkgp.GPClassifier(Geographic(), max_iter=20).fit(FRAME, Y > 0).score(FRAME, Y > 0) > 0.85
    both = np.column_stack([Y, -Y + 0.1 * RNG.normal(size=120)])
    assert dkgp.GPRegressor(Geographic(), correlated_outputs=True).fit(FRAME, both).output_correlation_[0, 1] < -0.9
