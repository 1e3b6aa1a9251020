"""Linearised Laplace beside laplace-torch and beside a forward pass, and its memory on a ResNet-18."""

import argparse
import time
import timeit

import numpy as np
import torch
from common import Report, Worker, resident_bytes
from laplace_peer import FORMS, mlp, resnet18, timed

import dkgp

# The training rows and the queries, by network, or by form where the peer would otherwise take many minutes.
SIZES = {"mlp": (2000, 1000), "cnn": (1000, 50), "small mlp": (2000, 1000), "functional": (100, 50), "diag": (100, 200)}
CASES = [(name, form) for name in ("mlp", "cnn") for form in FORMS if form != "full"] + [("small mlp", "full")]
# Fits, and predictions, are repeated that often, or until the peer's have taken that long.
RUNS, SLOW_SECONDS = 9, 8


def peer(report: Report, only: list[str]) -> None:
    with Worker() as ours, Worker() as theirs:
        for name, form in CASES:
            if only and name not in only and form not in only:
                continue
            sizes, rounds = SIZES.get(form, SIZES[name]), []
            sides = ("dkgp", ours), ("laplace-torch", theirs)
            for side, worker in sides:
                worker(timed, side, name, form, 4, 2)
            while len(rounds) < RUNS and sum(one[1][0] for one in rounds) < SLOW_SECONDS:
                predict = np.nansum([one[1][1] for one in rounds]) < SLOW_SECONDS
                rounds.append([worker(timed, side, name, form, *sizes, predict) for side, worker in sides])
            mine, other = np.nanmedian([[result[:2] for result in one] for one in rounds], 0)
            (fit, predict), gap = other / mine, np.abs(rounds[0][0][2] - rounds[0][1][2]).max()
            times = dict(zip(("fit", "predict", "peer_fit", "peer_predict"), (*mine, *other), strict=True))
            report.row(
                network=name, form=form, **times, fit_ratio=fit, predict_ratio=predict, gap=gap, runs=len(rounds)
            )
            least = (1, 1) if form == "full" else (2, 100) if (name, form) == ("mlp", "kron") else (2, 10)
            report.target(
                "fit {} and prediction {} times as fast".format(*least), fit >= least[0] and predict >= least[1]
            )


@torch.no_grad()
def forward(report: Report) -> None:
    torch.manual_seed(0)
    network, x = mlp(64, 190, 190, 1), torch.randn(3000, 64)
    post, query = dkgp.linearize(network, (x[:2000], torch.randn(2000))), x[2000:]
    calls = lambda: network(query), lambda: post(query).variance
    plain, whole = np.median([[timeit.timeit(call, number=10) / 10 for call in calls] for _ in range(30)], 0)
    report.row(forward=plain, prediction=whole, ratio=whole / plain, threads=torch.get_num_threads())
    report.target("at most eight forward passes", whole <= 8 * plain)


def on_resnet(classes: int, side: int) -> dict[str, float]:
    torch.manual_seed(0)
    network, x, began = resnet18(classes), torch.randn(40, 3, side, side), time.perf_counter()
    post = dkgp.linearize(network, (x[:32], torch.randint(classes, (32,))), "categorical", prior_precision=100.0)
    fitted = time.perf_counter()
    assert post(x[32:]).probs.isfinite().all()
    assert len(post.weight_names) == len(list(network.parameters()))
    return {"fit": fitted - began, "predict": time.perf_counter() - fitted, "gigabytes": resident_bytes("VmHWM") / 1e9}


def resnet(report: Report) -> None:
    with Worker() as worker:
        found = worker(on_resnet, 10, 224)
    report.row(classes=10, side=224, rows=32, queries=8, **found)
    report.target("under 6 GB", found["gigabytes"] < 6)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["peer", "forward", "resnet"])
    parser.add_argument("only", nargs="*", help="networks or forms to compare with the peer; by default all")
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    report = Report(f"laplace_{options.part}", options.write)
    if options.part == "peer":
        peer(report, options.only)
    else:
        {"forward": forward, "resnet": resnet}[options.part](report)
    report.finish()
