"""`linearize` on batches of graphs, against dense Jacobians from autograd."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import dkgp
from dkgp._state import seeded
from tests.models.laplace import dense
from tests.models.laplace.dense import EXACT, PRECISION

FIXED = {"prior_precision": PRECISION, "noise_variance": 0.3}


def graphs(sizes, seed=0):
    """A stand-in for PyTorch Geometric's `Batch`, from each graph's numbers of nodes and of edges."""
    generator, (nodes, edges) = torch.Generator().manual_seed(seed), torch.tensor(sizes).T
    owners = torch.repeat_interleave(edges)
    owners = owners[torch.randperm(len(owners), generator=generator)]
    ends = (torch.rand(2, len(owners), generator=generator) * nodes[owners]).long() + (nodes.cumsum(0) - nodes)[owners]

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    parts = {"x": normal(int(nodes.sum()), 2), "edge_attr": normal(len(owners), 1), "y": normal(len(nodes), 2)}
    parts["ptr"] = nn.functional.pad(nodes.cumsum(0), (1, 0))
    return SimpleNamespace(edge_index=ends, batch=torch.repeat_interleave(nodes), name=["g"] * len(nodes), **parts)


def summed(values, index, count):
    return values.new_zeros(count, values.shape[1]).index_add(0, index, values)


class Plain(nn.Module):
    """Passes messages along the edges, adds a bias by hand, and takes the mean of the nodes."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(2, 3, bias=False), nn.Linear(3, 2)
        self.bias = nn.Parameter(torch.randn(3))

    def forward(self, x, edge_index, batch):
        h = self.first(x)
        h = (h + summed(h[edge_index[0]], edge_index[1], len(h)) + self.bias).tanh()
        return self.head(summed(h, batch, int(batch.max()) + 1) / batch.bincount()[:, None])


class Rich(nn.Module):
    """Has layers on edges, on edges with self-loops, on reordered nodes, and on a table that all graphs share."""

    def __init__(self):
        super().__init__()
        self.bond, self.message, self.node = nn.Linear(1, 2), nn.Linear(4, 2), nn.Linear(2, 2)
        self.norm, self.shared, self.head = nn.BatchNorm1d(2), nn.Linear(2, 2), nn.Linear(2, 2)
        self.table, self.attention = nn.Parameter(torch.randn(2, 2)), nn.Parameter(torch.randn(1, 2))
        self.atoms = nn.Embedding(3, 2, padding_idx=0)

    def forward(self, data):
        x, count = data.x + self.shared(self.table)[(data.x[:, 0] > 0).long()], len(data.x)
        x = x + self.atoms((data.x > 0).sum(1)) + summed(self.bond(data.edge_attr), data.edge_index[1], count)
        source, target = torch.cat([data.edge_index, torch.arange(count, device=x.device).expand(2, -1)], 1)
        messages = self.message(torch.cat([x[source], x[target]], 1)).tanh()
        h = self.norm(summed(messages * (self.attention * messages).sum(1, keepdim=True).sigmoid(), target, count))
        h = self.node(self.node(h.flip(0)).tanh()).flip(0)
        h = h.sin() * (data.x[:, :1] > -1)  # some nodes count for nothing
        return self.head(summed(h, data.batch, len(data.ptr) - 1))


def made(kind):
    with seeded(0):
        return kind().double().eval()


def run(network, batch):
    return network(batch) if isinstance(network, Rich) else network(batch.x, batch.edge_index, batch.batch)


# A lone node, a graph with no edges, and a batch with as many edges as nodes.
BATCHES = [graphs([(3, 4), (1, 0), (5, 9)]), graphs([(4, 2), (2, 4)], 1), graphs([(2, 0)], 2)]
QUERY = graphs([(6, 7), (2, 0), (3, 3)], 3)


def reference(network, names, structure="full"):
    j = dense.jacobian(network, torch.cat([run(network, batch) for batch in BATCHES]), names)
    assert j.any(0).double().mean() > 0.9  # no layer is dead
    return dense.covariance(j.T @ j / 0.3, dense.jacobian(network, run(network, QUERY), names), structure)


@pytest.mark.parametrize("structure", [*EXACT, "diag"])
@pytest.mark.parametrize("weights", ["all", "last_layer", ["message", "attention"]])
def test_graphs_match_dense_jacobians(structure, weights):
    post = dkgp.linearize(network := made(Rich), BATCHES, weights=weights, structure=structure, **FIXED)
    expected, dist = reference(network, post.weight_names, structure), post(QUERY, joint=True, latent=True)
    assert_close(dist.mean, network(QUERY).detach())
    assert_close(dist.covariance, expected)
    assert_close(post(QUERY).variance.flatten(), expected.diag() + 0.3)
    assert weights != "last_layer" or post.weight_names == ["head.weight", "head.bias"]


