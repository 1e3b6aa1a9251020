import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from torch import nn

import dkgp
from dkgp.exceptions import AccuracyWarning, DataWarning
from dkgp.families.transfer import family
from dkgp.models.transfer.model import Whitened
from dkgp.models.transfer.tasks import Tasks
from dkgp.posteriors.sampled import SampledPriors
from dkgp.training.tempering import temper
from tests.problems import blots
from tests.serving import runtime
from tests.transfer.problems import prior, product, reactions, waves

X, Y = waves(100, 230)
FRAME, YIELDS = reactions(100, 60)
PAIR = [reactions(0), reactions(1)]


def moments(model, x):
    return np.array(model.predict(x, return_std=True))


def test_a_padded_batch_has_each_tasks_multivariate_t_density():
    rng = np.random.default_rng(0)
    roots, y = rng.normal(size=(3, 5, 7)), rng.normal(size=(3, 5))
    covariance, sizes = roots @ roots.transpose(0, 2, 1), [5, 1, 3]
    whitened = Whitened.of(torch.tensor(covariance), torch.tensor(y), torch.arange(5) < torch.tensor(sizes)[:, None])
    expected = [stats.multivariate_t(shape=covariance[i, :n, :n], df=3).logpdf(y[i, :n]) for i, n in enumerate(sizes)]
    np.testing.assert_allclose(whitened.log_evidence(torch.tensor(3.0).double()), expected)


def test_a_batch_has_different_rows_of_the_right_tasks_and_reaches_them_all():
    sizes, generator = [3, 1500, 1, 9], torch.Generator().manual_seed(0)
    numbers = torch.arange(sum(sizes)).double()
    tasks, seen = Tasks.of(numbers[:, None], numbers, sizes, generator), set()
    for _ in range(400):
        batch = tasks.draw(torch.arange(4), 48, generator)
        torch.testing.assert_close(batch.y * tasks.scale + tasks.center, batch.x[..., 0])
        for x, present, own in zip(batch.x, batch.present, numbers.split(sizes), strict=True):
            rows = set(x[present, 0].tolist())
            assert len(rows) == min(48, len(own))
            assert own[0] <= min(rows) <= max(rows) <= own[-1]
            seen |= rows
    assert len(seen) == sum(sizes)


def test_tempering_finds_a_gaussian_posterior_and_its_evidence():
    y, variance = torch.tensor([2.5, -1.0, 0.0]).double(), 0.02
    density = torch.distributions.Normal(y, variance**0.5)
    found = temper(lambda points: density.log_prob(points).sum(1), y, 4000, torch.Generator().manual_seed(0))
    np.testing.assert_allclose(found.points.mean(0), y / (1 + variance), atol=0.02)
    np.testing.assert_allclose(found.points.var(0), variance / (1 + variance), rtol=0.15)
    assert found.log_evidence == pytest.approx(stats.norm(0, (1 + variance) ** 0.5).logpdf(y).sum(), abs=0.2)


def test_scaled_terms_agree_with_each_draws_own_kernel():
    posterior = prior(waves).fit(X[:2], Y[:2]).posterior_
    fast, z = posterior.inner._priors, posterior.kernel.embed(torch.tensor(X[:6]))[None]
    slow = SampledPriors(**fast._to_state())
    assert fast.kernel_variances(z).std(0).min() > 0
    torch.testing.assert_close(fast.covariance(z, z[:, :4]), slow.covariance(z, z[:, :4]))
    torch.testing.assert_close(fast.kernel_variances(z), slow.kernel_variances(z))


@pytest.mark.slow
def test_five_rows_of_a_like_task_beat_the_plain_gp_with_honest_intervals():
    errors, plain, inside = [], [], []
    for x, y in (waves(seed, 105) for seed in range(200, 208)):
        dist = prior(waves).fit(x[:5], y[:5]).predict_dist(x[5:])
        errors.append(dist.mean - y[5:]), inside.append(dkgp.metrics.coverage(dist, y[5:], 0.95))
        plain.append(dkgp.GPRegressor(hyperparameters="point").fit(x[:5], y[:5]).predict(x[5:]) - y[5:])
    assert np.square(errors).mean() < np.square(plain).mean() / 8
    assert 0.9 < np.mean(inside) < 0.995


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-4, 0), (1e4, 0), (1, 1e6)])
def test_an_unlike_task_does_about_as_well_as_the_plain_gp(scale, shift):
    y = shift + scale * (np.cos(9 * X[:, 0] * X[:, 1]) + 0.1 * np.random.default_rng(0).normal(size=len(X)))
    models = prior(waves).fit(X[:30], y[:30]), dkgp.GPRegressor().fit(X[:30], y[:30])
    own, plain = (model.predict_dist(X[30:]).log_prob(y[30:]).mean() for model in models)
    assert own > plain - 0.2


