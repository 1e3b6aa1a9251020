"""AutoGP: what it finds, how it weights its members, and what it does when some cannot be used."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from statsmodels.datasets import co2

import dkgp
from dkgp import metrics
from dkgp.exceptions import AccuracyWarning
from dkgp.families import GP
from dkgp.families.auto import members, plan
from dkgp.families.auto.stacking import stacking_weights
from dkgp.likelihoods import Gaussian
from dkgp.posteriors import Mixture
from dkgp.training import Run
from tests.problems import base

X, Y, X_TEST, Y_TEST = base()


def skewed(rows, seed=0):
    """A table whose effects multiply, and the true log density of its targets."""
    rng = np.random.default_rng(seed)
    size, kind = rng.lognormal(0, 1, rows), rng.integers(3, size=rows)
    frame = pd.DataFrame({"size": size, "kind": np.array(list("abc"))[kind], "junk <b>": rng.normal(size=rows)})
    errors = rng.normal(size=rows)
    y = np.exp(0.7 * np.log(size) + 0.6 * kind + 0.25 * errors)
    return frame, y - 1, np.mean(-(errors**2) / 2 - np.log(0.25 * y * np.sqrt(2 * np.pi)))


@cache
def skewed_fit():
    return dkgp.AutoGPRegressor(max_iter=15).fit(*skewed(150)[:2])


def test_it_nears_the_true_density_of_skewed_targets_of_either_sign():
    model, (frame, y, best) = skewed_fit(), skewed(1500, seed=1)
    dist = model.predict_dist(frame)
    each = {name: part.log_prob(y).mean() for name, part in zip(model.members_, dist.components, strict=True)}
    assert each["warped"] > best - 0.1
    assert metrics.log_density(dist, y) > max(best - 0.2, each["plain"] + 0.3)
    assert 0.92 < metrics.coverage(dist, y) < 0.98
    assert model.diagnostics_["held_out_log_density"] == pytest.approx(skewed(150)[2], abs=0.2)
    assert isinstance(model.posterior_, Mixture)
    assert len(model.members_) == len(model.weights_)
    assert model.weights_.sum() == pytest.approx(1)
    assert not hasattr(model, "noise_variance_")
    assert "relies most on size, kind;" in model.summary()
    assert "compressed" in model.summary()
    assert "<b>," not in model._repr_html_()


@pytest.mark.parametrize("size", [1e3, 1e9, 1e300, -1e300])
def test_far_values_give_wide_and_finite_intervals(size):
    model, frame = skewed_fit(), skewed(5)[0]
    near, far = (model.predict_dist(rows) for rows in (frame, frame.assign(size=size)))
    assert np.isfinite([far.mean, far.std, *far.interval(0.999)]).all()
    assert (np.diff(far.interval(), axis=0) > 3 * np.diff(near.interval(), axis=0)).all()


def test_far_values_stay_finite_behind_a_logarithm():
    dist = dkgp.AutoGPRegressor(warp="log", max_iter=2).fit(X, np.exp(3 * X[:, 0] + Y)).predict_dist([[1e6, 0.5]])
    assert np.isfinite([dist.mean, dist.std, *dist.interval()]).all()


def test_a_warped_stack_is_saved_drawn_from_and_given_more_rows(tmp_path):
    frame, model = skewed(40, seed=2)[0], skewed_fit()
    dkgp.save(model, tmp_path / "model.dkgp")
    loaded, dist = dkgp.load(tmp_path / "model.dkgp"), model.predict_dist(frame[:3])
    np.testing.assert_allclose(loaded.predict(frame, True), model.predict(frame, True))
    assert (loaded.members_, loaded.summary()) == (model.members_, model.summary())
    draws = loaded.sample_y(frame[:3], 20_000)
    np.testing.assert_allclose(np.mean(dist.quantile(0.9) > draws.T, 0), 0.9, atol=0.01)
    np.testing.assert_allclose((draws.mean(1) - dist.mean) / dist.std, 0, atol=0.03)
    before = loaded.predict(frame[:1])
    assert loaded.partial_fit(frame[:1], before + 2, sample_weight=[5]).predict(frame[:1]) > before
    np.testing.assert_array_equal(loaded.partial_fit(frame[:1], [1e4]).weights_, model.weights_)


@pytest.mark.slow
@pytest.mark.usefixtures("figures")
def test_components_are_the_columns_own_effects():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.uniform(-2, 2, 270), "mean": rng.choice(["p", "q"], 270), "c": rng.normal(size=270)})
    truth = {"a": np.sin(2 * frame.a), "mean (column)": 1.5 * (frame["mean"] == "q"), "c": 0 * frame.c}
    y = 7 + sum(truth.values()) + 0.1 * rng.normal(size=270)
    model = dkgp.AutoGPRegressor(max_iter=15).fit(frame[:120], y[:120])
    parts = model.predict_components(frame[120:])
    assert list(parts) == ["mean", *truth, "interactions"]
    for name, effect in truth.items():
        assert np.std(parts[name].mean - effect[120:]) < 0.05
        assert 0 < parts[name].std.mean() < 0.1
    assert parts["interactions"].mean.std() < 0.03
    np.testing.assert_allclose(
        sum(part.mean for part in parts.values()), model.predict_dist(frame[120:], latent=True).mean
    )
    assert [panel.get_xlabel() for panel in dkgp.plot.components(model, frame)] == ["a", "mean", "c"]


@pytest.mark.slow
def test_it_forecasts_co2_from_the_dates_alone():
    monthly = co2.load_pandas().data.co2.resample("MS").mean().dropna()
    dates, past = monthly.index.to_frame(name="date", index=False), monthly.index.year < 1997
    model = dkgp.AutoGPRegressor(max_iter=15).fit(dates[past], monthly[past].to_numpy())
    assert model.members_ == ["seasonal"]
    assert metrics.rmse(model.predict_dist(dates[~past]), monthly[~past].to_numpy()) < 2.5


def test_stacking_recovers_a_mixtures_weights_and_drops_what_is_useless():
    rng = np.random.default_rng(0)
    y = torch.tensor(rng.normal(np.where(rng.random(4000) < 0.3, -2, 2)))
    densities, ones = -(y[:, None] - torch.tensor([-2, 2, 9])).square() / 2, torch.ones_like(y)
    np.testing.assert_allclose(stacking_weights(densities, None, ones), [0.3, 0.7, 0], atol=0.02)
    # Equal densities leave it to the errors. Independent ones are weighted by their precisions.
    errors = torch.tensor(rng.normal(size=(4000, 2)) * [1, 2])
    np.testing.assert_allclose(stacking_weights(0 * errors, errors, ones), [0.8, 0.2], atol=0.02)


@pytest.mark.parametrize("stage", ["trial", "finish"])
def test_a_member_that_fails_is_left_out_and_named(stage, monkeypatch):
    trial = members.CrossFitted.trial

    def fail(*_):
        raise torch.linalg.LinAlgError("no factor")

    def spoiled(self, *arguments):
        if self.name != "warped":
            return trial(self, *arguments)
        return fail() if stage == "trial" else trial(self, *arguments)._replace(finish=fail)

    monkeypatch.setattr(members.CrossFitted, "trial", spoiled)
    with pytest.warns(AccuracyWarning, match="'warped' failed.*no factor"):
        model = dkgp.AutoGPRegressor(max_iter=2).fit(*skewed(40)[:2])
    assert "warped" not in model.members_
    assert model.weights_.sum() == pytest.approx(1)
    assert "It failed: no factor" in model.summary()


@pytest.mark.parametrize(
    ("rows", "more", "reason"),
    [
        (3, {}, "under 20"),
        (30, {"noise_variance": np.full(30, 0.01)}, "noise is known"),
        (30, {"censored": Y[:30] > 1.5}, "censored"),
    ],
)
def test_the_plain_gp_stands_alone_where_the_others_cannot_serve(rows, more, reason):
    model, plain = (kind().fit(X[:rows], Y[:rows], **more) for kind in (dkgp.AutoGPRegressor, dkgp.GPRegressor))
    np.testing.assert_allclose(model.predict(X_TEST, True), plain.predict(X_TEST, True))
    assert model.members_ == ["plain"]
    assert reason in model.summary()


def test_a_spent_budget_names_the_members_that_were_skipped():
    model = dkgp.AutoGPClassifier(max_time=1e-6).fit(X, Y > 0.3)
    assert model.members_ == ["thresholds"]
    assert "no time" in model.summary()
    assert model.score(X_TEST, Y_TEST > 0.3) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("has_classes", [False, True])
def test_a_large_table_is_scored_on_one_set_of_rows_and_then_learns_them(has_classes, monkeypatch, tmp_path):
    monkeypatch.setattr(plan, "SMALL", 50)
    monkeypatch.setattr(plan, "_MOST_EXACT", 50)
    x, y, x_test, y_test = base(rows=200)
    y, y_test = (np.digitize(part, [0, 1]) if has_classes else np.exp(part) for part in (y, y_test))
    model = (dkgp.AutoGPClassifier if has_classes else dkgp.AutoGPRegressor)(max_iter=7).fit(x, y)
    assert model.diagnostics_["held_out_rows"] == 40
    assert all(name in model.summary() for name in ("neighbours", "deep kernel"))
    assert model.score(x_test, y_test) > 0.85
    dkgp.save(model, tmp_path / "model.dkgp")
    np.testing.assert_allclose(dkgp.load(tmp_path / "model.dkgp").predict_dist(x).mean, model.predict_dist(x).mean)


@pytest.mark.slow
def test_a_sparse_member_stays_as_sure_as_it_was_scored(monkeypatch):
    monkeypatch.setattr(plan, "_MOST_EXACT", 50)
    member = members.Refitted("sparse", 1, GP(likelihood=Gaussian(), n_inducing=25))
    monkeypatch.setattr("dkgp.families.auto.family.roster", lambda *_: [member])
    x, y, x_test, y_test = base(rows=1000, noise=1e-4)
    model = dkgp.AutoGPRegressor(max_iter=30).fit(x, y)
    found = metrics.coverage(model.predict_dist(x_test), y_test)
    assert found == pytest.approx(model.diagnostics_["left_out_coverage"], abs=0.04)


@pytest.mark.slow
def test_an_interrupted_fit_goes_on_from_its_checkpoint(tmp_path, monkeypatch):
    (frame, y, _), trial, steps = skewed(40), members.CrossFitted.trial, []
    expected = dkgp.AutoGPRegressor(max_iter=3).fit(frame, y).predict(frame, True)
    model = dkgp.AutoGPRegressor(max_iter=3, checkpoint=tmp_path / "state")

    def interrupted(self, *arguments):
        if self.name == "thresholds":
            raise KeyboardInterrupt
        return trial(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(members.CrossFitted, "trial", interrupted)
        with pytest.raises(KeyboardInterrupt):
            model.fit(frame, y)
    record = Run.record
    monkeypatch.setattr(Run, "record", lambda *arguments: steps.append(record(*arguments)))
    np.testing.assert_allclose(model.fit(frame, y).predict(frame, True), expected)
    assert len(steps) == 3
