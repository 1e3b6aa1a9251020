import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_diabetes, load_digits
from sklearn.metrics import log_loss
from torch import nn

import dkgp
from dkgp._state import seeded
from dkgp.exceptions import AccuracyWarning
from tests.problems import base, small_network

X, Y, X_TEST, Y_TEST = base()


@pytest.mark.slow
def test_the_sd_grows_in_a_gap():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-3, -1, 50), rng.uniform(1, 3, 50)])[:, None]
    model = dkgp.LaplaceRegressor().fit(x, np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=100))
    left, middle, right = model.predict([[-2.0], [0.0], [2.0]], return_std=True, latent=True)[1]
    assert middle > 3 * max(left, right)
    assert model.noise_variance_**0.5 == pytest.approx(0.1, rel=0.3)


def test_a_prefit_network_sees_raw_inputs_and_gives_the_mean():
    network, x = small_network(2, 2), 100 + X
    y = network(torch.tensor(x)).detach().numpy() + 0.01 * np.column_stack([Y, -Y])
    model = dkgp.LaplaceRegressor(network, prefit=True).fit(x, y)
    expected = dkgp.linearize(network, (x, y), structure="auto")(X_TEST)
    np.testing.assert_allclose(model.predict(X_TEST, return_std=True), [expected.mean, expected.std], rtol=1e-4)
    np.testing.assert_allclose(model.predict(X_TEST), network(torch.tensor(X_TEST)).detach())
    assert model.n_iter_ == 0


@pytest.mark.slow
def test_a_given_network_is_trained_on_a_copy_in_standard_units():
    with seeded(0):
        network = nn.Sequential(
            nn.Linear(2, 40), nn.SiLU(), nn.Dropout(0.01), nn.Linear(40, 40), nn.SiLU(), nn.Linear(40, 2)
        )
    x, y, x_test, y_test = base(rows=400)
    before = [weight.clone() for weight in network.parameters()]
    model = dkgp.LaplaceRegressor(network, warm_start=True, max_iter=600, learning_rate=0.02)
    model.fit(1e3 * x, np.column_stack([y, 1e4 * y + 7]))
    mean, std = model.predict(1e3 * x_test, return_std=True)
    errors = np.abs(mean - np.column_stack([y_test, 1e4 * y_test + 7]))
    assert (errors.mean(0) / [1, 1e4] < 0.12).all()
    assert 0.9 < np.mean(errors < 1.96 * std) < 0.99
    assert all(map(torch.equal, before, network.parameters()))
    model.set_params(max_iter=1).fit(1e3 * x, np.column_stack([y, 1e4 * y + 7]))
    assert model.score(1e3 * x_test, np.column_stack([y_test, 1e4 * y_test + 7])) > 0.95


def test_the_kernel_is_the_linearised_prior():
    model = dkgp.LaplaceRegressor(max_iter=30).fit(1e3 * X, 50 * Y)
    x, query = torch.tensor(1e3 * X), torch.tensor(1e3 * X_TEST[:4])
    known, across = (
        model.kernel_(x).to_dense() + model.noise_variance_ * torch.eye(60),
        model.kernel_(x, query).to_dense(),
    )
    expected = model.kernel_(query).to_dense() - across.T @ torch.linalg.solve(known, across)
    np.testing.assert_allclose(
        model.predict(query, return_cov=True, latent=True)[1], expected.detach(), rtol=1e-4, atol=1e-4
    )


@pytest.mark.slow
def test_a_large_table_holds_rows_out():
    x, y, x_test, y_test = base(rows=2500)
    model = dkgp.LaplaceRegressor(max_iter=200).fit(x, y)
    mean, std = model.predict(x_test, return_std=True)
    assert model.diagnostics_["structure"] == "functional"
    assert model.diagnostics_["held_out_rows"] + model.diagnostics_["curvature_rows"] == 2500
    assert np.median(std) < 0.13
    assert 0.9 < np.mean(np.abs(y_test - mean) < 1.96 * std) < 0.98