def test_the_weight_follows_the_evidence_also_of_added_rows():
    model, other = prior(waves).fit(X[:4], Y[:4]), np.random.default_rng(0).normal(size=60)
    assert prior(waves).fit(X[:12], Y[:12]).diagnostics_["prior_weight"] > 0.99
    assert prior(waves).fit(X[:20], 1e-3 * other[:20]).diagnostics_["prior_weight"] < 0.01
    assert model.diagnostics_["prior_weight"] > 0.5
    assert model.partial_fit(X[4:64], other).diagnostics_["prior_weight"] < 0.01


def test_a_rows_prediction_does_not_depend_on_the_others():
    model = prior(reactions).fit(FRAME[:5], YIELDS[:5])
    np.testing.assert_allclose(moments(model, FRAME[7:8]), moments(model, FRAME)[:, 7:8], rtol=1e-10)


@pytest.mark.slow
def test_unrelated_tasks_promise_nothing():
    rng = np.random.default_rng(0)
    model = dkgp.pretrain([(X[:30], rng.normal(size=30)) for _ in range(4)], max_iter=60)
    y = rng.normal(size=230)
    dist = model.fit(X[:4], y[:4]).predict_dist(X[4:])
    assert dist.log_prob(y[4:]).mean() > stats.norm.logpdf(y[4:]).mean() - 0.25


@pytest.mark.slow
def test_tasks_in_very_different_units_still_share_their_shape():
    rng = np.random.default_rng(0)
    tasks = [waves(seed, 30) for seed in range(12)]
    model = dkgp.pretrain([(x, 10 ** rng.uniform(-2, 2) * y + 50 * rng.normal()) for x, y in tasks], max_iter=100)
    y = 20 + 7 * Y
    assert model.fit(X[:8], y[:8]).score(X[8:], y[8:]) > max(
        0.8, dkgp.GPRegressor().fit(X[:8], y[:8]).score(X[8:], y[8:])
    )


def test_the_prior_survives_clone_pickle_and_save_whether_fitted_or_not(tmp_path):
    model = prior(reactions)
    with pytest.raises(NotFittedError):
        model.predict(FRAME)
    dkgp.save(model, tmp_path / "prior")
    copies = [pickle.loads(pickle.dumps(model)), dkgp.load(tmp_path / "prior")]
    expected = moments(model.fit(FRAME[:5], YIELDS[:5]), FRAME)
    dkgp.save(model, tmp_path / "fitted")
    for fitted in pickle.loads(pickle.dumps(model)), dkgp.load(tmp_path / "fitted"):
        np.testing.assert_allclose(moments(fitted, FRAME), expected, rtol=1e-9)
        copies.append(clone(fitted))
    for one in *copies, model.fit(FRAME[9:20], -YIELDS[9:20]):
        np.testing.assert_allclose(moments(one.fit(FRAME[:5], YIELDS[:5]), FRAME), expected, rtol=1e-9)


@pytest.mark.slow
def test_it_works_with_the_rest_of_the_library(tmp_path, figures):
    assert cross_val_score(prior(reactions), FRAME[:12], YIELDS[:12], cv=2).min() > 0.8
    model = prior(reactions).fit(FRAME[:8], YIELDS[:8])
    assert "prior_weight" in model.summary()
    assert "18 tasks" in repr(model)
    dkgp.export(model, tmp_path / "model.onnx")
    found = runtime.run(tmp_path / "model.onnx", runtime.feed_of(FRAME))
    np.testing.assert_allclose(found, moments(model, FRAME), rtol=1e-6)
    dist = dkgp.conformalize(model, FRAME[8:], YIELDS[8:]).predict_dist(FRAME[8:])
    assert dkgp.metrics.coverage(dist, YIELDS[8:], 0.8) == pytest.approx(0.8, abs=0.04)
    streamed = prior(reactions).partial_fit(FRAME[:2], YIELDS[:2]).partial_fit(FRAME[2:8], YIELDS[2:8])
    np.testing.assert_allclose(moments(streamed, FRAME), moments(model, FRAME), rtol=1e-6)


def test_weights_are_repeats_and_known_noise_is_used():
    weighted = prior(waves).fit(X[:4], Y[:4], sample_weight=[2, 1, 0, 1])
    repeated = prior(waves).fit(X[[3, 0, 1, 0]], Y[[3, 0, 1, 0]])
    np.testing.assert_allclose(moments(weighted, X), moments(repeated, X), rtol=1e-5, atol=1e-7)
    exact = prior(waves).fit(X[:6], Y[:6], noise_variance=np.full(6, 1e-8))
    np.testing.assert_allclose(exact.predict(X[:6]), Y[:6], atol=1e-3)


