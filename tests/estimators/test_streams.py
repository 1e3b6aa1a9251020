"""A model that `partial_fit` began refits as it grows. The reference is `fit` on the same rows."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest

import dkgp
from dkgp import GPClassifier, GPRegressor
from dkgp.estimators import driver, growth, stream
from dkgp.exceptions import AccuracyWarning
from tests.contract.conftest import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::dkgp.exceptions.DataWarning")

RNG = np.random.default_rng(0)
X = RNG.uniform(size=(300, 2))
Y = np.sin(5 * X).sum(1) + 0.1 * RNG.normal(size=300)
CLASSIFIERS = {
    "gp": partial(GPClassifier, max_iter=10),
    "deep": partial(dkgp.DeepKernelClassifier, max_iter=5),
    "process": partial(dkgp.DeepKernelProcessClassifier, max_iter=4, n_inducing=10, n_draws=4, n_samples=2),
    "machine": partial(dkgp.DeepKernelMachineClassifier, max_iter=4, n_inducing=10),
    "laplace": partial(dkgp.LaplaceClassifier, max_iter=20),
}
quick = partial(GPRegressor, max_iter=3)


def streamed(model, x, y, start=0, **options):
    for i in range(start, len(y)):
        model.partial_fit(x[i : i + 1], y[i : i + 1], **options)
    return model


def assert_alike(model, reference, x):
    assert model.encoded_columns_ == reference.encoded_columns_
    first, second = model.predict_dist(x), reference.predict_dist(x)
    np.testing.assert_allclose([first.mean, first.std], [second.mean, second.std], rtol=1e-6, atol=1e-9)


@pytest.fixture
def fits(monkeypatch):
    """The number of rows in each fit."""
    sizes, original = [], driver.fit
    monkeypatch.setattr(driver, "fit", lambda model, x, *rest: sizes.append(x.shape[0]) or original(model, x, *rest))
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "offset"), [(1, 100), (1e-4, 0)])
def test_a_stream_from_one_row_ends_as_good_as_a_fit(scale, offset):
    y = scale * Y + offset
    dists = [
        one.predict_dist(X[100:]) for one in (streamed(GPRegressor(), X, y[:100]), GPRegressor().fit(X[:100], y[:100]))
    ]
    assert dists[0].std.mean() == pytest.approx(dists[1].std.mean(), rel=0.1)
    assert dists[0].log_prob(y[100:]).mean() > dists[1].log_prob(y[100:]).mean() - 0.05


def test_the_schedule_and_its_end(fits, monkeypatch):
    monkeypatch.setattr(stream, "LAST_FIT_ROWS", 20)
    model = streamed(quick(), X, Y[:60])
    assert fits == [1, 2, 4, 7, 11, 17, 26]
    assert model._record.stream is None
    assert_alike(model, quick().fit(X[:26], Y[:26]).partial_fit(X[26:60], Y[26:60]), X)


@pytest.mark.filterwarnings("ignore:New rows change the model")
def test_nothing_is_refitted_after_fit_or_calibration_or_many_rows(fits, monkeypatch):
    monkeypatch.setattr(growth, "LAST_FIT_ROWS", 20)
    begun = quick().partial_fit(X[:10], Y[:10])
    copies = [mend(begun, X[200:], Y[200:]) for mend in (dkgp.calibrate, dkgp.conformalize)]
    models = [*copies, begun.fit(X[:10], Y[:10]), quick().partial_fit(X[:20], Y[:20])]
    fits.clear()
    for model in models:
        before = type(model.posterior_)
        assert type(model.partial_fit(X[20:90], Y[20:90]).posterior_) is before
    assert fits == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_regressor_refits(family):
    model = streamed(FAMILIES[family](), X, Y[:7]).partial_fit(X[7:30], Y[7:30])
    assert_alike(model, FAMILIES[family]().fit(X[:30], Y[:30]), X[200:])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", CLASSIFIERS)
def test_every_classifier_begins_with_one_class(family, fits):
    y = np.array(["low", "middle", "high"])[np.digitize(Y[:30], [-0.5, 0.5])]
    y[:5] = "low"
    model = streamed(CLASSIFIERS[family](), X, y[:5], classes=["low", "middle", "high"]).partial_fit(X[5:30], y[5:])
    assert fits == [1, 2, 4, 30]
    assert not any("could not refit" in text for text in model.warnings_)
    assert_alike(model, CLASSIFIERS[family]().fit(X[:30], y), X[200:])


def table():
    frame = pd.DataFrame({"x": X[:24, 0], "flat": 3.0, "site": ["a", "b"] * 12, "note": np.nan})
    frame["day"] = pd.date_range("2024-01-01", periods=24, tz="UTC")
    frame["grade"] = pd.Categorical([1, 2, 3] * 8)
    return frame


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "value"), [("x", np.nan), ("flat", 4.0), ("site", "c"), ("site", None), ("note", "x")]
)
def test_what_the_first_rows_could_not_show_brings_a_fit(column, value, fits, tmp_path):
    frame = table().astype({column: object})
    frame.loc[22, column] = value
    model = quick().partial_fit(frame[:20], Y[:20]).partial_fit(frame[20:22][frame.columns[::-1]], Y[20:22])
    dkgp.save(model, tmp_path / "model")
    models = [model, dkgp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))]
    models = [one.partial_fit(frame[22:23], Y[22:23]) for one in models]
    assert fits == [20, 23, 23, 23]
    for one in models:
        assert_alike(one, quick().fit(frame[:23], Y[:23]), frame)
        assert one.feature_names_in_.tolist() == list(frame)


def test_a_target_that_begins_to_vary_and_a_class_that_appears(fits):
    streamed(quick().partial_fit(X[:20], np.ones(20)), X, np.r_[np.ones(22), 2, 3], 20)
    labels = np.r_[np.arange(22) % 2, 2, 2]
    streamed(GPClassifier(max_iter=1).partial_fit(X[:20], labels[:20], classes=[0, 1, 2]), X, labels, 20)
    assert fits == [20, 23, 20, 23]


def test_new_levels_bring_a_bounded_number_of_fits(fits):
    frame = pd.DataFrame({"x": X[:31, 0], "batch": ["a"] * 20 + list("bcdefghijkl")})
    streamed(quick().partial_fit(frame[:20], Y[:20]), frame, Y[:31], 20)
    assert fits == [20, 21, 22, 23, 24, 25, 31]


@pytest.mark.slow
@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_a_messy_table_from_one_row(library):
    frame = pd.DataFrame({"x": X[:, 0], "dose": np.where(np.arange(300) < 30, 0.5, X[:, 1])})
    frame["site"] = np.where(np.arange(300) < 45, "a", np.array(["a", "b", "c"])[np.arange(300) % 3])
    y = np.sin(5 * frame.x) + 2 * frame.dose + 3 * (frame.site == "c") + 0.1 * np.random.default_rng(1).normal(size=300)
    frame.loc[[0, 70, 80], "x"] = np.nan
    frame, y = library.DataFrame(frame.to_dict("list")), y.to_numpy()
    models = streamed(GPRegressor(), frame, y[:120]), GPRegressor().fit(frame[:120], y[:120])
    scores = [model.predict_dist(frame[120:]).log_prob(y[120:]).mean() for model in models]
    assert scores[0] > scores[1] - 0.1


def test_columns_that_change_their_type_between_calls():
    days, numbers = pd.date_range("2024-01-13", periods=8), X[:8, 0]
    model = quick().partial_fit(pd.DataFrame({"day": days[:4], "x": numbers[:4]}), Y[:4])
    model.partial_fit(pd.DataFrame({"day": days[4:].strftime("%Y-%m-%d"), "x": numbers[4:].astype(str)}), Y[4:8])
    assert_alike(model, quick().fit(frame := pd.DataFrame({"day": days, "x": numbers}), Y[:8]), frame)


@pytest.mark.slow
def test_weights_names_warps_and_reused_buffers():
    y, weights = pd.DataFrame({"a": np.exp(Y), "b": np.exp(-Y)})[:12], np.linspace(0, 2, 12)
    model, buffer = quick(warp="learned"), X[:6].copy()
    model.partial_fit(buffer, y[:6], weights[:6])
    buffer[:] = X[6:12]
    model.partial_fit(buffer, y[6:][["b", "a"]], weights[6:])
    assert_alike(model, quick(warp="learned").fit(X[:12], y, weights), X)
    assert model._target_names == ["a", "b"]
    assert len(model.leave_one_out().mean) == 11


def test_noise_that_only_some_calls_give():
    known = quick().partial_fit(X[:10], Y[:10], noise_variance=0.04).partial_fit(X[10:30], Y[10:30])
    assert_alike(known, quick().fit(X[:30], Y[:30], noise_variance=0.04), X)
    learned = quick().partial_fit(X[:10], Y[:10]).partial_fit(X[10:30], Y[10:30], noise_variance=0.04)
    noise = np.where(np.arange(30) < 10, quick().fit(X[:30], Y[:30]).noise_variance_, 0.04)
    assert_alike(learned, quick().fit(X[:30], Y[:30], noise_variance=noise), X)


def test_images(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (12, 1, 3, 3), dtype=np.uint8)
    dkgp.save(quick().partial_fit(images[:6], Y[:6]).partial_fit(images[6:7], Y[6:7]), tmp_path / "model")
    assert_alike(dkgp.load(tmp_path / "model").partial_fit(images[7:], Y[7:12]), quick().fit(images, Y[:12]), images)


def test_refits_use_no_checkpoint_and_no_warm_start(tmp_path):
    model = streamed(quick(checkpoint=tmp_path / "state", warm_start=True), X, Y[:7])
    assert_alike(model, quick().fit(X[:7], Y[:7]), X)
    assert (model.checkpoint, model.warm_start) == (tmp_path / "state", True)


def test_a_refit_that_fails_loses_nothing(monkeypatch):
    def fail(error):
        def fit(*_):
            raise error

        monkeypatch.setattr(driver, "fit", fit)

    model, conditioned = quick().partial_fit(X[:6], Y[:6]), quick().fit(X[:6], Y[:6]).partial_fit(X[6:12], Y[6:12])
    fail(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(X[6:12], Y[6:12])
    fail(RuntimeError("out of order"))
    with pytest.warns(AccuracyWarning, match=r"could not refit.*12 rows.*out of order"):
        model.partial_fit(X[6:12], Y[6:12])
    assert "could not refit" in model.warnings_[-1]
    assert_alike(model, conditioned, X)
    monkeypatch.undo()
    assert_alike(model.partial_fit(X[12:20], Y[12:20]), quick().fit(X[:20], Y[:20]), X)


def test_bad_rows_are_refused_and_not_kept():
    y = np.exp(Y)
    model = quick(warp="log").partial_fit(X[:2], y[:2])
    for x, targets, message in (X[2:6], -y[2:6], "above 0"), ([["a", "b"]] * 4, y[2:6], "must hold numbers"):
        with pytest.raises(ValueError, match=message):
            model.partial_fit(x, targets)
    assert_alike(model.partial_fit(X[2:9], y[2:9]), quick(warp="log").fit(X[:9], y[:9]), X)
