"""The contract suite. A new family joins by adding its regressor to FAMILIES."""

from functools import cache, partial

import pytest

import dkgp
from tests.problems import base

FAMILIES = {name: partial(dkgp.GPRegressor, inference=name) for name in ("exact", "sparse", "iterative", "vecchia")}
FAMILIES["exact"] = partial(dkgp.GPRegressor, inference="exact", hyperparameters="point")
FAMILIES["averaged"] = partial(dkgp.GPRegressor, hyperparameters="averaged")
# Few steps keep the suite quick.
FAMILIES["variational"] = partial(dkgp.GPRegressor, inference="variational", max_iter=15)
FAMILIES["deep"] = partial(dkgp.DeepKernelRegressor, max_iter=12)
FAMILIES["process"] = partial(dkgp.DeepKernelProcessRegressor, max_iter=8, n_inducing=20, n_draws=4, n_samples=2)
FAMILIES["machine"] = partial(dkgp.DeepKernelMachineRegressor, max_iter=10, n_inducing=20)
FAMILIES["laplace"] = partial(dkgp.LaplaceRegressor, max_iter=60)
FAMILIES["auto"] = partial(dkgp.AutoGPRegressor, max_iter=8)


@cache
def _fitted(name):
    return FAMILIES[name]().fit(*base()[:2])


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def make(family):
    """Builds an unfitted regressor from options."""
    return FAMILIES[family]


@pytest.fixture
def fitted(family):
    """A shared regressor, fitted to the base problem. Do not change it."""
    return _fitted(family)
