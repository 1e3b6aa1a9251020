"""Both infinite-width kernels beside neural-tangents, and `EmpiricalNTK` beside whole Jacobians."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from common import PAUSE_SECONDS, Report
from torch import nn

import dkgp

CASES = [("dense", "float64"), ("dense", "float32"), ("convolutional", "float64")]


def ask(process: subprocess.Popen) -> dict:
    print(file=process.stdin, flush=True)
    answer = next(json.loads(line) for line in process.stdout if line.startswith("{"))
    time.sleep(PAUSE_SECONDS)
    return answer


def infinite(report: Report, python: str) -> None:
    script, pipes = Path(__file__).with_name("infinite_peer.py"), {"stdin": -1, "stdout": -1, "text": True}
    for case, dtype in CASES:
        with (
            subprocess.Popen([sys.executable, script, "dkgp", case, dtype], **pipes) as first,
            subprocess.Popen([python, script, "peer", case, dtype], **pipes) as second,
        ):
            runs = [[ask(first), ask(second)] for _ in range(6 if case == "dense" else 4)]
        mine, theirs = np.median([[one["seconds"] for one in run] for run in runs[1:]], 0)
        (own, other), gap = (one["peak"] / 1e9 for one in runs[-1]), np.divide(*(one["entries"] for one in runs[-1]))
        report.row(
            case=case, dtype=dtype, dkgp_s=mine, peer_s=theirs, dkgp_gb=own, peer_gb=other, gap=abs(gap - 1).max()
        )
        report.target(f"{theirs / mine:.1f} times as fast; at least 5", theirs >= 5 * mine)
        if case != "dense":
            report.target(f"{own / other:.3f} of the memory; at most 0.1", own <= other / 10)


def contracted(network: nn.Module, x: torch.Tensor) -> torch.Tensor:
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    one = torch.func.jacrev(lambda w, row: torch.func.functional_call(network, w, (row,)))
    jacobians = torch.vmap(one, (None, 0))(weights, x).values()
    return sum(j.flatten(1) @ j.flatten(1).T for j in jacobians) / network[-1].out_features


def empirical(report: Report) -> None:
    torch.manual_seed(0)
    for outputs in 1, 10:
        network = nn.Sequential(nn.Linear(64, 190), nn.ReLU(), nn.Linear(190, 190), nn.ReLU(), nn.Linear(190, outputs))
        x, seconds = torch.randn(1000, 64), []
        for _ in range(4):
            began = time.perf_counter()
            got = dkgp.kernels.EmpiricalNTK(network)(x).to_dense().detach()
            between, expected = time.perf_counter(), contracted(network, x)
            seconds.append([between - began, time.perf_counter() - between])
        (mine, theirs), gap = np.median(seconds[1:], 0), ((got - expected).abs().max() / expected.max()).item()
        report.row(case="empirical", outputs=outputs, dkgp_s=mine, peer_s=theirs, gap=gap)
        report.target(
            f"{theirs / mine:.0f} times as fast, with the same values; at least 10", theirs >= 10 * mine and gap < 1e-5
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of an environment that has neural-tangents")
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    report = Report("infinite_speed", options.write)
    infinite(report, options.python)
    empirical(report)
    report.finish()


if __name__ == "__main__":
    main()
