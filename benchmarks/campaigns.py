"""Optimisation for campaigns, beside random search and the peers that `campaign_peers.py` has put on file.

python benchmarks/campaigns.py {arylation,pools,mixture,transfer,fidelity,sparse,speed} [--seeds N] [--write]
"""

import argparse
import importlib.util
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import campaign_problems as problems
import numpy as np
import torch
from campaign_peers import PEERS, on_file, optuna_box
from common import Report, Worker, standard_error
from optimization_peer import hartmann

from dkgp import bo

Function = Callable[[np.ndarray], float]


def peers(problem: str) -> dict[str, list[Any]]:
    """Each peer's results on a problem, by seed."""
    return {peer: results for peer in PEERS if (results := on_file(peer).get(problem))}


def cube(width: int) -> dict[str, Any]:
    """The unit cube as a space."""
    return {f"x{i}": (0, 1) for i in range(width)}


def coordinates(point: dict[str, Any]) -> np.ndarray:
    """Those of a point of the cube."""
    return np.array([value for name, value in point.items() if name.startswith("x")])


def random_search(function: Function, width: int, calls: int, seed: int) -> float:
    """The least value at random points of the cube."""
    return min(map(function, np.random.default_rng(seed).random((calls, width))))


def run(search: bo.Optimizer, function: Function, calls: int) -> float:
    """The best value after so many further evaluations."""
    for _ in range(calls):
        (point,) = search.ask()
        search.tell(point, function(coordinates(point)))
    return search.best.value


