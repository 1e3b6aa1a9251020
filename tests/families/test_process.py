import gpytorch
import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import dkgp
from dkgp import DeepKernelProcessClassifier, DeepKernelProcessRegressor, kernels, likelihoods, models
from dkgp.exceptions import AccuracyWarning
from tests.problems import base, blots

X, Y, X_TEST, Y_TEST = base()
PRIORS = ["wishart", "inverse_wishart", "gp"]


def quick(**options):
    return DeepKernelProcessRegressor(**{"max_iter": 10, "n_inducing": 20, "n_draws": 6, "n_samples": 2} | options)


def covered(dist, y):
    low, high = dist.interval(0.95)
    return np.mean((low <= y) & (y <= high))


@pytest.fixture(scope="module")
def fitted():
    return quick(max_iter=40).fit(X, Y)


@pytest.mark.slow
@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.filterwarnings("ignore:.*each left out")  # intervals fail at the step
def test_depth_beats_the_exact_gp_on_a_step(prior):
    rng = np.random.default_rng(7)
    x = rng.uniform(-1, 1, (1100, 1))
    y = np.sign(x[:, 0]) + 0.05 * rng.normal(size=len(x))
    both = DeepKernelProcessRegressor(prior=prior, n_samples=2), dkgp.GPRegressor()
    deep, plain = (model.fit(x[:100], y[:100]).predict_dist(x[100:]) for model in both)
    assert deep.log_prob(y[100:]).mean() > plain.log_prob(y[100:]).mean() + 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        *({"prior": prior, "inference": way} for prior in PRIORS for way in ("exact", "variational")),
        {"approximation": "gw", "depth": 2},
        {"approximation": "a-gw", "depth": 5},
        {"width": 30},
        {"batch_size": 30},
        {"dtype": "float32", "inference": "variational"},
        {"kernel": kernels.Matern(1.5, [0.3, 0.4])},
        {"kernel": kernels.RationalQuadratic() + kernels.Linear()},
        {"kernel": gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())},
        {"inducing_points": X[:25]},
    ],
    ids=lambda options: " ".join(str(value)[:15] for value in options.values()),
)
def test_each_form_fits_saves_and_conditions(options, tmp_path):
    model = quick(n_inducing=40, **options).fit(X, Y).partial_fit(X_TEST[:2], Y_TEST[:2])
    assert model.score(X_TEST, Y_TEST) > 0.9
    assert covered(model.predict_dist(X_TEST), Y_TEST) > 0.88
    dkgp.save(model, tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp")
    np.testing.assert_allclose(loaded.predict(X_TEST, True), model.predict(X_TEST, True), atol=1e-9)
    np.testing.assert_allclose(loaded.sample_prior(X[:4], 2), model.sample_prior(X[:4], 2), atol=1e-9)


@pytest.mark.slow
def test_the_arc_cosine_kernel_learns_a_kink():
    y, y_test = (np.abs(x[:, 0] - 0.5) + x[:, 1] for x in (X, X_TEST))
    assert quick(kernel=kernels.ArcCosine(), max_iter=60).fit(X, y + 0.02 * np.cos(1e3 * y)).score(X_TEST, y_test) > 0.9


def test_depth_1_is_a_plain_gp():
    model = quick(depth=1).fit(X, Y)
    layer = model.model_.outputs[0]
    kernel = kernels.Matern(2.5, model.lengthscales_, (layer.kernel.variance * layer.scale**2).item())
    plain = dkgp.GPRegressor(kernel, mean="zero", noise_variance=model.noise_variance_, optimize=False)
    mean, std = plain.fit(X, Y - layer.level.item()).predict(X_TEST, return_std=True)
    np.testing.assert_allclose(model.predict(X_TEST, True), [mean + layer.level.item(), std], atol=1e-7)
    assert model.log_marginal_likelihood_value_ == pytest.approx(plain.log_marginal_likelihood_value_)
    assert model.gram_matrices(X[:3]).shape == (0, 1, 3, 3)


@pytest.mark.parametrize("exact", [False, True])
def test_the_bound_is_below_the_evidence_by_monte_carlo_and_close_to_it(exact):
    x, y, noise = torch.tensor([[-1.0], [0.1], [0.8]]).double(), torch.tensor([0.5, -0.4, 0.9]).double(), 0.2
    hidden = [models.WishartLayer(3, 2), models.InverseWishartLayer(3)]
    model = models.DeepKernelProcess(
        models.InputLayer(x), hidden, models.OutputLayer(3), likelihoods.Gaussian(noise), n_rows=3, exact=exact
    )
    functions = model.sample_prior(x, 200_000, random_state=0).functions[..., 0]
    evidence = np.log(stats.norm(functions, noise**0.5).pdf(y).prod(1).mean())
    model.settle(x, y)
    assert evidence - 0.6 < model.elbo(x, y) < evidence + 0.02


@pytest.mark.slow
def test_a_loader_trains_composed_layers():
    x, y, x_test, y_test = (torch.tensor(part) for part in base(rows=600))
    hidden = [models.GPLayer(25, 2, kernels.Matern()), models.WishartLayer(25, 3)]
    model = models.DeepKernelProcess(models.InputLayer(x[:25], 0.5), hidden, models.OutputLayer(25), n_rows=600)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=100)
    model.start(x)
    dkgp.train(model, loader, max_iter=200, learning_rate=0.05)
    assert (model.posterior(loader).mean(x_test) - y_test).square().mean() < 0.1 * y_test.var()
    assert model.elbo(loader) == pytest.approx(model.elbo(x, y), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", ["student_t", "poisson", "heteroscedastic"])
def test_other_likelihoods(likelihood):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(500, 1))
    f = np.sin(5 * x[:, 0]) + 2
    noise = 0.1 * rng.standard_t(4, 500) if likelihood == "student_t" else 0.4 * x[:, 0] * rng.normal(size=500)
    y = rng.poisson(np.exp(f)) if likelihood == "poisson" else f + noise
    model = quick(likelihood=likelihood, max_iter=60).fit(x[:300], y[:300]).partial_fit(x[300:310], y[300:310])
    dist = model.predict_dist(x[310:])
    assert np.abs(model.predict_dist(x, latent=True).mean - f).mean() < 0.08
    assert covered(dist, y[310:]) > 0.9
    assert dist.std[:5] == pytest.approx(model.predict_dist(x[310:315]).sample(20_000, 0).std(0), rel=0.08)
    np.testing.assert_allclose(
        np.exp(dist.log_prob(y[310:])), dist.weights @ np.exp([c.log_prob(y[310:]) for c in dist.components])
    )


