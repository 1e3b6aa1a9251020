"""The deep kernel's hand-written losses and gradients against plain torch, and its held-out scores against the GP's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence
from torch.testing import assert_close

import dkgp
from dkgp import kernels
from dkgp.data import Dataset
from dkgp.data.replicates import PureError
from dkgp.families.deep_kernel.mixing import Mix
from dkgp.families.deep_kernel.selection import try_gaussian
from dkgp.gp.means import constant
from dkgp.likelihoods import Gaussian
from dkgp.models import DeepKernelGP, ExactGP
from dkgp.solvers import SGPR, FitContext, GPPrior
from dkgp.training.adamw import AdamW
from tests.problems import base, points, small_network

X, Y, X_TEST, Y_TEST = map(torch.tensor, base(rows=30))
WEIGHTS = 0.5 + X[:, 0]
KERNELS = [kernels.RBF(), kernels.Matern(1.5), None, kernels.RationalQuadratic()]


def shaken(kernel, n_inducing, seed):
    model = DeepKernelGP.for_data(small_network(), X, 7 * Y, kernel=kernel, n_inducing=n_inducing, n_rows=100)
    for i, parameter in enumerate(model.parameters()):
        parameter.data += 0.2 * points(1, parameter.numel(), seed + i).view_as(parameter)
    return model, model.likelihood.variance + 1e-6 * model.head.unit**2


def assert_same_loss(model, got, expected):
    assert_close(got, expected, atol=1e-6, rtol=1e-7)
    options = {"retain_graph": True, "materialize_grads": True}
    gradients = (torch.autograd.grad(loss, list(model.parameters()), **options) for loss in (got, expected))
    assert_close(*gradients, atol=1e-6, rtol=1e-5)


@given(kernel=st.sampled_from(KERNELS), known=st.booleans(), seed=st.integers(0, 1000))
def test_the_variational_loss_is_the_negative_bound(kernel, known, seed):
    model, noise = shaken(kernel, 6, seed)
    head, features = model.head, model.network(X)
    if known:
        noise = noise.detach()
    z = head.origin + head.spread * head.points
    own = head.kernel(z).to_dense()
    lower = torch.linalg.cholesky(own + 1e-3 * own.diagonal().mean() * torch.eye(6))
    phi, q = (
        torch.linalg.solve(lower, head.kernel(z, features).to_dense()),
        Normal(head.mean[0], (head.log_variance[0] / 2).exp()),
    )
    variance = head.kernel(features, diag=True) + (q.variance - 1) @ phi.square()
    fit = Normal(model.levels + q.mean @ phi, noise.sqrt()).log_prob(7 * Y) - variance / noise / 2
    expected = kl_divergence(q, Normal(0, 1)).sum() / 100 - (WEIGHTS * fit).mean()
    given = (noise - 1e-6 * head.unit**2).expand(30) if known else None
    assert_same_loss(model, model.loss(X, 7 * Y, WEIGHTS, given), expected)


@given(kernel=st.sampled_from(KERNELS), seed=st.integers(0, 1000))
def test_the_exact_loss_is_the_negative_evidence(kernel, seed):
    model, noise = shaken(kernel, None, seed)
    covariance = model.head.kernel(model.network(X)).to_dense() + noise * torch.eye(30)
    density = MultivariateNormal(model.levels.expand(30), covariance, validate_args=False)
    assert_same_loss(model, model.loss(X, 7 * Y), -density.log_prob(7 * Y) / 30)


@pytest.mark.parametrize("count", [None, 12])
@pytest.mark.parametrize("known", [False, True])
def test_a_trial_scores_the_posterior_that_it_leads_to(count, known):
    rows = Dataset(X, Y, WEIGHTS, 0.02 * WEIGHTS if known else None)
    held = Dataset(X_TEST, Y_TEST, torch.ones_like(Y_TEST), torch.full_like(Y_TEST, 0.03) if known else None)
    mix, mean = Mix(kernels.Matern(lengthscale=0.5), None, 1.0), constant(Y.mean())
    noise = Gaussian(0.03) if known else Gaussian(0.3, learned=True)
    trial = try_gaussian(mix, mix.deep, mean, noise, rows, held, count, 0, PureError(0.0, 0))
    gp = ExactGP(trial.mix.deep, mean, trial.state[0])
    posterior = (
        SGPR(inducing_points=trial.state[1])
        .condition(GPPrior(gp.kernel, gp.mean), gp.likelihood, rows, FitContext())
        .posterior
        if count
        else gp.posterior(*rows)
    )
    # With unequal noise, the two count what inducing points miss slightly differently.
    assert_close(trial.scores, posterior(X_TEST).log_prob(Y_TEST), atol=0.1 if count and known else 1e-6, rtol=0)


class Drifting(nn.Module):
    """Training pulls a weight from 0 to 10, while held-out rows want it at 2."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def loss(self, target):
        return (self.weight - target).square().mean()


