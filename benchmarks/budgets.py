"""Whether each solver and family keeps `max_time`, on problems that would take longer without it."""

import argparse
import time
import warnings

import numpy as np
from common import Report

import dkgp

CASES = [
    ("exact", dkgp.GPRegressor, {"inference": "exact"}, 4000),
    ("automatic", dkgp.GPRegressor, {}, 50_000),
    ("sparse", dkgp.GPRegressor, {"inference": "sparse"}, 50_000),
    ("vecchia", dkgp.GPRegressor, {"inference": "vecchia"}, 50_000),
    ("vecchia classifier", dkgp.GPClassifier, {"inference": "vecchia"}, 20_000),
    ("iterative", dkgp.GPRegressor, {"inference": "iterative"}, 10_000),
    ("variational", dkgp.GPRegressor, {"likelihood": "student_t"}, 20_000),
    ("classifier", dkgp.GPClassifier, {}, 20_000),
    ("deep, exact", dkgp.DeepKernelRegressor, {}, 1500),
    ("deep", dkgp.DeepKernelRegressor, {}, 50_000),
    ("deep classifier", dkgp.DeepKernelClassifier, {}, 20_000),
    ("machine", dkgp.DeepKernelMachineRegressor, {}, 50_000),
    ("machine classifier", dkgp.DeepKernelMachineClassifier, {}, 20_000),
    ("process, exact", dkgp.DeepKernelProcessRegressor, {}, 1000),
    ("process", dkgp.DeepKernelProcessRegressor, {}, 50_000),
    ("process classifier", dkgp.DeepKernelProcessClassifier, {}, 20_000),
    ("laplace", dkgp.LaplaceRegressor, {}, 50_000),
    ("laplace, small", dkgp.LaplaceRegressor, {}, 1500),
    ("laplace classifier", dkgp.LaplaceClassifier, {}, 20_000),
]
BUDGETS = [3, 10]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[case[0] for case in CASES])
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    chosen = parser.parse_args()
    report, rng = Report("budgets", chosen.write), np.random.default_rng(0)
    x = rng.uniform(size=(52_000, 8))
    y = np.sin(4 * x[:, :4] + 3 * x[:, 4:]).sum(1) + 0.1 * rng.normal(size=len(x))
    warnings.simplefilter("ignore")
    shares = []
    for name, family, options, rows in (case for case in CASES if case[0] in chosen.cases):
        target = np.digitize(y, [-1, 0, 1]) if "Classifier" in family.__name__ else y
        family(max_iter=2, **options).fit(x[:100], target[:100])
        for budget in BUDGETS:
            began = time.perf_counter()
            model = family(max_time=budget, **options).fit(x[:rows], target[:rows])
            shares.append((time.perf_counter() - began) / budget)
            report.row(case=name, budget=budget, share_used=shares[-1], score=model.score(x[-2000:], target[-2000:]))
    report.target(f"the largest share of a budget used is {max(shares):.2f}; at most 1.15", max(shares) <= 1.15)
    report.finish()


if __name__ == "__main__":
    main()
