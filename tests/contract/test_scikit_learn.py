import pickle

import joblib
import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from tests.problems import base


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_check_estimator(make):
    results = check_estimator(make(max_iter=4), on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert sum(r["status"] == "passed" for r in results) > 50


def test_pipeline_passes_on_return_std(make):
    x, y, x_test, y_test = base()
    pipeline = make_pipeline(StandardScaler(), make()).fit(x, y)
    mean, std = pipeline.predict(x_test, return_std=True)
    assert np.mean(np.abs(y_test - mean) < 1.96 * std) > 0.85


@pytest.mark.slow
def test_grid_search_in_two_processes(make):
    x, y, x_test, y_test = base()
    search = GridSearchCV(make(), {"max_iter": [0, 50]}, cv=3, n_jobs=2).fit(x, y)
    # The chains of an averaged fit find the hyperparameters with no steps at all.
    assert search.best_params_ == {"max_iter": 50} or search.best_estimator_.diagnostics_["acceptance"] > 0
    assert search.score(x_test, y_test) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("argument", ["noise_variance", "sample_weight"])
@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.filterwarnings("ignore:.*each left out")  # the variances are arbitrary
def test_row_13_per_row_values_are_split_with_the_rows(make, argument, routing):
    x, y, *_ = base()
    values = np.random.default_rng(0).uniform(0.005, 0.05, len(y)) * (40 if argument == "sample_weight" else 1)
    with sklearn.config_context(enable_metadata_routing=routing):
        model = make().set_fit_request(**{argument: True}) if routing else make()
        got = cross_val_predict(model, x, y, cv=2, params={argument: values})
    train, test = next(KFold(2).split(x))
    by_hand = make().fit(x[train], y[train], **{argument: values[train]}).predict(x[test])
    np.testing.assert_allclose(got[test], by_hand, atol=1e-9)


@pytest.mark.slow
def test_cross_validation_scores_well(make):
    assert cross_validate(make(), *base(rows=100)[:2], cv=4)["test_score"].min() > 0.9


def test_joblib_and_pickle_keep_predictions_and_clone_forgets_them(fitted, tmp_path):
    x_test = base()[2]
    joblib.dump(fitted, tmp_path / "model.joblib")
    for copy in joblib.load(tmp_path / "model.joblib"), pickle.loads(pickle.dumps(fitted)):
        np.testing.assert_array_equal(copy.predict(x_test, return_std=True), fitted.predict(x_test, return_std=True))
    assert not hasattr(clone(fitted), "posterior_")
