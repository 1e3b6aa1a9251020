"""`dkgp.pretrain` beside the plain GP: new aryl halides, searches on them, unlike tasks, and other families of tasks.

python benchmarks/transfer.py {amination,families} [--seeds N] [--write]
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import campaign_problems as problems
import numpy as np
import pandas as pd
from common import Report, data_file, standard_error

import dkgp
from dkgp import bo

Task = tuple[Any, np.ndarray]
FEW_ROWS, UNLIKE_ROWS, NEAR_BEST = 10, 30, 5
SEARCHES, NEW_TASKS = 3, 30


def tasks_in(name: str, by: str) -> list[Task]:
    """The reactions in a file, as a task for each level of a column."""
    groups = pd.read_csv(data_file(f"campaigns/{name}")).groupby(by)
    return [(rows.drop(columns=[by, "yield"]), rows["yield"].to_numpy()) for _, rows in groups]


def scored(model: Any, task: Task, rows: int, seed: int) -> list[float]:
    """The squared error, the log density and the coverage on a task's other rows, after a fit to some random ones."""
    (X, y), order = task, np.random.default_rng(seed).permutation(len(task[1]))
    take = X.iloc if isinstance(X, pd.DataFrame) else X
    dist, truth = model.fit(take[order[:rows]], y[order[:rows]]).predict_dist(take[order[rows:]]), y[order[rows:]]
    return [np.mean((dist.mean - truth) ** 2), dist.log_prob(truth).mean(), dkgp.metrics.coverage(dist, truth, 0.95)]


def beside_plain(prior: Any, task: Task, rows: int, seed: int) -> list[list[float]]:
    """The scores of both models on the same rows."""
    return [scored(model, task, rows, seed) for model in (prior, dkgp.GPRegressor())]


def summary(results: list[list[list[float]]]) -> dict[str, float]:
    """Both models' pooled scores. The LL is a median, since one fit to tied yields can have any value."""
    (squares, _, coverage), (plain_squares, _, plain_coverage) = np.mean(results, 0)
    ll, plain_ll = np.median(results, 0)[:, 1]
    own = {"rmse": squares**0.5, "ll": ll, "coverage": coverage}
    return own | {"plain_rmse": plain_squares**0.5, "plain_ll": plain_ll, "peer_coverage": plain_coverage}


def experiments(task: Task, surrogate: Any, seed: int) -> int:
    """How many reactions a search runs, one at a time, until one is near the task's best."""
    X, y = task
    yields = dict(zip(X.itertuples(index=False, name=None), y, strict=True))
    search = bo.Optimizer(None, surrogate, "maximize", candidates=X, random_state=seed)
    while search.best is None or search.best.value < y.max() - NEAR_BEST:
        (point,) = search.ask()
        search.tell(point, yields[tuple(point[name] for name in X)])
    return len(search.history)


def unlike(task: Task, seed: int) -> dict[str, Task]:
    """Tasks on the same rows that have nothing to do with the reaction."""
    (X, y), rng = task, np.random.default_rng(seed)
    effects = sum(rng.normal(size=X[name].nunique())[X[name].factorize()[0]] for name in X)
    effects = effects + 0.3 * rng.normal(size=len(y))
    targets = {"shuffled yields": rng.permutation(y), "random effects": 40 + 12 * effects}
    targets |= {"the same, near 0.001": effects / 1000, "the same, near a million": 1e6 + 1e4 * effects}
    return {name: (X, values) for name, values in targets.items()}


