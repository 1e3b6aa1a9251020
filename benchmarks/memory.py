"""Requests that are large for their memory, each in its own process under a 4 GB cap on its address space.

A case passes if it ends within five seconds, with a result or with `TooLargeError`. Only the named call is timed: not
the imports, the making of the data, or the small fit that a prediction needs. It needs Linux, and the `bo` extra.

    python benchmarks/memory.py [--cpu-time] [--only WORD]
"""

import argparse
import json
import resource
import subprocess
import sys
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd

CAP, SECONDS, PATIENCE = 4 * 10**9, 5.0, 60
FAMILIES = "GP", "DeepKernel", "DeepKernelProcess", "DeepKernelMachine", "Laplace"


def rows(count, seed=0):
    return np.random.default_rng(seed).uniform(size=(count, 3))


def wave(x):
    return np.sin(3 * x).sum(1)


def small(dkgp, name):
    x = rows(60)
    return getattr(dkgp, name)(max_iter=5).fit(x, (3 * x[:, 0]).astype(int) if "Classifier" in name else wave(x))


def pool(dkgp, levels=0, noise=0.0, n_initial=None):
    x = rows(300_000)
    candidates = pd.DataFrame(x, columns=["a", "b", "c"])
    if levels:
        candidates["batch"] = [f"batch {i % levels}" for i in range(len(x))]
    search = dkgp.bo.Optimizer(None, candidates=candidates, random_state=0, n_initial=n_initial)
    search.tell(candidates.iloc[:2500], wave(x[:2500]) + noise * np.random.default_rng(1).normal(size=2500))
    return search.ask


def choices(dkgp):
    search = dkgp.bo.Optimizer({"x": (0, 1), "part": dkgp.bo.Categorical(range(29_000))}, random_state=0)
    points = search.ask(12)
    search.tell(points, [(point["x"] - 0.3) ** 2 for point in points])
    return search.ask


def category(dkgp, levels, count):
    x = rows(count)
    table = pd.DataFrame({"x": x[:, 0], "site": pd.Categorical([f"site {i % levels}" for i in range(count)])})
    return lambda: dkgp.GPRegressor().fit(table, wave(x))


def classes(dkgp, family):
    x = rows(6000)
    model, labels = getattr(dkgp, f"{family}Classifier")(), x[:, 0].argsort().argsort() // 2
    return lambda: model.fit(x, labels).predict(x)


def paths(dkgp, family, count=200_000, points=100):
    posterior = small(dkgp, f"{family}Regressor").posterior_
    return lambda: posterior.sample_paths(count)(rows(points))


def draws(dkgp, name, method, points):
    model, x = small(dkgp, name), rows(points)
    if method == "sample":
        return lambda: model.predict_dist(x).sample(10**6)
    return lambda: getattr(model, method)(x, 10**6)


def cases():
    found = {
        "ask: pool of 300,000, 2,500 results": pool,
        "ask: the same, noisy": partial(pool, noise=0.1),
        "ask: the same, 50 levels": partial(pool, levels=50),
        "ask: the same, 2,000 levels": partial(pool, levels=2000),
        "ask: the same, 2,000 levels, before any surrogate": partial(pool, levels=2000, n_initial=3000),
        "ask: 29,000 choices": choices,
        "category: 29,000 declared levels": partial(category, levels=29_000, count=29_000),
        "category: 5,000 levels in 40,000 rows": partial(category, levels=5000, count=40_000),
    }
    for family in FAMILIES:
        found[f"3,000 classes: {family}"] = partial(classes, family=family)
    for family in FAMILIES:
        found[f"200,000 paths: {family}"] = partial(paths, family=family)
    found["2,000 paths at a million points: GP"] = partial(paths, family="GP", count=2000, points=10**6)
    for name in "GPRegressor", "GPClassifier", "DeepKernelProcessRegressor", "LaplaceClassifier":
        for method in "sample", "sample_y", *["sample_prior"] * ("Process" in name):
            for points in 5, 1000:
                label = f"a million draws at {points:,} points: {name}.{method}"
                found[label] = partial(draws, name=name, method=method, points=points)
    return found


def run_here(name):
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    import dkgp

    warnings.simplefilter("ignore")
    call = cases()[name](dkgp)
    wall, cpu = time.perf_counter(), time.process_time()
    try:
        call()
        outcome = "result"
    except dkgp.exceptions.TooLargeError as error:
        outcome = "refused" if error.__cause__ is None else "refused only after an allocation failed"
    except Exception as error:
        outcome = f"{type(error).__name__}: {str(error)[:60]}"
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu, peak, outcome]))


def run_apart(name):
    try:
        child = subprocess.run([sys.executable, __file__, "--case", name], capture_output=True, timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        return [np.nan, np.nan, np.nan, f"still running after {PATIENCE} s"]
    if child.returncode:
        return [np.nan, np.nan, np.nan, f"exit code {child.returncode}: {child.stderr.decode()[-60:].strip()}"]
    return json.loads(child.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu-time", action="store_true", help="judge by CPU time, for a busy machine and one thread")
    parser.add_argument("--only", default="", help="run the cases whose names have this text")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case:
        return run_here(arguments.case)
    misses = 0
    print(f"{'case':74} seconds    CPU  peak GB  outcome")
    for name in (name for name in cases() if arguments.only in name):
        wall, cpu, peak, outcome = run_apart(name)
        passed = outcome in ("result", "refused") and (cpu if arguments.cpu_time else wall) <= SECONDS
        misses += not passed
        print(f"{name:74} {wall:7.1f} {cpu:6.1f} {peak / 1e9:8.2f}  {outcome}{'' if passed else '  MISS'}", flush=True)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
