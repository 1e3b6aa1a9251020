"""Every family on a GPU beside the CPU: on a pretended one everywhere, and on a real one where there is one."""

import os
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import dkgp
from dkgp import infinite, kernels
from dkgp.training.adam import Descent
from tests.graphs.problems import communities
from tests.models.laplace import test_graphs, test_labels
from tests.problems import base, blots, points, real_table, small_network
from tests.runtime.pretend_gpu import pretend_gpu

FRAME, Y = real_table(rows=50)
TABLE, CLASSES, IMAGES = (FRAME, Y), (FRAME, np.digitize(Y, np.quantile(Y, [0.3, 0.7]))), blots()
FEW = {"max_iter": 3, "n_inducing": 8}
WIDE = infinite.Sequential(infinite.Dense(1.2, 0.3), infinite.ReLU(), infinite.Dense())
BRANCHES = infinite.Concat([infinite.Conv1d(), infinite.ReLU()], infinite.Attention())
READER = infinite.Sequential(BRANCHES, infinite.Dropout(0.1), infinite.GlobalAvgPool(), infinite.Dense())
GRAPH, TOPICS = communities(45)
NODES, GCN = (np.arange(45)[:, None], TOPICS), infinite.Sequential(WIDE, infinite.Aggregate())
RICH = (
    kernels.RBF(columns="price") * kernels.Periodic(365.0, columns="day")
    + kernels.Linear()
    + kernels.SpectralMixture(2, columns="day")
)
VECTORS = FRAME.assign(counts=list(np.random.default_rng(0).poisson(1, (len(Y), 6)))), Y
CASES = {
    "exact": (partial(dkgp.GPRegressor, max_iter=3), TABLE),
    "exact, many kernels": (partial(dkgp.GPRegressor, RICH, mean="linear", max_iter=1), TABLE),
    "correlated": (partial(dkgp.GPRegressor, correlated_outputs=True, max_iter=1), (FRAME, np.column_stack([Y, Y**2]))),
    "output_rank": (partial(dkgp.GPRegressor, output_rank=2, max_iter=1), (FRAME, np.column_stack([Y, Y**2, Y**3]))),
    "monotonic": (partial(dkgp.GPRegressor, monotonic={"day": 1}, max_iter=3, hyperparameters="point"), TABLE),
    "gradients": (partial(dkgp.GPRegressor, max_iter=1), TABLE),
    "vectors": (partial(dkgp.GPRegressor, max_iter=1, hyperparameters="point"), VECTORS),
    "tanimoto": (partial(dkgp.GPRegressor, kernels.Tanimoto("counts"), max_iter=1), VECTORS),
    "sparse": (partial(dkgp.GPRegressor, **FEW), TABLE),
    "vecchia": (partial(dkgp.GPRegressor, RICH, n_neighbors=4, n_inducing=5, max_iter=1), TABLE),
    "vecchia, classes": (partial(dkgp.GPClassifier, n_neighbors=4, max_iter=3), CLASSES),
    "iterative": (partial(dkgp.GPRegressor, inference="iterative", max_iter=1), TABLE),
    "variational": (partial(dkgp.GPRegressor, inference="variational", **FEW), TABLE),
    "student-t": (partial(dkgp.GPRegressor, likelihood="student_t", **FEW), TABLE),
    "counts": (partial(dkgp.GPRegressor, likelihood="poisson", **FEW), (FRAME, (Y**2).round())),
    "heteroscedastic": (partial(dkgp.GPRegressor, likelihood="heteroscedastic", **FEW), TABLE),
    "classes": (partial(dkgp.GPClassifier, **FEW), CLASSES),
    "two classes": (partial(dkgp.GPClassifier, **FEW), (FRAME, CLASSES[1] > 0)),
    "dense, classes": (partial(dkgp.GPClassifier, max_iter=2), CLASSES),
    "dense, student-t": (partial(dkgp.GPRegressor, likelihood="student_t", max_iter=2), TABLE),
    "infinite width": (partial(dkgp.GPRegressor, kernels.NTK(WIDE), max_iter=2), TABLE),
    "infinite width, sequences": (
        partial(dkgp.GPRegressor, kernels.NTK(READER), max_iter=2),
        (IMAGES[0][:, 0], IMAGES[1]),
    ),
    "deep, exact": (partial(dkgp.DeepKernelRegressor, max_iter=3), TABLE),
    "deep": (partial(dkgp.DeepKernelRegressor, **FEW), TABLE),
    "deep, classes of images": (partial(dkgp.DeepKernelClassifier, **FEW), (IMAGES[0], np.arange(30) % 2)),
    "pretrained": (lambda **options: dkgp.pretrain([TABLE, (FRAME[:30], -Y[:30])], max_iter=3, **options), TABLE),
    "process": (
        partial(dkgp.DeepKernelProcessRegressor, n_draws=2, dtype="float32", inference="variational", **FEW),
        TABLE,
    ),
    "process, exact": (partial(dkgp.DeepKernelProcessRegressor, prior="inverse_wishart", n_draws=2, **FEW), TABLE),
    "process, classes": (partial(dkgp.DeepKernelProcessClassifier, prior="gp", n_draws=2, **FEW), CLASSES),
    "machine": (partial(dkgp.DeepKernelMachineRegressor, dtype="float32", **FEW), TABLE),
    "machine, images": (
        partial(dkgp.DeepKernelMachineRegressor, architecture="resnet", depth=2, augment=True, **FEW),
        IMAGES,
    ),
    "graph": (partial(dkgp.GPClassifier, kernels.NTK(GCN, graph=GRAPH)), NODES),
    "graph, inducing nodes": (partial(dkgp.GPRegressor, kernels.NNGP(GCN, graph=GRAPH, n_inducing=20)), NODES),
    "machine, graph": (
        partial(dkgp.DeepKernelMachineClassifier, architecture="graph", graph=GRAPH, depth=1, **FEW),
        NODES,
    ),
    "laplace": (partial(dkgp.LaplaceRegressor, max_iter=3), TABLE),
    "laplace, kron": (partial(dkgp.LaplaceClassifier, structure="kron", max_iter=3), CLASSES),
    "laplace, images": (partial(dkgp.LaplaceRegressor, weights="last_layer", max_iter=3), IMAGES),
}
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")

