"""AutoGP beside CatBoost and linear models on ordinary tables, on two UCI tables with more time, and on a forecast."""

import argparse
import json
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import ordinary_tables as tables
from common import Report, Split, Worker, splits

SHORT_BUDGET, LONG_BUDGET = 10, 300
Scores = dict[str, Any]


def judged(dist: Any, y: Any) -> Scores:
    from dkgp import metrics

    if hasattr(dist, "probs"):
        return {"log_loss": -float(metrics.log_density(dist, y))}
    each = {"rmse": metrics.rmse, "crps": metrics.crps, "ll": metrics.log_density, "coverage": metrics.coverage}
    return {name: float(score(dist, y)) for name, score in each.items()}


def ours(data: Split, max_time: float | None = None, ablate: bool = False) -> Scores:
    """AutoGP's scores. With `ablate`, also those of each member alone, and of the others when stacked without it."""
    import dkgp
    from dkgp.families.auto.contest import Contest

    model = (dkgp.AutoGPClassifier if data.y_train.dtype.kind == "U" else dkgp.AutoGPRegressor)(max_time)
    with mock.patch.object(Contest, "finish", autospec=True, side_effect=Contest.finish) as spy:
        began = time.perf_counter()
        model.fit(data.x_train, data.y_train)
        found = {"seconds": time.perf_counter() - began} | judged(model.predict_dist(data.x_test), data.y_test)
    found["weights"] = dict(zip(model.members_, model.weights_.tolist(), strict=True))
    return found | (ablations(model, *spy.call_args.args, data) if ablate else {})


def ablations(model: Any, contest: Any, context: Any, data: Split) -> Scores:
    import torch

    from dkgp._warnings import quietly
    from dkgp.predictive.ensemble import ClassEnsemble, Ensemble

    every, x, has_classes = contest.scored, model.encode(data.x_test), hasattr(model, "classes_")
    y = np.searchsorted(model.classes_, data.y_test) if has_classes else data.y_test
    with quietly():
        each = {name: one.finished(contest.plan, context).posterior(x) for name, one in every.items()}
    without = {}
    for name in every:
        contest.scored = {other: one for other, one in every.items() if other != name}
        weights = {other: weight for other, weight in contest.weights().items() if weight}
        parts, logs = [each[other] for other in weights], torch.tensor(list(weights.values())).double().log()
        mixture = Ensemble(parts, parts.__getitem__, logs, 1 + has_classes, False)
        without[name] = judged(ClassEnsemble(mixture) if has_classes else mixture, y)
    return {"alone": {name: judged(dist, y) for name, dist in each.items()}, "without": without}


def plain(data: Split) -> Scores:
    import dkgp

    warnings.simplefilter("ignore")
    began, kind = time.perf_counter(), dkgp.GPClassifier if data.y_train.dtype.kind == "U" else dkgp.GPRegressor
    model = kind().fit(data.x_train, data.y_train)
    return {"seconds": time.perf_counter() - began} | judged(model.predict_dist(data.x_test), data.y_test)


class Runs:
    """Each model's scores on each split of each table. With a file, a run that is in it is not made again."""

    def __init__(self, names: list[str], seeds: int, path: Path | None) -> None:
        self.names, self.seeds, self.path = names, range(seeds), path
        self.known = json.loads(path.read_text()) if path and path.exists() else {}

    def of(self, model: str, worker: Worker, function: Any, *arguments: Any) -> dict[str, list[Scores]]:
        for name, seed in ((name, seed) for name in self.names for seed in self.seeds):
            if (key := f"{model}/{name}/{seed}") not in self.known:
                self.known[key] = worker(function, tables.split(name, seed), *arguments)
                if self.path:
                    self.path.write_text(json.dumps(self.known))
        return {name: [self.known[f"{model}/{name}/{seed}"] for seed in self.seeds] for name in self.names}


def mean(runs: list[Scores], key: str) -> float:
    return float(np.mean([run.get(key, run.get(key.removeprefix("paired_"))) for run in runs]))


def against(own: list[Scores], peers: list[list[Scores]]) -> dict[str, float]:
    """One table's ratios to the better peer in each score, and its lead in LL, from the means over the splits."""
    if "log_loss" in own[0]:
        return {"log_loss": mean(own, "log_loss") / min(mean(peer, "log_loss") for peer in peers)}
    found = {key: mean(own, key) / min(mean(peer, key) for peer in peers) for key in ("rmse", "crps", "paired_crps")}
    return found | {key: mean(own, key) - max(mean(peer, key) for peer in peers) for key in ("ll", "paired_ll")}


def overall(ratios: list[dict[str, float]]) -> dict[str, float]:
    """The geometric mean of each ratio over the tables that have it, and the mean of each lead."""
    values = defaultdict(list)
    for key, value in (pair for one in ratios for pair in one.items()):
        values[key].append(value)
    return {key: float(np.mean(v) if key.endswith("ll") else np.exp(np.log(v).mean())) for key, v in values.items()}


