"""`dkgp.read_csv` beside `pandas.read_csv`, on made-up files: `python benchmarks/csv_files.py [--write]`.

pandas is told each file's layout, and dkgp finds it. Times are the least of five runs. Both use several threads, so
the ratio of their processor times is given too.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import Report

import dkgp

ROWS, RUNS = 200_000, 5
MOST_RATIO, MOST_GROWTH = 5, 12


def files(rows):
    """Each file's name and text, and the options that pandas needs to read it."""
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.normal(size=(rows, 10)), columns=list("abcdefghij"))
    short, write = numbers.round(4), partial(pd.DataFrame.to_csv, index=False)
    european = {"sep": ";", "decimal": ","}
    yield "17 digits", write(numbers), {}
    yield "4 decimals", write(short), {}
    yield "whole numbers", write((1000 * numbers).astype(int)), {}
    yield "semicolons and decimal commas", write(short, **european), european
    yield "a title line", "Readings of the spring trial\n" + write(short), {"skiprows": 1}
    yield "5% of cells NA", write(short.mask(rng.random(short.shape) < 0.05), na_rep="NA"), {}
    yield "also a column of labels", write(short.assign(site=rng.choice(["Zürich", "Bern", "Basel"], rows))), {}
    times = pd.date_range("2020-01-01", periods=rows, freq="min")
    yield "also a column of times", write(short.assign(time=times)), {"parse_dates": ["time"]}


def seconds(*calls):
    """The least elapsed times of the calls, and their least processor times. They take turns."""
    times = np.zeros((RUNS, len(calls), 2))
    for run, i in np.ndindex(times.shape[:2]):
        start = np.array([time.perf_counter(), time.process_time()])
        calls[i]()
        times[run, i] = np.array([time.perf_counter(), time.process_time()]) - start
    return times.min(0).T.tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="keep the results in results/")
    report = Report("csv_files", parser.parse_args().write)
    report.content["packages"] = {"pandas": pd.__version__}
    with tempfile.TemporaryDirectory() as folder:
        large, small = Path(folder, "large.csv"), Path(folder, "small.csv")
        for (name, content, options), (_, tenth, _) in zip(files(ROWS), files(ROWS // 10), strict=True):
            large.write_text(content, "utf-8")
            small.write_text(tenth, "utf-8")
            peer = partial(pd.read_csv, large, **options)
            pd.testing.assert_frame_equal(dkgp.read_csv(large), peer(), check_dtype=False)
            (ours, theirs, less), work = seconds(partial(dkgp.read_csv, large), peer, partial(dkgp.read_csv, small))
            ratios = {"ratio": ours / theirs, "processor_ratio": work[0] / work[1], "growth": ours / less}
            report.row(file=name, seconds=ours, pandas_seconds=theirs, **ratios)
            report.target(f"at most {MOST_RATIO} times pandas' time", ours <= MOST_RATIO * theirs)
            report.target(f"ten times the text takes at most {MOST_GROWTH} times as long", ours <= MOST_GROWTH * less)
    report.finish()


if __name__ == "__main__":
    main()