pytestmark = pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")


def test_the_pretended_gpu_catches_mistakes():
    with pretend_gpu():
        x = torch.ones(3).to("cuda")
        assert (x * torch.tensor(2.0) + x.new_ones(3))[torch.arange(2)].device.type == "cuda"
        for mistake in lambda: x + torch.ones(3), lambda: torch.eye(3) @ x.exp(), lambda: torch.ones(3)[x > 0]:
            with pytest.raises(RuntimeError, match="same device"):
                mistake()
        with pytest.raises(TypeError, match="numpy"):
            x.numpy()


def compare_with_the_cpu(name, setting, path):
    make, (x, y) = CASES[name]
    more = {"gradients": {"day": np.full(len(y), 1 / 300)}} if name == "gradients" else {}
    expected = make().fit(x, y, **more).predict_dist(x[:9])
    with setting:
        model = make(device="cuda").fit(x, y, **more)
        dist = model.predict_dist(x[:9], joint=True)
        assert dist.tensors.mean.device.type == "cuda"
        found = dist.mean, dist.std
        dist.sample(2), model.posterior_.sample_paths(2)(model.encode(x[:3]))
        dkgp.save(model, path)
        model.partial_fit(x[:3], y[:3]).predict_dist(x[:3]).log_prob(y[:3])
    loaded = dkgp.load(path).predict_dist(x[:9])
    assert loaded.tensors.mean.device.type == "cpu"
    np.testing.assert_allclose(loaded.mean, found[0], rtol=0, atol=1e-2 * found[1].min())
    return (np.abs(found[0] - expected.mean) / expected.std).max(), np.abs(np.log(found[1] / expected.std)).max()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_no_tensor_is_made_on_the_wrong_device(name, tmp_path):
    assert max(compare_with_the_cpu(name, pretend_gpu(), tmp_path / "model")) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", ["graphs", "tags", "tokens", "the last layer on tokens"])
def test_linearize_makes_no_tensor_on_the_wrong_device(name):
    network, data, options = test_graphs.made(test_graphs.Rich), test_graphs.BATCHES, {}
    x, y = test_graphs.QUERY, test_graphs.QUERY.y
    if name == "tags":
        network, options = small_network(), {"likelihood": "bernoulli"}
        x, y = data = test_labels.X, test_labels.TAGS
    elif name != "graphs":
        network, data, x, y = test_labels.tagger(), test_labels.BATCHES, test_labels.NEW, test_labels.NEW["labels"]
        options = {"likelihood": "categorical", "weights": ["mix", "head"] if name == "tokens" else "last_layer"}
    expected = dkgp.linearize(network, data, **options).condition_on(x, y)(x)
    with pretend_gpu():
        found = dkgp.linearize(network.to("cuda"), data, **options).condition_on(x, y)(x)
        assert found.std.device.type == "cuda"
        assert dkgp.metrics.log_density(found, y) == pytest.approx(dkgp.metrics.log_density(expected, y))


@NO_GPU
@pytest.mark.parametrize("name", CASES)
def test_a_real_gpu_agrees_with_the_cpu(name, tmp_path):
    random = name.startswith("process") or name.endswith("images")  # a GPU's generator gives other draws
    assert max(compare_with_the_cpu(name, nullcontext(), tmp_path / "model")) < (1.5 if random else 0.05)


@NO_GPU
@pytest.mark.parametrize("backend", ["tiles", "auto"])
def test_a_real_gpus_kernel_product(backend):
    kernel, x, vectors = kernels.Matern(), points(3000, 4), points(3000, 2, seed=1)
    expected = kernel(x).to_dense() @ vectors
    torch.testing.assert_close(
        (kernels.matrix_free(kernel.cuda(), x.cuda(), backend=backend) @ vectors.cuda()).cpu(), expected
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "variational",
        "two classes",
        "student-t",
        "deep",
        "deep, exact",
        "process",
        "machine",
        "machine, images",
        "laplace",
    ],
)
def test_a_step_waits_only_for_its_loss_and_its_factorisations(name, monkeypatch):
    make, data = CASES[name]
    step, waits = Descent._step, []

    def watched(descent, share):
        gpu.waits.clear()
        result = step(descent, share)
        waits.append(Counter(gpu.waits))
        return result

    monkeypatch.setattr(Descent, "_step", watched)
    with pretend_gpu() as gpu:
        make(device="cuda", batch_size=8).fit(*data)
    assert waits[1].pop("dkgp.training.adam: item") == 1
    assert set(waits[1]) <= {"dkgp.linalg.cholesky: __bool__"}


def test_a_missing_device_is_named():
    with pytest.raises(ValueError, match="device='cuda:99' cannot be used"):
        dkgp.GPRegressor(device="cuda:99").fit(*base()[:2])


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_toy_size():
    script = Path(__file__).parents[2] / "benchmarks/gpu.py"
    command, quiet = [sys.executable, str(script), "--device", "cpu", "--toy"], {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=os.environ | quiet, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines() if "speed_up" in line] == [
        "task=product",
        "task=exact",
        "task=deep",
    ]
