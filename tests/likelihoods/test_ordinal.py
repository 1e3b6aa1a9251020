"""Ordered classes, against SciPy's logistic law and statsmodels' proportional odds model."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import integrate, special, stats
from sklearn.metrics import get_scorer, log_loss
from statsmodels.miscmodels.ordinal_model import OrderedModel

import dkgp
from dkgp.likelihoods import Beliefs, Ordinal
from dkgp.predictive import GaussianPredictive

GRADES, CUTS = np.array(["poor", "fair", "good", "best"]), np.array([-1.5, 0.5, 1.5])


def chances(f, cuts=CUTS):
    """The probabilities of the classes, from the lowest."""
    return np.diff(special.expit(np.r_[-np.inf, cuts, np.inf] - f[:, None]))


def problem(rows, seed=0, linear=False):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, size=(rows, 2))
    f = X @ [3.0, -1.0] if linear else 3 * np.sin(3 * X[:, 0]) + X[:, 1]
    return X, np.searchsorted(CUTS, f + rng.logistic(size=rows)), f


@pytest.mark.parametrize(("mean", "variance"), [(0.3, 0.01), (-2.0, 2.0), (1.0, 30.0), (25.0, 1.0)])
def test_probabilities_and_the_bound_against_integration(mean, variance):
    likelihood, f = Ordinal([2, 0, 3, 1], [20, 5, 10, 40]), mean + variance**0.5 * np.linspace(-9, 9, 4001)
    given = chances(f, likelihood.cut_points.detach().numpy())[:, [1, 3, 0, 2]]
    weights = stats.norm.pdf(f, mean, variance**0.5)[:, None]
    moments = [torch.full((4, 1), one, dtype=torch.float64, requires_grad=True) for one in (mean, variance)]
    p = likelihood.predictive(moments[0], [GaussianPredictive(*(one[:, 0] for one in moments))])
    assert p.probs[0].tolist() == pytest.approx(integrate.trapezoid(given * weights, f, axis=0), rel=1e-4, abs=0)
    beliefs = Beliefs(torch.arange(4.0).double(), *moments)
    value, (slope, curvature) = likelihood.expected_log_prob(beliefs), likelihood.newton(beliefs)
    if variance < 10:
        assert value.tolist() == pytest.approx(integrate.trapezoid(np.log(given) * weights, f, axis=0), abs=1e-5)
        by_mean, by_variance = torch.autograd.grad(value.sum(), moments)
        torch.testing.assert_close([slope, curvature], [by_mean, -2 * by_variance], atol=1e-6, rtol=0)


@pytest.mark.slow
def test_a_linear_kernel_gives_the_proportional_odds_model():
    X, y, _ = problem(500, linear=True)
    model = dkgp.GPClassifier(dkgp.kernels.Linear(), ordered=True, random_state=0).fit(X, y)
    peer = OrderedModel(y, X - X.mean(0), distr="logit").fit(method="bfgs", disp=False)
    assert np.abs(model.predict_proba(X) - peer.predict()).max() < 0.02
    assert model.cut_points_ == pytest.approx(peer.model.transform_threshold_params(peer.params)[1:-1], abs=0.05)


FAMILIES = {
    "gp": lambda: dkgp.GPClassifier(),
    "vecchia": lambda: dkgp.GPClassifier(inference="vecchia", n_neighbors=32),
    "deep kernel": lambda: dkgp.DeepKernelClassifier(max_iter=60, n_inducing=16),
    "process": lambda: dkgp.DeepKernelProcessClassifier(depth=2, n_inducing=16, n_draws=4, max_iter=60),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_its_columns_sorted_and_its_order(family, tmp_path):
    (X, y, _), (new, truth, f) = problem(300), problem(1000, seed=1)
    model = FAMILIES[family]().set_params(ordered=list(GRADES), random_state=0).fit(X, GRADES[y])
    assert (model.classes_.tolist(), model.class_order_.tolist()) == (sorted(GRADES), list(GRADES))
    best = log_loss(truth, chances(f))
    assert -get_scorer("neg_log_loss")(model, new, GRADES[truth]) < best + 0.06
    assert np.corrcoef(model.predict_dist(new, latent=True).mean, f)[0, 1] > 0.95
    assert np.mean(model.predict(new) == GRADES[chances(f).argmax(1)]) > 0.8
    held = new[:500], GRADES[truth[:500]]
    repaired = dkgp.conformalize(dkgp.calibrate(model, *held), *held)
    assert dkgp.metrics.coverage(repaired.predict_dist(new[500:]), GRADES[truth[500:]], 0.9) == pytest.approx(
        0.9, abs=0.05
    )
    dkgp.save(model, tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp")
    np.testing.assert_allclose(loaded.predict_proba(X), model.predict_proba(X), atol=1e-7)
    assert loaded.partial_fit(np.zeros((60, 2)), ["best"] * 60).predict([[0, 0]]) == "best"
    assert loaded.sample_y(X[:3], 2).shape == (3, 2)


def quick(**options):
    return dkgp.GPClassifier(max_iter=5, random_state=0, **options)


def test_each_way_to_state_the_order_gives_the_same_model():
    X, y, _ = problem(40)
    expected, levels = quick(ordered=True).fit(X, 10 * y).predict_dist(X, latent=True).mean, ["awful", *GRADES]
    categories = pd.Series(pd.Categorical(GRADES[y], levels, ordered=True))
    for labels, ordered in [
        (categories, True),
        (pl.Series(GRADES[y].tolist(), dtype=pl.Enum(levels)), True),
        (pd.Categorical(-y, [0, -1, -2, -3], ordered=True), True),
        (categories.cat.reorder_categories(levels[::-1]), levels),
    ]:
        np.testing.assert_allclose(
            quick(ordered=ordered).fit(X, labels).predict_dist(X, latent=True).mean, expected, atol=1e-6
        )
    assert not hasattr(quick().fit(X, categories), "cut_points_")


def test_two_classes_rise_in_their_order():
    X, y, f = problem(40)
    model = quick(ordered=["low", "high"]).fit(X, np.where(y > 1, "high", "low"))
    assert np.corrcoef([f, model.predict_dist(X, latent=True).mean, model.predict_proba(X)[:, 0]]).min() > 0.5


def test_a_stream_keeps_the_order_through_its_refits(tmp_path):
    X, y, _ = problem(60)
    labels, first = pd.Categorical(GRADES[y], GRADES, ordered=True), np.flatnonzero(y != 2)[:15]
    dkgp.save(quick(ordered=True).partial_fit(X[first], labels[first], classes=GRADES), tmp_path / "model.dkgp")
    model, rows = dkgp.load(tmp_path / "model.dkgp").partial_fit(X, GRADES[y]), np.r_[first, :60]
    np.testing.assert_allclose(model.predict_proba(X), quick(ordered=True).fit(X[rows], labels[rows]).predict_proba(X))
    with pytest.raises(ValueError, match="text with no order"):
        model.fit(X, GRADES[y])


@pytest.mark.parametrize(
    ("ordered", "kind", "error", "words"),
    [
        (True, list, ValueError, r"text with no order.*ordered=\['low'"),
        (True, pd.Categorical, ValueError, "text with no order"),
        (True, lambda y: pl.Series(y, dtype=pl.Categorical), ValueError, "text with no order"),
        (["a", "b"], list, ValueError, "'c', which ordered lacks"),
        (["a", "b", "c", "a"], list, ValueError, "'a' more than once"),
        ("abc", list, TypeError, "True, False, or a list"),
        ({"a", "b", "c"}, list, TypeError, "True, False, or a list"),
    ],
)
def test_an_unclear_order_is_refused(ordered, kind, error, words):
    with pytest.raises(error, match=words):
        quick(ordered=ordered).fit(np.eye(4), kind(["a", "b", "c", "a"]))
