"""The check that each fit makes of its intervals: false alarms, right diagnoses, and its share of a fit's time."""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
from common import Report
from scipy.special import expit

import dkgp
from dkgp.families import intervals

# Draws targets, given a smooth function f of about unit size, the first column, and a generator.
Law = Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]


def tweedie(mean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A Poisson number of gamma amounts, with power 1.5 and dispersion 2."""
    return rng.gamma(rng.poisson(np.sqrt(mean)), np.sqrt(mean))


LAWS: dict[str, Law] = {
    "gaussian": lambda f, x, rng: f + rng.choice([0.03, 0.3, 1.0]) * rng.normal(size=len(f)),
    "whole numbers": lambda f, x, rng: np.round(20 + 3 * f + 2 * rng.normal(size=len(f))),
    "no noise": lambda f, x, rng: f,
    "no noise, kinked": lambda f, x, rng: np.abs(f),
    "poisson": lambda f, x, rng: rng.poisson(np.exp(f + rng.choice([-1, 1, 4]))),
    "student_t": lambda f, x, rng: f + 0.2 * rng.standard_t(4, size=len(f)),
    "lognormal": lambda f, x, rng: np.exp(f + 0.6 * rng.normal(size=len(f))),
    "gamma": lambda f, x, rng: rng.gamma(3, np.exp(f) / 3),
    "dispersed": lambda f, x, rng: rng.negative_binomial(3, 3 / (3 + np.exp(3 + f))),
    "zeros": lambda f, x, rng: tweedie(np.exp(f - 1), rng),
    "whole zeros": lambda f, x, rng: rng.negative_binomial(0.2, 0.2 / (0.2 + np.exp(f / 2))),
    "varying": lambda f, x, rng: f + (0.05 + 0.6 * x**2) * rng.normal(size=len(f)),
    "shares": lambda f, x, rng: rng.beta(3 * expit(2 * f), 3 * expit(-2 * f)).clip(1e-6, 1 - 1e-6),
    "heavy tails": lambda f, x, rng: f + 0.2 * rng.standard_t(2, size=len(f)),
    "gross": lambda f, x, rng: f + 0.1 * rng.normal(size=len(f)) + 25 * (np.arange(len(f)) < 3),
    "limit": lambda f, x, rng: np.minimum(f + 0.5 * rng.normal(size=len(f)), 0.4),
}
# A law, the options that suit it, and for each number of rows the number of fits.
SOUND: list[tuple[str, dict[str, Any], dict[int, int]]] = [
    ("gaussian", {}, {10: 60, 25: 100, 60: 100, 200: 100, 600: 12, 5000: 2}),
    ("whole numbers", {}, {60: 30, 200: 30}),
    ("no noise", {}, {25: 40, 60: 40, 200: 20}),
    ("no noise, kinked", {}, {25: 20, 60: 20, 200: 20}),
    ("lognormal", {"warp": "log"}, {60: 30, 200: 30}),
    ("poisson", {"likelihood": "poisson"}, {150: 6}),
    ("student_t", {"likelihood": "student_t"}, {150: 3}),
    ("varying", {"likelihood": "heteroscedastic"}, {150: 3}),
    ("dispersed", {"likelihood": "negative_binomial"}, {150: 3}),
    ("gamma", {"likelihood": "gamma"}, {150: 3}),
    ("zeros", {"likelihood": "tweedie"}, {150: 3}),
    ("shares", {"likelihood": "beta"}, {150: 3}),
]
# A law, options that do not suit it, what the warning should name, and the number of fits to 300 rows.
FAULTY: list[tuple[str, dict[str, Any], str, int]] = [
    ("dispersed", {"likelihood": "poisson"}, "'negative_binomial'", 4),
    ("lognormal", {}, "warp='log'", 20),
    ("gamma", {}, "'gamma'", 20),
    ("zeros", {}, "'tweedie'", 20),
    ("whole zeros", {}, "'negative_binomial'", 20),
    ("varying", {}, "'heteroscedastic'", 20),
    ("shares", {}, "'beta'", 20),
    ("heavy tails", {}, "'student_t'", 20),
    ("gross", {}, "'student_t'", 20),
    ("limit", {}, "censored", 20),
]


def draw(law: str, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of 1 to 4 columns, whose function is a random sum of waves."""
    rng = np.random.default_rng([seed, rows])
    X = rng.uniform(size=(rows, 1 + seed % 4))
    f = np.cos(X @ rng.normal(0, 5 / X.shape[1] ** 0.5, (X.shape[1], 20)) + rng.uniform(0, 7, 20)).sum(1)
    return X, LAWS[law](0.8 * (f - f.mean()) / f.std(), X[:, 0], rng).astype(float)


def warning(model: Any) -> str:
    """Return the check's warning, if it gave one."""
    return next((text for text in model.warnings_ if "intervals" in text or "looks poor" in text), "")


def false_alarms(report: Report, first: int, times: int) -> None:
    alarms = total = 0
    for law, options, sizes in SOUND:
        for rows, fits in sizes.items():
            seeds = range(first, first + times * fits)
            models = [dkgp.GPRegressor(**options).fit(*draw(law, rows, seed)) for seed in seeds]
            count = sum(bool(warning(model)) for model in models)
            coverage = float(np.mean([model.diagnostics_["left_out_coverage"] for model in models]))
            report.row(data=law, model=_named(options), rows=rows, fits=len(models), warned=count, coverage=coverage)
            alarms, total = alarms + count, total + len(models)
    report.target(f"false alarms in under 1% of fits: {alarms} of {total}", alarms < 0.01 * total)


def diagnoses(report: Report, first: int, times: int) -> None:
    right = total = 0
    for law, options, remedy, fits in FAULTY:
        seeds = range(first, first + times * fits)
        texts = [warning(dkgp.GPRegressor(**options).fit(*draw(law, 300, seed))) for seed in seeds]
        count, warned = sum(remedy in text for text in texts), sum(map(bool, texts))
        report.row(data=law, model=_named(options), rows=300, fits=len(texts), warned=warned, named_the_remedy=count)
        right, total = right + count, total + len(texts)
    report.target(f"the right remedy in 85% of faulty fits: {right} of {total}", right >= 0.85 * total)


def costs(report: Report) -> None:
    spent, check, shares = [], intervals.check, []

    def timed(*arguments: Any) -> Any:
        began, found = time.perf_counter(), check(*arguments)
        spent.append(time.perf_counter() - began)
        return found

    for rows, fits in {20: 20, 200: 8, 1500: 2, 50_000: 1}.items():
        sets, began = [draw("gaussian", rows, 1 + seed) for seed in range(fits)], time.perf_counter()
        with mock.patch.object(intervals, "check", timed):
            for X, y in sets:
                dkgp.GPRegressor().fit(X, y)
        seconds = time.perf_counter() - began
        shares.append(sum(spent[-fits:]) / seconds)
        report.row(data="gaussian", model="default", rows=rows, fit_seconds=seconds / fits, check_share=shares[-1])
    report.target("the check takes under a tenth of a fit", max(shares) < 0.1)


def _named(options: dict[str, Any]) -> str:
    return ", ".join(map(str, options.values())) or "default"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1000, help="the first seed; the check was developed on 0 to 999")
    parser.add_argument("--times", type=int, default=1, help="multiplies the numbers of fits")
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    report = Report("self_check", options.write)
    warnings.simplefilter("ignore")
    false_alarms(report, options.seed, options.times)
    diagnoses(report, options.seed, options.times)
    costs(report)
    report.finish()


if __name__ == "__main__":
    main()
