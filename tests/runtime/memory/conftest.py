import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dkgp
from dkgp._warnings import quietly
from dkgp.linalg import memory


class Largest(TorchDispatchMode):
    """Notes the bytes of the largest tensor that is made."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [one.untyped_storage().nbytes() for one in tree_leaves(result) if isinstance(one, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return result


@pytest.fixture
def largest():
    return Largest()


@pytest.fixture
def little_memory(monkeypatch):
    """Only 0.3 GB seem to be free."""
    monkeypatch.setattr(memory, "free_memory", lambda device: 3e8)


@pytest.fixture(scope="session")
def small_model():
    """Gives a quickly fitted model on three columns, by name."""
    x = np.random.default_rng(0).uniform(size=(40, 3))
    y, labels, made = np.exp(np.sin(3 * x[:, 0]) + x[::-1, 1] / 5), (3 * x[:, 0]).astype(int), {}
    recipes = {
        "gp": (dkgp.GPRegressor(), y),
        "outputs": (dkgp.GPRegressor(), y[:, None] + x),
        "sparse": (dkgp.GPRegressor(n_inducing=20), y),
        "student": (dkgp.GPRegressor(likelihood="student_t"), y),
        "counts": (dkgp.GPRegressor(likelihood="poisson"), y.round()),
        "warped": (dkgp.GPRegressor(warp="log"), y),
        "binary": (dkgp.GPClassifier(), labels > 0),
        "classes": (dkgp.GPClassifier(), labels),
        "process": (dkgp.DeepKernelProcessRegressor(n_draws=4), y),
        "process classes": (dkgp.DeepKernelProcessClassifier(n_draws=4), labels),
        "laplace": (dkgp.LaplaceRegressor(), y),
    }

    def fitted(name):
        if name not in made:
            with quietly():
                made[name] = recipes[name][0].set_params(max_iter=2).fit(x, recipes[name][1])
        return made[name]

    return fitted
