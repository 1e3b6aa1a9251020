"""Searches on a GPU, a second GPU, and Apple's MPS, all of them pretended."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dkgp
from dkgp.bo import Integer, Optimizer
from dkgp.runtime import ranks, transport
from tests.problems import base, points, small_network
from tests.runtime.pretend_gpu import GPUS, pretend_gpu, sending_from

SPACE = {"x": (-2, 3), "n": Integer(1, 5), "kind": ["a", "b"]}
RNG = np.random.default_rng(4)
POINTS = [{"x": RNG.uniform(-2, 3), "n": 1 + i % 5, "kind": "ab"[i % 2]} for i in range(40)]
VALUES = np.array([(p["x"] - 1) ** 2 + p["n"] / 3 + (p["kind"] == "a") for p in POINTS[:10]])
OTHER = np.array([p["x"] for p in POINTS[:10]])
FAILED = np.where(np.arange(10) == 3, np.nan, VALUES)
TWO, BOTH = np.column_stack([VALUES, OTHER]), {"directions": ["minimize", "maximize"]}
POOLED = BOTH | {"candidates": POINTS, "n_constraints": 1}
# The optimiser's options, what it is told, and how many points it is asked for.
SEARCHES = {
    "expected improvement": ({}, [VALUES], 1),
    "a batch": ({}, [VALUES], 2),
    "noise": ({}, [VALUES, None, 0.5], 1),
    "a failure": ({}, [FAILED], 1),
    "a constraint": ({"n_constraints": 1}, [VALUES, OTHER], 2),
    "nothing feasible": ({"n_constraints": 1}, [VALUES, OTHER + 2.1], 2),
    "two objectives": (BOTH, [TWO], 1),
    "a reference point": (POOLED | {"reference_point": [9, -3]}, [TWO, FAILED - 3], 2),
    "two objectives, nothing feasible": (POOLED, [TWO, OTHER + 2.1], 2),
    "a pool": ({"candidates": POINTS}, [FAILED], 2),
}
SURROGATES = {
    "sparse": partial(dkgp.GPRegressor, n_inducing=6),
    "deep": dkgp.DeepKernelRegressor,
    "process": partial(dkgp.DeepKernelProcessRegressor, n_inducing=6, n_draws=2),
    "machine": partial(dkgp.DeepKernelMachineRegressor, n_inducing=6),
    "laplace": dkgp.LaplaceRegressor,
}

pytestmark = pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")


def searched(surrogate, options, results, count):
    optimizer = Optimizer(SPACE, surrogate, random_state=1, **options)
    optimizer.tell(POINTS[:10], *results)
    asked = optimizer.ask(count)
    optimizer.recommend()
    return np.array([[p["x"], p["n"], p["kind"] == "a"] for p in asked])


@pytest.mark.slow
@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_on_a_gpu_suggests_what_one_on_the_cpu_does(name):
    make = partial(dkgp.GPRegressor, max_iter=5, hyperparameters="averaged" if name == "a pool" else "point")
    expected = searched(make(), *SEARCHES[name])
    with pretend_gpu("cuda:1") as gpu:
        found = searched(make(device="cuda:1"), *SEARCHES[name])
    assert gpu.used == {GPUS[1]}
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", SURROGATES)
def test_every_family_searches_on_a_gpu(name):
    with pretend_gpu("cuda:1") as gpu:
        found = searched(SURROGATES[name](max_iter=2, device="cuda:1"), *SEARCHES["a pool"])
    assert gpu.used == {GPUS[1]}
    assert len(np.unique(found, axis=0)) == 2


@pytest.fixture
def twin(monkeypatch):
    """Makes this process rank 1 of two. Rank 0 has the same rows on the first GPU, and broadcasts what is listed."""
    broadcasts = []

    def elsewhere(box):
        return box.replace(b"cuda:1", b"cuda:0")

    def all_gather_object(boxes, own):
        boxes[:] = elsewhere(own), own

    def broadcast_object_list(box):
        box[0] = elsewhere(transport._packed(broadcasts.pop(0)))

    fake = {"all_gather_object": all_gather_object, "broadcast_object_list": broadcast_object_list}
    fake |= {"get_rank": lambda: 1, "get_world_size": lambda: 2}
    for module in transport, ranks:
        monkeypatch.setattr(module, "dist", SimpleNamespace(**fake))
    monkeypatch.setattr(transport, "join", lambda: None)
    monkeypatch.setattr(transport, "add_up", lambda tensors: [one.mul_(2) for one in tensors])
    return broadcasts


def test_gathered_rows_land_beside_a_ranks_own(twin):
    with pretend_gpu() as gpu, sending_from(gpu), ranks.sharing(True):
        (rows,) = ranks.joined([torch.arange(3.0, device="cuda:1")])
        assert (rows.device, rows.tolist(), gpu.used) == (GPUS[1], [0, 1, 2] * 2, {GPUS[1]})


@pytest.mark.parametrize(("device", "local_rank"), [("cuda:1", "0"), ("cuda", "1")])
def test_a_rank_receives_on_the_gpu_that_it_fits_on(twin, monkeypatch, device, local_rank):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    with pretend_gpu() as gpu, sending_from(gpu), ranks.sharing(True):
        dkgp.estimators.options.context_of(dkgp.GPRegressor(device=device).get_params())
        twin.append(torch.ones(2, device="cuda:1"))
        assert (ranks.agreed(None).device, gpu.used) == (GPUS[1], {GPUS[1]})


def test_a_fit_by_itself_leaves_the_current_gpu_alone():
    x, y, query, _ = base(rows=20)
    with pretend_gpu("cuda:1") as gpu:
        assert dkgp.GPRegressor(device="cuda:1").fit(x, y).predict_dist(query).tensors.mean.device == GPUS[1]
    assert (gpu.current, gpu.used) == (GPUS[0], {GPUS[1]})


@pytest.mark.parametrize(
    "options",
    [
        {"structure": "kron"},
        {"structure": "full", "likelihood": "categorical"},
        {"structure": "functional", "n_inducing": 5},
        {"structure": "lowrank", "weights": "last_layer", "validation_data": ...},
    ],
)
def test_a_network_on_mps_is_linearised_on_the_cpu(options):
    def predicted(device):
        network = small_network(2, 3, dtype=torch.float32).to(device)
        x, y = points(30, 2).float().to(device), points(30, 3, seed=1).float().to(device)
        y = y.argmax(1) if "likelihood" in options else y
        given = {name: (x[:9], y[:9]) if value is ... else value for name, value in options.items()}
        posterior = dkgp.linearize(network, (x, y), **given).condition_on(x[:2] + 1, y[:2])
        assert (network[0].weight.device.type, posterior.device.type) == (device, "cpu")
        return posterior(x / 2, latent=True).variance

    expected = predicted("cpu")
    with pretend_gpu("cpu"):
        assert_close(predicted("mps"), expected)


def test_an_estimator_refuses_mps_and_says_why():
    with pretend_gpu(), pytest.raises(ValueError, match=r"device='mps' cannot be used here.*float64.*None for the CPU"):
        dkgp.LaplaceRegressor(device="mps").fit(*base()[:2])
