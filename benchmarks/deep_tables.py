"""Deep kernel learning on tables: large ones beside three peers, small ones beside the exact GP, and a step's time."""

import argparse
import json
import time

import deep_peers
import numpy as np
from common import RESULTS, Report, Split, Worker, scores, splits, standard_error

import dkgp

LARGE, SMALL = ["kin8nm", "pol", "elevators", "kin40k", "protein"], ["yacht", "energy", "concrete", "wine"]
PUBLISHED_RMSE = {"pol": 3.11, "kin40k": 0.03}
BUDGET = 120


def ours(data: Split, family: str, budget: float | None) -> dict[str, float]:
    began = time.perf_counter()
    model = getattr(dkgp, family)(max_time=budget).fit(data.x_train, data.y_train)
    how = {"seconds": time.perf_counter() - began, "network_share": model.diagnostics_.get("network_share", 0.0)}
    return scores(data.y_test, *model.predict(data.x_test, return_std=True)) | how


def peer(data: Split, name: str) -> dict[str, float]:
    if name == "gpytorch":
        mean, variance = deep_peers.recipe(data, BUDGET)
    else:
        mean, variance = deep_peers.networks(data, BUDGET, 5 if name == "ensemble" else 1)
    center, scale = data.y_train.mean(), data.y_train.std()
    return scores(data.y_test, center + scale * mean.numpy(), scale * variance.sqrt().numpy())


def step_ms(data: Split, side: str, seconds: float) -> float:
    """dkgp's figure is from a real fit, so it includes the averaging of weights and the checks on held-out rows."""
    if side == "dkgp":
        model = dkgp.DeepKernelRegressor(batch_size=deep_peers.BATCH, max_iter=int(150 * seconds))
        history = model.fit(data.x_train, data.y_train).history_
        return 1e3 * (history[-1]["seconds"] - history[0]["seconds"]) / (len(history) - 1)
    train = deep_peers.train_bare if side == "bare" else deep_peers.train_recipe
    return 1e3 * seconds / train(*deep_peers.standardized(data)[:2], seconds)[1]


def large(report: Report, first: Worker, second: Worker, keep_peers: bool) -> None:
    kept = json.loads((RESULTS / "deep_large.json").read_text())["rows"] if keep_peers else []
    wins, known = 0, {(row.pop("set"), row.pop("model")): row for row in kept}
    for name in LARGE:
        data = splits(name)[0]
        mine, peers = first(ours, data, "DeepKernelRegressor", BUDGET), {}
        report.row(set=name, model="dkgp", **mine)
        for side in "bare", "ensemble", "gpytorch":
            peers[side] = known.get((name, side)) or second(peer, data, side)
            report.row(set=name, model=side, **peers[side])
        ratio, wins = mine["rmse"] / peers["bare"]["rmse"], wins + (mine["ll"] > peers["ensemble"]["ll"])
        report.target(f"RMSE is {ratio:.2f} of the bare network's; at most 1.05", ratio <= 1.05)
        report.target("a better LL than the bare network", mine["ll"] > peers["bare"]["ll"])
        report.target("coverage of 92 to 97%", 0.92 <= mine["coverage"] <= 0.97)
        if name in PUBLISHED_RMSE:
            report.target(f"RMSE at most the published {PUBLISHED_RMSE[name]}", mine["rmse"] <= PUBLISHED_RMSE[name])
    report.target(f"a better LL than the ensemble on {wins} sets; at least 3", wins >= 3)


def small(report: Report, worker: Worker, count: int) -> None:
    for name in SMALL:
        lls = []
        for family in "DeepKernelRegressor", "GPRegressor":
            runs = [worker(ours, data, family, None) for data in splits(name)[:count]]
            means = {key: float(np.mean([run[key] for run in runs])) for key in runs[0]}
            report.row(set=name, model=family, splits=len(runs), **means)
            lls.append(np.array([run["ll"] for run in runs]))
            if family == "DeepKernelRegressor":
                report.target("coverage at least 88%", means["coverage"] >= 0.88)
        gap = lls[0] - lls[1]
        report.target(f"LL gain is {gap.mean():+.3f} ± {standard_error(gap):.3f}; at least -0.1", gap.mean() >= -0.1)


def step(report: Report, first: Worker, second: Worker) -> None:
    data, sides = splits("kin40k")[0], ["dkgp", "bare", "gpytorch"]
    runs = [
        [(first if side == "dkgp" else second)(step_ms, data, side, s) for side in sides] for s in (1, 3, 3, 3, 3, 3)
    ]
    mine, bare, theirs = np.median(runs[1:], 0)
    report.row(dkgp_ms=mine, bare_ms=bare, gpytorch_ms=theirs)
    report.target(f"{mine / bare:.2f} times the bare network's step; at most 2", mine <= 2 * bare)
    report.target(f"{theirs / mine:.2f} times as fast as GPyTorch's; at least 2", theirs >= 2 * mine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["large", "small", "step"])
    parser.add_argument("--splits", type=int, default=20, help="how many splits of each small set")
    parser.add_argument("--keep-peers", action="store_true", help="reuse the peers' results; only on their machine")
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    report = Report(f"deep_{options.part}", options.write)
    with Worker() as first, Worker() as second:
        if options.part == "small":
            small(report, first, options.splits)
        elif options.part == "large":
            large(report, first, second, options.keep_peers)
        else:
            step(report, first, second)
    report.finish()


if __name__ == "__main__":
    main()
