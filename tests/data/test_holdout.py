import numpy as np
import pytest
import torch
from scipy import stats

from dkgp.data import Dataset, holdout
from dkgp.likelihoods import Gaussian, Softmax
from tests.problems import base


def factor(errors):
    return holdout.variance_factor(torch.tensor(errors) ** 2, torch.ones(len(errors)).double())


def test_the_variance_factor_follows_many_rows_and_doubts_few():
    levels = (np.arange(20_000) + 0.5) / 20_000
    assert factor(3 * stats.norm.ppf(levels)) == pytest.approx(9, rel=2e-3)
    assert factor(np.full(4, 0.5)) == pytest.approx((0.25 + 1) / 2)
    heavy = stats.laplace.ppf(levels)  # of variance 2, whose own intervals would hold 93.7%
    assert np.mean(np.abs(heavy) < 1.96 * factor(heavy) ** 0.5) == pytest.approx(0.94, abs=2e-4)


def test_a_split_keeps_repeated_inputs_rare_classes_and_seen_rows_out_of_validation():
    x, y, *_ = base(rows=100)
    twice = Dataset.of(np.tile(x, (2, 1)), np.r_[y, y + 1])
    first = holdout.split(twice, Gaussian(), 0, None, True)
    assert len(first.held) >= 40
    assert not {*(first.held % 100).tolist()} & {*(first.training % 100).tolist()}
    again = holdout.split(twice, Gaussian(), 1, first.seen, True)
    assert {*again.held.tolist()} <= {*first.held.tolist()}
    labelled = Dataset.of(x, np.r_[np.arange(96) % 2, [2] * 4])
    assert all(holdout.split(labelled, Softmax(3), seed, None, True).held.max() < 96 for seed in range(9))
