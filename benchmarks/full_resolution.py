"""A million rows with detail at every scale: a series, a map, and a function of eight columns."""

import argparse
import time

import numpy as np
from common import Report, Worker, resident_bytes
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

LENGTHSCALE, NOISE, TESTED, WINDOW = 10.0, 0.1, 500, 400


def matern(r: np.ndarray) -> np.ndarray:
    return (1 + np.sqrt(3) * r / LENGTHSCALE) * np.exp(-np.sqrt(3) * r / LENGTHSCALE)


def draw(columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """A grid of a million points, an exact draw on it by circulant embedding, that with noise, and the test rows."""
    rng, side = np.random.default_rng(0), round(1e6 ** (1 / columns))
    lags = np.abs(np.fft.fftfreq(side + 200, 1 / (side + 200)))
    spectrum = np.fft.fftn(matern(np.sqrt(sum(np.meshgrid(*[lags**2] * columns, sparse=True))))).real.clip(0)
    field = np.fft.ifftn(np.sqrt(spectrum) * np.fft.fftn(rng.normal(size=spectrum.shape))).real
    f, x = field[(slice(side),) * columns].ravel(), np.indices((side,) * columns).reshape(columns, -1).T.astype(float)
    return x, f, f + NOISE * rng.normal(size=len(f)), rng.permutation(len(f)) < TESTED


def field(columns: int) -> dict[str, float]:
    """The default fit, beside the exact GP with the true hyperparameters on each test row's nearest 400."""
    from dkgp import GPRegressor  # before the clock starts

    x, f, y, test = draw(columns)
    began = time.perf_counter()
    model = GPRegressor().fit(x[~test], y[~test])
    seconds, error = time.perf_counter() - began, np.sqrt(np.mean((model.predict(x[test]) - f[test]) ** 2))
    gigabytes, windows = resident_bytes("VmHWM") / 1e9, []
    known, values = x[~test], y[~test]
    for point, near in zip(x[test], KDTree(known).query(x[test], WINDOW)[1], strict=True):
        covariance = matern(cdist(known[near], known[near])) + NOISE**2 * np.eye(WINDOW)
        windows.append(matern(cdist([point], known[near]))[0] @ np.linalg.solve(covariance, values[near]))
    exact = np.sqrt(np.mean((np.array(windows) - f[test]) ** 2))
    return {"seconds": seconds, "gigabytes": gigabytes, "rmse": error, "ratio": error / exact}


def function(rows: int) -> dict[str, float]:
    """The default fit to 3 sin(3x₁) sin(3x₂) sin(3x₃) sin(3x₄) + cos(4x₅x₆) + x₇, with noise of 0.3."""
    from dkgp import GPRegressor  # before the clock starts

    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, size=(4000 + rows, 8))
    f = 3 * np.sin(3 * x[:, :4]).prod(1) + np.cos(4 * x[:, 4] * x[:, 5]) + x[:, 6]
    y, began = f + 0.3 * np.random.default_rng(1).normal(size=len(f)), time.perf_counter()
    model = GPRegressor().fit(x[4000:], y[4000:])
    seconds, (mean, std) = time.perf_counter() - began, model.predict(x[:4000], return_std=True)
    error, coverage = np.sqrt(np.mean((mean - f[:4000]) ** 2)), np.mean(np.abs(mean - y[:4000]) < 1.959964 * std)
    return {"seconds": seconds, "gigabytes": resident_bytes("VmHWM") / 1e9, "rmse": error, "coverage": float(coverage)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    report = Report("full_resolution", parser.parse_args().write)
    for name, columns in {"series": 1, "map": 2}.items():
        with Worker() as worker:
            report.row(data=name, rows=1_000_000, **(found := worker(field, columns)))
        report.target("under 2 minutes and 3 GB", found["seconds"] < 120 and found["gigabytes"] < 3)
        report.target("within 10% of exact local windows", found["ratio"] <= 1.1)
    errors = []
    for rows in 100_000, 1_000_000:
        with Worker() as worker:
            errors.append((found := worker(function, rows))["rmse"])
        report.row(data="eight columns", rows=rows, ratio=errors[-1] / errors[0], **found)
        report.target("coverage of 93 to 97%", 0.93 <= found["coverage"] <= 0.97)
    report.target("ten times the rows leave at most 75% of the error", errors[1] <= 0.75 * errors[0])
    report.finish()


if __name__ == "__main__":
    main()
