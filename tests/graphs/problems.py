"""A small graph that the tests share."""

import numpy as np

import dkgp


def communities(nodes=120, classes=3):
    """A graph whose edges mostly stay within a class, with features that alone say little. Also the nodes' classes."""
    rng, labels = np.random.default_rng(0), np.arange(nodes) % classes
    starts, ends = rng.integers(nodes, size=(2, 4 * nodes))
    ends += (labels[starts] - labels[ends]) * (rng.random(len(ends)) < 0.9)
    features = np.eye(classes, 6)[labels] + rng.normal(size=(nodes, 6))
    return dkgp.Graph(np.column_stack([starts, ends]), features), labels