def test_training_keeps_the_best_average_and_stops_early():
    model, held_out = Drifting(), (torch.full((4,), 2.0),)
    history = dkgp.train(model, torch.full((4,), 10.0), max_iter=5000, learning_rate=0.02, validation_data=held_out)
    assert (history.stopped, model.weight.item()) == ("early", pytest.approx(2, abs=0.15))
    assert len(history) < 600
    best = np.min([record.get("validation_loss", np.inf) for record in history])
    assert model.loss(*held_out).item() == pytest.approx(best)


def test_adamw_takes_torchs_steps_in_any_memory_layout():
    def module():
        weights = points(6, 24).reshape(2, 3, 4, 6)
        layouts = weights.clone(), weights.to(memory_format=torch.channels_last), weights[..., ::2], weights.float()
        return nn.ParameterList([*layouts, torch.ones(2)])  # the last one gets no gradient

    ours, theirs = module(), module()
    ours.parameter_groups = lambda: [{"params": ours.parameters(), "weight_decay": 0.3, "pace": 2}]
    mine, reference = AdamW(ours), torch.optim.AdamW(theirs.parameters(), 0.1, weight_decay=0.3)
    for _ in range(5):
        mine.zero_grad(), reference.zero_grad()
        sum(weight.sin().sum() for weight in (*list(ours)[:4], *list(theirs)[:4])).backward()
        mine.step(0.05), reference.step()
    assert_close(list(ours), list(theirs))


@pytest.mark.slow
def test_soap_steps_are_not_slowed_by_correlated_inputs():
    x = points(200, 8) * torch.logspace(0, -2, 8) @ torch.linalg.qr(points(8, 8, seed=1))[0]
    y, losses = x @ torch.linalg.pinv(x) @ points(200, 3, seed=2) / 30, {}

    class Regression(nn.Linear):
        def loss(self, x, y):
            return (self(x) - y).square().mean()

    for rotate in False, True:
        model = Regression(8, 3, bias=False, dtype=torch.float64)
        model.weight.data.zero_()
        model.parameter_groups = lambda m=model, r=rotate: [{"params": m.parameters(), "rotate": r}]
        losses[rotate] = dkgp.train(model, (x, y), batch_size=20, max_iter=1000, learning_rate=0.005).loss[-1]
    assert losses[True] < losses[False] / 100


def test_pure_error_is_the_pooled_variance_and_only_resists_less_noise():
    x, y = torch.tensor([0.0, 0, 0, 1, 1, 2]).double()[:, None], torch.tensor([1.0, 2, 3, 0, 4, 9]).double()
    repeats = PureError.of(Dataset(x, y, torch.ones_like(y), None))
    assert repeats == (pytest.approx((2 + 8) / 3), 3)
    noises = torch.tensor([1.0, 10 / 3, 50.0], dtype=torch.float64)
    loss = (10 / noises + 3 * noises.log()) / 2
    torch.testing.assert_close(repeats.penalty(noises), torch.tensor([loss[0] - loss[1], 0, 0]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")
def test_the_noise_is_no_smaller_than_repeats_show():
    def noise(seed):
        torch.manual_seed(seed)
        codes = torch.randint(10, (60, 2))
        y = codes[:, 0] / 2 + 0.3 * torch.randn(60)
        network = torch.nn.Sequential(torch.nn.Embedding(10, 16), torch.nn.Flatten())
        return dkgp.DeepKernelRegressor(network, max_iter=5, random_state=seed).fit(codes, y).noise_variance_

    assert min(map(noise, range(12))) > 0.15**2