def test_the_mixture_agrees_with_its_components(fitted):
    posterior = fitted.posterior_.condition_on(X_TEST[:2], Y_TEST[:2])
    query = torch.tensor([[0.3, 0.3], [1.6, 1.4], [1.7, 1.4]], dtype=torch.float64)
    dist, joint = posterior(query), posterior(query, joint=True)
    assert dist.weights.std() > 0
    laws = [stats.norm(part.mean, part.std) for part in dist.components]
    np.testing.assert_allclose(dist.weights.numpy() @ [law.cdf(dist.quantile(0.2)) for law in laws], 0.2)
    np.testing.assert_allclose(dist.log_prob(0.5).exp(), dist.weights.numpy() @ [law.pdf(0.5) for law in laws])
    each = [stats.multivariate_normal(part.mean, part.covariance).pdf(dist.mean) for part in joint.components]
    assert joint.log_prob(dist.mean).exp().item() == pytest.approx(dist.weights.numpy() @ each)
    draws = dist.sample(20_000, torch.Generator().manual_seed(0))
    assert stats.kstest(dist.cdf(draws)[:, 1], "uniform").pvalue > 1e-3
    assert draws.T.corrcoef().triu(1).abs().max() < 0.03
    assert len(draws.unique()) == draws.numel()
    assert torch.autograd.gradcheck(lambda x: posterior(x).quantile(0.9), query.requires_grad_())


def test_a_prediction_too_large_to_keep_is_the_same(fitted, monkeypatch):
    labels = DeepKernelProcessClassifier(max_iter=3, n_inducing=10, n_draws=4).fit(X, np.digitize(Y, [0, 1]))

    def answers():
        dist, logits = fitted.predict_dist(X_TEST), labels.predict_dist(X_TEST, latent=True)
        return np.column_stack([dist.mean, dist.std, dist.cdf(Y_TEST), labels.predict_proba(X_TEST), logits.std])

    expected = answers()
    monkeypatch.setattr("dkgp.models.processes.posterior._MOST_KEPT", 1500)
    monkeypatch.setattr("dkgp.models.processes.posterior._CHUNK_ENTRIES", 1)
    monkeypatch.setattr("dkgp.models.processes.posterior._LEAST_CHUNK", 600)
    np.testing.assert_allclose(answers(), expected, atol=1e-10)


