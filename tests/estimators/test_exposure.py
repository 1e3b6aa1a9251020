"""`exposure=` through the estimators."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import dkgp
from dkgp import kernels

FAMILIES = {
    "variational": lambda **options: dkgp.GPRegressor(n_inducing=15, max_iter=30, **options),
    "vecchia": lambda **options: dkgp.GPRegressor(inference="vecchia", **options),
    "deep": lambda **options: dkgp.DeepKernelRegressor(max_iter=20, n_inducing=12, **options),
    "process": lambda **options: dkgp.DeepKernelProcessRegressor(max_iter=60, n_inducing=12, n_draws=4, **options),
}


def counts(n=160, seed=0):
    """A table whose exposure spans two orders of magnitude, its counts, and their log rate."""
    random = np.random.default_rng(seed)
    X = pd.DataFrame({"years": 10 ** random.uniform(0, 2, n), "age": random.uniform(-2, 2, n)})
    f = np.sin(1.5 * X["age"].to_numpy()) - 1
    return X, random.poisson(X["years"] * np.exp(f)), f


def quick(**options):
    return FAMILIES["variational"](**{"likelihood": "poisson", "exposure": "years"} | options)


@pytest.fixture(scope="module")
def model():
    return quick().fit(*counts()[:2])


@pytest.mark.parametrize("family", ["vecchia", *(pytest.param(n, marks=pytest.mark.slow) for n in ("deep", "process"))])
def test_each_family_learns_the_rate_and_keeps_it(family, tmp_path):
    (X, y, f), options = counts(), {"likelihood": "poisson", "exposure": "years"}
    model = FAMILIES[family](**options).fit(X[:120], y[:120], validation_data=(X[120:], y[120:]))
    expected = model.predict_dist(X[120:]).log_prob(y[120:]).mean()
    assert model.diagnostics_["validation_log_likelihood"] == pytest.approx(expected)
    model.partial_fit(X[120:], y[120:])
    assert np.std(model.predict_dist(X, latent=True).mean - f) < 0.12
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.05)
    np.testing.assert_allclose(model.predict(X.assign(years=10 * X["years"])), 10 * model.predict(X), rtol=1e-10)
    assert model.sample_y(X[:3].assign(years=1e4), 200).mean(1) == pytest.approx(1e4 * np.exp(f[:3]), rel=0.3)
    dkgp.save(model, tmp_path / "model.dkgp")
    np.testing.assert_allclose(dkgp.load(tmp_path / "model.dkgp").predict(X), model.predict(X), rtol=1e-6)


def test_latent_function_is_the_log_rate_at_unit_exposure(model):
    X = counts()[0]
    latent, unit = model.predict_dist(X, latent=True), model.predict_dist(X.assign(years=1.0), latent=True)
    np.testing.assert_array_equal(latent.mean, unit.mean)
    np.testing.assert_allclose(model.predict(X), X["years"] * np.exp(latent.mean + latent.variance / 2))
    np.testing.assert_allclose(sum(part.mean for part in model.predict_components(X).values()), latent.mean)
    assert np.isinf(model.lengthscales_).tolist() == [True, False]
    assert type(model.likelihood_) is dkgp.likelihoods.Poisson
    assert "exposure: column 'years'" in model.summary()


@pytest.mark.slow
def test_linear_kernel_is_near_the_glm_where_most_counts_are_zero():
    sm = pytest.importorskip("statsmodels.api")
    random = np.random.default_rng(0)
    X, years = random.normal(size=(1000, 2)), random.uniform(0.01, 1, 1000)
    y = random.poisson(years * np.exp(X @ [0.6, -0.3] - 1.2))
    glm = sm.GLM(y, sm.add_constant(X), sm.families.Poisson(), exposure=years).fit()
    model = dkgp.GPRegressor(kernels.Linear(), likelihood="poisson", exposure=-1).fit(np.c_[X, years], y)
    assert np.abs(np.log(model.predict(np.c_[X, years]) / glm.predict())).mean() < 0.05


def test_units_of_exposure_do_not_matter(model):
    X, y, _ = counts()
    days = X.assign(years=pd.to_timedelta(X["years"] * 365, unit="D"))
    np.testing.assert_allclose(quick().fit(days, y).predict(days), model.predict(X), rtol=0.01)


def test_kernels_name_the_callers_columns():
    X, y, _ = counts()
    X["noise"] = np.random.default_rng(1).normal(size=len(X))
    by_name = quick(kernel=kernels.RBF(columns=["age"])).fit(X, y).predict(X)
    by_position = quick(kernel=kernels.RBF(columns=[1]), exposure=0).fit(X.to_numpy(), y)
    np.testing.assert_allclose(by_position.predict(X.assign(noise=9.0).to_numpy()), by_name)
    with pytest.raises(ValueError, match="column 'years' is the exposure, which no kernel sees"):
        quick(kernel=kernels.RBF(columns=["years", "age"])).fit(X, y)


@pytest.mark.filterwarnings("ignore:.*each left out")  # one rate does not suit these counts
def test_exposure_alone_gives_the_pooled_rate():
    X, y, _ = counts()
    found = quick().set_params(max_iter=None).fit(X[["years"]], y).predict(pd.DataFrame({"years": [1.0]}))
    assert found[0] == pytest.approx(y.sum() / X["years"].sum(), rel=0.01)


def test_a_weight_is_a_repeated_row():
    X, y, _ = counts(60)
    repeats = np.arange(60) % 3
    index = np.repeat(np.arange(60), repeats)
    weighted = quick().fit(X, y, sample_weight=repeats)
    np.testing.assert_allclose(weighted.predict(X), quick().fit(X.iloc[index], y[index]).predict(X), rtol=0.01)


def test_left_out_rows_are_predicted_at_their_own_exposure():
    X, y, _ = counts()
    model = quick().fit(X[:-1], y[:-1])
    before = model.predict_dist(X[-1:])
    left_out = model.partial_fit(X[-1:], y[-1:]).leave_one_out()
    assert [left_out.mean[-1], left_out.std[-1]] == pytest.approx([before.mean[0], before.std[0]], rel=0.01)
    assert 0.8 < np.std((y - left_out.mean) / left_out.std) < 1.2


def test_conditioning_reads_the_exposure_of_each_batch(model):
    x = model.encode(pd.DataFrame({"years": [1e4, 1e5], "age": 0.0}))
    updated = model.posterior_.condition_on(x[:, None], torch.full((2, 1), 5000.0))
    assert updated(x[:1], latent=True).mean.exp()[:, 0].tolist() == pytest.approx([0.5, 0.05], rel=0.15)
    with pytest.raises(ValueError, match="noise_variance cannot be given"):
        model.posterior_.condition_on(x, [1.0, 2.0], noise_variance=1.0)


def test_several_outputs_share_the_exposure():
    X, y, _ = counts(80)
    both = quick().fit(X, np.c_[y, y // 3]).partial_fit(X[:2], np.c_[y, y // 3][:2])
    second = quick().fit(X, y // 3).partial_fit(X[:2], y[:2] // 3)
    np.testing.assert_allclose(both.predict(X)[:, 1], second.predict(X), rtol=1e-6)
    np.testing.assert_allclose(both.leave_one_out().std[:, 1], second.leave_one_out().std, rtol=1e-6)


def test_conformal_intervals_and_cross_validation(model):
    X, y, _ = counts(900, seed=1)
    low, high = dkgp.conformalize(model, X[:400], y[:400]).predict_dist(X[400:]).interval(0.8)
    assert 0.73 < np.mean((low <= y[400:]) & (y[400:] <= high)) < 0.87
    assert cross_val_score(make_pipeline(quick()), X[:120], y[:120], cv=2).min() > 0.85


def test_plots_vary_the_trials_in_whole_steps(figures):
    X, y, _ = counts(40)
    X["years"] = np.maximum(X["years"].round(), y)
    (panel,) = dkgp.plot.slices(quick(likelihood="binomial").fit(X, y), X, "years")
    trials, mean = panel.lines[0].get_data()
    np.testing.assert_allclose(mean / trials, mean[0] / trials[0])


class Exponential(dkgp.likelihoods.Likelihood):
    has_log_link = True

    def distribution(self, f):
        return torch.distributions.Exponential((-f).exp(), validate_args=False)


def test_own_likelihood_with_a_log_link(tmp_path):
    X, _, f = counts(300)
    model = quick(likelihood=Exponential()).fit(X, np.random.default_rng(0).exponential(X["years"] * np.exp(f)))
    assert np.abs(model.predict_dist(X, latent=True).mean - f).mean() < 0.25  # the exposure's logarithm averages 2.3
    with pytest.warns(UserWarning, match="only the weights of your own modules"):
        dkgp.save(model, tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp", likelihood=Exponential())
    np.testing.assert_allclose(loaded.predict(X.assign(years=10 * X["years"])), 10 * model.predict(X))


@pytest.mark.parametrize(("value", "message"), [(np.nan, "is missing"), (0, "must be positive"), (-2, "has -2")])
def test_bad_exposure_is_refused_everywhere(model, value, message):
    X, y, _ = counts(20)
    bad = X.assign(years=[value, *X["years"][1:]])
    for call in (
        lambda: quick().fit(bad, y),
        lambda: quick().fit(X, y, validation_data=(bad, y)),
        lambda: model.predict(bad),
        lambda: model.partial_fit(bad, y),
        lambda: dkgp.conformalize(model, bad, y),
        lambda: model.posterior_(bad.to_numpy()),
    ):
        with pytest.raises(ValueError, match=f"exposure, column 'years',.*{message}"):
            call()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"likelihood": "gaussian"}, ValueError, "no meaning under the Gaussian likelihood"),
        ({"likelihood": "student_t"}, ValueError, "no meaning under the StudentT likelihood"),
        ({"exposure": "year"}, ValueError, "names the column 'year'.*years"),
        ({"exposure": 3}, ValueError, "has columns 0 to 2"),
        ({"exposure": "town"}, TypeError, "must hold numbers or durations"),
        ({"exposure": np.ones(20)}, TypeError, "name or the position of a column"),
        ({"noise_variance": 1.0}, ValueError, "noise_variance applies to Gaussian noise"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    X, y, _ = counts(20)
    with pytest.raises(error, match=message):
        quick(**options).fit(X.assign(town=["a", "b"] * 10), y)
