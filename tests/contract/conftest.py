"""The contract suite. A new family joins by adding its regressor to FAMILIES."""

from functools import cache, partial

import pytest

import dkgp
from tests.problems import base

FAMILIES = {name: partial(dkgp.GPRegressor, inference=name) for name in ("exact", "sparse", "iterative", "variational")}
# Few steps keep the suite quick.
FAMILIES["deep"] = partial(dkgp.DeepKernelRegressor, max_iter=12)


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