@pytest.mark.parametrize("prior", PRIORS)
def test_the_fixed_draws_have_the_laws_of_the_layers(prior):
    model = quick(prior=prior, n_draws=1500, n_inducing=8, inference="variational").fit(X, Y)
    x = torch.tensor([[0.5, 0.5], [1.5, 0.2], [40.0, 0.0], [-40.0, 9.0]], dtype=torch.float64)
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)
        trained = model.model_.outputs[0](model.model_(x, 1500)[0])
    fixed = model.posterior_(x, joint=True, latent=True)
    means = torch.stack([part.mean for part in fixed.components])
    assert min(stats.ks_2samp(means[:, i], trained.mean[:, i, 0]).pvalue for i in range(4)) > 1e-3
    prior_gram = model.sample_prior(x, 1500, return_gram=True)[1]
    assert model.gram_matrices(x)[0, :, 2:, 2:].mean(0) == pytest.approx(prior_gram[0, :, 2:, 2:].mean(0), abs=0.1)


@pytest.mark.slow
def test_many_added_rows_are_folded_in_and_leave_several_draws():
    x, y, x_test, y_test = base(1, rows=1500)
    model = quick(inference="variational", n_inducing=40, n_draws=16).fit(x[:40], y[:40])
    before = model.predict_dist(x_test).log_prob(y_test).mean()
    assert model.partial_fit(x[40:], y[40:]).predict_dist(x_test).log_prob(y_test).mean() > before + 0.1
    assert model.diagnostics_["effective_draws"] > 2
    assert model.posterior_._given._processes[0].size < 500


def test_a_surprise_that_leaves_one_draw_is_reported():
    with pytest.warns(AccuracyWarning, match=r"only 1\.\d of the 8 draws"):
        quick(n_draws=8).fit(X, Y).partial_fit(X_TEST[:4], Y_TEST[:4] + 30)


def test_the_kernel_is_the_mean_over_the_gram_matrices_and_serves_another_gp(fitted):
    g, base_kernel = (
        torch.tensor(fitted.gram_matrices(X[:5])[-1]) / fitted.kernel_.base.lengthscale**2,
        fitted.kernel_.base,
    )
    own = g.diagonal(dim1=1, dim2=2)
    expected = base_kernel.variance * base_kernel.map(own[:, :, None], g, own[:, None]).mean(0)
    assert_close(fitted.kernel_(torch.tensor(X[:5])).to_dense(), expected)
    assert dkgp.GPRegressor(fitted.kernel_, max_iter=5).fit(X, Y).score(X_TEST, Y_TEST) > 0.93


def test_shapes_of_prior_draws_and_gram_matrices(fitted):
    values, grams = fitted.sample_prior(X[:5], 3, return_gram=True)
    assert (values.shape, grams.shape, fitted.gram_matrices(X[:5]).shape) == ((5, 3), (2, 3, 5, 5), (2, 6, 5, 5))
    assert np.linalg.matrix_rank(grams[0, 0]) == 2
    both = quick(max_iter=1).fit(X, np.column_stack([Y, -Y]))
    assert (both.sample_prior(X[:5], 3).shape, both.gram_matrices(X[:5]).shape) == ((5, 2, 3), (2, 2, 6, 5, 5))


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["exact", "variational"])
@pytest.mark.parametrize("prior", PRIORS)
def test_awkward_tables(prior, inference):
    rng = np.random.default_rng(0)
    wide = np.column_stack([X, np.ones(60), 0.01 * rng.normal(size=(60, 300)) + X[:, :1]])
    for x, y in (X[:7], Y[:7]), (X[:5].repeat(12, 0), Y), (X[:, :1], Y), (wide, Y), (np.ones((60, 2)), Y), blots():
        mean, std = (
            quick(prior=prior, inference=inference, n_inducing=100, max_iter=4, n_draws=3).fit(x, y).predict(x, True)
        )
        assert np.abs(mean - y).mean() < 1.1 * y.std()
        assert ((std > 0) & (std < 10 * y.std())).all()


@pytest.mark.slow
def test_many_columns_do_not_let_the_inducing_points_overfit():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(400, 30))
    y = x.sum(1) / 30**0.5 + 0.05 * rng.normal(size=400)
    model = quick(prior="inverse_wishart", n_inducing=50, max_iter=400, n_samples=1).fit(x[:100], y[:100])
    assert covered(model.predict_dist(x[100:]), y[100:]) > 0.8


