"""A fit that cannot fit is refused before it trains, and leaves the estimator as it was."""

import numpy as np
import pytest
import torch

import dkgp
from dkgp import models
from dkgp.exceptions import TooLargeError
from dkgp.training import adam

pytestmark = pytest.mark.usefixtures("little_memory")
Process, Machine = dkgp.DeepKernelProcessRegressor, dkgp.DeepKernelMachineRegressor


def rows(count):
    return np.random.default_rng(2).uniform(size=(count, 2))


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(adam.Descent, "descend", lambda *_: pytest.fail("Training began."))


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize("count", [1800, 2700])
@pytest.mark.parametrize("family", ["GP", "DeepKernel", "DeepKernelProcess", "DeepKernelMachine", "Laplace"])
def test_too_many_classes(family, count, largest):
    with largest, pytest.raises(TooLargeError, match=r"900 classes.*erge rare classes"):
        getattr(dkgp, f"{family}Classifier")().fit(rows(count), np.arange(count) % 900)
    assert largest.size < 10**8


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    ("estimator", "options", "count"),
    [
        (Process, {"depth": 10**7}, 40),
        (Process, {"width": 10**7}, 40),
        (Process, {"n_samples": 10**6}, 40),
        (Process, {"n_draws": 10**6}, 1300),
        (Machine, {"depth": 10**12}, 40),
        (Machine, {"batch_size": 10**6}, 50_000),
        (dkgp.DeepKernelRegressor, {"n_inducing": 7000}, 9000),
        (dkgp.DeepKernelRegressor, {"batch_size": 10**6}, 70_000),
        (dkgp.LaplaceRegressor, {"batch_size": 10**6}, 70_000),
        (dkgp.LaplaceRegressor, {"structure": "full"}, 40),
    ],
)
def test_a_size_that_is_too_large_is_named(estimator, options, count):
    model, x = estimator(max_iter=1, **options), rows(count)
    with pytest.raises(TooLargeError, match=next(iter(options))):
        model.fit(x, np.sin(5 * x).sum(1))
    assert not hasattr(model, "posterior_")


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    "model", [dkgp.DeepKernelClassifier(), dkgp.DeepKernelMachineClassifier(architecture="resnet")]
)
def test_images_that_are_too_large_for_the_batch(model):
    with pytest.raises(TooLargeError, match="Lower batch_size"):
        model.fit(np.random.default_rng(0).normal(size=(80, 1, 128, 128)), np.arange(80) % 2)


def test_many_outputs_are_refused_after_the_first_and_the_old_model_stays():
    x = rows(400)
    model = dkgp.GPRegressor(n_inducing=400, max_iter=0).fit(x, x[:, 0])
    before = model.predict(x[:3])
    with pytest.raises(TooLargeError, match="other 499 outputs"):
        model.fit(x, np.random.default_rng(0).normal(size=(400, 500)))
    np.testing.assert_array_equal(model.predict(x[:3]), before)


def test_a_fit_whose_allocation_fails_is_a_refusal():
    class Greedy(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + (torch.empty(2**57).sum() if self.training else 0)

    with pytest.raises(TooLargeError, match="ran out of memory"):
        dkgp.DeepKernelRegressor(Greedy(2, 2), max_iter=1).fit(rows(40), rows(40)[:, 0])


@pytest.mark.parametrize(
    "build",
    [
        lambda: models.residual_mlp(3, width=20_000),
        lambda: models.residual_cnn((1, 8, 8), 10**8),
        lambda: models.WishartLayer(20_000, 2),
        lambda: models.GPLayer(10, 10**8),
        lambda: models.FreeOutputLayer(10, 10**8),
        lambda: models.GramLayer(20_000),
        lambda: models.ConvLayer(5000, 5000),
    ],
)
def test_layers_that_are_too_large(build):
    with pytest.raises(TooLargeError, match=r"with \w+=.*Lower"):
        build()
