"""Ordinary inputs that break other GP libraries."""

import copy
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score

import dkgp
from tests import million
from tests.problems import base, real_table

X, Y, X_TEST, Y_TEST = base()


@pytest.mark.parametrize(("scale", "shift"), [([1e4, 1e-5], 0), ([1e-30, 3e40], 0), ([-7, 0.3], [1e6, -40])])
def test_row_2_columns_in_raw_units(make, fitted, scale, shift):
    model = make().fit(X * scale + shift, Y)
    expected = fitted.predict(X_TEST, return_std=True)
    np.testing.assert_allclose(model.predict(X_TEST * scale + shift, return_std=True), expected, atol=1e-6)
    if hasattr(fitted, "lengthscales_"):
        np.testing.assert_allclose(model.lengthscales_, fitted.lengthscales_ * np.abs(scale), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "shift"), [(1e5, 5e6), (1e-3, 0), (-1e-40, 0), (1, 1e7)])
def test_row_3_targets_in_raw_units(make, fitted, scale, shift):
    model = make().fit(X, scale * Y + shift)
    mean, std = model.predict(X_TEST, return_std=True)
    np.testing.assert_allclose([(mean - shift) / scale, std / abs(scale)], fitted.predict(X_TEST, True), atol=1e-6)
    assert model.noise_variance_ == pytest.approx(fitted.noise_variance_ * scale**2, rel=1e-5, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_row_5_a_real_table(make, seed):
    frame, y = real_table(seed, rows=500)
    model, test, y_test = make().fit(frame[:200], y[:200]), frame[200:], y[200:]
    mean, std = model.predict(test, return_std=True)
    assert r2_score(y_test, mean) > 0.97
    gaps = test.concentration.isna().to_numpy()
    assert std[gaps].min() > 2 * np.median(std[~gaps])
    assert np.mean(np.abs(y_test - mean) < 1.96 * std) > 0.88

    assert (model.predict(test.assign(site="moon"), return_std=True)[1] > std).all()
    np.testing.assert_array_equal(model.predict(test[test.columns[::-1]].assign(extra=1)), mean)
    with pytest.raises(ValueError, match=r"lacks the column.*'price'.*Did you mean 'Price'"):
        model.predict(test.rename(columns={"price": "Price"}))


def test_row_6_repeated_inputs(make):
    x = np.repeat(X[:30], 5, axis=0)
    clean = np.sin(5 * x).sum(1)
    model = make().fit(x, clean + 0.1 * np.random.default_rng(1).normal(size=150))
    assert model.noise_variance_**0.5 == pytest.approx(0.1, rel=0.2)

    jitters = []
    for scale in 1.0, 1e6:
        model = make().fit(x, scale * clean, noise_variance=np.zeros(150))
        np.testing.assert_allclose(model.predict(x) / scale, clean, atol=1e-4)
        jitters.append(model.diagnostics_["jitter"] / scale**2)
    assert 0 < jitters[0] < 1e-6
    assert jitters[1] == pytest.approx(jitters[0], rel=0.01)


@pytest.mark.parametrize("value", [0.1, 0.0, -3e8])
def test_row_9_constant_target(make, value):
    mean, std = make().fit(X, np.full(60, value)).predict(np.array([[0.5, 0.5], [30, 30]]), return_std=True)
    np.testing.assert_allclose(mean, value, rtol=1e-12, atol=1e-12)
    assert std[1] > 0.1 * max(1, abs(value))
    assert std[0] < std[1] / 10


@pytest.mark.parametrize("value", [5.0, 0.0, 0.1 + 0.2])
def test_row_9_constant_column(make, fitted, value):
    model = make().fit(np.column_stack([X, np.full(60, value)]), Y)
    got = model.predict(np.column_stack([X_TEST, np.full(500, value + 0.001)]), return_std=True)
    np.testing.assert_allclose(got, fitted.predict(X_TEST, return_std=True), atol=1e-3)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_row_10_almost_no_data(make, rows):
    mean, std = make().fit(X[:rows], Y[:rows]).predict(np.vstack([X[:1], [[40, 40]]]), return_std=True)
    assert np.isfinite([mean, std]).all()
    assert std[1] > max(std[0], 0.5 * Y[:rows].std(), 0.5 * (rows == 1))


def test_row_10_no_rows(make):
    with pytest.raises(ValueError, match="X has no rows"):
        make().fit(X[:0], Y[:0])


@pytest.mark.slow
def test_row_12_shapes(make):
    for y, shape in (Y, (7,)), (Y[:, None], (7,)), (np.column_stack([Y, -Y]), (7, 2)):
        model = make().fit(X, y)
        mean, std = model.predict(X_TEST[:7], return_std=True)
        assert mean.shape == std.shape == model.predict_dist(X_TEST[:7]).mean.shape == shape
        covariance = model.predict(X_TEST[:7], return_cov=True)[1]
        assert covariance.shape == (7, *shape)
        np.testing.assert_allclose(np.einsum("ii...->i...", covariance), std**2, rtol=1e-10)
        assert model.sample_y(X_TEST[:7], 3).shape == (*shape, 3)


@pytest.mark.slow
def test_row_12_each_output_has_its_own_scale_and_noise(make, fitted):
    pure_noise = 5 * np.random.default_rng(1).normal(size=(60, 8))
    mean, std = make().fit(X, np.column_stack([Y, 1000 * Y, pure_noise])).predict(X_TEST, return_std=True)
    alone = fitted.predict(X_TEST, return_std=True)
    np.testing.assert_allclose([mean[:, 0], std[:, 0]], alone, atol=1e-6)
    np.testing.assert_allclose([mean[:, 1] / 1000, std[:, 1] / 1000], alone, atol=1e-6)
    assert np.mean(std[:, 2:]) == pytest.approx(5, rel=0.15)


@pytest.mark.parametrize("known_noise", [False, True])
def test_row_13_weights_are_repeats(make, known_noise):
    counts = np.random.default_rng(0).integers(0, 4, 60)
    noise = np.linspace(0.005, 0.02, 60) if known_noise else None
    weighted = make().fit(X, Y, sample_weight=counts, noise_variance=noise)
    repeated = make().fit(
        X.repeat(counts, 0), Y.repeat(counts), noise_variance=noise.repeat(counts) if known_noise else None
    )
    np.testing.assert_allclose(weighted.predict(X_TEST, True), repeated.predict(X_TEST, True), atol=1e-8)
    assert weighted.log_marginal_likelihood_value_ == pytest.approx(repeated.log_marginal_likelihood_value_)


def test_row_13_a_row_of_weight_zero_leaves_no_trace(make):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "kind": ["p", "q"] * 30})
    junk = pd.DataFrame({"a": [1e9], "b": [np.nan], "kind": ["r"]})
    model = make().fit(pd.concat([frame, junk]), np.append(Y, 1e6), sample_weight=[1] * 60 + [0])
    np.testing.assert_array_equal(model.predict(frame, True), make().fit(frame, Y).predict(frame, True))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*each left out")  # one of twenty short trainings may be told so
