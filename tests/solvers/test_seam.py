"""Solvers as objects: dkgp's own, and ones from outside the package."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.means import ZeroMean
from sklearn.base import clone
from sklearn.gaussian_process.kernels import RBF

import dkgp
from dkgp import GPRegressor, kernels
from dkgp.exceptions import TooLargeError
from dkgp.likelihoods import Gaussian
from dkgp.solvers import CG, SGPR, SVGP, Cholesky, Cost, Dataset, FitContext, GPPrior, Solver, selection
from tests.problems import base, dense_gp

X, Y, X_TEST, _ = base(rows=40)


@dataclass(frozen=True)
class First(Solver):
    """The exact GP on the first few rows."""

    n_inducing: int = 10

    def condition(self, prior, likelihood, data, context):
        found = Cholesky().condition(prior, likelihood, data.take(slice(self.n_inducing)), context)
        return found._replace(diagnostics={"kept": self.n_inducing})


@dkgp.register("tests.Registered")
class Registered(First):
    pass


def fixed(inference, **options):
    given = {"mean": "zero", "noise_variance": 0.05, "optimize": False}
    return GPRegressor(kernels.RBF(0.3, 2.0), inference=inference, **given, **options)


def dense(rows):
    return dense_gp(lambda a, b: 2 * RBF(0.3)(a, b), X[:rows], Y[:rows], 0.05, X_TEST[:9])


@pytest.mark.parametrize(
    "solver", [Cholesky(), CG(), SGPR(inducing_points=X), SVGP(inducing_points=X)], ids=lambda s: s.name
)
def test_every_solver_conditions_as_a_dense_solve_does(solver):
    prior, data = GPPrior(kernels.RBF(0.3, 2.0), ZeroMean()), Dataset.of(X, Y)
    found, (mean, covariance, evidence) = solver.condition(prior, Gaussian(0.05), data, FitContext()), dense(40)
    predicted = found.posterior(X_TEST[:9], latent=True)
    np.testing.assert_allclose(predicted.mean, mean, atol=1e-3)
    np.testing.assert_allclose(predicted.variance, covariance.diagonal(), rtol=1e-3)
    assert found.log_evidence == pytest.approx(evidence, abs=1e-2)


@pytest.mark.parametrize("solver", selection.SOLVERS, ids=lambda solver: solver.name)
def test_an_object_fits_and_saves_as_its_name_does(solver, tmp_path):
    by_name, by_object = (GPRegressor(inference=one, max_iter=3).fit(X, Y) for one in (solver.name, solver()))
    dkgp.save(by_object, tmp_path / "model")
    loaded = dkgp.load(tmp_path / "model")
    assert loaded.inference == solver()
    assert loaded.diagnostics_ == by_name.diagnostics_
    np.testing.assert_allclose(loaded.predict(X_TEST), by_name.predict(X_TEST), atol=1e-9)


@pytest.mark.parametrize(("options", "rows"), [({}, 10), ({"n_inducing": 25}, 25)])
def test_an_outside_solver_is_used_and_gets_the_options_that_it_names(options, rows):
    model = clone(fixed(First(), **options)).fit(X, Y)
    np.testing.assert_allclose(model.predict(X_TEST[:9]), dense(rows)[0], atol=1e-9)
    assert (model.diagnostics_["inference"], model.diagnostics_["kept"]) == ("First", rows)
    assert "First, because it was asked for" in model.summary()
    left_out = model.leave_one_out().mean  # its posterior is exact, but has never seen the later rows
    np.testing.assert_allclose(left_out[:rows], fixed("exact").fit(X[:rows], Y[:rows]).leave_one_out().mean, atol=1e-9)
    np.testing.assert_allclose(left_out[rows:], model.predict(X[rows:]), atol=1e-9)


def test_an_outside_solver_serves_several_outputs_warps_and_warm_starts():
    model = GPRegressor(inference=First(40), warp="log", warm_start=True).fit(X, y := np.exp(np.c_[Y, -Y]))
    np.testing.assert_allclose(
        model.predict(X_TEST), GPRegressor(warp="log", hyperparameters="point").fit(X, y).predict(X_TEST), rtol=1e-9
    )
    assert model.n_iter_ > 2 * model.fit(X, y).n_iter_


def test_an_outside_solver_is_saved_by_its_name_or_supplied_again(tmp_path):
    dkgp.save(fixed(Registered(12)).fit(X, Y), tmp_path / "named")
    with pytest.warns(UserWarning, match="inference=First"):
        dkgp.save(fixed(First(12)).fit(X, Y), tmp_path / "supplied")
    for model in dkgp.load(tmp_path / "named"), dkgp.load(tmp_path / "supplied", inference=First(12)):
        np.testing.assert_allclose(model.predict(X_TEST[:9]), dense(12)[0], atol=1e-9)
        np.testing.assert_allclose(model.fit(X, Y).predict(X_TEST[:9]), dense(12)[0], atol=1e-9)


def test_an_outside_solver_is_a_searchs_surrogate():
    def second_batch(inference):
        search = dkgp.bo.Optimizer(
            {"x": (0.0, 1.0)}, GPRegressor(inference=inference, hyperparameters="point"), random_state=0
        )
        search.tell(first := search.ask(6), [(point["x"] - 0.3) ** 2 for point in first])
        return search.ask(1)[0]["x"]

    assert second_batch(First(6)) == pytest.approx(second_batch("exact"), abs=1e-6)


class Plain(Solver):
    condition = First.condition

    def __init__(self, n_inducing=10):
        self.n_inducing = n_inducing


@pytest.mark.parametrize("kind", [First, Plain])
def test_a_solvers_options_can_be_set_through_the_estimator(kind):
    model = fixed(given := kind()).set_params(inference__n_inducing=7)
    assert (model.fit(X, Y).diagnostics_["kept"], given.n_inducing) == (7, 10)
    assert model.set_params(n_inducing=20).fit(X, Y).diagnostics_["kept"] == 20
    with pytest.raises(ValueError, match="whole new object"):
        model.set_params(inference__rows=3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGPR(inducing_points=pd.DataFrame(X)), "estimator's own option"),
        (lambda: fixed(SGPR(inducing_points=X * np.nan)).fit(X, Y), "inducing_points"),
        (lambda: SGPR("ten"), "'auto' or a number"),
        (lambda: SVGP(schedule=10), "must be a pair"),
        (lambda: Cholesky("no"), "interpolate"),
    ],
)
def test_bad_options_of_a_solver_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


class Bare(Solver):
    def condition(self, prior, likelihood, data, context):
        return Cholesky().condition(prior, likelihood, data, context).posterior


class Greedy(First):
    def cost(self, problem):
        return Cost(memory=1e15) if problem.n_outputs == 1 else None


@pytest.mark.parametrize(
    ("options", "y", "error", "message"),
    [
        ({"inference": First}, Y, TypeError, "Call it"),
        ({"inference": object()}, Y, ValueError, "not an option"),
        ({"inference": First(), "likelihood": "student_t"}, Y, ValueError, "'First' needs Gaussian noise"),
        ({"inference": Bare()}, Y, TypeError, "must return a Solution"),
        ({"inference": Greedy()}, Y, TooLargeError, "Greedy on 40 rows"),
        ({"inference": Greedy()}, np.c_[Y, Y], ValueError, "cannot serve"),
        ({"inference": SGPR(inducing_points=torch.zeros(3, 5))}, Y, ValueError, r"must be \(m, 2\)"),
    ],
)
def test_a_solver_that_cannot_serve_is_refused(options, y, error, message):
    with pytest.raises(error, match=message):
        GPRegressor(max_iter=0, **options).fit(X, y)


def test_conditioning_needs_modules():
    with pytest.raises(TypeError, match="kernel and mean are modules"):
        Cholesky().condition(GPPrior(), Gaussian(0.1), Dataset.of(X, Y), FitContext())
