"""`censored=` through the estimators."""

import copy

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline

import dkgp
from dkgp.posteriors import layers

FAMILIES = {
    "variational": lambda **options: dkgp.GPRegressor(n_inducing=15, **options),
    "vecchia": lambda **options: dkgp.GPRegressor(inference="vecchia", **options),
    "deep": lambda **options: dkgp.DeepKernelRegressor(max_iter=40, n_inducing=12, **options),
    "process": lambda **options: dkgp.DeepKernelProcessRegressor(max_iter=80, n_inducing=12, n_draws=4, **options),
}
EVERY_FAMILY = ["vecchia", *(pytest.param(n, marks=pytest.mark.slow) for n in ("variational", "deep", "process"))]
quick = FAMILIES["vecchia"]


def readings(n=200, seed=0):
    """Inputs, readings that are clipped at both ends, their codes, and the true values, whose noise has sd 0.4."""
    random = np.random.default_rng(seed)
    X = random.uniform(-2, 2, (n, 1))
    truth = np.sin(1.5 * X[:, 0]) + 0.4 * random.normal(size=n)
    y = truth.clip(-1, 0.6)
    return X, y, np.sign(truth - y), truth


def assert_describes_the_truth(model, warp=lambda y: y):
    X, _, _, truth = readings(2000, seed=1)
    low, high = model.predict_dist(X).interval(0.95)
    assert 0.91 < np.mean((low < warp(truth)) & (warp(truth) < high)) < 0.985
    assert model.predict_dist([[1.05]]).quantile(0.5)[0] > warp(0.8)  # no reading is above 0.6


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_family_predicts_the_uncensored_value(family, tmp_path):
    X, y, codes, _ = readings(240)
    model = FAMILIES[family]().fit(X[:200], y[:200], censored=codes[:200])
    model.partial_fit(X[200:], y[200:], censored=codes[200:])
    assert_describes_the_truth(model)
    assert model.noise_variance_**0.5 == pytest.approx(0.4, abs=0.07)
    dkgp.save(model, tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp")
    np.testing.assert_allclose(loaded.sample_y(X[:4], 3), model.sample_y(X[:4], 3), rtol=1e-5)


@pytest.mark.slow
def test_linear_kernel_is_near_tobits_maximum_likelihood():
    random = np.random.default_rng(0)
    X = random.normal(size=(400, 2))
    truth, design = X @ [2.0, -1.0] + random.normal(size=400), np.c_[np.ones(400), X]
    y, above = np.minimum(truth, 0), truth > 0

    def loss(point):
        law = stats.norm(design @ point[:3], np.exp(point[3]))
        return -np.where(above, law.logsf(y), law.logpdf(y)).sum()

    best = optimize.minimize(loss, np.zeros(4)).x
    model = dkgp.GPRegressor(dkgp.kernels.Linear()).fit(X, y, censored=above)
    assert np.abs(model.predict(X) - design @ best[:3]).mean() < 0.05
    assert model.noise_variance_**0.5 == pytest.approx(np.exp(best[3]), rel=0.03)


def test_log_warp_has_a_jacobian_only_for_exact_rows():
    X, y, codes, _ = readings()
    warped, plain = quick(warp="log").fit(X, np.exp(y), censored=codes), quick().fit(X, y, censored=codes)
    assert_describes_the_truth(warped, np.exp)
    expected = plain.log_marginal_likelihood_value_ - y[codes == 0].sum()
    assert warped.log_marginal_likelihood_value_ == pytest.approx(expected, abs=0.01)
    for model, values in (warped, np.exp(y)), (plain, y):
        model.partial_fit(X[:20], values[:20], censored=codes[:20])
    np.testing.assert_allclose(warped.predict_dist(X).cdf(np.e), plain.predict_dist(X).cdf(1.0), atol=1e-3)
    assert warped.posterior_.log_jacobian == pytest.approx(-y[codes == 0].sum() - y[:20][codes[:20] == 0].sum())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*each left out")  # the fit that ignores the cap is told so
def test_learned_warp_is_not_misled_by_a_cap():
    random = np.random.default_rng(0)
    X = random.uniform(-2, 2, (100, 1))
    truth = np.exp(0.5 * X[:, 0] + 0.6 * random.normal(size=100))
    y = np.minimum(truth, 1.3)  # taken as exact, the pile at the cap asks for a straight line
    knees = [layers(quick(warp="learned").fit(X, y, censored=c).posterior_)[0].knee for c in (truth > y, 0 * y)]
    assert knees[0] >= 1.3 > knees[1]


@pytest.mark.parametrize("likelihood", ["poisson", "binomial"])
def test_capped_counts_with_an_exposure(likelihood):
    random = np.random.default_rng(0)
    X = np.c_[random.uniform(-2, 2, 200), random.integers(5, 30, 200)]
    share = 0.4 + 0.3 * np.sin(1.5 * X[:, 0])
    truth = random.poisson(X[:, 1] * share) if likelihood == "poisson" else random.binomial(X[:, 1].astype(int), share)
    model = quick(likelihood=likelihood, exposure=1).fit(X, np.minimum(truth, 8), censored=truth > 8)
    assert np.minimum(truth, 8).sum() < 0.85 * truth.sum()
    assert model.predict(X).sum() == pytest.approx(truth.sum(), rel=0.08)


def test_student_t_noise():
    X, y, codes, _ = readings()
    assert_describes_the_truth(quick(likelihood=dkgp.likelihoods.StudentT(8)).fit(X, y, censored=codes))


@pytest.mark.filterwarnings("ignore:.*each left out")  # the targets pile up at their cap
def test_no_censored_row_is_the_plain_fit():
    X, y, _, _ = readings(40)
    for options in {}, {"noise_variance": np.full(40, 0.1)}:
        found = dkgp.GPRegressor().fit(X, y, censored=np.zeros(40, bool), **options)
        np.testing.assert_array_equal(found.predict(X), dkgp.GPRegressor().fit(X, y, **options).predict(X))


def test_a_given_noise_stays_fixed():
    X, y, codes, _ = readings(60)
    assert quick(noise_variance=0.2).fit(X, y, censored=codes).noise_variance_ == 0.2


def test_weights_and_outputs_keep_their_own_codes():
    X, y, codes, truth = readings(90)
    repeats = np.arange(90) % 3
    index = np.repeat(np.arange(90), repeats)
    alone = quick().fit(X[index], y[index], censored=codes[index])
    frame, marks = pd.DataFrame({"a": truth, "b": y}), pd.DataFrame({"b": codes, "a": 0})
    both = quick().fit(X, frame, sample_weight=repeats, censored=marks)
    np.testing.assert_allclose(both.predict(X)[:, 1], alone.predict(X), atol=0.02)
    both.partial_fit(X, frame[["b", "a"]], censored=marks.to_numpy())
    np.testing.assert_allclose(both.predict(X)[:, 1], alone.partial_fit(X, y, censored=codes).predict(X), atol=0.02)


def test_validation_rows_may_be_censored():
    X, y, codes, _ = readings(160)
    model = quick().fit(X[:100], y[:100], censored=codes[:100], validation_data=(X[100:], y[100:], codes[100:]))
    law, y, codes = stats.norm(*model.predict(X[100:], return_std=True)), y[100:], codes[100:]
    expected = np.select([codes > 0, codes < 0], [law.logsf(y), law.logcdf(y)], law.logpdf(y)).mean()
    assert model.diagnostics_["validation_log_likelihood"] == pytest.approx(expected)
    assert model.diagnostics_["validation_rmse"] == pytest.approx(np.mean((law.mean() - y)[codes == 0] ** 2) ** 0.5)


@pytest.mark.parametrize("family", ["exact", "vecchia", *EVERY_FAMILY[2:]])
def test_a_plain_model_takes_a_censored_row(family, tmp_path):
    X, _, _, truth = readings(60)
    model = FAMILIES.get(family, dkgp.GPRegressor)().fit(X, truth)
    before, at = copy.deepcopy(model), [[2.4]]
    (mean,), (std,) = model.predict(at, return_std=True)
    model.partial_fit(at, [mean], censored=[True])
    # Bayes' rule, for a Gaussian value that is known to exceed its mean.
    expected = before.predict_dist(at).epistemic_variance[0] / std * (2 / np.pi) ** 0.5
    assert model.predict(at)[0] - mean == pytest.approx(expected, rel=0.2)
    dkgp.save(model, tmp_path / "model.dkgp")
    model = dkgp.load(tmp_path / "model.dkgp")
    if hasattr(model, "leave_one_out"):
        (*earlier, last), far = model.leave_one_out().mean, X[:, 0] < 0
        np.testing.assert_allclose(np.array(earlier)[far], before.leave_one_out().mean[far], atol=0.01)
        assert last == pytest.approx(mean, abs=0.02)


def test_a_stream_keeps_its_codes(tmp_path):
    X, y, codes, _ = readings()
    first = np.flatnonzero(codes == 0)[:10]
    rest = np.setdiff1d(np.arange(200), first)
    model = quick().partial_fit(X[first], y[first]).partial_fit(X[rest[:60]], y[rest[:60]], censored=codes[rest[:60]])
    dkgp.save(model, tmp_path / "model.dkgp")
    model = dkgp.load(tmp_path / "model.dkgp").partial_fit(X[rest[60:]], y[rest[60:]], censored=codes[rest[60:]])
    np.testing.assert_allclose(model.predict(X), quick().fit(X, y, censored=codes).predict(X), atol=1e-6)


def test_calibrated_models_take_censored_rows():
    X, y, codes, truth = readings(160)
    model = dkgp.calibrate(quick().fit(X[:80], y[:80], censored=codes[:80]), X[80:], truth[80:])
    before = model.predict([[0.0]])
    assert model.partial_fit([[0.0]], [-5.0], censored=[1]).predict([[0.0]]) == pytest.approx(before, abs=1e-3)


def test_pipelines_and_cross_validation_pass_the_codes_on():
    X, y, codes, _ = readings()
    found = cross_validate(
        make_pipeline(quick()), X, y, cv=2, params={"gpregressor__censored": codes}, return_estimator=True
    )
    assert min(one.predict([[1.05]])[0] for one in found["estimator"]) > 0.75


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"censored": [1, -1, 1, 1]}, "all rows of a target as censored"),
        ({}, {"censored": [1, 1, 1, 0], "sample_weight": [1, 1, 1, 0]}, "all rows of a target as censored"),
        ({}, {"censored": [0, 1]}, r"censored has shape \(2, 1\), but y has 4 rows"),
        ({}, {"censored": True}, "an entry for each row"),
        ({}, {"censored": [0, 2, 0, 0]}, "censored has 2.0, but must be 0 where y is exact"),
        ({}, {"censored": [0, np.nan, 0, 0]}, "censored has nan"),
        ({}, {"censored": ["no", "right", "no", "no"]}, "censored has 'no'"),
        ({}, {"noise_variance": np.ones(4)}, "cannot be combined with a noise_variance for each row"),
        ({"noise_variance": 0.0}, {}, "needs some noise"),
        ({"likelihood": "heteroscedastic"}, {}, "cannot be combined with the Heteroscedastic likelihood"),
        ({"likelihood": "poisson"}, {"censored": [-1, 0, 0, 0]}, "below 0, which the Poisson likelihood cannot give"),
        ({"inference": "exact"}, {}, "cannot serve the Censored likelihood"),
        ({"correlated_outputs": True}, {}, "correlated_outputs cannot be combined"),
    ],
)
def test_bad_input_is_refused(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        dkgp.GPRegressor(**options).fit(np.eye(4), np.arange(4.0), **{"censored": [0, 1, 0, 0]} | arguments)


def test_known_noise_and_censored_rows_cannot_follow_each_other():
    X, y, codes, _ = readings(30)
    for begin in "fit", "partial_fit":
        model = getattr(dkgp.GPRegressor(), begin)(X, y, noise_variance=np.linspace(0.1, 0.2, 30))
        with pytest.raises(ValueError, match="noise_variance for each row"):
            model.partial_fit(X[:1], y[:1], censored=[1])
        with pytest.raises(ValueError, match="noise_variance"):
            getattr(quick(), begin)(X, y, censored=codes).partial_fit(X[:1], y[:1], noise_variance=0.1)


@pytest.mark.parametrize("kind", [dkgp.LaplaceRegressor, dkgp.DeepKernelMachineRegressor])
def test_other_regressors_refuse(kind):
    for method in kind().fit, kind().partial_fit:
        with pytest.raises(ValueError, match=f"{kind.__name__} cannot fit censored targets"):
            method(np.eye(4), np.arange(4.0), censored=[0, 1, 0, 0])
