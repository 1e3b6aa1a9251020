import csv
import gzip
import io
import warnings
from threading import get_ident

import numpy as np
import pandas as pd
import pytest

import dkgp
from dkgp.exceptions import DataWarning, TooLargeError
from dkgp.tables import sheet

EXPECTED = pd.DataFrame(
    {
        "T (°C)": [20.5, 1200.25, np.nan],
        "solvent": ["water", "oil, light", "water"],
        "day": pd.to_datetime(["2021-04-25", "2021-05-03", "2021-05-04"]).as_unit("ms"),
        "runs": [1, 2, 3],
    }
)
PLAIN = 'T (°C),solvent,day,runs\n20.5,water,2021-04-25,1\n1200.25,"oil, light",2021-05-03,2\n,water,2021-05-04,3\n'
GERMAN = "T (°C);solvent;day;runs\r\n20,5;water;25.04.2021;1\r\n"
GERMAN += "1.200,25;oil, light;03.05.2021;2\r\n#N/A;water;04.05.2021;3\r\n"
FILES = {
    "plain": PLAIN.encode(),
    "byte order mark": PLAIN.encode("utf-8-sig"),
    "old Mac": PLAIN.replace("\n", "\r").encode(),
    "German Windows": GERMAN.encode("cp1252"),
    "Unicode text": GERMAN.replace(";", "\t").encode("utf-16"),
    "with Excel's hint": ("sep=;\r\n" + GERMAN).encode(),
    "titles and padding": ("Trial 7, spring;;;;\r\n;;;;\r\n" + GERMAN.replace("\r\n", ";\r\n") + ";;;;\r\n").encode(),
    "a title as wide as the table": ("Project,X12,Date,2024-01-02\n\n" + PLAIN).encode(),
    "a gap under the header": PLAIN.replace("runs\n", "runs\n\n").encode(),
    "spaces": PLAIN.replace(",w", ", w").replace(",day", ", day ").encode(),
}


def read(content, tmp_path, **options):
    (tmp_path / "file.csv").write_bytes(content)
    return dkgp.read_csv(tmp_path / "file.csv", **options)


@pytest.mark.parametrize("name", FILES)
def test_every_spelling_gives_the_same_frame(name, tmp_path):
    pd.testing.assert_frame_equal(read(FILES[name], tmp_path), EXPECTED)


def test_nothing_is_guessed_silently(tmp_path):
    assert read(b"a;b\n1,200;x\n", tmp_path).a[0] == "1,200"
    assert read(b"a;b\n1,200;x\n", tmp_path, decimal=".").a[0] == 1200
    assert read(b"a;b\n1,200;0,5\n", tmp_path).a[0] == 1.2
    with pytest.warns(DataWarning, match="looks like a summary"):
        assert len(read(PLAIN.encode() + b"Total,,,6\n", tmp_path)) == 3
    with pytest.warns(DataWarning, match="looks like units"):
        pd.testing.assert_frame_equal(read(PLAIN.replace("runs\n", "runs\n°C,-,(ISO),\n").encode(), tmp_path), EXPECTED)
    assert len(read(b"a,b\nn/a,water\n2,oil\n", tmp_path)) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "needs a header row"),
        (b"1,2\n3,4\n", "starts with numbers"),
        (b"a,a\n1,2\n", "several columns named 'a'"),
        (b"a,b\n1,2\n3,4,5\n6,7\n", "more cells than its header"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_bad_file_is_refused(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(content, tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN + "Mean,,,2\nStDev,,,1\n", "looks like a summary"),
        (PLAIN + ",,,6\n\n* by HPLC\n", "or a note"),
        (GERMAN.replace("#N/A", "#WERT!"), "1 error"),
        (PLAIN.replace("\n,water", "\n#DIV/0!,water"), "count as missing"),
        (GERMAN.replace("20,5", "20,5 %").replace("200,25", "200,25%"), "'%' in every cell"),
        (PLAIN.replace("20.5", "$20.5").replace("1200.25", '"$1,200.25"'), "in that unit"),
    ],
)
def test_what_is_left_out_is_named(content, message, tmp_path):
    with pytest.warns(DataWarning, match=message):
        pd.testing.assert_frame_equal(read(content.encode(), tmp_path), EXPECTED)


