"""Intervals from 5 to 50 rows: the default, the point estimate, and a long Metropolis run under the same priors."""

import argparse
import time
import warnings

import numpy as np
from common import Report, splits
from scipy.special import logsumexp, ndtr

import dkgp

SIZES, TEST_ROWS = (5, 10, 20, 50), 200
# The noise's standard deviation as a share of the function's. Seeds take these in turn.
NOISES = 0.02, 0.1, 0.3
CHAINS, STEPS, THINNING = 8, 3000, 60
TABLES = "yacht", "boston", "energy", "concrete", "wine"


def branin(x):
    a, b = 15 * x[:, 0] - 5, 15 * x[:, 1]
    return (b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6) ** 2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a)


def ishigami(x):
    a, b, c = (2 * np.pi * x - np.pi).T
    return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)


def friedman(x):
    return 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]


def borehole(x):
    low, high = np.array(
        [[0.05, 100, 63070, 990, 63.1, 700, 1120, 9855], [0.15, 5e4, 115600, 1110, 116, 820, 1680, 12045]]
    )
    rw, r, tu, hu, tl, hl, length, kw = (low + x * (high - low)).T
    log = np.log(r / rw)
    return 2 * np.pi * tu * (hu - hl) / (log * (1 + 2 * length * tu / (log * rw**2 * kw) + tu / tl))


# Each function's number of columns, on the unit cube.
FUNCTIONS = {
    "Forrester": (1, lambda x: (6 * x[:, 0] - 2) ** 2 * np.sin(12 * x[:, 0] - 4)),
    "sine": (1, lambda x: np.sin(7 * x[:, 0])),
    "kink": (1, lambda x: np.abs(x[:, 0] - 0.4)),
    "Branin": (2, branin),
    "bump": (2, lambda x: np.exp(-8 * ((x - 0.4) ** 2).sum(1))),
    "Ishigami": (3, ishigami),
    "waves": (3, lambda x: np.sin(5 * x).sum(1)),
    "plane": (4, lambda x: x @ [3.0, -2.0, 1.0, 0.5]),
    "Friedman": (5, friedman),
    "bowl": (6, lambda x: ((x - 0.3) ** 2).sum(1)),
    "two of seven": (7, lambda x: np.sin(4 * x[:, 0]) * x[:, 1]),
    "borehole": (8, borehole),
}


def matern(a, b, logs):
    """Matérn-5/2 `(k, n, m)` under k rows of log lengthscales and a log variance, plus the constant's prior."""
    r = np.sqrt(5 * np.einsum("nmd,kd->knm", (a[:, None] - b) ** 2, np.exp(-2 * logs[:, :-1]), optimize=True))
    return np.exp(logs[:, -1, None, None]) * (1 + r + r * r / 3) * np.exp(-r) + 4


