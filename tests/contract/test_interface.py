import contextlib
import copy
import random
from functools import cache

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.exceptions import NotFittedError

import dkgp
from dkgp.exceptions import TooLargeError
from tests.problems import base

X, Y, X_TEST, Y_TEST = base()


@cache
def small_fit(make):
    return make(max_iter=2).fit(X[:20, :1], Y[:20])


def spoiled(array, value):
    array = array.copy()
    array[7] = value
    return array


@pytest.mark.slow
@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, torch.tensor, pd.DataFrame, lambda a: torch.tensor(a, requires_grad=True)]
)
def test_containers_give_the_same_model(make, fitted, convert):
    got = make().fit(convert(X), convert(Y)).predict(convert(X_TEST))
    assert isinstance(got, np.ndarray)
    np.testing.assert_array_equal(got, fitted.predict(X_TEST))


def test_the_three_levels_agree(fitted):
    mean, std = fitted.predict(X_TEST, return_std=True)
    dist, tensors = fitted.predict_dist(X_TEST), fitted.posterior_(fitted.encode(X_TEST))
    assert isinstance(dist, dkgp.Predictive)
    np.testing.assert_array_equal(fitted.encode(X_TEST), X_TEST)
    np.testing.assert_allclose([[dist.mean, dist.std], [tensors.mean, tensors.std]], [[mean, std]] * 2, rtol=1e-14)


def test_sample_y_follows_the_joint_distribution(fitted):
    query = np.array([[2.0, 2.0], [2.05, 2.0], [0.5, 0.5]])
    for latent in False, True:
        mean, covariance = fitted.predict(query, return_cov=True, latent=latent)
        draws = fitted.sample_y(query, 20_000, random_state=1, latent=latent)
        scale = np.sqrt(np.diag(covariance))
        np.testing.assert_allclose((draws.mean(1) - mean) / scale, 0, atol=0.03)
        np.testing.assert_allclose((np.cov(draws) - covariance) / np.outer(scale, scale), 0, atol=0.04)
    np.testing.assert_array_equal(fitted.sample_y(query, 2, 4), fitted.sample_y(query, 2, 4))
    assert (fitted.sample_y(query, 2, None) != fitted.sample_y(query, 2, None)).all()


def test_partial_fit_conditions_and_keeps_the_hyperparameters(make):
    model = make().partial_fit(X[:40], Y[:40])
    expected, noise = model.posterior_.condition_on(X[40:], Y[40:])(X_TEST), model.noise_variance_
    model.partial_fit(X[40:50], Y[40:50]).partial_fit(X[50:], Y[50:])
    np.testing.assert_allclose(model.predict(X_TEST, True), [expected.mean, expected.std], atol=1e-9)
    assert model.noise_variance_ == noise


def test_fitted_attributes(make):
    model = make(max_iter=3).fit(X, Y, validation_data=(X_TEST, Y_TEST))
    assert model.n_iter_ == len(model.history_) == 3
    assert pd.DataFrame(model.history_).step.tolist() == [1, 2, 3]
    assert (model.diagnostics_["converged"], model.diagnostics_["stopped"]) == (False, "max_iter")
    assert model.diagnostics_["validation_log_likelihood"] == pytest.approx(
        model.predict_dist(X_TEST).log_prob(Y_TEST).mean()
    )
    assert model.encoded_columns_ == ["x0", "x1"]
    assert isinstance(model.kernel_, gpytorch.kernels.Kernel)


@pytest.mark.slow
def test_a_warm_start_goes_on_from_the_last_fit(make):
    model = make(warm_start=True, max_iter=None).fit(X, Y)
    steps, mean = model.n_iter_, model.predict(X_TEST)
    assert model.fit(X, Y).n_iter_ < steps / 3
    np.testing.assert_allclose(model.predict(X_TEST), mean, atol=1e-3)
    model.set_params(max_iter=8)  # other columns mean a cold start
    np.testing.assert_array_equal(
        model.fit(X[:, :1], Y).predict(X[:, :1]), make(max_iter=8).fit(X[:, :1], Y).predict(X[:, :1])
    )


def test_a_spent_time_budget_still_gives_a_usable_model(make):
    model = make(max_time=1e-6).fit(X, Y)
    assert model.diagnostics_["stopped"] == "max_time"
    assert model.score(X_TEST, Y_TEST) > 0.5


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def sloppy_gpytorch():
    with gpytorch.settings.max_cholesky_size(0), gpytorch.settings.fast_pred_var(), gpytorch.settings.debug(False):
        yield


