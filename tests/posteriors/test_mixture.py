"""A mixture of any posteriors, against closed forms, SciPy and Monte Carlo."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch.testing import assert_close

import dkgp
from dkgp.exceptions import AccuracyWarning
from dkgp.posteriors import Mixture
from tests.problems import base, dense_gp

X, Y, X_TEST, Y_TEST = (torch.tensor(part) for part in base(rows=30))
Y, Y_TEST = Y + 3, Y_TEST + 3
PAIR, PAIR_TEST = (torch.stack([y, 10 + 5 * y.cos()], 1) for y in (Y, Y_TEST))
THIRDS, COUNTS = torch.bucketize(Y, torch.tensor([2.7, 3.7])), (3 * Y).round()
QUERY = torch.cat([X_TEST[-2:], torch.tensor([[1.2, -0.1]])])
SCALES, NOISES, PRIOR = (0.25, 0.35, 0.5), (0.1, 0.05, 0.2), np.array([0.5, 0.3, 0.2])

gp, few = partial(dkgp.GPRegressor, hyperparameters="point", max_iter=5), {"max_iter": 4, "n_inducing": 10}
MODELS = {
    "exact": (gp, Y),
    "averaged": (partial(gp, hyperparameters="averaged"), Y),
    "iterative": (partial(gp, inference="iterative", max_iter=1), Y),
    "warped": (partial(gp, warp="log"), Y),
    "student": (partial(gp, likelihood="student_t", **few), Y),
    "process": (partial(dkgp.DeepKernelProcessRegressor, n_draws=3, n_samples=2, **few), Y),
    "deep": (partial(dkgp.DeepKernelRegressor, max_iter=4), Y),
    "laplace": (partial(dkgp.LaplaceRegressor, max_iter=10), Y),
    "independent": (gp, PAIR),
    "correlated": (partial(gp, correlated_outputs=True), PAIR),
    "correlated RBF": (partial(gp, dkgp.kernels.RBF(), correlated_outputs=True), PAIR),
    "warped pair": (partial(gp, warp="log"), PAIR),
    "poisson": (partial(gp, likelihood="poisson", **few), COUNTS),
    "poisson RBF": (partial(gp, dkgp.kernels.RBF(), likelihood="poisson", **few), COUNTS),
    "classes": (partial(dkgp.GPClassifier, **few), THIRDS),
    "laplace classes": (partial(dkgp.LaplaceClassifier, max_iter=10), THIRDS),
    "process classes": (partial(dkgp.DeepKernelProcessClassifier, n_draws=3, n_samples=2, **few), THIRDS),
    "two classes": (partial(dkgp.GPClassifier, **few), THIRDS > 0),
}
NUMBERS = "exact", "averaged", "warped", "student", "process", "deep", "laplace"
OUTPUTS = "independent", "correlated", "warped pair"
CLASSES = "classes", "laplace classes", "process classes"


@cache
def member(name):
    make, y = MODELS[name]
    return make(random_state=0).fit(X, y.numpy()).posterior_


def mixed(*names, update="fixed"):
    return Mixture([member(name) for name in names], range(1, 1 + len(names)), update)


def seeded():
    return torch.Generator().manual_seed(0)


def rbf_mixture(update):
    """Exact GPs with known hyperparameters, whose posteriors `dense` works out independently."""
    models = (
        dkgp.GPRegressor(
            dkgp.kernels.RBF(lengthscale=scale, variance=1.0), noise_variance=noise, mean="zero", optimize=False
        )
        for scale, noise in zip(SCALES, NOISES, strict=True)
    )
    return Mixture([model.fit(X, Y).posterior_ for model in models], 10 * PRIOR, update)


def dense(added=0, noise=None, repeats=1):
    """Each of those GPs' latent mean, covariance and log evidence, once it has seen some test rows too."""
    x, y = (np.concatenate([old, *[new[:added]] * repeats]) for old, new in ((X, X_TEST), (Y, Y_TEST)))
    each = []
    for scale, own in zip(SCALES, NOISES, strict=True):

        def kernel(a, b, scale=scale):
            return np.exp(-((a[:, None] - b) ** 2).sum(-1) / (2 * scale**2))

        noises = np.where(np.arange(len(x)) < len(X), own, noise or own)
        each.append(dense_gp(kernel, x, y, noises, QUERY.numpy()))
    return [np.array(part) for part in zip(*each, strict=True)]


