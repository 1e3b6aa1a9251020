"""Tables as people have them."""

import datetime as dt
import io
from contextlib import nullcontext
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dkgp import GPClassifier, GPRegressor, metrics
from dkgp._warnings import quietly
from dkgp.data import Dataset
from dkgp.exceptions import DataWarning, TooLargeError
from dkgp.tables import Encoder, read_table
from dkgp.tables.fields import Category
from dkgp.tables.targets import check_indexes, read_labels
from tests.problems import real_table

NAN = np.nan
APRIL_3, APRIL_25 = 18720.0, 18742.0  # of 2021, in days since 1970


def fitted(frame, rows=None):
    return GPRegressor(hyperparameters="point", max_iter=0).fit(frame, np.arange(rows or len(frame)))


def column(values, library=pd):
    return library.DataFrame({"c": values})


def read(frame):
    """The one column as the model reads it, with NaN where it was missing."""
    encoded = fitted(frame).encode(frame).numpy()
    assert encoded.shape[1] <= 2
    return np.where(encoded[:, 1:].any(1), NAN, encoded[:, 0])


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "2,25", "3"], [1.5, 2.25, 3]),
        (["1 200", "950", "1\u202f000\u202f000"], [1200, 950, 1e6]),
        (["1,200.5", "3,400", "-7"], [1200.5, 3400, -7]),
        (["1.200,5", "3.400", "−7"], [1200.5, 3400, -7]),
        (["1'200", "1,5e-3"], [1200, 0.0015]),
        ([" 1.5 ", "2E3", ".5", "0.125"], [1.5, 2000, 0.5, 0.125]),
        (["1", "n/a", "", "-", None, "#N/A", "3"], [1, NAN, NAN, NAN, NAN, NAN, 3]),
        (["2021.5", "2020.1"], [2021.5, 2020.1]),
        (["TRUE", "false"], [1, 0]),
        ([True, None, False], [1, NAN, 0]),
        ([Decimal("1.5"), None], [1.5, NAN]),
        (["03/04/2021", "25/04/2021"], [APRIL_3, APRIL_25]),
        (["04/03/2021", "04/25/2021", "NA"], [APRIL_3, APRIL_25, NAN]),
        (["3.4.2021 12:00", "25.04.2021 06:00:00"], [APRIL_3 + 0.5, APRIL_25 + 0.25]),
        (["4/3/2021 12:00 AM", "4/25/2021 6:00 PM"], [APRIL_3, APRIL_25 + 0.75]),
        (["2021-04-03", "2021/04/25"], [APRIL_3, APRIL_25]),
        (["12/31/68", "01/01/70", "04/25/21"], [-366, 0, APRIL_25]),
        (["20210403", "20210425"], [APRIL_3, APRIL_25]),
        (["3 Apr 2021", "April 25, 2021"], [APRIL_3, APRIL_25]),
        (["2021-04-03T14:00:00+02:00", "2021-04-25T00:00:00Z"], [APRIL_3 + 0.5, APRIL_25]),
        ([dt.date(2021, 4, 3), None], [APRIL_3, NAN]),
        ([dt.datetime(2021, 4, 3, 12), None], [APRIL_3 + 0.5, NAN]),
        ([dt.datetime(2021, 4, 3, 12, tzinfo=dt.UTC), None], [APRIL_3 + 0.5, NAN]),
        ([dt.timedelta(hours=36), None], [1.5, NAN]),
    ],
    ids=str,
)
def test_cells_are_read_rightly(library, cells, expected):
    np.testing.assert_array_equal(read(column(cells, library)), expected)


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        (pd.Series([1, None], dtype="Int64"), [1, NAN]),
        (pd.Series([True, None], dtype="boolean"), [1, NAN]),
        (pd.Series([1.5, None], dtype="float64[pyarrow]"), [1.5, NAN]),
        (pd.Series([1, "2,5", pd.NA], dtype=object), [1, 2.5, NAN]),
        (pd.Series(pd.period_range("2021-04-03", periods=2, freq="D")), [APRIL_3, APRIL_3 + 1]),
        (pd.Series(pd.to_datetime(["2021-04-03 14:00"] * 2).tz_localize("Europe/Berlin")), [APRIL_3 + 0.5] * 2),
        (pd.Series(pd.to_datetime(["2021-04-03", None]).as_unit("s")), [APRIL_3, NAN]),
    ],
)
def test_pandas_types(series, expected):
    np.testing.assert_array_equal(read(column(series)), expected)


