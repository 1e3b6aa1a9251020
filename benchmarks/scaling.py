"""Time, memory and accuracy on made-up rows of 8 columns: a million by default, or the iterative solver."""

import argparse
import time
import warnings
from typing import Any

import numpy as np
from common import Report, Worker, resident_bytes


def problem(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, the function, and the function with noise of standard deviation 0.1."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(rows, 8))
    f = np.sin(4 * x[:, 0] + 2 * x[:, 1]) + np.cos(3 * x[:, 2]) * x[:, 3] + (x[:, 4] - x[:, 5]) ** 2 + x[:, 6] * x[:, 7]
    return x, f, f + 0.1 * rng.normal(size=rows)


def fit(rows: int, options: dict[str, Any]) -> dict[str, float]:
    from dkgp import GPRegressor  # before the clock starts

    (x, _, y), (query, truth, _) = problem(rows, 0), problem(2000, 1)
    began = time.perf_counter()
    model = GPRegressor(**options).fit(x, y)
    seconds, error = time.perf_counter() - began, np.sqrt(np.mean((model.predict(query) - truth) ** 2))
    reported = {
        key: model.diagnostics_[key] for key in ("n_inducing", "iterations", "residual") if key in model.diagnostics_
    }
    return {"seconds": seconds, "gigabytes": resident_bytes("VmHWM") / 1e9, "rmse": error, **reported}


def against_cholesky(rows: int) -> dict[str, float]:
    from dkgp import GPRegressor  # before the clock starts

    warnings.simplefilter("error")
    (x, _, y), query = problem(rows, 0), problem(200, 1)[0]
    first = GPRegressor().fit(x[:1000], y[:1000])
    same = {"kernel": first.kernel_, "noise_variance": first.noise_variance_, "optimize": False}
    got, expected = (
        GPRegressor(inference=name, **same).fit(x, y).posterior_(query, latent=True) for name in ("iterative", "exact")
    )
    return {
        "mean_gap": (got.mean - expected.mean).abs().max().item() / y.std(),
        "variance_gap": (got.variance / expected.variance - 1).abs().max().item(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterative", action="store_true")
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    report = Report("iterative" if options.iterative else "million", options.write)

    def measure(function: Any, rows: int, *more: Any) -> dict[str, float]:
        with Worker() as worker:
            result = worker(function, rows, *more)
        report.row(rows=rows, **result)
        return result

    if options.iterative:
        gaps = measure(against_cholesky, 5000)
        report.target(
            "means within 1e-3 and variances within 5%", gaps["mean_gap"] < 1e-3 and gaps["variance_gap"] < 0.05
        )
        report.target("under 3 GB", measure(fit, 50_000, {"inference": "iterative", "max_iter": 5})["gigabytes"] < 3)
    else:
        tenth, whole = measure(fit, 100_000, {}), measure(fit, 1_000_000, {})
        report.target("under 5 minutes and 4 GB", whole["seconds"] < 300 and whole["gigabytes"] < 4)
        report.target("more accurate than a tenth of the rows", whole["rmse"] < tenth["rmse"])
        ratio = whole["seconds"] / tenth["seconds"]
        report.target(f"ten times the rows take {ratio:.1f} times as long; at most 12", ratio <= 12)
    report.finish()


if __name__ == "__main__":
    main()
