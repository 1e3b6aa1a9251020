"""Every family has the gradient of its predictions, with an error bar, and their Sobol indices."""

import numpy as np
import pytest
import torch

import dkgp
from dkgp.sensitivities import sensitivity
from tests.problems import base

QUERY = base()[2][:12]


def test_the_gradient_is_that_of_predict(fitted):
    step = 1e-5 if isinstance(fitted, dkgp.LaplaceRegressor | dkgp.AutoGPRegressor) else 1e-3  # those have kinks
    expected = np.stack([fitted.predict(QUERY + e) - fitted.predict(QUERY - e) for e in step * np.eye(2)], 1)
    np.testing.assert_allclose(fitted.predict_gradient(QUERY), expected / (2 * step), atol=2e-3)


def test_its_std_is_that_of_a_small_difference_of_the_function(fitted):
    slopes, stds = fitted.predict_gradient(QUERY, return_std=True)
    np.testing.assert_array_equal(slopes, fitted.predict_gradient(QUERY))
    step = 1e-4
    for column, shift in enumerate(step * np.eye(2)):
        covariance = fitted.predict(np.r_[QUERY + shift, QUERY - shift], return_cov=True, latent=True)[1]
        weights = np.c_[np.eye(12), -np.eye(12)] / (2 * step)
        ratios = stds[:, column] / np.sqrt(np.diag(weights @ covariance @ weights.T))
        assert np.quantile(np.abs(ratios - 1), 0.8) < 0.02  # a row may straddle a kink


def test_a_rows_slopes_depend_on_no_other_row_and_on_no_mode(fitted):
    together = fitted.predict_gradient(QUERY[:3], return_std=True)
    with torch.inference_mode():
        alone = fitted.predict_gradient(QUERY[2:3], return_std=True)
    np.testing.assert_allclose(alone, np.stack(together)[:, 2:], rtol=1e-4, atol=1e-6)
    assert np.shape(fitted.predict_gradient(QUERY[:0], return_std=True)) == (2, 0, 2)


@pytest.mark.slow
def test_a_loaded_model_has_the_same_slopes(fitted, tmp_path):
    dkgp.save(fitted, tmp_path / "model.dkgp")
    found = dkgp.load(tmp_path / "model.dkgp").predict_gradient(QUERY, return_std=True)
    np.testing.assert_allclose(found, fitted.predict_gradient(QUERY, return_std=True), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_the_indices_are_those_of_predict_on_a_grid(fitted):
    axis = (np.arange(40) + 0.5) / 40
    values = fitted.predict(np.stack(np.meshgrid(axis, axis / 2, indexing="ij"), -1).reshape(-1, 2)).reshape(40, 40)
    first = np.array([values.mean(1).var(), values.mean(0).var()]) / values.var()
    inputs = {0: (0, 1), 1: (0, 0.5)}
    table = sensitivity(fitted, inputs, n_samples=2048, n_draws=8)
    np.testing.assert_allclose(table[["first_order", "total"]].T, [first, 1 - first[::-1]], atol=0.01)
    assert (table["total_std"] > 2 * sensitivity(fitted, inputs, n_samples=2048, n_draws=0)["total_std"]).all()
    assert (table["total_std"] < 0.2).all()
