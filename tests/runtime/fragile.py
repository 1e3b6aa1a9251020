"""A distributed fit whose rank 1 is killed once: `-m tests.runtime.fragile FOLDER`. Rank 0 then also fits unbroken."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
from torch import nn

import dkgp
from dkgp.training import Run
from tests.problems import base

folder, rank, record, steps = Path(sys.argv[1]), int(os.environ["RANK"]), Run.record, []


def counted(run, loss):
    steps.append(loss)
    if rank == 1 and len(run.history) == 45 and not (folder / "killed").exists():
        (folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    record(run, loss)


Run.record = counted
x, y, x_test, _ = base(rank, rows=1000 + 200 * rank)
network = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 1))  # other weights in every run
model = dkgp.LaplaceRegressor(network, max_iter=60, batch_size=32, distributed=True)
if (first := folder / "first.npy").exists():
    start = np.load(first)
else:
    start = nn.utils.parameters_to_vector(network.parameters()).detach().numpy()
    if rank == 0:
        np.save(folder / "partial.npy", start)
        (folder / "partial.npy").replace(first)
resumed = model.set_params(checkpoint=folder / "fit.checkpoint").fit(x, y).predict(x_test, return_std=True)
taken = len(steps)
nn.utils.vector_to_parameters(network[0].weight.new_tensor(start), network.parameters())
unbroken = model.set_params(checkpoint=None).fit(x, y).predict(x_test, return_std=True)
np.savez(folder / f"{rank}.npz", resumed=resumed, unbroken=unbroken, taken=taken)
