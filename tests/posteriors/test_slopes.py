"""The slopes of posteriors, against closed forms, differences and Monte Carlo."""

import gpytorch
import numpy as np
import pytest
import torch

import dkgp
from dkgp import infinite, kernels
from dkgp.posteriors import Rescaled
from dkgp.posteriors.derivatives import jacobian
from dkgp.posteriors.slopes import slopes
from dkgp.posteriors.transformed import Transformed
from tests.problems import base, points

X, Y, NEW, NEW_Y = base(rows=40)
QUERY = np.r_[NEW[:6], X[:4]]
SCALES, VARIANCE, NOISE = np.array([0.3, 0.5]), 2.0, 0.01
S3, S5 = np.sqrt(3), np.sqrt(5)
# Each profile k(r), and −k′(r) / r.
PROFILES = {
    np.inf: (lambda r: np.exp(-(r**2) / 2), lambda r: np.exp(-(r**2) / 2)),
    1.5: (lambda r: (1 + S3 * r) * np.exp(-S3 * r), lambda r: 3 * np.exp(-S3 * r)),
    2.5: (lambda r: (1 + S5 * r + 5 * r**2 / 3) * np.exp(-S5 * r), lambda r: 5 / 3 * (1 + S5 * r) * np.exp(-S5 * r)),
}


def closed_form(nu, query):
    value, rate = PROFILES[nu]
    among, offsets = (X[:, None] - X) / SCALES, (query[:, None] - X) / SCALES
    inverse = np.linalg.inv(VARIANCE * value(np.linalg.norm(among, axis=-1)) + NOISE * np.eye(len(X)))
    cross = -VARIANCE * rate(np.linalg.norm(offsets, axis=-1))[..., None] * offsets / SCALES
    variance = VARIANCE * rate(0.0) / SCALES**2 - np.einsum("mid,ij,mjd->md", cross, inverse, cross)
    return np.einsum("mid,i->md", cross, inverse @ Y), np.sqrt(variance)


def fixed(kernel, **options):
    return dkgp.GPRegressor(kernel, mean="zero", noise_variance=NOISE, optimize=False, **options).fit(X, Y)


def quick(y=Y, x=X, kernel=None, **options):
    return dkgp.GPRegressor(kernel, max_iter=8, hyperparameters="point", **options).fit(x, y)


def differences(function, x, step=1e-5):
    """Central differences `(..., m, d, ...)` of a function, whose values have the rows on their first axis."""
    return np.stack([function(x + e) - function(x - e) for e in step * np.eye(x.shape[1])], 1) / (2 * step)


def drawn_slopes(model, x, link, n=20_000, step=1e-3):
    """Slopes `(n, m, d, ...)` of a function of joint draws of the latent function."""
    each = []
    for shift in step * np.eye(x.shape[1]):
        dist = model.predict_dist(np.r_[x + shift, x - shift], joint=True, latent=True)
        ahead, behind = np.split(link(dist.sample(n, torch.Generator().manual_seed(0))), 2, 1)
        each.append((ahead - behind) / (2 * step))
    return np.stack(each, 2)


