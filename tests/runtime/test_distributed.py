"""Two real processes on the loopback address."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import dkgp
from dkgp import kernels
from dkgp.kernels.products import KeOps, Tiles
from tests.problems import points, small_network
from tests.runtime import cases

ROOT = Path(__file__).parents[2]
QUIET = {
    "OMP_NUM_THREADS": "1",
    "DKGP_TIMEOUT": "120",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
LAUNCHES = pytest.mark.skipif(sys.platform == "win32", reason="the ranks need a POSIX loopback device and SIGKILL")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(module, folder, *options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={free_port()}", *options, "-m", f"tests.runtime.{module}", str(folder)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | QUIET, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-6000:]


@pytest.fixture(scope="session")
def results(tmp_path_factory):
    """Each rank's, from one launch that the test workers share."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if os.environ.get("PYTEST_XDIST_WORKER") else folder
    with FileLock(folder / "launch.lock"):
        if not (folder / "1.pickle").exists():
            torchrun("cases", folder)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]


def same_on_both(results, name):
    first, second = (one[name] for one in results)
    np.testing.assert_equal(first, second)
    return first


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")
@LAUNCHES
def test_two_ranks_give_what_one_process_gives(results, subtests):
    for name, (case, tolerance) in cases.EQUAL.items():
        with subtests.test(name):
            for key, expected in case(False).items():
                found, size = same_on_both(results, name)[key], np.abs(expected).max()
                assert size > 0
                np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * size, err_msg=key)


@pytest.mark.slow
@LAUNCHES
def test_every_family_learns_from_both_shards(results, subtests):
    for name in cases.REGRESSORS:
        with subtests.test(name):
            found = same_on_both(results, name)
            errors = found["mean"] - cases.Y_TEST[:100]
            assert errors.std() < 0.17
            assert "std" not in found or 0.6 < (errors / found["std"]).std() < 1.3
    assert results[0]["machine"]["held"] == 400
    for name in cases.CLASSIFIERS:
        with subtests.test(name):  # each shard lacks a class
            assert (
                same_on_both(results, name)["mean"].argmax(1) == np.digitize(cases.X_TEST[:100, 0], [0.1, 0.6])
            ).mean() > 0.93


@pytest.mark.slow
@LAUNCHES
def test_a_mistake_on_one_rank_is_an_error_on_both(results):
    for name, (*_, message) in cases.MISTAKES.items():
        assert message in results[0][name]
        assert message in results[1][name]
    for message in cases.MISMATCHES:
        assert message in results[0][message]
        assert message in results[1][message]


def test_a_process_group_is_required():
    x, y = points(5, 2), points(5, 1)
    for call in (
        lambda: dkgp.GPRegressor(distributed=True).fit(x, y),
        lambda: dkgp.linearize(small_network(2, 1), (x, y), distributed=True),
        lambda: dkgp.train(dkgp.models.ExactGP.for_data(x, y[:, 0]), (x, y[:, 0]), distributed=True),
    ):
        with pytest.raises(ValueError, match=r"needs a process group.*torchrun"):
            call()


@pytest.mark.parametrize("engine", [Tiles, pytest.param(KeOps, marks=[pytest.mark.keops, pytest.mark.slow])])
def test_each_back_end_splits_its_product_by_rows(engine):
    if engine is KeOps and not KeOps.works(points(1, 1).device):
        pytest.skip("KeOps cannot compile here")
    kernel, x, vectors = kernels.Matern(lengthscale=0.7), points(1100, 2), points(1100, 2, seed=1)
    parts = [engine(kernel, x, None, (rank, 3)).times(vectors) for rank in range(3)]
    assert all(part.any() for part in parts)
    np.testing.assert_allclose(sum(parts), (kernel(x).to_dense() @ vectors).detach(), atol=1e-10)


@pytest.mark.slow
@LAUNCHES
def test_torchrun_restarts_from_the_checkpoint(tmp_path):
    torchrun("fragile", tmp_path, "--max-restarts=1")
    assert (tmp_path / "killed").exists()
    for rank in 0, 1:
        found = np.load(tmp_path / f"{rank}.npz")
        assert 15 <= found["taken"] <= 50
        np.testing.assert_array_equal(found["resumed"], found["unbroken"])


@pytest.mark.slow
@LAUNCHES
def test_a_rank_stops_with_a_clear_error_when_the_other_is_killed(tmp_path):
    launch = os.environ | QUIET | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, "-m", "tests.runtime.fragile", str(tmp_path)]
    survivor, victim = (
        subprocess.Popen(command, cwd=ROOT, env=launch | {"RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    )
    try:
        victim.communicate(timeout=200)
        message = survivor.communicate(timeout=30)[1]
    finally:
        survivor.kill(), victim.kill()
    assert (victim.returncode, survivor.returncode) == (-9, 1)
    assert "DistributedError: Rank 0 lost contact with another rank" in message
