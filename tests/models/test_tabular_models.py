"""AutoGP's own GPs, against autograd through dense solves and against quadrature."""

import numpy as np
import pytest
import torch
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import dkgp
from dkgp import kernels
from dkgp.data import Dataset
from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.summary import DataSummary
from dkgp.likelihoods.classes import for_classes
from dkgp.models.tabular.classes import TabularClassifier
from dkgp.models.tabular.folds import CrossFit, Fold
from dkgp.models.tabular.labels import LabelRegression
from dkgp.models.tabular.regression import TabularRegression
from dkgp.training.objective import flatten
from tests.problems import base

X, Y = (torch.tensor(part) for part in base(rows=30)[:2])
ONES = torch.ones_like(Y)
KERNEL = kernels.Sum(a=kernels.Additive(), b=kernels.Warped(), c=kernels.Thresholds(), d=kernels.Mahalanobis())


def disturbed(model):
    generator = torch.Generator().manual_seed(0)
    for prior in model.priors:
        prior.parameter.data += 0.2 * torch.randn(prior.parameter.shape, generator=generator).double()
    return model


def gradient(loss, model):
    return flatten(torch.autograd.grad(loss, [one.parameter for one in model.priors], materialize_grads=True))


@pytest.mark.parametrize("flexible", [False, True])
def test_a_regressions_evidence_is_that_of_its_final_gp(flexible):
    y, weights = 50 * Y.exp(), torch.linspace(0.5, 2, 30).double()
    model = disturbed(TabularRegression(KERNEL, DataSummary.of(X, y, weights), flexible, flexible, torch.float64))
    loss = model.evidence(Dataset(X, y, weights, None), None)[0]
    z, slopes = model.targets.warped(y) if flexible else (y, 0 * y)
    noise, prior = model.noise(X), model.prior
    law = MultivariateNormal(prior.mean(X), evaluate(prior.kernel, X, X) + (noise / weights).diag())
    expected = -law.log_prob(z) + (weights - 1) @ noise.log() / 2 - weights @ slopes
    constant = 15 * np.log(2 * np.pi) + weights.sum() * model.unit.log()
    assert_close(loss + constant, expected)
    assert_close(gradient(loss, model), gradient(expected, model), atol=1e-6, rtol=1e-6)


def test_label_regression_is_a_gp_on_each_indicator():
    y = torch.bucketize(Y, torch.tensor([0.0, 1.0])).double()
    rows = Dataset(X, y, ONES, None)
    model = disturbed(LabelRegression(KERNEL, DataSummary.of(X, y, ONES), for_classes(3), torch.float64))
    law = MultivariateNormal(0 * Y, evaluate(model.kernel, X, X) + model._noise(rows).diag())
    expected = gradient(-law.log_prob(model._targets(rows).T).sum(), model)
    assert_close(gradient(model.evidence(rows, None)[0], model), expected, atol=1e-6, rtol=1e-6)
    model.size = torch.tensor(3.0).double()
    beliefs = model.as_logits(model.beliefs(rows.take(slice(20)), rows.take(slice(20, None))))
    mean, variance = model.solved(rows.take(slice(20)))[0][1].moments(X[20:])
    assert_close((mean, variance), (beliefs.mean[:, 1], beliefs.variance[:, 1]))


@pytest.mark.parametrize("repeats", [1, 4])
def test_expectation_propagation_matches_importance_sampling(repeats):
    x, y, weights = X[:7], (Y[:7] > Y[:7].median()).double(), repeats * ONES[:7]
    kernel = kernels.Sum(a=kernels.Additive(0.5), b=kernels.Warped(kernels.Matern(1.5, variance=1.5)))
    model = TabularClassifier(kernel, DataSummary.of(x, y, weights), for_classes(2), torch.float64)
    rows, prior = Dataset(x, y, weights, None), evaluate(model.kernel, x, x)
    draws = torch.tensor(np.random.default_rng(0).multivariate_normal(np.zeros(7), prior.detach().numpy(), 300_000))
    logits = draws + model.levels.detach()
    shares = (((2 * y - 1) * logits).sigmoid().log() @ weights).softmax(0)
    mean, variance = model.solved(rows)[0][0].moments(x)
    assert_close(mean, shares @ logits, atol=0.06, rtol=0)
    assert_close(variance, shares @ (logits - mean).square(), atol=0, rtol=0.12)
    for _ in range(8):
        loss = model.evidence(rows, None)[0]
    expected = gradient(-shares @ MultivariateNormal(model.levels.expand(7), prior).log_prob(logits), model)
    assert_close(gradient(loss, model), expected, atol=0.05, rtol=0.1)


def test_a_copy_learns_nothing_from_the_targets_that_it_holds_out():
    model = TabularRegression(KERNEL, DataSummary.of(X, Y, ONES), True, False, torch.float64)
    folds, fits = [Fold(*torch.arange(30).split(15)), Fold(*torch.arange(30).flip(0).split(15))], []
    for y in Y, torch.cat([Y[:15], -Y[15:]]):
        fits.append(CrossFit(model, folds))
        dkgp.train(fits[-1], (X, y, ONES), max_iter=4)
    same, other = ([flatten(fit.models[k].parameters()) for fit in fits] for k in (0, 1))
    assert torch.equal(*same)
    assert (other[0] - other[1]).abs().max() > 0.1
    assert_close(flatten(fits[0].averaged().parameters()), (same[0] + other[0]) / 2)
