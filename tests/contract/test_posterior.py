from functools import cache

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dkgp
from dkgp.posteriors import outputs_of
from dkgp.posteriors.stack import Stack
from tests.problems import base, points

X, Y, X_TEST, Y_TEST = (torch.tensor(part) for part in base())


@cache
def two_outputs(make):
    return make().fit(X, torch.stack([Y, 10 * Y.cos()], 1)).posterior_


@pytest.fixture(params=[(), (2,)], ids=["one output", "two outputs"])
def posterior(request, make, fitted):
    return two_outputs(make) if request.param else fitted.posterior_


def targets(posterior, *shape):
    return points(1, int(np.prod([*shape, *posterior.output_shape])), seed=3).reshape(*shape, *posterior.output_shape)


def test_batches_of_queries_match_single_ones(posterior):
    assert isinstance(posterior, dkgp.Posterior)
    x = X_TEST[:24].reshape(2, 3, 4, 2)
    whole, one = posterior(x, joint=True), posterior(x[1, 2], joint=True)
    assert isinstance(whole, dkgp.Predictive)
    assert whole.mean.shape == (2, 3, 4, *posterior.output_shape)
    assert_close(whole.covariance[1, 2], one.covariance)
    assert_close(posterior(x).variance[1, 2], one.variance)
    assert_close(posterior.mean(x), whole.mean)
    assert_close(one.covariance.diagonal(), one.variance.flatten())
    assert whole.sample(5).shape == (5, *whole.mean.shape)
    assert whole.log_prob(whole.mean).shape == (2, 3)


def test_no_points_give_empty_predictions(posterior):
    assert posterior(X[:0]).mean.shape == (0, *posterior.output_shape)


@pytest.mark.slow
@pytest.mark.parametrize("joint", [False, True])
def test_gradients_in_x_at_and_between_training_points(posterior, joint):
    def moments(x):
        p = posterior(x, joint=joint)
        return p.mean, p.covariance if joint else p.std

    x = torch.cat([X[:1], X_TEST[:2]]).requires_grad_()
    assert torch.autograd.gradcheck(moments, x)
    assert torch.autograd.gradgradcheck(moments, x, atol=1e-3)


def conditioned(prior, y, noise):
    """The log evidence of noisy values at the first points of a joint Gaussian, and the moments at the others."""
    k, mean, covariance = len(y), prior.mean, prior.covariance
    seen = covariance[:k, :k] + noise * torch.eye(k).double()
    gain = torch.linalg.solve(seen, covariance[:k, k:]).T
    evidence = torch.distributions.MultivariateNormal(mean[:k], seen).log_prob(y)
    return evidence, mean[k:] + gain @ (y - mean[:k]), covariance[k:, k:] - gain @ covariance[:k, k:]


def test_conditioning_is_bayes_rule_and_leaves_the_original(posterior):
    is_stack = isinstance(outputs_of(posterior)[0], Stack)
    if is_stack and posterior.output_shape:  # AutoGP warps the cosine, and the rule below is for Gaussians
        posterior = dkgp.AutoGPRegressor(max_iter=8).fit(X, torch.stack([Y, 3 - 10 * Y], 1)).posterior_
    x, y, query = X_TEST[:3], targets(posterior, 3), X_TEST[3:7]
    before = posterior(query).mean
    after = posterior.condition_on(x, y, noise_variance=0.02)(query, joint=True, latent=True)
    means, covariances = [], []
    for output, values in zip(getattr(posterior, "outputs", [posterior]), y.reshape(3, -1).T, strict=True):
        prior = output(X_TEST[:7], joint=True, latent=True)
        each = [conditioned(part, values, 0.02) for part in getattr(prior, "components", [prior])]
        evidence, mean, covariance = (torch.stack(parts) for parts in zip(*each, strict=True))
        weights = prior.weights if is_stack else evidence.softmax(0)  # stacking weights stay as they are
        means.append(weights @ mean)
        covariances.append(
            torch.tensordot(weights, covariance, 1) + (mean - means[-1]).T * weights @ (mean - means[-1])
        )
    assert_close(after.mean.reshape(4, -1), torch.stack(means, 1))
    assert_close(
        after.covariance, torch.diag_embed(torch.stack(covariances, -1)).transpose(1, 2).reshape_as(after.covariance)
    )
    assert torch.equal(posterior(query).mean, before)


