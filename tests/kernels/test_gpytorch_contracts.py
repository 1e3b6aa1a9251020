"""GPyTorch's grid, structure and index kernels, its means, and BoTorch's paths, together with ours."""

import pickle
import subprocess
import sys

import gpytorch
import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.sampling.pathwise import draw_matheron_paths, get_matheron_path_model
from gpytorch import kernels as theirs
from sklearn.gaussian_process import kernels as sklearns
from torch.testing import assert_close

import dkgp
from dkgp import GPRegressor, kernels
from dkgp._checks import trusting
from dkgp.exceptions import AccuracyWarning
from tests.problems import base, dense_gp, points, small_network

X, Y, X_TEST, Y_TEST = base()
# Each takes the columns that its values are for.
BY_COLUMN = {
    "rbf": lambda i: kernels.RBF(np.array([0.6, 1.1, 2.3])[i], 1.7),
    "matern": lambda i: kernels.Matern(0.5, 0.8, 0.4),
    "rational": lambda i: kernels.RationalQuadratic(np.array([0.6, 1.1, 2.3])[i], 0.9, 1.7),
    "periodic": lambda i: kernels.Periodic(np.array([1.5, 2.0, 3.1])[i], 0.7, 1.2),
    "mixture": lambda i: kernels.SpectralMixture(2, np.array([[0.1, 0.2, 0.3], [0.5, 0.7, 0.9]])[:, i], 0.2),
    "linear": lambda i: kernels.Linear(np.array([0.5, 1.0, 3.0])[i], center=np.array([1.0, -2.0, 0.3])[i]),
    "arccosine": lambda i: kernels.ArcCosine(np.array([0.6, 1.1, 2.3])[i], bias=0.5),
}

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse invariant checks", "ignore:.*removed in GPyTorch 2:DeprecationWarning", "ignore:The file holds only"
)


@pytest.mark.parametrize("name", BY_COLUMN)
def test_each_column_gets_its_own_kernel_inside_a_structure_kernel(name):
    a, b, whole = points(3, 3), points(5, 3, seed=1), BY_COLUMN[name]([0, 1, 2])

    def each(x1, x2, **options):
        return torch.stack([BY_COLUMN[name]([i])(x1[:, [i]], x2[:, [i]], **options).to_dense() for i in range(3)])

    added = theirs.AdditiveStructureKernel(whole, 3)
    assert_close(added(a, b).to_dense(), each(a, b).sum(0))
    assert_close(added(a, diag=True), each(a, a, diag=True).sum(0))
    assert_close(added(torch.stack([a, 2 * a]), b).to_dense()[1], each(2 * a, b).sum(0))
    assert_close(theirs.ProductStructureKernel(whole, 3)(a).to_dense(), each(a, a).prod(0), atol=1e-4, rtol=1e-4)


