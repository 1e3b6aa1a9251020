import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from sklearn.linear_model import BayesianRidge, LinearRegression, Ridge
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dkgp
from tests.problems import base, real_table

X, Y, *_ = base()


def test_rows_match_cross_val_score_and_a_failure_stops_no_other():
    models = {
        "broken": dkgp.GPRegressor(warp="log"),
        "gp": make_pipeline(StandardScaler(), dkgp.GPRegressor()),
        "ridge": BayesianRidge(),
        "line": LinearRegression(),
    }
    folds = {"cv": GroupKFold(3), "groups": np.arange(60) // 5}
    table = dkgp.compare(models, X, Y, **folds)
    assert list(table.index) == list(models)
    assert table.error.str.contains("targets above 0").tolist() == [True, False, False, False]
    for name in "gp", "ridge":
        scores = cross_val_score(models[name], X, Y, scoring=dkgp.metrics.scorer(), **folds)
        assert table.loc[name, ["log_density", "log_density_se"]].tolist() == pytest.approx(
            [scores.mean(), stats.sem(scores)]
        )
    errors = cross_val_score(models["line"], X, Y, scoring="neg_mean_squared_error", **folds)
    assert table.rmse["line"] == pytest.approx(np.sqrt(-errors.mean()))
    assert table.log_density[["broken", "line"]].isna().all()
    assert not hasattr(models["gp"][-1], "posterior_")


@pytest.mark.slow
def test_folds_in_parallel_give_the_same_scores():
    frame, y = real_table(rows=60)
    one, two = (dkgp.compare({"gp": dkgp.GPRegressor()}, pl.from_pandas(frame), y, KFold(2), n_jobs=n) for n in (1, 2))
    pd.testing.assert_frame_equal(
        one.drop(columns=["seconds", "seconds_se"]), two.drop(columns=["seconds", "seconds_se"])
    )


@pytest.mark.slow
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_every_family_gets_a_row(task):
    x, y, *_ = base(rows=120)
    y = y if task == "regression" else pd.Series(np.where(y > 0.3, "high", "low"))
    table = dkgp.compare(None, x, y, cv=[(np.arange(80), np.arange(80, 120))], max_time=0.7)
    assert list(table.index) == ["GP", "AutoGP", "NNGP", "NTK", "deep kernel", "process", "machine", "Laplace"]
    assert table.error.tolist() == [""] * 8
    assert np.isfinite(table[["log_density", "coverage", "rmse" if task == "regression" else "accuracy"]]).all(
        axis=None
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": Y[:9]}, "X has 60 rows, but y has 9"),
        ({"models": [dkgp.GPRegressor()]}, "must be a dict"),
        ({"models": {"gp": dkgp.GPRegressor}}, "Pass an instance"),
        ({"cv": 1}, "cv must be at least 2"),
        ({"level": 95}, "level must lie"),
        ({"max_time": 0}, "max_time"),
        ({"groups": np.arange(60)}, "GroupKFold"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dkgp.compare(**{"models": None, "X": X, "y": Y} | arguments)


def test_the_rmse_of_single_rows_is_not_their_absolute_error():
    x, y, *_ = base(rows=15)
    expected = np.sqrt(np.mean((cross_val_predict(Ridge(), x, y, cv=LeaveOneOut()) - y) ** 2))
    assert dkgp.compare({"ridge": Ridge()}, x, y, cv=LeaveOneOut()).rmse.item() == pytest.approx(expected)