@pytest.mark.parametrize("nu", PROFILES)
def test_an_exact_gp_matches_the_closed_form_at_new_and_training_rows(nu):
    kernel = kernels.RBF(SCALES, VARIANCE) if np.isinf(nu) else kernels.Matern(nu, SCALES, VARIANCE)
    found = fixed(kernel).predict_gradient(QUERY, return_std=True)
    np.testing.assert_allclose(found, closed_form(nu, QUERY), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(("nu", "error"), [(np.inf, 1e-6), (2.5, 1e-6), (1.5, 2e-4)])
def test_gpytorchs_kernels_come_close_to_it_by_differences(nu, error):
    inner = gpytorch.kernels.RBFKernel if np.isinf(nu) else lambda **more: gpytorch.kernels.MaternKernel(nu, **more)
    kernel = gpytorch.kernels.ScaleKernel(inner(ard_num_dims=2)).double()
    kernel.base_kernel.lengthscale, kernel.outputscale = torch.tensor(SCALES), VARIANCE
    found = fixed(kernel, standardize=False).predict_gradient(QUERY, return_std=True)
    np.testing.assert_allclose(found, closed_form(nu, QUERY), rtol=error, atol=1e-7)


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.RationalQuadratic(),
        kernels.Periodic(period=2.0) + kernels.Linear(),
        kernels.ArcCosine(),
        kernels.NormalizedGaussian(),
        kernels.Geographic(latitude=0, longitude=1),
        kernels.Mahalanobis(),
        kernels.NNGP(infinite.Sequential(infinite.Dense(bias_std=1.0), infinite.ReLU(), infinite.Dense())),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_other_kernels_have_the_variance_of_a_small_difference(kernel):
    model, step = quick(kernel=kernel), 2e-4
    twins = np.stack([QUERY[:, None] + sign * step * np.eye(2) for sign in (1, -1)], 2)
    covariance = model.posterior_(twins, joint=True, latent=True).covariance.numpy()
    expected = np.sqrt(covariance[..., 0, 0] + covariance[..., 1, 1] - 2 * covariance[..., 0, 1]) / (2 * step)
    np.testing.assert_allclose(model.predict_gradient(QUERY, return_std=True)[1], expected, rtol=0.01)


class Exponential(kernels.Kernel):
    variance = kernels.Hyperparameter()

    def covariance(self, x1, x2, diag):
        offsets = x1 - x2 if diag else x1[..., :, None, :] - x2[..., None, :, :]
        return self.variance * (-offsets.abs().sum(-1)).exp()


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.Matern(0.5),
        kernels.RBF() + kernels.Matern(0.5, columns=1),
        gpytorch.kernels.MaternKernel(0.5),
        gpytorch.kernels.PiecewisePolynomialKernel(0),
        kernels.NTK(infinite.Sequential(infinite.Dense(bias_std=1.0), infinite.ReLU(), infinite.Dense())),
        Exponential(),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_a_cusp_leaves_the_means_slope_and_refuses_its_std(kernel):
    model = quick(kernel=kernel)
    np.testing.assert_allclose(model.predict_gradient(NEW[:6]), differences(model.predict, NEW[:6]), atol=1e-4)
    for rows in QUERY, X[:1]:
        with pytest.raises(ValueError, match=r"return_std=True needs a smooth .* cusp.*Matern\(2.5\)"):
            model.predict_gradient(rows, return_std=True)


def test_a_log_warp_gives_the_slope_of_the_noisy_targets_mean():
    model = quick(np.exp(Y + np.random.default_rng(0).normal(0, 0.4, 40)), warp="log")
    noise = np.mean(
        model.posterior_.inner(X).variance.numpy() - model.posterior_.inner(X, latent=True).variance.numpy()
    )
    found, drawn = model.predict_gradient(QUERY, return_std=True), drawn_slopes(model, QUERY, lambda f: f)
    assert noise > 0.1
    np.testing.assert_allclose(found[0], differences(model.predict, QUERY), rtol=1e-6)
    np.testing.assert_allclose(found[1], np.exp(noise / 2) * drawn.std(0), rtol=0.04)


@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial", "binomial"])
def test_counts_have_the_slopes_of_their_mean_in_the_exposure_too(likelihood):
    random = np.random.default_rng(0)
    sizes, link = random.integers(5, 20, 40), (lambda f: 1 / (1 + np.exp(-f))) if likelihood == "binomial" else np.exp
    y = random.binomial(sizes, link(Y)) if likelihood == "binomial" else random.poisson(sizes * link(Y))
    model, query = quick(y, np.c_[X, sizes], likelihood=likelihood, exposure=2), np.c_[QUERY, np.arange(3, 13)]
    found, stds = model.predict_gradient(query, return_std=True)
    expected = differences(lambda x: model.predict(np.c_[x, query[:, 2]]), QUERY)
    np.testing.assert_allclose(found, np.c_[expected, model.predict(query) / query[:, 2]], rtol=1e-5, atol=1e-6)
    drawn = drawn_slopes(model, query, link)[..., :2] * query[:, 2:]
    rates = link(model.predict_dist(query, latent=True).sample(20_000, torch.Generator().manual_seed(0)))
    np.testing.assert_allclose(stds, np.c_[drawn.std(0), rates.std(0)], rtol=0.04)


@pytest.mark.parametrize("options", [{}, {"correlated_outputs": True}, {"warp": "asinh"}], ids=str)
def test_several_outputs_have_a_last_axis(options):
    model = quick(np.c_[Y, 100 * (Y + X[:, 0])], **options)
    found, stds = model.predict_gradient(QUERY, return_std=True)
    np.testing.assert_allclose(found, differences(model.predict, QUERY), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(stds, drawn_slopes(model, QUERY, lambda f: f).std(0), rtol=0.04)


def test_calibration_rescales_the_std_alone():
    model = quick()
    before = model.predict_gradient(QUERY, return_std=True)
    noisy = NEW_Y[:100] + np.random.default_rng(0).normal(0, 0.5, 100)
    wide = dkgp.conformalize(dkgp.calibrate(model, NEW[:100], noisy), NEW[100:200], NEW_Y[100:200])
    factor = wide.predict(QUERY, return_std=True)[1] / quick().predict(QUERY, return_std=True)[1]
    assert factor.min() > 2
    np.testing.assert_allclose(wide.predict_gradient(QUERY, return_std=True), [before[0], factor[:, None] * before[1]])


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifier_has_the_slopes_of_its_probabilities(classes):
    labels = np.digitize(Y + np.random.default_rng(0).normal(0, 0.5, 40), [0.3] if classes == 2 else [-0.3, 0.8])
    model, step = dkgp.GPClassifier(max_iter=8).fit(X, labels), 1e-3
    found, stds = model.predict_gradient(QUERY, return_std=True)
    np.testing.assert_allclose(found, differences(model.predict_proba, QUERY), atol=1e-5)
    for column, shift in enumerate(step * np.eye(2)):
        dist = model.posterior_(np.r_[QUERY + shift, QUERY - shift], joint=True)
        ahead, behind = dist.sample_probs(20_000, torch.Generator().manual_seed(0)).chunk(2, 1)
        np.testing.assert_allclose(stds[:, column], (ahead - behind).std(0) / (2 * step), rtol=0.05, atol=0.015)


def test_class_weights_move_the_slopes_and_their_std():
    model = dkgp.GPClassifier(max_iter=8, class_weight={False: 1, True: 5}).fit(X, Y + np.sin(99 * X[:, 0]) > 0.3)
    found, stds = model.predict_gradient(QUERY, return_std=True)
    np.testing.assert_allclose(found, differences(model.predict_proba, QUERY), atol=1e-5)
    shift = np.array([1e-3, 0])
    dist = model.posterior_(np.r_[QUERY + shift, QUERY - shift], joint=True)
    plain = dist.sample_probs(20_000, torch.Generator().manual_seed(0))[..., 1]
    ahead, behind = (5 * plain / (1 + 4 * plain)).chunk(2, 1)
    np.testing.assert_allclose(stds[:, 0, 1], (ahead - behind).std(0) / 2e-3, rtol=0.06)


class Curve(Transformed):
    """Thousands of multiples of one function. It has no joint covariance, and says its slopes' variances itself."""

    def __init__(self, inner):
        super().__init__(inner)
        self.basis, self.output_shape = torch.linspace(-1, 2, 3000, dtype=torch.float64), torch.Size([3000])

    def _values(self, values):
        return values[..., None] * self.basis

    def changed(self, base, latent):
        assert not base.joint
        return type(base)(self._values(base.mean), base.variance[..., None] * self.basis**2, event_dims=2)

    def _slope_variance(self, x, columns):
        return slopes(self.inner, x, columns.tolist(), True)[1][..., None] ** 2 * self.basis**2

    def _arguments(self):
        return {}


def test_a_posterior_of_many_outputs_takes_a_pass_for_each_column_and_supplies_its_own_variance(monkeypatch):
    curve, grad, calls = Curve(fixed(kernels.RBF(SCALES, VARIANCE)).posterior_), torch.autograd.grad, []
    monkeypatch.setattr(torch.autograd, "grad", lambda *args, **more: calls.append(1) or grad(*args, **more))
    mean, std = slopes(Rescaled(curve, torch.tensor(2.0)), torch.tensor(QUERY), [1], True)
    expected = np.stack(closed_form(np.inf, QUERY))[..., 1:, None] * curve.basis.numpy()
    np.testing.assert_allclose([mean, std], [expected[0], 2 * np.abs(expected[1])], rtol=1e-8)
    assert len(calls) < 10


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 2 * grad


def test_many_outputs_are_right_through_a_step_with_no_second_derivative():
    x, weights = points(5, 2).requires_grad_(), points(2, 9, seed=1)
    found = jacobian((Doubled.apply(x) + x) @ weights, x, torch.arange(2))
    torch.testing.assert_close(found, 3 * weights.expand(5, -1, -1))


class Tripled(torch.nn.Module):
    def forward(self, x):
        return Doubled.apply(x) + x


def test_a_variance_is_right_through_a_step_with_no_second_derivative():
    kernel = kernels.DeepKernel(Tripled(), kernels.RBF(3 * SCALES, VARIANCE))
    found = fixed(kernel, standardize=False).predict_gradient(QUERY, return_std=True)
    np.testing.assert_allclose(found, closed_form(np.inf, QUERY), rtol=1e-6)
