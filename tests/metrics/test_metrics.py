import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats
from sklearn.linear_model import BayesianRidge, LinearRegression, LogisticRegression
from sklearn.metrics import brier_score_loss, log_loss
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dkgp
from dkgp import metrics
from dkgp.predictive import GaussianPredictive
from dkgp.predictive.classes import ClassPredictive
from dkgp.predictive.counts import CountPredictive
from dkgp.predictive.ensemble import Ensemble
from tests.problems import base

X, Y, X_TEST, Y_TEST = base()
NAMES = np.array(["low", "middle", "high"])
LABELS, LABELS_TEST = (NAMES[np.digitize(y, [-0.3, 0.7])] for y in (Y, Y_TEST))


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.fixture(scope="module")
def regressor():
    return dkgp.GPRegressor().fit(X, Y)


@pytest.fixture(scope="module")
def classifier():
    return dkgp.GPClassifier(max_iter=5).fit(X, LABELS)


def test_gaussian_scores_match_scipy(regressor):
    dist = regressor.predict_dist(X_TEST)
    law, levels = stats.norm(dist.mean, dist.std), np.arange(1, 16) / 16
    shares = [np.mean(np.abs(law.cdf(Y_TEST) - 0.5) <= level / 2) for level in levels]
    assert metrics.log_density(dist, pd.Series(Y_TEST)) == pytest.approx(law.logpdf(Y_TEST).mean())
    assert metrics.rmse(dist, Y_TEST[:, None]) == pytest.approx(np.sqrt(np.mean((dist.mean - Y_TEST) ** 2)))
    assert metrics.coverage(dist, Y_TEST, 0.5) == shares[7]
    assert metrics.interval_width(dist, 0.9) == pytest.approx(np.diff(law.interval(0.9), axis=0).mean())
    assert metrics.calibration_error(dist, Y_TEST) == pytest.approx(np.abs(shares - levels).mean())
    noise, ignorance, _ = metrics.uncertainty(dist)
    np.testing.assert_allclose(noise, regressor.noise_variance_)
    np.testing.assert_allclose(ignorance, regressor.predict_dist(X_TEST, latent=True).variance)


@given(st.floats(-8, 8), st.floats(0.05, 3), st.floats(0.01, 0.99), st.floats(-30, 30))
def test_crps_of_a_mixture_has_its_closed_form(gap, spread, weight, y):
    def distance(mean, variance):  # E|N(mean, variance)|
        return stats.foldnorm.mean(np.abs(mean) / np.sqrt(variance), scale=np.sqrt(variance))

    means, variances, weights = np.array([0, gap]), np.array([1, spread**2]), np.array([weight, 1 - weight])
    between = distance(means - means[:, None], variances + variances[:, None])
    parts = GaussianPredictive(tensor(means[:, None]), tensor(variances[:, None]))
    mixture = Ensemble(lambda: parts, parts.entry, tensor(weights).log(), 1, False)
    expected = weights @ distance(y - means, variances) - weights @ between @ weights / 2
    assert metrics.crps(mixture, [y]) == pytest.approx(expected, rel=3e-3)
    assert metrics.crps(parts.entry(1), [y]) == pytest.approx(distance(y - gap, spread**2) - between[1, 1] / 2)


def test_counts_have_a_stepped_crps_and_a_fair_calibration_curve():
    rates = np.random.default_rng(0).uniform(0.3, 4, 3000)
    dist, y = (
        CountPredictive(GaussianPredictive(tensor(rates).log(), tensor(1e-12))),
        stats.poisson(rates).rvs(random_state=0),
    )
    assert metrics.calibration_error(dist, y) < 0.015
    few, steps = CountPredictive(GaussianPredictive(tensor(rates[:9]).log(), tensor(1e-12))), np.arange(60)[:, None]
    expected = ((stats.poisson(rates[:9]).cdf(steps) - (steps >= y[:9])) ** 2).sum(0)
    np.testing.assert_allclose(metrics.crps(few, y[:9], per_row=True), expected, rtol=1e-6)