@given(
    values=st.lists(st.integers(-(10**9), 10**9), min_size=2, max_size=6),
    marks=st.sampled_from([".,", ",.", ", ", ".'", ",\u00a0"]),
)
def test_numbers_in_any_locale(values, marks):
    cells = [f"{v / 100:,.2f}".translate(str.maketrans(".,", marks)) for v in values]
    np.testing.assert_array_equal(read(column(cells)), np.array(values) / 100)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["03/04/2021", "05/06/2021"], "ambiguous: '03/04/2021'"),
        (["12/31/39", "12/31/45", "12/31/51"], "'12/31/45' cannot be read"),
        (["1,200", "3,400"], "ambiguous: '1,200'"),
        (["25/04/2021", "04/25/2021"], "looks like numbers or dates"),
        (["1.5", "2,5", "3.5"], "'2,5' cannot be read"),
        ([*map(str, range(30)), "oops"], "'oops' cannot be read"),
        ([*map(str, range(30)), "<5"], "'<5' cannot be read"),
        ([f"{i} kg" for i in range(30)], "Remove units"),
        ([f"${i}.50" for i in range(30)], "Remove units"),
        ([f"{i},5 %" for i in range(30)], "Remove units"),
        ([f"12:{i:02}" for i in range(30)], "looks like numbers or dates"),
        ([f"{i}. März 2021" for i in range(1, 30)], "looks like numbers or dates"),
        ([f"sample-{i}" for i in range(60)], "60 different labels"),
        (["1", "inf"], "infinity"),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused_by_name(cells, message):
    with pytest.raises(ValueError, match=f"Column 'c' of X.*{message}"):
        fitted(column(cells))


@pytest.mark.parametrize(
    ("cells", "levels"),
    [
        ([" red", "red ", "blue", None], ["blue", "red", "(missing)"]),
        (["EU", "NA"], ["EU", "NA"]),
        (["A1", "B2", "dose 3"], ["A1", "B2", "dose 3"]),
        (["1", "2", "3+"] * 3, ["1", "2", "3+"]),
        (["01234", "98765"], ["01234", "98765"]),
        (pd.Categorical([10, 2, None]), ["10", "2", "(missing)"]),
        (pd.Categorical(["a", "b"], categories=["b", "z", "a"]), ["a", "b"]),
    ],
    ids=str,
)
def test_labels_become_levels(cells, levels):
    model = fitted(column(cells))
    assert model.encoded_columns_ == [f"c={level}" for level in levels]
    assert (model.encode(column(cells)).sum(1) == 1).all()


def test_an_unseen_level_is_equally_far_from_each_level():
    encoded = fitted(column(list("abc"))).encode(column(list("abcz")))
    np.testing.assert_allclose((encoded[:3] - encoded[3]).norm(dim=1), 2)


def test_new_rows_are_read_in_the_training_notation():
    assert fitted(column(["25/04/2021", "26/04/2021"])).encode(column(["03/04/2021"])).item() == APRIL_3
    assert fitted(column(["1,5", "2,5"])).encode(column(["1,200"])).item() == 1.2
    assert fitted(column(pd.to_datetime(["2020-01-01"]))).encode(column(["2021-04-03"])).item() == APRIL_3
    assert fitted(column(pd.Categorical([1, 2]))).encode(column([2.0])).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("training", "new", "message"),
    [
        ([1.0, 2.0], ["many"], "must hold numbers.*'many'"),
        (["12", "15"], ["1,200"], "is ambiguous"),
        (pd.to_datetime(["2021-01-01"]), [5.0], "must hold dates"),
        (pd.to_datetime(["2021-01-01"]), pd.to_datetime(["2021-01-01"], utc=True), "time zone"),
    ],
)
def test_new_rows_of_another_kind_are_refused(training, new, message):
    with pytest.raises((ValueError, TypeError), match=f"Column 'c' of X.*{message}"):
        fitted(column(training)).predict(column(new))


def test_guesses_are_announced():
    model = fitted(column([1.0, 3.0]))
    with pytest.warns(DataWarning, match="'c'.*never was in training"):
        assert model.encode(column([None])).item() == 2
    with pytest.warns(DataWarning, match="taken to be 'c'"):
        model.predict([[1.0]])
    with pytest.warns(DataWarning, match="'c' of X has no values"):
        assert fitted(column([NAN, NAN])).encode(column([7e9])).item() == 0


def test_repeated_column_names_are_refused():
    with pytest.raises(ValueError, match="several columns of one name"):
        fitted(pd.DataFrame(np.eye(2), columns=["a", "a"]))


