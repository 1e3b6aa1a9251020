"""What must be held whole is refused before it is made."""

import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

import dkgp
from dkgp import infinite, linalg
from dkgp.exceptions import TooLargeError

pytestmark = pytest.mark.usefixtures("little_memory")
MB = 10**6
EVERY = ["gp", "outputs", "student", "counts", "warped", "binary", "classes", "process", "process classes", "laplace"]


def rows(count):
    return np.random.default_rng(1).uniform(size=(count, 3))


@pytest.mark.slow
@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("name", EVERY)
def test_too_many_draws_are_refused_and_leave_the_generator_alone(small_model, largest, name, joint):
    dist, generator = small_model(name).predict_dist(rows(20), joint=joint), torch.Generator().manual_seed(5)
    with largest, pytest.raises(TooLargeError, match=r"3,000,000 draws.* GB of memory, and 0.3 GB is free. Lower n"):
        dist.sample(3_000_000, generator)
    assert largest.size < MB
    np.testing.assert_array_equal(dist.sample(4, generator), dist.sample(4, 5))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gp", "outputs", "sparse", "classes", "process", "laplace"])
def test_too_many_paths_or_values_of_them_are_refused(small_model, largest, name):
    posterior = small_model(name).posterior_
    paths = posterior.sample_paths(100, torch.Generator().manual_seed(0))
    with largest:
        with pytest.raises(TooLargeError, match=r"sample paths needs.*Lower n"):
            posterior.sample_paths(70_000)
        with pytest.raises(TooLargeError, match=r"100 sample paths at .*a few points at a time"):
            paths(rows(400_000))
    assert largest.size < 20 * MB


@pytest.mark.parametrize("name", ["outputs", "classes"])
def test_the_paths_of_all_outputs_are_counted_before_the_first_is_drawn(small_model, largest, name):
    posterior = small_model(name).posterior_
    with largest, pytest.raises(TooLargeError):
        posterior.sample_paths(4000)  # each of the three functions' would take 0.13 GB
    assert largest.size < 20 * MB


def test_other_requests_name_their_argument(small_model):
    gp, sparse, x = small_model("gp"), small_model("sparse").posterior_, torch.from_numpy(rows(9000))
    dense = infinite.Sequential(infinite.Dense(), infinite.ReLU(), infinite.Dense(), infinite.Dense())
    padded = infinite.Sequential(infinite.Conv(padding=10**4), infinite.ReLU(), infinite.Flatten(), infinite.Dense())
    calls = {
        "fewer values of q": lambda: gp.predict_dist(x).quantile(np.full((9000, 1), 0.5)),
        "Lower n_bins": lambda: dkgp.metrics.calibration_curve(gp.predict_dist(x), x[:, 0], n_bins=10**8),
        "Add fewer rows": lambda: sparse.condition_on(x.expand(2, -1, -1), x[:, 0]),
        "Lower degree": lambda: infinite.Tanh(degree=9000),
        "Lower width": lambda: dense.finite(3, 9000),
        "smaller images": lambda: padded.kernels(torch.ones(2, 1, 4, 4)),
        "at most 21,201": lambda: dkgp.likelihoods.Softmax(25_000),
        "fewer inducing_points": lambda: dkgp.models.variational_gp(x[:50], x[:50, 0], inducing=x),
        "Lower n_inducing": lambda: dkgp.GPClassifier(n_inducing=9000).fit(x, x[:, 0] > 0.5),
        "unset correlated_outputs": lambda: dkgp.GPRegressor(correlated_outputs=True).fit(
            x[:90], x[:90].repeat(1, 300)
        ),
        "Merge rare classes": lambda: dkgp.linearize(
            torch.nn.Linear(3, 700), (x.float(), torch.arange(9000) % 700), "categorical"
        ),
    }
    for remedy, call in calls.items():
        with pytest.raises(TooLargeError, match=remedy):
            call()


@pytest.mark.usefixtures("figures")
def test_a_picture_of_too_many_rows_is_refused(small_model):
    with pytest.raises(TooLargeError, match="a few hundred rows of X"):
        dkgp.plot.gram_matrices(small_model("gp"), rows(7000))


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**57), lambda: np.empty(2**57), lambda: torch.empty(2**62)])
def test_a_failed_allocation_becomes_a_refusal_that_holds_no_tensors(allocate):
    held = []

    @linalg.within_memory("This", "Do less.")
    def work():
        large = torch.ones(3)
        held.append(weakref.ref(large))
        allocate()

    with pytest.raises(TooLargeError, match=r"This ran out of memory. Do less") as caught:
        work()
    assert caught.value.__cause__ is not None
    assert held[0]() is None


def test_other_errors_pass_as_they_are():
    with pytest.raises(RuntimeError, match="inconsistent tensor size"), linalg.within_memory("This", "Do less."):
        torch.ones(2) @ torch.ones(3)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits that are enforced")
def test_under_real_resource_limits_what_fits_runs_and_the_rest_is_refused():
    script = """
import resource, numpy as np, psutil, dkgp
x = np.linspace(0, 1, 30)[:, None]
model = dkgp.GPRegressor(max_iter=2).fit(x, np.sin(5 * x[:, 0]))
model.sample_y(x, 10_000)
for limit, counter in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (getattr(psutil.Process().memory_info(), counter) + 5 * 10**8, before[1]))
    print(model.sample_y(x, 150_000).shape[1])
    for call in lambda: model.sample_y(x, 900_000), lambda: model.posterior_.sample_paths(30_000):
        try:
            call()
        except dkgp.exceptions.TooLargeError as error:
            print("early" if error.__cause__ is None else "late")
    resource.setrlimit(limit, before)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["150000", "early", "early"] * 2, done.stderr
