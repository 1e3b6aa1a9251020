"""Plots and summaries show the right numbers, under the caller's own names."""

import io
import pickle
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from scipy.special import ndtri

import dkgp
from dkgp import metrics, plot
from tests.problems import base, real_table

ODD, TARGET = r"$\oops{ price$ <b>", "$_^$ & <script>"
FRAME, Y = real_table(rows=90)
FRAME = FRAME.rename(columns={"price": ODD}).replace({"site": {"east": "$^$"}}).assign(idle=np.arange(90) % 7)
Y = pd.Series(Y, name=TARGET)

pytestmark = pytest.mark.usefixtures("figures")


@pytest.fixture(scope="module")
def model():
    return dkgp.GPRegressor().fit(FRAME, Y)


def texts(axes):
    """All that a figure says, once it has been drawn. A text that is read as a formula would fail here."""
    figure = np.ravel(axes)[0].figure
    figure.savefig(io.BytesIO(), dpi=30)
    return {text.get_text() for text in figure.findobj(Text)}


def test_one_column_gets_its_band():
    x, y, *_ = base()
    model, given = dkgp.GPRegressor().fit(1000 * x[:, :1], y), plt.subplots()[1]
    assert plot.fit(model, 1000 * x[:, :1], y, level=0.8, ax=given) is given
    grid, mean = given.lines[0].get_data()
    np.testing.assert_allclose(mean, model.predict(grid[:, None]))
    assert given.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(
        model.predict_dist(grid[:, None]).interval(0.8)[1].max()
    )
    assert {"x0", "y", "80% interval"} <= texts(given)


def test_slices_pass_through_the_chosen_row(model):
    row = FRAME.dropna().iloc[[3]]
    number, level, date = plot.slices(model, FRAME, [ODD, "site", 3], at=row)
    for axes, name, values in (number, ODD, None), (level, "site", sorted(set(FRAME.site))), (date, "day", None):
        places, mean = axes.lines[0].get_data()
        np.testing.assert_allclose(
            mean, model.predict(pd.concat([row] * len(mean)).assign(**{name: values or places})), rtol=1e-6
        )
    assert {ODD, TARGET, "$^$"} <= texts(number)
    north, west = (
        plot.slices(model, FRAME, ODD, at={"site": site})[0].lines[0].get_ydata().mean() for site in ("north", "west")
    )
    assert west - north == pytest.approx(0.5, abs=0.2)


@pytest.mark.slow
def test_relevance_residuals_and_calibration(model):
    axes = plot.relevance(model, FRAME)
    assert [axes.get_yticklabels()[i].get_text() for i in (0, -1)] == ["idle", "site"]
    assert ODD in texts(axes)
    dist, axes = model.predict_dist(FRAME), plot.residuals(model, FRAME, Y, "site")
    np.testing.assert_allclose(axes.lines[-1].get_ydata(), ndtri(dist.cdf(Y)))
    assert "$^$" in texts(axes)
    axes = plot.calibration({ODD: model}, FRAME, Y)
    np.testing.assert_allclose(axes.lines[-1].get_data(), metrics.calibration_curve(dist, Y)[:2])
    assert ODD in texts(axes)
    assert f"inside ({round(90 * metrics.coverage(dist, Y))})" in texts(plot.fit(model, FRAME, Y))


def test_a_classifier_and_several_outputs():
    classifier = dkgp.GPClassifier(max_iter=2).fit(FRAME[[ODD]], FRAME.site)
    axes = plot.fit(classifier, FRAME)
    np.testing.assert_allclose(sum(line.get_ydata() for line in axes.lines), 1)
    assert "$^$" in texts(axes)
    assert "probability of the likeliest class" in texts(plot.calibration(classifier, FRAME, FRAME.site))
    two = dkgp.GPRegressor(max_iter=2).fit(FRAME, pd.DataFrame({"a": Y, "b": 1000 + Y}))
    assert plot.slices(two, FRAME, [0], output="b")[0].lines[0].get_ydata().min() > 900
    assert "a, b" in two.summary()
    assert "'$^$', 'north'" in classifier.summary()


def test_a_comparison_shows_failures_too():
    table = dkgp.compare({ODD: dkgp.GPRegressor(max_iter=1), "bad": dkgp.GPRegressor(mean="none")}, FRAME, Y, cv=2)
    axes = plot.comparison(table)
    assert {ODD, "bad (failed)"} <= texts(axes)
    assert axes[1].lines[0].get_xdata()[0] == table.log_density.iloc[0]


