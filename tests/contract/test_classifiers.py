from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.utils.estimator_checks import check_estimator

import dkgp

CLASSIFIERS = {
    "variational": partial(dkgp.GPClassifier, inference="variational"),
    "dense": partial(dkgp.GPClassifier, inference="dense"),
    "vecchia": partial(dkgp.GPClassifier, inference="vecchia"),
    "deep": partial(dkgp.DeepKernelClassifier, max_iter=40),
    "process": partial(dkgp.DeepKernelProcessClassifier, max_iter=40, n_inducing=30, n_draws=8, n_samples=2),
    "machine": partial(dkgp.DeepKernelMachineClassifier, max_iter=40, n_inducing=30),
    "laplace": partial(dkgp.LaplaceClassifier, max_iter=60),
    "auto": partial(dkgp.AutoGPClassifier, max_iter=12),
}


@pytest.fixture(params=CLASSIFIERS)
def make(request):
    return CLASSIFIERS[request.param]


def blobs(labels, rows=20):
    centers = np.array([[-4.0, 0], [4, 0], [0, 8]])[: len(labels)]
    x = centers.repeat(rows, 0) + np.random.default_rng(0).normal(size=(rows * len(labels), 2))
    return x, np.repeat(labels, rows), centers


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_check_estimator(make):
    model = make(max_iter=3)
    model.set_params(**{"n_inducing": 20} if "n_inducing" in model.get_params() else {})
    results = check_estimator(model, on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@pytest.mark.slow
@pytest.mark.parametrize("labels", [["cat", "dog"], [False, True], [-7, 3, 40]], ids=str)
def test_row_21_easy_classes(make, labels, tmp_path):
    x, y, centers = blobs(labels)
    model = make().fit(x, y)
    assert model.predict(centers).tolist() == labels
    assert np.diag(model.predict_proba(centers)).min() > 0.95
    near, far = (model.predict_dist(points, latent=True) for points in (centers, 100 + 100 * centers))
    assert near.std.shape == ((2,) if len(labels) == 2 else (3, 3))
    assert far.std.min() > near.std.max()
    dist = model.predict_dist(centers)
    np.testing.assert_allclose(np.exp(dist.log_prob(labels)), np.diag(dist.probs))
    assert np.mean(model.sample_y(centers, 500) == np.array(labels)[:, None]) > 0.93
    dkgp.save(model, tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp")
    np.testing.assert_allclose(loaded.predict_proba(x), model.predict_proba(x), atol=1e-12)
    assert loaded.predict(centers).tolist() == labels


@pytest.mark.slow
def test_row_21_a_class_with_one_row(make):
    x, y, centers = blobs(["a", "b", "c"])
    probs = make().fit(x[:41], pd.Series(y[:41], dtype="category")).predict_proba(np.vstack([centers, x[40]]))
    np.testing.assert_allclose(probs.sum(1), 1)
    assert probs[3].argmax() == 2
    assert min(probs[0, 0], probs[1, 1]) > 0.9


def test_units_do_not_matter(make):
    x, y, _ = blobs(["a", "b"])
    moved = x * [1e4, 1e-5] + [1e6, 0]
    np.testing.assert_allclose(make().fit(moved, y).predict_proba(moved), make().fit(x, y).predict_proba(x), atol=1e-5)


@pytest.mark.slow
def test_partial_fit_learns_a_class_that_was_only_named(make):
    x, y, centers = blobs(["a", "b", "c"])
    model = make().partial_fit(x[:40], y[:40], classes=["a", "b", "c"])
    assert model.predict(centers)[2] != "c"
    assert model.partial_fit(x[40:], y[40:]).predict(centers).tolist() == ["a", "b", "c"]
    with pytest.raises(ValueError, match="label 'd'"):
        model.partial_fit(x[:1], ["d"])


@pytest.mark.slow
def test_real_data(make):
    x, x_test, y, y_test = train_test_split(*load_wine(return_X_y=True), random_state=0)
    assert log_loss(y_test, make().fit(x, y).predict_proba(x_test)) < 0.1


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a"] * 4, "only one class"),
        ([0.1, 0.2, 0.3, 0.4], "continuous"),
        (["a", None, "b", "b"], "row 1 has no label"),
        (["a", np.nan, "b", "b"], "row 1 has no label"),
    ],
)
def test_bad_labels(make, y, message):
    with pytest.raises(ValueError, match=message):
        make().fit(np.eye(4), y)
