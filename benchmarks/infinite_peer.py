"""One side of `infinite_speed.py`, in a process of its own. It needs only NumPy and that side's library.

For each line on its input it computes both kernels, and prints the seconds, its peak memory, and a few entries.
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np

WEIGHT, BIAS = 1.4, 0.1


def ours(case: str, x: np.ndarray):
    import torch

    from dkgp import infinite

    hidden = infinite.Dense(WEIGHT, BIAS) if case == "dense" else infinite.Conv(3, 1, "same", WEIGHT, BIAS)
    body = (
        [hidden, infinite.ReLU()] * 5 if case == "dense" else [hidden, infinite.ReLU()] * 3 + [infinite.GlobalAvgPool()]
    )
    net, inputs = infinite.Sequential(*body, infinite.Dense(WEIGHT, BIAS)), torch.from_numpy(x)
    return lambda: net.kernels(inputs)


def theirs(case: str, x: np.ndarray):
    import jax

    jax.config.update("jax_enable_x64", x.dtype == np.float64)
    from neural_tangents import stax

    dense = stax.Dense(1, WEIGHT, BIAS)
    hidden = dense if case == "dense" else stax.Conv(1, (3, 3), padding="SAME", W_std=WEIGHT, b_std=BIAS)
    body = [hidden, stax.Relu()] * 5 if case == "dense" else [hidden, stax.Relu()] * 3 + [stax.GlobalAvgPool()]
    kernel_fn = stax.serial(*body, dense)[2]
    compiled = jax.jit(lambda inputs: tuple(kernel_fn(inputs, None, ("nngp", "ntk"))))
    inputs = jax.numpy.asarray(x if case == "dense" else x.transpose(0, 2, 3, 1))
    return lambda: jax.block_until_ready(compiled(inputs))


def main() -> None:
    side, case, dtype = sys.argv[1:]
    x = np.random.default_rng(0).normal(size=(4000, 32) if case == "dense" else (200, 1, 8, 8)).astype(dtype)
    kernels = (ours if side == "dkgp" else theirs)(case, x)
    for _ in sys.stdin:
        began = time.perf_counter()
        both = kernels()
        seconds, entries = time.perf_counter() - began, [np.asarray(kernel)[-1, :50].tolist() for kernel in both]
        del both
        peak = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
        print(json.dumps({"seconds": seconds, "peak": peak, "entries": entries}), flush=True)


if __name__ == "__main__":
    main()
