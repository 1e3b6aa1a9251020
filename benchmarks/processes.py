"""Deep kernel processes beside the exact GP, the published figures, and GPyTorch's deep GP."""

import argparse
import time
from typing import Any

import numpy as np
import process_peer
import torch
from common import Report, Split, Worker, splits, standard_error

import dkgp
from dkgp import models

# Depth 3 with AB-GW, over 20 splits: LL, RMSE, and the ELBO per row (Ober, Anson, Milsom & Aitchison 2023).
PUBLISHED = {
    "yacht": (0.14, 0.30, 2.03),
    "boston": (-2.35, 2.63, -0.33),
    "energy": (-0.70, 0.48, 1.45),
    "concrete": (-3.07, 5.23, -0.41),
    "kin8nm": (1.38, 0.06, -0.13),
    "power": (-2.76, 3.81, 0.03),
}
# Each set's budget in seconds, and its number of splits.
PLAN = dict.fromkeys(["yacht", "boston", "energy", "concrete"], (150, 5)) | {"kin8nm": (600, 1), "power": (600, 3)}
VARIANTS = [{"approximation": "a-gw"}, {"approximation": "gw"}, {"prior": "inverse_wishart"}, {"prior": "gp"}]
_steps: dict[str, Any] = {}


def scored(dist: Any, data: Split, bound: float, seconds: float) -> dict[str, float]:
    """The bound is per row, for standardised targets."""
    y = data.y_test
    return {
        "ll": float(dist.log_prob(y).mean()),
        "rmse": float(np.sqrt(np.mean((np.asarray(dist.mean) - y) ** 2))),
        "coverage": float(np.mean(np.abs(np.asarray(dist.cdf(y)) - 0.5) < 0.475)),
        "elbo": float(bound / len(data.y_train) + np.log(data.y_train.std())),
        "seconds": seconds,
    }


def fit(model: Any, data: Split, report: Report, /, **labels: Any) -> dict[str, float]:
    began = time.perf_counter()
    model.fit(data.x_train, data.y_train)
    seconds = time.perf_counter() - began
    found = scored(model.predict_dist(data.x_test), data, model.log_marginal_likelihood_value_, seconds)
    report.row(**labels, **found, steps=model.n_iter_, threads=torch.get_num_threads())
    return found


def table(name: str, report: Report) -> None:
    (seconds, count), deep, plain = PLAN[name], [], []
    for split, data in enumerate(splits(name)[:count]):
        exact = dkgp.GPRegressor(inference="exact", max_time=100 if len(data.x_train) > 2000 else None)
        plain.append(fit(exact, data, report, set=name, split=split, model="exact GP"))
        process = dkgp.DeepKernelProcessRegressor(max_time=seconds)
        deep.append(fit(process, data, report, set=name, split=split, model="ab-gw"))
    for label, runs in ("exact GP", plain), ("ab-gw", deep):
        report.row(set=name, split="mean", model=label, **{key: np.mean([run[key] for run in runs]) for key in runs[0]})
    report.row(
        set=name, split="mean", model="published", **dict(zip(("ll", "rmse", "elbo"), PUBLISHED[name], strict=True))
    )
    lls, gains = [run["ll"] for run in deep], [a["ll"] - b["ll"] for a, b in zip(deep, plain, strict=True)]
    report.row(set=name, gain=np.mean(gains), standard_error=standard_error(gains))
    if name in ("kin8nm", "power"):
        least = 1.30 if name == "kin8nm" else PUBLISHED[name][0] - 0.05
        report.target(f"LL at least {least:.2f}", np.mean(lls) + standard_error(lls) >= least)
    else:
        report.target("LL level with the exact GP's", np.mean(gains) + standard_error(gains) >= 0)
    report.target("coverage of 90 to 98%", 0.9 <= np.mean([run["coverage"] for run in deep]) <= 0.98)


def variants(name: str, report: Report) -> None:
    for options in VARIANTS:
        model = dkgp.DeepKernelProcessRegressor(max_time=PLAN[name][0], **options)
        fit(model, splits(name)[0], report, set=name, split=0, model=next(iter(options.values())))