@pytest.mark.parametrize("y", [[0.3], [0.0, 0.0, 0.0, 0.0], [1e5, 1e5 + 1]])
def test_too_few_rows_for_the_plain_gp_are_still_followed(y):
    mean, std = moments(prior(waves).fit(X[: len(y)], y), X[: len(y)])
    assert (np.abs(mean - y) < 2 * std).all()
    assert np.abs(mean - y).max() < 1 + max(y) / 100


@pytest.mark.slow
def test_many_rows_use_one_gp_and_too_many_the_plain_one(monkeypatch):
    x, y = waves(5, 450)
    assert prior(waves).set_params(max_iter=3).fit(x[:350], y[:350]).score(x[350:], y[350:]) > 0.95
    monkeypatch.setattr(family, "MOST_ROWS", 60)
    with pytest.warns(AccuracyWarning, match="at most 60 rows"):
        assert prior(waves).fit(x[:101], y[:101]).diagnostics_["prior_weight"] == 0


def test_columns_are_matched_by_name_and_a_label_of_the_task_is_ignored():
    expected = moments(dkgp.pretrain(PAIR, max_iter=2).fit(FRAME[:2], YIELDS[:2]), FRAME)
    mixed = {"a": PAIR[0], "b": (pl.DataFrame(PAIR[1][0].iloc[:, ::-1].to_dict("list")), PAIR[1][1])}
    model = dkgp.pretrain(mixed, max_iter=2).fit(FRAME.iloc[:2, ::-1], YIELDS[:2])
    np.testing.assert_allclose(moments(model, FRAME), expected)
    assert model.feature_names_in_.tolist() == list(FRAME)
    model = dkgp.pretrain(((x.assign(lot=f"lot {'ab'[i]}"), y) for i, (x, y) in enumerate(PAIR)), max_iter=2)
    model.fit(FRAME[:2].assign(lot="new"), YIELDS[:2])
    np.testing.assert_array_equal(*(moments(model, FRAME.assign(lot=lot)) for lot in ("lot a", "new")))
    with pytest.warns(DataWarning, match="'lot' of X varies, but is ignored"):
        model.fit(FRAME[:2].assign(lot=["new", "newer"]), YIELDS[:2])


def test_a_level_that_no_task_had_is_uncertain_until_it_is_seen():
    new = FRAME.assign(ligand="novel")
    model = prior(reactions).fit(FRAME[:8], product(FRAME[:8], 20))
    assert moments(model, new)[1].min() > 2 * moments(model, FRAME)[1].mean()
    rows = pd.concat([FRAME[:8], new[8:20], FRAME[20:23].assign(ligand="other", heat=[np.nan, 70, 90])])
    model.fit(rows, np.concatenate([product(rows[:20], 20), [60, 70, 70]]))
    assert np.abs(model.predict(new[20:])).mean() < 6
    assert model.predict(rows[21:]).min() > 50


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Dropout(0.02))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.slow
def test_the_callers_network_is_copied_and_is_supplied_again_at_load(tmp_path):
    network, tasks = Network(), [waves(seed) for seed in range(9)]
    before, state = network.layers[0].weight.clone(), torch.get_rng_state()
    model = dkgp.pretrain(tasks, network, random_state=1, max_iter=20).fit(X[:5], Y[:5])
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(before, network.layers[0].weight)
    again = dkgp.pretrain(tasks, network, random_state=1, max_iter=20).fit(X[:5], Y[:5])
    np.testing.assert_array_equal(moments(again, X), moments(model, X))
    with pytest.warns(UserWarning, match=r"load\(path, kernel__network=Network\(...\)\)"):
        dkgp.save(model, tmp_path / "model")
    np.testing.assert_allclose(
        moments(dkgp.load(tmp_path / "model", network=Network()), X), moments(model, X), rtol=1e-6
    )


@pytest.mark.slow
def test_tasks_of_images():
    images, ink = blots()
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 8))
    model = dkgp.pretrain([(images, size * ink) for size in (1.0, 1.5, 2.0, 2.5, 3.0, 3.5)], network, max_iter=150)
    assert model.fit(images[:4], 1.7 * ink[:4]).score(images, 1.7 * ink) > 0.9


