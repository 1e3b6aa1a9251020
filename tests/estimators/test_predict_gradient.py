"""`predict_gradient` goes by the caller's own columns, whatever the encoder makes of them."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.exceptions import NotFittedError

import dkgp
from dkgp import kernels
from dkgp.exceptions import DataWarning
from tests.problems import base, blots, real_table

X, Y, NEW, _ = base(rows=40)


@pytest.fixture(scope="module")
def table():
    frame, y = real_table(rows=120)
    frame = frame.assign(empty=np.nan, constant=3.0)[["site", "empty", "concentration", "day", "constant", "price"]]
    with pytest.warns(DataWarning, match="no values"):
        return frame, dkgp.GPRegressor(max_iter=10).fit(frame, y)


@pytest.mark.parametrize(
    ("name", "step", "unit"),
    [("price", 1.0, 1), ("concentration", 1e-11, 1), ("constant", 1e-3, 1), ("day", pd.Timedelta(hours=1), 1 / 24)],
)
def test_each_column_has_its_slope_in_its_own_units(table, name, step, unit):
    frame, model = table
    ahead, behind = (model.predict(frame.assign(**{name: frame[name] + sign * step})) for sign in (1, -1))
    expected = np.where(frame[name].isna(), np.nan, ahead - behind) / (2 * (unit if name == "day" else step))
    found = model.predict_gradient(frame)[:, list(frame).index(name)]
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.nanmax(np.abs(expected)) + 1e-12)


def test_categories_empty_columns_and_missing_cells_have_none(table):
    frame, model = table
    expected = frame.isna().assign(site=True).to_numpy()
    assert expected[:, 2].any()
    for found in model.predict_gradient(frame, return_std=True):
        np.testing.assert_array_equal(np.isnan(found), expected)


def test_columns_come_in_the_training_order_from_any_frame(table):
    frame, model = table
    other = frame[list(frame)[::-1]].assign(more=1)[:9]
    for rows in other, pl.from_pandas(other):
        np.testing.assert_allclose(model.predict_gradient(rows), model.predict_gradient(frame[:9]))


def test_a_table_of_categories_has_no_slopes():
    frame = pd.DataFrame({"site": list("abcd") * 10})
    found = dkgp.GPRegressor(max_iter=3).fit(frame, Y).predict_gradient(frame[:3], return_std=True)
    np.testing.assert_array_equal(found, np.full((2, 3, 1), np.nan))


def test_a_fidelity_has_none_and_each_level_has_its_own():
    levels = np.arange(40) % 2
    model = dkgp.GPRegressor(fidelity=0, max_iter=10, hyperparameters="point").fit(
        np.c_[levels, X], Y * (1 + 2 * levels)
    )
    query = np.c_[levels[:6], NEW[:6]]
    found, stds = model.predict_gradient(query, return_std=True)
    expected = [model.predict(query + e) - model.predict(query - e) for e in 1e-5 * np.eye(3)[1:]]
    np.testing.assert_allclose(found, np.c_[np.full(6, np.nan), np.stack(expected, 1) / 2e-5], atol=1e-5)
    assert (stds[:, 1:] > 0).all()


def test_a_random_slope_is_each_groups_own():
    random = np.random.default_rng(0)
    frame, rates = pd.DataFrame({"who": np.arange(90) % 6, "days": random.uniform(0, 9, 90)}), random.normal(size=6)
    kernel = kernels.Group("who") + kernels.Group("who") * kernels.Linear(columns="days")
    y = rates[frame["who"]] * frame["days"] + random.normal(0, 0.1, 90)
    model = dkgp.GPRegressor(kernel, inference="mixed").fit(frame, y)
    found, stds = model.predict_gradient(pd.DataFrame({"who": range(7), "days": 4.0}), return_std=True)
    assert np.isnan(found[:, 0]).all()
    assert (np.abs(found[:6, 1] - rates) < 3 * stds[:6, 1]).all()
    assert stds[:6, 1].max() < 0.02 < 0.2 < stds[6, 1]  # the last is a new group


def test_neighbours_give_the_slope_between_their_changes():
    x, y, new, _ = base(rows=300)
    model = dkgp.GPRegressor(kernels.Matern(2.5, 0.5, 1.0), optimize=False, noise_variance=0.01, n_neighbors=20)
    found, stds = model.fit(x, y).predict_gradient(new[:300], return_std=True)
    expected = [model.predict(new[:300] + e) - model.predict(new[:300] - e) for e in 1e-8 * np.eye(2)]
    np.testing.assert_allclose(found, np.stack(expected, 1) / 2e-8, atol=1e-4)
    assert 0.9 < np.mean(np.abs(found - 5 * np.cos(5 * new[:300])) < 2 * stds) <= 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: dkgp.GPRegressor(max_iter=3, hyperparameters="point"),
        pytest.param(lambda: dkgp.DeepKernelRegressor(max_iter=3), marks=pytest.mark.slow),
        pytest.param(lambda: dkgp.LaplaceRegressor(max_iter=10), marks=pytest.mark.slow),
    ],
    ids=["gp", "deep", "laplace"],
)
@pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")
def test_images_have_a_slope_for_each_pixel(make):
    images, ink = blots()
    model, shift = make().fit(images, ink), np.zeros((1, 4, 4))
    found, stds = model.predict_gradient(images[:5], return_std=True)
    shift[0, 0, 2] = 0.05
    expected = (model.predict(images[:5] + shift) - model.predict(images[:5] - shift)) / 0.1
    assert found.shape == stds.shape == (5, 1, 4, 4)
    np.testing.assert_allclose(found[:, 0, 0, 2], expected, atol=0.02 * np.abs(expected).max())
    assert (stds > 0).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")
def test_a_convolutional_machine_has_slopes_but_no_std():
    images = np.random.default_rng(0).integers(256, size=(24, 1, 8, 8), dtype=np.uint8)
    model = dkgp.DeepKernelMachineClassifier(architecture="resnet", max_iter=1, n_inducing=4)
    found = model.fit(images, np.arange(24) % 2).predict_gradient(images[:2])
    assert found.shape == (2, 1, 8, 8, 2)
    assert np.abs(found.sum(-1)).max() < 1e-4 * np.abs(found).max()
    with pytest.raises(ValueError, match="every input has an independent part"):
        model.predict_gradient(images[:2], return_std=True)


def test_tokens_have_no_slopes():
    network = torch.nn.Sequential(torch.nn.Embedding(5, 2), torch.nn.Flatten())
    tokens = np.random.default_rng(0).integers(5, size=(40, 3))
    model = dkgp.GPRegressor(kernels.DeepKernel(network, kernels.RBF()), max_iter=2, hyperparameters="point")
    assert np.isnan(model.fit(tokens, Y).predict_gradient(tokens[:2], return_std=True)).all()


def test_bad_calls_are_refused(table):
    frame, model = table
    with pytest.raises(NotFittedError):
        dkgp.GPRegressor().predict_gradient(X)
    with pytest.raises(ValueError, match="X lacks the column"):
        model.predict_gradient(frame.drop(columns="price"))
    with pytest.raises(ValueError, match="return_std='yes' is not an option"):
        model.predict_gradient(frame, "yes")