@pytest.mark.slow
def test_a_search():
    optimizer = dkgp.bo.Optimizer(
        {ODD: (0, 1), "b": dkgp.bo.Real(1, 100, log=True), "c": ["$^$", 2]}, directions=["maximize", "minimize"]
    )
    optimizer.tell([[0.1, 1, 2], [0.3, 5, 2], [0.6, 50, "$^$"], [0.9, 9, 2]], [(1, 1), None, (3, 2), (2, 3)])
    np.testing.assert_array_equal(plot.convergence(optimizer).lines[0].get_ydata(), [1, 1, 3, 3])
    np.testing.assert_array_equal(plot.front(optimizer).lines[-1].get_data(), [[1, 3], [1, 2]])
    axes = plot.surrogate(optimizer, outcome=1)
    places, mean = axes[1].lines[0].get_data()
    np.testing.assert_allclose(mean, optimizer.predict([[0.1, b, 2] for b in places])[0][:, 1])
    assert {ODD, "$^$"} <= texts(axes)
    assert {ODD, "failed"} <= texts(plot.surrogate(optimizer, [ODD, "b"]))


def test_bad_input_is_refused(model):
    for call, message in [
        (lambda: plot.slices(model, FRAME, ["sight"]), "Did you mean 'site'"),
        (lambda: plot.slices(model, FRAME, ax=plt.subplots()[1]), "6 panels"),
        (lambda: plot.fit(model, FRAME), "plot.slices"),
        (lambda: plot.fit(model, FRAME, Y[:5]), "y has 5 rows"),
        (lambda: plot.fit(model, FRAME, Y, level=95), "level must lie"),
        (lambda: plot.history(dkgp.GPRegressor()), "not fitted"),
        (lambda: plot.comparison(FRAME), "result of dkgp.compare"),
        (lambda: plot.convergence(dkgp.bo.Optimizer({"a": (0, 1)})), "no evaluations"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_a_summary_is_in_the_callers_units_and_is_plain_text_in_a_notebook(model):
    summary = model.summary()
    lines = {line.split()[0]: line for line in summary.splitlines() if line}
    assert f"{np.sqrt(model.noise_variance_):.3g}" in next(line for line in summary.splitlines() if "noise sd" in line)
    assert f"{FRAME.day.astype('datetime64[s]').astype(int).std(ddof=0) / 86400:.3g} days" in lines["day"]
    assert ODD in summary == repr(summary) == pickle.loads(pickle.dumps(summary))
    for shown in summary._repr_html_(), model._repr_html_(), model._repr_mimebundle_()["text/html"]:
        assert "&lt;script&gt;" in shown
        assert "<script>" not in shown
    assert "GPRegressor" in dkgp.GPRegressor()._repr_html_()


def test_a_summary_keeps_warnings_that_nobody_saw(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        dkgp.save(dkgp.GPRegressor(max_iter=1).fit(FRAME.assign(blank=np.nan), Y), tmp_path / "model")
    loaded = dkgp.load(tmp_path / "model")
    assert "Column 'blank' of X has no values" in loaded.summary()
    assert "Warnings" not in loaded.fit(FRAME, Y).summary()
    with pytest.warns(UserWarning, match="no values") as caught:
        loaded.fit(FRAME.assign(blank=np.nan), Y)
    assert caught[0].filename == __file__


def test_every_output_and_class_is_in_the_legend():
    x, y, *_ = base()
    frame = pd.DataFrame({"_a": y, "b": -y})
    ax = dkgp.plot.calibration(dkgp.GPRegressor().fit(x, frame), x, frame)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["chance", "_a", "b"]
    labels = np.where(x[:, 0] > 0.5, "_high", "low")
    ax = dkgp.plot.fit(dkgp.GPClassifier(max_iter=2).fit(x[:, :1], labels), x[:, :1], labels)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_high", "low"]
    assert len(ax.collections[0].get_offsets()) == len(x)


@pytest.mark.usefixtures("figures")
def test_a_named_target_labels_the_axis():
    x = np.linspace(0, 1, 12)[:, None]
    model = dkgp.GPRegressor(max_iter=0).fit(x, pd.Series(np.sin(x[:, 0]), name="flow"))
    assert plot.fit(model, x).get_ylabel() == "flow"