def global_state():
    flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), gpytorch.settings.max_cholesky_size.value()
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    return torch.get_default_dtype(), torch.get_num_threads(), flags, generators


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: default_dtype(torch.float64),
        lambda: torch.autocast("cpu"),
        sloppy_gpytorch,
    ],
)
def test_global_state_is_neither_read_nor_changed(make, fitted, mode, tmp_path):
    with mode():
        before = global_state()
        model = make().fit(X, Y)
        got = model.predict(X_TEST, return_std=True)
        model.sample_y(X_TEST[:3], random_state=None), model.posterior_.sample_paths(1)(X_TEST[:3])
        dkgp.save(model.partial_fit(X[:1], Y[:1]), tmp_path / "model.dkgp")
        loaded = dkgp.load(tmp_path / "model.dkgp")
        assert global_state() == before
    np.testing.assert_array_equal(got, fitted.predict(X_TEST, return_std=True))
    for kept in model, loaded:
        x = torch.tensor(X_TEST[:2], requires_grad=True)
        assert torch.autograd.grad(kept.posterior_(x).std.sum(), x)[0].abs().min() > 0


@pytest.mark.slow
def test_verbose(make, capsys):
    make().fit(X, Y)
    assert capsys.readouterr() == ("", "")
    make(verbose=True).fit(X, Y)
    assert "loss" in capsys.readouterr().err


BAD_DATA = [
    ({"y": spoiled(Y, np.nan)}, r"y contains NaN.*position 7.*Drop"),
    ({"y": spoiled(Y, np.inf)}, r"y contains infinity.*row 7"),
    ({"y": ["high", "low"] * 30}, r"y must hold numbers.*'high'"),
    ({"y": Y[:50]}, r"X has 60 rows, and y has shape \(50"),
    ({"y": Y.reshape(60, 1, 1)}, "y must be"),
    ({"X": spoiled(X, -np.inf)}, r"Column 0 of X contains infinity.*row 7"),
    ({"X": X[:, 0]}, r"X must be 2D.*reshape\(-1, 1\)"),
    ({"X": [[1, 2]] * 59 + [[1]]}, "unequal lengths"),
    ({"X": sparse.csr_matrix(X)}, "X is sparse"),
    ({"sample_weight": -np.ones(60)}, "sample_weight must not be negative"),
    ({"sample_weight": np.ones(5)}, r"sample_weight has shape \(5"),
    ({"sample_weight": np.zeros(60)}, "sample_weight is zero in every row"),
    ({"noise_variance": spoiled(np.ones(60), np.nan)}, "noise_variance contains NaN"),
    ({"noise_variance": np.ones((60, 2))}, "noise_variance has 2 columns"),
    ({"validation_data": X}, "validation_data must be a pair"),
    ({"validation_data": (X[:, :1], Y)}, "In validation_data: X has 1 features"),
]


@pytest.mark.parametrize(("change", "message"), BAD_DATA)
def test_bad_data_is_refused_and_the_earlier_model_stays(make, change, message):
    model = copy.deepcopy(small_fit(make))
    before = model.predict(X[:, :1])
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(**{"X": X, "y": Y} | change)
    np.testing.assert_array_equal(model.predict(X[:, :1]), before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kernel", "rbf"),
        ("max_iter", -1),
        ("max_iter", 2.5),
        ("max_time", 0),
        ("standardize", "yes"),
        ("device", "abacus"),
        ("dtype", "int8"),
        ("random_state", "seed"),
        ("verbose", "loud"),
    ],
)
def test_a_bad_option_is_named(make, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        make(**{name: value}).fit(X, Y)


@pytest.mark.slow
@pytest.mark.parametrize("warm_start", [False, True])
def test_an_interrupted_refit_leaves_the_earlier_model(make, warm_start, monkeypatch):
    model = make(warm_start=warm_start).fit(X, Y)
    before, kernel = model.predict(X_TEST, return_std=True), repr(model.kernel_)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("dkgp.training.run.Run.record", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, 3 * Y**2)
    np.testing.assert_array_equal(model.predict(X_TEST, return_std=True), before)
    assert repr(model.kernel_) == kernel


@pytest.mark.parametrize("method", ["predict", "predict_dist", "sample_y", "encode"])
def test_an_unfitted_model_says_so(make, method):
    with pytest.raises(NotFittedError, match="Call fit"):
        getattr(make(), method)(X)


def test_a_joint_covariance_that_cannot_fit_is_refused(fitted):
    with pytest.raises(TooLargeError, match=r"1,000,000 points needs about \d+,000.0 GB.*sample_paths"):
        fitted.predict(np.zeros((10**6, 2)), return_cov=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_cpus_answers(make, fitted):
    got = make(device="cuda").fit(X, Y).predict(X_TEST, return_std=True)
    np.testing.assert_allclose(got, fitted.predict(X_TEST, return_std=True), atol=1e-5)