@pytest.mark.slow
def test_the_units_of_x_and_y_change_nothing():
    tasks = [waves(seed) for seed in range(6)]
    plain = dkgp.pretrain(tasks, max_iter=5).fit(X[:5], Y[:5])
    scaled = dkgp.pretrain([(1e6 * x - 3, 1e-6 * y + 1) for x, y in tasks], max_iter=5)
    mean, std = moments(scaled.fit(1e6 * X[:5] - 3, 1e-6 * Y[:5] + 1), 1e6 * X - 3)
    np.testing.assert_allclose([1e6 * (mean - 1), 1e6 * std], moments(plain, X), atol=0.02)


def test_a_spent_budget_says_so_and_still_gives_a_model():
    with pytest.warns(AccuracyWarning, match="Raise max_time"):
        model = dkgp.pretrain([waves(0), waves(1, 1), waves(2)], max_time=1e-6)
    assert model.fit(X[:30], Y[:30]).score(X[30:], Y[30:]) > 0.8


@pytest.mark.parametrize(
    ("tasks", "error", "message"),
    [
        (PAIR[:1], ValueError, "only one task.*at least two"),
        ([], ValueError, "no task"),
        (PAIR[0], TypeError, r"tasks\[0\] is a DataFrame, and not a pair"),
        (FRAME, TypeError, "tasks cannot be a DataFrame"),
        ([PAIR[0], (*PAIR[1], 1)], TypeError, r"tasks\[1\] has 3 items"),
        ([PAIR[0], (FRAME.rename(columns={"heat": "heta"}), YIELDS)], ValueError, r"tasks\[1\].*lacks 'heat'.*'heta'"),
        ({"a": PAIR[0], "b": (FRAME.assign(z=1), YIELDS)}, ValueError, r"tasks\['b'\].*extra 'z'"),
        ([(X, Y), (X[:, :1], Y)], ValueError, r"tasks\[1\].*1 column\(s\), and not 2"),
        ([(X, Y), (pd.DataFrame(X, columns=["a", "b"]), Y)], ValueError, "one has named columns"),
        (
            [PAIR[0], (FRAME.assign(heat="warm"), YIELDS)],
            ValueError,
            r"'heat' of X holds numbers in tasks\[0\], but labels",
        ),
        ([(X, Y), (X, Y[1:])], ValueError, r"In tasks\[1\]: X and y have inconsistent"),
        ([(X, Y), (X, Y * np.nan)], ValueError, r"In tasks\[1\]: y.*NaN"),
        ([(X, Y), (X + np.inf, Y)], ValueError, r"In tasks\[1\]: .*infinity"),
        ([(X, Y), (X, None)], ValueError, r"In tasks\[1\]: y is None"),
        ([(X[:0], Y[:0]), (X, Y)], ValueError, r"In tasks\[0\]: X has no rows"),
        ([(X, X), (X, X)], ValueError, "2 outputs"),
        ([(X, 0 * Y), (X, 0 * Y)], ValueError, "nothing to learn"),
    ],
)
def test_bad_tasks_are_named(tasks, error, message):
    with pytest.raises(error, match=message):
        dkgp.pretrain(tasks)


def test_bad_options_and_bad_new_tasks_are_named():
    for options in {"network": "mlp"}, {"network": nn.Linear(9, 2)}, {"max_time": -1}, {"random_state": "a"}:
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            dkgp.pretrain(PAIR, **options)
    for x, message in (
        (FRAME.drop(columns="heat"), "lacks 'heat'"),
        (FRAME.assign(z=1), "extra 'z'"),
        (X[:60], "2 feat"),
    ):
        with pytest.raises(ValueError, match=message):
            prior(reactions).fit(x, YIELDS)
    with pytest.raises(ValueError, match="2 outputs"):
        prior(waves).fit(X, X)
    with pytest.raises(TypeError, match=r"dkgp\.pretrain"):
        dkgp.PretrainedRegressor(None).fit(X, Y)


def test_tasks_may_have_a_column_of_vectors_and_a_new_one_may_lack_some():
    def embedded(seed):
        x, y = waves(seed)
        return pd.DataFrame({"a": x[:, 0], "b": list(np.sin(np.outer(x[:, 1], range(1, 9))))}), y

    model, (frame, y) = dkgp.pretrain([embedded(seed) for seed in range(9)], max_iter=40), embedded(99)
    frame.at[0, "b"] = None
    assert model.fit(frame[:4], y[:4]).score(frame[4:], y[4:]) > 0.5


def test_a_tokenizers_dict_is_refused_as_a_task():
    task = {"input_ids": torch.ones(3, 2, dtype=torch.long)}, [1, 2, 3]
    with pytest.raises(TypeError, match=r"In tasks\[0\]: X is a dict.*column of vectors"):
        dkgp.pretrain([task, task])
