"""The CPU time of dense and convolutional kernels, as a ratio to that of another checkout of dkgp in the same run."""

import argparse
import time
from pathlib import Path

import numpy as np
from against import SLOWEST, use
from common import Report, Worker
from infinite_peer import ours

# The network, the inputs' shape, and the calls that are timed together. Small calls show any overhead in Python.
CASES = {
    "dense": ("dense", (4000, 32), 1),
    "dense, 30 rows": ("dense", (30, 32), 100),
    "convolutional": ("convolutional", (100, 1, 8, 8), 1),
    "convolutional, 4 images": ("convolutional", (4, 1, 8, 8), 20),
}


def seconds(network: str, shape: tuple[int, ...], calls: int) -> float:
    kernels, began = ours(network, np.random.default_rng(0).normal(size=shape)), time.process_time()
    for _ in range(calls):
        kernels()
    return time.process_time() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="the folder that holds the other dkgp package")
    parser.add_argument("--repeats", type=int, default=7, help="the best of these counts")
    options, report = parser.parse_args(), Report("infinite_against", write=False)
    with Worker() as other, Worker() as this:
        other(use, str(Path(options.other).resolve()))
        this(use, str(Path(__file__).resolve().parents[1]))
        for name, case in CASES.items():
            before, now = np.min([(other(seconds, *case), this(seconds, *case)) for _ in range(options.repeats)], 0)
            report.row(case=name, other=before, this=now, ratio=now / before)
            report.target(f"at most {SLOWEST} times the other's time", now <= SLOWEST * before)
    report.finish()
