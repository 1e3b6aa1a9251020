"""The layers' laws, against SciPy, autograd Jacobians and Monte Carlo."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.gaussian_process import kernels as reference
from torch.testing import assert_close

from dkgp import kernels, linalg
from dkgp._state import seeded
from dkgp.gram import Features
from dkgp.kernels.gram_form import between
from dkgp.models import GPLayer, InverseWishartLayer, OutputLayer, WishartLayer
from dkgp.models.processes.projection import project
from tests.problems import points

SIZES = [(5, 2), (6, 1), (5, 4), (4, 4), (3, 7)]
FORMS = {
    "rbf": kernels.RBF(1.3, 0.7),
    "matern 1/2": kernels.Matern(0.5, 1.3, 0.7),
    "matern 3/2": kernels.Matern(1.5, 1.3, 0.7),
    "matern 5/2": kernels.Matern(2.5, 1.3, 0.7),
    "arc-cosine": kernels.ArcCosine(1.3, 0.7, bias=0.2),
    "sum": kernels.RationalQuadratic(1.3) + kernels.Linear(0.3) * kernels.RBF(),
}
LAYERS = {
    "singular wishart": lambda kernel=None: WishartLayer(4, 2, kernel),
    "full wishart": lambda kernel=None: WishartLayer(4, 7, kernel),
    "inverse wishart": lambda kernel=None: InverseWishartLayer(4, kernel, delta=12.0),
    "gp": lambda kernel=None: GPLayer(4, 3, kernel),
}


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(0):
        yield


def shaken(layer, size=0.3):
    for name, parameter in layer.named_parameters():
        if not name.startswith("kernel"):
            parameter.data += size * torch.randn_like(parameter)
    return layer.requires_grad_(False)


def at_prior(layer):
    if isinstance(layer, WishartLayer):
        layer.raw_mixing.data.fill_(-math.inf)
    elif isinstance(layer, InverseWishartLayer):
        layer.raw_v.data.zero_(), layer.raw_gamma.data.fill_(-math.inf)
    else:
        layer.raw_strength.data.fill_(-math.inf)
    return layer.requires_grad_(False)


def factors(size, count=1):
    """Cholesky factors of a typical kernel matrix and of `count` others."""
    rows = points(size, size + 2) + 0.2 * torch.randn(1 + count, size, size + 2, dtype=torch.float64)
    return torch.linalg.cholesky(rows @ rows.mT / size)


def gram(rows):
    return rows @ rows.mT


def near(samples, expected, errors=4.5):
    """Whether the mean of independent samples is within a few standard errors of a value."""
    return ((samples.mean(0) - expected).abs() <= errors * samples.std(0) / len(samples) ** 0.5 + 1e-6).all()


def wishart_log_density(g, scale, freedom):
    """Srivastava 2003, over the entries of the first min(M, ν) columns."""
    size, rank = len(g), min(len(g), freedom)
    constant = freedom * (rank - size) / 2 * math.log(math.pi) - freedom * size / 2 * math.log(2)
    determinants = (freedom - size - 1) / 2 * g[:rank, :rank].logdet() - freedom / 2 * scale.logdet()
    return constant - special.multigammaln(freedom / 2, rank) + determinants - torch.linalg.solve(scale, g).trace() / 2


def log_density_by_jacobian(to_gram, t, shape, rate, mean, std):
    """The density of G, from that of T's squared diagonal and other entries, and the map's autograd Jacobian."""
    rows, columns = torch.tril_indices(*t.shape)
    on_diagonal = rows == columns

    def entries(free):
        values = torch.where(on_diagonal, free.abs().sqrt(), free)
        return to_gram(torch.zeros_like(t).index_put((rows, columns), values))[rows, columns]

    free = torch.where(on_diagonal, t[rows, columns].square(), t[rows, columns])
    own = stats.gamma(shape, scale=1 / rate).logpdf(t.diagonal().square()).sum()
    own += stats.norm(mean, std).logpdf(t)[rows[~on_diagonal], columns[~on_diagonal]].sum()
    return own - torch.linalg.slogdet(torch.autograd.functional.jacobian(entries, free))[1]


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, math.inf])
def test_radial_kernels_of_rows_are_scikit_learns(nu):
    kernel, a, b = kernels.RBF(1.3, 0.7) if nu > 9 else kernels.Matern(nu, 1.3, 0.7), points(6, 3), points(4, 3, 1)
    expected = 0.7 * torch.tensor(reference.Matern(1.3, nu=nu)(a, b))
    assert_close(between(kernel, a, b), expected)
    blocks = Features(b, a).blocks()
    assert_close(
        0.7 * kernel.map(*(g / 1.3**2 for g in (blocks.t[:, None], blocks.ti, blocks.ii.diagonal()))), expected
    )


def test_the_arc_cosine_kernel_is_that_of_relus():
    rows = points(3, 4)
    units = (torch.randn(200_000, 4, dtype=torch.float64) @ rows.T).relu()
    assert near(2 * units[:, :, None] * units[:, None], between(kernels.ArcCosine(), rows, rows).detach())


@pytest.mark.parametrize("name", FORMS)
def test_no_kernel_notices_a_rotation(name):
    a, b, rotation = points(6, 3), points(4, 3, 1), torch.linalg.qr(points(3, 3, 2))[0]
    assert_close(between(FORMS[name], a @ rotation, b @ rotation), FORMS[name](a, b).to_dense())


@pytest.mark.parametrize("approximation", ["gw", "a-gw", "ab-gw"])
@pytest.mark.parametrize(("size", "width"), SIZES)
def test_the_wishart_ratio_is_the_prior_less_the_density_by_jacobian(size, width, approximation):
    layer, lower = shaken(WishartLayer(size, width, approximation=approximation)), factors(size)
    draw, mixing, v = layer.draw(lower, 1), layer.raw_mixing.sigmoid(), lower[0] @ layer.raw_v
    a = torch.linalg.cholesky(((1 - mixing) * gram(lower[1]) + mixing * gram(v)) / width)
    a, rows = a if layer.a is None else a @ layer.a, lower[1] @ draw.whitened[1]
    t = torch.linalg.solve(a, rows) @ layer.b.inverse()
    assert t.triu(1).abs().max() < 1e-10
    laws = layer.shape, layer.rate, layer.mean, layer.raw_std.exp()
    posterior = log_density_by_jacobian(lambda t: gram(a @ t @ layer.b), t.tril(), *laws)
    prior = wishart_log_density(gram(rows), gram(lower[1]) / width, width)
    assert_close(draw.log_ratio()[0], prior - posterior)
    if width >= size:
        assert prior.item() == pytest.approx(stats.wishart(width, gram(lower[1]) / width).logpdf(gram(rows)))


def test_the_inverse_wishart_ratio_is_scipys():
    layer, lower = shaken(InverseWishartLayer(4, delta=3.0), 1.0), factors(4)
    draw, delta, k = layer.draw(lower, 1), layer.delta.item(), gram(lower[1])
    g, scale = gram(lower[1] @ draw.whitened[1]), delta * (k + gram(lower[0] @ layer.raw_v))
    expected = stats.invwishart(delta + 5, delta * k).logpdf(g)
    expected -= stats.invwishart(delta + 5 + layer.gamma.item(), scale).logpdf(g)
    assert draw.log_ratio().item() == pytest.approx(expected)


def test_the_gp_layer_is_a_dense_gaussian_posterior():
    layer, lower = shaken(GPLayer(4, 3), 1.0), factors(4)
    draw, k, precision = layer.draw(lower, 1), gram(lower[1]), gram(layer.root)
    covariance, values = (k.inverse() + precision).inverse(), (lower[1] @ draw.whitened[1]).T * 3**0.5
    prior = torch.distributions.MultivariateNormal(torch.zeros(4).double(), k)
    posterior = torch.distributions.MultivariateNormal((covariance @ precision @ layer.targets).T, covariance)
    assert_close(draw.log_ratio()[0], (prior.log_prob(values) - posterior.log_prob(values)).sum())
    assert_close(draw.kl[0], torch.distributions.kl_divergence(posterior, prior).sum())


@pytest.mark.parametrize("name", LAYERS)
def test_the_ratio_has_mean_minus_the_divergence_and_its_exponential_mean_1(name):
    layer = shaken(LAYERS[name](), {"inverse wishart": 0.2, "gp": 1.0}.get(name, 0.06))
    draw = layer.draw(factors(4)[0], 100_000)
    assert draw.kl > 0.01
    assert near(draw.log_ratio(), -draw.kl)
    assert near(draw.log_ratio().exp(), 1)


@pytest.mark.parametrize("name", LAYERS)
def test_the_ratio_is_zero_at_the_prior(name):
    layer = at_prior(LAYERS[name]())
    if isinstance(layer, WishartLayer):
        layer.a.copy_(torch.linalg.qr(points(4, 4))[0])
    draw = layer.draw(factors(4, 5), 5)
    assert max(draw.log_ratio().abs().max(), draw.kl.abs().max()) < 1e-10


@pytest.mark.parametrize(("larger", "smaller"), [("ab-gw", "a-gw"), ("a-gw", "gw")])
def test_each_approximation_holds_the_simpler_one(larger, smaller):
    simple, general, lower = shaken(WishartLayer(5, 3, None, smaller)), WishartLayer(5, 3, None, larger), factors(5, 2)
    general.load_state_dict(simple.state_dict(), strict=False)
    draws = []
    for layer in simple, general:
        with seeded(1):
            draws.append(layer.draw(lower, 2))
    assert_close(*((draw.whitened, draw.kl, draw.log_ratio()) for draw in draws))


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_at_the_prior_a_data_point_has_the_law_of_a_joint_draw(name, smooth):
    layer, inputs, n = at_prior(LAYERS[name]()), points(5, 2), 4000
    blocks, k = layer(Features(inputs[:4], inputs[4:]), n, smooth)[0].blocks(), layer.kernel(inputs).to_dense()
    if name == "inverse wishart":
        joint = stats.invwishart(12 + 6, 12 * k).rvs(n, random_state=0)
    else:
        rows = np.random.default_rng(0).multivariate_normal(np.zeros(5), k, (n, layer.width))
        joint = rows.transpose(0, 2, 1) @ rows / layer.width
        assert stats.kstest(layer.width * blocks.t[:, 0], stats.chi2(layer.width).cdf).pvalue > 1e-3
    ours = torch.cat([blocks.ti[:, 0], blocks.t], 1)
    direct = gram(torch.linalg.cholesky(k) @ layer.prior(5, n))[:, 4]
    for i in range(5):
        assert min(stats.ks_2samp(draws[:, i], joint[:, 4, i]).pvalue for draws in (ours, direct)) > 1e-3


@pytest.mark.parametrize("rows", [1, 1000])
@pytest.mark.parametrize("name", LAYERS)
def test_the_prior_mean_is_the_kernel_at_any_batch_size(name, rows):
    layer, inducing, data = at_prior(LAYERS[name](kernels.ArcCosine(bias=0.5))), points(4, 3), points(rows, 3, 1)
    blocks = layer(Features(inducing, data), 1500)[0].blocks()
    assert near(blocks.ti[:, 0], layer.kernel(data[:1], inducing).to_dense()[0])
    assert near(blocks.t[:, 0], layer.kernel(data[:1], diag=True)[0])


@pytest.mark.parametrize("width", [2, 7])
def test_the_mean_of_the_wishart_conditional_is_the_machines_propagation(width):
    layer, inputs = shaken(WishartLayer(4, width)), points(5, 2)
    blocks = layer(Features(inputs[:4], inputs[4:].expand(40_000, 2)), 1)[0].blocks()
    k, g = layer.kernel(inputs).to_dense(), blocks.ii[0]
    h = torch.linalg.solve(k[:4, :4], k[:4, 4])
    assert near(blocks.ti[0], g @ h)
    assert near(blocks.t[0], k[4, 4] - k[4, :4] @ h + h @ g @ h)


def test_the_inverse_wishart_conditional_is_the_ratio_of_two_joint_densities():
    layer, inputs, delta = at_prior(InverseWishartLayer(4, delta=3.0)), points(5, 2), 3.0
    blocks = layer(Features(inputs[:4], inputs[4:].expand(5000, 2)), 1)[0].blocks()
    k, g = layer.kernel(inputs).to_dense(), blocks.ii[0]
    x, h = torch.linalg.solve(g, blocks.ti[0].T).T, torch.linalg.solve(k[:4, :4], k[:4, 4])
    e, law = (
        blocks.t[0] - (x * blocks.ti[0]).sum(1),
        stats.invgamma((delta + 6) / 2, scale=delta * (1 - k[4, :4] @ h) / 2),
    )
    assert stats.kstest(e, law.cdf).pvalue > 1e-3
    whitened = (x - h) @ torch.linalg.cholesky(k[:4, :4]) / (e[:, None] / delta).sqrt()
    assert stats.kstest(whitened.flatten(), "norm").pvalue > 1e-3

    whole = torch.cat([torch.cat([g, blocks.ti[0, :1].T], 1), torch.cat([blocks.ti[0, 0], blocks.t[0, :1]])[None]])
    ratio = stats.invwishart(delta + 6, delta * k).logpdf(whole) - stats.invwishart(
        delta + 5, delta * k[:4, :4]
    ).logpdf(g)
    given_e = stats.multivariate_normal(h, e[0] / delta * k[:4, :4].inverse()).logpdf(x[0])
    assert ratio == pytest.approx(law.logpdf(e[0]) + given_e - g.logdet().item())


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3), st.sampled_from(list(FORMS)), st.booleans())
def test_any_stack_keeps_each_points_matrix_positive_semi_definite(names, form, smooth):
    features = Features(points(4, 3), torch.cat([points(4, 3), 50 * points(2, 3, 1), torch.zeros(1, 3)]))
    for name in names:
        features, kl = shaken(LAYERS[name](FORMS[form]))(features, 2, smooth)
        ii, ti, t = features.blocks()
        top = torch.cat([ii[:, None].expand(-1, 7, -1, -1), ti[..., None]], -1)
        values = torch.linalg.eigvalsh(torch.cat([top, torch.cat([ti, t[..., None]], -1)[..., None, :]], -2))
        assert (values[..., 0] >= -1e-12 * values[..., -1]).all()
        assert (kl >= 0).all()


def test_the_output_layer_is_regression_on_its_pseudo_data():
    layer, z, x, v = (
        OutputLayer(4, 2, kernels.Matern(), level=3.0, scale=2.0),
        points(4, 2),
        points(5, 2, 1),
        points(4, 2, 2),
    )
    layer.precision = precision = gram(points(4, 6, 3))
    layer.shift = precision @ v
    got, k, across = layer(Features(z, x)), layer.kernel(z).to_dense(), layer.kernel(x, z).to_dense()
    gain = across @ (k + precision.inverse()).inverse()
    assert_close(got.mean, 3 + 2 * gain @ v, atol=1e-5, rtol=0)
    assert_close(got.variance, 4 * (1 - (gain * across).sum(1)), atol=1e-5, rtol=0)
    covariance = (k.inverse() + precision).inverse()
    posterior = torch.distributions.MultivariateNormal((covariance @ layer.shift).T, covariance)
    prior = torch.distributions.MultivariateNormal(torch.zeros(4).double(), k)
    assert_close(got.kl, torch.distributions.kl_divergence(posterior, prior).sum(), atol=1e-5, rtol=0)


def test_with_the_rows_as_pseudo_data_the_bound_is_the_evidence():
    layer, x, y, noise = OutputLayer(6), points(6, 2), points(6, 1, 1), torch.full((6,), 0.3).double()
    layer.precision, layer.shift = torch.diag(1 / noise), y / 0.3
    expected = stats.multivariate_normal(cov=layer.kernel(x).to_dense().detach() + torch.diag(noise)).logpdf(y[:, 0])
    mean, variance, kl = (part.detach() for part in layer(Features(x, x)))
    assert (stats.norm(mean, 0.3**0.5).logpdf(y).sum() - variance.sum() / 0.6 - kl).item() == pytest.approx(
        expected, abs=1e-5
    )
    assert layer.log_evidence(x[None], y[:, 0], noise).item() == pytest.approx(expected)

    hidden = at_prior(GPLayer(6, 1))
    hidden.raw_strength.fill_(-math.log(0.3) / 2), hidden.targets.copy_(y)
    lower = torch.linalg.cholesky(hidden.kernel(x).to_dense())
    draw = hidden.draw(lower, 5)
    each = stats.norm(lower @ draw.whitened[1:], 0.3**0.5).logpdf(y).sum((1, 2)) + draw.log_ratio().numpy()
    np.testing.assert_allclose(each, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rbf", "matern 3/2", "matern 5/2"])
def test_hand_written_gradients(name, monkeypatch):
    monkeypatch.setattr("dkgp.models.processes.projection._ENTRIES", {"cpu": 30})
    shapes, kernel = [(3, 5, 2), (3, 4, 2), (3, 4, 4), (3, 4, 2)], FORMS[name]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert_close(project(kernel, *tensors), project(kernel, *tensors, twice=True))
    assert torch.autograd.gradcheck(lambda *parts: project(kernel, *parts[:4]), [*tensors, *kernel.parameters()])
    assert torch.autograd.gradgradcheck(lambda a, b, *_: between(kernel, a, b), [*tensors[:2], *kernel.parameters()])
    assert torch.autograd.gradcheck(lambda rows: linalg.cholesky_and_inverse(gram(rows))[:2], tensors[0].mT)
    noise, layer = torch.full((5,), 0.2, dtype=torch.float64, requires_grad=True), OutputLayer(4, kernel=kernel)
    assert torch.autograd.gradcheck(
        lambda rows, noise: layer.log_evidence(rows, points(5, 1)[:, 0], noise), [tensors[0], noise]
    )
