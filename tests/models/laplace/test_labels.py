"""`linearize` with several labels for a row, and with a label for each token, against dense Jacobians from autograd."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn_metrics
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad
from torch.testing import assert_close

import dkgp
from dkgp import metrics
from dkgp._state import seeded
from tests.models.laplace import dense
from tests.models.laplace.dense import EXACT, PRECISION
from tests.problems import points, small_network

X, QUERY = points(12, 2), points(4, 2, 1)
TAGS = (points(12, 3, 2) > 0).double().where(points(12, 3, 3) < 0.6, torch.nan)


def tag_loss(tags, logits):
    seen = (tags == 0) | (tags == 1)
    return binary_cross_entropy_with_logits(logits[seen], tags[seen].double(), reduction="sum")


@pytest.mark.parametrize("structure", [*EXACT, "diag"])
@pytest.mark.parametrize(("weights", "tags"), [("all", TAGS), ("last_layer", TAGS.nan_to_num(-100).long())])
def test_several_labels_match_dense_jacobians(structure, weights, tags):
    network, loss = small_network(), partial(tag_loss, TAGS)
    post = dkgp.linearize(network, (X, tags), "bernoulli", weights, structure, PRECISION)
    curvature = dense.ggn(network, network(X), loss, names := post.weight_names)
    expected = dense.covariance(curvature, dense.jacobian(network, network(QUERY), names), structure)
    assert_close(post(QUERY, joint=True, latent=True).covariance, expected)
    assert_close(post(QUERY).probs, (network(QUERY) / (1 + torch.pi / 8 * expected.diag().view(4, 3)).sqrt()).sigmoid())
    if structure != "diag":
        assert_close(post.log_marginal_likelihood, dense.evidence(network, curvature, loss(network(X)), names))


def test_kronecker_factors_are_exact_where_each_label_has_one_curvature():
    network = nn.Linear(2, 3, bias=False).double()
    nn.init.zeros_(network.weight)
    kron, full = (dkgp.linearize(network, (X, TAGS > 0), "bernoulli", "all", one, 1.0) for one in ("kron", "full"))
    assert_close(kron(QUERY, latent=True).std, full(QUERY, latent=True).std)


def test_several_labels_are_scored_one_by_one():
    dist = dkgp.linearize(small_network(), (X, TAGS), "bernoulli", prior_precision=0.1, link="sample")(X)
    draws = dist.latent.sample(40_000, torch.Generator().manual_seed(0)).sigmoid()
    assert_close(dist.probs, draws.mean(0), atol=0.01, rtol=0)
    assert_close(dist.sample(20_000, torch.Generator().manual_seed(0)).double().mean(0), dist.mean, atol=0.02, rtol=0)
    assert_close(dist.variance, dist.probs * (1 - dist.probs))
    truth, probs = TAGS[~TAGS.isnan()], dist.probs[~TAGS.isnan()]
    assert metrics.log_density(dist, TAGS) == pytest.approx(-sklearn_metrics.log_loss(truth, probs))
    assert metrics.brier_score(dist, TAGS) == pytest.approx(2 * sklearn_metrics.brier_score_loss(truth, probs))
    assert metrics.accuracy(dist, TAGS) == pytest.approx(sklearn_metrics.accuracy_score(truth, probs > 0.5))
    assert metrics.calibration_curve(dist, TAGS)[2].sum() == len(truth)
    assert metrics.coverage(dist, TAGS, 0.999) == 1
    assert dist.log_prob(TAGS).sum().item() == pytest.approx(len(truth) * metrics.log_density(dist, TAGS))
    assert metrics.uncertainty(dist).epistemic.shape == (12, 3)


def test_new_tags_move_the_logits_to_their_mode(tmp_path):
    post = dkgp.linearize(small_network(), (X, TAGS), "bernoulli", validation_data=(X[:6], TAGS[:6]))
    before, after = post(X, joint=True, latent=True), post.condition_on(X, TAGS)
    logits = after(X, latent=True).mean
    slope = (TAGS - logits.sigmoid()).nan_to_num().flatten()
    assert_close((logits - before.mean).flatten(), before.covariance @ slope, atol=1e-6, rtol=0)
    dkgp.save(after, tmp_path / "tags.dkgp")
    assert_close(dkgp.load(tmp_path / "tags.dkgp")(QUERY).probs, after(QUERY).probs)


class Tagger(nn.Module):
    """Each token sees the mean of its sentence. Called as Hugging Face's token classifiers are."""

    def __init__(self, width=3):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(7, 2), nn.Linear(2, 2)
        self.hidden, self.head = nn.Linear(2, 3), nn.Linear(3, width)

    def forward(self, input_ids, attention_mask):
        states, mask = self.embedding(input_ids), attention_mask[..., None]
        context = (self.mix(states).tanh() * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        return {"logits": self.head(self.hidden(states + context).tanh())}


def tagger(width=3):
    with seeded(0):
        return Tagger(width).double()


def sentences(*lengths):
    """Padded, and with no label for the first token."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(1, 7, mask.shape, generator=torch.Generator().manual_seed(sum(lengths))) * mask
    labels = (ids % 3).where(mask & (torch.arange(max(lengths)) > 0), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


BATCHES, NEW = [sentences(4, 1, 3), sentences(2, 6), sentences(1, 1), sentences(4)], sentences(5, 3)


def logits_of(network, *batches):
    each = (network(input_ids=one["input_ids"], attention_mask=one["attention_mask"])["logits"] for one in batches)
    return torch.cat([one.flatten(0, 1) for one in each])


def token_loss(logits):
    return cross_entropy(logits, torch.cat([batch["labels"].flatten() for batch in BATCHES]), reduction="sum")


def check_against_dense(network, post, structure="full", loss=token_loss):
    outputs, names = logits_of(network, *BATCHES), post.weight_names
    curvature, new = dense.ggn(network, outputs, loss, names), logits_of(network, NEW)
    assert (curvature.diag() > 1e-8).double().mean() > 0.7  # no layer is dead
    each = [dense.covariance(curvature, j, structure) for j in dense.jacobian(network, new, names).chunk(2)]
    assert_close(post(NEW, latent=True).mean.flatten(), new.detach().flatten())
    assert_close(post(NEW, latent=True).variance.flatten(), torch.cat([one.diag() for one in each]))
    assert_close(post(NEW, joint=True, latent=True).covariance, torch.stack(each))
    if structure != "diag":
        assert_close(post.log_marginal_likelihood, dense.evidence(network, curvature, loss(outputs), names))


@pytest.mark.parametrize("structure", [*EXACT, "diag"])
@pytest.mark.parametrize(("weights", "mixes"), [("all", True), (["mix", "head"], True), (["hidden", "head"], False)])
def test_tokens_match_dense_jacobians(structure, weights, mixes):
    post = dkgp.linearize(network := tagger(), BATCHES, "categorical", weights, structure, PRECISION)
    assert post._linearization.mixes_tokens == mixes
    assert post(NEW).probs.shape == (2, 5, 3)
    check_against_dense(network, post, structure)


@pytest.mark.parametrize("width", [1, 2])
def test_tokens_with_labels_of_zero_or_one(width):
    def tags(batch):
        labels = batch["labels"][..., None]
        return (labels > torch.arange(width)).long().where(labels >= 0, -100)

    data = [(batch, tags(batch).squeeze(2)) for batch in BATCHES]
    post = dkgp.linearize(network := tagger(width), data, "bernoulli", structure="full", prior_precision=PRECISION)
    check_against_dense(network, post, loss=partial(tag_loss, torch.cat([tags(b).flatten(0, 1) for b in BATCHES])))
    after = post.condition_on(NEW, tags(NEW))
    assert metrics.log_density(after(NEW), tags(NEW)) > metrics.log_density(post(NEW), tags(NEW))


def test_a_last_layer_on_tokens_is_one_on_rows():
    network, features = tagger(), []
    post = dkgp.linearize(network, BATCHES, "categorical", "last_layer")
    hook = network.head.register_forward_hook(lambda _, seen, __: features.append(seen[0].detach().flatten(0, 1)))
    logits_of(network, *BATCHES, NEW), hook.remove()
    labels = torch.cat([batch["labels"].flatten() for batch in BATCHES])
    rows = dkgp.linearize(network.head, (torch.cat(features[:-1])[labels >= 0], labels[labels >= 0]), "categorical")
    assert_close(post.prior_precision, rows.prior_precision)
    assert_close(post(NEW).probs.flatten(0, 1), rows(features[-1]).probs)


def test_padding_changes_nothing():
    padded = [{key: pad(t, (0, 2), value=-100 * (key == "labels")) for key, t in one.items()} for one in BATCHES]
    first, second = (dkgp.linearize(tagger(), one, "categorical", prior_precision=1.0) for one in (BATCHES, padded))
    assert_close(first(NEW).probs, second(NEW).probs)
    assert_close(first(BATCHES[0]).probs, first(padded[0]).probs[:, :4])


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["full", "kron", "functional"])
def test_random_directions_over_a_sequence_are_unbiased(structure):
    data, options = [sentences(8, 7, 8, 6)] * (50 if structure == "functional" else 200), {"prior_precision": 50.0}
    exact, rough = (
        dkgp.linearize(tagger(), data, "categorical", ["mix", "head"], kind, n_directions=count, **options)
        for count, kind in ((None, "kron" if structure == "kron" else "full"), (3, structure))
    )
    assert_close(rough.log_likelihood, exact.log_likelihood)
    ratios = rough(NEW, latent=True).std / exact(NEW, latent=True).std
    assert 1e-4 < (ratios - 1).abs().max() < 0.08


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"validation_data": NEW, "link": "sample"},
        {"weights": "last_layer", "prior_precision": "guarded"},
        {"structure": "functional", "n_inducing": 4, "prior_precision": "per_tensor"},
        {"structure": "functional", "inducing_points": BATCHES[0]},
    ],
)
def test_the_posterior_of_tokens_is_like_any_other(options, tmp_path):
    post, labels = dkgp.linearize(tagger(), BATCHES, "categorical", **options), NEW["labels"]
    dist, seen = post(NEW), labels >= 0
    assert metrics.log_density(dist, labels) == pytest.approx(-cross_entropy(dist.probs.log().mT, labels).item())
    assert metrics.accuracy(dist, labels) == (dist.probs.argmax(2) == labels)[seen].double().mean()
    assert np.isnan(metrics.brier_score(dist, labels, per_row=True)).tolist() == (~seen).tolist()
    paths = post.sample_paths(4000, torch.Generator().manual_seed(0))(NEW)
    assert_close(paths.std(0), dist.latent.std, rtol=0.06, atol=0)
    one = {key: part[:1] for key, part in NEW.items()}
    before, after = post(one, joint=True, latent=True), post.condition_on(one, labels[:1], weights=[2.0])
    logits = after(one, latent=True).mean[0].requires_grad_()
    (slope,) = torch.autograd.grad(-2 * cross_entropy(logits, labels[0], reduction="sum"), logits)
    assert_close((logits - before.mean).flatten(), before.covariance[0] @ slope.flatten(), atol=1e-6, rtol=0)
    with pytest.warns(UserWarning, match=r"network=Tagger\("):
        dkgp.save(after, tmp_path / "tokens.dkgp")
    assert_close(dkgp.load(tmp_path / "tokens.dkgp", network=Tagger())(NEW).probs, after(NEW).probs)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["last_layer", ["bert.encoder.layer.0.attention", "classifier"]])
def test_a_hugging_face_token_classifier(weights):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=7, num_labels=3, initializer_range=0.5, **sizes)
    with seeded(0):
        network = transformers.BertForTokenClassification(config).double().eval()
    check_against_dense(network, dkgp.linearize(network, BATCHES, "categorical", weights, "full", PRECISION))
    with pytest.raises(ValueError, match="causal language model"):
        dkgp.linearize(transformers.BertLMHeadModel(config), BATCHES, "categorical")


def test_tensors_of_sequences_keep_their_old_meaning_with_one_label_each():
    network, x = nn.Linear(2, 3).double(), points(24, 2).view(6, 4, 2)
    assert dkgp.linearize(network, (x, torch.arange(6)), "categorical")(x).probs.shape == (6, 12)
    post = dkgp.linearize(network, (x, torch.arange(24).view(6, 4) % 3), "categorical")
    assert post(x[:2, :3]).probs.shape == (2, 3, 3)
    assert post(x[:0]).probs.shape == (0, 4, 3)
    with pytest.raises(ValueError, match=r"must be \(m, length, 2\)"):
        post(x[0])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (NEW["labels"][:, :4], r"y must be \(batch, length\), padded with -100"),
        (NEW["labels"].clamp_min(-1), "indices from 0 to 2.*has -1"),
        (NEW["labels"].clamp_max(-100), "no token with a label"),
    ],
)
def test_bad_labels_of_tokens(labels, message):
    with pytest.raises(ValueError, match=message):
        dkgp.linearize(tagger(), (NEW, labels), "categorical")


def test_bad_tags():
    with pytest.raises(ValueError, match="labels of 0 or 1, but y has 2"):
        dkgp.linearize(small_network(), (X, 2 * TAGS), "bernoulli")
    with pytest.raises(ValueError, match="pass likelihood='categorical'"):
        dkgp.linearize(small_network(), (X, TAGS[:, 0]), "bernoulli")
    with pytest.raises(ValueError, match="Pad the labels with -100"):
        dkgp.linearize(tagger(), [BATCHES[0], (NEW, NEW["labels"][:, :4])], "categorical")


def test_rows_with_no_label_at_all_are_refused():
    with pytest.raises(ValueError, match="data has no label that is not NaN"):
        dkgp.linearize(nn.Linear(3, 4), (torch.randn(9, 3), torch.full((9, 4), torch.nan)), "bernoulli")
