"""The default surrogate against a dense solve, and the acquisition function against Monte Carlo."""

import numpy as np
import pytest
import torch
from botorch.acquisition.analytic import _log_ei_helper
from botorch.utils.multi_objective.hypervolume import Hypervolume
from scipy import optimize

import dkgp
from dkgp import bo
from dkgp.bo import improvement
from dkgp.bo.acquisition import Acquisition
from dkgp.bo.ascent import ascend
from dkgp.bo.goals import pareto_front
from dkgp.bo.model.evidence import Evidence
from dkgp.bo.model.kernel import Kernel
from dkgp.bo.model.warp import Bend
from dkgp.bo.region import Region
from dkgp.bo.space import Space

MIXED = {"x": (0, 1), "y": (0, 1), "kind": bo.Categorical(list("abc"), [[0.0], [1.0], [5.0]])}


def uniform(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).uniform(size=shape))


def believed(space, directions="minimize", rows=12):
    search = bo.Optimizer(space, directions=directions, random_state=0)
    codes = search._space.spread(uniform(rows, len(space)))
    values = torch.stack([(3 * i + 4 * codes[:, i % 2] + codes[:, -1]).sin() for i in range(len(search.directions))], 1)
    search.tell(search._space.points(codes), values)
    return search, codes


def test_the_posterior_is_that_of_a_dense_solve():
    search, codes = believed(MIXED)
    model, queries = search._beliefs().outcomes[0], search._space.spread(uniform(5, 3, seed=1))
    y, both = (
        np.array([model.modelled(one.value, codes[0]) for one in search.history]),
        torch.cat([codes, queries]).numpy(),
    )
    described = np.array([0, 1, 5.0])[both[:, 2].astype(int)] / np.std([0, 1, 5], ddof=1) / 2**0.5
    parts = [(one[:, None] - one) ** 2 for one in (both[:, 0], both[:, 1], described)] + [
        both[:, 2, None] != both[:, 2]
    ]
    for theta, mean, variance in zip(model._theta.exp().numpy(), *model.moments(queries), strict=True):
        r = np.sqrt(5 * np.tensordot(theta[:4], parts, 1))
        k = theta[4] * (1 + r + r**2 / 3) * np.exp(-r) + 4
        solved = np.linalg.solve(k[:12, :12] + (theta[5] + 1e-9) * np.eye(12), k[:12, 12:])
        np.testing.assert_allclose(mean, solved.T @ y, atol=1e-7)
        np.testing.assert_allclose(variance, np.diag(k[12:, 12:] - k[12:, :12] @ solved), atol=1e-7)


@pytest.mark.parametrize("surrogate", [False, True])
def test_believing_is_conditioning(surrogate):
    search, _ = believed(MIXED | {"task": bo.Task(["u", "v"], "u")})
    search.surrogate = dkgp.GPRegressor(hyperparameters="point") if surrogate else None
    model, codes, values = search._beliefs().outcomes[0], search._space.spread(uniform(7, 4, seed=1)), uniform(3)
    mean, covariance = model.moments(codes)[0], model.joint(codes)[0]
    solved = torch.linalg.solve(covariance[:, :3, :3] + 1e-6 * torch.eye(3), covariance[:, :3, 3:])
    found = model.believing(codes[:1], values[:1]).believing(codes[1:3], values[1:]).moments(codes[3:])
    torch.testing.assert_close(found[0], mean[:, 3:] + ((values - mean[:, :3])[:, None] @ solved)[:, 0])
    torch.testing.assert_close(found[1], (covariance[:, 3:, 3:] - covariance[:, 3:, :3] @ solved).diagonal(0, 1, 2))


def test_the_draws_have_the_moments_of_the_hyperposterior():
    x = uniform(8, 1)
    kernel, y = Kernel(Space({"x": (0, 1)}), x), (5 * x).sin()
    evidence = Evidence(kernel, kernel.rows(x), y, torch.zeros(1), torch.full((8,), 0.01).double())
    draws, mode = evidence.draws(4000, torch.Generator().manual_seed(0)), evidence.get()
    grid = mode + torch.cartesian_prod(*[torch.linspace(-5, 5, 61).double()] * 2, torch.zeros(1).double())
    weights = (-evidence._losses(grid, y)[0][:, 0]).softmax(0)
    mean, std = weights @ grid, (weights @ (grid - weights @ grid).square()).sqrt()
    torch.testing.assert_close(mode[:2], grid[weights.argmax(), :2], atol=0.2, rtol=0)
    torch.testing.assert_close(draws.mean(0)[:2], mean[:2], atol=0.1, rtol=0)
    torch.testing.assert_close(draws.std(0)[:2], std[:2], atol=0, rtol=0.15)


