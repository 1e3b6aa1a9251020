"""The plot of Sobol indices."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import dkgp

pytestmark = pytest.mark.usefixtures("figures")

NAMES = ["$a_{$", "_flow", "heat"]
VALUES = {
    "first_order": [0.1, 0.5, 0.0],
    "first_order_std": [0.01, 0.02, 0.05],
    "total": [0.2, 0.9, 0.3],
    "total_std": [0.03, 0.1, 0.04],
}


@pytest.mark.parametrize("table", [pd.DataFrame(VALUES, NAMES), pl.DataFrame({"column": NAMES} | VALUES)])
def test_the_bars_are_the_indices_with_the_largest_first_and_names_stay_text(table):
    ax = dkgp.plot.sensitivity(table)
    ax.figure.canvas.draw()
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["_flow", "heat", "$a_{$"]
    assert ax.yaxis_inverted()
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], [0.5, 0, 0.1, 0.9, 0.3, 0.2])
    ends = [segment[:, 0] for lines in ax.collections for segment in lines.get_segments()]
    np.testing.assert_allclose(ends, [[0.46, 0.54], [0, 0.1], [0.08, 0.12], [0.7, 1], [0.22, 0.38], [0.14, 0.26]])
    assert [text.get_text()[:5] for text in ax.get_legend().get_texts()] == ["first", "total"]


def test_many_columns_are_cut_short_on_the_callers_axes():
    import matplotlib.pyplot as plt

    ax = plt.subplots()[1]
    assert dkgp.plot.sensitivity(pd.concat([pd.DataFrame(VALUES, NAMES)] * 10), ax=ax) is ax
    assert len(ax.patches) == 50
    assert "5 smaller columns" in ax.get_xlabel()


@pytest.mark.parametrize("table", [dkgp.GPRegressor(), pd.DataFrame(VALUES)[:0], pd.DataFrame(VALUES)[["total"]]])
def test_anything_else_is_refused(table):
    with pytest.raises(TypeError, match=r"table must be a result of dkgp\.sensitivity"):
        dkgp.plot.sensitivity(table)
