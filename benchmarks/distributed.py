"""Two processes beside one, each of one thread, and the cost model of docs/scaling.md beside what is measured.

python benchmarks/distributed.py {sparse,epochs,costs} [--write]
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from typing import Any

import numpy as np
import torch
from common import Report, resident_bytes
from scaling import problem
from torch.utils.flop_counter import FlopCounterMode

import dkgp
from dkgp import models
from dkgp.runtime import transport

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
BATCH, POINTS = 512, 128


def shard(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's rows."""
    x, _, y = problem(rows, 0)
    return torch.from_numpy(x[RANK::SIZE].copy()), torch.from_numpy(y[RANK::SIZE].copy())


def sparse(n_inducing: int | str) -> dict[str, float]:
    """A whole fit to a million rows."""
    (x, y), (query, truth, _) = shard(1_000_000), problem(2000, 1)
    dkgp.GPRegressor(distributed=True).fit(x[:50], y[:50])
    began = time.perf_counter()
    model = dkgp.GPRegressor(inference="sparse", n_inducing=n_inducing, distributed=True).fit(x, y)
    seconds, error = time.perf_counter() - began, np.sqrt(np.mean((model.predict(query) - truth) ** 2))
    found = {"seconds": seconds, "rmse": float(error), "n_inducing": model.diagnostics_["n_inducing"]}
    return found | {"gigabytes": resident_bytes("VmHWM") / 1e9}


def deep(batch_size: int, rows: int = 100_000) -> dict[str, float]:
    """The median of three epochs after a first, of the model that the estimator trains on a large table."""
    x, y = shard(rows)
    sample, x = [torch.from_numpy(one) for one in problem(4096, 2)[::2]], (x - 0.5).float() * 3.5
    model = models.DeepKernelGP.for_data(
        models.residual_mlp(8), (sample[0] - 0.5).float() * 3.5, sample[1], n_rows=rows
    )
    model.rotate = True
    steps = len(x) // batch_size
    history = dkgp.train(model, (x, y), max_iter=4 * steps, batch_size=batch_size, learning_rate=4e-3, distributed=True)
    return {"seconds": float(np.median(np.diff([record["seconds"] for record in history][steps - 1 :: steps])))}


