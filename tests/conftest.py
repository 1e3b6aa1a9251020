import gc
import os
import sys
from unittest import mock

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_warn_always(True)  # or a warning would fail only the first test that gives it
torch.manual_seed(0)  # for networks that a test module builds when it is imported

if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)  # the workers already use the cores
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all that was imported


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    torch.manual_seed(0)  # for fixtures
    if item.get_closest_marker("keops") and sys.platform != "linux":
        pytest.skip("KeOps is installed only on Linux")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    torch.manual_seed(0)  # again, since a shared fixture draws only in the first test that uses it


@pytest.fixture(scope="session")
def plain_hypervolume():
    """BoTorch would spend a minute compiling a faster form of the same function."""
    with mock.patch("botorch.acquisition.multi_objective.logei._try_load_fused_kernel"):
        yield


@pytest.fixture
def figures():
    """Draws off the screen, and closes what was drawn."""
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    yield
    plt.close("all")
