"""Rows that are copies up to rounding."""

import numpy as np
import pytest
import torch

import dkgp
from dkgp.data import Dataset
from dkgp.data.copies import snapped
from tests.problems import base


def single(values):
    return values.astype(np.float32).astype(float)


def written(form):
    return lambda values: np.char.mod(form, values).astype(float)


ROUNDINGS = {
    "float32": single,
    "6 digits": written("%.6g"),
    "10 digits": written("%.10g"),
    "6 decimals": lambda values: values.round(6),
    "float32 as text": lambda values: values.astype(np.float32).astype(str).astype(float),
    "float32 to 6 digits": lambda values: written("%.6g")(single(values)),
}


def table(x, y, noise=None):
    """The inputs, the targets and any noise variances side by side, once snapped."""
    x, y = (torch.tensor(part, dtype=torch.float64).reshape(len(part), -1) for part in (x, y))
    rows = snapped(Dataset(x, y, torch.ones(len(x)).double(), None if noise is None else torch.tensor(noise)[:, None]))
    return np.column_stack([part for part in (rows.x, rows.y, rows.noise) if part is not None])


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("rows", "columns", "offset"), [(4, 1, 0), (70, 3, 250), (1500, 1, 0), (200, 20, -3)])
def test_a_rounded_export_becomes_the_original(rounding, rows, columns, offset):
    rng, export = np.random.default_rng(rows), ROUNDINGS[rounding]
    x, y = offset + rng.uniform(size=(rows, columns)), rng.normal(size=rows)
    twice = np.tile(np.c_[x, y], (2, 1))
    for other_x, other_y in (export(x), y), (x, export(y)), (export(x), export(y)):
        np.testing.assert_array_equal(table(np.r_[other_x, x], np.r_[other_y, y]), twice)


def test_three_exports_in_any_order_with_a_constant_column_and_known_noise():
    rng = np.random.default_rng(0)
    original = np.c_[rng.normal(size=50), np.full(50, 0.1), rng.normal(size=50), rng.uniform(size=50)]
    order = rng.permutation(130)
    mixed = np.r_[original, single(original), written("%.7g")(original[:30])][order]
    expected = np.r_[original, original, original[:30]][order]
    np.testing.assert_array_equal(table(mixed[:, :2], mixed[:, 2], mixed[:, 3]), expected)


def test_one_copy_among_other_rows_and_unobserved_targets():
    x, y = base()[:2]
    y = np.c_[y, np.where(np.arange(60) % 2, y, np.nan)]
    found = table(np.r_[x, single(x[:1])], np.r_[y, single(y[:1])])
    np.testing.assert_array_equal(found, np.r_[np.c_[x, y], np.c_[x, y][:1]])


def test_hourly_timestamps_that_went_through_float32():
    t, y = 1.7e9 + 1 + 3600 * np.arange(500), np.random.default_rng(0).normal(size=500)
    np.testing.assert_array_equal(table(np.r_[t, single(t)], np.r_[y, y])[:, 0], np.r_[t, t])


@pytest.mark.parametrize(
    "x",
    [
        *(1.7e9 + step * np.arange(2000) for step in (1, 10, 50, 3600)),
        1.7e9 + np.cumsum(np.random.default_rng(0).integers(1, 100, 2000)),
        1e6 + np.arange(2000),
        1e6 + np.arange(6),
        1000 + 0.005 * np.arange(2000),
        np.logspace(-12, 0, 2000),
        np.random.default_rng(0).uniform(45, 45.01, 2000),
    ],
)
def test_the_rows_of_a_dense_series_stay_apart(x):
    rng, steps = np.random.default_rng(1), np.arange(len(x))
    for y in 0 * x, rng.integers(2, size=len(x)), rng.normal(size=len(x)).round(2), np.sin(steps / 300), 1e7 + steps:
        np.testing.assert_array_equal(table(x, y), np.c_[x, y])


@pytest.mark.parametrize(("offset", "noise", "decimals"), [(0, 1e-5, 20), (1e9, 0.1, 7), (1000, 1e-3, 3), (0, 1e-6, 6)])
def test_precise_replicates_stay_apart(offset, noise, decimals):
    x = np.repeat(np.linspace(0, 1, 50), 2)
    y = (offset + np.sin(5 * x) + noise * np.random.default_rng(0).normal(size=100)).round(decimals)
    np.testing.assert_array_equal(table(x, y)[:, 1], y)


@pytest.mark.parametrize(
    "options",
    [
        *({"inference": name} for name in ("exact", "sparse", "iterative", "vecchia")),
        pytest.param({"inference": "variational", "max_iter": 60}, marks=pytest.mark.slow),
        *({"likelihood": "student_t", "inference": name} for name in ("dense", "mixed")),
        pytest.param({"likelihood": "student_t", "inference": "vecchia"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_two_exports_fit_as_well_as_one(options):
    x, y, x_test, y_test = base(3, rows=70, noise=0.3)
    text = written("%.6g")
    once, twice = (dkgp.GPRegressor(**options).fit(*rows) for rows in [(x, y), (np.r_[x, text(x)], np.r_[y, text(y)])])
    assert twice.noise_variance_ == pytest.approx(once.noise_variance_, rel=0.01)
    assert twice.score(x_test, y_test) > once.score(x_test, y_test) - 0.03
