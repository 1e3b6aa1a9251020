"""What can go in pieces does, and gives the same values."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import dkgp
from dkgp import linalg
from dkgp.bo import pools
from dkgp.bo.goals import pareto_front
from dkgp.bo.space import Space
from dkgp.linalg import batches
from dkgp.predictive import GaussianPredictive
from dkgp.predictive.classes import ClassPredictive

MB = 10**6


def uniform(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).uniform(size=shape))


@pytest.mark.parametrize("at_once", [1, 30, 200])
def test_pointwise_broadcasts_and_keeps_gradients(monkeypatch, at_once):
    monkeypatch.setattr(batches, "_AT_ONCE", at_once)
    a, b = uniform(5, 1, 7, 2).requires_grad_(), uniform(3, 1, 2, seed=1)
    found = linalg.pointwise(torch.mul, a, b, width=4, core=1)
    torch.testing.assert_close(found, a * b)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), a)[0], b.sum(0).expand_as(a))


@pytest.mark.parametrize("name", ["student", "counts", "binary", "classes"])
def test_a_prediction_in_pieces_equals_the_whole(small_model, monkeypatch, name):
    model, x = small_model(name), uniform(23, 3)

    def values():
        dist = model.predict_dist(x)
        y = dist.sample(6, 2)
        ordered = [] if hasattr(model, "classes_") else [dist.cdf(y), dist.quantile([[0.1], [0.8]])]
        return [part.astype(float) for part in (y, dist.mean, dist.ignorance, dist.log_prob(y[0]), *ordered)]

    whole = values()
    monkeypatch.setattr(batches, "_AT_ONCE", 300)
    for pieces, expected in zip(values(), whole, strict=True):
        np.testing.assert_allclose(pieces, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", ["student", "counts"])
def test_quadrature_takes_no_more_memory_for_more_targets(small_model, largest, name):
    dist = small_model(name).predict_dist(uniform(10, 3))
    with largest:
        many = dist.cdf(np.ones((9000, 10)))
    assert largest.size < 20 * MB  # whole, it would be 46 MB or more
    np.testing.assert_allclose(many[-1], dist.cdf(np.ones(10)))


def test_labels_of_many_classes_are_drawn_without_a_copy_of_the_probabilities_for_each(largest):
    probs = torch.arange(1.0, 401).double()[None] / (400 * 401 / 2)
    dist = ClassPredictive(GaussianPredictive(probs.log(), 0 * probs, event_dims=2), probs, torch.exp)
    with largest:
        labels = dist.sample(60_000, torch.Generator().manual_seed(0))
    assert largest.size < 20 * MB
    assert labels.double().mean().item() == pytest.approx(2 * 399 / 3, abs=1.5)


def test_a_classifier_takes_any_number_of_bins(small_model):
    dist, y = small_model("classes").predict_dist(uniform(9, 3)), np.arange(9) % 3
    claimed, _, sizes = dkgp.metrics.calibration_curve(dist, y, n_bins=10**13)
    np.testing.assert_array_equal(claimed, np.sort(dist.probs.max(1)))
    assert sizes.tolist() == [1] * 9


def test_a_large_pool_is_matched_without_a_matrix_of_pairs(largest):
    space = Space({"x": (0, 1), "n": dkgp.bo.Integer(0, 9), "kind": list("abc")})
    pool = space.spread(uniform(40_000, 3))
    told = pool[::40].clone()
    told[:, 0] += torch.tensor([0.9e-9, 1.1e-9]).repeat(500)
    with largest:
        found = space.has_match(pool, told, 1e-9)
    assert largest.size < 2 * MB
    assert found.nonzero()[:, 0].tolist() == list(range(0, 40_000, 80))


@pytest.mark.parametrize("levels", [4, 700])
def test_distances_agree_with_indicators(levels):
    space = Space({"kind": dkgp.bo.Categorical(range(levels)), "x": (0, 1), "shape": list("ab")})
    codes, others = space.spread(uniform(90, 3)), space.spread(uniform(30, 3, seed=1))

    def features(rows):
        return np.hstack([rows[:, 1:2], np.eye(levels)[rows[:, 0].long()], np.eye(2)[rows[:, 2].long()]])

    expected = cdist(features(codes), features(others)).min(1)
    np.testing.assert_allclose(space.distances_to_nearest(codes, others), expected, atol=1e-7)


def test_a_shortlist_finds_the_best_untried_row_of_a_vast_pool():
    space, pool, scored = Space({"x": (0, 1), "y": (0, 1)}), uniform(50_000, 2), []

    def score(codes):
        scored.append(len(codes))
        return -(codes - torch.tensor([0.7, 0.2])).norm(dim=1)

    best, second = score(pool).topk(2).indices
    values = pools.scores(score, space, pool, torch.arange(len(pool)) != best, pool[:3], results=9000)
    assert values.argmax() == second
    assert sum(scored[1:]) < 2000
    assert pools.scores(score, space, pool, torch.arange(len(pool)) != best, pool[:3], results=90).isfinite().all()


def test_the_front_is_that_of_comparing_all_pairs():
    gains = np.random.default_rng(0).integers(6, size=(300, 3)).astype(float)
    gains = gains[gains.sum(1) < 11]
    beaten = ((gains[:, None] >= gains).all(2) & (gains[:, None] > gains).any(2)).any(0)
    np.testing.assert_array_equal(pareto_front(gains), ~beaten)
