"""One loss and gradient beside GPyTorch's Cholesky path and the floor: time and peak memory.

The kernel is Matérn-5/2 with a lengthscale for each column, in float64. The floor is one
`torch.linalg.cholesky` and one `torch.cholesky_inverse`.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import torch
from common import Report, Worker, resident_bytes

Step = Callable[[], object]


def ours(x: torch.Tensor, y: torch.Tensor) -> Step:
    import dkgp

    model = dkgp.models.ExactGP.for_data(x, y)
    return lambda: model.loss(x, y).backward()


def ours_unfused(x: torch.Tensor, y: torch.Tensor) -> Step:
    """The same matrix from GPyTorch's kernel, which takes the path that serves any kernel."""
    from gpytorch.kernels import MaternKernel, ScaleKernel

    import dkgp

    model = dkgp.models.ExactGP.for_data(x, y, kernel=ScaleKernel(MaternKernel(2.5, ard_num_dims=x.shape[1])))
    return lambda: model.loss(x, y).backward()


def gpytorch_cholesky(x: torch.Tensor, y: torch.Tensor) -> Step:
    import gpytorch

    class Model(gpytorch.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(2.5, ard_num_dims=x.shape[1]))

        def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    model = Model().double()
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def step() -> None:
        with gpytorch.settings.fast_computations(False, False, False):
            (-evidence(model(x), y)).backward()

    return step


def floor(x: torch.Tensor, y: torch.Tensor) -> Step:
    matrix = torch.cdist(x, x).div_(-3).exp_()
    matrix.diagonal().add_(0.1)
    return lambda: torch.cholesky_inverse(torch.linalg.cholesky(matrix))


@cache
def prepared(side: Callable[..., Step], rows: int, columns: int) -> Step:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, columns, dtype=torch.float64, generator=generator)
    return side(x, x[:, :3].sum(1).sin() + 0.1 * torch.randn(rows, dtype=torch.float64, generator=generator))


def seconds(side: Callable[..., Step], rows: int, columns: int) -> float:
    step = prepared(side, rows, columns)
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def peak_matrices(side: Callable[..., Step], rows: int, columns: int) -> float:
    """How far a step raises the process's resident memory, in n-by-n matrices. It needs Linux."""

    prepared(side, 200, columns)()
    step = prepared(side, rows, columns)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    step(), step()
    return (resident_bytes("VmHWM") - before) / (8 * rows**2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[2000, 4000])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    report = Report("exact_step", options.write)
    for rows in options.rows:
        with ExitStack() as stack:
            workers = {side: stack.enter_context(Worker()) for side in (ours, ours_unfused, gpytorch_cholesky, floor)}
            runs = [
                [worker(seconds, side, rows, 8) for side, worker in workers.items()] for _ in range(options.repeats + 1)
            ]
        times = dict(zip(workers, np.median(runs[1:], axis=0), strict=True))
        report.row(rows=rows, **{f"{side.__name__}_ms": 1000 * value for side, value in times.items()})
        over, under = times[ours] / times[floor], times[gpytorch_cholesky] / times[ours]
        report.target(f"{over:.2f} times the floor; at most 1.7", over <= 1.7)
        report.target(f"{under:.1f} times faster than GPyTorch; at least 2.5", under >= 2.5)
        for columns in 8, 100, 400:
            peaks = {}
            for side in ours, ours_unfused, gpytorch_cholesky:
                with Worker() as worker:
                    peaks[side] = worker(peak_matrices, side, rows, columns)
            report.row(
                rows=rows, columns=columns, **{f"{side.__name__}_matrices": peak for side, peak in peaks.items()}
            )
            report.target("at most five matrices", max(peaks[ours], peaks[ours_unfused]) <= 5)
    report.finish()


if __name__ == "__main__":
    main()
