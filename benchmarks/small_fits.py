"""The default fit to few rows under other likelihoods than the Gaussian, beside SVGP (`inference="variational"`)."""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from common import Report, Split, splits, standard_error
from sklearn import datasets

import dkgp

ROWS, TEST_ROWS = 1000, 2000


def split(x: np.ndarray, y: np.ndarray, rows: int) -> Split:
    order = np.random.default_rng(7).permutation(len(y))
    train, test = order[:rows], order[rows : rows + TEST_ROWS]
    return Split(x[train], y[train], x[test], y[test])


def two_classes() -> Iterator[tuple[str, Split]]:
    """Tables cut at their median target, digits, and made-up sets."""
    for name in "wine", "elevators", "bike":
        x, y = splits(name)[0][:2]
        yield name, split(x, y > np.median(y), ROWS)
    x, y = datasets.load_digits(return_X_y=True)
    yield "digits under 5", split(x, y < 5, ROWS)
    total = ROWS + TEST_ROWS
    yield "circles", split(*datasets.make_circles(total, noise=0.2, factor=0.5, random_state=7), ROWS)
    yield "clusters", split(*datasets.make_classification(total, 10, n_informative=4, random_state=7), ROWS)


def others() -> Iterator[tuple[str, Split, str | None]]:
    """Made-up counts, outliers, varying noise and classes, each with its regressor's likelihood."""
    rng = np.random.default_rng(7)
    x = rng.uniform(-2, 2, (3000, 3))
    f, noise = np.sin(2 * x[:, 0]) + 0.3 * x[:, 1], rng.normal(size=len(x))
    counts = rng.poisson(np.exp(1 + f))
    yield "counts", split(x, counts, 800), "poisson"
    yield "counts", split(x, counts, 100), "poisson"
    yield "two classes", split(x, f + 0.5 * noise > 0, 100), None
    yield "three classes", split(x, np.digitize(f + 0.5 * noise, [-0.5, 0.5]), 500), None
    yield "outliers", split(x, f + 0.1 * rng.standard_t(2, len(x)), 300), "student_t"
    yield "varying noise", split(x, f + 0.2 * np.exp(0.7 * x[:, 0]) * noise, 200), "heteroscedastic"


def run(data: Split, likelihood: str | None, inference: str) -> tuple[float, np.ndarray]:
    """The seconds that a fit took, and the log loss of each test row."""
    model: Any = dkgp.GPClassifier() if likelihood is None else dkgp.GPRegressor(likelihood=likelihood)
    began = time.perf_counter()
    model.set_params(inference=inference, verbose=False).fit(data.x_train, data.y_train)
    seconds = time.perf_counter() - began
    if likelihood is None:
        return seconds, -np.log(model.predict_proba(data.x_test)[data.y_test[:, None] == model.classes_])
    return seconds, -model.predict_dist(data.x_test).log_prob(data.y_test)


def compare(report: Report, name: str, data: Split, likelihood: str | None) -> tuple[float, float, np.ndarray]:
    """Record both sides. Return the default's seconds, its speed-up, and its excess log loss on each test row."""
    (seconds, losses), (slower, theirs) = (run(data, likelihood, one) for one in ("auto", "variational"))
    times = {"seconds": seconds, "svgp_seconds": slower, "speedup": slower / seconds}
    report.row(set=name, rows=len(data.y_train), **times, log_loss=losses.mean(), svgp_log_loss=theirs.mean())
    return seconds, slower / seconds, losses - theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    report = Report("small_fits", parser.parse_args().write)
    for inference in "auto", "variational":  # the first fit pays for imports
        run(split(*datasets.make_moons(60, random_state=0), 30), None, inference)
    gaps = []
    for name, data in two_classes():
        _, speedup, excess = compare(report, name, data, None)
        report.target(f"{speedup:.1f} times faster; at least 3", speedup >= 3)
        text = f"log loss less SVGP's is {excess.mean():+.4f} ± {standard_error(excess):.4f}"
        report.target(f"{text}; at most two standard errors above 0", excess.mean() <= 2 * standard_error(excess))
        gaps.append(excess.mean())
    report.target(f"over these sets, log loss less SVGP's is {np.mean(gaps):+.4f}; at most 0", np.mean(gaps) <= 0)
    for name, data, likelihood in others():
        seconds, limit = compare(report, name, data, likelihood)[0], 0.5 if len(data.y_train) <= 100 else 5.0
        report.target(f"{seconds:.2f} s; under {limit:g}", seconds < limit)
    report.finish()


if __name__ == "__main__":
    main()