def metropolis(x, y, x_test, y_test, rng):
    """The test rows' log densities and cdf values, by random-walk Metropolis in NumPy alone."""
    (n, d), unit = x.shape, y.std()
    x, x_test = ((one - x.mean(0)) / x.std(0) for one in (x, x_test))
    y, y_test = ((one - y.mean()) / unit for one in (y, y_test))
    center, width = np.array([*[np.log(d) / 2] * d, 0, np.log(0.1)]), np.array([*[1.7] * d, 2.5, 3])

    def covariance(logs):
        return matern(x, x, logs[:, :-1]) + (np.exp(logs[:, -1]) + 1e-10 * np.exp(logs[:, -2]))[:, None, None] * np.eye(
            n
        )

    def log_density(logs):
        matrix = covariance(logs)
        fit = np.linalg.solve(matrix, y) @ y + np.linalg.slogdet(matrix)[1]
        return -(fit + (((logs - center) / width) ** 2).sum(1)) / 2

    path = [center + 0.5 * rng.normal(size=(CHAINS, d + 2))]
    density, root = log_density(path[0]), 0.5 * np.eye(d + 2)
    for step in range(1, STEPS + 1):
        if step % 200 == 0 and step <= STEPS // 3:
            root = np.linalg.cholesky(np.cov(np.concatenate(path[step // 2 :]).T))
        proposed = path[-1] + 2.2 / np.sqrt(d + 2) * rng.normal(size=(CHAINS, d + 2)) @ root.T
        accept = np.log(rng.random(CHAINS)) < (new := log_density(proposed)) - density
        path.append(np.where(accept[:, None], proposed, path[-1]))
        density = np.where(accept, new, density)
    draws = np.concatenate(path[STEPS // 3 :: THINNING])
    weights = np.linalg.solve(covariance(draws), between := matern(x, x_test, draws[:, :-1]))
    std = np.sqrt(4 + np.exp(draws[:, -2:]).sum(1)[:, None] - (weights * between).sum(1))
    z = (y_test - y @ weights) / std
    return logsumexp(-(z**2) / 2 - np.log(unit * std * np.sqrt(2 * np.pi) * len(draws)), 0), ndtr(z).mean(0)


def ours(x, y, x_test, y_test, **options):
    """The same from dkgp, and the fit's seconds."""
    began = time.perf_counter()
    model = dkgp.GPRegressor(**options).fit(x, y)
    seconds, dist = time.perf_counter() - began, model.predict_dist(x_test)
    return dist.log_prob(y_test), dist.cdf(y_test), seconds


def summary(runs):
    """The mean log density and the coverage of the 95% intervals."""
    return np.mean([run[0] for run in runs]), np.mean([np.abs(run[1] - 0.5) < 0.475 for run in runs])


def problem(index, rows, seed):
    columns, function = list(FUNCTIONS.values())[index]
    rng = np.random.default_rng([index, rows, seed])
    x = rng.uniform(size=(rows + TEST_ROWS, columns))
    f = function(x)
    y = f / f.std() + NOISES[seed % len(NOISES)] * rng.normal(size=len(f))
    return x[:rows], y[:rows], x[rows:], y[rows:]


def functions(report, seeds, long_seeds):
    for rows in SIZES:
        cases = [problem(i, rows, seed) for seed in range(seeds) for i in range(len(FUNCTIONS))]
        default, point = [ours(*case) for case in cases], [ours(*case, hyperparameters="point") for case in cases]
        long = [metropolis(*case, np.random.default_rng(0)) for case in cases[: long_seeds * len(FUNCTIONS)]]
        (ll, coverage), (point_ll, point_coverage) = summary(default), summary(point)
        gap, slowest = summary(default[: len(long)])[0] - summary(long)[0], np.quantile([r[2] for r in default], 0.99)
        report.row(
            data="12 functions",
            rows=rows,
            coverage=coverage,
            point_coverage=point_coverage,
            ll=ll,
            point_ll=point_ll,
            less_long_run=gap,
            seconds=np.median([run[2] for run in default]),
        )
        report.target("95% intervals cover 92 to 98%", 0.92 <= coverage <= 0.98)
        report.target(
            "LL better than the point estimate's, and within 0.1 of the long run's", ll > point_ll and gap > -0.1
        )
        report.target(f"99% of fits take at most {slowest:.2f} s; under 0.5", slowest < 0.5)


def tables(report, seeds):
    for rows in 10, 20:
        default, point = [], []
        for name in TABLES:
            for seed, split in enumerate(splits(name)[:seeds]):
                some = np.random.default_rng(seed).permutation(len(split.y_train))[: rows + TEST_ROWS]
                x, y = split.x_train[some], split.y_train[some]
                case = x[:rows], y[:rows], x[rows:], y[rows:]
                default.append(ours(*case))
                point.append(ours(*case, hyperparameters="point"))
            print(f"    {name}: coverage {summary(default[-seeds:])[1]:.3f}")
        (ll, coverage), (point_ll, point_coverage) = summary(default), summary(point)
        report.row(
            data="5 UCI sets",
            rows=rows,
            coverage=coverage,
            point_coverage=point_coverage,
            ll=ll,
            point_ll=point_ll,
            seconds=np.median([run[2] for run in default]),
        )
        report.target("95% intervals cover at least 90%", coverage >= 0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=15, help="for each function and size; at most 20")
    parser.add_argument("--long-seeds", type=int, default=3, help="how many of them get the long run too")
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    warnings.simplefilter("ignore", dkgp.exceptions.AccuracyWarning)
    report = Report("few_rows", options.write)
    ours(*problem(0, 10, 0))
    functions(report, options.seeds, options.long_seeds)
    tables(report, options.seeds)
    report.finish()


if __name__ == "__main__":
    main()
