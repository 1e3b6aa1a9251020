"""Bayesian optimisation beside BoTorch's usual loop and random search, from the same initial points.

python benchmarks/optimization.py {peer,regret,speed,families,real,deep} [--seeds N] [--only FAMILY ...] [--write]
"""

import argparse
import json
import time
from typing import Any

import numpy as np
import torch
from common import RESULTS, Report, Worker, splits, standard_error
from optimization_peer import PROBLEMS, botorch_loop

import dkgp
from dkgp import infinite

STANDARD = ("branin", "hartmann", "ackley")
MLP, SMOOTH_MLP = (
    infinite.Sequential(*[infinite.Dense(1.4, 0.1), activation] * 3, infinite.Dense(1.0, 0.1))
    for activation in (infinite.ReLU(), infinite.GELU())
)
# A search refits at every step, so the deep families get short schedules.
FAMILIES = {
    "GP": None,
    "sparse GP": dkgp.GPRegressor(inference="sparse"),
    "NNGP": dkgp.GPRegressor(dkgp.kernels.NNGP(MLP), max_iter=20),
    "NTK": dkgp.GPRegressor(dkgp.kernels.NTK(MLP), max_iter=20),
    "NTK with GELU": dkgp.GPRegressor(dkgp.kernels.NTK(SMOOTH_MLP), max_iter=20),
    "deep kernel": dkgp.DeepKernelRegressor(max_iter=50),
    "process": dkgp.DeepKernelProcessRegressor(max_iter=50, n_draws=8, n_samples=2),
    "machine": dkgp.DeepKernelMachineRegressor(max_iter=50),
    "Laplace": dkgp.LaplaceRegressor(max_iter=60),
}


def dkgp_loop(name: str, seed: int, surrogate: Any = None) -> tuple[float, float]:
    """The regret and the seconds of `dkgp.bo.minimize`."""
    problem, began = PROBLEMS[name], time.perf_counter()
    first = problem.points(seed)[: problem.n_initial]
    result = dkgp.bo.minimize(
        problem.function, problem.bounds, problem.n_calls, problem.n_initial, seed, x0=first, surrogate=surrogate
    )
    return result.fun - problem.least, time.perf_counter() - began


def random_regret(name: str, seed: int) -> float:
    """That of random search."""
    problem = PROBLEMS[name]
    return min(map(problem.function, problem.points(seed))) - problem.least


def gain(ours: Any, theirs: Any) -> tuple[float, float]:
    """How far our mean log10 regret lies below theirs, and the paired standard error."""
    gains = np.log10(np.maximum(theirs, 1e-12)) - np.log10(np.maximum(ours, 1e-12))
    return float(gains.mean()), standard_error(gains)


def on_file(mode: str) -> list[dict[str, Any]]:
    """The rows that an earlier run wrote."""
    path = RESULTS / f"optimization_{mode}.json"
    return json.loads(path.read_text())["rows"] if path.exists() else []


def peer_regrets() -> dict[tuple[str, int], float]:
    """Those on file, by problem and seed."""
    return {(row["problem"], row["seed"]): row["regret"] for row in on_file("peer")}


def peer(report: Report, seeds: range) -> None:
    """BoTorch's regrets. They are slow, so `regret` reads them from their file, and those on file are kept."""
    known = peer_regrets()
    for (name, seed), value in known.items():
        report.row(problem=name, seed=seed, regret=value)
    for seed in seeds:
        for name in STANDARD:
            if (name, seed) not in known:
                report.row(problem=name, seed=seed, regret=botorch_loop(name, seed)[0])


def regret(report: Report, seeds: range) -> None:
    """The default surrogate on the three standard problems."""
    known = peer_regrets()
    for name in STANDARD:
        paired = [seed for seed in seeds if (name, seed) in known]
        theirs = [known[name, seed] for seed in paired]
        ours, chance = [dkgp_loop(name, seed)[0] for seed in seeds], [random_regret(name, seed) for seed in seeds]
        (better, error), sides = (
            gain([ours[seed] for seed in paired], theirs),
            {"dkgp": ours, "botorch": theirs, "random": chance},
        )
        medians = {f"median_{side}": float(np.median(values)) for side, values in sides.items()}
        means = {f"log10_{side}": float(np.log10(values).mean()) for side, values in sides.items()}
        report.row(
            problem=name,
            seeds=len(seeds),
            peer_seeds=len(paired),
            **medians,
            **means,
            gain=better,
            standard_error=error,
        )
        report.target("better than BoTorch, or within two paired standard errors", better > -2 * error)
        report.target("a median no worse than BoTorch's", np.median(ours) <= np.median(theirs))
        if name == "branin":
            report.target("a median regret below 0.01", np.median(ours) < 0.01)


