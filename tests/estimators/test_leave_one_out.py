"""Leave-one-out predictions against dense algebra, the exact solver, and fits that really lack the row."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.gaussian_process.kernels import RBF

import dkgp
from dkgp import GPClassifier, GPRegressor, kernels
from dkgp.data import Dataset
from dkgp.data.kept import KeptRows
from dkgp.exceptions import TooLargeError
from dkgp.posteriors import left_out, process
from dkgp.posteriors.process import prior_of
from dkgp.solvers import SVGP, Cholesky, FitContext, GPPrior, Solver
from tests.storage.editing import parts

pytestmark = pytest.mark.filterwarnings("ignore:The .* inducing points leave")

RNG = np.random.default_rng(0)
X = RNG.uniform(size=(60, 2))
Y = np.sin(5 * X).sum(1) + 0.2 * RNG.normal(size=60)
X[[7, 50, 55]], Y[7] = X[[3, 4, 52]], Y[3]  # a copy, and inputs that repeat within and between the calls
WEIGHTS, NOISE = RNG.uniform(0.5, 3, 60), RNG.uniform(0.02, 0.1, 60)
NOISE[7] = NOISE[3]
SOLVERS = "sparse", "variational", "iterative"


def fixed(inference, noise_variance=0.05, **options):
    given = {"mean": "zero", "noise_variance": noise_variance, "optimize": False}
    return GPRegressor(kernels.RBF(0.3, 2.0), inference=inference, **given, **options)


def full(inference, **options):
    """A model whose approximation loses nothing."""
    points = {} if inference in ("exact", "iterative") else {"inducing_points": X}
    return fixed(inference, **points, **options)


def moments(dist):
    return np.array([dist.mean, dist.std])


@pytest.mark.parametrize("most_solves", [0, 256])
@pytest.mark.parametrize("inference", SOLVERS)
def test_every_solver_agrees_with_the_exact_one(inference, most_solves, tmp_path, monkeypatch):
    monkeypatch.setattr(left_out, "_MOST_SOLVES", most_solves)
    y, weights = np.c_[Y, Y**2], np.where(np.arange(60) % 20 == 9, 0, WEIGHTS)

    def fit(model):
        model.fit(X[:45], y[:45], weights[:45], noise_variance=NOISE[:45])
        return model.partial_fit(X[45:53], y[45:53], weights[45:53]).partial_fit(X[53:], y[53:], None, NOISE[53:])

    model, exact = fit(full(inference)), fit(full("exact"))
    dkgp.save(model, tmp_path / "model")
    for one in model, dkgp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        for latent in False, True:
            assert one.leave_one_out(latent).mean.shape == (57, 2)
            np.testing.assert_allclose(*(moments(m.leave_one_out(latent)) for m in (one, exact)), atol=1e-4)


@pytest.mark.parametrize("added", ["exact layer", "folded", "neighbours"])
@pytest.mark.parametrize("inference", ["sparse", "variational"])
def test_few_inducing_points_against_dense_algebra(inference, added, monkeypatch):
    monkeypatch.setattr(process, "_MOST_EXACT_ADDITIONS", 1024 if added == "exact layer" else 10)
    if added == "folded":  # as if the points held the rows
        monkeypatch.setattr(dkgp.posteriors.streams, "_holds", lambda *_: True)
    monkeypatch.setattr(dkgp.posteriors.gp.GPPosterior, "_chunk", lambda *_: 16)
    model = fixed(inference, inducing_points=X[10:18]).fit(X[:36], Y[:36], WEIGHTS[:36])
    model.partial_fit(X[36:51], Y[36:51], WEIGHTS[36:51]).partial_fit(X[51:], Y[51:], WEIGHTS[51:])

    whole, cross = 2 * RBF(0.3)(X), 2 * RBF(0.3)(X[10:18], X)
    low = cross.T @ np.linalg.solve(cross[:, 10:18], cross)
    missed, noise, exact = np.diag(whole - low), 0.05 / WEIGHTS, np.arange(60) >= (51 if added == "folded" else 36)
    if inference == "sparse":
        noise[:36] *= 1 + np.average(missed[:36], weights=WEIGHTS[:36]) / 0.05
    noise[36:] += (missed * ~exact)[36:]
    observed, reach = np.where(np.outer(exact, exact), whole, low) + np.diag(noise), np.where(exact, whole, low)
    got = model.leave_one_out(latent=True)
    for i in range(60):
        rest = np.arange(60) != i
        gains = np.linalg.solve(observed[rest][:, rest], reach[i, rest])
        np.testing.assert_allclose([got.mean[i], got.variance[i]], [gains @ Y[rest], 2 - gains @ reach[i, rest]], 1e-6)


@pytest.mark.parametrize("inference", SOLVERS)
def test_no_noise(inference):
    x, rough = X[10:30], {"kernel": kernels.Matern(nu=0.5, lengthscale=0.3, variance=2.0), "noise_variance": 0.0}
    model, exact = fixed(inference, inducing_points=x).set_params(**rough), fixed("exact").set_params(**rough)
    np.testing.assert_allclose(*(moments(one.fit(x, Y[10:30]).leave_one_out()) for one in (model, exact)), atol=1e-3)


def test_warps_and_calibration_are_applied_to_added_rows():
    def fit(inference, warp, y, noise):
        model = GPRegressor(kernels.RBF(0.3, 2.0), inference=inference, optimize=False, warp=warp, inducing_points=X)
        model = dkgp.calibrate(model.fit(X[:30], y[:30]), X[30:], y[30:])
        return model.partial_fit(X[30:], y[30:], noise_variance=noise).leave_one_out()

    for case in ("log", np.exp(Y), None), (None, Y, 0.3):
        np.testing.assert_allclose(moments(fit("sparse", *case)), moments(fit("exact", *case)), rtol=1e-4, atol=1e-5)


def really_left_out(model, y, weights, fitted, rows):
    """Predictions by variational inference without each row, with the same hyperparameters and inducing points."""
    posterior = model.posterior_
    processes, likelihood = posterior._processes, posterior._likelihood
    priors = [prior_of(one) for one in processes]
    others = [GPPrior(one.kernel, one.mean_function) for one in priors[likelihood.n_shown :]]
    prior = GPPrior(priors[0].kernel, [one.mean_function for one in priors[: likelihood.n_shown]], others=others)
    solver, found = SVGP(inducing_points=processes[0].known_inputs), []
    for i in rows:
        rest = np.delete(np.arange(60), i)
        first, later = rest[rest < fitted], rest[rest >= fitted]
        without = solver.condition(prior, likelihood, Dataset.of(X[first], y[first], weights[first]), FitContext())
        without = without.posterior.condition_on(X[later], y[later], weights=weights[later])
        found.append(moments(without(X[[i]], latent=True)))
    return np.concatenate(found, 1)


@pytest.mark.slow
@pytest.mark.parametrize("fitted", [60, 45])
@pytest.mark.parametrize("kind", ["poisson", "student_t", "heteroscedastic", "two", "three"])
def test_other_likelihoods_come_close_to_real_fits(kind, fitted):
    counts = np.random.default_rng(1).poisson(np.exp(2 + Y))
    y = {"poisson": counts, "two": 1 * (Y > 0.3), "three": np.digitize(Y, [-0.3, 0.8])}.get(kind, Y)
    model = GPClassifier() if kind in ("two", "three") else GPRegressor(likelihood=kind)
    weights, rows = WEIGHTS / 2, np.arange(0, 60, 3)
    model.set_params(inducing_points=X[8:40], max_iter=30).fit(X[:fitted], y[:fitted], weights[:fitted])
    if fitted < 60:
        model.partial_fit(X[fitted:], y[fitted:], sample_weight=weights[fitted:])
    real = really_left_out(model, y, weights, fitted, rows)
    got, seen = (moments(one)[:, rows] for one in (model.leave_one_out(True), model.predict_dist(X, latent=True)))
    errors = [np.abs((one - real) / real[1]).reshape(2, -1).mean(1) for one in (got, seen)]
    assert (errors[0] < 0.15).all()
    assert (errors[0] < errors[1] * (0.5 if fitted == 60 else 0.65)).all()  # a real fit moves later rows' sites too
    assert np.isfinite(model.leave_one_out().log_prob(y)).all()


def test_a_classifier_gives_labels_and_cannot_predict_coin_flips():
    labels = np.random.default_rng(2).choice(["heads", "tails"], 60)
    model = GPClassifier(kernels.RBF(0.02, 9.0), optimize=False, max_iter=2).fit(X[10:50], labels[10:50])
    dist = model.leave_one_out()
    assert dist.probs.shape == (40, 2)
    assert (
        dist.log_prob(labels[10:50]).mean() < -0.6 < -0.4 < model.predict_dist(X[10:50]).log_prob(labels[10:50]).mean()
    )


def test_several_outputs_of_counts():
    y = np.random.default_rng(1).poisson(np.exp(np.c_[Y, -Y]))
    both, one = (GPRegressor(likelihood="poisson", max_iter=2).fit(X, targets) for targets in (y, y[:, 1]))
    np.testing.assert_allclose(both.leave_one_out().mean[:, 1], one.leave_one_out().mean)


@dataclass(frozen=True)
class Wrapped(Solver):
    def condition(self, prior, likelihood, data, context):
        found = Cholesky().condition(prior, likelihood, data, context)
        return found._replace(posterior=dkgp.posteriors.Mixture([found.posterior] * 2, torch.ones(2) / 2))


def test_refusals_name_a_remedy(monkeypatch):
    with pytest.raises(ValueError, match="Unset correlated_outputs"):
        GPRegressor(correlated_outputs=True, max_iter=1).fit(X, np.c_[Y, -Y]).leave_one_out()
    with pytest.raises(ValueError, match=r"Mixture.*held-out rows"):
        fixed(Wrapped()).fit(X, Y).leave_one_out()
    old = Path(__file__).parents[1] / "releases" / "0.3.0"
    for name in "sparse", "two-classes-more-rows":
        with pytest.raises(ValueError, match="Refit it"):
            dkgp.load(old / f"{name}.dkgp").leave_one_out()
    assert len(dkgp.load(old / "exact-more-rows.dkgp").leave_one_out().mean) == 27
    monkeypatch.setattr(left_out, "_MOST_SOLVES", 10)
    monkeypatch.setattr(left_out, "_MOST_FACTORIZED", 50)
    with pytest.raises(TooLargeError, match="limited to 50 rows"):
        fixed("iterative").fit(X, Y).leave_one_out()


def test_files_hold_the_rows_once_and_no_weights_of_one(tmp_path):
    for inference, expected in ("sparse", [[60, 1], [60, 2]]), ("exact", [[60, 2]]):
        dkgp.save(fixed(inference, n_inducing=9).fit(X, Y), tmp_path / "model")
        shapes = [one["shape"] for one in parts(tmp_path / "model")[0].values() if one.get("shape", [])[:1] == [60]]
        assert sorted(shape for shape in shapes if inference == "sparse" or shape[1:] == [2]) == expected


def test_adding_rows_copies_no_large_block():
    first, one = (Dataset(torch.rand(n, 2), torch.rand(n, 1), torch.ones(n), None) for n in (5000, 1))
    kept = KeptRows.of(first)
    for _ in range(1100):
        kept = kept.plus(one)
    assert kept.blocks[0] is first
    assert [len(block.x) for block in kept.blocks] == [5000, 1024, 76]