@pytest.mark.parametrize("amount", [-3.0, 0.0, 6.0])
def test_a_bend_has_its_slope_and_its_inverse(amount):
    bend, shares = Bend(torch.tensor(amount).double()), (2 * uniform(30) - 0.5).requires_grad_()
    bent, slopes = bend(shares)
    torch.testing.assert_close(torch.autograd.grad(bent.sum(), shares)[0], slopes)
    torch.testing.assert_close(bend.inverse(bent), shares)


def test_log_expected_improvement_is_botorchs():
    mean = torch.cat([-torch.logspace(-2, 7, 40), torch.logspace(-2, 3, 20)]).double().requires_grad_()
    variance = torch.full_like(mean, 0.3).requires_grad_()
    ours = improvement.log_excess(mean, variance, torch.zeros(()))
    theirs = _log_ei_helper(mean / variance.sqrt()) + variance.log() / 2
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)
    moderate = mean.abs() < 1e3
    for found, wanted in zip(
        *(torch.autograd.grad(one.sum(), [mean, variance]) for one in (ours, theirs)), strict=True
    ):
        torch.testing.assert_close(found[moderate], wanted[moderate], rtol=1e-3, atol=1e-8)


def acquisition(search):
    generator, region = torch.Generator().manual_seed(0), Region(search._space)
    return Acquisition(search._beliefs(), region, search._history, search.directions, None, generator)


@pytest.mark.parametrize("directions", [["minimize", bo.Target(0.2)], ["maximize", "minimize", "minimize"]])
def test_the_score_is_the_expected_gain_in_hypervolume(directions):
    search, _ = believed({"x": (0, 1), "y": (0, 1)}, directions, rows=6)
    function, rng = acquisition(search), np.random.default_rng(0)
    for belief in function.beliefs:
        belief.noise = 0.0
    code = (codes := uniform(50, 2, seed=1))[function(codes).argmax(), None]
    moments, volume = [belief.moments(code) for belief in function.beliefs], Hypervolume(function._reference)
    normal = (
        torch.quasirandom.SobolEngine(len(moments), scramble=True, seed=0).draw(512).double().mul(2).sub(1).erfinv()
    )
    draws = []
    for (mean, variance), z in zip(moments, 2**0.5 * normal.T, strict=True):
        which = rng.integers(len(mean), size=512)
        draws.append(mean[which, 0] + variance[which, 0].sqrt() * z)
    fronts = [torch.cat([function._front, gain[None]]) for gain in function._as_gains(torch.stack(draws, 1))]
    gain = np.mean([volume.compute(one[pareto_front(one.numpy())]) for one in fronts]) - volume.compute(function._front)
    assert (function(code).exp() / len(mean) ** len(moments)).item() == pytest.approx(gain, rel=0.08)


@pytest.mark.parametrize("directions", ["minimize", bo.Target(0.1), ["minimize", bo.Target(0.2)]])
@pytest.mark.parametrize("extra", [{}, {"task": bo.Task(["u", "v"], "u")}])
def test_its_gradient_is_that_of_differences(directions, extra):
    search, _ = believed(MIXED | extra, directions)
    function, codes = acquisition(search), search._space.spread(uniform(4, 3 + len(extra), seed=2))
    numbers = codes[:, :2].clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: function(torch.cat([x, codes[:, 2:]], 1)), numbers, rtol=1e-3, atol=1e-4)


def test_the_ascent_reaches_the_maximum_that_scipy_finds():
    mixing, center = uniform(5, 5) + torch.eye(5), 1.4 * uniform(5, seed=1) - 0.1

    def function(x):
        return -30 * ((x - center) @ mixing).square().sum(-1)

    best = optimize.minimize(lambda x: -function(torch.tensor(x)).item(), np.full(5, 0.5), bounds=[(0, 1)] * 5)
    ends = ascend(function, uniform(6, 5, seed=2), torch.ones(5, dtype=torch.bool))
    assert 0 in best.x or 1 in best.x
    assert function(ends).max().item() == pytest.approx(-best.fun, abs=0.01)