def test_class_scores_match_scikit_learn(classifier):
    dist, probs = classifier.predict_dist(X_TEST), classifier.predict_proba(X_TEST)
    right, bins = classifier.predict(X_TEST) == LABELS_TEST, pd.cut(probs.max(1), np.linspace(0, 1, 16))
    gaps = pd.Series(right - probs.max(1)).groupby(bins, observed=True).sum()
    assert metrics.log_density(dist, LABELS_TEST) == pytest.approx(-log_loss(LABELS_TEST, probs))
    each = (brier_score_loss(label == LABELS_TEST, p) for label, p in zip(classifier.classes_, probs.T, strict=True))
    assert metrics.brier_score(dist, LABELS_TEST) == pytest.approx(sum(each))
    assert metrics.accuracy(dist, LABELS_TEST) == right.mean()
    assert metrics.calibration_error(dist, LABELS_TEST) == pytest.approx(gaps.abs().sum() / 500)
    sets = classifier.predict_set(X_TEST, 0.9)
    held = (probs * sets).sum(1)
    assert (held >= 0.9).all()
    assert (held - np.where(sets, probs, 1).min(1) < 0.9).all()
    assert metrics.coverage(dist, LABELS_TEST, 0.9) == sets[classifier.classes_ == LABELS_TEST[:, None]].mean()
    assert metrics.interval_width(dist, 0.9) == sets.sum(1).mean()


def test_the_epistemic_uncertainty_of_a_label_is_its_mutual_information():
    def expectation(function):
        return integrate.quad(lambda f: function(special.expit(f)) * stats.norm.pdf(f, 1, 2), -15, 15)[0]

    p, link = expectation(lambda p: p), dkgp.likelihoods.Bernoulli().link
    split = metrics.uncertainty(
        ClassPredictive(GaussianPredictive(tensor([1.0]), tensor([4.0])), tensor([[1 - p, p]]), link)
    )
    assert split.total == pytest.approx(stats.bernoulli.entropy(p))
    assert split.noise == pytest.approx(expectation(stats.bernoulli.entropy), abs=3e-3)


def test_epistemic_uncertainty_has_standard_names_and_their_alias(regressor, classifier):
    numbers, classes = regressor.predict_dist(X_TEST[:9]), classifier.predict_dist(X_TEST[:9])
    np.testing.assert_allclose(numbers.epistemic_variance, numbers.variance - regressor.noise_variance_)
    for dist, standard in (numbers, numbers.epistemic_variance), (classes, classes.mutual_information):
        split = metrics.uncertainty(dist)
        for alias in dist.ignorance, split.epistemic, split.ignorance, metrics.shift_scores(dist, "epistemic"):
            np.testing.assert_array_equal(alias, standard)
    with pytest.raises(TypeError, match="Use mutual_information"):
        _ = classes.epistemic_variance
    with pytest.raises(AttributeError, match="Use epistemic_variance"):
        _ = numbers.mutual_information


def test_a_subclass_of_predictive_may_define_the_alias_alone():
    members = dict.fromkeys(["covariance", "log_prob", "cdf", "quantile", "sample"])
    moments = {"mean": tensor([0.0]), "variance": tensor([3.0]), "ignorance": property(lambda _: tensor([1.0]))}
    split = metrics.uncertainty(type("Own", (dkgp.Predictive,), members | moments)())
    assert (split.noise, split.epistemic) == (2, 1)


@pytest.mark.parametrize("kind", ["regressor", "classifier"])
def test_shifted_rows_stand_out(kind, request):
    usual, shifted = (request.getfixturevalue(kind).predict_dist(x) for x in (X_TEST[:90], X_TEST[90:150] + 0.8))
    area = stats.mannwhitneyu(metrics.shift_scores(shifted), metrics.shift_scores(usual)).statistic / (90 * 60)
    assert metrics.shift_auroc(usual, shifted) == pytest.approx(area)
    assert area > 0.85


def test_pairs_have_their_joint_density(regressor, classifier):
    x, y = X_TEST[:8] + 0.3, Y_TEST[:8]
    z, (mean, covariance) = stats.zscore(x), regressor.predict(x, return_cov=True)
    nearest = (np.linalg.norm(z - z[:, None], axis=-1) + 99 * np.eye(8)).argmin(1)
    each = [
        stats.multivariate_normal(mean[p], covariance[np.ix_(p, p)]).logpdf(y[p]) for p in map(list, enumerate(nearest))
    ]
    assert metrics.pair_log_density(regressor, x, y) == pytest.approx(np.mean(each) / 2)
    far = [[2.0, 2.0], [2.01, 2.0]]
    agree = (classifier.sample_y(far, 20_000) == "low").all(0).mean()
    assert 2 * metrics.pair_log_density(classifier, far, ["low", "low"]) == pytest.approx(np.log(agree), abs=0.1)


