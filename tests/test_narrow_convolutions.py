"""Strided 1 × 1 convolutions of few channels, in float32 against float64.

With channels last, oneDNN's AVX2 code for their weights' gradient crashes, hangs or is wrong (oneDNN issue 6035). So
each case runs in a process of its own, held to AVX2.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

import dkgp
from dkgp.gram import Blocks
from dkgp.models import ConvLayer


def machine(channels, dtype):
    layer, ti = ConvLayer(channels, 6, size=1, stride=2), torch.randn(8, 16, 16, channels).to(dtype)
    layer(Blocks(torch.eye(channels).double(), ti, ti.square().sum(-1)))[0].ti.square().mean().backward()
    return layer.mixing.grad


def laplace(channels, dtype):
    """A reparametrised filter has no fast rule. A single image reaches oneDNN only if it is large."""
    layer = weight_norm(nn.Conv2d(channels, 6, 1, stride=2))
    network = nn.Sequential(nn.Conv2d(1, channels, 3, padding=1), layer, nn.Tanh(), nn.Flatten(), nn.LazyLinear(1))
    x, y = torch.randn(4, 1, 96, 96), torch.randn(4)
    network(x)
    network, x = network.to(dtype), x.to(dtype)
    post = dkgp.linearize(network, (x, y), structure="diag", prior_precision=2.0, noise_variance=0.3)
    return torch.cat([post(rows, latent=True).variance for rows in (x[:1], x.requires_grad_())]).double()


def compare(case):
    for channels in 1, 3, 6, 12:
        found = []
        for dtype in torch.float32, torch.float64:
            torch.manual_seed(0)
            found.append(case(channels, dtype))
        assert_close(*found, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["machine", "laplace"])
def test_gradients_are_right_on_avx2(case):
    code = f"from tests.test_narrow_convolutions import compare, {case}; compare({case})"
    settings = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], env=settings, timeout=120, check=True)
