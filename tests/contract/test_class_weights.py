"""Class weights multiply every classifier's probabilities, and are no evidence."""

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score
from sklearn.utils.class_weight import compute_class_weight

import dkgp
from tests.contract.test_classifiers import CLASSIFIERS

LABELS = np.array(["common", "rare", "usual"])


def problem(rows, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.choice(3, size=rows, p=[0.6, 0.1, 0.3])
    return rng.normal(size=(rows, 2)) + 1.5 * np.eye(3)[y, :2], LABELS[y]


def reweighted(probs, weights):
    return probs * weights / (probs @ weights)[:, None]


def balance(y, sample_weight=None):
    return 1 / np.array([np.average(y == label, weights=sample_weight) for label in LABELS])


@pytest.mark.slow
@pytest.mark.parametrize("family", CLASSIFIERS)
def test_weights_change_the_probabilities_and_not_the_fit(family, tmp_path):
    (X, y), (new, labels) = problem(60), problem(40, seed=1)
    plain, model = (CLASSIFIERS[family](class_weight=one, max_iter=8).fit(X, y) for one in (None, "balanced"))
    expected = reweighted(plain.predict_proba(new), compute_class_weight("balanced", classes=LABELS, y=y))
    np.testing.assert_allclose(model.predict_proba(new), expected)
    np.testing.assert_allclose(model.predict_log_proba(new), np.log(expected))
    assert model.predict(new).tolist() == LABELS[expected.argmax(1)].tolist() != plain.predict(new).tolist()
    np.testing.assert_array_equal(*(one.predict_dist(new, latent=True).std for one in (plain, model)))

    # The temperature is that of the unweighted probabilities, which are the ones that frequencies can test.
    warm = [dkgp.calibrate(one, new, labels) for one in (plain, model)]
    dkgp.save(warm[1], tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp")
    np.testing.assert_allclose(loaded.predict_proba(X), reweighted(warm[0].predict_proba(X), balance(y)), atol=1e-6)
    more = [one.partial_fit(new[:20], labels[:20]).predict_proba(X) for one in (warm[0], loaded)]
    np.testing.assert_allclose(more[1], reweighted(more[0], balance(np.r_[y, labels[:20]])), atol=1e-6)


def quick(**options):
    return dkgp.GPClassifier(max_iter=3, **options)


def test_a_dict_reaches_sets_draws_and_leave_one_out(tmp_path):
    (X, y), weights = problem(40), np.array([0.0, 6.0, 1.0])
    plain, model = (quick(class_weight=one).fit(X, np.searchsorted(LABELS, y)) for one in (None, {1: 6, 0: 0}))
    dkgp.save(model, tmp_path / "model.dkgp")
    model = dkgp.load(tmp_path / "model.dkgp")
    assert model.class_weight == {1: 6, 0: 0}
    np.testing.assert_allclose(model.leave_one_out().probs, reweighted(plain.leave_one_out().probs, weights))
    assert not model.predict_set(X, 0.99)[:, 0].any()
    assert np.isneginf(model.predict_log_proba(X)[:, 0]).all()
    shares = (model.sample_y(X[:3], 5000)[..., None] == np.arange(3)).mean(1)
    np.testing.assert_allclose(shares, reweighted(plain.predict_proba(X[:3]), weights), atol=0.03)
    assert "class weights: 0, 6, 1" in str(model.summary())


def test_balance_counts_sample_weights_and_the_rows_of_a_stream():
    (X, y), repeats = problem(50), np.arange(50) % 3 + 1.0
    models = [quick(class_weight=one) for one in (None, "balanced")]
    for start, stop in (0, 15), (15, 45), (45, 50):  # the second call refits, and the third does not
        rows = {"X": X[start:stop], "y": y[start:stop], "sample_weight": repeats[start:stop], "classes": LABELS}
        plain, weighted = (model.partial_fit(**rows).predict_proba(X) for model in models)
        if start:
            np.testing.assert_allclose(weighted, reweighted(plain, balance(y[:stop], repeats[:stop])))


@pytest.mark.slow
def test_balanced_weights_find_a_rare_class_and_conformal_sets_still_cover():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(3300, 2))
    y = rng.uniform(size=3300) < 1 / (1 + np.exp(4 - 2 * X[:, 0]))
    model = dkgp.GPClassifier(class_weight="balanced").fit(X[:300], y[:300])
    assert balanced_accuracy_score(y[300:], model.predict(X[300:])) > 0.75
    conformal = dkgp.conformalize(model, X[300:1300], y[300:1300])
    assert dkgp.metrics.coverage(conformal.predict_dist(X[1300:]), y[1300:]) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize(
    ("weights", "error", "words"),
    [
        ("balance", ValueError, "'balanced', a dict"),
        ([1, 2, 3], TypeError, "'balanced', a dict"),
        ({"rar": 2}, ValueError, "names 'rar', but the classes are 'common'"),
        ({"rare": -1}, ValueError, "class_weight must not be negative"),
        ({"rare": np.nan}, ValueError, "class_weight contains NaN"),
        ({"rare": "2"}, TypeError, "a number, not '2'"),
        (dict.fromkeys(LABELS, 0), ValueError, "zero for every class"),
    ],
)
def test_bad_weights_are_refused(weights, error, words):
    with pytest.raises(error, match=words):
        quick(class_weight=weights).fit(*problem(40))
