"""1-D convolution, attention, dropout and concatenation, beside neural-tangents and beside wide finite networks.

The networks, and neural-tangents' values, are those that `infinite_reference.py` wrote for the tests.
"""

import argparse
import math
import sys
from pathlib import Path

import torch
from common import Report

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.infinite.test_networks import finite_kernels
from tests.infinite.test_reference import MORE, build, inputs

WIDTH, DRAWS = 256, 64


def gap(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest error of both kernels `(2, n, m)`, each as a share of its largest entry."""
    return ((found - expected).abs() / expected.abs().amax((1, 2), keepdim=True)).max().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    report = Report("infinite_layers", parser.parse_args().write)
    torch.manual_seed(0)  # for the masks of dropout
    for case in MORE:
        net, x, gaps = build(case["layers"]), inputs(case["x1"]), []
        for ending, other in ("11", None), ("12", inputs(case["x2"])):
            expected = x.new_tensor([case["expected"][f"{kind}_{ending}"] for kind in ("nngp", "ntk")])
            gaps.append(gap(torch.stack(net.kernels(x, other)), expected))
        draws, exact = finite_kernels(net, x, WIDTH, DRAWS), torch.stack(net.kernels(x))
        errors = ((draws.mean(0) - exact).abs() / draws.std(0)).max().item() * math.sqrt(DRAWS)
        report.row(network=case["name"], peer=max(gaps), finite=gap(draws.mean(0), exact), standard_errors=errors)
        report.target("within 1e-6 of neural-tangents", max(gaps) <= 1e-6)
        report.target("within four standard errors of the finite networks' mean", errors <= 4)
    report.finish()
