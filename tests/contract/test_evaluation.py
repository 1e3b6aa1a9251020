"""Every family under the metrics, the repairs, the summary and the plots."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import dkgp
from dkgp import metrics
from tests.problems import base

X, Y, X_TEST, Y_TEST = base()


def test_scores_match_the_models_own_draws(fitted):
    dist, y = fitted.predict_dist(X_TEST[:5] + 0.2), Y_TEST[:5]
    first, second = dist.sample(40_000, 0).reshape(2, -1, 5)
    expected = np.abs(first - y).mean(0) - np.abs(first - second).mean(0) / 2
    np.testing.assert_allclose(metrics.crps(dist, y, per_row=True), expected, rtol=0.04)
    split = metrics.uncertainty(dist)
    np.testing.assert_allclose(split.ignorance, fitted.predict_dist(X_TEST[:5] + 0.2, latent=True).variance)
    np.testing.assert_allclose(split.noise, fitted.noise_variance_)
    assert len(set(dkgp.bo.most_informative(fitted, X_TEST[:40], 3))) == 3


def test_a_warped_calibrated_conformal_model_is_a_whole_model(make, tmp_path):
    targets = np.exp(Y_TEST + 0.4 * np.random.default_rng(0).normal(size=500))
    model = make(warp="log").fit(X, np.exp(Y))
    mended = dkgp.calibrate(model, X_TEST[:200], targets[:200])
    before, after = (metrics.coverage(one.predict_dist(X_TEST[300:]), targets[300:], 0.9) for one in (model, mended))
    assert before < 0.8 < after < 0.97
    dkgp.save(dkgp.conformalize(mended, X_TEST[200:300], targets[200:300]), tmp_path / "model")
    loaded = dkgp.load(tmp_path / "model")
    dist = loaded.predict_dist(X_TEST[200:300])
    assert metrics.coverage(dist, targets[200:300], 0.9) in (0.9, 0.91)  # the 91st lies on the edge
    assert dist.interval(0.99)[0].min() > 0
    np.testing.assert_allclose(loaded.sample_y(X_TEST[200:203], 20_000).mean(1), dist.mean[:3], rtol=0.03)
    assert all(word in loaded.summary() for word in ("logarithm", "conformal", "calibrated"))
    x = torch.tensor(X_TEST[:3], requires_grad=True)
    assert torch.autograd.grad(dkgp.bo.as_botorch(loaded).posterior(x).mean.sum(), x)[0].abs().min() > 0


@pytest.mark.usefixtures("figures")
def test_its_insides_can_be_drawn(fitted, family):
    layers = dkgp.plot.gram_matrices(fitted, X, Y)
    assert len(layers) == (2 if family in ("process", "machine") else 1)
    np.testing.assert_allclose(layers[0].images[0].get_array().diagonal(), 1)
    assert sum(len(line.get_xdata()) for line in dkgp.plot.history(fitted).lines) >= len(fitted.history_)
    assert type(fitted).__name__ in fitted._repr_html_()
    assert len(plt.get_fignums()) == 2
