"""The kernels that take their shape from a table."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import dkgp
from dkgp import kernels
from dkgp.kernels.adaptation import adapt
from dkgp.kernels.basis import Basis
from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.features import features
from dkgp.kernels.seasons import seasons_in
from dkgp.kernels.summary import DataSummary

KINDS = [kernels.Additive, kernels.Warped, kernels.Thresholds, kernels.Mahalanobis]


def summary(x):
    x = torch.as_tensor(x)
    return DataSummary.of(x, x[:, 0], torch.ones(len(x)).double())


def columns(rows=80):
    rng = np.random.default_rng(0)
    parts = rng.lognormal(0, 1.5, rows), rng.normal(size=rows), rng.poisson(2, rows), rng.random(rows) < 0.3
    return torch.tensor(np.column_stack([*parts, np.full(rows, 4.0)]))


def disturbed(kind, x):
    kernel, generator = adapt(kind(), summary(x), torch.tensor(2.0).double())[0], torch.Generator().manual_seed(0)
    for name in kernel.widths if kind is not kernels.Mahalanobis else ["relevances"]:
        getattr(kernel, name).data.normal_(0, 0.5, generator=generator)
    return kernel.requires_grad_(False)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_a_covariance_that_ignores_units_and_stays_finite(kind):
    x = columns()
    matrix = evaluate(kernel := disturbed(kind, x), x, x)
    assert torch.linalg.eigvalsh(matrix).min() > -1e-9
    assert_close(evaluate(kernel, x, x, diag=True), matrix.diagonal())
    moved = x * torch.tensor([1e-20, -7, 1e9, -1, 3]).double() + torch.tensor([0, 1e4, 0, 1, 5])
    assert_close(evaluate(disturbed(kind, moved), moved, moved), matrix)
    far = torch.tensor([[1e300] * 5, [-1e300] * 5], dtype=torch.float64)
    assert evaluate(kernel, far, torch.cat([far, x])).isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_the_features_of_sample_paths_give_the_kernel(kind):
    kernel = disturbed(kind, x := columns(40))
    phi = features(kernel, x, torch.Generator().manual_seed(0)).map(x)
    assert_close(phi @ phi.T, evaluate(kernel, x, x), atol=1e-9 if kind is kernels.Additive else 0.25, rtol=0)


def test_ramps_interpolate_between_knots_and_a_warp_is_monotone():
    x = columns(200)
    basis = Basis().place(summary(x), 12, log_skewed=False)
    straight, own = basis.straight(x), basis.owners == 1
    knots = torch.cat([basis.knots[0, own], straight[:, 1].max()[None]])
    heights = torch.linspace(-1, 2, len(knots)).double().sin()
    line = heights[0] + (basis.ramps(straight) + basis.offsets)[:, own] @ heights.diff()
    np.testing.assert_allclose(line, np.interp(straight[:, 1], knots, heights), atol=1e-12)
    grid = x[:1].repeat(300, 1)
    grid[:, 0] = torch.linspace(-50, 200, 300)
    assert (disturbed(kernels.Warped, x).embed(grid)[:, 0].diff() > 0).all()


def test_a_lognormal_column_is_put_on_nearly_its_logarithm():
    x = columns(500)
    straight = Basis().place(summary(x), 0, log_skewed=True).straight(x)
    assert np.corrcoef(straight[:, 0], x[:, 0].log())[0, 1] > 0.96
    assert abs(np.corrcoef(straight[:, 1], x[:, 1])[0, 1]) > 0.999


def test_additive_has_no_interactions():
    kernel = disturbed(kernels.Additive, x := columns())
    a, b = x[0].clone(), x[1].clone()
    a[0], b[0] = x[1, 0], x[0, 0]
    assert_close(evaluate(kernel, x[:2], x).sum(0), evaluate(kernel, torch.stack([a, b]), x).sum(0))


@pytest.mark.parametrize(
    ("step", "days", "expected"),
    [(1 / 24, 20, ["day", "week"]), (1, 800, ["week", "year"]), (30.4, 4000, ["year"]), (365, 9000, []), (1, 9, [])],
)
def test_dates_show_the_seasons_that_they_span_and_sample(step, days, expected):
    assert list(seasons_in(torch.arange(0, days, step).double())) == expected


def test_additive_forecasts_the_season_of_a_date():
    days = np.arange(0, 1500, 12)
    frame = pd.DataFrame({"day": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")})
    y = np.sin(2 * np.pi * days / 365.25) + 0.05 * np.random.default_rng(0).normal(size=len(days))
    model = dkgp.GPRegressor(kernels.Additive(), hyperparameters="point").fit(frame[:95], y[:95])
    assert model.score(frame[95:], y[95:]) > 0.97


@pytest.mark.parametrize("kind", KINDS)
def test_categories_alone_give_their_levels_means(kind):
    frame, y = pd.DataFrame({"g": list("xyz") * 20}), np.tile([1, 5, 2], 20) + np.linspace(-0.1, 0.1, 60)
    model = dkgp.GPRegressor(kind(), hyperparameters="point").fit(frame, y)
    np.testing.assert_allclose(model.predict(frame[:3]), [1, 5, 2], atol=0.02)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_each_beats_the_default_where_it_should(kind):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (500, 8 if kind is kernels.Additive else 2))
    if kind is kernels.Mahalanobis:
        x = x[:, :1] + 0.05 * rng.normal(size=(500, 4))
    y = {
        kernels.Additive: np.abs(x).sum(1),
        kernels.Warped: np.sin(6 * x[:, 0]) + x[:, 1],
        kernels.Thresholds: ((5 * x[:, 0]).round() > 1) * ((5 * x[:, 1]).round() > -2) * 1.0,
        kernels.Mahalanobis: np.sin(25 * (x[:, 0] - x[:, 1])),
    }[kind] + 0.02 * rng.normal(size=500)
    x = np.exp(5 * x) if kind is kernels.Warped else (x * 5).round() if kind is kernels.Thresholds else x
    own, usual = (dkgp.GPRegressor(one, max_iter=60).fit(x[:120], y[:120]) for one in (kind(), None))
    assert 1 - own.score(x[120:], y[120:]) < 0.7 * (1 - usual.score(x[120:], y[120:]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.Additive(n_pieces=-1), "n_pieces"),
        (lambda: kernels.Warped(log_skewed="yes"), "log_skewed"),
        (lambda: kernels.Thresholds("rbf"), "base must be a kernel"),
        (lambda: kernels.Mahalanobis()(columns()).to_dense(), "from training data"),
        (lambda: dkgp.GPRegressor(disturbed(kernels.Warped, columns())).fit(np.eye(3), [1, 2, 3]), "fitted to 5"),
    ],
)
def test_bad_use_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
