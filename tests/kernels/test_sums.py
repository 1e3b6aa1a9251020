"""`Sum` serves wherever GPyTorch's sum does, and keeps its names."""

import pickle

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import AdditiveKernel, RBFKernel, ScaleKernel
from sklearn.base import clone

import dkgp
from dkgp.kernels import RBF, Linear, Matern, Periodic, Sum, matrix_free
from dkgp.kernels.evaluation import evaluate, terms
from dkgp.kernels.gram_form import gram_kernel

X = np.linspace(0, 12, 40)[:, None]
Y = 0.3 * X[:, 0] + np.sin(2 * np.pi * X[:, 0] / 3) + 0.1 * np.random.default_rng(0).normal(size=40)


def named():
    return Sum(trend=Matern(lengthscale=8.0), season=Periodic(period=3.0) * RBF(lengthscale=30.0))


def test_its_values_are_those_of_its_terms_added_up():
    kernel, x = named(), torch.tensor(X)
    wanted = kernel["trend"](x).to_dense() + kernel["season"](x).to_dense()
    for found in kernel(x).to_dense(), evaluate(kernel, x, x), matrix_free(kernel, x).to_dense():
        torch.testing.assert_close(found, wanted)


def test_it_fits_and_draws_paths_as_an_unnamed_sum_does():
    ours, theirs = (
        dkgp.GPRegressor(one, hyperparameters="point", max_iter=5).fit(X, Y)
        for one in (named(), AdditiveKernel(*named().kernels))
    )
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))
    paths = [one.posterior_.sample_paths(2, torch.Generator().manual_seed(0))(X) for one in (ours, theirs)]
    torch.testing.assert_close(*paths)


def test_adding_keeps_the_names():
    assert (named() + Linear()).names == ["trend", "season", "Linear"]
    assert (Linear(columns="a") + named()).names == ["Linear(a)", "trend", "season"]
    assert (RBF() + RBF() + named()).names == ["RBF", "RBF_2", "trend", "season"]
    assert (named() + named()).names == ["trend", "season", "trend_2", "season_2"]
    assert (named() + ScaleKernel(RBFKernel()) * Linear()).names[-1] == "RBFKernel * Linear"


def test_terms_are_the_very_modules_under_nested_sums():
    a, b, c, d = RBF(), Matern(), Linear(), RBF() * Periodic()
    assert terms(Sum(first=a, rest=Sum(two=b + c, last=d))) == [a, b, c, d]
    assert terms(d) == [d]
    some = a + b
    some.active_dims = torch.tensor([0])
    assert terms(Sum(some=some, c=c)) == [some, c]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (Sum, ValueError, "has no terms"),
        (lambda: Sum(RBF()), TypeError, "no name"),
        (lambda: Sum(mean=RBF()), ValueError, "'mean'.*another name"),
        (lambda: Sum(trend=RBF), TypeError, "trend must be a kernel.*Call the class"),
        (lambda: named() + 1, TypeError, "must be a kernel"),
        (lambda: named()["trent"], KeyError, "Did you mean 'trend'"),
        (lambda: named().set_params(noise__variance=1), ValueError, "not 'noise'"),
        (lambda: named().set_params(season__period=1), ValueError, "whole new kernel"),
    ],
)
def test_mistakes_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_scikit_learn_clones_it_and_reaches_its_terms():
    model = dkgp.GPRegressor(named())
    other = clone(model).set_params(kernel__trend__lengthscale=2.0, kernel__season=RBF(), kernel__season__variance=3.0)
    assert other.kernel["trend"].lengthscale.item() == pytest.approx(2.0)
    assert other.kernel["season"].variance.item() == pytest.approx(3.0)
    assert model.kernel["trend"].lengthscale.item() == pytest.approx(8.0)
    assert "trend" in model.kernel
    assert "noise" not in model.kernel


@pytest.mark.slow
def test_its_names_show_and_survive_saving(tmp_path):
    kernel = Sum(**{"self": named(), "the rest": ScaleKernel(RBFKernel())})
    model = dkgp.GPRegressor(kernel, max_iter=3).fit(X, Y)
    dkgp.save(model, tmp_path / "model.dkgp")
    for again in dkgp.load(tmp_path / "model.dkgp"), pickle.loads(pickle.dumps(model)):
        assert again.kernel.names == again.kernel_.names == ["self", "the rest"]
        assert again.kernel_["self"].names == ["trend", "season"]
        np.testing.assert_allclose(again.predict(X), model.predict(X))
    assert "kernel: the rest" in model.summary()
    assert "season=Periodic(period=3, lengthscale=None, variance=None) * RBF(" in repr(kernel)


def test_a_term_of_the_callers_own_is_supplied_again(tmp_path):
    class Own(gpytorch.kernels.RBFKernel): ...

    model = dkgp.GPRegressor(Sum(own=Own(), line=Linear()), max_iter=3).fit(X, Y)
    with pytest.warns(UserWarning, match="your own modules"):
        dkgp.save(model, tmp_path / "model.dkgp")
    again = dkgp.load(tmp_path / "model.dkgp", kernel=Sum(own=Own(), line=Linear()))
    np.testing.assert_allclose(again.predict_components(X)["own"].mean, model.predict_components(X)["own"].mean)


@pytest.mark.slow
def test_a_warm_start_goes_on_unless_the_names_have_changed():
    model = dkgp.GPRegressor(named(), warm_start=True).fit(X, Y)
    cold = model.n_iter_
    assert model.fit(X, Y + 1e-6).n_iter_ < cold / 2
    model.set_params(kernel=Sum(**dict(zip("ab", named().kernels, strict=True))), max_iter=2)
    assert model.fit(X, Y).kernel_.names == ["a", "b"]


def test_it_has_a_gram_form():
    x, kernel = torch.tensor(X), Sum(a=RBF(2.0), b=Linear())
    torch.testing.assert_close(gram_kernel(kernel)(x).to_dense(), kernel(x).to_dense())