def test_outputs_go_by_name_and_gaps_are_left_out():
    targets = pd.DataFrame({"a": Y, "b": 100 * Y})
    dist = dkgp.GPRegressor(max_iter=2).fit(X, targets).predict_dist(X)
    gappy = targets[["b", "a"]].assign(a=np.where(np.arange(60) < 9, np.nan, Y))
    for metric in metrics.log_density, metrics.crps, metrics.coverage:
        each = metric(dist, targets, per_row=True)
        assert metric(dist, gappy) == pytest.approx(np.concatenate([each[9:, 0], each[:, 1]]).mean())


def test_scorers_serve_searches_pipelines_and_other_libraries():
    pipeline = make_pipeline(StandardScaler(), dkgp.GPRegressor())
    search = GridSearchCV(pipeline, {"gpregressor__noise_variance": [1e-5, 0.01]}, scoring=metrics.scorer(), cv=2).fit(
        X, Y
    )
    assert search.best_params_ == {"gpregressor__noise_variance": 0.01}
    assert metrics.scorer("pair_log_density")(search, X_TEST, Y_TEST) > 0
    scoring = {name: metrics.scorer(name, 0.5) for name in ("neg_crps", "coverage", "neg_coverage_error")}
    found = cross_validate(BayesianRidge(), X, Y, scoring=scoring, error_score="raise")
    np.testing.assert_allclose(found["test_neg_coverage_error"], -np.abs(found["test_coverage"] - 0.5))
    assert (found["test_neg_crps"] < 0).all()
    logistic = LogisticRegression().fit(X, LABELS)
    assert metrics.scorer()(logistic, X, LABELS) == pytest.approx(-log_loss(LABELS, logistic.predict_proba(X)))


def test_bad_input_is_refused(regressor, classifier):
    numbers, classes = regressor.predict_dist(X), classifier.predict_dist(X)
    for call, message in [
        (lambda: metrics.crps(numbers, Y[:5]), "y has 5 rows, but there are 60"),
        (lambda: metrics.log_density(numbers, X), r"y has shape \(60, 2\)"),
        (lambda: metrics.log_density(numbers, Y * np.nan), "y contains NaN"),
        (lambda: metrics.log_density(regressor.predict_dist(X, joint=True), Y), "joint=False"),
        (lambda: metrics.log_density(classes, ["other"] * 60), "the label 'other'"),
        (lambda: metrics.coverage(numbers, Y, 95), "level must lie between 0 and 1"),
        (lambda: metrics.interval_width(classes, 0), "level must lie"),
        (lambda: metrics.crps(classes, LABELS), "only a regressor"),
        (lambda: metrics.brier_score(numbers, Y), "only a classifier"),
        (lambda: metrics.crps(Y, numbers), "It comes first"),
        (lambda: metrics.rmse(regressor.predict_dist(X[:0]), []), "no rows"),
        (lambda: metrics.scorer("crps"), "Did you mean 'neg_crps'"),
        (lambda: metrics.scorer()(LinearRegression().fit(X, Y), X, Y), "needs error bars"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_the_errors_of_several_outputs_do_not_cancel():
    y = np.random.default_rng(0).normal(size=(4000, 2)) * [1.8, 0.5]
    zeros = torch.zeros(4000, 2, dtype=torch.float64)
    dist = GaussianPredictive(zeros, zeros + 1, event_dims=2)
    claimed, observed, _ = metrics.calibration_curve(dist, y)
    expected = 2 * stats.norm.cdf(stats.norm.ppf((1 + claimed) / 2) / [1.8, 0.5]) - 1
    np.testing.assert_allclose(observed, expected, atol=0.025)
    assert metrics.calibration_error(dist, y) == pytest.approx(np.abs(expected - claimed).mean(), abs=0.01)


def test_a_conformal_curve_has_the_levels_that_its_rows_allow():
    x, y, x_test, y_test = base()
    model = dkgp.conformalize(dkgp.GPRegressor().fit(x, y), x_test[:12], y_test[:12])
    assert metrics.calibration_curve(model.predict_dist(x_test), y_test)[0].max() == 14 / 16