def test_only_weights_that_graphs_share_lack_a_fast_rule():
    post = dkgp.linearize(made(Rich), BATCHES, **FIXED)
    assert post._linearization.general == ["table", "shared.weight", "shared.bias"]


def test_kronecker_factors_have_the_exact_diagonal_in_their_basis():
    post = dkgp.linearize(network := made(Plain), BATCHES, weights=["first"], **FIXED)
    curvature = post._evidence.curvature
    basis = torch.kron(curvature.left["first.weight"].contiguous(), curvature.right["first.weight"].contiguous())
    j, query = (
        dense.jacobian(network, torch.cat([run(network, one) for one in some]), ["first.weight"]) @ basis
        for some in (BATCHES, [QUERY])
    )
    x = torch.cat([batch.x for batch in BATCHES])
    turned = (x @ curvature.right["first.weight"]).T @ (x @ curvature.right["first.weight"])
    assert_close(turned, turned.diag().diag())
    assert_close(post(QUERY, joint=True, latent=True).covariance, dense.covariance(j.T @ j / 0.3, query, "diag"))


def as_dict(batch):
    return {"x": batch.x, "edge_index": batch.edge_index, "batch": batch.batch}


def shuffled(batch):
    order = torch.randperm(len(batch.x), generator=torch.Generator().manual_seed(0))
    return {"x": batch.x[order], "edge_index": order.argsort()[batch.edge_index], "batch": batch.batch[order]}


FORMS = {
    "dict": lambda batch: as_dict(batch) | {"y": batch.y},
    "flat targets": lambda batch: as_dict(batch) | {"y": batch.y.flatten()},
    "nodes in any order": lambda batch: shuffled(batch) | {"labels": batch.y},
    "pair": lambda batch: (tuple(as_dict(batch).values()), batch.y),
    "named tuple": lambda batch: namedtuple("Named", "batch x edge_index y")(y=batch.y, **as_dict(batch)),
    "flat": lambda batch: [*as_dict(batch).values(), batch.y],
}


@pytest.mark.parametrize("form", FORMS)
def test_dicts_and_tuples_mean_the_same(form):
    post = dkgp.linearize(network := made(Plain), map(FORMS[form], BATCHES), structure="full", **FIXED)
    query = FORMS[form](QUERY)
    found = post(query[0] if form == "pair" else query, joint=True, latent=True).covariance
    assert_close(found, reference(network, post.weight_names))
    alone = dkgp.linearize(network, FORMS[form](BATCHES[0]), **FIXED)
    assert_close(alone(QUERY).std, dkgp.linearize(network, BATCHES[0], **FIXED)(QUERY).std)