@pytest.mark.slow
def test_batched_conditioning_matches_each_entry_through_several_steps(posterior):
    x1, y1 = X_TEST[:6].reshape(3, 2, 2), targets(posterior, 4, 3, 2)
    x2, y2 = X_TEST[6:7], targets(posterior, 1)
    x3, y3 = X_TEST[7:19].reshape(4, 3, 1, 2), targets(posterior, 5, 1, 1, 1)
    batched = posterior.condition_on(x1, y1).condition_on(x2, y2).condition_on(x3, y3)
    assert batched.batch_shape == (5, 4, 3)
    single = posterior.condition_on(torch.cat([x1[2], x2, x3[1, 2]]), torch.cat([y1[1, 2], y2, y3[4, 0, 0]]))
    got, expected = batched(X_TEST[20:24], joint=True), single(X_TEST[20:24], joint=True)
    assert_close(got.mean[4, 1, 2], expected.mean)
    assert_close(got.covariance[4, 1, 2], expected.covariance)
    assert_close(batched(X_TEST[20:24]).variance[4, 1, 2], expected.variance)
    assert batched.sample_paths(2)(X_TEST[:6]).shape == (2, 5, 4, 3, 6, *posterior.output_shape)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [(), (2,)])
def test_conditioning_is_differentiable(posterior, batch):
    check_look_ahead(posterior, batch, step=1e-6)


def check_look_ahead(posterior, batch, step):
    def look_ahead(x, y):
        p = posterior.condition_on(x, y)(X_TEST[10:12])
        return p.mean, p.variance

    x = X_TEST[: 2 * int(np.prod(batch))].reshape(*batch, 2, 2).clone().requires_grad_()
    assert torch.autograd.gradcheck(look_ahead, (x, targets(posterior, *batch, 2).requires_grad_()), eps=step)


@pytest.mark.slow
def test_sample_paths_are_fixed_functions_with_the_posteriors_law(posterior):
    paths = posterior.sample_paths(3000, torch.Generator().manual_seed(0))
    x = torch.cat([X[:2], X_TEST[:4], torch.tensor([[3.0, -2.0]])])
    values, exact = paths(x), posterior(x, joint=True, latent=True)
    assert_close(paths(x.flip(0)[None])[:, 0].flip(1), values)
    assert_close(*(posterior.sample_paths(30, torch.Generator().manual_seed(0))(x) for _ in range(2)))
    scale = exact.std.flatten()
    assert ((values.mean(0) - exact.mean).flatten() / scale).abs().max() < 0.08
    assert ((values.flatten(1).T.cov() - exact.covariance) / scale.outer(scale)).abs().max() < 0.15
    assert paths.error < 0.05
    assert torch.autograd.gradcheck(posterior.sample_paths(2, torch.Generator()), x[:3].requires_grad_(), atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p(torch.zeros(3, 5)), r"x has shape \(3, 5\).*\(\.\.\., m, 2\)"),
        (lambda p: p(torch.zeros(2)), "x has shape"),
        (lambda p: p(X).covariance, "joint=True"),
        (lambda p: p.condition_on(X[:3], Y[:2]), r"y has shape \(2,\)"),
        (lambda p: p.condition_on(X[:3], Y[:3, None]), r"y has shape \(3, 1\)"),
        (lambda p: p.condition_on(X[:6].view(2, 3, 2), Y[:9].view(3, 3)), "does not broadcast"),
        (lambda p: p.condition_on(X[:1], [np.nan]), "y contains NaN"),
        (lambda p: p.condition_on(X[:1] / 0, Y[:1]), "x contains infinity"),
        (lambda p: p.condition_on(X[:1], Y[:1], -1.0), "noise_variance must not be negative"),
        (lambda p: p.sample_paths(0), "n must be at least 1"),
    ],
)
def test_bad_arguments(fitted, call, message):
    with pytest.raises(ValueError, match=message):
        call(fitted.posterior_)
