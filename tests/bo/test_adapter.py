import subprocess
import sys

import numpy as np
import pytest
import torch
from botorch import acquisition
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import get_matheron_path_model
from scipy import stats
from torch.testing import assert_close

import dkgp
from dkgp.bo import as_botorch, most_informative
from dkgp.predictive import GaussianPredictive
from dkgp.predictive.ensemble import Ensemble
from tests.problems import base, points

X, Y, X_TEST, _ = base()
QUERY = torch.from_numpy(X_TEST[:3])


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_moments_and_draws_keep_any_units(scale):
    model = dkgp.GPRegressor().fit(1e3 * X, scale * Y)
    seen, (mean, std) = as_botorch(model).posterior(1e3 * QUERY), model.predict(1e3 * QUERY, True, latent=True)
    np.testing.assert_allclose(seen.variance[:, 0].sqrt(), std)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        whitened = (seen.rsample(torch.Size([50, 100]))[..., 0].numpy() - mean) / std
    assert stats.kstest(whitened[..., 2].ravel(), "norm").pvalue > 1e-3


def test_expected_improvement_has_its_closed_form():
    model = dkgp.GPRegressor().fit(X, Y)
    mean, std = model.predict(QUERY, return_std=True, latent=True)
    z = (mean - mean[0]) / std
    function = acquisition.LogExpectedImprovement(as_botorch(model.posterior_), torch.tensor(mean[0]))
    np.testing.assert_allclose(
        function(QUERY[:, None]).exp(), std * (z * stats.norm.cdf(z) + stats.norm.pdf(z)), atol=1e-12
    )


def test_draws_come_from_a_mixture_and_not_from_its_moments():
    parts = GaussianPredictive(torch.tensor([[-5.0], [5.0]]).double(), torch.ones(2, 1).double())
    mixture = Ensemble(lambda: parts, parts.entry, torch.tensor([0.25, 0.75]).double().log(), 1, False)
    values = mixture.from_normal(points(2000, 1))[:, 0]
    assert stats.kstest(values, lambda y: 0.25 * stats.norm.cdf(y + 5) + 0.75 * stats.norm.cdf(y - 5)).pvalue > 0.01


@pytest.mark.parametrize("correlated", [False, True])
def test_several_outputs(correlated):
    fitted = dkgp.GPRegressor(correlated_outputs=correlated).fit(X, np.column_stack([Y, 10 * Y + 5 * X_TEST[:60, 0]]))
    model, own = as_botorch(fitted), fitted.posterior_(QUERY, joint=True, latent=True)
    assert_close(model.posterior(QUERY).distribution.covariance_matrix, own.covariance)
    second = model.posterior(QUERY, output_indices=[1])
    assert_close(second.distribution.covariance_matrix, own.covariance[1::2, 1::2])
    sampled = SobolQMCNormalSampler(torch.Size([2048]), seed=0)(second)
    assert_close(sampled.std(0)[:, 0], own.std[:, 1], rtol=0.02, atol=0)
    weights = torch.tensor([2.0, -1.0]).double()
    assert_close(
        model.posterior(QUERY, posterior_transform=ScalarizedPosteriorTransform(weights)).mean[:, 0], own.mean @ weights
    )
    noisy = model.posterior(QUERY, observation_noise=torch.tensor([[1.0, 2.0]]))
    assert_close(noisy.variance, own.variance + torch.tensor([1.0, 2.0]))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        paths = get_matheron_path_model(model, torch.Size([400]))(QUERY)
    assert ((paths.mean(0) - own.mean).abs() < 0.25 * own.std).all()
    assert_close(paths.std(0), own.std, rtol=0.3, atol=0)


@pytest.mark.parametrize("likelihood", ["student_t", "heteroscedastic"])
def test_other_noise_is_matched_by_its_variance(likelihood):
    fitted = dkgp.GPRegressor(likelihood=likelihood, max_iter=5).fit(X, Y)
    sampled = SobolQMCNormalSampler(torch.Size([2048]), seed=0)(
        as_botorch(fitted).posterior(QUERY, observation_noise=True)
    )
    np.testing.assert_allclose(sampled.std(0)[:, 0], fitted.predict(QUERY, return_std=True)[1], rtol=0.02)


def test_only_fitted_regressors_are_adapted():
    classifier = dkgp.GPClassifier(max_iter=1).fit(X, Y > 0)
    for model, message in (
        (classifier, "regressor"),
        (classifier.posterior_, "classifier"),
        (dkgp.GPRegressor(), "not fitted"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            as_botorch(model)


@pytest.mark.slow
def test_the_extras_load_late_and_are_named_when_missing():
    script = """
import sys, dkgp
assert not {"botorch", "optuna", "matplotlib"} & set(sys.modules)
sys.modules.update(botorch=None, optuna=None, matplotlib=None)
for use in "bo.as_botorch(None)", "bo.minimize(sum, [(0, 1)])", "bo.OptunaSampler", "plot.convergence(None)":
    try:
        eval("dkgp." + use)
    except ImportError as error:
        print(str(error).split()[-1])
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert printed.stdout.split() == ["'dkgp[bo]'", "'dkgp[bo]'", "'dkgp[optuna]'", "'dkgp[plot]'"]
    assert not printed.stderr


def test_a_batch_to_label_is_the_greedy_maximum_of_the_log_determinant():
    model, pool = dkgp.GPRegressor(hyperparameters="point").fit(X[:15], Y[:15]), X_TEST[:400]
    covariance, expected = model.predict(pool, return_cov=True)[1], []
    for _ in range(6):
        gains = [
            -np.inf if i in expected else np.linalg.slogdet(covariance[np.ix_([*expected, i], [*expected, i])])[1]
            for i in range(400)
        ]
        expected.append(int(np.argmax(gains)))
    assert most_informative(model, pool, 6).tolist() == expected
    assert sorted(most_informative(model, pool[:3], 3)) == [0, 1, 2]
    with pytest.raises(ValueError, match="only 3 rows"):
        most_informative(model, pool[:3], 4)


def test_a_classifier_asks_about_the_unknown_and_not_the_noisy():
    x = np.linspace(0, 1, 200)[:, None]
    labels = np.where(x[:, 0] < 0.5, np.arange(200) % 2, x[:, 0] > 0.75)
    model = dkgp.GPClassifier(max_iter=20).fit(x, labels)
    assert most_informative(model, [[0.2], [3.0], [0.3]]).tolist() == [1]
    assert len(set(most_informative(model, 2 * x, 3))) == 3