def moments(weights, means, covariances):
    mean = weights @ means
    return mean, np.tensordot(weights, covariances + means[:, :, None] * means[:, None], 1) - np.outer(mean, mean)


def test_gaussian_members_give_the_closed_forms():
    mixture, (means, covariances, _), y = rbf_mixture("fixed"), dense(), Y_TEST[-3:]
    noisy = covariances + np.multiply.outer(NOISES, np.eye(3))
    for latent, within in (True, covariances), (False, noisy):
        alone, joint = mixture(QUERY, latent=latent), mixture(QUERY, joint=True, latent=latent)
        mean, covariance = moments(PRIOR, means, within)
        law = stats.norm(means, np.sqrt(within.diagonal(axis1=1, axis2=2)))
        np.testing.assert_allclose(mixture.mean(QUERY), mean)
        np.testing.assert_allclose(joint.covariance, covariance, atol=1e-9)
        np.testing.assert_allclose(alone.variance, covariance.diagonal())
        np.testing.assert_allclose(alone.epistemic_variance, moments(PRIOR, means, covariances)[1].diagonal())
        np.testing.assert_allclose(alone.log_prob(y), special.logsumexp(law.logpdf(y), 0, PRIOR[:, None]))
        np.testing.assert_allclose(alone.cdf(y), PRIOR @ law.cdf(y), atol=1e-12)
        np.testing.assert_allclose(PRIOR @ law.cdf(alone.quantile(0.03)), 0.03)
        each = [stats.multivariate_normal(*pair).logpdf(y) for pair in zip(means, within, strict=True)]
        np.testing.assert_allclose(joint.log_prob(y), special.logsumexp(each, b=PRIOR))


@pytest.mark.parametrize("update", ["fixed", "bayes", "tempered"])
@pytest.mark.parametrize(("added", "noise", "repeats"), [(5, None, 1), (5, 0.3, 1), (3, None, 2), (300, None, 1)])
def test_conditioning_gives_the_closed_forms(update, added, noise, repeats):
    before, (means, covariances, evidence) = rbf_mixture(update), dense(added, noise, repeats)
    after = before.condition_on(X_TEST[:added], Y_TEST[:added], noise, weights=[repeats] * added)
    logs = (evidence - dense()[2]) * (update != "fixed")
    if update == "tempered" and added > 8:
        logs *= min(8 / added, 1.5 / logs.std())
    weights = special.softmax(np.log(PRIOR) + logs)
    np.testing.assert_allclose(after.weights, weights, rtol=1e-5)
    found, (mean, covariance) = after(QUERY, joint=True, latent=True), moments(weights, means, covariances)
    np.testing.assert_allclose(found.mean, mean, rtol=1e-6)
    np.testing.assert_allclose(found.covariance, covariance, atol=1e-6)
    np.testing.assert_allclose(before.weights, PRIOR)


@pytest.mark.parametrize("names", [("exact", "averaged", "warped", "process", "deep", "laplace"), OUTPUTS[:2]])
def test_bayes_rule_uses_the_joint_density_of_any_member(names):
    mixture, x = mixed(*names, update="bayes"), X_TEST[0] + X_TEST[1:5] / 10
    y = mixture.mean(x) + 0.1
    evidence = torch.stack([one(x, joint=True).log_prob(y) for one in mixture.members])
    expected = (mixture.weights.log() + evidence).log_softmax(0)
    assert_close(mixture.condition_on(x, y).weights.log(), expected, atol=1e-5, rtol=1e-5)