def test_one_table_in_many_forms_gives_one_model():
    frame, y = real_table(rows=80)
    european = frame.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    forms = [
        pl.from_pandas(frame),
        pl.from_pandas(frame).with_columns(pl.col("site").cast(pl.Categorical), pl.col("day").cast(pl.Date)).lazy(),
        frame.convert_dtypes(dtype_backend="pyarrow"),
        frame.astype({"site": "category"}).set_index(np.arange(80)[::-1]),
        frame.to_numpy(),
        pd.read_csv(io.StringIO(european), sep=";"),
        pl.read_csv(io.StringIO(european), separator=";"),
    ]
    expected = fitted(frame).encode(frame)
    for form in forms:
        np.testing.assert_allclose(fitted(form, 80).encode(form), expected, rtol=1e-12)
    model = GPRegressor().fit(frame, y)
    np.testing.assert_array_equal(GPRegressor().fit(forms[0], pl.Series(y)).predict(frame), model.predict(forms[0]))


def test_named_targets_are_matched_by_name():
    x, y = np.arange(6.0)[:, None], pd.DataFrame({"a": np.arange(6.0), "b": -np.arange(6.0)})
    first, second = (GPRegressor().fit(x[:4], y[:4]).partial_fit(x[4:], rest[4:]) for rest in (y, y[["b", "a"]]))
    np.testing.assert_array_equal(first.predict(x), second.predict(x))
    assert first.score(x, y[["b", "a"]]) == first.score(x, y)
    np.testing.assert_array_equal(first.predict_dist(x).log_prob(y[["b", "a"]]), first.predict_dist(x).log_prob(y))


def test_labels_survive_another_readers_spelling():
    model = fitted(column(["01", "02", "yes"] * 3))
    assert model.encode(column([2, 1])).argmax(1).tolist() == [1, 0]
    assert model.encode(column(["YES", "1.0"])).tolist() == [[0, 0, 1], [1, 0, 0]]
    for new in [None], [3]:
        with pytest.warns(DataWarning, match="unseen level"):
            fitted(column(["a", "b"])).encode(column(new))


TYPED, ON_A_MAC = "Besan\u00e7on", "Besanc\u0327on"


def test_accents_are_one_level_however_they_are_typed():
    model = fitted(column([TYPED, "Lyon", ON_A_MAC]))
    assert model.encoded_columns_ == [f"c={TYPED}", "c=Lyon"]
    assert model.encode(column([ON_A_MAC, TYPED, ON_A_MAC.upper()])).tolist() == [[1, 0]] * 3
    assert fitted(pd.DataFrame({ON_A_MAC: [1, 2]})).encode(pd.DataFrame({TYPED: [5]})).item() == 5
    assert read_labels([TYPED, "Lyon", ON_A_MAC], 3, "y").tolist() == [TYPED, "Lyon", TYPED]
    assert read_labels([ON_A_MAC, "Lyon"], 2, "y").tolist() == [ON_A_MAC, "Lyon"]
    assert read_labels([TYPED, "Nice"], 2, "y", np.array([ON_A_MAC, "Lyon"])).tolist() == [ON_A_MAC, "Nice"]


def test_a_class_may_be_typed_either_way():
    x = np.arange(8.0)[:, None]
    typed, on_a_mac = ([name] * 4 + ["Lyon"] * 4 for name in (TYPED, ON_A_MAC))
    model = GPClassifier(max_iter=0).fit(x, on_a_mac).partial_fit(x, typed, classes=[TYPED, "Lyon"])
    assert model.predict(x).tolist() == on_a_mac
    assert model.score(x, typed) == 1
    assert metrics.log_density(model.predict_dist(x), typed) == metrics.log_density(model.predict_dist(x), on_a_mac)


def test_rows_are_paired_by_position_with_a_warning():
    X, y = column([1.0, 2, 3, 4]), pd.Series([3.0, 1, 4, 2])
    with pytest.warns(DataWarning, match="index of y differs"):
        model = GPRegressor(max_iter=0).fit(X, y.sort_values())
    np.testing.assert_array_equal(model.predict(X), GPRegressor(max_iter=0).fit(X, [1.0, 2, 3, 4]).predict(X))
    with pytest.warns(DataWarning, match="index of sample_weight differs"):
        model.score(X, y, sample_weight=y[::-1])


def test_levels_that_an_older_model_kept_apart_stay_apart():
    cells = read_table(column([TYPED, ON_A_MAC])).columns[0]
    assert Category([ON_A_MAC, TYPED]).positions(cells).tolist() == [1, 0]
    assert Category(["Lyon", ON_A_MAC]).positions(cells).tolist() == [1, 1]


