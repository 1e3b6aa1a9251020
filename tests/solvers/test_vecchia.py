"""The nearest-neighbour GP, against the exact one and against dense algebra."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels as theirs
from gpytorch.means import ConstantMean
from sklearn.metrics import log_loss
from torch.testing import assert_close

import dkgp
from dkgp import GPClassifier, GPRegressor, kernels
from dkgp.data import Dataset
from dkgp.exceptions import AccuracyWarning, TooLargeError
from dkgp.gp.exact import ExactGP
from dkgp.gp.vecchia import VecchiaObjective
from dkgp.neighbors.metric import metrics
from dkgp.neighbors.ordering import ordered_blocks
from dkgp.posteriors.neighbors import Neighbors
from tests.problems import base

X, Y, QUERY, _ = base(rows=150)
KERNELS = {
    "cusp": lambda: kernels.Matern(0.5, [0.4, 0.7], 1.3),
    "smooth": lambda: kernels.RBF(0.3, 2.0),
    "sum": lambda: kernels.Sum(
        slow=kernels.RBF(1.0, 1.0) + kernels.Linear(0.3),
        cycle=kernels.Periodic(0.4, 1.0, 0.5, columns=0) * kernels.RBF(2.0, 1.0),
        rough=kernels.Matern(1.5, 0.05, 0.1),
    ),
    "foreign": lambda: theirs.ScaleKernel(theirs.RQKernel() + theirs.PolynomialKernel(2)),
    "sphere": lambda: kernels.Geographic(kernels.Matern(1.5, 40.0, 1.0), 0, 1),
}


def fixed(kernel, inference="vecchia", **options):
    return GPRegressor(kernel, inference=inference, optimize=False, **{"noise_variance": 0.02} | options)


def process_of(model):
    return model.posterior_._processes[0]


# Inducing points carry the error of a fitted mean only approximately; see test_trend.py.
@pytest.mark.parametrize(("points", "mean"), [("auto", "constant"), (15, ConstantMean())])
@pytest.mark.parametrize("name", KERNELS)
def test_with_all_earlier_rows_as_neighbours_it_is_the_exact_gp(name, points, mean):
    rng = np.random.default_rng(0)
    x, y = np.vstack([X, X[:20]]), np.r_[Y, Y[:20] + 0.1 * rng.normal(size=20)]
    rows = {"sample_weight": rng.uniform(0.5, 2, 170), "noise_variance": rng.uniform(0.01, 0.05, 170)}
    exact = fixed(KERNELS[name](), "exact", mean=mean, noise_variance=None).fit(x, y, **rows)
    model = fixed(KERNELS[name](), mean=mean, noise_variance=None, n_neighbors=149, n_inducing=points).fit(x, y, **rows)
    assert isinstance(process_of(model), Neighbors)
    assert (model.diagnostics_["n_inducing"] > 0) == (points == 15)
    assert model.log_marginal_likelihood_value_ == pytest.approx(exact.log_marginal_likelihood_value_, abs=1e-8)
    for got, expected in zip(*(one.predict(QUERY[:30], return_cov=True) for one in (model, exact)), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-8, rtol=0)
    pairs = [(model.leave_one_out(), exact.leave_one_out())]
    pairs += zip(*(one.predict_components(QUERY[:30]).values() for one in (model, exact)), strict=True)
    for got, expected in pairs:
        np.testing.assert_allclose([got.mean, got.variance], [expected.mean, expected.variance], atol=1e-8, rtol=0)


@pytest.mark.parametrize(("points", "mean"), [("auto", "constant"), (15, ConstantMean())])
@pytest.mark.parametrize("added", [3, 40])
def test_added_rows_are_exact_too_if_all_are_neighbours(points, mean, added):
    more = np.vstack([QUERY[: added - 2], X[:1], QUERY[:1]]), np.linspace(-1, 1, added)
    options = {"n_neighbors": 500, "n_inducing": points, "mean": mean}
    model, exact = (
        fixed(KERNELS["sum"](), name, **options).fit(X, Y).partial_fit(*more) for name in ("vecchia", "exact")
    )
    pairs = [(model.predict_dist(QUERY[-20:]), exact.predict_dist(QUERY[-20:]))]
    pairs += [(model.leave_one_out(), exact.leave_one_out())] if added > 8 or points == "auto" else []
    pairs += zip(*(one.predict_components(QUERY[-20:]).values() for one in (model, exact)), strict=True)
    for got, expected in pairs:
        np.testing.assert_allclose([got.mean, got.variance], [expected.mean, expected.variance], atol=1e-7, rtol=0)


def test_a_prediction_is_kriging_from_the_nearest_rows_in_the_kernels_metric():
    kernel = kernels.Matern(1.5, [0.1, 2.0], 1.0)
    model = fixed(kernel, n_neighbors=7, mean="zero").fit(X, Y)
    for point in QUERY[:5]:
        near = np.argsort(np.linalg.norm((X - point) / [0.1, 2.0], axis=1))[:7]
        local = fixed(kernel, "exact", mean="zero").fit(X[near], Y[near])
        np.testing.assert_allclose(model.predict([point], True), local.predict([point], True), atol=1e-10)


def test_leaving_a_row_out_is_a_fit_without_it():
    make = lambda: fixed(KERNELS["cusp"](), n_neighbors=9, mean="zero")  # noqa: E731
    found = make().fit(X, Y).leave_one_out()
    for i in range(0, 150, 30):
        expected = make().fit(np.delete(X, i, 0), np.delete(Y, i)).predict(X[[i]], True)
        np.testing.assert_allclose([found.mean[[i]], found.std[[i]]], expected, atol=1e-10)


@pytest.mark.slow
def test_the_joint_covariance_is_that_of_the_errors_under_the_exact_prior():
    kernel, query = KERNELS["cusp"](), torch.tensor(QUERY[:40])
    posterior = fixed(kernel, n_neighbors=6, mean="zero").fit(X, Y).posterior_
    unit = lambda i: fixed(kernel, n_neighbors=6, mean="zero").fit(X, np.eye(150)[i]).posterior_.mean(query)  # noqa: E731
    errors = torch.cat([-torch.stack([unit(i) for i in range(150)], 1), torch.eye(40)], 1)
    prior = kernel(torch.cat([torch.tensor(X), query])).to_dense().detach()
    prior.diagonal()[:150] += 0.02
    assert_close(posterior(query, joint=True, latent=True).covariance, errors @ prior @ errors.T)


def test_large_joint_covariances_are_tiled_without_a_change(monkeypatch):
    posterior, x = fixed(KERNELS["sum"](), n_neighbors=4, n_inducing=10).fit(X, Y).posterior_, torch.tensor(QUERY[:120])
    expected = posterior(x, joint=True).covariance
    for name, value in {"_PAIRS_TOGETHER": 50, "_TILE_ENTRIES": 500, "_MOST_ENTRIES": 9000}.items():
        monkeypatch.setattr(f"dkgp.neighbors.stencils.{name}", value)
    monkeypatch.setattr("dkgp.posteriors.innovations._FEATURE_ENTRIES", 300)
    assert_close(posterior(x, joint=True).covariance, expected)
    assert_close(posterior(x.view(6, 20, 2), joint=True).covariance[2], expected[40:60, 40:60])
    assert torch.linalg.eigvalsh(expected).min() > 0


@pytest.mark.slow
@pytest.mark.parametrize("points", ["auto", 20])
def test_paths_gradients_and_conditioning_with_few_neighbours(points):
    solver = dkgp.solvers.Vecchia(n_neighbors=8, n_inducing=points, max_inducing=1)  # "auto" is then none
    posterior = fixed(KERNELS["sum"](), solver).fit(X, Y).posterior_
    x = torch.tensor(np.vstack([QUERY[:4], QUERY[:3] + 0.01]))
    law = posterior(x, joint=True, latent=True)
    paths = posterior.sample_paths(4000, torch.Generator().manual_seed(0))
    values = paths(x)
    assert_close(paths(x[2:4]), values[:, 2:4])
    assert ((values.mean(0) - law.mean) / law.std).abs().max() < 0.08
    assert ((values.T.cov() - law.covariance) / law.std.outer(law.std)).abs().max() < 0.15
    assert paths.error < 0.05

    after = posterior.condition_on(x[:2], x.new_tensor([1.0, -1.0]))(x[2:], joint=True, latent=True)
    gain = torch.linalg.solve(law.covariance[:2, :2] + 0.02 * torch.eye(2).double(), law.covariance[:2, 2:]).T
    assert_close(after.mean, law.mean[2:] + gain @ (x.new_tensor([1.0, -1.0]) - law.mean[:2]))
    assert_close(after.covariance, law.covariance[2:, 2:] - gain @ law.covariance[:2, 2:])

    def moments(points):
        return (found := posterior(points, joint=True)).mean, found.covariance

    assert torch.autograd.gradcheck(moments, x[:3].requires_grad_())


def test_more_neighbours_come_closer_to_the_exact_gp_and_so_do_inducing_points():
    x, y, query, _ = base(rows=600)
    exact = fixed(kernels.Matern(2.5, 0.6, 2.0), "exact").fit(x, y)

    def gaps(**options):
        model = fixed(kernels.Matern(2.5, 0.6, 2.0), **options).fit(x, y)
        evidence = abs(model.log_marginal_likelihood_value_ - exact.log_marginal_likelihood_value_)
        return np.array([np.abs(model.predict(query) - exact.predict(query)).mean(), evidence])

    few, many, full_scale = gaps(n_neighbors=4), gaps(n_neighbors=64), gaps(n_neighbors=4, n_inducing=100)
    assert (many < few / 4).all()
    assert (full_scale < few / 10).all()


@pytest.mark.parametrize("known", [0, 37])
@pytest.mark.parametrize(("rows", "neighbors", "columns"), [(100, 2, 1), (257, 16, 2), (300, 40, 15), (90, 50, 2)])
def test_each_row_is_in_one_block_and_its_neighbours_come_before_it(rows, neighbors, columns, known):
    x = torch.rand(rows, columns, generator=torch.Generator().manual_seed(rows), dtype=torch.float64)
    blocks = ordered_blocks(metrics(kernels.RBF(1.0), x), x, neighbors, known=known)
    seen = set(range(known))
    for block in blocks.index.tolist():
        near, own = ([i for i in part if i >= 0] for part in (block[: -blocks.own], block[-blocks.own :]))
        assert len(set(near)) == len(near) >= min(len(seen), neighbors) // 2
        assert set(near) <= seen
        assert not seen & set(own)
        seen |= set(own)
    assert seen == set(range(rows))


@pytest.mark.parametrize("kernel", [None, kernels.Matern(0.5), kernels.RBF(0.5), KERNELS["sum"]()])
def test_the_likelihood_and_its_gradient_are_those_of_dense_conditionals(kernel):
    x, y = torch.tensor(np.vstack([X, X[:9]])), torch.tensor(np.r_[Y, Y[:9] + 0.1])
    model = ExactGP.for_data(x, y, kernel=kernel, mean="linear")
    data, _ = model.replicates(Dataset.of(x, y))
    blocks = ordered_blocks(metrics(model.kernel, data.x), data.x, 14)
    level = model.likelihood(data.x)
    whole = model.kernel(data.x).to_dense() + torch.diag(level / data.precision)

    def density(index):
        index = index[index >= 0]
        law = torch.distributions.MultivariateNormal(model.mean(data.x[index]), whole[index][:, index])
        return law.log_prob(data.y[index])

    earlier = sum(density(block[: -blocks.own]) for block in blocks.index[1:])
    expected = earlier - sum(map(density, blocks.index)) + data.scatter_loss(level) - model.log_prior()
    objective = VecchiaObjective(model, data, True, blocks)
    assert objective.value() == pytest.approx(expected.item(), abs=1e-7)
    assert_close(loss := objective.loss(), expected)
    assert_close(objective.gradient(loss), objective.gradient(expected), atol=1e-6, rtol=1e-6)


def test_the_closed_form_curvature_is_the_differenced_one():
    model = ExactGP.for_data(*map(torch.tensor, (X, Y)))
    data, _ = model.replicates(Dataset.of(X, Y))
    found = []
    for radial in True, False:
        objective = VecchiaObjective(model, data, True, ordered_blocks(metrics(model.kernel, data.x), data.x, 14))
        objective._is_radial = radial
        objective.gradient(objective.loss())
        found.append(objective.curvature())
    assert_close(*found, rtol=1e-3, atol=1e-3)


def test_the_compiled_factors_are_lapacks():
    from dkgp._native import small_factors

    for size in 1, 5, 16, 33, 70:
        z = torch.randn(2**16 // size**2 + 1, size, 3, generator=torch.Generator().manual_seed(0)).double()
        if not small_factors.suits(matrices := z @ z.mT + torch.eye(size)):
            pytest.skip("needs a C compiler")
        assert_close(small_factors.lower_factors(matrices), torch.linalg.cholesky(matrices))
    assert small_factors.lower_factors(-matrices).diagonal(dim1=1, dim2=2).isnan().all()


def test_a_periodic_term_finds_rows_whole_cycles_away():
    t = np.arange(600.0)[:, None]
    y = np.sin(2 * np.pi * t[:, 0] / 50)
    kernel = kernels.Periodic(50.0, 0.5, 1.0) + kernels.Matern(0.5, 2.0, 1e-4)
    model = fixed(kernel, dkgp.solvers.Vecchia(n_neighbors=10, max_inducing=1), noise_variance=1e-4).fit(t, y)
    assert model.diagnostics_["n_inducing"] == 0
    np.testing.assert_allclose(model.predict(t[:50] + 700), y[:50], atol=0.03)


def test_the_order_of_the_rows_and_ties_on_a_grid_do_not_matter(tmp_path):
    x = np.indices((40, 40)).reshape(2, -1).T.astype(float)
    y, order = np.sin(x / 3).sum(1), np.random.default_rng(0).permutation(1600)
    make = lambda: fixed(kernels.Matern(1.5, 5.0, 1.0), n_neighbors=6)  # noqa: E731
    model, query = make().fit(x[:1400], y[:1400]).partial_fit(x[1400:], y[1400:]), x[::7] + 0.5
    np.testing.assert_allclose(
        make().fit(x[order], y[order]).predict(query), make().fit(x, y).predict(query), atol=1e-12
    )
    dkgp.save(model, tmp_path / "grid.dkgp")
    for copy in dkgp.load(tmp_path / "grid.dkgp"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(copy.predict(query, True), model.predict(query, True))


@pytest.mark.slow
def test_a_map_across_the_date_line_and_a_pole():
    rng = np.random.default_rng(0)
    places = pd.DataFrame({"lat": np.r_[rng.uniform(75, 90, 3000), [90] * 20], "lon": rng.uniform(-180, 180, 3020)})

    def field(at):
        north, east = np.radians(at.lat), np.radians(at.lon)
        return (np.sin(40 * np.cos(north) * np.cos(east)) + np.cos(30 * np.cos(north) * np.sin(east))).to_numpy()

    model = GPRegressor(kernels.Geographic(), inference="vecchia").fit(
        places, field(places) + 0.05 * rng.normal(size=3020)
    )
    seam = pd.DataFrame({"lat": np.linspace(76, 90, 50), "lon": 180.0})
    np.testing.assert_allclose(model.predict(seam), model.predict(seam.assign(lon=-180.0)), atol=1e-8)
    assert np.abs(model.predict(seam) - field(seam)).mean() < 0.04
    assert model.noise_variance_**0.5 == pytest.approx(0.05, rel=0.1)
    with pytest.raises(ValueError, match="latitude"):
        model.predict(seam.assign(lat=91))


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", ["poisson", "student_t", "heteroscedastic", 2, 3])
def test_other_likelihoods_reach_the_variational_optimum(likelihood):
    rng, f = np.random.default_rng(0), np.sin(5 * X).sum(1)
    options = {"kernel": kernels.Matern(2.5, 0.4, 2.0), "optimize": False, "n_inducing": 150}
    if isinstance(likelihood, int):
        kind, y = GPClassifier, np.digitize(f + 0.4 * rng.normal(size=150), [0.5, -0.5][: likelihood - 1][::-1])
    else:
        kind, y = GPRegressor, rng.poisson(np.exp(f)) if likelihood == "poisson" else Y
        options["likelihood"] = likelihood
    dense = kind(inference="variational", **options).fit(X, y)
    model = kind(n_neighbors=150, **options | {"n_inducing": "auto"}).fit(X, y)
    got, expected = (one.predict_dist(QUERY, latent=True) for one in (model, dense))
    exact = likelihood in ("poisson", 2, 3)  # the others also learn their noise
    assert model.diagnostics_["settled"]
    assert (np.abs(got.mean - expected.mean) / expected.std).max() < (0.05 if exact else 0.6)
    assert model.log_marginal_likelihood_value_ == pytest.approx(
        dense.log_marginal_likelihood_value_, abs=0.05 if exact else 3
    )


@pytest.mark.slow
def test_a_classifier_learns_a_fine_pattern():
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 600, (7000, 1))
    p = 1 / (1 + np.exp(-4 * np.sin(2 * t[:, 0])))
    y = rng.random(7000) < p
    model = GPClassifier().fit(t[:6000], y[:6000])
    assert model.diagnostics_["inference"] == "vecchia"
    assert log_loss(y[6000:], model.predict_proba(t[6000:])) < log_loss(y[6000:], p[6000:]) + 0.08


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (2.5, (TypeError, ValueError)), ("many", ValueError), (10**6, TooLargeError)]
)
def test_a_bad_neighbour_count_is_refused_before_any_work(count, error, monkeypatch):
    monkeypatch.setattr(ExactGP, "for_data", None)
    with pytest.raises(error, match="n_neighbors"):
        GPRegressor(inference="vecchia", n_neighbors=count).fit(np.arange(3e5)[:, None], np.zeros(300_000))


@pytest.mark.parametrize("rows", [400, pytest.param(2000, marks=pytest.mark.slow)])
def test_the_components_of_a_sum_of_global_terms_are_the_exact_ones(rows):
    x, y, query, _ = base(rows=rows)
    kernel = kernels.Sum(first=kernels.RBF(0.3, 1.0, columns=0), second=kernels.Matern(2.5, 0.5, 1.0, columns=1))
    got, expected = (
        fixed(kernel, name, n_neighbors=8).fit(x, y).predict_components(query) for name in ("vecchia", "exact")
    )
    np.testing.assert_allclose(got["first"].mean, expected["first"].mean, atol=1e-3)


def test_repeats_that_conflict_with_a_known_noise_are_announced():
    with pytest.warns(AccuracyWarning, match="At 5 input"):
        fixed(KERNELS["cusp"](), noise_variance=0).fit(np.r_[X, X[:5]], np.r_[Y, Y[:5] + 1])


def test_longitudes_in_other_units_are_refused():
    with pytest.raises(ValueError, match="not in degrees"):
        fixed(KERNELS["sphere"]()).fit(X * [1, 1e5], Y)
