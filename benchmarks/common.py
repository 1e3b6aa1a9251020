"""What the benchmarks share: the data, workers in their own processes, and the report."""

import json
import multiprocessing
import os
import platform
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

RESULTS = Path(__file__).parent / "results"
# Lets a worker's idle threads stop spinning before the other side is timed.
PAUSE_SECONDS = 0.3


class Split(NamedTuple):
    """One train-test split, in the data's own units."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def data_file(name: str) -> Path:
    """A file under the folder that `DKGP_DATA` names, in its subfolder or at the top."""
    folder = Path(os.environ.get("DKGP_DATA", ""))
    path = next((p for p in (folder / name, folder / Path(name).name) if p.is_file()), None)
    return path or sys.exit(f"Set DKGP_DATA to a folder that holds {name}. See benchmarks/README.md.")


def splits(name: str) -> list[Split]:
    """All splits of a table."""
    with np.load(data_file(f"uci/{name}.npz")) as data:
        x, y, masks = data["X"].astype(float), data["y"].astype(float), data["test_mask"].astype(bool)
    return [Split(x[~test], y[~test], x[test], y[test]) for test in masks]


class Worker:
    """A fresh process. Each side gets one, because importing BoTorch changes GPyTorch's solver."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))

    def __call__(self, function: Any, *arguments: Any) -> Any:
        result = self._pool.submit(function, *arguments).result()
        time.sleep(PAUSE_SECONDS)
        return result

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()


def scores(y: np.ndarray, mean: np.ndarray, std: np.ndarray) -> dict[str, float]:
    """The mean log density, the RMSE and the share inside the 95% interval, for Gaussian predictions."""
    z = (y - mean) / std
    return {
        "ll": float(np.mean(-(z**2) / 2 - np.log(std) - np.log(2 * np.pi) / 2)),
        "rmse": float(np.sqrt(np.mean((y - mean) ** 2))),
        "coverage": float(np.mean(np.abs(z) < 1.959964)),
    }


def resident_bytes(label: str) -> int:
    """This process's present (`VmRSS`) or peak (`VmHWM`) resident memory. It needs Linux."""
    return 1024 * int(re.findall(rf"{label}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def standard_error(values: Any) -> float:
    """That of the mean of the values."""
    return float(np.std(values, ddof=1) / np.sqrt(len(values))) if len(values) > 1 else 0.0


class Report:
    """Prints rows as they come, keeps them in `results/NAME.json`, and remembers missed targets."""

    def __init__(self, name: str, write: bool) -> None:
        self.path, self.missed = RESULTS / f"{name}.json" if write else None, False
        packages = {package: version(package) for package in ("torch", "gpytorch", "botorch", "scikit-learn")}
        machine = {"cores": os.cpu_count(), "architecture": platform.machine()}
        self.content: dict[str, Any] = {"machine": machine, "packages": packages, "rows": []}

    def row(self, **values: Any) -> None:
        """Record one line of results."""
        values = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in values.items()}
        print("  ".join(f"{key}={value}" for key, value in values.items()), flush=True)
        self.content["rows"].append(values)
        if self.path is not None:
            self.path.parent.mkdir(exist_ok=True)
            self.path.write_text(json.dumps(self.content, indent=1) + "\n")

    def target(self, text: str, met: Any) -> None:
        """Say whether a target was met."""
        print(f"    {'met' if met else 'MISSED'}: {text}", flush=True)
        self.missed |= not met

    def finish(self) -> None:
        """Exit with status 1 if a target was missed."""
        sys.exit(int(self.missed))