@pytest.mark.parametrize("words", [6, 8000])
def test_sentences_in_a_short_table_are_announced(words):
    with pytest.warns(DataWarning, match="free text") as caught:
        fitted(column([f"run {i} " + "may 14 " * (words // 2) + "ok" * 50 for i in range(20)]))
    assert len(str(caught[0].message)) < 500


def test_intervals_from_pandas_cut_are_labels():
    bins = pd.cut([1, 5, 9, 2], [0, 4, 10])
    for values in bins, bins.astype(str), bins.astype(object), pd.IntervalIndex(bins):
        assert fitted(column(values)).encoded_columns_ == ["c=(0, 4]", "c=(4, 10]"]
    with pytest.raises(TypeError, match=r"pandas.cut.*astype\(str\)"):
        read_labels(pd.Series(bins), 4, "y")


def test_integers_of_128_bits_are_numbers():
    np.testing.assert_array_equal(read(column(pl.Series([2**100, None, -3], dtype=pl.Int128), pl)), [2.0**100, NAN, -3])
    assert read_labels(pl.Series([4, 2], dtype=pl.Int128), 2, "y").tolist() == [4, 2]


@pytest.mark.parametrize("dtype", ["int64", "uint64", "Int64", object])
def test_whole_numbers_that_float64_merges_are_announced(dtype):
    values = [2**58, 2**58 + 1, 2**59] + [None] * (dtype in ("Int64", object))
    with pytest.warns(DataWarning, match="only 2 of those 3 apart"):
        read_table(column(pd.Series(values, dtype=dtype)))
    assert read_table(column(pd.Series(values[1:], dtype=dtype))).columns[0].values[1] == 2.0**59


@pytest.mark.parametrize(
    ("own", "other", "remedy"),
    [
        ([0, 1, 2], [2, 0, 1], r"y\.loc\[X\.index\]"),
        (list("abc"), list("cab"), r"y\.loc\[X\.index\]"),
        ([7, 3, 5], [8, 4, 6], r"position\. If they are in the right order, pass y\.to_numpy"),
        ([7, 3, 5], [7.0, 3.0, 5.0], None),
        ([0, 1, 2], [7, 3, 5], None),
        (list("abc"), [0, 1, 2], None),
    ],
)
def test_an_index_that_disagrees_is_announced(own, other, remedy):
    X, y = pd.DataFrame({"c": [1, 2, 3]}, index=own), pd.Series([4, 5, 6], index=other)
    with pytest.warns(DataWarning, match=remedy) if remedy else nullcontext():
        check_indexes(X, y=y, sample_weight=[1, 1, 1], noise_variance=None)


@pytest.mark.slow
@pytest.mark.parametrize(("levels", "rows"), [(26_000, 26_000), (4_000, 45_000)])
def test_a_category_too_large_for_memory_is_refused_by_name(levels, rows, monkeypatch):
    monkeypatch.setattr("dkgp.linalg.memory.free_memory", lambda device: 4e9)
    frame = column([f"part {i % levels}" for i in range(rows)]).assign(x=1.0)
    with pytest.raises(ValueError, match="Drop it") as refusal:
        fitted(frame)
    assert "category" not in str(refusal.value)
    with quietly(), pytest.raises(TooLargeError, match=f"Column 'c' of X has {levels:,} levels.*merge"):
        fitted(frame.astype({"c": "category"}))


@pytest.mark.slow
def test_few_rows_of_a_large_category_take_little_memory():
    encoder = Encoder([Category([f"part {i}" for i in range(200_000)])], ["c"])
    encoded = encoder.transform(read_table(column(["part 7", "part 199999"])), "a model")
    assert encoded.nonzero().tolist() == [[0, 7], [1, 199_999]]


def test_inputs_too_large_to_copy_are_refused(monkeypatch):
    monkeypatch.setattr("dkgp.linalg.memory.free_memory", lambda device: 4e9)
    for shape in (10**6, 10**4), (10**6, 1, 100, 100):
        with pytest.raises(TooLargeError, match="Reading X"):
            fitted(np.broadcast_to(np.uint8(1), shape), 1)
    rows = [["x" * 10**7, 0]] + [["y", 1]] * 10**4
    assert read_table(rows).columns[1].values.sum() == 10**4


def test_rows_with_many_indicators_sort_as_torch_sorts_them():
    generator = torch.Generator().manual_seed(0)
    levels, other = torch.randint(70, (300,), generator=generator), torch.randint(3, (300, 1), generator=generator)
    x = torch.column_stack([torch.eye(70)[levels], other]).double()
    expected, counts = x.unique(dim=0, return_counts=True)
    found = Dataset.of(x, torch.zeros(300)).canonical()
    assert found.x.equal(expected)
    assert found.weights.equal(counts.double())