def speed(report: Report, seeds: range) -> None:
    """The whole loop's time."""
    with Worker() as own, Worker() as other:
        own(dkgp_loop, "branin", 99), other(botorch_loop, "branin", 99)
        for name in STANDARD:
            pairs = [(own(dkgp_loop, name, seed)[1], other(botorch_loop, name, seed)[1]) for seed in seeds]
            ours, theirs = map(float, np.median(pairs, axis=0))
            report.row(
                problem=name, seeds=len(seeds), seconds_dkgp=ours, seconds_botorch=theirs, speed_up=theirs / ours
            )
            report.target("at least twice as fast", theirs > 2 * ours)


def families(report: Report, seeds: range, only: list[str] | None = None) -> None:
    """Each family as the surrogate on Branin. With `only`, the others keep their rows on file."""
    chance = [random_regret("branin", seed) for seed in seeds]
    known = {row["family"]: row for row in on_file("families")}
    for family, surrogate in FAMILIES.items():
        if only and family not in only:
            if family in known:
                report.row(**known[family])
            continue
        ours, seconds = zip(*(dkgp_loop("branin", seed, surrogate) for seed in seeds), strict=True)
        better, error = gain(ours, chance)
        medians = {"median": float(np.median(ours)), "median_random": float(np.median(chance))}
        report.row(
            family=family,
            seeds=len(seeds),
            **medians,
            gain=better,
            standard_error=error,
            seconds=float(np.median(seconds)),
        )
        report.target("better than random search", better > 0)


def deep(report: Report, seeds: range) -> None:
    """Deep surrogates beside the plain GP, on a function that jumps beside its minimum."""
    plain = [dkgp_loop("terraces", seed)[0] for seed in seeds]
    report.row(family="GP", seeds=len(seeds), median=float(np.median(plain)), gain=0.0, standard_error=0.0)
    for family in "NNGP", "process":
        ours = [dkgp_loop("terraces", seed, FAMILIES[family])[0] for seed in seeds]
        better, error = gain(ours, plain)
        report.row(family=family, seeds=len(seeds), median=float(np.median(ours)), gain=better, standard_error=error)


def real(report: Report, seeds: range) -> None:
    """The strongest of the concrete table's mixes, from 40 tests."""
    split = splits("concrete")[0]
    mixes, first = np.unique(np.vstack([split.x_train, split.x_test]), axis=0, return_index=True)
    strength = np.concatenate([split.y_train, split.y_test])[first]
    pool, known = (
        [{f"x{i}": value for i, value in enumerate(mix)} for mix in mixes],
        dict(zip(map(tuple, mixes), strength, strict=True)),
    )
    ours, chance = [], []
    for seed in seeds:
        order = np.random.default_rng(seed).permutation(len(pool))[:40]
        optimizer = dkgp.bo.Optimizer(None, directions="maximize", candidates=pool, random_state=seed, n_initial=10)
        optimizer.tell([pool[i] for i in order[:10]], strength[order[:10]])
        for _ in range(30):
            (point,) = optimizer.ask()
            optimizer.tell(point, known[tuple(point.values())])
        ours.append(optimizer.best.value), chance.append(strength[order].max())
    gains = np.subtract(ours, chance)
    means = {"dkgp": float(np.mean(ours)), "random": float(np.mean(chance)), "strongest": float(strength.max())}
    report.row(
        task="concrete", seeds=len(seeds), **means, gain=float(gains.mean()), standard_error=standard_error(gains)
    )
    report.target("better than random search by over three standard errors", gains.mean() > 3 * standard_error(gains))


if __name__ == "__main__":
    modes = {mode.__name__: mode for mode in (peer, regret, speed, families, real, deep)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, help="the families to run again")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    if arguments.mode != "speed":
        torch.set_num_threads(1)
    report = Report(f"optimization_{arguments.mode}", arguments.write)
    modes[arguments.mode](report, range(arguments.seeds), **({"only": arguments.only} if arguments.only else {}))
    report.finish()