def test_mixed_units_stay_text_and_rows_can_be_skipped(tmp_path):
    assert read(b"a,b\n1 g,x\n2 kg,y\n", tmp_path).a.tolist() == ["1 g", "2 kg"]
    pd.testing.assert_frame_equal(read(b"a,b,c,d\n" + PLAIN.encode(), tmp_path, skip_rows=1), EXPECTED)


def test_a_model_warns_of_labels_that_differ_only_in_case(tmp_path):
    table = read(b"a,y\nwater,1\nWater,2\noil,4\n", tmp_path)
    with pytest.warns(DataWarning, match="both 'Water' and 'water'"):
        dkgp.GPRegressor().fit(table[["a"]], table.y)


def parse(content, **options):
    return dkgp.read_csv(io.StringIO(content), **options)


def trial(rows=30, seed=0):
    rng = np.random.default_rng(seed)
    site = rng.choice(["north", "south", "east"], rows)
    return pd.DataFrame({"dose": rng.integers(5, 90, rows), "site": site, "mass": rng.normal(8, 3, rows).round(2)})


def lines(frame, **options):
    return frame.to_csv(index=False, lineterminator="\n", **options).splitlines(keepends=True)


def same(found, expected):
    pd.testing.assert_frame_equal(found, expected.reset_index(drop=True), check_exact=True)


def test_open_files_are_read_and_left_open(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(GERMAN.encode("cp1252")))
    with gzip.open(tmp_path / "t.csv.gz") as binary, gzip.open(tmp_path / "t.csv.gz", "rt", encoding="cp1252") as wordy:
        for file in binary, wordy, io.StringIO("\ufeff" + PLAIN), io.BytesIO(PLAIN.encode("utf-16")):
            same(dkgp.read_csv(file), EXPECTED)
            assert not file.closed


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_wide_text_needs_no_mark(encoding, tmp_path):
    same(read(PLAIN.encode(encoding), tmp_path), EXPECTED)


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", ["растворитель", "вода", "спирт", "масло"]),
        ("shift_jis", ["溶媒の名前", "エタノール", "メタノール", "アセトン"]),
        ("cp1250", ["rozpouštědlo", "řepkový olej", "čistá voda", "líh"]),
        ("mac_roman", ["Lösungsmittel", "Rüböl", "Süßwasser", "Äther"]),
    ],
)
def test_another_code_page_is_a_guess_until_it_is_named(encoding, words, tmp_path):
    frame = pd.DataFrame({words[0]: words[1:], "y": [4, 9, 2]})
    with pytest.warns(DataWarning, match="a guess.*Pass encoding="):
        same(read(frame.to_csv(index=False).encode(encoding), tmp_path), frame)
    same(read(frame.to_csv(index=False).encode(encoding), tmp_path, encoding=encoding), frame)


@pytest.mark.parametrize("rows", [4, 400])
@pytest.mark.parametrize(
    "names", [["T (°C)", "d (µm)"], ["A (cm²)", "V (dm³)"], ["fee (£)", "± 1 sd"], ["½ life", "€"]]
)
def test_signs_of_units_are_western_european(names, rows, tmp_path):
    frame = trial(rows)[["dose", "mass"]].set_axis(names, axis=1)
    same(read(frame.to_csv(index=False, sep=";").encode("cp1252"), tmp_path), frame)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_come_late(encoding, tmp_path):
    content = "site,y\n" + "north,2.25\n" * 30_000 + "Köln,3\n"
    assert read(content.encode(encoding), tmp_path).site.iloc[-1] == "Köln"