def test_unobserved_outputs_are_left_out_of_the_evidence():
    mixture, y = mixed("correlated", "correlated RBF", update="bayes"), PAIR_TEST[:3].clone()
    y[0, 1] = y[2, 0] = torch.nan
    seen, joints = ~y.isnan().flatten(), [one(X_TEST[:3], joint=True) for one in mixture.members]
    laws = [stats.multivariate_normal(p.mean.flatten()[seen], p.covariance[seen][:, seen]) for p in joints]
    expected = special.softmax(np.log([1, 2]) + [law.logpdf(y.flatten()[seen]) for law in laws])
    np.testing.assert_allclose(mixture.condition_on(X_TEST[:3], y).weights, expected, rtol=1e-5)
    with pytest.raises(ValueError, match="y contains NaN"):
        mixed(*OUTPUTS).condition_on(X_TEST[:3], y)


@pytest.mark.parametrize("names", [NUMBERS, OUTPUTS, ("poisson", "poisson RBF"), ("poisson", "exact")], ids=str)
def test_draws_of_different_kinds_follow_the_predictive(names):
    alone, joint = (mixed(*names)(QUERY, joint=joint) for joint in (False, True))
    scale = alone.std.flatten()
    for dist in alone, joint:
        draws = dist.sample(40_000, seeded())
        assert ((draws.mean(0) - alone.mean) / alone.std).abs().max() < 0.025
        for level in 0.1, 0.7:
            quantile = alone.quantile(level)
            assert_close((draws <= quantile).double().mean(0), alone.cdf(quantile), atol=0.01, rtol=0)
            assert (alone.cdf(quantile - 1e-6) < level).all()
            assert (alone.cdf(quantile) >= level).all()
    assert ((draws.flatten(1).T.cov() - joint.covariance) / scale.outer(scale)).abs().max() < 0.08


