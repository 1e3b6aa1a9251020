"""What the one driver does for every family."""

import gc
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gpytorch.means import ZeroMean
from sklearn.gaussian_process.kernels import RBF

import dkgp
from dkgp.estimators import attributes, driver
from dkgp.estimators.base import Estimator
from dkgp.families import Family
from dkgp.likelihoods import Gaussian
from dkgp.solvers import Cholesky, FitResult, GPPrior
from tests.contract.conftest import FAMILIES
from tests.problems import base, dense_gp
from tests.releases import examples

X, Y, X_TEST, _ = base(rows=30)
RELEASES = Path(examples.__file__).parent


@dataclass(frozen=True, kw_only=True, eq=False)
class Fixed(Family):
    """The least that a family can be. It counts its warm starts."""

    def structure(self):
        return [self.n_inducing]

    def fit(self, data, context, previous):
        prior, fits = (
            GPPrior(dkgp.kernels.RBF(0.3, 1.0), ZeroMean()),
            previous.parameters["fits"] + 1 if previous else 1,
        )
        result = FitResult(*Cholesky().condition(prior, noise := Gaussian(0.1), data, context), prior.kernel, noise)
        return replace(result, parameters={"fits": fits}, attributes={"fits_": float(fits)})


class FixedRegressor(dkgp.GPRegressor):
    _family = Fixed


@pytest.mark.filterwarnings("ignore:.*each left out")  # its hyperparameters are arbitrary
def test_a_family_that_fits_one_output_gets_the_rest_from_the_driver():
    model = FixedRegressor(warm_start=True).fit(X, y := np.c_[Y, Y**2], validation_data=(X[:5], y[:5]))
    expected = [dense_gp(RBF(0.3), X, column, 0.1, X_TEST) for column in y.T]
    np.testing.assert_allclose(model.predict(X_TEST).T, [mean for mean, *_ in expected], atol=1e-9)
    assert model.log_marginal_likelihood_value_ == pytest.approx(sum(evidence for *_, evidence in expected))
    assert model.diagnostics_["validation_rmse"] == pytest.approx(np.sqrt(np.mean((model.predict(X[:5]) - y[:5]) ** 2)))
    assert model.noise_variance_.tolist() == [0.1, 0.1]
    assert model.fit(X, y).fits_.tolist() == [2, 2]
    # Other options, columns or outputs each start it afresh.
    assert model.set_params(n_inducing=5).fit(X, y).fits_.tolist() == [1, 1]
    assert model.fit(X[:, :1], y).fits_.tolist() == [1, 1]
    assert model.fit(X[:, :1], Y).fits_ == 1


def reachable(roots):
    """Every object that the roots hold, short of classes, modules and functions' globals."""
    seen, waiting = {}, list(roots)
    while waiting:
        if id(one := waiting.pop()) not in seen and not isinstance(one, type | type(gc)):
            seen[id(one)] = one
            waiting += [part for part in gc.get_referents(one) if part is not getattr(one, "__globals__", None)]
    return seen.values()


@pytest.mark.parametrize("name", FAMILIES)
def test_nothing_below_an_estimator_holds_one(name, monkeypatch):
    model, calls = FAMILIES[name](max_iter=1, warm_start=True).fit(X[:12], Y[:12]), []
    fit = model._family.fit
    monkeypatch.setattr(model._family, "fit", lambda *arguments: calls.append(arguments) or fit(*arguments))
    held = reachable([*vars(model.fit(X, Y)).values(), calls])
    assert len(calls) == 1
    assert any(isinstance(one, torch.nn.Module) for one in held)
    assert not any(isinstance(one, Estimator) for one in held)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["exact-two-outputs", "correlated", "deep", "wishart", "machine", "laplace"])
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_older_file_warm_starts_like_a_new_fit(name, release, monkeypatch):
    (fresh, y), rows, given = examples.tables()[name], examples.FRAME, []

    def stop(outputs, context, earlier):
        assert [one.structure for one in earlier["_record"].warm] == [output.family.structure() for output in outputs]
        given.append([attributes.earlier_result(earlier, i) for i in range(len(outputs))])
        raise InterruptedError

    models = dkgp.load(RELEASES / release / f"{name}.dkgp"), fresh.fit(rows[:24], y[:24])
    monkeypatch.setattr(driver, "_fit_outputs", stop)
    for model in models:
        with pytest.raises(InterruptedError):
            model.set_params(warm_start=True).fit(rows, y)
    assert models[0]._record.n_rows == 24
    for old, new in zip(*given, strict=True):
        assert (type(old.posterior), type(old.kernel)) == (type(new.posterior), type(new.kernel))
        assert (old.attributes.keys(), old.finished) == (new.attributes.keys(), new.finished)
        torch.testing.assert_close(old.parameters, new.parameters)
        assert np.shape(old.seen) == np.shape(new.seen)


def test_a_callers_own_attributes_are_saved(tmp_path):
    model = dkgp.GPRegressor(max_iter=0).fit(X, Y)
    model.unit = "kg"
    dkgp.save(model, tmp_path / "model")
    assert dkgp.load(tmp_path / "model").unit == "kg"


def test_the_fitted_likelihood_is_offered_where_there_is_one():
    model = dkgp.GPRegressor(max_iter=2).fit(X, y := np.c_[Y, 3 * Y])
    assert [one.variance.item() for one in model.likelihood_] == model.noise_variance_.tolist()
    for other in dkgp.GPRegressor(correlated_outputs=True, max_iter=0), dkgp.LaplaceRegressor(max_iter=0):
        with pytest.raises(AttributeError, match="no likelihood_"):
            other.fit(X, y).likelihood_  # noqa: B018