def protocol(name: str, report: Report, steps: int, count: int | None) -> None:
    """The authors' model, start and schedule. Only the output layer's natural steps are dkgp's own."""
    for split, data in enumerate(splits(name)[:count]):
        torch.manual_seed(split)
        x, y, began = torch.tensor(data.x_train), torch.tensor(data.y_train), time.perf_counter()
        width, scale = x.shape[1], torch.where(x.std(0) > 0, x.std(0), 1)
        hidden = [models.WishartLayer(100, width) for _ in range(2)]
        for layer in hidden:
            layer.raw_mixing.data.fill_(-4), layer.raw_std.data.fill_(-3), layer.mean.data.normal_(0, width**-0.5)
        model = models.DeepKernelProcess(
            models.InputLayer(x[torch.randperm(len(x))[:100]], scale * width**0.5, x.mean(0)),
            hidden,
            models.OutputLayer(100, level=y.mean(), scale=y.std()),
            dkgp.likelihoods.Gaussian(0.1 * y.var().item(), learned=True),
            n_rows=len(x),
            n_samples=10,
        )
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad])
        for step in range(steps):
            optimizer.param_groups[0]["lr"], model.kl_weight = (
                1e-2 if 2 * step < steps else 1e-3,
                min(1, 20 * step / steps),
            )
            optimizer.zero_grad()
            model.loss(x, y).backward()
            optimizer.step()
        dist = model.posterior(x, y, n_draws=100)(torch.tensor(data.x_test))
        report.row(set=name, split=split, **scored(dist, data, model.elbo(x, y), time.perf_counter() - began))


def jump(report: Report) -> None:
    """A step from −1 to 1 at 200 random points, over three draws of the data for each level of noise."""
    for noise in 0.05, 0.1:
        gains: dict[str, list[float]] = {prior: [] for prior in ("wishart", "inverse_wishart", "gp")}
        for seed in range(100, 103):
            rng = np.random.default_rng(seed)
            x = rng.uniform(-1, 1, (2200, 1))
            y = np.sign(x[:, 0]) + noise * rng.normal(size=len(x))
            data = Split(x[:200], y[:200], x[200:], y[200:])
            plain = fit(dkgp.GPRegressor(), data, report, noise=noise, seed=seed, model="exact GP")
            for prior, found in gains.items():
                model = dkgp.DeepKernelProcessRegressor(prior=prior)
                found.append(fit(model, data, report, noise=noise, seed=seed, model=prior)["ll"] - plain["ll"])
        for prior, found in gains.items():
            report.row(noise=noise, model=prior, gain=np.mean(found), standard_error=standard_error(found))
            report.target("at least 0.2 above the exact GP", np.mean(found) + standard_error(found) >= 0.2)


def seconds_for_a_step(side: str, threads: int) -> float:
    torch.set_num_threads(threads)
    if side not in _steps:
        x, y = (torch.tensor(part) for part in splits("energy")[0][:2])
        if side == "GPyTorch":
            _steps[side] = process_peer.stepper(x, y, depth=3, points=100, samples=10)
        else:
            model = models.deep_kernel_process(x, y, prior=side, depth=3, inducing=100, n_samples=10)
            _steps[side] = lambda count: dkgp.train(model, (x, y), optimizer="adam", max_iter=count, verbose=False)
        _steps[side](2)
    count, began = 2 if side == "GPyTorch" else 12, time.perf_counter()
    _steps[side](count)
    return (time.perf_counter() - began) / count


def speed(report: Report) -> None:
    with Worker() as ours, Worker() as theirs:
        sides = {"GPyTorch": theirs, "wishart": ours, "inverse_wishart": ours, "gp": ours}
        for threads in 1, 2:
            rounds = [[worker(seconds_for_a_step, side, threads) for side, worker in sides.items()] for _ in range(3)]
            times = dict(zip(sides, np.median(rounds, 0).tolist(), strict=True))
            report.row(threads=threads, **times, speed_up=times["GPyTorch"] / times["wishart"])
            report.target("a step at least 10 times as fast as GPyTorch's", times["GPyTorch"] >= 10 * times["wishart"])
    data = splits("concrete")[0]
    some = data._replace(x_train=data.x_train[:500], y_train=data.y_train[:500])
    found = fit(dkgp.DeepKernelProcessRegressor(), some, report, set="500 rows of concrete")
    report.target("a default fit in two minutes", found["seconds"] <= 120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "jump", "table", "variants", "protocol"])
    parser.add_argument("sets", nargs="*", help="for the last three parts; by default all that the part covers")
    parser.add_argument("--steps", type=int, default=20_000, help="of the protocol")
    parser.add_argument("--splits", type=int, help="of the protocol; by default all")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    part, missed = arguments.part, False
    if part in ("speed", "jump"):
        report = Report(f"process_{part}", arguments.write)
        (speed if part == "speed" else jump)(report)
        report.finish()
    for name in arguments.sets or (["energy", "kin8nm"] if part == "variants" else PLAN):
        report = Report(f"process_{part}_{name}", arguments.write)
        if part == "protocol":
            protocol(name, report, arguments.steps, arguments.splits)
        else:
            (table if part == "table" else variants)(name, report)
        missed |= report.missed
    raise SystemExit(int(missed))
