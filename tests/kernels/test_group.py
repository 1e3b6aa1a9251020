"""The Group kernel: its values, its columns of labels, and exact GPs with it."""

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch

import dkgp
from dkgp.exceptions import AccuracyWarning, DataWarning
from dkgp.kernels import RBF, Group, Linear, Matern


def study(groups=15, each=6, seed=0):
    """Subjects with their own intercepts and slopes."""
    rng = np.random.default_rng(seed)
    who, days = np.repeat(np.arange(groups), each), np.tile(np.arange(each, dtype=float), groups)
    y = 10 + 3 * rng.normal(size=groups)[who] + (2 + rng.normal(size=groups)[who]) * days + rng.normal(size=len(who))
    return pd.DataFrame({"who": [f"p{i}" for i in who], "days": days}), y


def codes(column):
    """The codes that a model gives to a column of labels."""
    model = dkgp.GPRegressor(Group("g"), optimize=False, noise_variance=1.0)
    return model.fit(pd.DataFrame({"g": ["a", "b"]}), [0.0, 1.0]).encode(pd.DataFrame({"g": column}))[:, 0].tolist()


def test_nested_crossed_and_slopes_are_products_of_indicators():
    x = torch.randint(3, (2, 12, 3), generator=torch.Generator().manual_seed(0)).double()
    a, b = (torch.nn.functional.one_hot(x[..., i].long(), 3).double() for i in (0, 1))
    a, b, t = a @ a.mT, b @ b.mT, x[..., 2:] @ x[..., 2:].mT
    cases = [
        (Group([0, 1], 2.0), 2 * a * b),
        (Group(0, 2.0) + Group(1, 3.0), 2 * a + 3 * b),
        (Group(0, 2.0) * Linear(0.5, columns=2), a * t),
    ]
    for kernel, expected in cases:
        assert torch.allclose(kernel(x).to_dense(), expected)
        assert torch.allclose(kernel(x, diag=True), expected.diagonal(dim1=1, dim2=2))
    assert Group(0)(torch.tensor([[2**40], [2**40 + 1]])).to_dense().tolist() == [[1, 0], [0, 1]]


def test_it_trains_in_a_gpytorch_model():
    X, y = study()
    x, y = torch.tensor(pd.factorize(X.who)[0][:, None] * 1.0), torch.tensor(y - y.mean())

    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))

    model = Model(x, y, gpytorch.likelihoods.GaussianLikelihood().double())
    model.kernel = Group(0)
    gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y).backward()
    assert model.kernel.raw_variance.grad > 0


def test_a_label_has_one_code_however_it_is_typed():
    assert codes([3, 4]) == codes([3.0, 4.0]) == codes(["3", " 4"]) == codes(pd.Categorical([3, 4])) == [3, 4]
    assert codes([10**10]) == codes([1e10]) == codes(["10000000000"])
    assert codes(["é"]) == codes(["e\u0301"])
    assert codes([True, False]) == codes(pd.Categorical([True, False]))
    assert codes([None, "a"])[0] == codes([np.nan])[0]
    dates = pd.to_datetime(["2024-01-01", "2024-01-02"])
    assert codes(dates) == codes(pd.Categorical(dates))
    assert len(set(codes(["3", "03", "3.5", "a", "A", None]))) == 6


@pytest.mark.parametrize("dtype", ["int64", "uint64", "Int64", "object", "category"])
def test_identifiers_beyond_float64_stay_apart(dtype):
    ids = [2**62 + i for i in range(5)]
    assert codes(pd.Series(ids, dtype=dtype)) == codes([str(one) for one in ids])
    assert len(set(codes(pd.Series(ids, dtype=dtype)))) == 5


@pytest.mark.filterwarnings("ignore:.*each left out")  # the model has no slopes
def test_large_identifiers_survive_a_stream_and_a_file(tmp_path):
    X, y = study()
    X["who"] = 2**62 + pd.factorize(X.who)[0]
    dkgp.save(dkgp.GPRegressor(Group("who")).partial_fit(X[:30], y[:30]), tmp_path / "model")
    streamed = dkgp.load(tmp_path / "model").partial_fit(X[30:], y[30:])
    np.testing.assert_allclose(streamed.predict(X), dkgp.GPRegressor(Group("who")).fit(X, y).predict(X))
    assert "15 groups" in streamed.summary()


def test_identifiers_are_not_refused_and_take_one_column():
    X, y = study(groups=120, each=1)
    with pytest.raises(ValueError, match="identifier"):
        dkgp.GPRegressor().fit(X, y)
    assert dkgp.GPRegressor(Group("who")).fit(X[["who"]], y).encoded_columns_ == ["who"]
    assert dkgp.GPRegressor(Group(0)).fit(X[["who"]].to_numpy(), y).encoded_columns_ == ["x0"]


