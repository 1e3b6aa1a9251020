"""Predictions that average over the hyperparameters."""

import gpytorch
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from scipy.stats import gamma, multivariate_normal, norm

import dkgp
from dkgp import kernels
from dkgp.training.sampling import sample
from tests.problems import base, dense_gp, real_table

X, Y, X_TEST, Y_TEST = base(rows=12)


@pytest.fixture(scope="module")
def model():
    return dkgp.GPRegressor().fit(X, Y)


def test_the_chains_reach_a_skewed_density_from_a_poor_approximation():
    def log_density(points):  # the logarithms of Gamma(3) variables
        return (3 * points - points.exp()).sum(1)

    points = sample(log_density, 6 * torch.eye(4).double(), 1000, 48, torch.Generator().manual_seed(0)).points
    levels = [0.05, 0.5, 0.95]
    assert_allclose(gamma(3).cdf(np.quantile(points.exp(), levels)), levels, atol=0.025)


@pytest.mark.slow
@pytest.mark.parametrize("own_prior", [False, True])
def test_the_average_is_a_quadrature_over_the_lengthscale(own_prior):
    x, y, query = X[:6, :1], np.sin(3 * X[:6, 0]), np.array([[0.45], [1.3]])
    logs = np.linspace(-7, 6, 500)
    prior = gamma(2, scale=1 / 3).logpdf(np.exp(logs)) + logs if own_prior else norm(np.log(x.std()), 1.7).logpdf(logs)
    each = [dense_gp(lambda a, b, s=s: np.exp(-((a - b.T) ** 2) / 2 / s**2), x, y, 0.05, query) for s in np.exp(logs)]
    weights = softmax(prior + [one[2] for one in each])
    mean = weights @ [one[0] for one in each]
    std = np.sqrt(weights @ [one[1].diagonal() + (one[0] - mean) ** 2 for one in each])

    options = {"lengthscale_prior": gpytorch.priors.GammaPrior(2.0, 3.0)} if own_prior else {}
    make = {"kernel": kernels.RBF(variance=1.0, fixed="variance", **options), "mean": "zero", "noise_variance": 0.05}
    found = [dkgp.GPRegressor(**make, random_state=s).fit(x, y).predict_dist(query, latent=True) for s in range(5)]
    assert_allclose((np.mean([one.mean for one in found], 0) - mean) / std, 0, atol=0.1)
    assert_allclose(np.mean([one.std for one in found], 0), std, rtol=0.08)


@pytest.mark.slow
def test_intervals_hold_on_eight_rows_where_a_point_estimates_do_not():
    held = {"auto": [], "point": []}
    for seed in range(25):
        x, y, x_test, y_test = base(seed, rows=8, noise=0.2)
        for option, record in held.items():
            low, high = dkgp.GPRegressor(hyperparameters=option).fit(x, y).predict_dist(x_test).interval(0.95)
            record.append(np.mean((low < y_test) & (y_test < high)))
    assert np.mean(held["point"]) < 0.9 < np.mean(held["auto"]) < 0.985


def test_the_fitted_attributes_are_the_point_estimates_but_for_the_noise(model):
    point = dkgp.GPRegressor(hyperparameters="point").fit(X, Y)
    assert (model.diagnostics_["hyperparameters"], point.diagnostics_["hyperparameters"]) == ("averaged", "point")
    for name in "lengthscales_", "log_marginal_likelihood_value_", "n_iter_":
        assert_allclose(getattr(model, name), getattr(point, name))
    added = dkgp.metrics.uncertainty(model.predict_dist(X_TEST[:2])).noise
    assert_allclose([*added, model.likelihood_.variance], model.noise_variance_)
    assert isinstance(model.posterior_, dkgp.models.ExactPosterior)
    assert model.posterior_.log_marginal_likelihood == point.posterior_.log_marginal_likelihood


def test_it_depends_on_no_order_and_no_units(model):
    expected = model.predict(X_TEST, return_std=True)
    other = dkgp.GPRegressor().fit(X[::-1, ::-1] * [1e4, -1e-3], 50 * Y[::-1] + 7)
    mean, std = other.predict(X_TEST[:, ::-1] * [1e4, -1e-3], return_std=True)
    assert_allclose([(mean - 7) / 50, std / 50], expected, atol=1e-6)


def test_the_joint_density_is_the_mixtures_and_follows_the_chain_rule(model):
    joint = model.predict_dist(X_TEST[:3], joint=True)
    each = [multivariate_normal(part.mean, part.covariance).logpdf(Y_TEST[:3]) for part in joint.components]
    assert joint.log_prob(Y_TEST[:3]) == pytest.approx(logsumexp(each) - np.log(len(each)))
    steps = [model.posterior_.condition_on(X_TEST[:i], Y_TEST[:i])(X_TEST[i : i + 1]) for i in range(3)]
    assert joint.log_prob(Y_TEST[:3]) == pytest.approx(sum(s.log_prob(Y_TEST[i]).item() for i, s in enumerate(steps)))


