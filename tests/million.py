"""What a new process does with a saved model."""

import re
import warnings
from pathlib import Path

import numpy as np
import torch

import dkgp


def peak():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def answer(path):
    """The first answers to a million points, and the megabytes that all of them took."""
    warnings.simplefilter("error")
    torch.set_num_threads(1)
    model, query = dkgp.load(path), np.random.default_rng(0).uniform(size=(1_000_000, 2))
    before = peak()
    return np.array(model.predict(query, return_std=True))[:, :100], peak() - before
