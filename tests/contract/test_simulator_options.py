"""The contract of a posterior, for the options that need data of their own kind, and so cannot be in FAMILIES."""

import pickle
from functools import cache

import numpy as np
import pytest
import torch
from sklearn.base import clone

import dkgp
from tests.contract import test_posterior as contract
from tests.problems import base

X, Y, X_TEST, _ = base()
OPTIONS = {
    "gradients": ({}, Y, {"gradients": 5 * np.cos(5 * X) + np.random.default_rng(1).normal(size=X.shape)}),
    "output_rank": ({"output_rank": 2}, np.column_stack([Y, 10 * np.cos(Y), Y + X[::-1, 0] / 9]), {}),
    "monotonic": ({"monotonic": {0: 1}}, Y - np.sin(5 * X[:, 0]) + np.tanh(8 * X[:, 0] - 4), {}),
}

pytestmark = pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")


@cache
def fitted(name, hyperparameters="point"):
    options, y, more = OPTIONS[name]
    rows = 60 if hyperparameters == "point" else 15
    more = {key: value[:rows] for key, value in more.items()}
    return dkgp.GPRegressor(dkgp.kernels.RBF(), hyperparameters=hyperparameters, **options).fit(
        X[:rows], y[:rows], **more
    )


each = pytest.mark.parametrize("name", OPTIONS)
both = pytest.mark.parametrize("how", ["point", pytest.param("averaged", marks=pytest.mark.slow)])


@each
@both
def test_predictions(name, how):
    posterior = fitted(name, how).posterior_
    contract.test_batches_of_queries_match_single_ones(posterior)
    contract.test_no_points_give_empty_predictions(posterior)
    for joint in False, True:
        contract.test_gradients_in_x_at_and_between_training_points(posterior, joint)


@pytest.mark.slow
@each
def test_conditioning(name):
    posterior = fitted(name).posterior_
    contract.test_batched_conditioning_matches_each_entry_through_several_steps(posterior)
    if name != "monotonic":
        return contract.test_conditioning_is_differentiable(posterior, ())
    # A projection is piecewise smooth, and its all but dependent slopes round at 1e-6, so the step must be long.
    x, y = torch.tensor(X_TEST[:2], requires_grad=True), contract.targets(posterior, 2).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, y: posterior.condition_on(x, y).mean(X_TEST[10:12]), (x, y), eps=2e-3, atol=0.03
    )


@pytest.mark.slow
def test_with_gradients_conditioning_is_bayes_rule_and_paths_have_the_posteriors_law():
    """Of the others, what components leave out is not conditioned on, and projected draws are not Gaussian."""
    contract.test_conditioning_is_bayes_rule_and_leaves_the_original(fitted("gradients").posterior_)
    contract.test_sample_paths_are_fixed_functions_with_the_posteriors_law(fitted("gradients").posterior_)


@each
@both
def test_files_pickles_modes_and_batches_keep_the_predictions(name, how, tmp_path):
    model = fitted(name, how)
    wanted = np.array(model.predict(X_TEST[:20], return_std=True))
    dkgp.save(model, tmp_path / "model")
    for other in dkgp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        with torch.inference_mode():
            np.testing.assert_allclose(other.predict(X_TEST[:20], return_std=True), wanted, atol=1e-7)
        np.testing.assert_allclose(other.predict(X_TEST[3:4], return_std=True), wanted[:, 3:4], atol=1e-7)
        assert np.isfinite(other.predict_gradient(X_TEST[:3], return_std=True)).all()
        assert repr(clone(other)) == repr(model)


@pytest.mark.slow
@each
def test_calibration_and_sensitivity(name):
    model = fitted(name)
    y = model.sample_y(X_TEST[:150])[..., 0]
    mended = dkgp.conformalize(dkgp.calibrate(model, X_TEST[:50], y[:50]), X_TEST[50:100], y[50:100])
    assert dkgp.metrics.coverage(mended.predict_dist(X_TEST[100:150]), y[100:], 0.8) > 0.6
    table = dkgp.sensitivity(model, {0: (0, 1), 1: (0, 1)}, n_samples=512, n_draws=8)
    assert (table["total"] > 0.2).all()