def test_row_14_intervals_cover_new_observations(make):
    covered, covered_by_latent = [], []
    for seed in range(20):
        x, y, x_test, y_test = base(seed, noise=0.3)
        model = make().fit(x, y)
        for record, latent in (covered, False), (covered_by_latent, True):
            low, high = model.predict_dist(x_test, latent=latent).interval(0.95)
            record.append(np.mean((low < y_test) & (y_test < high)))
    assert 0.90 <= np.mean(covered) <= 0.98
    assert np.mean(covered_by_latent) < 0.8


@pytest.mark.parametrize("declared", ["learned", "per row"])
def test_row_14_an_observation_is_the_function_plus_noise(make, declared):
    noise = np.linspace(0.05, 0.13, 60) if declared == "per row" else None
    model = make().fit(X, Y, noise_variance=noise)
    gap = model.predict_dist(X_TEST).variance - model.predict_dist(X_TEST, latent=True).variance
    np.testing.assert_allclose(gap, model.noise_variance_ if noise is None else 0.09, rtol=1e-9)


@pytest.mark.slow
def test_row_16_answers_do_not_depend_on_the_batch(fitted):
    query = np.vstack([np.random.default_rng(0).uniform(size=(80_000, 2)), [[1e12, -1e200]]])
    whole = np.array(fitted.predict(query, return_std=True))
    assert np.isfinite(whole).all()
    order = np.random.default_rng(1).permutation(len(query))
    np.testing.assert_allclose(fitted.predict(query[order], return_std=True), whole[:, order], atol=1e-7, rtol=0)
    for row in 0, 41_234, 79_999:
        np.testing.assert_allclose(fitted.predict(query[[row]], return_std=True), whole[:, [row]], atol=1e-7, rtol=0)
    np.testing.assert_allclose(fitted.predict(query), whole[0], atol=1e-12, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory counter")
def test_rows_16_and_17_a_new_process_answers_a_million_points_in_little_memory(fitted, tmp_path):
    dkgp.save(fitted, tmp_path / "model.dkgp")
    context = multiprocessing.get_context("forkserver")  # its processes have imported dkgp, and done nothing else
    context.set_forkserver_preload(["dkgp"])
    with ProcessPoolExecutor(1, context) as pool:
        answers, megabytes = pool.submit(million.answer, tmp_path / "model.dkgp").result()
    assert megabytes < 400  # one 60-by-million matrix would be 480
    expected = fitted.predict(np.random.default_rng(0).uniform(size=(100, 2)), return_std=True)
    np.testing.assert_allclose(answers, expected, atol=1e-10)


@pytest.mark.slow
def test_row_17_nothing_outlives_what_it_was_computed_from(make):
    x, y = X.copy(), Y.copy()
    model = make().fit(x, y)
    before, posterior, twin = model.predict(X_TEST, return_std=True), model.posterior_, copy.deepcopy(model)
    x[:], y[:] = 0, 0
    with torch.no_grad():
        for parameter in model.kernel_.parameters():
            parameter.add_(1)
    np.testing.assert_array_equal(model.predict(X_TEST, return_std=True), before)

    other = base(seed=5)
    model.fit(*other[:2])
    np.testing.assert_array_equal(model.predict(X_TEST), make().fit(*other[:2]).predict(X_TEST))
    np.testing.assert_array_equal(twin.predict(X_TEST, return_std=True), before)
    np.testing.assert_array_equal(posterior(X_TEST).mean, before[0])
