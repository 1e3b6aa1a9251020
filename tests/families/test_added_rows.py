"""Rows that are added in new territory stay learned, or else there is a warning."""

import copy

import numpy as np
import pytest
import torch
from gpytorch.means import ConstantMean, ZeroMean
from sklearn.gaussian_process.kernels import RBF

import dkgp
from dkgp import kernels
from dkgp.exceptions import AccuracyWarning
from dkgp.families.laplace import family as laplace
from dkgp.likelihoods import Bernoulli
from dkgp.models.processes import extension
from dkgp.models.processes.posterior import InducingDraws, RowPrior
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.inducing import Inducing, factor_at
from dkgp.posteriors.mixture import log_evidence
from dkgp.posteriors.process import Prior
from tests.problems import dense_gp

T = np.arange(1100)[:, None] * 0.04
Z = np.cos(T[:, 0]) + 0.1 * np.random.default_rng(1).normal(size=1100)


def untaught(kind, prior, points):
    """A process on inducing points that has seen no rows."""
    count = points.shape[-2]
    lower = torch.stack([factor_at(prior.kernel, one) for one in points.view(-1, count, 1)]).view(
        *points.shape[:-1], -1
    )
    return kind(prior, points, lower, torch.eye(count).double().expand_as(lower), torch.zeros_like(points[..., 0]))


def draws():
    """Three draws, each of which stretches the inputs."""
    stretch = torch.tensor([0.7, 1.0, 1.4], dtype=torch.float64)[:, None, None]
    process = untaught(
        InducingDraws, RowPrior(kernels.RBF(1.5, 1.0).double(), ZeroMean()), stretch * torch.tensor(T[:60:20])
    )
    return process, stretch * torch.tensor(T[::4]), torch.tensor(Z[None, ::4]), torch.full((1, 275), 0.01).double()


def test_draws_fold_in_distant_rows_as_a_dense_solve_does():
    process, x, y, noise = draws()
    for part in slice(140), slice(140, None):
        process = process.absorb(x[:, part], y[:, part], noise[:, part])
    assert process.size < 80
    for mean, rows in zip(process.mean(x), x.numpy(), strict=True):
        np.testing.assert_allclose(mean, dense_gp(RBF(1.5), rows, Z[::4], 0.01, rows)[0], atol=0.05)


def test_draws_warn_when_their_points_can_grow_no_more(monkeypatch):
    monkeypatch.setattr(extension, "_MOST_POINTS", 6)
    process, *rows = draws()
    with pytest.warns(AccuracyWarning, match=r"reach of the 6 inducing points.*Fit again"):
        assert process.absorb(*rows).size == 6


def sure_of_the_first_class(logit):
    mean = ConstantMean().double().initialize(constant=logit)
    return GPPosterior(
        [untaught(Inducing, Prior(kernels.RBF(5.0, 100.0).double(), mean), torch.tensor(T[:1]))], Bernoulli()
    )


def test_many_surprising_labels_do_not_overshoot():
    labels = (np.arange(200) % 4 > 0) * 1.0
    probs = sure_of_the_first_class(-30.0).condition_on(T[:200] / 100, labels).mean(T[:1])
    assert probs[0, 1].item() == pytest.approx(0.75, abs=0.02)


def test_a_label_whose_probability_underflows_has_finite_evidence():
    one = torch.ones(1, dtype=torch.float64)
    assert -800 < log_evidence(sure_of_the_first_class(-1e4), one[None], one, None, one) < -700


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The added rows leave only")
def test_a_process_classifier_remembers_as_much_as_without_folding(tmp_path, monkeypatch):
    model = dkgp.DeepKernelProcessClassifier(max_iter=100, n_inducing=20, n_draws=8).fit(T[:300], Z[:300] > 0)
    dkgp.save(copy.copy(model).partial_fit(T[300:], Z[300:] > 0), tmp_path / "model")
    folded = dkgp.load(tmp_path / "model")
    assert folded.posterior_._given._processes[0].size < 400
    monkeypatch.setattr("dkgp.posteriors.process._MOST_EXACT_ADDITIONS", 10**6)
    model.partial_fit(T[300:], Z[300:] > 0)
    for rows in slice(300), slice(300, None):
        assert folded.score(T[rows], Z[rows] > 0) > max(0.75, model.score(T[rows], Z[rows] > 0) - 0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "y"), [(dkgp.LaplaceRegressor, Z), (dkgp.LaplaceClassifier, Z > 0)], ids=["y", "labels"]
)
def test_laplace_warns_only_of_rows_that_it_cannot_follow(make, y, monkeypatch):
    model = make().fit(T[:300:2], y[:300:2]).partial_fit(T[1:300:2], y[1:300:2])
    assert model.diagnostics_["added_misfit"] < 0.5
    with pytest.warns(AccuracyWarning, match=r"cannot fit the rows.*Fit again"):
        model.partial_fit(T[300:], y[300:])
    monkeypatch.setattr(laplace, "_MANY_ADDED", 900)
    with pytest.warns(AccuracyWarning) as caught:
        model.partial_fit(T[:1], y[:1])
    assert "grow with their square" in str(caught[0].message)