def test_our_kernel_on_a_grid_is_gpytorchs_own():
    own = theirs.RBFKernel(ard_num_dims=2).double().initialize(lengthscale=torch.tensor([0.25, 0.5]).double())
    found, expected = (
        theirs.GridInterpolationKernel(one, 20, grid_bounds=[(0, 1)] * 2).double()(torch.tensor(X)).to_dense()
        for one in (kernels.RBF([0.25, 0.5]), own)
    )
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (kernels.RBF(columns=0), "only some of the columns.*active_dims"),
        (kernels.DeepKernel(small_network(), kernels.RBF()), "columns together.*as its base"),
    ],
)
def test_a_kernel_with_no_term_for_each_column_says_so(kernel, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(theirs.AdditiveStructureKernel(kernel, 2)).fit(X, Y)


WRAPPED = {
    "additive": lambda: theirs.AdditiveStructureKernel(kernels.Matern(), 2),
    "product": lambda: theirs.ProductStructureKernel(kernels.RBF(), 2),
    "newton-girard": lambda: theirs.NewtonGirardAdditiveKernel(kernels.RBF(), 2, 1),
    "grid": lambda: theirs.ScaleKernel(theirs.GridInterpolationKernel(theirs.RBFKernel(), 12, 2)),
    "grid of ours": lambda: theirs.GridInterpolationKernel(kernels.Matern(), 12, 2),
    "added grids": lambda: theirs.AdditiveStructureKernel(theirs.GridInterpolationKernel(kernels.RBF(), 12, 1), 2),
    "grid on features": lambda: kernels.DeepKernel(
        torch.nn.Identity(), theirs.GridInterpolationKernel(theirs.RBFKernel(), 12, 2)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPED)
def test_a_rows_prediction_does_not_depend_on_the_rows_beside_it(name, tmp_path):
    kernel, unit = WRAPPED[name](), np.array([300.0, 0.02])
    model, query = GPRegressor(kernel).fit(X * unit, 40 * Y), X_TEST[:40] * unit
    assert model.score(query, 40 * Y_TEST[:40]) > 0.9
    together = np.array(model.predict(np.vstack([query, 900 * unit]), return_std=True))
    dkgp.save(model, tmp_path / "model")
    for one in model, dkgp.load(tmp_path / "model", kernel=kernel):
        for count in 1, 2, 40:
            np.testing.assert_allclose(one.predict(query[:count], return_std=True), together[:, :count], rtol=1e-4)


def test_a_structure_kernel_may_hold_ours_and_theirs_together(tmp_path):
    kernel = theirs.AdditiveStructureKernel(kernels.Linear() + theirs.RBFKernel(), 2)
    model = GPRegressor(kernel).fit(X * [300, 0.02], Y)
    assert model.score(X_TEST * [300, 0.02], Y_TEST) > 0.9
    dkgp.save(model, tmp_path / "model")
    np.testing.assert_allclose(dkgp.load(tmp_path / "model", kernel=kernel).predict(X), model.predict(X))


def test_a_grid_with_no_bounds_is_the_kernel_that_it_approximates():
    kernel = theirs.GridInterpolationKernel(kernels.RBF([0.3, 0.5], 1.5), 8, 2)
    model = GPRegressor(kernel, mean="zero", noise_variance=0.02, optimize=False).fit(X, Y)
    expected = dense_gp(1.5**2 * sklearns.RBF([0.3, 0.5]), X, Y, 0.02, 3 * X_TEST[:20])[0]
    np.testing.assert_allclose(model.predict(3 * X_TEST[:20]), expected, atol=1e-8)


def test_a_moving_grid_out_of_reach_is_refused():
    kernel = theirs.NewtonGirardAdditiveKernel(theirs.GridInterpolationKernel(theirs.RBFKernel(), 12, 1), 2)
    with pytest.raises(ValueError, match=r"inside a NewtonGirardAdditiveKernel.*Give it grid_bounds"):
        GPRegressor(kernel).fit(X, Y)


@pytest.mark.slow
def test_a_grid_with_bounds_is_trained_and_refuses_rows_beyond_them():
    plain = GPRegressor(theirs.RBFKernel()).fit(X[:, :1], Y)
    model = GPRegressor(theirs.GridInterpolationKernel(theirs.RBFKernel(), 80, grid_bounds=[(-3, 3)])).fit(X[:, :1], Y)
    learned = model.kernel_.base_kernel.base_kernel.lengthscale
    assert_close(learned, plain.kernel_.base_kernel.lengthscale, rtol=0.02, atol=0)
    with pytest.raises(ValueError, match=r"outside GridInterpolationKernel's grid_bounds.*Widen"):
        model.predict([[0.5], [7.0]])


def with_tasks(count=3, rows=60, **options):
    index = theirs.IndexKernel(count, active_dims=[1])
    index.initialize(covar_factor=torch.linspace(-1, 1, count)[:, None], raw_var=torch.zeros(count))
    x = np.column_stack([X[:rows, 0], np.arange(rows) % count])
    return GPRegressor(kernels.RBF(columns=0) * theirs.ScaleKernel(index), max_iter=3, **options), x, Y[:rows]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"n_inducing": 9}, {"inference": "variational", "n_inducing": 9}])
