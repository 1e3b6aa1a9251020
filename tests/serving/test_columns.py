"""A file reads raw columns as `predict` does."""

import json
import unicodedata

import numpy as np
import pandas as pd
import pytest

import dkgp
from dkgp import kernels
from dkgp._warnings import quietly
from dkgp.serving import export
from tests.serving.runtime import feed_of, predicted, run, session_of

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(1, 3, (30, 2))
Y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * RANDOM.normal(size=30)
CODES = np.arange(30) % 3


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture(autouse=True)
def without_dkgps_warnings():
    with quietly():
        yield


def exported(path, rows, y=Y, **options):
    model = dkgp.GPRegressor(max_iter=3, hyperparameters="point", **options).fit(rows, y)
    export(model, path)
    return model


def assert_same(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-9, equal_nan=False)


@pytest.mark.parametrize("missing", [None, "tall"])
def test_labels_are_matched_as_predict_matches_them(path, missing):
    labels = np.array(["Café au lait", "none", missing])[CODES]
    model = exported(path, pd.DataFrame({"kind": labels, "x": X[:, 0]}), Y + CODES)
    apart = unicodedata.normalize("NFD", "Café au lait")
    cells = ["Café au lait", "none", "  none ", "NONE", "café au lait", apart, "new", "", "  ", None, np.nan, pd.NA]
    new = pd.DataFrame({"kind": pd.Series(cells, dtype=object), "x": 2.0})
    found = run(path, feed_of(new))
    assert_same(found, predicted(model, new))
    assert len(np.unique(found[0].round(6))) == 3 + (missing is None)
    assert_same(run(path, feed_of(new[7:8])), found[:, 7:8])


def test_a_level_that_is_called_none_is_not_a_missing_cell(path):
    rows = pd.DataFrame({"kind": np.array(["None", "some", None])[CODES]})
    model = exported(path, rows, Y + CODES)
    assert_same(run(path, feed_of(rows.fillna(""))), predicted(model, rows))


def test_dates_booleans_codes_and_empty_columns(path):
    days = RANDOM.integers(18_000, 19_000, 30) + 0.25
    columns = {"when": pd.to_datetime(days, unit="D"), "wait": pd.to_timedelta(X[:, 0], unit="D"), "on": CODES == 0}
    rows = pd.DataFrame(columns | {"void": np.nan, "code": pd.Categorical(10 * CODES)})
    model = exported(path, rows)
    feed = {"when": days, "wait": X[:, 0], "on": 1.0 * (CODES == 0), "void": np.full(30, np.inf)}
    for codes in (10 * CODES).astype(str), 10 * CODES, 10.0 * CODES:
        assert_same(run(path, feed | {"code": codes.astype(object)}), predicted(model, rows))
    columns = json.loads(session_of(path).get_modelmeta().custom_metadata_map["columns"])
    assert [one["kind"] for one in columns] == ["date", "duration", "number", "ignored", "category"]
    assert columns[-1] == {"name": "code", "input": "code", "kind": "category", "levels": ["0", "10", "20"]}


def test_gaps_in_an_array_whether_or_not_training_had_them(path):
    model = exported(path, np.where(np.column_stack([CODES == 9, CODES == 0]), np.nan, X))
    new = np.array([[np.nan, 2], [2, np.nan], [np.nan, np.nan]])
    assert_same(run(path, {"X": new}), predicted(model, new))


def test_an_array_with_text_has_an_input_for_each_column(path):
    rows = np.array([[x, "abc"[code]] for x, code in zip(X[:, 0], CODES, strict=True)], dtype=object)
    model = exported(path, rows)
    assert_same(run(path, {"x0": X[:, 0].copy(), "x1": rows[:, 1].copy()}), predicted(model, rows))


def test_a_column_cannot_take_an_outputs_name(path):
    rows = pd.DataFrame({"mean": X[:, 0], "mean_": X[:, 1], "std": 1.0 * CODES})
    model = exported(path, rows)
    assert_same(run(path, feed_of(rows.set_axis(["mean__", "mean_", "std_"], axis=1))), predicted(model, rows))


@pytest.mark.parametrize(
    ("options", "bad"),
    [
        ({}, [np.inf, -np.inf]),
        ({"likelihood": "poisson", "exposure": 1}, [0, -1, np.nan]),
        ({"likelihood": "binomial", "exposure": 1}, [2.5]),
        ({"fidelity": 1}, [7, np.nan]),
        ({"kernel": kernels.Geographic(latitude=1, longitude=0)}, [91]),
    ],
)
def test_a_row_that_predict_refuses_gets_nan_and_spoils_no_other(path, options, bad):
    rows = np.column_stack([X[:, 0], 4 + CODES])
    model = exported(path, rows, Y.round().clip(0, 4) if "exposure" in options else Y, **options)
    for value in bad:
        (new := rows.copy())[1, 1] = value
        with pytest.raises(ValueError, match=r"infinity|exposure|fidelity|latitude"):
            model.predict(new)
        for count in 3, 30:
            found = run(path, {"X": new[:count]})
            assert np.isnan(found[:, 1]).all()
            assert_same(np.delete(found, 1, 1), np.delete(predicted(model, rows[:count]), 1, 1))


def test_groups_that_are_new_or_missing(path):
    rows = np.column_stack([X[:, 0], np.where(CODES, CODES, np.nan)])
    model = exported(path, rows, Y + CODES, kernel=kernels.RBF() + kernels.Group(1), inference="exact")
    new = np.array([[2, 1], [2, 2], [2, np.nan], [2, 77], [2, 0.5], [2, 1e9]])
    assert_same(run(path, {"X": new}), predicted(model, new))


def test_the_interface_and_the_metadata(path):
    exported(path, X, pd.DataFrame({"lift": Y, "drag": -Y}))
    session = session_of(path)
    ports = [(one.name, one.shape, one.type) for one in session.get_inputs() + session.get_outputs()]
    assert ports == [(name, ["n", 2], "tensor(double)") for name in ("X", "mean", "std")]
    assert json.loads(session.get_modelmeta().custom_metadata_map["targets"]) == ["lift", "drag"]

    export(dkgp.GPClassifier(max_iter=2).fit(X, np.array(["c", "a", "b"])[CODES]), path)
    session = session_of(path)
    assert [(one.name, one.shape) for one in session.get_outputs()] == [("probabilities", ["n", 3])]
    found = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert found["classes"] == ["a", "b", "c"]
    assert (found["estimator"], found["version"]) == ("GPClassifier", dkgp.__version__)