@pytest.mark.filterwarnings("ignore:.*each left out")  # the model has no slopes
def test_missing_labels_are_one_group_with_a_warning():
    X, y = study()
    expected = dkgp.GPRegressor(Group("who")).fit(X, y).predict(X)
    X.loc[:5, "who"] = None
    with pytest.warns(DataWarning, match="no label in 6 row"):
        model = dkgp.GPRegressor(Group("who")).fit(X, y)
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*each left out")  # the model has no slopes
def test_new_groups_have_the_populations_spread_and_can_be_learned():
    X, y = study()
    model = dkgp.GPRegressor(Group("who"), mean="zero").fit(X, y - y.mean())
    variance, noise = model.kernel_.variance.item(), model.noise_variance_
    new = pd.DataFrame({"who": ["q", "q", "r"], "days": 0.0})
    found = model.predict_dist(new, joint=True, latent=True)
    np.testing.assert_allclose(found.covariance, variance * np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1]]), rtol=0.1)
    learned = 5 * variance / (variance + noise)
    np.testing.assert_allclose(model.partial_fit(new[:1], [5.0]).predict(new), [learned, learned, 0], rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"kernel": Group("who") + RBF()},
        {"kernel": Group("who") + Group("who") * Linear(), "mean": "linear"},
        {"kernel": Group("who") + gpytorch.kernels.RBFKernel()},
        {"kernel": Group("who") + gpytorch.kernels.RBFKernel(), "standardize": False},
    ],
)
def test_nothing_else_reads_the_codes(options, tmp_path):
    X, y = study(groups=8)
    other = X.assign(who=pd.factorize(X.who)[0] ** 3)
    first, second = (dkgp.GPRegressor(**options).fit(table, y) for table in (X, other))
    np.testing.assert_allclose(first.predict(X), second.predict(other), rtol=1e-4)
    new = pd.DataFrame({"who": [-5, 10**6, "z"], "days": 2.0})
    assert np.ptp(first.predict(new)) < 1e-9
    dkgp.save(first, tmp_path / "model")
    np.testing.assert_allclose(dkgp.load(tmp_path / "model").predict(new), first.predict(new))


def test_codes_in_a_tensor_are_left_out_too():
    X, y = study(groups=8)
    x, y = torch.tensor(X.assign(who=pd.factorize(X.who)[0]).to_numpy()), torch.tensor(y)
    model = dkgp.models.ExactGP.for_data(x, y, kernel=Group(0) + RBF(), mean="linear")
    means = model.posterior(x, y).mean(torch.tensor([[8.0, 1.0], [500.0, 1.0]]).double())
    assert means[0] == pytest.approx(means[1].item())


def test_a_column_that_another_kernel_names_stays_a_number():
    X, y = study()
    X["days"] += 0.5
    model = dkgp.GPRegressor(Group("days") + Linear(columns="days")).fit(X[["days"]], y)
    assert np.diff(model.predict(pd.DataFrame({"days": [20.5, 21.5]}))) == pytest.approx(2, abs=0.6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ConvergenceWarning")
def test_variance_components_match_statsmodels():
    import statsmodels.formula.api as smf

    X, y = study(groups=40, each=8)
    theirs = smf.mixedlm("y ~ days", X.assign(y=y), groups="who", re_formula="1", vc_formula={"s": "0 + days"}).fit()
    kernel = Group("who") + Group("who") * Linear(columns="days", center=0)
    model = dkgp.GPRegressor(kernel, mean="linear").fit(X, y)
    intercept, (unit, slope) = model.kernel_.kernels[0], model.kernel_.kernels[1].kernels
    assert unit.variance.item() == 1
    ours = [intercept.variance.item(), slope.variance.item(), model.noise_variance_]
    np.testing.assert_allclose(ours, [theirs.cov_re.iloc[0, 0], theirs.vcomp[0], theirs.scale], rtol=0.05)


@pytest.mark.parametrize("within", [Linear(), pytest.param(Matern(), marks=pytest.mark.slow)])
def test_paths_have_the_joint_covariance_at_old_and_new_groups(within):
    X, y = study(groups=6)
    model = dkgp.GPRegressor(Group("who") + Group("who") * within).fit(X, y)
    new = pd.DataFrame({"who": ["p0", "p0", "q", "q", "r"], "days": [0.0, 7.0, 0.0, 7.0, 7.0]})
    exact, paths = (
        model.predict_dist(new, joint=True, latent=True),
        model.posterior_.sample_paths(1500, torch.Generator().manual_seed(0)),
    )
    values = paths(model.encode(new)).T.numpy()
    assert np.abs((np.cov(values) - exact.covariance) / np.outer(exact.std, exact.std)).max() < 0.15
    np.testing.assert_allclose(paths(model.encode(new[3:4]))[:, 0], values[3])


def test_equal_ratings_in_a_group_are_not_taken_for_copies():
    rng = np.random.default_rng(0)
    y = (rng.normal(size=(300, 1)) + rng.normal(0, 0.6, (300, 2))).round()
    model = dkgp.GPRegressor(Group(0)).fit(np.arange(600)[:, None] // 2, y.ravel())
    assert model.noise_variance_ == pytest.approx(y.var(1, ddof=1).mean(), rel=0.03)


def test_components_are_the_groups_effects():
    X, y = study()
    model = dkgp.GPRegressor(Group("who"), mean="linear").fit(X, y)
    parts, variance = model.predict_components(X), model.kernel_.variance.item()
    residuals = pd.Series(y - parts["mean"].mean).groupby(X.who).transform("mean")
    shrunk = residuals * variance / (variance + model.noise_variance_ / 6)
    np.testing.assert_allclose(parts["Group(who)"].mean, shrunk, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dkgp.GPRegressor(Group(None)), "where the labels are"),
        (lambda: dkgp.GPRegressor(Group("whom")), "asks for the column 'whom'.*'who'"),
        (lambda: dkgp.GPRegressor(Group(["who", "days"]) + RBF()), "RBF has no column to read"),
        (lambda: dkgp.DeepKernelRegressor(kernel=Group(0)), "sees learned features"),
        (lambda: dkgp.GPRegressor(Group("who") * RBF(), inference="mixed"), "each term is a Group"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make().fit(*study())


def test_too_few_inducing_points_for_the_levels_give_a_warning():
    with pytest.warns(AccuracyWarning, match="12 inducing points are too few for the Group terms' 15 levels"):
        dkgp.GPRegressor(Group("who"), mean="linear", inference="sparse", n_inducing=12).fit(*study())
