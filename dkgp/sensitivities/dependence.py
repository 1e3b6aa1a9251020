"""The check that rows whose columns are taken as independent are not far from it."""

import numpy as np
from scipy import stats

from dkgp._checks import listing
from dkgp._warnings import warn
from dkgp.exceptions import DataWarning

# A column is dependent if the others explain this share of its ranks' variance, which chance would this rarely do.
_STRONG, _CHANCE = 0.3, 1e-3
_MOST_ROWS, _MOST_LEVELS, _MOST_FEATURES = 2000, 8, 256


def warn_if_dependent(names: list[str], codes: list[np.ndarray], are_labels: list[bool]) -> None:
    """Warn of the columns that a linear regression on the others' ranks and levels largely explains.

    Args:
        names: The columns' names.
        codes: For each column, its values as whole numbers in the same order.
        are_labels: Which columns are categories.
    """
    rows = np.random.default_rng(0).permutation(len(codes[0]))[:_MOST_ROWS]
    each = [_features(code[rows], is_label) for code, is_label in zip(codes, are_labels, strict=True)]
    owners = np.repeat(np.arange(len(each)), [one.shape[1] for one in each])[:_MOST_FEATURES]
    features = np.concatenate(each, 1)[:, :_MOST_FEATURES]
    if len(set(owners)) < 2:
        return
    correlation, shares = np.corrcoef(features.T), {}
    for owner in np.unique(owners):
        own, others = owners == owner, owners != owner
        if (freedom := len(rows) - 1 - others.sum()) < 1:
            continue
        between = correlation[others][:, own]
        solved = np.linalg.solve(correlation[others][:, others] + 1e-9 * np.eye(others.sum()), between)
        explained = min(1.0, (between * solved).sum(0).max())
        adjusted = 1 - (1 - explained) * (len(rows) - 1) / freedom
        if adjusted > _STRONG and stats.beta.sf(explained, others.sum() / 2, freedom / 2) < _CHANCE / len(owners):
            shares[names[owner]] = adjusted
    if shares:
        warn(
            f"The columns of inputs are taken as independent, but the others explain up to {max(shares.values()):.0%} "
            f"of {listing(list(shares))}. So the indices describe combinations of values that the rows do not have. "
            "Drop or merge dependent columns and fit again, or pass a dict of the ranges that you mean.",
            DataWarning,
        )


def _features(code: np.ndarray, is_label: bool) -> np.ndarray:
    """Return a column's ranks, or indicators of its commonest levels but one. A constant column has none."""
    levels, counts = np.unique(code, return_counts=True)
    if is_label or len(levels) == 1:
        return (code[:, None] == levels[np.argsort(-counts, kind="stable")][:-1][:_MOST_LEVELS]).astype(float)
    return stats.rankdata(code)[:, None]
