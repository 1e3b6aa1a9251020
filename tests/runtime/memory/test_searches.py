"""Searches with large pools, many levels or absurd counts."""

import numpy as np
import pandas as pd
import pytest
import torch

import dkgp
from dkgp.bo import pools
from dkgp.bo.model import gp
from dkgp.exceptions import TooLargeError


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.0, 0.03])
def test_a_vast_pool_gives_new_rows_near_the_optimum(monkeypatch, noise):
    monkeypatch.setattr(pools, "_MOST_PAIRS", 10**5)
    monkeypatch.setattr(gp, "_MOST_FITTED", 50)
    random = np.random.default_rng(0)
    pool = pd.DataFrame(random.uniform(size=(8000, 2)), columns=["a", "b"])
    values = ((pool[:150] - [0.3, 0.6]) ** 2).sum(axis=1) + noise * random.normal(size=150)
    search = dkgp.bo.Optimizer(None, candidates=pool, random_state=0)
    search.tell(pool[:150], values.where(pool.a[:150] < 0.9))
    points = search.ask(2)
    assert len(pool[150:].merge(pd.DataFrame(points).drop_duplicates())) == 2
    assert np.hypot(points[0]["a"] - 0.3, points[0]["b"] - 0.6) < 0.15
    assert len(search._beliefs().outcomes[0]._rows.sources) == (pool.a[:150] < 0.9).sum()


def test_many_choices_need_no_square_of_them(largest):
    search = dkgp.bo.Optimizer({"x": (0, 1), "part": dkgp.bo.Categorical(range(6000))}, random_state=0)
    with largest:
        points = search.ask(6)
        search.tell(points, [point["x"] for point in points])
        (point,) = search.ask()
    assert point not in points
    assert largest.size < 2 * 10**7


@pytest.mark.usefixtures("little_memory")
def test_absurd_counts_leave_the_search_as_it_was(small_model):
    search, twin = (dkgp.bo.Optimizer({"x": (0, 1)}, random_state=0) for _ in range(2))
    with pytest.raises(TooLargeError, match=r"Lower n\."):
        search.ask(10**8)
    assert search.ask(2) == twin.ask(2)
    with pytest.raises(TooLargeError, match="draws"):
        dkgp.bo.as_botorch(small_model("gp")).posterior(torch.zeros(50, 3).double()).rsample(torch.Size([10**7]))
