"""Kernels and means with many rows, columns or components."""

import numpy as np
import pytest
import torch

import dkgp
from dkgp import kernels
from dkgp.exceptions import TooLargeError
from dkgp.gp import means


@pytest.mark.usefixtures("little_memory")
def test_matrices_that_cannot_fit_are_refused():
    x, wide = torch.zeros(9000, 1).double(), torch.zeros(300, 900).double()
    calls = {
        "matrix_free": lambda: kernels.RBF()(x).to_dense(),
        "without to_dense": lambda: kernels.matrix_free(kernels.RBF(), x).to_dense(),
        "columns=": lambda: kernels.Periodic()(wide).to_dense(),
        "Lower n_components": lambda: kernels.SpectralMixture(900)(x[:300]).to_dense(),
        "100,000,000 components": lambda: kernels.SpectralMixture(10**8),
    }
    for remedy, call in calls.items():
        with pytest.raises(TooLargeError, match=remedy):
            call()


def test_a_linear_mean_of_more_columns_than_rows_starts_the_same_either_way(monkeypatch):
    x = np.random.default_rng(0).normal(size=(12, 40))
    model = dkgp.GPRegressor(mean="linear", optimize=False, noise_variance=0.1)
    expected = model.fit(x, x[:, 0]).predict(x + 1)
    monkeypatch.setattr(means, "_MOST_COLUMNS", 0)
    np.testing.assert_allclose(model.fit(x, x[:, 0]).predict(x + 1), expected, atol=1e-4)
