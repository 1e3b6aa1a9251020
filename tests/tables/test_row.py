"""The encoding of one row cell by cell, against the encoder's own."""

import datetime as dt
import itertools
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from dkgp.exceptions import DataWarning
from dkgp.tables import Encoder
from dkgp.tables.images import read_inputs
from dkgp.tables.row import encode_row

TRAINING = {"a": [0.5, 1.5, 2.5], "kind": ["p", "1", "True"], "b": [1.0, None, 4.0]}
CELLS = [
    *(0.1, 1e-7, 1e22, 1, 1.0, -3, True, 2**53 + 1, np.float32(0.1), np.nan, np.inf, None, Decimal("1.5"), 1j),
    *("p", " p", "P", "1", "1.5", "new", "", b"p", dt.datetime(2020, 1, 1), dt.timedelta(1)),
]


def encoder_of(data):
    return Encoder.fit(read_inputs(data), np.ones(len(data)))


NAMED, NUMBERS = encoder_of(pd.DataFrame(TRAINING)), encoder_of(np.eye(3))
UNNAMED = encoder_of(pd.DataFrame(TRAINING).to_numpy())


def is_quick(encoder, data):
    """Whether the row is encoded cell by cell. If so, the encoder must give the same, with no warning or error."""
    if (row := encode_row(encoder, data)) is not None:
        with warnings.catch_warnings(action="error"):
            np.testing.assert_array_equal(row, encoder.transform(read_inputs(data), "Model").numpy(), strict=True)
    return row is not None


@pytest.mark.parametrize("name", [*TRAINING, "unused"])
def test_any_cell_in_any_column_is_encoded_alike_or_declined(name):
    quick = 0
    for cell in CELLS:
        row = {"a": 2.0, "kind": "p", "b": 3} | {name: cell}
        frame = pd.DataFrame([row])
        frames = frame, frame.astype(object), frame.astype({name: "category"}), pl.DataFrame([row])
        quick += sum(is_quick(*pair) for pair in itertools.product([NAMED, UNNAMED], frames))
        quick += is_quick(UNNAMED, [list(row.values())]) + is_quick(UNNAMED, frame.to_numpy())
    assert quick >= 20


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
def test_dates(library, zone):
    frame = pd.DataFrame({"when": pd.date_range("2020-03-28 07:11:13.25", periods=4, tz=zone), "a": 1.0})
    encoder = encoder_of(frame)
    assert all(is_quick(encoder, library(row)) for row in (frame[:1], frame[3:], frame[3:][["a", "when"]]))
    other = frame.assign(when=frame["when"].dt.tz_localize(None if zone else "UTC"))
    assert not is_quick(encoder, library(other[:1]))
    assert is_quick(encoder, library(pd.DataFrame({"when": [dt.date(2021, 2, 3)], "a": 1.0}))) == (zone is None)


def test_missing_labels_and_empty_columns():
    frame = pd.DataFrame({"kind": ["p", None, "q"], "blank": np.nan, "dose": pd.Categorical([0.5, 1.0, 0.5])})
    with pytest.warns(DataWarning, match="has no values"):
        encoder = encoder_of(frame)
    assert all(is_quick(encoder, frame[i : i + 1]) for i in range(3))


@pytest.mark.parametrize("library", [pd, pl])
def test_columns_are_matched_by_name(library):
    frame = library.DataFrame({"id": ["x"], "b": [None], "kind": ["True"], "a": [7]})
    assert is_quick(NAMED, frame)
    assert encode_row(NAMED, frame).tolist() == [[7, 0, 1, 0, 2.5, 1]]
    assert not is_quick(NAMED, frame[["a", "b", "id"]])


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, np.int64, np.uint8, bool, object])
def test_arrays_frames_and_tensors_of_numbers(dtype):
    row = np.array([[0.1, 2, 0]]).astype(dtype)
    assert all(is_quick(NUMBERS, data) for data in (row, row.tolist(), pd.DataFrame(row)))
    assert dtype is object or is_quick(NUMBERS, torch.from_numpy(row))


@pytest.mark.parametrize(
    "data",
    [
        np.ones(3),
        np.ones((2, 3)),
        np.ones((1, 4)),
        np.ones((1, 3, 1)),
        np.ones((1, 3), dtype="datetime64[ns]"),
        np.ma.masked_equal([[1.0, 2.0, 3.0]], 2),
        torch.ones(1, 3).to_sparse(),
        [[1.0, [2.0], 3.0]],
        pd.DataFrame(np.ones((1, 3)), columns=["a", "a", "b"]),
        pd.DataFrame(np.ones((1, 3), dtype="datetime64[ns]")),
        pd.DataFrame(np.ones((1, 3), dtype="timedelta64[ns]")),
    ],
)
def test_all_else_is_left_to_the_encoder(data):
    assert encode_row(NUMBERS, data) is None


def test_an_array_in_place_of_a_frame_is_left_to_be_warned_of():
    assert encode_row(NAMED, [[2.0, "p", 3.0]]) is None