def test_forward_may_have_its_own_names_and_graphs_may_come_singly():
    class Renamed(Plain):
        def forward(self, features, edges, batch, num_graphs):
            return super().forward(features, edges, batch).view(num_graphs, -1)

    singles = [graphs([(3 + i, 5)], i) for i in range(3)]
    for one in singles:
        one.batch, one.y = None, one.y[0]
    post = dkgp.linearize(made(Renamed), singles, **FIXED)
    assert_close(post(singles).std, torch.cat([post(one).std for one in singles]))
    assert_close(post(QUERY).mean, run(made(Plain), QUERY).detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_more_graphs_than_one_pass_can_trace(dtype):
    many, network = graphs([(1 + i % 4, i % 3) for i in range(150)]), made(Plain)
    post = dkgp.linearize(made(Plain).to(dtype), many, structure="full", **FIXED)
    j = dense.jacobian(network, run(network, many), post.weight_names)
    expected = dense.covariance(j.T @ j / 0.3, j).diag()
    assert_close(post(many, latent=True).variance.flatten(), expected, rtol=1e-4, atol=0)


def test_classes_are_tuned_by_the_evidence():
    network, batch = made(Plain), graphs([(2 + i % 3, 4) for i in range(12)])
    batch.y = run(network, batch).diff()[:, 0].gt(0).long()
    post = dkgp.linearize(network, batch, "categorical", structure="full")

    def loss(logits):
        return cross_entropy(logits, batch.y, reduction="sum")

    curvature = dense.ggn(network, run(network, batch), loss, post.weight_names)
    assert_close(
        post.evidence(PRECISION), dense.evidence(network, curvature, loss(run(network, batch)), post.weight_names)
    )
    assert all(post.log_marginal_likelihood > post.evidence(post.prior_precision * step) for step in (0.9, 1.1))


def test_the_exact_evidence_tunes_blocks_that_count_more_weights_than_there_are_graphs():
    network, batch = made(Rich), graphs([(2 + i % 3, 4) for i in range(8)])
    batch.y = network(batch).detach() + 0.01 * batch.y
    kron, full = (dkgp.linearize(network, batch, structure=one) for one in ("kron", "full"))
    assert kron.structure == "kron"
    assert_close(
        (kron.noise_variance, kron.prior_precision), (full.noise_variance, full.prior_precision), rtol=1e-3, atol=0
    )
    assert kron.evidence(noise_variance=1.05 * kron.noise_variance.mean()) > kron.log_marginal_likelihood


def test_a_tensor_that_cannot_be_split_is_refused_only_if_it_is_read():
    class Optional(Plain):
        def forward(self, x, edge_index, batch, lengths=None):
            return super().forward(x, edge_index, batch)

    batch = SimpleNamespace(**vars(BATCHES[1]), lengths=torch.ones(6))  # there are six nodes and six edges
    assert_close(dkgp.linearize(made(Plain), batch, **FIXED)(batch).mean, run(made(Plain), batch).detach())
    with pytest.raises(ValueError, match="reads 'lengths', which cannot be split by graph"):
        dkgp.linearize(made(Optional), batch)


@pytest.mark.slow
@pytest.mark.parametrize("option", [{"structure": "kron"}, {"structure": "functional", "n_inducing": 5}])
def test_the_posterior_of_graphs_is_like_any_other(option, tmp_path):
    post = dkgp.linearize(made(Rich), BATCHES, validation_data=QUERY, **option)
    before, after = post(QUERY, joint=True, latent=True), post.condition_on(QUERY, QUERY.y)
    gain = before.covariance @ (before.covariance + post.noise_variance.repeat(3).diag()).inverse()
    assert_close(after(QUERY).mean.flatten(), before.mean.flatten() + gain @ (QUERY.y - before.mean).flatten())
    paths = post.sample_paths(4000, torch.Generator().manual_seed(0))(QUERY)
    assert_close(paths.std(0), before.std, rtol=0.06, atol=0)
    with pytest.warns(UserWarning, match=r"network=Rich\("):
        dkgp.save(after, tmp_path / "graphs.dkgp")
    assert_close(dkgp.load(tmp_path / "graphs.dkgp", network=Rich())(BATCHES[0]).std, after(BATCHES[0]).std)

    def std(x):
        return post(SimpleNamespace(**vars(QUERY) | {"x": x})).std.sum()

    assert torch.autograd.gradcheck(std, QUERY.x.clone().requires_grad_(), fast_mode=True)


class ByNode(Plain):
    def forward(self, x, edge_index):
        return self.first(x)


class Weighted(Plain):
    def forward(self, x, edge_index, weight, batch):
        return super().forward(x, edge_index, batch)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": torch.tensor([[0], [99]])}, "names node 99, but the batch has 11 nodes"),
        ({"edge_index": torch.tensor([[0], [10]])}, "joins graph 0 to graph 2"),
        ({"edge_index": QUERY.edge_index.T}, "pass its transpose"),
        ({"batch": 2 * QUERY.batch}, "no graph left empty"),
        ({"x": QUERY.x[:5]}, r"x has shape \(5, 2\), but there are 3 graphs of 11 nodes"),
        ({"y": QUERY.x}, "For a label for each node, use a model on a dkgp.Graph"),
        ({"y": None}, "have no targets"),
        ({"edge_types": []}, "Heterogeneous graphs"),
        ({"network": ByNode}, "pool the nodes of each"),
        ({"network": Weighted}, "forward takes 'weight', but the graphs have"),
    ],
)
def test_bad_graphs(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dkgp.linearize(made(change.get("network", Plain)), SimpleNamespace(**vars(QUERY) | change))


def test_a_posterior_of_graphs_takes_only_graphs():
    with pytest.raises(ValueError, match="x must be graphs"):
        dkgp.linearize(made(Plain), QUERY)(QUERY.x)
    with pytest.raises(ValueError, match=r"x has entries of shape \(1,\), but the data's had \(2,\)"):
        dkgp.linearize(made(Plain), QUERY)(as_dict(QUERY) | {"x": QUERY.x[:, :1]})