def amination(report: Report, seeds: range) -> None:
    """Leave out each aryl halide in turn."""
    tasks, few, counts, seconds = tasks_in("amination.csv.gz", "aryl_halide"), [], [], []
    others: dict[str, list[Any]] = {}
    for i, task in enumerate(tasks):
        began = time.perf_counter()
        prior = dkgp.pretrain(tasks[:i] + tasks[i + 1 :])
        seconds.append(time.perf_counter() - began)
        few += [beside_plain(prior, task, FEW_ROWS, 100 * i + seed) for seed in seeds]
        counts += [[experiments(task, one, 100 * i + seed) for one in (prior, None)] for seed in range(SEARCHES)]
        for name, other in unlike(task, i).items():
            others.setdefault(name, []).append(beside_plain(prior, other, UNLIKE_ROWS, i))
    print(f"a pretraining takes {np.median(seconds):.1f} s")

    found = summary(few)
    report.row(family="amination, 14 halides", rows=FEW_ROWS, **found)
    report.target("the RMSE is at most 9.5", found["rmse"] <= 9.5)
    report.target("intervals cover 90 to 98%", 0.9 <= found["coverage"] <= 0.98)
    for name, own in zip(("pretrained", "cold start"), np.transpose(counts), strict=True):
        report.row(search=name, mean=own.mean(), median=np.median(own), most=int(own.max()))
    report.target("a search needs at most half the experiments", np.less_equal(*np.mean(counts, 0) * [2, 1]))
    for name, results in others.items():
        own, plain = np.array(results)[..., 1].T
        report.row(unlike=name, ll=own.mean(), plain_ll=plain.mean(), error=standard_error(own - plain))
        report.target("the LL is within 0.2 of the plain GP's", own.mean() >= plain.mean() - 0.2)


def sine(rng: np.random.Generator, rows: int) -> Task:
    """A wave of random amplitude and phase (Finn, Abbeel & Levine 2017), with a noise of 0.1."""
    x = rng.uniform(-5, 5, (rows, 1))
    return x, rng.uniform(0.1, 5) * np.sin(x[:, 0] + rng.uniform(0, np.pi)) + 0.1 * rng.normal(size=rows)


def branin(rng: np.random.Generator, rows: int) -> Task:
    """Branin's function, shifted by up to a tenth of its box and scaled by up to a fifth."""
    x, shift = rng.random((rows, 2)), rng.uniform(-0.1, 0.1, 2)
    return x, rng.uniform(0.8, 1.2) * np.array([problems.branin(row + shift) for row in x])


def smooth(rng: np.random.Generator, rows: int) -> Task:
    """A random function that shares only its smoothness with the others, with a noise of 0.3."""
    x, function = rng.random((rows, 2)), partial(problems.unrelated, seed=rng.integers(2**31))
    return x, np.array([function(row) for row in x]) + 0.3 * rng.normal(size=rows)


def families(report: Report, seeds: range) -> None:
    """Tasks with inputs of their own, few and many; and arylation, with a task for each ligand."""
    cases: list[tuple[str, Callable[..., Task], int, int]] = [
        ("sine waves", sine, 200, 10),
        ("sine waves", sine, 5, 20),
    ]
    cases += [("Branin", branin, 50, 30), ("Branin", branin, 5, 30), ("Branin", branin, 2, 30)]
    for name, draw, count, size in [*cases, ("random functions", smooth, 10, 30)]:
        rng = np.random.default_rng(7)
        new = [draw(rng, 105) for _ in range(NEW_TASKS)]
        prior = dkgp.pretrain([draw(rng, size) for _ in range(count)])
        found = summary([beside_plain(prior, task, 5, 0) for task in new])
        report.row(family=f"{name}, {count} tasks of {size} rows", rows=5, **found)
    tasks, results = tasks_in("arylation.csv", "ligand"), []
    for i, task in enumerate(tasks):
        prior = dkgp.pretrain(tasks[:i] + tasks[i + 1 :])
        results += [beside_plain(prior, task, FEW_ROWS, 100 * i + seed) for seed in seeds]
    report.row(family="arylation, 11 ligands", rows=FEW_ROWS, **summary(results))


if __name__ == "__main__":
    parts = {"amination": amination, "families": families}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=10, help="sets of rows for each task of reactions")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", dkgp.exceptions.AccuracyWarning)  # the plain GP's, on so few rows
    parts[options.part](report := Report(f"transfer_{options.part}", options.write), range(options.seeds))
    report.finish()
