"""`linearize` against dense Jacobians from autograd, Bayesian linear regression and Monte Carlo."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import dkgp
from dkgp._state import seeded
from dkgp.exceptions import AccuracyWarning, ModelFileError, TooLargeError
from dkgp.models.laplace.heads import ClassHead
from tests.kernels.test_empirical import NETWORKS
from tests.problems import points, small_network

STRUCTURES = ["full", "kron", "diag", "lowrank", "functional"]
X, QUERY, Y, LABELS = points(12, 2), points(4, 2, 1), points(12, 3, 2), torch.arange(12) % 3
FIXED = {"prior_precision": 2.0, "noise_variance": 0.3}


def jacobian(network, x, names=None):
    """`(n · c, weights)`."""
    network = copy.deepcopy(network).eval()
    weights = [weight for name, weight in network.named_parameters() if names is None or name in names]
    outputs = network(x).flatten()
    rows = (torch.autograd.grad(f, weights, retain_graph=True, materialize_grads=True) for f in outputs)
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def dense_covariance(j, query, noise=0.3, precision=2.0, diagonal=False):
    curvature = j.T @ (j / noise)
    curvature = curvature.diag().diag() if diagonal else curvature
    return query @ torch.linalg.solve(curvature + precision * torch.eye(len(curvature)).double(), query.T)


def covariance(post, x):
    joint = post(x, joint=True, latent=True)
    assert_close(joint.variance, post(x, latent=True).variance)
    return joint.covariance


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["full", "functional", "diag", "kron"])
@pytest.mark.parametrize("name", NETWORKS)
def test_any_module(name, structure):
    network, shape, _ = NETWORKS[name]
    network, x = copy.deepcopy(network).double().train(), points(7, np.prod(shape)).view(7, *shape)
    outputs = copy.deepcopy(network).eval()(x).detach().reshape(7, -1)
    post = dkgp.linearize(network, (x[:5], outputs[:5] + 1), structure=structure, **FIXED)
    assert_close(post(x).mean.reshape(7, -1), outputs)
    got, j = covariance(post, x[5:]), (jacobian(network, x[:5]), jacobian(network, x[5:]))
    if structure == "kron":  # between the prior's and nothing
        assert (got.diagonal() < j[1].square().sum(1) / 2).all()
        assert torch.linalg.eigvalsh(got)[0] > -1e-10
    else:
        assert_close(got, dense_covariance(*j, diagonal=structure == "diag"))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    st.integers(1, 9), st.integers(1, 4), st.sampled_from(["full", "functional", "lowrank", "kron"]), st.floats(0.01, 9)
)
def test_a_linear_network_is_bayesian_linear_regression(rows, columns, structure, precision):
    x, y, query = points(rows, columns), points(rows, 1, 1)[:, 0], points(3, columns, 2)
    network = nn.Linear(columns, 1, bias=False).double()
    network.weight.data = torch.linalg.solve(x.T @ x + 0.3 * precision * torch.eye(columns).double(), x.T @ y)[None]
    post = dkgp.linearize(network, (x, y), structure=structure, prior_precision=precision, noise_variance=0.3)
    prior = x @ x.T / precision + 0.3 * torch.eye(rows).double()
    assert_close(post.log_marginal_likelihood, torch.distributions.MultivariateNormal(0 * y, prior).log_prob(y))
    assert_close(covariance(post, query), dense_covariance(x, query, precision=precision))
    more = post.condition_on(query, query[:, 0])
    both, targets = torch.cat([x, query]), torch.cat([y, query[:, 0]])
    weights = torch.linalg.solve(both.T @ both + 0.3 * precision * torch.eye(columns).double(), both.T @ targets)
    assert_close(more(x).mean, x @ weights)


def test_kronecker_factors_of_a_linear_layer_on_sequences():
    network, x = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Flatten()).double(), points(20, 2).view(5, 4, 2)
    post = dkgp.linearize(network, (x, network(x).detach()), **FIXED)
    assert_close(covariance(post, x[:2]), dense_covariance(jacobian(network, x), jacobian(network, x[:2])))
    assert post.weight_names == ["0.weight"]


@pytest.mark.parametrize("option", [{"structure": "lowrank", "rank": 6}, {"structure": "functional", "n_inducing": 2}])
def test_a_subspace_says_what_it_misses(option):
    exact = dkgp.linearize(small_network(), (X, Y), structure="full", **FIXED)
    rough = dkgp.linearize(small_network(), (X, Y), **option, **FIXED)
    assert 0.5 < rough.curvature_share < 1 == exact.curvature_share
    assert rough.log_marginal_likelihood > exact.log_marginal_likelihood
    if option["structure"] == "lowrank":
        assert torch.linalg.eigvalsh(covariance(rough, QUERY) - covariance(exact, QUERY))[0] > -1e-10
        values = torch.linalg.svdvals(jacobian(small_network(), X)).square()
        assert rough.curvature_share == pytest.approx((values[:6].sum() / values.sum()).item(), rel=0.01)
    with pytest.warns(AccuracyWarning, match="too wide. Raise"):
        dkgp.linearize(small_network(), (X, Y), **option, prior_precision=1.0, noise_variance=1e-4)


def test_inducing_points_project_the_curvature():
    with pytest.warns(AccuracyWarning, match="keeps 61"):
        post = dkgp.linearize(small_network(), (X, Y), structure="functional", inducing_points=QUERY[:2], **FIXED)
    span = jacobian(small_network(), QUERY[:2])
    projected = jacobian(small_network(), X) @ torch.linalg.pinv(span) @ span
    assert_close(covariance(post, QUERY), dense_covariance(projected, jacobian(small_network(), QUERY)))


@pytest.mark.slow
@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("per_tensor", [False, True])
def test_tuning_reaches_the_evidences_maximum(structure, per_tensor):
    y = small_network()(X).detach() + 0.1 * Y
    post = dkgp.linearize(
        small_network(), (X, y), structure=structure, prior_precision="per_tensor" if per_tensor else None
    )
    assert post.prior_precision.shape == ((4,) if per_tensor else ())
    start = np.append(post.prior_precision.log(), post.noise_variance.mean().log())
    found = minimize(lambda logs: -post.evidence(np.exp(logs[:-1]), np.exp(logs[-1])).item(), start + 1)
    assert post.log_marginal_likelihood.item() == pytest.approx(-found.fun, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("structure", STRUCTURES)
def test_the_evidence_is_differentiable(structure):
    def evidence(precision, noise):
        return dkgp.linearize(
            small_network(), (X, Y), "gaussian", "all", structure, precision, noise
        ).log_marginal_likelihood

    given = torch.tensor([1.0, 2, 3, 4]).double().requires_grad_(), torch.tensor(0.3).double().requires_grad_()
    assert torch.autograd.gradcheck(evidence, given)
    post = dkgp.linearize(small_network(), (X, Y), structure=structure)
    assert_close(post.evidence(*given), evidence(*given))
    assert torch.autograd.gradcheck(post.evidence, given)


def test_outputs_of_different_sizes_get_their_own_noise():
    x, sizes = points(200, 2), torch.tensor([0.01, 0.1, 1]).double()
    post = dkgp.linearize(small_network(), (x, small_network()(x).detach() + sizes * points(200, 3, 1)))
    assert_close(post.noise_variance.sqrt(), sizes, rtol=0.2, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("structure", STRUCTURES)
def test_paths_and_conditioning_follow_the_joint_law(structure):
    post = dkgp.linearize(small_network(), (X, Y), structure=structure, **FIXED)
    after, prior = post.condition_on(QUERY[:2], Y[:2]), post(QUERY, joint=True, latent=True)
    gain = torch.linalg.solve(prior.covariance[:6, :6] + 0.3 * torch.eye(6), prior.covariance[:6]).T
    assert_close(after(QUERY).mean.flatten(), prior.mean.flatten() + gain @ (Y[:2] - prior.mean[:2]).flatten())
    assert_close(covariance(after, QUERY), prior.covariance - gain @ prior.covariance[:6])
    for one in post, after:
        values, law = one.sample_paths(8000, torch.Generator().manual_seed(0))(QUERY), one(QUERY, True, True)
        scale = law.std.flatten()
        assert ((values.mean(0) - law.mean).flatten() / scale).abs().max() < 0.05
        assert ((values.flatten(1).T.cov() - law.covariance) / scale.outer(scale)).abs().max() < 0.06
    assert torch.autograd.gradcheck(lambda x: post(x).std, QUERY[:2].clone().requires_grad_())


@pytest.mark.parametrize(("likelihood", "outputs"), [("categorical", 3), ("bernoulli", 1)])
def test_sampled_probabilities_match_monte_carlo(likelihood, outputs):
    data = X, LABELS % max(2, outputs)
    post = dkgp.linearize(small_network(2, outputs), data, likelihood, prior_precision=0.2, link="sample")
    for one in post, post.condition_on(QUERY[:2], [1, 0]):
        logits = one(QUERY, joint=True, latent=True).sample(100_000, torch.Generator().manual_seed(0))
        logits = logits if outputs > 1 else torch.stack([0 * logits, logits], -1)
        assert_close(one(QUERY).probs, logits.softmax(-1).mean(0), atol=0.006, rtol=0)
    assert_close(
        post(QUERY).sample(20_000, torch.Generator().manual_seed(0)).eq(1).double().mean(0),
        post(QUERY).probs[:, 1],
        atol=0.015,
        rtol=0,
    )


def test_bernoulli_has_the_logistic_curvature():
    network, labels = small_network(2, 1), (LABELS % 2).double()
    post, logits = dkgp.linearize(network, (X, labels), "bernoulli", structure="full", prior_precision=2.0), network(X)
    noise = 1 / (logits.sigmoid() * (-logits).sigmoid()).detach()
    assert_close(covariance(post, QUERY), dense_covariance(jacobian(network, X), jacobian(network, QUERY), noise))
    assert_close(
        post.log_likelihood, torch.distributions.Bernoulli(logits=logits[:, 0]).log_prob(labels).sum().detach()
    )


def test_new_labels_move_the_logits_to_their_mode():
    post = dkgp.linearize(small_network(), (X, LABELS), "categorical", prior_precision=0.05)
    prior, labels = post(QUERY, joint=True, latent=True), torch.tensor([2, 2, 0, 1])
    after = post.condition_on(QUERY, labels)(QUERY, joint=True, latent=True)
    probs = after.mean.softmax(1)
    assert_close(
        (after.mean - prior.mean).flatten(),
        prior.covariance @ (torch.eye(3)[labels] - probs).flatten(),
        atol=1e-5,
        rtol=0,
    )
    hessian = torch.block_diag(*(p.diag() - p.outer(p) for p in probs))
    assert_close(after.covariance, (prior.covariance.inverse() + hessian).inverse())


def test_random_directions_are_unbiased():
    x, network = points(3000, 2), small_network()
    exact, rough = (
        dkgp.linearize(network, (x, torch.arange(3000) % 3), "categorical", prior_precision=1.0, n_directions=count)
        for count in (None, 1)
    )
    assert 0 < (rough(QUERY, latent=True).std / exact(QUERY, latent=True).std - 1).abs().max() < 0.03


class Text(nn.Module):
    """As Hugging Face models are called. Its head is made first."""

    def __init__(self, words=9):
        super().__init__()
        self.head, self.embedding, self.mix = nn.Linear(4, 3), nn.Embedding(words, 4), nn.Linear(4, 4)

    def forward(self, input_ids, attention_mask):
        states = self.mix(self.embedding(input_ids)).tanh() * attention_mask[..., None]
        return OrderedDict(logits=self.head(states.sum(1)))


def sentences(count, length):
    ids = torch.randint(9, (count, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": ids, "attention_mask": (ids > 1).long(), "labels": ids[:, 0] % 3}


@pytest.mark.slow
@pytest.mark.parametrize("structure", STRUCTURES)
def test_dicts_of_sequences_of_any_length(structure, tmp_path):
    with seeded(0):
        network = Text().double()
    batches, query = [sentences(5, 3), sentences(4, 6)], sentences(2, 4)
    post = dkgp.linearize(network, batches, "categorical", structure=structure, prior_precision=1.0)
    assert_close(post(query, latent=True).mean, network(query["input_ids"], query["attention_mask"])["logits"].detach())
    if structure != "kron":
        padded = {
            key: torch.cat([nn.functional.pad(batches[0][key], (0, 3)), batches[1][key]]) for key in list(query)[:2]
        }
        labels, other = torch.cat([b["labels"] for b in batches]), "diag" if structure == "diag" else "full"
        whole = dkgp.linearize(network, (padded, labels), "categorical", structure=other, prior_precision=1.0)
        assert_close(covariance(post, query), covariance(whole, query))
    post = post.condition_on(query, query["labels"])
    with pytest.warns(UserWarning, match=r"network=Text\("):
        dkgp.save(post, tmp_path / "text.dkgp")
    assert_close(dkgp.load(tmp_path / "text.dkgp", network=Text())(batches[0]).probs, post(batches[0]).probs)
    with pytest.raises(ValueError, match="dict of tensors with the keys 'input_ids'"):
        post(query["input_ids"])


def test_which_weights_are_random():
    def names(network, weights="all"):
        return dkgp.linearize(network, sentences(4, 3), "categorical", weights, prior_precision=1.0).weight_names

    network = Text()
    assert names(network, "last_layer") == names(network, ["head"]) == ["head.weight", "head.bias"]
    assert names(network, ["mix.bias", "head.weight"]) == ["head.weight", "mix.bias"]
    network.mix.requires_grad_(False)
    assert names(network) == ["head.weight", "head.bias", "embedding.weight"]
    with pytest.raises(ValueError, match="all frozen"):
        names(network, ["mix"])
    assert len(names(network.requires_grad_(False))) == 5
    with pytest.warns(AccuracyWarning, match="'embedding.weight'.*skipped"):
        assert "embedding.weight" not in names(Text(70_000))


def test_row_20_somebodys_own_network():
    layers = nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.ReLU(True), nn.Linear(5, 1), nn.Flatten(0)
    network, x = nn.Sequential(*layers).train(), X.float()
    network[0].requires_grad_(False), network[4].register_forward_hook(lambda _, __, output: 2 * output)
    network(x).sum().backward()

    def state():
        parts = [(m.training, dict(m._forward_hooks), dict(m._backward_hooks)) for m in network.modules()]
        grads = [(p.requires_grad, p.grad is None or p.grad.tolist()) for p in network.parameters()]
        return parts, grads, [t.tolist() for t in network.state_dict().values()], torch.get_rng_state().tolist()

    before, loader = state(), DataLoader(TensorDataset(x, Y[:, 0]), batch_size=5, shuffle=True)
    first = dkgp.linearize(network, loader)(x)
    with torch.inference_mode():
        post = dkgp.linearize(network, loader)
        assert torch.equal(post(x).std, first.std)
    assert state() == before
    assert not first.std.requires_grad
    assert_close(first.mean.float(), network.eval()(x).detach())
    network[4].weight.data.zero_()
    assert torch.equal(post(x).mean, first.mean)


def test_load_notices_another_network(tmp_path):
    class Bent(nn.Linear):
        bend = torch.sin

        def forward(self, x):
            return self.bend(super().forward(x))

    with pytest.warns(UserWarning, match="only the weights"):
        dkgp.save(dkgp.linearize(Bent(2, 3), (X, Y)), tmp_path / "bent.dkgp")
    with pytest.raises(ModelFileError, match="differ from the saved"):
        dkgp.load(tmp_path / "bent.dkgp", network=nn.Linear(2, 3))


def broken():
    network = small_network()
    network[0].bias.data[0] = torch.nan
    return network


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": (X, Y[:, 0])}, r"y has shape \(12,\), but network gives 3"),
        ({"data": (X, LABELS)}, "likelihood='categorical'"),
        ({"data": (X, Y[:5])}, "same number of rows"),
        ({"data": (X, Y / 0)}, "y contains infinity"),
        ({"data": (X[:, :1], Y)}, r"cannot take these inputs.*\(3, 1\)"),
        ({"data": (torch.cat([X[:-1], X[-1:] * torch.nan]), Y)}, "NaN or infinite outputs for 1 of 12"),
        ({"data": DataLoader(TensorDataset(X[:0], Y[:0]))}, "data is empty"),
        ({"data": DataLoader(TensorDataset(X))}, "must be a pair"),
        ({"data": X}, "data must be a pair"),
        ({"likelihood": "categorical"}, "one class index for each"),
        ({"likelihood": "categorical", "data": (X, LABELS + 1)}, "indices from 0 to 2.*has 3"),
        ({"likelihood": "categorical", "data": (X, Y[:, 0])}, "likelihood='gaussian'"),
        ({"likelihood": "categorical", "noise_variance": 1.0}, "noise_variance applies"),
        ({"likelihood": "bernoulli"}, "needs one logit"),
        ({"likelihood": "categorical", "network": small_network(2, 1)}, "likelihood='bernoulli'"),
        ({"weights": ["0.wieght"]}, "Did you mean '0.weight'"),
        ({"weights": []}, "weights must be"),
        ({"structure": "kfac"}, "structure='kfac'"),
        ({"n_inducing": 3}, "structure='functional'"),
        ({"prior_precision": [1, 2]}, "each of the 4 tensors"),
        ({"prior_precision": 0}, "prior_precision must be"),
        ({"noise_variance": -1}, "noise_variance must be"),
        ({"network": broken()}, "NaN or infinite outputs"),
        ({"network": nn.Linear}, "Call the class"),
        ({"network": nn.Tanh()}, "no weights"),
        ({"network": nn.Sequential(small_network(), nn.BatchNorm1d(3, track_running_stats=False).double())}, "alone"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dkgp.linearize(**{"network": small_network(), "data": (X, Y)} | change)


@pytest.mark.parametrize(
    ("last", "outputs", "likelihood"), [(nn.Softmax(1), 3, "categorical"), (nn.Sigmoid(), 1, "bernoulli")]
)
def test_a_network_of_probabilities_gets_a_warning(last, outputs, likelihood):
    with pytest.warns(AccuracyWarning, match=f"ends in a {type(last).__name__.lower()}"):
        dkgp.linearize(nn.Sequential(small_network(2, outputs), last), (X, LABELS % 2), likelihood, prior_precision=1.0)


def test_a_full_matrix_that_cannot_fit_is_refused_and_auto_avoids_it():
    network = nn.Sequential(nn.Linear(2, 600), nn.Linear(600, 600), nn.Linear(600, 3))
    with pytest.raises(TooLargeError, match=r"'full' for 364,203 weights.*structure='kron'"):
        dkgp.linearize(network, (X, Y), structure="full")
    cases = (network, 12, "functional"), (network, 2000, "kron"), (small_network(), 2000, "full")
    for one, rows, expected in cases:
        assert dkgp.linearize(one, (points(rows, 2), points(rows, 3)), structure="auto", **FIXED).structure == expected


class Viewing(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("views", [False, True])
def test_float32_agrees_with_float64(structure, views):
    with seeded(0):
        first = Viewing(2, 3, 3) if views else nn.Conv2d(2, 3, 3)
        network = nn.Sequential(first, nn.Flatten(), nn.Tanh(), nn.Linear(18, 3))
    x = points(12, 40).view(12, 2, 4, 5)
    single, double = (
        dkgp.linearize(network.to(dtype), (x, Y), structure=structure, **FIXED)(x + 1, latent=True)
        for dtype in (torch.float32, torch.float64)
    )
    assert_close([single.mean, single.std], [double.mean, double.std], rtol=1e-4, atol=1e-5)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.trunk = nn.Linear(4, 1), nn.Linear(4, 2), nn.Linear(2, 4)

    def forward(self, x):
        return torch.cat([head(self.trunk(x).tanh()) for head in (self.a, self.b)], 1)


def test_the_last_layer_is_every_head():
    post = dkgp.linearize(TwoHeads(), (X, Y), weights="last_layer", **FIXED)
    assert sorted(post.weight_names) == ["a.bias", "a.weight", "b.bias", "b.weight"]


def test_pruned_layers_and_sparse_embeddings():
    network, ids = nn.Sequential(nn.Embedding(3, 2, sparse=True), nn.Flatten(), nn.Linear(2, 3)), LABELS[:, None]
    prune.l1_unstructured(network[2], "weight", 2)
    post = dkgp.linearize(network, (ids, Y), **FIXED)
    assert_close(post(ids).mean.float(), network(ids).detach())
    assert "2.weight_orig" in post.weight_names


def test_low_rank_is_exact_at_full_rank_in_float32():
    network, options = small_network(dtype=torch.float32), {"prior_precision": 1.0, "noise_variance": 1e-4}
    low, full = (dkgp.linearize(network, (X / 9, Y), structure=name, **options) for name in ("lowrank", "full"))
    assert_close(low(QUERY).std, full(QUERY).std, rtol=1e-3, atol=0)


@pytest.mark.parametrize("scale", [0.0, 1.0, 60.0])
def test_one_direction_fewer_than_the_classes_gives_the_whole_hessian(scale):
    logits = scale * torch.randn(7, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    roots, probs = ClassHead(5).ggn_roots(logits, None, logits.new_ones(len(logits))), logits.softmax(1)
    assert roots.shape == (7, 4, 5)
    torch.testing.assert_close(roots.mT @ roots, torch.diag_embed(probs) - probs[:, :, None] * probs[:, None])