def test_the_density_of_different_kinds_integrates_to_the_cdf():
    dist, grid = mixed(*NUMBERS)(QUERY), torch.linspace(-1, 7, 2001).double()[:, None]
    area = integrate.simpson(dist.log_prob(grid).exp(), x=grid[:, 0], axis=0)
    np.testing.assert_allclose(area, dist.cdf(7.0) - dist.cdf(-1.0), rtol=1e-6)
    counts = mixed("poisson", "poisson RBF")(QUERY)
    assert_close(counts.log_prob(torch.arange(10.0)[:, None]).exp().sum(0), counts.cdf(9), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("names", [("exact", "warped", "process", "laplace"), OUTPUTS], ids=str)
def test_paths_and_reparameterised_draws_have_the_latent_law(names):
    mixture = mixed(*names)
    exact, paths = mixture(QUERY, joint=True, latent=True), mixture.sample_paths(3000, seeded())
    normal, scale = torch.randn(3000, *exact.mean.shape, generator=seeded()).double(), exact.std.flatten()
    for draws in paths(QUERY), exact.from_normal(normal):
        assert ((draws.mean(0) - exact.mean) / exact.std).abs().max() < 0.08
        assert ((draws.flatten(1).T.cov() - exact.covariance) / scale.outer(scale)).abs().max() < 0.2
    assert_close(paths(QUERY.flip(0)[None])[:, 0].flip(1), paths(QUERY))


def test_classifiers_mix_their_probabilities():
    mixture = mixed(*CLASSES, update="bayes")
    dist, each = mixture(QUERY), torch.stack([one(QUERY).probs for one in mixture.members], -1)
    assert_close(dist.probs, each @ mixture.weights)
    assert_close(mixture.mean(QUERY), dist.probs)
    shares = torch.nn.functional.one_hot(dist.sample(20_000, seeded())).double().mean(0)
    assert_close(shares, dist.probs, atol=0.015, rtol=0)
    aleatoric = np.array([dkgp.metrics.uncertainty(part).noise for part in dist.components])
    expected = stats.entropy(dist.probs, axis=1) - mixture.weights.numpy() @ aleatoric
    np.testing.assert_allclose(dist.mutual_information, expected)
    updated = each[0, 2] * mixture.weights
    assert_close(mixture.condition_on(QUERY[:1], [2]).weights, updated / updated.sum())
    joint = mixture(QUERY, joint=True)
    probs, labels = joint.sample_probs(20_000, seeded()), joint.sample(20_000, seeded())
    agree = (labels[:, 0] == labels[:, 2]).double().mean()
    assert_close(agree, (probs[:, 0] * probs[:, 2]).sum(1).mean(), atol=0.02, rtol=0)
    assert mixture(QUERY, latent=True).mean.shape == mixture.sample_paths(2, seeded())(QUERY).shape[1:] == (3, 3)


@pytest.mark.slow
@pytest.mark.parametrize("update", ["fixed", "bayes"])
@pytest.mark.parametrize("names", [NUMBERS, OUTPUTS, CLASSES], ids=["numbers", "outputs", "classes"])
def test_batches_match_their_entries(names, update):
    mixture, x = mixed(*names, update=update), X_TEST[:6].reshape(3, 2, 2)
    y = mixture(x).sample(4, seeded())
    y = y if names == CLASSES else y.clamp_min(0.1)
    batched, single = mixture.condition_on(x, y), mixture.condition_on(x[2], y[1, 2])
    assert batched.batch_shape == (4, 3)
    query = QUERY.expand(5, 1, 1, 3, 2)
    found, expected = batched(query), single(QUERY)
    assert_close(found.mean[4, 1, 2], expected.mean)
    assert_close(batched.mean(query), found.mean)
    assert_close(found.variance[4, 1, 2], expected.variance)
    assert_close(found.log_prob(y[0, 0, [0, 1, 1]])[4, 1, 2], expected.log_prob(y[0, 0, [0, 1, 1]]))
    assert found.sample(2, seeded()).shape == (2, 5, 4, 3, 3, *mixture.output_shape)
    assert batched.sample_paths(2, seeded())(query).shape == (2, *found.mean.shape)


@pytest.mark.slow
def test_each_entry_of_a_batch_draws_by_its_own_weights():
    mixture = rbf_mixture("bayes").condition_on(QUERY[2:], [[0.0], [9.0]], noise_variance=[[0.1], [0.2]])
    assert (mixture.weights[0] - mixture.weights[1]).abs().max() > 0.3
    far = torch.tensor([[[[1.5, -0.3]]]]).expand(3, 1, 1, 2)
    exact = mixture(far, latent=True)
    for draws in mixture.sample_paths(3000, seeded())(far), exact.sample(3000, seeded()):
        assert ((draws.mean(0) - exact.mean) / exact.std).abs().max() < 0.08


@pytest.mark.slow
def test_gradients_in_x_and_through_conditioning():
    mixture = mixed("exact", "warped", "student", "process", update="bayes")

    def predictions(x):
        p, levels = (
            mixture(x),
            torch.tensor([[1e-9], [0.4]], dtype=torch.float64),
        )  # the first is below the warp's range
        return p.mean, p.std, p.log_prob(2.0), p.quantile(levels), mixture(x, joint=True).covariance

    def look_ahead(x, y):
        return mixture.condition_on(x, y)(QUERY).mean

    check = partial(torch.autograd.gradcheck, fast_mode=True, atol=1e-4)
    assert check(predictions, QUERY.clone().requires_grad_())
    assert check(look_ahead, (X_TEST[:2].clone().requires_grad_(), Y_TEST[:2].clone().requires_grad_()))


def test_botorch_takes_it():
    from botorch.acquisition import qExpectedImprovement
    from botorch.exceptions import NumericsWarning
    from botorch.sampling import SobolQMCNormalSampler

    mixture, x = mixed("exact", "warped", "process", update="bayes"), QUERY[None].clone().requires_grad_()
    model, sampler = dkgp.bo.as_botorch(mixture), SobolQMCNormalSampler(torch.Size([2**15]), seed=0)
    with pytest.warns(NumericsWarning):
        gain = qExpectedImprovement(model, 3.0, sampler)(x)
    draws = mixture(QUERY, joint=True, latent=True).sample(1_000_000, seeded())
    assert gain.item() == pytest.approx((draws.amax(1) - 3).clamp_min(0).mean().item(), rel=0.02)
    assert torch.autograd.grad(gain, x)[0].isfinite().all()
    assert model.fantasize(x, SobolQMCNormalSampler(torch.Size([4]), seed=0)).batch_shape == (4, 1)


def test_mixtures_nest_and_a_member_of_weight_zero_has_no_say():
    inner = mixed("exact", "warped")
    nested = Mixture([inner, member("iterative"), member("student")], [3, 3, 0], "bayes")(QUERY)
    flat = mixed("exact", "warped", "iterative")(QUERY)
    for ask in lambda p: p.variance, lambda p: p.log_prob(3.0), lambda p: p.quantile(0.2):
        assert_close(ask(nested), ask(flat))
    assert inner(QUERY[:0]).sample(2).shape == (2, 0)


def test_one_of_several_outputs_may_be_a_mixture():
    both = dkgp.posteriors.IndependentOutputs([member("exact"), second := mixed("warped", "student")])
    assert_close(both(QUERY).quantile(0.01)[:, 1], second(QUERY).quantile(0.01))


def test_it_can_be_calibrated_and_warns_for_a_conformal_member():
    conformal = dkgp.posteriors.Conformal.fit(mixed("exact", "warped"), X_TEST[:99], Y_TEST[:99])
    assert dkgp.metrics.coverage(conformal(X_TEST[:99]), Y_TEST[:99], 0.8) == pytest.approx(80 / 99, abs=0.011)
    with pytest.warns(AccuracyWarning, match="conformal"):
        Mixture([conformal], [1]).condition_on(X[:1], Y[:1])


@pytest.mark.slow
@pytest.mark.parametrize(("names", "update"), [(NUMBERS, "tempered"), (OUTPUTS, "fixed"), (CLASSES, "bayes")], ids=str)
def test_saving_keeps_the_predictions_and_the_rule(names, update, tmp_path):
    y = MODELS[names[0]][1]
    mixture = mixed(*names, update=update).condition_on(X[:6], y[:6])
    dkgp.save(mixture, tmp_path / "mixture")
    before, after = (one.condition_on(X[6:10], y[6:10]) for one in (mixture, dkgp.load(tmp_path / "mixture")))
    assert_close(after.weights, before.weights)
    assert_close(after(QUERY).variance, before(QUERY).variance)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Mixture([], []), TypeError, "one or more Posteriors"),
        (lambda: Mixture([gp()], [1]), TypeError, "posterior_"),
        (lambda: mixed("exact", "independent"), ValueError, "share their shapes"),
        (lambda: mixed("exact", "classes"), ValueError, "share their shapes"),
        (lambda: mixed("two classes", "classes"), ValueError, "and classes"),
        (lambda: mixed("exact", update="stacked"), ValueError, "update"),
        (lambda: Mixture([member("exact")], [1, 1]), ValueError, "weights must be 1 finite"),
        (lambda: Mixture([member("exact")] * 2, [-1, 2]), ValueError, "weights must be"),
        (lambda: Mixture([member("exact")] * 2, [0, 0]), ValueError, "weights must be"),
        (lambda: Mixture([member("exact")] * 2, [1, np.nan]), ValueError, "weights must be"),
        (lambda: mixed("poisson", "exact")(QUERY, latent=True), ValueError, "latent functions differ"),
        (lambda: mixed("poisson", "exact").sample_paths(1), ValueError, "latent functions differ"),
        (lambda: mixed("poisson", "exact")(QUERY).log_prob(1.0), ValueError, "has no density"),
        (lambda: mixed("poisson", "exact", update="bayes"), ValueError, "update='fixed'"),
        (lambda: mixed("exact", "student")(QUERY, joint=True).log_prob(1.0), ValueError, "joint density"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
