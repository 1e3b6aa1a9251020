"""A kernel matrix times vectors, beside KeOps on the CPU: Matérn-5/2 on 8 columns."""

import argparse
import itertools
import time

import numpy as np
import torch
from common import Report, Worker


def ours(x: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    import dkgp

    with torch.no_grad():
        return dkgp.kernels.matrix_free(dkgp.kernels.Matern(), x) @ vectors


def keops(x: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    from pykeops.torch import LazyTensor

    r = (5 * ((LazyTensor(x[:, None]) - LazyTensor(x[None])) ** 2).sum(-1)).sqrt()
    return ((3 + 3 * r + r * r) * (-r).exp()) @ vectors / 3


def seconds(side: object, rows: int, width: int, dtype: torch.dtype) -> float:
    assert callable(side)
    generator = torch.Generator().manual_seed(0)
    x, vectors = (torch.randn(rows, columns, dtype=dtype, generator=generator) for columns in (8, width))
    side(x[:500], vectors[:500])  # compiles
    began = time.perf_counter()
    side(x, vectors)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[10_000, 50_000])
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    report, ratios = Report("products", options.write), []
    with Worker() as first, Worker() as second:
        for rows, dtype, width in itertools.product(options.rows, (torch.float32, torch.float64), (1, 16)):
            runs = [
                (first(seconds, ours, rows, width, dtype), second(seconds, keops, rows, width, dtype))
                for _ in range(3 if rows <= 10_000 else 1)
            ]
            mine, theirs = np.median(runs, axis=0)
            ratios.append(theirs / mine)
            report.row(rows=rows, dtype=str(dtype), vectors=width, dkgp=mine, keops=theirs, ratio=ratios[-1])
    overall = np.exp(np.mean(np.log(ratios)))
    report.target(
        f"{overall:.1f} times faster in geometric mean; at least 3, and never slower", overall >= 3 and min(ratios) >= 1
    )
    report.finish()


if __name__ == "__main__":
    main()