@pytest.mark.parametrize("kernel", [None, kernels.RBF(columns=0) + kernels.Linear()], ids=["radial", "sum"])
def test_each_component_is_an_exact_gp_and_leaves_out_repeated_rows(kernel):
    x, y = np.vstack([X, X[:3]]), np.r_[Y, Y[:3] + 0.2]
    weights = np.r_[2.0, np.ones(14)]
    model = dkgp.GPRegressor(kernel, mean="zero").fit(x, y, weights).partial_fit(X_TEST[:1], Y_TEST[:1])
    x, y, weights = np.vstack([x, X_TEST[:1]]), np.r_[y, Y_TEST[0]], np.r_[weights, 1]
    priors, left_out = model.posterior_._priors, model.leave_one_out().components
    for index in 0, 17:
        noise = priors.noise(torch.tensor(x))[index].numpy() / weights

        def covariance(a, b, index=index):
            return priors.kernels[index](torch.tensor(a), torch.tensor(b)).to_dense().numpy()

        got, (mean, wanted, _) = (
            model.predict_dist(X_TEST[1:5], True, True),
            dense_gp(covariance, x, y, noise, X_TEST[1:5]),
        )
        assert_allclose(got.components[index].mean, mean, atol=1e-7)
        assert_allclose(got.components[index].covariance, wanted, atol=1e-7)
        for row in 0, 5, 12, 15:
            rest = np.arange(16) != row
            mean, wanted, _ = dense_gp(covariance, x[rest], y[rest], noise[rest], x[[row]])
            found = left_out[index].mean[row], left_out[index].variance[row]
            assert_allclose(found, [mean[0], wanted[0, 0] + noise[row]], atol=1e-7)


def test_a_table_with_levels_and_gaps_is_averaged_and_saved(tmp_path):
    frame, y = real_table(rows=300)
    frame.loc[[2, 9], "concentration"] = np.nan
    model = dkgp.GPRegressor().fit(frame[:30], y[:30]).partial_fit(frame[30:33], y[30:33])
    dkgp.save(model, tmp_path / "model.dkgp")
    dist = dkgp.load(tmp_path / "model.dkgp").predict_dist(frame[33:])
    assert_allclose(dist.cdf(y[33:]), model.predict_dist(frame[33:]).cdf(y[33:]), atol=1e-9)
    assert len(dist.components) > 1
    assert np.mean(np.abs(dist.cdf(y[33:]) - 0.5) < 0.475) > 0.88
    parts = model.predict_components(frame[33:40])
    assert_allclose(sum(part.mean for part in parts.values()), model.predict(frame[33:40]), atol=1e-7)


def test_a_warp_sees_the_mixtures_moments(model):
    warped = dkgp.GPRegressor(warp="log").fit(X, np.exp(Y)).predict_dist(X_TEST[:9])
    mean, std = model.predict(X_TEST[:9], return_std=True)
    assert_allclose(warped.mean, np.exp(mean + std**2 / 2), rtol=1e-5)


def test_many_added_rows_end_the_averaging():
    grown, point = (dkgp.GPRegressor(hyperparameters=option).fit(X, Y) for option in ("auto", "point"))
    for one in grown, point:
        one.partial_fit(X_TEST[:200], Y_TEST[:200]).partial_fit(X_TEST[200:400], Y_TEST[200:400])
    assert grown.diagnostics_["hyperparameters"] == "point"
    assert_allclose(grown.predict(X_TEST[400:], True), point.predict(X_TEST[400:], True), atol=1e-9)


def test_what_auto_leaves_alone_can_be_asked_for():
    x, y = X_TEST[:120], Y_TEST[:120]
    point, averaged = (dkgp.GPRegressor(hyperparameters=option).fit(x, y) for option in ("auto", "averaged"))
    assert [one.diagnostics_["hyperparameters"] for one in (point, averaged)] == ["point", "averaged"]
    (mean, std), (other, wider) = (one.predict(X_TEST[120:], return_std=True) for one in (point, averaged))
    assert np.abs((other - mean) / std).mean() < 0.1
    assert np.median(wider / std) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"hyperparameters": "average"}, 12, "hyperparameters.*'averaged'"),
        ({"likelihood": "student_t"}, 12, "needs Gaussian noise.*'auto'"),
        ({"inference": "sparse"}, 12, "needs inference='exact'"),
        ({"kernel": kernels.DeepKernel(torch.nn.Linear(2, 2), kernels.RBF())}, 12, "has a network"),
        ({}, 1001, "at most 1,000 distinct rows"),
    ],
)
def test_refusals(options, rows, message):
    with pytest.raises((ValueError, dkgp.exceptions.TooLargeError), match=message):
        dkgp.GPRegressor(**{"hyperparameters": "averaged"} | options).fit(*base(rows=rows)[:2])


@pytest.mark.slow
def test_a_large_joint_prediction_takes_one_draw_at_a_time():
    model = dkgp.GPRegressor().fit(X, Y)
    large, small = (model.predict_dist(X_TEST[:count], joint=True) for count in (300, 6))
    assert_allclose(large.covariance[:6, :6], small.covariance, atol=1e-9)
    each = [
        one.log_prob(torch.tensor(Y_TEST[:300])) for one in model.posterior_(X_TEST[None, :300], joint=True).components
    ]
    assert large.log_prob(Y_TEST[:300]) == pytest.approx(logsumexp(np.ravel(each), b=1 / len(each)))
    assert_allclose(np.cov(large.sample(4000, 0)[:, :6].T), small.covariance, atol=0.15 * small.variance.max())


def test_a_function_of_two_columns_among_forty_is_not_taken_for_noise():
    x = np.random.default_rng(0).uniform(size=(230, 40))
    y = np.sin(4 * x[:, 0]) + x[:, 1]
    model = dkgp.GPRegressor().fit(x[:40], y[:40])
    assert model.diagnostics_["hyperparameters"] == "averaged"
    assert model.score(x[40:], y[40:]) > 0.9