def test_wrong_task_codes_are_refused_wherever_they_come(options):
    model, x, y = with_tasks(**options)
    before = model.fit(x, y).predict(x)
    for code in 1.25, 3, -1, -0.5:
        wrong = np.vstack([x[:-1], [0.3, code]])
        for call in model.predict, lambda rows: model.fit(rows, y), lambda rows: model.partial_fit(rows, y):
            with pytest.raises(ValueError, match=f"task code {code}, but IndexKernel takes whole numbers from 0 to 2"):
                call(wrong)
    np.testing.assert_array_equal(model.predict(x - [0, 1e-12]), before)


def test_tasks_with_few_rows_each_can_be_saved_and_drawn_from(tmp_path):
    model, x, y = with_tasks(8, 12, hyperparameters="point")
    dkgp.save(model.fit(x, y), tmp_path / "model")
    np.testing.assert_allclose(dkgp.load(tmp_path / "model").predict(x), model.predict(x))
    paths = model.posterior_.sample_paths(3000, torch.Generator().manual_seed(0))
    assert_close(paths(x).std(0), model.posterior_(x, latent=True).std, rtol=0.1, atol=0)


def test_a_file_from_before_task_codes_were_checked_opens(tmp_path):
    model, x, y = with_tasks()
    with trusting():
        dkgp.save(model.fit(np.vstack([x[:-1], [0.3, 1.5]]), y), tmp_path / "model")
    np.testing.assert_allclose(dkgp.load(tmp_path / "model").predict(x), model.predict(x))


@pytest.mark.slow
def test_a_search_may_have_a_task_among_its_dimensions():
    surrogate = with_tasks()[0].set_params(hyperparameters="point")
    optimizer = dkgp.bo.Optimizer({"x": (0, 1), "task": dkgp.bo.Integer(0, 2)}, surrogate, random_state=0)
    optimizer.tell(*with_tasks(rows=9)[1:])
    assert {point["task"] for point in optimizer.ask(2)} <= {0, 1, 2}


class Formula(gpytorch.means.Mean):
    def __init__(self, function, factor=None):
        super().__init__()
        self.function, self.factor = function, 1 if factor is None else torch.nn.Parameter(torch.tensor(factor))

    def forward(self, x):
        return self.factor * self.function(x[..., 0])


HEAT = 250 + 100 * X[:, :1]
NOISE = np.random.default_rng(2).normal(size=len(X))


def line():
    return gpytorch.means.LinearMean(1).initialize(weights=torch.tensor([[0.8]]), bias=torch.tensor([40.0]))


@pytest.mark.parametrize(
    ("mean", "truth"),
    [
        (lambda: Formula(lambda t: 40 + 0.8 * t), lambda t: 40 + 0.8 * t),
        (lambda: Formula(lambda t: t**2 / 100, 1.02), lambda t: t**2 / 100),
        (lambda: Formula(torch.log, 1.0), lambda t: 90 * np.log(t)),
        (line, lambda t: 40 + 0.8 * t),
    ],
    ids=["fixed", "trained", "logarithm", "linear"],
)
def test_a_mean_in_raw_units_is_taken_as_written(mean, truth):
    model = GPRegressor(kernels.RBF(10.0, 0.5, fixed=["lengthscale", "variance"]), mean=mean())
    model.fit(HEAT, truth(HEAT[:, 0]) + NOISE)
    assert model.predict([[700.0]])[0] == pytest.approx(truth(700.0), rel=0.02)