@pytest.mark.slow
def test_a_narrow_process_starts_from_the_plain_gps_function():
    x = np.random.default_rng(0).uniform(-1, 1, (380, 3))
    y = np.sin(3 * x[:, 0]) * x[:, 1] + x[:, 2] ** 2 + 0.05 * np.cos(1e4 * x[:, 0])
    assert quick(width=2, n_inducing=60, max_iter=100).fit(x[:80], y[:80]).score(x[80:], y[80:]) > 0.8


def test_a_fit_far_worse_than_the_plain_gps_is_reported():
    with pytest.warns(AccuracyWarning, match="for noise, where a plain GP took 1%"):
        quick(n_inducing=2, inference="variational", max_iter=40, learning_rate=0.3).fit(X, Y)


def test_a_failed_factorisation_is_recovered_and_reported(monkeypatch):
    calls, real = iter(range(10**6)), dkgp.linalg.cholesky_and_inverse

    def failing(matrix):
        return real(matrix * torch.nan if matrix.requires_grad and next(calls) == 30 else matrix)

    monkeypatch.setattr("dkgp.linalg.cholesky_and_inverse", failing)
    with pytest.warns(AccuracyWarning, match="earlier state 1 time"):
        model = quick(max_iter=30).fit(X, Y)
    assert (model.diagnostics_["recoveries"], model.n_iter_) == (1, 30)
    assert model.score(X_TEST, Y_TEST) > 0.9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning", "ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("inference", ["exact", "variational"])
@pytest.mark.parametrize("prior", PRIORS)
def test_a_wild_learning_rate_gives_no_nan(prior, inference):
    model = quick(prior=prior, inference=inference, learning_rate=1e3, max_iter=30).fit(X, Y)
    assert np.isfinite([*model.predict(X_TEST, True)]).all()
    assert model.diagnostics_["recoveries"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 0}, "depth must be at least 1"),
        ({"depth": 2.5}, "depth must be a whole number"),
        ({"width": 0}, "width must be at least 1"),
        ({"prior": "whishart"}, "prior='whishart'.*Did you mean 'wishart'"),
        ({"approximation": "abgw"}, "approximation='abgw'"),
        ({"n_inducing": "auto"}, "n_inducing must be a whole number"),
        ({"n_draws": 0}, "n_draws must be at least 1"),
        ({"kernel": kernels.Periodic()}, "Periodic has no Gram form.*Use RBF"),
        ({"kernel": kernels.RBF() + kernels.SpectralMixture()}, "SpectralMixture has no Gram form"),
        ({"kernel": kernels.RBF(columns=0)}, "reads only some columns"),
        ({"inference": "exact", "likelihood": "poisson"}, "inference='exact'"),
        ({"inference": "exact", "batch_size": 10}, "all rows at once"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick(**options).fit(X, Y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": [models.WishartLayer(4, 2)]}, r"\[4, 5\] inducing points"),
        ({"hidden": [torch.nn.Linear(2, 2)]}, "hidden must be a list of HiddenLayers"),
        ({"likelihood": likelihoods.Softmax(3)}, "n_outputs=3"),
        ({"likelihood": likelihoods.Poisson(), "exact": True}, "exact"),
    ],
)
def test_layers_that_do_not_fit_together(change, message):
    parts = {"inputs": models.InputLayer(X[:5]), "hidden": [], "output": models.OutputLayer(5), "n_rows": 60}
    with pytest.raises((ValueError, TypeError), match=message):
        models.DeepKernelProcess(**parts | change)


@pytest.mark.parametrize("estimator", [dkgp.DeepKernelProcessRegressor, dkgp.DeepKernelProcessClassifier])
def test_standardize_says_that_it_has_no_effect(estimator):
    x = np.linspace(40, 90, 16)[:, None]
    y, options = (x[:, 0] > 60).astype(int), {"max_iter": 2, "n_inducing": 5, "n_draws": 2}
    with pytest.warns(FutureWarning, match="standardize=False has no effect.*lengthscale"):
        raw = estimator(standardize=False, **options).fit(x, y)
    np.testing.assert_array_equal(raw.predict_dist(x).mean, estimator(**options).fit(x, y).predict_dist(x).mean)


def test_a_wide_table_with_a_missing_cell_is_saved(tmp_path):
    x = np.random.default_rng(0).normal(size=(20, 60))
    y, x[3, 50] = x[:, 0].copy(), np.nan
    model = dkgp.DeepKernelProcessRegressor(max_iter=2, n_inducing=6, n_draws=2).fit(x, y)
    dkgp.save(model, tmp_path / "model")
    np.testing.assert_allclose(dkgp.load(tmp_path / "model").predict(x, True), model.predict(x, True))
