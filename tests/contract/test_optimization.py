"""Every family inside BoTorch, and as an optimiser's surrogate."""

import numpy as np
import pytest
import torch
from botorch import acquisition
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.multi_objective.objective import IdentityMCMultiOutputObjective
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from torch.testing import assert_close

import dkgp
from tests.problems import base

X, Y, *_ = base()
BOX = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
POINTS = torch.tensor([[[0.27, 0.36], [0.41, 0.22]], [[0.33, 0.25], [0.93, 0.04]]], dtype=torch.float64)
QUICK = {"num_restarts": 2, "raw_samples": 32, "options": {"maxiter": 6}, "retry_on_optimization_warning": False}

pytestmark = pytest.mark.filterwarnings("ignore:Optimization failed")


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def draws(n=32):
    return SobolQMCNormalSampler(torch.Size([n]), seed=0)


def functions(model):
    """Each acquisition function, with the number of points that it takes."""
    yield acquisition.LogExpectedImprovement(model, torch.tensor(1.8, dtype=torch.float64)), 1
    yield acquisition.UpperConfidenceBound(model, 1.0), 1
    yield acquisition.qLogExpectedImprovement(model, 1.8, draws()), 2
    yield acquisition.qLogNoisyExpectedImprovement(model, torch.from_numpy(X), draws()), 2
    yield PathwiseThompsonSampling(model), 2


def assert_gradient(function, x, step=1e-6):
    x, direction = x.clone().requires_grad_(), torch.randn_like(x)
    (gradient,) = torch.autograd.grad(function(x).sum(), x)
    with torch.no_grad():
        slope = (function(x + step * direction) - function(x - step * direction)).sum() / (2 * step)
    assert slope.abs() > 1e-4
    assert_close((gradient * direction).sum(), slope, rtol=5e-3, atol=1e-5)


def test_botorch_sees_the_models_own_predictions(fitted):
    model, x = dkgp.bo.as_botorch(fitted), POINTS[0]
    assert (model.num_outputs, model.batch_shape) == (1, ())
    for noise in False, True:
        seen, own = model.posterior(x, observation_noise=noise), fitted.posterior_(x, joint=True, latent=not noise)
        assert_close((seen.mean[:, 0], seen.variance[:, 0]), (own.mean, own.variance))
        assert_close(seen.distribution.covariance_matrix, own.covariance)
        whitened = (draws(4096)(seen)[..., 0] - own.mean) / own.std
        assert_close(whitened.T @ whitened / 4096, own.covariance / own.std.outer(own.std), atol=0.03, rtol=0)


def test_acquisition_gradients_match_finite_differences(fitted, family):
    step = 1e-8 if family == "auto" else 1e-6  # paths under its Matérn-3/2 terms have very high frequencies
    for function, q in functions(dkgp.bo.as_botorch(fitted)):
        assert_gradient(function, POINTS[:, :q], step)


@pytest.mark.slow
def test_equal_candidates_get_equal_scores(fitted):
    for function, q in functions(dkgp.bo.as_botorch(fitted)):
        with torch.no_grad():
            scores = function(torch.cat([POINTS[:1, :q].expand(6, -1, -1), POINTS[1:, :q]]))
            assert_close(scores[:6], function(POINTS[:1, :q]).expand(6), rtol=1e-5, atol=1e-5)
        assert scores[0] != scores[6]


@pytest.mark.slow
def test_optimize_acqf_improves_on_its_starts(fitted):
    for function, q in functions(dkgp.bo.as_botorch(fitted)):
        starts = POINTS[:, :q]
        found, score = optimize_acqf(function, BOX, q, batch_initial_conditions=starts, **QUICK)
        assert found.shape == (q, 2)
        assert score > function(starts).max()


def test_look_ahead_works_before_any_prediction(make):
    model = dkgp.bo.as_botorch(make().fit(X[:20], Y[:20]))
    before, x = model.posterior(POINTS).variance, POINTS[0]
    imagined = model.fantasize(POINTS, draws(3))
    assert imagined.batch_shape == (3, 2)
    assert (imagined.posterior(POINTS).variance.mean(0) < before).all()
    high = model.condition_on_observations(x, model.posterior(x).mean + 0.1, noise=torch.full((2, 1), 1e-8))
    assert_close(high.posterior(x).mean, model.posterior(x).mean + 0.1, atol=0.01, rtol=0)


def test_the_knowledge_gradient(fitted, family):
    function = acquisition.qKnowledgeGradient(dkgp.bo.as_botorch(fitted), 3, draws(3))
    x = torch.rand(2, 4, 2, dtype=torch.float64)
    assert function(x).isfinite().all()
    if family != "process":  # which component a draw takes has no gradient
        assert_gradient(function, x)


@pytest.mark.slow
@pytest.mark.usefixtures("plain_hypervolume")
def test_several_outputs_with_a_constraint(make):
    noise = 0.02 * np.random.default_rng(0).normal(size=(25, 3))  # or rounding would swamp the finite differences
    model = dkgp.bo.as_botorch(make().fit(X[:25], np.column_stack([Y, X.sum(1), X[:, 0] - 0.6])[:25] + noise))
    function = qLogNoisyExpectedHypervolumeImprovement(
        model,
        [-2, 0],
        torch.from_numpy(X[:25]),
        draws(8),
        IdentityMCMultiOutputObjective([0, 1]),
        [lambda values: values[..., 2]],
        prune_baseline=True,
    )
    allowed, barred = function(torch.tensor([[[0.35, 0.95]], [[0.95, 0.35]]], dtype=torch.float64))
    assert allowed > barred + 2
    assert_gradient(function, POINTS[:1])


@pytest.mark.slow
def test_a_saved_optimiser_goes_on_as_it_would_have(make, tmp_path):
    def step(optimizer, n):
        points = optimizer.ask(n)
        optimizer.tell(points[0], np.sin(5 * points[0]["a"]) + np.sin(5 * points[0]["b"]))
        return [list(point.values()) for point in points]

    optimizer = dkgp.bo.Optimizer({"a": (0, 1), "b": (0, 1)}, make(), "maximize", candidates=base(1)[0], random_state=0)
    optimizer.tell(X[:25], Y[:25])
    step(optimizer, 2)
    dkgp.save(optimizer, tmp_path / "search.dkgp")
    loaded = dkgp.load(tmp_path / "search.dkgp")
    assert step(loaded, 1) == step(optimizer, 1)
    np.testing.assert_allclose(loaded.predict(X[30:35]), optimizer.predict(X[30:35]), rtol=1e-6)