@pytest.mark.parametrize("how", ["frozen", "prior"])
def test_a_constant_in_raw_units_is_where_predictions_return(how):
    mean = gpytorch.means.ConstantMean(gpytorch.priors.NormalPrior(75.0, 0.01) if how == "prior" else None)
    mean = mean.initialize(constant=75.0).requires_grad_(False) if how == "frozen" else mean
    model = GPRegressor(kernels.RBF(10.0, fixed="lengthscale"), mean=mean).fit(HEAT, 80 + 3 * NOISE)
    assert model.predict([[1e4]])[0] == pytest.approx(75, abs=0.05)


def test_a_mean_in_standardised_units_stays_in_them():
    y = 40 + 0.8 * HEAT[:, 0] + NOISE
    model = GPRegressor(kernels.RBF(10.0, fixed="lengthscale"), mean=Formula(lambda z: z)).fit(HEAT, y)
    assert model.predict([[700.0]])[0] == pytest.approx(y.mean() + y.std() * (700 - HEAT.mean()) / HEAT.std())


def test_a_mean_whose_units_are_in_doubt_gets_a_warning():
    mean, y = Formula(lambda t: (t / 6).sin(), 1.0), 30 + 9 * np.sin(HEAT[:, 0] / 6) + NOISE
    with pytest.warns(AccuracyWarning, match="mean=Formula is given standardised.*standardize=False"):
        GPRegressor(mean=mean).fit(HEAT, y)


def test_a_fixed_mean_that_explains_little_stays_standardised_with_a_warning():
    mean, y = gpytorch.means.ConstantMean().initialize(constant=0.5).requires_grad_(False), 1 + 9 * NOISE
    with pytest.warns(AccuracyWarning, match="standardize=False"):
        model = GPRegressor(kernels.RBF(10.0, fixed="lengthscale"), mean=mean).fit(HEAT, y)
    assert model.predict([[1e4]])[0] == pytest.approx(y.mean() + 0.5 * y.std())


DRAWN = {
    "matern": lambda: kernels.Matern(2.5, [0.4, 0.9], 1.5),
    "scaled": lambda: theirs.ScaleKernel(kernels.RationalQuadratic(0.5, columns=1)),
    "sum": lambda: kernels.Linear(0.5) + kernels.RBF(0.4) * kernels.Periodic(0.7, columns=0) + theirs.RBFKernel(),
    "deep": lambda: kernels.DeepKernel(small_network(), kernels.RBF(0.2)),
}


def single_task(kernel, dtype=torch.float64):
    x, y = torch.tensor(X[:12], dtype=dtype), torch.tensor(Y[:12, None], dtype=dtype)
    return SingleTaskGP(x, y, torch.full_like(y, 0.05), covar_module=kernel)


@pytest.mark.parametrize("name", DRAWN)
def test_botorchs_paths_have_its_posteriors_moments(name):
    model, query = single_task(DRAWN[name]()), torch.tensor(1.5 * X_TEST[:30])
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)
        values, expected = draw_matheron_paths(model, torch.Size([512]))(query), model.posterior(query)
        std = expected.variance[:, 0].sqrt()
        assert ((values.mean(0) - expected.mean[:, 0]) / std).abs().max() < 0.25
        assert (values.std(0) / std - 1).abs().max() < 0.2
        path = get_matheron_path_model(model)
    assert torch.autograd.gradcheck(path, query[:2].requires_grad_())


def test_a_kernel_with_no_random_features_names_the_other_way_to_paths():
    with pytest.raises(NotImplementedError, match=r"ArcCosine.*as_botorch"):
        draw_matheron_paths(single_task(kernels.RBF() + kernels.ArcCosine()), torch.Size([2]))


@pytest.mark.slow
def test_a_pickled_botorch_model_draws_paths_in_a_new_process():
    script = """
import pickle, sys, torch
from dkgp import kernels
kernels.RBF().double()
assert "botorch" not in sys.modules
model = pickle.load(sys.stdin.buffer)
from botorch.sampling.pathwise import draw_matheron_paths
assert draw_matheron_paths(model, torch.Size([3]))(model.train_inputs[0]).shape == (3, 12)
"""
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(single_task(kernels.RBF())))
    assert done.returncode == 0