def arylation(report: Report, seeds: range) -> None:
    """The best yield so far, in batches of five."""
    frame, descriptors, _ = problems.arylation()

    def campaign(described: bool, seed: int) -> list[float]:
        space: dict[str, Any] = {name: sorted(set(frame[name])) for name in problems.REAGENTS + problems.CONDITIONS}
        space |= {name: bo.Categorical(space[name], table) for name, table in descriptors.items() if described}
        search = bo.Optimizer(space, directions="maximize", random_state=seed)
        for _ in range(problems.CHECKPOINTS[-1] // problems.BATCH):
            batch = search.ask(problems.BATCH)
            search.tell(batch, list(map(problems.yield_of, batch)))
        return problems.best_so_far([one.value for one in search.history])

    chance = [
        problems.best_so_far(np.random.default_rng(s).permutation(frame["yield"].to_numpy())) for s in range(2000)
    ]
    sides = {"dkgp, with descriptors": [campaign(True, seed) for seed in seeds]}
    sides |= {"dkgp, without": [campaign(False, seed) for seed in seeds]} | peers("arylation") | {"random": chance}
    targets = {"dkgp, with descriptors": {20: 92, 30: 97.5, 50: 99}, "dkgp, without": {30: 94}}
    for side, runs in sides.items():
        columns = dict(zip(problems.CHECKPOINTS, np.transpose(runs), strict=True))
        cells = {f"after_{n}": f"{one.mean():.1f} ± {standard_error(one):.1f}" for n, one in columns.items()}
        report.row(method=side, seeds=len(runs), **cells)
        for n, least in targets.get(side, {}).items():
            report.target(
                f"{least} after {n}, within a standard error", columns[n].mean() + standard_error(columns[n]) >= least
            )


def pools(report: Report, seeds: range) -> None:
    """The draws until one of the top 5% is found."""
    for name in problems.POOLS:
        settings, values, is_top = problems.pool(name)
        draws, chance = [], (len(values) + 1) / (is_top.sum() + 1)
        for seed in seeds:
            space = {column: (cells.min(), cells.max()) for column, cells in settings.items()}
            search = bo.Optimizer(
                space, None, "maximize", 0, settings.assign(row=range(len(values))), seed, n_initial=2
            )
            while search.best is None or search.best.value < values[is_top].min():
                (point,) = search.ask()
                search.tell(point, values[search.lookup(point)["row"]])
            draws.append(len(search.history))
        for side, runs in ({"dkgp": draws} | peers(name)).items():
            figures = {"draws": float(np.mean(runs)), "standard_error": standard_error(runs)}
            report.row(pool=name, method=side, seeds=len(runs), **figures, of_random=float(np.mean(runs) / chance))
        report.target("at most 60% of random choice's draws", np.mean(draws) - standard_error(draws) <= 0.6 * chance)


def mixture(report: Report, seeds: range) -> None:
    """Five fractions that sum to 1, under three further linear rules."""
    rules = [bo.Linear(dict.fromkeys(problems.PARTS, 1), equals=1)]
    rules += [bo.Linear(dict(zip(problems.PARTS, row, strict=True)), high=top) for row, top in problems.MIXTURE_LIMITS]
    ours, worst, calls = [], 0.0, problems.MIXTURE_CALLS
    for seed in seeds:
        search = bo.Optimizer(dict.fromkeys(problems.PARTS, (0, 1)), random_state=seed, rules=rules)
        for _ in range(calls):
            (point,) = search.ask()
            search.tell(point, problems.blend(x := np.array(list(point.values()))))
            worst = max(worst, problems.excess(x))
        ours.append(search.best.value - problems.least_blend())
    chance = [min(map(problems.blend, problems.random_blends(seed, calls))) - problems.least_blend() for seed in seeds]
    for side, runs in ({"dkgp": ours} | peers("mixture") | {"random": chance}).items():
        broken = {"worst_breach": worst} if side == "dkgp" else {}
        report.row(method=side, seeds=len(runs), mean=float(np.mean(runs)), median=float(np.median(runs)), **broken)
    report.target("no rule broken by more than 1e-9", worst <= 1e-9)
    report.target("a tenth of random feasible points' regret", np.mean(ours) <= np.mean(chance) / 10)


def _rows(report: Report, problem: str, sides: dict[str, list[float]]) -> None:
    for side, runs in sides.items():
        figures = {"mean": float(np.mean(runs)), "standard_error": standard_error(runs)}
        report.row(problem=problem, method=side, seeds=len(runs), **figures, median=float(np.median(runs)))


def _no_worse(ours: list[float], theirs: list[float]) -> bool:
    gaps = np.subtract(ours, theirs)
    return bool(gaps.mean() <= 2 * standard_error(gaps))


def transfer(report: Report, seeds: range) -> None:
    """The regret after eight evaluations, given thirty random rows of another task."""
    calls = problems.TRANSFER_CALLS
    for name, (function, width, cheap) in problems.SMOOTH.items():
        others = {"related task": lambda x, _, cheap=cheap: cheap(x) + 1000, "unrelated task": problems.unrelated}
        sides = {"cold start": [run(bo.Optimizer(cube(width), random_state=seed), function, calls) for seed in seeds]}
        for side, other in others.items():
            sides[side] = []
            for seed in seeds:
                search = bo.Optimizer(cube(width) | {"task": bo.Task(["old", "new"], "new")}, random_state=seed)
                rows = np.random.default_rng(seed).random((problems.RELATED_ROWS, width))
                search.tell([[*x, "old"] for x in rows], [other(x, seed) for x in rows])
                sides[side].append(run(search, function, calls))
        chance = [random_search(function, width, calls, seed) for seed in seeds]
        _rows(report, name, sides | peers(f"{name}, {calls} calls") | {"random": chance})
        report.target("half a cold start's regret", np.mean(sides["related task"]) <= np.mean(sides["cold start"]) / 2)
        report.target("no harm from an unrelated task", _no_worse(sides["unrelated task"], sides["cold start"]))


def fidelity(report: Report, seeds: range) -> None:
    """The regret of two fidelities at a cost of 10, beside that of twenty costly evaluations."""
    calls, costs = problems.COSTLY_CALLS, {"coarse": problems.CHEAP_COST, "fine": 1}
    for name, (function, width, cheap) in problems.SMOOTH.items():
        ours = []
        for seed in seeds:
            search, spent = bo.Optimizer(cube(width) | {"mesh": bo.Fidelity(costs)}, random_state=seed), 0.0
            while (spent := spent + costs[(point := search.ask()[0])["mesh"]]) <= calls / 2 + 1e-9:
                search.tell(point, (function if point["mesh"] == "fine" else cheap)(coordinates(point)))
            ours.append(search.best.value)
        plain = [run(bo.Optimizer(cube(width), random_state=seed), function, calls) for seed in seeds]
        chance = [random_search(function, width, calls, seed) for seed in seeds]
        sides = {"two fidelities, half the cost": ours, "one fidelity": plain}
        _rows(report, name, sides | peers(f"{name}, {calls} calls") | {"random": chance})
        report.target(
            "the same regret at half the cost",
            np.mean(ours) - standard_error(np.subtract(ours, plain)) <= np.mean(plain),
        )


def sparse(report: Report, seeds: range) -> None:
    """Hartmann-6 among fifty dimensions."""
    width, calls, ours, chance = problems.SPARSE_WIDTH, problems.SPARSE_CALLS, [], []
    for seed in seeds:
        function = partial(problems.sparse, seed=seed)
        ours.append(run(bo.Optimizer(cube(width), random_state=seed), function, calls))
        chance.append(random_search(function, width, calls, seed))
    _rows(report, "sparse", {"dkgp": ours} | peers("sparse") | {"random": chance})
    report.target("half of GPSampler's median regret", np.median(ours) <= np.median(peers("sparse")["GPSampler"]) / 2)


def _loop_seconds(side: str, function: Function, width: int, n_initial: int, n_calls: int, seed: int) -> float:
    began = time.perf_counter()
    if side == "dkgp":
        bo.minimize(function, [(0, 1)] * width, n_calls, n_initial, seed)
    else:
        optuna_box(function, width, n_initial, n_calls, seed)
    return time.perf_counter() - began


def _ask_seconds(objectives: int, count: int, seed: int) -> float:
    rows = np.random.default_rng(seed).random((40, 6))
    search = bo.Optimizer(cube(6), directions=["minimize"] * objectives, random_state=seed)
    search.tell(rows, [[hartmann(np.roll(x, 2 * i)) for i in range(objectives)] for x in rows])
    began = time.perf_counter()
    search.ask(count)
    return time.perf_counter() - began


def speed(report: Report, seeds: range) -> None:
    """A plate, a point for three objectives, and whole loops. GPSampler is faster where greenlet is installed."""
    for work, objectives, count, most in ("a plate of 96", 1, 96, 15), ("a point for three objectives", 3, 1, 1):
        with Worker() as fresh:
            seconds = [fresh(_ask_seconds, objectives, count, seed) for seed in seeds]
        report.row(work=work, seconds=float(np.median(seconds)), first=seconds[0])
        report.target(f"under {most} s, the first in a process too", max(seconds) < most)
    loops = {"Branin": (problems.branin, 2, 5, 30), "Hartmann-6": (hartmann, 6, 10, 60)}
    with Worker() as own, Worker() as other:
        own(_loop_seconds, "dkgp", *loops["Branin"], 99), other(_loop_seconds, "optuna", *loops["Branin"], 99)
        for name, loop in loops.items():
            pairs = [(own(_loop_seconds, "dkgp", *loop, s), other(_loop_seconds, "optuna", *loop, s)) for s in seeds]
            ours, theirs = map(float, np.median(pairs, axis=0))
            report.row(
                loop=name,
                peer="with greenlet" if HAS_GREENLET else "as installed",
                seconds_dkgp=ours,
                seconds_optuna=theirs,
                speed_up=theirs / ours,
            )
            report.target("twice as fast as GPSampler", theirs >= 2 * ours)


HAS_GREENLET = importlib.util.find_spec("greenlet") is not None

if __name__ == "__main__":
    modes = {mode.__name__: mode for mode in (arylation, pools, mixture, transfer, fidelity, sparse, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    if arguments.mode != "speed":
        torch.set_num_threads(1)
    suffix = "_greenlet" * (arguments.mode == "speed" and HAS_GREENLET)
    report = Report(f"campaigns_{arguments.mode}{suffix}", arguments.write)
    modes[arguments.mode](report, range(arguments.seeds))
    report.finish()
