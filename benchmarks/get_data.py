"""Turn clones of the two data repositories named in the README into the files that the benchmarks read."""

import argparse
from pathlib import Path

import numpy as np

FOLDERS = {
    "yacht": "yacht",
    "boston": "bostonHousing",
    "energy": "energy",
    "concrete": "concrete",
    "wine": "wine-quality-red",
    "kin8nm": "kin8nm",
    "power": "power-plant",
    "protein": "protein-tertiary-structure",
}


def convert(folder: Path, target: Path) -> None:
    """Write one data set, with its test masks."""
    table = np.loadtxt(folder / "data.txt")
    features, response = (np.loadtxt(folder / f"index_{part}.txt").astype(int) for part in ("features", "target"))
    masks = np.zeros((len(list(folder.glob("index_test_*.txt"))), len(table)), dtype=bool)
    for split, mask in enumerate(masks):
        mask[np.loadtxt(folder / f"index_test_{split}.txt").astype(int)] = True
    target.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(target, X=table[:, features], y=table[:, response], test_mask=masks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path)
    parser.add_argument("second_clone", type=Path)
    parser.add_argument("destination", type=Path, help="the folder that DKGP_DATA will name")
    options = parser.parse_args()
    for name, source in FOLDERS.items():
        convert(options.clone / "UCI_Datasets" / source / "data", options.destination / "uci" / f"{name}.npz")
    for name in "pol", "elevators", "kin40k":
        table, masks = (
            np.loadtxt(options.second_clone / "uci_datasets" / name / f"{part}.csv.gz", delimiter=",")
            for part in ("data", "test_mask")
        )
        np.savez_compressed(
            options.destination / "uci" / f"{name}.npz", X=table[:, :-1], y=table[:, -1], test_mask=masks.T > 0
        )