def test_what_is_not_text_is_named(tmp_path):
    for content in (
        gzip.compress(PLAIN.encode(), mtime=0),
        gzip.compress(trial().to_csv().encode()),
        trial().to_parquet(),
    ):
        with pytest.raises(ValueError, match=r"not a CSV file.*read_parquet.*gzip\.open"):
            read(content, tmp_path)
    with pytest.raises(ValueError, match="null characters"):
        read(PLAIN.encode("utf-16-le"), tmp_path, encoding="latin-1")
    with pytest.raises(UnicodeDecodeError, match="pass the encoding"):
        read(PLAIN.encode("cp1252"), tmp_path, encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delimiter": r"\s+"}, "delimiter must be one character"),
        ({"quote": "<<"}, "quote must be"),
        ({"header": -1}, "header must be at least 0"),
        ({"skip_footer": 3}, "at least one row of data"),
        ({"missing": {"runs": 3}}, "missing must be a mark"),
        ({"header": 9}, "any skip_rows, header"),
        ({"comment": True}, "comment must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        parse(PLAIN, **options)


@pytest.mark.parametrize("at", [1, 2, 17, 29, 30])
@pytest.mark.parametrize("columns", [["dose", "site", "mass"], ["site", "site2"]])
def test_a_note_beside_the_table_costs_no_row(at, columns):
    frame = trial().assign(site2="west")[columns]
    rows = [line[:-1] + (",,checked,by Kim,3\n" if i == at else ",,,,\n") for i, line in enumerate(lines(frame))]
    same(parse("".join(rows))[columns], frame)
    with pytest.raises(ValueError, match=r"more cells than its header.*checked"):
        parse("".join(rows).replace(",,,,\n", "\n"))


def test_a_late_row_may_have_more_delimiters_but_not_more_cells():
    content = "".join(lines(frame := trial(400)))
    same(parse(content[:-1] + ",,,,,\n"), frame)
    with pytest.raises(ValueError, match="more cells than its header"):
        parse(content[:-1] + ",,,,,7\n")


@pytest.mark.parametrize("title", ["Chemist,Ada,\n", "Batch,41,\n", "Chemist,Ada\nBatch,41\n"])
def test_a_line_that_could_be_the_header_is_named(title):
    content = title + "".join(lines(trial()))
    with pytest.warns(DataWarning, match=f"could be.*Pass header={title.count(chr(10))}"):
        same(parse(content), trial())
    same(parse(content, header=title.count("\n")), trial())


@pytest.mark.parametrize(
    "content",
    [
        "Chemist,Ada\nsite,mass\nnorth,1.5\nsouth,2.5\n",
        "Chemist,Ada,\nsite,crop,soil\nnorth,rye,clay\nsouth,oats,loam\n",
        "Chemist,Ada,\nsite,2020,2021\nnorth,1,2\nsouth,4,3\n",
        "2031-05-01,7.5\n2031-05-02,2.5\n2031-05-03,2.7\n",
        "east,7.5,20\nwest,2.5,31\neast,2.7,12\n",
        "name\nKing, Ada\nNoether, Emmy\n",
        "x,y\n1,2\n3,5\n4,1\n\na,b,c,d,e\n1,2,3,4,5\n",
    ],
)
def test_a_header_in_doubt_is_announced(content):
    with pytest.warns(DataWarning, match="Pass header="):
        parse(content)


def test_header_settles_numbers_units_and_repeats():
    with pytest.raises(ValueError, match="pass header=0"):
        parse("450,455.5\n0.25,0.5\n")
    assert parse("450,455.5\n0.25,0.5\n", header=0).to_dict("list") == {"450": [0.25], "455.5": [0.5]}
    assert parse("a,b\nlow,high\n1,2\n4,3\n", header=0).a.tolist() == ["low", "1", "4"]
    assert len(parse("a,b\nn/a,n/a\n1,2\n4,3\n")) == 3
    assert len(parse("a,b\n-,-\n1,-\n-,3\n")) == 3
    same(parse(2 * "".join(lines(trial()))), pd.concat([trial(), trial()]))
    with pytest.warns(DataWarning, match="repeat its header"):
        assert parse("a\nb\na\nc\n").a.tolist() == ["b", "c"]
    assert parse("a\nb\na\nc\n", header=0).a.tolist() == ["b", "a", "c"]


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_comments_above_the_header_are_left_out(delimiter):
    comments = '# Plots, soils, and crops\n#\n\n#Place: 51.5, -0.1, 11\n# as they say,"about\n' * 60
    content = comments + "".join(lines(trial(), sep=delimiter))
    same(parse(content), trial())
    same(parse(content, header=300), trial())


def test_rows_that_start_like_comments_are_kept():
    assert parse("# Crew\n#,name\n#1,Ada\n#2,Bo\n3,Cy\n").to_dict("list") == {
        "#": ["#1", "#2", "3"],
        "name": ["Ada", "Bo", "Cy"],
    }
    assert parse("#,y\n#1,5\n#2,7\n").y.tolist() == [5, 7]
    assert parse("x,y\n#N/A,5\n2,7\n").y.tolist() == [5, 7]
    assert parse("# x,y\n1,5\n2,7\n").y.tolist() == [5, 7]


def test_comment_settles_lines_among_the_rows():
    content = 'x,note\n1,"a\n# b"\n# moved, sadly\n2,c\n'
    with pytest.warns(DataWarning, match="comment='#'"):
        assert len(parse(content)) == 3
    assert len(parse(content, comment="")) == 3
    assert parse(content, comment="#").to_dict("list") == {"x": [1, 2], "note": ["a\n# b", "c"]}
    assert parse("// a,b,c\nx,y\n1,2\n// 3,4\n", comment="//").shape == (1, 2)


@pytest.mark.parametrize("rows", [8, 500])
def test_marks_of_missing_cells(rows):
    frame = trial(rows).astype({"dose": float})
    frame.loc[[0, rows - 2], "mass"], frame.loc[3] = np.nan, np.nan
    for mark, missing in [("**", ()), ("NA", ()), ("M", "M"), ("-99.90", [-99.9, "-99.90"])]:
        found = parse("".join(lines(frame, na_rep=mark)), missing=missing)
        same(found[["dose", "mass"]], frame[["dose", "mass"]].astype(float))
    np.testing.assert_array_equal(parse("a;b\n-999,0;1\n2,5;-999\n", missing=-999), [[np.nan, 1], [2.5, np.nan]])
    assert parse("p,stars\n0.04,*\n0.001,***\n").stars.tolist() == ["*", "***"]


@pytest.mark.parametrize("label", ["", "Gesamt"])
def test_a_row_of_sums_is_known_by_its_values(label):
    frame = trial()
    content = "".join(lines(frame)) + f"{frame.dose.sum()},{label},{frame.mass.sum():.2f}\n"
    with pytest.warns(DataWarning, match="sums of the others. It is left out"):
        same(parse(content), frame)
    same(parse(content, skip_footer=1), frame)
    assert len(parse(content, skip_footer=0)) == 31


def test_a_last_row_that_may_be_data_is_kept():
    with pytest.warns(DataWarning, match="sums of the others. It is kept"):
        assert len(parse("n,who\n1,a\n2,b\n4,c\n7,d\n")) == 4
    assert parse("year,a,b\n2001,4,5\n2002,6,7\n2003,,\n").year.tolist() == [2001, 2002, 2003]
    assert parse("n,m\n4000,40\n5000,50\n9000,90\n").n.tolist() == [4000, 5000, 9000]
    assert list(parse("site,2029,2030\nnorth,1,2\nsouth,4,3\n")) == ["site", "2029", "2030"]
    assert len(parse("k,v\nmin,1\nmean,2\n", skip_footer=0)) == 2


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
def test_an_unclosed_quote_is_refused_by_its_line(quoting):
    rows = lines(trial(), quoting=quoting)
    rows[7] = '12,"nor,4.5\n'
    with pytest.raises(ValueError, match="quote in line 8 that is not closed"):
        parse("".join(rows))


@pytest.mark.parametrize("second", [5, 6, 20])
def test_a_cell_that_swallows_rows_is_announced(second):
    rows = lines(trial())
    rows[4], rows[second] = '12,",4.5\n', '13,",5.5\n'
    with pytest.warns(DataWarning, match=f"lines 5 to {second + 1}, which look like rows.*quote=''"):
        parse("".join(rows))
    with pytest.warns(DataWarning, match="ditto marks"):
        assert len(parse("".join(rows), quote="")) == 30


def test_ditto_marks_side_by_side_are_announced():
    with pytest.warns(DataWarning, match="line 3 that is only a quoted delimiter"):
        parse('a\tb\tc\n1\tx\ty\n2\t"\t"\n')


def test_one_column_in_doubt():
    with pytest.warns(DataWarning, match="delimiter=' '"):
        parse("run load\n1 200\n2 350\n")
    assert parse("run   load\n 1  200\n 2  350 \n", delimiter=" ").to_dict("list") == {
        "run": [1, 2],
        "load": [200, 350],
    }
    with pytest.warns(DataWarning, match="short rows"):
        parse("a b c\n1 2 3\n4  6\n7 8 9\n", delimiter=" ")
    with pytest.warns(DataWarning, match="decimal=','"):
        assert parse("pH\n6,5\n7\n7,25\n").pH.tolist() == [6.5, 7, 7.25]
    assert parse("pH\n6,5\n7\n7,25\n", decimal=",").pH.tolist() == [6.5, 7, 7.25]


def test_long_whole_numbers_keep_their_digits():
    ids = [2**60 + 1, -(2**55) - 3, 7]
    assert parse("id,y\n" + "".join(f"{i},1\n" for i in ids)).id.tolist() == ids
    assert parse("id,y\n,1\n" + "".join(f'"{i:,}",1\n' for i in ids)).id.tolist() == [pd.NA, *ids]
    with pytest.warns(DataWarning, match="stays text"):
        assert parse(f"id\n{2**70 + 1}\n5\n").id.tolist() == [str(2**70 + 1), "5"]
    assert parse(f"id\n{2**54}\n{2**54 + 1}\n", missing=2**54 + 1).id.isna().tolist() == [False, True]
    assert parse("n\n602214076000000000000000\n5\n").n.tolist() == [6.02214076e23, 5]


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M:%S"])
@pytest.mark.parametrize(("unit", "digits"), [("ms", 3), ("us", 6), ("ns", 9)])
def test_times_keep_their_resolution(form, unit, digits):
    start, ticks = pd.Timestamp("2093-07-25 23:59:59"), [1, 2, 10**digits - 1]
    content = "t,y\n,0\n" + "".join(f"{start.strftime(form)}.{tick:0{digits}},1\n" for tick in ticks)
    expected = np.datetime64(start, unit) + np.array(["NaT", *ticks], dtype=f"timedelta64[{unit}]")
    np.testing.assert_array_equal(parse(content).t.to_numpy(), expected, strict=True)


@pytest.mark.parametrize(
    "cell",
    [" may 12" * 40_000 + ".", "1" + " " * 200_000 + "x1", "1," * 90_000 + "x", "9" * 200_000 + "x"],
    ids=range(4),
)
def test_a_very_long_cell_is_read(cell):
    frame = pd.DataFrame({"note": ["a" + cell, "a", cell.strip()], "y": [1, 5, 2]})
    same(parse(frame.to_csv(index=False)), frame)


@pytest.mark.parametrize(
    ("early", "late", "expected"),
    [
        ("17", "007", ["17", "007"]),
        ("17", "1.200", ["17", "1.200"]),
        ("17", "2,5", [17, 2.5]),
        ("17", "n/a", [17, np.nan]),
        ("0.5", "1,200.5", [0.5, 1200.5]),
        ("0.5", "few", ["0.5", "few"]),
        ("17", str(2**62 + 1), [17, 2**62 + 1]),
    ],
)
def test_a_late_cell_counts_as_much_as_an_early_one(early, late, expected, monkeypatch):
    monkeypatch.setattr(sheet, "_PIECE_CHARACTERS", 1)
    found = parse("x;site\n" + f"{early};north\n" * 9000 + f"{late};south\n")
    assert len(found) == 9001
    np.testing.assert_array_equal(found.x.iloc[[0, -1]].tolist(), expected)


@pytest.mark.skipif(pd.__version__ < "3.1", reason="older pandas reads in one thread")
def test_the_threads_leave_the_warning_filters_alone(monkeypatch):
    threads, enter = set(), warnings.catch_warnings.__enter__
    monkeypatch.setattr(warnings.catch_warnings, "__enter__", lambda self: threads.add(get_ident()) or enter(self))
    same(parse(PLAIN), EXPECTED)
    assert threads <= {get_ident()}


def test_a_file_too_large_is_refused_before_it_is_all_read(monkeypatch):
    class Endless:
        def read(self, size):
            return b"1,2\n" * (size // 4)

    monkeypatch.setattr("dkgp.linalg.memory.free_memory", lambda device: 6e8)
    with pytest.raises(TooLargeError, match="Read it in parts"):
        dkgp.read_csv(Endless())
    with pytest.raises(TooLargeError, match="rows of 3,000 cells"):
        parse(",".join(f"c{i}" for i in range(3000)) + "\n1" * 100_000)


WORDS = ["oak", "elm, red", 'a 5" nail', "x;y", "a|b", "tab\there", "two\nlines", "#1", "# no", "it's", "é", '"so"']


def random_frame(rng):
    rows = rng.choice([1, 2, 3, 7, 30, 230])
    makers = [
        lambda: pd.Series(rng.normal(size=rows) * 10.0 ** rng.integers(-6, 9)),
        lambda: pd.Series(rng.integers(-999, 999, rows), dtype="Int64"),
        lambda: pd.Series(rng.choice(rng.choice(WORDS, 4), rows)),
        lambda: pd.Series(pd.Timestamp("2019-03-01") + pd.to_timedelta(rng.integers(10**8, size=rows), "s")),
    ]
    kinds = rng.integers(4, size=rng.integers(1, 6))
    frame = pd.DataFrame(
        {f"{rng.choice(['c', 'a b', 'p,q'][: len(kinds) + 1])}{'vwxyz'[i]}": makers[k]() for i, k in enumerate(kinds)}
    )
    gaps = rng.random(frame.shape) < rng.choice([0, 0.3])
    gaps[gaps.all(1), 0] = frame.shape[1] == 1  # a row with nothing in it is left out, unless it is written as ""
    gaps[0, gaps.all(0)] = False
    frame = frame.mask(gaps)
    if levels := rng.integers(4):
        parts = [rng.choice([np.arange(rows).astype(object), [f"row_{i}" for i in range(rows)]]) for _ in range(levels)]
        frame.index = pd.MultiIndex.from_arrays(parts, names=[rng.choice([None, f"k{i}"]) for i in range(levels)])
    return frame, levels


def written(frame, levels, rng):
    delimiter, end = str(rng.choice(list(",;\t|"))), str(rng.choice(["\n", "\r\n", "\r"]))
    quoting = int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]))
    if end == "\r" and quoting == csv.QUOTE_MINIMAL and frame.isin(["two\nlines"]).any(axis=None):
        end = "\n"  # some Pythons would leave that line break unquoted
    if rng.random() < 0.7:
        return frame.to_csv(sep=delimiter, lineterminator=end, quoting=quoting, index=levels > 0)
    flat, file = frame.reset_index(drop=not levels), io.StringIO()
    cells = flat.astype(object).where(flat.notna(), None).to_numpy().tolist()
    csv.writer(file, delimiter=delimiter, lineterminator=end, quoting=quoting).writerows([list(flat), *cells])
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_written_comes_back_whole_or_is_refused(seed):
    rng, whole = np.random.default_rng(seed), 0
    for _ in range(100):
        frame, levels = random_frame(rng)
        content = written(frame, levels, rng)
        try:
            found = parse(content)
        except (ValueError, DataWarning):  # warnings are errors here, and the arguments must then settle it
            delimiter = max(",;\t|", key=lambda mark: _has_width(content, mark, frame.shape[1] + levels))
            found = parse(content, delimiter=delimiter, header=0, skip_footer=0, comment="")
        else:
            whole += 1
        assert found.shape == (len(frame), frame.shape[1] + levels), content
        for name, column in frame.items():
            assert found[name].dropna().tolist() == column.dropna().tolist(), content
            assert found[name].isna().tolist() == column.isna().tolist(), content
    assert whole >= 80


def _has_width(content, delimiter, width):
    return {len(row) for row in csv.reader(io.StringIO(content, newline=""), delimiter=delimiter)} == {width}