@pytest.fixture(scope="module")
def overconfident():
    """A CNN that has learned 300 digits by heart, a fifth of them with random labels; and other digits."""
    images, labels = load_digits(return_X_y=True)
    with seeded(1):
        order = torch.randperm(len(labels))
        x, y = torch.tensor(images / 16).float().view(-1, 1, 8, 8)[order], torch.tensor(labels)[order]
        y[:300] = torch.where(torch.rand(300) < 0.2, torch.randint(10, (300,)), y[:300])
        layers = nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
        optimizer = torch.optim.Adam((network := nn.Sequential(*layers)).parameters(), 0.01)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x[:300]), y[:300]).backward()
        optimizer.step()
    return network, (x[:300], y[:300]), (x[300:500], y[300:500]), (x[500:], y[500:])


def calibration_error(probs, labels):
    confidence = probs.max(1)
    return np.abs(np.bincount((10 * confidence).astype(int), (probs.argmax(1) == labels) - confidence)).sum() / len(
        labels
    )


@pytest.mark.parametrize("validate", [False, True])
def test_an_overconfident_classifier_is_mended(overconfident, validate):
    network, train, validation, (x, y) = overconfident
    model = dkgp.LaplaceClassifier(network, prefit=True, structure="kron")
    before, after = (
        network(x).detach().double().softmax(1).numpy(),
        model.fit(*train, None, validation if validate else None).predict_proba(x),
    )
    assert log_loss(y, after) < 0.7 * log_loss(y, before)
    assert calibration_error(after, y.numpy()) < 0.7 * calibration_error(before, y.numpy())


def test_the_evidence_warns_where_it_flattens_a_sure_network(overconfident):
    with pytest.warns(AccuracyWarning, match="too flat.*'guarded'"):
        dkgp.linearize(*overconfident[:2], "categorical")


def test_labels_need_not_cover_a_prefit_networks_classes():
    labels = 2 * (Y > 0)
    model = dkgp.LaplaceClassifier(small_network(), prefit=True).fit(X, labels)
    assert model.classes_.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=r"3 output.*2 classes.*classes="):
        model.fit(X, np.where(labels, "high", "low"))


@pytest.mark.slow
def test_default_network_for_images():
    images, labels = load_digits(return_X_y=True)
    model = dkgp.LaplaceClassifier(max_iter=150, weights="last_layer").fit(
        images[:500].reshape(-1, 1, 8, 8), labels[:500]
    )
    assert log_loss(labels[500:800], model.predict_proba(images[500:800].reshape(-1, 1, 8, 8))) < 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefit": True}, "needs a trained network"),
        ({"network": small_network()}, r"gives 3 output\(s\), but y has 1"),
        ({"network": small_network(5, 1)}, "cannot take these inputs"),
        ({"network": small_network(2, 1).requires_grad_(False)}, "prefit=True"),
        ({"weights": ["head"]}, "weights names 'head'"),
        ({"structure": "dense"}, "structure='dense'"),
        ({"prior_precision": -1}, "prior_precision must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        dkgp.LaplaceRegressor(max_iter=1, **options).fit(X, Y)


def test_a_prefit_network_is_never_given_encoded_columns():
    with pytest.raises(ValueError, match="Column 'b' of X has categories"):
        dkgp.LaplaceRegressor(small_network(2, 1), prefit=True).fit(pd.DataFrame({"a": Y, "b": ["p"] * 60}), Y)


@pytest.mark.slow
def test_intervals_hold_on_thirty_noisy_rows():
    (x, y), covered = load_diabetes(return_X_y=True), []
    for first in 0, 30, 60, 90:
        mean, std = dkgp.LaplaceRegressor().fit(x[first:][:30], y[first:][:30]).predict(x[120:], return_std=True)
        covered.append(np.mean(np.abs(y[120:] - mean) < 1.96 * std))
    assert np.mean(covered) > 0.87