def ordinary(report: Report, runs: Runs, models: list[str]) -> None:
    with Worker() as theirs:
        peers = [
            runs.of(name, theirs, peer) for name, peer in (("CatBoost", tables.catboost), ("linear", tables.linear))
        ]
    choices = {"AutoGP": (ours, None, True), "AutoGP, 10 s": (ours, SHORT_BUDGET), "plain GP": (plain,)}
    with Worker() as mine:
        mine(plain, tables.split("Hitters", 0))  # a warm-up
        results = {model: runs.of(model, mine, *choices[model]) for model in models}
    regressions = [name for name in runs.names if not tables.TABLES[name].has_classes]
    sizes = [len(tables.split(name, 0).y_test) for name in regressions]
    ratios = {m: {n: against(own[n], [p[n] for p in peers]) for n in runs.names} for m, own in results.items()}
    first, totals = results[models[0]], {model: overall(list(each.values())) for model, each in ratios.items()}
    coverage = {model: {name: mean(own[name], "coverage") for name in regressions} for model, own in results.items()}
    for name, ratio in ratios[models[0]].items():
        key = "rmse" if name in regressions else "log_loss"
        better = "CatBoost" if mean(peers[0][name], key) < mean(peers[1][name], key) else "linear"
        seconds = {"seconds": mean(first[name], "seconds"), "catboost_seconds": mean(peers[0][name], "seconds")}
        covered = {"coverage": coverage[models[0]][name]} if name in regressions else {}
        report.row(table=name, better_peer=better, **ratio, **covered, **seconds)
    for model, total in totals.items():
        if regressions:
            total["coverage"] = float(np.average(list(coverage[model].values()), weights=sizes))
        report.row(
            model=model, **total, most_seconds=max(run["seconds"] for one in results[model].values() for run in one)
        )
    if "AutoGP" in models:
        members(report, results["AutoGP"])
    if len(models) == len(choices) and runs.names == list(tables.REPORTED):
        total, worst = totals["AutoGP"], max(one.get("rmse") or one["log_loss"] for one in ratios["AutoGP"].values())
        report.target("CRPS at most 0.83, RMSE at most 0.95", total["crps"] <= 0.83 and total["rmse"] <= 0.95)
        report.target("LL ahead by 0.4", total["ll"] >= 0.4)
        report.target("log loss at most 0.97", total["log_loss"] <= 0.97)
        report.target("pooled coverage from 93 to 97%", 0.93 <= total["coverage"] <= 0.97)
        report.target("no table covered under 88%", min(coverage["AutoGP"].values()) >= 0.88)
        report.target("no table over 10% worse than the better peer", worst <= 1.1)
        report.target("at most a minute", all(run["seconds"] <= 60 for one in first.values() for run in one))
        report.target("CRPS at most 0.88 in 10 s", totals["AutoGP, 10 s"]["crps"] <= 0.88)


def members(report: Report, results: dict[str, list[Scores]]) -> None:
    """Report each member's mean weight, and its scores alone and the others' without it, as ratios to the mixture's."""
    for key in "crps", "log_loss":
        every = {name: runs for name, runs in results.items() if key in runs[0]}
        for member in dict.fromkeys(member for runs in every.values() for run in runs for member in run["alone"]):
            tried = {name: runs for name, runs in every.items() if all(member in run["alone"] for run in runs)}
            ratios = {
                part: {
                    name: mean([run[part][member] for run in runs], key) / mean(runs, key)
                    for name, runs in tried.items()
                }
                for part in ("alone", "without")
            }
            means = {part: float(np.exp(np.log(list(each.values())).mean())) for part, each in ratios.items()}
            weight = float(np.mean([run["weights"].get(member, 0) for runs in tried.values() for run in runs]))
            most = max(ratios["without"], key=ratios["without"].get)
            report.row(
                member=member, score=key, member_weight=weight, **means, most_on=most, most=ratios["without"][most]
            )


def uci(report: Report, names: list[str]) -> None:
    for name in names:
        count, limit = {"concrete": (5, 1.0), "protein": (1, 0.83)}.get(name, (1, None))
        with Worker() as mine, Worker() as theirs:
            pairs = [
                (mine(ours, one, LONG_BUDGET, count == 1), theirs(tables.catboost, one, False))
                for one in splits(name)[:count]
            ]
        own, peer = ([pair[side] for pair in pairs] for side in (0, 1))
        ratio, weights = mean(own, "rmse") / mean(peer, "rmse"), own[0]["weights"]
        scores = {key: mean(own, key) for key in ("rmse", "ll", "coverage", "seconds")}
        report.row(table=name, **scores, catboost_rmse=mean(peer, "rmse"), ratio=ratio)
        for member, without in own[0].get("without", {}).items():
            parts = {"alone": own[0]["alone"][member]["rmse"], "without": without["rmse"]}
            report.row(set=name, member=member, member_weight=weights.get(member, 0.0), **parts)
        if limit:
            report.target(f"RMSE at most {limit} of CatBoost's", ratio <= limit)


def co2(report: Report) -> None:
    from statsmodels.datasets import co2 as record

    monthly = record.load_pandas().data.resample("MS").mean().dropna()
    dates, y, past = monthly.index.to_frame(name="date", index=False), monthly.co2.to_numpy(), monthly.index.year < 1997
    data = Split(dates[past], y[past], dates[~past], y[~past])
    found = {"AutoGP": ours(data), "plain GP": plain(data)}
    for model, scores in found.items():
        report.row(model=model, **{key: scores[key] for key in ("rmse", "ll", "coverage", "seconds")})
    report.target("RMSE under 2.5 ppm", found["AutoGP"]["rmse"] < 2.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["tables", "further", "uci", "co2"])
    parser.add_argument("names", nargs="*", help="only these tables")
    parser.add_argument("--splits", type=int, help="by default 3, and 1 for the further tables")
    parser.add_argument("--models", nargs="+", default=["AutoGP", "AutoGP, 10 s", "plain GP"])
    parser.add_argument("--keep", type=Path, help="a file that keeps each run, so that a later call goes on from it")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    report = Report(f"auto_{options.part}", options.write)
    if options.part == "co2":
        co2(report)
    elif options.part == "uci":
        uci(report, options.names or ["concrete", "protein", "kin40k"])
    else:
        every, seeds = (tables.REPORTED, 3) if options.part == "tables" else (tables.FURTHER, 1)
        ordinary(report, Runs(options.names or list(every), options.splits or seeds, options.keep), options.models)
    report.finish()


if __name__ == "__main__":
    main()
