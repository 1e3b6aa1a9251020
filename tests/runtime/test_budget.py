import math

import pytest
import torch

from dkgp.runtime import Budget


@pytest.fixture
def now(monkeypatch):
    now = [100.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr("dkgp.runtime.clock.flops_per_second", lambda _: 1e9)
    return now


def test_shares_and_reserves_divide_what_is_left(now):
    budget = Budget.of(10)
    now[0] += 2
    half, early = budget.share(0.5), budget.reserve(3)
    assert (budget.seconds, half.seconds, early.seconds, budget.elapsed, half.elapsed) == (8, 4, 5, 2, 0)
    assert half.flops(torch.device("cpu")) == 4e9
    assert [half.expired(), half.expired(within=3.9), half.expired(within=4.1)] == [False, False, True]
    now[0] += 4.5
    assert (half.expired(), early.expired(), half.flops(torch.device("cpu"))) == (True, False, 0)
    assert 0 < half.max_time < 1e-6
    assert half.share(0.5).expired()


def test_no_limit_stays_no_limit(now):
    budget = Budget.of(None).share(0.1).reserve(1e9)
    assert (budget.is_limited, budget.max_time, budget.expired(within=1e300)) == (False, None, False)
    assert budget.flops(torch.device("cpu")) == math.inf
