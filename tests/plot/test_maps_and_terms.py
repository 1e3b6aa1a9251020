"""`plot.surface` and `plot.components` draw the model's own numbers, in the right places."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import dkgp
from dkgp import plot
from dkgp.kernels import RBF, Geographic, Periodic, Sum
from tests.plot.test_displays import ODD, TARGET, texts

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "north": RNG.uniform(50, 70, 60),
        "east": (RNG.uniform(160, 200, 60) + 180) % 360 - 180,
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.uniform(0, 700, 60), "D"),
        ODD: RNG.choice(["$^$", "b"], 60),
    }
)
Y = pd.Series(3 + np.sin(FRAME.north / 4) + (FRAME[ODD] == "b") + 0.1 * RNG.normal(size=60), name=TARGET)

pytestmark = pytest.mark.usefixtures("figures")


def kernel():
    return Sum(place=Geographic(None, "north", "east"), week=Periodic(7, columns="day"), **{"$_$": RBF(columns=ODD)})


@pytest.fixture(scope="module")
def model():
    return dkgp.GPRegressor(kernel(), hyperparameters="point", max_iter=3).fit(FRAME, Y)


def test_a_map_has_north_up_and_spans_the_date_line(model):
    at = FRAME[:1]
    axes = plot.surface(model, FRAME, ["north", "east"], at=at, resolution=5)
    assert (axes[0].get_xlabel(), axes[0].get_ylabel()) == ("east", "north")
    assert axes[0].get_aspect() == pytest.approx(2, rel=0.05)
    assert np.ptp(axes[0].get_xlim()) < 60
    corner = at.assign(north=FRAME.north.max(), east=FRAME.east[FRAME.east > 0].min())
    for panel, wanted in zip(axes, model.predict(corner, return_std=True), strict=True):
        assert panel.collections[0].get_array()[-1, 0] == pytest.approx(wanted[0])
    assert {TARGET, "−170"} <= texts(axes)


def test_a_surface_takes_dates_and_levels(model):
    given = plt.subplots(1, 2)[1]
    axes = plot.surface(model, FRAME, ["day", 3], resolution=8, ax=given)
    assert list(axes) == list(given)
    assert {"2021", "$^$", ODD} <= texts(axes)


def test_a_classifiers_surface_shows_a_probability():
    places = FRAME[["north", "east"]].set_axis(["Latitude", "Longitude"], axis=1)
    classifier = dkgp.GPClassifier(max_iter=2).fit(places, np.digitize(Y, [3, 4]).astype(str))
    axes = plot.surface(classifier, places, output="2", resolution=4)
    assert (axes[0].get_title(), axes[0].get_xlabel()) == ("probability of 2", "Longitude")
    assert plot.components(classifier, places, output="2")[0].get_title() == "Matern"


def test_each_term_is_drawn_along_what_it_reads(model):
    place, week, site = axes = plot.components(model, FRAME)
    assert [panel.get_xlabel() for panel in axes] == ["east", "day", ODD]
    assert {"place", "week (the last 6 cycles)", "$_$", TARGET} <= texts(axes)
    assert place.get_aspect() != "auto"
    days, drawn = week.lines[0].get_data()
    wanted = model.predict_components(FRAME.iloc[[0] * len(days)].assign(day=days))["week"].mean
    np.testing.assert_allclose(drawn, wanted, atol=1e-4)
    wanted = model.predict_components(FRAME[:2].assign(**{ODD: ["$^$", "b"]}))["$_$"].mean
    np.testing.assert_allclose(site.lines[0].get_ydata(), wanted)


def test_a_mean_that_varies_is_drawn_too():
    model = dkgp.GPRegressor(mean="linear", warp="log", max_iter=2).fit(FRAME, Y)
    axes = plot.components(model, FRAME, "north")
    assert [(one.get_title(), one.get_xlabel()) for one in axes] == [("mean", "north"), ("Matern", "north")]
    assert axes[0].get_ylabel() == f"warped {TARGET}"


@pytest.mark.parametrize("correlated", [False, True])
def test_one_of_several_outputs_is_drawn(correlated):
    both = pd.DataFrame({"a": Y, "b": -10 * Y})
    model = dkgp.GPRegressor(kernel(), correlated_outputs=correlated, hyperparameters="point", max_iter=1).fit(
        FRAME, both
    )
    first, second = (plot.components(model, FRAME, ODD, output=name)[-1].lines[0].get_ydata() for name in "ab")
    np.testing.assert_allclose(second, -10 * first, rtol=0.05)


def test_mistakes_are_refused(model):
    for columns in "day", ["day", "day"], [0, 1, 2]:
        with pytest.raises(ValueError, match="columns must be two different"):
            plot.surface(model, FRAME, columns)
    with pytest.raises(ValueError, match="'north' of X has no range"):
        plot.surface(model, FRAME.assign(north=55.0))
    with pytest.raises(ValueError, match="Did you mean 'day'"):
        plot.components(model, FRAME, "dya")
