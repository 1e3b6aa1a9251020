"""A search stays off the parts of BoTorch that seed torch's global generator."""

from unittest import mock

import numpy as np
import pytest
import torch

from dkgp.bo import Optimizer


@pytest.mark.usefixtures("plain_hypervolume")
@pytest.mark.parametrize("objectives", [1, 2])
def test_more_results_than_a_sobol_draw_covers(objectives, monkeypatch):
    x = np.linspace(0, 1, 81)[:, None]
    optimizer = Optimizer({"x": (0, 1)}, None, ["minimize"] * objectives, 1, x[1::2], random_state=0)
    values = np.column_stack([(x[::2] - 0.4) ** 2, (x[::2] - 0.5) ** 2])[:, :objectives]
    optimizer.tell(x[::2], values, x[::2] - 0.9, noise_variance=1e-4)
    monkeypatch.setattr(torch.quasirandom.SobolEngine, "MAXDIM", 48)
    with mock.patch("botorch.sampling.normal.manual_seed", side_effect=AssertionError("it seeded torch")):
        assert all(0.3 < point["x"] < 0.6 for point in optimizer.ask(2))


@pytest.mark.usefixtures("plain_hypervolume")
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