def costs(_: Any) -> dict[str, Any]:
    """For a step or a pass of each family: the operations in matrix products and solves, and the bytes summed."""
    (x, y), sent, add_up, m, b = shard(20_000), [], transport.add_up, POINTS, BATCH
    transport.add_up = lambda tensors: (sent.extend(one.nbytes for one in tensors), add_up(tensors))[1]
    sample = [torch.from_numpy(one) for one in problem(2000, 2)[::2]]
    points, network, plain = sample[0][:m], models.residual_mlp(8).double(), models.residual_mlp(8, 1)
    layers = [layer for _ in range(2) for layer in (models.KernelLayer(), models.GramLayer(m))]
    trained = {
        "variational": models.variational_gp(*sample, inducing=points, n_rows=20_000, max_iter=1),
        "deep kernel": models.DeepKernelGP.for_data(network, *sample, n_rows=20_000),
        "process": models.deep_kernel_process(*sample, inducing=points, n_rows=20_000, n_samples=1, max_iter=1),
        "machine": models.DeepKernelMachine(models.InputLayer(points), layers, models.OutputLayer(m), n_rows=20_000),
    }

    def solves(_: Any, right: Any, *__: Any, out_shape: Any = None, left: bool = True, **___: Any) -> int:
        return int(np.prod(out_shape)) * out_shape[-2 if left else -1]

    def in_place(_: Any, first: Any, second: Any, *__: Any, **___: Any) -> int:
        return 2 * int(np.prod(first)) * second[-1]

    def measured(work: Any) -> np.ndarray:
        sent.clear()
        aten = torch.ops.aten
        extra = {aten.linalg_solve_triangular: solves, aten.addmm_: in_place, aten.baddbmm_: in_place}
        with FlopCounterMode(display=False, custom_mapping=extra) as counter:
            work()
        return np.array([counter.get_total_flops(), sum(sent)])

    def step(model: Any) -> np.ndarray:
        return measured(lambda: dkgp.train(model, (x, y), max_iter=1, batch_size=b, distributed=True))

    p, n, wide = sum(weight.numel() for weight in network.parameters()), len(x), 1024
    sides = [side for layer in plain.modules() if isinstance(layer, torch.nn.Linear) for side in layer.weight.shape]
    squares, weights = sum(side**2 for side in sides), sum(weight.numel() for weight in plain.parameters())
    fixed = {"kernel": dkgp.kernels.Matern(lengthscale=1.0), "noise_variance": 0.01, "optimize": False}
    collapsed = dkgp.GPRegressor(inducing_points=sample[0][:wide], distributed=True, **fixed)
    matrix = dkgp.kernels.matrix_free(dkgp.kernels.Matern(), torch.from_numpy(problem(4000, 0)[0]), distributed=True)
    laplace = [plain, (x.float(), y)], {"prior_precision": 1.0, "noise_variance": 1.0, "distributed": True}
    rows = {
        "sparse": (measured(lambda: collapsed.fit(x, y)), 2.4 * n * wide**2, 8 * wide**2),
        "iterative": (
            measured(lambda: matrix @ torch.ones(4000, 9).double()),
            4000**2 * (8 + 2 * 9) / SIZE,
            8 * 4000 * 9,
        ),
        "variational": (step(trained["variational"]), 12 * b * m**2 + 16 * m**3, 16 * m**2),
        "deep kernel": (step(trained["deep kernel"]), 6 * b * p + 6 * b * m**2 + 6 * m**3, 8 * p),
        "process": (step(trained["process"]), 3 * (10 * b * m**2 + 30 * m**3), 8 * 3 * 2 * m**2),
        "machine": (step(trained["machine"]), 3 * (12 * b * m**2 + 25 * m**3), 8 * 3 * m**2),
        "Laplace": (
            measured(lambda: dkgp.linearize(*laplace[0], **laplace[1])),
            n * (4 * weights + 2 * squares),
            8 * squares,
        ),
    }
    return {name: [*map(float, found), *modelled] for name, (found, *modelled) in rows.items()}


def launch(processes: int, task: Any, argument: Any) -> Any:
    """Rank 0's result."""
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={processes}",
        "--master-addr=127.0.0.1",
    ]
    command = [*launcher, __file__, "--task", json.dumps([task.__name__, argument])]
    done = subprocess.run(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["sparse", "epochs", "costs"], default="epochs")
    parser.add_argument("--n-inducing", type=int, help="for the sparse fit, in place of the default")
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    parser.add_argument("--task", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        name, argument = json.loads(options.task)
        result = globals()[name](argument)
        print(json.dumps(result), file=sys.stdout if RANK == 0 else open(os.devnull, "w"))  # noqa: SIM115
        return
    report = Report(f"distributed_{options.part}", options.write)
    if options.part == "costs":
        for family, (flops, sent, model_flops, model_sent) in launch(2, costs, None).items():
            report.row(
                family=family,
                operations=flops,
                modelled_operations=float(model_flops),
                bytes=sent,
                modelled_bytes=float(model_sent),
            )
            report.target(
                "within a factor of 1.5", all(2 / 3 < r < 1.5 for r in (flops / model_flops, sent / model_sent))
            )
    tasks = {
        "sparse": {"sparse fit": (sparse, options.n_inducing or "auto", 1)},
        "epochs": {"512, the default": (deep, BATCH, 3), "2,048": (deep, 2048, 3)},
    }
    for name, (task, argument, repeats) in tasks.get(options.part, {}).items():
        runs = zip(*([launch(count, task, argument) for count in (1, 2)] for _ in range(repeats)), strict=True)
        one, two = (sorted(side, key=lambda found: found["seconds"])[repeats // 2] for side in runs)
        figures = {f"{key}_{count}": value for count, found in ((1, one), (2, two)) for key, value in found.items()}
        report.row(task=name, **figures, speed_up=one["seconds"] / two["seconds"])
        report.target("two processes are 1.6 times faster than one", one["seconds"] > 1.6 * two["seconds"])
    report.finish()


if __name__ == "__main__":
    main()
