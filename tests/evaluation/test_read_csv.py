import numpy as np
import pandas as pd
import pytest

import dkgp
from dkgp.exceptions import DataWarning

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
