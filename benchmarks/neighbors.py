"""The neighbours' factorisations and predictions with the compiled routine, beside torch's alone."""

import os
import sys
import time

import numpy as np
from common import Report, Worker


def seconds(native: str) -> dict[int, float]:
    """The median time to predict 4,000 points of a map, by the number of neighbours."""
    os.environ["DKGP_NATIVE"] = native
    import dkgp

    x, found = np.random.default_rng(0).uniform(size=(24_000, 2)), {}
    for count in 32, 128, 256:
        options = {"optimize": False, "noise_variance": 0.01, "n_neighbors": count}
        model = dkgp.GPRegressor(dkgp.kernels.Matern(1.5, 0.02, 1.0), **options).fit(x[4000:], np.zeros(20_000))
        times = []
        for _ in range(3):
            began = time.perf_counter()
            model.predict(x[:4000], return_std=True)
            times.append(time.perf_counter() - began)
        found[count] = float(np.median(times))
    return found


if __name__ == "__main__":
    report = Report("neighbors", write="--write" in sys.argv)
    with Worker() as first, Worker() as second:
        compiled, plain = first(seconds, "1"), second(seconds, "0")
    for count, time_taken in compiled.items():
        report.row(neighbors=count, compiled=time_taken / 4, torch=plain[count] / 4, ratio=plain[count] / time_taken)
    report.target("the compiled routine pays", all(compiled[count] < plain[count] for count in compiled))
    report.finish()
