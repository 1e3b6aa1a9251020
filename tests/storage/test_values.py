"""Whatever can be fitted can be saved."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

import dkgp

STEPS = np.arange(24)
Y = np.sin(STEPS / 3)
HOURS = pd.date_range("2031-03-30", periods=24, freq="h")
COLUMNS = {
    "times": HOURS,
    "zoned": HOURS.tz_localize("UTC").tz_convert("Europe/Paris"),
    "nanoseconds": HOURS.as_unit("ns"),
    "gaps": HOURS.where(STEPS % 8 != 3),
    "dates": [datetime.date(2031, 1, 1 + i) for i in range(24)],
    "durations": pd.to_timedelta(STEPS, "min"),
    "periods": pd.period_range("2031-01", periods=24, freq="M"),
    "decimals": [decimal.Decimal(i) / 8 for i in range(24)],
    "nullable": pd.array([None if i == 5 else i for i in range(24)], "Int64"),
    "categories": pd.Categorical(STEPS % 3),
    "bins": pd.cut(STEPS, 3),
    "dated categories": pd.Categorical(HOURS[STEPS % 3]),
}


def reloaded(model, tmp_path):
    dkgp.save(model, tmp_path / "model.dkgp")
    return dkgp.load(tmp_path / "model.dkgp")


def check(x, points, tmp_path):
    model = dkgp.GPRegressor(inducing_points=points, max_iter=2).fit(x, Y)
    loaded = reloaded(model, tmp_path)
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x))
    assert type(loaded.inducing_points) is type(points)
    np.testing.assert_allclose(loaded.fit(x, -Y).predict(x), model.fit(x, -Y).predict(x), atol=1e-9)
    return loaded.inducing_points


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", COLUMNS)
def test_inducing_points_of_any_kind_of_column(name, tmp_path):
    frame = pd.DataFrame({"step": STEPS, name: COLUMNS[name]})
    points = check(frame, frame[[name, "step"]][::2], tmp_path)
    assert (list(points), list(points.index)) == ([name, "step"], list(STEPS[::2]))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_polars_frames_and_arrays_of_dates(tmp_path):
    frame = pl.DataFrame({"day": COLUMNS["dates"], "site": ["a", "b", "c"] * 8})
    assert check(frame, frame[::2], tmp_path).equals(frame[::2])
    times = HOURS.to_numpy().astype("datetime64[ns]")[:, None] + np.timedelta64(7, "ns")
    np.testing.assert_array_equal(check(times, times[::2], tmp_path), times[::2], strict=True)


@pytest.mark.parametrize(
    "labels",
    [np.array([b"no", b"yes"]), np.array(["2031-01", "2031-02"], "datetime64[M]"), np.array(COLUMNS["dates"][:2])],
    ids=["bytes", "months", "dates"],
)
def test_classes_of_any_kind(labels, tmp_path):
    x = STEPS[:, None]
    model = dkgp.GPClassifier(max_iter=2).fit(x, labels[(Y > 0).astype(int)])
    np.testing.assert_array_equal(reloaded(model, tmp_path).predict(x), model.predict(x), strict=True)


@pytest.mark.parametrize(
    "value", [np.datetime64("2031-01-02T03:04:05.123456789"), np.timedelta64(3, "W"), datetime.time(1, 2), b"\xff"]
)
def test_single_values(value, tmp_path):
    assert repr(reloaded(dkgp.GPRegressor(inducing_points=[[value]]), tmp_path).inducing_points) == repr([[value]])
