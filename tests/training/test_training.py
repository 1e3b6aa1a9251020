import itertools

import pytest
import torch
from sklearn.exceptions import ConvergenceWarning
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import dkgp
from tests.problems import base, points

X = points(200, 3)
Y = X @ torch.tensor([100.0, -2.0, 0.5], dtype=torch.float64) / 50 + 0.1 * points(200, 1, seed=1)[:, 0]
BEST = torch.linalg.solve(X.T @ X, X.T @ Y)


class Custom(torch.nn.Module):
    def __init__(self, loss, start=(0.0, 0.0, 0.0)):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor(start, dtype=torch.float64))
        self.loss = lambda *batch: loss(self.w, *batch)


def squares(w, x, y):
    return (x @ w - y).square().mean()


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the test moves."""
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    return now


def test_lbfgs_solves_least_squares():
    model = Custom(squares)
    history = dkgp.train(model, (X, Y))
    assert_close(model.w.data, BEST, atol=1e-5, rtol=0)
    assert history.stopped == "converged"
    assert history.loss[-1] == pytest.approx(squares(BEST, X, Y).item())


def test_lbfgs_follows_rosenbrocks_valley():
    model = Custom(lambda w, _: (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2, (-1.2, 1.0))
    dkgp.train(model, X)
    assert_close(model.w.data, torch.ones(2).double(), atol=1e-4, rtol=0)


def test_lbfgs_backs_away_from_where_the_loss_is_undefined():
    model = Custom(lambda w, _: (100 * w - w.log()).sum(), (0.5,))
    dkgp.train(model, X)
    assert model.w.item() == pytest.approx(0.01, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["tensors", "loader"])
def test_adam_on_minibatches_is_accurate_and_repeats(source):
    def run():
        model, loader = Custom(squares), DataLoader(TensorDataset(X, Y), batch_size=50, shuffle=True)
        data, options = (loader, {}) if source == "loader" else ((X, Y), {"batch_size": 50})
        assert len(dkgp.train(model, data, max_iter=300, learning_rate=0.1, random_state=3, **options)) == 300
        return model.w.data

    assert_close(run(), BEST, atol=0.01, rtol=0)
    assert torch.equal(run(), run())


@pytest.mark.parametrize("optimizer", ["lbfgs", "adam"])
def test_the_time_budget_is_kept_and_used(optimizer, clock):
    def slow(w, _):
        clock[0] += 1
        return (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2

    history = dkgp.train(Custom(slow, (-1.2, 1.0)), X, optimizer=optimizer, max_time=20)
    assert history.stopped == "max_time"
    assert 18 <= clock[0] <= 20


def test_a_budget_leaves_time_for_the_last_factorisation(clock, monkeypatch):
    original = dkgp.linalg.factorize_in_place

    def timed(fill, out):
        clock[0] += (len(out) / 1000) ** 2.7
        return original(fill, out)

    monkeypatch.setattr("dkgp.linalg.factorize_in_place", timed)
    x, y, x_test, y_test = base(rows=2000)
    model = dkgp.GPRegressor(max_time=12).fit(x, y)
    assert clock[0] <= 12
    assert model.diagnostics_["stopped"] == "max_time"
    assert model.score(x_test, y_test) > 0.98


@pytest.mark.parametrize("optimizer", ["lbfgs", "adam"])
def test_divergence_warns_and_leaves_good_parameters(optimizer):
    calls = itertools.count()
    good_calls = 60 if optimizer == "adam" else 0
    model = Custom(lambda w, x, y: squares(w, x, y) * (1 if next(calls) < good_calls else torch.nan))
    with pytest.warns(ConvergenceWarning, match="last good"):
        assert dkgp.train(model, (X, Y), optimizer=optimizer).stopped == "diverged"
    assert squares(model.w, X, Y) <= squares(torch.zeros(3).double(), X, Y)


def test_an_interrupt_leaves_the_best_point():
    losses = []

    def loss(w, x, y):
        if len(losses) == 2:
            raise KeyboardInterrupt
        losses.append(squares(w, x, y).item())
        return squares(w, x, y)

    model = Custom(loss)
    with pytest.raises(KeyboardInterrupt):
        dkgp.train(model, (X, Y))
    assert squares(model.w, X, Y).item() == min(losses)


def test_training_an_exact_gp_by_hand_equals_the_estimator():
    x, y, query, _ = map(torch.tensor, base())
    model = dkgp.models.ExactGP.for_data(x, y)
    dkgp.train(model, (x, y))
    assert_close(model.posterior(x, y)(query).mean, torch.tensor(dkgp.GPRegressor().fit(x, y).predict(query)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": dkgp.GPRegressor()}, "call its fit"),
        ({"data": (X.numpy(), Y.numpy())}, "tuple of tensors"),
        ({"data": (X, Y[:3])}, "same number of rows"),
        ({"data": iter([])}, "no batches"),
        ({"model": dkgp.models.ExactGP.for_data(X, Y), "batch_size": 5}, "needs all rows at once"),
        ({"optimizer": "adm"}, "Did you mean 'adam'"),
        ({"optimizer": "lbfgs", "batch_size": 5}, "all rows at once"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dkgp.train(**{"model": Custom(squares), "data": (X, Y)} | change)
