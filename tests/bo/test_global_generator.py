"""A search leaves torch's global generator alone."""

import numpy as np
import pytest
import torch

from dkgp.bo import Optimizer


@pytest.mark.parametrize("objectives", [1, 2])
@pytest.mark.parametrize("limit", [0.9, -0.01], ids=["feasible", "infeasible"])
@pytest.mark.parametrize("pool", [True, False])
def test_a_batch_draws_nothing_from_it(objectives, limit, pool):
    x = np.linspace(0, 1, 13)[:, None]
    optimizer = Optimizer({"x": (0, 1)}, None, ["minimize"] * objectives, 1, x[1::2] if pool else None, random_state=0)
    optimizer.tell(x[::2], np.column_stack([np.sin(5 * x[::2]), x[::2]])[:, :objectives], x[::2] - limit)
    before = torch.get_rng_state()
    optimizer.ask(2)
    assert torch.equal(torch.get_rng_state(), before)
