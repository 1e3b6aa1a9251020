"""The time of fits, steps and predictions, as a ratio to that of another checkout of dkgp in the same run."""

import argparse
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from common import Report, Worker

SLOWEST = 1.05
RNG = np.random.default_rng(0)
X = RNG.normal(size=(30_000, 8))
Y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.1 * RNG.normal(size=len(X))
IMAGES = RNG.normal(size=(600, 1, 16, 16)).astype(np.float32)
# The estimator, its options, and the rows. A fixed number of steps makes a fit's time mostly that of its steps.
FITS = {
    "exact, 30 rows": ("GPRegressor", {}, 30),
    "exact, 1,500 rows": ("GPRegressor", {}, 1500),
    "sparse": ("GPRegressor", {"n_inducing": 1000}, 30_000),
    "iterative": ("GPRegressor", {"inference": "iterative", "backend": "tiles", "max_iter": 10}, 3000),
    "variational": ("GPClassifier", {}, 1000),
    "deep kernel": ("DeepKernelRegressor", {"max_iter": 300}, 6000),
    "deep kernel, classes": ("DeepKernelClassifier", {"max_iter": 200}, 2000),
    "process": ("DeepKernelProcessRegressor", {"max_iter": 150}, 3000),
    "machine": ("DeepKernelMachineRegressor", {"max_iter": 150}, 3000),
    "machine, resnet": ("DeepKernelMachineClassifier", {"architecture": "resnet", "max_iter": 30}, 600),
    "Laplace": ("LaplaceRegressor", {"max_iter": 300}, 3000),
}


def use(folder: str) -> None:
    sys.path.insert(0, folder)
    warnings.simplefilter("ignore")
    import dkgp

    assert Path(dkgp.__file__).is_relative_to(folder)


def search() -> None:
    import dkgp

    space = {str(i): (0.0, 1.0) for i in range(4)}
    dkgp.bo.minimize(lambda point: sum(np.sin(5 * value) for value in point.values()), space, 20, random_state=0)


def seconds(case: str) -> dict[str, float]:
    """The time of each part of a case."""
    import dkgp

    began = time.perf_counter()
    if case == "search":
        search()
        return {"loop": time.perf_counter() - began}
    name, options, rows = FITS[case]
    x, repeats = IMAGES if "resnet" in case else X, 20 if rows < 100 else 1
    for _ in range(repeats):
        model = getattr(dkgp, name)(**options).fit(x[:rows], Y[:rows] > 0 if "Classifier" in name else Y[:rows])
    fitted = time.perf_counter()
    for _ in range(10 * repeats if case != "iterative" else 1):
        model.predict_dist(x[-200:]).std  # noqa: B018
    return {"fit": fitted - began, "predict": time.perf_counter() - fitted}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="the folder that holds the other dkgp package")
    parser.add_argument("cases", nargs="*", default=[*FITS, "search"])
    parser.add_argument("--repeats", type=int, default=3, help="the best of these counts")
    options, report = parser.parse_args(), Report("against", write=False)
    with Worker() as theirs, Worker() as ours:
        theirs(use, str(Path(options.other).resolve()))
        ours(use, str(Path(__file__).resolve().parents[1]))
        for case in options.cases:
            runs = [(theirs(seconds, case), ours(seconds, case)) for _ in range(options.repeats)]
            for part in runs[0][0]:
                before, now = (min(run[side][part] for run in runs) for side in (0, 1))
                report.row(case=case, part=part, other=before, this=now, ratio=now / before)
                report.target(f"at most {SLOWEST} times the other's time", now <= SLOWEST * before)
    report.finish()
